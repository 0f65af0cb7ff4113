"""A golden run as cases: one for each call of a module.

A case holds the values that its module answers for, each in a *slot*:

    out, out.1, out.logits     its results
    o_proj(input)              an argument that it computes for a submodule
    grad(x), grad(self.weight), grad(o_proj.out)
                               the gradients of its argument, its parameter and a submodule's result
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npu_runner.core.tensors import BFLOAT16, SKETCH, Arrays, as_float32, sketch_signs
from npu_runner.ops.module import CALL, MODULE_OP
from npu_runner.store import Case, Json, Store

RECORDING = "golden"
# The prefixes of a case's tensors. A root also has the model's inputs, step 0's uncut ones too.
EXPECTED, ROUNDING, GIVEN, WHOLE = "expected.", "rounding.", "given.", "whole."
# ROUNDED + DTYPE + "." + SLOT: a table module's result once a cast has rounded its buffers
ROUNDED = "rounded."
PROBE, ROTARY_BASE = "probe.", "doubling the rotary base"  # see `probes`
FACTS = "port"  # in a run: JSON on how its values came about, which decides their allowance
ALONE = "alone"  # in a run: an op's result with none of its submodules' replaced, for `explain`
OUT = "out"
MASKED = -1e30  # at or below this, a score stands for -inf
Place = tuple[int, str]  # a call's order, and a slot of its case
_CACHED_CASES = 16


@dataclasses.dataclass(eq=False)
class Call:
    """Calls are numbered as they finish, so those from `start` up to `order` ran inside it."""

    path: str  # empty for the model itself
    step: int
    nth: int  # among the step's calls of that path
    start: int
    order: int = -1
    parent: int | None = None
    label: str = ""  # its name in its parent's slots
    words: str = ""  # its arguments that are text, such as a rotary embedding's layer type
    # Where each argument is stored: in the parent's case, or wherever the tensor came from.
    inputs: dict[str, Place] = dataclasses.field(default_factory=dict)
    outputs: list[str] = dataclasses.field(default_factory=list)
    choices: list[dict[str, Json]] = dataclasses.field(default_factory=list)  # see `choices`
    parameters: list[str] = dataclasses.field(default_factory=list)  # paths; those with gradients
    blind_to: list[str] = dataclasses.field(default_factory=list)
    untaken: list[int] = dataclasses.field(default_factory=list)  # such as experts with no token
    is_op: bool = False  # all of it is one op of the lab, with any submodules
    is_table: bool = False  # it computes from buffers and no weights, as a rotary embedding does
    # What it reads and may hardly depend on: {"name", "places", "is_clearest", "is_faint"}. The
    # places are [order, slot, the direction's tensor or None], as the change reaches them. A faint
    # one does not show at the last in bfloat16, and so not further on.
    probes: list[dict[str, Json]] = dataclasses.field(default_factory=list)

    @property
    def is_layer(self) -> bool:
        return is_layer(self.path)

    def passed(self, argument: str) -> str:
        return f"{self.label}({argument})"

    def of_gradient(self, key: str) -> Place:
        """A root's results have no parent, and their gradients are given, not judged."""
        if key not in self.outputs:
            return self.order, f"grad({key})"
        return self.order if self.parent is None else self.parent, f"grad({self.label}.{key})"

    def of_parameter(self, path: str) -> str:
        return f"grad(self.{path.removeprefix(self.path).lstrip('.')})"


class Calls:
    """The calls of a run, and their tensors. `about` is what the first root says of the run."""

    calls: list[Call]
    about: dict[str, Json]

    def tensors(self, order: int) -> Arrays:
        raise NotImplementedError

    def spec(self, place: Place) -> tuple[tuple[int, ...], bool] | None:
        """A slot's shape and whether it holds floats, with nothing read; None if there is none."""
        raise NotImplementedError

    def value(self, order: int, slot: str) -> np.ndarray:
        return self.tensors(order)[EXPECTED + slot]

    def gradient(self, call: Call, key: str) -> np.ndarray | None:
        place = call.of_gradient(key)
        return self.value(*place) if self.spec(place) else None

    def find(self, path: str, step: int = 0, nth: int = 0) -> Call | None:
        return self._by_path.get((path, step, nth))

    @functools.cached_property
    def _by_path(self) -> dict[tuple[str, int, int], Call]:
        return {(call.path, call.step, call.nth): call for call in self.calls}

    @functools.cached_property
    def roots(self) -> list[Call]:
        return [call for call in self.calls if call.parent is None]

    @functools.cached_property
    def owners(self) -> dict[str, Call]:
        """The call that answers for each parameter's gradient."""
        return {path: call for call in self.calls for path in call.parameters}

    @property
    def decode(self) -> int:
        return len(self.roots) - 1

    @property
    def has_gradients(self) -> bool:
        return bool(self.about["gradients"])

    def inputs(self, step: int | None = None) -> dict[str, Any]:
        """The model's arguments at that step, without its cache. By default, all of them, uncut."""
        prefix = WHOLE if step is None and self.decode else GIVEN
        tensors = self.tensors(self.roots[step or 0].order)
        described = self.about["whole"] if prefix == WHOLE else self.about["given"][step or 0]
        return {name: _decoded(x, prefix + name, tensors) for name, x in described.items()}

    def steps(self) -> list[dict[str, Any]]:
        return [self.inputs(step) for step in range(len(self.roots))]

    def padding(self, step: int, shape: tuple[int, ...]) -> np.ndarray | None:
        """Which rows of such a tensor belong to tokens that `attention_mask` hides, if any do."""
        tensors = self.tensors(self.roots[step].order)
        mask = tensors.get(GIVEN + "attention_mask")
        if mask is None or mask.ndim != 2 or mask.all():
            return None
        hidden = mask[:, -1:] == 0 if step else mask == 0
        if len(shape) > 2 and shape[:2] == hidden.shape:
            return np.repeat(hidden.ravel(), np.prod(shape[2:-1], dtype=int))
        if len(shape) == 4 and (shape[0], shape[2]) == hidden.shape:
            return np.repeat(hidden, shape[1], axis=0).ravel()
        return hidden.ravel() if len(shape) == 2 and shape[0] == hidden.size else None


