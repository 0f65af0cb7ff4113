"""With a decay a channel: all of a chunk's work that does not depend on the state.

That is more than the scan's own work. With many heads the scanners do it themselves. With few it is
a kernel of its own, in which every SM can share.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa import backends
from pallas_fa._gpu import gmem, launch, registers, smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape, sync_warpgroup
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups
from pallas_fa._gpu.registers import downcast, upcast
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import Pending, wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu import halves, inverse, levels, matrices, solver, vectors
from pallas_fa.delta_rule.gpu.matrices import panel, times_rows
from pallas_fa.delta_rule.gpu.work import Buffers, Mode, Stage, Vector, Work, padded_width
from pallas_fa.delta_rule.problem import CHUNK, Spec, Tokens

_RANGE = 116.0  # log2 of a level's largest factor. Its q and k have norms under 1.

type _Pair = tuple[jax.Array, jax.Array]
# k's products with k and then with q, where the row is a pair's earlier token. Then what each
# token's k and q were multiplied by for them.
type _Products = tuple[list[jax.Array], list[jax.Array]]


class Prepared[T](NamedTuple):
    """(chunk, value head, row, column): what the scan's `Buffers` hold."""

    k: T
    q: T
    written: T
    scores: T
    vectors: T
    solutions: dict[Mode, T]  # in two terms


class _Hooks(NamedTuple):
    """What the caller does while a chunk is prepared."""

    wait: Callable[[], None]  # until the stage holds k and q, and is otherwise free
    after_g: Callable[[], None] | None = None  # has been read
    after_keys: Callable[[], None] | None = None  # and the vectors are ready for TMA


def of_chunk(ref: Ref, chunk: Index, head: Index) -> Slice:
    """In an array of (chunk, value head, token, column)."""
    return Slice(ref, True, chunk, 0, head, CHUNK, CHUNK)


def prepare_in_scan(work: Work, tokens: Tokens[Ref], step: jax.Array) -> None:
    pipelines = work.pipelines

    def wait() -> None:
        pipelines.keys.wait(step)
        pipelines.solved.acquire(step)

    stage = Stage(work.spec, work.buffers, pipelines.keys.stage(step))
    gates = work.region(tokens.g, step), work.region(tokens.beta, step)

    def prefetch() -> None:  # any sooner, it would leave the L2 cache before its turn
        region = work.region(tokens.g, step + 2)
        pl.when(step + 2 < work.steps)(
            lambda: launch.on_first_warp(lambda: tma.prefetch(region, 0))
        )

    for solution in _solutions(stage, *gates, [work.mode], _Hooks(wait, after_g=prefetch)):
        _store_solution(stage, solution)
    solver.publish(work, step)


