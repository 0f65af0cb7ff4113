"""A checked case that is not stored yet, and the way back from a stored one to a call."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lab.cases import contract, room, values
from lab.cases.contract import Tensor
from lab.ops import OPS
from npu_runner.core.signature import Arguments, Option
from npu_runner.store import CASE_FILE, Case, Store, StoreError, check_name

_INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    op: str
    params: dict[str, Any]
    tensors: dict[str, Tensor]
    source: dict[str, Any]
    seed: int
    result_elements: int
    sharp: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def inputs(self) -> dict[str, np.ndarray]:
        drawn = values.draw(self.tensors, self.seed)
        if self.sharp and (sharpen := OPS[self.op].sharpen):
            drawn |= sharpen(self.params | drawn, np.random.default_rng(self.seed))
        return drawn

    def sharpened(self) -> "Recipe":
        """The same call with values on which every standard fault shows; see docs/verdicts.md."""
        op, tensors = OPS[self.op], dict(self.tensors)
        for name in op.inputs:
            if op.sharpen is None or not isinstance(tensor := tensors[name], values.Random):
                raise ValueError(
                    f"case {self.name!r} has given tensors, which cannot be made sharp"
                )
            tensors[name] = dataclasses.replace(tensor, values=values.Uniform(0, 0))
        source = self.source | {"values": "sharp"}
        return dataclasses.replace(self, tensors=tensors, source=source, sharp=True)

    def write(self, store: Store) -> Case:
        """Stores the case, in place of any with its name. Runs of the same inputs stay valid."""
        room.require_disk(self.name, store.root, self.nbytes + 2 * self.result_elements)
        return store.write_case(self.name, self.op, self.params, self.inputs(), self.source)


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
    try:
        check_name(name)
    except StoreError as error:
        raise ValueError(str(error)) from None
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed!r} must be a whole number from 0 to {2**32 - 1}")
    given = {key: value for key, value in (params or {}).items() if value is not None}
    for key, value in tensors.items():
        if value is not None and key in given:
            raise ValueError(f"{key} is given both as a tensor and as a parameter; keep one")
        if value is not None:
            given[key] = value
    plain, arrays = _sorted_by_kind(op, given)
    shapes = contract.result_shapes(op, plain, arrays)
    results = math.prod(shapes[OPS[op].outputs[0]])
    if "dout" in arrays:
        results += sum(arrays[key].size for key in arrays.keys() & OPS[op].signature.differentiable)
    room.require_memory(name, sum(tensor.nbytes for tensor in arrays.values()), results)
    made = dict(source or {})
    if drawn := {key: x.values for key, x in arrays.items() if isinstance(x, values.Random)}:
        made |= {"seed": seed, "values": {key: repr(how) for key, how in drawn.items()}}
    return Recipe(name, op, plain, arrays, made, seed, results)


def keywords(case: Case | Recipe, inputs: Arguments) -> dict[str, Any]:
    """All arguments of the library's function for a case, by name; no cotangents."""
    signature = OPS[case.op].signature
    arguments = {**dict.fromkeys(signature.positional), **case.params, **inputs}
    cotangents = signature.names("cotangent")
    return {key: x for key, x in signature.keywords(arguments).items() if key not in cotangents}


def arguments_of(case: Case | Recipe, inputs: Arguments) -> dict[str, Any]:
    """The reference's arguments for a case, cotangents included."""
    op = OPS[case.op]
    given = inputs.keys() & op.signature.names("cotangent")
    return keywords(case, inputs) | {op.renamed.get(key, key): inputs[key] for key in given}


def check(case: Case, inputs: Mapping[str, np.ndarray]) -> None:
    """Raises ValueError if the library would refuse a stored case."""
    contract.result_shapes(case.op, case.params, inputs)


def locate(path: str | os.PathLike[str]) -> tuple[Store, list[str]]:
    """The store and the names of its cases; for STORE/CASE, of that case alone."""
    folder = Path(path)
    if (folder / CASE_FILE).is_file():
        folder = Path(os.path.abspath(folder)) if folder.name in ("", "..") else folder
        return Store(folder.parent), [folder.name]
    return Store(folder), Store(folder).case_names()


def _sorted_by_kind(op: str, given: Arguments) -> tuple[dict[str, Any], dict[str, Tensor]]:
    params: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for key, value in OPS[op].signature.unpaired(given).items():
        row = OPS[op].signature.options.get(key) or Option(key, "float")
        if isinstance(value, values.Random):
            value.check(key)
            tensors[key] = value
        elif row.scalar and not np.ndim(value):
            params[key] = np.asarray(value).item()
        elif row.axes is not None or np.size(value) > 2:
            tensors[key] = _stored_form(row.kind, np.asarray(value))
        elif row.kind == "window":
            params[key] = list(value) if isinstance(value, tuple | np.ndarray) else value
        elif hasattr(value, "dtype") and np.size(value) == 1:
            params[key] = np.asarray(value).item()
        else:
            params[key] = value.upper() if row.role == "layout" and type(value) is str else value
    return params, tensors


def _stored_form(kind: str, array: np.ndarray) -> np.ndarray:
    """Lists, NumPy and PyTorch give 64-bit types where the library takes 32-bit ones."""
    if kind == "int32" and array.dtype.kind in "iu":
        return np.clip(array.astype(np.float64), _INT32.min, _INT32.max).astype(np.int32)
    if kind == "float32" and array.dtype.name.startswith(("float", "bfloat")):
        return array.astype(np.float32)
    return array.astype(np.float32) if kind == "float" and array.dtype == np.float64 else array
