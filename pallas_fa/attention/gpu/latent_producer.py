"""What the roles of the latent forward kernel share, and its producers.

A cache arrives by TMA, or through a warpgroup's registers if it is 8-bit, NZ or in small pages.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import tile_counter, tma
from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv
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
    v: Cache[T] | None = None  # if it is not the latent cache


class Pipelines[T](NamedTuple):
    kv: T  # the QK warpgroup waits for a part, and the PV warpgroup that reads it releases it
    k_rope: T
    q: T
    probs: T
    tile_end: T  # the output's factor and the LSE
    turn: T  # only ever published: the PV matmul may start
    v: T | None = None  # with it, the QK warpgroup releases the parts of `kv`
    used: T | None = None  # where the blocks of a tile's list that have a used slot end


@dataclasses.dataclass(frozen=True)
class ThreadBlock:
    producer: Producer
    inputs: Inputs[Ref]
    held_parts: int
    splits: int  # thread blocks of a cluster, among which each tile's list is split
    pipelines: Pipelines[Pipeline]
    kv: Ref
    v: Ref
    k_rope: Ref
    q: Ref
    landing: Ref  # for gathered 8-bit rows
    scales: Ref  # of those, for two blocks
    used: Ref  # only the interpreter has it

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

    def own_split(self, work: WorkTile) -> WorkTile:
        """This thread block's blocks, where a cluster splits every tile."""
        if self.splits == 1:
            return work
        blocks = cdiv(self.producer.spec.max_kv // BLOCK_KEYS, self.splits)
        first = lax.axis_index("rank") * blocks
        return work._replace(n_block_min=first, n_block_max=first + blocks)

    def trimmed(self, work: WorkTile, tiles: jax.Array) -> WorkTile:
        """For a consumer: its split, without the blocks after the list's last used slot."""
        if (pipeline := self.pipelines.used) is None:
            return work
        used = tile_counter.receive(pipeline, tiles, self.used)
        return self.own_split(work)._replace(n_block_max=used)

    def for_each_work_tile(self, visit: Callable[[WorkTile, jax.Array, jax.Array], None]) -> Counts:
        """Runs `visit(work tile, tiles before it, blocks before it)`."""

        def step(work: WorkTile, counts: Counts) -> Counts:
            work = self.trimmed(work, counts[0])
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
                pages = producer.pages(reader, v.values, block, pipeline)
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
        """The producer warpgroup of an 8-bit or NZ cache, or of small pages."""
        streams = [Stream(self.inputs.kv, self.kv, self.pipelines.kv, PARTS)]
        if self.inputs.k_rope is not None:
            streams.insert(0, Stream(self.inputs.k_rope, self.k_rope, self.pipelines.k_rope))
        if self.inputs.v is not None and self.pipelines.v is not None:
            streams.append(Stream(self.inputs.v, self.v, self.pipelines.v, PARTS))
        self.producer.convert_kv(streams, _LOAD_REGISTERS, (self._load_q_tile, self.pipelines.q))
