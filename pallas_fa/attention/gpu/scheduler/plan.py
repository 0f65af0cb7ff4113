"""The plan: which core computes which query rows against which keys, and what is merged after."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler import balance, work
from pallas_fa.attention.gpu.scheduler.balance import BLOCK_COST, NONE, Merges, Pieces, Tiles
from pallas_fa.attention.gpu.scheduler.tiling import Tiling, choose_tiling
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Ints, Sequences, Spec

# A pure decode waits for device memory, which takes twice as long. Beside a prefill it does not.
_UNSHARED_BLOCK_COST = 2 * BLOCK_COST
# What the merge launch costs, with nothing to merge and for each 64 rows of a tile.
_MERGE_COST, _MERGE_PART_COST = 2 * BLOCK_COST, 2 * BLOCK_COST
_CUT_GAIN = 1.04  # idle cores leave bandwidth and power to the others, so small gains are not real
_READERS = 8  # of one stream at a time: fewer load device memory, and more make rounds uneven
# Mean lengths up to which sorting and cutting traced tiles gain less than their launches cost.
_UNSORTED_LENGTH, _UNCUT_LENGTH = 512, 4096
_IRRELEVANT = ("scale", "softcap", "return_lse", "layout_out", "dtype")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["items", "merges"],
    meta_fields=["spec", "tiling", "cores", "most_parts"],
)
@dataclasses.dataclass(frozen=True)
class Plan:
    """A split of one call's work, made by `plan_attention`. It holds the lengths it was made for.

    `items` and `merges` are tables of `work.Item`. Core c starts at row c of `items` and follows
    `next`. A row of `merges` is a tile whose `parts` partial results (maybe none) are in slots
    `slot` = cores + c, and then c + 1, c + 2, ...
    """

    items: Ints
    merges: Ints | None  # None if no row can be cut
    spec: Spec
    tiling: Tiling
    cores: int
    most_parts: int | None  # of any merge; None if the lengths are traced

    def check(self, spec: Spec) -> None:
        for field in dataclasses.fields(spec):
            planned, given = getattr(self.spec, field.name), getattr(spec, field.name)
            if field.name not in _IRRELEVANT and planned != given:
                raise ValueError(
                    f"plan was made for {field.name}={planned}, but this call has "
                    f"{field.name}={given}; give plan_attention the same shapes and keywords"
                )

    def core_items(self) -> list[list[work.Item]]:
        """Each core's items in the order it runs them, as plain ints. Not under `jit`."""
        table = np.asarray(self.items)
        following = table[:, work.Item._fields.index("next")]
        lists = [table[balance.walk(following, core)].tolist() for core in range(self.cores)]
        return [[item for item in map(work.Item._make, rows) if item.q_span] for rows in lists]

    def merge_items(self) -> list[tuple[work.Item, list[int]]]:
        """Each cut tile with the slots of its partial results. Not under `jit`."""
        rows = [] if self.merges is None else np.asarray(self.merges).tolist()
        return [
            (item, [item.slot, *(item.slot - self.cores + n for n in range(1, item.parts))])
            for item in map(work.Item._make, rows)
            if item.parts
        ]


def make_plan(
    spec: Spec, sequences: Sequences, cores: int | None = None, tiling: Tiling | None = None
) -> Plan:
    """Plans in NumPy when the lengths are known, and otherwise as part of the traced program."""
    cores = cores or work.default_cores()
    tiling = tiling or choose_tiling(spec, cores)
    if spec.batch == 0:
        sequences = Sequences(*[np.zeros(1, np.int32)] * len(sequences))
    if sequences.static:
        return _plan(spec, Sequences(*(f.astype(np.int64) for f in sequences)), cores, tiling)
    return _traced_plan(spec, sequences, cores, tiling)


