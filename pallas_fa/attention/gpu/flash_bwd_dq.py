"""The backward kernel whose tiles are queries. It gives dQ with no atomics."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import barriers as sync
from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import launch, registers
from pallas_fa._gpu import smem as tiles
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.registers import across
from pallas_fa._gpu.smem import Tile, round_up
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.mask import hide_keys, pack_mask
from pallas_fa.attention.gpu.producer import Feed, for_each_item, stop_block
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item, default_cores
from pallas_fa.attention.problem import Operands, Spec


def _shape(spec: Spec, cores: int) -> tuple[Tiling, list[int]]:
    """The tiling, and the stages of K and of V that fit beside a tile's Q and dO."""
    widths = spec.head_dim, spec.head_dim_v
    block = sum(windows.copy_size(ROWS, width) for width in widths)
    parts = 1 if spec.batch * spec.heads_q * -(-spec.max_q // ROWS) <= cores else 2
    stages = min(tensors.SHARED_BYTES // block - parts, 4)
    return Tiling(parts, heads=1, keys=ROWS), [max(stages, 2), stages]


def query_gradient(
    spec: Spec, saved: tensors.Saved, operands: Operands, interpret: bool
) -> jax.Array:
    cores = default_cores(interpret)
    tiling, streamed_stages = _shape(spec, cores)
    uncut = dataclasses.replace(spec, deterministic=True)
    plan = make_plan(uncut, operands.sequences, cores, tiling)
    # In the order q, dout, k, v.
    stages = [1, 1, *streamed_stages]
    rows = [tiling.parts * ROWS] * 2 + [tiling.keys] * 2
    widths = [spec.head_dim, spec.head_dim_v] * 2
    shapes = [sync.RingShape(count, readers=tiling.parts) for count in stages]

    def body(items: Any, saved: Any, mask: Any, dq: Any, buffers: Any, barriers: Any) -> None:
        rings, _ = sync.open_barriers(barriers, shapes, tiling.parts)
        feed = Feed(spec, tiling, items, lax.axis_index("core"))
        loaders = [
            lambda: feed.queries(saved.q, spec.layout_q, buffers[0], rings[0]),
            lambda: feed.queries(saved.dout, spec.layout_out, buffers[1], rings[1]),
            lambda: feed.keys(saved.k, buffers[2], rings[2]),
            lambda: feed.keys(saved.v, buffers[3], rings[3]),
        ]
        launch.run_roles(
            tiling.parts,
            lambda part: _consume(feed, saved, mask, dq, buffers, rings, part),
            loaders,
        )

    buffers = [tiles.buffer(*shape, spec.dtype) for shape in zip(stages, rows, widths, strict=True)]
    return launch.kernel(
        body,
        "flash_attention_backward_queries",
        interpret,
        out_type=jax.ShapeDtypeStruct(saved.q.shape, spec.dtype),
        scratch_types=(buffers, sync.barrier_scratch(shapes, tiling.parts, interpret)),
        grid=(plan.cores,),
        grid_names=("core",),
        num_threads=tiling.parts + 1,
        thread_name="warpgroup",
    )(jnp.asarray(plan.items), saved, pack_mask(operands.mask, spec.extent_kv, tiling.keys))


def _consume(
    feed: Feed,
    saved: tensors.Saved,
    mask: Any,
    dq_ref: Any,
    buffers: list[Any],
    rings: list[sync.Ring],
    part: jax.Array,
) -> None:
    spec, width, keys = feed.spec, dq_ref.shape[3], feed.tiling.keys
    q_buffer, dout_buffer, k_buffer, v_buffer = buffers
    resident_rings, (k_ring, v_ring) = rings[:2], rings[2:]

    def run_tile(item: Item, counters: tuple[jax.Array, jax.Array]) -> Any:
        tile, first_use = counters
        token, shape = item.token + part * ROWS, (ROWS, 1)
        lse, delta = (
            windows.load(
                tensors.statistic_window(
                    x, spec.layout_q, item, token, item.q_len, item.head, shape
                )
            )
            for x in (saved.lse, saved.delta)
        )
        live = (lse != -jnp.inf) & (token + registers.row_index() < item.q_len)
        lse = jnp.where(live, lse * softmax.LOG2_E, jnp.inf)

        def step(block: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            use, dq = carry

            def against(resident: Any, streamed: Any, ring: sync.Ring, size: int) -> tiles.Pending:
                depth = round_up(size, tiles.DEPTH_STEP)
                ring.wait(use)
                right = Tile(streamed, ring.stage(use), keys, depth)
                return tiles.multiply(Tile(resident, 0, ROWS, depth, part * ROWS), right.T)

            products = against(q_buffer, k_buffer, k_ring, spec.head_dim)
            pending = against(dout_buffer, v_buffer, v_ring, spec.head_dim_v)
            scores = softmax.shape_scores(spec, tiles.result(products, later=1))
            visible = hide_keys(spec, feed.tiling, mask, item, part, block, scores)
            weights = jnp.exp2(visible * softmax.gain(spec) - across(lse, scores))
            dweights = tiles.result(pending)
            v_ring.release(use)
            gradient = softmax.slopes(spec, scores, weights) * (dweights - across(delta, scores))
            k = Tile(k_buffer, k_ring.stage(use), keys, width)
            dq = tiles.result(tiles.multiply(tiles.narrow(gradient, spec.dtype), k, dq))
            k_ring.release(use)
            return use + 1, dq

        for ring in resident_rings:
            ring.wait(tile)
        start = (first_use, registers.filled(0.0, width))
        use, dq = lax.fori_loop(item.first, stop_block(item), step, start)
        for ring in resident_rings:
            ring.release(tile)
        place = (item, token, item.q_span, item.head, shape)
        windows.store(tensors.query_window(dq_ref, spec.layout_q, *place), dq * spec.scale)
        return tile + 1, use

    for_each_item(feed.items, feed.core, run_tile, (jnp.int32(0), jnp.int32(0)))
