"""SIMT-style programming: the gathers, shuffles and predicated stores that Pallas cannot express.

A value is an (n, 128) array: each thread of the warpgroup holds one column, in n registers.
Elementwise work is ordinary `jnp`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from pallas_fa._gpu import launch
from pallas_fa._gpu.launch import WARP_THREADS, f32, i32, interpreted
from pallas_fa._gpu.launch import WARPGROUP_THREADS as THREADS
from pallas_fa._gpu.types import Ref, Registers, Value

MAX_VEC_SIZE = 4  # 32-bit words in the widest load or store

type Coordinates = tuple[jax.Array, ...]  # an int32[n, 128] for each axis of a ref
type Static = Sequence[int | np.integer] | np.ndarray


def kernel(
    body: Callable[..., None], name: str, interpret: bool, num_blocks: int, **options: object
) -> Callable[..., Sequence[jax.Array]]:
    """A kernel of one warpgroup per block, on the grid axis "block"."""
    options |= {"grid": (num_blocks,), "grid_names": ("block",)}
    return launch.kernel(body, name, interpret, out_of_bounds_reads="raise", **options)


def thread_index() -> jax.Array:
    if interpreted():
        return jax.lax.broadcasted_iota(jnp.int32, (1, THREADS), 1)
    return inline(lambda: [arith.andi(utils.thread_idx(), utils.c(THREADS - 1, i32()))], 1)


def constant(values: Static) -> jax.Array:
    """Register i of every thread holds `values[i]`."""
    if interpreted():
        return _literals(values)[jax.lax.broadcasted_iota(jnp.int32, (len(values), THREADS), 0)]
    return inline(lambda: [utils.c(int(value), i32()) for value in values], len(values))


def take(x: jax.Array, registers: Static) -> jax.Array:
    """Register i of the result is register `registers[i]` of x."""
    if interpreted():
        return x[_literals(registers)]
    return inline(lambda xs: [xs[i] for i in registers], len(registers), x.dtype, x)


def broadcast(x: jax.Array, like: jax.Array) -> jax.Array:
    """x's one register, repeated to the shape of `like`."""
    return take(x, [0] * len(like))


def add_offsets(x: jax.Array, offsets: np.ndarray) -> jax.Array:
    """x's one register plus each of `offsets`."""
    constants = constant(offsets)
    return broadcast(x, constants) + constants


