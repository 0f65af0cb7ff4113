"""What the roles of the latent forward kernel share, and its producers.

A cache arrives by TMA; through a warpgroup's registers if it is 8-bit or NZ; or, where each query
has its own list of keys, by a warpgroup's cp.async.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import row_gather, row_widen, tma
from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.row_gather import Rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu.cache import Cache
from pallas_fa.attention.gpu.key_lists import BLOCK_KEYS, KeyLists
from pallas_fa.attention.gpu.producer import (
    Producer,
    Stream,
    for_each_work_tile,
    query_rows,
    stop_block,
)
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.score_operands import ScoreOperands

LATENT_DIM, ROPE_DIM = 512, 64
# A block passes through the pipeline in parts, so that SMEM holds nearly three. A part is also the
# widest wgmma that ptxas accepts in a kernel of four warpgroups.
PART_COLUMNS = 128
PARTS = LATENT_DIM // PART_COLUMNS
_LOAD_REGISTERS = 64  # that a converting producer fills with loads

type Counts = tuple[jax.Array, jax.Array]  # of the tiles and of the blocks so far


class Inputs[T](NamedTuple):
    """With `lists`, the queries and the caches are matrices of rows."""

    q: T
    q_rope: T | None
    kv: Cache[T]
    k_rope: Cache[T] | None
    block_table: T | None
    scores: ScoreOperands[T]
    sinks: T | None  # float32 (Nq,)
    lists: KeyLists | None = None
    v: T | None = None  # if it is not the latent cache


class Pipelines[T](NamedTuple):
    kv: T  # the QK warpgroup waits for a part, and the PV warpgroup that reads it releases it
    k_rope: T
    q: T
    probs: T
    tile_end: T  # the output's factor and the LSE
    turn: T  # only ever published: the PV matmul may start
    v: T | None = None  # with it, the QK warpgroup releases the parts of `kv`


@dataclasses.dataclass(frozen=True)
class ThreadBlock:
    producer: Producer
    inputs: Inputs[Ref]
    held_parts: int
    pipelines: Pipelines[Pipeline]
    kv: Ref
    v: Ref
    k_rope: Ref
    q: Ref
    landing: Ref  # for gathered 8-bit rows
    scales: Ref  # of those: a slot for each part of two blocks

    def part(self, position: jax.Array) -> Tile:
        return Tile(self.kv, self.pipelines.kv.stage(position), BLOCK_KEYS, PART_COLUMNS)

    def value_part(self, position: jax.Array) -> Tile:
        """A part that a PV matmul may read."""
        if (pipeline := self.pipelines.v) is None:
            return self.part(position)
        pipeline.wait(position)
        return Tile(self.v, pipeline.stage(position), BLOCK_KEYS, PART_COLUMNS)

    def rope(self, count: jax.Array) -> Tile:
        return Tile(self.k_rope, self.pipelines.k_rope.stage(count), BLOCK_KEYS, ROPE_DIM)

    def position(self, tiles: Index, blocks: jax.Array) -> jax.Array:
        """In the pipeline of parts, after so many tiles of Q and blocks of the cache."""
        return tiles * self.held_parts + blocks * PARTS

    @property
    def q_tiles(self) -> tuple[Tile, Tile]:
        """The columns of Q that are not held in registers, and the rotary ones."""
        rest = LATENT_DIM - self.held_parts * PART_COLUMNS
        return Tile(self.q, 0, ROWS, rest), Tile(self.q, 0, ROWS, ROPE_DIM, 0, rest)

    def trimmed(self, work: WorkTile) -> WorkTile:
        """Without the blocks after its list's last used slot."""
        if (lists := self.inputs.lists) is None:
            return work
        used = lists.num_blocks(work.sequence)
        return work._replace(n_block_max=jnp.minimum(work.n_block_max, used))

    def for_each_work_tile(self, visit: Callable[[WorkTile, jax.Array, jax.Array], None]) -> Counts:
        """Runs `visit(work tile, tiles before it, blocks before it)`."""

        def step(work: WorkTile, counts: Counts) -> Counts:
            work = self.trimmed(work)
            visit(work, *counts)
            return counts[0] + 1, counts[1] + stop_block(work) - work.n_block_min

        work_tiles, sm = self.producer.work_tiles, self.producer.sm
        return for_each_work_tile(work_tiles, sm, step, (jnp.int32(0),) * 2)

    def _load_q_tile(self, work: WorkTile, tiles: jax.Array) -> None:
        rows, layout = query_rows(self.producer.tiling, work, 0), self.producer.spec.layout_q
        size, (rest, rope) = tma.load_bytes(rows.tokens * rows.heads, self.q.shape[2]), self.q_tiles
        with self.pipelines.q.producer_tma(tiles, size) as barrier:
            column = LATENT_DIM - rest.columns
            tma.load(rows.of_queries(self.inputs.q, layout), rest, barrier, column=column)
            if self.inputs.q_rope is not None:
                tma.load(rows.of_queries(self.inputs.q_rope, layout), rope, barrier)

    def load_q(self) -> None:
        tiles, _ = self.for_each_work_tile(lambda work, tiles, _: self._load_q_tile(work, tiles))
        self.pipelines.q.producer_tail(tiles)

    def load_rope(self) -> None:
        if self.inputs.k_rope is not None:
            self.producer.load_kv(self.inputs.k_rope.values, self.k_rope, self.pipelines.k_rope)

    def load_v(self) -> None:
        producer, pipeline, v = self.producer, self.pipelines.v, self.inputs.v
        assert pipeline is not None
        assert v is not None

        def load_tile(work: WorkTile, _: jax.Array, blocks: jax.Array) -> None:
            reader = producer.reader(work)

            @pl.loop(work.n_block_min, stop_block(work))
            def _load_block(block: jax.Array) -> None:
                pages = producer.pages(reader, v, block, pipeline)
                for part in range(PARTS):
                    at = (blocks + block - work.n_block_min) * PARTS + part
                    tile = Tile(self.v, pipeline.stage(at), BLOCK_KEYS, PART_COLUMNS)
                    producer.load_pages(pages, tile, pipeline, at, column=part * PART_COLUMNS)

        pipeline.producer_tail(self.for_each_work_tile(load_tile)[1] * PARTS)

    def load_latent(self) -> None:
        """The producer warp of a 16-bit cache."""
        producer, pipeline = self.producer, self.pipelines.kv

        def load_tile(work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
            rows = query_rows(producer.tiling, work, 0)
            q = rows.of_queries(self.inputs.q, producer.spec.layout_q)
            size, reader = tma.load_bytes(q.tokens * q.heads, PART_COLUMNS), producer.reader(work)
            for part in range(self.held_parts):
                at = self.position(tiles, blocks) + part
                with pipeline.producer_tma(at, size) as barrier:
                    tma.load(q, self.part(at), barrier, column=part * PART_COLUMNS)

            @pl.loop(work.n_block_min, stop_block(work))
            def _(block: jax.Array) -> None:
                pages = producer.pages(reader, self.inputs.kv.values, block, pipeline)
                for part in range(PARTS):
                    # Its stage is freed too late for a trip to HBM, unless HBM is the limit anyway.
                    if part == PARTS - 1 and producer.tiling.cluster > 1:
                        for page in pages:
                            tma.prefetch(page, part * PART_COLUMNS)
                    at = self.position(tiles + 1, blocks + block - work.n_block_min) + part
                    producer.load_pages(
                        pages, self.part(at), pipeline, at, column=part * PART_COLUMNS
                    )

        pipeline.producer_tail(self.position(*self.for_each_work_tile(load_tile)))

    def convert(self, _: jax.Array) -> None:
        """The producer warpgroup of an 8-bit or NZ cache."""
        streams = [Stream(self.inputs.kv, self.kv, self.pipelines.kv, PARTS)]
        if self.inputs.k_rope is not None:
            streams.insert(0, Stream(self.inputs.k_rope, self.k_rope, self.pipelines.k_rope))
        self.producer.convert_kv(streams, _LOAD_REGISTERS, (self._load_q_tile, self.pipelines.q))

    def _gather_q(self, work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
        inputs, (rest, rope) = self.inputs, self.q_tiles
        first = work.sequence * self.producer.spec.heads_q + work.head
        rows = row_gather.consecutive(first, self.producer.tiling.heads, ROWS)
        for part in range(self.held_parts):
            at = self.position(tiles, blocks) + part
            with self.pipelines.kv.producer_async(at):
                row_gather.copy(inputs.q, rows, part * PART_COLUMNS, self.part(at))
        with self.pipelines.q.producer_async(tiles):
            row_gather.copy(inputs.q, rows, LATENT_DIM - rest.columns, rest)
            if inputs.q_rope is not None:
                row_gather.copy(inputs.q_rope, rows, 0, rope)

    def _gather_rope(self, rows: Rows, count: jax.Array) -> None:
        if self.inputs.k_rope is not None:
            with self.pipelines.k_rope.producer_async(count):
                row_gather.copy(self.inputs.k_rope.values, rows, 0, self.rope(count))

    def _gather_blocks(
        self, lists: KeyLists, work: WorkTile, tiles: jax.Array, blocks: jax.Array
    ) -> None:
        def load_block(block: jax.Array, rows: Rows) -> Rows:
            following = lists.to_gather(work.sequence, block + 1)
            count = blocks + block - work.n_block_min
            self._gather_rope(rows, count)
            for part in range(PARTS):
                at = self.position(tiles + 1, count) + part
                with self.pipelines.kv.producer_async(at):
                    row_gather.copy(self.inputs.kv.values, rows, part * PART_COLUMNS, self.part(at))
            return following

        rows = lists.to_gather(work.sequence, work.n_block_min)
        self._gather_q(work, tiles, blocks)
        lax.fori_loop(work.n_block_min, stop_block(work), load_block, rows)

    def _widen_blocks(
        self, lists: KeyLists, work: WorkTile, tiles: jax.Array, blocks: jax.Array
    ) -> None:
        """Each part that is widened makes way for the copy of a later one."""
        (values, scale, _), first, stop = self.inputs.kv, work.n_block_min, stop_block(work)
        ahead = self.landing.shape[0]

        def read(block: jax.Array) -> Rows:
            return lists.to_gather(work.sequence, block, block < stop)

        def slot(count: jax.Array, part: int) -> jax.Array:
            return divide(count * PARTS + part, ahead)[1]

        def scale_slot(count: jax.Array, part: int) -> tuple[Ref, jax.Array] | None:
            if scale is None:
                return None
            return self.scales, (count & 1) * PARTS + part * scale.shape[1] // PARTS

        def start(rows: Rows, count: jax.Array, part: int) -> None:
            row_widen.start(values, rows, part * PART_COLUMNS, self.landing, slot(count, part))
            if part == 0 and scale is not None:
                row_widen.start_scales(scale, rows, self.scales, (count & 1) * PARTS)

        def widen_block(block: jax.Array, rows: list[Rows]) -> list[Rows]:
            count = blocks + block - first
            for part in range(PARTS):
                at = self.position(tiles + 1, count) + part
                source = self.landing, slot(count, part), scale_slot(count, part)
                stage = self.pipelines.kv.producer_store(at)
                row_widen.widen(*source, ahead - 1, self.part(at), stage)
                later, its_part = divmod(part + ahead, PARTS)
                if its_part == 0:
                    pl.when(block + 1 < stop)(lambda: self._gather_rope(rows[1], count + 1))
                start(rows[later], count + later, its_part)
                row_widen.commit()
                if its_part == PARTS - 1:  # into the registers that this block's rows have left
                    following = read(block + 2)
            return [rows[1], following]

        rows = [read(first), read(first + 1)]
        self._gather_q(work, tiles, blocks)
        self._gather_rope(rows[0], blocks)
        for part in range(ahead):
            start(rows[0], blocks, part)
            row_widen.commit()
        lax.fori_loop(first, stop, widen_block, rows)
        row_widen.wait()  # for the copies past the last block, whose slots the next tile takes

    def gather(self, _: jax.Array) -> None:
        """The producer warpgroup of `lists`."""
        widens, pipelines = self.inputs.kv.values.dtype != self.kv.dtype, self.pipelines
        load_tile = self._widen_blocks if widens else self._gather_blocks
        assert self.inputs.lists is not None
        tiles, blocks = self.for_each_work_tile(functools.partial(load_tile, self.inputs.lists))
        pipelines.q.producer_tail(tiles)
        pipelines.kv.producer_tail(self.position(tiles, blocks))
        if self.inputs.k_rope is not None:
            pipelines.k_rope.producer_tail(blocks)