class Golden(Calls):
    """The golden run in a store. Only a few cases' tensors are in memory at a time."""

    def __init__(self, store: Store | Any) -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self.cases = sorted(stored_cases(self.store), key=lambda case: case.name)
        if not self.cases:
            raise ValueError(
                f"{self.store.root} holds no golden run; make one with npu_runner.golden, or "
                "`oplab capture MODEL --golden`"
            )
        try:
            self.cases.sort(key=lambda case: case.params[CALL]["order"])
            self.calls = [call_of(case.params) for case in self.cases]
            self.about = self.cases[self.roots[0].order].params["about"]
            is_whole = [call.order for call in self.calls] == list(range(self.about["calls"]))
            is_whole &= len({case.source.get("run") for case in self.cases}) == 1
        except (LookupError, TypeError, ValueError, AttributeError):
            is_whole = False
        if not is_whole:
            raise ValueError(
                f"the golden run in {self.store.root} is incomplete or damaged; copy all of its "
                "cases again, or make it anew"
            )
        self._read = functools.lru_cache(_CACHED_CASES)(self.store_tensors)

    def store_tensors(self, order: int) -> Arrays:
        return self.store.read_inputs(self.cases[order])

    def tensors(self, order: int) -> Arrays:
        return self._read(order)

    def spec(self, place: Place) -> tuple[tuple[int, ...], bool] | None:
        entry = self.cases[place[0]].tensors.get(EXPECTED + place[1])
        return (entry and (tuple(entry["shape"]), "float" in entry["dtype"])) or None


def stored_cases(store: Store) -> list[Case]:
    names = (name for name in store.case_names() if name.startswith(f"{RECORDING}-"))
    return [case for case in map(store.read_case, names) if case.op == MODULE_OP]


def call_of(params: Mapping[str, Json]) -> Call:
    known = {field.name for field in dataclasses.fields(Call)}
    call = Call(**{key: x for key, x in params[CALL].items() if key in known})
    call.inputs = {name: (order, slot) for name, (order, slot) in call.inputs.items()}
    return call


def is_layer(path: str) -> bool:
    """Whether the path's only number is its last part, as in "model.layers.3"."""
    return bool(re.fullmatch(r"((?!\d+\.)[^.]+\.)*\d+", path))


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "iub"


def widened(array: np.ndarray) -> np.ndarray:
    return as_float32(array) if is_float(array) else array


def as_kept(array: np.ndarray) -> np.ndarray:
    """A copy that a store can hold, and that the port cannot overwrite."""
    is_plain = not is_float(array) or array.dtype in (BFLOAT16, np.float16)
    return np.array(array, array.dtype if is_plain else np.float32, order="C")


def sketch(gradient: np.ndarray) -> np.ndarray:
    """A parameter's gradient, with its last axis summed under a few fixed patterns of signs.

    A whole one would be as large as the weights.
    """
    gradient = as_float32(gradient)
    if gradient.ndim < 2 or gradient.shape[-1] <= SKETCH:
        return gradient.reshape(-1)
    return sketch_signs(gradient.shape[-1]) @ gradient.reshape(-1, gradient.shape[-1]).T


def mapped(tree: Any, change: Callable[[str, Any], Any], key: str = OUT) -> Any:
    """`tree` with `change(key, array)` for each array. A container in which none changed stays."""
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        return change(key, tree)
    if isinstance(tree, dict):
        items = dict(tree.items())
    elif isinstance(tree, (tuple, list)):
        items = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    else:
        return tree
    new = {name: mapped(x, change, f"{key}.{name}") for name, x in items.items()}
    if all(new[name] is x for name, x in items.items()):
        return tree
    if isinstance(tree, (tuple, list)):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    rebuilt = copy.copy(tree)
    for name, x in new.items():
        (type(tree).__setitem__ if isinstance(tree, dict) else object.__setattr__)(rebuilt, name, x)
    return rebuilt


def flatten(tree: Any, key: str = OUT) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(tree, found.setdefault, key)
    return found


def encoded(value: Any, key: str, tensors: Arrays) -> Json:
    """One of the model's arguments as JSON. Its arrays go to `tensors`."""
    if isinstance(value, np.ndarray):
        tensors[key] = value
        return {"tensor": True}
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {"dict": {name: encoded(x, f"{key}.{name}", tensors) for name, x in value.items()}}
    if isinstance(value, (tuple, list)):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [encoded(x, f"{key}.{i}", tensors) for i, x in enumerate(value)]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise ValueError(
        f"the input {key.partition('.')[2]} is a {type(value).__name__}, which a store cannot "
        "hold; give tensors and plain constants, and decode=N in place of a cache"
    )


def _decoded(value: Json, key: str, tensors: Arrays) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    if kind == "tensor":
        return tensors[key].copy()
    if kind == "dict":
        return {name: _decoded(x, f"{key}.{name}", tensors) for name, x in items.items()}
    parts = [_decoded(x, f"{key}.{i}", tensors) for i, x in enumerate(items)]
    return tuple(parts) if kind == "tuple" else parts
