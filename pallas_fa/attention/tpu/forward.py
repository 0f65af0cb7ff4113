"""The forward kernel: a tile of queries stays in VMEM while its keys stream past."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.tpu import arrays, mask, matmul, producer, softmax
from pallas_fa.attention.tpu.launch import IN_HBM, Grid, Step
from pallas_fa.attention.tpu.schedule import Visit, block_range
from pallas_fa.attention.tpu.softmax import Scoring, across
from pallas_fa.attention.tpu.tiling import FEW_ROWS, LANES, ROW_STEP, Tiling, forward_tiling

_ALL = slice(None)
_PAUSE = 32  # blocks with no open step after one was undone, since its like may follow
_MASKED_KEYS = 512  # at a time, in a tile of many rows


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any
    sinks: Any


class Results(NamedTuple):
    out: Any
    lse: Any


class Sums(NamedTuple):
    """Of the weights, a share a lane, and of the weighted values."""

    weights: Any
    values: Any


class Scratch(NamedTuple):
    feed: producer.Buffers
    ranges: mask.Ranges
    q: tuple[Any, ...] | None  # the pieces of a float16 q, made once a visit
    peak: Any
    sums: Sums
    earlier_sums: Sums | None  # one head's, from before a step that may have to be undone
    pause: Any  # what is left of it


def forward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    plan: Any,
    interpret: bool,
    tiling: Tiling | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    del plan  # it shares rows among a GPU's many cores; the visits are this backend's plan
    dense, sinks = operands.mask, operands.sinks
    tiling = tiling or forward_tiling(spec, dense is not None)
    spec, sequences, queries, keys = arrays.spread_out(spec, operands.sequences, tiling)
    grid = Grid.of(spec, sequences, tiling, writes_keys=False)
    q = arrays.pack_rows(arrays.to_heads(queries.spread(q), spec.layout_q), tiling)
    inputs = Inputs(
        q=arrays.as_bits(q),
        k=arrays.key_source(keys.spread(k), spec, tiling),
        v=arrays.key_source(keys.spread(v), spec, tiling),
        mask=None if dense is None else arrays.mask_bits(dense, spec, tiling),
        sinks=None if sinks is None else arrays.sink_rows(sinks, tiling),
    )
    input_blocks = Inputs(
        q=grid.blocks(q, "shr."),
        k=IN_HBM,
        v=IN_HBM,
        mask=grid.blocks(inputs.mask, "sh.r."),
        sinks=grid.blocks(inputs.sinks, "ht.."),
    )
    statistic = jax.ShapeDtypeStruct(arrays.statistic_shape(spec, tiling), jnp.float32)
    results = Results(
        out=jax.ShapeDtypeStruct((*q.shape[:3], spec.head_dim_v), arrays.result_dtype(spec)),
        lse=statistic if spec.return_lse else None,
    )
    result_blocks = Results(grid.blocks(results.out, "shr."), grid.blocks(results.lse, "sht.."))

    def body(step: Step, inputs: Inputs, results: Results, scratch: Scratch) -> None:
        visitor = _Visitor(spec, tiling, step.visit, inputs, results, scratch)
        blocks = producer.Feed(
            spec, tiling, step, (inputs.k, inputs.v), scratch.feed, (False, True)
        )
        visitor.begin(step.first)
        blocks.walk(visitor.step)
        visitor.finish()

    out, lse = grid.launch(
        body,
        "flash_attention_forward",
        operands.block_table,
        (inputs, input_blocks),
        (results, result_blocks),
        _scratch(spec, tiling, inputs, grid.visits),
        interpret,
    )
    out = arrays.from_heads(arrays.unpack_rows(out, spec, tiling), spec.layout_out)
    if lse is not None:
        lse = queries.close(arrays.unpack_statistic(lse, spec, tiling), 1, -jnp.inf)
    return queries.close(out.astype(spec.dtype)), lse


def _scratch(spec: Spec, tiling: Tiling, inputs: Inputs, visits: Visit) -> Scratch:
    def sums(*heads: int) -> Sums:
        widths = (LANES, spec.head_dim_v)
        return Sums(*(pltpu.VMEM((*heads, tiling.rows, n), jnp.float32) for n in widths))

    q_piece = pltpu.VMEM((tiling.heads, tiling.rows, spec.head_dim), jnp.bfloat16)
    has_open_blocks = tiling.rows > FEW_ROWS and inputs.mask is None and spec.max_kv > tiling.keys
    return Scratch(
        feed=producer.Buffers.scratch(tiling, inputs.k, inputs.v),
        ranges=mask.Ranges.scratch(spec, tiling, visits),
        q=(q_piece, q_piece) if spec.dtype == jnp.float16 else None,
        peak=sums(tiling.heads).weights,
        sums=sums(tiling.heads),
        earlier_sums=sums() if has_open_blocks else None,
        pause=pltpu.SMEM((1,), jnp.int32),
    )


@dataclasses.dataclass(frozen=True)
class _Visitor:
    """One visit. Its methods take `heads`, one or all of the tile's, and `rows`, a slice of it."""

    spec: Spec
    tiling: Tiling
    visit: Visit
    inputs: Inputs
    results: Results
    scratch: Scratch

    def begin(self, first: Any) -> None:
        if self.scratch.earlier_sums is not None:
            # A pause that outlasts a visit lets one sequence change the last bits of the next.
            pause = self.scratch.pause
            pause[0] = 0 if self.spec.deterministic else jnp.where(first, 0, pause[0])
        if self._shares_tile:
            pl.when(self.visit.opens == 1)(self._blank_tile)
        self._with_rows(self._begin)

    def step(self, block: Any, k: Any, v: Any) -> None:
        key, may_try = block * self.tiling.keys, None
        if self.scratch.earlier_sums is not None:
            pause = self.scratch.pause[0]
            self.scratch.pause[0] = jnp.maximum(pause - 1, 0)
            has_peak = block < block_range(self.visit, self.tiling.keys)[1] - 1
            may_try = has_peak & mask.is_open(self.visit, key, self.tiling.keys) & (pause == 0)

        def advance(heads: Any, rows: pl.Slice) -> None:
            done: Any = False
            if may_try is not None and rows.size > FEW_ROWS:
                done = lax.cond(may_try, lambda: self._try_open_step(heads, rows, k, v), lambda: 0)
            pl.when(done == 0)(lambda: self._masked_step(heads, rows, key, k, v))

        self._with_rows(lambda rows: self._over_heads(advance, rows))

    def finish(self) -> None:
        self._with_rows(lambda rows: self._over_heads(self._finish, rows))

    @property
    def _shares_tile(self) -> bool:
        """Whether a visit may write only some of the tile's rows."""
        return self.spec.layout_q == "TND" or self.tiling.narrow > 0

    def _with_rows(self, action: Callable[[pl.Slice], None]) -> None:
        """Acts on the whole tile, or on a narrow part that holds all the visit's rows."""
        rows, narrow = self.tiling.rows, self.tiling.narrow
        if not narrow:
            return action(pl.ds(0, rows))
        start: Any = 0
        if not isinstance(self.visit.first_row, int):
            start = pl.multiple_of(
                jnp.minimum(self.visit.first_row & -ROW_STEP, rows - narrow), ROW_STEP
            )
        fits = self.visit.stop_row <= start + narrow
        lax.cond(fits, lambda: action(pl.ds(start, narrow)), lambda: action(pl.ds(0, rows)))

    def _over_heads(self, action: Callable[[Any, pl.Slice], None], rows: pl.Slice) -> None:
        if self.tiling.heads == 1:
            action(0, rows)
        elif rows.size <= FEW_ROWS:
            action(_ALL, rows)
        else:
            pl.loop(0, self.tiling.heads)(lambda head: action(head, rows))

    def _blank_tile(self) -> None:
        for result, value in zip(self.results, (0, -jnp.inf), strict=True):
            if result is not None:
                result[...] = jnp.full(result.shape, value, result.dtype)

    def _begin(self, rows: pl.Slice) -> None:
        self.scratch.ranges.fill(self.spec, self.tiling, self.visit, rows)
        if self.scratch.q is not None:
            self._over_heads(self._split_queries, rows)
        # Under an infinite peak, whatever the other rows hold cannot look like an overflow.
        peak = jnp.where(mask.owned(self.visit, mask.row_numbers(rows)), softmax.LOWEST, jnp.inf)
        self.scratch.peak[:, rows] = jnp.broadcast_to(peak, (self.tiling.heads, *peak.shape))
        for buffer in self.scratch.sums:
            buffer[:, rows] = jnp.zeros(
                (self.tiling.heads, rows.size, buffer.shape[-1]), jnp.float32
            )

    def _split_queries(self, heads: Any, rows: pl.Slice) -> None:
        pieces = matmul.pieces(self.inputs.q[heads, rows])
        for buffer, piece in zip(self.scratch.q or (), pieces, strict=True):
            buffer[heads, rows] = piece

    def _scores(self, heads: Any, rows: pl.Slice, k: jax.Array) -> jax.Array:
        q = tuple(piece[heads, rows] for piece in self.scratch.q or (self.inputs.q,))
        return Scoring.of(self.spec).shape(matmul.dot_rows(q, matmul.pieces(k)))

    def _masked_step(self, heads: Any, rows: pl.Slice, key: Any, k: Any, v: Any) -> None:
        """The usual online softmax. A long block goes in parts, whose phases then overlap."""
        keys = self.tiling.keys
        size = keys if rows.size <= FEW_ROWS else min(keys, _MASKED_KEYS)
        for start in range(0, keys, size):
            part = heads, pl.ds(start, size)
            self._add_masked(heads, rows, key + start, k[part], v[part])

    def _add_masked(self, heads: Any, rows: pl.Slice, key: Any, k: jax.Array, v: jax.Array) -> None:
        scratch, gain = self.scratch, Scoring.of(self.spec).gain
        bits = mask.read_bits(self.inputs.mask, heads, rows, key)
        scores = scratch.ranges.hide(self._scores(heads, rows, k), rows, key, bits)
        peak, decay = softmax.raise_peak(scores, scratch.peak[heads, rows], gain)
        scratch.peak[heads, rows] = peak
        terms = _weigh_values(scores, peak, gain, v)
        for buffer, term in zip(scratch.sums, terms, strict=True):
            buffer[heads, rows] = buffer[heads, rows] * across(decay, term) + term

    def _try_open_step(self, head: Any, rows: pl.Slice, k: Any, v: Any) -> jax.Array:
        """Adds a block that needs no mask, and leaves the peaks as they are. Returns 1 if it did.

        That saves the search for maxima and the rescaling, and lets a score become a weight as
        soon as it exists. If a score was too far above its peak, the sums are put back.
        """
        scratch, gain = self.scratch, Scoring.of(self.spec).gain
        assert scratch.earlier_sums is not None
        buffers = list(zip(scratch.sums, scratch.earlier_sums, strict=True))
        terms = _weigh_values(self._scores(head, rows, k[head]), scratch.peak[head], gain, v[head])
        for (buffer, earlier), term in zip(buffers, terms, strict=True):
            earlier[...] = before = buffer[head]
            buffer[head] = before + term
        overflowed = softmax.any_too_large(scratch.sums.weights[head])

        @pl.when(overflowed)
        def _() -> None:
            scratch.pause[0] = _PAUSE
            for buffer, earlier in buffers:
                buffer[head] = earlier[...]

        return jnp.where(overflowed, 0, 1)

    def _finish(self, heads: Any, rows: pl.Slice) -> None:
        scratch, (out, lse), visit = self.scratch, self.results, self.visit
        sink = None if self.inputs.sinks is None else self.inputs.sinks[heads, rows]
        shares, values = (buffer[heads, rows] for buffer in scratch.sums)
        gain = Scoring.of(self.spec).gain
        factor, row_lse = softmax.normalise(scratch.peak[heads, rows], shares, gain, sink)
        others = out[heads, rows].astype(jnp.float32) if self._shares_tile else 0.0
        own = mask.owned(visit, mask.row_numbers(rows, values.shape[-1]))
        out[heads, rows] = jnp.where(own, values * across(factor, values), others).astype(out.dtype)
        if lse is not None:
            lane = lax.broadcasted_iota(jnp.int32, (1, self.tiling.rows), 1)
            others = lse[heads] if self._shares_tile else -jnp.inf
            lse[heads] = jnp.where(
                mask.owned(visit, lane), _along_lanes(row_lse, rows, lane), others
            )


def _weigh_values(scores: jax.Array, peak: jax.Array, gain: float, v: jax.Array) -> Sums:
    weights, shares = softmax.weigh(scores, peak, gain)
    values = matmul.pieces(v)
    return Sums(shares, matmul.dot(matmul.split(weights, len(values)), values))


def _along_lanes(values: jax.Array, rows: pl.Slice, lane: jax.Array) -> jax.Array:
    """(..., rows, 128) as (..., 1, lanes), with each row's value in the lane of its number."""
    if rows.size > FEW_ROWS:
        return values.T[:1]
    diagonal = mask.row_numbers(rows, lane.shape[1]) == lane
    return jnp.where(diagonal, across(values, lane), 0).sum(axis=-2, keepdims=True)
