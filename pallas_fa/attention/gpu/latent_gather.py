"""The latent kernel's producer where each query lists its keys: a warpgroup's cp.async."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import row_gather, row_widen, tile_counter
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.row_gather import Rows
from pallas_fa.attention.gpu.key_lists import Found, KeyList
from pallas_fa.attention.gpu.latent_producer import (
    LATENT_DIM,
    PART_COLUMNS,
    PARTS,
    Counts,
    ThreadBlock,
)
from pallas_fa.attention.gpu.producer import for_each_work_tile, stop_block
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile


class _Ahead(NamedTuple):
    """The two blocks after the one that is being gathered, with their loads in flight."""

    found: Found
    keys: jax.Array


type _Carry = tuple[jax.Array, _Ahead]  # with the row of this thread's `own_slot`


@dataclasses.dataclass(frozen=True)
class Gatherer:
    shared: ThreadBlock

    def run(self, _: jax.Array) -> None:
        shared, pipelines, lists = self.shared, self.shared.pipelines, self.shared.inputs.lists
        used = pipelines.used
        assert lists is not None
        assert used is not None

        def load_tile(work: WorkTile, counts: Counts) -> Counts:
            work = shared.own_split(work)
            listed, first = lists.of_query(work.sequence), work.n_block_min
            *keys, last = [listed.keys(first + n) for n in range(3)]
            work = work._replace(n_block_max=listed.used_blocks(first, work.n_block_max))
            found = [listed.look_up(x, first + n < work.n_block_max) for n, x in enumerate(keys)]
            tile_counter.send(used, counts[0], work.n_block_max, shared.used)
            self._load_q(work, *counts)
            start = listed.row(found[0]), _Ahead(found[1], last)
            load = self._gather if shared.landing is None else self._widen
            load(listed, work, *counts, start)
            return counts[0] + 1, counts[1] + stop_block(work) - first

        work_tiles, sm = shared.producer.work_tiles, shared.producer.sm
        tiles, blocks = for_each_work_tile(work_tiles, sm, load_tile, (jnp.int32(0),) * 2)
        used.producer_tail(tiles)
        pipelines.q.producer_tail(tiles)
        pipelines.kv.producer_tail(shared.position(tiles, blocks))
        if shared.inputs.k_rope is not None:
            pipelines.k_rope.producer_tail(blocks)

    def _advance(self, listed: KeyList, work: WorkTile, block: jax.Array, ahead: _Ahead) -> _Carry:
        """The rows of the block after `block`, and what is ahead of that."""
        row = listed.row(ahead.found)
        found = listed.look_up(ahead.keys, block + 2 < work.n_block_max)
        return row, _Ahead(found, listed.keys(block + 3))

    def _load_q(self, work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
        shared, inputs, (rest, rope) = self.shared, self.shared.inputs, self.shared.q_tiles
        first = work.sequence * shared.producer.spec.heads_q + work.head
        rows = row_gather.consecutive(first, shared.producer.tiling.heads, ROWS)
        for part in range(shared.held_parts):
            at = shared.position(tiles, blocks) + part
            with shared.pipelines.kv.producer_async(at):
                row_gather.copy(inputs.q, rows, part * PART_COLUMNS, shared.part(at))
        with shared.pipelines.q.producer_async(tiles):
            row_gather.copy(inputs.q, rows, LATENT_DIM - rest.columns, rest)
            if inputs.q_rope is not None:
                row_gather.copy(inputs.q_rope, rows, 0, rope)

    def _load_rope(self, rows: Rows, count: jax.Array) -> None:
        if (k_rope := self.shared.inputs.k_rope) is not None:
            with self.shared.pipelines.k_rope.producer_async(count):
                row_gather.copy(k_rope.values, rows, 0, self.shared.rope(count))

    def _gather(
        self, listed: KeyList, work: WorkTile, tiles: jax.Array, blocks: jax.Array, start: _Carry
    ) -> None:
        shared, values = self.shared, self.shared.inputs.kv.values

        def load_block(block: jax.Array, carry: _Carry) -> _Carry:
            rows, count = row_gather.spread(carry[0]), blocks + block - work.n_block_min
            self._load_rope(rows, count)
            for part in range(PARTS):
                at = shared.position(tiles + 1, count) + part
                with shared.pipelines.kv.producer_async(at):
                    row_gather.copy(values, rows, part * PART_COLUMNS, shared.part(at))
            return self._advance(listed, work, block, carry[1])

        lax.fori_loop(work.n_block_min, stop_block(work), load_block, start)

    def _widen(
        self, listed: KeyList, work: WorkTile, tiles: jax.Array, blocks: jax.Array, start: _Carry
    ) -> None:
        """Each part that is widened makes way for the copy of a later one."""
        shared, first, stop = self.shared, work.n_block_min, stop_block(work)
        (values, scale, _), slots = shared.inputs.kv, shared.landing.shape[0]

        def slot(count: jax.Array, part: int) -> jax.Array:
            return divide(count * PARTS + part, slots)[1]

        def copy(rows: Rows, count: jax.Array, part: int) -> None:
            row_widen.start(values, rows, part * PART_COLUMNS, shared.landing, slot(count, part))
            row_widen.commit()

        def begin(row: jax.Array, count: jax.Array) -> Rows:
            if scale is not None:
                row_widen.start_scales(scale, row, shared.scales, count & 1)
            rows = row_gather.spread(row)
            copy(rows, count, 0)
            return rows

        def widen_block(block: jax.Array, carry: tuple[Rows, _Ahead]) -> tuple[Rows, _Ahead]:
            (rows, ahead), count = carry, blocks + block - first
            for part in range(PARTS):
                at, factor = shared.position(tiles + 1, count) + part, None
                if scale is not None:
                    factor = shared.scales, count & 1, part * scale.shape[1] // PARTS
                source = shared.landing, slot(count, part), factor
                stage = shared.pipelines.kv.producer_store(at)
                row_widen.widen(*source, slots - 1, shared.part(at), stage)
                later, its_part = divmod(part + slots, PARTS)
                if its_part:
                    copy(rows, count + later, its_part)
                else:
                    row, ahead = self._advance(listed, work, block, ahead)
                    rows = begin(row, count + 1)
                    pl.when(block + 1 < stop)(functools.partial(self._load_rope, rows, count + 1))
            return rows, ahead

        rows = begin(start[0], blocks)
        for part in range(1, slots):
            copy(rows, blocks, part)
        self._load_rope(rows, blocks)
        lax.fori_loop(first, stop, widen_block, (rows, start[1]))
        row_widen.wait()  # for the copies past the last block, whose slots the next tile takes
