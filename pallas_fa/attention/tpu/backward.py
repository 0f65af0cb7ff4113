"""The backward kernel: five products a block, on the forward kernel's walk.

dq stays in VMEM with its tile. dk and dv are float32 in HBM, transposed so that no block of scores
has to be, and each step adds to one block of them. Only one core touches a block, in a fixed order,
so the bits always repeat.
"""

from __future__ import annotations

import dataclasses
import functools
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
from pallas_fa.attention.tpu.tiling import LANES, Tiling, backward_tiling

_SLOTS = 3  # a block of dk and dv is arriving, one is being added to, and one is leaving


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    dout: Any
    lse: Any
    delta: Any
    mask: Any
    zeros: Any  # become dk and dv


class Results(NamedTuple):
    dq: Any
    dk: Any
    dv: Any


class Scratch(NamedTuple):
    feed: producer.Buffers
    ranges: mask.Ranges
    staged: tuple[Any, ...]  # the pieces of q, dout and their transposes; 0 in idle rows
    lse: Any  # to base 2; inf in idle rows: padding, other sequences' and those with no key
    delta: Any
    dq: Any
    totals: tuple[Any, ...]  # a block of dk and of dv on its way from HBM and back, in slots
    transfers: Any


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    lse: jax.Array,
    delta: jax.Array,
    dout: jax.Array,
    interpret: bool,
    tiling: Tiling | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    dense = operands.mask
    tiling = tiling or backward_tiling(spec, dense is not None)
    spec, sequences, queries, keys = arrays.spread_out(spec, operands.sequences, tiling)
    grid = Grid.of(spec, sequences, tiling, writes_keys=True)
    q, dout = (
        arrays.as_bits(arrays.pack_rows(arrays.to_heads(queries.spread(x), layout), tiling))
        for x, layout in ((q, spec.layout_q), (dout, spec.layout_out))
    )
    k, v = (arrays.key_source(keys.spread(x), spec, tiling) for x in (k, v))
    lse, delta = (arrays.pack_statistic(queries.spread(x, 1), spec, tiling) for x in (lse, delta))
    whole_blocks = pl.cdiv(spec.extent_kv, tiling.keys) * tiling.keys
    zeros = tuple(
        jnp.zeros_like(delta, shape=(*x.shape[:2], x.shape[3], whole_blocks)) for x in (k, v)
    )
    bits = None if dense is None else arrays.mask_bits(dense, spec, tiling)
    inputs = Inputs(q, k, v, dout, lse, delta, bits, zeros)
    input_blocks = Inputs(
        q=grid.blocks(q, "shr."),
        k=IN_HBM,
        v=IN_HBM,
        dout=grid.blocks(dout, "shr."),
        lse=grid.blocks(lse, "sht.."),
        delta=grid.blocks(delta, "sht.."),
        mask=grid.blocks(bits, "sh.r."),
        zeros=(IN_HBM, IN_HBM),
    )
    results = Results(jax.ShapeDtypeStruct(q.shape, arrays.result_dtype(spec)), *zeros)

    def body(step: Step, inputs: Inputs, results: Results, scratch: Scratch) -> None:
        blocks = producer.Feed(spec, tiling, step, (inputs.k, inputs.v), scratch.feed, (True, True))
        head = blocks.key_head(step.group)
        visitor = _Visitor(spec, tiling, step.visit, head, inputs, results, scratch)
        visitor.begin()
        blocks.walk(visitor.step)
        visitor.finish()

    dq, dk, dv = grid.launch(
        body,
        "flash_attention_backward",
        None,
        (inputs, input_blocks),
        (results, Results(input_blocks.q, IN_HBM, IN_HBM)),
        _scratch(spec, tiling, inputs, grid.visits),
        interpret,
        in_place=len(zeros),
    )
    dq = arrays.from_heads(arrays.unpack_rows(dq, spec, tiling), spec.layout_q)
    dk, dv = (
        keys.close(
            arrays.from_heads(x[..., : spec.extent_kv].mT, spec.layout_kv).astype(spec.dtype)
        )
        for x in (dk * spec.scale, dv)
    )
    return queries.close(dq.astype(spec.dtype)), dk, dv


def _scratch(spec: Spec, tiling: Tiling, inputs: Inputs, visits: Visit) -> Scratch:
    def floats(*shape: int) -> Any:
        return pltpu.VMEM(shape, jnp.float32)

    widths, pieces = (spec.head_dim, spec.head_dim_v), 2 if spec.dtype == jnp.float16 else 1
    shapes = [(tiling.rows, width) for width in widths] + [(width, tiling.rows) for width in widths]
    return Scratch(
        feed=producer.Buffers.scratch(tiling, inputs.k, inputs.v),
        ranges=mask.Ranges.scratch(spec, tiling, visits),
        staged=tuple((pltpu.VMEM(shape, jnp.bfloat16),) * pieces for shape in shapes),
        lse=floats(tiling.rows, LANES),
        delta=floats(tiling.rows, LANES),
        dq=floats(tiling.rows, spec.head_dim),
        totals=tuple(floats(_SLOTS, width, tiling.keys) for width in widths),
        transfers=pltpu.SemaphoreType.DMA((_SLOTS,)),
    )


