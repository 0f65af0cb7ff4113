"""The warpgroups that compute a tile of keys' gradients.

Scores are computed transposed, so that the weights and their gradient feed the dV and dK products
from registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import barriers as sync
from pallas_fa._gpu import columns, handover, registers
from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import smem as tiles
from pallas_fa._gpu import tma as sums
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.smem import SLAB_COLUMNS, Tile, round_up
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.bwd_producer import Feed, statistic_slots
from pallas_fa.attention.gpu.bwd_tile_loop import Queries, Visit
from pallas_fa.attention.gpu.mask import hide_queries
from pallas_fa.attention.gpu.scheduler.backward import PARTS, QUERIES, is_wide, tile_keys
from pallas_fa.attention.problem import Spec

type _Totals = tuple[jax.Array, ...]  # dK and dV


class Gradients(NamedTuple):
    dq_sum: Any  # None if another kernel computes dQ
    dk: Any  # these two are float32 sums if tiles are cut
    dv: Any


@dataclasses.dataclass(frozen=True)
class _Consumer:
    spec: Spec
    feed: Feed
    turns: sync.Turns
    mask: Any
    gradients: Gradients
    part: jax.Array

    @property
    def _row(self) -> Any:
        """The first of this consumer's keys in the tile."""
        return 0 if is_wide(self.spec) else self.part * ROWS

    def _start_scores(self, use: jax.Array) -> tiles.Pending:
        buffers = self.feed.buffers
        return self._against(buffers.k, buffers.q, self.spec.head_dim, use)

    def _start_dweights(self, use: jax.Array) -> tiles.Pending:
        buffers = self.feed.buffers
        return self._against(buffers.v, buffers.dout, self.spec.head_dim_v, use)

    def _against(self, resident: Any, streamed: Any, width: int, use: jax.Array) -> tiles.Pending:
        depth, stage = round_up(width, tiles.DEPTH_STEP), self.feed.rings.streamed.stage(use)
        keys = Tile(resident, 0, ROWS, depth, self._row)
        return tiles.multiply(keys, Tile(streamed, stage, QUERIES, depth).T)

    def _statistic(self, which: int, use: jax.Array) -> jax.Array:
        slots = statistic_slots(self.feed.rings.streamed.stage(use))
        return columns.read(self.feed.buffers.statistics, slots[which])

    def _weights(self, queries: Queries, scores: jax.Array, lse: jax.Array) -> jax.Array:
        place = (queries.item.token + self._row, queries.head, queries.token)
        visible = hide_queries(self.spec, self.mask, queries.item, *place, scores)
        return jnp.exp2(visible * softmax.gain(self.spec) - lse)

    def _start_sum(
        self, left: jax.Array, streamed: Any, total: jax.Array, use: jax.Array
    ) -> tiles.Pending:
        right = Tile(streamed, self.feed.rings.streamed.stage(use), QUERIES, total.shape[1])
        return tiles.multiply(left, right, total)

    def _store(self, visit: Visit, ref: Any, values: jax.Array) -> None:
        item = visit.item
        place = (item, item.token + self._row, item.kv_span, item.head, ROWS)
        put = windows.add if ref.dtype == jnp.float32 else windows.store
        put(tensors.key_window(ref, self.spec.layout_kv, *place), values)


