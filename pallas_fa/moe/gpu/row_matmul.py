"""The grouped matmul over rows: each expert's rows times its weights, then an epilogue.

It is persistent and warp-specialised. The producer loads weights by TMA, and rows by TMA or, if
they are gathered, by cp.async. A tile's mainloop is only as wide as the tile has rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem, registers, row_gather, smem, tma
from pallas_fa._gpu.barriers import Barrier, Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.moe.gpu import mainloop, widen
from pallas_fa.moe.gpu.mainloop import BLOCK_K, BLOCKS, Scales, Tiling
from pallas_fa.moe.gpu.schedule import Schedule, Work, work_tiles
from pallas_fa.moe.gpu.staging import Staging, Store
from pallas_fa.moe.gpu.work_queue import WorkQueue

_NARROW = 32  # rows of a tile


class Inputs[T](NamedTuple):
    """A matrix may have two halves, gate and up: along its third axis, or as two arrays."""

    schedule: Schedule[T]
    x: T  # (1, rows, halves, K), or (tokens, K) with `tokens`
    w: Sequence[T]  # (E, K, halves, N), or (E, N, halves, K) if transposed
    tokens: T | None = None  # int32 (rows,): where in x each row is
    saved: T | None = None  # (1, rows, 2, N), which the epilogue reads
    scales: Sequence[T] | None = (
        None  # float32, shaped like divisors of (*w.shape, 1), for each of `w`
    )
    bias: T | None = None  # float32 (E, halves, N, 1)
    extra: Any = None  # whatever else it reads

    @property
    def unrounded(self) -> bool:
        """Whether the epilogue has yet to scale the rows of an 8-bit x, by `extra`."""
        return self.scales is not None and self.extra is not None


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What an epilogue gets: two 16-bit (64 output columns, rows) matrices, and their place.

    With `Inputs.unrounded` they are float32, and their rows are in the order of `widen.columns`.
    """

    sums: Sequence[jax.Array]
    columns: Sequence[Index]  # the first of each
    work: Work  # narrowed to these rows
    saved: Callable[[int], list[jax.Array]]  # the halves of `Inputs.saved`, for one of `sums`

    def store(self, out: Ref, half: int, block: int, matrix: jax.Array) -> Store:
        """To (1, rows, halves, N), at the columns of `sums[block]`."""
        region = Slice(out, False, 0, self.work.row, half, self.work.size, matrix.shape[1])
        return Store(region, self.columns[block], matrix)


# (chunk, `Inputs.extra`, the outputs) -> batches of equally many stores
type Epilogue = Callable[[Chunk, Any, Any], Iterable[Sequence[Store]]]


def row_matmul(
    name: str,
    inputs: Inputs[jax.Array],
    epilogue: Epilogue,
    out_type: Sequence[jax.ShapeDtypeStruct | None],
    tiling: Tiling,
    interpret: bool,
    transposed: bool = False,
) -> list[jax.Array]:
    """Two halves of weights give gate and up or, if `transposed`, are both summed over."""
    dtype, gathers, features = inputs.x.dtype, inputs.tokens is not None, tiling.panels * ROWS
    block_k = SWIZZLE_BYTES // dtype.itemsize
    w_tile = (features, block_k) if transposed else (block_k, features)
    buffers = [
        smem.tile_buffer(tiling.stages, *w_tile, inputs.w[0].dtype),
        smem.tile_buffer(tiling.stages, tiling.block_m, block_k, dtype),
        smem.tile_buffer(tiling.consumers * tiling.slots, tiling.chunk, ROWS, dtype),
    ]
    block = functools.partial(_Block, epilogue, tiling, transposed)
    return mainloop.run(name, block, Work, inputs, out_type, buffers, tiling, gathers, interpret)


