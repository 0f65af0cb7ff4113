"""The backward kernel's SMEM buffers, and the producer warps that fill them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, smem, tma
from pallas_fa._gpu.barriers import Edit, Pipeline, PipelineShape
from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref, Scratch
from pallas_fa.attention.gpu import bias, softmax, tensors
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.bwd_work import Mainloop, TileLoop
from pallas_fa.attention.gpu.producer import zero_padding
from pallas_fa.attention.gpu.scheduler.backward import BLOCK_M, NUM_CONSUMERS, bwd_block_n, is_wide
from pallas_fa.attention.gpu.score_operands import ScoreOperands, block_words
from pallas_fa.attention.problem import Saved, Spec

_STAGES = 2


class Buffers(NamedTuple):
    k: Ref
    v: Ref
    q: Ref
    dout: Ref
    exchange: Ref  # between the consumers: dscores, or with wide heads the probs
    dq: Ref  # staging for TMA's atomic adds; None with wide heads
    lse_delta: Ref  # the LSE and delta


class Pipelines[T](NamedTuple):
    kv: T
    q_dout: T
    exchange: T
    next_tile: T


def lse_delta_slots(stage: Index) -> tuple[Index, Index]:
    """Of the LSE in base 2, and of delta."""
    return 2 * stage, 2 * stage + 1


def pipeline_shapes(spec: Spec, operands: ScoreOperands[jax.Array]) -> list[PipelineShape]:
    """That of the bias if there is one, and then those of `Pipelines`."""
    sharers = 1 if is_wide(spec) else NUM_CONSUMERS
    padded_keys, padded_queries = (
        x is not None for x in (operands.padded_keys, operands.padded_queries)
    )
    return [
        *[PipelineShape(_bias_stages(spec), sharers)] * (operands.bias is not None),
        PipelineShape(1, NUM_CONSUMERS, edited=padded_keys),
        PipelineShape(_q_stages(spec), NUM_CONSUMERS, producers=2, edited=padded_queries),
        PipelineShape(_STAGES, sharers, producers=sharers, producer_warps=launch.WARPGROUP_WARPS),
        PipelineShape(1, consumers=NUM_CONSUMERS, consumer_warps=2),
    ]


def _bias_stages(spec: Spec) -> int:
    """The bias gets 32 KiB, which is what head dims of 128 leave."""
    return 1 if is_wide(spec) or spec.bias_dtype == jnp.float32 else 2


def _q_stages(spec: Spec) -> int:
    if not is_wide(spec):
        return _STAGES
    pair = sum(tma.load_bytes(BLOCK_M, width) for width in (spec.head_dim, spec.head_dim_v))
    room = tensors.SMEM_BYTES - _STAGES * smem.ACCUMULATOR_BYTES - pair
    room -= bias.stage_bytes(spec, BLOCK_M, bwd_block_n(spec))
    return min(room // (pair + 2 * smem.VECTOR_BYTES), 3)


def scratch(spec: Spec) -> list[Scratch | None]:
    """The type of the bias's buffer if there is one, and then those of `Buffers`."""
    keys, widths, stages = bwd_block_n(spec), (spec.head_dim, spec.head_dim_v), _q_stages(spec)
    k, v = (smem.tile_buffer(1, keys, width, spec.dtype) for width in widths)
    q, dout = (smem.tile_buffer(stages, BLOCK_M, width, spec.dtype) for width in widths)
    if is_wide(spec):
        exchange, dq = smem.accumulator_buffer(_STAGES), None
    else:
        exchange = smem.tile_buffer(_STAGES, keys, BLOCK_M, spec.dtype)
        dq = tma.staging(NUM_CONSUMERS, panels=2)
    biases = bias.buffer(spec, _bias_stages(spec), BLOCK_M, keys)
    return [*biases, k, v, q, dout, exchange, dq, smem.vector_buffer(2 * stages)]


@dataclasses.dataclass(frozen=True)
class Producer:
    """Each public method is one warp's whole work."""

    spec: Spec
    loop: TileLoop
    saved: Saved[Ref]
    buffers: Buffers
    pipelines: Pipelines[Pipeline]
    bias: BiasPipeline | None

    def load_kv(self) -> None:
        spec, pipeline, keys = self.spec, self.pipelines.kv, bwd_block_n(self.spec)
        pairs = [(self.saved.k, self.buffers.k), (self.saved.v, self.buffers.v)]
        size = sum(tma.load_bytes(keys, tensor.shape[3]) for tensor, _ in pairs)

        def load(mainloop: Mainloop) -> None:
            work = mainloop.work
            rows = tensors.Rows(work, work.token, work.kv_len, work.head, keys)
            buffers = [buffer for _, buffer in pairs]
            edit = _zero_padding(self.loop.operands.padded_keys, rows, buffers, 0)
            with pipeline.producer_tma(mainloop.number, size, edit) as barrier:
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
        size = sum(tma.load_bytes(BLOCK_M, tensor.shape[3]) for tensor, _, _ in triples)

        def load(queries: tensors.Rows, count: jax.Array) -> None:
            buffers, padding = [buffer for *_, buffer in triples], self.loop.operands.padded_queries
            edit = _zero_padding(padding, queries, buffers, pipeline.stage(count))
            with pipeline.producer_tma(count, size, edit) as barrier:
                for tensor, layout, buffer in triples:
                    source = queries.of_queries(tensor, layout)
                    tile = Tile(buffer, pipeline.stage(count), BLOCK_M, source.width)
                    tma.load(source, tile, barrier)
            if self.bias:
                self.bias.load(count, [queries], queries.work.token)

        count = self._stream(load, fetches=True)
        if self.bias:
            self.bias.pipeline.producer_tail(count)

    def load_lse_delta(self) -> None:
        pipeline = self.pipelines.q_dout
        # An LSE of +inf gives a row that is absent or has no key the weight 0.
        recipes = [
            (self.saved.lse, softmax.score_mod(self.spec).lse_factor, jnp.inf),
            (self.saved.delta, 1 - self.spec.dropout_rate, 0.0),
        ]

        def load(queries: tensors.Rows, count: jax.Array) -> None:
            slots = lse_delta_slots(pipeline.stage(count))
            with pipeline.producer_store(count):
                for slot, (tensor, factor, absent) in zip(slots, recipes, strict=True):
                    source = queries.of_row_stats(tensor, self.spec.layout_q)
                    smem.copy_vector(source, self.buffers.lse_delta, slot, factor, absent)

        self._stream(load)

    def _stream(
        self, load: Callable[[tensors.Rows, jax.Array], None], fetches: bool = False
    ) -> jax.Array:
        """Returns the number of steps."""

        def load_steps(mainloop: Mainloop) -> None:
            @pl.loop(0, mainloop.steps)
            def _(step: jax.Array) -> None:
                load(mainloop.queries(step)[0], mainloop.first_count + step)

        _, count = self.loop.run(load_steps, fetches)
        self.pipelines.q_dout.producer_tail(count)
        return count


def _zero_padding(
    padding: Ref | None, rows: tensors.Rows, buffers: list[Ref], stage: Index
) -> Edit | None:
    if padding is None:
        return None
    block = divide(rows.token, rows.tokens)[0]
    words = block_words(padding, rows.work.sequence, rows.head, block, rows.tokens)
    return zero_padding([Tile(x, stage, rows.tokens, x.shape[2]) for x in buffers], words)
