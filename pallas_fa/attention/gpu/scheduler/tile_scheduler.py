"""The tile scheduler's table: one row says all that a kernel needs about one work tile."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_fa._math import cdiv
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.problem import Int, Ints, Sequences, Spec
from pallas_fa.attention.scans import (
    array_module,
    count_up_to,
    running_total,
    sorted_order,
)

L2_BYTES = 50 << 20
_PAIRED_READERS = 24  # of one KV head; fewer, spread over two waves, share too little


class WorkTile(NamedTuple):
    """A tile of queries against a range of key blocks. Each field is an int32 scalar."""

    sequence: jax.Array
    head: jax.Array  # the tile's first
    token: jax.Array  # the tile's first, counted from the start of the sequence
    n_block_min: jax.Array
    n_block_max: jax.Array  # one past the last
    slot: jax.Array  # for a partial result, or NONE
    next: jax.Array  # the row that this SM runs next, or NONE
    num_splits: jax.Array  # in a table of merges, how many partial results there are
    q_start: jax.Array
    q_len: jax.Array
    q_span: jax.Array  # the length with the padding after it, which is written as zeros
    kv_start: jax.Array
    kv_len: jax.Array
    kv_span: jax.Array
    offset: jax.Array
    prefix: jax.Array
    left: Any = None  # a table has these two columns only if the window is traced
    right: Any = None


class BwdWorkTile(NamedTuple):
    """A tile of keys against a range of m blocks: number n is block n // G of head n % G."""

    sequence: jax.Array
    head: jax.Array  # a KV head, with G query heads
    token: jax.Array
    m_block_min: jax.Array
    m_block_max: jax.Array  # one past the last
    rotation: jax.Array  # under a window, the order of the steps is rotated by this many
    ascending: jax.Array  # 1 if the steps run from first to last, else 0
    num_tiles: jax.Array  # in the whole table
    q_start: jax.Array  # these are as in `WorkTile`
    q_len: jax.Array
    q_span: jax.Array
    kv_start: jax.Array
    kv_len: jax.Array
    kv_span: jax.Array
    offset: jax.Array
    prefix: jax.Array
    left: Any = None
    right: Any = None


type AnyWorkTile = WorkTile | BwdWorkTile


def columns(kind: type[AnyWorkTile], spec: Spec) -> tuple[str, ...]:
    return kind._fields if spec.traced_window else kind._fields[:-2]


class TileCoords(NamedTuple):
    """Where each tile lies. Only the first `num_real` are real."""

    sequence: Ints
    head: Ints
    token: Ints
    num_real: int | Ints

    def reordered(self, order: Ints) -> TileCoords:
        return TileCoords(self.sequence[order], self.head[order], self.token[order], self.num_real)


def spans(starts: Ints, layout: str, extent: int) -> Ints:
    """Each sequence's length with the padding after it."""
    xp = array_module(starts)
    if layout != "TND":
        return 0 * starts + extent
    return xp.maximum(xp.append(starts[1:], extent) - starts, 0)


