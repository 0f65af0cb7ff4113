#!/bin/sh
# Installs the committed tree from its git URL, by way of a wheel, and runs `oplab` outside the
# checkout. The dependencies come from .venv.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

url=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")
"$python" -m pip wheel --quiet --no-deps --wheel-dir . "git+$url"
"$python" -m venv --without-pip env
"$python" -m pip --python env/bin/python install --quiet --no-deps --no-compile ./*.whl

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
installed=$(env/bin/python -c "$packages")
# A folder named in a .pth file is searched, but its own .pth files (the editable install) are not.
"$python" -c "$packages" > "$installed/dependencies.pth"

git -C "$root" ls-tree -r --name-only HEAD pallas_fa lab npu_runner | while read -r file; do
    [ -f "$installed/$file" ] || { echo "error: the wheel lacks $file" >&2; exit 1; }
done
export OPLAB_RUNNER_PYTHON="${OPLAB_RUNNER_PYTHON:-$root/.venv-runner/bin/python}"
env/bin/oplab router --backends xla,torch-cpu
echo "The installed oplab works outside the checkout."
