"""The grouped matmul for weights' gradients: it sums over each expert's rows."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import row_gather, smem, tma
from pallas_fa._gpu.barriers import Barrier, Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.moe.gpu import mainloop
from pallas_fa.moe.gpu.mainloop import BLOCK_K, BLOCKS, Tiling
from pallas_fa.moe.gpu.staging import Staging, Store
from pallas_fa.moe.gpu.work_queue import WorkQueue

_BAND = 8  # blocks of `right`'s columns that run together against each block of `left`'s


class Operands[T](NamedTuple):
    offsets: T  # int32 (E + 1,): each expert's first row
    left: T  # (1, rows, halves, N)
    right: T  # (1, rows, 1, K), or (tokens, K) with `tokens`
    tokens: T | None = None  # int32 (rows,): where in `right` each row is


class _Work(NamedTuple):
    expert: jax.Array
    row: jax.Array
    size: jax.Array  # in rows
    half: jax.Array
    left: jax.Array  # the first column of each operand
    right: jax.Array

    @property
    def steps(self) -> jax.Array:
        """An empty expert takes one step too, over zeros."""
        return jnp.maximum(divide(self.size + (BLOCK_K - 1), BLOCK_K)[0], 1)


def weight_grad(
    name: str,
    inputs: Operands[jax.Array],
    halves: range,
    tiling: Tiling,
    interpret: bool,
    transposed: bool = False,
) -> jax.Array:
    """Each expert's `left.T @ right` as (E, N, halves, K), or `transposed` as (E, K, halves, N)."""
    dtype, gathers = inputs.left.dtype, inputs.tokens is not None
    n, k = inputs.left.shape[-1], inputs.right.shape[-1]
    outer, inner = (k, n) if transposed else (n, k)
    out = jax.ShapeDtypeStruct((len(inputs.offsets) - 1, outer, len(halves), inner), dtype)
    buffers = [
        smem.tile_buffer(tiling.stages, BLOCK_K, tiling.panels * ROWS, dtype),
        smem.tile_buffer(tiling.stages, BLOCK_K, tiling.block_m, dtype),
        smem.tile_buffer(tiling.consumers * tiling.slots, ROWS, ROWS, dtype),
    ]
    block = functools.partial(_Block, halves, tiling, transposed)
    return mainloop.run(name, block, _Work, inputs, out, buffers, tiling, gathers, interpret)


@dataclasses.dataclass(frozen=True)
class _Block:
    halves: range
    tiling: Tiling
    transposed: bool
    inputs: Operands[Ref]
    out: Ref
    queue: WorkQueue[_Work]
    pipeline: Pipeline
    left_buffer: Ref
    right_buffer: Ref
    out_buffer: Ref

    def produce(self) -> None:
        offsets, left, right, tokens = self.inputs
        block_n, block_m = self.tiling.panels * ROWS, self.tiling.block_m
        per_half, rights = pl.cdiv(left.shape[-1], block_n), pl.cdiv(right.shape[-1], block_m)
        lefts = per_half * len(self.halves)

        def describe(index: jax.Array) -> _Work:
            expert, index = divide(index, lefts * rights)
            band, index = divide(index, lefts * _BAND)
            index, within = divide(index, jnp.minimum(rights - band * _BAND, _BAND))
            half, index = divide(index, per_half)
            row, columns = offsets[expert], (index * block_n, (band * _BAND + within) * block_m)
            return _Work(expert, row, offsets[expert + 1] - row, half, *columns)

        total = self.out.shape[0] * lefts * rights
        count = self.queue.produce(total, describe, self._load_tile, tokens is not None)
        self.pipeline.producer_tail(count)

    def _load_tile(self, work: _Work, count: jax.Array) -> jax.Array:
        _, left, right, tokens = self.inputs
        block_n, block_m, gathers = (
            self.tiling.panels * ROWS,
            self.tiling.block_m,
            tokens is not None,
        )
        size = tma.load_bytes(BLOCK_K, block_n + block_m * (not gathers))

        on_warp = mainloop.spread(gathers)

        def rows_of(step: Index) -> row_gather.Rows:
            if tokens is None:
                return []
            done = step * BLOCK_K
            return row_gather.read_rows(tokens, work.row + done, work.size - done, BLOCK_K)

        def load_step(step: jax.Array, rows: row_gather.Rows) -> row_gather.Rows:
            stage, done = self.pipeline.stage(count + step), step * BLOCK_K
            following = rows_of(step + 1)

            def load(ref: Ref, half: Index, column: Index, tile: Tile, barrier: Barrier) -> None:
                region = Slice(ref, False, 0, work.row + done, half, work.size - done, BLOCK_K)
                tma.load(region, tile, barrier, column=column)

            tile = Tile(self.left_buffer, stage, BLOCK_K, block_n)
            load_left = functools.partial(load, left, self.halves[0] + work.half, work.left, tile)
            tile = Tile(self.right_buffer, stage, BLOCK_K, block_m)
            with mainloop.fill(self.pipeline, count + step, size, gathers) as barrier:
                if gathers:
                    on_warp([lambda: load_left(barrier)])
                    row_gather.copy(right, rows, work.right, tile)
                else:
                    load_left(barrier)
                    load(right, 0, work.right, tile, barrier)
            return following

        lax.fori_loop(0, work.steps, load_step, rows_of(0))
        return count + work.steps

    def consume(self, consumer: jax.Array) -> None:
        tiling, width = self.tiling, self.inputs.left.shape[-1]
        out = Staging(self.out_buffer, consumer * tiling.slots, tiling.slots, self.transposed)
        own = [(consumer * BLOCKS + n) * ROWS for n in range(BLOCKS)]

        def operands(stage: jax.Array) -> mainloop.Operands:
            lefts = [Tile(self.left_buffer, stage, BLOCK_K, ROWS, column=n).T for n in own]
            return lefts, Tile(self.right_buffer, stage, BLOCK_K, tiling.block_m)

        def compute(work: _Work, count: jax.Array) -> None:
            both = (work.steps > tiling.stages) & (work.left + BLOCKS * ROWS < width)
            lead = jnp.where(both, tiling.lead, 0)
            sums = mainloop.multiply(self.pipeline, count, work.steps, operands, consumer, lead)
            out.begin()
            pieces = itertools.product(range(0, tiling.block_m, ROWS), range(BLOCKS))
            for batch, (start, n) in enumerate(pieces):
                place = work.left + own[n], work.right + start
                row, column = place[::-1] if self.transposed else place
                left = self.out.shape[1] - row
                region = Slice(self.out, False, work.expert, row, work.half, left, ROWS)
                out.send(batch, [Store(region, column, mainloop.columns(sums[n], start, ROWS))])

        def tile(work: _Work, count: jax.Array) -> jax.Array:
            skip = functools.partial(mainloop.skip, self.pipeline, count, work.steps)
            lax.cond(work.left + own[0] < width, lambda: compute(work, count), skip)
            return count + work.steps

        self.queue.consume(tile)
        out.begin()
