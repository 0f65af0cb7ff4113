"""The forward kernel of multi-head latent attention (MLA), whose cache is both K and V.

A (64, 512) float32 output fills two warpgroups' registers, so the work is split by kind. One
warpgroup does the QK matmul and the softmax, and passes the probs through SMEM to two others, which
each do half of the PV matmul's columns. The first holds most of Q in its registers, which leaves
SMEM to the cache. Where a tile has 128 rows, two thread blocks take 64 each and share the cache by
multicast.

It also runs attention with a head dim over 256, where V has a pipeline of its own.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import all_to_all, gmem, registers, row_widen, smem, thread_block
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape, fence_for_async
from pallas_fa._gpu.launch import ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS, divide
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.attention.gpu import cache, softmax, tensors
from pallas_fa.attention.gpu.block import Block
from pallas_fa.attention.gpu.epilogue import Results, read_sinks, store_result
from pallas_fa.attention.gpu.key_lists import BLOCK_KEYS
from pallas_fa.attention.gpu.latent_gather import Gatherer
from pallas_fa.attention.gpu.latent_producer import (
    LATENT_DIM,
    PART_COLUMNS,
    PARTS,
    ROPE_DIM,
    Inputs,
    Pipelines,
    ThreadBlock,
)
from pallas_fa.attention.gpu.planned import Planned
from pallas_fa.attention.gpu.producer import Producer, by_warpgroup, query_rows, stop_block
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile, read_work_tile
from pallas_fa.attention.gpu.scheduler.tiling import dequantises_kv
from pallas_fa.attention.gpu.score_operands import ListEntry
from pallas_fa.attention.problem import Operands, Qkv, Spec

_PV_WARPGROUPS, _ROPE_STAGES = 2, 2
_RESCALE_SLOT, _FACTOR_SLOT, *_LSE_SLOTS = range(4)
_PROBS_AFTER_PART = 1  # of the next block's QK matmul


class _Budget(NamedTuple):
    registers: tuple[int, int, int]  # of the QK warpgroup, a PV warpgroup and the producer
    # So many parts of Q go to registers, through the pipeline. The others stay in SMEM, followed
    # by the rotary part.
    held_parts: int
    stages: int
    # Whether half of a block's PV matmul starts at once, and not after the next QK matmul. It is
    # then not hidden under a softmax, but frees its stages sooner.
    eager_pv: bool = False
    slots: int = 0  # where gathered 8-bit rows land


_BY_TMA, _CONVERTING = _Budget((168, 160, 24), 3, 10), _Budget((80, 160, 112), 0, 8)
_IN_CLUSTER = _BY_TMA._replace(stages=11)  # alone, HBM delivers more with less in flight
_WITH_V = _BY_TMA._replace(stages=6)  # and as many for V
_CONVERTING_WITH_V = _CONVERTING._replace(stages=4)
_GATHERING = _Budget((160, 160, 32), 3, 11)
_WIDENING = _Budget((128, 160, 64), 2, 8, eager_pv=True, slots=3)


def latent_fwd(
    spec: Spec, plan: Plan | None, qkv: Qkv, operands: Operands, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    q, kv, v = qkv
    planned, q_rope, k_rope = Planned.of(spec, plan, operands, interpret), None, None
    if operands.q_rope is not None and operands.k_rope is not None:
        q_rope = tensors.for_kernel(operands.q_rope, spec.layout_q)
        k_rope = cache.with_scale(spec, operands.k_rope, operands.k_rope_scale)
    inputs = Inputs(
        tensors.for_kernel(q, spec.layout_q),
        q_rope,
        cache.with_scale(spec, kv, operands.k_scale),
        k_rope,
        operands.block_table,
        planned.scores,
        operands.sinks,
        v=None if spec.latent else cache.with_scale(spec, v, operands.v_scale),
    )
    return launch(planned, inputs)


def _loads(planned: Planned, inputs: Inputs[jax.Array]) -> tuple[_Budget, list[PipelineShape]]:
    """With the pipelines of the latent cache, the rotary cache and Q."""
    spec, cluster, by_tma = planned.spec, planned.plan.tiling.cluster, PipelineShape(1, 1)
    by_copies = by_tma._replace(producer_warps=0, async_threads=WARPGROUP_THREADS)
    if inputs.lists is not None:
        return _GATHERING if inputs.kv.values.dtype == spec.dtype else _WIDENING, [by_copies] * 3
    if dequantises_kv(spec) or (inputs.k_rope and inputs.k_rope.values.dtype != spec.dtype):
        budget = _CONVERTING if inputs.v is None else _CONVERTING_WITH_V
        return budget, [*[by_warpgroup(spec, by_tma)] * 2, by_tma]
    shared = by_tma._replace(multicast=cluster)
    budget = _WITH_V if inputs.v is not None else _IN_CLUSTER if cluster > 1 else _BY_TMA
    return budget, [shared, shared, by_tma]


def launch(
    planned: Planned, inputs: Inputs[jax.Array], splits: int = 1
) -> tuple[jax.Array, jax.Array | None]:
    """With `splits`, the plan is for clusters of so many thread blocks, and has one tile each."""
    spec, tiling, (budget, (kv, k_rope, q)) = (
        planned.spec,
        planned.plan.tiling,
        _loads(planned, inputs),
    )
    to_pv = PipelineShape(1, _PV_WARPGROUPS, producer_warps=WARPGROUP_WARPS)
    loads = kv._replace(stages=budget.stages), k_rope._replace(stages=_ROPE_STAGES), q
    used = to_pv._replace(consumers=1 + _PV_WARPGROUPS) if inputs.lists else None
    shapes, names = jax.tree.flatten(
        Pipelines(*loads, to_pv, to_pv, to_pv, loads[0] if inputs.v else None, used),
        is_leaf=lambda x: isinstance(x, PipelineShape),
    )
    q_columns = LATENT_DIM - budget.held_parts * PART_COLUMNS + (spec.rope_dim or 0)
    parts = smem.tile_buffer(budget.stages, BLOCK_KEYS, PART_COLUMNS, spec.dtype)
    buffers = [
        parts,
        None if inputs.v is None else parts,
        smem.tile_buffer(_ROPE_STAGES, BLOCK_KEYS, ROPE_DIM, spec.dtype) if spec.rope_dim else None,
        smem.tile_buffer(1, ROWS, q_columns, spec.dtype),
        row_widen.landing_buffer(budget.slots, inputs.kv.values.dtype) if budget.slots else None,
        row_widen.scale_buffer(2) if budget.slots else None,
        thread_block.vector(1) if inputs.lists and planned.interpret else None,
        smem.tile_buffer(1, ROWS, BLOCK_KEYS, spec.dtype),
        smem.vector_buffer(_LSE_SLOTS[-1] + 1),
    ]

    def roles(
        work_tiles: Ref,
        inputs: Inputs[Ref],
        results: Results[Ref],
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        sm, (*loaded, probs, vectors) = lax.axis_index("sm"), buffers
        producer = Producer(spec, tiling, work_tiles, sm, inputs.scores, inputs.block_table)
        named = jax.tree.unflatten(names, pipelines)
        shared = ThreadBlock(producer, inputs, budget.held_parts, splits, named, *loaded)
        own = _Consumers(
            shared, results, budget.eager_pv, Tile(probs, 0, ROWS, BLOCK_KEYS), vectors
        )
        load = on_warps(
            shared.load_latent,
            shared.load_v if shared.pipelines.v else shared.load_rope,
            shared.load_q,
        )
        load = load if budget.held_parts else shared.convert
        load = Gatherer(shared).run if inputs.lists else load
        if splits == 1:
            return [own.run_qk, own.run_pv, load]
        return [_then_sync(own.run_qk), own.run_pv, _then_sync(load)]

    warpgroups = list(map(Warpgroups, (1, _PV_WARPGROUPS, 1), budget.registers))
    kernel = Kernel(
        "latent_attention",
        planned.plan.num_sms,
        warpgroups,
        buffers,
        shapes,
        tiling.cluster * splits,
    )
    return planned.launch(kernel, roles, inputs)


def _then_sync(role: Role) -> Role:
    """With the PV warpgroups, in their `_merge`."""

    def run(index: jax.Array) -> None:
        role(index)
        all_to_all.sync()
        all_to_all.sync()

    return run


class _Probs(NamedTuple):
    values: jax.Array | None = None  # None once they are stored
    rescale: jax.Array | None = None


type _Carry = tuple[softmax.RowState, _Probs | None]  # with the last block's


@dataclasses.dataclass(frozen=True)
class _Consumers:
    shared: ThreadBlock
    results: Results[Ref]
    eager_pv: bool
    probs: Tile
    vectors: Ref

    def _qk(
        self, q: list[Tile | jax.Array], tiles: jax.Array, count: jax.Array, last: _Probs | None
    ) -> jax.Array:
        """Meanwhile it passes on the `last` block's probs, whose PV matmul is to follow at once.

        That then runs under this block's softmax. The rotary part goes before the last part, which
        is the one that waits for a free stage.
        """
        shared, pipelines, partial = self.shared, self.shared.pipelines, None
        has_rope = shared.inputs.k_rope is not None
        for part in range(PARTS):
            if part == PARTS - 1 and has_rope:
                pipelines.k_rope.wait(count)
                partial = wgmma(q[PARTS], shared.rope(count).T, partial)
            at = shared.position(tiles + 1, count) + part
            pipelines.kv.wait(at)
            partial = wgmma(q[part], shared.part(at).T, partial)
            if last and part == _PROBS_AFTER_PART:
                self._store_probs(count - 1, last)
        if last:
            pipelines.turn.publish(count - 1)
        assert partial is not None
        qk = wgmma_wait(partial)
        if has_rope:
            pipelines.k_rope.release(count)
        for part in range(PARTS if pipelines.v else 0):
            pipelines.kv.release(shared.position(tiles + 1, count) + part)
        return qk

    def _store_probs(self, count: jax.Array, probs: _Probs) -> None:
        if probs.values is None or probs.rescale is None:
            return
        with self.shared.pipelines.probs.producer_store(count):
            smem.store_tile(self.probs, probs.values)
            smem.store_rows(self.vectors, _RESCALE_SLOT, probs.rescale)

    def run_qk(self, _: jax.Array) -> None:
        shared, pipelines, inputs = self.shared, self.shared.pipelines, self.shared.inputs
        spec, (rest, rope) = shared.producer.spec, shared.q_tiles

        def hold(first: jax.Array) -> list[jax.Array]:
            positions, parts = [first + n for n in range(shared.held_parts)], []
            for position in positions:
                pipelines.kv.wait(position)
                parts.append(smem.load_tile(shared.part(position)))
            if parts:
                fence_for_async()  # TMA can fill a stage with zeros before those loads are done
            for position in positions:
                pipelines.kv.release(position)
            return parts

        def run_tile(work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
            queries, first = query_rows(shared.producer.tiling, work, 0), work.n_block_min
            listed = inputs.lists and inputs.lists.of_query(work.sequence, first < work.n_block_max)
            q: list[Tile | jax.Array] = [
                *hold(shared.position(tiles, blocks)),
                *(
                    dataclasses.replace(rest, columns=PART_COLUMNS, column=n)
                    for n in range(0, rest.columns, PART_COLUMNS)
                ),
                rope,
            ]

            def step(index: jax.Array, carry: _Carry) -> _Carry:
                keys = listed.to_mask(index) if listed else []
                count = index + (blocks - first)
                scores = softmax.softcap(spec, self._qk(q, tiles, count, carry[1]))
                if listed:
                    scores = listed.mask(scores, keys)
                else:
                    block = Block(spec, inputs.scores, queries, ListEntry(index, None), BLOCK_KEYS)
                    scores = block.scores(scores, None)
                step = softmax.begin(spec, carry[0], scores)
                probs = step.probs(scores)
                state = step.end(probs)
                last = _Probs(registers.downcast(probs, spec.dtype), step.rescale)
                if not self.eager_pv:
                    return state, last
                self._store_probs(count, last)
                return state, _Probs()

            pipelines.q.wait(tiles)
            carry = step(first, (softmax.initial_state(spec), None))
            state, last = lax.fori_loop(first + 1, work.n_block_max, step, carry)
            self._store_probs(stop_block(work) - 1 + (blocks - first), last)
            pipelines.turn.publish(stop_block(work) - 1 + (blocks - first))
            pipelines.q.release(tiles)
            sinks = read_sinks(inputs.sinks, work, queries)
            if sinks is not None and shared.splits > 1:
                sinks += jnp.where(first == 0, 0.0, -jnp.inf)
            factor, lse = softmax.normalise(spec, state, sinks)
            real = queries.token + gmem.row_token_and_head(queries.heads)[0] < work.q_len
            with pipelines.tile_end.producer_store(tiles):
                smem.store_rows(self.vectors, _FACTOR_SLOT, jnp.where(real, factor, 0.0))
                for slot, term in zip(_LSE_SLOTS, lse, strict=True):
                    smem.store_rows(self.vectors, slot, jnp.where(real, term, -jnp.inf))

        tiles, blocks = shared.for_each_work_tile(run_tile)
        pipelines.probs.producer_tail(blocks)
        pipelines.tile_end.producer_tail(tiles)

    def _merge(self, half: jax.Array, outs: list[jax.Array]) -> tuple[Any, ...]:
        """This rank's columns of the output over all splits, the LSE, and the first column."""
        shared = self.shared
        all_to_all.sync()  # every split's LSE is stored, and its stages are free
        all_to_all.send(outs, shared.kv, half)
        maxima, log_sums = (
            [smem.load_rows(self.vectors, slot, n) for n in range(shared.splits)]
            for slot in _LSE_SLOTS
        )
        all_to_all.sync()
        top = jnp.maximum(
            functools.reduce(jnp.maximum, maxima), softmax.lowest(shared.producer.spec)
        )
        weights = [jnp.exp(x - top + log_sum) for x, log_sum in zip(maxima, log_sums, strict=True)]
        shares = all_to_all.receive(shared.kv, half, LATENT_DIM // _PV_WARPGROUPS)
        terms = [x * broadcast_rows(w, x) for x, w in zip(shares, weights, strict=True)]
        out, total = (functools.reduce(jnp.add, each) for each in (terms, weights))
        out *= broadcast_rows(1.0 / jnp.maximum(total, 0.1), out)
        part, column = divide(lax.axis_index("rank") * out.shape[1], PART_COLUMNS)
        return out, (top, jnp.log(total)), (part * _PV_WARPGROUPS + half) * PART_COLUMNS + column

    def run_pv(self, half: jax.Array) -> None:
        shared = self.shared
        spec, tiling, pipelines = shared.producer.spec, shared.producer.tiling, shared.pipelines
        parts = [first + half for first in range(0, PARTS, _PV_WARPGROUPS)]

        def step(tiles: jax.Array, count: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
            pipelines.probs.wait(count)
            rescale = smem.load_rows(self.vectors, _RESCALE_SLOT)
            outs = [out * broadcast_rows(rescale, out) for out in outs]
            first = count * PARTS if pipelines.v else shared.position(tiles + 1, count)

            def multiply(which: range) -> None:
                pending = [
                    wgmma(self.probs, shared.value_part(first + parts[n]), outs[n]) for n in which
                ]
                for n, matmul in zip(which, pending, strict=True):
                    outs[n] = wgmma_wait(matmul, pending=which[-1] - n)
                    (pipelines.v or pipelines.kv).release(first + parts[n])

            multiply(range(self.eager_pv))
            pipelines.turn.wait(count)
            multiply(range(self.eager_pv, len(parts)))
            pipelines.probs.release(count)
            return outs

        def run_tile(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, tiles, blocks = carry
            work = shared.trimmed(read_work_tile(WorkTile, shared.producer.work_tiles, row), tiles)
            stop = blocks + stop_block(work) - work.n_block_min
            outs = lax.fori_loop(
                blocks,
                stop,
                functools.partial(step, tiles),
                [registers.full(0.0, PART_COLUMNS)] * len(parts),
            )
            # Read again, to spare the loop's registers.
            work = read_work_tile(WorkTile, shared.producer.work_tiles, row)
            pipelines.tile_end.wait(tiles)
            factor, *terms = (smem.load_rows(self.vectors, n) for n in (_FACTOR_SLOT, *_LSE_SLOTS))
            lse = terms[0], terms[1]
            pipelines.tile_end.release(tiles)
            scaled = (out * broadcast_rows(factor, out) for out in outs)
            store = functools.partial(store_result, spec, tiling, self.results, work, 0)
            if shared.splits > 1:
                store(*self._merge(half, list(scaled)))
            else:
                for part, out in zip(parts, scaled, strict=True):
                    store(out, lse, part * PART_COLUMNS)
            return work.next, tiles + 1, stop

        start: tuple[jax.Array, ...] = shared.producer.sm, jnp.int32(0), jnp.int32(0)
        lax.while_loop(lambda carry: carry[0] != NONE, run_tile, start)
