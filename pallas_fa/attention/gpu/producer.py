"""The producers of the kernels whose tiles are queries: they fill the pipelines of Q, K and V."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import convert, launch, smem, tma
from pallas_fa._gpu.barriers import Edit, Pipeline, PipelineShape
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS, divide
from pallas_fa._gpu.smem import SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.cache import Cache, KeyReader
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.tile_scheduler import L2_BYTES, WorkTile, read_work_tile
from pallas_fa.attention.gpu.scheduler.tiling import Tiling, gathers_kv
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands, block_words
from pallas_fa.attention.problem import Spec

type _Counts = tuple[jax.Array, jax.Array]  # of the tiles and of the blocks so far


def for_each_work_tile[T](
    work_tiles: Ref, sm: jax.Array, visit: Callable[[WorkTile, T], T], start: T
) -> T:
    """Runs `carry = visit(work, carry)` down this SM's list."""

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        work = read_work_tile(WorkTile, work_tiles, state[0])
        return work.next, visit(work, state[1])

    return lax.while_loop(lambda state: state[0] != NONE, step, (sm, start))[1]


def stop_block(work: WorkTile) -> jax.Array:
    """A work tile with no block runs one of zeros, which spares the pipeline a special case."""
    return jnp.maximum(work.n_block_max, work.n_block_min + 1)


