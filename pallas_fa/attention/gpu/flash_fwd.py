"""The forward kernel: persistent, warp-specialised, one thread block an SM.

Three producer warps load Q, K and V by TMA. Each consumer warpgroup owns 64 rows. In its ping-pong
turn it starts the QK matmul of block j and the PV matmul of block j - 1, and then does block j's
softmax while those and the other consumers' matmuls run. The pipeline carries on across tiles: one
tile's last PV matmul runs beside the next tile's first QK matmul.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups, consumers_and_producer, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa.attention.gpu import bias, cache, softmax, tensors
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.block import Block
from pallas_fa.attention.gpu.cache import Cache
from pallas_fa.attention.gpu.epilogue import Results, read_sinks, store_result
from pallas_fa.attention.gpu.planned import Planned
from pallas_fa.attention.gpu.producer import Producer, Stream, block_at, by_warpgroup, query_rows
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile, read_work_tile
from pallas_fa.attention.gpu.scheduler.tiling import SHORT_ROW, Tiling, dequantises_kv
from pallas_fa.attention.gpu.score_operands import ScoreOperands
from pallas_fa.attention.gpu.softmax import RowState
from pallas_fa.attention.problem import Lse, Operands, Qkv, Spec

_KV_BUFFER_BYTES = 128 << 10  # bytes of K and V; with more, device memory delivers less
_EARLY_COLUMNS = 16  # of probs, which with the row maxima take about as long as the PV matmul
# With `dequantises_kv`: the warpgroups, and how many registers a producer fills with loads.
# A decode waits for HBM, so it has a producer for K and one for V. Where 8-bit values need widening
# it has two for each, so that one loads while the other converts.
_ONE_CONVERTER = [Warpgroups(2, 216), Warpgroups(1, 72)], 32
_TWO_CONVERTERS = [Warpgroups(1, 232), *[Warpgroups(1, 136)] * 2], 64
_FOUR_CONVERTERS = [Warpgroups(1, 224), *[Warpgroups(2, 64)] * 2], 32


class Inputs[T](NamedTuple):
    q: T
    k: Cache[T]
    v: Cache[T]
    block_table: T | None  # int32 (B, max_blocks)
    scores: ScoreOperands[T]
    sinks: T | None  # float32 (Nq, 1)


class PerOperand[T](NamedTuple):
    q: T
    k: T
    v: T


def flash_fwd(
    spec: Spec, plan: Plan | None, qkv: Qkv, operands: Operands, interpret: bool
) -> tuple[jax.Array, Lse | None]:
    planned = Planned.of(spec, plan, operands, interpret)
    sinks = None if operands.sinks is None else operands.sinks[:, None]
    q = tensors.for_kernel(qkv[0], spec.layout_q)
    k, v = map(cache.with_scale, (spec, spec), qkv[1:], (operands.k_scale, operands.v_scale))
    k, v = k.with_outer_scale(), v.with_outer_scale()
    inputs = Inputs(q, k, v, operands.block_table, planned.scores, sinks)
    return planned.launch(_kernel(planned), functools.partial(_roles, planned), inputs)


def _kernel(planned: Planned) -> Kernel:
    """Its buffers and pipelines are those of Q, K and V, and then the bias's if there is one."""
    spec, tiling = planned.spec, planned.plan.tiling
    rows, widths = _tile_shapes(spec, tiling)
    stages, bias_stages = _stages(spec, tiling)
    shapes = [PipelineShape(n, tiling.num_consumers) for n in (*stages, bias_stages) if n]
    warpgroups = consumers_and_producer(tiling.num_consumers)
    if dequantises_kv(spec):
        shapes[1:3] = [by_warpgroup(spec, shapes[1])] * 2
        warpgroups, _ = _converters(spec, tiling)
    else:
        shapes[2] = shapes[2]._replace(edited=planned.scores.padded_keys is not None)
    buffers = list(map(smem.tile_buffer, stages, rows, widths, [spec.dtype] * 3))
    buffers += bias.buffer(spec, bias_stages, rows.q, rows.k)
    return Kernel("flash_attention_forward", planned.plan.num_sms, warpgroups, buffers, shapes)


