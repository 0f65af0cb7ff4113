"""The work of the backward pass: tiles of keys, each against the blocks of queries that see it.

A step is one block of one query head, and is numbered block * group + head. In the table, `first`
and `stop` count steps, `next` is 1 if they run forwards, and `slot` rotates their order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pallas_fa._gpu import columns
from pallas_fa._gpu.launch import ROWS
from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler import balance, work
from pallas_fa.attention.gpu.scheduler.balance import BLOCK_COST, Tiles
from pallas_fa.attention.masks import query_range
from pallas_fa.attention.problem import Ints, Sequences, Spec

PARTS = 2  # consumers
QUERIES = columns.COLUMNS  # in a block
_MOST_ROUNDS = 8  # of pieces over the cores; with more tiles than that, whole ones even out
# In steps: starting and storing a tile or a piece; and clearing and rounding the float32 sums.
_TILE_STEPS, _PIECE_STEPS = 1, 2
_SUM_STEPS, _SUM_STEPS_A_TILE = 2, 0.07
_CUT_GAIN = 1.25  # a step is slower when every core is busy, so smaller gains are not real


def is_wide(spec: Spec) -> bool:
    """Whether dK and dV overflow one consumer's registers, so that two share the same keys."""
    return max(spec.head_dim, spec.head_dim_v) > 128


def tile_keys(spec: Spec) -> int:
    return ROWS if is_wide(spec) else PARTS * ROWS


def make_key_plan(spec: Spec, sequences: Sequences, cores: int, pieces: int) -> Ints:
    """A row of `Item` for each piece, in the order to start them; `parts` counts them.

    The longest tile is cut into so many `pieces`, and the others into pieces as long as those.
    """
    xp, places = scans.array_module(*sequences), _place(spec, sequences, cores)
    first, steps = _measure(spec, sequences, places)
    closing: Any = False
    if pieces > 1:
        tile, start, stop = _cut(steps, pieces)
        order = scans.sorted_order(start - stop)
        places = places.reordered(tile[order])._replace(count=(stop > start).sum())
        first, steps = (first[tile] + start)[order], (stop - start)[order]
    else:
        if sequences.alike and spec.layout_kv != "TND":
            order, closing = work.stream_order(places, steps, places.head, cores)
        else:  # the longest sequence first, and one head at a time
            band = xp.asarray(sequences.q_len)[places.sequence] // QUERIES
            order = work.banded_order(places, band, spec.heads_kv, spec.batch)
        places = places.reordered(order)
        first, steps = _measure(spec, sequences, places)
    index = xp.arange(len(steps))
    rotation = _rotation(spec, sequences, places, first, steps)
    # Causal tiles share their last queries. Those that start together read them first, and those
    # that end together read them last, so that all find them in the L2 cache. But a tile's round
    # depends on the batch, and the order of its steps changes its bits.
    forwards = 0 * index + (closing & (not spec.deterministic))
    whole = balance.Pieces(index, 0 * index, steps, slot=rotation, next=forwards)
    return work.tabulate(spec, sequences, places, first, whole, places.count)


def choose_pieces(spec: Spec, sequences: Sequences, cores: int) -> int:
    """The `pieces` with which the last core would finish soonest."""
    if spec.deterministic:
        return 1
    known = sequences if sequences.static else _even_lengths(spec)
    places = _place(spec, known, cores)
    if not 0 < places.count <= _MOST_ROUNDS * cores // 2:
        return 1
    steps = _measure(spec, known, places)[1]

    def time(pieces: int) -> float:
        _, start, stop = _cut(steps, pieces)
        extra = _TILE_STEPS if pieces == 1 else _PIECE_STEPS
        count = int((stop > start).sum())
        tiles = Tiles(np.sort(stop - start)[::-1] + extra, BLOCK_COST, count)
        load = balance.longest_load(tiles, balance.deal_whole(tiles, cores), cores) / BLOCK_COST
        sums = _SUM_STEPS + _SUM_STEPS_A_TILE * places.count
        return load if pieces == 1 else _CUT_GAIN * (load + sums)

    filling = [rounds * cores // places.count for rounds in range(1, _MOST_ROUNDS + 1)]
    return min(sorted({1, *(int(n) for n in filling if 1 < n <= steps.max())}), key=time)


def _even_lengths(spec: Spec) -> Sequences:
    """What stands in for traced lengths: every sequence as long as it can be if all are alike."""
    index, fields = np.arange(spec.batch), []
    for layout, extent, most in (
        (spec.layout_q, spec.extent_q, spec.max_q),
        (spec.layout_kv, spec.extent_kv, spec.max_kv),
    ):
        length = min(most, extent // spec.batch if layout == "TND" else extent)
        fields += [index * length * (layout == "TND"), 0 * index + length]
    q_start, q_len, kv_start, kv_len = fields
    return Sequences(q_start, q_len, kv_start, kv_len, offset=kv_len - q_len, prefix=0 * index)


def _place(spec: Spec, sequences: Sequences, cores: int) -> work.Places:
    heads, keys = range(spec.heads_kv), tile_keys(spec)
    return work.place_tiles(sequences.kv_start, spec.layout_kv, spec.extent_kv, keys, heads, cores)


def _measure(spec: Spec, sequences: Sequences, places: work.Places) -> tuple[Ints, Ints]:
    """Each tile's first step, and its number of steps."""
    xp = scans.array_module(*sequences)
    own = Sequences(*(xp.asarray(field)[places.sequence] for field in sequences))
    last = xp.minimum(places.token + tile_keys(spec), own.kv_len) - 1
    start = query_range(spec, own, places.token, xp)[0]
    stop = query_range(spec, own, last, xp)[1]
    seen = (last >= places.token) & (stop > start) & (xp.arange(len(last)) < places.count)
    first = xp.where(seen, start // QUERIES, 0)
    return first * spec.group, xp.where(seen, -(-stop // QUERIES) - first, 0) * spec.group


def _rotation(
    spec: Spec, sequences: Sequences, places: work.Places, first: Ints, steps: Ints
) -> Ints:
    """Under a window, the turn of a tile's steps that makes neighbours read a block together.

    Each then keeps time with the tiles that end at the last query. Unturned, a block would leave
    the L2 cache between two of its readers.
    """
    xp = scans.array_module(*sequences)
    if spec.left is None:
        return 0 * steps
    last = -(-xp.asarray(sequences.q_len)[places.sequence] // QUERIES) * spec.group
    return (last - first) % xp.maximum(steps, 1)


def _cut(steps: Ints, pieces: int) -> tuple[Ints, Ints, Ints]:
    """Each piece's tile, and its steps [start, stop) there. Some are empty.

    Causal tiles share their last step, so pieces counted from there read the same queries.
    """
    xp, length = scans.array_module(steps), -(-steps.max() // pieces)
    piece, tile = xp.divmod(xp.arange(pieces * len(steps)), len(steps))
    start, stop = (xp.maximum(steps[tile] - n * length, 0) for n in (piece + 1, piece))
    return tile, start, stop