def _plan(spec: Spec, sequences: Sequences, cores: int, tiling: Tiling) -> Plan:
    xp = scans.array_module(*sequences)
    heads = range(0, spec.heads_q, tiling.heads)
    places = work.place_tiles(
        sequences.q_start, spec.layout_q, spec.extent_q, tiling.tokens, heads, cores
    )
    block_cost = BLOCK_COST if tiling.shares_keys(spec) else _UNSHARED_BLOCK_COST

    def measure(places: work.Places) -> tuple[Ints, Tiles]:
        own = Sequences(*(field[places.sequence] for field in sequences))
        first_key, stop_key = visible_keys(spec, own, places.token, tiling.tokens, xp)
        first = first_key // tiling.keys
        blocks = xp.where(stop_key > first_key, -(-stop_key // tiling.keys) - first, 0)
        return xp.where(blocks > 0, first, 0), Tiles(blocks, block_cost, places.count)

    first, tiles = measure(places)
    ordered = tiling.shares_keys(spec) or spec.deterministic
    length = _mean_length(spec) if ordered and not sequences.static else math.inf
    if ordered and length > _UNSORTED_LENGTH:
        places = places.reordered(_order(spec, sequences, places, tiles, cores, tiling))
        first, tiles = measure(places)

    if length > _UNCUT_LENGTH:
        pieces, merges = _share(spec, tiles, cores, tiling, ordered)
    else:
        pieces, merges = balance.deal_whole(tiles, cores), None
    items = work.tabulate(spec, sequences, places, first, pieces)
    if merges is None:
        return Plan(items, None, spec, tiling, cores, most_parts=0)
    nothing = 0 * merges.tile
    cut = Pieces(merges.tile, nothing, nothing, cores + merges.core, nothing + NONE)
    table = work.tabulate(spec, sequences, places, first, cut, merges.parts)
    return Plan(items, table, spec, tiling, cores, int(merges.parts.max()) if xp is np else None)


_traced_plan: Any = jax.jit(_plan, static_argnums=(0, 2, 3))


def _mean_length(spec: Spec) -> float:
    """Of a batch that attends to itself, where a long row comes with many others; else infinite."""
    if spec.paged or spec.extent_kv > spec.extent_q:
        return math.inf
    return spec.extent_kv / max(spec.batch, 1) if spec.layout_kv == "TND" else spec.max_kv


def _order(
    spec: Spec, sequences: Sequences, places: work.Places, tiles: Tiles, cores: int, tiling: Tiling
) -> Ints:
    if sequences.alike and spec.layout_q != "TND":
        return work.stream_order(places, tiles.costs(np), places.head // spec.group, cores)[0]
    # Under a causal mask, this many blocks lie between the first and last of a band's readers.
    width = max(_READERS * tiling.tokens * tiling.heads // (tiling.keys * spec.group), 1)
    band = -(-tiles.blocks // width)
    return work.banded_order(places, band, spec.heads_q // tiling.heads, len(sequences.q_len))


def _share(
    spec: Spec, tiles: Tiles, cores: int, tiling: Tiling, ordered: bool
) -> tuple[Pieces, Merges | None]:
    """Cuts rows among the cores unless that cannot pay, or would tie a row's bits to the batch."""
    most_blocks = -(-spec.max_kv // tiling.keys)
    merge_cost = _MERGE_COST + _MERGE_PART_COST * min(spec.max_q, tiling.tokens) * tiling.heads / 64
    if spec.deterministic or most_blocks * BLOCK_COST <= 2 * merge_cost:
        return balance.deal_whole(tiles, cores), None

    def cut_up() -> tuple[Pieces, Merges]:
        if ordered:
            return balance.deal_and_cut(tiles, cores, _cached_cost(spec, cores, tiling))
        return balance.cut_evenly(tiles, cores, run=spec.heads_kv)

    if not isinstance(tiles.blocks, np.ndarray):
        factor = _UNSHARED_BLOCK_COST if ordered else cores
        if len(tiles.blocks) * (most_blocks + 1) * factor >= 1 << 31:
            return balance.deal_whole(tiles, cores), None  # the total cost could overflow int32
        return cut_up()
    whole = balance.deal_whole(tiles, cores)
    cut, merges = cut_up()
    cut_time = _CUT_GAIN * balance.longest_load(tiles, cut, cores) + merge_cost
    if merges.parts.any() and cut_time < balance.longest_load(tiles, whole, cores):
        return cut, Merges(*(field[merges.parts > 0] for field in merges))
    return whole, None


def _cached_cost(spec: Spec, cores: int, tiling: Tiling) -> int | None:
    """The cost of tiles whose keys and values fill the L2 cache; None if that cannot matter."""
    if spec.head_dim + spec.head_dim_v <= 128:  # device memory keeps up with their softmax
        return None
    readers = -(-spec.max_q // tiling.tokens) * spec.group // tiling.heads
    keys = readers * work.L2_BYTES // (2 * (spec.head_dim + spec.head_dim_v))
    return keys // tiling.keys * BLOCK_COST if keys < cores * spec.max_kv else None
