"""dQ with no atomics: a tile of Q and dO stays in SMEM while K and V stream past."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa import backends
from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.persistent import Kernel, Role, consumers_and_producer, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa._math import cdiv
from pallas_fa.attention.gpu import bias, score_operands, softmax, tensors
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.block import Block
from pallas_fa.attention.gpu.producer import (
    Producer,
    block_at,
    for_each_work_tile,
    query_rows,
    stop_block,
)
from pallas_fa.attention.gpu.scheduler.backward import is_wide
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.score_operands import ScoreOperands
from pallas_fa.attention.problem import Operands, Saved, Spec

type _Pair = tuple[jax.Array, jax.Array]


def _shape(spec: Spec, num_sms: int, alone: bool) -> tuple[Tiling, list[int]]:
    """The tiling, and the stages of K and of V that fit beside a tile's Q, dO and bias."""
    widths = spec.head_dim, spec.head_dim_v
    block = sum(tma.load_bytes(ROWS, width) for width in widths)
    few_tiles = spec.batch * spec.heads_q * cdiv(spec.max_q, ROWS) <= num_sms
    num_consumers = 1 if alone or few_tiles or (spec.bias_shape and is_wide(spec)) else 2
    room = tensors.SMEM_BYTES - bias.stage_bytes(spec, num_consumers * ROWS, ROWS)
    stages = min(room // block - num_consumers, 4)
    return Tiling(num_consumers, heads=1, block_n=ROWS), [max(stages, 2), stages]


def bwd_dq(
    spec: Spec,
    saved: Saved[jax.Array],
    operands: Operands,
    dbias: Ref | None,
    interpret: bool,
) -> jax.Array:
    """It adds to `dbias` too."""
    alone = interpret and dbias is not None  # the interpreter has no atomics
    num_sms = 1 if alone else backends.num_sms(interpret)
    tiling, streamed_stages = _shape(spec, num_sms, alone)
    scores, lists = score_operands.prepare(spec, operands, tiling.block_shape)
    plan = make_plan(spec, operands.sequences, num_sms, tiling, split_kv=False, lists=lists)
    # In the order q, dout, k, v, and then the bias if there is one.
    stages = [1, 1, *streamed_stages]
    rows = [tiling.num_consumers * ROWS] * 2 + [tiling.block_n] * 2
    widths = [spec.head_dim, spec.head_dim_v] * 2
    buffers = list(map(smem.tile_buffer, stages, rows, widths, [spec.dtype] * 4))
    buffers += bias.buffer(spec, 1, rows[0], tiling.block_n)
    shapes = [PipelineShape(buffer.shape[0], tiling.num_consumers) for buffer in buffers]
    shapes[2] = shapes[2]._replace(edited=scores.padded_keys is not None)

    def roles(
        work_tiles: Ref,
        saved: Saved[Ref],
        scores: ScoreOperands[Ref],
        dbias: Ref | None,
        dq: Ref,
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        producer, biases = Producer(spec, tiling, work_tiles, lax.axis_index("sm"), scores), None
        if scores.bias is not None:
            biases = BiasPipeline(spec, scores.bias, buffers[4], pipelines[4])
        shared = producer, saved, biases, dq, dbias, buffers[:4], pipelines[:4]
        producers = on_warps(
            lambda: producer.load_q(saved.q, spec.layout_q, buffers[0], pipelines[0]),
            lambda: producer.load_q(saved.dout, spec.layout_out, buffers[1], pipelines[1]),
            lambda: producer.load_kv(saved.k, buffers[2], pipelines[2], scores.padded_keys, biases),
            lambda: producer.load_kv(saved.v, buffers[3], pipelines[3]),
        )
        return [functools.partial(_consume, *shared), producers]

    name, dq = "flash_attention_backward_queries", jax.ShapeDtypeStruct(saved.q.shape, spec.dtype)
    warpgroups = consumers_and_producer(tiling.num_consumers)
    kernel = Kernel(name, plan.num_sms, warpgroups, buffers, shapes)
    return kernel.launch(roles, interpret, [dq], plan.work_tiles_in(lists), saved, scores, dbias)[0]


def load_lse_delta(spec: Spec, saved: Saved[Ref], rows: tensors.Rows) -> _Pair:
    """Each row's. An LSE of +inf gives a row that is absent or has no key the weight 0."""
    lse, delta = (gmem.load(rows.of_row_stats(x, spec.layout_q)) for x in saved[-2:])
    live = (lse != -jnp.inf) & (rows.token + registers.row_index() < rows.stop)
    lse = jnp.where(live, lse * softmax.score_mod(spec).lse_factor, jnp.inf)
    return lse, delta * (1 - spec.dropout_rate) if spec.dropout_rate else delta


def _consume(
    producer: Producer,
    saved: Saved[Ref],
    biases: BiasPipeline | None,
    dq_ref: Ref,
    dbias: Ref | None,
    buffers: list[Ref],
    pipelines: list[Pipeline],
    consumer: jax.Array,
) -> None:
    spec, tiling, operands = producer.spec, producer.tiling, producer.operands
    width, keys, kept = dq_ref.shape[3], tiling.block_n, 1 - spec.dropout_rate
    mod = softmax.score_mod(spec)
    q_buffer, dout_buffer, k_buffer, v_buffer = buffers
    tile_pipelines, (k_pipeline, v_pipeline) = pipelines[:2], pipelines[2:]

    def run_tile(work: WorkTile, counters: _Pair) -> _Pair:
        tile, first_count = counters
        rows = query_rows(tiling, work, consumer)
        lse, delta = load_lse_delta(spec, saved, rows)

        def step(index: jax.Array, carry: _Pair) -> _Pair:
            count, dq = carry

            def against(resident: Ref, streamed: Ref, pipeline: Pipeline, size: int) -> Pending:
                depth = round_up(size, WGMMA_K)
                pipeline.wait(count)
                right = Tile(streamed, pipeline.stage(count), keys, depth)
                return wgmma(Tile(resident, 0, ROWS, depth, consumer * ROWS), right.T)

            def without_padding(x: jax.Array) -> jax.Array:
                """Only K's padding was zeroed, so that of Q, dO and V has left NaN in `x`."""
                return x if operands.padded_keys is None else jnp.where(probs == 0.0, 0.0, x)

            qk = against(q_buffer, k_buffer, k_pipeline, spec.head_dim)
            pending = against(dout_buffer, v_buffer, v_pipeline, spec.head_dim_v)
            block = Block(spec, operands, rows, block_at(operands, tiling, work, index), keys)
            capped = softmax.softcap(spec, wgmma_wait(qk, pending=1))
            scores = block.scores(capped, biases.take(count, consumer, rows) if biases else None)
            probs = mod.probs(scores, broadcast_rows(lse, scores))
            dprobs = wgmma_wait(pending)
            v_pipeline.release(count)
            difference = block.dropout()(dprobs) - broadcast_rows(delta, scores)
            if dbias is not None:
                dscores = without_padding(probs * difference)
                bias.add_to_gradient(spec, dbias, rows, block.entry.block * keys, dscores, False)
            dqk = without_padding(mod.softcap_bwd(capped, probs) * difference)
            k = Tile(k_buffer, k_pipeline.stage(count), keys, width)
            dq = wgmma_wait(wgmma(registers.downcast(dqk, spec.dtype), k, dq))
            k_pipeline.release(count)
            return count + 1, dq

        for pipeline in tile_pipelines:
            pipeline.wait(tile)
        start = (first_count, registers.full(0.0, width))
        count, dq = lax.fori_loop(work.n_block_min, stop_block(work), step, start)
        for pipeline in tile_pipelines:
            pipeline.release(tile)
        region = rows._replace(stop=work.q_span).of_queries(dq_ref, spec.layout_q)
        gmem.store(region, dq * (spec.scale / kept))
        return tile + 1, count

    for_each_work_tile(producer.work_tiles, producer.sm, run_tile, (jnp.int32(0), jnp.int32(0)))
