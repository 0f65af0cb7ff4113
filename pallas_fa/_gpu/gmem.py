"""Slices of a tensor in global memory, and predicated loads and stores of them from registers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    INT32_SCALAR,
    ROWS,
    Pointer,
    divide,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    run_ptx,
)
from pallas_fa._gpu.registers import downcast, first_column, row_index, split_rows
from pallas_fa._gpu.types import Index, Ref, Registers, Value


@dataclasses.dataclass(frozen=True)
class Slice:
    """`tokens` x `heads` rows of a 4-D tensor, heads varying fastest.

    Only the first `count` tokens exist: the others load as zeros and are never stored.
    """

    ref: Ref  # (batch, token, head, column), or (batch, head, token, column) if `heads_first`
    heads_first: bool
    batch: Index
    token: Index
    head: Index
    count: Index
    tokens: int
    heads: int = 1

    @property
    def width(self) -> int:
        return int(self.ref.shape[3])

    @property
    def row_strides(self) -> tuple[int, int, int]:
        """Rows from one batch, one token and one head to the next."""
        _, outer, inner, _ = self.ref.shape
        return (outer * inner, *((1, inner) if self.heads_first else (inner, 1)))

    def valid_tokens(self) -> jax.Array:
        return jnp.minimum(jnp.maximum(self.count, 0), self.tokens)

    def view(self, token: Index, tokens: int, columns: pl.Slice) -> Ref:
        axes = [pl.ds(self.token + token, tokens), pl.ds(self.head, self.heads)]
        return self.ref.at[self.batch, *(axes[::-1] if self.heads_first else axes), columns]

    def read(self, rows: int, columns: int, column: Index = 0) -> jax.Array:
        """The slice as a matrix, padded with zeros: the interpreter's load."""
        block = self.view(0, self.tokens, pl.ds(jnp.int32(column), columns))[...]
        block = block.swapaxes(0, 1) if self.heads_first else block
        block = jnp.where(jnp.arange(self.tokens)[:, None, None] < self.count, block, 0)
        matrix = jnp.where(column + jnp.arange(columns) < self.width, block, 0).reshape(-1, columns)
        return jnp.pad(matrix, ((0, rows - len(matrix)), (0, 0)))

    def first_row(self) -> Index:
        """Counted over the first three axes, flattened."""
        batch_stride, token_stride, head_stride = self.row_strides
        return self.batch * batch_stride + self.token * token_stride + self.head * head_stride

    def row_addresses(self) -> tuple[jax.Array, jax.Array]:
        """For each row in registers: its row in the tensor, and whether it exists."""
        token, head = row_token_and_head(self.heads)
        _, token_stride, head_stride = self.row_strides
        exists = (token < self.valid_tokens()).astype(jnp.int32)
        return self.first_row() + token * token_stride + head * head_stride, exists


def row_token_and_head(heads: int) -> tuple[jax.Array, jax.Array]:
    """The token and the head, within a slice, of each row in registers."""
    return divide(row_index(), heads)


def row_pointer(tensor: Value, row: Value, column: Value) -> Value:
    """The 64-bit address of an element; tensors may hold more than 2**31 of them."""
    i64 = ir.IntegerType.get_signless(64)
    size = mgpu_utils.bytewidth(tensor.type.element_type)
    text = (
        f"mad.wide.u32 $0, $2, {tensor.type.shape[-1] * size}, $1;mad.wide.u32 $0, $3, {size}, $0;"
    )
    base = llvm.ptrtoint(i64, mgpu_utils.memref_ptr(tensor))
    return ptx(text, base, row, column, results=[i64], pure=True)[0]


def pointer(ref: Ref, row: Index, column: Index = 0) -> Pointer:
    """`row_pointer` as an operand of `run_ptx`."""
    return Pointer(lambda _, *place: row_pointer(*place), ref, (row, column))


def _guard(operand: int, column: int) -> str:
    """Sets `p` if `column` is below the operand, which counts the columns left in the row."""
    return f".reg .pred p; setp.gt.s32 p, ${operand}, {column};"


def _row_starts(
    tensor: Value, rows: Sequence[Value], exists: Sequence[Value], column: Value
) -> list[tuple[Value, Value]]:
    """For this thread's two rows: the address at `column`, and how many columns are left."""
    left = arith.subi(mgpu.c(tensor.type.shape[-1], i32()), column)
    return [
        (row_pointer(tensor, row, column), arith.muli(left, flag))
        for row, flag in zip(rows, exists, strict=True)
    ]


