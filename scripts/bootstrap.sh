#!/bin/sh
# Runs bootstrap.py with a Python that jax supports: $PYTHON, or the best one found.
scripts=$(dirname "$0")
if [ -n "${PYTHON:-}" ]; then
    if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
        echo "error: PYTHON=$PYTHON is not Python 3.12 or newer, which jax needs." >&2
        exit 2
    fi
elif ! PYTHON=$(sh "$scripts/find_python.sh" 12 13 14 15); then
    cat >&2 <<'END'
error: found no Python 3.12 or newer with the venv module, which jax needs. Install one:
    pyenv install 3.12
    apt-get install python3.12 python3.12-venv
or name one that is not on PATH:
    make demo PYTHON=/path/to/python3.12
END
    exit 2
fi
exec "$PYTHON" "$scripts/bootstrap.py" "$@"
