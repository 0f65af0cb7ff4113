"""Moving rows of a tensor between global memory and shared memory or registers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_fa._gpu.barriers import ONE_LANE
from pallas_fa._gpu.launch import ROWS, divide, f32, i32, inline, interpreted, ptx
from pallas_fa._gpu.registers import first_column, row_index, split_rows
from pallas_fa._gpu.smem import SLAB_COLUMNS, SLAB_ROW_BYTES, Tile, narrow

_FAR = 1 << 30
_LONGEST_AXIS = 0x7FFF0000


@dataclasses.dataclass(frozen=True)
class Window:
    """`tokens` x `heads` rows of a 4-D tensor, heads varying fastest.

    Only the first `count` tokens exist: the others load as zeros and are never stored.
    """

    ref: Any  # (batch, token, head, column), or (batch, head, token, column) if `heads_first`
    heads_first: bool
    batch: Any
    token: Any
    head: Any
    count: Any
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

    def existing(self) -> jax.Array:
        return jnp.minimum(jnp.maximum(self.count, 0), self.tokens)

    def view(self, token: Any, tokens: int, columns: Any) -> Any:
        axes = [pl.ds(self.token + token, tokens), pl.ds(self.head, self.heads)]
        return self.ref.at[self.batch, *(axes[::-1] if self.heads_first else axes), columns]

    def read(self, rows: int, columns: int, column: Any = 0) -> jax.Array:
        """The window as a matrix, padded with zeros: the interpreter's load."""
        block = self.view(0, self.tokens, pl.ds(jnp.int32(column), columns))[...]
        block = block.swapaxes(0, 1) if self.heads_first else block
        block = jnp.where(jnp.arange(self.tokens)[:, None, None] < self.count, block, 0)
        matrix = jnp.where(column + jnp.arange(columns) < self.width, block, 0).reshape(-1, columns)
        return jnp.pad(matrix, ((0, rows - len(matrix)), (0, 0)))

    def first_row(self) -> Any:
        batch_stride, token_stride, head_stride = self.row_strides
        return self.batch * batch_stride + self.token * token_stride + self.head * head_stride

    def locate(self) -> tuple[jax.Array, jax.Array]:
        """For each row in registers: its row in the tensor, and whether it exists."""
        token, head = split_row(self.heads)
        _, token_stride, head_stride = self.row_strides
        exists = (token < self.existing()).astype(jnp.int32)
        return self.first_row() + token * token_stride + head * head_stride, exists


def split_row(heads: int) -> tuple[jax.Array, jax.Array]:
    """The token and the head, within a window, of each row in registers."""
    return divide(row_index(), heads)


@dataclasses.dataclass(frozen=True)
class _BoundedView(mgpu.MemRefTransform):
    """A tensor map that lets each copy choose where the tensor ends.

    The token axis appears three times. The innermost has length 2**30 and a copy starts `count`
    before its end, so the hardware fills what follows with zeros and never reads it. The middle
    one adds the real position. The outermost takes the 2**30 away again: its index times its
    stride wraps around 2**64.
    """

    token_stride: int
    head_stride: int
    heads: int
    width: int

    def apply(self, ref: Any) -> Any:
        shape = [_FAR + 1, _LONGEST_AXIS, _FAR, self.heads, self.width]
        strides = [(1 << 34) - self.token_stride, *[self.token_stride] * 2, self.head_stride, 1]
        layout = ir.StridedLayoutAttr.get(0, strides)
        view = ir.MemRefType.get(shape, ref.type.element_type, layout)
        return memref.reinterpret_cast(
            view, ref, [], [], [], static_offsets=[0], static_sizes=shape, static_strides=strides
        )


