"""The backward kernel's SMEM buffers, and the producer warps that fill them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, smem, tma
from pallas_fa._gpu.barriers import Pipeline, PipelineShape
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref, Scratch
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.bwd_work import TileLoop, Work
from pallas_fa.attention.gpu.scheduler.backward import (
    BLOCK_QUERIES,
    NUM_CONSUMERS,
    is_wide,
    tile_keys,
)
from pallas_fa.attention.problem import Spec

_STAGES = 2


class Buffers(NamedTuple):
    k: Ref
    v: Ref
    q: Ref
    dout: Ref
    exchange: Ref  # between the consumers: dscores, or with wide heads `softmax.dscores_factor`
    dq: Ref  # staging for TMA's atomic adds; None with wide heads
    statistics: Ref  # the LSE and delta


class Pipelines[T](NamedTuple):
    kv: T
    q_dout: T
    exchange: T
    next_tile: T


def statistic_slots(stage: Index) -> tuple[Index, Index]:
    """Of the LSE in base 2, and of delta."""
    return 2 * stage, 2 * stage + 1


def pipeline_shapes(spec: Spec) -> Pipelines[PipelineShape]:
    sharers = 1 if is_wide(spec) else NUM_CONSUMERS
    return Pipelines(
        PipelineShape(1, consumers=NUM_CONSUMERS),
        PipelineShape(_q_stages(spec), consumers=NUM_CONSUMERS, producers=2),
        PipelineShape(_STAGES, sharers, producers=sharers, producer_warps=launch.WARPGROUP_WARPS),
        PipelineShape(1, consumers=NUM_CONSUMERS, consumer_warps=2),
    )


def _q_stages(spec: Spec) -> int:
    if not is_wide(spec):
        return _STAGES
    pair = sum(tma.load_bytes(BLOCK_QUERIES, width) for width in (spec.head_dim, spec.head_dim_v))
    room = tensors.SMEM_BYTES - _STAGES * smem.ACCUMULATOR_BYTES - pair
    return min(room // (pair + 2 * smem.VECTOR_BYTES), 3)


def scratch(spec: Spec) -> list[Scratch | None]:
    """The types of `Buffers`."""
    keys, shapes = tile_keys(spec), pipeline_shapes(spec)
    widths, stages = (spec.head_dim, spec.head_dim_v), shapes.q_dout.stages
    k, v = (smem.tile_buffer(1, keys, width, spec.dtype) for width in widths)
    q, dout = (smem.tile_buffer(stages, BLOCK_QUERIES, width, spec.dtype) for width in widths)
    if is_wide(spec):
        exchange, dq = smem.accumulator_buffer(_STAGES), None
    else:
        exchange = smem.tile_buffer(_STAGES, keys, BLOCK_QUERIES, spec.dtype)
        dq = tma.staging(NUM_CONSUMERS, panels=2)
    return [k, v, q, dout, exchange, dq, smem.vector_buffer(2 * stages)]


@dataclasses.dataclass(frozen=True)
class Producer:
    """Each public method is one warp's whole work."""

    spec: Spec
    loop: TileLoop
    saved: tensors.Saved[Ref]
    buffers: Buffers
    pipelines: Pipelines[Pipeline]

    def load_kv(self) -> None:
        spec, pipeline, keys = self.spec, self.pipelines.kv, tile_keys(self.spec)
        pairs = [(self.saved.k, self.buffers.k), (self.saved.v, self.buffers.v)]
        size = sum(tma.load_bytes(keys, tensor.shape[3]) for tensor, _ in pairs)

        def load(work: Work) -> None:
            item = work.item
            rows = tensors.Rows(item, item.token, item.kv_len, item.head, keys)
            with pipeline.producer_tma(work.number, size) as barrier:
                for tensor, buffer in pairs:
                    source = rows.of_keys(tensor, spec.layout_kv)
                    tma.load(source, Tile(buffer, 0, keys, source.width), barrier)

        pipeline.producer_tail(self.loop.run(load)[0])

    def load_q_dout(self) -> None:
        spec, pipeline = self.spec, self.pipelines.q_dout
        triples = [
            (self.saved.q, spec.layout_q, self.buffers.q),
            (self.saved.dout, spec.layout_out, self.buffers.dout),
        ]
        size = sum(tma.load_bytes(BLOCK_QUERIES, tensor.shape[3]) for tensor, _, _ in triples)

        def load(queries: tensors.Rows, count: jax.Array) -> None:
            with pipeline.producer_tma(count, size) as barrier:
                for tensor, layout, buffer in triples:
                    source = queries.of_queries(tensor, layout)
                    tile = Tile(buffer, pipeline.stage(count), BLOCK_QUERIES, source.width)
                    tma.load(source, tile, barrier)

        self._stream(load, fetches=True)

    def load_statistics(self) -> None:
        pipeline = self.pipelines.q_dout
        # An LSE of +inf gives a row that is absent or has no key the weight 0.
        recipes = [(self.saved.lse, softmax.LOG2_E, jnp.inf), (self.saved.delta, 1.0, 0.0)]

        def load(queries: tensors.Rows, count: jax.Array) -> None:
            slots = statistic_slots(pipeline.stage(count))
            with pipeline.producer_store(count):
                for slot, (tensor, factor, absent) in zip(slots, recipes, strict=True):
                    source = queries.of_statistic(tensor, self.spec.layout_q)
                    smem.copy_vector(source, self.buffers.statistics, slot, factor, absent)

        self._stream(load)

    def _stream(
        self, load: Callable[[tensors.Rows, jax.Array], None], fetches: bool = False
    ) -> None:
        def load_steps(work: Work) -> None:
            pl.loop(0, work.steps)(lambda step: load(work.queries(step), work.first_count + step))

        self.pipelines.q_dout.producer_tail(self.loop.run(load_steps, fetches)[1])