class NarrowConsumer(_Consumer):
    """Each has its own keys, and both of their gradients.

    The scores' gradient also passes through shared memory into a fifth product, for dQ, which is
    added atomically to a float32 buffer in no fixed order.
    """

    @property
    def _with_dq(self) -> bool:
        return self.gradients.dq_sum is not None

    def run(self) -> None:
        self.turns.start(self.part)
        _, uses = self.feed.walk.run(self._run_tile)
        self.turns.finish(self.part)
        if self._with_dq:
            self.feed.rings.shared.close(uses)
            sums.finish()

    def _run_tile(self, visit: Visit) -> None:
        steps, step = visit.steps, functools.partial(self._step, visit)
        zeros = tuple(registers.filled(0.0, ref.shape[3]) for ref in self.gradients[1:])

        def with_dq_a_step_behind() -> _Totals:
            totals = step(jnp.int32(0), zeros)
            totals = lax.fori_loop(1, steps, functools.partial(step, behind=True), totals)
            dq = tiles.result(self._start_dq(visit.first_use + steps - 1))
            self._add_to_dq(visit, steps - 1, dq)
            return totals

        self.feed.rings.resident.wait(visit.number)
        if self._with_dq:
            dk, dv = lax.cond(steps > 0, with_dq_a_step_behind, lambda: zeros)
        else:
            dk, dv = lax.fori_loop(0, steps, step, zeros)
        self.feed.rings.resident.release(visit.number)
        self._store(visit, self.gradients.dk, dk * self.spec.scale)
        self._store(visit, self.gradients.dv, dv)

    def _step(
        self, visit: Visit, index: jax.Array, totals: _Totals, behind: bool = False
    ) -> _Totals:
        """Adds a block of queries to dK and dV; if `behind`, also the block before it to dQ.

        dQ needs both consumers' gradients. A step behind, neither has to wait for the other.
        """
        buffers, use = self.feed.buffers, visit.first_use + index
        weights, gradient = self._weights_and_gradient(visit.queries(index), use)
        if self._with_dq:
            ring = self.feed.rings.shared
            with ring.storing(use):
                tile = Tile(buffers.shared, ring.stage(use), ROWS, QUERIES, self._row)
                tiles.store_tile(tile, gradient)
        with self.turns.turn(self.part):
            if behind:
                dq = self._start_dq(use - 1)
            dv = self._start_sum(weights, buffers.dout, totals[1], use)
            dk = self._start_sum(gradient, buffers.q, totals[0], use)
        if behind:
            self._add_to_dq(visit, index - 1, tiles.result(dq, later=2))
        totals = tiles.result(dk), tiles.result(dv)
        self.feed.rings.streamed.release(use)
        return totals

    def _weights_and_gradient(self, queries: Queries, use: jax.Array) -> tuple[jax.Array, ...]:
        spec, ring = self.spec, self.feed.rings.streamed
        ring.wait(use)
        with self.turns.turn(self.part):
            products, dweights = self._start_scores(use), self._start_dweights(use)
        lse = self._statistic(0, use)
        scores = softmax.shape_scores(spec, tiles.result(products, later=1))
        weights = self._weights(queries, scores, lse)
        ring.hold_back(use)  # or the wait for `dweights` would precede the weights
        delta = self._statistic(1, use)
        gradient = softmax.slopes(spec, scores, weights) * (tiles.result(dweights) - delta)
        return tiles.narrow(weights, spec.dtype), tiles.narrow(gradient, spec.dtype)

    def _start_dq(self, use: jax.Array) -> tiles.Pending:
        """This consumer's half of the columns, over all of the tile's keys."""
        ring, buffers, keys = self.feed.rings.shared, self.feed.buffers, tile_keys(self.spec)
        width = round_up(self.spec.head_dim, SLAB_COLUMNS) // PARTS
        ring.wait(use)
        gradient = Tile(buffers.shared, ring.stage(use), keys, QUERIES)
        return tiles.multiply(gradient.T, Tile(buffers.k, 0, keys, width, 0, self.part * width))

    def _add_to_dq(self, visit: Visit, index: jax.Array, dq: jax.Array) -> None:
        self.feed.rings.shared.release(visit.first_use + index)
        queries = visit.queries(index)
        window = tensors.query_window(self.gradients.dq_sum, self.spec.layout_q, *queries)
        sums.add(window, dq, self.part * dq.shape[1], self.feed.buffers.dq)


class WideConsumer(_Consumer):
    """Both have the same keys. One computes dV, and hands its weights to the other, for dK."""

    def run(self) -> None:
        def for_values() -> None:
            self.feed.rings.shared.close(self._run(self._value_step, self.gradients.dv, 1.0))

        def for_keys() -> None:
            self._run(self._key_step, self.gradients.dk, self.spec.scale)

        lax.cond(self.part == 0, for_values, for_keys)

    def _run(self, add_block: Callable[..., jax.Array], ref: Any, factor: float) -> jax.Array:
        """Returns the number of steps."""
        rings = self.feed.rings

        def run_tile(visit: Visit) -> None:
            def step(index: jax.Array, total: jax.Array) -> jax.Array:
                use = visit.first_use + index
                rings.streamed.wait(use)
                total = add_block(visit.queries(index), use, total)
                rings.streamed.release(use)
                return total

            rings.resident.wait(visit.number)
            total = lax.fori_loop(0, visit.steps, step, registers.filled(0.0, ref.shape[3]))
            rings.resident.release(visit.number)
            self._store(visit, ref, total * factor)

        return self.feed.walk.run(run_tile)[1]

    def _value_step(self, queries: Queries, use: jax.Array, dv: jax.Array) -> jax.Array:
        spec, buffers, ring = self.spec, self.feed.buffers, self.feed.rings.shared
        products, lse = self._start_scores(use), self._statistic(0, use)
        scores = softmax.shape_scores(spec, tiles.result(products))
        weights = self._weights(queries, scores, lse)
        pending = self._start_sum(tiles.narrow(weights, spec.dtype), buffers.dout, dv, use)
        with ring.storing(use):
            handover.put(buffers.shared, ring.stage(use), softmax.slopes(spec, scores, weights))
        return tiles.result(pending)

    def _key_step(self, _: Queries, use: jax.Array, dk: jax.Array) -> jax.Array:
        buffers, ring = self.feed.buffers, self.feed.rings.shared
        dweights, delta = self._start_dweights(use), self._statistic(1, use)
        difference = tiles.result(dweights) - delta
        ring.wait(use)
        slopes = handover.take(buffers.shared, ring.stage(use))
        gradient = tiles.narrow(slopes * difference, self.spec.dtype)
        pending = self._start_sum(gradient, buffers.q, dk, use)
        ring.release(use)
        return tiles.result(pending)
