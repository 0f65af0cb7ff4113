"""The shared memory of the backward kernel whose tiles are keys, and the warps that fill it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu import barriers as sync
from pallas_fa._gpu import columns, handover, launch
from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import smem as tiles
from pallas_fa._gpu import tma as sums
from pallas_fa._gpu.smem import Tile
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.bwd_tile_loop import Queries, Visit, Walk
from pallas_fa.attention.gpu.scheduler.backward import PARTS, QUERIES, is_wide, tile_keys
from pallas_fa.attention.problem import Spec

_STAGES = 2


class Buffers(NamedTuple):
    k: Any
    v: Any
    q: Any
    dout: Any
    shared: Any  # between the consumers: the scores' gradient, or with wide heads their weights
    dq: Any
    statistics: Any
    barriers: Any


class Rings[T](NamedTuple):
    resident: T
    streamed: T
    shared: T
    ticket: T


def statistic_slots(stage: Any) -> tuple[Any, Any]:
    """Of the LSE in base 2, and of delta."""
    return 2 * stage, 2 * stage + 1


def _ring_shapes(spec: Spec) -> Rings[sync.RingShape]:
    sharers = 1 if is_wide(spec) else PARTS
    return Rings(
        sync.RingShape(1, readers=PARTS),
        sync.RingShape(_streamed_stages(spec), readers=PARTS, writers=2),
        sync.RingShape(_STAGES, sharers, writers=sharers, writer_warps=launch.WARPGROUP_WARPS),
        sync.RingShape(1, readers=PARTS, lone_readers=2),
    )


def _streamed_stages(spec: Spec) -> int:
    if not is_wide(spec):
        return _STAGES
    pair = sum(windows.copy_size(QUERIES, width) for width in (spec.head_dim, spec.head_dim_v))
    room = tensors.SHARED_BYTES - _STAGES * handover.BYTES - pair
    return min(room // (pair + 2 * columns.SLOT_BYTES), 3)


def scratch(spec: Spec, interpret: bool) -> Buffers:
    keys, shapes = tile_keys(spec), _ring_shapes(spec)
    widths, stages = (spec.head_dim, spec.head_dim_v), shapes.streamed.stages
    k, v = (tiles.buffer(1, keys, width, spec.dtype) for width in widths)
    q, dout = (tiles.buffer(stages, QUERIES, width, spec.dtype) for width in widths)
    if is_wide(spec):
        shared, dq = handover.buffer(_STAGES), None
    else:
        shared, dq = tiles.buffer(_STAGES, keys, QUERIES, spec.dtype), sums.staging(PARTS, slabs=2)
    barriers = sync.barrier_scratch(shapes, PARTS, interpret)
    return Buffers(k, v, q, dout, shared, dq, columns.buffer(2 * stages), barriers)


def open_rings(spec: Spec, buffers: Buffers) -> tuple[Rings[sync.Ring], sync.Turns]:
    """Every thread of the block calls it, first of all."""
    rings, turns = sync.open_barriers(buffers.barriers, _ring_shapes(spec), PARTS)
    return Rings(*rings), turns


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
