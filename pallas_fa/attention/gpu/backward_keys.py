"""The backward kernel whose tiles are keys: K and V stay resident while Q and dO stream past.

Scores are computed transposed, so that the weights and their gradient feed the dV and dK products
from registers. The gradient also passes through shared memory into a fifth product, for dQ, which
is added atomically to a float32 buffer in no fixed order. `deterministic` leaves that product out.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa.attention import work
from pallas_fa.attention.gpu import backward_feed, key_tiles, softmax, tensors
from pallas_fa.attention.gpu.backward_feed import Buffers, Feed, half, statistic_slots
from pallas_fa.attention.gpu.hiding import hide_queries, pack_mask
from pallas_fa.attention.gpu.hopper import (
    columns,
    launch,
    registers,
    sums,
    sync,
    tickets,
    tiles,
    windows,
)
from pallas_fa.attention.gpu.hopper.launch import ROWS
from pallas_fa.attention.gpu.hopper.tiles import Tile, round_up
from pallas_fa.attention.gpu.key_tiles import PARTS, QUERIES, Queries, Visit, is_wide, tile_keys
from pallas_fa.attention.problem import Operands, Spec

type _Totals = tuple[jax.Array, ...]  # a consumer's share of dK and of dV


class _Gradients(NamedTuple):
    dq_sum: Any  # None if `spec.deterministic`
    dk: Any
    dv: Any


def key_major_gradients(
    spec: Spec, saved: tensors.Saved, operands: Operands, interpret: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (None if `spec.deterministic`), dk and dv."""
    # The interpreter has no atomics, so there one core does all the work.
    cores, sequences = 1 if interpret else work.default_cores(), operands.sequences
    mask = None if operands.mask is None else operands.mask.swapaxes(2, 3)
    sum_shape = (*saved.q.shape[:3], round_up(spec.head_dim, sums.SLAB_COLUMNS))
    dq_sum = None if spec.deterministic else jax.new_ref(jnp.zeros(sum_shape, jnp.float32))

    def body(table: Any, counter: Any, saved: Any, mask: Any, *rest: Any) -> None:
        gradients, buffers = _Gradients(*rest[:-1]), rest[-1]
        rings, turns = backward_feed.open_rings(buffers)
        drawn = tickets.Tickets(counter, rings.ticket)
        walk = key_tiles.Walk(spec, table, key_tiles.is_paired(spec, sequences), drawn)
        feed = Feed(spec, walk, saved, buffers, rings)
        launch.run_roles(
            PARTS,
            lambda part: _Consumer(spec, feed, turns, mask, gradients, part).run(),
            [feed.resident, feed.streamed, feed.statistics],
            loader_registers=24,
        )

    table = jnp.asarray(key_tiles.table(spec, sequences, cores))
    dk, dv = launch.kernel(
        body,
        "flash_attention_backward",
        interpret,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)],
        scratch_types=(backward_feed.scratch(spec, interpret),),
        grid=(cores,),
        grid_names=("core",),
        num_threads=PARTS + 1,
        thread_name="warpgroup",
    )(table, tickets.counter(), saved, pack_mask(mask, spec.extent_q, QUERIES), dq_sum)
    if dq_sum is None:
        return None, dk, dv
    return sums.lane_order((jax.freeze(dq_sum) * spec.scale).astype(spec.dtype)), dk, dv


