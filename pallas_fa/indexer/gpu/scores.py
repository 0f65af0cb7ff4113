"""The kernel that scores a chunk of queries against all the keys that they see.

A thread block takes a tile of queries and a split of its keys. Each consumer warpgroup keeps its
own queries' heads as the columns of a matmul whose rows are keys, so all share each load of keys,
and one's sum over heads runs under the others' matmuls.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide, round_up
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups, on_warps
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.indexer.gpu.head_sum import store_scores
from pallas_fa.indexer.problem import Keys, Queries

_REGISTERS = {1: (None, None), 2: (232, 40), 3: (160, 32), 4: (112, 32)}  # by the consumers


@dataclasses.dataclass(frozen=True)
class Tiling:
    consumers: int
    consumer_queries: int
    tiles: int  # in a chunk
    splits: int  # of a tile's keys
    block_n: int  # keys in a stage
    stages: int
    once: bool  # whether a sequence has one tile as a rule, so that its keys are read once

    @property
    def block_m(self) -> int:
        return self.consumers * self.consumer_queries

    @property
    def chunk(self) -> int:
        return self.tiles * self.block_m


# (its sequence, its rows [first, stop) in the tile, the most keys they see, a block, its count)
type _Visit = Callable[[jax.Array, tuple[Index, Index], jax.Array, jax.Array, jax.Array], None]


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    tiling: Tiling
    chunk_start: jax.Array
    queries: Queries[Ref]
    keys: Keys[Ref]
    scores: Ref
    q_pipeline: Pipeline
    pipeline: Pipeline
    q: Ref
    k: Ref
    scales: Ref | None

    @property
    def _tile_and_split(self) -> tuple[jax.Array, jax.Array]:
        """Neighbouring thread blocks read the same keys."""
        return divide(lax.axis_index("sm"), self.tiling.tiles)[::-1]

    @property
    def _first_row(self) -> jax.Array:
        return self.chunk_start + self._tile_and_split[0] * self.tiling.block_m

    def _q_tile(self, consumer: Index) -> Tile:
        return Tile(self.q, consumer, *self.q.shape[1:])

    def _for_each_block(self, visit: _Visit) -> jax.Array:
        """Of this split, for each sequence that has rows in the tile. Returns their number."""
        tiling, split, sequences = self.tiling, self._tile_and_split[1], self.queries.sequence

        def step(n: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (first, seen, count), row = state, self._first_row + n
            sequence, seen = sequences[row], jnp.maximum(seen, self.queries.visible[row])
            following = sequences[jnp.minimum(row + 1, len(sequences) - 1)]
            ends = (n == tiling.block_m - 1) | (following != sequence)
            blocks = jnp.where(ends, divide(seen + tiling.block_n - 1, tiling.block_n)[0], 0)
            start, stop = (divide(blocks * (split + side), tiling.splits)[0] for side in range(2))

            @pl.loop(start, stop)
            def _(block: jax.Array) -> None:
                visit(sequence, (first, n + 1), seen, block, count + block - start)

            return jnp.where(ends, n + 1, first), jnp.where(ends, 0, seen), count + stop - start

        return lax.fori_loop(0, tiling.block_m, step, (jnp.int32(0),) * 3)[2]

    def _pages(self, sequence: jax.Array, key: jax.Array, stop: jax.Array) -> list[Slice]:
        """The block of keys from `key`, in runs that each lie in one page."""
        (k, _, table, starts), block_n = self.keys, self.tiling.block_n
        if table is None:
            outer, start = (sequence, 0) if starts is None else (0, starts[sequence])
            return [Slice(k, False, outer, start + key, 0, stop - key, block_n)]
        run, pages = math.gcd(block_n, k.shape[1]), []
        for first in (key + n for n in range(0, block_n, run)):
            entry, token = divide(first, k.shape[1])
            page = table[sequence, jnp.minimum(entry, table.shape[1] - 1)]
            page = jnp.minimum(jnp.maximum(page, 0), len(k) - 1)
            pages.append(Slice(k, False, page, token, 0, stop - first, run))
        return pages

    def load(self) -> None:
        tiling, q, pipeline = self.tiling, self.queries.q, self.pipeline
        size, own = math.prod(self.q.shape) * q.dtype.itemsize, tiling.consumer_queries
        with self.q_pipeline.producer_tma(jnp.int32(0), size) as barrier:
            for consumer in range(tiling.consumers):
                row = self._first_row + consumer * own
                rows = Slice(q, False, 0, row, 0, q.shape[1] - row, own, q.shape[2])
                tma.load(rows, self._q_tile(consumer), barrier)

        def load_block(
            sequence: jax.Array, _: object, seen: jax.Array, block: jax.Array, count: jax.Array
        ) -> None:
            pages, stage = (
                self._pages(sequence, block * tiling.block_n, seen),
                pipeline.stage(count),
            )
            size = math.prod(self.k.shape[1:]) * q.dtype.itemsize
            with pipeline.producer_tma(count, size) as barrier:
                if self.scales is not None and self.keys.scale is not None:
                    scales = [dataclasses.replace(page, ref=self.keys.scale) for page in pages]
                    slot = stage * (tiling.block_n // ROWS)
                    smem.start_vector_copies(scales, self.scales, slot, barrier)
                for n, page in enumerate(pages):
                    tile = Tile(self.k, stage, page.tokens, self.k.shape[2], n * page.tokens)
                    tma.load(page, tile, barrier, once=tiling.once)

        pipeline.producer_tail(self._for_each_block(load_block))
        self.q_pipeline.producer_tail(jnp.int32(1))

    def score(self, consumer: jax.Array) -> None:
        tiling, pipeline, q = self.tiling, self.pipeline, self._q_tile(consumer)
        first, heads = consumer * tiling.consumer_queries, self.queries.q.shape[2]
        weights = gmem.repeat_row(self.queries.weights, self._first_row + first, 0, q.rows)
        row, parts = self._first_row - self.chunk_start + first, tiling.block_n // ROWS

        def score_block(
            _: object, rows: tuple[Index, Index], __: object, block: jax.Array, count: jax.Array
        ) -> None:
            stage, kept = pipeline.stage(count), (rows[0] - first, rows[1] - first)
            pipeline.wait(count)
            for part in range(parts):
                pending = wgmma(Tile(self.k, stage, ROWS, q.columns, part * ROWS), q.T)
                slot = stage * parts + part
                scale = None if self.scales is None else smem.load_rows(self.scales, slot)
                qk = wgmma_wait(pending)
                if part == parts - 1:
                    pipeline.release(count)
                start = row, block * tiling.block_n + part * ROWS
                store_scores(self.scores, start, kept, qk, weights, scale, heads)

        self.q_pipeline.wait(jnp.int32(0))
        self._for_each_block(score_block)
        self.q_pipeline.release(jnp.int32(0))


def score_chunk(
    tiling: Tiling,
    start: Index,
    queries: Queries[jax.Array],
    keys: Keys[jax.Array],
    max_kv: int,
    interpret: bool,
) -> jax.Array:
    """Twice the scores of the chunk of rows from `start`. Those of hidden keys are undefined.

    All of `queries` but q are padded to whole chunks, and the heads to a multiple of 8.
    """
    (_, heads, width), dtype = queries.q.shape, queries.q.dtype
    width = round_up(width, SWIZZLE_BYTES // dtype.itemsize)
    slots = tiling.stages * tiling.block_n // ROWS
    buffers = [
        smem.tile_buffer(tiling.consumers, tiling.consumer_queries * heads, width, dtype),
        smem.tile_buffer(tiling.stages, tiling.block_n, width, dtype),
        None if keys.scale is None else smem.vector_buffer(slots),
    ]

    def roles(
        start: Ref,
        queries: Queries[Ref],
        keys: Keys[Ref],
        scores: Ref,
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        own = _ThreadBlock(
            tiling, start[0], queries, keys, scores, pipelines[0], pipelines[1], *buffers
        )
        return [own.score, on_warps(own.load)]

    kernel = Kernel(
        "indexer_scores",
        tiling.tiles * tiling.splits,
        list(map(Warpgroups, (tiling.consumers, 1), _REGISTERS[tiling.consumers])),
        buffers,
        [PipelineShape(stages, tiling.consumers) for stages in (1, tiling.stages)],
    )
    queries = queries._replace(q=queries.q[None], weights=queries.weights.view(jnp.int32))
    scale = None if keys.scale is None else keys.scale[..., None, None]
    keys = keys._replace(k=keys.k[:, :, None], scale=scale)
    out = jax.ShapeDtypeStruct((tiling.chunk, round_up(max_kv, tiling.block_n)), jnp.float32)
    return kernel.launch(roles, interpret, [out], jnp.int32(start)[None], queries, keys)[0]
