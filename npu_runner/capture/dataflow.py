"""Remembers how a tensor was made, back to the matmul, softmax, sigmoid or top-k that began it.

Ops that are written out in plain PyTorch are recognised from these histories.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_runner.capture.calls import Argument, storage_of, tensors_in, version_of
from npu_runner.worker import require

PRODUCTS = ("matmul", "bmm", "mm", "baddbmm", "einsum")
GATES = ("softmax", "sigmoid", "log_sigmoid", "softplus", "sqrtsoftplus")
_COPIES = ("contiguous", "clone", "detach")
CASTS = ("to", "type", "type_as", "double", "float", "half", "bfloat16", *_COPIES)
RESHAPES = ("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
SELF = object()  # among a step's arguments, the result of the step before
_BEGINS = (*PRODUCTS, *GATES, "topk")
_ENDS = ("linear", "addmm", "conv1d", "conv2d", "embedding", "layer_norm", "rms_norm")
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("rmul", "multiply"), "mul"),
    **dict.fromkeys(("clip", "clamp_min"), "clamp"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **{"radd": "add", "subtract": "sub", "special_expit": "sigmoid", "take_along_dim": "gather"},
}
_LARGEST_EPS = 1e-6  # of a normaliser; well inside the verdict's tolerance
_LONGEST = 32  # steps; this bounds the memory that a history keeps alive


class Operand:
    """A step's other tensor. `derived` holds its steps, if it was computed from the first."""

    def __init__(self, tensor: Tensor, derived: tuple[Step, ...] = ()) -> None:
        self.derived = derived
        self._hold(tensor.detach())

    @property
    def value(self) -> Tensor:
        """What the step got, or Unsupported."""
        require(self._is_intact(), "one of its operands was overwritten or freed before it ended")
        return self._tensor

    def copy(self) -> None:
        """Its memory is about to be written."""
        if self._is_intact():
            self._hold(self._tensor.clone())

    def _is_intact(self) -> bool:
        return (version_of(self._tensor), storage_of(self._tensor)) == (self._version, self.storage)

    def _hold(self, tensor: Tensor) -> None:
        self._tensor, self._version, self.storage = tensor, version_of(tensor), storage_of(tensor)


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    args: Sequence[Argument]
    kwargs: Mapping[str, Argument]
    shape: torch.Size  # of its result, as are the next two
    dtype: torch.dtype
    device: torch.device
    before: tuple[Step, ...]
    kept: Operand | None = None  # the input of a gate or a topk
    choice: Tensor | None = None  # topk's indices, or what dropout kept

    @property
    def input(self) -> Tensor | None:
        return None if self.kept is None else self.kept.value

    @property
    def history(self) -> tuple[Step, ...]:
        return (*self.before, self)

    def argument(self, position: int, *names: str, default: Argument = None) -> Argument:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def other(self) -> Argument:
        """The second operand of a binary op, whichever side it stood on."""
        second = self.argument(1, "other")
        return self.argument(0, "input") if second is SELF else second

    def is_along_last_axis(self, position: int) -> bool:
        return self.argument(position, "dim", "axis") in (None, -1, len(self.shape) - 1)


def scalar(argument: Argument) -> float | None:
    """The number that an argument is, if it is one."""
    if isinstance(argument, Operand) and argument.value.numel() == 1 and not argument.derived:
        argument = argument.value.item()
    return float(argument) if isinstance(argument, (int, float)) else None


def is_total(divisor: object, step: Step, reduction: str) -> bool:
    """Whether it is each row's total of the step's input, with at most a tiny eps."""
    if not isinstance(divisor, Operand):
        return False
    steps = [past for past in divisor.derived if past.name not in (*CASTS, *RESHAPES, "getitem")]
    if not steps or steps[0].name != reduction or divisor.value.shape != (*step.shape[:-1], 1):
        return False
    guards = [
        scalar(past.argument(1, "other", "min")) if past.name in ("add", "clamp") else None
        for past in steps[1:]
    ]
    return all((math.inf if guard is None else guard) <= _LARGEST_EPS for guard in guards)


