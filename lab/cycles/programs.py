"""What gets compiled: a function with its arguments, or anything that can lower itself."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.layout import Format, Layout
from jax.experimental.pallas import tpu as pltpu

from lab.cycles import prefetch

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
        values = np.full(shape, values[0]) if len(values) == 1 else values.reshape(shape)
        return Shape(shape, dtype, values)
    except (ValueError, OverflowError):
        raise BadProgram(
            f"{text!r} needs one {dtype} after the colon, or one for each element, as in s32[2]:7,9"
        ) from None


class OnOneDevice:
    """A function to lower. Its arguments may be pytrees, and lose any values but integers."""

    def __init__(self, function: Function, arguments: Sequence[PyTree], vmem: bool) -> None:
        self.function, self.vmem = function, vmem
        self.shapes = jax.tree.map(_shape, tuple(arguments), is_leaf=_is_array)
        self._traces: dict[int, jax.stages.Traced] = {}  # by the device's number of cores

    def __call__(self, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
        with _mesh_of(devices):
            return self._trace(devices).lower()

    def launches(self, devices: Sequence[jax.Device]) -> list[prefetch.Launch]:
        values = [each.values for each in jax.tree.leaves(self.shapes)]
        return prefetch.launches(self._trace(devices).jaxpr, values)

    def can_use_two_cores(self, devices: Sequence[jax.Device]) -> bool:
        """Whether it has a parallel grid axis, or is large enough for XLA to split its ops."""
        if self.vmem:
            return False
        jaxpr = self._trace(devices).jaxpr
        size = sum(x.size * x.dtype.itemsize for x in (*jaxpr.in_avals, *jaxpr.out_avals))
        return size >= SMALL_BYTES or "parallel" in str(jaxpr).lower()

    def program(self, *arrays: PyTree) -> PyTree:
        return in_vmem(self.function)(*arrays) if self.vmem else self.function(*arrays)

    def _trace(self, devices: Sequence[jax.Device]) -> jax.stages.Traced:
        sharding = jax.sharding.SingleDeviceSharding(devices[0])

        def placed(x: Shape) -> Format | jax.sharding.Sharding:
            if len(x.shape) > 2 and not self.vmem:
                return sharding  # in the layout that XLA gives any such array
            # Left alone, XLA stores a narrow matrix by column, and the counts would include copies.
            return Format(Layout(major_to_minor=tuple(range(len(x.shape)))), sharding)

        def argument(x: Shape) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed(x))

        if (cores := devices[0].num_cores) not in self._traces:
            with _mesh_of(devices):
                program, arguments = self.program, jax.tree.map(argument, self.shapes)
                results = jax.tree.map(placed, jax.jit(program).trace(*arguments).out_info)
                self._traces[cores] = jax.jit(program, out_shardings=results).trace(*arguments)
        return self._traces[cores]


def _mesh_of(devices: Sequence[jax.Device]) -> contextlib.AbstractContextManager[object]:
    """Pallas reads the chip's generation from the mesh."""
    return jax.sharding.use_abstract_mesh(jax.sharding.Mesh(devices[:1], ("chip",)).abstract_mesh)


def _is_array(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _shape(x: Any) -> Shape:
    if isinstance(x, str):
        return parse_shape(x)
    if not _is_array(x):
        raise BadProgram(
            f"the argument {x!r} is not an array, a ShapeDtypeStruct or a type such as "
            "'f32[8,128]'; bind constants with functools.partial"
        )
    known = hasattr(x, "__array__") and prefetch.is_table(x.shape, x.dtype)
    return Shape(tuple(x.shape), np.dtype(x.dtype), np.asarray(x) if known else None)


def in_vmem(function: Function, interpret: bool = False) -> Function:
    """A pure function of arrays as a Pallas kernel whose inputs and results lie whole in VMEM."""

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
