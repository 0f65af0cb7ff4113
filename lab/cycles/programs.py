"""What gets compiled: a function with its arguments, or anything that can lower itself."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from lab.cycles import prefetch

if TYPE_CHECKING:
    import jax

DTYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "s32": "int32",
    "i32": "int32",
    "u32": "uint32",
    "s16": "int16",
    "i16": "int16",
    "u16": "uint16",
    "s8": "int8",
    "i8": "int8",
    "u8": "uint8",
    "pred": "bool",
}

type Lower = Callable[[Sequence[jax.Device]], jax.stages.Lowered]  # for the devices of a TPU slice
type PyTree = Any
type Function = Callable[..., PyTree]
SMALL_BYTES = 1 << 20


class BadProgram(ValueError):
    """The program cannot be found or described, as opposed to failing to compile."""


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None = None  # kept for integers, which may steer a kernel's loops


def parse_shape(text: str) -> Shape:
    """Reads an array type as HLO writes it, such as f32[8,128], and any values after a colon."""
    match = re.fullmatch(r"\s*(\w+)\s*\[\s*((?:[0-9]+\s*,\s*)*[0-9]*)\s*\]\s*(?::(.*))?", text)
    if not match:
        raise BadProgram(f"{text!r} is not an array type; write it as f32[8,128], or s32[]")
    name = match[1].lower()
    if DTYPES.get(name, name) not in DTYPES.values():
        raise BadProgram(f"{text!r} has an unknown dtype; use one of {', '.join(DTYPES)}")
    shape, dtype = tuple(map(int, re.findall(r"\d+", match[2]))), np.dtype(DTYPES.get(name, name))
    if match[3] is None:
        return Shape(shape, dtype)
    if not prefetch.is_table(shape, dtype):
        most = prefetch.MOST_ELEMENTS
        raise BadProgram(f"{text!r}: only an array of up to {most} integers takes values")
    try:
        values = np.array([int(each) for each in match[3].split(",")], dtype)
        return Shape(
            shape, dtype, np.full(shape, values[0]) if len(values) == 1 else values.reshape(shape)
        )
    except (ValueError, OverflowError):
        raise BadProgram(
            f"{text!r} needs one {dtype} after the colon, or one for each element, as in s32[2]:7,9"
        ) from None


class OnOneDevice:
    """A function to lower. Its arguments may be pytrees, and lose any values but integers."""

    def __init__(self, function: Function, arguments: Sequence[PyTree], vmem: bool) -> None:
        self.function, self.shapes, self.vmem = function, _shapes(tuple(arguments)), vmem
        self._traces: dict[int, jax.stages.Traced] = {}  # by the device's number of cores

    def __call__(self, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
        with _mesh_of(devices):
            return self._trace(devices).lower()

    def launches(self, devices: Sequence[jax.Device]) -> list[prefetch.Launch]:
        import jax

        with _mesh_of(devices):
            jaxpr = self._trace(devices).jaxpr
        return prefetch.launches(jaxpr, [each.values for each in jax.tree.leaves(self.shapes)])

    def can_use_two_cores(self, devices: Sequence[jax.Device]) -> bool:
        """Whether it has a parallel grid axis, or is large enough for XLA to split its ops."""
        if self.vmem:
            return False
        with _mesh_of(devices):
            jaxpr = self._trace(devices).jaxpr
        size = sum(x.size * x.dtype.itemsize for x in (*jaxpr.in_avals, *jaxpr.out_avals))
        return size >= SMALL_BYTES or "parallel" in str(jaxpr).lower()

    def program(self, *arrays: PyTree) -> PyTree:
        return in_vmem(self.function)(*arrays) if self.vmem else self.function(*arrays)

    def _trace(self, devices: Sequence[jax.Device]) -> jax.stages.Traced:
        import jax
        from jax.experimental.layout import Format, Layout

        sharding = jax.sharding.SingleDeviceSharding(devices[0])

        def placed(x: Shape) -> Format | jax.sharding.Sharding:
            if len(x.shape) > 2 and not self.vmem:
                return sharding  # in the layout that XLA gives any such array
            # Left alone, XLA stores a narrow matrix by column, and the counts would include copies.
            return Format(Layout(major_to_minor=tuple(range(len(x.shape)))), sharding)

        if (cores := devices[0].num_cores) not in self._traces:
            arguments = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed(x)), self.shapes
            )
            program = self.program
            results = jax.tree.map(placed, jax.jit(program).trace(*arguments).out_info)
            self._traces[cores] = jax.jit(program, out_shardings=results).trace(*arguments)
        return self._traces[cores]


def _mesh_of(devices: Sequence[jax.Device]) -> contextlib.AbstractContextManager[object]:
    """Pallas reads the chip's generation from the mesh."""
    import jax

    return jax.sharding.use_abstract_mesh(jax.sharding.Mesh(devices[:1], ("chip",)).abstract_mesh)


def _shapes(tree: PyTree) -> PyTree:
    if isinstance(tree, str):
        return parse_shape(tree)
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        known = hasattr(tree, "__array__") and prefetch.is_table(tree.shape, tree.dtype)
        return Shape(tuple(tree.shape), np.dtype(tree.dtype), np.asarray(tree) if known else None)
    if tree is None:
        return None
    if type(tree) in (tuple, list):
        return type(tree)(map(_shapes, tree))
    import jax

    if jax.tree_util.all_leaves([tree]):
        raise BadProgram(
            f"the argument {tree!r} is not an array, a ShapeDtypeStruct or a type such as "
            "'f32[8,128]'; bind constants with functools.partial"
        )
    return jax.tree.map(_shapes, tree)


def in_vmem(function: Function, interpret: bool = False) -> Function:
    """A pure function of arrays as a Pallas kernel whose inputs and results lie whole in VMEM."""
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def call(*arguments: PyTree) -> PyTree:
        inputs, tree = jax.tree.flatten(arguments)
        # Through a lambda, because `eval_shape` fails on a jitted function that was unpickled.
        results, result_tree = jax.tree.flatten(jax.eval_shape(lambda *x: function(*x), *arguments))

        def kernel(*refs: jax.Ref) -> None:
            values = function(*jax.tree.unflatten(tree, [ref[...] for ref in refs[: len(inputs)]]))
            for ref, value in zip(refs[len(inputs) :], jax.tree.leaves(values), strict=True):
                ref[...] = value

        outputs = pl.pallas_call(
            kernel,
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            # A pure function has no addresses of its own: these checks would only be the DMAs'.
            compiler_params=pltpu.CompilerParams(disable_bounds_checks=True),
            interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        )(*inputs)
        return jax.tree.unflatten(result_tree, outputs)

    return call