def _roles(
    planned: Planned,
    work_tiles: Ref,
    inputs: Inputs[Ref],
    results: Results[Ref],
    scratch: list[Ref],
    stages: list[Pipeline],
    ping_pong: PingPong,
) -> list[Role]:
    spec, tiling, biases = planned.spec, planned.plan.tiling, None
    if inputs.scores.bias is not None:
        biases = BiasPipeline(spec, inputs.scores.bias, scratch[3], stages[3])
    qkv = PerOperand(*scratch[:3]), PerOperand(*stages[:3])
    shared = _Shared(spec, tiling, work_tiles, inputs, results, *qkv, biases, ping_pong)
    sm = lax.axis_index("sm")
    producer = Producer(spec, tiling, work_tiles, sm, inputs.scores, inputs.block_table)
    producers = _dequantising_producers if dequantises_kv(spec) else _tma_producer
    return [lambda index: _Consumer(shared, index).run(), *producers(shared, producer)]


def _tma_producer(shared: "_Shared", producer: Producer) -> list[Role]:
    (q, k, v, _, scores, _), buffers, pipelines = shared.inputs, shared.buffers, shared.pipelines
    warps = (
        lambda: producer.load_kv(k.values, buffers.k, pipelines.k, bias=shared.bias),
        lambda: producer.load_q(q, shared.spec.layout_q, buffers.q, pipelines.q),
        lambda: producer.load_kv(v.values, buffers.v, pipelines.v, scores.padded_keys),
    )
    return [on_warps(*warps)]


def _dequantising_producers(shared: "_Shared", producer: Producer) -> list[Role]:
    """The one that converts K also starts the TMA loads of Q and the bias."""
    spec, inputs, buffers, pipelines = shared.spec, shared.inputs, shared.buffers, shared.pipelines
    warpgroups, load_registers = _converters(spec, shared.tiling)
    k, v = Stream(inputs.k, buffers.k, pipelines.k), Stream(inputs.v, buffers.v, pipelines.v)
    load_q = functools.partial(
        producer.load_q_tile, inputs.q, spec.layout_q, buffers.q, pipelines.q
    )

    def role(*streams: Stream) -> Role:
        by_tma = ((load_q, pipelines.q), shared.bias) if streams[0] is k else (None, None)
        convert = functools.partial(producer.convert_kv, streams, load_registers, *by_tma)
        return convert if warpgroups[1].size > 1 else lambda _: convert()

    return [role(k, v)] if len(warpgroups) == 2 else [role(k), role(v)]


def _tile_shapes(spec: Spec, tiling: Tiling) -> tuple[PerOperand[int], PerOperand[int]]:
    """The rows, and the columns."""
    rows = PerOperand(tiling.num_consumers * ROWS, tiling.block_n, tiling.block_n)
    return rows, PerOperand(spec.head_dim, spec.head_dim, spec.head_dim_v)


def _converters(spec: Spec, tiling: Tiling) -> tuple[list[Warpgroups], int]:
    if tiling.num_consumers > 1:
        return _ONE_CONVERTER
    # Five warpgroups start with too few registers for a wider wgmma, or for a bias.
    fits = spec.head_dim_v <= 128 and not spec.bias_shape and _stages(spec, tiling)[0].k % 2 == 0
    return _FOUR_CONVERTERS if spec.kv_dtype is not None and fits else _TWO_CONVERTERS