def most_runs(layout: str, batch: int, extent: int, tokens: int) -> int:
    """How many runs of `tokens` it can take to cover every sequence."""
    if layout == "TND":
        return min(extent, (extent + batch * (tokens - 1)) // tokens)
    return batch * cdiv(extent, tokens)


def enumerate_tiles(
    starts: Ints, layout: str, extent: int, tokens: int, heads: range, num_sms: int
) -> TileCoords:
    """Tiles of `tokens` over every sequence and each of `heads`, padded to whole waves."""
    xp, batch = array_module(starts), len(starts)
    count: int | Ints
    if layout == "TND":
        counts = cdiv(spans(starts, layout, extent), tokens)
        ends = running_total(counts)
        most = int(ends[-1]) if xp is np else most_runs(layout, batch, extent, tokens)
        count = xp.minimum(ends[-1], most)
    else:
        count = most = most_runs(layout, batch, extent, tokens)
    index = xp.arange(max(cdiv(most * len(heads), num_sms), 1) * num_sms)
    run = index // len(heads)
    if layout == "TND":
        sequence = xp.minimum(count_up_to(ends, xp.arange(len(index) // len(heads) + 1)), batch - 1)
        sequence = sequence[run]
        within = run - (ends - counts)[sequence]
    else:
        per_sequence = max(most // batch, 1)
        sequence, within = xp.minimum(run // per_sequence, batch - 1), run % per_sequence
    return TileCoords(
        sequence, index % len(heads) * heads.step, within * tokens, count * len(heads)
    )


def banded_order(coords: TileCoords, band: Ints, heads: int, batch: int) -> Ints:
    """Tiles by falling `band` of cost, so that waves are even; then by sequence, head and token.

    Neighbours then read the same KV head at the same time, and it leaves HBM once.
    """
    xp, index = array_module(coords.sequence, band), np.arange(len(band))
    # All `heads` of a run of tokens cost the same, so only the runs are sorted.
    real = index[::heads] < coords.num_real
    keys = xp.where(real, coords.sequence[::heads] - band[::heads] * batch, batch)
    order = sorted_order(keys)
    keys = keys[order]
    start, stop = (count_up_to(keys, bound)[index // heads] for bound in (keys - 1, keys))
    head, run = xp.divmod(index - start * heads, stop - start)
    return xp.minimum(order[start + run] * heads + head, len(band) - 1)


def head_major_order(
    spec: Spec, coords: TileCoords, cost: Ints, kv_head: Ints, num_sms: int
) -> tuple[Ints, Ints]:
    """For known, equal lengths: one KV head after another, so that its tiles run together.

    Also returns, for each tile in that order, whether the tiles of its wave end at the same time.
    Those of the other waves start at the same time.
    """
    index, token = np.arange(len(cost)), np.asarray(coords.token)
    real = index < coords.num_real
    readers = (real & (coords.sequence == 0) & (kv_head == 0)).sum()
    head_and_sequence = kv_head, coords.sequence
    if spec.bias_shape and spec.bias_shape[0] == 1 and min(spec.bias_shape[2:]) > 1:
        head_and_sequence = coords.sequence, kv_head  # the batch reads a head's bias together
    if readers < _PAIRED_READERS:  # the last wave alone evens out the SMs, longest first
        rank = np.lexsort((-cost, *head_and_sequence, ~real)).argsort()
        late = rank >= coords.num_real - num_sms
        order = np.lexsort((rank, -cost * late, late, ~real))
        return order, index >= max(coords.num_real - num_sms, num_sms)
    # A KV head's first tile goes with its last, and so on inward, which evens out a causal mask in
    # each pair of waves. A pair reads little enough to stay in the L2 cache.
    from_end = np.minimum(token, token.max() - token)
    rank = np.lexsort((token, from_end, *head_and_sequence, ~real)).argsort()
    pair = np.minimum(rank // (2 * num_sms), max(coords.num_real // (2 * num_sms) - 1, 0))
    return np.lexsort((rank, -cost, pair, ~real)), index // num_sms % 2 == 1


def paired_order(coords: TileCoords, cost: Ints, batch: int, heads: int, num_sms: int) -> Ints:
    """For a padded batch whose costs are traced: one head after another, in pairs of waves.

    A pair reads little enough to stay in the L2 cache. It is sorted, so that an SM gets one long
    tile and one short one, and rotated, so that the longest do not always go to the same SMs.
    """
    index, count = np.arange(len(cost)), int(coords.num_real)
    per_head, last = count // (batch * heads), max(count // (2 * num_sms) - 1, 0)
    run, head = np.divmod(index, heads)
    rank = (run // per_head * heads + head) * per_head + run % per_head
    # A row for each pair, the last of which also takes the tiles that are left over.
    by_rank = np.where(index < count, rank, index).argsort()
    pair, column = np.arange(last + 1)[:, None], np.arange(len(index) - last * 2 * num_sms)
    used, tiles = (column < 2 * num_sms) | (pair == last), by_rank[pair * 2 * num_sms + column]
    xp = array_module(cost)
    keys = xp.where(used & (tiles < count), -cost[tiles], 1)
    order = xp.take_along_axis(tiles, sorted_order(keys), axis=1)[np.nonzero(used)]
    wave, seat = np.divmod(index, num_sms)
    shift = np.maximum(last - wave // 2, 0) * num_sms // (last + 1)
    return order[wave * num_sms + (seat + np.where(wave % 2, -shift, shift)) % num_sms]


def tabulate(
    kind: type[AnyWorkTile],
    spec: Spec,
    sequences: Sequences,
    coords: TileCoords,
    tile: Ints,
    **fields: int | Ints,
) -> Ints:
    """int32 (len(tile), `columns`). `fields` are those that do not follow from the tile."""
    xp = array_module(tile, *sequences)
    busy = (tile != NONE) & (tile < coords.num_real)
    tile = xp.clip(tile, 0, len(coords.sequence) - 1)
    sequence = coords.sequence[tile]
    of_sequence = {
        **sequences._asdict(),
        "q_span": spans(sequences.q_start, spec.layout_q, spec.extent_q),
        "kv_span": spans(sequences.kv_start, spec.layout_kv, spec.extent_kv),
    }
    fields = {name: xp.asarray(values)[sequence] for name, values in of_sequence.items()} | fields
    fields |= {"sequence": sequence, "head": coords.head[tile], "token": coords.token[tile]}
    # Selecting compiles to one small kernel, where stacking would repeat the work for each column.
    table, column = 0, xp.arange(len(columns(kind, spec)))
    for index, name in enumerate(columns(kind, spec)):
        idle = NONE if name in ("slot", "next") else 0
        table = xp.where(column == index, xp.where(busy, fields[name], idle)[:, None], table)
    return xp.asarray(table).astype(np.int32)


def read_work_tile[T: (WorkTile, BwdWorkTile)](kind: type[T], table: jax.Ref, row: Int) -> T:
    return kind(*(table[row, field] for field in range(table.shape[1])))
