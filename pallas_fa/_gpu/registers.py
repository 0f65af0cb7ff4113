"""Row-wise operations on a (64, n) matrix in registers, in wgmma's accumulator layout.

Four neighbouring lanes (a quad) share each row. A value for each row has the shape (64,).
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    INT32_SCALAR,
    MATRIX,
    ROWS,
    f32,
    i32,
    inline,
    interpreted,
    map_ptx,
    ptx,
    ptx_type,
    reduce_in_threes,
    run_ptx,
    with_layout,
)
from pallas_fa._gpu.types import Registers, Value

WORD_BITS = 32
_ANY_IN_WARP = "vote.sync.any.pred p, p, 0xffffffff; selp.b32 $0, 1, 0, p;"
# A bit for each of a lane's columns, set from column $1 on. The lane's first column is $2.
_BITS_BEYOND = """.reg .b32 b, n; max.s32 b, $1, $2; sub.s32 b, b, $2; and.b32 n, b, 7;
min.s32 n, n, 2; shr.u32 b, b, 3; mad.lo.s32 n, b, 2, n; shl.b32 $0, -1, n;"""
_CHAINS = 2  # independent chains in a row's reduction, to cover the latency of each step


def row_index() -> jax.Array:
    if interpreted():
        return jnp.arange(ROWS, dtype=jnp.int32)
    text = """.reg .b32 t, warp; mov.b32 t, %tid.x; bfe.u32 warp, t, 5, 2; bfe.u32 t, t, 2, 3;
    mad.lo.s32 $0, warp, 16, t; add.s32 $1, $0, 8;"""
    return run_ptx(text, returns=[jax.ShapeDtypeStruct((ROWS,), jnp.int32)], pure=True)[0]


def full(value: float, *columns: int) -> jax.Array:
    """A float32 matrix, or with no `columns` one value a row."""
    return with_layout(jnp.full((ROWS, *columns), value, jnp.float32))


def broadcast_rows(per_row: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats each row's value over the columns of `like`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, (0,)), MATRIX)


def per_row(value: jax.Array) -> jax.Array:
    """A scalar repeated for each row; a value for each row as it is."""
    return with_layout(jnp.broadcast_to(value, (ROWS,)))


def iota(start: jax.Array, step: float, columns: int) -> jax.Array:
    """start + step * column, in float32 or uint32. `start` is a scalar, or one for each row."""
    start, is_float = per_row(start), start.dtype == jnp.float32
    if interpreted():
        return start[:, None] + jnp.arange(columns, dtype=start.dtype) * start.dtype.type(step)

    def emit(starts: Registers) -> list[Registers]:
        def steps(count: int) -> Value:
            return (
                mgpu.c(step * count, f32())
                if is_float
                else mgpu.c(int(np.int64(step * count).astype(np.int32)), i32())
            )

        add, multiply = (arith.addf, arith.mulf) if is_float else (arith.addi, arith.muli)
        lane = arith.sitofp(f32(), first_column()) if is_float else first_column()
        starts = [add(row, multiply(lane, steps(1))) for row in starts]
        return [[add(starts[i // 2 % 2], steps(_column(i))) for i in range(columns // 2)]]

    return inline(emit, start, returns=[jax.ShapeDtypeStruct((ROWS, columns), start.dtype)])[0]


def split_rows(registers: Registers) -> list[Registers]:
    """A float32 matrix's registers as this thread's two rows."""
    return [[r for i, r in enumerate(registers) if i // 2 % 2 == half] for half in range(2)]


def split_columns(matrix: jax.Array, count: int) -> list[jax.Array]:
    """A float32 matrix's first `count` columns, a multiple of 8, and the rest."""
    if interpreted():
        return [matrix[:, :count], matrix[:, count:]]
    parts = [jax.ShapeDtypeStruct((ROWS, n), jnp.float32) for n in (count, matrix.shape[1] - count)]
    return inline(
        lambda values: [values[: count // 2], values[count // 2 :]], matrix, returns=parts
    )


def join_columns(left: jax.Array, right: jax.Array) -> jax.Array:
    if interpreted():
        return jnp.hstack([left, right])
    both = jax.ShapeDtypeStruct((ROWS, left.shape[1] + right.shape[1]), jnp.float32)
    return inline(lambda first, second: [first + second], left, right, returns=[both])[0]


def _column(index: int) -> int:
    """The column of register `index` in lane 0."""
    return index // 4 * 8 + index % 2


def first_column() -> Value:
    """This lane's offset within every 8 columns."""
    text = "mov.b32 $0, %tid.x; and.b32 $0, $0, 3; shl.b32 $0, $0, 1;"
    return ptx(text, results=[i32()], pure=True)[0]


def _maximum(a: Value, b: Value) -> Value:
    return ptx("max.f32 $0, $1, $2;", a, b, results=[f32()], pure=True)[0]


def _fold(
    combine: Callable[[Value, Value], Value], values: Sequence[Value], count: int = _CHAINS
) -> Value:
    chains = [
        functools.reduce(combine, values[start::count]) for start in range(min(count, len(values)))
    ]
    return functools.reduce(combine, chains)


def _over_quad(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = combine(value, mgpu_utils.shfl_bfly(value, distance))
    return value


def _maximum_of_bits(a: Value, b: Value) -> Value:
    return arith.bitcast(f32(), arith.maxsi(arith.bitcast(i32(), a), arith.bitcast(i32(), b)))


def running_max(old: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each row's maximum, or its `old` value if that is larger.

    Once that is positive, comparing the bits as integers gives the same result in half the
    instructions, since Hopper's integer max takes three operands.
    """
    if interpreted():
        return jnp.maximum(old, matrix.max(axis=1))

    def as_floats(olds: Registers, registers: Registers) -> list[Registers]:
        rows = zip(olds, split_rows(registers), strict=True)
        return [[_over_quad(_maximum, _fold(_maximum, [top, *row])) for top, row in rows]]

    def as_bits(olds: Registers, registers: Registers) -> list[Registers]:
        rows = zip(olds, split_rows(registers), strict=True)
        tops = (reduce_in_threes(_maximum_of_bits, [top, *row]) for top, row in rows)
        return [[_over_quad(_maximum_of_bits, top) for top in tops]]

    def any_negative(olds: Registers) -> Registers:
        signs = arith.ori(*(arith.bitcast(i32(), top) for top in olds))
        return ptx(".reg .pred p; setp.lt.s32 p, $1, 0;" + _ANY_IN_WARP, signs, results=[i32()])

    def by(emit: Callable[..., list[Registers]]) -> Callable[[], jax.Array]:
        return lambda: inline(emit, old, matrix, returns=[FLOAT_PER_ROW])[0]

    (negative,) = inline(any_negative, old, returns=[INT32_SCALAR])
    return lax.cond(negative != 0, by(as_floats), by(as_bits))


def scale_rows(matrix: jax.Array, factor: jax.Array) -> jax.Array:
    """For factors that are mostly 1. Those rows are predicated off, which saves power."""
    if interpreted():
        return matrix * broadcast_rows(factor, matrix)
    text = ".reg .pred p; setp.neu.f32 p, $2, 1.0; mov.b32 $0, $1; @p mul.f32 $0, $0, $2;"

    def emit(registers: Registers, factors: Registers) -> list[Registers]:
        pairs = ((register, factors[i // 2 % 2]) for i, register in enumerate(registers))
        return [[ptx(text, *pair, results=[f32()], pure=True)[0] for pair in pairs]]

    return inline(emit, matrix, factor, returns=[matrix])[0]


def any_in_warp_above(matrix: jax.Array, bound: float) -> jax.Array:
    """Whether any of a warp's rows exceeds `bound`: a condition on which warps may differ."""
    if interpreted():
        return (matrix > bound).any()
    text = ".reg .pred p; setp.gt.f32 p, $1, $2;" + _ANY_IN_WARP

    def emit(registers: Registers) -> Registers:
        return ptx(
            text, _fold(_maximum, registers, 2 * _CHAINS), mgpu.c(bound, f32()), results=[i32()]
        )

    return inline(emit, matrix, returns=[INT32_SCALAR])[0] != 0


def partial_row_sum(matrix: jax.Array) -> jax.Array:
    """Each lane's part of the row sums. Parts can be scaled and added before `total_row_sum`."""
    if interpreted():
        return matrix.sum(axis=1)

    def emit(registers: Registers) -> list[Registers]:
        return [[_fold(arith.addf, row) for row in split_rows(registers)]]

    return inline(emit, matrix, returns=[FLOAT_PER_ROW])[0]


def total_row_sum(shares: jax.Array) -> jax.Array:
    if interpreted():
        return shares

    def emit(rows: Registers) -> list[Registers]:
        return [[_over_quad(arith.addf, share) for share in rows]]

    return inline(emit, shares, returns=[FLOAT_PER_ROW])[0]


def rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b` for each row, which the compiler may not fuse into a later addition."""
    if interpreted():
        return jnp.minimum(a * b, jnp.finfo(jnp.float32).max)
    return map_ptx("mul.rn.f32 $0, $1, $2;", a, b, returns=[a], pure=True)[0]


def mask_columns(
    matrix: jax.Array, first: jax.Array | None, stop: jax.Array | None, fill: float
) -> jax.Array:
    """Keeps each row's columns [first, stop) and fills the rest."""
    for bound, keeps_beyond in ((first, True), (stop, False)):
        if bound is None:
            continue
        if interpreted():
            beyond = jnp.arange(matrix.shape[1]) >= bound[:, None]
            matrix = jnp.where(beyond == keeps_beyond, matrix, fill)
            continue

        def emit(
            registers: Registers, bounds: Registers, other: Value, keep: bool = keeps_beyond
        ) -> list[Registers]:
            # Tests of one word's bits become R2P, which sets seven predicates in one instruction.
            words = [
                ptx(_BITS_BEYOND, row, first_column(), results=[i32()], pure=True)[0]
                for row in bounds
            ]
            return [
                [
                    _select(r, other, words[i // 2 % 2], i // 4 * 2 + i % 2, keep)
                    for i, r in enumerate(registers)
                ]
            ]

        assert matrix.shape[1] <= 4 * WORD_BITS
        matrix = inline(emit, matrix, bound, jnp.float32(fill), returns=[matrix])[0]
    return matrix


def mask_bits(matrix: jax.Array, words: Sequence[jax.Array], fill: float) -> jax.Array:
    """Keeps a row's column c where bit c % 32 of its `words[c // 32]` is set."""
    if interpreted():
        columns = jnp.arange(matrix.shape[1])
        bits = jnp.stack(words, axis=1)[:, columns // WORD_BITS] >> columns % WORD_BITS
        return jnp.where(bits & 1, matrix, fill)

    def emit(registers: Registers, other: Value, *row_words: Registers) -> list[Registers]:
        shifted = [[arith.shrui(row, first_column()) for row in word] for word in row_words]
        kept = []
        for index, register in enumerate(registers):
            word, bit = divmod(_column(index), WORD_BITS)
            kept.append(_select(register, other, shifted[word][index // 2 % 2], bit))
        return [kept]

    return inline(emit, matrix, jnp.float32(fill), *words, returns=[matrix])[0]


def _select(value: Value, other: Value, word: Value, bit: int, if_set: bool = True) -> Value:
    text = f""".reg .pred p; .reg .b32 t; and.b32 t, $3, {1 << bit};
    setp.{"ne" if if_set else "eq"}.b32 p, t, 0; selp.f32 $0, $1, $2, p;"""
    return ptx(text, value, other, word, results=[f32()], pure=True)[0]


def downcast(matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 to 16 bits, in the layout of wgmma's A operand."""
    if interpreted():
        return matrix.astype(dtype)
    result = jax.ShapeDtypeStruct(matrix.shape, dtype)
    return inline(lambda values: [emit_downcast(values, dtype)], matrix, returns=[result])[0]


def emit_downcast(values: Registers, dtype: DTypeLike) -> Registers:
    text, pairs = f"cvt.rn.{ptx_type(dtype)}x2.f32 $0, $2, $1;", itertools.batched(values, 2)
    return [ptx(text, *pair, results=[i32()], pure=True)[0] for pair in pairs]


def upcast(matrix: jax.Array) -> jax.Array:
    """The float32 matrix of a 16-bit one."""
    if interpreted():
        return matrix.astype(jnp.float32)
    result = jax.ShapeDtypeStruct(matrix.shape, jnp.float32)
    return inline(lambda pairs: [emit_upcast(pairs, matrix.dtype)], matrix, returns=[result])[0]


def emit_upcast(pairs: Registers, dtype: DTypeLike) -> Registers:
    text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    if dtype == jnp.float16:
        text = ".reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y;"
    return [x for pair in pairs for x in ptx(text, pair, results=[f32()] * 2, pure=True)]
