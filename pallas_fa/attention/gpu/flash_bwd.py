"""The backward kernel whose tiles are keys: K and V stay resident while Q and dO stream past."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa._gpu import launch
from pallas_fa._gpu import tile_counter as tickets
from pallas_fa._gpu import tma as sums
from pallas_fa._gpu.smem import round_up
from pallas_fa.attention.gpu import bwd_producer, tensors
from pallas_fa.attention.gpu.bwd_consumers import Gradients, NarrowConsumer, WideConsumer
from pallas_fa.attention.gpu.bwd_tile_loop import Walk
from pallas_fa.attention.gpu.mask import pack_mask
from pallas_fa.attention.gpu.scheduler import backward as key_tiles
from pallas_fa.attention.gpu.scheduler import work
from pallas_fa.attention.gpu.scheduler.backward import PARTS, QUERIES, is_wide
from pallas_fa.attention.problem import Operands, Spec


def key_major_gradients(
    spec: Spec, saved: tensors.Saved, operands: Operands, interpret: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (None for wide heads, or if `spec.deterministic`), dk and dv."""
    sequences, cores = operands.sequences, work.default_cores(interpret)
    pieces = key_tiles.choose_pieces(spec, sequences, cores)
    if interpret:  # it has no atomics, so one core does all the work
        cores = 1
    plan = key_tiles.make_key_plan(spec, sequences, cores, pieces)
    mask = None if operands.mask is None else operands.mask.swapaxes(2, 3)
    consumer = WideConsumer if is_wide(spec) else NarrowConsumer

    def body(table: Any, counter: Any, saved: Any, mask: Any, *rest: Any) -> None:
        gradients, buffers = Gradients(*rest[:-1]), rest[-1]
        rings, turns = bwd_producer.open_rings(spec, buffers)
        walk = Walk(spec, table, tickets.Tickets(counter, rings.ticket))
        feed = bwd_producer.Feed(spec, walk, saved, buffers, rings)
        launch.run_roles(
            PARTS,
            lambda part: consumer(spec, feed, turns, mask, gradients, part).run(),
            [feed.resident, feed.streamed, feed.statistics],
            loader_registers=24,
        )

    kernel_inputs = [
        jnp.asarray(plan),
        tickets.counter(),
        saved,
        pack_mask(mask, spec.extent_q, QUERIES),
    ]
    dq_shape = (*saved.q.shape[:3], round_up(spec.head_dim, sums.SLAB_COLUMNS))
    dq_sum = None if spec.deterministic or is_wide(spec) else _zeros(dq_shape)
    key_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)]
    key_sums = [_zeros(x.shape) for x in key_types] if pieces > 1 else []
    stored = launch.kernel(
        body,
        "flash_attention_backward",
        interpret,
        out_type=[] if key_sums else key_types,
        scratch_types=(bwd_producer.scratch(spec, interpret),),
        grid=(cores,),
        grid_names=("core",),
        num_threads=PARTS + 1,
        thread_name="warpgroup",
    )(*kernel_inputs, dq_sum, *key_sums)
    dk, dv = stored or (jax.freeze(total).astype(spec.dtype) for total in key_sums)
    if dq_sum is None:
        return None, dk, dv
    return sums.lane_order((jax.freeze(dq_sum) * spec.scale).astype(spec.dtype)), dk, dv


def _zeros(shape: tuple[int, ...]) -> Any:
    return jax.new_ref(jnp.zeros(shape, jnp.float32))
