"""What gets compiled: a function with its arguments, or anything that can lower itself."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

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


class BadProgram(ValueError):
    """The program cannot be found or described, as opposed to failing to compile."""


@dataclasses.dataclass(frozen=True)
class Shape:
    shape: tuple[int, ...]
    dtype: np.dtype


def parse_shape(text: str) -> Shape:
    """Reads an array type as HLO writes it, such as f32[8,128]."""
    match = re.fullmatch(r"\s*(\w+)\s*\[\s*((?:[0-9]+\s*,\s*)*[0-9]*)\s*\]\s*", text)
    if not match:
        raise BadProgram(f"{text!r} is not an array type; write it as f32[8,128], or s32[]")
    name = match[1].lower()
    if DTYPES.get(name, name) not in DTYPES.values():
        raise BadProgram(f"{text!r} has an unknown dtype; use one of {', '.join(DTYPES)}")
    shape = tuple(map(int, re.findall(r"\d+", match[2])))
    return Shape(shape, np.dtype(DTYPES.get(name, name)))


def on_one_device(function: Function, arguments: Sequence[PyTree], vmem: bool) -> Lower:
    """Only the arguments' shapes and dtypes are kept. Pytrees of arrays are allowed."""
    return functools.partial(_lower, function, _shapes(tuple(arguments)), vmem)


def _shapes(tree: PyTree) -> PyTree:
    if isinstance(tree, str):
        return parse_shape(tree)
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        return Shape(tuple(tree.shape), np.dtype(tree.dtype))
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


def _lower(
    function: Function, shapes: tuple, vmem: bool, devices: Sequence[jax.Device]
) -> jax.stages.Lowered:
    import jax
    from jax.experimental.layout import Format, Layout

    def row_major(x: Shape) -> Format:
        # Left alone, XLA stores narrow arrays by column, and every count would include the copies.
        layout = Layout(major_to_minor=tuple(range(len(x.shape))))
        return Format(layout, jax.sharding.SingleDeviceSharding(devices[0]))

    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=row_major(x)), shapes
    )

    def program(*arrays: PyTree) -> PyTree:
        return in_vmem(function)(*arrays) if vmem else function(*arrays)

    # Pallas reads the chip's generation from the mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(devices[:1], ("chip",)).abstract_mesh):
        results = jax.jit(program).trace(*arguments).out_info
        return jax.jit(program, out_shardings=jax.tree.map(row_major, results)).lower(*arguments)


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
