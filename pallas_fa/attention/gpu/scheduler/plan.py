"""The plan: which SM computes which query rows against which keys, and what is merged after."""

import dataclasses
import functools
import math
from itertools import starmap

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa import backends
from pallas_fa._math import cdiv
from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler import balance, tile_scheduler
from pallas_fa.attention.gpu.scheduler.balance import BLOCK_COST, NONE, Chunks, Merges, Tiles
from pallas_fa.attention.gpu.scheduler.block_lists import BlockLists, restrict
from pallas_fa.attention.gpu.scheduler.tile_scheduler import TileCoords, WorkTile
from pallas_fa.attention.gpu.scheduler.tiling import Tiling, choose_tiling
from pallas_fa.attention.masks import n_block_range
from pallas_fa.attention.problem import Ints, Sequences, Spec

# In a pure decode a block waits for HBM, and takes twice as long as in a prefill.
_UNSHARED_BLOCK_COST = 2 * BLOCK_COST
# What the merge launch costs, with nothing to merge and for each 64 rows of a tile.
_MERGE_COST, _MERGE_ROWS_COST = 2 * BLOCK_COST, 2 * BLOCK_COST
_LEAST_SPEEDUP = 1.04  # idle SMs leave bandwidth and power to the rest, so less is no gain
_MOST_SM_GROUPS, _MOST_IDLE = 8, 1 / 32  # that are worth idling SMs for, and the share of those
_READERS = 8  # tiles on one KV head at a time: fewer load HBM, and more make waves uneven
# Mean lengths up to which sorting and splitting traced tiles gain less than their launches cost.
_UNSORTED_LENGTH, _UNSPLIT_LENGTH = 512, 4096
# From this many waves on, tiles are sorted by their block lists' lengths, unless all are short.
_SPARSE_WAVES, _SHORT_LIST = 2, 4
_IRRELEVANT = (
    "scale",
    "softcap",
    "return_lse",
    "layout_out",
    "dtype",
    "dropout_rate",
    "scale_blocks",
)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["work_tiles", "merges"],
    meta_fields=["spec", "tiling", "num_sms", "max_splits"],
)
@dataclasses.dataclass(frozen=True)
class Plan:
    """A split of one call's work, made by `plan_attention`. It holds the lengths it was made for.

    `work_tiles` and `merges` are tables of `WorkTile`. SM c starts at row c of the first and
    follows `next`. A row of `merges` is a tile whose `num_splits` partial results (maybe none) are
    in slots `slot` = num_sms + c, and then c + 1, c + 2, ...
    """

    work_tiles: Ints
    merges: Ints | None  # None if no row can be split
    spec: Spec
    tiling: Tiling
    num_sms: int  # or clusters of SMs
    max_splits: int | None  # of any merge; None if the lengths are traced

    @property
    def splits(self) -> bool:
        return self.merges is not None

    def check(self, spec: Spec) -> None:
        for field in dataclasses.fields(spec):
            planned, given = getattr(self.spec, field.name), getattr(spec, field.name)
            if field.name not in _IRRELEVANT and planned != given:
                raise ValueError(
                    f"plan was made for {field.name}={planned}, but this call has "
                    f"{field.name}={given}; give plan_attention the same shapes and keywords"
                )

    def work_tiles_in(self, lists: BlockLists | None) -> jax.Array:
        """The work tiles for a kernel, with their blocks counted in the lists if there are any."""
        if lists is None:
            return jnp.asarray(self.work_tiles)
        return restrict(WorkTile, self.work_tiles, lists, self.tiling.block_m, self.tiling.heads)

    def work_tiles_by_sm(self) -> list[list[WorkTile]]:
        """Each SM's work tiles in the order it runs them, as plain ints. Not under `jit`."""
        table = np.asarray(self.work_tiles)
        following = table[:, WorkTile._fields.index("next")]
        lists = [table[balance.walk(following, sm)].tolist() for sm in range(self.num_sms)]
        return [[work for work in starmap(WorkTile, rows) if work.q_span] for rows in lists]

    def merged_tiles(self) -> list[tuple[WorkTile, list[int]]]:
        """Each split tile with the slots of its partial results. Not under `jit`."""
        rows = [] if self.merges is None else np.asarray(self.merges).tolist()
        merges = ((work, int(work.slot) - self.num_sms) for work in starmap(WorkTile, rows))
        return [
            (work, [self.num_sms + sm, *range(sm + 1, sm + work.num_splits)])
            for work, sm in merges
            if work.num_splits
        ]


