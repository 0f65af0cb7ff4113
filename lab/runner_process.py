"""Launching `npu_runner` in its own Python, as one bundle that needs nothing installed."""

import atexit
import functools
import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

PYTHON_VARIABLE = "OPLAB_RUNNER_PYTHON"
_CHECKOUT_PYTHON = Path(__file__).resolve().parent.parent / ".venv-runner" / "bin" / "python"
_ENTRY_POINT = "import npu_runner.__main__\n"
# These would bring the lab's packages into the runner's Python.
_LEAKING_VARIABLES = ("PYTHONHOME", "PYTHONSTARTUP", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")


def find_python(named: str | None = None) -> str:
    """The runner's Python: `named`, $OPLAB_RUNNER_PYTHON, the checkout's .venv-runner, or ours.

    A name may be an executable, a command on PATH, or a virtual environment's folder.
    """
    choice = named or os.environ.get(PYTHON_VARIABLE)
    if not choice:
        return str(_CHECKOUT_PYTHON) if _CHECKOUT_PYTHON.exists() else sys.executable
    path = os.path.expanduser(choice)
    found = shutil.which(path) or shutil.which(os.path.join(path, "bin", "python"))
    if found is None:
        origin = "--runner-python" if named else PYTHON_VARIABLE
        raise ValueError(
            f"{origin} is {choice!r}, which is not an executable; name a Python that has PyTorch"
        )
    # Not resolved: a virtual environment is recognised by where its link lies.
    return os.path.abspath(found)


def bundle_bytes(entry_point: str = _ENTRY_POINT) -> bytes:
    """The runner as a zipapp. The same source gives the same bytes."""
    buffer, package = io.BytesIO(), Path(__file__).parents[1] / "npu_runner"
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), entry_point)
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.txt")]):
            name = path.relative_to(package.parent).as_posix()
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return buffer.getvalue()


@functools.cache
def bundle_path() -> Path:
    """A private copy of the bundle that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="oplab-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder) / "npu_runner.pyz"
    path.write_bytes(bundle_bytes())
    return path


def command(arguments: Sequence[str] = (), python: str | None = None) -> list[str]:
    """The argv that starts the runner; `arguments` are those of `python -m npu_runner`."""
    return [find_python(python), str(bundle_path()), *arguments]


def environment(python: str | None = None) -> dict[str, str]:
    """The environment for `command`: ours, less what would leak our packages into another Python.

    The rest of PYTHONPATH stays, since CANN's set_env.sh puts its compiler's packages there.
    """
    variables = dict(os.environ)
    if find_python(python) == sys.executable:
        return variables
    for name in _LEAKING_VARIABLES:
        variables.pop(name, None)
    entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
    if kept := [entry for entry in entries if entry and not _holds_our_packages(Path(entry))]:
        variables["PYTHONPATH"] = os.pathsep.join(kept)
    return variables


def run(
    arguments: Sequence[str], python: str | None, text: bytes = b"", stderr: int | None = None
) -> subprocess.CompletedProcess[bytes]:
    """One of the runner's commands, with `text` as its input."""
    argv, variables = command(arguments, python), environment(python)
    return subprocess.run(argv, env=variables, input=text, stdout=subprocess.PIPE, stderr=stderr)


def _holds_our_packages(folder: Path) -> bool:
    return any(os.path.isdir(folder / package) for package in ("jax", "jaxlib", "pallas_fa"))
