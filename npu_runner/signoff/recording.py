"""The pass of a golden run whose values are stored."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from npu_runner.core.tensors import Arrays
from npu_runner.signoff import choices
from npu_runner.signoff.cases import (
    EXPECTED,
    MASKED,
    Call,
    Calls,
    Place,
    is_float,
    sketch,
    widened,
)
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.walk import Walk
from npu_runner.signoff.weights import is_table

_KEEPS_WEIGHTS = {"to", "type", "type_as", "float", "dropout", "__getitem__", "view", "reshape"}
_KEEPS_WEIGHTS |= {"contiguous", "clone", "masked_fill"}
_MOST_EXPERTS = 1024
_FEWEST_PAIRS = 256  # a shorter axis may be a head's, and costs little
_SCORE_MODULES = (nn.Softmax, nn.Dropout, nn.Identity)


class Recording(Calls):
    """A golden run in memory. Past `limit` bytes it keeps only the shapes, and goes on counting."""

    def __init__(self, limit: int) -> None:
        self.calls, self.about, self.bytes, self.limit = [], {}, 0, limit
        self.held: dict[Call, Arrays] = {}
        self.lengths: set[int] = set()  # the sizes of the inputs' axes
        self.widths: set[int] = set()  # and of the parameters'
        self.kinds: dict[Call, str] = {}  # the class of each call's module

    def tensors(self, order: int) -> Arrays:
        return self.held[self.calls[order]]

    def spec(self, place: Place) -> tuple[tuple[int, ...], bool] | None:
        array = self.tensors(place[0]).get(EXPECTED + place[1])
        return None if array is None else (array.shape, is_float(array))

    def is_all_pairs(self, shape: Sequence[int]) -> bool:
        """Whether one axis is the tokens', and another theirs too, or that of blocks of them."""
        long = [n for n in shape if n >= _FEWEST_PAIRS]
        return any(
            a in self.lengths and b not in self.widths and abs(b * round(n / b) - n) <= n / b
            for a, b in itertools.permutations(long, 2)
            for n in self.lengths
        )

    def keep(self, call: Call, slot: str, array: np.ndarray) -> None:
        array = widened(array)
        self.bytes += array.nbytes
        fits = self.bytes <= self.limit
        kept = array.copy() if fits else np.broadcast_to(np.zeros((), array.dtype), array.shape)
        self.held[call][EXPECTED + slot] = kept


