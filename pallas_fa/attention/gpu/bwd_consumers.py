"""The backward kernel's consumer warpgroups.

Scores are computed transposed, (keys, queries), so that probs and dscores are the A operands of
the dV and dK matmuls straight from registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.smem import SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.bias import BiasPipeline, add_to_gradient
from pallas_fa.attention.gpu.block import TransposedBlock
from pallas_fa.attention.gpu.bwd_producer import Buffers, Pipelines, lse_delta_slots
from pallas_fa.attention.gpu.bwd_work import Mainloop, TileLoop
from pallas_fa.attention.gpu.scheduler.backward import BLOCK_M, NUM_CONSUMERS, bwd_block_n, is_wide
from pallas_fa.attention.gpu.score_operands import ListEntry
from pallas_fa.attention.problem import Spec

type _Queries = tuple[tensors.Rows, ListEntry]
type _Totals = tuple[jax.Array, ...]  # dK and dV
_DK, _DV = range(2)


class Gradients(NamedTuple):
    dq_sum: Ref  # float32; None if another kernel computes dQ
    dkdv_sum: Ref | None  # float32 dK and dV side by side, if tiles are split
    dkdv: list[Ref]  # or else the results themselves
    dbias: Ref | None  # from `bias.new_gradient`


@dataclasses.dataclass(frozen=True)
class _Consumer:
    spec: Spec
    loop: TileLoop
    buffers: Buffers
    pipelines: Pipelines[Pipeline]
    ping_pong: PingPong
    bias: BiasPipeline | None
    gradients: Gradients
    consumer: jax.Array

    @property
    def _row(self) -> Index:
        """The first of this consumer's keys in the tile."""
        return 0 if is_wide(self.spec) else self.consumer * ROWS

    @property
    def _undrop(self) -> float:
        """Dropout's scale. Every gradient is summed without it, and delta is divided by it."""
        return 1 / (1 - self.spec.dropout_rate)

    def _start_qk(self, count: jax.Array) -> Pending:
        return self._start_transposed(self.buffers.k, self.buffers.q, self.spec.head_dim, count)

    def _start_dprobs(self, count: jax.Array) -> Pending:
        return self._start_transposed(
            self.buffers.v, self.buffers.dout, self.spec.head_dim_v, count
        )

    def _start_transposed(self, a: Ref, b: Ref, width: int, count: jax.Array) -> Pending:
        depth, stage = round_up(width, WGMMA_K), self.pipelines.q_dout.stage(count)
        keys = Tile(a, 0, ROWS, depth, self._row)
        return wgmma(keys, Tile(b, stage, BLOCK_M, depth).T)

    def _lse_or_delta(self, which: int, count: jax.Array) -> jax.Array:
        slots = lse_delta_slots(self.pipelines.q_dout.stage(count))
        return smem.load_vector(self.buffers.lse_delta, slots[which])

    def _block(self, queries: _Queries) -> TransposedBlock:
        key = queries[0].work.token + self._row
        return TransposedBlock(self.spec, self.loop.operands, *queries, key)

    def _probs(
        self, block: TransposedBlock, capped: jax.Array, lse: jax.Array, count: jax.Array
    ) -> jax.Array:
        added = self.bias.take_transposed(count, self._row) if self.bias else None
        return softmax.score_mod(self.spec).probs(block.scores(capped, added), lse)

    def _accumulate(self, left: jax.Array, b: Ref, total: jax.Array, count: jax.Array) -> Pending:
        right = Tile(b, self.pipelines.q_dout.stage(count), BLOCK_M, total.shape[1])
        return wgmma(left, right, total)

    def _zeros(self, which: int) -> jax.Array:
        width = (self.spec.head_dim, self.spec.head_dim_v)[which]
        return registers.full(0.0, round_up(width, tensors.ALIGNMENT))

    def _store(self, mainloop: Mainloop, which: int, values: jax.Array) -> None:
        work, total, layout = mainloop.work, self.gradients.dkdv_sum, self.spec.layout_kv
        rows = tensors.Rows(work, work.token + self._row, work.kv_span, work.head, ROWS)
        if total is None:
            gmem.store(rows.of_keys(self.gradients.dkdv[which], layout), values)
        else:
            column = total.shape[3] - values.shape[1] if which == _DV else 0
            gmem.atomic_add(rows.of_keys(total, layout), values, column)


