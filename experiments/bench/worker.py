"""A process that runs a module's functions on request, and may crash or hang; and file locks."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_GRACE_S = 10  # for a request to end by itself once its time is up


class Failed(Exception):
    """A request raised an error, ended its process or ran out of time."""


class _Late(BaseException):
    """Not an Exception, which a peer's tuner would catch."""


@contextlib.contextmanager
def lock(name: str, shared: bool = False) -> Iterator[None]:
    """Among all processes of this machine. One that crashes cannot keep it."""
    path = Path(tempfile.gettempdir()) / f"pallas-fa-{name}.lock"
    with open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)) as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


class Worker:
    """It starts at the first request, and again after it has ended."""

    def __init__(self, python: str, module: str, variables: Mapping[str, str]) -> None:
        self._command, self._variables = [python, "-m", module], variables
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(self, seconds: float, function: str, *arguments: object) -> Any:
        if seconds <= 0:
            raise Failed("no time was left")
        if self._process is None:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [*self._command, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdout=2,  # compilers print
                    cwd=_ROOT,
                    env=self._variables,
                    process_group=0,
                )
        try:
            self._connection.send((seconds, function, arguments))
            if not self._connection.poll(seconds + _GRACE_S):
                self.close()
                raise Failed(f"no answer in {seconds:.0f} s")
            error, broken, result = self._connection.recv()
        except (EOFError, OSError):
            raise Failed(f"its process ended with status {self.close()}") from None
        if broken:
            self.close()
        if error:
            raise Failed(error)
        return result

    def close(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its compilers
        self._connection.close()
        return process.wait()


def serve(functions: Mapping[str, Any], touch_device: Callable[[], object]) -> None:
    """The worker's side. After an error, `touch_device` shows whether it can go on."""

    def late(*_: object) -> None:
        raise _Late("its time was up")

    signal.signal(signal.SIGALRM, late)
    with contextlib.suppress(EOFError), Connection(int(sys.argv.pop())) as connection:
        while True:
            seconds, function, arguments = connection.recv()
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # again, if a cleanup waits
                try:
                    reply = "", False, functions[function](*arguments)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except (Exception, _Late) as error:  # a peer may refuse a case in any way
                if not isinstance(error, ModuleNotFoundError | _Late):
                    traceback.print_exc(-8)
                text = f"{type(error).__name__.lstrip('_')}: {error}".splitlines()[0][:200]
                reply = text, True, None
            if reply[0]:
                with contextlib.suppress(Exception):
                    touch_device()
                    reply = text, False, None
            connection.send(reply)
