"""The backward kernel: five matmuls a block, in the forward kernel's loop order.

dq stays in VMEM with its tile. dk and dv are float32 in HBM, transposed so that no block of scores
has to be, and each step adds to one block of them. Only one core touches a block, in a fixed order,
so the bits always repeat. dbias is summed in the same way, in the bias's own shape.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Operands, Saved, Spec
from pallas_fa.attention.scores import ScoreMod
from pallas_fa.attention.tpu import arrays, mask, matmul, softmax
from pallas_fa.attention.tpu.block import Block, load_columns, zero_padding
from pallas_fa.attention.tpu.launch import CORES, IN_HBM, Grid, Step
from pallas_fa.attention.tpu.operands import Optional, prepare
from pallas_fa.attention.tpu.producer import Buffers, Producer
from pallas_fa.attention.tpu.schedule import EMPTY, FULL, WorkTile, block_range
from pallas_fa.attention.tpu.softmax import tile_lanes
from pallas_fa.attention.tpu.tiling import LANES, Tiling, backward_tiling
from pallas_fa.attention.tpu.types import Index, Ref, aligned, vmem

_NUM_STAGES = 3  # a block of dk and dv is arriving, one is being added to, and one is leaving


class Inputs[T](NamedTuple):
    """Arrays, their block specs, or Refs. The shapes are those of the kernel's Refs."""

    q: T  # (1, rows, D)
    k: T  # all of it, in HBM
    v: T
    dout: T  # (1, rows, Dv)
    lse: T  # (1, 1, rows)
    delta: T
    optional: Optional[T]
    zeros: tuple[T, ...]  # become dk, dv and dbias


class Results[T](NamedTuple):
    dq: T
    dk: T  # (B, Nkv, D, Skv), in HBM
    dv: T
    dbias: T | None = None  # (cores or 1, B or 1, Nq or 1, rows or 1, keys), in HBM


class Scratch(NamedTuple):
    producer: Buffers
    ranges: mask.RowRanges
    staged: tuple[tuple[Ref, ...], ...]  # hi and lo of q, dout and their transposes
    lse: Ref  # times `lse_factor`; inf in rows that are padding, others' or have no key
    delta: Ref  # (rows, 128), like the LSE
    dq: Ref
    dkv: tuple[Ref, ...]  # (stages, D or rows, keys): blocks of dk, dv and dbias
    transfers: Any  # a semaphore a stage
    columns: dict[str, Ref]


def backward(
    spec: Spec,
    saved: Saved[jax.Array],
    operands: Operands,
    interpret: bool,
    tiling: Tiling | None = None,
) -> tuple[jax.Array, ...]:
    q, k, v, dout, lse, delta = saved
    tiling = tiling or backward_tiling(spec, operands.mask is not None, operands)
    spec, sequences, queries, keys = arrays.align_sequences(spec, operands.sequences, tiling)
    grid, optional, optional_blocks, columns = prepare(spec, operands, sequences, tiling, True)
    q, dout = (
        arrays.as_bits(arrays.pack_rows(arrays.to_heads(queries.align(x), layout), tiling))
        for x, layout in ((q, spec.layout_q), (dout, spec.layout_out))
    )
    k, v = (arrays.key_source(keys.align(x), spec, tiling) for x in (k, v))
    lse, delta = (arrays.pack_row_stats(queries.align(x, 1), spec, tiling) for x in (lse, delta))
    whole_blocks = pl.cdiv(spec.extent_kv, tiling.block_n) * tiling.block_n
    zeros = tuple(
        jnp.zeros_like(delta, shape=(*x.shape[:2], x.shape[3], whole_blocks)) for x in (k, v)
    )
    if spec.bias_grad:
        zeros += (jnp.zeros_like(delta, shape=_dbias_shape(grid, optional.streams["bias"].shape)),)
    inputs = Inputs(q, k, v, dout, lse, delta, optional, zeros)
    tiles = [grid.blocks(x, "shr.") for x in (q, dout)]
    row_stats, hbm = grid.blocks(lse, "sht.."), (IN_HBM,) * len(zeros)
    input_blocks: Inputs = Inputs(
        tiles[0], IN_HBM, IN_HBM, tiles[1], row_stats, row_stats, optional_blocks, hbm
    )
    results = Results(jax.ShapeDtypeStruct(q.shape, arrays.result_dtype(spec)), *zeros)

    def body(step: Step, inputs: Inputs[Ref], results: Results[Ref], scratch: Scratch) -> None:
        kv, streams = (inputs.k, inputs.v), inputs.optional.streams
        blocks = Producer(spec, tiling, step, kv, streams, scratch.producer, (True, True))
        head, mod = blocks.kv_head(step.group), softmax.score_mod(spec, operands)
        consumer = _Consumer(spec, tiling, step, head, mod, inputs, results, scratch)
        consumer.prologue()
        blocks.mainloop(consumer.step)
        consumer.epilogue()

    dq, dk, dv, dbias = grid.launch(
        body,
        "flash_attention_backward",
        None,
        (inputs, input_blocks),
        (results, Results(input_blocks.q, *hbm)),
        _scratch(spec, tiling, inputs, grid.work_tiles, columns),
        interpret,
        in_place=len(zeros),
    )
    dq = arrays.from_heads(arrays.unpack_rows(dq, spec, tiling), spec.layout_q)
    dk, dv = (
        keys.unalign(
            arrays.from_heads(x[..., : spec.extent_kv].mT, spec.layout_kv).astype(spec.dtype)
        )
        for x in (dk * spec.scale, dv)
    )
    gradients = queries.unalign(dq.astype(spec.dtype)), dk, dv
    if dbias is None or spec.bias_shape is None:
        return gradients
    rows, width = spec.bias_shape[2:]
    dbias = dbias.sum(0)[:, :, :rows]
    return *gradients, dbias.sum(3, keepdims=True) if width == 1 else dbias[..., :width]


