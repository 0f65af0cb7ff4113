"""dQ with no atomics: a tile of Q and dO stays in SMEM while K and V stream past."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.persistent import Kernel, Roles
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.mask import apply_mask, pack_mask
from pallas_fa.attention.gpu.producer import Producer, for_each_item, stop_block
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item, default_num_sms
from pallas_fa.attention.problem import Operands, Spec

type _Pair = tuple[jax.Array, jax.Array]


def _shape(spec: Spec, num_sms: int) -> tuple[Tiling, list[int]]:
    """The tiling, and the stages of K and of V that fit beside a tile's Q and dO."""
    widths = spec.head_dim, spec.head_dim_v
    block = sum(tma.load_bytes(ROWS, width) for width in widths)
    num_consumers = 1 if spec.batch * spec.heads_q * -(-spec.max_q // ROWS) <= num_sms else 2
    stages = min(tensors.SMEM_BYTES // block - num_consumers, 4)
    return Tiling(num_consumers, heads=1, keys=ROWS), [max(stages, 2), stages]


def query_gradient(
    spec: Spec, saved: tensors.Saved[jax.Array], operands: Operands, interpret: bool
) -> jax.Array:
    num_sms = default_num_sms(interpret)
    tiling, streamed_stages = _shape(spec, num_sms)
    plan = make_plan(spec, operands.sequences, num_sms, tiling, split_kv=False)
    # In the order q, dout, k, v.
    stages = [1, 1, *streamed_stages]
    rows = [tiling.num_consumers * ROWS] * 2 + [tiling.keys] * 2
    widths = [spec.head_dim, spec.head_dim_v] * 2
    shapes = [PipelineShape(count, consumers=tiling.num_consumers) for count in stages]

    def roles(
        items: Ref,
        saved: tensors.Saved[Ref],
        mask: Ref | None,
        dq: Ref,
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> Roles:
        producer = Producer(spec, tiling, items, lax.axis_index("sm"))
        return functools.partial(_consume, producer, saved, mask, dq, buffers, pipelines), [
            lambda: producer.load_q(saved.q, spec.layout_q, buffers[0], pipelines[0]),
            lambda: producer.load_q(saved.dout, spec.layout_out, buffers[1], pipelines[1]),
            lambda: producer.load_kv(saved.k, buffers[2], pipelines[2]),
            lambda: producer.load_kv(saved.v, buffers[3], pipelines[3]),
        ]

    buffers = list(map(smem.tile_buffer, stages, rows, widths, [spec.dtype] * 4))
    name, dq = "flash_attention_backward_queries", jax.ShapeDtypeStruct(saved.q.shape, spec.dtype)
    inputs = jnp.asarray(plan.items), saved, pack_mask(operands.mask, spec.extent_kv, tiling.keys)
    kernel = Kernel(name, plan.cores, tiling.num_consumers, buffers, shapes)
    return kernel.launch(roles, interpret, [dq], *inputs)[0]


def _consume(
    producer: Producer,
    saved: tensors.Saved[Ref],
    mask: Ref | None,
    dq_ref: Ref,
    buffers: list[Ref],
    pipelines: list[Pipeline],
    consumer: jax.Array,
) -> None:
    spec, width, keys = producer.spec, dq_ref.shape[3], producer.tiling.keys
    q_buffer, dout_buffer, k_buffer, v_buffer = buffers
    tile_pipelines, (k_pipeline, v_pipeline) = pipelines[:2], pipelines[2:]

    def run_tile(item: Item, counters: _Pair) -> _Pair:
        tile, first_count = counters
        token = item.token + consumer * ROWS
        rows = tensors.Rows(item, token, item.q_len, item.head, ROWS)
        lse, delta = (gmem.load(rows.of_statistic(x, spec.layout_q)) for x in saved[-2:])
        live = (lse != -jnp.inf) & (token + registers.row_index() < item.q_len)
        lse = jnp.where(live, lse * softmax.LOG2_E, jnp.inf)

        def step(block: jax.Array, carry: _Pair) -> _Pair:
            count, dq = carry

            def against(resident: Ref, streamed: Ref, pipeline: Pipeline, size: int) -> Pending:
                depth = round_up(size, WGMMA_K)
                pipeline.wait(count)
                right = Tile(streamed, pipeline.stage(count), keys, depth)
                return wgmma(Tile(resident, 0, ROWS, depth, consumer * ROWS), right.T)

            qk = against(q_buffer, k_buffer, k_pipeline, spec.head_dim)
            pending = against(dout_buffer, v_buffer, v_pipeline, spec.head_dim_v)
            scores = softmax.modify_scores(spec, wgmma_wait(qk, pending=1))
            visible = apply_mask(spec, producer.tiling, mask, item, consumer, block, scores)
            probs = jnp.exp2(visible * softmax.scale_log2(spec) - broadcast_rows(lse, scores))
            dprobs = wgmma_wait(pending)
            v_pipeline.release(count)
            dscores = softmax.dscores_factor(spec, scores, probs) * (
                dprobs - broadcast_rows(delta, scores)
            )
            k = Tile(k_buffer, k_pipeline.stage(count), keys, width)
            dq = wgmma_wait(wgmma(registers.downcast(dscores, spec.dtype), k, dq))
            k_pipeline.release(count)
            return count + 1, dq

        for pipeline in tile_pipelines:
            pipeline.wait(tile)
        start = (first_count, registers.full(0.0, width))
        count, dq = lax.fori_loop(item.first, stop_block(item), step, start)
        for pipeline in tile_pipelines:
            pipeline.release(tile)
        gmem.store(
            rows._replace(stop=item.q_span).of_queries(dq_ref, spec.layout_q), dq * spec.scale
        )
        return tile + 1, count

    for_each_item(producer.items, producer.sm, run_tile, (jnp.int32(0), jnp.int32(0)))
