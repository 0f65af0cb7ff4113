"""Matrices in shared memory (SMEM), and moving them to and from registers.

A tile buffer has the shape (stages, rows, columns). On the device each stage is stored as panels
128 bytes wide, with a swizzle that only the operations of this package know.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu.gmem import Slice, pointer
from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    ROWS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    divide,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    round_up,
    run_ptx,
    shared_address,
)
from pallas_fa._gpu.registers import first_column, row_index, split_rows
from pallas_fa._gpu.types import Index, Ref, Registers, Scratch, Value

SWIZZLE_COLUMNS = 64
SWIZZLE_BYTES = 128
VECTOR_LENGTH = 64  # float32 values in one slot of a vector buffer
VECTOR_BYTES = VECTOR_LENGTH * 4
ACCUMULATOR_BYTES = ROWS * ROWS * 4
_ACCUMULATOR_REGISTERS = ROWS * ROWS // WARPGROUP_THREADS


def tile_buffer(stages: int, rows: int, columns: int, dtype: DTypeLike) -> Scratch:
    return plgpu.SMEM((stages, rows, round_up(columns, SWIZZLE_COLUMNS)), dtype)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A rectangle of one stage of a buffer.

    It starts at a multiple of 8 rows, and at a panel's first column unless it stays inside one.
    """

    ref: Ref
    stage: Index
    rows: int
    columns: int
    row: Index = 0
    column: Index = 0
    transposed: bool = False

    @property
    def T(self) -> Tile:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    @property
    def panel_bytes(self) -> int:
        return int(self.ref.shape[1]) * SWIZZLE_BYTES

    @property
    def view(self) -> Ref:
        """The tile as a Pallas reference, for the interpreter."""
        return self.ref.at[self.stage, pl.ds(self.row, self.rows), pl.ds(self.column, self.columns)]

    def address(self, unit: int = 1) -> jax.Array:
        """Where the tile starts, in units of `unit` bytes."""
        _, rows, columns = self.ref.shape
        size = self.dtype.itemsize
        within = self.column & (SWIZZLE_BYTES // size - 1)
        elements = (self.stage * columns + self.column - within) * (rows * size // unit)
        elements += within * size >> (unit.bit_length() - 1)
        base = shared_address(self.ref)
        if unit > 1:  # for a matrix descriptor, which has no room for the block's rank in a cluster
            base = (base & 0x3FFFF) >> (unit.bit_length() - 1)
        return base + elements + self.row * (SWIZZLE_BYTES // unit)


# Each lane names one 16-byte row of the four 8 x 8 blocks that ldmatrix or stmatrix moves.
_LANE_ROW = """.reg .b32 t, row, chunk, at; mov.b32 t, %tid.x;
and.b32 row, t, 96; shr.u32 row, row, 1; and.b32 at, t, 15; add.s32 row, row, at;
bfe.u32 chunk, t, 4, 1; and.b32 at, t, 7; xor.b32 chunk, chunk, at;
shl.b32 chunk, chunk, 4; mad.lo.s32 row, row, 128, ${}; add.s32 row, row, chunk;"""
# The same for a transposed tile, of which a warp moves 16 columns.
_LANE_COLUMN = """.reg .b32 t, row, chunk, at; mov.b32 t, %tid.x; and.b32 at, t, 7;
bfe.u32 row, t, 4, 1; mad.lo.s32 row, row, 8, at; bfe.u32 chunk, t, 5, 2; bfe.u32 t, t, 3, 1;
mad.lo.s32 chunk, chunk, 2, t; xor.b32 chunk, chunk, at;
mad.lo.s32 row, row, 128, ${}; mad.lo.s32 row, chunk, 16, row;"""


def _move_blocks(tile: Tile, instruction: str, address: int, first_register: int) -> str:
    """PTX for `instruction` on each 16 columns of the matrix. The numbers are those of operands."""
    lines = [(_LANE_COLUMN if tile.transposed else _LANE_ROW).format(address)]
    kind = "sync.aligned.m8n8.x4" + ".trans" * tile.transposed + ".shared.b16"
    for step in range(tile.shape[1] // 16):
        panel, within = divmod(step * 16, SWIZZLE_COLUMNS)
        offset = panel * tile.panel_bytes
        if tile.transposed:
            offset, within = step * 16 * SWIZZLE_BYTES, 0
        four = ", ".join(f"${first_register + 4 * step + i}" for i in range(4))
        move = instruction.format(kind=kind, at=f"[at + {offset}]", registers=f"{{{four}}}")
        lines.append(f"xor.b32 at, row, {within * 2}; {move}")
    return "\n".join(lines)


def store_tile(tile: Tile, matrix: jax.Array) -> None:
    """Writes a matrix from `downcast` into shared memory. The tile may be transposed."""
    if interpreted():
        tile.view[...] = matrix.T if tile.transposed else matrix
        return
    run_ptx(_move_blocks(tile, "stmatrix.{kind} {at}, {registers};", 0, 1), tile.address(), matrix)


def load_tile(tile: Tile) -> jax.Array:
    """Reads 64 rows into registers, as wgmma's A operand. The tile may be transposed."""
    if interpreted():
        return tile.view[...].T if tile.transposed else tile.view[...]
    text = _move_blocks(tile, "ldmatrix.{kind} {registers}, {at};", tile.shape[1] // 4, 0)
    return run_ptx(text, tile.address(), returns=[jax.ShapeDtypeStruct(tile.shape, tile.dtype)])[0]


def _swizzled(tile: Value, row: Value, byte: Value) -> Value:
    """The address of a byte of a row, in the panel that starts at `tile`."""
    text = """.reg .b32 t; and.b32 t, $2, 7; shl.b32 t, t, 4; xor.b32 t, t, $3;
    mad.lo.s32 $0, $2, 128, $1; add.s32 $0, $0, t;"""
    return ptx(text, tile, row, byte, results=[i32()], pure=True)[0]


def gather_rows(tile: Tile, rows: jax.Array) -> jax.Array:
    """A float32 matrix whose row r is the tile's row `rows[r]`."""
    if interpreted():
        return tile.view[...].astype(jnp.float32)[rows]
    size = tile.dtype.itemsize
    text = "ld.shared.v2.f32 {$0, $1}, [at + OFFSET];"
    if tile.dtype == jnp.bfloat16:
        text = "ld.shared.b32 at, [at + OFFSET]; shl.b32 $0, at, 16; and.b32 $1, at, 0xffff0000;"
    elif size == 2:
        text = """.reg .b16 x, y; ld.shared.b32 at, [at + OFFSET]; mov.b32 {x, y}, at;
        cvt.f32.f16 $0, x; cvt.f32.f16 $1, y;"""

    def emit(address: Value, own: Registers) -> list[Registers]:
        lane = arith.muli(first_column(), mgpu.c(size, i32()))
        starts, registers = [_swizzled(address, row, lane) for row in own], []
        for column in range(0, tile.columns, 8):
            panel, byte = divmod(column * size, SWIZZLE_BYTES)
            load = text.replace("OFFSET", str(panel * tile.panel_bytes))
            for start in starts:
                step = f".reg .b32 at; xor.b32 at, $2, {byte}; {load}"
                registers += ptx(step, start, results=[f32()] * 2)
        return [registers]

    matrix = jax.ShapeDtypeStruct((ROWS, tile.columns), jnp.float32)
    return inline(emit, tile.address(), rows, returns=[matrix])[0]


def store_float32(tile: Tile, matrix: jax.Array) -> None:
    """Writes a matrix into a float32 tile."""
    if interpreted():
        tile.view[...] = matrix
        return

    def emit(address: Value, rows: Registers, values: Registers) -> None:
        lane = arith.muli(first_column(), mgpu.c(4, i32()))
        for row, own in zip(rows, split_rows(values), strict=True):
            start = _swizzled(address, row, lane)
            for at in range(0, len(own), 2):
                panel, byte = divmod(16 * at, SWIZZLE_BYTES)
                text = f""".reg .b32 at; xor.b32 at, $0, {byte};
                st.shared.v2.f32 [at + {panel * tile.panel_bytes}], {{$1, $2}};"""
                ptx(text, start, *own[at : at + 2])

    inline(emit, tile.address(), row_index(), matrix)


def load_transposed(tile: Tile) -> jax.Array:
    """The float32 transpose of a tile of 64 columns and 64 rows, or of one row repeated."""
    if interpreted():
        return jnp.broadcast_to(tile.view[...].astype(jnp.float32).T, (ROWS, ROWS))
    text = "ld.shared.f32 $0, [$1 + {}];"
    if tile.dtype == jnp.bfloat16:
        text = ".reg .b32 x; ld.shared.u16 x, [$1 + {}]; shl.b32 $0, x, 16;"
    elif tile.dtype == jnp.float16:
        text = ".reg .b16 x; ld.shared.b16 x, [$1 + {}]; cvt.f32.f16 $0, x;"
    step = int(tile.rows > 1)

    def emit(panels: Registers, bytes_: Registers) -> list[Registers]:
        pair = [arith.addi(first_column(), mgpu.c(n, i32())) for n in range(2)]
        rows = [arith.muli(row, mgpu.c(step, i32())) for row in pair]
        starts = [_swizzled(p, row, b) for p, b in zip(panels, bytes_, strict=True) for row in rows]
        offsets = [row * step * SWIZZLE_BYTES for row in range(0, ROWS, 8)]
        return [[ptx(text.format(n), at, results=[f32()])[0] for n in offsets for at in starts]]

    panel, byte = divide(row_index() * tile.dtype.itemsize, SWIZZLE_BYTES)
    matrix = jax.ShapeDtypeStruct((ROWS, ROWS), jnp.float32)
    return inline(emit, tile.address() + panel * tile.panel_bytes, byte, returns=[matrix])[0]


def zero_rows(tile: Tile, words: list[jax.Array]) -> None:
    """Zeroes row r of a 16-bit tile where bit r % 32 of `words[r // 32]` is set. For one warp."""
    if interpreted():
        whole, row = dataclasses.replace(tile, columns=tile.ref.shape[2]), jnp.arange(tile.rows)
        chosen = jnp.stack(words)[row // WARP_THREADS] >> row % WARP_THREADS & 1
        whole.view[...] = jnp.where(chosen[:, None], 0, whole.view[...])
        return
    # A lane takes a row. Each starts at another 16 bytes of it, so that their banks differ.
    text = """.reg .pred p; .reg .b32 lane, row, at; mov.b32 lane, %laneid; and.b32 at, lane, 7;
    mad.lo.s32 row, lane, 128, $0; mad.lo.s32 row, at, 16, row;"""
    for word in range(len(words)):
        text += f"shr.u32 at, ${word + 1}, lane; and.b32 at, at, 1; setp.ne.b32 p, at, 0;"
        for panel in range(tile.ref.shape[2] // SWIZZLE_COLUMNS):
            offset = panel * tile.panel_bytes + word * WARP_THREADS * SWIZZLE_BYTES
            for byte in range(0, SWIZZLE_BYTES, 16):
                text += (
                    f"xor.b32 at, row, {byte}; @p st.shared.v4.b32 [at + {offset}], {{0, 0, 0, 0}};"
                )
    run_ptx(text, tile.address(), *words)


def store_word(ref: Ref, value: jax.Array) -> None:
    """Sets an int32 buffer's first entry, from whichever warp calls it."""
    if interpreted():
        ref[0] = value
    else:
        run_ptx("st.shared.b32 [$0], $1;", shared_address(ref), value)


def vector_buffer(slots: int) -> Scratch:
    """Each slot holds one float32 value for each of a matrix's 64 columns, or of its rows."""
    return plgpu.SMEM((slots, VECTOR_LENGTH), jnp.float32)


def slot_address(ref: Ref, slot: Index) -> jax.Array:
    return shared_address(ref) + slot * VECTOR_BYTES


def copy_vector(region: Slice, ref: Ref, slot: Index, factor: float, absent: float) -> None:
    """Puts a slice of 64 values, times `factor`, in a slot. One warp calls it.

    Tokens that do not exist, and values of -inf, become `absent`.
    """
    if interpreted():
        values = region.read(VECTOR_LENGTH, 1)[:, 0]
        present = (jnp.arange(VECTOR_LENGTH) < region.count) & (values != -jnp.inf)
        ref[slot] = jnp.where(present, values * factor, absent)
        return
    # A lane moves a pair, so that `load_vector` finds 4 of each 16 columns adjacent.
    text = """.reg .b32 lane, at, t; .reg .b64 from; .reg .f32 x, y; .reg .pred p;
    mov.b32 lane, %laneid; mad.wide.u32 from, lane, 8, $0; mad.lo.s32 t, lane, -2, $1;
    mov.b32 x, 0fff800000; mov.b32 y, x;
    setp.gt.s32 p, t, 0; @p ld.global.nc.f32 x, [from];
    setp.gt.s32 p, t, 1; @p ld.global.nc.f32 y, [from + 4];
    setp.eq.f32 p, x, 0fff800000; mul.f32 x, x, $3; selp.f32 x, $4, x, p;
    setp.eq.f32 p, y, 0fff800000; mul.f32 y, y, $3; selp.f32 y, $4, y, p;
    and.b32 t, lane, 24; mad.lo.s32 at, t, 8, $2; and.b32 t, lane, 3; mad.lo.s32 at, t, 16, at;
    and.b32 t, lane, 4; mad.lo.s32 at, t, 2, at; st.shared.v2.f32 [at], {x, y};"""
    address, source = slot_address(ref, slot), pointer(region.ref, region.first_row())
    run_ptx(text, source, region.count, address, jnp.float32(factor), jnp.float32(absent))


def start_vector_copies(regions: list[Slice], ref: Ref, slot: Index, barrier: jax.Array) -> None:
    """Copies slices of one column end to end from `slot` on, for `load_rows`. One warp calls it.

    The barrier waits for them too, provided that the TMA loads which it expects start later.
    Nothing is copied for tokens that do not exist.
    """
    if interpreted():
        values = jnp.concatenate([region.read(region.tokens, 1) for region in regions])
        ref[pl.ds(slot, len(values) // VECTOR_LENGTH)] = values.reshape(-1, VECTOR_LENGTH)
        return
    text = """.reg .pred p; .reg .b32 lane, to, left; .reg .b64 from; mov.b32 lane, %laneid;
    mad.wide.u32 from, lane, 4, $0; mad.lo.s32 to, lane, 4, $1; sub.s32 left, $2, lane;"""
    for n in range(0, regions[0].tokens, WARP_THREADS):
        copy = f"cp.async.ca.shared.global [to + {4 * n}], [from + {4 * n}], 4;"
        text += f"setp.gt.s32 p, left, {n}; @p {copy}"
    for n, region in enumerate(regions):
        address = slot_address(ref, slot) + 4 * n * region.tokens
        run_ptx(text, pointer(region.ref, region.first_row()), address, region.valid_tokens())
    run_ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0]; bar.warp.sync 0xffffffff;", barrier)


def load_vector(ref: Ref, slot: Index) -> jax.Array:
    """A slot's values, repeated down the rows of a matrix."""
    if interpreted():
        return jnp.broadcast_to(ref[slot], (ROWS, VECTOR_LENGTH))

    def emit(address: Value) -> list[Registers]:
        registers = []
        for offset in range(0, VECTOR_BYTES, 64):
            text = f""".reg .b32 at; mov.b32 at, %tid.x; and.b32 at, at, 3;
            mad.lo.s32 at, at, 16, $4; ld.shared.v4.f32 {{$0, $1, $2, $3}}, [at + {offset}];"""
            a, b, c, d = ptx(text, address, results=[f32()] * 4)
            registers += [a, b, a, b, c, d, c, d]
        return [registers]

    matrix = jax.ShapeDtypeStruct((ROWS, VECTOR_LENGTH), jnp.float32)
    return inline(emit, slot_address(ref, slot), returns=[matrix])[0]


def store_rows(ref: Ref, slot: Index, values: jax.Array) -> None:
    """Puts one float32 value for each row in a slot of a vector buffer."""
    if interpreted():
        ref[slot] = values
        return
    text = "st.shared.f32 [$0], $1; st.shared.f32 [$0 + 32], $2;"
    address = slot_address(ref, slot) + 4 * row_index()
    inline(lambda at, pair: ptx(text, at[0], *pair), address, values)


def load_rows(ref: Ref, slot: Index, rank: int | None = None) -> jax.Array:
    """On the device, also from the cluster's thread block of another `rank`."""
    if interpreted():
        return ref[slot]
    text = "ld.shared.f32 $0, [$2]; ld.shared.f32 $1, [$2 + 32];"
    if rank is not None:
        text = f""".reg .b32 at; mapa.shared::cluster.u32 at, $2, {rank};
        ld.shared::cluster.f32 $0, [at]; ld.shared::cluster.f32 $1, [at + 32];"""
    address, returns = slot_address(ref, slot) + 4 * row_index(), [FLOAT_PER_ROW]
    return inline(lambda at: [ptx(text, at[0], results=[f32()] * 2)], address, returns=returns)[0]


def accumulator_buffer(stages: int) -> Scratch:
    """Each stage passes a (64, 64) float32 matrix from one warpgroup's registers to another's."""
    return plgpu.SMEM((stages, ROWS, ROWS), jnp.float32)


def _move_accumulator(instruction: str, address: int, first_register: int) -> str:
    """PTX for `instruction` on each four registers. Neighbouring threads' fours are adjacent."""
    text = f""".reg .b32 at; mov.b32 at, %tid.x; and.b32 at, at, {WARPGROUP_THREADS - 1};
    mad.lo.s32 at, at, 16, ${address};"""
    for index in range(0, _ACCUMULATOR_REGISTERS, 4):
        four = ", ".join(f"${first_register + index + i}" for i in range(4))
        text += instruction.format(at=f"[at + {index * 4 * WARPGROUP_THREADS}]", four=f"{{{four}}}")
    return text


def store_accumulator(ref: Ref, stage: jax.Array, matrix: jax.Array) -> None:
    if interpreted():
        ref[stage] = matrix
        return
    text = _move_accumulator("st.shared.v4.f32 {at}, {four};", 0, 1)
    run_ptx(text, shared_address(ref) + stage * ACCUMULATOR_BYTES, matrix)


def load_accumulator(ref: Ref, stage: jax.Array) -> jax.Array:
    if interpreted():
        return ref[stage]
    text = _move_accumulator("ld.shared.v4.f32 {four}, {at};", _ACCUMULATOR_REGISTERS, 0)
    matrix = jax.ShapeDtypeStruct((ROWS, ROWS), jnp.float32)
    return run_ptx(text, shared_address(ref) + stage * ACCUMULATOR_BYTES, returns=[matrix])[0]
