"""Decays for each channel as factors inside a matmul, in one pass, unless they are very steep.

With G the running sum of g, a pair's decay exp(Gᵢ - Gⱼ) is exp(Gᵢ - Gₘ) · exp(Gₘ - Gⱼ), where m is
the middle of the half chunk that holds the later token i. No factor then grows over more than 16
tokens. A warp takes 16 tokens and a lane four channels, so G needs no exchange between lanes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import launch, smem, threads
from pallas_fa._gpu.gmem import Slice, row_pointer
from pallas_fa._gpu.launch import (
    FLOAT_SCALAR,
    INT32_SCALAR,
    ROWS,
    WARP_ROWS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    f32,
    i32,
    interpreted,
    ptx,
)
from pallas_fa._gpu.registers import emit_downcast, emit_upcast
from pallas_fa._gpu.smem import SWIZZLE_BYTES, VECTOR_BYTES, Tile, slot_address
from pallas_fa._gpu.types import Registers, Value
from pallas_fa._math import LOG2_E
from pallas_fa.delta_rule.gpu import sums, vectors
from pallas_fa.delta_rule.gpu.sums import STEEPEST
from pallas_fa.delta_rule.gpu.work import Stage, Vector

HALF = ROWS // 2
_RANGE = 116.0  # log2 of the largest factor: 16 tokens at the bound of -5 that some models set
_SQUARES = 2.0**-14, 2.0**18  # the squared norms of q and k that such factors leave in range
_inline = functools.partial(launch.inline, layout=threads.layout)
_LANE = 4  # channels
_FOUR = "{$0, $1, $2, $3}"
_WARP_BYTES = 2 * VECTOR_BYTES  # of a warp's sums over its tokens


def _registers(count: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, WARPGROUP_THREADS), dtype)


def _own(width: int) -> tuple[jax.Array, jax.Array]:
    """This thread's warp and first channel. With 64 channels, two lanes do the same work."""
    thread = launch.thread_index()
    return thread >> 5, thread * _LANE & width - 1


def _address(tile: Tile, row: jax.Array, channel: jax.Array) -> jax.Array:
    """Of a channel in a row that is a multiple of 8."""
    panel, byte = launch.divide(channel * tile.dtype.itemsize, SWIZZLE_BYTES)
    return tile.address() + panel * tile.panel_bytes + row * SWIZZLE_BYTES + byte


def _row(start: Value, row: int) -> tuple[str, Value]:
    """The offset and the register of an address so many rows below an `_address`."""
    return str(row * SWIZZLE_BYTES), arith.xori(start, mgpu.c(16 * (row % 8), i32()))


def _store(start: Value, row: int, words: Registers) -> None:
    (offset, at), names = _row(start, row), ", ".join(f"${n + 1}" for n in range(len(words)))
    ptx(f"st.shared.v{len(words)}.b32 [$0 + {offset}], {{{names}}};", at, *words)


def _each(text: str, *operands: Registers) -> Registers:
    return [ptx(text, *x, results=[f32()], pure=True)[0] for x in zip(*operands, strict=True)]


_pack = functools.partial(emit_downcast, dtype=jnp.bfloat16)
_times = functools.partial(_each, "mul.f32 $0, $1, $2;")
_plus = functools.partial(_each, "add.f32 $0, $1, $2;")


def load(region: Slice, width: int) -> jax.Array:
    """A chunk of g in float32: four registers for each of a thread's tokens."""
    if interpreted():
        return region.read(ROWS, width).astype(jnp.float32)
    dtype, (warp, channel) = region.ref.dtype, _own(width)
    words, stride = dtype.itemsize, region.row_strides[1]
    names = [f"${n}" for n in range(words)]

    def emit(tensor: Value, row: Value, channel: Value, count: Value) -> list[Registers]:
        at, values = row_pointer(tensor, row, channel), list[Value]()
        for token in range(WARP_ROWS):
            text = "".join(f"mov.b32 {name}, 0;" for name in names)
            text += f""".reg .pred p; .reg .b64 at; setp.gt.s32 p, ${words + 1}, {token};
            add.s64 at, ${words}, {token * stride * region.width * dtype.itemsize};
            @p ld.global.cs.v{words}.b32 {{{", ".join(names)}}}, [at];"""
            loaded = ptx(text, at, count, results=[f32() if words == _LANE else i32()] * words)
            values += loaded if words == _LANE else emit_upcast(loaded, dtype)
        return [values]

    count = jnp.where(channel < region.width, region.count - warp * WARP_ROWS, 0)
    scalars = region.first_row() + warp * (WARP_ROWS * stride), channel, count
    return _inline(emit, *scalars, refs=[region.ref], returns=[_registers(ROWS)])[0]