@dataclasses.dataclass(frozen=True)
class _Consumer:
    spec: Spec
    feed: Feed
    turns: sync.Turns
    mask: Any
    gradients: _Gradients
    part: jax.Array

    @property
    def _buffers(self) -> Buffers:
        return self.feed.buffers

    @property
    def _row(self) -> Any:
        """The first of this consumer's keys in the tile."""
        return 0 if is_wide(self.spec) else self.part * ROWS

    @property
    def _shares(self) -> list[tuple[int, Any]]:
        """The number of this consumer's columns, and the first, in dK and in dV."""
        widths = [ref.shape[3] for ref in self.gradients[1:]]
        return [(half(w), self.part * half(w)) if is_wide(self.spec) else (w, 0) for w in widths]

    def run(self) -> None:
        self.turns.start(self.part)
        _, uses = self.feed.walk.run(self._run_tile)
        self.turns.finish(self.part)
        if not self.spec.deterministic:
            self.feed.rings.gradient.close(uses)
            sums.finish()

    def _run_tile(self, visit: Visit) -> None:
        spec, item, steps = self.spec, visit.item, visit.steps
        zeros = tuple(registers.filled(0.0, width) for width, _ in self._shares)
        step = functools.partial(self._step, visit)

        def with_dq_a_step_behind() -> _Totals:
            totals = step(jnp.int32(0), zeros)
            totals = lax.fori_loop(1, steps, functools.partial(step, behind=True), totals)
            dq = tiles.result(self._start_dq(visit.first_use + steps - 1))
            self._add_to_dq(visit, steps - 1, dq)
            return totals

        self.feed.rings.resident.wait(visit.number)
        if spec.deterministic or is_wide(spec):
            dk, dv = lax.fori_loop(0, steps, step, zeros)
        else:
            dk, dv = lax.cond(steps > 0, with_dq_a_step_behind, lambda: zeros)
        self.feed.rings.resident.release(visit.number)
        place = (item, item.token + self._row, item.kv_span, item.head, ROWS)
        results = zip(self.gradients[1:], (dk * spec.scale, dv), self._shares, strict=True)
        for ref, values, (_, column) in results:
            windows.store(tensors.key_window(ref, spec.layout_kv, *place), values, column)

    def _step(
        self, visit: Visit, index: jax.Array, totals: _Totals, behind: bool = False
    ) -> _Totals:
        """Adds a block of queries to dK and dV; if `behind`, also the block before it to dQ.

        dQ needs both consumers' gradients. A step behind, neither has to wait for the other.
        """
        spec, ring, use = self.spec, self.feed.rings.streamed, visit.first_use + index
        weights, gradient = self._weights_and_gradient(visit.queries(index), use)
        if not spec.deterministic:
            self._share_gradient(use, gradient)

        def add(which: int, left: jax.Array, streamed: Any) -> tiles.Pending:
            width, column = self._shares[which]
            right = Tile(streamed, ring.stage(use), QUERIES, width, 0, column)
            return tiles.multiply(left, right, totals[which])

        with self.turns.turn(self.part):
            if behind:
                dq = self._start_dq(use - 1)
            dv, dk = add(1, weights, self._buffers.dout), add(0, gradient, self._buffers.q)
        if behind:
            self._add_to_dq(visit, index - 1, tiles.result(dq, later=2))
        totals = tiles.result(dk), tiles.result(dv)
        ring.release(use)
        if is_wide(spec) and not spec.deterministic:  # only now are there registers for it
            self._add_to_dq(visit, index, tiles.result(self._start_dq(use)))
        return totals

    def _weights_and_gradient(self, queries: Queries, use: jax.Array) -> tuple[jax.Array, ...]:
        spec, buffers, ring, item = self.spec, self._buffers, self.feed.rings.streamed, queries.item
        stage = ring.stage(use)
        lse_slot, delta_slot = statistic_slots(stage)

        def against(resident: Any, streamed: Any, width: int) -> tiles.Pending:
            depth = round_up(width, tiles.DEPTH_STEP)
            keys = Tile(resident, 0, ROWS, depth, self._row)
            return tiles.multiply(keys, Tile(streamed, stage, QUERIES, depth).T)

        ring.wait(use)
        with self.turns.turn(self.part):
            products = against(buffers.k, buffers.q, spec.head_dim)
            dweights = against(buffers.v, buffers.dout, spec.head_dim_v)
        lse = columns.read(buffers.statistics, lse_slot)
        scores = softmax.shape_scores(spec, tiles.result(products, later=1))
        place = (item.token + self._row, queries.head, queries.token)
        visible = hide_queries(spec, self.mask, item, *place, scores)
        weights = jnp.exp2(visible * softmax.gain(spec) - lse)
        ring.hold_back(use)  # or the wait for `dweights` would precede the weights
        delta = columns.read(buffers.statistics, delta_slot)
        gradient = softmax.score_gradient(spec, scores, weights, tiles.result(dweights), delta)
        return tiles.narrow(weights, spec.dtype), tiles.narrow(gradient, spec.dtype)

    def _share_gradient(self, use: jax.Array, gradient: jax.Array) -> None:
        ring = self.feed.rings.gradient
        tile = Tile(self._buffers.gradient, ring.stage(use), ROWS, QUERIES, self._row)
        store = functools.partial(tiles.store_tile, tile, gradient)
        with ring.storing(use):
            if is_wide(self.spec):  # both consumers hold the same gradient
                lax.cond(self.part == 0, store, lambda: None)
            else:
                store()

    def _start_dq(self, use: jax.Array) -> tiles.Pending:
        """This consumer's half of the columns, over all of the tile's keys."""
        ring, keys, width = self.feed.rings.gradient, tile_keys(self.spec), half(self.spec.head_dim)
        ring.wait(use)
        gradient = Tile(self._buffers.gradient, ring.stage(use), keys, QUERIES)
        k = Tile(self._buffers.k, 0, keys, width, 0, self.part * width)
        return tiles.multiply(gradient.T, k)

    def _add_to_dq(self, visit: Visit, index: jax.Array, dq: jax.Array) -> None:
        self.feed.rings.gradient.release(visit.first_use + index)
        queries = visit.queries(index)
        window = tensors.query_window(self.gradients.dq_sum, self.spec.layout_q, *queries)
        sums.add(window, dq, self.part * dq.shape[1], self._buffers.dq)
