#!/bin/sh
# Prints the path of a Python 3.MINOR that can make a virtual environment, for the first MINOR
# among the arguments that this machine has. Prints nothing and fails if it has none.
probe='import ensurepip, sys, venv
if sys.version_info[:2] != (3, int(sys.argv[1])): sys.exit(1)
print(sys.executable)'
pyenv_root=${PYENV_ROOT:-$(pyenv root 2>/dev/null || echo "${HOME:-}/.pyenv")}

for minor in "$@"; do
    for python in python3 python "python3.$minor" "/usr/bin/python3.$minor" \
        "$pyenv_root/versions/3.$minor".*/bin/python; do
        "$python" -c "$probe" "$minor" 2>/dev/null && exit 0
    done
done
exit 1
