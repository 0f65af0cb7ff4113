"""With a decay a channel: all of a chunk's work that does not depend on the state, as a kernel.

That is several times the scan's own work, and here every SM can share in it.
"""

import functools
import itertools
from typing import Any, NamedTuple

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
from pallas_fa._gpu.registers import downcast
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu import inverse, levels, matrices, solver, vectors
from pallas_fa.delta_rule.gpu.matrices import panel, times_rows
from pallas_fa.delta_rule.gpu.work import padded_width
from pallas_fa.delta_rule.problem import CHUNK, Spec, Tokens

_RANGE = 100.0  # log2 of the largest factor in an operand, which leaves room for q's and k's own
_BETA = 2  # its vector slot follows the decay's

type _Pair = tuple[jax.Array, jax.Array]


class Prepared[T](NamedTuple):
    """(chunk, value head, row, column): what the scan's `Buffers` hold."""

    k: T
    q: T
    written: T
    solution: T
    scores: T
    decay: T  # vector slots
    reverse_solution: T | None  # the same matrix, but accurate in the columns where beta is small


def of_chunk(ref: Ref, chunk: Index, head: Index) -> Slice:
    """In one of `Prepared`."""
    return Slice(ref, True, chunk, 0, head, CHUNK, CHUNK)


def prepare(
    spec: Spec, tokens: Tokens[jax.Array], chunks: jax.Array, for_gradients: bool, interpret: bool
) -> Prepared[jax.Array]:
    dtype, width, num_sms = tokens.q.dtype, padded_width(spec), backends.num_sms(interpret)

    def each_chunk(*shape: int, dtype: jnp.dtype = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(chunks), spec.heads_v, *shape), dtype)

    keys, square = each_chunk(CHUNK, width), each_chunk(CHUNK, CHUNK)
    decay = each_chunk(width // ROWS, ROWS, dtype=jnp.dtype(jnp.float32))
    solution = each_chunk(CHUNK, 2 * CHUNK)
    reverse = solution if for_gradients else None
    results = Prepared(keys, keys, keys, solution, square, decay, reverse)
    buffers = [
        smem.tile_buffer(3, CHUNK, width, dtype),
        smem.tile_buffer(1, CHUNK, width, jnp.float32),
        smem.tile_buffer(1, CHUNK, 3 * CHUNK, dtype),
        # On the device the system takes g's place, so that two thread blocks fit on an SM.
        smem.tile_buffer(1, CHUNK, CHUNK, inverse.DTYPE) if interpret else None,
        smem.vector_buffer(_BETA + 1),
    ]

    def roles(
        tokens: Tokens[Ref],
        chunks: Ref,
        results: Prepared[Ref],
        buffers: list[Ref],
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

        block = lax.axis_index("sm")
        place, regions = locate(block)
        ahead = locate(jnp.minimum(block + num_sms, blocks - 1))[1]
        run = functools.partial(_run, spec, regions, ahead, results, place, buffers, *pipelines)
        return [lambda _: pl.when(regions.k.count > 0)(run)]

    blocks, pipelines = len(chunks) * spec.heads_v, [PipelineShape(1, 1)]
    kernel = Kernel("delta_rule_prepare", blocks, [Warpgroups(1, None)], buffers, pipelines)
    return kernel.launch(roles, interpret, [results], tokens.without_v(), chunks)[0]


def _run(
    spec: Spec,
    regions: Tokens[Slice],
    ahead: Tokens[Slice],
    results: Prepared[Ref],
    place: _Pair,
    buffers: list[Ref],
    pipeline: Pipeline,
) -> None:
    width, slots, zero = padded_width(spec), buffers[4], jnp.int32(0)
    k, q, written = (Tile(buffers[0], n, CHUNK, width) for n in range(3))
    g = Tile(buffers[1], 0, CHUNK, width)
    system = panel(g, 0) if buffers[3] is None else Tile(buffers[3], 0, CHUNK, CHUNK)
    solution = Tile(buffers[2], 0, CHUNK, 2 * CHUNK)

    def load() -> None:
        with pipeline.producer_tma(zero, CHUNK * width * (4 + 2 * k.dtype.itemsize)) as barrier:
            for region, tile in ((regions.g, g), (regions.k, k), (regions.q, q)):
                tma.load(region, tile, barrier, once=True)

    def store(*pairs: tuple[Ref, Tile]) -> None:
        sync_warpgroup(for_async=True)

        @launch.on_first_warp
        def _() -> None:
            for ref, tile in pairs:
                tma.store(of_chunk(ref, *place), tile)

    launch.on_first_warp(load)
    beta = gmem.load(regions.beta)
    pipeline.wait(zero)
    k_norm, q_norm = (
        matrices.inverse_norm(spec, functools.partial(matrices.sum_of_squares, x)) for x in (k, q)
    )
    q_norm *= spec.scale
    beta = beta if results.reverse_solution is None else solver.nonzero(beta)
    vectors.store(slots, _BETA, beta)

    @launch.on_first_warp
    def _() -> None:  # for a thread block that will start soon
        for region in (ahead.g, ahead.k, ahead.q):
            tma.prefetch(region, 0)

    depth = levels.accumulate(g, slots, 0, _RANGE)
    panels = range(width // ROWS)

    def read(tile: Tile, index: int, norm: jax.Array) -> jax.Array:
        return times_rows(registers.upcast(smem.load_tile(panel(tile, index))), norm)

    def write(tile: Tile, index: int, values: jax.Array) -> None:
        smem.store_tile(panel(tile, index), downcast(values, tile.dtype))

    def add_level(level: levels.Level, totals: list[jax.Array]) -> list[jax.Array]:
        lefts: list[list[jax.Array]] = []
        for index in panels:
            later, keys = level.later(panel(g, index)), read(k, index, k_norm)
            write(written, index, keys * matrices.reciprocal(later))
            lefts.append([downcast(x * later, k.dtype) for x in (keys, read(q, index, q_norm))])
        sync_warpgroup(for_async=True)
        products: list[Any] = [None, None]
        for side, index in itertools.product(range(2), panels):
            products[side] = wgmma(lefts[index][side], panel(written, index).T, products[side])
        done = [wgmma_wait(x) for x in products]
        sync_warpgroup()
        return [
            total + downcast(level.mask(x), total.dtype)
            for total, x in zip(totals, done, strict=True)
        ]

    zeros = [downcast(registers.full(0.0, CHUNK), dtype) for dtype in (inverse.DTYPE, k.dtype)]
    pairs, scores = levels.fold(depth, _RANGE, add_level, zeros)
    smem.store_tile(panel(solution, 2).T, scores)
    for index in panels:
        (since_start, until_end), keys = levels.to_edges(panel(g, index)), read(k, index, k_norm)
        write(written, index, keys * until_end)
        write(k, index, -keys * since_start)
        write(q, index, read(q, index, q_norm) * since_start)
    store(
        (results.k, k),
        (results.q, q),
        (results.written, written),
        (results.scores, panel(solution, 2)),
    )
    launch.on_first_warp(lambda: vectors.start_store(results.decay, *place, slots))

    # Whichever side beta scales, a small beta is lost on that side of the float16 inverse. So each
    # direction of the scan gets the solution in which beta's other side is multiplied in last.
    pairs, by_column = -registers.upcast(pairs), smem.load_vector(slots, _BETA)

    def inverted(n: jax.Array) -> jax.Array:
        smem.store_tile(system, downcast(n, inverse.DTYPE))
        sync_warpgroup()
        return inverse.inverse(system)

    def store_solution(ref: Ref, matrix: jax.Array) -> None:
        for index, term in enumerate(inverse.in_two_terms(matrix, k.dtype)):
            smem.store_tile(panel(solution, index), term)
        store((ref, solution))

    store_solution(results.solution, times_rows(inverted(pairs * by_column), beta))
    if results.reverse_solution is not None:
        reverse = inverted(times_rows(pairs, beta)) * by_column
        tma.store_wait()
        sync_warpgroup()
        store_solution(results.reverse_solution, reverse)
    tma.store_wait()
