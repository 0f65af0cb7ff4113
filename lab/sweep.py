"""Running backends on stored cases: each in its own process, and only what is not yet done."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from lab import backends, devices, output, turns
from lab.backends import Entry
from lab.ops import OPS
from npu_runner.core import supervisor
from npu_runner.core.supervisor import Outcome, Supervisor
from npu_runner.store import UNASKED, Case, Store, StoreError

type Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    repeats: int = 15  # timed calls; 0 for no timing
    warmup: int = 3
    timeout_s: float = 600.0  # for one backend on one case
    runner_python: str | None = None
    again: bool = False  # also run what the store already holds
    # Processes at once, which take turns to be timed. None gives a timed backend the machine.
    jobs: int | None = None
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for the backends


def worker_arguments(store_path: str, entry: Entry, settings: Settings) -> list[str]:
    """The command line of `npu_runner.worker`, which then reads case names from its input."""
    options = {**settings.options, **entry.options}
    return [
        f"--store={store_path}",
        f"--backend={entry.name}",
        f"--repeats={settings.repeats}",
        f"--warmup={settings.warmup}",
        "--cases-from=-",
        *(f"--option={key}={value}" for key, value in options.items()),
    ]


class Session(Supervisor):
    """One backend's process on this machine, kept alive for many cases. Every run is stored."""

    def __init__(self, store: Store, entry: Entry, settings: Settings) -> None:
        self.entry, self._store = entry, store
        arguments = worker_arguments(str(store.root.absolute()), entry, settings)
        launch = backends.launch(entry, arguments, settings.runner_python)
        super().__init__(launch, settings.timeout_s)

    def run(self, case: str) -> Outcome:
        outcome = super().run(case)
        with contextlib.suppress(StoreError):  # the outcome already says what is wrong
            supervisor.record(self._store, self.entry.name, outcome)
        return outcome


def resolve_all(named: Sequence[str], settings: Settings) -> list[Entry]:
    entries = [backends.resolve(name, settings.options.get("framework")) for name in named]
    for name, count in collections.Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(f"{count} backends would be stored as {name!r}; rename one's file")
    return entries


def entries_of(named: Sequence[str] | None, settings: Settings) -> list[Entry]:
    """The named backends, or the whole table. ValueError for one that cannot be launched."""
    entries = resolve_all(list(backends.BACKENDS) if named is None else named, settings)
    for entry in entries:
        backends.launch(entry, [], settings.runner_python)
    return entries


def is_done(store: Store, case: Case, entry: Entry, settings: Settings) -> bool:
    """Whether the store holds an intact run that answers the same question."""
    if settings.again or store.is_pending(case.name, entry.name):
        return False
    run = store.good_run(case, entry.name)
    if run is None or run.versions.get("source") != entry.source:
        return False
    if entry.source and backends.edited_files(run, Path(entry.options["file"])):
        return False
    try:
        if not run.is_estimate:
            store.read_outputs(case, run)
    except StoreError:
        return False
    return run.timing is not None or not (entry.timed and settings.repeats)


def run(
    store: Store,
    names: Sequence[str],
    named: Sequence[str] | None = None,
    settings: Settings | None = None,
) -> list[Row]:
    """Runs the `named` backends, or all that this machine has, on the cases `names`.

    Each row has case, backend, status, reason and ok. The status is a run's, "stored" for a run
    that was already there, or "skipped". A backend that was not named may be absent or refuse a
    case and still be ok; an absent one gets a single row, whose case is None.
    """
    settings = settings or Settings()
    entries = entries_of(named, settings)
    with tempfile.TemporaryDirectory(prefix="oplab-turns-") as folder:
        if settings.jobs:
            options = {**settings.options, turns.OPTION: folder}
            settings = dataclasses.replace(settings, options=options)
        board = _Sweep(store, settings, entries, names, asked=named is not None)
        board.run()
    return board.rows()


def in_parallel(jobs: Iterable[Callable[[], None]], at_once: int, stop: Callable[[], None]) -> None:
    """If a job fails, or on Ctrl-C, `stop` must make the others end."""
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for future in as_completed([pool.submit(job) for job in jobs]):
                future.result()
        except BaseException:
            stop()
            raise


