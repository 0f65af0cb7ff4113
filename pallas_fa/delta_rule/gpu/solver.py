"""With a decay a head: all of a chunk's work that does not depend on the state, inside the scan.

The decay and the norms factor out of the dot products, so q and k stay as they were loaded. One
warp sums the decays, one takes the norms of q, and a solver warpgroup does the rest.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, registers, smem
from pallas_fa._gpu.barriers import sync_warpgroup, wait_for_all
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
    warp.store_vector(*work.slot(Vector.TOTAL, step), [0 * x + total for x in log_decays])
    warp.sync()
    work.pipelines.decays.publish(step)


def normalize_queries(work: Work, step: jax.Array) -> None:
    work.pipelines.keys.wait(step)
    squares = warp.sum_of_squares(work.keys(step)[1])
    norms = [warp.rsqrt(x + NORM_EPSILON) * work.spec.scale for x in squares]
    warp.store_vector(*work.slot(Vector.Q_NORM, step), norms)
    warp.sync()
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

    # One matmul gives k's products with k and with q. A pair's earlier token is the row.
    # In a cluster the chunks come faster, and q's norms would not be ready yet.
    norms = [work.pipelines.norms] * (work.with_queries and spec.normalize_qk)
    early, late = (norms, []) if work.rank is None else ([], norms)
    wait_for_all([work.pipelines.decays, *early], step)  # and so for the keys
    pairs = wgmma(k, dataclasses.replace(k, rows=CHUNK * (1 + work.with_queries)).T)
    log_decay, total, beta = map(by_row, (Vector.LOG_DECAY, Vector.TOTAL, Vector.BETA))
    beta = beta if mode == "forward" else nonzero(beta)
    since_start, until_end = jnp.exp2(log_decay), jnp.exp2(total - log_decay)
    put(Vector.DECAY, jnp.exp2(total))
    later = by_column(Vector.LOG_DECAY)
    decay = jnp.exp2(later - broadcast_rows(log_decay, later))
    kk = wgmma_wait(pairs)
    if work.with_queries:
        kk, kq = registers.split_columns(kk, CHUNK)
    norm = matrices.inverse_norm(spec, lambda: matrices.diagonal(kk))
    # A small beta is lost on the side of the float16 system that it scales. The gradients need
    # the other side of the solution precise: its rows in a replay, and its columns in reverse.
    reader, writer = (-norm * beta, norm) if mode == "reverse" else (-norm, norm * beta)
    put(Vector.READER, reader)
    put(Vector.READ, -norm * since_start)
    put(Vector.WRITE, until_end * (writer if mode == "forward" else norm))
    if mode == "reverse":
        put(Vector.G, beta)
    sync_warpgroup()

    decay = times_rows(decay, writer)
    smem.store_tile(system.T, downcast(kk * decay * by_column(Vector.READER), system.dtype))
    scores = []
    if work.with_queries:
        q_norm: jax.Array | float = spec.scale
        if spec.normalize_qk:
            for pipeline in late:
                pipeline.wait(step)
            q_norm = by_row(Vector.Q_NORM)
        put(Vector.QUERY, since_start * q_norm)
        kq *= decay * (by_column(Vector.Q_NORM) if spec.normalize_qk else spec.scale)
        scores = [downcast(registers.mask_columns(kq, registers.row_index(), None, 0.0), k.dtype)]
    solution = inverse.inverse(system)
    if mode == "reverse":
        solution *= by_column(Vector.G)
    elif mode == "replay":  # forwards, that beta is in the scores and in WRITE already
        solution = times_rows(solution, beta)
    _publish(work, step, inverse.in_two_terms(solution, k.dtype) + scores)


def _publish(work: Work, step: jax.Array, solved: list[jax.Array]) -> None:
    pipeline, tiles = work.pipelines.solved, work.solved(step)[: len(solved)]

    def store() -> None:
        for tile, matrix in zip(tiles, solved, strict=True):
            smem.store_tile(tile, matrix)

    if work.rank is None:
        with pipeline.producer_store(step):
            store()
        return
    pipeline.acquire(step)
    store()
    sync_warpgroup(for_async=True)
    blocks = [(tiles[0].address(), len(tiles) * tiles[0].panel_bytes)]
    blocks += [(vectors.address(*work.slot(Vector.QUERY, step)), Vector.LOG_DECAY * VECTOR_BYTES)]
    pl.when(launch.warp_index() == 0)(lambda: pipeline.publish_to_pair(step, blocks))
