"""A case that is checked, and neither drawn nor stored yet."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lab import room
from lab.ops import values
from lab.ops.op import Op
from lab.ops.shrinkers import axes_of
from lab.ops.values import Tensor
from npu_runner.core.room import require_disk
from npu_runner.core.signature import Arguments, Option, Signature
from npu_runner.store import Case, Store, StoreError, check_name

DEFAULT_DTYPE = "bfloat16"
# In a case's source: results that its parameters ask backends for, though its maker did not
OPTIONAL = "optional"
_INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    record: Op = dataclasses.field(repr=False)
    params: dict[str, Any]
    tensors: dict[str, Tensor]
    source: dict[str, Any]
    seed: int
    result_elements: int
    sharp: bool = False

    @property
    def op(self) -> str:
        return self.record.name

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def inputs(self) -> dict[str, np.ndarray]:
        drawn = values.draw(self.tensors, self.seed)
        if self.sharp:
            drawn |= self.record.sharpen(self.params | drawn, np.random.default_rng(self.seed))
        return drawn

    def sharpened(self) -> "Recipe":
        """The same call with values that show every standard fault; see docs/check/verdicts.md."""
        op, tensors = self.record, dict(self.tensors)
        for name in op.inputs:
            if not op.has_sharp_values or not isinstance(tensor := tensors[name], values.Random):
                raise ValueError(
                    f"case {self.name!r} has given tensors, which cannot be made sharp"
                )
            tensors[name] = dataclasses.replace(tensor, values=values.Uniform(0, 0))
        source = self.source | {"values": "sharp"}
        return dataclasses.replace(self, tensors=tensors, source=source, sharp=True)

    def write(self, store: Store) -> Case:
        """Stores the case, in place of any with its name. Runs of the same inputs stay valid."""
        needed = self.nbytes + 2 * self.result_elements
        require_disk(f"case {self.name!r} with one run", store.root, needed)
        return store.write_case(self.name, self.op, self.params, self.inputs(), self.source)


def drawn(
    op: Op,
    name: str,
    /,
    *,
    dtype: DTypeLike = DEFAULT_DTYPE,
    grad: bool = False,
    sharp: bool = False,
    seed: int = 0,
    **settings: Any,
) -> Recipe:
    """A seeded case from the sizes of the op's axes and its arguments, as in its samples.

    A tensor is an array or a distribution; an input that is not given is normal. Any setting may
    be a function of the others and a NumPy generator.
    """
    signature, own = op.signature, values.float_dtype(dtype)
    settings = {key: value for key, value in settings.items() if value is not None}
    _require_memory(op, name, settings, own.itemsize)  # before a setting draws anything
    for key, value in settings.items():
        if callable(value):
            others = {"dtype": own, **signature.defaults, **settings}
            settings[key] = value(others, np.random.default_rng(abs(seed)))
    sizes = signature.defaults | settings | {"...": tuple(np.ravel(settings.get("...", ())))}
    axes = {*axes_of(signature), *signature.axes, *op.switches}
    given = {key: x for key, x in settings.items() if key in signature.options or key not in axes}

    def random(key: str, shape: tuple[int, ...], how: values.Distribution) -> values.Random:
        kind = signature.row(key).kind
        stored = own if kind in ("input", "float") else np.dtype(kind)
        return values.Random(tuple(max(int(size), 0) for size in shape), stored, how)

    for key in signature.tensors:
        how: Any = given.get(key, values.Normal() if key in op.inputs else None)
        if hasattr(how, "draw"):
            given[key] = random(key, signature.shape(key, sizes), how)
        elif signature.row(key).kind == "input" and getattr(how, "dtype", None) == np.float64:
            given[key] = how.astype(own)
    made = checked(op, name, given, seed=seed)
    if grad:
        shapes, asked = op.shapes(made.params | made.tensors), op.asked_for(made.params)
        for result, key in signature.cotangents.items():
            if result in asked:
                given[key] = random(key, shapes[result], values.Normal())
        made = checked(op, name, given, seed=seed)
    return made.sharpened() if sharp else made


def _require_memory(op: Op, name: str, settings: Arguments, itemsize: int) -> None:
    """For the first input, as far as its sizes are plain numbers."""
    axes = (op.signature.row(op.inputs[0]).axes or "").split()
    sizes = (settings[axis] for axis in axes if isinstance(settings.get(axis), int))
    room.require_memory(name, math.prod(sizes) * itemsize)


def checked(
    op: Op,
    name: str,
    tensors: Arguments,
    params: Arguments | None = None,
    source: Arguments | None = None,
    seed: int = 0,
) -> Recipe:
    """See `lab.cases.from_tensors`."""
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
    plain, arrays = _sorted_by_kind(op.signature, given)
    results = math.prod(op.shapes(plain | arrays)[op.outputs[0]])
    if arrays.keys() & op.signature.names("cotangent"):
        results += sum(arrays[key].size for key in arrays.keys() & op.signature.differentiable)
    room.require_memory(name, sum(tensor.nbytes for tensor in arrays.values()), results)
    made = dict(source or {})
    if hows := {key: x.values for key, x in arrays.items() if isinstance(x, values.Random)}:
        made |= {"seed": seed, "values": {key: repr(how) for key, how in hows.items()}}
    return Recipe(name, op, plain, arrays, made, seed, results)


def _sorted_by_kind(
    signature: Signature, given: Arguments
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    params: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for key, value in signature.unpaired(given).items():
        row = signature.options.get(key) or Option(key, "float")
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