class NarrowConsumer(_Consumer):
    """Each has its own keys, and both of their gradients.

    dscores also passes through SMEM into a fifth matmul, for dQ, which is added atomically to a
    float32 buffer in no fixed order.
    """

    @property
    def _with_dq(self) -> bool:
        return self.gradients.dq_sum is not None

    def run(self) -> None:
        self.ping_pong.start(self.consumer)
        _, count = self.loop.run(self._run_tile)
        self.ping_pong.finish(self.consumer)
        if self._with_dq:
            self.pipelines.exchange.producer_tail(count)
            tma.store_wait()

    def _run_tile(self, mainloop: Mainloop) -> None:
        steps, step = mainloop.steps, functools.partial(self._step, mainloop)
        zeros = self._zeros(_DK), self._zeros(_DV)

        def with_dq_a_step_behind() -> _Totals:
            totals = step(jnp.int32(0), zeros)
            totals = lax.fori_loop(1, steps, functools.partial(step, behind=True), totals)
            dq = wgmma_wait(self._start_dq(mainloop.first_count + steps - 1))
            self._add_to_dq(mainloop, steps - 1, dq)
            return totals

        self.pipelines.kv.wait(mainloop.number)
        if self._with_dq:
            dk, dv = lax.cond(steps > 0, with_dq_a_step_behind, lambda: zeros)
        else:
            dk, dv = lax.fori_loop(0, steps, step, zeros)
        self.pipelines.kv.release(mainloop.number)
        self._store(mainloop, _DK, dk * (self.spec.scale * self._undrop))
        dv = dv * self._undrop if self.spec.dropout_rate else dv
        self._store(mainloop, _DV, dv)

    def _step(
        self, mainloop: Mainloop, index: jax.Array, totals: _Totals, behind: bool = False
    ) -> _Totals:
        """Adds a block of queries to dK and dV; if `behind`, also the block before it to dQ.

        dQ needs both consumers' dscores. One step behind, neither has to wait for the other.
        """
        buffers, count = self.buffers, mainloop.first_count + index
        probs, dscores = self._probs_and_dscores(mainloop.queries(index), count)
        if self._with_dq:
            pipeline = self.pipelines.exchange
            with pipeline.producer_store(count):
                tile = Tile(buffers.exchange, pipeline.stage(count), ROWS, BLOCK_M, self._row)
                smem.store_tile(tile, dscores)
        with self.ping_pong.turn(self.consumer):
            if behind:
                dq = self._start_dq(count - 1)
            dv = self._accumulate(probs, buffers.dout, totals[1], count)
            dk = self._accumulate(dscores, buffers.q, totals[0], count)
        if behind:
            self._add_to_dq(mainloop, index - 1, wgmma_wait(dq, pending=2))
        totals = wgmma_wait(dk), wgmma_wait(dv)
        self.pipelines.q_dout.release(count)
        return totals

    def _probs_and_dscores(self, queries: _Queries, count: jax.Array) -> tuple[jax.Array, ...]:
        """The probs after dropout, and the gradient for q k^T."""
        spec, pipeline = self.spec, self.pipelines.q_dout
        pipeline.wait(count)
        with self.ping_pong.turn(self.consumer):
            qk, pending = self._start_qk(count), self._start_dprobs(count)
        block, lse = self._block(queries), self._lse_or_delta(0, count)
        capped = softmax.softcap(spec, wgmma_wait(qk, pending=1))
        probs = self._probs(block, capped, lse, count)
        pipeline.scheduling_fence(count)  # or the wait for `dprobs` would precede the probs
        delta, drop = self._lse_or_delta(1, count), block.dropout()
        if self.gradients.dbias is None:
            factor = softmax.score_mod(spec).softcap_bwd(capped, probs)
            dscores = factor * (drop(wgmma_wait(pending)) - delta)
        else:
            dscores = probs * (drop(wgmma_wait(pending)) - delta)
            add_to_gradient(spec, self.gradients.dbias, block.queries, block.key, dscores, True)
            dscores = softmax.score_mod(spec).softcap_bwd(capped, dscores)
        return registers.downcast(drop(probs), spec.dtype), registers.downcast(dscores, spec.dtype)

    def _start_dq(self, count: jax.Array) -> Pending:
        """This consumer's half of the columns, over all of the tile's keys."""
        pipeline, buffers, keys = self.pipelines.exchange, self.buffers, bwd_block_n(self.spec)
        width = round_up(self.spec.head_dim, SWIZZLE_COLUMNS) // NUM_CONSUMERS
        pipeline.wait(count)
        dscores = Tile(buffers.exchange, pipeline.stage(count), keys, BLOCK_M)
        return wgmma(dscores.T, Tile(buffers.k, 0, keys, width, 0, self.consumer * width))

    def _add_to_dq(self, mainloop: Mainloop, index: jax.Array, dq: jax.Array) -> None:
        self.pipelines.exchange.release(mainloop.first_count + index)
        region = mainloop.queries(index)[0].of_queries(self.gradients.dq_sum, self.spec.layout_q)
        tma.reduce_add(region, dq, self.consumer * dq.shape[1], self.buffers.dq)


