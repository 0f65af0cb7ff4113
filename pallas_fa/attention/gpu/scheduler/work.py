"""The table of work that a kernel runs from: one row says all that it needs about one item."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_fa.attention.gpu.scheduler.balance import NONE, Pieces
from pallas_fa.attention.problem import Ints, Sequences, Spec
from pallas_fa.attention.scans import (
    array_module,
    count_up_to,
    running_total,
    sorted_order,
)

H100_CORES = 132
L2_BYTES = 50 << 20
_PAIRED_READERS = 24  # of one stream; fewer, when split over two rounds, share too little


class Item(NamedTuple):
    """A tile of tokens against blocks [first, stop) of the other side's tokens."""

    sequence: Any
    head: Any  # the tile's first
    token: Any  # the tile's first, counted from the start of the sequence
    first: Any
    stop: Any
    slot: Any  # for a partial result, or NONE
    next: Any  # the row that this core runs next, or NONE
    parts: Any  # in a table of merges, how many partial results there are
    q_start: Any
    q_len: Any
    q_span: Any  # the length with the padding after it, which is written as zeros
    kv_start: Any
    kv_len: Any
    kv_span: Any
    offset: Any
    prefix: Any


class Places(NamedTuple):
    """Where each tile lies. Only the first `count` are real."""

    sequence: Ints
    head: Ints
    token: Ints
    count: Any

    def reordered(self, order: Ints) -> Places:
        return Places(self.sequence[order], self.head[order], self.token[order], self.count)


def default_cores(interpret: bool = False) -> int:
    if interpret:
        return 3  # the interpreter runs cores one after another; a few still exercise the cuts
    device = jax.local_devices()[0]
    return int(device.core_count) if device.platform == "gpu" else H100_CORES


def spans(starts: Ints, layout: str, extent: int) -> Ints:
    xp = array_module(starts)
    if layout != "TND":
        return 0 * starts + extent
    return xp.maximum(xp.append(starts[1:], extent) - starts, 0)


def place_tiles(
    starts: Ints, layout: str, extent: int, tokens: int, heads: range, cores: int
) -> Places:
    """Tiles of `tokens` over every sequence and each of `heads`, padded to whole rounds."""
    xp, batch = array_module(starts), len(starts)
    count: Any
    if layout == "TND":
        counts = -(-spans(starts, layout, extent) // tokens)
        ends = running_total(counts)
        most = int(ends[-1]) if xp is np else min(extent, (extent + batch * (tokens - 1)) // tokens)
        count = xp.minimum(ends[-1], most)
    else:
        count = most = batch * -(-extent // tokens)
    index = xp.arange(max(-(-most * len(heads) // cores), 1) * cores)
    run = index // len(heads)
    if layout == "TND":
        sequence = xp.minimum(count_up_to(ends, xp.arange(len(index) // len(heads) + 1)), batch - 1)
        sequence = sequence[run]
        within = run - (ends - counts)[sequence]
    else:
        per_sequence = max(most // batch, 1)
        sequence, within = xp.minimum(run // per_sequence, batch - 1), run % per_sequence
    return Places(sequence, index % len(heads) * heads.step, within * tokens, count * len(heads))


def banded_order(places: Places, band: Ints, heads: int, batch: int) -> Ints:
    """Tiles by falling `band` of cost, so that rounds are even; then by sequence, head and token.

    Neighbours then read the same stream at the same time, and it leaves device memory once.
    """
    xp, index = array_module(places.sequence, band), np.arange(len(band))
    # All `heads` of a run of tokens cost the same, so only the runs are sorted.
    real = index[::heads] < places.count
    keys = xp.where(real, places.sequence[::heads] - band[::heads] * batch, batch)
    order = sorted_order(keys)
    keys = keys[order]
    start, stop = (count_up_to(keys, bound)[index // heads] for bound in (keys - 1, keys))
    head, run = xp.divmod(index - start * heads, stop - start)
    return xp.minimum(order[start + run] * heads + head, len(band) - 1)


def stream_order(places: Places, cost: Ints, stream: Ints, cores: int) -> tuple[Ints, Ints]:
    """For known, equal lengths: one `stream` after another, so that its readers run together.

    Also returns, for each place in that order, whether its round ends together rather than starts.
    """
    index, token = np.arange(len(cost)), np.asarray(places.token)
    real = index < places.count
    readers = (real & (places.sequence == 0) & (stream == 0)).sum()
    if readers < _PAIRED_READERS:  # the last round alone evens out the cores, longest first
        rank = np.lexsort((-cost, stream, places.sequence, ~real)).argsort()
        late = rank >= places.count - cores
        order = np.lexsort((rank, -cost * late, late, ~real))
        return order, index >= max(places.count - cores, cores)
    # A stream's first tile goes with its last, and so on inward, which evens out a causal mask in
    # each pair of rounds. A pair reads little enough to stay in the L2 cache.
    from_end = np.minimum(token, token.max() - token)
    rank = np.lexsort((token, from_end, stream, places.sequence, ~real)).argsort()
    pair = np.minimum(rank // (2 * cores), max(places.count // (2 * cores) - 1, 0))
    return np.lexsort((rank, -cost, pair, ~real)), index // cores % 2 == 1


def tabulate(
    spec: Spec, sequences: Sequences, places: Places, first: Ints, pieces: Pieces, parts: Any = 0
) -> Ints:
    """int32 (entries, fields of `Item`). `first` is each tile's first block."""
    xp = array_module(pieces.tile, *sequences)
    tile = xp.clip(pieces.tile, 0, len(first) - 1)
    sequence = places.sequence[tile]
    busy = (pieces.tile != NONE) & (pieces.tile < places.count)
    of_sequence = {
        **sequences._asdict(),
        "q_span": spans(sequences.q_start, spec.layout_q, spec.extent_q),
        "kv_span": spans(sequences.kv_start, spec.layout_kv, spec.extent_kv),
    }
    item = Item(
        sequence=sequence,
        head=places.head[tile],
        token=places.token[tile],
        first=first[tile] + pieces.first,
        stop=first[tile] + pieces.stop,
        slot=pieces.slot,
        next=pieces.next,
        parts=parts,
        **{name: xp.asarray(values)[sequence] for name, values in of_sequence.items()},
    )
    idle = Item(*[0] * len(item))._replace(slot=NONE, next=NONE)
    # Selecting compiles to one small kernel, where stacking would repeat the work for each column.
    table, field = 0, xp.arange(len(item))
    for index, pair in enumerate(zip(item, idle, strict=True)):
        table = xp.where(field == index, xp.where(busy, *pair)[:, None], table)
    return xp.asarray(table).astype(np.int32)


def read_item(table: Any, row: Any) -> Item:
    """A row of a table, which may be a kernel's reference."""
    return Item(*(table[row, field] for field in range(len(Item._fields))))
