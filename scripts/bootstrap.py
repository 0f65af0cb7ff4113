"""Makes .venv (JAX) and .venv-runner (PyTorch), and prints the Python that runs the lab.

    bootstrap.py demo      what `oplab demo` needs
    bootstrap.py all       also the tests, the examples, capture and offline TPU compiles
    bootstrap.py newest    only .venv-newest, with the newest jax that pyproject.toml allows

Uses only the standard library. Work that is already done is skipped.
"""

import argparse
import datetime
import fcntl
import hashlib
import operator
import os
import platform
import re
import runpy
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LAB, RUNNER, NEWEST = ROOT / ".venv", ROOT / ".venv-runner", ROOT / ".venv-newest"
CONSTRAINTS = "constraints.txt"
COMPARISONS = {"==": operator.eq, ">=": operator.ge, "<": operator.lt}
TORCH_VERSION = "2.13.0"  # torch_npu's wheel needs exactly its own version of torch
RUNNER_MINORS = ("11", "12", "10")  # the Pythons that torch_npu has wheels for
FIRST_CUDA_13_DRIVER = 580
# Importing the `lab` package would need NumPy.
device_is_absent = runpy.run_path(str(ROOT / "lab" / "devices.py"))["absent"]


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def output_of(*command: str | Path) -> str | None:
    """What a command prints; None if it is missing or fails."""
    try:
        finished = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return None
    return None if finished.returncode else finished.stdout.strip()


def cuda_extra() -> str | None:
    """The extra that suits this machine's NVIDIA driver; None with no GPU."""
    drivers = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if not (match := re.match(r"\d+", drivers or "")):
        return None
    return "cuda" if int(match[0]) >= FIRST_CUDA_13_DRIVER else "cuda12"


def lab_extras(everything: bool, cuda: str | None) -> list[str]:
    return ([cuda] if cuda else []) + (["dev", "examples"] if everything else [])


def runner_requirements(everything: bool, cuda: str | None) -> list[str]:
    # Unlike "==", "===" refuses a build with a suffix such as +cpu.
    requirements = [f"torch{'===' if cuda else '=='}{TORCH_VERSION}", "numpy"]
    return requirements + (["transformers>=5,<6", "pyyaml"] if everything else [])