def make_plan(
    spec: Spec,
    sequences: Sequences,
    num_sms: int | None = None,
    tiling: Tiling | None = None,
    split_kv: bool = True,
    lists: BlockLists | None = None,
    regular: bool = True,
) -> Plan:
    """Plans in NumPy when the lengths are known, and otherwise as part of the traced program.

    `lists` only guide the balance: a plan is right for any mask and segments, as long as its
    tiles are `regular`, which means that each starts at a multiple of `tiling.block_m`.
    """
    num_sms = num_sms or backends.num_sms()
    tiling = tiling or choose_tiling(spec, num_sms)
    num_sms = tiling.num_clusters(num_sms)
    split_kv = split_kv and not spec.deterministic  # splits would tie a row's bits to the batch
    if spec.batch == 0:
        sequences = Sequences(*[np.zeros(1, np.int32)] * len(sequences))
    num_tiles = spec.batch * cdiv(spec.extent_q, tiling.block_m) * spec.heads_q // tiling.heads
    if lists and lists.entries.shape[3] > _SHORT_LIST and num_tiles >= _SPARSE_WAVES * num_sms:
        return _traced_plan(spec, sequences, num_sms, tiling, False, lists)
    if sequences.static:
        sequences = Sequences(*(field.astype(np.int64) for field in sequences))
        shift = 0 if regular else _shift(spec, sequences, tiling)
        return _plan(spec, sequences, num_sms, tiling, split_kv, shift=shift)
    return _traced_plan(spec, sequences, num_sms, tiling, split_kv)


def _blocks(
    spec: Spec, seqlens: Sequences, tiling: Tiling, token: Ints, shift: int
) -> tuple[Ints, Ints]:
    """The first block and the number of blocks that each tile sees."""
    xp = scans.array_module(token, *seqlens)
    tokens = tiling.block_m - (shift * (token == 0) if shift else 0)
    first, stop = n_block_range(spec, seqlens, token, tokens, tiling.block_n, xp)
    return first, stop - first


def _shift(spec: Spec, sequences: Sequences, tiling: Tiling) -> int:
    """Tokens to take off each first tile: under a causal mask, it is the cheapest to underfill."""
    starts = np.arange(0, spec.extent_q, tiling.block_m)
    seqlens = Sequences(*(field[:1] for field in sequences))

    def cost(shift: int) -> int:
        return int(_blocks(spec, seqlens, tiling, np.maximum(starts - shift, 0), shift)[1].sum())

    return min((0, -spec.extent_q % tiling.block_m), key=cost)


