"""The backward pass's work: tiles of keys, each against the blocks of queries that see it.

Costs are counted in steps. A step is one block of queries of one query head.
"""

import numpy as np

from pallas_fa._math import cdiv
from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler import balance, tile_scheduler
from pallas_fa.attention.gpu.scheduler.balance import BLOCK_COST, Tiles
from pallas_fa.attention.gpu.scheduler.tile_scheduler import BwdWorkTile, TileCoords
from pallas_fa.attention.gpu.scheduler.tiling import CONSUMER_ROWS
from pallas_fa.attention.masks import query_range
from pallas_fa.attention.problem import MAX_WINDOW_SIDE, Int, Ints, Sequences, Spec

NUM_CONSUMERS = 2
BLOCK_M = 64
_MOST_WAVES = 8  # of splits over the SMs; with more tiles than that, whole ones even out
# In steps: starting and storing a tile or a split; and clearing and rounding the float32 sums.
_TILE_STEPS, _SPLIT_STEPS = 1, 2
_SUM_STEPS, _SUM_STEPS_A_TILE = 2, 0.03
_ATOMIC_STEPS = 0.04  # for each split on any SM, since their atomics share the L2 cache
_LEAST_SPEEDUP = 1.25  # a step is slower when every SM is busy, so less is no gain


def is_wide(spec: Spec) -> bool:
    """Whether dK and dV overflow one consumer's registers, so that two share the same keys."""
    return max(spec.head_dim, spec.head_dim_v) > 128


def bwd_block_n(spec: Spec) -> int:
    return CONSUMER_ROWS if is_wide(spec) else NUM_CONSUMERS * CONSUMER_ROWS


def make_backward_table(spec: Spec, sequences: Sequences, num_sms: int, num_splits: int) -> Ints:
    """A row of `BwdWorkTile` for each tile or split, in the order to start them.

    The longest tile gets `num_splits` splits, and the others splits as long as those.
    """
    xp, coords = scans.array_module(*sequences), _place(spec, sequences, num_sms)
    first, steps = _measure(spec, sequences, coords)
    ends_together: bool | Ints = False
    if num_splits > 1:
        tile, start, stop = _split(steps, num_splits)
        order = scans.sorted_order(start - stop)
        coords = coords.reordered(tile[order])._replace(num_real=xp.sum(stop > start))
        first, steps = (first[tile] + start)[order], (stop - start)[order]
    else:
        if sequences.alike and spec.layout_kv != "TND":
            order, ends_together = tile_scheduler.head_major_order(
                spec, coords, steps, coords.head, num_sms
            )
        else:  # the longest sequence first, and one head at a time
            band = xp.asarray(sequences.q_len)[coords.sequence] // BLOCK_M
            order = tile_scheduler.banded_order(coords, band, spec.heads_kv, spec.batch)
        coords = coords.reordered(order)
        first, steps = _measure(spec, sequences, coords)
    index = xp.arange(len(steps))
    rotation = _rotation(spec, sequences, coords, first, steps)
    # Causal tiles share their last queries. Tiles that start together read those first, and tiles
    # that end together read them last, so that all find them in the L2 cache. The direction depends
    # on the batch and changes a tile's bits, so `deterministic` fixes it.
    ascending = 0 * index + (ends_together & (not spec.deterministic))
    fields: dict[str, Int] = {
        "m_block_min": first,
        "m_block_max": first + steps,
        "rotation": rotation,
    }
    fields |= {"ascending": ascending, "num_tiles": coords.num_real}
    return tile_scheduler.tabulate(BwdWorkTile, spec, sequences, coords, index, **fields)


