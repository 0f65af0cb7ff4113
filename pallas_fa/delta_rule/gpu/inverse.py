"""The inverse of a chunk's unit lower triangular matrix, by substitution on the tensor cores.

A product of powers, (I + N)(I + N²)(I + N⁴)..., takes fewer steps, but its terms grow like binomial
coefficients when keys repeat. Here every intermediate value is a block of the inverse itself.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.typing import DTypeLike

from pallas_fa._gpu import smem
from pallas_fa._gpu.barriers import sync_warpgroup
from pallas_fa._gpu.launch import (
    INT32_SCALAR,
    ROWS,
    WARP_ROWS,
    WARPGROUP_WARPS,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    reduce_in_threes,
)
from pallas_fa._gpu.mma import emit_mma
from pallas_fa._gpu.registers import (
    downcast,
    emit_downcast,
    emit_upcast,
    mask_columns,
    row_index,
    upcast,
)
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Registers, Value
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu.matrices import any_above
from pallas_fa.delta_rule.gpu.sums import emit_any_below

DTYPE = jnp.float16  # as precise as tf32, and the inverse of a stable recurrence is near 1
# Entries of the inverse. Only like keys give the first, and the second needs beta over it too.
_LIKE_KEYS, _REFLECTS = 0.375, 1.5

# A register holds row r and columns 2q and 2q + 1 of an 8 x 8 block. The results are its part of
# the identity, and of the masks that keep the lower left quarter of diagonal blocks of 2, 4 and 8.
_MASKS = """.reg .b32 t, r, q, u; .reg .pred p, odd; mov.b32 t, %tid.x;
bfe.u32 r, t, 2, 3; and.b32 q, t, 3; shr.u32 u, r, 1; and.b32 t, r, 1; setp.ne.b32 odd, t, 0;
setp.eq.b32 p, u, q; selp.b32 t, 0x3c000000, 0x3c00, odd; selp.b32 $0, t, 0, p;
and.pred p, p, odd; selp.b32 $1, 0xffff, 0, p;
xor.b32 t, u, q; setp.gt.u32 odd, u, q;
setp.eq.and.b32 p, t, 1, odd; selp.b32 $2, -1, 0, p;
setp.gt.and.u32 p, t, 1, odd; selp.b32 $3, -1, 0, p;"""
# Where the row that this lane names starts, in the tile's first block of 16 x 16.
_LANE_ROW = """.reg .b32 t, row, chunk; mov.b32 t, %tid.x; and.b32 row, t, 15;
bfe.u32 chunk, t, 4, 1; and.b32 t, t, 7; xor.b32 chunk, chunk, t;
mad.lo.s32 row, row, 128, $1; mad.lo.s32 $0, chunk, 16, row;"""
_BLOCK_ROW_BYTES = WARP_ROWS * SWIZZLE_BYTES


def inverse(n: Tile) -> jax.Array:
    """(I - n)⁻¹ in float32, for the part of n below the diagonal. It overwrites the tile.

    A warp first reads only its own 16 columns, so if it stored those it needs no barrier.
    """
    if interpreted():
        lower, identity = -jnp.tril(n.view[...].astype(jnp.float32), -1), jnp.eye(ROWS)
        return lax.linalg.triangular_solve(
            lower, identity, left_side=True, lower=True, unit_diagonal=True
        )
    result = jax.ShapeDtypeStruct((ROWS, ROWS), jnp.float32)
    return inline(_emit, n.address(), returns=[result])[0]


def compounds(solution: jax.Array) -> jax.Array:
    """Whether tokens that reflect the state have like keys, so that rounding errors add up."""
    return any_above(jnp.abs(solution), _REFLECTS)


def needs_two_terms(rounded: jax.Array) -> jax.Array:
    """Whether a bfloat16 inverse has a large entry off its diagonal. For the whole warpgroup."""
    if interpreted():
        return (jnp.abs(jnp.tril(rounded, -1)) > _LIKE_KEYS).any()
    clear = """.reg .pred p; .reg .b32 t; mov.b32 t, %tid.x; bfe.u32 t, t, 5, 2;
    setp.eq.b32 p, t, {}; selp.b32 t, $2, 0, p; xor.b32 $0, $1, t;"""
    larger = """.reg .b32 x; shl.b32 x, $1, 16; max.xorsign.abs.f32 $0, $1, x;
    abs.f32 $0, $0; neg.f32 $0, $0;"""

    def emit(pairs: Registers) -> Registers:
        identity = ptx(_MASKS, results=[i32()] * 4, pure=True)[0]
        ones = _pure(
            ".reg .b32 t; shr.u32 t, $1, 3; or.b32 $0, t, $1;", identity
        )  # from float16's to bfloat16's
        rest = [
            _pure(clear.format(at // 4), pair, ones) if at % 4 in (0, 3) else pair
            for at, pair in enumerate(pairs)
        ]
        most = reduce_in_threes(lambda *x: _pure("max.xorsign.abs.bf16x2 $0, $1, $2;", *x), rest)
        return [emit_any_below(ptx(larger, most, results=[f32()], pure=True)[0], -_LIKE_KEYS)]

    return inline(emit, rounded, returns=[INT32_SCALAR])[0] != 0


def refined(tile: Tile, transposed: jax.Array) -> jax.Array:
    """`inverse` of a float32 matrix, with a Newton step that makes up for its rounding.

    It is given as its transpose, and the tile is scratch.
    """

    def put(right: Tile, matrix: jax.Array) -> None:
        sync_warpgroup()
        smem.store_tile(right, matrix)
        sync_warpgroup(for_async=True)

    first, second = in_two_terms(mask_columns(transposed, row_index() + 1, None, 0.0), DTYPE)
    put(tile.T, first)
    x = downcast(inverse(tile), DTYPE)
    put(tile.T, first)
    residual = wgmma_wait(wgmma(x, tile, mask_columns(-upcast(x), None, row_index(), 0.0)))
    put(tile.T, second)
    residual = downcast(wgmma_wait(wgmma(x, tile, residual)), DTYPE)
    put(tile, x)
    return wgmma_wait(wgmma(residual, tile, upcast(smem.load_tile(tile))))


def in_two_terms(solution: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """Rounded, and what that lost. With repeated keys the errors of one term would all add up."""
    rounded = downcast(solution, dtype)
    return [rounded, downcast(solution - upcast(rounded), dtype)]


def _emit(tile: Value) -> list[Registers]:
    """With D the inverse of the diagonal blocks and M = n D below them, it solves X = D + X M."""
    warp = _pure("mov.b32 $0, %tid.x; bfe.u32 $0, $0, 5, 2;")
    lane_row = _pure(_LANE_ROW, tile)
    own_column = _pure("shl.b32 $0, $2, 5; xor.b32 $0, $0, $1;", lane_row, warp)

    def load(at: Value, row: int = 0, transposed: bool = False) -> Registers:
        text = f"""ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16
        {{$0, $1, $2, $3}}, [$4 + {row * _BLOCK_ROW_BYTES}];"""
        return ptx(text, at, results=[i32()] * 4)

    ptx("bar.warp.sync -1;")
    n = load(_pure(f"mad.lo.s32 $0, $2, {_BLOCK_ROW_BYTES}, $1;", own_column, warp))
    below = {row: load(own_column, row) for row in range(1, WARPGROUP_WARPS)}
    diagonal, transposed = _invert_diagonal_block(n)
    zero = mgpu.c(0, i32())
    for row, block in below.items():  # those that are not below the diagonal are never read
        halves = [x for half in range(2) for x in _mma(block, transposed[half::2], [zero] * 2)]
        text = f"""stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0 + {row * _BLOCK_ROW_BYTES}],
        {{$1, $2, $3, $4}};"""
        ptx(text, own_column, *halves)
    mgpu_utils.warpgroup_barrier()

    # Each warp finds its own 16 rows of X, from the last columns to the first.
    select = ".reg .pred p; setp.eq.b32 p, $1, {}; selp.b32 $0, $2, 0, p;"
    sums = [
        [x for d in diagonal for x in emit_upcast([_pure(select.format(column), warp, d)], DTYPE)]
        for column in range(WARPGROUP_WARPS)
    ]
    for row in reversed(range(1, WARPGROUP_WARPS)):
        x = emit_downcast(sums[row], DTYPE)
        for column in reversed(range(row)):
            m = load(_pure(f"xor.b32 $0, $1, {32 * column};", lane_row), row, transposed=True)
            first, second = sums[column][:4], sums[column][4:]
            sums[column] = emit_mma(DTYPE, x, m[:2], first) + emit_mma(DTYPE, x, m[2:], second)
    return [[x for block in sums for x in block]]


def _invert_diagonal_block(n: Registers) -> tuple[Registers, Registers]:
    """Doubles the size of the inverted blocks, X ← X + X n X, from 2 up to 16.

    mma transposes its right operand, so this keeps and returns X and its transpose.
    """
    identity, *masks = ptx(_MASKS, results=[i32()] * 4, pure=True)
    zero, diagonal = mgpu.c(0, i32()), (n[0], n[3])
    zeros = [zero, zero]

    def two(a: Registers, b: Registers, acc: Registers) -> Registers:
        """`acc[i] + a[i] @ b[i].T` for two blocks of 8 x 8."""
        return _mma([a[0], zero, zero, a[1]], b, acc)

    x = [_pure("lop3.b32 $0, $1, $2, $3, 0xea;", part, masks[0], identity) for part in diagonal]
    transpose = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    xt = [ptx(transpose, part, results=[i32()])[0] for part in x]
    for mask in masks[1:]:
        quarters = [_pure("and.b32 $0, $1, $2;", part, mask) for part in diagonal]
        nxt = two(xt, quarters, zeros)
        x, xt = two(x, nxt, x), two(nxt, x, xt)
    nxt = two([xt[0], zero], [n[1], zero], zeros)
    corner, transposed = two([x[1], nxt[0]], [nxt[0], x[1]], zeros)
    return [x[0], corner, zero, x[1]], [xt[0], zero, transposed, xt[1]]


def _mma(a: Registers, b: Registers, acc: Registers) -> Registers:
    """With its sums rounded to float16."""
    text = """mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16
    {$0, $1}, {$2, $3, $4, $5}, {$6, $7}, {$8, $9};"""
    return ptx(text, *a, *b, *acc, results=[i32()] * 2)


def _pure(text: str, *operands: Value) -> Value:
    return ptx(text, *operands, results=[i32()], pure=True)[0]
