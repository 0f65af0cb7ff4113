"""A stable counting sort of the (token, slot) pairs by expert, which also writes the schedules.

A thread block takes a run of slots. With several blocks, a first kernel counts each one's experts.
Values are (registers, 128) arrays: see `_gpu.threads`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import threads
from pallas_fa._gpu.barriers import sync_warpgroup
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, WARPGROUP_WARPS
from pallas_fa._gpu.threads import add_offsets, broadcast, constant
from pallas_fa._gpu.types import Ref
from pallas_fa.moe.gpu.schedule import BAND_TILES, Schedule, most_tiles

_MOST_ROUNDS = 8  # slots of a thread


class Groups[T](NamedTuple):
    offsets: T  # int32 (E + 1,): each expert's first row
    schedules: dict[int, Schedule[T]]  # by block_m


class Sorted(NamedTuple):
    tokens: Array  # int32 (T * k,): each row's token. Rows past the last expert's are undefined.
    positions: Array  # int32 (T, k): each slot's row, or -1
    groups: Groups[Array]


def sort(indices: Array, experts: int, block_ms: Sequence[int], interpret: bool) -> Sorted:
    slots, k = indices.size, indices.shape[1]
    rounds = min(pl.cdiv(slots, WARPGROUP_THREADS), _MOST_ROUNDS)
    blocks, width = pl.cdiv(slots, rounds * WARPGROUP_THREADS), _width(experts)

    def count(flat: Ref, counters: Ref) -> tuple[Array, Array, Array, list[Array]]:
        """This thread's slots, their experts and ranks, and each warp's counts of its `_own`."""
        thread, own = threads.thread_index(), _own(width)
        first = (lax.axis_index("block") * WARPGROUP_WARPS + (thread >> 5)) * rounds * WARP_THREADS
        slot = add_offsets(first + (thread & 31), np.arange(rounds) * WARP_THREADS)
        expert = threads.load(flat, (jnp.minimum(slot, slots - 1),))
        expert = jnp.where((slot < slots) & (expert >= 0) & (expert < experts), expert, experts)
        for warp in range(WARPGROUP_WARPS):
            _store(counters, warp, own, own * 0)
        sync_warpgroup()
        rank = threads.take_tickets(counters, expert)
        sync_warpgroup()
        return slot, expert, rank, [_load(counters, warp, own) for warp in range(WARPGROUP_WARPS)]

    def count_body(flat: Ref, out: Ref, counters: Ref) -> None:
        own = _own(width)
        index = own * 0 + lax.axis_index("block"), own
        threads.store(out, index, _total(count(flat, counters)[3]), block_rows=1)

    def place_body(
        inputs: tuple[Ref, Ref | None],
        tokens: Ref,
        positions: Ref,
        groups: Groups[Ref],
        counters: Ref,
        table: Ref,
    ) -> None:
        (flat, running), own = inputs, _own(width)
        if running is not None:
            sizes, through = (_load(running, b, own) for b in (blocks - 1, lax.axis_index("block")))
        slot, expert, rank, counts = count(flat, counters)
        if running is None:
            sizes = through = _total(counts)
        start = _write_groups(sizes, groups, table, blocks) + through - _total(counts)
        for warp, taken in enumerate(counts):
            _store(counters, warp, own, start)
            start += taken
        sync_warpgroup()
        row = rank + _load(counters, broadcast(threads.thread_index() >> 5, expert), expert)
        _store(tokens, 0, row, lax.div(slot, np.int32(k)), expert < experts)
        _store(positions, 0, slot, jnp.where(expert < experts, row, -1), slot < slots)

    counters, running = plgpu.SMEM((WARPGROUP_WARPS, width), jnp.int32), None
    if blocks > 1:
        options = {"out_type": [_ints(blocks, width)], "scratch_types": [counters]}
        (counts,) = threads.kernel(count_body, "moe_count", interpret, blocks, **options)(
            indices.ravel()
        )
        running = jnp.cumsum(counts, 0)
    tokens, positions, groups = threads.kernel(
        place_body,
        "moe_sort",
        interpret,
        blocks,
        out_type=[_ints(1, slots), _ints(1, slots), _groups_type(slots, experts, block_ms)],
        scratch_types=[counters, plgpu.SMEM((4, width), jnp.int32)],
    )((indices.ravel(), running))
    return Sorted(tokens[0], positions.reshape(indices.shape), _flatten(groups))


def from_sizes(sizes: Array, rows: int, block_m: int, interpret: bool) -> Groups[Array]:
    """For rows that are already sorted. Those after the last group make one more, of no expert."""
    experts, width = len(sizes), _width(len(sizes) + 1)

    def body(sizes: Ref, groups: Groups[Ref], table: Ref) -> None:
        own = _own(width)
        # Sizes are cut short at the last row, so that no bad one can send a copy out of bounds.
        wanted = jnp.clip(threads.load(sizes, (jnp.minimum(own, experts - 1),)), 0, rows)
        wanted = jnp.where(own < experts, wanted, rows)
        _store(table, 0, own, _prefix_sum(wanted, table, rows))
        sync_warpgroup()
        left = rows - _load(table, 0, own)
        sync_warpgroup()
        _write_groups(jnp.minimum(wanted, left), groups, table, 1)

    options = {
        "out_type": [_groups_type(rows, experts + 1, [block_m])],
        "scratch_types": [plgpu.SMEM((4, width), jnp.int32)],
    }
    groups = _flatten(threads.kernel(body, "moe_schedule", interpret, 1, **options)(sizes)[0])
    return groups._replace(offsets=groups.offsets[:-1])


def _write_groups(sizes: Array, groups: Groups[Ref], table: Ref, blocks: int) -> Array:
    """Writes this block's share of the schedules, and returns each expert's first row."""
    own, experts = _own(table.shape[1]), groups.offsets.shape[1] - 1
    sizes, leads = jnp.where(own < experts, sizes, 0), own * 0 + lax.axis_index("block") == 0
    offsets = _prefix_sum(sizes, table)
    _store(groups.offsets, 0, own, offsets, leads & (own <= experts))
    _store(table, 0, own, offsets)
    _store(table, 1, own, sizes)
    for block_m, (tiles, total) in groups.schedules.items():
        assert total is not None
        firsts = _prefix_sum(lax.div(sizes + (block_m - 1), np.int32(block_m)), table)
        _store(total, 0, own * 0, firsts, leads & (own == experts))
        _store(table, 2, own, firsts)
        sync_warpgroup()
        rounds = pl.cdiv(tiles.shape[0], blocks * WARPGROUP_THREADS)
        first = lax.axis_index("block") * (rounds * WARPGROUP_THREADS) + threads.thread_index()
        tile = add_offsets(first, np.arange(rounds) * WARPGROUP_THREADS)
        expert = tile * 0  # a binary search for the last whose tiles start no later
        for bit in reversed(range((experts - 1).bit_length())):
            further = jnp.minimum(expert + (1 << bit), experts - 1)
            expert = jnp.where(_load(table, 2, further) <= tile, further, expert)
        offset, size, first = (_load(table, field, expert) for field in range(3))
        earlier = lax.div(tile - first, np.int32(BAND_TILES)) * BAND_TILES
        band_rows = jnp.minimum(size - earlier * block_m, BAND_TILES * block_m)
        for field, x in enumerate((expert, offset + earlier * block_m, band_rows, first + earlier)):
            index, where = (tile, tile * 0 + field), tile < tiles.shape[0]
            threads.store(tiles, index, x, block_rows=rounds * WARPGROUP_THREADS, where=where)
    return offsets


def _prefix_sum(x: Array, table: Ref, most: int | None = None) -> Array:
    """Exclusive, over the block, by way of the table's last row. It saturates at `most`."""
    warp = threads.thread_index() >> 5
    sync_warpgroup()
    _store(table, 3, warp, threads.reduce("sum", x, lanes=WARP_THREADS))
    sync_warpgroup()
    warps = constant(range(WARPGROUP_WARPS))
    earlier = jnp.where(warps < broadcast(warp, warps), _load(table, 3, warps), 0)
    sums = threads.exclusive_sum(x, lanes=WARP_THREADS) + broadcast(
        threads.reduce("sum", earlier), x
    )
    return sums if most is None else jnp.minimum(sums, most)


def _total(counts: Sequence[Array]) -> Array:
    return sum(counts[1:], counts[0])


def _width(experts: int) -> int:
    """Counters for the experts and for the padding, equally many for each thread."""
    return (experts // WARPGROUP_THREADS + 1) * WARPGROUP_THREADS


def _own(width: int) -> Array:
    """The experts whose counters this thread adds up."""
    each = width // WARPGROUP_THREADS
    return add_offsets(threads.thread_index() * each, np.arange(each))


def _load(ref: Ref, row: int | Array, columns: Array) -> Array:
    return threads.load(ref, (columns * 0 + row, columns))


def _store(ref: Ref, row: int, columns: Array, x: Array, where: Array | None = None) -> None:
    threads.store(ref, (columns * 0 + row, columns), x, block_rows=1, where=where)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _groups_type(rows: int, experts: int, block_ms: Sequence[int]) -> Groups[jax.ShapeDtypeStruct]:
    schedules = {n: Schedule(_ints(most_tiles(rows, experts, n), 4), _ints(1, 1)) for n in block_ms}
    return Groups(_ints(1, experts + 1), schedules)


def _flatten(groups: Any) -> Groups[Array]:
    return groups._replace(offsets=groups.offsets[0])
