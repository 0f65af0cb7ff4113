"""The estimated cycles of one step of an attention kernel: one block of keys, in a steady state.

Which way a kernel branches depends on tables that the estimate cannot read, so each way is replayed
by itself. Of the guarded regions in the loop over keys, those with matmuls are alternatives
(an unmasked step, a masked one). Those with other vector work are rare (a tile's start and end,
clearing the keys past a length). Everything else, the scalar code of copies too, always counts.
"""

import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from lab import cycles
from lab.cycles import chips, listing, machine
from lab.cycles.blocks import Code
from lab.cycles.listing import Instruction, Listing
from lab.cycles.replay import replay_alone

_TRIPS = 3
_CHIP = chips.TABLE["v4"]


@dataclasses.dataclass(frozen=True)
class Steps:
    """One kernel's cycles."""

    unmasked: int  # one iteration of the KV loop; equal to `masked` if there is only one kind
    masked: int
    tile: int  # what a tile of queries costs besides its steps


def price(function: Callable[..., object], *arguments: object) -> tuple[cycles.Row, list[Steps]]:
    """The program's row, and the steps of each of its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        row = cycles.estimate(function, *arguments, keep=folder)
        texts = [path.read_text() for path in sorted(Path(folder).glob("*[0-9]-final_bundles.txt"))]
    return row, [read_steps(listing.parse(text)) for text in texts if "vmatmul" in text]


def read_steps(code: Listing) -> Steps:
    def holds(span: range, test: Callable[[str], bool]) -> bool:
        return any(test(each.opcode) for at in span for each in code.bundles[at])

    def has_matmul(span: range) -> bool:
        return holds(span, lambda opcode: opcode.startswith("vmatmul"))

    jumps = [
        (at, code.target(each))
        for at, bundle in enumerate(code.bundles)
        for each in bundle
        if each.opcode.startswith("sbr")
    ]
    after = 1 + _CHIP.delay_slots
    loops = [range(target, at + after) for at, target in jumps if target <= at]
    inner, *outer = sorted(filter(has_matmul, loops), key=len)
    regions = {at: range(at + after, target) for at, target in jumps if at in inner and target > at}
    matmuls = {at for at, span in regions.items() if has_matmul(span)}
    choices = {at for at in matmuls if not any(other in regions[at] for other in matmuls)}
    rare = {at for at, span in regions.items() if holds(span, machine.is_vector)} - matmuls
    steps = [_iteration(code, rare | choices - {choice}, inner) for choice in choices or [0]]
    idle = _iteration(code, choices | rare, inner)
    if outer:  # the grid's step is a tile, with the loop over keys inside it
        tile = _iteration(code, choices | rare, outer[-1], trips=1) - idle
    else:
        tile = _iteration(code, choices, inner) - idle
    return Steps(min(steps), max(steps), tile)


def _iteration(code: Listing, skipped: set[int], loop: range, trips: int = _TRIPS) -> int:
    """The cycles of one iteration of a loop when the branches in `skipped` are always taken.

    Every other region of the loop runs, whatever the grid's indices say.
    """
    bundles = list(code.bundles)
    for at in loop:
        bundles[at] = tuple(_forced(code, at, each, skipped, loop) for each in bundles[at])
    counts = replay_alone(Code(dataclasses.replace(code, bundles=bundles), _CHIP), trips).loops
    (iterations,) = (each.iterations for span, each in counts.items() if span.first == loop.start)
    return statistics.median_high(iterations)


def _forced(
    code: Listing, at: int, each: Instruction, skipped: set[int], loop: range
) -> Instruction:
    if not each.opcode.startswith("sbr") or each.guard is None:
        return each
    if at in skipped:
        return each._replace(guard=None)
    target = code.target(each)
    if at < target < loop.stop and not _leaves_a_loop(code, at, target):
        return each._replace(opcode="snop", operands="", guard=None)
    return each


def _leaves_a_loop(code: Listing, at: int, target: int) -> bool:
    return any(
        each.opcode.startswith("sbr") and code.target(each) <= at
        for bundle in code.bundles[at + 1 : target]
        for each in bundle
    )
