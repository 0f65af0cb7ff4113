"""Runs the golden model again in narrower dtypes, to measure what honest rounding does."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from npu_runner.core.tensors import Arrays
from npu_runner.signoff import rounding, weights
from npu_runner.signoff.cases import EXPECTED, ROUNDED, ROUNDING, Call, Place, is_float, widened
from npu_runner.signoff.choices import Choice
from npu_runner.signoff.free import FreeRun
from npu_runner.signoff.recording import Recording
from npu_runner.signoff.rounding import FREE, LAYER, LOOSE, OWN, TRIALS, UNITS
from npu_runner.signoff.walk import Walk, placed
from npu_runner.store import Json
from npu_runner.worker import one_line

_KINKED = {"relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip"}
_QUERY_BLOCK = 256
_MOST_SAVED_SCORES = 2**22  # of a head, for the backward pass


@dataclasses.dataclass(frozen=True)
class Plan:
    dtype: str
    reach: str
    counts_as: tuple[str, ...]  # rows of `TRIALS`
    # It shakes the values that it is given, so that they round otherwise, and writes attention
    # out, so that the scores are rounded too.
    is_rough: bool = False
    # As `model.to(dtype)` does. That moves a rotary embedding's late positions so far that an
    # allowance for it would hide any fault, so such results are kept as a second golden value.
    rounds_buffers: bool = False


def measure(golden: Recording, model: nn.Module, dtype: torch.dtype) -> None:
    """Adds `rounding.SLOT` for each value, and the free runs' figures. `dtype` is the run's own."""
    has_choices = any(call.choices for call in golden.calls)
    plans = [
        Plan("bfloat16", OWN, ("bfloat16",), rounds_buffers=True),
        *(Plan(x, OWN, (x,), is_rough=True, rounds_buffers=x == "float16") for x in UNITS),
        Plan("bfloat16", LAYER, (LAYER,), is_rough=True),
        *[Plan("bfloat16", FREE, (FREE,), is_rough=True)] * has_choices,
        Plan("bfloat16", LOOSE, (LOOSE,) if has_choices else (LOOSE, FREE)),
        Plan("float16", LOOSE, ()),
    ]
    measured: dict[Place, np.ndarray] = {}
    golden.about["free"] = {}
    for plan in plans:
        if plan.dtype == "float32" and dtype.itemsize < 4:
            continue
        trial = _run(golden, model, dtype, plan)
        if plan.reach == LOOSE and not trial.is_imitated:
            golden.about["free"][plan.dtype] = trial.figures
        for place, found in trial.errors.items():
            every = measured.setdefault(place, np.zeros((len(TRIALS), *found.shape), np.float32))
            for row in map(TRIALS.index, plan.counts_as):
                np.maximum(every[row], found, out=every[row])
    _pool(golden, measured)


def _pool(golden: Recording, measured: dict[Place, np.ndarray]) -> None:
    alike = collections.defaultdict(list)
    for call in golden.calls:
        tensors = golden.tensors(call.order)
        values = {x.removeprefix(EXPECTED): y for x, y in tensors.items() if x.startswith(EXPECTED)}
        values |= {x["slot"]: Choice(x["slot"], tensors).at_cut() for x in call.choices}
        for slot, value in ((slot, x) for slot, x in values.items() if is_float(x)):
            empty = np.zeros((len(TRIALS), 2, len(rounding.as_rows(value))), np.float32)
            own = tensors[ROUNDING + slot] = measured.get((call.order, slot), empty)
            padding = golden.padding(call.step, value.shape)
            if padding is not None and not slot.startswith("grad(self."):
                own[..., padding] = np.nan
            alike[call.path, slot].append((own, value))
    for (_, slot), pairs in alike.items():
        rounding.pool([x for x, _ in pairs], [x for _, x in pairs], slot.startswith("grad("))


def _run(golden: Recording, model: nn.Module, own: torch.dtype, plan: Plan) -> Trial:
    """Where the model does not run in a dtype, its weights are rounded and its values shaken."""
    dtype = getattr(torch, plan.dtype)
    # `model.to(dtype)` rounds every buffer, and is an honest port too.
    ways = [(dtype, plan.rounds_buffers, False), (dtype, True, True), (own, False, True)]
    ways = ways[:1] * plan.is_rough + ways  # the first also narrows a linear layer in float32
    for way, (runs_in, all_buffers, at_once) in enumerate(ways):
        narrows = plan.is_rough and not way
        trial = Trial(golden, plan, is_imitated=runs_in != dtype)
        given = placed(golden.steps(), model, runs_in)
        learns = golden.has_gradients and bool(plan.counts_as)
        options = {"learns": learns, "all_buffers": all_buffers, "at_once": at_once}
        try:
            with weights.swapped(model, dtype, runs_in, **options) as leaves:
                _TrialWalk(model, trial, narrows).run(given, leaves if learns else None)
            break
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if way + 1 == len(ways) or "out of memory" in str(error):
                raise
            reason = one_line(error)
    if trial.is_imitated and plan.reach == OWN and plan.is_rough:
        warnings.warn(
            f"the model does not run in {plan.dtype}, so that rounding is imitated: {reason}",
            stacklevel=2,
        )
    return trial


class Trial(FreeRun):
    def __init__(self, golden: Recording, plan: Plan, is_imitated: bool) -> None:
        super().__init__(golden)
        self.plan, self.is_imitated = plan, is_imitated
        self.errors: dict[Place, np.ndarray] = {}
        self._shake = UNITS[plan.dtype] * (2.0 if is_imitated else 0.5 * plan.is_rough)
        self._random = np.random.default_rng(TRIALS.index((*plan.counts_as, LOOSE)[0]))
        self._factors = np.zeros(0, np.float32)

    def forces(self, call: Call, is_result: bool) -> bool:
        reach = self.plan.reach
        return reach == OWN or (reach == LAYER and is_result and call.is_layer)

    def inputs(
        self, call: Call, values: Arrays, origins: Mapping[str, Place] | None = None
    ) -> Arrays | None:
        # A value that is only handed on is measured where it was made.
        made = {x for x, place in call.inputs.items() if place == (call.parent, call.passed(x))}
        if self.plan.reach != OWN or not self.plan.counts_as:
            handed = call.inputs.keys() - made if self.plan.counts_as else call.inputs.keys()
            origins = {name: call.inputs[name] for name in handed}
        return super().inputs(call, values, origins)

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        forced = super().outputs(call, values)
        if not self.is_imitated:
            return forced
        return {key: self.replacement(widened(x)) for key, x in values.items()} | forced

    def see(self, place: Place, got: np.ndarray, blamed: Call, name: str) -> None:
        if self.plan.reach == LOOSE:
            super().see(place, got, blamed, name)
        expected = self.golden.value(*place)
        if self.plan.counts_as and is_float(got) and got.size == expected.size:
            got = widened(got).reshape(expected.shape)
            is_rounded = blamed.is_table and self.plan.rounds_buffers and not self.is_imitated
            if is_rounded and name in blamed.outputs:
                self.golden.tensors(place[0])[f"{ROUNDED}{self.plan.dtype}.{name}"] = got.copy()
            else:
                self.errors.setdefault(place, rounding.errors(got, expected))

    def replacement(self, value: np.ndarray) -> np.ndarray:
        if not (self._shake and is_float(value)):
            return value
        if len(self._factors) < value.size + 4096:
            uniform = self._random.random(value.size + 8192, np.float32)
            self._factors = 1 + np.float32(self._shake) * (2 * uniform - 1)
        start = self._random.integers(len(self._factors) - value.size)
        with np.errstate(over="ignore"):
            return np.asarray(value * self._factors[start:][: value.size].reshape(value.shape))

    def settle(
        self, owner: Call, about: Json, scores: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        choice = self.choice(owner, about)
        if self.plan.reach == LOOSE:
            return indices
        place = owner.order, about["slot"]
        self.errors[place] = rounding.errors(choice.at_cut(scores), choice.at_cut())
        return choice.indices


class _TrialWalk(Walk):
    def __init__(self, model: nn.Module, trial: Trial, narrows: bool) -> None:
        super().__init__(model, trial)
        self._narrow = getattr(torch, trial.plan.dtype) if narrows else None
        self._is_rough, self._unit = trial.plan.is_rough, UNITS[trial.plan.dtype]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.nn.functional.scaled_dot_product_attention and self._is_rough:
            if not (args[0].requires_grad and args[0].shape[-2] ** 2 > _MOST_SAVED_SCORES):
                return _written_out(self._unit, *args, **(kwargs or {}))
        elif name.removesuffix("_") in _KINKED and self._may_cross_kink(args):
            return _across_kinks(
                self._unit, args[0], lambda x: func(x, *args[1:], **(kwargs or {}))
            )
        elif name == "softmax" and self._is_rough and args[0].ndim > 3:
            return _as_if_fused(self._unit, args[0], lambda x: func(x, *args[1:], **(kwargs or {})))
        elif func is torch.nn.functional.linear and self._narrow and args[0].dtype.itemsize == 4:
            return func(*args, **(kwargs or {})).to(self._narrow)  # as autocast does to a router
        elif func is torch.nn.functional.linear and not kwargs and _is_slow(args[1]):
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        return super().__torch_function__(func, types, args, kwargs)

    def _may_cross_kink(self, args: Sequence[Any]) -> bool:
        """A golden value, however it is rounded, stays on its side of 0."""
        return self._is_rough and bool(args) and args[0].requires_grad and not self.origin(args[0])


def _across_kinks(unit: float, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Its gradient is the other side's for every element that rounding could carry over a kink.

    A trial alone would often meet none of them, and a port might.
    """
    step = 2 * unit * x.detach().float().square().mean().sqrt().to(x.dtype)
    if not step.isfinite():
        return function(x)
    plain = function(copy := x.clone())
    crossed = function(x + step) + function(x - step) - plain
    result = plain.detach() + (crossed - crossed.detach())
    return x.copy_(result) if plain is copy else result


