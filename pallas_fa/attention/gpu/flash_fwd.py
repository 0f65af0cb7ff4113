"""The forward kernel: persistent, warp-specialised, one thread block an SM.

Three producer warps load Q, K and V by TMA. Each consumer warpgroup owns 64 rows. In its ping-pong
turn it starts the QK matmul of block j and the PV matmul of block j - 1, and then does block j's
softmax while those and the other consumers' matmuls run. The pipeline carries on across tiles: one
tile's last PV matmul runs beside the next tile's first QK matmul.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.persistent import Kernel, Roles
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.combine import combine_splits
from pallas_fa.attention.gpu.epilogue import Results, result_types, store_result
from pallas_fa.attention.gpu.mask import apply_mask, pack_mask
from pallas_fa.attention.gpu.producer import Producer
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import SHORT_ROW, Tiling
from pallas_fa.attention.gpu.scheduler.work import Item, read_item
from pallas_fa.attention.gpu.softmax import RowState
from pallas_fa.attention.problem import Operands, Spec

_KV_BUFFER_BYTES = 128 << 10  # bytes of K and V; with more, device memory delivers less
_EARLY_COLUMNS = 16  # of probs, which with the row maxima take about as long as the PV matmul


class Inputs[T](NamedTuple):
    items: T  # int32 (items, fields of `Item`)
    q: T
    k: T
    v: T
    block_table: T | None  # int32 (B, max_blocks)
    mask: T | None  # from `pack_mask`
    sinks: T | None  # float32 (Nq, 1)


class PerOperand[T](NamedTuple):
    q: T
    k: T
    v: T


def run_plan(
    spec: Spec, plan: Plan, qkv: tuple[jax.Array, ...], operands: Operands, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    tiling = plan.tiling
    mask, sinks = operands.mask, operands.sinks
    inputs = Inputs(
        items=jnp.asarray(plan.items),
        q=qkv[0],
        k=qkv[1],
        v=qkv[2],
        block_table=operands.block_table,
        mask=pack_mask(mask, spec.extent_kv, tiling.keys),
        sinks=None if sinks is None else sinks[:, None],
    )
    rows = PerOperand(tiling.num_consumers * ROWS, tiling.keys, tiling.keys)
    widths = PerOperand(spec.head_dim, spec.head_dim, spec.head_dim_v)
    stages = _stages(spec, PerOperand(*map(tma.load_bytes, rows, widths)))
    shapes = [PipelineShape(count, consumers=tiling.num_consumers) for count in stages]

    def roles(
        inputs: Inputs[Ref],
        results: Results[Ref],
        buffers: PerOperand[Ref],
        pipelines: list[Pipeline],
        ping_pong: PingPong,
    ) -> Roles:
        block = _Block(spec, tiling, inputs, results, buffers, PerOperand(*pipelines), ping_pong)
        producer = Producer(spec, tiling, inputs.items, lax.axis_index("sm"), inputs.block_table)
        return lambda index: _Consumer(block, index).run(), [
            lambda: producer.load_kv(inputs.k, buffers.k, block.pipelines.k),
            lambda: producer.load_q(inputs.q, spec.layout_q, buffers.q, block.pipelines.q),
            lambda: producer.load_kv(inputs.v, buffers.v, block.pipelines.v),
        ]

    buffers = PerOperand(*map(smem.tile_buffer, stages, rows, widths, [spec.dtype] * 3))
    kernel = Kernel("flash_attention_forward", plan.cores, tiling.num_consumers, buffers, shapes)
    (results,) = kernel.launch(roles, interpret, [result_types(spec, plan)], inputs)
    if plan.merges is not None:
        results = combine_splits(spec, plan, results, interpret)
    return results.out, results.lse


def _stages(spec: Spec, sizes: PerOperand[int]) -> PerOperand[int]:
    """Q gets a second stage if it fits. In short rows, Q and the output are half of the traffic."""
    kv_bytes = _KV_BUFFER_BYTES // 2 if spec.max_kv <= SHORT_ROW else _KV_BUFFER_BYTES
    stages = max(kv_bytes // (sizes.k + sizes.v), 2)
    fits = 2 * sizes.q + stages * (sizes.k + sizes.v) <= tensors.SMEM_BYTES
    return PerOperand(2 if fits else 1, stages, stages)


@dataclasses.dataclass(frozen=True)
class _Block:
    """What the consumers of one thread block share."""

    spec: Spec
    tiling: Tiling
    inputs: Inputs[Ref]
    results: Results[Ref]
    buffers: PerOperand[Ref]
    pipelines: PerOperand[Pipeline]
    ping_pong: PingPong


class _Carry(NamedTuple):
    """A consumer between two steps of the main loop: the last block's PV matmul is still to do."""

    kv_count: jax.Array  # of the K and V pipelines, at that block
    state: RowState
    probs: jax.Array
    q: jax.Array | None  # if it is held in registers


type _Sums = tuple[_Carry, jax.Array]  # with the output accumulator, float32 (64, Dv)
type _Position = tuple[jax.Array, jax.Array, _Carry]  # the item's row, and the tiles before it