def copy_size(rows: int, width: int) -> int:
    """The bytes that `copy_in` reports for so many rows."""
    return rows * -(-width // SLAB_COLUMNS) * SLAB_ROW_BYTES


def tensor_map(context: Any, tensor: Any, window: Window, tokens: int) -> Any:
    """For copies of one slab's columns. Its coordinates are those of `coordinates`."""
    _, token_stride, head_stride = window.row_strides
    heads, width = window.ref.shape[1 if window.heads_first else 2], window.width
    view = _BoundedView(token_stride * width, head_stride * width, heads, width)
    box = (1, 1, tokens, window.heads, SLAB_ROW_BYTES // window.ref.dtype.itemsize)
    return context._get_tma_desc(tensor, (view,), None, box, SLAB_ROW_BYTES, None)


def coordinates(window: Window) -> tuple[Any, ...]:
    """Where the window lies in its tensor map, after the column."""
    batch_stride, token_stride, _ = window.row_strides
    count = window.existing()
    end = window.batch * (batch_stride // token_stride) + window.token + count
    return window.head, _FAR - count, end, _FAR


def copy_in(window: Window, tile: Tile, barrier: Any, once: bool = False) -> None:
    """Starts a TMA copy of the window into the tile. One warp calls it.

    What is read only `once` leaves the L2 cache first.
    """
    if interpreted():
        whole = dataclasses.replace(tile, columns=tile.ref.shape[2])
        whole.view[...] = window.read(whole.rows, whole.columns)
        return
    policy = ".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
    text = ONE_LANE + policy * once
    for column in range(0, window.width, SLAB_COLUMNS):
        text += (
            "@lane cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f"{'.L2::cache_hint' * once} [$1 + {column // SLAB_COLUMNS * tile.slab_bytes}],"
            f" [$0, {{{column}, $3, $4, $5, $6}}], [$2]{', once' * once};"
        )

    def emit(context: Any, tensor: Any, *operands: Any) -> None:
        ptx(text, tensor_map(context, tensor, window, window.tokens), *operands)

    inline(
        emit, tile.address(), barrier, *coordinates(window), refs=[window.ref], with_context=True
    )


def row_pointer(tensor: Any, row: Any, column: Any) -> Any:
    """The 64-bit address of an element; tensors may hold more than 2**31 of them."""
    i64 = ir.IntegerType.get_signless(64)
    size = mgpu_utils.bytewidth(tensor.type.element_type)
    text = (
        f"mad.wide.u32 $0, $2, {tensor.type.shape[-1] * size}, $1;mad.wide.u32 $0, $3, {size}, $0;"
    )
    base = llvm.ptrtoint(i64, mgpu_utils.memref_ptr(tensor))
    return ptx(text, base, row, column, results=[i64], pure=True)[0]


def _guard(operand: int, column: int) -> str:
    """Sets `p` if `column` is below the operand, which counts the columns left in the row."""
    return f".reg .pred p; setp.gt.s32 p, ${operand}, {column};"


def _row_starts(
    tensor: Any, rows: Sequence[Any], exists: Sequence[Any], column: Any
) -> list[tuple[Any, Any]]:
    """For this thread's two rows: the address at `column`, and how many columns are left."""
    left = arith.subi(mgpu.c(tensor.type.shape[-1], i32()), column)
    return [
        (row_pointer(tensor, row, column), arith.muli(left, flag))
        for row, flag in zip(rows, exists, strict=True)
    ]


def load(window: Window, columns: int | None = None, column: Any = 0) -> jax.Array:
    """Loads float32 columns into registers; with no `columns`, the only one as a value a row."""
    if interpreted():
        matrix = window.read(ROWS, columns or 1, column)
        return matrix if columns else matrix[:, 0]

    def emit(tensor: Any, rows: list[Any], exists: list[Any], start: Any) -> list[Any]:
        if columns:
            start = arith.addi(start, first_column())
            text = "mov.b32 $0, 0; mov.b32 $1, 0; @p ld.global.v2.f32 {{$0, $1}}, [$2 + {}];"
        else:
            text = "mov.b32 $0, 0; @p ld.global.f32 $0, [$1 + {}];"
        results = [f32()] * (2 if columns else 1)
        starts = _row_starts(tensor, rows, exists, start)
        return [
            [
                value
                for at in range(0, columns or 1, 8)
                for row in starts
                for value in ptx(
                    _guard(len(results) + 1, at) + text.format(at * 4), *row, results=results
                )
            ]
        ]

    result = jax.ShapeDtypeStruct((ROWS, columns) if columns else (ROWS,), jnp.float32)
    return inline(emit, *window.locate(), column, refs=[window.ref], returns=[result])[0]


def gather(ref: Any, rows: jax.Array, column: Any = 0) -> jax.Array:
    """`ref[rows, column]` for each row in registers, with leading axes flattened. 32-bit only."""
    if interpreted():
        return ref[...].reshape(-1, ref.shape[-1]).at[rows, column].get(mode="fill")

    def emit(tensor: Any, indices: list[Any], at: Any) -> list[Any]:
        text, results = "ld.global.nc.b32 $0, [$1];", [tensor.type.element_type]
        return [[ptx(text, row_pointer(tensor, row, at), results=results)[0] for row in indices]]

    result = jax.ShapeDtypeStruct((ROWS,), ref.dtype)
    return inline(emit, rows, column, refs=[ref], returns=[result])[0]


def store(window: Window, values: jax.Array, column: Any = 0) -> None:
    """Stores float32 registers, rounded to the tensor's dtype: a matrix, or one value a row."""
    if interpreted():
        store_interpreted(window, values.reshape(ROWS, -1), column)
        return
    emit: Callable[..., None]
    if values.ndim == 1:
        emit = _store_per_row
    elif window.ref.dtype == jnp.float32:
        emit = functools.partial(_store_float32, operation="st.global")
    else:
        emit, values = _store_16_bit, narrow(values, window.ref.dtype)
    inline(emit, *window.locate(), column, values, refs=[window.ref])


def add(window: Window, values: jax.Array) -> None:
    """Adds a matrix atomically to a float32 tensor, straight from registers."""
    if interpreted():
        store_interpreted(window, window.read(*values.shape) + values, 0)
        return
    emit = functools.partial(_store_float32, operation="red.global.add")
    inline(emit, *window.locate(), 0, values, refs=[window.ref])


def store_interpreted(window: Window, matrix: jax.Array, column: Any) -> None:
    block = matrix[: window.tokens * window.heads].reshape(window.tokens, window.heads, -1)
    block = block.astype(window.ref.dtype)
    whole = block.shape[2]
    remainder = window.width % whole

    def put(token: Any, part: jax.Array) -> None:
        def write(width: int) -> None:
            kept = part[..., :width]
            view = window.view(token, len(part), pl.ds(column, width))
            view[...] = kept.swapaxes(0, 1) if window.heads_first else kept

        if whole <= window.width:
            pl.when(column + whole <= window.width)(lambda: write(whole))
        if remainder:
            pl.when(column + remainder == window.width)(lambda: write(remainder))

    def token_by_token() -> None:
        pl.loop(0, window.count)(lambda t: put(t, lax.dynamic_slice_in_dim(block, t, 1)))

    lax.cond(window.count >= window.tokens, lambda: put(0, block), token_by_token)


def _store_per_row(tensor: Any, rows: Any, exists: Any, column: Any, values: Any) -> None:
    # Only a row's first lane has a column left to store.
    starts = _row_starts(tensor, rows, exists, arith.addi(column, first_column()))
    for start, value in zip(starts, values, strict=True):
        ptx(_guard(1, 0) + "@p st.global.f32 [$0], $2;", *start, value)


def _store_float32(
    tensor: Any, rows: Any, exists: Any, column: Any, values: Any, operation: str
) -> None:
    starts = _row_starts(tensor, rows, exists, arith.addi(column, first_column()))
    for start, row in zip(starts, split_rows(values), strict=True):
        for index in range(0, len(row), 2):
            text = f"@p {operation}.v2.f32 [$0 + {index * 16}], {{$2, $3}};"
            ptx(_guard(1, index * 4) + text, *start, *row[index : index + 2])


def _store_16_bit(tensor: Any, rows: Any, exists: Any, column: Any, values: Any) -> None:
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
                    quad[low], quad[high] = _exchange(quad[low], quad[high], distance)
            text = f"@p st.global.v4.b32 [$0 + {index * 16}], {{$2, $3, $4, $5}};"
            ptx(_guard(1, index * 8) + text, pointer, left, *quad)


def _exchange(low: Any, high: Any, distance: int) -> list[Any]:
    """Swaps a lane's `high` with the `low` of the lane `distance` above it."""
    text = f""".reg .pred upper; .reg .b32 t; mov.b32 t, %tid.x; and.b32 t, t, {distance};
    setp.ne.b32 upper, t, 0; selp.b32 t, $2, $3, upper;
    shfl.sync.bfly.b32 t, t, {distance}, 31, 0xffffffff;
    selp.b32 $0, t, $2, upper; selp.b32 $1, $3, t, upper;"""
    return ptx(text, low, high, results=[i32()] * 2)
