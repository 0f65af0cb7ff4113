"""A router that is written out (gate, bias, groups, top-k, normalise, scale) as a case.

Each option is read from the ops that ran, and none is fitted to the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_runner.ascend.repack import require
from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.dataflow import CASTS, GATES, RESHAPES, SELF, Operand, Step, scalar
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import Unsupported

NAME = "topk"
_MOST_EXPERTS = 8192  # a wider top-k samples a vocabulary
_LARGEST_EPS = 1e-6  # of a normaliser; well inside the verdict's tolerance
_PLAIN = (*CASTS, *RESHAPES)


class _Weights(NamedTuple):
    """What a tensor that follows from the choice holds."""

    scoring: str  # empty for the chosen logits
    renormalize: bool = False
    route_scale: float = 1.0
    scattered: bool = False  # it has a column for every expert
    rounded: bool = False  # to less than the logits' precision, by which weights are judged


class EagerRouter:
    """Begins at a `topk`, and follows its weights until `read` is called."""

    def __init__(self, topk: Step, values: Tensor, groups: Step | None) -> None:
        assert topk.input is not None and topk.choice is not None
        self.topk, self._groups, self._indices = topk, groups, topk.choice.clone()
        gates = [step for step in topk.before if step.name in GATES]
        self._gate = gates[-1] if gates else None
        self._selection = topk.before[topk.before.index(gates[-1]) + 1 :] if gates else ()
        logits = gates[-1].input if gates else topk.input
        assert logits is not None
        self._logits = logits.clone() if logits.shape[-1:] <= (_MOST_EXPERTS,) else None
        self._states: dict[Step, _Weights] = {}
        self._last: tuple[_Weights, Tensor] | None = None
        self._left_out = ""
        if not any(step.name == "add" for step in self._selection):
            self._hold(topk, _Weights(self._gate.name if self._gate else ""), values)

    @property
    def is_router(self) -> bool:
        """A top-k with no softmax or sigmoid on either side is some other choice."""
        return self._logits is not None and bool(self._gate or self._last)

    def see(self, step: Step, value: Tensor) -> None:
        if self._logits is None or not step.before:
            return
        if step.name == "gather" and self._gathers_the_choice(step):
            assert self._gate is not None
            self._hold(step, _Weights(self._gate.name), value)
        elif state := self._states.get(step.before[-1]):
            if after := self._after(state, step):
                self._hold(step, after, value)
            elif step.name in ("mul", "div") and step.shape == step.before[-1].shape:
                self._left_out = f"the model's last {step.name} of the weights is not in the case"

    def read(self) -> Recorded:
        assert self._logits is not None and self.topk.input is not None
        experts, k = self._logits.shape[-1], self._indices.shape[-1]
        along_experts = self.topk.is_along_last_axis(2) and self.topk.input.shape[-1] == experts
        require(along_experts, "its top-k is not along the experts' axis")
        require(self.topk.argument(3, "largest", default=True), "it takes the lowest scores")
        if self._gate and self._gate.name == "softmax":
            require(self._gate.is_along_last_axis(1), "its softmax is not over the experts")
        case: Values = {"logits": to_numpy(self._logits.reshape(-1, experts)), "k": k}
        for step in self._selection:
            case |= self._option(step, case)
        if self._last is None:
            raise Unsupported("its weights are not the gates of the experts that it chose")
        state, weights = self._last
        case.update(
            scoring=state.scoring, renormalize=state.renormalize, route_scale=state.route_scale
        )
        routed = to_numpy(weights.reshape(-1, k))
        indices = to_numpy(self._indices.reshape(-1, k)).astype(np.int32)
        outputs = {"routed_weights": routed, "indices": indices, "shared_weights": routed[:, :0]}
        notes = (self._left_out,) if self._left_out else ()
        unordered = not self.topk.argument(4, "sorted", default=True)
        return Recorded(case, outputs, notes, "router", unordered)

    def _option(self, step: Step, case: Values) -> Values:
        """What a step between the gate and the top-k adds to the case."""
        experts, other = case["logits"].shape[1], step.other()
        if step.name in _PLAIN:
            return {}
        if step.name == "add" and isinstance(other, Operand) and "bias" not in case:
            require(other.value.numel() == experts, "its bias is not one number for each expert")
            return {"bias": to_numpy(other.value.float().flatten())}
        if step.name in ("masked_fill", "where", "mul") and self._groups is not None:
            return self._group_options(self._groups)
        raise Unsupported(f"its scores pass through {step.name}, which no case can express")

    def _group_options(self, groups: Step) -> Values:
        assert groups.input is not None and groups.choice is not None and self._logits is not None
        count, chosen = groups.input.shape[-1], groups.choice.reshape(-1, groups.shape[-1])
        if chosen.shape[1] == count:
            return {}
        best = [step.shape[-1] for step in groups.before if step.name == "topk"]
        require(best == [2], "its groups score their best one, not two")
        used = self._indices.reshape(len(chosen), -1, 1) // (self._logits.shape[-1] // count)
        inside = (used == chosen[:, None]).any(-1).all()
        require(inside, "it gives barred experts a score of 0, and chose one of them")
        return {"n_groups": count, "top_groups": chosen.shape[1]}

    def _gathers_the_choice(self, step: Step) -> bool:
        if self._gate not in step.before:
            return False
        since = step.before[step.before.index(self._gate) + 1 :]
        index = _operands(step)[0].value
        return all(past.name in _PLAIN for past in since) and self._is_the_choice(index)

    def _is_the_choice(self, index: Tensor) -> bool:
        same_size = index.numel() == self._indices.numel()
        return same_size and torch.equal(index.flatten().long(), self._indices.flatten())

    def _after(self, state: _Weights, step: Step) -> _Weights | None:
        name, other = step.name, step.other()
        is_left, k = step.argument(0, "input") is SELF, self._indices.shape[-1]
        if name in CASTS or (name in RESHAPES and not state.scattered):
            return state
        if not state.scoring:
            if name == "scatter" and not is_left:
                target, index = (operand.value for operand in _operands(step))
                hides = self._is_the_choice(index) and bool(target.isneginf().all())
                return state._replace(scattered=True) if hides else None
            whole = state.scattered or step.shape[-1:] == (k,)
            if name == "sigmoid" or (name == "softmax" and whole and step.is_along_last_axis(1)):
                return state._replace(scoring=name, renormalize=name == "softmax")
            return None
        if name == "div" and is_left and isinstance(other, Operand) and _is_total(other, step):
            return state._replace(renormalize=True, route_scale=1.0)
        if (name == "mul" or (name == "div" and is_left)) and (factor := scalar(other)):
            scale = state.route_scale * (factor if name == "mul" else 1 / factor)
            return state._replace(route_scale=scale)
        return None

    def _hold(self, step: Step, state: _Weights, value: Tensor) -> None:
        if self._logits is None:
            return
        narrowed = torch.finfo(value.dtype).eps > torch.finfo(self._logits.dtype).eps
        state = self._states[step] = state._replace(rounded=state.rounded or narrowed)
        if not state.scoring:
            return
        if state.rounded and self._last:
            if state.route_scale != self._last[0].route_scale:
                self._left_out = "the model scales the weights after rounding; the case does not"
            return
        value = value.detach()
        self._last = state, value.gather(-1, self._indices) if state.scattered else value.clone()


def chooses_groups(topk: Step) -> bool:
    """Whether this top-k ranks groups of experts, by a reduction of their gates."""
    names = [step.name for step in topk.before]
    gates = [i for i, name in enumerate(names) if name in GATES]
    return bool(gates) and not {"sum", "max", "amax"}.isdisjoint(names[gates[-1] :])


def _operands(step: Step) -> Sequence[Operand]:
    return [x for x in (*step.args, *step.kwargs.values()) if isinstance(x, Operand)]


def _is_total(divisor: Operand, step: Step) -> bool:
    """Whether it is each token's sum of weights, with at most a tiny guard against zero."""
    steps = [past for past in divisor.derived if past.name not in (*_PLAIN, "getitem")]
    if not steps or steps[0].name != "sum" or divisor.value.shape != (*step.shape[:-1], 1):
        return False
    guards = [
        scalar(past.argument(1, "other", "min")) if past.name in ("add", "clamp") else None
        for past in steps[1:]
    ]
    return all((math.inf if guard is None else guard) <= _LARGEST_EPS for guard in guards)
