"""The backward kernel: a tile of K and V stays in SMEM while Q and dO stream past."""

import jax
import jax.numpy as jnp

from pallas_fa._gpu import tile_counter, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline
from pallas_fa._gpu.launch import round_up
from pallas_fa._gpu.persistent import Kernel, Roles
from pallas_fa._gpu.types import Ref
from pallas_fa.attention.gpu import bwd_producer, tensors
from pallas_fa.attention.gpu.bwd_consumers import Gradients, NarrowConsumer, WideConsumer
from pallas_fa.attention.gpu.bwd_work import TileLoop
from pallas_fa.attention.gpu.mask import pack_mask
from pallas_fa.attention.gpu.scheduler import work
from pallas_fa.attention.gpu.scheduler.backward import (
    BLOCK_QUERIES,
    NUM_CONSUMERS,
    choose_splits,
    is_wide,
    make_backward_table,
)
from pallas_fa.attention.problem import Operands, Spec

_PRODUCER_REGISTERS = 24


def key_major_gradients(
    spec: Spec, saved: tensors.Saved[jax.Array], operands: Operands, interpret: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (None for wide heads, or if `spec.deterministic`), dk and dv."""
    sequences, num_sms = operands.sequences, work.default_num_sms(interpret)
    num_splits = choose_splits(spec, sequences, num_sms)
    if interpret:  # it has no atomics, so one thread block does all the work
        num_sms = 1
    plan = make_backward_table(spec, sequences, num_sms, num_splits)
    mask = None if operands.mask is None else operands.mask.swapaxes(2, 3)
    consumer = WideConsumer if is_wide(spec) else NarrowConsumer

    def roles(
        table: Ref,
        counter: Ref,
        saved: tensors.Saved[Ref],
        mask: Ref | None,
        dq_sum: Ref,
        dk: Ref,
        dv: Ref,
        scratch: list[Ref],
        stages: list[Pipeline],
        ping_pong: PingPong,
    ) -> Roles:
        buffers, pipelines = bwd_producer.Buffers(*scratch), bwd_producer.Pipelines(*stages)
        loop = TileLoop(spec, table, tile_counter.TileCounter(counter, pipelines.next_tile))
        producer = bwd_producer.Producer(spec, loop, saved, buffers, pipelines)
        shared = spec, loop, buffers, pipelines, ping_pong, mask, Gradients(dq_sum, dk, dv)
        producers = [producer.load_kv, producer.load_q_dout, producer.load_statistics]
        return lambda index: consumer(*shared, index).run(), producers

    mask = pack_mask(mask, spec.extent_q, BLOCK_QUERIES)
    inputs = jnp.asarray(plan), tile_counter.new_counter(), saved, mask
    dq_shape = (*saved.q.shape[:3], round_up(spec.head_dim, tma.REDUCE_COLUMNS))
    dq_sum = None if spec.deterministic or is_wide(spec) else _zeros(dq_shape)
    key_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)]
    key_sums = [_zeros(x.shape) for x in key_types] if num_splits > 1 else []
    scratch = bwd_producer.scratch(spec), bwd_producer.pipeline_shapes(spec)
    kernel = Kernel(
        "flash_attention_backward", num_sms, NUM_CONSUMERS, *scratch, _PRODUCER_REGISTERS
    )
    stored = kernel.launch(
        roles, interpret, [] if key_sums else key_types, *inputs, dq_sum, *key_sums
    )
    dk, dv = stored or (jax.freeze(total).astype(spec.dtype) for total in key_sums)
    if dq_sum is None:
        return None, dk, dv
    return tma.lane_order((jax.freeze(dq_sum) * spec.scale).astype(spec.dtype)), dk, dv


def _zeros(shape: tuple[int, ...]) -> Ref:
    return jax.new_ref(jnp.zeros(shape, jnp.float32))
