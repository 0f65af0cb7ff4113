"""Sharing a sweep among hosts. Each takes the next case that is waiting, so none stands idle."""

import collections
import contextlib
import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from lab import backends, output, sweep
from lab.backends import Entry
from lab.remote import merge, programs
from lab.remote.ssh import Access, Connection
from npu_runner.core import supervisor
from npu_runner.core.remote.programs import NEEDS_LAB
from npu_runner.core.remote.wire import Disconnected, Wire
from npu_runner.store import CASE_FILE, INPUTS_FILE, OUTPUTS_FILE, RUN_FILE, Json, Store, StoreError

type Row = dict[str, Json]

# Seconds before each new try after a drop. A finished case starts the count again.
RECONNECT_DELAYS_S = (0.5, 3.0, 10.0)


def run(
    store: Store,
    names: Sequence[str],
    named: Sequence[str] | None,
    settings: sweep.Settings,
    hosts: Sequence[str],
    access: Access,
) -> list[Row]:
    """Like `sweep.run`, but on `hosts`. Each row also has the host that made the run."""
    for host in hosts:
        access.ssh_command(host)
    if not named:
        raise ValueError("--host needs --backends, such as --backends ascend")
    entries = sweep.resolve_all(named, settings)
    board = _Board(store, settings, entries, names)
    runners = [_Host(host, access, board) for host in dict.fromkeys(hosts)]
    with board.progress, ThreadPoolExecutor(len(runners)) as pool:
        try:
            # A host that fails hands its case back, perhaps after the others have finished.
            while able := [runner for runner in runners if runner.has_work()]:
                for future in as_completed([pool.submit(runner.work) for runner in able]):
                    future.result()
        except BaseException:
            for runner in runners:
                runner.stop()
            raise
    for entry in entries:
        board.give_up(entry, [runner.refusals.get(entry.name) for runner in runners])
    return [board.rows[name, entry.name] for name in names for entry in entries]


class _Board:
    """What is waiting and what is done, for all hosts."""

    def __init__(
        self, store: Store, settings: sweep.Settings, entries: Sequence[Entry], names: Sequence[str]
    ) -> None:
        self.store, self.settings, self.entries = store, settings, entries
        self.programs = {entry.name: programs.describe(entry) for entry in entries}
        self.rows: dict[tuple[str, str], Row] = {}
        self.waiting = {entry.name: collections.deque[str]() for entry in entries}
        self.begun: set[tuple[str, str]] = set()
        for name in names:
            for entry in entries:
                try:
                    if sweep.is_done(store, store.read_case(name), entry, settings):
                        self.add(name, entry, "stored")
                    else:
                        self.waiting[entry.name].append(name)
                        store.mark_pending(name, entry.name)
                except StoreError as error:
                    self.add(name, entry, "failed", str(error))
        self.progress = output.Progress("running", sum(map(len, self.waiting.values())))

    def add(self, case: str, entry: Entry, status: str, reason: str = "", host: str = "") -> None:
        row = {"case": case, "backend": entry.name, "status": status, "reason": reason}
        self.rows[case, entry.name] = row | {"ok": status in ("ok", "stored"), "host": host}

    def give_up(self, entry: Entry, refusals: Sequence[tuple[str, str] | None]) -> None:
        """Records why no host ran the cases that are still waiting."""
        causes = [refusal for refusal in refusals if refusal]
        status = "failed" if any(status == "failed" for status, _ in causes) else "unavailable"
        reason = " | ".join(reason for _, reason in causes)
        for name in self.waiting[entry.name]:
            outcome = supervisor.Outcome(name, status, reason, started=False)
            supervisor.record(self.store, entry.name, outcome)
            self.add(name, entry, status, reason)