@dataclasses.dataclass(frozen=True)
class _Block:
    epilogue: Epilogue
    tiling: Tiling
    transposed: bool
    inputs: Inputs[Ref]
    outputs: Any
    queue: WorkQueue[Work]
    pipeline: Pipeline
    w_buffer: Ref
    x_buffer: Ref
    out_buffer: Ref

    @property
    def halves(self) -> list[tuple[Ref, int]]:
        return [(w, half) for w in self.inputs.w for half in range(w.shape[2])]

    @property
    def gated(self) -> bool:
        return len(self.halves) == 2 and not self.transposed

    @property
    def width(self) -> int:
        return int(self.inputs.w[0].shape[1 if self.transposed else 3])

    @property
    def depth(self) -> int:
        return int(self.inputs.x.shape[-1])

    def first_k(self, work: Work) -> Index:
        """With split-K, where in the weights the tile's split starts."""
        splits = self.tiling.splits
        return 0 if splits == 1 else divide(work.row, splits)[1] * self.depth

    @property
    def block_k(self) -> int:
        return int(self.x_buffer.shape[2])

    @property
    def ragged_edge(self) -> bool:
        """Whether the last block of columns may hold nothing for the second consumer."""
        return self.width * (1 + self.gated) % (self.tiling.panels * ROWS) != 0

    def column(self, work: Work, panel: Index) -> jax.Array:
        """The first output column of a panel of the weights' stage."""
        panel += work.block_n * self.tiling.panels
        return (panel >> 1 if self.gated else panel) * ROWS

    def place(self, panel: Index) -> Index:
        """Where in the stage a panel is. TMA brings 8-bit ones in pairs from the same half."""
        paired = self.inputs.scales is not None and self.gated
        return ((panel & 1) * 2 + (panel >> 1) if paired else panel) * ROWS

    def exists(self, work: Work) -> jax.Array:
        """Rows of no expert load nothing, and their sums are zero."""
        return (work.size > 0) & (work.expert >= 0) & (work.expert < self.inputs.w[0].shape[0])

    def saved_tile(self, count: jax.Array, panel: Index, half: int) -> Tile:
        """A chunk of `Inputs.saved` takes the place of the transposed weights in a stage."""
        chunk, stage = self.tiling.chunk, self.pipeline.stage(count)
        return Tile(self.w_buffer, stage, chunk, ROWS, (2 * panel + half) * chunk)

    def saved_steps(self, work: Work) -> Index:
        chunk = self.tiling.chunk
        return 0 if self.inputs.saved is None else divide(work.size + (chunk - 1), chunk)[0]

    # The producer

    def produce(self) -> None:
        blocks_n = pl.cdiv(self.width * (1 + self.gated), self.tiling.panels * ROWS)
        tiles = work_tiles(self.inputs.schedule, self.tiling.block_m, blocks_n, self.tiling.splits)
        gathers = self.inputs.tokens is not None
        self.pipeline.producer_tail(self.queue.produce(*tiles, self._load_tile, gathers))

    def _load_tile(self, work: Work, count: jax.Array) -> jax.Array:
        inputs, block_m, gathers = self.inputs, self.tiling.block_m, self.inputs.tokens is not None
        size = self.tiling.panels * ROWS * self.block_k * self.w_buffer.dtype.itemsize
        size += 0 if gathers else tma.load_bytes(block_m, BLOCK_K)
        on_warp = mainloop.spread(gathers)
        if inputs.tokens is not None:
            rows = row_gather.read_rows(inputs.tokens, work.row, work.size, block_m)

        first = work.row
        if inputs.schedule.total is None:  # a token's slots may all read the same rows
            first = divide(first, inputs.x.shape[1])[1]

        def load_step(half: int, step: jax.Array, count: jax.Array) -> jax.Array:
            stage, k = self.pipeline.stage(count), step * self.block_k
            tile = Tile(self.x_buffer, stage, block_m, self.block_k)
            with mainloop.fill(self.pipeline, count, size, gathers) as barrier:
                on_warp(self._weight_loads(work, half, k, stage, barrier))
                if gathers:
                    row_gather.copy(inputs.x, rows, k, tile, zeros=False)
                else:
                    region = Slice(inputs.x, False, 0, first, half, work.size, block_m)
                    tma.load(region, tile, barrier, column=k)
            return count + 1

        def load_saved(step: jax.Array, count: jax.Array) -> jax.Array:
            size = tma.load_bytes(2 * self.tiling.panels * self.tiling.chunk, ROWS)
            with mainloop.fill(self.pipeline, count, size, gathers) as barrier:
                on_warp(self._saved_loads(work, step, count, barrier))
            return count + 1

        for half in range(len(self.halves) if self.transposed else 1):
            steps = jnp.where(self.exists(work), pl.cdiv(self.depth, self.block_k), 0)
            count = lax.fori_loop(0, steps, functools.partial(load_step, half), count)
        if inputs.saved is not None:
            count = lax.fori_loop(0, self.saved_steps(work), load_saved, count)
        return count

    def _weight_loads(
        self, work: Work, half: int, k: jax.Array, stage: jax.Array, barrier: Barrier
    ) -> mainloop.Loads:
        if self.transposed:
            (w, half), first, rows = self.halves[half], self.column(work, 0), self.w_buffer.shape[1]
            region = Slice(w, False, work.expert, first, half, self.width - first, rows)
            tile = Tile(self.w_buffer, stage, rows, BLOCK_K)
            yield functools.partial(tma.load, region, tile, barrier, self.tiling.once, k)
            return
        columns, first = SWIZZLE_BYTES // self.w_buffer.dtype.itemsize, self.first_k(work) + k
        for panel in (n for n in range(self.tiling.panels) if self.place(n) % columns == 0):
            w, half = self.halves[panel % len(self.halves)]
            region = Slice(w, False, work.expert, first, half, self.depth - k, self.block_k)
            tile = Tile(self.w_buffer, stage, self.block_k, columns, column=self.place(panel))
            yield functools.partial(
                tma.load, region, tile, barrier, self.tiling.once, self.column(work, panel)
            )

    def _saved_loads(
        self, work: Work, step: jax.Array, count: jax.Array, barrier: Barrier
    ) -> mainloop.Loads:
        chunk, saved = self.tiling.chunk, self.inputs.saved
        assert saved is not None
        row, left = work.row + step * chunk, work.size - step * chunk
        for panel in range(self.tiling.panels):
            for half in range(2):
                region = Slice(saved, False, 0, row, half, left, chunk)
                tile = self.saved_tile(count, panel, half)
                yield functools.partial(
                    tma.load, region, tile, barrier, True, self.column(work, panel)
                )

    # The consumers

    def consume(self, consumer: jax.Array) -> None:
        out = Staging(self.out_buffer, consumer * self.tiling.slots, self.tiling.slots, True)
        steps = pl.cdiv(self.depth, self.block_k) * (len(self.halves) if self.transposed else 1)

        def tile(work: Work, count: jax.Array) -> jax.Array:
            def compute() -> None:
                sums = self._multiply(work, consumer, count, steps)
                out.begin()
                for start in range(0, self.tiling.block_m, self.tiling.chunk):
                    finish = functools.partial(self._finish, work, consumer, count + steps, sums)
                    pl.when(start < work.size)(functools.partial(finish, out, start))

            total = jnp.where(self.exists(work), steps, 0) + self.saved_steps(work)
            if not self.ragged_edge:
                compute()
            else:
                inside = self.column(work, consumer * BLOCKS) < self.width
                lax.cond(inside, compute, lambda: mainloop.skip(self.pipeline, count, total))
            return count + total

        self.queue.consume(tile)
        out.begin()

    def _multiply(
        self, work: Work, consumer: jax.Array, count: jax.Array, steps: int
    ) -> list[jax.Array]:
        block_m, widths, dtype = self.tiling.block_m, self.tiling.widths, self.out_buffer.dtype
        bias, (scales, last_scales) = self._bias(work, consumer), self._scales(work, consumer)
        lead: Index = self.tiling.lead if steps > self.tiling.stages else 0
        if self.ragged_edge:
            lead = jnp.where(self.column(work, BLOCKS) < self.width, lead, 0)

        def weights(stage: jax.Array, panel: jax.Array) -> Tile:
            if self.transposed:
                return Tile(self.w_buffer, stage, ROWS, BLOCK_K, row=panel * ROWS)
            return Tile(self.w_buffer, stage, self.block_k, ROWS, column=self.place(panel)).T

        def widened(stage: jax.Array, block: int, scale: jax.Array | None) -> jax.Array:
            return widen.load(weights(stage, consumer * BLOCKS + block).T, scale, dtype)

        def with_width(width: int) -> list[jax.Array]:
            def rows(stage: jax.Array) -> Tile:
                return Tile(self.x_buffer, stage, width, self.block_k).T

            def operands(stage: jax.Array) -> mainloop.Operands:
                return [weights(stage, consumer * BLOCKS + n) for n in range(BLOCKS)], rows(stage)

            if self.inputs.scales is None:
                sums = mainloop.multiply(self.pipeline, count, steps, operands, consumer, lead)
            else:
                sums = mainloop.multiply_widened(
                    self.pipeline, count, steps, scales, widened, rows, width <= _NARROW
                )
                for n, scale in enumerate(last_scales):
                    sums[n] = sums[n].astype(jnp.float32)
                    sums[n] *= 1 if scale is None else registers.broadcast_rows(scale, sums[n])
                if self.inputs.unrounded:
                    return [mainloop.pad_columns(x, block_m) for x in sums]
                sums = list(map(widen.restore_rows, sums))
            for n, values in enumerate(bias):
                sums[n] += registers.broadcast_rows(values, sums[n])
            # Rounding here also keeps the branches' accumulators apart. If they met, ptxas would
            # often serialise the wgmmas.
            rounded = [registers.downcast(x, dtype) for x in sums]
            return [mainloop.pad_columns(x, block_m) for x in rounded]

        def zeros() -> list[jax.Array]:
            zero = registers.full(0.0, block_m)
            return [zero if self.inputs.unrounded else registers.downcast(zero, dtype)] * BLOCKS

        branches = [functools.partial(with_width, n) for n in widths]
        which = jnp.where(
            self.exists(work), 1 + sum(jnp.int32(work.size > n) for n in widths[:-1]), 0
        )
        return lax.switch(which, [zeros, *branches])

    def _scales(self, work: Work, consumer: jax.Array) -> tuple[Callable[[Index], Scales], Scales]:
        """Those of a step's left operands; and those of the sums, where all steps would agree."""
        refs, shape, firsts = self.inputs.scales or (), self.inputs.w[0].shape, []
        for block in range(BLOCKS if refs else 0):
            ref = refs[block % len(refs)]
            experts, rows, halves, columns, _ = ref.shape
            column = self.column(work, consumer * BLOCKS + block) + widen.columns()
            column = divide(jnp.minimum(column, self.width - 1), self.width // columns)[0]
            expert = divide(jnp.where(self.exists(work), work.expert, 0), shape[0] // experts)[0]
            firsts.append((ref, (expert * (rows * halves) + block % halves) * columns + column))

        def scale(step: Index, ref: Ref, first: jax.Array) -> jax.Array:
            row = divide(self.first_k(work) + step * BLOCK_K, shape[1] // ref.shape[1])[0]
            return gmem.gather(ref, first + row * (ref.shape[2] * ref.shape[3]))

        def of_step(step: Index) -> Scales:
            return [scale(step, ref, at) if ref.shape[1] > 1 else None for ref, at in firsts]

        return of_step, [None if ref.shape[1] > 1 else scale(0, ref, at) for ref, at in firsts]

    def _bias(self, work: Work, consumer: jax.Array) -> list[jax.Array]:
        if (bias := self.inputs.bias) is None:
            return []
        values, expert = [], jnp.where(self.exists(work), work.expert, 0)
        for block in range(BLOCKS):
            first = (expert * bias.shape[1] + block % bias.shape[1]) * self.width
            column = self.column(work, consumer * BLOCKS + block) + registers.row_index()
            values.append(gmem.gather(bias, first + jnp.minimum(column, self.width - 1)))
        if self.tiling.splits > 1:  # the first adds it
            return [jnp.where(self.first_k(work) == 0, x, 0) for x in values]
        return values

    def _finish(
        self,
        work: Work,
        consumer: jax.Array,
        count: jax.Array,
        sums: list[jax.Array],
        out: Staging,
        start: int,
    ) -> None:
        """The epilogue of the chunk of rows from `start`."""
        index, panels = start // self.tiling.chunk, [consumer * BLOCKS + n for n in range(BLOCKS)]

        def saved(block: int) -> list[jax.Array]:
            if block == 0:
                self.pipeline.wait(count + index)
            tiles = [self.saved_tile(count + index, panels[block], half) for half in range(2)]
            return [smem.load_tile(tile.T) for tile in tiles]

        chunk = Chunk(
            [mainloop.columns(x, start, self.tiling.chunk) for x in sums],
            [self.column(work, panel) for panel in panels],
            work._replace(row=work.row + start, size=work.size - start),
            saved,
        )
        for n, stores in enumerate(self.epilogue(chunk, self.inputs.extra, self.outputs)):
            out.send(index * (1 + (self.inputs.saved is not None)) + n, stores)
        if self.inputs.saved is not None:
            self.pipeline.release(count + index)