def choose_splits(spec: Spec, sequences: Sequences, num_sms: int) -> int:
    """The number of splits with which the last SM would finish soonest."""
    if spec.deterministic:
        return 1
    known = sequences if sequences.static else _even_lengths(spec)
    coords = _place(spec, known, num_sms)
    if not 0 < coords.num_real <= _MOST_WAVES * num_sms // 2:
        return 1
    steps = _measure(spec, known, coords)[1]

    def time(num_splits: int) -> float:
        _, start, stop = _split(steps, num_splits)
        extra = _TILE_STEPS if num_splits == 1 else _SPLIT_STEPS
        count = int((stop > start).sum())
        tiles = Tiles(np.sort(stop - start)[::-1] + extra, BLOCK_COST, count)
        load = (
            balance.longest_load(tiles, balance.assign_whole(tiles, num_sms), num_sms) / BLOCK_COST
        )
        sums = _SUM_STEPS + _SUM_STEPS_A_TILE * int(coords.num_real) + _ATOMIC_STEPS * count
        return load if num_splits == 1 else _LEAST_SPEEDUP * (load + sums)

    filling = [waves * num_sms // coords.num_real for waves in range(1, _MOST_WAVES + 1)]
    options = {1, *(int(n) for n in (*range(2, _MOST_WAVES), *filling) if 1 < n <= steps.max())}
    return min(sorted(options), key=time)


def _even_lengths(spec: Spec) -> Sequences:
    """A guess at traced lengths: all equal, and as long as the arrays allow."""
    index, fields = np.arange(spec.batch), []
    for layout, extent, most in (
        (spec.layout_q, spec.extent_q, spec.max_q),
        (spec.layout_kv, spec.extent_kv, spec.max_kv),
    ):
        length = min(most, extent // spec.batch if layout == "TND" else extent)
        fields += [index * length * (layout == "TND"), 0 * index + length]
    q_start, q_len, kv_start, kv_len = fields
    masks = (0 * index + value for value in (0, MAX_WINDOW_SIDE, MAX_WINDOW_SIDE))
    return Sequences(q_start, q_len, kv_start, kv_len, kv_len - q_len, *masks)


def _place(spec: Spec, sequences: Sequences, num_sms: int) -> TileCoords:
    heads, keys = range(spec.heads_kv), bwd_block_n(spec)
    return tile_scheduler.enumerate_tiles(
        sequences.kv_start, spec.layout_kv, spec.extent_kv, keys, heads, num_sms
    )


def _measure(spec: Spec, sequences: Sequences, coords: TileCoords) -> tuple[Ints, Ints]:
    """Each tile's first step, and its number of steps."""
    xp = scans.array_module(*sequences)
    seqlens = Sequences(*(xp.asarray(field)[coords.sequence] for field in sequences))
    last = xp.minimum(coords.token + bwd_block_n(spec), seqlens.kv_len) - 1
    start = query_range(spec, seqlens, coords.token, xp)[0]
    stop = query_range(spec, seqlens, last, xp)[1]
    seen = (last >= coords.token) & (stop > start) & (xp.arange(len(last)) < coords.num_real)
    first = xp.where(seen, start // BLOCK_M, 0)
    return first * spec.group, xp.where(seen, cdiv(stop, BLOCK_M) - first, 0) * spec.group


def _rotation(
    spec: Spec, sequences: Sequences, coords: TileCoords, first: Ints, steps: Ints
) -> Ints:
    """How far to rotate a tile's steps so that all tiles reach a block of queries at the same time.

    Under a window, neighbouring tiles see overlapping ranges of queries. If each started at the end
    of its own range, a block would leave the L2 cache between two of its readers. So each counts
    its steps from the sequence's last query, modulo its own number of steps.
    """
    xp = scans.array_module(*sequences)
    if spec.left is None:
        return 0 * steps
    last = cdiv(xp.asarray(sequences.q_len)[coords.sequence], BLOCK_M) * spec.group
    return (last - first) % xp.maximum(steps, 1)


def _split(steps: Ints, num_splits: int) -> tuple[Ints, Ints, Ints]:
    """Each split's tile, and its steps [start, stop) there. Some are empty.

    Causal tiles share their last step, so splits counted from there read the same queries.
    """
    xp, length = scans.array_module(steps), cdiv(steps.max(), num_splits)
    split, tile = xp.divmod(xp.arange(num_splits * len(steps)), len(steps))
    start, stop = (xp.maximum(steps[tile] - n * length, 0) for n in (split + 1, split))
    return tile, start, stop
