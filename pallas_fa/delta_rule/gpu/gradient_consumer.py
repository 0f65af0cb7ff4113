"""A chunk's gradients, from its first state S, its last one's gradient dS, dout, dv and updates.

Two warpgroups each take half of the key channels. There are two matrices over pairs of tokens: the
first warpgroup makes the scores' gradient, and the second that of the triangular system. A token's
k has a gradient as it reads the state, and one as it writes it. Wherever q or k is multiplied by a
decay, its dot product with that gradient is the gradient of the decay's log.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import gmem, registers, smem
from pallas_fa._gpu.barriers import sync_warpgroup
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, run_ptx
from pallas_fa._gpu.registers import broadcast_rows, downcast, row_index
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu import inverse, levels, matrices, solver, sums, vectors, warp
from pallas_fa.delta_rule.gpu.gradient_work import WIDTH, Gradients, Item
from pallas_fa.delta_rule.gpu.matrices import panel, row_dot, times_rows
from pallas_fa.delta_rule.problem import CHUNK

_RANGE = 64.0  # log2 of a level's largest factor, which leaves room for very small gradients
# A warpgroup's vector slots: two of its own, dot products, and what is summed into g's gradient.
_COLUMN, _DOTS, _ADDED, _SLOTS = 0, 2, 4, 9
BETA_SLOT, G_SLOT = 2 * _SLOTS, 2 * _SLOTS + 1  # shared by both, and loaded with the values

type _Triple = tuple[jax.Array, jax.Array, jax.Array]


class _Totals(NamedTuple):
    """Over a key head's value heads so far, in a warpgroup's channels."""

    dq: jax.Array
    dk: jax.Array
    q_dq: jax.Array  # each token's dot product
    k_dk: jax.Array


@dataclasses.dataclass(frozen=True)
class Consumer:
    results: Gradients[Ref]
    pairs: Ref
    slots: Ref
    barrier: Any  # only the interpreter needs one
    half: jax.Array

    def sync(self) -> None:
        """Both warpgroups. After it, wgmma may read what either has stored."""
        if self.barrier is None:
            run_ptx("fence.proxy.async.shared::cta; bar.sync 8, 256;")
        else:
            plgpu.barrier_arrive(self.barrier)
            plgpu.barrier_wait(self.barrier)

    def own(self, tile: Tile) -> Tile:
        return panel(tile, self.half)

    def read(self, tile: Tile) -> jax.Array:
        return registers.upcast(smem.load_tile(self.own(tile)))

    def slot(self, index: int) -> tuple[Ref, jax.Array]:
        return self.slots, self.half * _SLOTS + index

    def pair_tile(self, index: Index) -> Tile:
        return Tile(self.pairs, index, CHUNK, CHUNK)

    def run(self, item: Item) -> None:
        spec, tiles = item.spec, item.qk_tiles()
        item.pipelines.qk.wait(item.count)
        norms = [registers.full(1.0)] * 2
        if spec.normalize_qk:
            norms = [matrices.inverse_norm(matrices.sum_of_squares(t)) for t in tiles]
        add = self._by_channel if spec.per_channel else self._by_head

        def add_head(member: Index, totals: _Totals) -> _Totals:
            return add(
                dataclasses.replace(item, member=member), norms[0] * spec.scale, norms[1], totals
            )

        totals = _Totals(*[registers.full(0.0, ROWS)] * 2, *[registers.full(0.0)] * 2)
        totals = (
            add_head(0, totals)
            if spec.group == 1
            else lax.fori_loop(0, spec.group, add_head, totals)
        )
        if spec.normalize_qk:
            for n, dot in enumerate(totals[2:]):
                smem.store_rows(*self.slot(_DOTS + n), dot)
            self.sync()
        for n, gradient in enumerate(totals[:2]):
            if spec.normalize_qk:  # which takes away the part along the vector itself
                dot = sum(smem.load_rows(self.slots, at + _DOTS + n) for at in (0, _SLOTS))
                gradient -= times_rows(self.read(tiles[n]), dot * norms[n] * norms[n])
            gmem.store(item.region(self.results[n], True, True), gradient, self.half * ROWS)
        item.pipelines.qk.release(item.count)

    def clear(self, item: Item) -> None:
        """For a chunk of mere padding."""
        zeros, column = registers.full(0.0, ROWS), self.half * ROWS
        for ref in self.results[:2]:
            gmem.store(item.region(ref, of_keys=True, padding=True), zeros, column)

        @pl.loop(0, item.spec.group)
        def _(member: jax.Array) -> None:
            for ref in self.results[2:]:
                region = dataclasses.replace(item, member=member).region(ref, padding=True)
                if region.width > 1:
                    gmem.store(region, zeros, column)
                else:
                    self._store_once(region, registers.full(0.0))

    def _store_once(self, region: Slice, values: jax.Array) -> None:
        """The second warpgroup's value for each token."""
        gmem.store(dataclasses.replace(region, count=region.count * self.half), values)

    def _pairs(self, item: Item) -> jax.Array:
        """This warpgroup's matrix over pairs. The diagonal of the second gives beta's gradient."""
        pairs = wgmma_wait(wgmma(item.value_tile(self.half), item.value_tile(2).T))
        region = item.region(self.results.beta, padding=True)
        beta = vectors.by_row(self.slots, BETA_SLOT)
        dbeta = matrices.diagonal(pairs) / jnp.square(solver.nonzero(beta))
        self._store_once(region, dbeta)
        return pairs

    def _kept(self, item: Item) -> jax.Array:
        """⟨S, dS⟩ for each of this warpgroup's channels: the gradient of the whole decay."""
        item.pipelines.states.wait(item.step)
        state, dstate = map(self.own, item.state_tiles())
        return matrices.diagonal(wgmma_wait(wgmma(state.T, dstate)))

    def _through_states(self, item: Item) -> Callable[[int], jax.Array]:
        """Without their factors: the gradients of (0) q, (1) k as it reads, (2) k as it writes."""
        state, dstate = map(self.own, item.state_tiles())
        return lambda n: wgmma_wait(wgmma(item.value_tile(n), dstate if n == 2 else state))

    def _by_head(
        self, item: Item, q_norm: jax.Array, k_norm: jax.Array, totals: _Totals
    ) -> _Totals:
        q, k = item.qk_tiles()
        item.pipelines.values.wait(item.step)
        shares, total = warp.running_sum(warp.load_vector(self.slots, G_SLOT))
        warp.store_vector(*self.slot(_COLUMN), shares)
        vectors.store(*self.slot(_COLUMN + 1), k_norm)
        pairs = self._pairs(item)
        sync_warpgroup()
        log_decay = vectors.by_row(*self.slot(_COLUMN))
        since_start = jnp.exp2(log_decay)
        earlier, written = (smem.load_vector(*self.slot(_COLUMN + n)) for n in range(2))
        pairs *= jnp.exp2(broadcast_rows(log_decay, pairs) - earlier) * written
        pairs = times_rows(pairs, jnp.where(self.half == 0, q_norm, -k_norm))
        pairs = registers.mask_columns(pairs, None, row_index() + (1 - self.half), 0.0)
        for n, term in enumerate(inverse.in_two_terms(pairs, k.dtype)):
            smem.store_tile(self.pair_tile(2 * n + self.half), term)
        kept, through = self._kept(item), self._through_states(item)
        self.sync()
        # With repeated keys g's gradient is a small sum of the system's, so that needs both terms.
        dscores, dsystem, remainder = map(self.pair_tile, (0, 1, 3))
        write = times_rows(through(2), k_norm * jnp.exp2(total - log_decay))
        to_last_state = row_dot(self.read(k), write) + kept * jnp.exp2(total)
        smem.store_rows(*self.slot(_ADDED + 1), to_last_state)
        writing = wgmma(dsystem.T, self.own(k), wgmma(dscores.T, self.own(q), write))
        writing = wgmma(remainder.T, self.own(k), writing)
        query = totals.dq + times_rows(through(0), q_norm * since_start)
        querying, read = wgmma(dscores, self.own(k), query), through(1)
        item.pipelines.values.release(item.step)
        item.pipelines.states.release(item.step)
        reading = wgmma(dsystem, self.own(k), totals.dk - times_rows(read, k_norm * since_start))
        reading = wgmma(remainder, self.own(k), reading)
        query, read, write = map(wgmma_wait, (querying, reading, writing))
        # A pair adds the same term to its later token and takes it from the earlier one.
        keys = self.read(k)
        q_dq, k_read, k_write = map(row_dot, (self.read(q), keys, keys), (query, read, write))
        dlog_decay = (q_dq - totals.q_dq) + (k_read - totals.k_dk) - k_write
        smem.store_rows(*self.slot(_ADDED), dlog_decay)
        self.sync()

        @pl.when(self.half == 0)
        def _() -> None:
            dg = sums.from_each_row(self.slots, *([n, n + _SLOTS] for n in (_ADDED, _ADDED + 1)))
            dg = jnp.where(row_index() < item.place[2], dg, 0.0)
            gmem.store(item.region(self.results.g, padding=True), dg)

        return _Totals(query, read + write, q_dq, k_read + k_write)

    def _by_channel(
        self, item: Item, q_norm: jax.Array, k_norm: jax.Array, totals: _Totals
    ) -> _Totals:
        (q, k), g, step = item.qk_tiles(), self.own(item.g_tile()), item.step
        dq, dk, _, _ = totals
        item.pipelines.g.wait(step)
        depth = levels.accumulate(g, *self.slot(_COLUMN), _RANGE).astype(jnp.float32)
        vectors.store(*self.slot(_COLUMN + 1), registers.per_row(depth))
        self.sync()  # they share the masked pairs, so both take the levels that either needs
        depth = jnp.maximum(*(vectors.first(self.slots, n + _COLUMN + 1) for n in (0, _SLOTS)))
        kept = self._kept(item)
        smem.store_rows(*self.slot(_ADDED), kept * vectors.by_row(*self.slot(_COLUMN)))
        item.pipelines.values.wait(step)
        through = self._through_states(item)
        write = times_rows(through(2) * levels.to_edges(g)[1], k_norm)
        dk, dlog_decay = dk + write, self.read(k) * write
        sums.store_by_warp(*self.slot(_ADDED + 1), dlog_decay)
        since_start = jnp.exp2(smem.gather_rows(g, row_index()))
        read = times_rows(through(1) * since_start, -k_norm)
        dk, dlog_decay = dk + read, self.read(k) * read - dlog_decay
        query = times_rows(through(0) * since_start, q_norm)
        dq, dlog_decay = dq + query, dlog_decay + self.read(q) * query
        item.pipelines.states.release(step)
        pairs = self.pair_tile(2 + self.half)
        smem.store_tile(pairs, downcast(self._pairs(item), k.dtype))
        # The values' tiles are free now, and hold each level's operands.
        queries, readers, writers = (Tile(item.buffers.values, n, CHUNK, WIDTH) for n in range(3))
        dscores, dsystem = self.pair_tile(0), self.pair_tile(1)

        def add_level(level: levels.Level, totals: _Triple) -> _Triple:
            dq, dk, dlog_decay = totals
            later = level.later(g)
            self.sync()

            def put(tile: Tile, values: jax.Array, factor: jax.Array) -> None:
                smem.store_tile(self.own(tile), downcast(times_rows(values, factor), tile.dtype))

            put(queries, self.read(q) * later, q_norm)
            put(readers, self.read(k) * later, -k_norm)
            put(writers, self.read(k) * matrices.reciprocal(later), k_norm)
            masked = level.mask(registers.upcast(smem.load_tile(pairs)), 1 - self.half)
            smem.store_tile(self.pair_tile(self.half), downcast(masked, k.dtype))
            self.sync()
            # g's gradient takes the rounded operands, so that a pair's two terms cancel exactly.
            query = wgmma_wait(wgmma(dscores, self.own(writers)))
            dq += times_rows(query, q_norm) * later
            dlog_decay += self.read(queries) * query
            read = wgmma_wait(wgmma(dsystem, self.own(writers)))
            dk -= times_rows(read, k_norm) * later
            dlog_decay += self.read(readers) * read
            writing = wgmma(dsystem.T, self.own(readers), wgmma(dscores.T, self.own(queries)))
            write = wgmma_wait(writing)
            dk += times_rows(write, k_norm) * matrices.reciprocal(later)
            return dq, dk, dlog_decay - self.read(writers) * write

        dq, dk, dlog_decay = levels.fold(
            depth.astype(jnp.int32), _RANGE, add_level, (dq, dk, dlog_decay)
        )
        smem.store_float32(g, dlog_decay)
        sync_warpgroup(for_async=True)
        item.pipelines.values.release(step)
        region = item.region(self.results.g, padding=True)
        sums.store_channel_gradients(
            region, self.half * ROWS, item.place[2], g, *self.slot(_ADDED), _SLOTS - _ADDED
        )
        item.pipelines.g.release(step)
        return _Totals(dq, dk, row_dot(self.read(q), dq), row_dot(self.read(k), dk))
