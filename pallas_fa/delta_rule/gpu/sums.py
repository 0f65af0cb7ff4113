"""Sums over a chunk's tokens: of g into the log of the decay, and back into g's gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import gmem
from pallas_fa._gpu.gmem import Slice, row_pointer
from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    FLOAT_SCALAR,
    INT32_SCALAR,
    ROWS,
    WARPGROUP_WARPS,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    shared_address,
    thread_index,
)
from pallas_fa._gpu.registers import row_index, split_rows
from pallas_fa._gpu.smem import SWIZZLE_BYTES, VECTOR_BYTES, Tile, slot_address
from pallas_fa._gpu.types import Index, Ref, Registers, Value
from pallas_fa._math import LOG2_E
from pallas_fa.delta_rule.gpu import vectors
from pallas_fa.delta_rule.gpu.vectors import load_word

# A token's decay is at least 2**-64, which no 16-bit result can tell from 0. That bounds the
# running sums of a chunk, so that their differences keep their precision.
STEEPEST = 64.0

# A thread takes channel $1 of the float32 tile at $2. Row r's is at ($0 ^ 16 * (r % 8)) + 128 * r.
_CHANNEL = """.reg .b32 t; shr.u32 t, $1, 5; mad.lo.s32 $0, t, 8192, $2;
and.b32 t, $1, 31; mad.lo.s32 $0, t, 4, $0;"""


def _down_channel(tile: Value, channel: Value) -> list[tuple[Value, int]]:
    """The address, as a register and an offset, of a channel in each row."""
    first = ptx(_CHANNEL, channel, tile, results=[i32()], pure=True)[0]
    starts = [arith.xori(first, mgpu.c(16 * row, i32())) for row in range(8)]
    return [(starts[row % 8], row * SWIZZLE_BYTES) for row in range(ROWS)]


def emit_any_below(value: Value, limit: float) -> Value:
    """In any thread of the warpgroup, for which it is a barrier too."""
    text = f""".reg .pred p; .reg .b32 id; setp.lt.f32 p, $1, {limit}; mov.b32 id, %tid.x;
    shr.u32 id, id, 7; add.s32 id, id, 1; bar.red.or.pred p, id, 128, p; selp.b32 $0, 1, 0, p;"""
    return ptx(text, value, results=[i32()])[0]


def accumulate_channels(
    tile: Tile, ref: Ref, slot: Index, sizes: tuple[int, ...], limit: float
) -> list[jax.Array]:
    """Turns a tile of g into the log2 of the decay so far. The whole chunk's goes to vector slots.

    For each of `sizes`: whether any aligned run of that many rows decays by more than `limit`.
    """
    if interpreted():
        steps = jnp.maximum(tile.view[...] * LOG2_E, -STEEPEST)
        tile.view[...] = jnp.cumsum(steps, 0)
        ref[pl.ds(slot, tile.columns // ROWS)] = jnp.exp2(steps.sum(0)).reshape(-1, ROWS)
        runs = (steps.reshape(-1, size, tile.columns).sum(1) for size in sizes)
        return [(run < -limit).any().astype(jnp.int32) for run in runs]
    clamp = f"mul.f32 $0, $1, {LOG2_E}; max.NaN.f32 $0, $0, {-STEEPEST};"

    def emit(address: Value, slots: Value, channel: Value) -> Registers:
        places, sums = _down_channel(address, channel), [mgpu.c(0.0, f32())]
        for value in [load_word(*place) for place in places]:
            sums.append(arith.addf(sums[-1], ptx(clamp, value, results=[f32()], pure=True)[0]))
        for (at, offset), value in zip(places, sums[1:], strict=True):
            ptx(f"st.shared.f32 [$0 + {offset}], $1;", at, value)
        at = vectors.place(slots, channel)
        ptx(".reg .f32 x; ex2.approx.ftz.f32 x, $1; st.shared.f32 [$0], x;", at, sums[-1])
        runs = (map(arith.subf, sums[size::size], sums[:-1:size]) for size in sizes)
        return [functools.reduce(arith.minnumf, run) for run in runs]

    scalars = tile.address(), slot_address(ref, slot), thread_index()
    steepest = lax.cond(
        scalars[2] < tile.columns,
        lambda: inline(emit, *scalars, returns=[FLOAT_SCALAR] * len(sizes)),
        lambda: [jnp.float32(0)] * len(sizes),
    )
    return [
        inline(lambda x: [emit_any_below(x, -limit)], x, returns=[INT32_SCALAR])[0]
        for x in steepest
    ]


def store_by_warp(ref: Ref, slot: Index, matrix: jax.Array) -> None:
    """Each warp's sums over its 16 rows go to one of four slots, as `store_rows` orders them."""
    if interpreted():
        ref[pl.ds(slot, WARPGROUP_WARPS)] = matrix.reshape(WARPGROUP_WARPS, -1, ROWS).sum(1)
        return
    store = f""".reg .b32 t, at; mov.b32 t, %tid.x; bfe.u32 at, t, 5, 2;
    mad.lo.s32 at, at, {VECTOR_BYTES}, $0; and.b32 t, t, 31; mad.lo.s32 at, t, 8, at;
    st.shared.v2.f32 [at], {{$1, $2}};"""

    def emit(address: Value, values: Registers) -> None:
        sums = list(map(arith.addf, *split_rows(values)))
        for distance in (16, 8, 4):  # lanes swap halves, so each round has half as many values
            low, high = sums[: len(sums) // 2], sums[len(sums) // 2 :]
            text = f""".reg .pred upper; .reg .b32 t; .reg .f32 x; mov.b32 t, %tid.x;
            and.b32 t, t, {distance}; setp.ne.b32 upper, t, 0; selp.f32 x, $1, $2, upper;
            shfl.sync.bfly.b32 x, x, {distance}, 31, -1; selp.f32 $0, $2, $1, upper;
            add.f32 $0, $0, x;"""
            sums = [ptx(text, *pair, results=[f32()])[0] for pair in zip(low, high, strict=True)]
        ptx(store, address, *sums)

    inline(emit, slot_address(ref, slot), matrix)


def store_channel_gradients(
    region: Slice, column: Index, length: Index, tile: Tile, ref: Ref, slot: Index, slots: int
) -> None:
    """Stores, for each row of a tile, its sum with all later rows and with some vector slots.

    Rows from `length` on get zeros.
    """
    if interpreted():
        sums = lax.cumsum(tile.view[...], 0, reverse=True) + ref[pl.ds(slot, slots)].sum(0)
        gmem.store_interpreted(region, jnp.where(row_index()[:, None] < length, sums, 0), column)
        return
    stride = region.row_strides[1] * region.width * 4

    def emit(tensor: Value, address: Value, vector: Value, channel: Value, *scalars: Value) -> None:
        first, own_column, stored, length = scalars
        pointer = row_pointer(tensor, first, own_column)
        total = functools.reduce(
            arith.addf, (load_word(vector, n * VECTOR_BYTES) for n in range(slots))
        )
        values = [load_word(*place) for place in _down_channel(address, channel)]
        for row in reversed(range(ROWS)):
            total = arith.addf(total, values[row])
            text = f""".reg .pred p; .reg .f32 x; setp.gt.s32 p, $3, {row}; selp.f32 x, $1, 0.0, p;
            setp.gt.s32 p, $2, {row}; @p st.global.f32 [$0 + {row * stride}], x;"""
            ptx(text, pointer, total, stored, length)

    channel = thread_index()

    @pl.when(channel < ROWS)
    def _() -> None:
        vector = slot_address(ref, slot) + 4 * channel
        stored = jnp.where(column + channel < region.width, region.count, 0)
        scalars = (
            tile.address(),
            vector,
            channel,
            region.first_row(),
            column + channel,
            stored,
            length,
        )
        inline(emit, *scalars, refs=[region.ref], write=True)


def from_each_row(ref: Ref, slots: list[int], whole: list[int]) -> jax.Array:
    """For each row: the sum of `slots` from that row on, plus all that the slots `whole` hold."""
    if interpreted():
        rows = jnp.stack([ref[slot] for slot in slots]).sum(0)
        return lax.cumsum(rows, reverse=True) + sum(ref[slot].sum() for slot in whole)
    text = ".reg .pred p; .reg .f32 a, b, c, x; mov.b32 a, $2; mov.b32 b, $3; add.f32 c, $4, $5;"
    for bit in range(5):
        for name in "abc":
            text += f"shfl.sync.down.b32 x|p, {name}, {1 << bit}, 31, -1;"
            text += f"@p add.f32 {name}, {name}, x;"
    text += """shfl.sync.idx.b32 c, c, 0, 31, -1; add.f32 b, b, c;
    shfl.sync.idx.b32 x, b, 0, 31, -1; add.f32 a, a, x; setp.lt.s32 p, $6, 32; selp.f32 a, a, b, p;
    shfl.sync.idx.b32 x, a, $6, 31, -1; shfl.sync.idx.b32 $1, a, $7, 31, -1; mov.b32 $0, x;"""

    def emit(rows: Registers, *addresses: Value) -> list[Registers]:
        halves = [
            functools.reduce(arith.addf, (load_word(at, offset) for at in group))
            for group in (addresses[: len(slots)], addresses[len(slots) :])
            for offset in (0, VECTOR_BYTES // 2)
        ]
        return [ptx(text, *halves, *rows, results=[f32()] * 2)]

    lane = shared_address(ref) + 4 * (thread_index() & 31)
    addresses = (lane + slot * VECTOR_BYTES for slot in slots + whole)
    return inline(emit, row_index(), *addresses, returns=[FLOAT_PER_ROW])[0]
