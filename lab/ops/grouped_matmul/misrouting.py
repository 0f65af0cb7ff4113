"""Faults in which row meets which matrix. Each is a change of the rows' experts, `indices`.

Slots stand in the order of a stable sort by expert, as nearly every kernel has them.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lab._math import cdiv
from lab.faults import Fault
from lab.verdicts.findings import among
from npu_runner.core.signature import Arguments

TILES = (8, 16, 32, 64, 128, 256)
LOST = -1
_BOUNDS = "group e is the rows from sum(sizes[:e]) to before sum(sizes[:e+1])"
_boundary = partial(Fault, "group-boundary", fix=_BOUNDS)
lost_tile = partial(Fault, "lost-tile", fix="round the count of tiles up, and mask the last one")
_wrong_expert = partial(Fault, "wrong-expert", fix="check the sort, its inverse and the offsets")


def present(indices: np.ndarray, count: int) -> np.ndarray:
    return (indices >= 0) & (indices < count)


class _Sorted:
    """For each slot that has an expert, in sorted order: that, and its place in the group."""

    def __init__(self, indices: np.ndarray, count: int) -> None:
        slots = np.flatnonzero(present(indices, count))
        self._indices, self.slots = indices, slots[np.argsort(indices.flat[slots], kind="stable")]
        self.experts = indices.flat[self.slots]
        self.rows = np.arange(len(slots))
        self.place = self.rows - np.searchsorted(self.experts, self.experts)
        self.size = np.bincount(self.experts)[self.experts]
        self.before = np.append(self.experts[:1], self.experts[:-1])
        self.after = np.append(self.experts[1:], self.experts[-1:])

    def sent_to(self, experts: np.ndarray) -> Arguments:
        indices = self._indices.copy()
        indices.flat[self.slots] = experts
        return {"indices": indices}

    def without(self, lost: np.ndarray) -> Arguments:
        return self.sent_to(np.where(lost, LOST, self.experts))


def listed(indices: np.ndarray, count: int) -> list[Fault]:
    """Those that change this routing, each change once."""
    distinct = {indices.tobytes(): Fault()}
    for fault in _every(_Sorted(indices, count), count):
        distinct.setdefault(fault.changed(None)["indices"].tobytes(), fault)
    return list(distinct.values())[1:]


def _every(order: _Sorted, count: int) -> Iterator[Fault]:
    for step, word in ((1, "after"), (-1, "before")):
        what = f"each row goes to the expert {word} its own"
        changes = order.sent_to((order.experts + step) % count)
        yield _wrong_expert(what, changes=changes, blind_to="a wrong expert" * (step == 1))
    boundary = partial(_boundary, blind_to="a group boundary")
    yield boundary("each group starts one row late", changes=order.sent_to(order.before))
    yield boundary("each group starts one row early", changes=order.sent_to(order.after))
    is_last = order.rows == len(order.rows) - 1
    early = order.sent_to(np.where(is_last, LOST, order.after))
    yield _boundary("each group ends one row early", changes=early)
    for word, place in (("first", 0), ("last", order.size - 1)):
        what = f"each group's {word} row is lost"
        yield _boundary(what, changes=order.without(order.place == place))
    for tile in TILES:
        what = f"each group's rows past its last whole tile of {tile} are lost"
        changes = order.without(order.place >= order.size // tile * tile)
        yield lost_tile(what, changes=changes, blind_to="a lost last tile")
        what = f"the sorted rows past the last whole tile of {tile} are lost"
        yield lost_tile(what, changes=order.without(order.rows >= len(order.rows) // tile * tile))
    if len(order.rows):
        capacity = cdiv(len(order.rows), count)
        what = f"an expert takes at most the average, {capacity} rows"
        yield Fault("capacity", what, "drop no row", order.without(order.place >= capacity))


def whole_tiles(size: int) -> dict[int, int]:
    """For each length that an axis has without its last, partial tile: the smallest such tile."""
    kept = {size // tile * tile: tile for tile in reversed(TILES)}
    return {length: tile for length, tile in kept.items() if 0 < length < size}


def lost_channels(x: np.ndarray, columns: int) -> Iterator[Fault]:
    """The partial tiles of the two other axes of a matmul, as when 2880 is cut by 128."""
    for kept, tile in whole_tiles(x.shape[1]).items():
        what = f"x's channels past the last whole tile of {tile} are left out of the sum"
        yield lost_tile(what, changes=partial(_first_channels, kept))
    for kept, tile in whole_tiles(columns).items():
        what = f"the result's columns past the last whole tile of {tile} are 0"
        yield lost_tile(what, changes={"columns": kept})


def _first_channels(kept: int, given: Arguments) -> Arguments:
    x = given["x"].copy()
    x[:, kept:] = 0
    return {"x": x}


def of_scale(name: str, scale: np.ndarray | None) -> Iterator[Fault]:
    if scale is None:
        return
    fix = "real = stored * scale, with each expert's own"
    yield Fault("scale-dropped", f"{name} is left out", fix, {name: np.ones_like(scale)}, name)
    for axis, noun in enumerate(("expert", "block of rows", "column")[: 3 * (scale.ndim == 3)]):
        if scale.shape[axis] > 1:
            first = {name: scale.take([0], axis)}
            yield Fault("wrong-scale", f"the first {noun}'s {name} serves all", fix, first, name)


def fitted(
    given: Arguments, rows: np.ndarray, residuals: np.ndarray, outputs: np.ndarray
) -> Iterator[Fault]:
    """In each of `rows`, moves the one slot that best accounts for its error.

    `outputs` are every expert's for those rows.
    """
    indices, count = given["indices"], len(outputs)
    weights = given.get("weights", np.ones(indices.shape)).astype(np.float64)
    outputs = np.concatenate([outputs, np.zeros_like(outputs[:1])])  # at LOST
    moved, own = indices.copy(), np.where(present(indices, count), indices, LOST)
    for at, row in enumerate(rows):
        changes = weights[row, :, None, None] * (outputs[:, at] - outputs[own[row], at, None])
        left = np.nan_to_num(((changes - residuals[at]) ** 2).sum(axis=-1), nan=np.inf)
        slot, expert = np.unravel_index(left.argmin(), left.shape)
        moved[row, slot] = LOST if expert == count else expert
    order = _Sorted(indices, count)
    target = moved.flat[order.slots]
    if not (is_moved := target != order.experts).any():
        return
    which, changes = among("row", rows, len(indices)), {"indices": moved}
    old, new = order.experts[is_moved], target[is_moved]
    # Between a slot's expert and its neighbour's, there are only empty groups.
    is_slip = (order.before <= target) & (target <= order.after)
    if is_slip[is_moved].all():
        what = f"a row at the edge of {among('group', old, count)} is in the next group: {which}"
        yield _boundary(what, changes=changes)
    elif (new != LOST).any():
        what = f"{which} went to {among('expert', new[new != LOST], count)}, and not to "
        yield _wrong_expert(what + among("expert", old, count), changes=changes)
    elif (is_moved <= (np.roll(is_moved, -1) | (order.place == order.size - 1))).all():
        yield lost_tile(f"the last rows of {among('group', old, count)} are lost", changes=changes)
    else:
        what = f"{which} lost the part of {among('expert', old, count)}"
        yield Fault("lost-slot", what, "check the sort's counts, and the combine", changes)