def _plan(
    spec: Spec,
    sequences: Sequences,
    num_sms: int,
    tiling: Tiling,
    split_kv: bool,
    lists: BlockLists | None = None,
    shift: int = 0,
) -> Plan:
    xp = scans.array_module(*sequences)
    heads = range(0, spec.heads_q, tiling.heads)
    coords = tile_scheduler.enumerate_tiles(
        sequences.q_start, spec.layout_q, spec.extent_q, tiling.block_m, heads, num_sms
    )
    if shift:
        coords = coords._replace(token=np.maximum(coords.token - shift, 0))
    block_cost = BLOCK_COST if tiling.shares_keys(spec) else _UNSHARED_BLOCK_COST

    def measure(coords: TileCoords) -> tuple[Ints, Tiles]:
        seqlens = Sequences(*(field[coords.sequence] for field in sequences))
        first, blocks = _blocks(spec, seqlens, tiling, coords.token, shift)
        return first, Tiles(blocks, block_cost, coords.num_real)

    first, tiles = measure(coords)
    # A traced plan for tiles that share keys takes three times the launches of a decode's.
    readers = spec.group // tiling.heads
    lockstep = xp is not np and tiling.is_decode(spec) and num_sms % readers == 0
    ordered = (tiling.shares_keys(spec) and not lockstep) or not split_kv
    length = _mean_length(spec) if ordered and not sequences.static else math.inf
    if lists:
        tile = coords.sequence, coords.head // tiling.heads, coords.token // tiling.block_m
        listed = lists.position(*tile, first + tiles.blocks) - lists.position(*tile, first)
        coords = coords.reordered(
            tile_scheduler.paired_order(coords, listed, spec.batch, len(heads), num_sms)
        )
        first, tiles = measure(coords)
    elif ordered and length > _UNSORTED_LENGTH:
        coords = coords.reordered(_order(spec, sequences, coords, tiles, num_sms, tiling))
        first, tiles = measure(coords)

    if split_kv and length > _UNSPLIT_LENGTH:
        chunks, merges = _balance(spec, tiles, num_sms, tiling, ordered)
    else:
        chunks, merges = balance.assign_whole(tiles, num_sms), None

    def tabulate(chunks: Chunks, num_splits: int | Ints = 0) -> Ints:
        start = first[xp.clip(chunks.tile, 0, len(first) - 1)]
        fields = chunks._asdict()
        fields |= {name: start + fields[name] for name in ("n_block_min", "n_block_max")}
        if shift:  # a first tile stores only the rows before the second
            is_first = coords.token[np.clip(chunks.tile, 0, len(first) - 1)] == 0
            fields["q_span"] = np.where(is_first, tiling.block_m - shift, spec.extent_q)
        return tile_scheduler.tabulate(
            WorkTile, spec, sequences, coords, **fields, num_splits=num_splits
        )

    work_tiles = tabulate(chunks)
    if merges is None:
        return Plan(work_tiles, None, spec, tiling, num_sms, max_splits=0)
    nothing = 0 * merges.tile
    cut = Chunks(merges.tile, nothing, nothing, num_sms + merges.sm, nothing + NONE)
    table = tabulate(cut, merges.num_splits)
    return Plan(
        work_tiles, table, spec, tiling, num_sms, int(merges.num_splits.max()) if xp is np else None
    )


_traced_plan = jax.jit(_plan, static_argnums=(0, 2, 3, 4))


def _mean_length(spec: Spec) -> float:
    """Of a batch that attends to itself, where a long row comes with many others; else infinite."""
    if spec.paged or spec.extent_kv > spec.extent_q:
        return math.inf
    return spec.extent_kv / max(spec.batch, 1) if spec.layout_kv == "TND" else spec.max_kv


def short_rows(spec: Spec) -> bool:
    """Whether a traced prefill's tiles are too short to be worth sorting or splitting."""
    return _mean_length(spec) <= _UNSORTED_LENGTH


