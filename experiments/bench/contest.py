"""Compiles every contender side by side; then checks and times them, alone on the GPU."""

import collections
import contextlib
import dataclasses
import math
import os
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from experiments.bench.case import Case, Contender, Job
from experiments.bench.worker import Failed, Worker, lock
from lab import output, runner_process

ROUNDS, CALLS = 3, 5
SUSTAINED_S = 0.5  # of calls that heat the card, and again for each contender
REFERENCE = "the reference"
_TURN_S = 45  # for one request while the GPU is held
_PEERS_SETTINGS = {
    "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLA_FLASH_KDA": "0",  # or FLA would hand its calls to these two peers
    "FLA_FLASH_QLA": "0",
    "TRITON_CACHE_AUTOTUNING": "1",
}


@dataclasses.dataclass
class Outcome:
    """Each field by contender. `facts` has the workers' compile_s, peak_bytes, results and more."""

    case: Case
    facts: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    samples: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # µs
    differences: dict[str, float] = dataclasses.field(default_factory=dict)  # from ours
    absent: dict[str, str] = dataclasses.field(default_factory=dict)  # why it has no time
    sustained_us: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def present(self) -> list[str]:
        names = (*self.case.contenders, REFERENCE)
        return [name for name in names if name in self.facts and name not in self.absent]

    @property
    def us(self) -> dict[str, float]:
        timed = [] if "ours" in self.absent else filter(self.samples.get, self.present)
        return {name: statistics.median(self.samples[name]) for name in timed}

    @property
    def best_peer(self) -> str | None:
        return min(list(self.us)[1:], key=self.us.__getitem__, default=None)

    def contender(self, name: str) -> Contender:
        return self.case.contenders.get(name) or self.case.reference or Contender("")

    def tolerance(self, name: str) -> float:
        own = self.contender(name).tolerance
        return self.case.tolerance if own is None else own

    def judges(self, among: Iterable[str]) -> list[str]:
        able = (name for name in among if name not in self.absent and name != "ours")
        return [name for name in able if self.tolerance(name) < math.inf]

    def to_prepare(self) -> list[str]:
        wanted = list(self.case.contenders)
        wanted += [REFERENCE] if self.case.reference and not self.judges(wanted) else []
        return [name for name in wanted if name not in self.facts | self.absent]

    def check(self) -> None:
        """A peer that differs from ours is dropped; unless most do, and then ours is."""
        for name in self.judges(self.present):
            ours, theirs = (self.facts[each]["results"] for each in ("ours", name))
            try:
                self.differences[name] = self.case.difference(ours, theirs)
            except ValueError:  # other shapes
                self.differences[name] = math.inf
        wrong = {n: d for n, d in self.differences.items() if not d <= self.tolerance(n)}
        if 2 * len(wrong) > len(self.differences):
            listed = ", ".join(f"{name}'s by {d:.2g}" for name, d in wrong.items())
            self.absent["ours"] = f"the results differ from {listed}"
        else:
            self.absent |= {
                n: f"its results differ from the others' by {wrong[n]:.2g}" for n in wrong
            }


def torch_worker() -> Worker:
    variables = _PEERS_SETTINGS | runner_process.environment()
    return Worker(runner_process.find_python(), "experiments.bench.on_torch", variables)


def _jax_worker(allocator: str) -> Worker:
    memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": allocator}
    return Worker(sys.executable, "experiments.bench.on_jax", os.environ | memory)


def _seconds_left(variable: str, default: float) -> Callable[[], float]:
    end = time.monotonic() + float(os.environ.get(variable) or default)
    return lambda: end - time.monotonic()


def _attributes(options: object) -> SimpleNamespace:
    public = {name: getattr(options, name) for name in dir(options) if not name.startswith("_")}
    return SimpleNamespace(**{name: x for name, x in public.items() if not callable(x)})