class WideConsumer(_Consumer):
    """Both have the same keys. One computes dV, and passes its probs to the other, for dK."""

    def run(self) -> None:
        def for_values() -> None:
            self.pipelines.exchange.producer_tail(self._run(self._value_step, _DV, self._undrop))

        def for_keys() -> None:
            self._run(self._key_step, _DK, self.spec.scale * self._undrop)

        lax.cond(self.consumer == 0, for_values, for_keys)

    def _run(self, add_block: Callable[..., jax.Array], which: int, factor: float) -> jax.Array:
        """Returns the number of steps."""
        pipelines = self.pipelines

        def run_tile(mainloop: Mainloop) -> None:
            def step(index: jax.Array, total: jax.Array) -> jax.Array:
                count = mainloop.first_count + index
                pipelines.q_dout.wait(count)
                total = add_block(mainloop.queries(index), count, total)
                pipelines.q_dout.release(count)
                return total

            pipelines.kv.wait(mainloop.number)
            total = lax.fori_loop(0, mainloop.steps, step, self._zeros(which))
            pipelines.kv.release(mainloop.number)
            self._store(mainloop, which, total * factor)

        return self.loop.run(run_tile)[1]

    def _value_step(self, queries: _Queries, count: jax.Array, dv: jax.Array) -> jax.Array:
        spec, buffers, pipeline = self.spec, self.buffers, self.pipelines.exchange
        qk, block, lse = self._start_qk(count), self._block(queries), self._lse_or_delta(0, count)
        capped = softmax.softcap(spec, wgmma_wait(qk))
        probs = self._probs(block, capped, lse, count)
        kept = registers.downcast(block.dropout()(probs), spec.dtype)
        pending = self._accumulate(kept, buffers.dout, dv, count)
        with pipeline.producer_store(count):
            stage = pipeline.stage(count)
            factor = softmax.score_mod(spec).softcap_bwd(capped, probs)
            smem.store_accumulator(buffers.exchange, stage, factor)
        return wgmma_wait(pending)

    def _key_step(self, queries: _Queries, count: jax.Array, dk: jax.Array) -> jax.Array:
        buffers, pipeline = self.buffers, self.pipelines.exchange
        dprobs, delta = self._start_dprobs(count), self._lse_or_delta(1, count)
        difference = self._block(queries).dropout()(wgmma_wait(dprobs)) - delta
        pipeline.wait(count)
        factor = smem.load_accumulator(buffers.exchange, pipeline.stage(count))
        dscores = registers.downcast(factor * difference, self.spec.dtype)
        pending = self._accumulate(dscores, buffers.q, dk, count)
        pipeline.release(count)
        return wgmma_wait(pending)
