"""One float32 value for each of a matrix's 64 columns, passed through shared memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu.gmem import Window, row_pointer
from pallas_fa._gpu.launch import (
    ROWS,
    f32,
    inline,
    interpreted,
    ptx,
    shared_address,
)

COLUMNS = 64
SLOT_BYTES = COLUMNS * 4


def buffer(slots: int) -> Any:
    return plgpu.SMEM((slots, COLUMNS), jnp.float32)


def stage(window: Window, ref: Any, slot: jax.Array, factor: float, absent: float) -> None:
    """Puts a window of 64 values, times `factor`, in a slot. One warp calls it.

    Tokens that do not exist, and values of -inf, become `absent`.
    """
    if interpreted():
        values = window.read(COLUMNS, 1)[:, 0]
        present = (jnp.arange(COLUMNS) < window.count) & (values != -jnp.inf)
        ref[slot] = jnp.where(present, values * factor, absent)
        return
    # A lane moves two neighbours, so that `read` finds its four of each 16 columns adjacent.
    text = """.reg .b32 lane, at, t; .reg .b64 from; .reg .f32 x, y; .reg .pred p;
    mov.b32 lane, %laneid; mad.wide.u32 from, lane, 8, $0; mad.lo.s32 t, lane, -2, $1;
    mov.b32 x, 0fff800000; mov.b32 y, x;
    setp.gt.s32 p, t, 0; @p ld.global.nc.f32 x, [from];
    setp.gt.s32 p, t, 1; @p ld.global.nc.f32 y, [from + 4];
    setp.eq.f32 p, x, 0fff800000; mul.f32 x, x, $3; selp.f32 x, $4, x, p;
    setp.eq.f32 p, y, 0fff800000; mul.f32 y, y, $3; selp.f32 y, $4, y, p;
    and.b32 t, lane, 24; mad.lo.s32 at, t, 8, $2; and.b32 t, lane, 3; mad.lo.s32 at, t, 16, at;
    and.b32 t, lane, 4; mad.lo.s32 at, t, 2, at; st.shared.v2.f32 [at], {x, y};"""

    def emit(tensor: Any, row: Any, zero: Any, *operands: Any) -> None:
        ptx(text, row_pointer(tensor, row, zero), *operands)

    address = shared_address(ref) + slot * SLOT_BYTES
    constants = jnp.float32(factor), jnp.float32(absent)
    inline(emit, window.first_row(), 0, window.count, address, *constants, refs=[window.ref])


def read(ref: Any, slot: jax.Array) -> jax.Array:
    """A slot's values, repeated down the rows of a matrix."""
    if interpreted():
        return jnp.broadcast_to(ref[slot], (ROWS, COLUMNS))

    def emit(address: Any) -> list[Any]:
        registers = []
        for offset in range(0, SLOT_BYTES, 64):
            text = f""".reg .b32 at; mov.b32 at, %tid.x; and.b32 at, at, 3;
            mad.lo.s32 at, at, 16, $4; ld.shared.v4.f32 {{$0, $1, $2, $3}}, [at + {offset}];"""
            a, b, c, d = ptx(text, address, results=[f32()] * 4)
            registers += [a, b, a, b, c, d, c, d]
        return [registers]

    matrix = jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.float32)
    return inline(emit, shared_address(ref) + slot * SLOT_BYTES, returns=[matrix])[0]