def op_name(function_name: str) -> str:
    """One name for an op's function, method, operator and in-place forms."""
    name = function_name.strip("_")
    return _ALIASES.get(name, name)


class Dataflow:
    def __init__(self) -> None:
        self._steps = WeakIdKeyDictionary()  # tensor -> its last step, and its version then
        self._operands: weakref.WeakSet[Operand] = weakref.WeakSet()

    def last_step(self, tensor: object) -> Step | None:
        if not isinstance(tensor, Tensor) or tensor not in self._steps:
            return None
        step, version = self._steps[tensor]
        if version != version_of(tensor):
            return Step("a write through a view", (), {}, *_like(tensor), step.history)
        return step

    def follow(
        self, function_name: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]
    ) -> Callable[[object], tuple[Step, Tensor] | None] | None:
        """Before a call that begins or extends a history: the function to give its result to."""
        name = op_name(function_name)
        if name in _ENDS or name.endswith("_like") or name.startswith("new_"):
            return None
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if name in CASTS or name in RESHAPES:
            tensors = tensors[:1]
        steps = [self.last_step(tensor) for tensor in tensors]
        if not tensors or not (any(steps) or name in _BEGINS):
            return None
        followed = [] if name in PRODUCTS else [i for i, step in enumerate(steps) if step]
        at = min(followed, key=lambda i: _rank(tensors[i], steps[i]), default=0)
        main, previous = (None, None) if name in PRODUCTS else (tensors[at], steps[at])

        def kept(tensor: Tensor, derived: tuple[Step, ...] = ()) -> Operand:
            self._operands.add(operand := Operand(tensor, derived))
            return operand

        def described(value: Argument) -> Argument:
            if isinstance(value, (list, tuple)) and any(True for _ in tensors_in(value)):
                return [described(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            if value is main:
                return SELF
            steps = step.history if (step := self.last_step(value)) else ()
            derived = steps[steps.index(previous) + 1 :] if previous in steps else ()
            return kept(value, derived)

        given = kept(tensors[at]) if name in (*GATES, "topk") else None
        root_of = previous if name == "sqrt" else None
        if root_of and root_of.name == "softplus" and root_of.argument(1, "beta", default=1) == 1:
            name, given = "sqrtsoftplus", root_of.kept  # one gate, of the softplus's input
        call = name, [*map(described, args)], {key: described(x) for key, x in kwargs.items()}
        before = previous.history if previous and len(previous.before) < _LONGEST else ()

        def note(result: object) -> tuple[Step, Tensor] | None:
            results = result if isinstance(result, tuple) and result else (result,)
            value = tensors[0] if name == "setitem" else results[0]  # that returns nothing
            if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_nested:
                return None
            if not before and name not in _BEGINS:
                self.forget(value)
                return None
            choice = results[1] if name == "topk" else None
            if name == "dropout" and kwargs.get("training", call[1][-1]):
                choice = value != 0
            step = Step(*call, *_like(value), before, given, choice)
            self._steps[value] = step, version_of(value)
            return step, value

        return note

    def protect(self, written: Sequence[Tensor]) -> None:
        """Copies the operands that lie in memory which the program is about to write."""
        if storages := {storage_of(tensor) for tensor in written}:
            for operand in [x for x in self._operands if x.storage in storages]:
                operand.copy()

    def forget(self, tensor: Tensor) -> None:
        self._steps.pop(tensor, None)


def _rank(tensor: Tensor, step: Step | None) -> tuple[int, bool, int]:
    """Which operand's history goes on: that of scores, not of the bias that is added to them."""
    steps = step.history if step else ()
    return -tensor.numel(), steps[0].name not in PRODUCTS, len(steps)


def _like(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
