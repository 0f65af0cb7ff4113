"""What every grouped matmul shares: the tile, the pipeline, and the consumers' loop over k.

A consumer warpgroup holds two accumulators of 64 rows. Their rows are a weight's columns and their
columns are tokens, because wgmma's width moves in small steps and its height does not.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, row_gather
from pallas_fa._gpu.barriers import Barrier, Pipeline, PipelineShape
from pallas_fa._gpu.launch import ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS, interpreted
from pallas_fa._gpu.persistent import Kernel, Role, consumers_and_producer, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.tile_counter import new_counter
from pallas_fa._gpu.types import Index, Ref, Registers, Scratch
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.moe.gpu import work_queue
from pallas_fa.moe.gpu.work_queue import WorkQueue

BLOCK_K = 64
_HAND_OVER = 8  # a named barrier that Mosaic leaves free
BLOCKS = 2  # accumulators of a consumer

type Loads = Iterable[Callable[[], None]]
type Operands = tuple[Sequence[Tile], Tile]  # each accumulator's left operand, and their right one
type Scales = list[jax.Array | None]  # for each accumulator, a value for each of its rows


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What affects only speed."""

    block_m: int  # the accumulators' width
    stages: int
    slots: int  # a consumer's staging buffers, of `chunk` x 64 values each
    chunk: int = 32  # accumulator columns that an epilogue takes at a time
    consumers: int = 2
    num_sms: int = 132
    once: bool = False  # whether weights leave the L2 cache first, as no other tile reads them
    lead: int = 0  # see `multiply`
    dynamic: bool = False  # see `WorkQueue`
    splits: int = 1  # of the depth, for one token. Each is a row of x and of the result.

    @property
    def widths(self) -> list[int]:
        """Those that the mainloop is compiled for. Narrow tiles wait for HBM, and need few."""
        return [
            n for n in range(16, self.block_m + 1, 16) if n % 32 == 0 or 3 * n > 2 * self.block_m
        ]

    @property
    def panels(self) -> int:
        """Left operands in a stage."""
        return self.consumers * BLOCKS


def run(
    name: str,
    block: Callable[..., Any],
    kind: type,
    inputs: object,
    out_type: object,
    buffers: Sequence[Scratch],
    tiling: Tiling,
    gathers: bool,
    interpret: bool,
) -> Any:
    """Launches `block(inputs, outputs, queue, pipeline, *buffers)` on work tiles of `kind`."""

    def roles(
        refs: object,
        counter: Ref | None,
        outputs: object,
        scratch: list[Ref],
        pipelines: list[Pipeline],
        _: object,
    ) -> list[Role]:
        queue: WorkQueue[Any] = WorkQueue(kind, pipelines[1], scratch[-1], counter)
        own = block(refs, outputs, queue, pipelines[0], *scratch[:-1])
        return [own.consume, (lambda _: own.produce()) if gathers else on_warps(own.produce)]

    shape = PipelineShape(
        tiling.stages,
        tiling.consumers,
        producer_warps=WARPGROUP_WARPS if gathers else 1,
        async_threads=WARPGROUP_THREADS * gathers,
    )
    kernel = Kernel(
        name,
        tiling.num_sms,
        consumers_and_producer(tiling.consumers),
        [*buffers, work_queue.buffer()],
        [shape, work_queue.shape(tiling.consumers, gathers)],
    )
    counter = new_counter() if tiling.dynamic and not interpret else None
    return kernel.launch(roles, interpret, [out_type], inputs, counter)[0]