@dataclasses.dataclass(frozen=True)
class _Consumer:
    block: _Block
    consumer: jax.Array

    def run(self) -> None:
        block, zero = self.block, jnp.int32(0)
        sm = lax.axis_index("sm")
        block.ping_pong.start(self.consumer)
        first = read_item(Item, block.inputs.items, sm)
        last, _ = self._step(first, zero, first.first, zero, None)
        lax.while_loop(lambda carry: carry[0] != NONE, self._run_tile, (sm, zero, last))
        block.ping_pong.finish(self.consumer)

    def _run_tile(self, carry: _Position) -> _Position:
        """From after this tile's first softmax to after the next tile's first softmax."""
        row, tile, last = carry
        items = self.block.inputs.items
        item = read_item(Item, items, row)

        def within_tile(index: jax.Array, carry: _Sums) -> _Sums:
            last, out = carry
            return self._step(item, tile, index, last.kv_count + 1, (last, out), last.state)

        out = registers.full(0.0, self._out_width)
        last, out = lax.fori_loop(item.first + 1, item.stop, within_tile, (last, out))

        def onto_next_tile() -> _Sums:
            following = read_item(Item, items, item.next)
            return self._step(following, tile + 1, following.first, last.kv_count + 1, (last, out))

        def drain() -> _Sums:
            self.block.pipelines.v.wait(last.kv_count)
            total = wgmma_wait(self._start_pv(last, out))
            self.block.pipelines.v.release(last.kv_count)
            return last, total

        next_last, out = lax.cond(item.next != NONE, onto_next_tile, drain)
        self._epilogue(read_item(Item, items, row), last.state, out)
        return item.next, tile + 1, next_last

    def _step(
        self,
        item: Item,
        tile: jax.Array,
        index: jax.Array,
        count: jax.Array,
        earlier: _Sums | None,
        state: RowState | None = None,
    ) -> _Sums:
        """The QK matmul and softmax of block `index`, beside the `earlier` block's PV matmul.

        `state` is given if both belong to one tile; the output is then rescaled to the new row_max.
        """
        block, spec, pipelines = self.block, self.block.spec, self.block.pipelines
        depth, held = round_up(spec.head_dim, WGMMA_K), earlier and earlier[0].q
        q = Tile(block.buffers.q, pipelines.q.stage(tile), ROWS, depth, self.consumer * ROWS)
        if state is None:
            pipelines.q.wait(tile)
            held = smem.load_tile(q) if self._holds_q else None
        pipelines.k.wait(count)
        with block.ping_pong.turn(self.consumer):
            k = Tile(block.buffers.k, pipelines.k.stage(count), block.tiling.keys, depth)
            qk = wgmma(q if held is None else held, k.T)
            if earlier:
                pipelines.v.wait(earlier[0].kv_count)
                pv = self._start_pv(*earlier)
        scores = wgmma_wait(qk, pending=1 if earlier else 0)
        pipelines.k.release(count)
        if held is None:
            pipelines.q.release(tile, when=index + 1 >= item.stop)
        elif state is None:
            pipelines.q.release(tile)
        scores = softmax.modify_scores(spec, scores)
        scores = apply_mask(
            spec, block.tiling, block.inputs.mask, item, self.consumer, index, scores
        )
        step = softmax.begin(state or softmax.initial_state(), scores, softmax.scale_log2(spec))
        if earlier:
            probs = self._probs_beside_pv(step, scores, earlier[0].kv_count)
            out = wgmma_wait(pv)
            pipelines.v.release(earlier[0].kv_count)
            out = out if state is None else out * broadcast_rows(step.rescale, out)
        else:
            probs, out = step.probs(scores), scores  # no output yet, and none is read
        return _Carry(count, step.end(probs), registers.downcast(probs, spec.dtype), held), out

    def _probs_beside_pv(
        self, step: softmax.Step, scores: jax.Array, count: jax.Array
    ) -> jax.Array:
        """Fixes how much of the softmax precedes the wait for the PV matmul.

        ptxas would put the wait first. What follows it is interleaved with rescaling the output.
        """
        if self.block.tiling.num_consumers > 2:
            self.block.pipelines.v.scheduling_fence(count)
            return step.probs(scores)
        early, late = registers.split_columns(scores, _EARLY_COLUMNS)
        early = step.probs(early)
        self.block.pipelines.v.scheduling_fence(count)
        return registers.join_columns(early, step.probs(late))

    @property
    def _holds_q(self) -> bool:
        """Whether Q fits in registers, from where wgmma reads it with less power than from SMEM."""
        spec = self.block.spec
        return self.block.tiling.num_consumers <= 2 and max(spec.head_dim, spec.head_dim_v) <= 128

    @property
    def _out_width(self) -> int:
        return int(self.block.inputs.v.shape[3])

    def _start_pv(self, last: _Carry, out: jax.Array) -> Pending:
        stage = self.block.pipelines.v.stage(last.kv_count)
        v = Tile(self.block.buffers.v, stage, self.block.tiling.keys, self._out_width)
        return wgmma(last.probs, v, out)

    def _epilogue(self, item: Item, state: RowState, out: jax.Array) -> None:
        block, spec = self.block, self.block.spec
        token = item.token + self.consumer * block.tiling.consumer_tokens
        row_token, row_head = gmem.row_token_and_head(block.tiling.heads)
        sink = None
        if block.inputs.sinks is not None:
            # With split-KV only the first split counts the sink. It alone has a high slot.
            first_split = (item.slot == NONE) | (item.slot >= lax.axis_size("sm"))
            sink = gmem.gather(block.inputs.sinks, item.head + row_head)
            sink = sink + jnp.where(first_split, 0.0, -jnp.inf)
        factor, lse = softmax.normalise(state, softmax.scale_log2(spec), sink)
        real = token + row_token < item.q_len
        out = out * broadcast_rows(jnp.where(real, factor, 0.0), out)
        lse = jnp.where(real, lse, -jnp.inf)
        store_result(spec, block.tiling, block.results, item, self.consumer, out, lse)
