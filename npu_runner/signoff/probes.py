"""Measures how much each module's values depend on what it reads, by running it without that.

A *probe* zeroes a submodule's result or a part of the cache, moves a parameter, or changes the
rotary base. Where that moves a value by little, the case keeps the change as a direction. The judge
looks along it, and so sees an error that is smaller than rounding's; or it calls the pass blind.

Each layer's result is replaced by the golden one, so one run holds a probe for every layer.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from npu_runner.capture.calls import tensors_in
from npu_runner.capture.steps import CACHES
from npu_runner.core.tensors import Arrays
from npu_runner.signoff import rounding, weights
from npu_runner.signoff.cases import (
    EXPECTED,
    PROBE,
    ROTARY_BASE,
    ROUNDING,
    Call,
    Place,
    is_float,
    widened,
)
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.recording import Recording
from npu_runner.signoff.walk import Walk, as_array, like, placed
from npu_runner.store import Json
from npu_runner.worker import one_line

_WEAK = 25.0  # honest errors. Of a larger change, a tenth fails by its size alone.
_UNCHANGED = 1e-5  # relative
_MOST_RUNS = 48  # of each sort
_FIRST_PLACES = 2
# A base that is twice as large, taken from one 10% larger: late positions' angles would wrap.
_BASE, _BASE_GAIN = 1.1, float(np.log(2) / np.log(1.1))


@dataclasses.dataclass
class _Trace:
    """What a probe changed, from the call that read it up to the end of its layer."""

    name: str
    chain: list[Call]  # the reader, and the calls that hold it
    changes: dict[Place, np.ndarray] = dataclasses.field(default_factory=dict)
    changed: int = 0


def measure(golden: Recording, model: nn.Module, dtype: torch.dtype) -> None:
    """Adds each call's `probes`, and their directions."""
    found: dict[tuple[str, str], list[tuple[float, Json]]] = collections.defaultdict(list)

    def run(prober: _Prober, steps: int = 1) -> None:
        given = placed(map(golden.inputs, range(steps)), model, dtype)
        try:
            with weights.swapped(model, dtype, all_buffers=True):
                _ProbeWalk(model, prober).run(given)
        except Exception as error:  # a model may refuse the zeros
            warnings.warn(f"a probe stopped early, at {one_line(error)}", stacklevel=2)
        for trace in prober.traces.values():
            if kept := _kept(golden, trace):
                found[trace.chain[0].path, trace.name].append(kept)

    for group in _groups(golden, model):
        with contextlib.ExitStack() as undo:
            prober = _Prober(golden)
            for owner, path in group:
                if owner is None:
                    prober.zeroed.add(path)
                    continue
                holder, _, name = path.rpartition(".")
                own = model.get_submodule(holder)._parameters
                undo.enter_context(mock.patch.dict(own, {name: _moved(own[name])}))
                prober.moved[owner.path] = path
            run(prober)
    with contextlib.ExitStack() as undo:
        prober = _Prober(golden)
        for path in {call.path for call in golden.calls if call.is_table}:
            own = model.get_submodule(path)._buffers
            if rates := {k: _rebased(x) for k, x in own.items() if x is not None and _are_rates(x)}:
                undo.enter_context(mock.patch.dict(own, rates))
                prober.tables.add(path)
        if prober.tables:
            run(prober)
    for turn in range(_MOST_RUNS if golden.decode else 0):
        run(prober := _Prober(golden, turn), len(golden.roots))
        if turn + 1 >= len(prober.states):
            break
    for each in found.values():  # a fault of a module shows if it does in one of its calls
        max(each, key=lambda pair: pair[0])[1]["is_clearest"] = True


