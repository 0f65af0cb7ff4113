"""`top_k` as a Pallas Mosaic GPU kernel.

A subwarp of up to 32 threads holds a row's keys in registers, and takes k rounds of argmax. A warp
reduces integers in one instruction (`redux`), so one method is enough. Values are (registers, 128)
arrays: see `pallas_fa._gpu.threads`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import threads
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS
from pallas_fa._gpu.threads import MAX_VEC_SIZE, add_offsets, broadcast
from pallas_fa._gpu.types import Ref
from pallas_fa.topk import keys
from pallas_fa.topk.keys import MIN_KEY, NO_INDEX, Pair


def forward(x: jax.Array, k: int, method: str, interpret: bool) -> Pair:
    rows, width = x.shape
    lanes = min(WARP_THREADS, pl.next_power_of_2(width))
    block_rows, stored = WARPGROUP_THREADS // lanes, keys.storage(x.dtype)

    def body(source: Ref, values: Ref, indices: Ref) -> None:
        thread = threads.thread_index()
        row = lax.axis_index("block") * block_rows + (thread >> lanes.bit_length() - 1)
        lane = thread & (lanes - 1)
        # Subwarps past the last row repeat it, and store nothing.
        bits, columns = _load(source, jnp.minimum(row, rows - 1), lane, lanes)
        own = jnp.where(columns < width, keys.encode(bits, x.dtype), MIN_KEY)
        slots = add_offsets(lane, np.arange(0, k, lanes))
        top_keys, top_columns = _select(own, columns, slots, k, lanes)
        row = broadcast(row, slots)
        for ref, result in (values, keys.decode(top_keys, x.dtype, stored)), (indices, top_columns):
            valid = (row < rows) & (slots < k)
            threads.store(ref, (row, slots), result, block_rows=block_rows, where=valid)

    results = [jax.ShapeDtypeStruct((rows, k), dtype) for dtype in (stored, jnp.int32)]
    call = threads.kernel(
        body, "top_k_kernel", interpret, pl.cdiv(rows, block_rows), out_type=results
    )
    values, indices = call(lax.bitcast_convert_type(x, stored))
    return lax.bitcast_convert_type(values, x.dtype), indices


def _load(source: Ref, row: jax.Array, lane: jax.Array, lanes: int) -> Pair:
    """A thread's elements of its row, and the column of each. The last may be out of range."""
    width = source.shape[1]
    vec_size = math.gcd(width, MAX_VEC_SIZE, pl.next_power_of_2(pl.cdiv(width, lanes)))
    steps = np.arange(0, width, lanes * vec_size)
    starts = jnp.minimum(add_offsets(lane * vec_size, steps), width - vec_size)
    bits = threads.load(source, (broadcast(row, starts), starts), vec_size=vec_size)
    return bits, add_offsets(lane * vec_size, np.add.outer(steps, np.arange(vec_size)).ravel())


def _select(own: jax.Array, columns: jax.Array, slots: jax.Array, k: int, lanes: int) -> Pair:
    """The top k keys and their columns. A thread gets the ranks that its `slots` name."""

    def one_round(j: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own, columns, top_keys, top_columns = state
        row_max = threads.reduce("max", own, lanes=lanes)
        tied = jnp.where(own == broadcast(row_max, own), columns, NO_INDEX)
        argmax = threads.reduce("min", tied, lanes=lanes)
        # The column is masked too, or it could win again in a tie with a real MIN_KEY.
        keep = columns != broadcast(argmax, columns)
        return (
            # The scalars go last: as the first choice, Mosaic would make the result unsigned.
            jnp.where(keep, own, MIN_KEY),
            jnp.where(keep, columns, NO_INDEX),
            jnp.where(slots == j, broadcast(row_max, slots), top_keys),
            jnp.where(slots == j, broadcast(argmax, slots), top_columns),
        )

    return lax.fori_loop(np.int32(0), np.int32(k), one_round, (own, columns, slots, slots))[2:]