def _is_slow(weight: Tensor) -> bool:
    """Most CPUs have no float16 matmul. It sums in float32 anyway."""
    return weight.dtype == torch.float16 and weight.is_cpu


def _as_if_fused(unit: float, scores: Tensor, softmax: Callable[[Tensor], Tensor]) -> Tensor:
    """A fused backward pass takes Δ from the rounded output, so dS = P (dP - Δ) does not cancel."""
    if not scores.requires_grad:
        return softmax(scores)
    probs, errors = softmax(scores := scores.view_as(scores)), []
    weights = probs.detach().float()

    def note(gradient: Tensor) -> None:
        size = (weights * gradient.float() ** 2).sum(-1, keepdim=True).sqrt()
        errors.append(weights * size * unit * (2 * torch.rand(size.shape) - 1).sign().to(size))

    probs.register_hook(note)
    scores.register_hook(lambda gradient: gradient + errors.pop().to(gradient))
    return probs


def _written_out(
    unit: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention whose scores and weights are rounded to its dtype, a block of queries at a time."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    dtype, parts = query.dtype, []
    key, value = key.float().transpose(-1, -2), value.float()
    for start in range(0, query.shape[-2], _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        scores = (query[..., rows, :].float() @ key).to(dtype)
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        mask = attn_mask
        if is_causal:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(start)
        elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
            mask = mask[..., rows, :]
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -torch.inf)
        elif mask is not None:
            scores = scores + mask.to(dtype)
        is_empty = scores.amax(-1, keepdim=True) == -torch.inf
        probs = _as_if_fused(unit, scores.masked_fill(is_empty, 0).float(), lambda x: x.softmax(-1))
        parts.append((probs.masked_fill(is_empty, 0).to(dtype).float() @ value).to(dtype))
    return torch.cat(parts, -2)
