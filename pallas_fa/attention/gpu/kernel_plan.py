"""The plan for traced lengths that the attention kernel writes before it starts.

It is the stream-K of `balance.split_in_lockstep`, at no launch of its own. One warp of each thread
block adds up the sequences' blocks, and writes the items that fall in that block's share.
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
from pallas_fa.attention.gpu.scheduler import plan, work
from pallas_fa.attention.gpu.scheduler.balance import EVEN, LEAST_CHUNK, NONE
from pallas_fa.attention.gpu.scheduler.block_lists import BlockLists
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item
from pallas_fa.attention.lengths import GivenLengths
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Sequences, Spec

# Of a prefill, without and with split-KV. With more, sorting the tiles in XLA pays for itself.
_MOST_WAVES = 2, 32
_MERGE_BLOCKS = 5  # about what storing and merging a prefill's splits takes
_IDLE = Item(*[0] * len(Item._fields))._replace(slot=NONE, next=NONE)  # type: ignore[arg-type]

type Tables = tuple[Ref, Ref | None]  # the items and the merges
type _Scalars = tuple[jax.Array, ...]


class _Sequence(NamedTuple):
    """Its tiles on one team, end to end. Those of padding come last, and count as one block."""

    own: Sequences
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
    """One SM's blocks [low, high) of its team's."""

    sm: jax.Array
    team: jax.Array
    low: jax.Array
    high: jax.Array
    size: jax.Array  # of every share but the last


@dataclasses.dataclass(frozen=True)
class KernelPlan:
    """What is known of it at trace time. Its tables are those of `Plan`."""

    spec: Spec
    tiling: Tiling
    cores: int
    max_splits = None

    def suits(self, sequences: Sequences, lists: BlockLists | None) -> bool:
        """False where `make_plan` is faster, or needed."""
        spec, tiling = self.spec, self.tiling
        if spec.deterministic or lists or sequences.static or self.cores % self._teams:
            return False
        if not self._decodes and self._most_tiles > _MOST_WAVES[self.splits] * self._team:
            return False
        # Sums must fit in int32, and that of the tiles even if every sequence claims all tokens.
        blocks = self._most_tiles * (spec.max_kv // tiling.keys + 2)
        tiles = spec.batch * -(-spec.extent_q // tiling.tokens) * self._head_tiles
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
    def _teams(self) -> int:
        if self._decodes:
            return plan.num_teams(self.spec, self.tiling, self.cores)
        return math.gcd(self.spec.heads_q // self.tiling.heads, self.cores)

    @property
    def _team(self) -> int:
        """Its SMs."""
        return self.cores // self._teams

    @property
    def _head_tiles(self) -> int:
        """Of one team."""
        return self.spec.heads_q // self.tiling.heads // self._teams

    @property
    def _most_tiles(self) -> int:
        """Of one team."""
        spec = self.spec
        runs = work.most_runs(spec.layout_q, spec.batch, spec.extent_q, self.tiling.tokens)
        return runs * self._head_tiles

    @property
    def _merges_by_tile(self) -> bool:
        """There is a row of merges for each tile or for each SM, whichever are fewer."""
        return self._most_tiles < self._team

    def table_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        """Each thread block of a cluster has its own items, so that neither waits for the other."""
        tiles, fields = self._most_tiles * self._teams, len(Item._fields)
        items = jax.ShapeDtypeStruct((self.tiling.cluster, self.cores + tiles, fields), jnp.int32)
        rows = tiles if self._merges_by_tile else self.cores
        return items, jax.ShapeDtypeStruct((rows, fields), jnp.int32) if self.splits else None

    @property
    def _rank(self) -> Index:
        return lax.axis_index("rank") if self.tiling.cluster > 1 else 0

    def own_items(self, tables: Tables) -> Ref:
        return tables[0].at[self._rank]

    def _measure(self, lengths: GivenLengths, index: jax.Array) -> _Sequence:
        spec = self.spec
        own, span = lengths.sequence(spec, index), jnp.int32(spec.extent_q)
        if spec.layout_q == "TND":
            following = lengths.sequence(spec, index + 1).q_start
            span = jnp.maximum(jnp.where(index + 1 < spec.batch, following, span) - own.q_start, 0)
        first, stop = self._visible_blocks(own, 0, spec.max_q)
        tiles = _ceil_div(span, self.tiling.tokens) * self._head_tiles
        runs = _ceil_div(jnp.asarray(own.q_len), self.tiling.tokens)
        longest = blocks = jnp.maximum(stop - first, 1)
        if not self._decodes:
            middle = jnp.maximum(runs - 1, 0) * self.tiling.tokens >> 1
            longest = _cost(first, stop)
            blocks = _cost(*self._visible_blocks(own, middle, self.tiling.tokens))
        return _Sequence(own, span, tiles, runs * self._head_tiles, longest, blocks)

    def _visible_blocks(self, own: Sequences, token: Index, tokens: int) -> _Scalars:
        first, stop = visible_keys(self.spec, own, token, tokens)
        blocks = divide(first, self.tiling.keys)[0], _ceil_div(stop, self.tiling.keys)
        return tuple(jnp.where(stop > first, block, 0) for block in blocks)

    def write(self, lengths: GivenLengths, tables: Tables) -> None:
        """One warp calls it. It writes only rows that no other thread block does."""
        sm, items, merges = lax.axis_index("sm"), self.own_items(tables), tables[1]
        team, member = divide(sm, self._team)
        own_sequences = lanes.share(self.spec.batch)

        def add(index: jax.Array, sums: _Scalars) -> _Scalars:
            each = self._measure(lengths, index)
            blocks = each.start_of(each.tiles)
            return sums[0] + each.tiles, sums[1] + blocks, jnp.maximum(sums[2], each.longest)

        sums = lax.fori_loop(*own_sequences, add, (jnp.int32(0),) * 3)
        (tile, num_tiles), (position, total) = map(lanes.prefix_sum, sums[:2])
        longest = lanes.maximum(sums[2]).astype(jnp.float32)
        if self._decodes:
            even = (num_tiles <= self._team) & (EVEN * self._team * longest <= total)
        else:
            waves = _ceil_div(num_tiles, self._team)
            even = (waves * longest - _MERGE_BLOCKS) * self._team <= total
        # Only offsets that fall and rise again give too many tiles, whose total may overflow.
        whole = even | (num_tiles > self._most_tiles) | (not self.splits)
        num_tiles = jnp.minimum(num_tiles, self._most_tiles)
        # Where no tile is split, each counts as one block.
        position, total = jnp.where(whole, tile, position), jnp.where(whole, num_tiles, total)
        size = jnp.maximum(_ceil_div(total, self._team), jnp.where(whole, 1, LEAST_CHUNK))
        share = _Share(sm, team, member * size, jnp.minimum((member + 1) * size, total), size)

        pl.when(share.low >= total)(lambda: lanes.store_row(items, sm, _IDLE))
        if merges is not None:
            unused = sm >= num_tiles * self._teams if self._merges_by_tile else True
            unused &= (sm < merges.shape[0]) & (self._rank == 0)
            pl.when(unused)(lambda: lanes.store_row(merges, sm, _IDLE))
            threads.sync_warp()

        def write_sequence(index: jax.Array, before: _Scalars) -> _Scalars:
            (tile, position), each = before, self._measure(lengths, index)
            each = each._replace(blocks=jnp.where(whole, 1, each.blocks))
            end = position + each.start_of(each.tiles)
            low, high = jnp.maximum(share.low, position), jnp.minimum(share.high, end)

            def write_tile(n: jax.Array) -> None:
                item, start, stop = self._place(each, n, team)
                item, start, stop = item._replace(sequence=index), position + start, position + stop

                @pl.when(self._decodes or (start < high) & (stop > low))
                def _() -> None:
                    self._write_chunk(tables, share, item, tile + n, start, stop)

            @pl.when(low < high)
            def _() -> None:
                pl.loop(*self._tiles_within(each, low - position, high - position))(write_tile)

            return tile + each.tiles, end

        lax.fori_loop(*own_sequences, write_sequence, (tile, position))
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
        self, sequence: _Sequence, n: jax.Array, team: jax.Array
    ) -> tuple[Item, jax.Array, jax.Array]:
        """A team's tile `n` of the sequence, and the blocks [start, end) that it counts as."""
        if self._decodes:
            tile = self._tile(sequence, n * self._teams + team)
            return tile, sequence.start_of(n), sequence.start_of(n + 1)
        # A tile is paired with its mirror image. Under a causal mask, all pairs then cost the same.
        odd, real = n & 1 == 1, sequence.real_tiles
        number = (n >> 1) * self._teams + team
        leader = self._tile(sequence, number)
        skew = jnp.clip(_cost(leader.first, leader.stop), 1, 2 * sequence.blocks - 1)
        skew = jnp.where(n | 1 < real, skew - sequence.blocks, 0)
        number = jnp.where(odd, real * self._teams - 1 - number, number)
        tile = self._tile(sequence, jnp.where(n < real, number, n * self._teams + team))
        start, end = sequence.start_of(n), sequence.start_of(n + 1)
        return tile, start + jnp.where(odd, skew, 0), end + jnp.where(odd, 0, skew)

    def _tile(self, sequence: _Sequence, number: jax.Array) -> Item:
        """A prefill's go by head, so that the teams read the same keys together."""
        run, head = divide(number, self._head_tiles * self._teams)
        if not self._decodes:
            runs = divide(sequence.real_tiles, self._head_tiles)[0]
            by_head = divide(number, jnp.maximum(runs, 1))
            head, run = (jnp.where(run < runs, *x) for x in zip(by_head, (head, run), strict=True))
        head, token = head * self.tiling.heads, run * self.tiling.tokens
        first, stop = self._visible_blocks(sequence.own, token, self.tiling.tokens)
        fields = sequence.own._asdict() | {"q_span": sequence.q_span}
        return _IDLE._replace(head=head, token=token, first=first, stop=stop, **fields)

    def _write_chunk(
        self,
        tables: Tables,
        share: _Share,
        whole: Item,
        tile: jax.Array,
        start: jax.Array,
        end: jax.Array,
    ) -> None:
        """The share's part of a `tile` that counts as the blocks [start, end)."""
        (sm, team, low, high, size), merges = share, tables[1]
        number, opens, closes = tile * self._teams + team, start >= low, end <= high
        item = whole._replace(
            first=whole.first + jnp.maximum(low - start, 0),
            stop=jnp.where(closes, whole.stop, jnp.minimum(whole.stop, whole.first + high - start)),
            slot=jnp.where(opens, jnp.where(closes, NONE, self.cores + sm), sm),
            next=jnp.where(end < high, self.cores + number + self._teams, NONE),
        )
        row = jnp.where(start <= low, sm, self.cores + number)
        lanes.store_row(self.own_items(tables), row, item)
        if merges is None:
            return

        @pl.when(opens & (self._merges_by_tile or ~closes) & (self._rank == 0))
        def _() -> None:
            merge = item._replace(num_splits=jnp.where(closes, 0, _ceil_div(end - low, size)))
            lanes.store_row(merges, number if self._merges_by_tile else sm, merge)


def _cost(first: jax.Array, stop: jax.Array) -> jax.Array:
    """A prefill's tile takes about one block's time to start and to store its result."""
    return jnp.maximum(stop - first, 0) + 1


def _ceil_div(x: Index, by: Index) -> jax.Array:
    return divide(x + by - 1, by)[0]
