"""The plan for traced lengths that the attention kernel writes before it starts.

It is the stream-K of `balance.grouped_stream_k`, at no launch of its own. One warp of each thread
block adds up the sequences' blocks, and writes the work tiles that fall in that block's share.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import lanes, threads
from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv
from pallas_fa.attention.gpu.scheduler import plan
from pallas_fa.attention.gpu.scheduler.balance import EVEN, LEAST_CHUNK, NONE
from pallas_fa.attention.gpu.scheduler.block_lists import BlockLists
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile, columns, most_runs
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.lengths import GivenLengths
from pallas_fa.attention.masks import n_block_range
from pallas_fa.attention.problem import Sequences, Spec

# Of a prefill, without and with split-KV. With more, sorting the tiles in XLA pays for itself.
_MOST_WAVES = 2, 32
_MERGE_BLOCKS = 5  # about what storing and merging a prefill's splits takes
_IDLE = WorkTile(*[0] * len(WorkTile._fields))._replace(slot=NONE, next=NONE)  # type: ignore[arg-type]

type Tables = tuple[Ref, Ref | None]  # the work tiles and the merges
type _Scalars = tuple[jax.Array, ...]


class _Sequence(NamedTuple):
    """A sequence's tiles on one SM group, end to end. Padding tiles come last, a block each."""

    seqlens: Sequences
    q_span: jax.Array
    tiles: jax.Array
    real_tiles: jax.Array
    longest: jax.Array  # no tile has more blocks
    blocks: jax.Array  # what a real tile counts as, on average: at least 1

    def start_of(self, tile: jax.Array) -> jax.Array:
        return tile + jnp.minimum(tile, self.real_tiles) * (self.blocks - 1)

    def tile_at(self, block: jax.Array) -> jax.Array:
        in_padding = block - self.real_tiles * (self.blocks - 1)
        return jnp.maximum(divide(block, self.blocks)[0], in_padding)


class _Share(NamedTuple):
    """One SM's part [low, high) of all the blocks that its SM group has, laid end to end."""

    sm: jax.Array
    group: jax.Array
    low: jax.Array
    high: jax.Array
    size: jax.Array  # of every share but the last


