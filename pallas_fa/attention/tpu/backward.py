"""The backward kernel: five products a block, on the forward kernel's walk.

dq stays in VMEM with its tile. dk and dv are float32 in HBM, and each step adds to one block of
them. Only one core touches a block, in a fixed order, so the bits always repeat.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.tpu import arrays, feed, hiding, products, softmax
from pallas_fa.attention.tpu.launch import IN_HBM, Grid, Place, Scalars
from pallas_fa.attention.tpu.softmax import Scoring, across
from pallas_fa.attention.tpu.tiling import LANES, Tiling, backward_tiling
from pallas_fa.attention.tpu.visits import Visit, block_range

X = {}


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
    feed: feed.Buffers
    ranges: hiding.Ranges
    q: tuple[Any, ...]  # in pieces; these four are 0 or inert in rows that do not count
    dout: tuple[Any, ...]
    lse: Any  # to base 2
    delta: Any
    dq: Any
    terms: tuple[Any, ...]  # what a step adds to dk and to dv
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
    mask = operands.mask
    tiling = tiling or backward_tiling(spec, mask is not None)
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
        jnp.zeros_like(delta, shape=(*x.shape[:2], whole_blocks, x.shape[3])) for x in (k, v)
    )
    bits = None if mask is None else arrays.mask_bits(mask, spec, tiling)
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

    def body(
        place: Place, scalars: Scalars, inputs: Inputs, results: Results, scratch: Scratch
    ) -> None:
        keys = feed.Feed(grid, scalars, (inputs.k, inputs.v), scratch.feed, (True, True))
        visit, head = grid.visit(scalars, place.index), keys.key_head(place.group)
        visitor = _Visitor(spec, tiling, visit, head, inputs, results, scratch)
        visitor.begin()
        keys.walk(place, visit, visitor.step)
        visitor.finish()

    dq, dk, dv = grid.launch(
        body,
        "flash_attention_backward",
        None,
        (inputs, input_blocks),
        (results, Results(input_blocks.q, IN_HBM, IN_HBM)),
        _scratch(spec, tiling, inputs),
        interpret,
        in_place=len(zeros),
    )
    dq = arrays.from_heads(arrays.unpack_rows(dq, spec, tiling), spec.layout_q)
    dk, dv = (
        keys.close(arrays.from_heads(x[:, :, : spec.extent_kv], spec.layout_kv).astype(spec.dtype))
        for x in (dk * spec.scale, dv)
    )
    return queries.close(dq.astype(spec.dtype)), dk, dv


def _scratch(spec: Spec, tiling: Tiling, inputs: Inputs) -> Scratch:
    def rows(width: int, dtype: Any = jnp.float32) -> Any:
        return pltpu.VMEM((tiling.rows, width), dtype)

    def blocks(*slots: int) -> tuple[Any, ...]:
        return tuple(pltpu.VMEM((*slots, tiling.keys, width), jnp.float32) for width in widths)

    widths, pieces = (spec.head_dim, spec.head_dim_v), 2 if spec.dtype == jnp.float16 else 1
    return Scratch(
        feed=feed.Buffers.scratch(tiling, inputs.k, inputs.v),
        ranges=hiding.Ranges.scratch(spec, tiling),
        q=(rows(spec.head_dim, jnp.bfloat16),) * pieces,
        dout=(rows(spec.head_dim_v, jnp.bfloat16),) * pieces,
        lse=rows(LANES),
        delta=rows(LANES),
        dq=rows(spec.head_dim),
        terms=blocks(),
        totals=blocks(feed.SLOTS),
        transfers=pltpu.SemaphoreType.DMA((feed.SLOTS,)),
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
        scratch.ranges.fill(self.spec, self.tiling, self.visit, self._rows)
        lane = lax.broadcasted_iota(jnp.int32, (1, self.tiling.rows), 1)
        lse = inputs.lse[0]
        live = hiding.owned(self.visit, lane) & (lse != -jnp.inf)
        lse = softmax.along_rows(jnp.where(live, lse * softmax.LOG2_E, jnp.inf))
        scratch.lse[...] = lse
        scratch.delta[...] = softmax.along_rows(jnp.where(live, inputs.delta[0], 0))
        for given, staged in ((inputs.q, scratch.q), (inputs.dout, scratch.dout)):
            x = products.widen(given[0])
            x = jnp.where(across(lse, x) != jnp.inf, x, 0)
            for buffer, piece in zip(staged, products.split(x, len(staged)), strict=True):
                buffer[...] = piece
        scratch.dq[...] = jnp.zeros(scratch.dq.shape, jnp.float32)

    def step(self, block: Any, k: Any, v: Any) -> None:
        keys, slot = self.tiling.keys, block & 1
        _, stop = block_range(self.visit, keys)
        pl.when(block + feed.SLOTS < stop)(lambda: self._wait(slot))  # for the slot's last write
        for pair in self._transfers(block):
            pltpu.make_async_copy(*pair, self.scratch.transfers.at[slot]).start()
        if self.inputs.mask is None and self.spec.max_kv > keys:
            is_open = hiding.is_open(self.visit, block * keys, keys)
            lax.cond(is_open, lambda: self._add(None, k, v), lambda: self._add(block * keys, k, v))
        else:
            self._add(block * keys, k, v)
        self._wait(slot)
        for (home, total), term in zip(self._transfers(block), self.scratch.terms, strict=True):
            total[...] += term[...]
            pltpu.make_async_copy(total, home, self.scratch.transfers.at[slot]).start()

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
        pl.loop(first, jnp.minimum(first + feed.SLOTS, stop))(lambda block: self._wait(block & 1))

    def _transfers(self, block: Any) -> list[tuple[Any, Any]]:
        """A block of dk and of dv: each one's place in HBM and in VMEM."""
        keys = self.tiling.keys
        outer = 0 if self.spec.layout_kv == "TND" else self.visit.sequence
        index = outer, self.head, pl.ds(pl.multiple_of(block * keys, keys), keys)
        pairs = zip(self.results[1:], self.scratch.totals, strict=True)
        return [(home.at[index], total.at[block & 1]) for home, total in pairs]

    def _wait(self, slot: Any) -> None:
        for total in self.scratch.totals:  # a wait needs only the size
            pltpu.make_async_copy(
                total.at[slot], total.at[slot], self.scratch.transfers.at[slot]
            ).wait()

    def _add(self, key: Any, k: Any, v: Any) -> None:
        """One block's gradients. `key` is its first, or None if it needs no mask."""
        scratch, scoring, rows = self.scratch, Scoring.of(self.spec), self._rows
        q, dout = (tuple(piece[...] for piece in x) for x in (scratch.q, scratch.dout))
        k, v = products.pieces(k[0]), products.pieces(v[0])
        scores = shaped = scoring.shape(products.dot_rows(q, k))
        if key is not None:
            bits = hiding.read_bits(self.inputs.mask, 0, rows, key)
            scores = scratch.ranges.hide(scores, rows, key, bits)
        weights = jnp.exp2(scores * scoring.gain - across(scratch.lse[...], scores))
        dscores = weights * (products.dot_rows(dout, v) - across(scratch.delta[...], scores))
        if scoring.capped:
            dscores *= 1 - shaped * shaped
        pieces = products.split(dscores, len(k))
        scratch.dq[...] += products.dot(pieces, k)
        factors = (pieces, q), (products.split(weights, len(k)), dout)
        for buffer, pair in zip(scratch.terms, factors, strict=True):
            term = products.dot(*pair, transpose_a=True)
            if key is not None:  # a NaN in this sequence must not reach keys that it cannot see
                own = hiding.row_numbers(pl.ds(key, self.tiling.keys), term.shape[1])
                term = jnp.where(
                    (own >= self.visit.first_key) & (own < self.visit.stop_key), term, 0
                )
            buffer[...] = term