class Recorder(Observer):
    """Until a call has finished and has its order, a place names the call itself."""

    golden: Recording

    def __init__(self, golden: Recording) -> None:
        super().__init__(golden)
        self.stack: list[Call] = []
        self.places: dict[tuple[Call, str], Any] = {}
        self._parents: dict[Call, Call] = {}

    def begin(self, path: str, words: str = "") -> Call:
        self._counts[path, self.step] += 1
        call = Call(path, self.step, self._counts[path, self.step] - 1, len(self.golden.calls))
        call.words = words
        if self.stack:
            parent = self._parents[call] = self.stack[-1]
            call.label = path.removeprefix(parent.path + ".") + f"#{call.nth}" * bool(call.nth)
        self.golden.held[call] = {}
        self.stack.append(call)
        return call

    def inputs(
        self, call: Call, values: Arrays, origins: Mapping[str, Place] | None = None
    ) -> Arrays:
        for name, value in values.items():
            place: Any = (origins or {}).get(name)
            if place is None and not _is_mask(value):
                place = self._parents[call], call.passed(name)
                self.golden.keep(place[0], place[1], value)
            if place is not None:
                call.inputs[name] = self.places[call, name] = place
                call.untaken = call.untaken if is_float(value) else place[0].untaken
        return {}

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        while self.stack[-1] is not call:  # one raised, and its caller went on
            self.outputs(self.stack[-1], {})
        self.stack.pop()
        for i, (slot, value) in enumerate(values.items()):
            if not (i and _is_mask(value)):
                call.outputs.append(slot)
                self.golden.keep(call, slot, value)
                self.places[call, slot] = call, slot
        if self.golden.held[call] or call.start < len(self.golden.calls) or not self.stack:
            call.order = len(self.golden.calls)
            self.golden.calls.append(call)
        if not self.stack:
            self._number(self.golden.calls[call.start :])
        return {}

    def _number(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.parent = self._parents[call].order if call in self._parents else None
            places: Any = call.inputs.items()
            call.inputs = {name: (holder.order, slot) for name, (holder, slot) in places}

    def gradient(self, call: Call, key: str, got: np.ndarray) -> None:
        if call.order >= 0 and (key in call.outputs or key in call.inputs):
            order, slot = call.of_gradient(key)
            self.golden.keep(self.golden.calls[order], slot, got)

    def parameter(self, path: str, name: str, gradient: np.ndarray) -> None:
        """A module that is never called, as some convolutions are not, leaves it to its parent."""
        full = f"{path}.{name}".lstrip(".")
        while (owner := self.golden.find(path)) is None:
            path = path.rpartition(".")[0]
        owner.parameters.append(full)
        self.golden.keep(owner, owner.of_parameter(full), sketch(gradient))


@dataclasses.dataclass
class _Selection:
    call: Call
    after: int
    ordered: bool
    scores: np.ndarray
    chosen: np.ndarray


class RecordingWalk(Walk):
    """Leaves out attention's weights, which fused attention lacks, what else grows with the square
    of the length, and the selections whose indices nothing uses."""

    observer: Recorder

    def __init__(self, model: nn.Module, observer: Recorder, loss: Callable[[Any], Any]) -> None:
        super().__init__(model, observer)
        self._loss = loss
        self._weights = WeakIdKeyDictionary()
        self._unused = WeakIdKeyDictionary()
        self._selection = ""

    def backward(self, outputs: object) -> None:
        loss = self._loss(outputs)
        if loss is not None:
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise ValueError("the loss must be one number that depends on the model's weights")
            loss.backward()
        self.observer.golden.about["gradients"] = loss is not None

    def report_parameter(self, path: str, name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            super().report_parameter(path, name, leaf)

    def follows(self, module: nn.Module, args: Sequence[object]) -> bool:
        if not (isinstance(module, _SCORE_MODULES) and args and isinstance(args[0], Tensor)):
            return True
        return args[0].ndim < 4 if isinstance(module, nn.Softmax) else args[0] not in self._weights

    def reports(self, key: str, tensor: Tensor, is_first_result: bool) -> bool:
        self._use(tensor)
        if self.frames[1:] and self.observer.golden.is_all_pairs(tensor.shape):
            return False
        if 4 * tensor.numel() > self.observer.golden.limit:  # it could not even be copied
            self.observer.golden.bytes += 4 * tensor.numel()
            return False
        return is_first_result or tensor not in self._weights

    def has_gradient(self, call: Call, key: str, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def mark(self, tensor: Tensor, call: Call, key: str, is_replaced: bool) -> None:
        if place := self.observer.places.get((call, key)):
            self._origins[tensor] = tensor._version, place

    def _results(self, call: Call, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        module = self.frames[-1].module
        self.observer.golden.kinds[call] = type(module).__name__
        call.is_table = is_table(module)
        config = getattr(module, "config", None) if hasattr(module, "is_causal") else None
        shared = None if hasattr(config, "layer_types") else getattr(config, "sliding_window", None)
        window = getattr(module, "sliding_window", shared)
        lengths = [x.shape[1] for x in list(tensors.values())[:1] if x.ndim == 3 and not call.step]
        if lengths and isinstance(window, int) and window >= lengths[0]:
            call.blind_to.append("window-edge")
        return super()._results(call, tensors)

    def choose(self, scores: np.ndarray, chosen: np.ndarray, indices: Tensor) -> None:
        if call := self.call:
            after, ordered = len(self.observer.golden.calls), "sort" in self._selection
            self._unused[indices] = _Selection(call, after, ordered, scores.copy(), chosen.copy())

    def _use(self, tensor: object) -> None:
        if isinstance(tensor, Tensor) and (made := self._unused.pop(tensor, None)):
            slot, (rows, n) = f"choice{len(made.call.choices)}", made.scores.shape
            about = {"slot": slot, "rows": rows, "n": n, "k": made.chosen.shape[1]}
            made.call.choices.append(about | {"ordered": made.ordered, "after": made.after})
            held = self.observer.golden.held[made.call]
            held |= choices.described(slot, made.scores, made.chosen)
            if not made.ordered and n > 1 and choices.Choice(slot, held).takes_all():
                made.call.blind_to.append("taking the first k")
            is_among_keys = rows % n == 0 and (made.scores <= MASKED)[0, -1]
            if not (made.call.step or is_among_keys) and n <= _MOST_EXPERTS:
                made.call.untaken = np.setdiff1d(np.arange(n), made.chosen).tolist()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunction():
            for x in (*args, *kwargs.values()) if len(self._unused) and name != "__get__" else ():
                for part in x if isinstance(x, (tuple, list)) else (x,):
                    self._use(part)
        if name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            raise ValueError(
                "the model drops values at random, so no port can match it; call .eval()"
            )
        self._selection = name
        result = super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            if name == "multi_head_attention_forward" and result[1] is not None:
                self._weights[result[1]] = True
            elif isinstance(result, Tensor) and (
                (name == "softmax" and result.ndim > 3)
                or (name in _KEEPS_WEIGHTS and args and args[0] in self._weights)
            ):
                self._weights[result] = True
        return result


def _is_mask(value: np.ndarray) -> bool:
    return is_float(value) and bool(widened(value).min() <= MASKED)
