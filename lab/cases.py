"""Cases: describe one, check it against the library's contract, and store it.

Every builder returns a `Recipe` that is already checked, or raises ValueError. No large tensor
exists until `Recipe.write` or `Recipe.inputs`.
"""

import os
from pathlib import Path
from typing import Any

from lab.ops import OPS, recipe
from lab.ops.attention.cases import attention
from lab.ops.op import Op
from lab.ops.recipe import Recipe
from lab.ops.router.cases import router
from lab.ops.values import ExampleUniform, Normal, Uniform
from lab.verdicts.findings import Order, Tensors
from lab.verdicts.judges import Call
from npu_runner.core.signature import Arguments
from npu_runner.store import CASE_FILE, Case, Store

__all__ = ["ExampleUniform", "Normal", "Recipe", "Uniform", "attention", "from_tensors", "router"]


def from_tensors(
    name: str,
    op: str,
    tensors: Arguments,
    params: Arguments | None = None,
    source: Arguments | None = None,
    seed: int = 0,
) -> Recipe:
    """A case of given arrays and parameters, under the library's argument names.

    Either mapping may hold either: lengths given as lists become int32 tensors, and a None is
    left out. `dout` (with `dlse` or `dshared`, if wanted) asks for gradients.
    """
    if op not in OPS:
        raise ValueError(f"op={op!r} must be one of {', '.join(OPS)}")
    return recipe.checked(OPS[op], name, tensors, params, source, seed)


def op_of(case: Case | Recipe) -> Op:
    return OPS[case.op].of_case(case.params, case.tensors)


def keywords(case: Case | Recipe, inputs: Arguments) -> dict[str, Any]:
    """All arguments of the library's function for a case, by name; no cotangents."""
    return OPS[case.op].keywords({**case.params, **inputs})


def arguments_of(case: Case | Recipe, inputs: Arguments) -> dict[str, Any]:
    """The reference's arguments for a case, cotangents included."""
    return OPS[case.op].arguments({**case.params, **inputs})


def call_of(case: Case | Recipe, inputs: Tensors, expected: Tensors, order: Order) -> Call:
    return op_of(case).call(arguments_of(case, inputs), expected, order)


def locate(path: str | os.PathLike[str]) -> tuple[Store, list[str]]:
    """The store and the names of its cases; for STORE/CASE, of that case alone."""
    folder = Path(path)
    if (folder / CASE_FILE).is_file():
        folder = Path(os.path.abspath(folder)) if folder.name in ("", "..") else folder
        return Store(folder.parent), [folder.name]
    return Store(folder), Store(folder).case_names()
