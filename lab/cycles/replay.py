"""One core's way through one op: its branches, its loops, and its waits for DMAs."""

import collections
import dataclasses
import math
from collections.abc import Generator, Mapping, Sequence

from lab.cycles import blocks, machine
from lab.cycles.blocks import Code, Span, Timing
from lab.cycles.chips import HBM
from lab.cycles.core import Core, Tally
from lab.cycles.dma import Engine, Semaphore
from lab.cycles.scalars import UNKNOWN, WORD, Value

# Scalar instructions to run before giving up on a very long loop: some twenty seconds' worth.
STEP_LIMIT = 150_000_000
_STEPS_PER_BLOCK = 20
# Table n is given the address n << 23. A DMA from VMEM shifts that left by four more.
_TABLE_SHIFT, _MOST_TABLES, _VMEM_SHIFT = 23, 15, 4

type Tables = Mapping[int, list[int]]  # an op's operand -> its 32-bit words, as memory holds them
# It yields the name of an op to call, or a semaphore and the count that it waits for.
type Course = Generator[str | tuple[Semaphore, int]]


@dataclasses.dataclass
class LoopCount:
    iterations: list[int] = dataclasses.field(default_factory=list)  # the cycles of each
    known: bool = True  # false when its length depends on the inputs
    starts_idle: bool = True  # its first iteration loads and stores no vector


