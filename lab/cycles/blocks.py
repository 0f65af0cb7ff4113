"""One op's listing as basic blocks, each with its scalar code and its time."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

from lab.cycles import core, machine, scalars
from lab.cycles.chips import Chip
from lab.cycles.core import Core, Tally
from lab.cycles.listing import CALL, CORE_ID, Instruction, Listing
from lab.cycles.machine import Needs
from lab.cycles.scalars import Statement, Step

START, WAIT, SIGNAL, CALLS = range(4)  # the kinds of event
_FIRST_WORK = re.compile(r"= (?:[vc]ld|[vcs]st|sld(?![^;]*@core))")
_WORK = re.compile(r"= (?:v(?!sync|wait|trace|settm|phi|mphi)|cld|cst|sst)")
_POINTER = re.compile(r"(%s\w+) = (?:scalar_lea|int_to_ptr|inlined_call_operand)\.(\w+)")


class Event(NamedTuple):
    """An instruction that deals with a DMA or another op."""

    kind: int
    bundle: int
    route: tuple[str, str] | None = None  # the memories that a DMA joins
    callee: str = ""


class Span(NamedTuple):
    """A loop's bundles."""

    first: int
    last: int


@dataclasses.dataclass(eq=False)
class Block:
    """Bundles that run one after another. Only the last few hold a branch and its delay slots.

    Its code sets `taken`, sets `guards` to the values of `predicates`, and calls
    `emit((index in events, semaphore, count))`.
    """

    start: int
    end: int
    target: int | None  # of its branch
    loops: list[Span]
    moves_vectors: bool
    events: list[Event] = dataclasses.field(default_factory=list)
    predicates: dict[tuple[str | None, bool], int] = dataclasses.field(default_factory=dict)
    code: CodeType = dataclasses.field(init=False)
    statements: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Timing:
    """One run of a block, with no waits for DMAs."""

    block: Block
    cycles: int
    event_cycles: list[int]  # from the block's start
    spent: Tally  # what the cycles in the op's timed range go to
    busy: Tally  # unit -> cycles held; only under the issue model
    state: int = 0  # the core's afterwards, as an index into `Code.states`


