"""The scan over a sequence's chunks: its thread blocks, and the warps that load and store."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa import backends
from pallas_fa._gpu import smem, tma
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape, fence_for_async
from pallas_fa._gpu.launch import ROWS, WARPGROUP_WARPS, divide
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups, on_warps
from pallas_fa._gpu.smem import VECTOR_BYTES, Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._math import cdiv
from pallas_fa.delta_rule.gpu import inverse, solver, vectors, warp
from pallas_fa.delta_rule.gpu.prepare import Prepared, of_chunk
from pallas_fa.delta_rule.gpu.scanner import Results, scan_sequence
from pallas_fa.delta_rule.gpu.work import Buffers, Mode, Pipelines, Stage, Vector, Work
from pallas_fa.delta_rule.problem import CHUNK, Lengths, Spec, Tokens


class Scan[T](NamedTuple):
    v: T  # in reverse, the output's gradient
    initial: T | None  # a pool of states is a Ref, and is updated
    out: T | None = None  # in reverse, a Ref for v's gradient


type Scans = dict[Mode, Scan[Any]]


class _Config(NamedTuple):
    scanners: int
    registers: tuple[int | None, ...]  # of a scanner, the solver if there is one, and the producer
    stages: tuple[int, int, int]  # of the keys, what is solved, and v


# By whether the decay is per channel: with one scanner, and with two.
_CONFIGS = {
    False: (_Config(1, (232, 200, 72), (4, 2, 3)), _Config(2, (176, 128, 32), (4, 2, 2))),
    True: (_Config(1, (None, None), (3, 2, 3)), _Config(2, (232, 40), (2, 2, 4))),
}
_TWO_SCANNERS = 1.8  # a chunk's time, in units of that with one
# With a decay a channel, two scanners may prepare the chunks themselves.
_PREPARING = _Config(2, (240, 24), (2, 2, 3))
_PREPARING_PAYS = 0.4  # if the thread blocks fill this share of the SMs


def prepares(spec: Spec, scans: int, interpret: bool) -> bool:
    """Whether the scan is faster without a kernel that prepares its chunks."""
    blocks = scans * spec.sequences * spec.heads_v
    return blocks >= _PREPARING_PAYS * backends.num_sms(interpret)


def _choose(spec: Spec, scans: int, interpret: bool) -> _Config:
    """Chunks follow one another, so with few heads each is best spread over more SMs."""

    def time(config: _Config) -> float:
        blocks = scans * spec.sequences * spec.heads_v * cdiv(spec.dim_v, config.scanners * ROWS)
        return cdiv(blocks, backends.num_sms(interpret)) * _TWO_SCANNERS ** (config.scanners - 1)

    return min(_CONFIGS[spec.per_channel], key=time)


def _scratch(
    spec: Spec, config: _Config, dtype: jnp.dtype, cluster: int, interpret: bool
) -> tuple[Buffers[Any], Pipelines[PipelineShape]]:
    scanners, (keys, solved, v) = config.scanners, config.stages
    buffers = Buffers(
        smem.tile_buffer(keys, (2 + spec.per_channel) * CHUNK, spec.dim_k, dtype),
        smem.tile_buffer(solved, CHUNK, 3 * CHUNK, dtype),
        smem.vector_buffer(keys * Vector.SUMS),
        smem.tile_buffer(v, CHUNK, scanners * ROWS, dtype),
        None if spec.per_channel else smem.tile_buffer(1, CHUNK, CHUNK, inverse.DTYPE),
    )
    publishers = 1 if spec.per_channel or cluster > 1 else WARPGROUP_WARPS
    if config is _PREPARING:
        buffers = Stage.buffers_for(spec, keys, dtype, interpret)._replace(v=buffers.v)
        publishers = WARPGROUP_WARPS
    return buffers, Pipelines(
        PipelineShape(keys, scanners),
        PipelineShape(keys, 1),
        PipelineShape(keys, 1),
        PipelineShape(solved, scanners, producer_warps=publishers, multicast=cluster),
        PipelineShape(v, scanners),
        PipelineShape(v, 1, scanners, WARPGROUP_WARPS),
    )


def scan(
    spec: Spec,
    scans: Scans,
    tokens: Tokens[jax.Array],
    prepared: Prepared[jax.Array] | None,
    lengths: Lengths[jax.Array],
    interpret: bool,
) -> dict[Mode, Results]:
    """The scans run side by side. `spec.return_state` does not apply to a replay."""
    dtype, preparing = tokens.q.dtype, spec.per_channel and prepared is None
    config = _PREPARING if preparing else _choose(spec, len(scans), interpret)
    columns = config.scanners * ROWS
    splits = cdiv(spec.dim_v, columns)
    # Two thread blocks of a head would solve the same chunks, so they take them in turn.
    shares = config.scanners == 1 and splits % 2 == 0 and not (spec.per_channel or interpret)
    cluster = 1 + shares
    state = jax.ShapeDtypeStruct(spec.state_shape, jnp.float32)
    each_chunk = spec.num_chunks(), spec.heads_v
    chunk_states = jax.ShapeDtypeStruct((*each_chunk, spec.dim_v, spec.dim_k), dtype)
    last, checkpoints = state if spec.return_state and spec.pool is None else None, None
    if spec.segment:
        rows, count, *shape = spec.checkpoints_shape
        checkpoints = jax.ShapeDtypeStruct((rows * count, *shape), jnp.float32)
    updates = jax.ShapeDtypeStruct((*each_chunk, CHUNK, spec.dim_v), dtype)
    by_mode = {
        "forward": Results(jax.ShapeDtypeStruct(tokens.v.shape, dtype), last, checkpoints),
        "replay": Results(updates, None, chunk_states),
        "reverse": Results(None, last, chunk_states),
    }
    results = {mode: by_mode[mode] for mode in scans}

    def roles(
        scans: Scans,
        tokens: Tokens[Ref],
        prepared: Prepared[Ref] | None,
        lengths: Lengths[Ref],
        results: dict[Mode, Results],
        buffers: Buffers[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        block, rank = lax.axis_index("sm"), lax.axis_index("rank") if shares else None
        rest, split = divide(block if rank is None else 2 * block + rank, splits)
        rest, head = divide(rest, spec.heads_v)
        chosen, index = divide(rest, spec.sequences)
        sequence = spec.sequence(lengths, index)
        place = sequence, spec.first_chunk(index, sequence.start), head, split * columns, rank

        def of_scan(mode: Mode) -> list[Role]:
            work = Work(spec, mode, buffers, Pipelines(*pipelines), *place, preparing)
            return _roles(work, tokens, prepared, scans[mode], results[mode])

        def either(*alternatives: Role) -> Role:
            return lambda index: lax.switch(chosen, alternatives, index)

        # The slower scan's thread blocks start first.
        return list(map(either, *map(of_scan, sorted(scans, reverse=True))))

    warpgroups = list(map(Warpgroups, (config.scanners, 1, 1), config.registers))
    clusters = len(scans) * spec.sequences * spec.heads_v * splits // cluster
    name, (buffers, pipelines) = (
        "_".join(["delta_rule", *scans]),
        _scratch(spec, config, dtype, cluster, interpret),
    )
    kernel = Kernel(name, clusters, warpgroups, buffers, pipelines, cluster)
    inputs = scans, tokens.without_v(), prepared, lengths
    return kernel.launch(roles, interpret, [results], *inputs)[0]


def _roles(
    work: Work,
    tokens: Tokens[Ref],
    prepared: Prepared[Ref] | None,
    own: Scan[Ref],
    results: Results,
) -> list[Role]:
    def for_each_solved(job: Callable[[Work, jax.Array], None]) -> Callable[[], None]:
        first, stride, turns = work.turns
        return lambda: pl.loop(0, turns)(lambda turn: job(work, first + stride * turn))

    results = results if own.out is None else results._replace(out=own.out)
    scanner = functools.partial(scan_sequence, work, tokens, own.initial, results)
    warps = [lambda: _load_and_store(work, own.v, results.out)]
    if prepared is not None:
        warps += [
            functools.partial(load, work, prepared) for load in (_load_prepared_keys, _load_solved)
        ]
        return [scanner, on_warps(*warps)]
    warps += [lambda: _load_keys(work, tokens)]
    if work.prepares:
        return [scanner, on_warps(*warps)]
    warps += [for_each_solved(solver.sum_decays)]
    warps += [for_each_solved(solver.normalize_queries)] * (
        work.spec.normalize_qk and work.with_queries
    )
    return [scanner, lambda _: solver.solve_all(work), on_warps(*warps)]


def _load_keys(work: Work, tokens: Tokens[Ref]) -> None:
    pipeline, refs = work.pipelines.keys, (tokens.k, tokens.q)[: 1 + work.with_queries]

    @pl.loop(0, work.steps)
    def _(step: jax.Array) -> None:
        size = len(refs) * tma.load_bytes(CHUNK, work.spec.dim_k)
        with pipeline.producer_tma(step, size) as barrier:
            gates = (tokens.g, Vector.G), (tokens.beta, Vector.BETA)
            for ref, vector in () if work.prepares else gates:
                warp.start_copy(work.region(ref, step), *work.slot(vector, step), barrier)
            for ref, tile in zip(refs, work.keys(step), strict=False):
                tma.load(work.region(ref, step, of_keys=True), tile, barrier, once=work.prepares)

    pipeline.producer_tail(work.steps)


def _load_prepared_keys(work: Work, prepared: Prepared[Ref]) -> None:
    pipeline, refs = work.pipelines.keys, (prepared.k, prepared.q, prepared.written)
    size = (2 + work.with_queries) * tma.load_bytes(CHUNK, work.spec.dim_k)

    @pl.loop(0, work.steps)
    def _(step: jax.Array) -> None:
        place = work.chunk(step), work.head
        with pipeline.producer_tma(
            step, size + prepared.vectors.shape[2] * VECTOR_BYTES
        ) as barrier:
            vectors.start_load(prepared.vectors, *place, *work.slot(Vector.QUERY, step), barrier)
            for ref, tile in zip(refs, work.keys(step), strict=True):
                if work.with_queries or ref is not prepared.q:
                    tma.load(of_chunk(ref, *place), tile, barrier)

    pipeline.producer_tail(work.steps)


def _load_solved(work: Work, prepared: Prepared[Ref]) -> None:
    pipeline, size = work.pipelines.solved, (2 + work.with_queries) * tma.load_bytes(CHUNK, CHUNK)
    solution = prepared.solutions[work.mode]

    @pl.loop(0, work.steps)
    def _(step: jax.Array) -> None:
        (first, _, scores), place = work.solved(step), (work.chunk(step), work.head)
        with pipeline.producer_tma(step, size) as barrier:
            tma.load(
                of_chunk(solution, *place), dataclasses.replace(first, columns=2 * CHUNK), barrier
            )
            if work.with_queries:
                tma.load(of_chunk(prepared.scores, *place), scores, barrier)

    pipeline.producer_tail(work.steps)


def _load_and_store(work: Work, v: Ref, out: Ref) -> None:
    """Each stage of v in turn: loads it, and stores the results that it then holds."""
    pipelines, columns = work.pipelines, work.buffers.v.shape[2]

    def load(step: jax.Array) -> None:
        with pipelines.v.producer_tma(step, tma.load_bytes(CHUNK, columns)) as barrier:
            tile = Tile(work.buffers.v, pipelines.v.stage(step), CHUNK, columns)
            tma.load(work.region(v, step), tile, barrier, True, work.column)

    pl.loop(0, jnp.minimum(pipelines.v.stages, work.steps))(load)

    @pl.loop(0, work.steps)
    def _(step: jax.Array) -> None:
        pipelines.out.wait(step)
        fence_for_async()  # here, so that the scanners need not wait for one
        tile = Tile(work.buffers.v, pipelines.v.stage(step), CHUNK, columns)
        by_chunk = of_chunk(out, work.chunk(step), work.head)
        tma.store(by_chunk if work.mode == "replay" else work.region(out, step), tile, work.column)
        tma.store_wait()
        ahead = step + pipelines.v.stages
        pl.when(ahead < work.steps)(lambda: load(ahead))

    pipelines.v.producer_tail(work.steps)
