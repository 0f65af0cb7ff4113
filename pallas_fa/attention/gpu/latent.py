"""The forward kernel of multi-head latent attention (MLA), whose cache is both K and V.

A (64, 512) float32 output fills two warpgroups' registers, so the work is split by kind. One
warpgroup does the QK matmul and the softmax, and passes the probs through SMEM to two others, which
each do half of the PV matmul's columns. The first holds most of Q in its registers, which leaves
SMEM to the cache. Where a tile has 128 rows, two thread blocks take 64 each and share the cache by
multicast.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, WARPGROUP_WARPS
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.attention.gpu import cache, softmax, tensors
from pallas_fa.attention.gpu.block import Block
from pallas_fa.attention.gpu.cache import Cache
from pallas_fa.attention.gpu.epilogue import Results, store_result
from pallas_fa.attention.gpu.planned import Planned
from pallas_fa.attention.gpu.producer import (
    Producer,
    Stream,
    for_each_work_tile,
    query_rows,
    stop_block,
)
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile, read_work_tile
from pallas_fa.attention.gpu.scheduler.tiling import dequantises_kv
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands
from pallas_fa.attention.problem import Operands, Spec

LATENT_DIM, ROPE_DIM = 512, 64
_KEYS = 64  # in a block; with 32, the QK matmul is slower for each key
# A block passes through the pipeline in parts, so that SMEM holds nearly three. A part is also the
# widest wgmma that ptxas accepts in a kernel of four warpgroups.
_PART_COLUMNS = 128
_PARTS, _PV_WARPGROUPS, _ROPE_STAGES = LATENT_DIM // _PART_COLUMNS, 2, 2
_RESCALE_SLOT, _FACTOR_SLOT, _LSE_SLOT = range(3)
_LOAD_REGISTERS = 64  # that a converting producer fills with loads
_PROBS_AFTER_PART = 1  # of the next block's QK matmul


class _Budget(NamedTuple):
    registers: tuple[int, int, int]  # of the QK warpgroup, a PV warpgroup and the producer
    # So many parts of Q go to registers, through the pipeline. The others stay in SMEM, followed
    # by the rotary part.
    held_parts: int
    stages: int


_BY_TMA, _CONVERTING = _Budget((168, 160, 24), 3, 10), _Budget((80, 160, 112), 0, 8)
_IN_CLUSTER = _BY_TMA._replace(stages=11)  # alone, HBM delivers more with less in flight


class _Inputs[T](NamedTuple):
    q: T
    q_rope: T
    kv: Cache[T]
    k_rope: Cache[T]
    block_table: T | None
    scores: ScoreOperands[T]


class _Pipelines[T](NamedTuple):
    kv: T  # the QK warpgroup waits for a part, and the PV warpgroup that reads it releases it
    k_rope: T
    q: T
    probs: T
    tile_end: T  # the output's factor and the LSE
    turn: T  # only ever published: the PV matmul may start


def latent_fwd(
    spec: Spec, plan: Plan | None, q: jax.Array, kv: jax.Array, operands: Operands, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    assert operands.q_rope is not None and operands.k_rope is not None
    planned = Planned.of(spec, plan, operands, interpret)
    tiling = planned.plan.tiling
    inputs = _Inputs(
        tensors.for_kernel(q, spec.layout_q),
        tensors.for_kernel(operands.q_rope, spec.layout_q),
        cache.with_scale(spec, kv, operands.k_scale),
        cache.with_scale(spec, operands.k_rope, operands.k_rope_scale),
        operands.block_table,
        planned.scores,
    )
    converts = dequantises_kv(spec) or operands.k_rope.dtype != spec.dtype
    budget = _CONVERTING if converts else _IN_CLUSTER if tiling.cluster > 1 else _BY_TMA
    held_columns = budget.held_parts * _PART_COLUMNS
    loads = PipelineShape(budget.stages, consumers=1, multicast=tiling.cluster)
    if converts:
        loads = PipelineShape(budget.stages, consumers=1, producer_warps=WARPGROUP_WARPS)
    shapes = _Pipelines(
        loads,
        loads._replace(stages=_ROPE_STAGES),
        PipelineShape(1, consumers=1),
        PipelineShape(1, _PV_WARPGROUPS, producer_warps=WARPGROUP_WARPS),
        PipelineShape(1, _PV_WARPGROUPS, producer_warps=WARPGROUP_WARPS),
        PipelineShape(1, _PV_WARPGROUPS, producer_warps=WARPGROUP_WARPS),
    )
    buffers = [
        smem.tile_buffer(budget.stages, _KEYS, _PART_COLUMNS, spec.dtype),
        smem.tile_buffer(_ROPE_STAGES, _KEYS, ROPE_DIM, spec.dtype),
        smem.tile_buffer(1, ROWS, LATENT_DIM - held_columns + ROPE_DIM, spec.dtype),
        smem.tile_buffer(1, ROWS, _KEYS, spec.dtype),
        smem.vector_buffer(_LSE_SLOT + 1),
    ]

    def roles(
        work_tiles: Ref,
        inputs: _Inputs[Ref],
        results: Results[Ref],
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        sm, table = lax.axis_index("sm"), inputs.block_table
        producer = Producer(spec, tiling, work_tiles, sm, inputs.scores, table)
        own = _ThreadBlock(
            producer, inputs, results, budget.held_parts, _Pipelines(*pipelines), *buffers
        )
        if converts:
            return [own.run_qk, own.run_pv, own.convert]
        rope = functools.partial(
            producer.load_kv, inputs.k_rope.values, own.k_rope, own.pipelines.k_rope
        )
        return [own.run_qk, own.run_pv, on_warps(own.load_latent, rope, own.load_q)]

    warpgroups = list(map(Warpgroups, (1, _PV_WARPGROUPS, 1), budget.registers))
    kernel = Kernel(
        "latent_attention", planned.plan.num_sms, warpgroups, buffers, shapes, tiling.cluster
    )
    return planned.launch(kernel, roles, inputs)


class _Probs(NamedTuple):
    values: jax.Array
    rescale: jax.Array


type _Carry = tuple[softmax.RowState, _Probs | None]  # with the last block's
type _Counts = tuple[jax.Array, jax.Array]  # of the tiles and of the blocks so far


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    producer: Producer
    inputs: _Inputs[Ref]
    results: Results[Ref]
    held_parts: int
    pipelines: _Pipelines[Pipeline]
    kv: Ref
    k_rope: Ref
    q: Ref
    probs: Ref
    vectors: Ref

    def _part(self, position: jax.Array) -> Tile:
        return Tile(self.kv, self.pipelines.kv.stage(position), _KEYS, _PART_COLUMNS)

    def _position(self, tiles: Index, blocks: jax.Array) -> jax.Array:
        """In the pipeline of parts, after so many tiles of Q and blocks of the cache."""
        return tiles * self.held_parts + blocks * _PARTS

    @property
    def _probs(self) -> Tile:
        return Tile(self.probs, 0, ROWS, _KEYS)

    def _for_each_work_tile(
        self, visit: Callable[[WorkTile, jax.Array, jax.Array], None]
    ) -> _Counts:
        """Runs `visit(work tile, tiles before it, blocks before it)`."""

        def step(work: WorkTile, counts: _Counts) -> _Counts:
            visit(work, *counts)
            return counts[0] + 1, counts[1] + stop_block(work) - work.n_block_min

        return for_each_work_tile(
            self.producer.work_tiles, self.producer.sm, step, (jnp.int32(0),) * 2
        )

    def _load_q_tile(self, work: WorkTile, tiles: jax.Array) -> None:
        rows, layout = query_rows(self.producer.tiling, work, 0), self.producer.spec.layout_q
        size, rest = (
            tma.load_bytes(rows.tokens * rows.heads, self.q.shape[2]),
            LATENT_DIM - (self.held_parts * _PART_COLUMNS),
        )
        with self.pipelines.q.producer_tma(tiles, size) as barrier:
            latent, rope = Tile(self.q, 0, ROWS, rest), Tile(self.q, 0, ROWS, ROPE_DIM, 0, rest)
            tma.load(
                rows.of_queries(self.inputs.q, layout),
                latent,
                barrier,
                column=(self.held_parts * _PART_COLUMNS),
            )
            tma.load(rows.of_queries(self.inputs.q_rope, layout), rope, barrier)

    def load_q(self) -> None:
        tiles, _ = self._for_each_work_tile(lambda work, tiles, _: self._load_q_tile(work, tiles))
        self.pipelines.q.producer_tail(tiles)

    def load_latent(self) -> None:
        """The producer warp of a 16-bit cache."""
        producer, pipeline = self.producer, self.pipelines.kv

        def load_tile(work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
            q = query_rows(producer.tiling, work, 0).of_queries(
                self.inputs.q, producer.spec.layout_q
            )
            size, reader = tma.load_bytes(q.tokens * q.heads, _PART_COLUMNS), producer.reader(work)
            for part in range(self.held_parts):
                at = self._position(tiles, blocks) + part
                with pipeline.producer_tma(at, size) as barrier:
                    tma.load(q, self._part(at), barrier, column=part * _PART_COLUMNS)

            @pl.loop(work.n_block_min, stop_block(work))
            def _(block: jax.Array) -> None:
                pages = producer.pages(reader, self.inputs.kv.values, block, pipeline)
                for part in range(_PARTS):
                    # Its stage is freed too late for a trip to HBM, unless HBM is the limit anyway.
                    if part == _PARTS - 1 and producer.tiling.cluster > 1:
                        for page in pages:
                            tma.prefetch(page, part * _PART_COLUMNS)
                    at = self._position(tiles + 1, blocks + block - work.n_block_min) + part
                    producer.load_pages(
                        pages, self._part(at), pipeline, at, column=part * _PART_COLUMNS
                    )

        pipeline.producer_tail(self._position(*self._for_each_work_tile(load_tile)))

    def convert(self, _: jax.Array) -> None:
        """The producer warpgroup of an 8-bit or NZ cache."""
        streams = [
            Stream(self.inputs.k_rope, self.k_rope, self.pipelines.k_rope),
            Stream(self.inputs.kv, self.kv, self.pipelines.kv, _PARTS),
        ]
        self.producer.convert_kv(streams, _LOAD_REGISTERS, (self._load_q_tile, self.pipelines.q))

    def _qk(
        self, q: list[Tile | jax.Array], tiles: jax.Array, count: jax.Array, last: _Probs | None
    ) -> jax.Array:
        """Meanwhile it passes on the `last` block's probs, whose PV matmul is to follow at once.

        That then runs under this block's softmax. The rotary part goes before the last part, which
        is the one that waits for a free stage.
        """
        pipelines, partial = self.pipelines, None
        for part in range(_PARTS):
            if part == _PARTS - 1:
                pipelines.k_rope.wait(count)
                k_rope = Tile(self.k_rope, pipelines.k_rope.stage(count), _KEYS, ROPE_DIM)
                partial = wgmma(q[_PARTS], k_rope.T, partial)
            at = self._position(tiles + 1, count) + part
            pipelines.kv.wait(at)
            partial = wgmma(q[part], self._part(at).T, partial)
            if last and part == _PROBS_AFTER_PART:
                self._store_probs(count - 1, last)
        if last:
            pipelines.turn.publish(count - 1)
        assert partial is not None
        qk = wgmma_wait(partial)
        pipelines.k_rope.release(count)
        return qk

    def _store_probs(self, count: jax.Array, probs: _Probs) -> None:
        with self.pipelines.probs.producer_store(count):
            smem.store_tile(self._probs, probs.values)
            smem.store_rows(self.vectors, _RESCALE_SLOT, probs.rescale)

    def run_qk(self, _: jax.Array) -> None:
        spec, tiling, pipelines = self.producer.spec, self.producer.tiling, self.pipelines
        rest = self.q.shape[2] - ROPE_DIM

        def hold(position: jax.Array) -> jax.Array:
            pipelines.kv.wait(position)
            part = smem.load_tile(self._part(position))
            pipelines.kv.release(position)
            return part

        def run_tile(work: WorkTile, tiles: jax.Array, blocks: jax.Array) -> None:
            queries, to_count = query_rows(tiling, work, 0), blocks - work.n_block_min
            q: list[Tile | jax.Array] = [
                *(hold(self._position(tiles, blocks) + part) for part in range(self.held_parts)),
                *(
                    Tile(self.q, 0, ROWS, _PART_COLUMNS, 0, n)
                    for n in range(0, rest, _PART_COLUMNS)
                ),
                Tile(self.q, 0, ROWS, ROPE_DIM, 0, rest),
            ]

            def step(index: jax.Array, carry: _Carry) -> _Carry:
                qk = self._qk(q, tiles, index + to_count, carry[1])
                block = Block(spec, self.inputs.scores, queries, ListEntry(index, None), _KEYS)
                scores = block.scores(softmax.softcap(spec, qk), None)
                step = softmax.begin(spec, carry[0], scores)
                probs = step.probs(scores)
                return step.end(probs), _Probs(registers.downcast(probs, spec.dtype), step.rescale)

            pipelines.q.wait(tiles)
            first = step(work.n_block_min, (softmax.initial_state(spec), None))
            state, last = lax.fori_loop(work.n_block_min + 1, work.n_block_max, step, first)
            self._store_probs(stop_block(work) - 1 + to_count, last)
            pipelines.turn.publish(stop_block(work) - 1 + to_count)
            pipelines.q.release(tiles)
            factor, lse = softmax.normalise(spec, state, None)
            real = queries.token + gmem.row_token_and_head(queries.heads)[0] < work.q_len
            with pipelines.tile_end.producer_store(tiles):
                smem.store_rows(self.vectors, _FACTOR_SLOT, jnp.where(real, factor, 0.0))
                smem.store_rows(self.vectors, _LSE_SLOT, jnp.where(real, lse, -jnp.inf))

        tiles, blocks = self._for_each_work_tile(run_tile)
        pipelines.probs.producer_tail(blocks)
        pipelines.tile_end.producer_tail(tiles)

    def run_pv(self, half: jax.Array) -> None:
        spec, tiling, pipelines = self.producer.spec, self.producer.tiling, self.pipelines
        parts = [first + half for first in range(0, _PARTS, _PV_WARPGROUPS)]

        def step(tiles: jax.Array, count: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
            pipelines.probs.wait(count)
            rescale = smem.load_rows(self.vectors, _RESCALE_SLOT)
            outs = [out * broadcast_rows(rescale, out) for out in outs]
            pipelines.turn.wait(count)
            positions = [self._position(tiles + 1, count) + part for part in parts]
            values = map(self._part, positions)
            pending = [wgmma(self._probs, *pair) for pair in zip(values, outs, strict=True)]
            for n, position in enumerate(positions):
                outs[n] = wgmma_wait(pending[n], pending=len(parts) - 1 - n)
                pipelines.kv.release(position)
            pipelines.probs.release(count)
            return outs

        def run_tile(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, tiles, blocks = carry
            work = read_work_tile(WorkTile, self.producer.work_tiles, row)
            stop = blocks + stop_block(work) - work.n_block_min
            outs = lax.fori_loop(
                blocks,
                stop,
                functools.partial(step, tiles),
                [registers.full(0.0, _PART_COLUMNS)] * len(parts),
            )
            work = read_work_tile(
                WorkTile, self.producer.work_tiles, row
            )  # again, to spare the loop's registers
            pipelines.tile_end.wait(tiles)
            factor, lse = (smem.load_rows(self.vectors, n) for n in (_FACTOR_SLOT, _LSE_SLOT))
            pipelines.tile_end.release(tiles)
            for part, out in zip(parts, outs, strict=True):
                out *= broadcast_rows(factor, out)
                store_result(spec, tiling, self.results, work, 0, out, lse, part * _PART_COLUMNS)
            return work.next, tiles + 1, stop

        start: tuple[jax.Array, ...] = self.producer.sm, jnp.int32(0), jnp.int32(0)
        lax.while_loop(lambda carry: carry[0] != NONE, run_tile, start)
