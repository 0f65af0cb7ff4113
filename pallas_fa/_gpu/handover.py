"""Passing a 64 x 64 float32 matrix from one warpgroup's registers to another's."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu.launch import (
    ROWS,
    WARPGROUP_THREADS,
    f32,
    inline,
    interpreted,
    ptx,
    shared_address,
)

BYTES = ROWS * ROWS * 4
_REGISTERS = ROWS * ROWS // WARPGROUP_THREADS


def buffer(stages: int) -> Any:
    return plgpu.SMEM((stages, ROWS, ROWS), jnp.float32)


def _move(instruction: str, address: int, first_register: int) -> str:
    """PTX for `instruction` on each four registers. Neighbouring threads' fours are adjacent."""
    text = f""".reg .b32 at; mov.b32 at, %tid.x; and.b32 at, at, {WARPGROUP_THREADS - 1};
    mad.lo.s32 at, at, 16, ${address};"""
    for index in range(0, _REGISTERS, 4):
        four = ", ".join(f"${first_register + index + i}" for i in range(4))
        text += instruction.format(at=f"[at + {index * 4 * WARPGROUP_THREADS}]", four=f"{{{four}}}")
    return text


def put(ref: Any, stage: jax.Array, matrix: jax.Array) -> None:
    if interpreted():
        ref[stage] = matrix
        return
    text = _move("st.shared.v4.f32 {at}, {four};", 0, 1)
    inline(lambda at, values: ptx(text, at, *values), shared_address(ref) + stage * BYTES, matrix)


def take(ref: Any, stage: jax.Array) -> jax.Array:
    if interpreted():
        return ref[stage]
    text = _move("ld.shared.v4.f32 {four}, {at};", _REGISTERS, 0)
    return inline(
        lambda at: [ptx(text, at, results=[f32()] * _REGISTERS)],
        shared_address(ref) + stage * BYTES,
        returns=[jax.ShapeDtypeStruct((ROWS, ROWS), jnp.float32)],
    )[0]
