"""Matrices in shared memory, and the tensor-core products that read them.

A buffer has the shape (stages, rows, columns). On the device each stage is stored as slabs of 64
columns with the 128-byte swizzle, which only the operations of this package know.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_fa._gpu.launch import (
    ROWS,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    shared_address,
)

SLAB_COLUMNS = 64
SLAB_ROW_BYTES = 128
DEPTH_STEP = 16  # one wgmma contracts over this many elements
_SWIZZLE_ROWS = 8
# The high word of a matrix descriptor: the stride between groups of 8 rows, and the swizzle mode.
_DESCRIPTOR_HIGH = (_SWIZZLE_ROWS * SLAB_ROW_BYTES >> 4) | 1 << 30


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def ptx_type(dtype: Any) -> str:
    return {"float16": "f16", "bfloat16": "bf16"}[jnp.dtype(dtype).name]


def buffer(stages: int, rows: int, columns: int, dtype: Any) -> Any:
    return plgpu.SMEM((stages, rows, round_up(columns, SLAB_COLUMNS)), dtype)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A window of one stage of a buffer.

    It starts at a multiple of 8 rows, and at a slab's first column unless it stays inside one.
    """

    ref: Any
    stage: Any
    rows: int
    columns: int
    row: Any = 0
    column: Any = 0
    transposed: bool = False

    @property
    def T(self) -> Tile:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def dtype(self) -> Any:
        return self.ref.dtype

    @property
    def slab_bytes(self) -> int:
        return int(self.ref.shape[1]) * SLAB_ROW_BYTES

    @property
    def view(self) -> Any:
        """The window as a Pallas reference, for the interpreter."""
        return self.ref.at[self.stage, pl.ds(self.row, self.rows), pl.ds(self.column, self.columns)]

    def address(self, unit: int = 1) -> jax.Array:
        """Where the window starts, in units of `unit` bytes."""
        _, rows, columns = self.ref.shape
        within = self.column & (SLAB_COLUMNS - 1)
        elements = (self.stage * columns + self.column - within) * (rows * 2 // unit)
        elements += within * 2 >> (unit.bit_length() - 1)
        base = shared_address(self.ref) >> (unit.bit_length() - 1)
        return base + elements + self.row * (SLAB_ROW_BYTES // unit)


# A product in flight. The interpreter computes it when it is awaited, so that a buffer released
# too early shows as a race.
type Pending = jax.Array | Callable[[], jax.Array]


def multiply(a: Tile | jax.Array, b: Tile, addend: jax.Array | None = None) -> Pending:
    """Starts `addend + a @ b` in float32. `a` has 64 rows; in registers it comes from `narrow`."""
    if interpreted():

        def read(x: Tile | jax.Array) -> jax.Array:
            value = (x.view[...].T if x.transposed else x.view[...]) if isinstance(x, Tile) else x
            return value.astype(jnp.float32)

        return lambda: (
            jnp.dot(read(a), read(b), precision="highest") + (0.0 if addend is None else addend)
        )

    depth, width = b.shape
    count = width // 2
    accumulator = ", ".join(f"${index}" for index in range(count))
    first_input = count if addend is None else 2 * count
    kind = ptx_type(b.dtype)
    lines = [".reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"]
    for step in range(depth // DEPTH_STEP):
        lines.append(_descriptor("b", first_input, b, step, depth_is_rows=not b.transposed))
        if isinstance(a, Tile):
            lines.append(_descriptor("a", first_input + 1, a, step, depth_is_rows=a.transposed))
            left, flags = "a", f"{int(a.transposed)}, {int(not b.transposed)}"
        else:
            registers = ", ".join(f"${first_input + 1 + 4 * step + i}" for i in range(4))
            left, flags = f"{{{registers}}}", f"{int(not b.transposed)}"
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{accumulator}}},"
            f" {left}, b, {int(step > 0 or addend is not None)}, 1, 1, {flags};"
        )
    lines.append("wgmma.commit_group.sync.aligned;")

    def emit(b_address: Any, left: Any, initial: Any = ()) -> list[Any]:
        inputs = [b_address, *(left if isinstance(left, list) else [left])]
        return [_update_registers("\n".join(lines), count, initial, inputs)]

    values = [b.address(16), a.address(16) if isinstance(a, Tile) else a]
    result = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    return inline(emit, *values, *([] if addend is None else [addend]), returns=[result])[0]


