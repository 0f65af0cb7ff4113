"""Storing what a user brings, without replacing what the store already holds."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lab import cases
from lab.cases import Recipe
from lab.intake import arrays
from lab.ops import OPS
from npu_runner.core import tensors
from npu_runner.store import Case, Run, Store, StoreError, check_name


def _digest(given: Mapping[str, np.ndarray]) -> str:
    with open(os.devnull, "wb") as nowhere:
        return tensors.write(nowhere, {key: tensors.as_stored(key, x) for key, x in given.items()})


def standing(store: Store, recipe: Recipe) -> str:
    """What storing the case would be: "added", "unchanged" or "replaced"."""
    if not store.has_case(recipe.name):
        return "added"
    try:
        old = store.read_case(recipe.name)
        store.verify_inputs(old)
    except StoreError:
        return "replaced"
    same = (old.op, old.params) == (recipe.op, recipe.params)
    return "unchanged" if same and old.inputs_sha256 == _digest(recipe.inputs()) else "replaced"


def checked_outputs(
    case: Case | Recipe, inputs: Mapping[str, Any], given: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`given` as the outputs of that case; ValueError if they cannot be its outputs."""
    its, op = cases.op_of(case), case.op
    shapes = its.shapes({**case.params, **inputs})
    grad = inputs.keys() & its.signature.names("cotangent")
    shapes |= {f"d{key}": inputs[key].shape for key in inputs if grad}
    first = inputs[its.inputs[0]]
    if not given.keys() & its.signature.results.keys():
        raise ValueError(
            f"the outputs of {op} must include {its.outputs[0]}, and the file holds "
            f"{', '.join(given)}; --rename OLD={its.outputs[0]} names it"
        )
    outputs = {}
    for name, array in given.items():
        if name not in its.outputs or name not in shapes:
            advice = f"use --rename {name}=NAME, or =none to skip"
            if name in its.outputs:
                advice = "a gradient needs dout among the inputs"
            raise ValueError(f"this {op} case has no output {name}; {advice}")
        if array.shape == (*shapes[name], 1):
            array = array[..., 0]
        # Axes in another order are kept, so that `oplab explain` can name that mistake.
        if sorted(array.shape) != sorted(shapes[name]):
            raise ValueError(
                f"{name} has shape {array.shape}, and this case's {name} has {shapes[name]}; "
                "check --name and the layouts"
            )
        outputs[name] = arrays.in_dtype(its, name, array, first.dtype, cast=False)
    return outputs


def check_backend_name(backend: str) -> None:
    if check_name(backend, "backend").lower() == "reference":
        raise ValueError("--backend reference is the lab's own; choose another name")


def write_run(
    store: Store, case: Case, run: Run, outputs: Mapping[str, np.ndarray], *, replace: bool
) -> str:
    """Stores outputs that were computed elsewhere; returns what `standing` would."""
    outputs = OPS[case.op].from_vendor(run, outputs)
    result = "added"
    if old := store.good_run(case, run.backend):
        result = "unchanged" if old.outputs_sha256 == _digest(outputs) else "replaced"
        if result == "unchanged" and old.timing is not None:
            return result
    if result == "replaced" and not replace:
        raise ValueError(
            f"case {case.name!r} already has other outputs of {run.backend!r}; give another "
            "--backend, or --replace"
        )
    store.write_run(case, run, outputs)
    return result
