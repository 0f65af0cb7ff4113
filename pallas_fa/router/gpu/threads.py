"""Per-thread programming inside a Pallas Mosaic GPU kernel.

A value is an (n, 128) array: each thread of the warpgroup holds one column, in n registers.
Elementwise work is ordinary `jnp`. What Pallas cannot say (gathers, shuffles, predicated stores)
is a method here, written twice: `Emulated` defines it in plain JAX for the CPU interpreter, and
`Native` emits the instructions.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

THREADS = 128
WARP = 32

type Ref = Any
type Index = tuple[jax.Array, ...]
type Static = Sequence[int | np.integer] | np.ndarray


@dataclasses.dataclass(frozen=True)
class Emulated:
    """What each operation means. One store stays within one aligned band of `band` rows."""

    band: int

    def thread_index(self) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, (1, THREADS), 1)

    def constant(self, values: Static) -> jax.Array:
        """Register i of every thread holds `values[i]`."""
        register = jax.lax.broadcasted_iota(jnp.int32, (len(values), THREADS), 0)
        return _from_literals(values)[register]

    def take(self, x: jax.Array, registers: Static) -> jax.Array:
        """Register i of the result is register `registers[i]` of x."""
        return x[_from_literals(registers)]

    def like(self, x: jax.Array, other: jax.Array) -> jax.Array:
        """One register, repeated to match `other`."""
        return self.take(x, [0] * len(other))

    def plus(self, x: jax.Array, offsets: np.ndarray) -> jax.Array:
        """One register plus each of `offsets`."""
        constants = self.constant(offsets)
        return self.like(x, constants) + constants

    def reduce(self, op: str, x: jax.Array, *, lanes: int = 1, parts: int = 1) -> jax.Array:
        """The "max", "min" or "sum" of each of `parts` equal runs of registers.

        It is taken over aligned teams of `lanes` threads, and every member gets the result.
        """
        teams = x.reshape(parts, -1, THREADS // lanes, lanes)
        return jnp.repeat(getattr(jnp, op)(teams, axis=(1, 3)).astype(x.dtype), lanes, axis=1)

    def load(self, ref: Ref, index: Index, *, run: int = 1) -> jax.Array:
        """From each index, the `run` elements that start there, which must be aligned to `run`."""
        return ref[...][self._elements(ref, index, run)]

    def store(
        self, ref: Ref, index: Index, x: jax.Array, *, run: int = 1, where: jax.Array | None = None
    ) -> None:
        """The inverse of `load`. Indices at which `where` is false are not touched."""
        active = jnp.ones(index[0].shape, bool) if where is None else where
        rows, columns = self._elements(ref, tuple(jnp.where(active, i, 0) for i in index), run)
        active = jnp.repeat(active, run, axis=0)
        start = rows.max() // self.band * self.band
        _fault_if(ref, (active & (rows < start)).any())

        # Only the band is rewritten, so that the race detector sees which rows a block touches.
        def rewrite(height: int) -> None:
            band = pl.ds(start, height)
            target = jnp.where(active, rows - start, height), columns
            ref[band] = ref[band].at[target].set(x, mode="drop")

        height = jnp.minimum(self.band, ref.shape[0] - start)
        for each in {min(self.band, ref.shape[0]), ref.shape[0] % self.band} - {0}:
            pl.when(active.any() & (height == each))(functools.partial(rewrite, each))

    def sync_warp(self) -> None:
        """Orders a warp's shared-memory accesses. Emulated threads already run in lockstep."""

    def exp(self, x: jax.Array) -> jax.Array:
        return jnp.exp(x)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return 1 / x

    def sigmoid(self, x: jax.Array) -> jax.Array:
        return 1 / (1 + jnp.exp(-x))

    def nan_to_lowest(self, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), -jnp.inf, x)

    def _elements(self, ref: Ref, index: Index, run: int) -> Index:
        # JAX's gathers would forgive the stray and misaligned accesses that hardware faults on.
        bad = (index[-1] % run != 0).any() | (len(index) > 1 and ref.shape[-1] % run != 0)
        for i, size in zip(index, ref.shape, strict=True):
            bad |= ((i < 0) | (i >= size)).any()
        _fault_if(ref, bad)
        *outer, last = (jnp.repeat(i, run, axis=0) for i in index)
        return (*outer, last + jax.lax.broadcasted_iota(jnp.int32, last.shape, 0) % run)


def _fault_if(ref: Ref, bad: jax.Array) -> None:
    @pl.when(bad)
    def read_past_the_end() -> None:  # which the interpreter raises on
        ref[pl.ds(bad * ref.shape[0], 1)]


def _from_literals(values: Static) -> jax.Array:
    """A vector built from scalars, because a Pallas kernel may not capture an array."""
    return jnp.stack([jnp.int32(value) for value in values])