def _dbias_shape(grid: Grid, bias: tuple[int, ...]) -> tuple[int, ...]:
    """Two cores that add to the same elements each get a copy, and so does each stage in flight."""
    shared = bias[1] == 1 if grid.shares_heads else bias[0] == 1 and grid.split is not None
    one_key = grid.spec.bias_shape is not None and grid.spec.bias_shape[3] == 1
    return CORES if shared else 1, *bias[:3], _NUM_STAGES * bias[3] if one_key else bias[3]


def _scratch(
    spec: Spec, tiling: Tiling, inputs: Inputs, work_tiles: WorkTile, columns: dict[str, Ref]
) -> Scratch:
    floats = functools.partial(vmem, jnp.float32)
    widths, terms = (spec.head_dim, spec.head_dim_v), 2 if spec.dtype == jnp.float16 else 1
    shapes = [(tiling.block_m, width) for width in widths]
    shapes += [shape[::-1] for shape in shapes]
    heights = *widths, *(min(dbias.shape[3], tiling.block_m) for dbias in inputs.zeros[2:])
    return Scratch(
        producer=Buffers.scratch(tiling, (inputs.k, inputs.v), inputs.optional.streams),
        ranges=mask.RowRanges.scratch(spec, tiling, work_tiles),
        staged=tuple((vmem(jnp.bfloat16, *shape),) * terms for shape in shapes),
        lse=floats(tiling.block_m, LANES),
        delta=floats(tiling.block_m, LANES),
        dq=floats(tiling.block_m, spec.head_dim),
        dkv=tuple(floats(_NUM_STAGES, height, tiling.block_n) for height in heights),
        transfers=pltpu.SemaphoreType.DMA((_NUM_STAGES,)),
        columns=columns,
    )


