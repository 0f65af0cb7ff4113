"""Launching a kernel, and calling PTX from inside one."""

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_fa import _jax_compat
from pallas_fa._gpu.types import Index, Ref, Registers, Value
from pallas_fa._math import cdiv

ROWS = 64  # of every matrix that a warpgroup holds in registers
WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARP_THREADS * WARPGROUP_WARPS
WARP_ROWS = ROWS // WARPGROUP_WARPS
INT32_SCALAR = jax.ShapeDtypeStruct((), jnp.int32)
FLOAT_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
FLOAT_PER_ROW = jax.ShapeDtypeStruct((ROWS,), jnp.float32)

# wgmma's accumulator layout with unpaired registers: ptxas serialises wgmmas on paired ones.
# A thread holds rows r and r + 8, and columns 2q and 2q + 1 of every 8, where q is its lane mod 4.
MATRIX = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)
PER_ROW = MATRIX.reduce(1)

type _Shaped = jax.Array | jax.ShapeDtypeStruct

_interpreted = contextvars.ContextVar("interpreted", default=False)


def interpreted() -> bool:
    """Whether the kernel being traced is for the interpreter."""
    return _interpreted.get()


def kernel(
    body: Callable[..., None],
    name: str,
    interpret: bool,
    out_of_bounds_reads: Literal["raise", "uninitialized"] = "uninitialized",
    **options: Any,
) -> Callable[..., Any]:
    """`plgpu.kernel` for a body that is made of this package's operations."""

    def traced(*refs: object, **scratch: object) -> None:
        token = _interpreted.set(interpret)
        try:
            body(*refs, **scratch)
        finally:
            _interpreted.reset(token)

    if interpret:
        _jax_compat.patch_gpu_interpreter()
    _jax_compat.remember_ptxas_version()
    alone = jax.sharding.get_abstract_mesh().size <= 1  # on a mesh, JAX reports false races
    checks = plgpu.InterpretGPUParams(detect_races=alone, out_of_bounds_reads=out_of_bounds_reads)
    launch = plgpu.kernel(
        traced,
        kernel_name=name,
        interpret=checks if interpret else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        **options,
    )
    return launch if interpret else functools.partial(_apart_from_slices, launch)


def _apart_from_slices(launch: Callable[..., Any], *args: object) -> Any:
    """In a scan, XLA would fuse the kernel with the slices of the stacked arrays.

    An array that is updated in place then loses its contents, and a kernel whose result is both
    stacked and used runs twice.
    """

    def fence_refs() -> None:
        for ref in jax.tree.leaves(args):
            if isinstance(ref, jax.Ref):
                ref[...] = lax.optimization_barrier(ref[...])

    fence_refs()
    results = launch(*args)
    fence_refs()
    return jax.tree.map(lax.optimization_barrier, results)


def _layout(value: _Shaped) -> Any:
    if not value.shape:
        return plgpu.Layout.WG_SPLAT(())
    if len(value.shape) == 1:
        return PER_ROW
    return plgpu.Layout.WGMMA if jnp.dtype(value.dtype).itemsize == 2 else MATRIX


def with_layout(value: jax.Array) -> jax.Array:
    """Gives an array the register layout that its rank and dtype have in these kernels."""
    return plgpu.layout_cast(value, _layout(value)) if value.shape else value


def inline(
    emit: Callable[..., Sequence[Value | Registers] | None],
    *values: ArrayLike,
    refs: Sequence[Ref] = (),
    returns: Sequence[_Shaped] = (),
    write: bool = False,
    with_context: bool = False,
    layout: Callable[[_Shaped], Any] = _layout,
) -> list[jax.Array]:
    """Calls `emit(*refs, *values)` at lowering time, after the launch context if `with_context`.

    A scalar arrives as one value, and an array as the list of this thread's registers. `emit`
    returns the same form for each entry of `returns`, which gives the shapes and dtypes.
    `refs` are only read unless `write`. `layout` gives each array's register layout.
    """
    arrays = [plgpu.layout_cast(x, layout(x)) if x.shape else x for x in map(jnp.asarray, values)]
    result_types = [plgpu.ShapeDtypeStruct(r.shape, r.dtype, layout=layout(r)) for r in returns]

    @plgpu.inline_mgpu(
        arg_types=(*[_jax_compat.ref_type(write=write)] * len(refs), *map(layout, arrays)),
        return_type=result_types,
    )
    def call(context: mgpu.LaunchContext, *arguments: Any) -> list[mgpu.FragmentedArray]:
        registers = map(_to_registers, arguments[len(refs) :])
        results = emit(*[context] * with_context, *arguments[: len(refs)], *registers) or ()
        return [_from_registers(r, t) for r, t in zip(results, result_types, strict=True)]

    return call(*refs, *arrays)


def _to_registers(array: mgpu.FragmentedArray) -> Value | Registers:
    if not array.shape:
        return array.registers.item()
    if isinstance(array.layout, mgpu.WGStridedFragLayout):  # one element in each register
        return [vector.extract(register, [], [0]) for register in array.registers.flat]
    bits = mgpu_utils.bitwidth(array.mlir_dtype)
    register_type = i32() if bits == 16 else array.mlir_dtype
    return [_cast(register, register_type) for register in array.registers.flat]


def _cast(register: Value, to: ir.Type) -> Value:
    return register if register.type == to else llvm.bitcast(to, register)


