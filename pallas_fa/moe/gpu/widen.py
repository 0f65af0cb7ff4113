"""8-bit weights, widened and scaled on their way from SMEM into wgmma's left operand.

ldmatrix moves pairs of bytes, so a thread's two rows, r and r + 8 of its warp's 16, get the
weights' columns 2r and 2r + 1. `restore_rows` undoes that in the product. Beside an int8 x,
int8 weights take the same way and stay as they are.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_fa._gpu import registers
from pallas_fa._gpu.launch import ROWS, f32, i32, inline, interpreted, ptx, ptx_type, thread_index
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Registers, Value

# x0 to x3 from the bytes of $2. An int8 is made unsigned and put in the low bits of 2**23.
_TO_FLOAT = {
    "int8": "xor.b32 t, $2, 0x80808080;"
    + "".join(
        f"prmt.b32 x{n}, t, 0x4b000000, 0x765{n}; sub.f32 x{n}, x{n}, {2**23 + 128}.0;"
        for n in range(4)
    ),
    "float8_e4m3fn": "".join(
        f"""mov.b32 {{h0, h1}}, $2; cvt.rn.f16x2.e4m3x2 t, h{n}; mov.b32 {{h0, h1}}, t;
        cvt.f32.f16 x{2 * n}, h0; cvt.f32.f16 x{2 * n + 1}, h1;"""
        for n in range(2)
    ),
}
_RESTORE = """.reg .pred high, odd; .reg .b32 lane, from, t, a, b; mov.b32 lane, %laneid;
setp.ge.u32 high, lane, 16; and.b32 t, lane, 4; setp.ne.u32 odd, t, 0; shl.b32 t, t, 2;
shr.u32 from, lane, 1; and.b32 from, from, 12; and.b32 lane, lane, 3; or.b32 from, from, lane;
or.b32 from, from, t; selp.b32 a, $3, $2, high; selp.b32 b, $2, $3, high;
shfl.sync.idx.b32 a, a, from, 31, -1; xor.b32 from, from, 16; shfl.sync.idx.b32 b, b, from, 31, -1;
selp.b32 $0, b, a, odd; selp.b32 $1, a, b, odd;"""


def columns() -> jax.Array:
    """Which of the tile's columns each row of `load`'s result is."""
    row = registers.row_index()
    return row if interpreted() else (row & 48) + (row & 7) * 2 + (row >> 3 & 1)


def load(tile: Tile, scale: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    """The transpose of a tile of 64 columns, with each of its rows times a float32 `scale`."""
    if interpreted():
        values = tile.view[...].astype(jnp.float32).T
        return (values if scale is None else values * scale[:, None]).astype(dtype)
    if dtype == jnp.int8:
        return _load_int8(tile)
    convert = ".reg .b32 t, x<4>; .reg .b16 h<2>;" + _TO_FLOAT[tile.dtype.name]
    for n in range(0 if scale is None else 4):
        convert += f"mul.f32 x{n}, x{n}, ${3 + n % 2};"
    for row in range(2):
        convert += f"cvt.rn.{ptx_type(dtype)}x2.f32 ${row}, x{row + 2}, x{row};"

    def emit(address: Value, scales: Sequence[Value] = ()) -> list[Registers]:
        words = _words(tile, address)
        return [
            [x for w in words for x in ptx(convert, w, *scales, results=[i32()] * 2, pure=True)]
        ]

    operands = _address(tile, thread_index() & 31), *([] if scale is None else [scale])
    return inline(emit, *operands, returns=[jax.ShapeDtypeStruct((ROWS, tile.rows), dtype)])[0]


def _load_int8(tile: Tile) -> jax.Array:
    """A register has four consecutive k, from two words. Its type is that of any 16-bit pair."""

    def emit(address: Value, *orders: Value) -> list[Registers]:
        text, pairs = "prmt.b32 $0, $1, $2, $3;", itertools.batched(_words(tile, address), 2)
        return [[ptx(text, *p, n, results=[i32()], pure=True)[0] for p in pairs for n in orders]]

    # The last two lanes of each four get their words swapped, which avoids bank conflicts.
    lane = thread_index() & 31
    row = (lane & 17) + (lane & 6) * 2 + ((lane >> 2 ^ lane >> 1) & 2)
    orders = (order ^ (lane & 2) * 0x2222 for order in (0x6420, 0x7531))
    pairs = jax.ShapeDtypeStruct((ROWS, tile.rows // 2), jnp.bfloat16)
    return inline(emit, _address(tile, row), *orders, returns=[pairs])[0]


def _address(tile: Tile, row: jax.Array) -> jax.Array:
    """Of the warp's 16 columns, in the one of 32 rows that this lane names to ldmatrix."""
    within = tile.column & (SWIZZLE_BYTES - 1)
    panel = dataclasses.replace(tile, column=tile.column - within).address()
    return panel + row * SWIZZLE_BYTES + (within + (thread_index() >> 5 << 4) ^ (row & 7) << 4)


def _words(tile: Tile, address: Value) -> Registers:
    text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0, $1, $2, $3}}, [$4 + {}];"
    offsets = range(0, tile.rows * SWIZZLE_BYTES, 32 * SWIZZLE_BYTES)
    return [x for at in offsets for x in ptx(text.format(at), address, results=[i32()] * 4)]


def restore_rows(matrix: jax.Array) -> jax.Array:
    if interpreted():
        return matrix

    def emit(xs: Registers) -> list[Registers]:
        for at in (n for n in range(len(xs)) if n % 4 < 2):
            xs[at], xs[at + 2] = ptx(_RESTORE, xs[at], xs[at + 2], results=[f32()] * 2)
        return [xs]

    return inline(emit, matrix, returns=[matrix])[0]