def reduce(op: str, x: jax.Array, *, lanes: int = 1, segments: int = 1) -> jax.Array:
    """The "max", "min" or "sum" of each of `segments` equal runs of registers: (segments, 128).

    It is an all-reduce over each aligned subwarp of `lanes` threads.
    """
    if interpreted():
        subwarps = x.reshape(segments, -1, THREADS // lanes, lanes)
        return jnp.repeat(getattr(jnp, op)(subwarps, axis=(1, 3)).astype(x.dtype), lanes, axis=1)
    combine = _COMBINE[op, x.dtype.name]

    def reduce_segment(xs: Sequence[Value]) -> Value:
        value = launch.reduce_in_threes(combine, xs)
        if lanes == WARP_THREADS and x.dtype == jnp.int32:
            kind = getattr(nvvm.ReductionKind, "ADD" if op == "sum" else op.upper())
            return utils.redux(value, utils.c(-1, i32()), kind)
        for step in range(lanes.bit_length() - 1):
            value = combine(value, utils.shfl_bfly(value, 1 << step))
        return value

    def emit(xs: Registers) -> Registers:
        return [reduce_segment(each) for each in itertools.batched(xs, len(xs) // segments)]

    return inline(emit, segments, x.dtype, x)


_COMBINE: dict[tuple[str, str], Callable[[Value, Value], Value]] = {
    ("max", "int32"): arith.maxsi,
    ("min", "int32"): arith.minsi,
    ("max", "float32"): arith.maximumf,
    ("sum", "float32"): arith.addf,
    ("sum", "int32"): arith.addi,
}


def count_at_least(x: jax.Array, bound: jax.Array) -> jax.Array:
    """How many of a thread's int32 registers are at least `bound`."""
    if interpreted():
        return (x >= bound).sum(0, jnp.int32, keepdims=True)

    def emit(xs: Registers, bounds: Registers) -> Registers:
        # Float adds leave the integer pipe to the compares, and LLVM keeps their chains apart.
        text = ".reg .pred p; setp.ge.s32 p, $2, $3; mov.f32 $0, $1; @p add.f32 $0, $0, 1.0;"
        counts = [utils.c(0, f32())] * min(4, len(xs))
        for each in xs:
            counts += launch.ptx(text, counts.pop(0), each, *bounds, results=[f32()], pure=True)
        return [arith.fptosi(i32(), functools.reduce(arith.addf, counts))]

    return inline(emit, 1, jnp.int32, x, bound)


def shuffle_xor(x: jax.Array, masks: Sequence[int]) -> jax.Array:
    """Each register of x as the thread `thread_index() ^ mask` has it, for each of `masks`."""
    if interpreted():
        partners = broadcast(thread_index(), like=constant(masks)) ^ constant(masks)
        return x[:, partners].reshape(-1, THREADS)

    def emit(xs: Registers) -> Registers:
        return [utils.shfl_bfly(each, mask) for each in xs for mask in masks]

    return inline(emit, len(x) * len(masks), x.dtype, x)


def exclusive_sum(x: jax.Array, *, lanes: int) -> jax.Array:
    """The sum of a thread's earlier registers, and of all in its subwarp's earlier threads."""
    if interpreted():
        by_subwarp = x.T.reshape(THREADS // lanes, -1)
        return jnp.cumsum(by_subwarp, 1, x.dtype).reshape(THREADS, -1).T - x

    def emit(xs: Registers) -> Registers:
        *sums, total = itertools.accumulate(xs, arith.addi, initial=utils.c(0, i32()))
        (earlier,) = launch.ptx(warp_scan("$1", lanes), total, results=[i32()])
        return [arith.addi(each, earlier) for each in sums]

    return inline(emit, len(x), x.dtype, x)


def warp_scan(value: str, lanes: int = WARP_THREADS) -> str:
    """PTX that sets $0 to the sum of `value` over a subwarp's earlier lanes. `sum` adds its own."""
    text = f".reg .pred p; .reg .b32 sum, other; mov.b32 sum, {value};"
    for bit in range(lanes.bit_length() - 1):
        text += f"shfl.sync.up.b32 other|p, sum, {1 << bit}, {WARP_THREADS - lanes << 8}, -1;"
        text += "@p add.s32 sum, sum, other;"
    return text + f"sub.s32 $0, sum, {value};"


def load(ref: Ref, index: Coordinates, *, vec_size: int = 1) -> jax.Array:
    """The `vec_size` elements that start at each index, which must be aligned to `vec_size`."""
    if interpreted():
        return ref[...][_checked_elements(ref, index, vec_size)]

    def emit(memory: Value, *index: Registers) -> Registers:
        kind = ir.VectorType.get((vec_size,), ir.MemRefType(memory.type).element_type)
        pointers = _pointers(memory, index)
        loaded = [llvm.load(kind, at, alignment=utils.bytewidth(kind)) for at in pointers]
        return [vector.extract(each, [], [i]) for each in loaded for i in range(vec_size)]

    return inline(emit, len(index[0]) * vec_size, ref.dtype, *index, refs=[ref])


def store(
    ref: Ref,
    index: Coordinates,
    x: jax.Array,
    *,
    block_rows: int,
    vec_size: int = 1,
    where: jax.Array | None = None,
) -> None:
    """The inverse of `load`, predicated on `where`, within one aligned block of `block_rows`."""
    if interpreted():
        # Only that block is rewritten, so that the race detector sees which rows were touched.
        active = jnp.ones(index[0].shape, bool) if where is None else where
        index = tuple(jnp.where(active, i, 0) for i in index)
        rows, columns = _checked_elements(ref, index, vec_size)
        active = jnp.repeat(active, vec_size, axis=0)
        start = rows.max() // block_rows * block_rows
        fault_if(ref, (active & (rows < start)).any())

        def rewrite(height: int) -> None:
            block = pl.ds(start, height)
            target = jnp.where(active, rows - start, height), columns
            ref[block] = ref[block].at[target].set(x, mode="drop")

        height = jnp.minimum(block_rows, ref.shape[0] - start)
        for each in {min(block_rows, ref.shape[0]), ref.shape[0] % block_rows} - {0}:
            pl.when(active.any() & (height == each))(functools.partial(rewrite, each))
        return

    def emit(memory: Value, xs: Registers, *rest: Registers) -> None:
        stores = zip(
            _pointers(memory, rest[: len(index)]), itertools.batched(xs, vec_size), strict=True
        )
        for i, (pointer, values) in enumerate(stores):
            packed = vector.from_elements(ir.VectorType.get((vec_size,), xs[0].type), values)
            with utils.when(rest[-1][i]) if where is not None else contextlib.nullcontext():
                llvm.store(packed, pointer, alignment=utils.bytewidth(packed.type))

    launch.inline(
        emit,
        x,
        *index,
        *(() if where is None else (where,)),
        refs=[ref],
        write=True,
        layout=layout,
    )


def sync_warp() -> None:
    """Orders a warp's shared-memory accesses. Interpreted threads already run in lockstep."""
    if not interpreted():
        launch.inline(utils.warp_barrier)


def take_tickets(counters: Ref, keys: jax.Array) -> jax.Array:
    """`counters[warp, key]++` in SMEM, for each key: register by register, and lane by lane."""
    if interpreted():
        by_warp = keys.reshape(len(keys), -1, WARP_THREADS).swapaxes(0, 1)
        hits = by_warp.reshape(len(by_warp), -1, 1) == jnp.arange(counters.shape[1])
        after = counters[...][:, None] + jnp.cumsum(hits, 1, jnp.int32)
        counters[...] = after[:, -1]
        tickets = jnp.where(hits, after - 1, 0).sum(-1)
        return tickets.reshape(by_warp.shape).swapaxes(0, 1).reshape(keys.shape)
    text = """.reg .pred first; .reg .b32 earlier, count, old; mov.b32 earlier, %lanemask_lt;
    and.b32 earlier, earlier, $2; popc.b32 earlier, earlier; setp.eq.b32 first, earlier, 0;
    popc.b32 count, $2; ld.shared.b32 old, [$1]; add.s32 count, count, old; bar.warp.sync -1;
    @first st.shared.b32 [$1], count; bar.warp.sync -1; add.s32 $0, old, earlier;"""

    def emit(addresses: Registers) -> Registers:
        match = "match.any.sync.b32 $0, $1, -1;"
        peers = [launch.ptx(match, at, results=[i32()])[0] for at in addresses]
        return [
            launch.ptx(text, *x, results=[i32()])[0] for x in zip(addresses, peers, strict=True)
        ]

    row = broadcast(thread_index() >> 5, keys) * counters.shape[1]
    return inline(emit, len(keys), jnp.int32, (row + keys) * 4 + launch.shared_address(counters))


def exp(x: jax.Array) -> jax.Array:
    if interpreted():
        return jnp.exp(x)
    return _elementwise("ex2.approx.ftz.f32 $0, $1;", x * float(np.log2(np.e)))


def reciprocal(x: jax.Array) -> jax.Array:
    return 1 / x if interpreted() else _elementwise("rcp.approx.ftz.f32 $0, $1;", x)


def sigmoid(x: jax.Array) -> jax.Array:
    if interpreted():
        return 1 / (1 + jnp.exp(-x))
    # exp(-x) = 2^t * (1 + r), where r is the rounding error of t = -x / ln 2: without it the error
    # grows to |x| ulps. Rounding down keeps r positive, so `sat` only removes inf - inf.
    text = """.reg .f32 n, t, r; neg.f32 n, $1; mul.rm.f32 t, n, 0f3FB8AA3B;
    fma.rn.sat.f32 r, t, 0fBF317218, n; add.f32 r, r, 0f3F800000; ex2.approx.ftz.f32 t, t;
    fma.rn.f32 t, t, r, 0f3F800000; rcp.approx.ftz.f32 $0, t;"""
    return _elementwise(text, x)


def nan_to_neg_inf(x: jax.Array) -> jax.Array:
    if interpreted():
        return jnp.where(jnp.isnan(x), -jnp.inf, x)
    return _elementwise("max.f32 $0, $1, 0fFF800000;", x)


def _checked_elements(ref: Ref, index: Coordinates, vec_size: int) -> Coordinates:
    # JAX's gathers would forgive the out-of-bounds and misaligned accesses that hardware faults on.
    bad = (index[-1] % vec_size != 0).any() | (len(index) > 1 and ref.shape[-1] % vec_size != 0)
    for i, size in zip(index, ref.shape, strict=True):
        bad |= ((i < 0) | (i >= size)).any()
    fault_if(ref, bad)
    *outer, last = (jnp.repeat(i, vec_size, axis=0) for i in index)
    return (*outer, last + jax.lax.broadcasted_iota(jnp.int32, last.shape, 0) % vec_size)


def fault_if(ref: Ref, bad: jax.Array) -> None:
    @pl.when(bad)
    def read_past_the_end() -> None:  # which the interpreter raises on
        ref[pl.ds(bad * ref.shape[0], 1)]


def _literals(values: Static) -> jax.Array:
    """A vector built from scalars, because a Pallas kernel may not capture an array."""
    return jnp.stack([jnp.int32(value) for value in values])


def _pointers(memory: Value, index: Sequence[Registers]) -> Registers:
    kind = ir.MemRefType(memory.type)
    strides, _ = kind.get_strides_and_offset()
    base, i64 = utils.memref_ptr(memory), ir.IntegerType.get_signless(64)
    pointers = []
    for coordinates in zip(*index, strict=True):
        pointer = base
        for coordinate, stride in zip(coordinates, strides, strict=True):
            offset = arith.muli(arith.extui(i64, coordinate), utils.c(stride, i64))
            pointer = utils.getelementptr(pointer, [offset], kind.element_type)
        pointers.append(pointer)
    return pointers


def _elementwise(text: str, x: jax.Array) -> jax.Array:
    return map_ptx(text, x, returns=[x], pure=True)[0]


def layout(value: jax.Array | jax.ShapeDtypeStruct) -> object:
    shape = value.shape
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1) if shape else plgpu.Layout.WG_SPLAT(())


map_ptx = functools.partial(launch.map_ptx, layout=layout)


def inline(
    emit: Callable[..., Registers],
    count: int,
    dtype: DTypeLike = jnp.int32,
    *values: jax.Array,
    refs: Sequence[Ref] = (),
) -> jax.Array:
    """`launch.inline` for an `emit` that returns `count` registers of `dtype`."""
    result = jax.ShapeDtypeStruct((count, THREADS), dtype)
    return launch.inline(
        lambda *operands: [emit(*operands)], *values, refs=refs, returns=[result], layout=layout
    )[0]
