"""With a decay a head: all of a chunk's work that does not depend on the state, inside the scan.

The decay and the norms factor out of the dot products, so q and k stay as they were loaded. One
warp sums the decays, one takes the norms of q, and a solver warpgroup does the rest.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, registers, smem, threads
from pallas_fa._gpu.barriers import fence_for_async, sync_warpgroup
from pallas_fa._gpu.registers import broadcast_rows, downcast
from pallas_fa._gpu.smem import VECTOR_BYTES, Tile
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu import inverse, matrices, vectors, warp
from pallas_fa.delta_rule.gpu.matrices import times_rows
from pallas_fa.delta_rule.gpu.work import Vector, Work
from pallas_fa.delta_rule.problem import CHUNK, NORM_EPSILON

_LEAST_BETA = 2.0**-32


def nonzero(beta: jax.Array) -> jax.Array:
    """For the backward pass, which finds beta's gradient by dividing by beta."""
    return jnp.where(jnp.abs(beta) < _LEAST_BETA, _LEAST_BETA, beta)


def sum_decays(work: Work, step: jax.Array) -> None:
    work.pipelines.keys.wait(step)
    log_decays, total = warp.running_sum(warp.load_vector(*work.slot(Vector.G, step)))
    warp.store_vector(*work.slot(Vector.LOG_DECAY, step), log_decays)
    warp.store_vector(*work.slot(Vector.G, step), [0 * x + total for x in log_decays])
    threads.sync_warp()
    work.pipelines.decays.publish(step)


def normalize_queries(work: Work, step: jax.Array) -> None:
    work.pipelines.keys.wait(step)
    squares = warp.sum_of_squares(work.keys(step)[1])
    norms = [warp.rsqrt(x + NORM_EPSILON) * work.spec.scale for x in squares]
    warp.store_vector(*work.slot(Vector.Q_NORM, step), norms)
    threads.sync_warp()
    work.pipelines.norms.publish(step)


def solve(work: Work, step: jax.Array) -> None:
    spec, mode, k = work.spec, work.mode, work.keys(step)[0]
    assert work.buffers.system is not None
    system = Tile(work.buffers.system, 0, CHUNK, CHUNK)

    def by_row(vector: Vector) -> jax.Array:
        return vectors.by_row(*work.slot(vector, step))

    def by_column(vector: Vector) -> jax.Array:
        return smem.load_vector(*work.slot(vector, step))

    def put(vector: Vector, values: jax.Array) -> None:
        vectors.store(*work.slot(vector, step), values)

    def decays() -> jax.Array:
        later = by_column(Vector.LOG_DECAY)
        return jnp.exp2(later - broadcast_rows(by_row(Vector.LOG_DECAY), later))

    # One matmul gives k's products with k and with q. A pair's earlier token is the row.
    work.pipelines.decays.wait(step)  # and so for the keys
    pairs = wgmma(k, dataclasses.replace(k, rows=CHUNK * (1 + work.with_queries)).T)
    log_decay, total, beta = map(by_row, (Vector.LOG_DECAY, Vector.G, Vector.BETA))
    beta = beta if mode == "forward" else nonzero(beta)
    since_start, until_end = jnp.exp2(log_decay), jnp.exp2(total - log_decay)
    put(Vector.DECAY, jnp.exp2(total))
    decay = decays()
    kk = wgmma_wait(pairs)
    if work.with_queries:
        kk, kq = registers.split_columns(kk, CHUNK)
    squares = matrices.diagonal(kk)
    norm = matrices.inverse_norm(spec, squares)
    # A small beta is lost on the side of the float16 system that it scales. The gradients need
    # the other side of the solution precise: its rows in a replay, and its columns in reverse.
    reader, writer = (-norm * beta, norm) if mode == "reverse" else (-norm, norm * beta)
    put(Vector.READER, reader)
    put(Vector.WRITER, writer)
    put(Vector.READ, -norm * since_start)
    put(Vector.WRITE, until_end * (writer if mode == "forward" else norm))
    if mode != "forward":
        put(Vector.BETA, beta)
    reflects = matrices.any_above(-reader * writer * squares, inverse.REFLECTS)

    decay = times_rows(decay, writer)
    smem.store_tile(system.T, downcast(kk * decay * by_column(Vector.READER), system.dtype))
    scores = []
    if work.with_queries:
        q_norm: jax.Array | float = spec.scale
        if spec.normalize_qk:
            work.pipelines.norms.wait(step)
            q_norm = by_row(Vector.Q_NORM)
        put(Vector.QUERY, since_start * q_norm)
        kq *= decay * (by_column(Vector.Q_NORM) if spec.normalize_qk else spec.scale)
        scores = [matrices.upper_triangle(downcast(kq, k.dtype))]

    def system_again() -> jax.Array:  # there are no registers to keep it in
        kk = times_rows(wgmma_wait(wgmma(k, k.T)), by_row(Vector.WRITER)) * by_column(Vector.READER)
        return kk * decays()

    def with_beta(solution: jax.Array, beta: Callable[[jax.Array], jax.Array]) -> jax.Array:
        if mode == "forward":  # that beta is in the scores and in WRITE already
            return solution
        if mode == "replay":
            return times_rows(solution, beta(by_row(Vector.BETA)))
        return solution * beta(by_column(Vector.BETA))

    def terms(solution: jax.Array) -> list[jax.Array]:
        return inverse.in_two_terms(with_beta(solution, lambda x: x), k.dtype)

    def store(matrices: list[jax.Array]) -> None:
        for tile, matrix in zip(work.solved(step), matrices, strict=False):
            smem.store_tile(tile, matrix)

    solved = terms(inverse.inverse(system)) + scores
    work.pipelines.solved.acquire(step)
    store(solved)

    def stored() -> jax.Array:
        first, second = (registers.upcast(smem.load_tile(x)) for x in work.solved(step)[:2])
        return with_beta(first + second, jnp.reciprocal)

    @pl.when(reflects)
    def _() -> None:  # from shared memory, so that the usual case keeps its registers
        pl.when(inverse.compounds(stored()))(
            lambda: store(terms(inverse.refined(stored, system, system_again())))
        )

    publish(work, step)


def publish(work: Work, step: jax.Array) -> None:
    pipeline, first = work.pipelines.solved, work.solved(step)[0]
    if work.rank is None:
        fence_for_async()
        threads.sync_warp()
        pipeline.publish(step)
        return
    sync_warpgroup(for_async=True)
    blocks = [(first.address(), (2 + work.with_queries) * first.panel_bytes)]
    blocks += [(vectors.address(*work.slot(Vector.QUERY, step)), Vector.LOG_DECAY * VECTOR_BYTES)]
    pl.when(launch.warp_index() == 0)(lambda: pipeline.publish_to_pair(step, blocks))