@dataclasses.dataclass(frozen=True)
class KernelPlan:
    """The static part of a plan that the kernel writes. Its tables are those of `Plan`."""

    spec: Spec
    tiling: Tiling
    num_sms: int
    max_splits = None

    def suits(self, sequences: Sequences, lists: BlockLists | None) -> bool:
        """False where `make_plan` is faster, or needed."""
        spec, tiling = self.spec, self.tiling
        if spec.deterministic or lists or sequences.static or self.num_sms % self._num_groups:
            return False
        if not self._decodes and self._most_tiles > _MOST_WAVES[self.splits] * self._group_sms:
            return False
        # Sums must fit in int32, and that of the tiles even if every sequence claims all tokens.
        blocks = self._most_tiles * (spec.max_kv // tiling.block_n + 2)
        tiles = spec.batch * cdiv(spec.extent_q, tiling.block_m) * self._head_tiles
        return max(blocks, tiles) < 1 << 30

    @property
    def splits(self) -> bool:
        if self._decodes:
            return plan.can_split(self.spec, self.tiling)
        return not plan.short_rows(self.spec)

    @property
    def _decodes(self) -> bool:
        return self.tiling.is_decode(self.spec)

    @property
    def _num_groups(self) -> int:
        if self._decodes:
            return plan.num_sm_groups(self.spec, self.tiling, self.num_sms)
        return math.gcd(self.spec.heads_q // self.tiling.heads, self.num_sms)

    @property
    def _group_sms(self) -> int:
        """The SMs in each group. The groups take different heads, and are split alike."""
        return self.num_sms // self._num_groups

    @property
    def _head_tiles(self) -> int:
        """The tiles that one SM group has for each run of tokens."""
        return self.spec.heads_q // self.tiling.heads // self._num_groups

    @property
    def _most_tiles(self) -> int:
        """An upper bound on the tiles of one SM group, whatever the lengths."""
        spec = self.spec
        runs = most_runs(spec.layout_q, spec.batch, spec.extent_q, self.tiling.block_m)
        return runs * self._head_tiles

    @property
    def _merges_by_tile(self) -> bool:
        """There is a row of merges for each tile or for each SM, whichever are fewer."""
        return self._most_tiles < self._group_sms

    def table_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        """Each thread block of a cluster has its own table, so that neither waits for the other."""
        tiles, fields = self._most_tiles * self._num_groups, len(columns(WorkTile, self.spec))
        table = jax.ShapeDtypeStruct((self.tiling.cluster, self.num_sms + tiles, fields), jnp.int32)
        rows = tiles if self._merges_by_tile else self.num_sms
        return table, jax.ShapeDtypeStruct((rows, fields), jnp.int32) if self.splits else None

    @property
    def _rank(self) -> Index:
        return lax.axis_index("rank") if self.tiling.cluster > 1 else 0

    def local_work_tiles(self, tables: Tables) -> Ref:
        return tables[0].at[self._rank]

    def _measure(self, lengths: GivenLengths, index: jax.Array) -> _Sequence:
        spec = self.spec
        seqlens, span = lengths.sequence(spec, index), jnp.int32(spec.extent_q)
        if spec.layout_q == "TND":
            following = lengths.sequence(spec, index + 1).q_start
            end = jnp.where(index + 1 < spec.batch, following, span)
            span = jnp.maximum(end - seqlens.q_start, 0)
        first, stop = self._visible_blocks(seqlens, 0, spec.max_q)
        tiles = _cdiv(span, self.tiling.block_m) * self._head_tiles
        runs = _cdiv(jnp.asarray(seqlens.q_len), self.tiling.block_m)
        longest = blocks = jnp.maximum(stop - first, 1)
        if not self._decodes:
            middle = jnp.maximum(runs - 1, 0) * self.tiling.block_m >> 1
            longest = _cost(first, stop)
            blocks = _cost(*self._visible_blocks(seqlens, middle, self.tiling.block_m))
        return _Sequence(seqlens, span, tiles, runs * self._head_tiles, longest, blocks)

    def _visible_blocks(self, seqlens: Sequences, token: Index, tokens: int) -> _Scalars:
        return n_block_range(self.spec, seqlens, token, tokens, self.tiling.block_n, jnp, _div)

    def write(self, lengths: GivenLengths, tables: Tables) -> None:
        """One warp calls it. It writes only rows that no other thread block does."""
        sm, work_tiles, merges = lax.axis_index("sm"), self.local_work_tiles(tables), tables[1]
        group, member = divide(sm, self._group_sms)
        lane_sequences = lanes.share(self.spec.batch)

        def add(index: jax.Array, sums: _Scalars) -> _Scalars:
            each = self._measure(lengths, index)
            blocks = each.start_of(each.tiles)
            return sums[0] + each.tiles, sums[1] + blocks, jnp.maximum(sums[2], each.longest)

        sums = lax.fori_loop(*lane_sequences, add, (jnp.int32(0),) * 3)
        (tile, num_tiles), (position, total) = map(lanes.prefix_sum, sums[:2])
        longest = lanes.maximum(sums[2]).astype(jnp.float32)
        if self._decodes:
            even = (num_tiles <= self._group_sms) & (EVEN * self._group_sms * longest <= total)
        else:
            waves = _cdiv(num_tiles, self._group_sms)
            even = (waves * longest - _MERGE_BLOCKS) * self._group_sms <= total
        # Only offsets that fall and rise again give too many tiles, whose total may overflow.
        whole = even | (num_tiles > self._most_tiles) | (not self.splits)
        num_tiles = jnp.minimum(num_tiles, self._most_tiles)
        # Where no tile is split, each counts as one block.
        position, total = jnp.where(whole, tile, position), jnp.where(whole, num_tiles, total)
        size = jnp.maximum(_cdiv(total, self._group_sms), jnp.where(whole, 1, LEAST_CHUNK))
        share = _Share(sm, group, member * size, jnp.minimum((member + 1) * size, total), size)

        pl.when(share.low >= total)(lambda: lanes.store_row(work_tiles, sm, _IDLE))
        if merges is not None:
            unused = sm >= num_tiles * self._num_groups if self._merges_by_tile else True
            unused &= (sm < merges.shape[0]) & (self._rank == 0)
            pl.when(unused)(lambda: lanes.store_row(merges, sm, _IDLE))
            threads.sync_warp()

        def write_sequence(index: jax.Array, before: _Scalars) -> _Scalars:
            (tile, position), each = before, self._measure(lengths, index)
            each = each._replace(blocks=jnp.where(whole, 1, each.blocks))
            end = position + each.start_of(each.tiles)
            low, high = jnp.maximum(share.low, position), jnp.minimum(share.high, end)

            def write_tile(n: jax.Array) -> None:
                work, start, stop = self._place(each, n, group)
                work, start, stop = work._replace(sequence=index), position + start, position + stop

                @pl.when(self._decodes or (start < high) & (stop > low))
                def _() -> None:
                    self._write_chunk(tables, share, work, tile + n, start, stop)

            @pl.when(low < high)
            def _() -> None:
                pl.loop(*self._tiles_within(each, low - position, high - position))(write_tile)

            return tile + each.tiles, end

        lax.fori_loop(*lane_sequences, write_sequence, (tile, position))
        threads.sync_warp()

    def _tiles_within(
        self, sequence: _Sequence, low: jax.Array, high: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The range of tiles that have the blocks [low, high). In a prefill, of whole pairs."""
        first, last = sequence.tile_at(low), sequence.tile_at(high - 1)
        if self._decodes:
            return first, last + 1
        return first & ~1, jnp.minimum((last | 1) + 1, sequence.tiles)

    def _place(
        self, sequence: _Sequence, n: jax.Array, group: jax.Array
    ) -> tuple[WorkTile, jax.Array, jax.Array]:
        """An SM group's tile `n` of the sequence, and the blocks [start, end) that it counts as."""
        if self._decodes:
            tile = self._tile(sequence, n * self._num_groups + group)
            return tile, sequence.start_of(n), sequence.start_of(n + 1)
        # A tile is paired with its mirror image. Under a causal mask, all pairs then cost the same.
        odd, real = n & 1 == 1, sequence.real_tiles
        number = (n >> 1) * self._num_groups + group
        leader = self._tile(sequence, number)
        skew = jnp.clip(_cost(leader.n_block_min, leader.n_block_max), 1, 2 * sequence.blocks - 1)
        skew = jnp.where(n | 1 < real, skew - sequence.blocks, 0)
        number = jnp.where(odd, real * self._num_groups - 1 - number, number)
        tile = self._tile(sequence, jnp.where(n < real, number, n * self._num_groups + group))
        start, end = sequence.start_of(n), sequence.start_of(n + 1)
        return tile, start + jnp.where(odd, skew, 0), end + jnp.where(odd, 0, skew)

    def _tile(self, sequence: _Sequence, number: jax.Array) -> WorkTile:
        """A prefill's tiles go by head, so that the SM groups read the same keys together."""
        run, head = divide(number, self._head_tiles * self._num_groups)
        if not self._decodes:
            runs = divide(sequence.real_tiles, self._head_tiles)[0]
            by_head = divide(number, jnp.maximum(runs, 1))
            head, run = (jnp.where(run < runs, *x) for x in zip(by_head, (head, run), strict=True))
        head, token = head * self.tiling.heads, run * self.tiling.block_m
        first, stop = self._visible_blocks(sequence.seqlens, token, self.tiling.block_m)
        fields = sequence.seqlens._asdict() | {"q_span": sequence.q_span}
        return _IDLE._replace(head=head, token=token, n_block_min=first, n_block_max=stop, **fields)

    def _write_chunk(
        self,
        tables: Tables,
        share: _Share,
        whole: WorkTile,
        tile: jax.Array,
        start: jax.Array,
        end: jax.Array,
    ) -> None:
        """The share's part of a `tile` that counts as the blocks [start, end)."""
        (sm, group, low, high, size), merges = share, tables[1]
        number, opens, closes = tile * self._num_groups + group, start >= low, end <= high
        first, stop = whole.n_block_min, whole.n_block_max
        work = whole._replace(
            n_block_min=first + jnp.maximum(low - start, 0),
            n_block_max=jnp.where(closes, stop, jnp.minimum(stop, first + high - start)),
            slot=jnp.where(opens, jnp.where(closes, NONE, self.num_sms + sm), sm),
            next=jnp.where(end < high, self.num_sms + number + self._num_groups, NONE),
        )
        row = jnp.where(start <= low, sm, self.num_sms + number)
        lanes.store_row(self.local_work_tiles(tables), row, work)
        if merges is None:
            return

        @pl.when(opens & (self._merges_by_tile or ~closes) & (self._rank == 0))
        def _() -> None:
            merge = work._replace(num_splits=jnp.where(closes, 0, _cdiv(end - low, size)))
            lanes.store_row(merges, number if self._merges_by_tile else sm, merge)


def _cost(first: jax.Array, stop: jax.Array) -> jax.Array:
    """A prefill's tile takes about one block's time to start and to store its result."""
    return jnp.maximum(stop - first, 0) + 1


def _div(x: Index, by: Index) -> jax.Array:
    return divide(x, by)[0]


def _cdiv(x: Index, by: Index) -> jax.Array:
    return _div(x + by - 1, by)
