"""The forward kernel: a tile of queries stays in VMEM while its keys stream past."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Lse, Operands, Qkv, Spec
from pallas_fa.attention.scores import ScoreMod
from pallas_fa.attention.tpu import arrays, mask, matmul, prefill, softmax
from pallas_fa.attention.tpu.block import Block, load_columns, zero_padding
from pallas_fa.attention.tpu.launch import IN_HBM, Step
from pallas_fa.attention.tpu.operands import Optional, by_query_head, fold_channel_scale, prepare
from pallas_fa.attention.tpu.producer import Buffers, Producer
from pallas_fa.attention.tpu.schedule import EMPTY, FULL, WorkTile, block_range
from pallas_fa.attention.tpu.softmax import tile_lanes
from pallas_fa.attention.tpu.tiling import (
    FEW_ROWS,
    LANES,
    ROW_STEP,
    Tiling,
    forward_tiling,
    prefill_tiling,
)
from pallas_fa.attention.tpu.types import Flag, Heads, Index, Ref, vmem

_ALL = slice(None)
_BACKOFF = 32  # blocks that take the masked step after an overflow, since more may follow
_MASKED_KEYS = 512  # at a time, in a tile of many rows


class Inputs[T](NamedTuple):
    """Arrays, their block specs, or Refs. The shapes are those of the kernel's Refs."""

    q: T  # (heads, rows, D)
    k: T  # all of it, in HBM
    v: T  # in latent attention, k_rope
    optional: Optional[T]
    sinks: T | None  # (heads, rows, 128)
    q_rope: T | None


class Results[T](NamedTuple):
    out: T  # (heads, rows, Dv)
    lse: Lse | None  # (heads, 1, rows)


class Accumulators[T](NamedTuple):
    row_sum: T  # (heads, rows, 128)
    out: T  # (heads, rows, Dv), not yet normalised


class Scratch(NamedTuple):
    producer: Buffers
    ranges: mask.RowRanges
    q: tuple[Ref, ...] | None  # hi and lo of a float16 q, made once a work tile
    row_max: Ref
    acc: Accumulators[Ref]
    saved_acc: Accumulators[Ref] | None  # one head's, from before a step that may be undone
    backoff: Any  # in SMEM: the blocks of `_BACKOFF` that are left
    columns: dict[str, Ref]


def forward(
    spec: Spec,
    qkv: Qkv,
    operands: Operands,
    plan: object,
    interpret: bool,
    tiling: Tiling | None = None,
) -> tuple[jax.Array, Lse | None]:
    del plan  # it is for a GPU's SMs; the TPU has its own scheduler
    if tiling is None and prefill.takes(spec, operands) and (tiling := prefill_tiling(spec)):
        return prefill.forward(spec, qkv, operands, interpret, tiling)
    (q, k, v), sinks, latent = qkv, operands.sinks, operands.k_rope is not None
    tiling = tiling or forward_tiling(spec, operands.mask is not None, operands)
    spec, sequences, queries, keys = arrays.align_sequences(spec, operands.sequences, tiling)
    grid, optional, optional_blocks, columns = prepare(spec, operands, sequences, tiling, False)

    def as_tiles(x: jax.Array, scale: jax.Array | None) -> jax.Array:
        x = fold_channel_scale(arrays.to_heads(queries.align(x), spec.layout_q), scale, spec)
        return arrays.as_bits(arrays.pack_rows(x, tiling))

    q, q_rope = as_tiles(q, operands.k_scale), operands.q_rope
    inputs = Inputs(
        q=q,
        k=arrays.key_source(keys.align(k), spec, tiling),
        v=arrays.key_source(
            keys.align(v if operands.k_rope is None else operands.k_rope), spec, tiling
        ),
        optional=optional,
        sinks=None if sinks is None else arrays.sink_rows(sinks, tiling),
        q_rope=None if q_rope is None else as_tiles(q_rope, operands.k_rope_scale),
    )
    q_blocks, rope_blocks = (grid.blocks(x, "shr.") for x in (q, inputs.q_rope))
    sink_blocks = grid.blocks(inputs.sinks, "ht..")
    input_blocks: Inputs = Inputs(
        q_blocks, IN_HBM, IN_HBM, optional_blocks, sink_blocks, rope_blocks
    )
    # A scale of V that does not vary by token is applied to the output, before it is rounded.
    out_scale = None if operands.v_scale is None or operands.v_scale.ndim > 2 else operands.v_scale
    out_dtype = arrays.result_dtype(spec) if out_scale is None else jnp.float32
    row_stats = jax.ShapeDtypeStruct(arrays.row_stats_shape(spec, tiling), jnp.float32)
    results = Results(
        out=jax.ShapeDtypeStruct((*q.shape[:3], spec.head_dim_v), out_dtype),
        lse=((row_stats,) * 2 if spec.split_lse else row_stats) if spec.return_lse else None,
    )
    lse_blocks = jax.tree.map(lambda x: grid.blocks(x, "sht.."), results.lse)
    result_blocks = Results(grid.blocks(results.out, "shr."), lse_blocks)

    def body(step: Step, inputs: Inputs[Ref], results: Results[Ref], scratch: Scratch) -> None:
        mod, kv = softmax.score_mod(spec, operands), (inputs.k, inputs.v)
        consumer = _Consumer(spec, tiling, step.work, step.kind, mod, inputs, results, scratch)
        streams, zeroed = inputs.optional.streams, (latent, not latent)
        blocks = Producer(spec, tiling, step, kv, streams, scratch.producer, zeroed)
        consumer.prologue(step.first)
        blocks.mainloop(consumer.step)
        consumer.epilogue()

    out, lse = grid.launch(
        body,
        "flash_attention_forward",
        operands.block_table,
        (inputs, input_blocks),
        (results, result_blocks),
        _scratch(spec, tiling, inputs, grid.work_tiles, columns),
        interpret,
    )
    out = arrays.unpack_rows(out, spec, tiling)
    if out_scale is not None:
        out *= by_query_head(out_scale, spec)[:, None]
    out = arrays.from_heads(out, spec.layout_out)
    lse = jax.tree.map(
        lambda x: queries.unalign(arrays.unpack_row_stats(x, spec, tiling), 1, -jnp.inf), lse
    )
    return queries.unalign(out.astype(spec.dtype)), lse


