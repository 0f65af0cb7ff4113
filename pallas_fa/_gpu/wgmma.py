"""wgmma: a warpgroup's asynchronous matmul on the tensor cores."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_fa._gpu.launch import ROWS, f32, i32, inline, interpreted, ptx_type
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Registers, Value

WGMMA_K = 16  # one instruction contracts over this many 16-bit elements
_STEP_BYTES = 2 * WGMMA_K
_SWIZZLE_ROWS = 8
# The high word of a matrix descriptor: the stride between groups of 8 rows, and the swizzle mode.
_DESCRIPTOR_HIGH = (_SWIZZLE_ROWS * SWIZZLE_BYTES >> 4) | 1 << 30

# A matmul in flight. The interpreter computes it when it is awaited, so that a buffer released
# too early shows as a race.
type Pending = jax.Array | Callable[[], jax.Array]


def wgmma(
    a: Tile | jax.Array, b: Tile, acc: Pending | None = None, accumulate: jax.Array | None = None
) -> Pending:
    """Starts `acc + a @ b` in float32. `a` is (64, k); in registers it is from `downcast`.

    If the int32 `accumulate` is 0, `acc` only lends its registers, and need not be cleared.
    8-bit operands in SMEM have k along their rows: `a` as it is, and `b` transposed. On the
    device, the sums of int8 operands are int32.
    """
    if interpreted():

        def read(x: Tile | jax.Array) -> jax.Array:
            value = (x.view[...].T if x.transposed else x.view[...]) if isinstance(x, Tile) else x
            return value.astype(jnp.float32)

        return lambda: (
            jnp.dot(read(a), read(b), precision="highest")
            + (
                0.0
                if acc is None
                else jnp.where(accumulate is None or accumulate, wgmma_wait(acc), 0)
            )
        )

    assert not callable(acc)
    depth, width = b.shape
    count = width // 2
    accumulator = ", ".join(f"${index}" for index in range(count))
    first_input = count if acc is None else 2 * count
    integers, step_depth = b.dtype == jnp.int8, _STEP_BYTES // b.dtype.itemsize
    kinds = "s32.s8.s8" if integers else "f32" + f".{ptx_type(b.dtype)}" * 2
    lines = [".reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"]
    add = str(int(acc is not None))
    if accumulate is not None:
        last_input = first_input + 1 + (1 if isinstance(a, Tile) else depth // 4)
        lines.append(f".reg .pred add; setp.ne.b32 add, ${last_input}, 0;")
        add = "add"
    for step in range(depth // step_depth):
        lines.append(_descriptor("b", first_input, b, step, k_is_rows=not b.transposed))
        if isinstance(a, Tile):
            lines.append(_descriptor("a", first_input + 1, a, step, k_is_rows=a.transposed))
            left, flags = "a", f"{int(a.transposed)}, {int(not b.transposed)}"
        else:
            registers = ", ".join(f"${first_input + 1 + 4 * step + i}" for i in range(4))
            left, flags = f"{{{registers}}}", f"{int(not b.transposed)}"
        options = ", 1, 1" * (not integers) + f", {flags}" * (b.dtype.itemsize == 2)
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k{step_depth}.{kinds}"
            f" {{{accumulator}}}, {left}, b, {1 if step else add}{options};"
        )
    lines.append("wgmma.commit_group.sync.aligned;")

    def emit(
        b_address: Value, left: Value | Registers, initial: Sequence[Value] = (), *flag: Value
    ) -> list[Registers]:
        inputs = [b_address, *([left] if isinstance(left, ir.Value) else left), *flag]
        return [_update_registers("\n".join(lines), count, initial, inputs, integers)]

    values = [b.address(16), a.address(16) if isinstance(a, Tile) else a]
    result = jax.ShapeDtypeStruct((ROWS, width), jnp.int32 if integers else jnp.float32)
    return inline(
        emit, *values, *(x for x in (acc, accumulate) if x is not None), returns=[result]
    )[0]


def _descriptor(name: str, operand: int, tile: Tile, step: int, k_is_rows: bool) -> str:
    start = step * _STEP_BYTES
    if k_is_rows:
        offset, panel_stride = start // 2 * SWIZZLE_BYTES, tile.panel_bytes >> 4
    else:
        offset = start // SWIZZLE_BYTES * tile.panel_bytes + start % SWIZZLE_BYTES
        panel_stride = 1  # unused: one step stays inside a panel
    low = (offset >> 4) + (panel_stride << 16)
    return f"add.s32 low, ${operand}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"


def _update_registers(
    text: str, count: int, initial: Sequence[Value], inputs: Registers, integers: bool
) -> Registers:
    """PTX that writes `count` registers, in place if `initial` gives their values."""
    kind, output = (i32(), "=&r") if integers else (f32(), "=&f")
    constraints = [output] * count + [str(i) for i in range(len(initial))] + ["r"] * len(inputs)
    results = llvm.inline_asm(
        llvm.StructType.get_literal([kind] * count),
        [*initial, *inputs],
        f"{{ {text} }}",
        ",".join(constraints),
        has_side_effects=True,
        convergent=True,
    )
    assert isinstance(results, ir.Value)
    return [llvm.extractvalue(kind, results, [index]) for index in range(count)]


def wgmma_wait(matmul: Pending, pending: int = 0) -> jax.Array:
    """Waits for a matmul; the `pending` ones that were started after it may still run."""
    if callable(matmul):
        return matmul()
    if interpreted():
        return matmul
    text = f"wgmma.wait_group.sync.aligned {pending};"

    def emit(registers: Registers) -> list[Registers]:
        return [_update_registers(text, len(registers), registers, [], matmul.dtype == jnp.int32)]

    return inline(emit, matmul, returns=[matmul])[0]
