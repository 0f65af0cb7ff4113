"""The integer operands of a program's Pallas kernels, as far as they can be known without data.

Those are the scalar-prefetched tables and the grid bounds that steer a kernel's loops. They are
computed on the CPU from the program's constants and from the arguments that have values.
"""

import collections
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.typing import ArrayLike

from lab.cycles.replay import Tables

MOST_ELEMENTS = 1 << 22
_DEFINITION = re.compile(r"^ +(?:ROOT )?%(\S+) = \w+\[([\d,]*)\](\{\S*\})? ", re.MULTILINE)
_KERNEL = re.compile(r'%(\S+) = .*? custom-call\((.*?)\), custom_call_target="tpu_custom_call"')

type Known = ArrayLike | None


class Launch(NamedTuple):
    sizes: tuple[int, ...]  # of all its operands, which tells it apart from other kernels
    values: dict[int, ArrayLike]  # by operand


def is_table(shape: Sequence[int], dtype: np.dtype) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iub" and math.prod(shape) <= MOST_ELEMENTS


def launches(jaxpr: Jaxpr, arguments: Sequence[np.ndarray | None]) -> list[Launch]:

    found: list[Launch] = []

    def values(arguments: Sequence[Known]) -> list[dict[int, ArrayLike]]:
        _evaluate(jaxpr, arguments, found)
        return [each.values for each in found]

    traced = jax.jit(values).trace(arguments)
    if not any(each.values for each in found):
        return []
    computed = jax.device_get(traced.lower().compile()(arguments))
    return [each._replace(values=own) for each, own in zip(found, computed, strict=True)]


def _evaluate(jaxpr: Jaxpr, arguments: Sequence[Known], found: list[Launch]) -> list[Known]:
    known = dict(zip(jaxpr.constvars, jaxpr.consts, strict=False))
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(variables: Sequence[object]) -> list[Known]:
        return [x.val if isinstance(x, Literal) else known.get(x) for x in variables]  # type: ignore[call-overload]

    for equation in jaxpr.eqns:
        known |= zip(equation.outvars, _apply(equation, read(equation.invars), found), strict=False)
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, inputs: list[Known], found: list[Launch]) -> Sequence[Known]:
    """The equation's results, or none if they are unknown."""
    primitive, inner = equation.primitive, list(jaxprs_in_params(equation.params))
    if primitive.name == "pallas_call":
        types = [x.aval for x in equation.invars]
        values = {
            index: value
            for index, (value, kind) in enumerate(zip(inputs, types, strict=True))
            if value is not None and is_table(kind.shape, kind.dtype)  # type: ignore[attr-defined]
        }
        found.append(Launch(tuple(kind.size for kind in types), values))  # type: ignore[attr-defined]
        return ()
    is_control_flow = primitive.name in ("scan", "while", "cond")
    if len(inner) == 1 and not is_control_flow and len(inner[0].invars) == len(inputs):
        return _evaluate(inner[0], inputs, found)
    before = len(found)
    for body in inner if is_control_flow else ():
        _evaluate(body, _invariant_inputs(equation, body, inputs), found)
    if len(found) > before or equation.effects or any(x is None for x in inputs):
        return ()
    try:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    except Exception:  # it needs its mesh or its TPU. The row's notes then say what is unknown.
        return ()
    return results if primitive.multiple_results else [results]


def _invariant_inputs(equation: JaxprEqn, body: Jaxpr, inputs: list[Known]) -> list[Known]:
    """What a branch or a loop's body gets on every run."""
    params, same = equation.params, list[Known]()
    if equation.primitive.name == "cond":
        same = inputs[1:]
    elif equation.primitive.name == "scan":
        same = list(params["ft_in"].update(inputs).unpack()[0])
    elif body is params["body_jaxpr"]:
        same = inputs[params["cond_nconsts"] :][: params["body_nconsts"]]
    return same + [None] * (len(body.invars) - len(same))


def tables_by_op(hlo: str, found: Sequence[Launch]) -> dict[str, Tables]:
    """Pairs the compiled kernels with the launches that have their operands' sizes, in order."""
    types = {
        name: ([int(size) for size in sizes.split(",") if size], layout)
        for name, sizes, layout in _DEFINITION.findall(hlo if found else "")
    }
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    tables: dict[str, Tables] = {}
    for op, listed in _KERNEL.findall(hlo if found else ""):
        operands = [types.get(name, ([0], "")) for name in re.findall(r"%([^\s,]+)", listed)]
        sizes = tuple(math.prod(shape) for shape, _ in operands)
        if alike := [each for each in found if each.sizes == sizes]:
            values = alike[seen[sizes] % len(alike)].values
            seen[sizes] += 1
            tables[op] = {
                index: in_memory(np.reshape(value, operands[index][0]), operands[index][1])
                for index, value in values.items()
            }
    return tables


def in_memory(array: np.ndarray, layout: str) -> list[int]:
    """The 32-bit words of an array in an XLA layout, such as {1,0:T(8,128)(2,1)}."""
    minor_to_major = [int(axis) for axis in re.findall(r"\d+", layout.partition(":")[0])]
    array = array.transpose(minor_to_major[::-1] or None)
    tiles = re.search(r"T((?:\([\d,]+\))+)", layout)
    for text in re.findall(r"[\d,]+", tiles[1]) if tiles else ():
        tile = [int(size) for size in text.split(",")]
        array = array.reshape((1,) * (len(tile) - array.ndim) + array.shape)
        outer = array.ndim - len(tile)
        padding = [(0, -size % step) for size, step in zip(array.shape[outer:], tile, strict=True)]
        array = np.pad(array, [(0, 0)] * outer + padding)
        pairs = [(size // step, step) for size, step in zip(array.shape[outer:], tile, strict=True)]
        array = array.reshape(*array.shape[:outer], *np.ravel(pairs))
        rank = array.ndim
        array = array.transpose(*range(outer), *range(outer, rank, 2), *range(outer + 1, rank, 2))
    data = array.tobytes()
    return np.frombuffer(data + bytes(-len(data) % 4), "<u4").tolist()
