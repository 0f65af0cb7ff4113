"""Moving a float32 state between global memory and the registers that hold its transpose."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import gmem
from pallas_fa._gpu.gmem import Slice, row_pointer
from pallas_fa._gpu.launch import ROWS, f32, i32, inline, interpreted, ptx
from pallas_fa._gpu.registers import first_column, row_index
from pallas_fa._gpu.types import Index, Ref, Registers, Value


def _elements(
    tensor: Value, state: Value, channels: Registers, width: int
) -> list[tuple[Value, int, Value] | None]:
    """For each register of a transposed state: an address, an offset, and its value channel."""
    dim_k, dim_v = tensor.type.shape[2:]
    row = arith.addi(arith.muli(state, mgpu.c(dim_k, i32())), first_column())
    starts = [row_pointer(tensor, row, channel) for channel in channels]
    return [
        (starts[half], (first + odd) * dim_v * 4, channels[half]) if first < dim_k else None
        for first in range(0, width, 8)
        for half in range(2)
        for odd in range(2)
    ]


def load(ref: Ref, slot: Index, head: Index, column: Index, width: int) -> jax.Array:
    """The transpose of 64 value channels of a float32 state, padded to `width` key channels."""
    _, heads, dim_k, dim_v = ref.shape
    if interpreted():
        block = ref[slot, head, :, pl.ds(jnp.int32(column), ROWS)].T
        block = jnp.where(column + jnp.arange(ROWS)[:, None] < dim_v, block, 0)
        return jnp.pad(block, ((0, 0), (0, width - dim_k)))
    text = f""".reg .pred p; setp.lt.s32 p, $2, {dim_v}; mov.b32 $0, 0;
    @p ld.global.f32 $0, [$1 + OFFSET];"""

    def emit(tensor: Value, state: Value, channels: Registers) -> list[Registers]:
        def load(at: Value, offset: int, channel: Value) -> Value:
            return ptx(text.replace("OFFSET", str(offset)), at, channel, results=[f32()])[0]

        elements = _elements(tensor, state, channels, width)
        return [[load(*each) if each else mgpu.c(0.0, f32()) for each in elements]]

    matrix = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    return inline(emit, slot * heads + head, column + row_index(), refs=[ref], returns=[matrix])[0]


def store(ref: Ref, slot: Index, head: Index, column: Index, state: jax.Array) -> None:
    """The inverse of `load`."""
    _, heads, dim_k, dim_v = ref.shape
    if interpreted():
        gmem.store_interpreted(Slice(ref, True, slot, 0, head, dim_k, dim_k), state.T, column)
        return

    def emit(tensor: Value, index: Value, channels: Registers, values: Registers) -> None:
        elements = _elements(tensor, index, channels, state.shape[1])
        for element, value in zip(elements, values, strict=True):
            if element:
                at, offset, channel = element
                text = f""".reg .pred p; setp.lt.s32 p, $1, {dim_v};
                @p st.global.f32 [$0 + {offset}], $2;"""
                ptx(text, at, channel, value)

    inline(emit, slot * heads + head, column + row_index(), state, refs=[ref], write=True)