@dataclasses.dataclass(frozen=True)
class _Consumer:
    spec: Spec
    tiling: Tiling
    place: Step
    head: Index  # the KV head
    mod: ScoreMod
    inputs: Inputs[Ref]
    results: Results[Ref]
    scratch: Scratch

    @property
    def work(self) -> WorkTile:
        return self.place.work

    @property
    def _rows(self) -> pl.Slice:
        return pl.ds(0, self.tiling.block_m)

    def prologue(self) -> None:
        inputs, scratch = self.inputs, self.scratch
        first, stop = block_range(self.work, self.tiling.block_n)
        pl.when(stop > first)(lambda: self._fetch(stop - 1))
        scratch.ranges.fill(self.spec, self.tiling, self.work, self._rows)
        load_columns(inputs.optional, scratch.columns, self._rows)
        lane = lax.broadcasted_iota(jnp.int32, (1, self.tiling.block_m), 1)
        lse = inputs.lse[0]
        active = mask.owned(self.work, lane) & (lse != -jnp.inf)
        lse = softmax.lanes_to_rows(jnp.where(active, lse * self.mod.lse_factor, jnp.inf))
        scratch.lse[...] = lse
        scratch.delta[...] = softmax.lanes_to_rows(jnp.where(active, inputs.delta[0], 0))
        q, dout, q_t, dout_t = scratch.staged
        for given, plain, transposed in ((inputs.q, q, q_t), (inputs.dout, dout, dout_t)):
            x = matmul.widen(given[0])
            x = jnp.where(tile_lanes(lse, x) != jnp.inf, x, 0)
            for buffer, buffer_t, half in zip(
                plain, transposed, matmul.split(x, len(plain)), strict=True
            ):
                buffer[...], buffer_t[...] = half, half.T
        scratch.dq[...] = jnp.zeros(scratch.dq.shape, jnp.float32)

    def step(self, block: Index, k: Ref, v: Ref, streams: dict[str, Ref]) -> None:
        keys = self.tiling.block_n
        first, stop = block_range(self.work, keys)

        @pl.when(block > first)
        def _() -> None:
            stage_was_used = block - 1 + _NUM_STAGES < stop
            pl.when(stage_was_used)(lambda: self._wait(block - 1))
            self._fetch(block - 1)

        self._wait(block)
        if "real" in streams:
            zero_padding((k, v), streams["real"])
        add = functools.partial(self._add, block, k, v, streams)
        if self.place.kind is not None:
            kind = self.place.kind(block)
            whole = (kind == FULL) & mask.is_full(self.work, block * keys, keys)
            pl.when(whole)(lambda: add(masked=False))
            pl.when(~whole & (kind != EMPTY))(lambda: add(masked=True))
        elif self.scratch.ranges.stop is None:
            add(masked=False)
        elif self.spec.max_kv > keys:
            full = mask.is_full(self.work, block * keys, keys)
            lax.cond(full, lambda: add(masked=False), lambda: add(masked=True))
        else:
            add(masked=True)
        for hbm, buffer, semaphore in self._transfers(block):
            pltpu.make_async_copy(buffer, hbm, semaphore).start()

    def epilogue(self) -> None:
        work, dq = self.work, self.results.dq
        values = self.scratch.dq[...] * self.spec.scale
        others: float | jax.Array = 0.0
        if self.spec.layout_q == "TND":
            others = jnp.where(work.first_in_tile == 1, 0, dq[0].astype(jnp.float32))
        active = tile_lanes(self.scratch.lse[...], values) != jnp.inf
        dq[0] = jnp.where(active, values, others).astype(dq.dtype)
        # The next work tile may read the blocks that are still being written.
        first, stop = block_range(work, self.tiling.block_n)
        pl.loop(first, jnp.minimum(first + _NUM_STAGES, stop))(self._wait)

    def _transfers(self, block: Index) -> list[tuple[Ref, Ref, Ref]]:
        """A block of dk, dv and dbias: each one's place in HBM and in VMEM, and its semaphore."""
        keys, stage = self.tiling.block_n, lax.rem(block, _NUM_STAGES)
        outer = 0 if self.spec.layout_kv == "TND" else self.work.sequence
        index = outer, self.head, slice(None), pl.ds(aligned(block * keys, keys), keys)
        places = [self.results.dk.at[index], self.results.dv.at[index]]
        if (dbias := self.results.dbias) is not None and self.spec.bias_shape is not None:
            owners = self.place.core, self.work.sequence, self.place.group
            leading = (i if n > 1 else 0 for i, n in zip(owners, dbias.shape, strict=False))
            size, column = self.tiling.block_m, stage if self.spec.bias_shape[3] == 1 else block
            rows = pl.ds(aligned(self.work.tile * size, size), size)
            part = rows if dbias.shape[3] > 1 else slice(None)
            places.append(dbias.at[*leading, part, pl.ds(aligned(column * keys, keys), keys)])
        return [
            (hbm, buffer.at[stage], self.scratch.transfers.at[stage])
            for hbm, buffer in zip(places, self.scratch.dkv, strict=True)
        ]

    def _fetch(self, block: Index) -> None:
        for transfer in self._transfers(block):
            pltpu.make_async_copy(*transfer).start()

    def _wait(self, block: Index) -> None:
        """For the transfer, in either direction, that uses this block's stage."""
        for transfer in self._transfers(block):
            pltpu.make_async_copy(*transfer).wait()

    def _add(
        self, block: Index, k_ref: Ref, v_ref: Ref, streams: dict[str, Ref], masked: bool
    ) -> None:
        """One block's gradients."""
        scratch, mod, rows = self.scratch, self.mod, self._rows
        key = block * self.tiling.block_n
        q, dout, q_t, dout_t = (tuple(half[...] for half in x) for x in scratch.staged)
        k, v = matmul.hi_lo(k_ref[0]), matmul.hi_lo(v_ref[0])
        operands = self.inputs.optional, scratch.columns, streams
        options = Block(self.spec, *operands, 0, rows, pl.ds(0, self.tiling.block_n), key)
        scores, capped = options.scores(matmul.dot_nt(q, k), mod)
        if masked:
            scores = scratch.ranges.apply_mask(scores, rows, key, options.visible(scores))
        lse = tile_lanes(scratch.lse[...], scores)
        probs = mod.probs(scores, lse)
        if mod.natural:  # inactive rows may lie past the end of the array, and hold anything
            probs = jnp.where(lse == jnp.inf, 0, probs)
        dprobs, kept = matmul.dot_nt(dout, v), probs
        if (keep := options.keep(probs)) is not None:
            factor = jnp.where(keep, 1 / (1 - self.spec.dropout_rate), 0.0)
            dprobs, kept = dprobs * factor, probs * factor
        dscores = probs * (dprobs - tile_lanes(scratch.delta[...], scores))
        transfers = self._transfers(block)
        for _, dbias, _ in transfers[2:]:
            dbias[...] += dscores if dbias.shape[0] > 1 else dscores.sum(0, keepdims=True)
        hi_lo = matmul.split(mod.softcap_bwd(capped, dscores), len(k))
        scratch.dq[...] += matmul.dot(hi_lo, k)
        terms = matmul.dot(q_t, hi_lo), matmul.dot(dout_t, matmul.split(kept, len(k)))
        for (_, buffer, _), term in zip(transfers[:2], terms, strict=True):
            if masked:  # a NaN in this sequence must not reach keys that it cannot see
                column = key + lax.broadcasted_iota(jnp.int32, term.shape, 1)
                seen = (column >= self.work.first_key) & (column < self.work.stop_key)
                term = jnp.where(seen, term, 0)
            buffer[...] += term