class _Host:
    def __init__(self, name: str, access: Access, board: _Board) -> None:
        self._name, self._access, self._board = name, access, board
        self.refusals: dict[str, tuple[str, str]] = {}  # backend -> a run's status and reason
        self._connection: Connection | None = None
        self._stopping = threading.Event()
        self._reached, self._drops = False, 0

    def has_work(self) -> bool:
        return any(map(self._can_take, self._board.entries))

    def stop(self) -> None:
        self._stopping.set()
        if self._connection:
            self._connection.abort()

    def work(self) -> None:
        while self.has_work() and (trouble := self._connect_and_work()):
            if not self._reached or self._drops == len(RECONNECT_DELAYS_S):
                for entry in self._board.entries:
                    self._refuse(entry, "failed", trouble)
            elif not self._stopping.is_set():
                output.note(f"{self._name}: {trouble}; connecting again")
                self._stopping.wait(RECONNECT_DELAYS_S[self._drops])
                self._drops += 1

    def _can_take(self, entry: Entry) -> bool:
        waiting = self._board.waiting[entry.name]
        return bool(waiting) and entry.name not in self.refusals and not self._stopping.is_set()

    def _refuse(self, entry: Entry, status: str, reason: str) -> None:
        if self._can_take(entry):
            output.note(f"{self._name} cannot run {entry.name}: {reason}")
        self.refusals.setdefault(entry.name, (status, f"{self._name}: {reason}"))

    def _connect_and_work(self) -> str | None:
        """Runs cases until none is left for this host. If the connection fails, returns why."""
        board, access = self._board, self._access
        in_runner = any(entry.factory == backends.RUNNER for entry in board.entries)
        python = access.runner_python if in_runner else access.lab_python
        self._connection = connection = Connection(self._name, access, python)
        trouble = None
        try:
            connection.greet(board.settings.timeout_s + supervisor.START_ALLOWANCE_S)
            self._reached = True
            for entry in filter(self._can_take, board.entries):
                self._run_backend(connection.wire, entry)
        except Disconnected as error:
            trouble = str(error)
        finally:
            last_words = connection.close()
        return trouble and f"{trouble}: {last_words}".rstrip(": ")

    def _run_backend(self, wire: Wire, entry: Entry) -> None:
        board, in_lab = self._board, entry.factory != backends.RUNNER
        start = {
            "program": board.programs[entry.name],
            "arguments": sweep.worker_arguments("", entry, board.settings),  # it adds its store
            "timeout_s": board.settings.timeout_s,
            "lab_python": self._access.lab_python,
        }
        wire.send(start)
        if refusal := wire.receive()["refusal"]:
            status, reason = refusal
            if in_lab and status == "failed":
                reason += f"; --host-python {NEEDS_LAB}"
            return self._refuse(entry, status, reason)
        waiting = board.waiting[entry.name]
        while self._can_take(entry):
            try:
                name = waiting.popleft()
            except IndexError:  # another host took the last
                return
            try:
                board.add(name, entry, *self._run_case(wire, entry, name), self._name)
            except StoreError as error:
                board.add(name, entry, "failed", str(error), self._name)
            except Disconnected:
                waiting.appendleft(name)
                raise
            self._drops = 0
            board.progress.advance(f"{entry.name} on {name} at {self._name}")

    def _run_case(self, wire: Wire, entry: Entry, name: str) -> tuple[str, str]:
        board, store = self._board, self._board.store
        case, folder = store.read_case(name), store.case_dir(name)
        store.verify_inputs(case)
        # After a drop, a run that waits on the host is this sweep's own.
        again = board.settings.again and (name, entry.name) not in board.begun
        board.begun.add((name, entry.name))
        manifest = json.dumps(json.loads((folder / CASE_FILE).read_bytes()))
        wire.send({"manifest": manifest, "again": again})
        wire.send({}, [folder / INPUTS_FILE] if wire.receive()["send_inputs"] else [])
        with merge.staging(store) as incoming:
            wire.receive(incoming.run_dir(name, entry.name), [RUN_FILE, OUTPUTS_FILE])
            try:
                run, _ = merge.adopt(store, case, incoming, entry.name, {"host": self._name})
            finally:
                # A drop here shows at the next request; this run is safe either way.
                with contextlib.suppress(Disconnected):
                    wire.send({})
        return run.status, run.reason