@dataclasses.dataclass(frozen=True)
class _Visitor:
    spec: Spec
    tiling: Tiling
    visit: Visit
    head: Any  # of the keys
    inputs: Inputs
    results: Results
    scratch: Scratch

    @property
    def _rows(self) -> pl.Slice:
        return pl.ds(0, self.tiling.rows)

    def begin(self) -> None:
        inputs, scratch = self.inputs, self.scratch
        first, stop = block_range(self.visit, self.tiling.keys)
        pl.when(stop > first)(lambda: self._fetch(stop - 1))
        scratch.ranges.fill(self.spec, self.tiling, self.visit, self._rows)
        lane = lax.broadcasted_iota(jnp.int32, (1, self.tiling.rows), 1)
        lse = inputs.lse[0]
        live = mask.owned(self.visit, lane) & (lse != -jnp.inf)
        lse = softmax.along_rows(jnp.where(live, lse * softmax.LOG2_E, jnp.inf))
        scratch.lse[...] = lse
        scratch.delta[...] = softmax.along_rows(jnp.where(live, inputs.delta[0], 0))
        q, dout, q_t, dout_t = scratch.staged
        for given, plain, transposed in ((inputs.q, q, q_t), (inputs.dout, dout, dout_t)):
            x = matmul.widen(given[0])
            x = jnp.where(across(lse, x) != jnp.inf, x, 0)
            for buffer, buffer_t, piece in zip(
                plain, transposed, matmul.split(x, len(plain)), strict=True
            ):
                buffer[...], buffer_t[...] = piece, piece.T
        scratch.dq[...] = jnp.zeros(scratch.dq.shape, jnp.float32)

    def step(self, block: Any, k: Any, v: Any) -> None:
        keys = self.tiling.keys
        first, stop = block_range(self.visit, keys)

        @pl.when(block > first)
        def _() -> None:
            slot_was_used = block - 1 + _SLOTS < stop
            pl.when(slot_was_used)(lambda: self._wait(block - 1))
            self._fetch(block - 1)

        self._wait(block)
        if self.inputs.mask is None and self.scratch.ranges.stop is None:
            self._add(block, k, v, masked=False)
        elif self.inputs.mask is None and self.spec.max_kv > keys:
            is_open = mask.is_open(self.visit, block * keys, keys)
            lax.cond(
                is_open, *(functools.partial(self._add, block, k, v, x) for x in (False, True))
            )
        else:
            self._add(block, k, v, masked=True)
        for home, total, semaphore in self._transfers(block):
            pltpu.make_async_copy(total, home, semaphore).start()

    def finish(self) -> None:
        visit, dq = self.visit, self.results.dq
        values = self.scratch.dq[...] * self.spec.scale
        others: Any = 0.0
        if self.spec.layout_q == "TND":
            others = jnp.where(visit.opens == 1, 0, dq[0].astype(jnp.float32))
        live = across(self.scratch.lse[...], values) != jnp.inf
        dq[0] = jnp.where(live, values, others).astype(dq.dtype)
        # The next visit may read the blocks that are still being written.
        first, stop = block_range(visit, self.tiling.keys)
        pl.loop(first, jnp.minimum(first + _SLOTS, stop))(self._wait)

    def _transfers(self, block: Any) -> list[tuple[Any, Any, Any]]:
        """A block of dk and of dv: each one's place in HBM and in VMEM, and its semaphore."""
        keys, slot = self.tiling.keys, lax.rem(block, _SLOTS)
        outer = 0 if self.spec.layout_kv == "TND" else self.visit.sequence
        index = outer, self.head, slice(None), pl.ds(pl.multiple_of(block * keys, keys), keys)
        return [
            (home.at[index], total.at[slot], self.scratch.transfers.at[slot])
            for home, total in zip(self.results[1:], self.scratch.totals, strict=True)
        ]

    def _fetch(self, block: Any) -> None:
        for transfer in self._transfers(block):
            pltpu.make_async_copy(*transfer).start()

    def _wait(self, block: Any) -> None:
        """For the transfer, in either direction, that uses this block's slot."""
        for transfer in self._transfers(block):
            pltpu.make_async_copy(*transfer).wait()

    def _add(self, block: Any, k: Any, v: Any, masked: bool) -> None:
        """One block's gradients."""
        scratch, scoring, rows = self.scratch, Scoring.of(self.spec), self._rows
        key = block * self.tiling.keys
        q, dout, q_t, dout_t = (tuple(piece[...] for piece in x) for x in scratch.staged)
        k, v = matmul.pieces(k[0]), matmul.pieces(v[0])
        scores = shaped = scoring.shape(matmul.dot_rows(q, k))
        if masked:
            bits = mask.read_bits(self.inputs.mask, 0, rows, key)
            scores = scratch.ranges.hide(scores, rows, key, bits)
        weights = jnp.exp2(scores * scoring.gain - across(scratch.lse[...], scores))
        dscores = weights * (matmul.dot_rows(dout, v) - across(scratch.delta[...], scores))
        if scoring.capped:
            dscores *= 1 - shaped * shaped
        pieces = matmul.split(dscores, len(k))
        scratch.dq[...] += matmul.dot(pieces, k)
        terms = matmul.dot(q_t, pieces), matmul.dot(dout_t, matmul.split(weights, len(k)))
        for (_, total, _), term in zip(self._transfers(block), terms, strict=True):
            if masked:  # a NaN in this sequence must not reach keys that it cannot see
                own = key + lax.broadcasted_iota(jnp.int32, term.shape, 1)
                seen = (own >= self.visit.first_key) & (own < self.visit.stop_key)
                term = jnp.where(seen, term, 0)
            total[...] += term
