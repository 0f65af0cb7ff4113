"""Operations on a chunk's matrices that only the delta rule needs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import registers, smem
from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    INT32_SCALAR,
    ROWS,
    f32,
    i32,
    inline,
    interpreted,
    map_ptx,
    ptx,
)
from pallas_fa._gpu.mma import emit_mma
from pallas_fa._gpu.registers import broadcast_rows, total_row_sum
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Registers
from pallas_fa.delta_rule.gpu.sums import emit_any_below
from pallas_fa.delta_rule.problem import NORM_EPSILON

# From a lane's two columns of an 8 x 8 block, the element on its row's diagonal.
_ON_DIAGONAL = """.reg .b32 t, r; .reg .pred p; mov.b32 t, %tid.x; and.b32 r, t, 4;
setp.eq.b32 p, r, 0; selp.f32 $0, $1, $2, p; bfe.u32 r, t, 3, 2; and.b32 t, t, 28;
or.b32 t, t, r; shfl.sync.idx.b32 $0, $0, t, 31, -1;"""


def panel(tile: Tile, index: Index) -> Tile:
    """Its 64 columns from 64 * `index` on."""
    return dataclasses.replace(tile, column=index * ROWS, columns=ROWS)


def times_rows(matrix: jax.Array, factor: jax.Array) -> jax.Array:
    return matrix * broadcast_rows(factor, matrix)


def inverse_norm(sum_of_squares: jax.Array) -> jax.Array:
    return lax.rsqrt(sum_of_squares + NORM_EPSILON)


def exact_scale(sum_of_squares: jax.Array) -> jax.Array:
    """The power of two that brings each row's norm to between a half and 1."""
    bits = lax.bitcast_convert_type(lax.rsqrt(sum_of_squares + 2.0**-100), jnp.int32)
    return lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)


def any_above(values: jax.Array, limit: float) -> jax.Array:
    """Of a matrix, or of a value for each row. It is a barrier for the warpgroup too."""
    if interpreted():
        return (values > limit).any()

    def emit(registers: Registers) -> Registers:
        return [emit_any_below(arith.negf(functools.reduce(arith.maxnumf, registers)), -limit)]

    return inline(emit, values, returns=[INT32_SCALAR])[0] != 0


def diagonal(matrix: jax.Array) -> jax.Array:
    if interpreted():
        return jnp.diagonal(matrix)
    select = """.reg .b32 t; .reg .pred odd, high; .reg .f32 a, b; mov.b32 t, %tid.x;
    and.b32 t, t, 32; setp.ne.b32 odd, t, 0; mov.b32 t, %tid.x; and.b32 t, t, 64;
    setp.ne.b32 high, t, 0; selp.f32 a, $2, $1, odd; selp.f32 b, $4, $3, odd;
    selp.f32 $0, b, a, high;"""

    def emit(x: Registers) -> list[Registers]:
        own = [ptx(select, *x[at::8], results=[f32()], pure=True)[0] for at in (0, 1, 6, 7)]
        return [[ptx(_ON_DIAGONAL, *pair, results=[f32()])[0] for pair in (own[:2], own[2:])]]

    return inline(emit, matrix, returns=[FLOAT_PER_ROW])[0]


def sum_of_squares(tile: Tile) -> jax.Array:
    """Of each row of a 16-bit tile: the diagonal of each warp's rows times themselves."""
    matrix = smem.load_tile(tile)
    if interpreted():
        return jnp.square(matrix.astype(jnp.float32)).sum(1)

    def emit(x: Registers) -> list[Registers]:
        sums = [[mgpu.c(0.0, f32())] * 4] * 2
        for at in range(0, len(x), 4):
            a = x[at : at + 4]
            sums = [emit_mma(matrix.dtype, a, a[half::2], sums[half]) for half in range(2)]
        pairs = sums[0][:2], sums[1][2:]
        return [[ptx(_ON_DIAGONAL, *pair, results=[f32()])[0] for pair in pairs]]

    return inline(emit, matrix, returns=[FLOAT_PER_ROW])[0]


def upper_triangle(matrix: jax.Array) -> jax.Array:
    """Of a 16-bit square, with its diagonal. It stays where it is called, under other latencies."""
    if interpreted():
        return jnp.triu(matrix)
    # A register is two columns, of which so many lie before the diagonal: 0, 1, or more.
    text = (
        """.reg .b32 t; sub.s32 t, $2, {}; max.s32 t, t, 0; shl.b32 t, -1, t; and.b32 $0, $1, t;"""
    )

    def emit(pairs: Registers, rows: Registers) -> list[Registers]:
        bits = arith.muli(arith.subi(rows[0], registers.first_column()), mgpu.c(16, i32()))
        offsets = (16 * 8 * (at // 2 - at % 2) for at in range(len(pairs)))
        each = zip(offsets, pairs, strict=True)
        return [[ptx(text.format(n), pair, bits, results=[i32()])[0] for n, pair in each]]

    return inline(emit, matrix, registers.row_index(), returns=[matrix])[0]


def reciprocal(matrix: jax.Array) -> jax.Array:
    """Each call computes it afresh, which takes fewer registers than keeping an earlier result."""
    if interpreted():
        return 1 / matrix
    return map_ptx("rcp.approx.ftz.f32 $0, $1;", matrix, returns=[matrix])[0]


def row_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    if interpreted():
        return (a * b).sum(1)

    def emit(left: Registers, right: Registers) -> list[Registers]:
        sums = [mgpu.c(0.0, f32())] * 4
        for at, pair in enumerate(zip(left, right, strict=True)):
            (sums[at % 4],) = ptx(
                "fma.rn.f32 $0, $1, $2, $3;", *pair, sums[at % 4], results=[f32()], pure=True
            )
        return [[arith.addf(*sums[:2]), arith.addf(*sums[2:])]]

    return total_row_sum(inline(emit, a, b, returns=[FLOAT_PER_ROW])[0])