class Native(Emulated):
    """The same operations as Hopper instructions."""

    def thread_index(self) -> jax.Array:
        return _inline(lambda: [arith.andi(utils.thread_idx(), _i32(THREADS - 1))], 1, jnp.int32)

    def constant(self, values: Static) -> jax.Array:
        return _inline(lambda: [_i32(value) for value in values], len(values), jnp.int32)

    def take(self, x: jax.Array, registers: Static) -> jax.Array:
        return _inline(lambda xs: [xs[i] for i in registers], len(registers), x.dtype, x)

    def reduce(self, op: str, x: jax.Array, *, lanes: int = 1, parts: int = 1) -> jax.Array:
        combine = _COMBINE[op, x.dtype.name]

        def reduce_part(xs: Sequence[ir.Value]) -> ir.Value:
            value = _tree_reduce(combine, xs)
            if lanes == WARP and x.dtype == jnp.int32:
                return utils.redux(value, _i32(-1), getattr(nvvm.ReductionKind, op.upper()))
            for step in range(lanes.bit_length() - 1):
                value = combine(value, utils.shfl_bfly(value, 1 << step))
            return value

        def emit(xs: list[ir.Value]) -> list[ir.Value]:
            return [reduce_part(part) for part in itertools.batched(xs, len(xs) // parts)]

        return _inline(emit, parts, x.dtype, x)

    def load(self, ref: Ref, index: Index, *, run: int = 1) -> jax.Array:
        def emit(memory: ir.Value, *index: list[ir.Value]) -> list[ir.Value]:
            element = ir.MemRefType(memory.type).element_type
            loaded = [
                llvm.load(
                    ir.VectorType.get((run,), element),
                    pointer,
                    alignment=run * utils.bytewidth(element),
                )
                for pointer in _pointers(memory, index)
            ]
            return [vector.extract(each, [], [i]) for each in loaded for i in range(run)]

        return _inline(emit, len(index[0]) * run, ref.dtype, *index, ref=ref)

    def store(
        self, ref: Ref, index: Index, x: jax.Array, *, run: int = 1, where: jax.Array | None = None
    ) -> None:
        def emit(memory: ir.Value, xs: list[ir.Value], *rest: list[ir.Value]) -> None:
            pointers = _pointers(memory, rest[: len(index)])
            for i, (pointer, values) in enumerate(
                zip(pointers, itertools.batched(xs, run), strict=True)
            ):
                packed = vector.from_elements(ir.VectorType.get((run,), xs[0].type), values)
                with utils.when(rest[-1][i]) if where is not None else contextlib.nullcontext():
                    llvm.store(packed, pointer, alignment=utils.bytewidth(packed.type))

        _inline(emit, 0, None, x, *index, *(() if where is None else (where,)), ref=ref)

    def sync_warp(self) -> None:
        _inline(utils.warp_barrier, 0, None)

    def exp(self, x: jax.Array) -> jax.Array:
        return _instruction("ex2.approx.ftz.f32 $0, $1;", x * float(np.log2(np.e)))

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return _instruction("rcp.approx.ftz.f32 $0, $1;", x)

    def sigmoid(self, x: jax.Array) -> jax.Array:
        # exp(-x) = 2^t * (1 + r), where r is what rounding t = -x / ln 2 lost: without it the error
        # grows to |x| ulps. Rounding down keeps r positive, so `sat` only removes inf - inf.
        return _instruction(
            """{
            .reg .f32 n, t, r;
            neg.f32 n, $1;
            mul.rm.f32 t, n, 0f3FB8AA3B;
            fma.rn.sat.f32 r, t, 0fBF317218, n;
            add.f32 r, r, 0f3F800000;
            ex2.approx.ftz.f32 t, t;
            fma.rn.f32 t, t, r, 0f3F800000;
            rcp.approx.ftz.f32 $0, t;
            }""",
            x,
        )

    def nan_to_lowest(self, x: jax.Array) -> jax.Array:
        return _instruction("max.f32 $0, $1, 0fFF800000;", x)


_COMBINE: dict[tuple[str, str], Callable[..., ir.Value]] = {
    ("max", "int32"): arith.maxsi,
    ("min", "int32"): arith.minsi,
    ("max", "float32"): arith.maximumf,
    ("sum", "float32"): arith.addf,
}


def _i32(value: int | np.integer) -> ir.Value:
    return utils.c(int(value), ir.IntegerType.get_signless(32))


def _tree_reduce(combine: Callable[..., ir.Value], xs: Sequence[ir.Value]) -> ir.Value:
    # In threes, because Hopper's integer min and max take three operands.
    while len(xs) > 1:
        xs = [functools.reduce(combine, three) for three in itertools.batched(xs, 3)]
    return xs[0]


def _pointers(memory: ir.Value, index: Sequence[list[ir.Value]]) -> list[ir.Value]:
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


def _instruction(ptx: str, x: jax.Array) -> jax.Array:
    def emit(xs: list[ir.Value]) -> list[Any]:
        return [utils.inline_ptx(ptx, each, result_types=each.type) for each in xs]

    return _inline(emit, len(x), x.dtype, x)


def _layout(registers: int) -> Any:
    return plgpu.Layout.WG_STRIDED((registers, THREADS), vec_size=1)


def _inline(
    emit: Callable[..., Any], registers: int, dtype: Any, *values: jax.Array, ref: Ref = None
) -> Any:
    """Calls `emit` with `ref`, if any, and each value as the list of one thread's scalars."""
    refs = () if ref is None else (ref,)
    result = None
    if registers:
        result = plgpu.ShapeDtypeStruct((registers, THREADS), dtype, layout=_layout(registers))

    @plgpu.inline_mgpu(
        arg_types=(*(plgpu.RefType() for _ in refs), *(_layout(len(x)) for x in values)),
        return_type=result,
    )
    def call(_: Any, *args: Any) -> Any:
        unpacked = [[vector.extract(r, [], [0]) for r in x.registers] for x in args[len(refs) :]]
        scalars = emit(*args[: len(refs)], *unpacked)
        if result is None:
            return None
        packed = [vector.broadcast(ir.VectorType.get((1,), s.type), s) for s in scalars]
        return mgpu.FragmentedArray(
            _registers=np.array(packed, dtype=object),
            _layout=result.layout.to_mgpu(),
            _is_signed=utils.is_signed(dtype),
        )

    return call(*refs, *values)
