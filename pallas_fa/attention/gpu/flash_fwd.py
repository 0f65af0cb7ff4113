"""The forward kernel: persistent blocks that each run one core's list from the plan.

Three warps load Q, K and V into rings. Each consumer warpgroup owns 64 rows. In its turn it starts
the scores of block j together with the weighted sum of block j - 1, and then does block j's softmax
while those and the other consumers' products run. The pipeline carries on across tiles: one tile's
last weighted sum runs beside the next tile's first scores.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import barriers as sync
from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import launch, registers
from pallas_fa._gpu import smem as tiles
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.registers import across
from pallas_fa._gpu.smem import Tile, round_up
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.epilogue import Results, merge_parts, result_types, store_result
from pallas_fa.attention.gpu.mask import hide_keys, pack_mask
from pallas_fa.attention.gpu.producer import Feed
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import SHORT_ROW, Tiling
from pallas_fa.attention.gpu.scheduler.work import Item, read_item
from pallas_fa.attention.gpu.softmax import RowState
from pallas_fa.attention.problem import Operands, Spec

_IN_FLIGHT = 128 << 10  # bytes of K and V; with more, device memory delivers less
_EARLY_COLUMNS = 16  # whose weights fit, after the row maxima, under the weighted sum


class Inputs(NamedTuple):
    items: Any
    q: Any
    k: Any
    v: Any
    block_table: Any
    mask: Any
    sinks: Any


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
    rows = PerOperand(tiling.parts * ROWS, tiling.keys, tiling.keys)
    widths = PerOperand(spec.head_dim, spec.head_dim, spec.head_dim_v)
    stages = _stages(spec, PerOperand(*map(windows.copy_size, rows, widths)))
    shapes = [sync.RingShape(count, readers=tiling.parts) for count in stages]

    def body(inputs: Inputs, results: Results, buffers: Any, barriers: Any) -> None:
        rings, turns = sync.open_barriers(barriers, shapes, tiling.parts)
        block = _Block(spec, tiling, inputs, results, buffers, PerOperand(*rings), turns)
        feed = Feed(spec, tiling, inputs.items, lax.axis_index("core"), inputs.block_table)
        loaders = [
            lambda: feed.keys(inputs.k, buffers.k, block.rings.k),
            lambda: feed.queries(inputs.q, spec.layout_q, buffers.q, block.rings.q),
            lambda: feed.keys(inputs.v, buffers.v, block.rings.v),
        ]
        launch.run_roles(tiling.parts, lambda part: _Consumer(block, part).run(), loaders)

    buffers = PerOperand(
        *map(functools.partial(tiles.buffer, dtype=spec.dtype), stages, rows, widths)
    )
    (results,) = launch.kernel(
        body,
        "flash_attention_forward",
        interpret,
        out_type=(result_types(spec, plan),),
        scratch_types=(buffers, sync.barrier_scratch(shapes, tiling.parts, interpret)),
        grid=(plan.cores,),
        grid_names=("core",),
        num_threads=tiling.parts + 1,
        thread_name="warpgroup",
    )(inputs)
    if plan.merges is not None:
        results = merge_parts(spec, plan, results, interpret)
    return results.out, results.lse


def _stages(spec: Spec, sizes: PerOperand[int]) -> PerOperand[int]:
    """Q gets a second stage if it fits. In short rows, Q and the output are half of the traffic."""
    in_flight = _IN_FLIGHT // 2 if spec.max_kv <= SHORT_ROW else _IN_FLIGHT
    stages = max(in_flight // (sizes.k + sizes.v), 2)
    fits = 2 * sizes.q + stages * (sizes.k + sizes.v) <= tensors.SHARED_BYTES
    return PerOperand(2 if fits else 1, stages, stages)


@dataclasses.dataclass(frozen=True)
class _Block:
    """What the consumers of one thread block share."""

    spec: Spec
    tiling: Tiling
    inputs: Inputs
    results: Results
    buffers: PerOperand[Any]
    rings: PerOperand[sync.Ring]
    turns: sync.Turns


class _Flight(NamedTuple):
    """A consumer between two steps: the last block's weights are yet to be multiplied by V."""

    use: jax.Array  # of the K and V rings, for that block
    state: RowState
    weights: jax.Array
    q: jax.Array | None  # if it is held in registers


