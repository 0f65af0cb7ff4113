"""Adding a matrix in registers to scattered rows of a float32 matrix in global memory.

The L2 cache adds fastest when each request is a whole line. So the sums' columns are permuted,
which makes a lane's values adjacent in fours, and the lanes of two rows trade half of theirs.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu.gmem import exchange, row_pointer
from pallas_fa._gpu.launch import inline, interpreted, ptx, thread_index
from pallas_fa._gpu.registers import split_rows
from pallas_fa._gpu.types import Index, Ref, Registers, Value

_QUAD = 4  # lanes that share a row
_ADD = """.reg .pred p; setp.ge.s32 p, $1, 0;
@p red.global.add.v4.f32 [$0 + {}], {{$2, $3, $4, $5}};"""


def natural_order(sums: jax.Array) -> jax.Array:
    """Undoes the permutation of the columns."""
    return sums.reshape(len(sums), -1, _QUAD, 2, 2).swapaxes(2, 3).reshape(sums.shape)


def atomic_add(sums: Ref, rows: jax.Array, column: Index, values: jax.Array) -> None:
    """Adds row r of `values` to row `rows[r]`, unless that is -1. Columns come in 32s."""
    if interpreted():
        permuted = values.reshape(len(values), -1, 2, _QUAD, 2).swapaxes(2, 3).reshape(values.shape)
        view = sums.at[:, pl.ds(column, values.shape[1])]
        view[...] = view[...].at[rows].add(permuted, mode="drop", wrap_negative_indices=False)
        return

    def emit(tensor: Value, at: Value, own: Registers, matrix: Registers) -> None:
        for row, xs in zip(own, split_rows(matrix), strict=True):
            targets = [(row_pointer(tensor, x, at), x) for x in exchange(row, row, _QUAD)]
            for n in range(0, len(xs), 8):
                pairs = [exchange(xs[n + i], xs[n + 4 + i], _QUAD) for i in range(4)]
                for target, four in zip(targets, zip(*pairs, strict=True), strict=True):
                    ptx(_ADD.format(16 * n), *target, *four)

    at = jnp.int32(column) + 4 * (thread_index() & 2 * _QUAD - 1)
    inline(emit, at, rows, values, refs=[sums], write=True)