def store(tile: Tile, values: jax.Array) -> None:
    """Four channels of each of a thread's tokens, as the tile's dtype has them."""
    if interpreted():
        tile.view[...] = values
        return
    (warp, channel), words = _own(tile.columns), tile.dtype.itemsize

    def emit(start: Value, registers: Registers) -> None:
        for token in range(WARP_ROWS):
            _store(start, token, registers[words * token :][:words])

    _inline(emit, _address(tile, warp * WARP_ROWS, channel), values)


def accumulate(stage: Stage, g: jax.Array, squares: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The log2 of the decay since each warp's first token, and whether `apply` would overflow."""
    odd = sum(
        ((x > _SQUARES[1]) | (x > 0) & (x < _SQUARES[0])).astype(jnp.float32) for x in squares
    )
    if interpreted():
        steps = jnp.maximum(g * LOG2_E, -STEEPEST).reshape(WARPGROUP_WARPS, WARP_ROWS, -1)
        return steps.cumsum(1), (steps.sum(1) < -_RANGE).any() | jnp.any(odd)
    step = f""".reg .f32 x; max.NaN.f32 x, $2, {-STEEPEST / LOG2_E};
    fma.rn.f32 $0, x, {LOG2_E}, $1;"""

    def emit(values: Registers, at: Value, odd: Value) -> list[Any]:
        totals, results = [mgpu.c(0.0, f32())] * _LANE, list[Value]()
        for first in range(0, len(values), _LANE):
            totals = _each(step, totals, values[first : first + _LANE])
            results += totals
        ptx(f"st.shared.v4.f32 [$4], {_FOUR};", *totals, at)
        least = functools.reduce(arith.minnumf, totals, odd)
        return [results, sums.emit_any_below(least, -_RANGE)]

    (warp, channel), too_steep = _own(stage.width), odd * (-2 * _RANGE)
    (forced,) = launch.inline(lambda pair: [arith.addf(*pair)], too_steep, returns=[FLOAT_SCALAR])
    at = slot_address(*stage.slot(Vector.SUMS)) + warp * _WARP_BYTES + 4 * channel
    log_decay, steep = _inline(emit, g, at, forced, returns=[g, INT32_SCALAR])
    return log_decay, steep != 0


def later_tokens(stage: Stage, half: int, sides: int) -> Tile:
    """Where `apply` puts a half's k, and below them its q."""
    return Tile(
        stage.buffers.solved, stage.index, sides * HALF, stage.width, column=half * 2 * ROWS
    )


def apply(stage: Stage, log_decay: jax.Array, sides: int) -> list[jax.Array]:
    """Fills the keys' tiles, `later_tokens` and DECAY. Returns, for each half, the earlier k."""
    if interpreted():
        return _apply_interpreted(stage, log_decay, sides)
    (k, _, written), (warp, channel) = stage.keys, _own(stage.width)

    def emit(since: Registers, keys: Value, later: Value, *scalars: Value) -> list[Registers]:
        shift, to_start, (across, further, to_end) = _factors(*scalars)

        def read(token: int) -> list[Registers]:
            places = (_row(keys, side * ROWS + token) for side in range(sides))
            text = "ld.shared.v2.b32 {{$0, $1}}, [$2 + {}];"
            return [ptx(text.format(offset), at, results=[i32()] * 2) for offset, at in places]

        # ptxas moves no load up past a store, so the loads run some tokens ahead.
        loaded, results = [read(token) for token in range(4)], [list[Value](), list[Value]()]
        for token in range(WARP_ROWS):
            loaded += [read(token + 4)] if token + 4 < WARP_ROWS else []
            exponent = _plus(since[_LANE * token :][:_LANE], shift)
            factor = _each("ex2.approx.ftz.f32 $0, $1;", exponent)
            values = [emit_upcast(words, k.dtype) for words in loaded[token]]
            for side, value in enumerate(values):
                value = _times(value, factor)
                _store(later, side * HALF + token, _pack(value))
                _store(keys, side * ROWS + token, _pack(_times(value, to_start)))
            earlier = _times(values[0], _each("rcp.approx.ftz.f32 $0, $1;", factor))
            _store(keys, 2 * ROWS + token, _pack(earlier))
            earlier = _times(_times(earlier, across), further)
            results[0] += _pack(earlier)
            results[1] += _pack(_times(earlier, to_end))
        return results

    first = later_tokens(stage, 0, sides)
    later = _address(first, (warp & 1) * WARP_ROWS, channel) + (warp >> 1) * 2 * first.panel_bytes
    totals, decay = (slot_address(*stage.slot(n)) for n in (Vector.SUMS, Vector.DECAY))
    scalars = _address(k, warp * WARP_ROWS, channel), later, totals + 4 * channel, decay
    packed = _inline(
        emit, log_decay, *scalars, warp, channel, returns=[_registers(HALF, jnp.int32)] * 2
    )
    earlier = []
    for following in packed:  # a warp turns its own rows into wgmma's layout, and then refills them
        threads.sync_warp()
        earlier.append(smem.load_tile(written))
        threads.sync_warp()
        store(written, following)
    return earlier


def _factors(
    totals: Value, decay: Value, warp: Value, channel: Value
) -> tuple[Registers, Registers, list[Registers]]:
    """From a warp's first token to its half's middle, in log2. Then the decays up to that middle,
    from there to the second half's in two steps, since their product may underflow, and to the end.
    """
    text = "ld.shared.v4.f32 {}, [$4 + {}];"
    a, b, c, d = (
        ptx(text.format(_FOUR, n * _WARP_BYTES), totals, results=[f32()] * _LANE)
        for n in range(WARPGROUP_WARPS)
    )
    exp2: Callable[[Registers], Registers] = functools.partial(_each, "ex2.approx.f32 $0, $1;")
    zero, warps, three = [mgpu.c(0.0, f32())] * _LANE, [warp] * _LANE, _plus(_plus(a, b), c)

    def by_bit(bit: int, clear: Registers, otherwise: Registers) -> Registers:
        text = f""".reg .pred p; .reg .b32 t; and.b32 t, $3, {bit}; setp.eq.b32 p, t, 0;
        selp.f32 $0, $1, $2, p;"""
        return _each(text, clear, otherwise, warps)

    text = "st.shared.v2.f32 [$4], {$0, $1}; st.shared.v2.f32 [$4 + 16], {$2, $3};"
    ptx(text, *exp2(_plus(three, d)), vectors.place(decay, channel))
    shift = _each("neg.f32 $0, $1;", by_bit(1, by_bit(2, a, c), zero))
    onwards = by_bit(2, b, zero), by_bit(2, c, zero), d
    return shift, exp2(by_bit(2, a, three)), list(map(exp2, onwards))


def _apply_interpreted(stage: Stage, log_decay: jax.Array, sides: int) -> list[jax.Array]:
    totals, dtype = log_decay[:, -1], stage.keys[0].dtype
    edges = totals.cumsum(0)
    running = (log_decay + (edges - totals)[:, None]).reshape(ROWS, -1)
    values = [tile.view[...].astype(jnp.float32) for tile in stage.keys[:sides]]

    def decayed(x: jax.Array, exponent: jax.Array) -> jax.Array:
        return (x * jnp.exp2(exponent)).astype(dtype)

    for half in range(2):
        later = (decayed(x, running - edges[2 * half])[half * HALF :][:HALF] for x in values)
        later_tokens(stage, half, sides).view[...] = jnp.vstack(list(later))
    for tile, x in zip(stage.keys, values, strict=False):
        tile.view[...] = decayed(x, running)
    stage.keys[2].view[...] = decayed(values[0], edges[-1] - running)
    for n, decay in enumerate(jnp.exp2(edges[-1]).reshape(-1, ROWS)):
        vectors.store(*stage.slot(Vector.DECAY + n), decay)
    return [decayed(values[0], edges[2 * half] - running) for half in range(2)]