def _groups(golden: Recording, model: nn.Module) -> Iterator[list[tuple[Call | None, str]]]:
    """For each run, the submodules to zero and the parameters to move, the latter with an owner."""
    calls = golden.calls[: golden.roots[0].order + 1]
    # A result that is handed on or returned as it is, is judged there as a whole.
    handed = {place[0] for x in calls for place in x.inputs.values() if place[1] == "out"}
    handed |= {x.order for x in calls if x.choices or _is_kept_by_parent(golden, x)}
    by_layer: dict[str | None, dict[str, Call | None]] = collections.defaultdict(dict)
    for call in calls:
        if not (call.parent is None or call.is_layer or call.is_table or call.order in handed):
            by_layer[_layer_path(golden, call)][call.path] = None
    for path, x in model.named_parameters():
        holder = path.rpartition(".")[0]
        while (owner := golden.find(holder)) is None:
            holder = holder.rpartition(".")[0]
        # A leaf's weight and bias, and any matrix, change its whole result.
        is_plain = owner.start == owner.order and len(model.get_submodule(holder)._parameters) < 3
        if x.dtype in weights.FLOATS and x.squeeze().ndim < 2 and not is_plain:
            by_layer[_layer_path(golden, owner)][path] = owner
    outside = by_layer.pop(None, {})  # what they change would reach the layers
    for lists in (by_layer.values(), [outside]):
        turns = itertools.zip_longest(*(x.items() for x in lists))
        for turn in itertools.islice(turns, _MOST_RUNS):
            yield [(owner, path) for path, owner in filter(None, turn)]


def _is_kept_by_parent(golden: Recording, call: Call) -> bool:
    if call.parent is None or not call.outputs:
        return True
    own, parent = golden.value(call.order, call.outputs[0]), golden.calls[call.parent]
    held = (x for name, x in golden.held[parent].items() if name.startswith(EXPECTED))
    return any(x.size == own.size and np.array_equal(x.ravel(), own.ravel()) for x in held)


def _chain(golden: Recording, call: Call) -> list[Call]:
    if call.is_layer or call.parent is None:
        return [call]
    return [call, *_chain(golden, golden.calls[call.parent])]


def _layer_path(golden: Recording, call: Call) -> str | None:
    return _chain(golden, call)[-1].path or None


def _moved(x: Tensor) -> nn.Parameter:
    """By ±1 and not to 0: a parameter that is 0 already hides nothing of the input."""
    signs = 1 - torch.arange(x.numel(), device=x.device).view(x.shape) % 2 * 2
    return nn.Parameter(x.detach() + signs)


def _are_rates(x: Tensor) -> bool:
    return x.dtype in weights.FLOATS and x.ndim == 1 and bool((x.diff() <= 0).all() and x[0] > 0)


def _rebased(rates: Tensor) -> Tensor:
    return rates.float() * _BASE ** -(torch.arange(len(rates), device=rates.device) / len(rates))


def _kept(golden: Recording, trace: _Trace) -> tuple[float, Json] | None:
    """Stores a weak probe. Returns its size at the first place, in honest errors, and its entry."""
    # What goes into a selection is held to near-ties, not to a size.
    if not trace.changes or any(call.choices for call in trace.chain[:-1] or trace.chain):
        return None
    reader, sizes, places = trace.chain[0], [], []
    for (order, slot), change in trace.changes.items():
        tensors, key = golden.tensors(order), None
        usual = rounding.honest(tensors[ROUNDING + slot], "bfloat16", rounding.LAYER)[1]
        sizes.append((direction := rounding.Direction(change, usual)).size)
        if sizes[-1] < _WEAK:
            key = f"{PROBE}{reader.order}.{len(reader.probes)}.{slot}"
            tensors[key] = as_array(torch.from_numpy(change).bfloat16())
        places.append([order, slot, key])
    entry = {"name": trace.name, "places": places, "is_clearest": False}
    entry["is_faint"] = not direction.is_visible
    reader.probes += [entry] * (min(sizes) < _WEAK)
    return sizes[0], entry


