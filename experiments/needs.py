"""The devices and packages that an experiment needs, and whether this machine has them."""

import functools
import importlib.util
import subprocess

from experiments import EXPERIMENTS
from lab import devices, runner_process

_DEVICES = {"cuda": "an NVIDIA GPU", "ascend": "an Ascend card"}
_IN_RUNNER = "runner:"


def described(name: str) -> str:
    listed = EXPERIMENTS[name].needs.split()
    return ", ".join(_DEVICES.get(need, need.removeprefix(_IN_RUNNER)) for need in listed)


def lacking(name: str) -> str | None:
    """Why this machine cannot make the table, if it cannot."""
    return next(filter(None, map(_lacking, EXPERIMENTS[name].needs.split())), None)


def _lacking(need: str) -> str | None:
    if need in _DEVICES:
        return devices.absent(need)
    if need.startswith(_IN_RUNNER):
        python, package = runner_process.find_python(), need.removeprefix(_IN_RUNNER)
        return None if _has(python, package) else f"the runner's Python lacks {package}"
    return None if importlib.util.find_spec(need) else f"{need} is not installed"


@functools.cache
def _has(python: str, package: str) -> bool:
    probe = "import importlib.metadata as m, sys; m.version(sys.argv[1])"
    return not subprocess.run([python, "-I", "-c", probe, package], capture_output=True).returncode
