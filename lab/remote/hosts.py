"""Sharing a sweep among hosts. Each takes the next case that is waiting, so none stands idle."""

import contextlib
import dataclasses
from collections.abc import Sequence

from lab import output, sweep
from lab.backends import Entry
from lab.remote import merge, programs
from lab.remote.ssh import Access, Connection, send_case
from npu_runner.core import supervisor
from npu_runner.core.remote.programs import NEEDS_LAB
from npu_runner.core.remote.wire import Disconnected, Wire
from npu_runner.store import OUTPUTS_FILE, RUN_FILE, Json, Run, Store, StoreError

# Seconds before each new try after a drop. A finished case starts the count again.
RECONNECT_DELAYS_S = (0.5, 3.0, 10.0)


def run(
    store: Store,
    names: Sequence[str],
    named: Sequence[str] | None,
    settings: sweep.Settings,
    hosts: Sequence[str],
    access: Access,
) -> list[sweep.Row]:
    """Like `sweep.run`, but on `hosts`. Each row also has the host that made the run."""
    for host in hosts:
        access.ssh_command(host)
    if not named:
        raise ValueError("--host needs --backends, such as --backends ascend")
    entries = sweep.resolve_all(named, settings)
    described = {entry.name: programs.describe(entry) for entry in entries}
    board, begun = sweep.Board(store, settings, entries, names), set[tuple[str, str]]()
    runners = [_Host(host, access, board, described, begun) for host in dict.fromkeys(hosts)]

    def stop() -> None:
        board.stopping.set()
        for runner in runners:
            if runner.connection:
                runner.connection.abort()

    with board.progress:
        # A host that fails hands its case back, perhaps after the others have finished.
        while able := [runner.work for runner in runners if runner.has_work()]:
            sweep.in_parallel(able, len(able), stop)
    for entry in entries:  # why no host ran the cases that are still waiting
        causes = [x.refusals[entry.name] for x in runners if entry.name in x.refusals]
        status = "failed" if any(status == "failed" for status, _ in causes) else "unavailable"
        reason = " | ".join(reason for _, reason in causes)
        for name in board.waiting[entry.name]:
            store.offer_run(store.read_case(name), Run(entry.name, status, reason), tried=False)
            board.add(name, entry, status, reason)
    return [row | {"host": row.get("host", "")} for row in board.rows()]


@dataclasses.dataclass
class _Host:
    name: str
    access: Access
    board: sweep.Board
    programs: dict[str, Json]  # by backend
    begun: set[tuple[str, str]]  # the cases and backends that any host was sent
    # backend -> a run's status and reason
    refusals: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    connection: Connection | None = None
    _reached: bool = False
    _drops: int = 0

    def has_work(self) -> bool:
        return any(map(self._can_take, self.board.entries))

    def work(self) -> None:
        while self.has_work() and (trouble := self._connect_and_work()):
            if not self._reached or self._drops == len(RECONNECT_DELAYS_S):
                for entry in self.board.entries:
                    self._refuse(entry, "failed", trouble)
            elif not self.board.stopping.is_set():
                output.note(f"{self.name}: {trouble}; connecting again")
                self.board.stopping.wait(RECONNECT_DELAYS_S[self._drops])
                self._drops += 1

    def _can_take(self, entry: Entry) -> bool:
        is_open = entry.name not in self.refusals and not self.board.stopping.is_set()
        return is_open and bool(self.board.waiting[entry.name])

    def _refuse(self, entry: Entry, status: str, reason: str) -> None:
        if self._can_take(entry):
            output.note(f"{self.name} cannot run {entry.name}: {reason}")
        self.refusals.setdefault(entry.name, (status, f"{self.name}: {reason}"))

    def _connect_and_work(self) -> str:
        """Runs cases until none is left for this host. If the connection fails, returns why."""
        board, access = self.board, self.access
        in_lab = all(entry.in_lab for entry in board.entries)
        python = access.lab_python if in_lab else access.runner_python
        with Connection(self.name, access, python) as self.connection:
            self.connection.greet(board.settings.timeout_s + supervisor.START_ALLOWANCE_S)
            self._reached = True
            for entry in filter(self._can_take, board.entries):
                self._run_backend(self.connection.wire, entry)
        return self.connection.trouble

    def _run_backend(self, wire: Wire, entry: Entry) -> None:
        board = self.board
        start = {
            "program": self.programs[entry.name],
            "arguments": sweep.worker_arguments("", entry, board.settings),  # it adds its store
            "timeout_s": board.settings.timeout_s,
            "lab_python": self.access.lab_python,
        }
        wire.send(start)
        if refusal := wire.receive()["refusal"]:
            status, reason = refusal
            if entry.in_lab and status == "failed":
                reason += f"; --host-python {NEEDS_LAB}"
            return self._refuse(entry, status, reason)
        while name := board.take(entry):
            try:
                board.add(name, entry, *self._run_case(wire, entry, name), host=self.name)
            except StoreError as error:
                board.add(name, entry, "failed", str(error), host=self.name)
            except Disconnected:
                board.waiting[entry.name].appendleft(name)
                raise
            self._drops = 0
            board.progress.advance(f"{entry.name} on {name} at {self.name}")

    def _run_case(self, wire: Wire, entry: Entry, name: str) -> tuple[str, str]:
        board, store = self.board, self.board.store
        # After a drop, a run that waits on the host is this sweep's own.
        again = board.settings.again and (name, entry.name) not in self.begun
        self.begun.add((name, entry.name))
        case = send_case(wire, store, name, again=again)
        with merge.staging(store) as incoming:
            wire.receive(incoming.run_dir(name, entry.name), [RUN_FILE, OUTPUTS_FILE])
            try:
                run, _ = merge.adopt(store, case, incoming, entry.name, {"host": self.name})
            finally:
                # A drop here shows at the next request; this run is safe either way.
                with contextlib.suppress(Disconnected):
                    wire.send({})
        return run.status, run.reason