def _descriptor(name: str, operand: int, tile: Tile, step: int, depth_is_rows: bool) -> str:
    start = step * DEPTH_STEP
    if depth_is_rows:
        offset, slab_stride = start * SLAB_ROW_BYTES, tile.slab_bytes >> 4
    else:
        offset = start // SLAB_COLUMNS * tile.slab_bytes + start % SLAB_COLUMNS * 2
        slab_stride = 1  # unused: one step stays inside a slab
    low = (offset >> 4) + (slab_stride << 16)
    return f"add.s32 low, ${operand}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"


def _update_registers(text: str, count: int, initial: Any, inputs: list[Any]) -> list[Any]:
    """PTX that writes `count` float registers, in place if `initial` gives their values."""
    constraints = ["=&f"] * count + [str(i) for i in range(len(initial))] + ["r"] * len(inputs)
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32()] * count),
        [*initial, *inputs],
        f"{{ {text} }}",
        ",".join(constraints),
        has_side_effects=True,
        convergent=True,
    )
    assert isinstance(results, ir.Value)
    return [llvm.extractvalue(f32(), results, [index]) for index in range(count)]


def result(product: Pending, later: int = 0) -> jax.Array:
    """Waits for a product; the `later` ones that were started after it may still run."""
    if callable(product):
        return product()
    text = f"wgmma.wait_group.sync.aligned {later};"

    def emit(registers: list[Any]) -> list[Any]:
        return [_update_registers(text, len(registers), registers, [])]

    return inline(emit, product, returns=[product])[0]


def narrow(matrix: jax.Array, dtype: Any) -> jax.Array:
    """Rounds float32 to 16 bits, in the layout that a product's left side needs."""
    if interpreted():
        return matrix.astype(dtype)

    def emit(registers: list[Any]) -> list[Any]:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        text = f"cvt.rn.{ptx_type(dtype)}x2.f32 $0, $2, $1;"
        return [[ptx(text, *pair, results=[i32()], pure=True)[0] for pair in pairs]]

    return inline(emit, matrix, returns=[jax.ShapeDtypeStruct(matrix.shape, dtype)])[0]


# Each lane names one 16-byte row of the four 8 x 8 blocks that ldmatrix or stmatrix moves.
_LANE_ROW = """.reg .b32 t, row, chunk, at; mov.b32 t, %tid.x;
and.b32 row, t, 96; shr.u32 row, row, 1; and.b32 at, t, 15; add.s32 row, row, at;
bfe.u32 chunk, t, 4, 1; and.b32 at, t, 7; xor.b32 chunk, chunk, at;
shl.b32 chunk, chunk, 4; mad.lo.s32 row, row, 128, ${}; add.s32 row, row, chunk;"""


def _move_blocks(tile: Tile, instruction: str, address: int, first_register: int) -> str:
    """PTX for `instruction` on each 16 columns. The numbers are those of operands."""
    lines = [_LANE_ROW.format(address)]
    for step in range(tile.columns // 16):
        slab, within = divmod(step * 16, SLAB_COLUMNS)
        four = ", ".join(f"${first_register + 4 * step + i}" for i in range(4))
        move = instruction.format(at=f"[at + {slab * tile.slab_bytes}]", registers=f"{{{four}}}")
        lines.append(f"xor.b32 at, row, {within * 2}; {move}")
    return "\n".join(lines)


def store_tile(tile: Tile, matrix: jax.Array) -> None:
    """Writes a matrix from `narrow` into shared memory."""
    if interpreted():
        tile.view[...] = matrix
        return
    text = _move_blocks(tile, "stmatrix.sync.aligned.m8n8.x4.shared.b16 {at}, {registers};", 0, 1)
    inline(lambda at, registers: ptx(text, at, *registers), tile.address(), matrix)


def load_tile(tile: Tile) -> jax.Array:
    """Reads 64 rows into registers, as a product's left side."""
    if interpreted():
        return tile.view[...]
    count, load = tile.columns // 4, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers}, {at};"
    text, matrix = _move_blocks(tile, load, count, 0), jax.ShapeDtypeStruct(tile.shape, tile.dtype)
    return inline(
        lambda at: [ptx(text, at, results=[i32()] * count)], tile.address(), returns=[matrix]
    )[0]