@dataclasses.dataclass
class Board:
    """What a sweep has done and what is waiting."""

    store: Store
    settings: Settings
    entries: Sequence[Entry]
    names: Sequence[str]
    asked: bool = True  # backends that were not may decline

    def __post_init__(self) -> None:
        self._rows: dict[tuple[str | None, str], Row] = {}
        self._marked: set[tuple[str, str]] = set()  # as pending, and by this sweep
        self.waiting = {x.name: collections.deque(self._still_to_run(x)) for x in self.entries}
        self.progress = output.Progress("running", sum(map(len, self.waiting.values())))
        self.stopping = threading.Event()

    def take(self, entry: Entry) -> str | None:
        """The backend's next case, unless another thread took the last."""
        with contextlib.suppress(IndexError):
            return None if self.stopping.is_set() else self.waiting[entry.name].popleft()
        return None

    def add(
        self, case: str | None, entry: Entry, status: str, reason: str = "", **more: str
    ) -> None:
        ok = status in ("ok", "stored") or (not self.asked and status != "failed")
        row = {"case": case, "backend": entry.name, "status": status, "reason": reason, "ok": ok}
        self._rows[case, entry.name] = row | more

    def rows(self) -> list[Row]:
        keys = itertools.product(dict.fromkeys([*self.names, None]), self.waiting)
        return [self._rows[key] for key in keys if key in self._rows]

    def _still_to_run(self, entry: Entry) -> list[str]:
        if not self.asked and (reason := devices.absent(entry.device)):
            self.add(None, entry, "unavailable", reason)
            return []
        waiting = []
        for name in self.names:
            try:
                case = self.store.read_case(name)
                most = OPS[case.op].most_interpreted
            except (StoreError, ValueError) as error:
                self.add(name, entry, "failed", str(error))
                continue
            elements = sum(math.prod(tensor["shape"]) for tensor in case.tensors.values())
            if is_done(self.store, case, entry, self.settings):
                self.add(name, entry, "stored")
            elif entry.interpreted and not self.asked and elements > most:
                reason = "large for an interpreter; name it in --backends to run it"
                self.add(name, entry, "skipped", reason)
            else:
                waiting.append(name)
                if not self.store.is_pending(name, entry.name):
                    self.store.mark_pending(name, entry.name)
                    self._marked.add((name, entry.name))
        return waiting


class _Sweep(Board):
    """On this machine."""

    def run(self) -> None:
        entries, self._sessions = self.entries, list[Session]()
        with self.progress:
            if jobs := self.settings.jobs:
                # The runner compiles little, so it gains nothing from a second process.
                shared = [entry for entry in entries if entry.in_lab]
                self._run_lanes([*entries, *shared * (min(jobs, len(self.names)) - 1)], jobs)
            else:
                self._run_lanes([x for x in entries if not x.timed], devices.cpu_count())
                self._run_lanes([x for x in entries if x.timed], 1)

    def _run_lanes(self, lanes: Sequence[Entry], at_once: int) -> None:
        def stop() -> None:
            self.stopping.set()
            for session in self._sessions:
                session.cancel()

        in_parallel((functools.partial(self._lane, entry) for entry in lanes), at_once, stop)

    def _lane(self, entry: Entry) -> None:
        """One process, which takes cases until its backend has none left."""
        with Session(self.store, entry, self.settings) as session:
            self._sessions.append(session)
            while self.waiting[entry.name] and not self.stopping.is_set():
                refusal = session.start()
                if refusal and refusal[0] == "unavailable" and not self.asked:
                    self.add(None, entry, *refusal)
                    for case, backend in self._marked:
                        if backend == entry.name:
                            self.store.clear_pending(case, backend)
                    return
                if name := self.take(entry):
                    # The lab's own backends take their turn only to be timed.
                    with turns.take({} if entry.in_lab else self.settings.options):
                        outcome = session.run(name)
                    self._finish(entry, outcome)

    def _finish(self, entry: Entry, outcome: Outcome) -> None:
        if outcome.status == "unsupported" and not self.asked:
            run = dataclasses.replace(outcome.as_run(entry.name), details={UNASKED: True})
            self.store.write_run(self.store.read_case(outcome.case), run)
        self.add(outcome.case, entry, outcome.status, outcome.reason)
        self.progress.advance(f"{entry.name} on {outcome.case}")