@contextlib.contextmanager
def fill(pipeline: Pipeline, count: jax.Array, size: int, gathers: bool) -> Iterator[Barrier]:
    """`producer_tma` for one warp, or if it `gathers` for a warpgroup."""
    with pipeline.producer_tma(count, size // WARPGROUP_WARPS if gathers else size) as barrier:
        yield barrier
        if gathers:
            row_gather.arrive(barrier)


def spread(gathers: bool) -> Callable[[Loads], None]:
    """Runs TMA loads. A producer that `gathers` is a warpgroup, whose warps share them out."""
    warp = launch.warp_index() if gathers and not interpreted() else None

    def run(loads: Loads) -> None:
        for n, load in enumerate(loads):
            pl.when(True if warp is None else warp == n % WARPGROUP_WARPS)(load)

    return run


def multiply(
    pipeline: Pipeline,
    count: jax.Array,
    steps: Index,
    operands: Callable[[jax.Array], Operands],
    consumer: jax.Array,
    lead: Index,
) -> list[jax.Array]:
    """Sums the products of `steps` stages, at least one. Each starts before the last one ends.

    The first of two consumers runs the last `lead` steps alone, so that their epilogues come one
    after the other, each under the other's matmuls. `lead` is 0, or less than stages and steps.
    """

    def meet(operation: str, when: jax.Array) -> None:
        if not interpreted():
            text = f"@$0 bar.{operation} {_HAND_OVER}, {2 * WARPGROUP_THREADS};"
            launch.run_ptx(text, when)

    def start(at: jax.Array, sums: Sequence[jax.Array | None]) -> list[jax.Array]:
        pipeline.wait(at)
        lefts, right = operands(pipeline.stage(at))
        started = [wgmma(left, right, acc) for left, acc in zip(lefts, sums, strict=True)]
        return [acc() if callable(acc) else acc for acc in started]

    def step(at: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        meet("sync", (consumer == 1) & (at == count + steps - lead))
        sums = start(at, sums)
        if not interpreted():
            launch.run_ptx(f"wgmma.wait_group.sync.aligned {BLOCKS};")
        pipeline.release(at - 1)
        return sums

    sums = lax.fori_loop(count + 1, count + steps, step, start(count, [None] * BLOCKS))
    meet("arrive", (consumer == 0) & (lead > 0))
    sums = [wgmma_wait(acc) for acc in sums]
    pipeline.release(count + steps - 1)
    return sums


def multiply_widened(
    pipeline: Pipeline,
    count: jax.Array,
    steps: int,
    scales: Callable[[Index], Scales],
    left: Callable[[jax.Array, int, jax.Array | None], jax.Array],
    right: Callable[[jax.Array], Tile],
    narrow: bool,
) -> list[jax.Array]:
    """`multiply` for left operands in registers, whose `scales` are fetched a step ahead.

    If the tile is `narrow`, a step's products are fewer than its weights, so they take the scales.
    """

    def step(n: Index, carry: tuple[Sequence[Any], Scales]) -> tuple[Sequence[Any], Scales]:
        (sums, own), following = carry, scales(jnp.minimum(n + 1, steps - 1))
        late = [scale if narrow else None for scale in own]
        pipeline.wait(count + n)
        stage = pipeline.stage(count + n)
        started = [
            wgmma(left(stage, b, own[b]), right(stage), sums[b])
            if late[b] is None
            else wgmma(left(stage, b, None), right(stage))
            for b in range(BLOCKS)
        ]
        results = [wgmma_wait(acc) for acc in started]
        pipeline.release(count + n)
        for b, scale in enumerate(late):
            if scale is not None:
                results[b] *= broadcast_rows(scale, results[b])
                results[b] = results[b] if sums[b] is None else results[b] + sums[b]
        return results, following

    return list(lax.fori_loop(1, steps, step, step(0, ([None] * BLOCKS, scales(0))))[0])


def skip(pipeline: Pipeline, count: jax.Array, steps: Index) -> None:
    """Passes over stages that hold nothing for this consumer."""

    def step(at: jax.Array, _: None) -> None:
        pipeline.wait(at)
        pipeline.release(at)

    lax.fori_loop(count, count + steps, step, None)


def columns(matrix: jax.Array, start: int, count: int) -> jax.Array:
    """Of a matrix in registers, in multiples of 8."""
    if interpreted():
        return matrix[:, start : start + count]
    part, each = jax.ShapeDtypeStruct((ROWS, count), matrix.dtype), 8 // matrix.dtype.itemsize
    return launch.inline(lambda xs: [xs[start // each :][: count // each]], matrix, returns=[part])[
        0
    ]


def pad_columns(matrix: jax.Array, width: int) -> jax.Array:
    """Widens a matrix with undefined values."""
    if interpreted():
        return jnp.pad(matrix, ((0, 0), (0, width - matrix.shape[1])), constant_values=jnp.nan)

    def emit(xs: Registers) -> list[Registers]:
        more = range(len(xs), width * matrix.dtype.itemsize // 8)
        return [xs + [launch.ptx("", results=[xs[0].type])[0] for _ in more]]

    return launch.inline(emit, matrix, returns=[jax.ShapeDtypeStruct((ROWS, width), matrix.dtype)])[
        0
    ]
