"""Follows a listing's branches and loops, and times the bundles on that path."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterator

from lab.cycles import machine
from lab.cycles.core import Core, Tally
from lab.cycles.listing import Instruction, Listing
from lab.cycles.machine import Needs
from lab.cycles.scalars import Operation, Scalars, Value, guard_of

# Scalar bundles to run before giving up on a very long loop: some ten seconds' worth.
STEP_LIMIT = 5_000_000
_WORK = ("vld", "sld", "cld", "vst", "sst", "cst", "sbr")


@dataclasses.dataclass
class LoopCount:
    first: int
    last: int
    iterations: list[int] = dataclasses.field(default_factory=list)  # the cycles of each
    known: bool = True  # false when its length depends on the inputs
    starts_idle: bool = True  # its first iteration loads and stores no vector


@dataclasses.dataclass
class Replay:
    scalar_end: int = 0
    vector_end: int = 0  # when the vector issue queue is empty again
    spent: Tally = dataclasses.field(default_factory=collections.Counter)
    busy: Tally = dataclasses.field(default_factory=collections.Counter)  # unit -> cycles held
    calls: Tally = dataclasses.field(default_factory=collections.Counter)  # HLO op -> times run
    loops: list[LoopCount] = dataclasses.field(default_factory=list)
    guessed_branches: int = 0
    finished: bool = True


@dataclasses.dataclass
class _Block:
    """Bundles that run one after another. Only the last two hold a branch and its delay slot."""

    start: int
    end: int
    # For each bundle that has any: the guards to test, then the scalar work to do.
    steps: list[tuple[list[str], list[Operation]]]
    branch: Instruction | None
    branch_test: int | None  # which of the guards decides it
    calls: list[str]
    loops: list[LoopCount]


def replay(listing: Listing, trips: int = 1) -> Replay:
    """Times a listing. A loop whose length depends on the inputs is run `trips` times."""
    result = _Walk(listing, trips).run()
    # The first iteration of a Pallas pipeline only starts copies, and so is not one of the trips.
    pipelines = {
        loop.first
        for loop in result.loops
        if not loop.known
        and loop.starts_idle
        and _moves_vectors(listing, loop.first, loop.last + 1)
    }
    return _Walk(listing, trips, pipelines).run() if pipelines else result


def _moves_vectors(listing: Listing, start: int, end: int) -> bool:
    everything = itertools.chain(*listing.bundles[start:end])
    return any(each.opcode.startswith(("vld", "vst")) for each in everything)


class _Walk:
    def __init__(self, listing: Listing, trips: int, pipelines: Container[int] = ()) -> None:
        self.listing, self.trips, self.pipelines = listing, trips, pipelines
        self.branches = {
            at: each
            for at, bundle in enumerate(listing.bundles)
            for each in bundle
            if each.opcode.startswith("sbr")
        }
        self.loops = [
            LoopCount(listing.target(each), at + machine.BRANCH_DELAY_SLOTS)
            for at, each in self.branches.items()
            if listing.target(each) <= at
        ]
        self.deciders = {each.guard: at for at, each in self.branches.items()}
        self.guesses: collections.Counter[int] = collections.Counter()
        self.guessed_branches: set[int] = set()
        self.scalars = Scalars(self.assume)
        self.needs = _needs_by_bundle(listing)
        self.timed = _timed_range(listing, self.loops)

    def run(self) -> Replay:
        result, core = Replay(loops=sorted(self.loops, key=lambda loop: loop.first)), Core()
        blocks = self.blocks()
        visits: collections.Counter[tuple[int, tuple[bool, ...]]] = collections.Counter()
        at = steps = 0
        while at in blocks:
            block = blocks[at]
            runs: list[bool] = []
            for guards, operations in block.steps:
                runs += [self.scalars.holds(guard) != 0 for guard in guards]
                self.scalars.run(operations)
            key, before = (at, tuple(runs)), core.now
            issued = self.issued(block, runs)
            result.spent.update(
                core.issue_again(key, issued) if block.loops else core.issue(issued)
            )
            visits[key] += 1
            for loop in block.loops:
                if at == loop.first or not loop.iterations:
                    loop.iterations.append(0)
                loop.iterations[-1] += core.now - before
                if len(loop.iterations) == 1 and _moves_vectors(self.listing, at, block.end):
                    loop.starts_idle = False
            at = self.following(block, runs)
            steps += len(block.steps) + 10
            if steps > STEP_LIMIT:
                result.finished = False
                break
        for (start, outcomes), count in visits.items():
            for callee in blocks[start].calls:
                result.calls[callee] += count
            for each in itertools.chain(*self.issued(blocks[start], list(outcomes))):
                if each.unit and "." not in each.unit:
                    result.busy[each.unit] += each.interval * count
        result.scalar_end = core.scalar
        result.vector_end = core.vector + machine.QUEUE_RELEASE
        result.spent["issue queue"] += max(result.vector_end - core.now, 0)
        result.guessed_branches = len(self.guessed_branches)
        return result

    def following(self, block: _Block, runs: list[bool]) -> int:
        if block.branch is None:
            return block.end
        taken = block.branch_test is None or runs[block.branch_test]
        return self.listing.target(block.branch) if taken else block.end

    def issued(self, block: _Block, runs: list[bool]) -> Iterator[list[Needs]]:
        outcomes = iter(runs)
        for at in range(block.start, block.end):
            pairs = zip(self.listing.bundles[at], self.needs[at], strict=True)
            bundle = [needs for each, needs in pairs if not _is_tested(each) or next(outcomes)]
            if at in self.timed:
                yield bundle

    def assume(self, name: str) -> Value:
        """Guarded code is taken to run, and a loop to end after `trips` iterations."""
        if name not in self.deciders:
            return None
        at = self.deciders[name]
        branch = self.branches[at]
        target = self.listing.target(branch)
        around = [loop for loop in self.loops if loop.first <= at <= loop.last]
        loop = min(around, key=lambda each: each.last - each.first, default=None)
        taken = False
        if loop and not loop.first < target <= loop.last:
            loop.known = False
            self.guesses[at] += 1
            trips = self.trips + (loop.first in self.pipelines)
            if target == loop.first:
                taken = self.guesses[at] % trips != 0
            else:  # the test of a while loop comes once more than its body
                taken = self.guesses[at] % (trips + 1) == 0
        else:
            self.guessed_branches.add(at)
        return int(taken != branch.negated)

    def blocks(self) -> dict[int, _Block]:
        count = len(self.listing.bundles)
        ends = {
            min(at + 1 + machine.BRANCH_DELAY_SLOTS, count): each
            for at, each in self.branches.items()
        }
        cuts = sorted({0, count, *ends, *map(self.listing.target, self.branches.values())})
        blocks = {}
        for start, end in itertools.pairwise(cuts):
            bundles = self.listing.bundles[start:end]
            steps = [
                (
                    [guard_of(each) or "" for each in bundle if _is_tested(each)],
                    self.scalars.prepare(bundle),
                )
                for bundle in bundles
            ]
            calls = [
                each.operands.partition("@call:")[2].strip()
                for each in itertools.chain(*bundles)
                if each.opcode == "inlined_call" and "@call:" in each.operands
            ]
            loops = [loop for loop in self.loops if loop.first <= start <= loop.last]
            steps = [step for step in steps if any(step)]
            tested = list(filter(_is_tested, itertools.chain(*bundles)))
            branch = ends.get(end)
            test = tested.index(branch) if branch and branch in tested else None
            blocks[start] = _Block(start, end, steps, branch, test, calls, loops)
        return blocks


def _is_tested(each: Instruction) -> bool:
    """Whether it has a predicate that matters to the path or the time."""
    timed = machine.is_vector(each.opcode) or each.opcode.startswith(("sbr", "spop"))
    return timed and each.guard is not None


def _needs_by_bundle(listing: Listing) -> list[list[Needs]]:
    everything = list(itertools.chain(*listing.bundles))
    found = iter(machine.wait_for_new_weights(everything, list(map(machine.needs, everything))))
    return [[next(found) for _ in bundle] for bundle in listing.bundles]


def _timed_range(listing: Listing, loops: list[LoopCount]) -> range:
    """The bundles from inputs ready in VMEM to results ready in VMEM."""
    first = 0
    for at, bundle in enumerate(listing.bundles):
        if any(each.opcode.startswith(_WORK) for each in bundle):
            break
        if any(each.opcode == "dma.done.wait" for each in bundle):
            first = at + 1
    working = [
        at
        for at, bundle in enumerate(listing.bundles)
        if any(machine.is_vector(each.opcode) or each.opcode == "sst" for each in bundle)
    ]
    first = min([first, *(loop.first for loop in loops)])
    return range(first, max([-1, *working, *(loop.last for loop in loops)]) + 1)
