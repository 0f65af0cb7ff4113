"""Compiles for a TPU in a child process: libtpu is set up once, at load, and can abort."""

import atexit
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from lab.cycles import chips, dump
from lab.cycles.child import REASON_LENGTH, Job
from lab.cycles.programs import BadProgram, Lower, OnOneDevice
from lab.cycles.row import Row
from lab.devices import NO_LIBTPU

CHIPS = tuple(chips.TABLE)
TIMEOUT = 600.0


def available() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def estimate(
    function: Callable[..., object],
    *arguments: object,
    chip: str = "v4",
    vmem: bool = False,
    name: str | None = None,
    **options: Any,
) -> Row:
    """Compiles `function(*arguments)` for a TPU, and counts and times the compiler's bundles.

    Args:
      function: anything that `jax.jit` takes; closures and lambdas too.
      arguments: arrays, `ShapeDtypeStruct`s or types such as "f32[8,128]". Values are used
        only if they are integers, such as lengths and block tables.
      chip: "v4", "v5e", "v5p", "v6e" or "v7x".
      vmem: wraps a pure function in a Pallas kernel whose inputs and results lie in VMEM.
      name: the row's name.
      options: `trips`, `timeout` and `keep`, as for `estimate_lowered`.

    Returns:
      A row. If the function does not compile, `row.ok` is false and `row.reason` says why.
    """
    lower = OnOneDevice(function, arguments, vmem)
    return estimate_lowered(lower, chip=chip, name=name or _name_of(function), **options)


def floor(
    function: Callable[..., object],
    *arguments: object,
    chip: str = "v4",
    vmem: bool = False,
    name: str | None = None,
    timeout: float = TIMEOUT,
) -> Row:
    """Like `estimate`, with no libtpu: only lowers the function, and gives its roofline floor."""
    _check(chip, timeout)
    lower = OnOneDevice(function, arguments, vmem)
    return _child().run(Job(lower, name or _name_of(function), chip, 1, None, True), timeout)


def estimate_lowered(
    lower: Lower,
    *,
    chip: str = "v4",
    name: str = "program",
    trips: int = 1,
    timeout: float = TIMEOUT,
    keep: str | os.PathLike[str] | None = None,
) -> Row:
    """`estimate` for a program that lowers itself, such as a sharded one.

    Args:
      lower: is given the four devices of a slice, and returns `jax.jit(f).lower(...)`.
      trips: how many iterations to assume for a loop whose length depends on the inputs.
      timeout: seconds after which the compiler is stopped, and the row fails.
      keep: a folder that receives the compiler's listings.
    """
    _check(chip, timeout)
    if trips < 1:
        raise ValueError(f"trips={trips} must be at least 1")
    if not available():
        raise ValueError(f"{NO_LIBTPU}; cycles.floor works without it")
    job = Job(lower, name, chip, trips, Path(keep).absolute() if keep else None)
    return _child().run(job, timeout)


def _check(chip: str, timeout: float) -> None:
    if chip not in CHIPS:
        raise ValueError(f"chip={chip!r} must be one of {', '.join(CHIPS)}")
    if not timeout > 0:
        raise ValueError(f"timeout={timeout} must be a positive number of seconds")


def _name_of(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", "function"))


class _Child:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="oplab-cycles-")
        root = Path(self.folder.name)
        self.log = root / "log"
        self.connection, theirs = multiprocessing.Pipe()
        start = (
            f"import sys; sys.path[:] = {_search_path()!r}; import lab.cycles.child as c; c.main()"
        )
        with theirs, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), str(root / "dump")],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment(root),
            )
        atexit.register(self.close)

    def run(self, job: Job, timeout: float) -> Row:
        pickled = cloudpickle.dumps(job)
        answer = None
        try:
            self.log.write_bytes(b"")
            self.connection.send((_search_path(), pickled))
            if not self.connection.poll(min(timeout, 1e6)):
                return Row(job.name, job.chip, "failed", f"no result after {timeout:g} s")
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            return Row(job.name, job.chip, "failed", self.last_words())
        finally:
            if answer is None:  # it is dead, or still busy with this job
                self.close()
        if isinstance(answer, BadProgram):
            raise answer
        return answer

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        lines = self.log.read_text(errors="replace").strip().splitlines()
        fatal = [line.partition("] ")[2] for line in lines if re.match(r"F\d{4} ", line)]
        words = fatal[0] if fatal else lines[-1] if lines else "no message"
        status = self.process.returncode
        return f"the compiler's process died (status {status}): {words}"[:REASON_LENGTH]

    def close(self) -> None:
        _child.cache_clear()
        atexit.unregister(self.close)
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.folder.cleanup()


@functools.cache
def _child() -> _Child:
    """One process serves every call, and is replaced when it dies."""
    return _Child()


def _search_path() -> list[str]:
    return [os.path.abspath(each) for each in (*sys.path, str(Path(__file__).parents[2]))]


def environment(folder: Path) -> dict[str, str]:
    """What libtpu needs in order to compile with no TPU, and to dump its bundles in `folder`."""
    flags = (
        f"--xla_jf_dump_to={folder / 'dump'} --xla_jf_dump_llo_text=true "
        f"--xla_jf_dump_llo_pass_label_regex={dump.PASSES}"
    )
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a cached program dumps nothing
        "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud metadata server who it is
        "TPU_ACCELERATOR_TYPE": "v4-8",  # the topology that is asked for overrides it
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {flags}".strip(),
    }