def _order(
    spec: Spec,
    sequences: Sequences,
    coords: TileCoords,
    tiles: Tiles,
    num_sms: int,
    tiling: Tiling,
) -> Ints:
    if sequences.alike and spec.layout_q != "TND":
        kv_head = coords.head // spec.group
        return tile_scheduler.head_major_order(spec, coords, tiles.costs(np), kv_head, num_sms)[0]
    # Under a causal mask, this many blocks lie between the first and last of a band's readers.
    width = max(_READERS * tiling.block_m * tiling.heads // (tiling.block_n * spec.group), 1)
    band = cdiv(tiles.blocks, width)
    heads = spec.heads_q // tiling.heads
    return tile_scheduler.banded_order(coords, band, heads, len(sequences.q_len))


def _balance(
    spec: Spec, tiles: Tiles, num_sms: int, tiling: Tiling, ordered: bool
) -> tuple[Chunks, Merges | None]:
    """Splits rows among the SMs unless that cannot pay."""
    most_blocks, merge_cost = cdiv(spec.max_kv, tiling.block_n), _merge_cost(spec, tiling)
    if not can_split(spec, tiling):
        return balance.assign_whole(tiles, num_sms), None

    def split_up() -> tuple[Chunks, Merges]:
        if ordered:
            return balance.hybrid_stream_k(tiles, num_sms, _cached_cost(spec, num_sms, tiling))
        if (groups := num_sm_groups(spec, tiling, num_sms)) > 1:
            run = spec.heads_q // tiling.heads // groups
            return balance.grouped_stream_k(tiles, num_sms, groups, run)
        return balance.stream_k(tiles, num_sms, run=spec.heads_kv)

    if not isinstance(tiles.blocks, np.ndarray):
        factor = _UNSHARED_BLOCK_COST if ordered else num_sms
        if len(tiles.blocks) * (most_blocks + 1) * factor >= 1 << 31:
            return balance.assign_whole(tiles, num_sms), None  # the total cost could overflow int32
        return split_up()
    whole = balance.assign_whole(tiles, num_sms)
    cut, merges = split_up()
    speedup = 1 if tiling.in_waves else _LEAST_SPEEDUP  # a gather waits for latency, not bandwidth
    split_time = speedup * balance.longest_load(tiles, cut, num_sms) + merge_cost
    if merges.num_splits.any() and split_time < balance.longest_load(tiles, whole, num_sms):
        return cut, Merges(*(field[merges.num_splits > 0] for field in merges))
    return whole, None


def _merge_cost(spec: Spec, tiling: Tiling) -> float:
    rows = min(spec.max_q, tiling.block_m) * tiling.heads / tiling.cluster
    return _MERGE_COST + _MERGE_ROWS_COST * rows / 64


def can_split(spec: Spec, tiling: Tiling) -> bool:
    """Whether a row can be long enough to pay for a merge."""
    return cdiv(spec.max_kv, tiling.block_n) * BLOCK_COST > 2 * _merge_cost(spec, tiling)


def num_sm_groups(spec: Spec, tiling: Tiling, num_sms: int) -> int:
    """How many of a decode's tiles run in lockstep, each on its own group of SMs.

    Those of one KV head do. So do heads that are adjacent in memory, so that HBM sees longer runs.
    """
    readers = spec.group // tiling.heads
    return readers * math.gcd(_adjacent_heads(spec), num_sms // readers)


def useful_sms(spec: Spec, tiling: Tiling, num_sms: int) -> int:
    """A decode that waits for HBM gains more from even splits than from its last few SMs."""
    if tiling.cluster > 1 or not tiling.streams_keys(spec):
        return num_sms
    tiles = spec.batch * spec.heads_q // tiling.heads
    for parts in tiles, math.gcd(_adjacent_heads(spec), _MOST_SM_GROUPS):
        if parts and num_sms % parts <= _MOST_IDLE * num_sms:
            return num_sms - num_sms % parts
    return num_sms


def _adjacent_heads(spec: Spec) -> int:
    return spec.heads_kv if spec.layout_kv in ("BSND", "TND", "PA_BBND") else 1


def _cached_cost(spec: Spec, num_sms: int, tiling: Tiling) -> int | None:
    """The cost of tiles whose keys and values fill the L2 cache; None if that cannot matter."""
    if spec.head_dim + spec.head_dim_v <= 128:  # HBM keeps up with their softmax
        return None
    readers = cdiv(spec.max_q, tiling.block_m) * spec.group // tiling.heads
    keys = readers * tile_scheduler.L2_BYTES // (2 * (spec.head_dim + spec.head_dim_v))
    return keys // tiling.block_n * BLOCK_COST if keys < num_sms * spec.max_kv else None