@dataclasses.dataclass(frozen=True)
class _Consumer:
    block: _Block
    part: jax.Array

    def run(self) -> None:
        block, zero = self.block, jnp.int32(0)
        core = lax.axis_index("core")
        block.turns.start(self.part)
        first = read_item(block.inputs.items, core)
        flight, _ = self._step(first, zero, first.first, zero, None)
        lax.while_loop(lambda carry: carry[0] != NONE, self._run_tile, (core, zero, flight))
        block.turns.finish(self.part)

    def _run_tile(self, carry: Any) -> Any:
        """Takes a tile from after its first scores to after the next tile's first scores."""
        row, tile, flight = carry
        items = self.block.inputs.items
        item = read_item(items, row)

        def within_tile(index: jax.Array, carry: Any) -> Any:
            flight, out = carry
            return self._step(item, tile, index, flight.use + 1, (flight, out), flight.state)

        out = registers.filled(0.0, self._out_width)
        flight, out = lax.fori_loop(item.first + 1, item.stop, within_tile, (flight, out))

        def onto_next_tile() -> Any:
            following = read_item(items, item.next)
            return self._step(following, tile + 1, following.first, flight.use + 1, (flight, out))

        def drain() -> Any:
            self.block.rings.v.wait(flight.use)
            last = tiles.result(self._start_sum(flight, out))
            self.block.rings.v.release(flight.use)
            return flight, last

        next_flight, out = lax.cond(item.next != NONE, onto_next_tile, drain)
        self._finish(read_item(items, row), flight.state, out)
        return item.next, tile + 1, next_flight

    def _step(
        self,
        item: Item,
        tile: jax.Array,
        index: jax.Array,
        use: jax.Array,
        earlier: tuple[_Flight, jax.Array] | None,
        state: RowState | None = None,
    ) -> tuple[_Flight, Any]:
        """Scores block `index` while adding the `earlier` block to its tile's output.

        `state` is given if both belong to one tile; the output is then brought to the new peak.
        """
        block, spec, rings = self.block, self.block.spec, self.block.rings
        depth, held = round_up(spec.head_dim, tiles.DEPTH_STEP), earlier and earlier[0].q
        q = Tile(block.buffers.q, rings.q.stage(tile), ROWS, depth, self.part * ROWS)
        if state is None:
            rings.q.wait(tile)
            held = tiles.load_tile(q) if self._holds_q else None
        rings.k.wait(use)
        with block.turns.turn(self.part):
            k = Tile(block.buffers.k, rings.k.stage(use), block.tiling.keys, depth)
            products = tiles.multiply(q if held is None else held, k.T)
            if earlier:
                rings.v.wait(earlier[0].use)
                weighted = self._start_sum(*earlier)
        scores = tiles.result(products, later=1 if earlier else 0)
        rings.k.release(use)
        if held is None:
            rings.q.release(tile, when=index + 1 >= item.stop)
        elif state is None:
            rings.q.release(tile)
        scores = softmax.shape_scores(spec, scores)
        scores = hide_keys(spec, block.tiling, block.inputs.mask, item, self.part, index, scores)
        step = softmax.begin(state or softmax.fresh_state(), scores, softmax.gain(spec))
        if earlier:
            weights = self._weights_beside_sum(step, scores, earlier[0].use)
            out = tiles.result(weighted)
            rings.v.release(earlier[0].use)
            out = out if state is None else out * across(step.decay, out)
        else:
            weights, out = step.weights(scores), None
        return _Flight(use, step.end(weights), tiles.narrow(weights, spec.dtype), held), out

    def _weights_beside_sum(
        self, step: softmax.Step, scores: jax.Array, use: jax.Array
    ) -> jax.Array:
        """Fixes how much of the softmax precedes the wait for the weighted sum.

        ptxas would wait first of all. What follows the wait, it interleaves with rescaling the sum.
        """
        if self.block.tiling.parts > 2:
            self.block.rings.v.hold_back(use)
            return step.weights(scores)
        early, late = registers.split_columns(scores, _EARLY_COLUMNS)
        early = step.weights(early)
        self.block.rings.v.hold_back(use)
        return registers.join_columns(early, step.weights(late))

    @property
    def _holds_q(self) -> bool:
        """Whether Q fits in registers, from where a product reads it with less power."""
        spec = self.block.spec
        return self.block.tiling.parts <= 2 and max(spec.head_dim, spec.head_dim_v) <= 128

    @property
    def _out_width(self) -> int:
        return int(self.block.inputs.v.shape[3])

    def _start_sum(self, flight: _Flight, out: jax.Array) -> tiles.Pending:
        stage = self.block.rings.v.stage(flight.use)
        v = Tile(self.block.buffers.v, stage, self.block.tiling.keys, self._out_width)
        return tiles.multiply(flight.weights, v, out)

    def _finish(self, item: Item, state: RowState, out: jax.Array) -> None:
        block, spec = self.block, self.block.spec
        token = item.token + self.part * block.tiling.part_tokens
        row_token, row_head = windows.split_row(block.tiling.heads)
        sink = None
        if block.inputs.sinks is not None:
            # Of a cut tile's parts, only the first counts the sink.
            opens = (item.slot == NONE) | (item.slot >= lax.axis_size("core"))
            sink = windows.gather(block.inputs.sinks, item.head + row_head)
            sink = sink + jnp.where(opens, 0.0, -jnp.inf)
        factor, lse = softmax.normalise(state, softmax.gain(spec), sink)
        real = token + row_token < item.q_len
        out = out * across(jnp.where(real, factor, 0.0), out)
        lse = jnp.where(real, lse, -jnp.inf)
        store_result(spec, block.tiling, block.results, item, self.part, out, lse)