def is_installed(requirement: str) -> bool:
    """Takes a name, or one with bounds such as "jax>=0.11.2,<0.13"."""
    try:
        version = release(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    bounds = re.findall(r"([<>=!~]+)([\d.]+)", requirement)
    return all(COMPARISONS[sign](version, release(bound)) for sign, bound in bounds)


def release(version: str) -> list[int]:
    """The leading numbers of a version: [0, 12, 0] for 0.12.0.dev1."""
    return [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]


def this_python_runs_the_demo(cuda: str | None) -> bool:
    """As in a machine image that has JAX and PyTorch, and perhaps no network."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    has_plugin = any(is_installed(f"jax-cuda{major}-plugin") for major in (12, 13))
    needed = [*project["dependencies"], "torch"]
    return all(map(is_installed, needed)) and (has_plugin or not cuda)


class Environment:
    """A virtual environment, with a record of the installs that finished in it."""

    def __init__(self, folder: Path, base_python: str) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        self._record = folder / "installed.txt"
        if self._record.exists() and output_of(self.python, "-c", "") is not None:
            return
        if output_of(self.python, "-m", "pip", "--version") is not None:
            return
        if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
            raise SetupError(f"{folder} is not a virtual environment; move it away and run again")
        self._record.unlink(missing_ok=True)
        for link in folder.glob("bin/python*"):  # to a Python that may be gone
            link.unlink()
        self._run(f"making {folder.name}", base_python, "-m", "venv", folder)

    def install(self, names: Sequence[str], arguments: Sequence[str], imports: str = "") -> None:
        """Runs `pip install ARGUMENTS`, unless all of `names` are on record."""
        done = self._record.read_text("utf-8").splitlines() if self._record.exists() else []
        if set(names) <= set(done):
            return
        doing = f"installing {' '.join(arguments)} into {self.folder.name}"
        say(f"set-up: {doing}")
        # Compiling only what gets imported halves the time.
        flags = [] if sys.dont_write_bytecode else ["--no-compile"]
        self._run(doing, self.python, "-m", "pip", "install", *flags, *arguments)
        if imports:
            self._run(f"importing {imports}", self.python, "-c", f"import {imports}")
        self._record.write_text("".join(f"{name}\n" for name in {*done, *names}), "utf-8")

    def _run(self, doing: str, *command: str | Path) -> None:
        finished = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if finished.returncode:
            last_lines = "\n".join(finished.stdout.splitlines()[-15:])
            raise SetupError(f"{doing} failed; fix the cause below and run again\n{last_lines}")


def stamped(*names: str) -> list[str]:
    """Entries for an environment's record, which expire if the checkout moves or a pin changes."""
    files = ((ROOT / name).read_bytes() for name in ("pyproject.toml", CONSTRAINTS))
    state = hashlib.sha256(b"".join([bytes(ROOT), *files])).hexdigest()[:16]
    return [f"{state} {name}" for name in names]


def add_libtpu(environment: Environment, names: Sequence[str], flags: Sequence[str] = ()) -> None:
    """It has few platforms, and some mirrors of PyPI lack it. Only a TPU host cannot do without."""
    # With jax left free, pip would try ever older releases in search of a libtpu.
    ask = "from importlib.metadata import version; print(version('jax'))"
    requirement = f"jax[tpu]=={output_of(environment.python, '-c', ask)}"
    try:
        environment.install(names, [*flags, requirement])
    except SetupError:
        offered = output_of(environment.python, "-m", "pip", "index", "versions", "libtpu")
        if offered is not None or not device_is_absent("tpu"):
            raise
        say(
            "set-up: going on without libtpu, since pip finds none for this machine. "
            "`oplab cycles` gives only floors, and the tests that compile for a TPU are skipped"
        )


def set_up_newest() -> Path:
    """With no constraints. It looks for newer releases once a day."""
    newest = Environment(NEWEST, sys.executable)
    today = datetime.date.today().isoformat()
    newest.install(stamped(today), ["--upgrade", "jax", "pytest", "-e", "."])
    add_libtpu(newest, stamped(f"{today} tpu"))
    return newest.python


def set_up_lab(everything: bool, cuda: str | None) -> Path:
    lab = Environment(LAB, sys.executable)
    if output_of(lab.python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))") is None:
        raise SetupError(f"{LAB} has a Python older than 3.12; delete it and run again")
    extras = lab_extras(everything, cuda)
    lab.install(
        stamped("pallas-fa", *extras),
        ["-c", CONSTRAINTS, "-e", f".[{','.join(extras)}]" if extras else "."],
        imports="lab.cli, pallas_fa, jax.experimental.pallas.mosaic_gpu",
    )
    if everything or not device_is_absent("tpu"):
        add_libtpu(lab, stamped("tpu"), ["-c", CONSTRAINTS])
    return lab.python


def set_up_runner(everything: bool, cuda: str | None) -> None:
    if os.environ.get("OPLAB_RUNNER_PYTHON"):
        return
    found = output_of("sh", ROOT / "scripts" / "find_python.sh", *RUNNER_MINORS)
    runner = Environment(RUNNER, found or sys.executable)
    requirements = runner_requirements(everything, cuda)
    runner.install(stamped(*requirements), ["-c", CONSTRAINTS, *requirements], imports="torch")
    if everything and found and platform.system() == "Linux":
        # Only for the tests, and off the path: without CANN it would break `import torch`.
        wheel, target = f"torch-npu=={TORCH_VERSION}", f"{RUNNER.name}/torch-npu"
        runner.install([wheel], ["--no-deps", "--upgrade", "--target", target, wheel])


def set_up(everything: bool) -> Path:
    cuda = cuda_extra()
    if not everything and not LAB.exists() and this_python_runs_the_demo(cuda):
        say(f"set-up: {sys.executable} has all that is needed; with it, `-m lab` is `oplab`")
        return Path(sys.executable)
    with open(__file__) as lock, ThreadPoolExecutor() as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runner = pool.submit(set_up_runner, everything, cuda)
        try:
            python = set_up_lab(everything, cuda)
        finally:
            failure = runner.exception()
    if failure is not None:
        if everything or not isinstance(failure, SetupError):
            raise failure
        say(f"set-up: going on without PyTorch, since {failure}")
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description="Sets up .venv and .venv-runner.")
    parser.add_argument("goal", choices=("demo", "all", "newest"))
    goal = parser.parse_args().goal
    try:
        print(set_up_newest() if goal == "newest" else set_up(everything=goal == "all"))
    except (SetupError, OSError) as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
