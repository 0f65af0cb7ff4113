"""A router that is written out (gate, bias, groups, top-k, normalise, scale) as a case.

Each option is read from the ops that ran, and none is fitted to the outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.dataflow import (
    CASTS,
    GATES,
    RESHAPES,
    SELF,
    Operand,
    Step,
    is_total,
    scalar,
)
from npu_runner.capture.recorder import Follower, Site
from npu_runner.ops.router import NORM_TYPES
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import Unsupported, require

_MOST_EXPERTS = 8192  # a wider top-k samples a vocabulary
_PLAIN = (*CASTS, *RESHAPES)


class _Weights(NamedTuple):
    """What a tensor that follows from the choice holds."""

    scoring: str  # the gate that they have passed; empty for the chosen logits
    renormalize: bool = False
    route_scale: float = 1.0
    scattered: bool = False  # it has a column for every expert
    rounded: bool = False  # to less than the logits' precision, by which weights are judged


class RouterFollower(Follower):
    """Nothing marks a router's last op, so it is stored once the model has moved on."""

    _router: EagerRouter | None = None
    _groups: Step | None = None
    _site: Site

    def see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        if step.name != "topk":
            if self._router:
                self._router.see(step, value)
            return
        if self._router and self._router.topk in step.before:
            self._router = None  # that one scored the groups
        self.flush()
        if _chooses_groups(step):
            self._groups = step
            return
        steps = (*step.history, *(self._groups.history if self._groups else ()))
        chose = (x for x in steps if x.name in (*GATES, "topk"))
        self._site = self.recorder.site("router", "topk", chose)
        self._router, self._groups = EagerRouter(step, value, self._groups), None

    def flush(self) -> None:
        router, self._router = self._router, None
        if router and router.is_router:
            self.recorder.keep(self._site, router.topk.device, router.read)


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
        self._chosen = self._chosen_logits()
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
        if self._chosen is None:
            return
        state = self._states.get(step.before[-1]) if step.before else None
        if step.name == "gather" and (gate := self._gathered_gate(step)):
            self._hold(step, _Weights(gate.name), value)
        elif step.name in GATES and not state and _same(step.input, self._chosen):
            state = _Weights("")
        if state:
            if after := self._after(state, step):
                self._hold(step, after, value)
            elif step.name in ("mul", "div") and step.shape == step.before[-1].shape:
                self._left_out = f"the model's last {step.name} of the weights is not in the case"

    def read(self) -> Recorded:
        if self._logits is None or self._chosen is None:
            raise Unsupported(f"its top-k is not along an axis of up to {_MOST_EXPERTS} experts")
        columns, k = self._logits.shape[-1], self._indices.shape[-1]
        require(self.topk.argument(3, "largest", default=True), "it takes the lowest scores")
        if self._gate and self._gate.name == "softmax":
            require(self._gate.is_along_last_axis(1), "its softmax is not over the experts")
        case: Values = {"logits": to_numpy(self._logits.reshape(-1, columns)), "k": k}
        case["n_shared"] = self._chosen.shape[-1] - k or None
        for step in self._selection:
            case |= self._option(step, case)
        if self._last is None:
            require(self._gate, "it ranks by something other than a softmax or sigmoid gate")
            raise Unsupported("its weights are not the gates of the experts that it chose")
        state, weights = self._last
        require(state.scoring in NORM_TYPES, f"its gate is a {state.scoring}")
        if case.keys() & {"bias", "n_groups"} and self._gate:
            require(state.scoring == self._gate.name, "it chooses and weighs by different gates")
        weights = to_numpy(weights.reshape(len(case["logits"]), -1))
        if weights.shape[1] == k and case["n_shared"]:  # its last columns take no part
            require(state.scoring != "softmax", "its softmax covers experts that it never chooses")
            case.update(logits=case["logits"][:, : -case["n_shared"]], n_shared=None)
        require(state.scoring != "softmax" or not case["n_shared"], "it has shared softmax experts")
        case.update(
            scoring=state.scoring, renormalize=state.renormalize, route_scale=state.route_scale
        )
        indices = to_numpy(self._indices.reshape(-1, k)).astype(np.int32)
        outputs = {"routed_weights": weights[:, :k], "shared_weights": weights[:, k:]}
        notes: tuple[str, ...] = (self._left_out,) if self._left_out else ()
        if self._gate and self._gate.dtype.itemsize == 2:
            notes += (f"the model computes its gates in {self._gate.dtype}; try --dtype float32",)
        unordered = not self.topk.argument(4, "sorted", default=True)
        return Recorded("router", case, outputs | {"indices": indices}, notes, unordered)

    def _chosen_logits(self) -> Tensor | None:
        """Those of each token's experts, then of the last columns, which the top-k did not see."""
        scores, logits = self.topk.input, self._logits
        if scores is None or logits is None or not scores.ndim * logits.ndim:
            return None
        experts, logits = scores.shape[-1], logits.reshape(-1, logits.shape[-1])
        if not self.topk.is_along_last_axis(2) or scores.numel() != len(logits) * experts:
            return None
        routed = logits.gather(1, self._indices.reshape(-1, self._indices.shape[-1]))
        return torch.cat([routed, logits[:, experts:]], 1)

    def _option(self, step: Step, case: Values) -> Values:
        """What a step between the gate and the top-k adds to the case."""
        experts, other = step.shape[-1], step.other()
        if step.name in _PLAIN or _takes_first_columns(step):
            return {}
        if step.name == "add" and isinstance(other, Operand) and "bias" not in case:
            require(other.value.numel() == experts, "its bias is not one number for each expert")
            return {"bias": to_numpy(other.value.float().flatten())}
        if step.name in ("masked_fill", "where", "mul") and self._groups is not None:
            return self._group_options(self._groups)
        raise Unsupported(f"its scores pass through {step.name}, which no case can express")

    def _group_options(self, groups: Step) -> Values:
        assert (
            groups.input is not None and groups.choice is not None and self.topk.input is not None
        )
        count, chosen = groups.input.shape[-1], groups.choice.reshape(-1, groups.shape[-1])
        if chosen.shape[1] == count:
            return {}
        best = [step.shape[-1] for step in groups.before if step.name == "topk"]
        names = {step.name for step in groups.before}
        by_best = best == [1] or (not best and "sum" not in names)
        require(
            by_best or best == [2], "its groups score neither their best one nor their best two"
        )
        used = self._indices.reshape(len(chosen), -1, 1) // (self.topk.input.shape[-1] // count)
        inside = (used == chosen[:, None]).any(-1).all()
        require(inside, "it gives barred experts a score of 0, and chose one of them")
        score = "max" if by_best else None
        return {"n_groups": count, "top_groups": chosen.shape[1], "group_score": score}

    def _gathered_gate(self, step: Step) -> Step | None:
        """The gate of all the logits, if this `gather` takes the chosen experts' values of it."""
        made = [past for past in step.before if past.name not in _PLAIN]
        gate = made[-1] if made and made[-1].name in GATES else None
        if gate is None or not (gate.name != "softmax" or gate.is_along_last_axis(1)):
            return None
        takes_the_choice = _same(_operands(step)[0].value, self._indices)
        return gate if takes_the_choice and _same(gate.input, self._logits) else None

    def _after(self, state: _Weights, step: Step) -> _Weights | None:
        name, other = step.name, step.other()
        is_left = step.argument(0, "input") is SELF
        if name in CASTS or (name in RESHAPES and not state.scattered):
            return state
        if not state.scoring:
            if name == "scatter" and not is_left:
                target, index = (operand.value for operand in _operands(step))
                hides = _same(index, self._indices) and bool(target.isneginf().all())
                return state._replace(scattered=True) if hides else None
            whole = state.scattered or step.shape[-1:] == self._indices.shape[-1:]
            if name in GATES and (name != "softmax" or (whole and step.is_along_last_axis(1))):
                return state._replace(scoring=name, renormalize=name == "softmax")
            return None
        if (state.scoring, name) == ("softplus", "sqrtsoftplus"):
            return state._replace(scoring=name)
        if state.scoring == "log_sigmoid":
            if name == "sub" and is_left and is_total(other, step, "logsumexp"):
                return state._replace(renormalize=True)
            if name == "softmax" and step.is_along_last_axis(1):
                return state._replace(scoring="sigmoid", renormalize=True)
            return state._replace(scoring="sigmoid") if name == "exp" else None
        if name == "div" and is_left and is_total(other, step, "sum"):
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
        if state.scoring in ("", "log_sigmoid"):
            return
        if state.rounded and self._last:
            if state.route_scale != self._last[0].route_scale:
                self._left_out = "the model scales the weights after rounding; the case does not"
            return
        value = value.detach()
        self._last = state, value.gather(-1, self._indices) if state.scattered else value.clone()


def _chooses_groups(topk: Step) -> bool:
    """Whether this top-k ranks groups of experts, by a reduction of their gates."""
    names = [step.name for step in topk.before]
    gates = [i for i, name in enumerate(names) if name in GATES]
    return bool(gates) and not {"sum", "max", "amax"}.isdisjoint(names[gates[-1] :])


def _operands(step: Step) -> Sequence[Operand]:
    return [x for x in (*step.args, *step.kwargs.values()) if isinstance(x, Operand)]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """In their values, whatever their shapes and dtypes."""
    if a is None or b is None or a.numel() != b.numel():
        return False
    return bool((a.flatten() == b.flatten()).all())


def _takes_first_columns(step: Step) -> bool:
    index = step.args[1] if step.name == "getitem" else None
    last = index[-1] if isinstance(index, tuple) else None
    same_rows = step.shape[:-1] == step.before[-1].shape[:-1]
    return same_rows and isinstance(last, slice) and not last.start and last.step is None
