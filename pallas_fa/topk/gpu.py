"""`top_k` as a Pallas Mosaic GPU kernel.

A team of up to 32 threads holds a row's keys in registers, and takes k rounds of "largest key,
lowest index". A warp reduces integers in one instruction, so there is no wait for another method
to hide. Values are (registers, 128) arrays: see `pallas_fa.router.gpu.threads`.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa.router.gpu.threads import THREADS, WARP, Emulated, Native, Ref
from pallas_fa.topk import keys
from pallas_fa.topk.keys import LOWEST, NOWHERE

_VECTOR = 4  # elements in the widest load


def forward(x: jax.Array, k: int, method: str, interpret: bool) -> tuple[jax.Array, jax.Array]:
    rows, width = x.shape
    lanes = min(WARP, pl.next_power_of_2(width))
    stored = keys.storage(x.dtype)

    def top_k_kernel(source: Ref, values: Ref, indices: Ref) -> None:
        threads = (Emulated if interpret else Native)(THREADS // lanes)
        thread = threads.thread_index()
        row = lax.axis_index("block") * threads.band + (thread >> lanes.bit_length() - 1)
        lane = thread & (lanes - 1)
        # Teams past the last row repeat it, and store nothing.
        held, columns = _load(threads, source, jnp.minimum(row, rows - 1), lane, lanes)
        held = jnp.where(columns < width, keys.encode(held, x.dtype), LOWEST)
        slots = threads.plus(lane, np.arange(0, k, lanes))
        best, where = _select(threads, held, columns, slots, k, lanes)
        row = threads.like(row, slots)
        for ref, result in (values, keys.decode(best, x.dtype, stored)), (indices, where):
            threads.store(ref, (row, slots), result, where=(row < rows) & (slots < k))

    values, indices = plgpu.kernel(
        top_k_kernel,
        out_type=[jax.ShapeDtypeStruct((rows, k), dtype) for dtype in (stored, jnp.int32)],
        grid=(pl.cdiv(rows, THREADS // lanes),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(lax.bitcast_convert_type(x, stored))
    return lax.bitcast_convert_type(values, x.dtype), indices


def _load(
    threads: Emulated, source: Ref, row: jax.Array, lane: jax.Array, lanes: int
) -> tuple[jax.Array, jax.Array]:
    """A thread's share of its row, and the column of each. The last may lie past the end."""
    width = source.shape[1]
    run = math.gcd(width, _VECTOR, pl.next_power_of_2(pl.cdiv(width, lanes)))
    firsts = np.arange(0, width, lanes * run)
    starts = jnp.minimum(threads.plus(lane * run, firsts), width - run)
    held = threads.load(source, (threads.like(row, starts), starts), run=run)
    return held, threads.plus(lane * run, np.add.outer(firsts, np.arange(run)).ravel())


def _select(
    threads: Emulated, held: jax.Array, columns: jax.Array, slots: jax.Array, k: int, lanes: int
) -> tuple[jax.Array, jax.Array]:
    """The k best keys and their columns, dealt round the team as `slots` says."""

    def one_round(j: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        held, columns, best, where = state
        peak = threads.reduce("max", held, lanes=lanes)
        holders = jnp.where(held == threads.like(peak, held), columns, NOWHERE)
        winner = threads.reduce("min", holders, lanes=lanes)
        # The column goes too, or the winner would tie again with a real lowest key.
        stays = columns != threads.like(winner, columns)
        return (
            # The scalars go last: as the first choice, Mosaic would make the result unsigned.
            jnp.where(stays, held, LOWEST),
            jnp.where(stays, columns, NOWHERE),
            jnp.where(slots == j, threads.like(peak, slots), best),
            jnp.where(slots == j, threads.like(winner, slots), where),
        )

    return lax.fori_loop(np.int32(0), np.int32(k), one_round, (held, columns, slots, slots))[2:]