def _stages(spec: Spec, tiling: Tiling) -> tuple[PerOperand[int], int]:
    """Those of Q, K and V, and those of the bias. Q gets a second stage if it fits."""
    rows, widths = _tile_shapes(spec, tiling)
    sizes = PerOperand(*map(tma.load_bytes, rows, widths))
    bias_size = bias.stage_bytes(spec, rows.q, rows.k)
    # In short rows Q and the output are half of the traffic, and a decode reads only from HBM.
    few = spec.max_kv <= SHORT_ROW or tiling.streams_keys(spec)
    kv_bytes = _KV_BUFFER_BYTES // 2 if few else _KV_BUFFER_BYTES
    kv_size, room = sizes.k + sizes.v, tensors.SMEM_BYTES - sizes.q
    bias_stages = bias_size and min((room - 2 * kv_size) // bias_size, 2)
    room -= bias_stages * bias_size
    stages = max(min(kv_bytes, room) // kv_size, 2)
    return PerOperand(2 if sizes.q + stages * kv_size <= room else 1, stages, stages), bias_stages


@dataclasses.dataclass(frozen=True)
class _Shared:
    """What the consumers of one thread block share."""

    spec: Spec
    tiling: Tiling
    work_tiles: Ref  # int32 (work tiles, fields of `WorkTile`)
    inputs: Inputs[Ref]
    results: Results[Ref]
    buffers: PerOperand[Ref]
    pipelines: PerOperand[Pipeline]
    bias: BiasPipeline | None
    ping_pong: PingPong


class _Carry(NamedTuple):
    """A consumer between two steps of the main loop: the last block's PV matmul is still to do."""

    kv_count: jax.Array  # of the K and V pipelines, at that block
    state: RowState
    probs: jax.Array
    q: jax.Array | None  # if it is held in registers
    accumulate: jax.Array  # 0 if that block is its tile's first, which then replaces the output


type _Sums = tuple[_Carry, jax.Array]  # with the output accumulator, float32 (64, Dv)
type _Position = tuple[
    jax.Array, jax.Array, WorkTile, _Sums
]  # whether it exists, and the tiles before


@dataclasses.dataclass(frozen=True)
class _Consumer:
    shared: _Shared
    consumer: jax.Array

    def run(self) -> None:
        shared, zero = self.shared, jnp.int32(0)
        shared.ping_pong.start(self.consumer)
        first = read_work_tile(WorkTile, shared.work_tiles, lax.axis_index("sm"))
        last, _ = self._step(first, zero, first.n_block_min, zero, None)
        start = jnp.bool_(True), zero, first, (last, registers.full(0.0, self._out_width))
        lax.while_loop(lambda position: position[0], self._run_tile, start)
        shared.ping_pong.finish(self.consumer)

    def _run_tile(self, position: _Position) -> _Position:
        """From after this tile's first softmax to after the next tile's first softmax."""
        _, tile, work, sums = position

        def within_tile(index: jax.Array, sums: _Sums) -> _Sums:
            return self._step(work, tile, index, sums[0].kv_count + 1, sums, sums[0].state)

        last, out = lax.fori_loop(work.n_block_min + 1, work.n_block_max, within_tile, sums)

        def onto_next_tile() -> tuple[WorkTile, _Sums]:
            following, count = (
                read_work_tile(WorkTile, self.shared.work_tiles, work.next),
                last.kv_count + 1,
            )
            return following, self._step(
                following, tile + 1, following.n_block_min, count, (last, out)
            )

        def drain() -> tuple[WorkTile, _Sums]:
            self.shared.pipelines.v.wait(last.kv_count)
            total = wgmma_wait(self._start_pv(last, out))
            self.shared.pipelines.v.release(last.kv_count)
            return work, (last, total)

        following, (next_last, out) = lax.cond(work.next != NONE, onto_next_tile, drain)
        out = self._epilogue(work, last.state, out)
        return work.next != NONE, tile + 1, following, (next_last, out)

    def _step(
        self,
        work: WorkTile,
        tile: jax.Array,
        index: jax.Array,
        count: jax.Array,
        earlier: _Sums | None,
        state: RowState | None = None,
    ) -> _Sums:
        """The QK matmul and softmax of block `index`, beside the `earlier` block's PV matmul.

        `state` is given if both belong to one tile; the output is then rescaled to the new row_max.
        """
        shared, spec, pipelines = self.shared, self.shared.spec, self.shared.pipelines
        depth, held = round_up(spec.head_dim, WGMMA_K), earlier and earlier[0].q
        q = Tile(shared.buffers.q, pipelines.q.stage(tile), ROWS, depth, self.consumer * ROWS)
        if state is None:
            pipelines.q.wait(tile)
            held = smem.load_tile(q) if self._holds_q else None
        pipelines.k.wait(count)
        with shared.ping_pong.turn(self.consumer):
            k = Tile(shared.buffers.k, pipelines.k.stage(count), shared.tiling.block_n, depth)
            qk = wgmma(q if held is None else held, k.T)
            if earlier:
                pipelines.v.wait(earlier[0].kv_count)
                pv = self._start_pv(*earlier)
        queries = query_rows(shared.tiling, work, self.consumer)
        entry = block_at(shared.inputs.scores, shared.tiling, work, index)
        block = Block(spec, shared.inputs.scores, queries, entry, shared.tiling.block_n)
        scores = wgmma_wait(qk, pending=1 if earlier else 0)
        pipelines.k.release(count)
        if held is None:
            pipelines.q.release(tile, when=index + 1 >= work.n_block_max)
        elif state is None:
            pipelines.q.release(tile)
        added = shared.bias.take(count, self.consumer, queries) if shared.bias else None
        scores = shared.inputs.k.scaled(spec, work, scores)
        scores = block.scores(scores if self._defers else softmax.softcap(spec, scores), added)
        step = softmax.begin(spec, state or softmax.initial_state(spec), scores, self._defers)
        if earlier:
            probs = self._probs_beside_pv(step, scores, earlier[0].kv_count)
            out = wgmma_wait(pv)
            pipelines.v.release(earlier[0].kv_count)
            out = out if state is None else registers.scale_rows(out, step.rescale)
        else:
            probs, out = step.probs(scores), scores  # no output yet, and none is read
        state, accumulate = step.end(probs), jnp.int32(state is not None)
        probs = registers.downcast(block.dropout()(probs), spec.dtype)
        return _Carry(count, state, probs, held, accumulate), out

    def _probs_beside_pv(
        self, step: softmax.Step, scores: jax.Array, count: jax.Array
    ) -> jax.Array:
        """Fixes how much of the softmax precedes the wait for the PV matmul.

        ptxas would put the wait first. What follows it is interleaved with rescaling the output.
        """
        if self.shared.tiling.num_consumers > 2:
            self.shared.pipelines.v.scheduling_fence(count)
            return step.probs(scores)
        if self._defers:  # then the probs are in a branch, which already precedes the wait
            return step.probs(scores)
        early, late = registers.split_columns(scores, _EARLY_COLUMNS)
        early = step.probs(early)
        self.shared.pipelines.v.scheduling_fence(count)
        return registers.join_columns(early, step.probs(late))

    @property
    def _defers(self) -> bool:
        adds = self.shared.bias is not None or self.shared.inputs.scores.slopes is not None
        return not adds and softmax.defers_softcap(self.shared.spec)

    @property
    def _holds_q(self) -> bool:
        """Whether Q fits in registers, from where wgmma reads it with less power than from SMEM."""
        spec, consumers = self.shared.spec, self.shared.tiling.num_consumers
        return consumers + dequantises_kv(spec) <= 2 and max(spec.head_dim, spec.head_dim_v) <= 128

    @property
    def _out_width(self) -> int:
        return round_up(self.shared.spec.head_dim_v, tensors.ALIGNMENT)

    def _start_pv(self, last: _Carry, out: jax.Array) -> Pending:
        stage = self.shared.pipelines.v.stage(last.kv_count)
        v = Tile(self.shared.buffers.v, stage, self.shared.tiling.block_n, self._out_width)
        return wgmma(last.probs, v, out, last.accumulate)

    def _epilogue(self, work: WorkTile, state: RowState, out: jax.Array) -> jax.Array:
        """Returns what it stored, whose registers the next tile takes over."""
        shared, spec = self.shared, self.shared.spec
        rows = query_rows(shared.tiling, work, self.consumer)
        row_token, _ = gmem.row_token_and_head(rows.heads)
        factor, lse = softmax.normalise(spec, state, read_sinks(shared.inputs.sinks, work, rows))
        factor = shared.inputs.v.scaled(spec, work, factor)
        real = rows.token + row_token < work.q_len
        out = out * broadcast_rows(jnp.where(real, factor, 0.0), out)
        lse = jax.tree.map(lambda x: jnp.where(real, x, -jnp.inf), lse)
        store_result(spec, shared.tiling, shared.results, work, self.consumer, out, lse)
        return out