def query_rows(tiling: Tiling, work: WorkTile, consumer: Index) -> tensors.Rows:
    """Those of one of this thread block's consumers."""
    head, tokens, heads = work.head, tiling.consumer_tokens, tiling.consumer_heads
    if tiling.cluster > 1:
        consumer += lax.axis_index("rank") * tiling.num_consumers
    if tiling.heads > heads:
        consumer, part = divide(consumer, tiling.heads // heads)
        head += part * heads
    return tensors.Rows(work, work.token + consumer * tokens, work.q_len, head, tokens, heads)


def block_at(
    operands: ScoreOperands[Ref], tiling: Tiling, work: WorkTile, index: jax.Array
) -> ListEntry:
    """The block of keys at `index`, which counts within the work tile's range."""
    tile = work.sequence, divide(work.head, tiling.heads)[0], divide(work.token, tiling.block_m)[0]
    return operands.block_at(tile, index)


def zero_padding(tiles: list[Tile], words: list[jax.Array]) -> Edit:
    """Padding may hold NaN, which a weight of 0 would not remove from a matmul."""

    def store() -> None:
        for tile in tiles:
            smem.zero_rows(tile, words)

    return Edit(functools.reduce(operator.or_, words) != 0, store)


def by_warpgroup(spec: Spec, shape: PipelineShape) -> PipelineShape:
    """For a pipeline that `Producer.convert_kv` fills."""
    if gathers_kv(spec):
        return shape._replace(producer_warps=0, async_threads=WARPGROUP_THREADS)
    return shape._replace(producer_warps=WARPGROUP_WARPS)


class Stream(NamedTuple):
    cache: Cache[Ref]
    buffer: Ref
    pipeline: Pipeline
    parts: int = 1  # stages that a block takes


@dataclasses.dataclass(frozen=True)
class Producer:
    spec: Spec
    tiling: Tiling
    work_tiles: Ref
    sm: jax.Array
    operands: ScoreOperands[Ref]
    block_table: Ref | None = None

    def reader(self, work: WorkTile) -> KeyReader:
        return KeyReader(self.spec, work, self.tiling.block_m, self.block_table)

    def _read_once(self, tensor: Ref) -> bool:
        """Whether K and V overflow the L2 cache, and no other tile will want their lines."""
        large = 2 * math.prod(tensor.shape) * tensor.dtype.itemsize > L2_BYTES
        # A row that is not whole cache lines shares its ends with the next head's reader.
        own_lines = (
            tensors.heads_first(self.spec.layout_kv) or tensor.shape[3] % SWIZZLE_COLUMNS == 0
        )
        return large and own_lines and not self.tiling.shares_keys(self.spec)

    def load_q_tile(
        self,
        tensor: Ref,
        layout: str,
        buffer: Ref,
        pipeline: Pipeline,
        work: WorkTile,
        count: jax.Array,
    ) -> None:
        tiling, width = self.tiling, tensor.shape[3]
        size = tma.load_bytes(tiling.block_m * tiling.heads, width)
        with pipeline.producer_tma(count, size) as barrier:
            for consumer in range(tiling.num_consumers):
                rows = query_rows(tiling, work, consumer)
                tile = Tile(buffer, pipeline.stage(count), ROWS, width, consumer * ROWS)
                tma.load(rows.of_queries(tensor, layout), tile, barrier)

    def load_q(self, tensor: Ref, layout: str, buffer: Ref, pipeline: Pipeline) -> None:
        """A warp's work: each work tile's tile of Q, or of a tensor shaped like it."""

        def load(work: WorkTile, count: jax.Array) -> jax.Array:
            self.load_q_tile(tensor, layout, buffer, pipeline, work, count)
            return count + 1

        pipeline.producer_tail(for_each_work_tile(self.work_tiles, self.sm, load, jnp.int32(0)))

    def load_kv(
        self,
        tensor: Ref,
        buffer: Ref,
        pipeline: Pipeline,
        padding: Ref | None = None,
        bias: BiasPipeline | None = None,
    ) -> None:
        """A warp's work: K or V by TMA, with its `padding` zeroed; and with it the `bias`."""
        keys = self.tiling.block_n

        def load(work: WorkTile, first_count: jax.Array) -> jax.Array:
            reader = self.reader(work)

            def load_block(index: jax.Array, count: jax.Array) -> jax.Array:
                block, edit = block_at(self.operands, self.tiling, work, index).block, None
                pages = self.pages(reader, tensor, block, pipeline)
                tile = Tile(buffer, pipeline.stage(count), keys, tensor.shape[3])
                if padding is not None:
                    words = block_words(padding, work.sequence, reader.head, block, keys)
                    edit = zero_padding([tile], words)
                self.load_pages(pages, tile, pipeline, count, edit)
                if bias:
                    self._load_bias(bias, work, block, count)
                return count + 1

            return lax.fori_loop(work.n_block_min, stop_block(work), load_block, first_count)

        count = for_each_work_tile(self.work_tiles, self.sm, load, jnp.int32(0))
        pipeline.producer_tail(count)
        if bias:
            bias.pipeline.producer_tail(count)

    def pages(
        self, reader: KeyReader, tensor: Ref, block: jax.Array, pipeline: Pipeline
    ) -> list[Slice]:
        """This thread block's share of a block of keys, in runs that each lie in one page."""
        keys, row = pipeline.share(self.tiling.block_n)
        first, run = block * self.tiling.block_n + row, math.gcd(keys, self.spec.page_size or keys)
        return [reader.slice(tensor, first + n, run) for n in range(0, keys, run)]

    def load_pages(
        self,
        pages: list[Slice],
        tile: Tile,
        pipeline: Pipeline,
        count: jax.Array,
        edit: Edit | None = None,
        column: int = 0,
    ) -> None:
        with pipeline.producer_tma(count, tma.load_bytes(tile.rows, tile.columns), edit) as barrier:
            for index, page in enumerate(pages):
                row = pipeline.share(tile.rows)[1] + index * page.tokens
                target = dataclasses.replace(tile, rows=page.tokens, row=row)
                once = self._read_once(page.ref)
                tma.load(page, target, barrier, once, column, pipeline.multicast)

    def convert_kv(
        self,
        streams: Sequence[Stream],
        registers: int,
        q: tuple[Callable[[WorkTile, jax.Array], None], Pipeline] | None = None,
        bias: BiasPipeline | None = None,
        parity: jax.Array | None = None,
    ) -> None:
        """A warpgroup's work: the `streams` through so many `registers`, and the rest by TMA.

        With a `parity` it takes every other block, and the pipelines have an even number of stages.
        """
        keys, padding = self.tiling.block_n, self.operands.padded_keys
        stride, leads = (1, True) if parity is None else (2, parity == 0)

        def own_from(count: jax.Array) -> jax.Array:
            return count if parity is None else count + (count + parity & 1)

        def load(work: WorkTile, counts: _Counts) -> _Counts:
            reader, (tiles, first_count) = self.reader(work), counts
            if q:
                pl.when(leads)(lambda: launch.on_first_warp(lambda: q[0](work, tiles)))

            def load_block(count: jax.Array) -> None:
                index, words = count - first_count + work.n_block_min, None
                block = block_at(self.operands, self.tiling, work, index).block
                if padding is not None:
                    words = block_words(padding, work.sequence, reader.head, block, keys)
                if bias:
                    launch.on_first_warp(lambda: self._load_bias(bias, work, block, count))
                for cache, buffer, pipeline, parts in streams:
                    jobs, copies = [], pipeline.by_thread and cache.values.dtype == buffer.dtype
                    stage = pipeline.producer_async if copies else pipeline.producer_store
                    for part in range(parts):
                        step, width = count * parts + part, buffer.shape[2]
                        tile = Tile(buffer, pipeline.stage(step), keys, width)
                        groups = reader.groups(cache, block * keys, tile, part * width, words)
                        jobs.append(convert.Job(groups, stage(step)))
                    convert.copy_async(jobs) if copies else convert.copy(jobs, registers)

            stop = first_count + stop_block(work) - work.n_block_min
            pl.loop(own_from(first_count), stop, step=stride)(load_block)
            return tiles + 1, stop

        tiles, count = for_each_work_tile(self.work_tiles, self.sm, load, (jnp.int32(0),) * 2)
        for stream in streams:
            stream.pipeline.producer_tail(own_from(count) * stream.parts, stride)
        if bias:
            bias.pipeline.producer_tail(count)
        if q:
            pl.when(leads)(lambda: q[1].producer_tail(tiles))

    def _load_bias(
        self, bias: BiasPipeline, work: WorkTile, block: jax.Array, count: jax.Array
    ) -> None:
        queries = [query_rows(self.tiling, work, n) for n in range(self.tiling.num_consumers)]
        bias.load(count, queries, block * self.tiling.block_n)