def _from_registers(
    registers: Value | Registers, result_type: plgpu.ShapeDtypeStruct
) -> mgpu.FragmentedArray:
    layout, shape = result_type.layout.to_mgpu(), result_type.shape
    signed = mgpu_utils.is_signed(result_type.dtype)
    if isinstance(registers, ir.Value):
        return mgpu.FragmentedArray.splat(registers, (), is_signed=signed)
    kind = layout.registers_element_type(mgpu_utils.dtype_to_ir_type(result_type.dtype))
    flat = np.empty(len(registers), dtype=object)
    strided = isinstance(layout, mgpu.WGStridedFragLayout)
    flat[:] = [vector.broadcast(kind, r) if strided else _cast(r, kind) for r in registers]
    return _jax_compat.fragmented_array(flat.reshape(layout.registers_shape(shape)), layout, signed)


def divide(x: Index, by: Index) -> tuple[jax.Array, jax.Array]:
    """Quotient and remainder of a value that is not negative. Unsigned, they take fewer steps."""
    x, divisor = jnp.asarray(x).astype(jnp.uint32), jnp.uint32(by)
    return lax.div(x, divisor).astype(jnp.int32), lax.rem(x, divisor).astype(jnp.int32)


def reduce_in_threes(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """A tree whose nodes are one instruction: Hopper's integer min and max take three operands."""
    while len(values) > 1:
        values = [functools.reduce(combine, three) for three in itertools.batched(values, 3)]
    return values[0]


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def ptx_type(dtype: DTypeLike) -> str:
    return {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}[jnp.dtype(dtype).name]


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def f32() -> ir.Type:
    return ir.F32Type.get()


def ptx(
    text: str, *operands: Value, results: Sequence[ir.Type] = (), pure: bool = False
) -> Registers:
    """One block of PTX. $0, $1, ... name the results and then the operands."""
    emitted = (
        mgpu_utils.inline_ptx(
            f"{{ {text} }}",
            *operands,
            result_types=tuple(results),
            has_side_effects=not pure,
            convergent=not pure,
        )
        if results
        else mgpu_utils.inline_ptx(f"{{ {text} }}", *operands, convergent=True)
    )
    return list(emitted or ())


class Pointer(NamedTuple):
    """An operand of `run_ptx` that points into a Ref: `emit(launch context, ref, *indices)`."""

    emit: Callable[..., Value]
    ref: Ref
    indices: tuple[Index, ...] = ()


def run_ptx(
    text: str,
    *operands: ArrayLike | Pointer,
    returns: Sequence[_Shaped] = (),
    pure: bool = False,
    write: bool = False,
    layout: Callable[[_Shaped], Any] = _layout,
) -> list[jax.Array]:
    """One block of PTX. $0, $1, ... name all registers of the results, then those of the operands.

    The keywords are those of `inline` and `ptx`.
    """
    refs = [x.ref for x in operands if isinstance(x, Pointer)]
    values = [v for x in operands for v in (x.indices if isinstance(x, Pointer) else [x])]

    def emit(context: mgpu.LaunchContext, *arguments: Any) -> list[Any]:
        memories, given, inputs = iter(arguments), iter(arguments[len(refs) :]), list[Value]()
        for x in operands:
            if isinstance(x, Pointer):
                inputs.append(x.emit(context, next(memories), *(next(given) for _ in x.indices)))
            else:
                inputs += next(given) if np.ndim(x) else [next(given)]
        counts = [math.prod(layout(r).to_mgpu().registers_shape(r.shape)) for r in returns]
        kinds = [_register_type(r) for r, n in zip(returns, counts, strict=True) for _ in range(n)]
        outputs = iter(ptx(text, *inputs, results=kinds, pure=pure))
        parts = (list(itertools.islice(outputs, n)) for n in counts)
        return [part if r.shape else part[0] for r, part in zip(returns, parts, strict=True)]

    options: dict[str, Any] = {"write": write, "with_context": True, "layout": layout}
    return inline(emit, *values, refs=refs, returns=returns, **options)


def map_ptx(
    text: str,
    *arrays: jax.Array,
    returns: Sequence[_Shaped] = (),
    pure: bool = False,
    layout: Callable[[_Shaped], Any] = _layout,
) -> list[jax.Array]:
    """`run_ptx` once for each register of arrays that have the same shape."""

    def emit(*operands: Registers) -> list[Registers]:
        kinds = list(map(_register_type, returns))
        each = [ptx(text, *x, results=kinds, pure=pure) for x in zip(*operands, strict=True)]
        return list(map(list, zip(*each, strict=True)))

    return inline(emit, *arrays, returns=returns, layout=layout)


def _register_type(value: _Shaped) -> ir.Type:
    return f32() if value.dtype == jnp.float32 else i32()


def thread_index() -> jax.Array:
    """Within the warpgroup, on the device. Scalars made from it differ between threads."""
    (thread,) = run_ptx("mov.b32 $0, %tid.x;", returns=[INT32_SCALAR], pure=True)
    return thread & (WARPGROUP_THREADS - 1)


def warp_index() -> Index:
    """Within the warpgroup; 0 in the interpreter. ptxas knows that a warp's lanes agree on it."""
    if interpreted():
        return 0
    (warp,) = inline(lambda: [mgpu_utils.warp_idx(sync=True)], returns=[INT32_SCALAR])
    return warp & (WARPGROUP_WARPS - 1)


def on_first_warp(function: Callable[[], None]) -> None:
    """Within a warpgroup. The interpreter has one thread for it, which counts as the first warp."""
    if interpreted():
        function()
    else:
        lax.cond(thread_index() < WARP_THREADS, function, lambda: None)


def shared_address(ref: Ref) -> jax.Array:
    """The byte address of a shared-memory buffer."""

    def emit(buffer: Value) -> Registers:
        return [llvm.ptrtoint(i32(), mgpu_utils.memref_ptr(buffer))]

    return inline(emit, refs=[ref], write=True, returns=[INT32_SCALAR])[0]