class _Prober(Observer):
    """`turn` numbers the kind of the cache's tensors that each decode step finds zeroed."""

    golden: Recording

    def __init__(self, golden: Recording, turn: int | None = None) -> None:
        super().__init__(golden)
        self.zeroed: set[str] = set()
        self.moved: dict[str, str] = {}  # a parameter's path, by its owner's
        self.tables: set[str] = set()
        self.turn, self.states = turn, list[str]()
        self.traces: dict[Call, _Trace] = {}  # by layer, or by root for what is outside them
        self._closed: set[Call] = set()

    def start(self, name: str, reader: Call) -> None:
        chain = _chain(self.golden, reader)
        self.traces.setdefault(chain[-1], _Trace(name, chain))

    def trace(self, call: Call) -> _Trace | None:
        top = _chain(self.golden, call)[-1]
        return None if top in self._closed else self.traces.get(top)

    def begin(self, path: str, words: str = "") -> Call | None:
        call = super().begin(path, words)
        if call and call.is_layer:  # its golden result ends what began outside it
            self._closed |= self.traces.keys() & set(self.golden.roots)
        if call and path in self.moved:
            self.start(self.moved[path], call)
        return call

    def forces(self, call: Call, is_result: bool) -> bool:
        return is_result and call.is_layer

    def inputs(
        self, call: Call, values: Arrays, origins: Mapping[str, Place] | None = None
    ) -> Arrays:
        for name in values:
            if call.parent is not None and name in call.inputs:
                place, parent = call.inputs[name], self.golden.calls[call.parent]
                if place == (parent.order, call.passed(name)):
                    self.see(place, values[name], parent, place[1])
        return {}

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        forced = super().outputs(call, values)
        if call.path in self.zeroed:
            return {key: np.zeros_like(x) for key, x in values.items() if is_float(x)}
        return forced

    def see(self, place: Place, got: np.ndarray, blamed: Call, name: str) -> None:
        trace, expected = self.trace(blamed), self.golden.value(*place)
        if not (trace and is_float(got) and got.size == expected.size):
            return
        is_end = blamed in trace.chain and [name] == blamed.outputs[:1]
        if is_end or trace.changed < _FIRST_PLACES:
            got, expected = rounding.unmasked(widened(got).reshape(expected.shape), expected)
            with np.errstate(all="ignore"):
                change = np.atleast_1d(got - expected)
                is_changed = not np.linalg.norm(change) <= _UNCHANGED * np.linalg.norm(expected)
            if is_changed and not trace.changed:  # the results before it were off its way
                trace.changes.clear()
            trace.changed += is_changed
            if is_end or is_changed:
                trace.changes[place] = change * (_BASE_GAIN if self.tables else 1)
            if is_end and is_changed and not got.any():  # from here on it is that module's probe
                self._closed.add(trace.chain[-1])

    def settle(
        self, owner: Call, about: Json, scores: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        return self.choice(owner, about).indices


class _ProbeWalk(Walk):
    """A trace starts at the call that first computes with a changed tensor."""

    observer: _Prober

    def __init__(self, model: nn.Module, observer: _Prober) -> None:
        super().__init__(model, observer)
        self._changed = WeakIdKeyDictionary()

    def mark(self, tensor: Tensor, call: Call, key: str, is_replaced: bool) -> None:
        if key in call.outputs and call.path in self.observer.tables:
            self._changed[tensor] = ROTARY_BASE
        elif key in call.outputs and is_replaced and call.path in self.observer.zeroed:
            self._changed[tensor] = call.path

    def _forward(self, step: int, module: nn.Module, arguments: dict[str, Any]) -> Any:
        prober = self.observer
        if step and prober.turn is not None:
            with torch._C.DisableTorchFunction():
                held = list(_states([arguments.get(name) for name in CACHES], "", 6))
                prober.states = list(dict.fromkeys([*prober.states, *(name for name, _ in held)]))
                self._changed.clear()
                for (_, before), (name, x) in zip([("", torch.zeros(0)), *held], held):
                    # Where keys serve as values too, nothing reads their copy.
                    is_news = x.any() and not torch.equal(x, before.to(x))
                    if prober.states.index(name) == prober.turn and is_news:
                        self._changed[x.zero_()] = f"the cache's {name}"
        return super()._forward(step, module, arguments)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call, prober = self.call, self.observer
        if call is None:
            return func(*args, **(kwargs or {}))
        is_linear = func is nn.functional.linear and type(self.frames[-1].module) is nn.Linear
        read = [x for x in tensors_in([*args, *(kwargs or {}).values()]) if x in self._changed]
        if is_linear and self.frames[-1].calls and not (read or prober.trace(call)):
            known = prober.golden.value(call.order, call.outputs[0])  # most of a run's time
            if known.shape == (*args[0].shape[:-1], len(args[1])):
                return like(args[0], known)
        result = super().__torch_function__(func, types, args, kwargs)
        if read and any(True for _ in tensors_in([result])):
            prober.start(self._changed[read[0]], call)
        return result


def _states(held: object, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """A cache's tensors of floats, each under the nearest name that it has there."""
    if isinstance(held, Tensor):
        if held.dtype in weights.FLOATS and not isinstance(held, nn.Parameter):
            yield name or "tensors", held
    elif depth and not isinstance(held, (nn.Module, type)):
        parts = held if isinstance(held, (dict, list, tuple)) else getattr(held, "__dict__", {})
        for key, x in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _states(x, key if isinstance(key, str) else name, depth - 1)