def _scratch(
    spec: Spec, tiling: Tiling, inputs: Inputs, work_tiles: WorkTile, columns: dict[str, Ref]
) -> Scratch:
    def acc(*heads: int) -> Accumulators:
        widths = (LANES, spec.head_dim_v)
        return Accumulators(*(vmem(jnp.float32, *heads, tiling.block_m, n) for n in widths))

    q_half = vmem(jnp.bfloat16, tiling.heads, tiling.block_m, spec.head_dim)
    has_full_blocks = tiling.block_m > FEW_ROWS and spec.max_kv > tiling.block_n
    return Scratch(
        producer=Buffers.scratch(tiling, (inputs.k, inputs.v), inputs.optional.streams),
        ranges=mask.RowRanges.scratch(spec, tiling, work_tiles),
        q=(q_half, q_half) if spec.dtype == jnp.float16 else None,
        row_max=acc(tiling.heads).row_sum,
        acc=acc(tiling.heads),
        saved_acc=acc() if has_full_blocks else None,
        backoff=pltpu.SMEM((1,), jnp.int32),
        columns=columns,
    )


@dataclasses.dataclass(frozen=True)
class _Consumer:
    """Computes one work tile. Methods act on some `heads` and `rows` of its tile."""

    spec: Spec
    tiling: Tiling
    work: WorkTile
    kind: Callable[[Index], jax.Array] | None
    mod: ScoreMod
    inputs: Inputs[Ref]
    results: Results[Ref]
    scratch: Scratch

    def prologue(self, first: Flag) -> None:
        if self.scratch.saved_acc is not None:
            # A backoff that outlasts its tile lets one sequence change the last bits of the next.
            backoff = self.scratch.backoff
            backoff[0] = 0 if self.spec.deterministic else jnp.where(first, 0, backoff[0])
        if self._shares_tile:
            pl.when(self.work.first_in_tile == 1)(self._clear_tile)
        self._with_rows(self._prologue)

    def step(self, block: Index, k: Ref, v: Ref, streams: dict[str, Ref]) -> None:
        if self.kind is None:
            return self._step(block, k, v, streams, None)
        kind = self.kind(block)
        pl.when(kind != EMPTY)(lambda: self._step(block, k, v, streams, kind == FULL))

    def _step(
        self, block: Index, k: Ref, v: Ref, streams: dict[str, Ref], unmasked: Flag | None
    ) -> None:
        key, may_try = block * self.tiling.block_n, None
        if "real" in streams:
            zero_padding((k, v), streams["real"])
        if self.scratch.saved_acc is not None:
            backoff = self.scratch.backoff[0]
            self.scratch.backoff[0] = jnp.maximum(backoff - 1, 0)
            has_max = block < block_range(self.work, self.tiling.block_n)[1] - 1
            may_try = has_max & mask.is_full(self.work, key, self.tiling.block_n) & (backoff == 0)
            may_try = may_try if unmasked is None else may_try & unmasked

        def advance(heads: Heads, rows: pl.Slice) -> None:
            operands = self.inputs.optional, self.scratch.columns, streams
            whole = Block(self.spec, *operands, heads, rows, pl.ds(0, self.tiling.block_n), key)
            done: Index = False
            if may_try is not None and rows.size > FEW_ROWS:
                done = lax.cond(may_try, lambda: self._try_full_step(whole, k, v), lambda: 0)
            pl.when(done == 0)(lambda: self._masked_step(whole, k, v))

        self._with_rows(lambda rows: self._over_heads(advance, rows))

    def epilogue(self) -> None:
        self._with_rows(lambda rows: self._over_heads(self._epilogue, rows))

    @property
    def _shares_tile(self) -> bool:
        """Whether a work tile may write only some of the tile's rows."""
        return self.spec.layout_q == "TND" or self.tiling.narrow > 0

    def _with_rows(self, action: Callable[[pl.Slice], None]) -> None:
        """Acts on the whole tile, or on a narrow part that holds all the work tile's rows."""
        rows, narrow = self.tiling.block_m, self.tiling.narrow
        if not narrow:
            return action(pl.ds(0, rows))
        start: Index = 0
        if not isinstance(self.work.first_row, int):
            start = pl.multiple_of(
                jnp.minimum(self.work.first_row & -ROW_STEP, rows - narrow), ROW_STEP
            )
        fits = self.work.stop_row <= start + narrow
        lax.cond(fits, lambda: action(pl.ds(start, narrow)), lambda: action(pl.ds(0, rows)))

    def _over_heads(self, action: Callable[[Heads, pl.Slice], None], rows: pl.Slice) -> None:
        if self.tiling.heads == 1:
            action(0, rows)
        elif rows.size <= FEW_ROWS:
            action(_ALL, rows)
        else:
            pl.loop(0, self.tiling.heads)(lambda head: action(head, rows))

    def _clear_tile(self) -> None:
        for results, value in zip(self.results, (0, -jnp.inf), strict=True):
            for result in jax.tree.leaves(results):
                result[...] = jnp.full(result.shape, value, result.dtype)

    def _prologue(self, rows: pl.Slice) -> None:
        self.scratch.ranges.fill(self.spec, self.tiling, self.work, rows)
        load_columns(self.inputs.optional, self.scratch.columns, rows)
        if self.scratch.q is not None:
            self._over_heads(self._split_queries, rows)
        # Under an infinite row_max, whatever the other rows hold cannot look like an overflow.
        row_max = jnp.where(
            mask.owned(self.work, mask.row_numbers(rows)), softmax.lowest(self.mod), jnp.inf
        )
        shape = self.tiling.heads, rows.size
        self.scratch.row_max[:, rows] = jnp.broadcast_to(row_max, (*shape, LANES))
        for buffer in self.scratch.acc:
            buffer[:, rows] = jnp.zeros((*shape, buffer.shape[-1]), jnp.float32)

    def _split_queries(self, heads: Heads, rows: pl.Slice) -> None:
        hi_lo = matmul.hi_lo(self.inputs.q[heads, rows])
        for buffer, half in zip(self.scratch.q or (), hi_lo, strict=True):
            buffer[heads, rows] = half

    def _scores(self, block: Block, k: jax.Array, v: jax.Array) -> jax.Array:
        rows = block.heads, block.rows
        q = tuple(half[rows] for half in self.scratch.q or (self.inputs.q,))
        qk = block.dequantise("k_scale", matmul.dot_nt(q, matmul.hi_lo(k)))
        if self.inputs.q_rope is not None:
            rope = matmul.dot_nt(matmul.hi_lo(self.inputs.q_rope[rows]), matmul.hi_lo(v))
            qk += block.dequantise("k_rope_scale", rope)
        return block.scores(qk, self.mod)[0]

    def _softmax_pv(
        self, block: Block, scores: jax.Array, row_max: jax.Array, k: jax.Array, v: jax.Array
    ) -> Accumulators:
        probs, row_sum = softmax.exponentiate(scores, row_max, self.mod.scale_log2)
        values = matmul.hi_lo(v if self.inputs.q_rope is None else k)
        terms = matmul.split(block.for_values(probs), 1 if self.scratch.q is None else 2)
        return Accumulators(row_sum, matmul.dot(terms, values))

    def _masked_step(self, whole: Block, k: Ref, v: Ref) -> None:
        """The usual online softmax. A long block is split, so that MXU and VPU work overlap."""
        keys = self.tiling.block_n
        size = keys if whole.rows.size <= FEW_ROWS else min(keys, _MASKED_KEYS)
        for start in range(0, keys, size):
            block = dataclasses.replace(whole, part=pl.ds(start, size), key=whole.key + start)
            self._add_masked(block, k[block.heads, block.part], v[block.heads, block.part])

    def _add_masked(self, block: Block, k: jax.Array, v: jax.Array) -> None:
        scratch, scale_log2 = self.scratch, self.mod.scale_log2
        heads, rows, scores = block.heads, block.rows, self._scores(block, k, v)
        scores = scratch.ranges.apply_mask(scores, rows, block.key, block.visible(scores))
        row_max, rescale = softmax.update_max(scores, scratch.row_max[heads, rows], scale_log2)
        scratch.row_max[heads, rows] = row_max
        terms = self._softmax_pv(block, scores, row_max, k, v)
        for buffer, term in zip(scratch.acc, terms, strict=True):
            buffer[heads, rows] = buffer[heads, rows] * tile_lanes(rescale, term) + term

    def _try_full_step(self, block: Block, k_ref: Ref, v_ref: Ref) -> jax.Array:
        """Adds a full block under the stale row_max. Returns 1 if it did.

        That saves the max and the rescale, and a score can be exponentiated as soon as it exists.
        If one was too far above row_max, the accumulators are restored.
        """
        scratch, head = self.scratch, block.heads
        assert scratch.saved_acc is not None
        buffers = list(zip(scratch.acc, scratch.saved_acc, strict=True))
        k, v = k_ref[head], v_ref[head]
        terms = self._softmax_pv(block, self._scores(block, k, v), scratch.row_max[head], k, v)
        for (buffer, saved), term in zip(buffers, terms, strict=True):
            saved[...] = before = buffer[head]
            buffer[head] = before + term
        overflowed = softmax.any_too_large(scratch.acc.row_sum[head])

        @pl.when(overflowed)
        def _() -> None:
            scratch.backoff[0] = _BACKOFF
            for buffer, saved in buffers:
                buffer[head] = saved[...]

        return jnp.where(overflowed, 0, 1)

    def _epilogue(self, heads: Heads, rows: pl.Slice) -> None:
        scratch, (out, lses), work = self.scratch, self.results, self.work
        sink = None if self.inputs.sinks is None else self.inputs.sinks[heads, rows]
        row_sum, values = (buffer[heads, rows] for buffer in scratch.acc)
        row_max = scratch.row_max[heads, rows]
        factor, row_lse = softmax.finalize(row_max, row_sum, self.mod, sink)
        if self.spec.dropout_rate:
            factor *= 1 / (1 - self.spec.dropout_rate)
        others = out[heads, rows].astype(jnp.float32) if self._shares_tile else 0.0
        owned = mask.owned(work, mask.row_numbers(rows, values.shape[-1]))
        values = values * tile_lanes(factor, values)
        out[heads, rows] = jnp.where(owned, values, others).astype(out.dtype)
        for lse, term in zip(jax.tree.leaves(lses), jax.tree.leaves(row_lse), strict=False):
            lane = lax.broadcasted_iota(jnp.int32, (1, self.tiling.block_m), 1)
            others = lse[heads] if self._shares_tile else -jnp.inf
            lse[heads] = jnp.where(mask.owned(work, lane), _rows_to_lanes(term, rows, lane), others)


def _rows_to_lanes(values: jax.Array, rows: pl.Slice, lane: jax.Array) -> jax.Array:
    """(..., rows, 128) as (..., 1, lanes), with each row's value in the lane of its number."""
    if rows.size > FEW_ROWS:
        return values.T[:1]
    diagonal = mask.row_numbers(rows, lane.shape[1]) == lane
    return jnp.where(diagonal, tile_lanes(values, lane), 0).sum(axis=-2, keepdims=True)
