"""A whole call: its top level runs one op after another, each on all the chip's cores."""

import collections
import dataclasses
import math
from collections.abc import Mapping

from lab.cycles import machine
from lab.cycles.blocks import Code
from lab.cycles.chips import HBM, Chip
from lab.cycles.core import Tally
from lab.cycles.dma import Engine
from lab.cycles.replay import Replay, Tables, run_together


@dataclasses.dataclass(frozen=True, eq=False)
class OpRun:
    name: str  # of the op whose code it ran
    replays: list[Replay]  # one a core
    cycles: float
    hbm_cycles: float


@dataclasses.dataclass(frozen=True)
class Timeline:
    chip: Chip
    top: Replay
    calls: list[tuple[str, OpRun]]  # in order, by the op's own name
    cycles: float
    hbm_cycles: float  # for which the HBM bus is busy

    @property
    def runs(self) -> collections.Counter[OpRun]:
        return collections.Counter(run for _, run in self.calls)

    @property
    def replays(self) -> list[Replay]:
        return [self.top, *(each for run in self.runs for each in run.replays)]

    @property
    def microseconds(self) -> float:
        return self.cycles / self.chip.megahertz

    def stalls(self) -> Tally:
        """The first core's cycles from inputs ready in VMEM to results ready there, by cause."""
        stalls: Tally = collections.Counter()
        for run, count in self.runs.items():
            first = run.replays[0]
            stalls.update({cause: cycles * count for cause, cycles in first.spent.items()})
            stalls["between ops"] += sum(first.untimed_bundles()) * count
            stalls["on-chip DMA"] += round(first.waited_on_chip) * count
        ends = [self.calls[at][1].replays[0] for at in (0, -1)] if self.calls else []
        if ends:
            stalls["between ops"] -= ends[0].untimed_bundles()[0] + ends[1].untimed_bundles()[1]
        if self.chip.has_issue_model:
            overlap = min(ends[1].vector_lag, machine.WRAPPER_OVERLAP) if ends else 0
            stalls["timing wrapper"] = machine.WRAPPER_CYCLES + machine.WRAPPER_OVERLAP - overlap
        return +stalls


def simulate(
    chip: Chip,
    top: Code,
    ops: Mapping[str, tuple[str, Code]],
    tables: Mapping[str, Tables],
    trips: int,
) -> Timeline:
    """`ops` gives each op the name and the code of the one whose code it shares."""
    timeline = _simulate(chip, top, ops, tables, trips)
    pipelines = {each.code: found for each in timeline.replays if (found := each.pipelines())}
    for code, found in pipelines.items():
        code.pipelines = found
    return _simulate(chip, top, ops, tables, trips) if pipelines else timeline


def _simulate(
    chip: Chip,
    code: Code,
    ops: Mapping[str, tuple[str, Code]],
    tables: Mapping[str, Tables],
    trips: int,
) -> Timeline:
    engine, calls = Engine(chip), []
    top = Replay(code, engine, trips=trips)
    alone: dict[str, OpRun] = {}  # runs that shared the buses with nothing, and so repeat
    start, end = math.inf, 0.0
    for request in top.course():
        if isinstance(request, tuple):
            while engine.semaphores[request[0]] < request[1] and engine.finish_next():
                top.clock = max(top.clock, engine.now)
        elif request in ops:
            name, op = ops[request]
            start = min(start, top.clock)
            key, idle = request if request in tables else name, engine.idle
            if idle and (run := alone.get(key)):
                engine.busy[HBM] += run.hbm_cycles
            else:
                cores = range(chip.cores if op.reads_core_id else 1)
                replays = [Replay(op, engine, core, trips, tables.get(request)) for core in cores]
                run = _run(name, replays, engine, top.clock)
                alone |= {key: run} if idle else {}
            calls.append((request, run))
            end = top.clock = top.clock + run.cycles
            if not all(each.finished for each in run.replays):
                break
    cycles = max(end, engine.now) - min(start, top.first_dma)
    return Timeline(chip, top, calls, max(cycles, 0.0), engine.busy[HBM])


def _run(name: str, replays: list[Replay], engine: Engine, start: float) -> OpRun:
    busy = engine.busy[HBM]
    for each in replays:
        each.clock = start
    run_together(replays, engine)
    cycles = max(each.clock for each in replays) - start
    return OpRun(name, replays, cycles, engine.busy[HBM] - busy)
