"""Scalar code that each lane of one warp runs on its own values. The interpreter has one lane."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_fa._gpu import launch
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import INT32_SCALAR, WARP_THREADS, interpreted, run_ptx
from pallas_fa._gpu.threads import layout, warp_scan
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv


def share(count: int) -> tuple[jax.Array, jax.Array]:
    """This lane's run [first, stop) of range(count). For a warpgroup's first warp."""
    if interpreted():
        return jnp.int32(0), jnp.int32(count)
    length = cdiv(count, WARP_THREADS)
    first = launch.thread_index() * length
    return first, jnp.minimum(first + length, count)


def prefix_sum(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum over the lanes before this one, and over all."""
    if interpreted():
        return 0 * x, x
    text = warp_scan("$2") + "shfl.sync.idx.b32 $1, sum, 31, 31, -1;"
    before, total = run_ptx(text, x, returns=[INT32_SCALAR] * 2)
    return before, total


def maximum(x: jax.Array) -> jax.Array:
    """Of an int32 scalar or one register of `threads`: a scalar on which warps may differ."""
    if interpreted():
        return x.max()
    return run_ptx("redux.sync.max.s32 $0, $1, -1;", x, returns=[INT32_SCALAR], layout=layout)[0]


def store_row(table: Ref, row: Index, values: Sequence[Index]) -> None:
    """As many as fit, into an int32 matrix in global memory, whose width is even."""
    values = values[: table.shape[1]]
    if interpreted():
        table[row] = jnp.stack(list(map(jnp.int32, values)))
        return
    size, text = math.gcd(len(values), 4), ""
    for n in range(0, len(values), size):
        words = ", ".join(f"${n + 1 + i}" for i in range(size))
        text += f"st.global.v{size}.b32 [$0 + {4 * n}], {{{words}}};"
    run_ptx(text, pointer(table, row), *values, write=True)