def load(region: Slice) -> jax.Array:
    """Loads a float32 slice of one column into registers, as a value a row."""
    if interpreted():
        return region.read(ROWS, 1)[:, 0]
    text = _guard(2, 0) + "mov.b32 $0, 0; @p ld.global.f32 $0, [$1 + 0];"

    def emit(tensor: Value, rows: Registers, exists: Registers, column: Value) -> list[Registers]:
        starts = _row_starts(tensor, rows, exists, column)
        return [[ptx(text, *row, results=[f32()])[0] for row in starts]]

    return inline(emit, *region.row_addresses(), 0, refs=[region.ref], returns=[FLOAT_PER_ROW])[0]


def gather(ref: Ref, rows: jax.Array, column: Index = 0) -> jax.Array:
    """`ref[rows, column]` for each row in registers, with leading axes flattened. 32-bit only.

    A vector counts as one column.
    """
    order = -1 if ref.ndim == 1 else 1
    if interpreted():
        return ref[...].reshape(-1, ref.shape[-1]).at[(rows, column)[::order]].get(mode="fill")

    def emit(tensor: Value, indices: Registers, at: Value) -> list[Registers]:
        text, results = "ld.global.nc.b32 $0, [$1];", [tensor.type.element_type]
        pointers = (row_pointer(tensor, *(row, at)[::order]) for row in indices)
        return [[ptx(text, pointer, results=results)[0] for pointer in pointers]]

    result = jax.ShapeDtypeStruct((ROWS,), ref.dtype)
    return inline(emit, rows, column, refs=[ref], returns=[result])[0]


def post(word: Ref, value: jax.Array) -> None:
    """Stores an int32 that other thread blocks may `peek` at, with no ordering at all."""
    if interpreted():
        word[0] = value
        return
    run_ptx("st.relaxed.gpu.global.b32 [$0], $1;", _start(word), value, write=True)


def peek(word: Ref) -> jax.Array:
    if interpreted():
        return word[0]
    text = "ld.relaxed.gpu.global.b32 $0, [$1];"
    return run_ptx(text, _start(word), returns=[INT32_SCALAR], write=True)[0]


def _start(ref: Ref) -> Pointer:
    return Pointer(lambda _, memory: mgpu_utils.memref_ptr(memory), ref)


def repeat_row(ref: Ref, row: Index, column: Index, columns: int) -> jax.Array:
    """So many int32 from `ref[row, column]` on, which is an even place, repeated down a matrix."""
    if interpreted():
        values = lax.dynamic_slice(ref[...].ravel(), (row * ref.shape[1] + column,), (columns,))
        return jnp.broadcast_to(values, (ROWS, columns))

    def emit(tensor: Value, index: Value, start: Value) -> list[Registers]:
        pointer = row_pointer(tensor, index, arith.addi(start, first_column()))
        text = "ld.global.nc.v2.b32 {{$0, $1}}, [$2 + {}];"
        pairs = [
            ptx(text.format(4 * at), pointer, results=[i32()] * 2) for at in range(0, columns, 8)
        ]
        return [[register for pair in pairs for register in 2 * pair]]

    result = jax.ShapeDtypeStruct((ROWS, columns), jnp.int32)
    return inline(emit, row, column, refs=[ref], returns=[result])[0]


def store(region: Slice, values: jax.Array, column: Index = 0) -> None:
    """Stores registers, rounded to the tensor's dtype: a matrix, or one float32 a row."""
    if interpreted():
        store_interpreted(region, values.reshape(ROWS, -1), column)
        return
    emit: Callable[..., None]
    if values.ndim == 1:
        emit = _store_per_row
    elif region.ref.dtype == jnp.float32:
        emit = functools.partial(_store_float32, operation="st.global")
    else:
        emit = _store_16_bit
        values = values if values.dtype == region.ref.dtype else downcast(values, region.ref.dtype)
    inline(emit, *region.row_addresses(), column, values, refs=[region.ref], write=True)


def atomic_add(region: Slice, values: jax.Array, column: int = 0) -> None:
    """Adds a matrix atomically to a float32 tensor, straight from registers."""
    if interpreted():
        store_interpreted(region, region.read(ROWS, values.shape[1], column) + values, column)
        return
    emit = functools.partial(_store_float32, operation="red.global.add")
    inline(emit, *region.row_addresses(), column, values, refs=[region.ref], write=True)