class _Contest:
    def __init__(self, cases: Sequence[Case], stack: contextlib.ExitStack) -> None:
        self.outcomes, self.stack = [Outcome(case) for case in cases], stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.compile_left = _seconds_left("OPLAB_COMPILE_S", 3600)
        self.left = _seconds_left("OPLAB_LIMIT_S", 86400)
        self.timer = self._own(_jax_worker("default"))
        self.torch_workers: dict[tuple[int, str], Worker] = {}

    def _own(self, worker: Worker) -> Worker:
        self.stack.callback(worker.close)
        return worker

    def _job(self, index: int, name: str) -> Job:
        outcome = self.outcomes[index]
        contender, options = outcome.contender(name), outcome.case.options
        options = options if callable(contender.make) else _attributes(options)
        return Job(contender, options, self.folder / str(index), self.folder / f"{index} {name}")

    def _prepare(self, worker: Worker, queue: collections.deque[tuple[int, str]]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                index, name = queue.popleft()
                outcome, job = self.outcomes[index], self._job(index, name)
                for pause in (3, 10, 20, None):  # until the other workers leave it room
                    try:
                        outcome.facts[name] = worker.ask(self.compile_left(), "prepare", job)
                        said = f"compiled in {outcome.facts[name]['compile_s']:.0f} s"
                    except Failed as error:
                        if pause and "out of memory" in str(error).lower():
                            time.sleep(pause)
                            continue
                        said = outcome.absent[name] = str(error)
                    break
                output.note(f"{outcome.case.name}, {name}: {said}")
                if not worker.running:  # and what it had compiled is lost
                    for key in [
                        key for key, own in list(self.torch_workers.items()) if own is worker
                    ]:
                        if self.outcomes[key[0]].facts.pop(key[1], None):
                            queue.append(key)

    def _compile(self, queue: collections.deque[tuple[int, str]]) -> None:
        worker = self._own(_jax_worker("platform"))  # it gives back what XLA's tuner took
        self._prepare(worker, queue)
        worker.close()

    def prepare(self, entries: Iterable[tuple[int, str]]) -> None:
        """JAX's workers share one queue. A PyTorch peer keeps its kernels in its own workers."""
        for_jax = collections.deque[tuple[int, str]]()
        by_peer: dict[object, list[tuple[int, str]]] = collections.defaultdict(list)
        for index, name in entries:
            contender = self.outcomes[index].contender(name)
            own = for_jax if callable(contender.make) else by_peer[name, contender.process]
            own.append((index, name))
        jobs = int(os.environ.get("OPLAB_JOBS") or min(os.cpu_count() or 1, 16))
        pool, futures = ThreadPoolExecutor(1000), []
        self.stack.callback(pool.shutdown, wait=False)
        for keys in by_peer.values():
            worker = self._own(torch_worker())
            self.torch_workers |= dict.fromkeys(keys, worker)
            futures.append(pool.submit(self._prepare, worker, collections.deque(keys)))
        futures += [pool.submit(self._compile, for_jax) for _ in range(min(jobs, len(for_jax)))]
        try:
            for future in futures:
                future.result()
        except BaseException:  # an interrupt: start nothing more
            self.compile_left = lambda: 0
            raise

    def _ask(self, index: int, name: str, function: str, *arguments: object) -> Any:
        worker = self.torch_workers.get((index, name), self.timer)
        try:
            return worker.ask(min(self.left(), _TURN_S), function, name, *arguments)
        except Failed as error:
            self.outcomes[index].absent[name] = str(error)
            raise

    def _turn(self, index: int, names: Sequence[str], measure: Callable[[], None]) -> None:
        """Loads these contenders, measures, and frees their memory."""
        try:
            for name in names:
                loaded = self._ask(index, name, "load", self._job(index, name))
                self.outcomes[index].facts[name] |= loaded
            measure()
        finally:
            for worker in {self.torch_workers.get((index, name), self.timer) for name in names}:
                with contextlib.suppress(Failed):
                    worker.ask(min(self.left(), _TURN_S), "unload")

    def time(self, index: int) -> None:
        outcome = self.outcomes[index]

        def alternate() -> None:
            outcome.samples = {name: [] for name in outcome.present if name != REFERENCE}
            for _ in range(ROUNDS):  # so that a drift of the clock hits all
                for name, samples in outcome.samples.items():
                    samples += self._ask(index, name, "device_times", CALLS)

        while "ours" not in outcome.absent:
            with contextlib.suppress(Failed):  # then again, without the one that failed
                self._turn(index, outcome.present, alternate)
                us = outcome.us
                outcome.check()
                said = [f"{name} {time:.5g} µs" for name, time in us.items()]
                said += [f"{name} differs by {d:.1g}" for name, d in outcome.differences.items()]
                output.note(f"{outcome.case.name}: {', '.join(said)}")
                return

    def sustain(self, index: int, peer: str) -> None:
        outcome = self.outcomes[index]
        count = round(SUSTAINED_S * 1e6 / outcome.us["ours"] / 2)

        def back_to_back() -> None:
            self._ask(index, "ours", "wall_time", 2 * count)
            order = "ours", peer, peer, "ours"  # the card goes on heating, which this evens out
            us = [self._ask(index, name, "wall_time", count) / count * 1e6 for name in order]
            outcome.sustained_us = {"ours": (us[0] + us[3]) / 2, peer: (us[1] + us[2]) / 2}

        with contextlib.suppress(Failed):
            self._turn(index, ["ours", peer], back_to_back)


def run(cases: Sequence[Case]) -> tuple[list[Outcome], str]:
    """Each case's outcome, and the device's name. Runs that overlap take turns on the GPU."""
    with contextlib.ExitStack() as stack:
        contest = _Contest(cases, stack)
        outcomes = list(enumerate(contest.outcomes))
        for index, case in enumerate(cases):
            (contest.folder / str(index)).write_bytes(pickle.dumps(case.inputs()))
        with lock("gpu", shared=True), ThreadPoolExecutor(1) as beside:
            device = beside.submit(contest.timer.ask, 600, "device")
            for _ in range(2):  # the second time, references for the cases whose peers failed
                wanted = [(i, name) for i, each in outcomes for name in each.to_prepare()]
                contest.prepare(
                    sorted(wanted, key=lambda key: key[1] != "ours")
                )  # if time is short
        with lock("gpu"), stack:  # the workers give back their memory before the next run's turn
            for index, _ in outcomes:
                contest.time(index)
            for index, outcome in outcomes:  # last, since it heats the card
                if outcome.case.sustained and outcome.best_peer:
                    contest.sustain(index, outcome.best_peer)
    return contest.outcomes, device.result()
