"""The backward kernel: a tile of K and V stays in SMEM while Q and dO stream past."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa import backends
from pallas_fa._gpu import tile_counter, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline
from pallas_fa._gpu.launch import round_up
from pallas_fa._gpu.persistent import Kernel, Role, consumers_and_producer, on_warps
from pallas_fa._gpu.types import Ref
from pallas_fa.attention.gpu import bwd_producer, score_operands
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.bwd_consumers import Gradients, NarrowConsumer, WideConsumer
from pallas_fa.attention.gpu.bwd_work import TileLoop
from pallas_fa.attention.gpu.scheduler.backward import (
    BLOCK_M,
    NUM_CONSUMERS,
    bwd_block_n,
    choose_splits,
    is_wide,
    make_backward_table,
)
from pallas_fa.attention.gpu.scheduler.block_lists import BlockShape, restrict
from pallas_fa.attention.gpu.scheduler.tile_scheduler import BwdWorkTile
from pallas_fa.attention.gpu.score_operands import ScoreOperands
from pallas_fa.attention.problem import Operands, Saved, Spec


class _Inputs(NamedTuple):
    """Arrays outside the kernel, and Refs inside."""

    table: Any
    counter: Ref
    saved: Saved
    scores: ScoreOperands
    dbias: Ref | None


def computes_dq(spec: Spec) -> bool:
    """Else `flash_bwd_dq` does, and the bias's gradient with it."""
    return not (spec.deterministic or is_wide(spec))


def bwd_dkdv(
    spec: Spec,
    saved: Saved[jax.Array],
    operands: Operands,
    dbias: Ref | None,
    interpret: bool,
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (if it `computes_dq`), dk and dv. It adds to `dbias`."""
    sequences, num_sms = operands.sequences, backends.num_sms(interpret)
    num_splits = choose_splits(spec, sequences, num_sms)
    if interpret:  # it has no atomics, so one thread block does all the work
        num_sms = 1
    table = make_backward_table(spec, sequences, num_sms, num_splits)
    shape = BlockShape(bwd_block_n(spec), spec.group, BLOCK_M)
    scores, lists = score_operands.prepare(spec, operands, shape, transposed=True)
    if lists:
        table = restrict(BwdWorkTile, table, lists, shape.rows, 1, steps=spec.group)
    inputs = _Inputs(jnp.asarray(table), tile_counter.new_counter(), saved, scores, dbias)
    dq_shape = (*saved.q.shape[:3], round_up(spec.head_dim, tma.REDUCE_COLUMNS))
    dq_sum = _zeros(dq_shape) if computes_dq(spec) else None
    *rows, width = saved.k.shape
    dkdv_sum = _zeros((*rows, width + saved.v.shape[3])) if num_splits > 1 else None
    scratch = bwd_producer.scratch(spec), bwd_producer.pipeline_shapes(spec, scores)
    warpgroups = consumers_and_producer(NUM_CONSUMERS, producer_registers=24)
    kernel = Kernel("flash_attention_backward", num_sms, warpgroups, *scratch)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)]
    roles = functools.partial(_roles, spec)
    stored = kernel.launch(roles, interpret, [types * (num_splits == 1)], inputs, dq_sum, dkdv_sum)
    if dkdv_sum is not None:
        stored = [jnp.split(jax.freeze(dkdv_sum).astype(spec.dtype), [width], 3)]
    ((dk, dv),) = stored
    if dq_sum is None:
        return None, dk, dv
    dq = jax.freeze(dq_sum) * (spec.scale / (1 - spec.dropout_rate))
    return tma.lane_order(dq.astype(spec.dtype)), dk, dv


def _roles(
    spec: Spec,
    inputs: _Inputs,
    dq_sum: Ref,
    dkdv_sum: Ref | None,
    dkdv: list[Ref],
    scratch: list[Ref],
    stages: list[Pipeline],
    ping_pong: PingPong,
) -> list[Role]:
    (table, counter, saved, scores, dbias), biases = inputs, None
    if scores.bias is not None:
        biases = BiasPipeline(spec, scores.bias, scratch[0], stages[0])
        scratch, stages = scratch[1:], stages[1:]
    buffers, pipelines = bwd_producer.Buffers(*scratch), bwd_producer.Pipelines(*stages)
    loop = TileLoop(spec, table, tile_counter.TileCounter(counter, pipelines.next_tile), scores)
    producer = bwd_producer.Producer(spec, loop, saved, buffers, pipelines, biases)
    consumer = WideConsumer if is_wide(spec) else NarrowConsumer
    gradients = Gradients(dq_sum, dkdv_sum, dkdv, dbias)
    shared = spec, loop, buffers, pipelines, ping_pong, biases, gradients
    producers = on_warps(producer.load_kv, producer.load_q_dout, producer.load_lse_delta)
    return [lambda index: consumer(*shared, index).run(), producers]


def _zeros(shape: tuple[int, ...]) -> Ref:
    return jax.new_ref(jnp.zeros(shape, jnp.float32))