def prepare(
    spec: Spec, tokens: Tokens[jax.Array], chunks: jax.Array, modes: list[Mode], interpret: bool
) -> Prepared[jax.Array]:
    dtype, width, num_sms = tokens.q.dtype, padded_width(spec), backends.num_sms(interpret)

    def each_chunk(*shape: int, dtype: jnp.dtype = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(chunks), spec.heads_v, *shape), dtype)

    keys, square = each_chunk(CHUNK, width), each_chunk(CHUNK, CHUNK)
    slots = each_chunk(Vector.DECAY + width // ROWS, ROWS, dtype=jnp.dtype(jnp.float32))
    solutions = {mode: each_chunk(CHUNK, 2 * CHUNK) for mode in modes}
    results = Prepared(keys, keys, keys, square, slots, solutions)

    def roles(
        tokens: Tokens[Ref],
        chunks: Ref,
        results: Prepared[Ref],
        buffers: Buffers[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        def locate(block: jax.Array) -> tuple[_Pair, Tokens[Slice]]:
            chunk, head = divide(block, spec.heads_v)
            batch, token, length = (chunks[chunk, n] for n in range(3))
            heads = [divide(head, spec.group)[0]] * 2 + [head] * 3
            regions = (
                Slice(ref, spec.heads_first, batch, token, own, length, CHUNK)
                for ref, own in zip(tokens, heads, strict=True)
            )
            return (chunk, head), Tokens(*regions)

        block, stage = lax.axis_index("sm"), Stage(spec, buffers, 0)
        place, regions = locate(block)
        ahead = locate(jnp.minimum(block + num_sms, blocks - 1))[1]
        run = functools.partial(_run, stage, regions, ahead, results, place, *pipelines)
        return [lambda _: pl.when(regions.k.count > 0)(run)]

    blocks, pipelines = len(chunks) * spec.heads_v, [PipelineShape(1, 1)]
    buffers = Stage.buffers_for(spec, 1, dtype, interpret)
    kernel = Kernel("delta_rule_prepare", blocks, [Warpgroups(1, None)], buffers, pipelines)
    return kernel.launch(roles, interpret, [results], tokens.without_v(), chunks)[0]


def _run(
    stage: Stage,
    regions: Tokens[Slice],
    ahead: Tokens[Slice],
    results: Prepared[Ref],
    place: _Pair,
    pipeline: Pipeline,
) -> None:
    zero, modes = jnp.int32(0), sorted(results.solutions)

    @launch.on_first_warp
    def _() -> None:
        with pipeline.producer_tma(zero, 2 * tma.load_bytes(CHUNK, stage.width)) as barrier:
            for region, tile in zip((regions.k, regions.q), stage.keys, strict=False):
                tma.load(region, tile, barrier, once=True)
        for region in (ahead.g, ahead.k, ahead.q):  # for a thread block that will start soon
            tma.prefetch(region, 0)

    def store(*pairs: tuple[Ref, Tile]) -> None:
        @launch.on_first_warp
        def _() -> None:
            for ref, tile in pairs:
                tma.store(of_chunk(ref, *place), tile)

    def store_keys() -> None:
        store(*zip(results[:3], stage.keys, strict=True))
        launch.on_first_warp(lambda: vectors.start_store(results.vectors, *place, stage.slot(0)[0]))

    hooks = _Hooks(lambda: pipeline.wait(zero), after_keys=store_keys)
    solutions = _solutions(stage, regions.g, regions.beta, modes, hooks)
    for mode, solution in zip(modes, solutions, strict=True):
        if mode != modes[0]:
            tma.store_wait()
            sync_warpgroup()
        _store_solution(stage, solution)
        sync_warpgroup(for_async=True)
        scores = [(results.scores, stage.squares(2))] * (mode == modes[0])
        store((results.solutions[mode], stage.squares(0, 2)), *scores)
    tma.store_wait()


def _store_solution(stage: Stage, solution: jax.Array) -> None:
    for index, term in enumerate(inverse.in_two_terms(solution, stage.keys[0].dtype)):
        smem.store_tile(stage.squares(index), term)


def _solutions(
    stage: Stage,
    g: Slice,
    beta: Slice,
    modes: list[Mode],
    hooks: _Hooks,
) -> Iterator[jax.Array]:
    """Fills a stage, but for each mode's solution, which it yields.

    The norms stay out of the 16-bit operands. A rounded unit key is not quite one, and with beta
    near 2 a repeated key would compound that.
    """
    spec, sides = stage.spec, 1 if modes == ["replay"] else 2
    steps, betas = halves.load(g, stage.width), gmem.load(beta)
    hooks.wait()
    squares = list(map(matrices.sum_of_squares, stage.keys[:sides]))
    log_decay, steep = halves.accumulate(stage, steps, squares)
    if hooks.after_g:
        hooks.after_g()
    products, scales = lax.cond(
        steep, lambda: _by_levels(stage, g, squares), lambda: _by_halves(stage, log_decay, sides)
    )
    k_norm, *q_norm = (
        matrices.inverse_norm(x) if spec.normalize_qk else registers.full(1.0) for x in squares
    )
    betas, norm = betas if modes == ["forward"] else solver.nonzero(betas), k_norm / scales[0]
    slots = {Vector.READ: -k_norm, Vector.WRITE: k_norm, Vector.READER: -norm, Vector.BETA: betas}
    for query in (x * spec.scale for x in q_norm):
        slots |= {Vector.QUERY: query, Vector.Q_NORM: query / scales[1]}
    for vector, values in slots.items():
        vectors.store(*stage.slot(vector), values)
    sync_warpgroup(for_async=hooks.after_keys is not None)
    if hooks.after_keys:
        hooks.after_keys()

    def by_column(vector: Vector) -> jax.Array:
        return smem.load_vector(*stage.slot(vector))

    for kq in products[1:]:  # forwards, WRITE is in the solution
        kq = times_rows(kq, 1 / scales[0] if modes == ["forward"] else norm)
        scores = downcast(kq * by_column(Vector.Q_NORM), stage.keys[0].dtype)
        smem.store_tile(stage.squares(2), matrices.upper_triangle(scores))
    # Whichever side beta scales, a small beta is lost on that side of the float16 inverse. So each
    # direction of the scan gets the solution in which beta's other side is multiplied in last.
    system, pairs = panel(stage.system, 1), products[0] * by_column(Vector.READER)

    def transposed(mode: Mode) -> jax.Array:
        if mode == "reverse":
            return times_rows(pairs * by_column(Vector.BETA), norm)
        return times_rows(pairs, norm * betas)

    def solve(mode: Mode) -> jax.Array:
        smem.store_tile(system.T, downcast(transposed(mode), system.dtype))
        rough = inverse.inverse(system)
        needed = inverse.compounds(rough)
        return lax.cond(needed, lambda: inverse.refined(system, transposed(mode)), lambda: rough)

    for mode in modes:
        solution = solve(mode)
        if mode == "reverse":
            yield solution * by_column(Vector.BETA)
        else:
            yield times_rows(solution, betas * k_norm if mode == "forward" else betas)


def _by_halves(stage: Stage, log_decay: jax.Array, sides: int) -> _Products:
    earlier = halves.apply(stage, log_decay, sides)
    sync_warpgroup(for_async=True)
    started = [wgmma(k, halves.later_tokens(stage, n, sides).T) for n, k in enumerate(earlier)]
    done = list(map(wgmma_wait, started))
    parts = (registers.split_columns(x, halves.HALF) if sides > 1 else [x] for x in done)
    return list(map(registers.join_columns, *parts)), [registers.full(1.0)] * sides


def _by_levels(stage: Stage, g: Slice, squares: list[jax.Array]) -> _Products:
    """For any decay, and q and k of any size."""
    tiles, written, log_decay = stage.keys[: len(squares)], stage.keys[2], stage.log_decay
    panels, scales = range(stage.width // ROWS), list(map(matrices.exact_scale, squares))
    halves.store(log_decay, halves.load(g, stage.width))
    sync_warpgroup()
    depth = levels.accumulate(log_decay, *stage.slot(Vector.DECAY), _RANGE)

    def read(side: int, index: int) -> jax.Array:
        return upcast(smem.load_tile(panel(tiles[side], index)))

    def write(tile: Tile, index: int, values: jax.Array) -> None:
        smem.store_tile(panel(tile, index), downcast(values, tile.dtype))

    def add_level(level: levels.Level, totals: list[jax.Array]) -> list[jax.Array]:
        lefts: list[list[jax.Array]] = [[] for _ in tiles]
        for index in panels:
            later = level.later(panel(log_decay, index))
            for side, scale in enumerate(scales):
                values = times_rows(read(side, index), scale)
                if side == 0:
                    write(written, index, values * matrices.reciprocal(later))
                lefts[side].append(downcast(values * later, written.dtype))
        sync_warpgroup(for_async=True)

        def add(total: jax.Array, left: list[jax.Array]) -> jax.Array:
            product: Pending = wgmma(left[0], panel(written, 0).T)
            for index in panels[1:]:
                product = wgmma(left[index], panel(written, index).T, product)
            return total + downcast(level.mask(wgmma_wait(product)), total.dtype)

        totals = list(map(add, totals, lefts))
        sync_warpgroup()
        return totals

    zeros = [downcast(registers.full(0.0, CHUNK), inverse.DTYPE)] * len(tiles)
    totals = levels.fold(depth, _RANGE, add_level, zeros)
    for index in panels:
        since_start, until_end = levels.to_edges(panel(log_decay, index))
        write(written, index, read(0, index) * until_end)
        for side, tile in enumerate(tiles):
            write(tile, index, read(side, index) * since_start)
    sync_warpgroup()
    for side, total in enumerate(totals):
        smem.store_tile(panel(stage.system, side), total)
    sync_warpgroup()
    return [upcast(smem.load_tile(panel(stage.system, n).T)) for n in range(len(tiles))], scales