def atomic_add_block(
    ref: Ref, start: tuple[Index, ...], values: jax.Array, transposed: bool
) -> None:
    """Adds a matrix, or its transpose, at `start` of a float32 4-D tensor. It must lie inside.

    If the tensor's third axis has size 1, all rows are added to that one.
    """
    _, heads, height, width = ref.shape
    if interpreted():
        values = values.T if transposed else values
        values = values if height > 1 else values.sum(axis=0, keepdims=True)
        view = ref.at[*start[:2], *map(pl.ds, start[2:], values.shape)]
        view[...] += values
        return

    def emit(tensor: Value, row: Value, column: Value, own: Registers, matrix: Registers) -> None:
        step = mgpu.c(int(height > 1), i32())
        for index, half in zip(own, split_rows(matrix), strict=True):
            down, along = (first_column(), index) if transposed else (index, first_column())
            at = row_pointer(
                tensor, arith.addi(row, arith.muli(down, step)), arith.addi(column, along)
            )
            if not transposed:
                for n in range(0, len(half), 2):
                    ptx(f"red.global.add.v2.f32 [$0 + {16 * n}], {{$1, $2}};", at, *half[n : n + 2])
                continue
            for n, value in enumerate(half if height > 1 else [functools.reduce(arith.addf, half)]):
                ptx(f"red.global.add.f32 [$0 + {(n // 2 * 8 + n % 2) * width * 4}], $1;", at, value)

    row = (start[0] * heads + start[1]) * height + start[2]
    inline(emit, row, start[3], row_index(), values, refs=[ref], write=True)


def store_interpreted(region: Slice, matrix: jax.Array, column: Index) -> None:
    block = matrix[: region.tokens * region.heads].reshape(region.tokens, region.heads, -1)
    block = block.astype(region.ref.dtype)
    whole = block.shape[2]
    remainder = region.width % whole

    def put(token: Index, tokens: jax.Array) -> None:
        def write(width: int) -> None:
            kept = tokens[..., :width]
            view = region.view(token, len(tokens), pl.ds(column, width))
            view[...] = kept.swapaxes(0, 1) if region.heads_first else kept

        if whole <= region.width:
            pl.when(column + whole <= region.width)(lambda: write(whole))
        if remainder:
            pl.when(column + remainder == region.width)(lambda: write(remainder))

    def token_by_token() -> None:
        pl.loop(0, region.count)(lambda t: put(t, lax.dynamic_slice_in_dim(block, t, 1)))

    lax.cond(region.count >= region.tokens, lambda: put(0, block), token_by_token)


def _store_per_row(
    tensor: Value, rows: Registers, exists: Registers, column: Value, values: Registers
) -> None:
    # Only a row's first lane has a column left to store.
    starts = _row_starts(tensor, rows, exists, arith.addi(column, first_column()))
    for start, value in zip(starts, values, strict=True):
        ptx(_guard(1, 0) + "@p st.global.f32 [$0], $2;", *start, value)


def _store_float32(
    tensor: Value,
    rows: Registers,
    exists: Registers,
    column: Value,
    values: Registers,
    operation: str,
) -> None:
    starts = _row_starts(tensor, rows, exists, arith.addi(column, first_column()))
    for start, row in zip(starts, split_rows(values), strict=True):
        for index in range(0, len(row), 2):
            text = f"@p {operation}.v2.f32 [$0 + {index * 16}], {{$2, $3}};"
            ptx(_guard(1, index * 4) + text, *start, *row[index : index + 2])


def _store_16_bit(
    tensor: Value, rows: Registers, exists: Registers, column: Value, values: Registers
) -> None:
    """Transposes among a row's four lanes, so that each stores 16 contiguous bytes."""
    lane_column = arith.muli(first_column(), mgpu.c(4, i32()))
    starts = _row_starts(tensor, rows, exists, arith.addi(column, lane_column))
    for half, (pointer, left) in enumerate(starts):
        row = values[half::2]
        if len(row) % 4:
            left = arith.minsi(left, arith.subi(mgpu.c(len(row) * 8, i32()), lane_column))
        for index in range(0, len(row), 4):
            quad = [row[min(index + i, len(row) - 1)] for i in range(4)]
            for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
                for low, high in pairs:
                    quad[low], quad[high] = exchange(quad[low], quad[high], distance)
            text = f"@p st.global.v4.b32 [$0 + {index * 16}], {{$2, $3, $4, $5}};"
            ptx(_guard(1, index * 8) + text, pointer, left, *quad)


def exchange(low: Value, high: Value, distance: int) -> Registers:
    """Swaps a lane's `high` with the `low` of the lane `distance` above it."""
    text = f""".reg .pred upper; .reg .b32 t; mov.b32 t, %tid.x; and.b32 t, t, {distance};
    setp.ne.b32 upper, t, 0; selp.b32 t, $2, $3, upper;
    shfl.sync.bfly.b32 t, t, {distance}, 31, 0xffffffff;
    selp.b32 $0, t, $2, upper; selp.b32 $1, $3, t, upper;"""
    return ptx(text, low, high, results=[i32()] * 2)