class Replay:
    """A loop whose length depends on the inputs is run `trips` times."""

    def __init__(
        self,
        code: Code,
        engine: Engine,
        core: int = 0,
        trips: int = 1,
        tables: Tables | None = None,
    ) -> None:
        self.code, self.engine, self.core, self.trips = code, engine, core, trips
        self.clock = 0.0
        self.first_dma = math.inf  # the clock at the first that moves data, and not a table
        self.waited = 0.0  # cycles, for DMAs
        self.waited_on_chip = 0.0  # of those, for DMAs that do not touch HBM
        self.visits: collections.Counter[Timing] = collections.Counter()
        self.loops = {span: LoopCount() for span in code.loops}
        self.guessed_branches: set[int] = set()
        self.unknown_dmas = False
        self.finished = False
        self._state = 0
        self._guesses: collections.Counter[int] = collections.Counter()
        self._smem: dict[Value, Value] = {}
        self._tables: list[list[int]] = []
        self._operands = self._place(tables or {})

    def course(self) -> Course:
        """Whoever drives it moves `clock` on before resuming it."""
        code, events = self.code, list[tuple[int, Value, Value]]()
        names = {"core": self.core, "operands": self._operands, "emit": events.append}
        registers = code.translator.namespace(self._smem) | names
        registers |= {"assume": self._assume, "fill": self._fill}
        on_chip: set[Value] = set()
        slowdown, at, steps = self.engine.chip.slowdown, 0, 0
        while block := code.blocks.get(at):
            exec(block.code, registers)
            key = at, registers["guards"], self._state
            timing = code.timings.get(key) or code.time(block, *key[1:])  # type: ignore[arg-type]
            self._state, passed = timing.state, 0
            for index, address, count in events:
                self.clock += (timing.event_cycles[index] - passed) * slowdown
                passed, event = timing.event_cycles[index], block.events[index]
                semaphore = id(self), address
                if event.kind == blocks.CALLS:
                    yield event.callee
                elif address is UNKNOWN or not isinstance(count, int):
                    self.unknown_dmas |= event.kind == blocks.START
                elif event.route:
                    link = self.engine.link(*event.route)
                    size = count * code.chip.granule_bytes
                    self.engine.start(self.clock, link, size, semaphore, count)
                    if event.route[1] != "smem" and self.clock < self.first_dma:
                        self.first_dma = self.clock
                    (on_chip.discard if link.bus == HBM else on_chip.add)(address)
                elif event.kind == blocks.SIGNAL:
                    self.engine.semaphores[semaphore] += count - (count >> 31) * (WORD + 1)
                elif self.engine.semaphores[semaphore] < count:
                    before = self.clock
                    yield semaphore, count
                    self.waited += self.clock - before
                    self.waited_on_chip += (self.clock - before) * (address in on_chip)
            events.clear()
            self.clock += (timing.cycles - passed) * slowdown
            self.visits[timing] += 1
            for span in block.loops:
                loop = self.loops[span]
                if at == span.first or not loop.iterations:
                    loop.iterations.append(0)
                loop.iterations[-1] += timing.cycles
                if block.moves_vectors and len(loop.iterations) == 1:
                    loop.starts_idle = False
            at = block.target if block.target is not None and registers["taken"] else block.end
            steps += block.statements + _STEPS_PER_BLOCK
            if steps > STEP_LIMIT:
                return
        self.finished = True

    @property
    def spent(self) -> Tally:
        """What the cycles from inputs ready in VMEM to results ready in VMEM go to."""
        spent: Tally = collections.Counter()
        for timing, count in self.visits.items():
            spent.update({cause: cycles * count for cause, cycles in timing.spent.items()})
        if self.code.chip.has_issue_model:
            core = Core(self.code.states[self._state])
            spent["issue queue"] += max(core.vector + machine.QUEUE_RELEASE - core.now, 0)
        return spent

    @property
    def vector_lag(self) -> int:
        """The cycles from the scalar side's end until the vector issue queue is empty."""
        core = Core(self.code.states[self._state])
        return max(core.vector + machine.QUEUE_RELEASE - core.scalar, 0)

    def untimed_bundles(self) -> tuple[int, int]:
        """Those that ran before the op's inputs were ready, and after its results were."""
        timed, ran = self.code.timed, [timing.block for timing in self.visits]
        before = sum(len(range(each.start, min(each.end, timed.start))) for each in ran)
        return before, sum(len(range(max(each.start, timed.stop), each.end)) for each in ran)

    def pipelines(self) -> set[Span]:
        """A Pallas pipeline's first iteration only starts DMAs, so it is not one of `trips`."""
        working = {
            x for block in self.code.blocks.values() if block.moves_vectors for x in block.loops
        }
        return {x for x in working if not self.loops[x].known and self.loops[x].starts_idle}

    def _assume(self, predicate: Value, at: int, computed: Value) -> Value:
        """Guarded code is taken to run, and a loop to end after `trips` iterations."""
        if predicate is not UNKNOWN or not computed:
            return predicate
        branch, taken = self.code.branches[at], False
        if span := self.code.exited_loop(at):
            self.loops[span].known = False
            self._guesses[at] += 1
            trips = self.trips + (span in self.code.pipelines)
            if self.code.listing.target(branch) == span.first:
                taken = self._guesses[at] % trips != 0
            else:  # the test of a while loop comes once more than its body
                taken = self._guesses[at] % (trips + 1) == 0
        else:
            self.guessed_branches.add(at)
        return taken != branch.negated

    def _place(self, tables: Tables) -> dict[int, int]:
        """What each known operand's register holds: its value, or an address that leads to it."""
        operands = {}
        for each in self.code.listing.bundles[0] if tables else ():
            if not each.opcode.startswith("inlined_call_operand"):
                continue
            index = int(each.operands.partition("index: ")[2].partition(",")[0])
            if index in tables and "<no" in each.opcode:  # it has no memory space
                operands[index] = tables[index][0]
            elif index in tables and len(self._tables) < _MOST_TABLES:
                self._tables.append(tables[index])
                operands[index] = len(self._tables) << _TABLE_SHIFT
                if each.opcode.endswith("smem"):
                    self._smem.update(enumerate(self._tables[-1], operands[index]))
        return operands

    def _fill(self, source: Value, granules: Value, destination: Value) -> None:
        """A DMA into SMEM."""
        if not isinstance(granules, int) or not isinstance(destination, int):
            return
        step, words = self.code.chip.granule_bytes // 4, list[int]()
        for shift in (_TABLE_SHIFT, _TABLE_SHIFT + _VMEM_SHIFT) if source is not UNKNOWN else ():
            number, offset = divmod(source, 1 << shift)  # type: ignore[operator]
            if 0 < number <= len(self._tables):
                words = self._tables[number - 1][offset * step : (offset + granules) * step]
        padding = [UNKNOWN] * (granules * step - len(words))
        self._smem.update(enumerate([*words, *padding], destination))


def run_together(replays: Sequence[Replay], engine: Engine) -> None:
    """Runs cores that share the DMA engine to their ends."""
    courses = {each: (x for x in each.course() if isinstance(x, tuple)) for each in replays}
    waits = {each: next(course, None) for each, course in courses.items()}
    while any(waits.values()):
        stuck = not engine.finish_next()  # then the signal comes from outside the model
        for each, wait in waits.items():
            if wait and (stuck or engine.semaphores[wait[0]] >= wait[1]):
                each.clock = max(each.clock, engine.now)
                waits[each] = next(courses[each], None)


def replay_alone(code: Code, trips: int = 1) -> Replay:
    """One op on one core, with no tables."""
    replay = Replay(code, Engine(code.chip), trips=trips)
    run_together([replay], replay.engine)
    if pipelines := replay.pipelines() - code.pipelines:
        code.pipelines |= pipelines
        return replay_alone(code, trips)
    return replay