class Code:
    def __init__(self, listing: Listing, chip: Chip) -> None:
        self.listing, self.chip = listing, chip
        self.branches = {
            at: each
            for at, bundle in enumerate(listing.bundles)
            for each in bundle
            if each.opcode.startswith("sbr")
        }
        self.loops = sorted(
            Span(listing.target(each), at + chip.delay_slots)
            for at, each in self.branches.items()
            if listing.target(each) <= at
        )
        self.timed = _timed_range(listing, self.loops)
        self.reads_core_id = CORE_ID in listing.text()
        self.translator = scalars.Translator()
        self.float_tests = 0
        self.pipelines: set[Span] = set()  # loops whose first iteration only starts DMAs
        self.blocks = self._split()
        self.states = [Core().state()]
        self.timings: dict[tuple[int, tuple[bool, ...], int], Timing] = {}

    def exited_loop(self, branch: int) -> Span | None:
        """The loop that this branch repeats or leaves."""
        around = [loop for loop in self.loops if loop.first <= branch <= loop.last]
        loop = min(around, key=lambda each: each.last - each.first, default=None)
        target = self.listing.target(self.branches[branch])
        return loop if loop and not loop.first < target <= loop.last else None

    def time(self, block: Block, guards: tuple[bool, ...], state: int) -> Timing:
        """Loops soon repeat both their guards and the core's state, so `timings` remembers it."""
        timed = range(max(block.start, self.timed.start), min(block.end, self.timed.stop))
        if self.chip.has_issue_model:
            timing = self._issue(block, guards, state)
        else:
            issued = sum(bool(self.listing.lines[at]) for at in timed)
            spent = collections.Counter({core.ISSUE: issued, "scheduled wait": len(timed) - issued})
            offsets = [each.bundle - block.start for each in block.events]
            timing = Timing(block, block.end - block.start, offsets, spent, collections.Counter())
        self.timings[block.start, guards, state] = timing
        return timing

    def _issue(self, block: Block, guards: tuple[bool, ...], state: int) -> Timing:
        processor, busy = Core(self.states[state]), collections.Counter[str]()
        spent, cycles, starts = collections.Counter[str](), 0, {}
        edges = {each.bundle for each in block.events} | {self.timed.start, self.timed.stop}
        edges = {block.start, block.end, *(at for at in edges if block.start < at < block.end)}
        for start, stop in itertools.pairwise(sorted(edges)):
            starts[start] = cycles
            if start not in self.timed:
                cycles += stop - start
                continue
            bundles = [self._running(block, guards, at) for at in range(start, stop)]
            spent += (part := processor.issue(bundles))
            cycles += part.total()
            for each in itertools.chain(*bundles):
                if each.unit and "." not in each.unit:
                    busy[each.unit] += each.interval
        if (after := processor.state()) not in self.states:
            self.states.append(after)
        offsets = [starts[each.bundle] for each in block.events]
        return Timing(block, cycles, offsets, spent, busy, self.states.index(after))

    def _running(self, block: Block, guards: tuple[bool, ...], at: int) -> list[Needs]:
        if all(guards):
            return self._needs[at]
        pairs = zip(self.listing.bundles[at], self._needs[at], strict=True)
        return [
            needs
            for each, needs in pairs
            if not _is_tested(each) or guards[block.predicates[each.guard, each.negated]]
        ]

    @functools.cached_property
    def _needs(self) -> list[list[Needs]]:
        everything = list(itertools.chain(*self.listing.bundles))
        found = iter(machine.wait_for_new_weights(everything, list(map(machine.needs, everything))))
        return [[next(found) for _ in bundle] for bundle in self.listing.bundles]

    def _split(self) -> dict[int, Block]:
        listing, count = self.listing, len(self.listing.bundles)
        targets = {
            min(at + 1 + self.chip.delay_slots, count): listing.target(each)
            for at, each in self.branches.items()
        }
        blocks = {}
        for start, end in itertools.pairwise(sorted({0, count, *targets, *targets.values()})):
            loops = [loop for loop in self.loops if loop.first <= start <= loop.last]
            moves = bool(re.search("= v(?:ld|st)", listing.text(start, end)))
            blocks[start] = Block(start, end, targets.get(end), loops, moves)
        deciders = {each.guard: at for at, each in self.branches.items()}
        steps = {start: list(self._steps(block, deciders)) for start, block in blocks.items()}
        successors = {at: [block.end, block.target or 0] for at, block in blocks.items()}
        for start, kept in scalars.without_dead_code(steps, dict(successors)).items():
            blocks[start].code = self.translator.compile(kept)
            blocks[start].statements = sum(map(len, kept))
        return blocks

    def _steps(self, block: Block, deciders: dict[str | None, int]) -> Iterable[Step]:
        for at in range(block.start, block.end):
            step: Step = []
            arguments: Step = []  # they are in their registers before the bundle runs
            for each in self.listing.bundles[at]:
                key = each.guard, each.negated
                if self.chip.has_issue_model and _is_tested(each) and key not in block.predicates:
                    number = block.predicates[key] = len(block.predicates)
                    step.append(Statement(None, f"g{number} = bool({scalars.guard(each)})"))
                if each.opcode.startswith("sbr"):
                    step.append(Statement(None, f"taken = {scalars.guard(each)}"))
                elif each.opcode.startswith(("dma", "vsyncadd")) or CALL in each.operands:
                    step += self._event(block, at, each)
                elif statement := self.translator.statement(each):
                    own = arguments if each.opcode.startswith("inlined_call_operand") else step
                    own.append(self._settled(each, statement, deciders.get(each.name)))
            yield from filter(None, (arguments, step))
        names = "".join(f"g{number}, " for number in block.predicates.values())
        yield [Statement(None, f"guards = ({names})")]

    def _settled(self, each: Instruction, statement: Statement, branch: int | None) -> Statement:
        """Gives a predicate that depends on data the value that the estimate assumes."""
        outcome = scalars.float_test(each)
        if outcome is not None and (branch is None or not self.exited_loop(branch)):
            self.float_tests += 1
            return statement._replace(code=f"pick({scalars.guard(each)}, {outcome}, {each.writes})")
        if branch is None:
            return statement
        runs = scalars.guard(each)
        return statement._replace(code=f"assume({statement.code}, {branch}, {runs})")

    def _event(self, block: Block, at: int, each: Instruction) -> Step:
        arguments, statements = self.translator.arguments(each), []
        if CALL in each.operands:
            event = Event(CALLS, at, callee=each.operands.partition(CALL)[2].strip())
            semaphore = count = "0"
        elif each.opcode in ("dma.done.wait", "vsyncadd"):
            event = Event(SIGNAL if each.opcode == "vsyncadd" else WAIT, at)
            semaphore, count = arguments[:2]
        elif (route := self._route(each)) is not None:
            event = Event(START, at, route)
            source, count, destination, semaphore = arguments[:4]
            if route[1] == "smem":
                statements.append(f"fill({source}, {count}, {destination})")
        else:
            return []
        statements.append(f"emit(({len(block.events)}, {semaphore}, {count}))")
        block.events.append(event)
        return [self.translator.effect(each, code) for code in statements]

    def _route(self, dma: Instruction) -> tuple[str, str] | None:
        """The memories that a DMA joins; None for one that leaves the chip."""
        if match := re.fullmatch(r"dma\.(hbm|[cvs]mem)_to_(hbm|[cvs]mem)", dma.opcode):
            return match[1], match[2]
        if dma.opcode != "dma.general":
            return None
        source, _, destination = (x.strip() for x in dma.operands.strip(" ,").split(",")[:3])
        return self._memories[source], self._memories[destination]

    @functools.cached_property
    def _memories(self) -> dict[str, str]:
        """Where each pointer leads. One that was spilled has lost its type, and counts as HBM."""
        typed = dict(_POINTER.findall(self.listing.text()))
        return collections.defaultdict(lambda: "hbm" if "hbm" in typed.values() else "vmem", typed)


def _is_tested(each: Instruction) -> bool:
    """Whether it has a predicate that matters to the issue model."""
    return each.guard is not None and (machine.is_vector(each.opcode) or each.opcode == "spop")


def _timed_range(listing: Listing, loops: list[Span]) -> range:
    """The bundles from inputs ready in VMEM to results ready in VMEM."""
    first = 0
    for at, line in enumerate(listing.lines):
        if _FIRST_WORK.search(line):
            break
        if "= dma.done.wait" in line:
            first = at + 1
    working = (at for at in reversed(range(len(listing.lines))) if _WORK.search(listing.lines[at]))
    first = min([first, *(loop.first for loop in loops)])
    return range(first, max([next(working, -1), *(loop.last for loop in loops)]) + 1)
