"""With a decay a head: all of a chunk's work that does not depend on the state, inside the scan.

The decay and the norms factor out of the dot products, so q and k stay as they were loaded. One
warp sums the decays, one takes the norms of q, and a solver warpgroup does the rest.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_fa._gpu import launch, registers, smem, threads
from pallas_fa._gpu.barriers import fence_for_async, sync_warpgroup
from pallas_fa._gpu.registers import broadcast_rows, downcast
from pallas_fa._gpu.smem import VECTOR_BYTES, Tile
from pallas_fa._gpu.wgmma import Pending, wgmma, wgmma_wait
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


def solve_all(work: Work) -> None:
    first, stride, turns = work.turns

    def shared_turn(index: jax.Array) -> None:
        step = first + stride * index
        work.pipelines.decays.wait(step)  # and so for the keys
        publish(work, step, _solve(work, step, _pairs(work, step)))

    def turn(step: jax.Array, pairs: jax.Array) -> jax.Array:
        """The next chunk's matmul goes before those that this one frees the scanners to begin."""
        work.pipelines.decays.wait(step)
        _solve(work, step, pairs)
        pl.when(step + 1 < turns)(lambda: work.pipelines.keys.wait(step + 1))
        started = _pairs(work, jnp.minimum(step + 1, turns - 1))
        publish(work, step)
        return wgmma_wait(started)

    if work.rank is not None:  # chunks come too fast for the keys to be there so early
        pl.loop(0, turns)(shared_turn)
        return

    @pl.when(turns > 0)
    def _() -> None:
        work.pipelines.keys.wait(first)
        lax.fori_loop(0, turns, turn, wgmma_wait(_pairs(work, first)))

    work.pipelines.solved.producer_tail(work.steps)


def _pairs(work: Work, step: jax.Array) -> Pending:
    """k's products with k and with q. A pair's earlier token is the row."""
    k = work.keys(step)[0]
    return wgmma(k, dataclasses.replace(k, rows=CHUNK * (1 + work.with_queries)).T)


def _solve(work: Work, step: jax.Array, pairs: Pending) -> jax.Array:
    """With `Work.one_term`, it returns whether it stored the solution's second term."""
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

    log_decay, total, beta = map(by_row, (Vector.LOG_DECAY, Vector.G, Vector.BETA))
    beta = beta if mode == "forward" else nonzero(beta)
    since_start, until_end = jnp.exp2(log_decay), jnp.exp2(total - log_decay)
    put(Vector.DECAY, jnp.exp2(total))
    decay = decays()
    kk = pairs if work.rank is None and not callable(pairs) else wgmma_wait(pairs)
    if work.with_queries:
        kk, kq = registers.split_columns(kk, CHUNK)
    norm = registers.full(1.0)
    if spec.normalize_qk:
        norm = matrices.inverse_norm(matrices.diagonal(kk))
    # A small beta is lost on the side of the float16 system that it scales. The gradients need
    # the other side of the solution precise: its rows in a replay, and its columns in reverse.
    reader, writer = (-norm * beta, norm) if mode == "reverse" else (-norm, norm * beta)
    put(Vector.READER, reader)
    put(Vector.WRITER, writer)
    put(Vector.READ, -norm * since_start)
    put(Vector.WRITE, until_end * (writer if mode == "forward" else norm))
    if mode != "forward":
        put(Vector.BETA, beta)
    sync_warpgroup()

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

    def terms(solution: jax.Array) -> list[jax.Array]:
        if mode == "reverse":
            solution *= by_column(Vector.BETA)
        elif mode == "replay":  # forwards, that beta is in the scores and in WRITE already
            solution = times_rows(solution, by_row(Vector.BETA))
        return inverse.in_two_terms(solution, k.dtype)

    def store(first: int, squares: list[jax.Array]) -> None:
        for tile, square in zip(work.solved(step)[first:], squares, strict=False):
            smem.store_tile(tile, square)

    def store_scores() -> None:
        work.pipelines.solved.acquire(step)
        store(2, scores)

    def refine() -> None:
        store(0, terms(inverse.refined(system, system_again())))

    if work.rank is None:  # which frees registers. A cluster's stage would not be free yet.
        store_scores()
    solution = inverse.inverse(system)
    solved = [downcast(solution, k.dtype)] if work.one_term else terms(solution)
    if work.rank is not None:
        store_scores()
    store(0, solved)
    if work.rank is not None:  # with the vote's barrier, this readies the stage for its copy
        fence_for_async()
    large = inverse.needs_two_terms(solved[0]) if work.one_term else inverse.compounds(solution)

    @pl.when(large)
    def _() -> None:
        if work.one_term:  # the second is made only here, or ptxas would make it for every chunk
            store(1, [downcast(solution - registers.upcast(solved[0]), k.dtype)])
            put(Vector.DECAY, -jnp.maximum(by_row(Vector.DECAY), jnp.finfo(jnp.float32).tiny))
            pl.when(inverse.compounds(solution))(refine)
        else:
            refine()
        sync_warpgroup(for_async=True)

    return large


def publish(work: Work, step: jax.Array, two_terms: ArrayLike = True) -> None:
    pipeline, first = work.pipelines.solved, work.solved(step)[0]
    if work.rank is None:
        fence_for_async()
        threads.sync_warp()
        pipeline.publish(step)
        return
    squares = jnp.where(two_terms, 3, 2) if work.one_term else 2 + work.with_queries
    blocks = [(first.address(), squares * first.panel_bytes)]
    blocks += [(smem.slot_address(*work.slot(Vector.QUERY, step)), Vector.LOG_DECAY * VECTOR_BYTES)]
    pl.when(launch.warp_index() == 0)(lambda: pipeline.publish_to_pair(step, blocks))
