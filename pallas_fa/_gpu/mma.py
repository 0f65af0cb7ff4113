"""mma.sync: each warp multiplies its own 16 rows, loaded straight from global memory.

On the device a thread holds runs of 8 adjacent columns, which is not the order of a matrix in
registers. A matmul contracts over that order or passes it on, and `ClusterCombine` undoes it.
"""

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import ROWS, WARP_ROWS, f32, i32, inline, interpreted, ptx, ptx_type
from pallas_fa._gpu.registers import first_column
from pallas_fa._gpu.types import Index, Ref, Registers, Value

COLUMN_STEP = 32  # what a row's four lanes load with one instruction


def load(ref: Ref, rows: Index, exists: jax.Array) -> jax.Array:
    """Rows of a 16-bit tensor whose leading axes are flattened; zeros where none `exists`."""
    width = ref.shape[-1]
    if interpreted():
        values = ref[...].reshape(-1, width).at[rows].get(mode="fill")
        return jnp.where(exists[:, None], values, 0)

    def emit(tensor: Value, indices: Registers, flags: Registers) -> list[Registers]:
        column = arith.muli(first_column(), mgpu.c(4, i32()))
        starts = [row_pointer(tensor, index, column) for index in indices]
        registers = []
        # With .L1::no_allocate, the lines would also be the first to leave the L2 cache.
        for at in range(0, width, COLUMN_STEP):
            text = f""".reg .pred p; setp.ne.b32 p, $5, 0;
            mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
            @p ld.global.nc.L2::128B.v4.b32 {{$0, $1, $2, $3}}, [$4 + {2 * at}];"""
            halves = [
                ptx(text, *row, results=[i32()] * 4) for row in zip(starts, flags, strict=True)
            ]
            registers += [register for pair in zip(*halves, strict=True) for register in pair]
        return [registers]

    matrix = jax.ShapeDtypeStruct((ROWS, width), ref.dtype)
    return inline(emit, rows, exists.astype(jnp.int32), refs=[ref], returns=[matrix])[0]


def _by_warp(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = (x.astype(jnp.float32).reshape(-1, WARP_ROWS, x.shape[1]) for x in (a, b))
    return jnp.einsum(subscripts, a, b, precision="highest").reshape(ROWS, -1)


def emit_mma(dtype: DTypeLike, a: Registers, b: Registers, acc: Registers) -> Registers:
    """One instruction: (16, 8) sums over a depth of 16."""
    kind = ptx_type(dtype)
    text = f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
    {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"""
    return ptx(text, *a, *b, *acc, results=[f32()] * 4)


def mma_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    """Each warp's `a @ b.T`, for two results of `load`."""
    if interpreted():
        return _by_warp("wrd,wcd->wrc", a, b)

    def emit(left: Registers, right: Registers) -> list[Registers]:
        sums = [[mgpu.c(0.0, f32())] * 4] * 2
        for at in range(0, len(left), 4):
            pairs = right[at : at + 4 : 2], right[at + 1 : at + 4 : 2]
            sums = [emit_mma(a.dtype, left[at : at + 4], *x) for x in zip(pairs, sums, strict=True)]
        return [sums[0] + sums[1]]

    return inline(emit, a, b, returns=[jax.ShapeDtypeStruct((ROWS, WARP_ROWS), jnp.float32)])[0]


def mma(a: jax.Array, b: jax.Array, acc: jax.Array) -> jax.Array:
    """Each warp's `acc + a @ b`. `a` comes from `downcast` and `b` from `load`."""
    if interpreted():
        return acc + _by_warp("wrk,wkc->wrc", a, b)

    def emit(left: Registers, right: Registers, sums: Registers) -> list[Registers]:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        right = [ptx(text, register, results=[i32()])[0] for register in right]
        blocks = [(right[at : at + 2], sums[2 * at : 2 * at + 4]) for at in range(0, len(right), 2)]
        return [[register for block in blocks for register in emit_mma(a.dtype, left, *block)]]

    return inline(emit, a, b, acc, returns=[acc])[0]
