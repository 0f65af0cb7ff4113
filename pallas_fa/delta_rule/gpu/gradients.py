"""The kernel for the gradients of q, k, g and beta, once both scans have run.

Chunks are independent here, so each SM takes an equal share. Each input has its own loading warp.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide, round_up
from pallas_fa._gpu.persistent import Kernel, Role, consumers_and_producer, on_warps
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa.delta_rule.gpu import warp
from pallas_fa.delta_rule.gpu.gradient_consumer import BETA_SLOT, G_SLOT, Consumer
from pallas_fa.delta_rule.gpu.gradient_work import WIDTH, Gradients, Item, Saved, Stages
from pallas_fa.delta_rule.gpu.prepare import of_chunk
from pallas_fa.delta_rule.problem import CHUNK, Spec

type _Copies = list[tuple[Slice, Tile]]


def gradients(
    spec: Spec, saved: Saved[Any], results: Gradients[Ref], num_sms: int, interpret: bool
) -> None:
    dtype, items = saved.q.dtype, saved.chunks.shape[0] * spec.heads_k
    num_sms, qk_stages = min(num_sms, items), 1 if spec.per_channel else 2
    loaded = Stages(
        smem.tile_buffer(2 * qk_stages, CHUNK, WIDTH, dtype),
        smem.tile_buffer(3, CHUNK, WIDTH, dtype),
        smem.tile_buffer(2, round_up(spec.dim_v, ROWS), WIDTH, dtype),
        smem.tile_buffer(1, CHUNK, WIDTH, jnp.float32) if spec.per_channel else None,
    )
    buffers: list[Any] = [
        loaded,
        smem.tile_buffer(4, CHUNK, CHUNK, dtype),
        smem.vector_buffer(G_SLOT + 1),
        plgpu.Barrier(num_arrivals=2) if interpret else None,
    ]
    shapes = [PipelineShape(stages, 2) for stages in (qk_stages, 1, 1, 1)]

    def roles(
        saved: Saved[Ref],
        results: Gradients[Ref],
        buffers: list[Any],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        sm = lax.axis_index("sm")
        mine = divide(items + num_sms - 1 - sm, num_sms)[0]

        def for_each_item(
            run: Callable[[Item], None], skip: Callable[[Item], None] | None = None
        ) -> jax.Array:
            """Returns how many it ran. It skips the chunks that hold no token."""

            def turn(index: jax.Array, count: jax.Array) -> jax.Array:
                chunk, key_head = divide(sm + index * num_sms, spec.heads_k)
                place = tuple(saved.chunks[chunk, n] for n in range(4))
                item = Item(
                    spec, saved, buffers[0], Stages(*pipelines), count, chunk, key_head, place
                )
                lax.cond(place[2] > 0, lambda: run(item), lambda: skip and skip(item))
                return count + (place[2] > 0).astype(jnp.int32)

            return lax.fori_loop(0, mine, turn, jnp.int32(0))

        def producer(pipeline: Pipeline, copies: Callable[[Item], _Copies], each: int) -> None:
            def load(item: Item, member: jax.Array) -> None:
                item = dataclasses.replace(item, member=member)
                pairs = copies(item)
                size = sum(t.rows * t.columns * t.dtype.itemsize for _, t in pairs)
                with pipeline.producer_tma(item.count * each + member, size) as barrier:
                    if copies is _copy_values:
                        gates = (saved.beta, BETA_SLOT), (saved.g, G_SLOT)
                        for ref, slot in gates[: 2 - spec.per_channel]:
                            warp.start_copy(item.region(ref), buffers[2], slot, barrier)
                    for region, tile in pairs:
                        tma.load(region, tile, barrier, once=True)

            count = for_each_item(lambda item: pl.loop(0, each)(functools.partial(load, item)))
            pipeline.producer_tail(count * each)

        def consumer(half: jax.Array) -> None:
            own = Consumer(results, buffers[1], buffers[2], buffers[3], half)
            for_each_item(own.run, own.clear)

        loads = [(_copy_qk, 1), (_copy_values, spec.group), (_copy_states, spec.group)]
        loads += [(_copy_g, spec.group)] * spec.per_channel
        producers = (
            functools.partial(producer, p, *load) for p, load in zip(pipelines, loads, strict=False)
        )
        return [consumer, on_warps(*producers)]

    kernel = Kernel("delta_rule_gradients", num_sms, consumers_and_producer(2, 24), buffers, shapes)
    kernel.launch(roles, interpret, [], saved, results)


def _copy_qk(item: Item) -> _Copies:
    regions = (item.region(ref, of_keys=True) for ref in (item.saved.q, item.saved.k))
    return list(zip(regions, item.qk_tiles(), strict=True))


def _copy_values(item: Item) -> _Copies:
    regions = [item.region(ref) for ref in (item.saved.dout, item.saved.dv)]
    regions += [of_chunk(item.saved.updates, item.chunk, item.head)]
    return [(region, item.value_tile(n)) for n, region in enumerate(regions)]


def _copy_states(item: Item) -> _Copies:
    regions = map(item.state, (item.saved.states, item.saved.dstates))
    return list(zip(regions, item.state_tiles(), strict=True))


def _copy_g(item: Item) -> _Copies:
    return [(item.region(item.saved.g), item.g_tile())]
