"""The shared memory of the backward kernel whose tiles are keys, and the warps that fill it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.hopper import columns, launch, sums, sync, tiles, windows
from pallas_fa.attention.gpu.hopper.tickets import Tickets
from pallas_fa.attention.gpu.hopper.tiles import SLAB_COLUMNS, Tile, round_up
from pallas_fa.attention.gpu.key_tiles import (
    PARTS,
    QUERIES,
    Queries,
    Visit,
    Walk,
    is_wide,
    tile_keys,
)
from pallas_fa.attention.problem import Spec

_GRADIENT_STAGES = 2


class Buffers(NamedTuple):
    k: Any
    v: Any
    q: Any
    dout: Any
    gradient: Any  # of the scores
    dq: Any
    statistics: Any
    barriers: Any  # in the interpreter only


class Rings[T](NamedTuple):
    resident: T
    streamed: T
    gradient: T


def half(width: int) -> int:
    """One consumer's share of so many columns; a share does not straddle slabs."""
    return SLAB_COLUMNS // 2 if width <= SLAB_COLUMNS else round_up(-(-width // 2), SLAB_COLUMNS)


def statistic_slots(stage: Any) -> tuple[Any, Any]:
    """Of the LSE in base 2, and of delta. Memory is so short that slot 0 holds the barriers."""
    return 2 * stage + 1, 2 * stage + 2


def _ring_shapes(spec: Spec) -> Rings[sync.RingShape]:
    return Rings(
        sync.RingShape(1, readers=PARTS),
        sync.RingShape(softmax.X.get("bstages", 2 if is_wide(spec) else 3), readers=PARTS, writers=2),
        sync.RingShape(_GRADIENT_STAGES, PARTS, writers=PARTS, writer_warps=launch.WARPGROUP_WARPS),
    )


def scratch(spec: Spec, interpret: bool) -> Buffers:
    shapes, keys = _ring_shapes(spec), tile_keys(spec)
    stages, widths = shapes.streamed.stages, [2 * half(spec.head_dim), 2 * half(spec.head_dim_v)]
    k, v = (tiles.buffer(1, keys, width, spec.dtype) for width in widths)
    q, dout = (tiles.buffer(stages, QUERIES, width, spec.dtype) for width in widths)
    return Buffers(
        k,
        v,
        q,
        dout,
        gradient=tiles.buffer(_GRADIENT_STAGES, keys, QUERIES, spec.dtype),
        dq=sums.staging(PARTS, slabs=1 if is_wide(spec) else 2),
        statistics=columns.buffer(statistic_slots(stages)[0]),
        barriers=sync.barrier_scratch(shapes, PARTS, interpret) if interpret else None,
    )


def open_rings(
    spec: Spec, buffers: Buffers, counter: Any
) -> tuple[Rings[sync.Ring], sync.Turns, Tickets]:
    """Every thread of the block calls it, first of all."""
    shapes = _ring_shapes(spec)
    if launch.interpreted():
        rings, turns = sync.open_barriers(buffers.barriers, shapes, PARTS)
        return Rings(*rings), turns, Tickets(counter, None, None)
    for_tickets = sync.RingShape(1, readers=PARTS, lone_readers=2)
    (*rings, guard), turns = sync.open_barriers(buffers.statistics, [*shapes, for_tickets], PARTS)
    last_word = launch.shared_address(buffers.statistics) + columns.SLOT_BYTES - 4
    return Rings(*rings), turns, Tickets(counter, guard, last_word)


@dataclasses.dataclass(frozen=True)
class Feed:
    """Each public method is one warp's whole work."""

    spec: Spec
    walk: Walk
    saved: tensors.Saved
    buffers: Buffers
    rings: Rings[sync.Ring]

    def resident(self) -> None:
        spec, ring, keys = self.spec, self.rings.resident, tile_keys(self.spec)
        pairs = [(self.saved.k, self.buffers.k), (self.saved.v, self.buffers.v)]
        size = sum(windows.copy_size(keys, tensor.shape[3]) for tensor, _ in pairs)

        def load(visit: Visit) -> None:
            item = visit.item
            place = (item, item.token, item.kv_len, item.head, keys)
            with ring.copying(visit.number, size) as barrier:
                for tensor, buffer in pairs:
                    source = tensors.key_window(tensor, spec.layout_kv, *place)
                    windows.copy_in(source, Tile(buffer, 0, keys, source.width), barrier)

        ring.close(self.walk.run(load)[0])

    def streamed(self) -> None:
        spec, ring = self.spec, self.rings.streamed
        triples = [
            (self.saved.q, spec.layout_q, self.buffers.q),
            (self.saved.dout, spec.layout_out, self.buffers.dout),
        ]
        size = sum(windows.copy_size(QUERIES, tensor.shape[3]) for tensor, _, _ in triples)

        def load(queries: Queries, use: jax.Array) -> None:
            with ring.copying(use, size) as barrier:
                for tensor, layout, buffer in triples:
                    source = tensors.query_window(tensor, layout, *queries)
                    tile = Tile(buffer, ring.stage(use), QUERIES, source.width)
                    windows.copy_in(source, tile, barrier)

        self._stream(load, draws=True)

    def statistics(self) -> None:
        ring = self.rings.streamed
        # An LSE of +inf gives a row that is absent or has no key the weight 0.
        recipes = [(self.saved.lse, softmax.LOG2_E, jnp.inf), (self.saved.delta, 1.0, 0.0)]

        def load(queries: Queries, use: jax.Array) -> None:
            slots = statistic_slots(ring.stage(use))
            with ring.storing(use):
                for slot, (tensor, factor, absent) in zip(slots, recipes, strict=True):
                    source = tensors.statistic_window(tensor, self.spec.layout_q, *queries)
                    columns.stage(source, self.buffers.statistics, slot, factor, absent)

        self._stream(load)

    def _stream(self, load: Callable[[Queries, jax.Array], None], draws: bool = False) -> None:
        def load_steps(visit: Visit) -> None:
            pl.loop(0, visit.steps)(lambda step: load(visit.queries(step), visit.first_use + step))

        self.rings.streamed.close(self.walk.run(load_steps, draws)[1])
