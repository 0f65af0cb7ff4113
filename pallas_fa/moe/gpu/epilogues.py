"""What each grouped matmul does with its sums. A matrix's rows are features, its columns tokens."""

from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import gmem, registers
from pallas_fa._gpu.launch import (
    ROWS,
    WARP_ROWS,
    divide,
    f32,
    inline,
    interpreted,
    ptx,
    ptx_type,
    thread_index,
)
from pallas_fa._gpu.registers import upcast
from pallas_fa._gpu.types import Index, Ref, Registers, Value
from pallas_fa.moe.gpu.row_matmul import Chunk
from pallas_fa.moe.gpu.schedule import Work
from pallas_fa.moe.gpu.staging import Store

type Batches = Iterator[list[Store]]


def linear(chunk: Chunk, _: None, outputs: list[Ref]) -> Batches:
    yield [chunk.store(outputs[0], 0, block, x) for block, x in enumerate(chunk.sums)]


def dequantised(chunk: Chunk, x_scale: Ref, outputs: list[Ref]) -> Iterable[list[Store]]:
    """For an 8-bit x. The result may be float32, so it is stored straight from registers."""
    scale = _load_columns(x_scale, chunk)
    for column, sums in zip(chunk.columns, chunk.sums, strict=True):
        # A row of no expert may have any scale.
        _store_pairs(outputs[0], chunk.work, column, jnp.where(sums == 0, 0, sums * scale))
    return ()


def halves(chunk: Chunk, _: None, outputs: list[Ref]) -> Batches:
    yield [chunk.store(outputs[0], half, 0, x) for half, x in enumerate(chunk.sums)]


def gated(
    activation: Callable[..., list[jax.Array]], chunk: Chunk, _: None, outputs: list[Ref]
) -> Batches:
    """Stores the activation and, if there is a second output, gate and up."""
    kept = [chunk.store(out, n, 0, x) for out in outputs[1:] for n, x in enumerate(chunk.sums)]
    yield [chunk.store(outputs[0], 0, 0, *activation(*map(upcast, chunk.sums))), *kept]


def gated_bwd(
    activation_vjp: Callable[..., list[jax.Array]], chunk: Chunk, weights: Ref, outputs: list[Ref]
) -> Batches:
    """From dy @ w_out.T: the gradients of gate and up, and the activation, times the row's weight.

    The weight's own gradient is the sum over features of the first and the last, unweighted.
    """
    d_hidden, weighted, d_weights = outputs
    weight, products = _load_columns(weights, chunk), []
    for block, d_act in enumerate(map(upcast, chunk.sums)):
        act, *grads = activation_vjp(*map(upcast, chunk.saved(block)), d_act * weight)
        product = d_act * act
        if weighted.shape[-1] % (2 * ROWS):
            inside = chunk.columns[block] + registers.row_index() < weighted.shape[-1]
            inside = registers.broadcast_rows(inside.astype(jnp.int32), product)
            product = jnp.where(inside != 0, product, 0)
        products.append(product)
        stores = [chunk.store(d_hidden, half, block, x) for half, x in enumerate(grads)]
        yield [*stores, chunk.store(weighted, 0, block, act * weight)]
    _store_column_sums(d_weights, chunk, products[0] + products[1])


def _load_columns(ref: Ref, chunk: Chunk) -> jax.Array:
    """A float32 vector's value for each of the chunk's tokens, repeated down a matrix."""
    like, (_, row, count, _) = jax.ShapeDtypeStruct(chunk.sums[0].shape, jnp.float32), chunk.work
    if interpreted():
        return jnp.broadcast_to(ref[pl.ds(row, like.shape[1])], like.shape)

    def emit(tensor: Value, zero: Value, first: Value, left: Value) -> list[Registers]:
        pointer = gmem.row_pointer(tensor, zero, arith.addi(first, registers.first_column()))
        left = arith.subi(left, registers.first_column())
        text = """.reg .pred p; setp.gt.s32 p, $2, {0}; mov.b32 $0, 0;
        @p ld.global.nc.f32 $0, [$1 + 4 * {0}];"""
        pairs = [
            [ptx(text.format(at + n), pointer, left, results=[f32()])[0] for n in range(2)]
            for at in range(0, like.shape[1], 8)
        ]
        return [[register for pair in pairs for register in 2 * pair]]

    return inline(emit, 0, row, count, refs=[ref], returns=[like])[0]


def _store_pairs(out: Ref, work: Work, first: Index, matrix: jax.Array) -> None:
    """To (1, rows, 1, N). A thread's two rows of the matrix are adjacent columns there."""
    if interpreted():
        region = gmem.Slice(out, False, 0, work.row, 0, work.size, matrix.shape[1])
        gmem.store_interpreted(region, matrix.T, first)
        return
    text = ".reg .pred p; .reg .b32 pair; setp.gt.s32 p, $1, {0};"
    if out.dtype == jnp.float32:
        text += "@p st.global.v2.f32 [$0 + {1}], {{$2, $3}};"
    else:
        text += f"cvt.rn.{ptx_type(out.dtype)}x2.f32 pair, $3, $2;"
        text += "@p st.global.b32 [$0 + {1}], pair;"

    def emit(tensor: Value, row: Value, column: Value, left: Value, values: Registers) -> None:
        pointer = gmem.row_pointer(tensor, row, column)
        for n, pair in enumerate(zip(*registers.split_rows(values), strict=True)):
            token = n // 2 * 8 + n % 2
            ptx(text.format(token, token * out.shape[3] * out.dtype.itemsize), pointer, left, *pair)

    thread = thread_index()
    token, column = (thread & 3) * 2, first + (thread >> 2) * 2
    left = jnp.where(column < out.shape[3], work.size - token, 0)
    inline(emit, work.row + token, column, left, matrix, refs=[out], write=True)


def _store_column_sums(ref: Ref, chunk: Chunk, matrix: jax.Array) -> None:
    """Each warp's sum over its features, for 32 tokens, to a row of float32 (warps, rows)."""
    (_, row, count, _), first = chunk.work, divide(chunk.columns[0], 2 * WARP_ROWS)[0]
    if interpreted():
        sums = matrix.reshape(ROWS // WARP_ROWS, WARP_ROWS, -1).sum(1)

        @pl.loop(0, jnp.minimum(count, matrix.shape[1]))
        def _(token: jax.Array) -> None:
            ref[pl.ds(first, len(sums)), row + token] = sums[:, token]

        return
    assert matrix.shape[1] == 32
    # Lanes swap half of their sums and add the other half, until each has one column's.
    swap = """.reg .pred upper; .reg .b32 t, kept; mov.b32 t, %tid.x; and.b32 t, t, {0};
    setp.ne.b32 upper, t, 0; selp.b32 t, $1, $2, upper; selp.b32 kept, $2, $1, upper;
    shfl.sync.bfly.b32 t, t, {0}, 31, 0xffffffff; add.f32 $0, kept, t;"""

    def emit(tensor: Value, at: Value, column: Value, left: Value, values: Registers) -> None:
        sums = list(map(arith.addf, *registers.split_rows(values)))
        for distance in (4, 8, 16):
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [ptx(swap.format(distance), *pair, results=[f32()])[0] for pair in pairs]
        text = ".reg .pred p; setp.gt.s32 p, $1, 0; @p st.global.f32 [$0], $2;"
        ptx(text, gmem.row_pointer(tensor, at, column), left, *sums)

    thread = thread_index()
    token = (thread & 24) + (thread & 3) * 2 + (thread >> 2 & 1)
    inline(emit, first + (thread >> 5), row + token, count - token, matrix, refs=[ref], write=True)
