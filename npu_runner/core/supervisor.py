"""The parent's side of `worker`: one process for many cases, a time limit, and restarts.

Needs only the standard library and the store, and knows nothing of where the process runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TypeVar

from npu_runner.store import Json, Run, Store
from npu_runner.worker import MAX_REASON_LENGTH

START_ALLOWANCE_S = 30.0  # beyond a case's limit, to import a framework and open a device
EXIT_GRACE_S = 5.0
_POLL_S = 0.2
_Self = TypeVar("_Self")


@dataclass(frozen=True)
class Launch:
    """How to start a worker that reads case names from standard input (`--cases-from -`)."""

    argv: Sequence[str]
    env: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Outcome:
    case: str
    status: str  # one of store.STATUSES
    reason: str = ""
    stored: bool = False  # whether the worker wrote the run; if not, see `record`
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    started: bool = True  # False if the backend never came up

    def as_run(self, backend: str) -> Run:
        return Run(backend, self.status, self.reason, self.device, self.versions)


class _Lost(Exception):
    """The process died or ran out of time; the message says which."""


class Supervisor:
    """Keeps one worker alive, and starts another after a crash or a hang."""

    def __init__(self, launch: Launch, time_limit_s: float) -> None:
        self._launch, self._limit_s = launch, time_limit_s
        self._start_limit_s = time_limit_s + START_ALLOWANCE_S
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._pending = b""
        self._greeting: dict[str, Json] = {}
        self._refusal: tuple[str, str] | None = None
        self._cancelled = threading.Event()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop(EXIT_GRACE_S if error_type is None else 0.0)

    def cancel(self) -> None:
        """From any thread: makes the call in progress raise KeyboardInterrupt."""
        self._cancelled.set()

    def start(self) -> tuple[str, str] | None:
        """Starts the worker if need be. If it cannot run cases: a run's status, and the reason."""
        if self._process is None and self._refusal is None:
            try:
                self._spawn()
                self._greeting = self._wait_for(("ready", "unavailable"), self._start_limit_s)
            except (OSError, _Lost) as error:
                self._refusal = "failed", f"it did not start: {error}"
            else:
                if self._greeting["event"] == "unavailable":
                    self._refusal = "unavailable", str(self._greeting.get("reason"))
            if self._refusal:
                self._stop(0.0)
        return self._refusal

    def run(self, case: str) -> Outcome:
        # A worker quits after a case that leaves its device unusable, so the next gets two tries.
        for _ in range(2):
            if refusal := self.start():
                return Outcome(case, *refusal, started=False)
            taken = False
            try:
                assert self._process is not None and self._process.stdin is not None
                with contextlib.suppress(OSError):  # a dead process shows in the wait below
                    self._process.stdin.write(f"{case}\n".encode())
                self._wait_for(("start",), self._start_limit_s)
                taken = True
                event = self._wait_for(("finish",), self._limit_s)
                return self._outcome(case, event["status"], event["reason"], event["stored"])
            except _Lost as error:
                self._stop(0.0)
                reason = str(error)
            if taken:
                break
        return self._outcome(case, "failed", reason)

    def _outcome(self, case: str, status: str, reason: str, stored: bool = False) -> Outcome:
        device, versions = self._greeting.get("device", ""), self._greeting.get("versions", {})
        return Outcome(case, status, reason, stored, device, versions)

    def _spawn(self) -> None:
        self._pending = b""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(self._launch.argv),
            env=self._launch.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("OPLAB_TRACEBACK") else self._log,
            bufsize=0,
            start_new_session=True,  # so that its children can be ended too
        )

    def _wait_for(self, kinds: Sequence[str], limit_s: float) -> dict[str, Json]:
        deadline = time.monotonic() + limit_s
        while True:
            line, newline, rest = self._pending.partition(b"\n")
            if not newline:
                self._pending += self._read(deadline, limit_s)
                continue
            self._pending = rest
            with contextlib.suppress(ValueError):  # such as a login banner
                event = json.loads(line)
                if isinstance(event, dict) and event.get("event") in kinds:
                    return event

    def _read(self, deadline: float, limit_s: float) -> bytes:
        process = self._process
        assert process is not None and process.stdout is not None
        while True:
            if self._cancelled.is_set():
                raise KeyboardInterrupt
            # Asked before the pipe, which a child of the process may hold open after its death.
            dead = process.poll() is not None
            if select.select([process.stdout], [], [], 0 if dead else _POLL_S)[0]:
                if data := os.read(process.stdout.fileno(), 1 << 16):
                    return data
                dead = True
            if dead:
                raise _Lost(self._cause_of_death(process))
            if time.monotonic() > deadline:
                raise _Lost(
                    f"timed out after {limit_s:g} s and was killed; --timeout sets the limit"
                )

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        try:
            status = process.wait(EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            return "the process closed its output"
        cause = f"the process exited with status {status}"
        if status < 0:
            names = {number.value: number.name for number in signal.Signals}
            cause = f"the process was killed by {names.get(-status, f'signal {-status}')}"
            if -status == signal.SIGKILL:
                cause += ", perhaps for want of memory"
        assert self._log is not None
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace")
        last = last_words(tail)
        return f"{cause}; it last printed: {last}"[:MAX_REASON_LENGTH] if last else cause

    def _stop(self, grace_s: float) -> None:
        process, log = self._process, self._log
        self._process = self._log = None
        if log is not None:
            log.close()
        if process is None:
            return
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace_s)
            if process.poll() is None:
                process.send_signal(signal.SIGINT)  # lets it remove a half-written file
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            # A process stuck in a device driver ignores even SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_GRACE_S)
            process.stdout.close()


def last_words(log: str) -> str:
    """A process's last line. torch_npu follows every traceback with one that says nothing."""
    lines = (line.strip() for line in reversed(log.splitlines()))
    return next((line for line in lines if line and "ERR99999" not in line), "")


def record(store: Store, backend: str, outcome: Outcome) -> None:
    """Writes the run that the worker could not."""
    if not outcome.stored:
        store.offer_run(
            store.read_case(outcome.case), outcome.as_run(backend), tried=outcome.started
        )
