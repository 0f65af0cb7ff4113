"""Attention that is written out (matmul, scale, bias, mask, softmax, matmul) as a case."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_runner.capture.calls import Recorded
from npu_runner.capture.dataflow import (
    CASTS,
    PRODUCTS,
    RESHAPES,
    SELF,
    Operand,
    Step,
    is_total,
    scalar,
)
from npu_runner.capture.recorder import Follower
from npu_runner.ops.attention.recording import dense
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import Unsupported, require

NAME = "matmul, softmax, matmul"
_HIDING_FILL = -1e3  # a score that is set this low has no weight, in any dtype


class AttentionFollower(Follower):
    def see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        for place, weights in enumerate(factors):
            if weights is not None and _is_weights(weights):
                self.recorder.flow.forget(value)
                self.recorder.flush()
                read = functools.partial(_read, weights, step, place == 0, value)
                site = self.recorder.site("attention", NAME, [*weights.history, step])
                self.recorder.keep(site, value.device, read)
                return


def _is_weights(step: Step) -> bool:
    """Whether a matmul of this step's result would complete an attention."""
    if step.history[0].name not in PRODUCTS:
        return False
    names = {past.name for past in step.history}
    same_size = step.shape.numel() == step.history[0].shape.numel()
    is_normalised = "softmax" in names or {"exp", "div"} <= names
    return same_size and is_normalised and names.isdisjoint(("topk", "gather"))


def _read(weights: Step, product: Step, first: bool, out: Tensor) -> Recorded:
    """`product` gave `out`. The weights were its `first` operand, or else its second."""
    start, *steps = weights.history
    scores = _Scores(start)
    for step in steps:
        scores.apply(step)
    require(product.name != "baddbmm", "its output is added to another tensor")
    q, k = _queries_and_keys(start)
    v, out = _values_and_output(product, first, out)
    shape = _batch_and_heads(start.shape, [step.shape for step in steps], q.shape[-2])
    require(out.shape[-2] == q.shape[-2], "its weights change shape between the two matmuls")
    q, k, v, out = (x.reshape(*shape, *x.shape[-2:]) for x in (q, k, v, out))
    q, k, v = _in_one_dtype(q.to(start.dtype), k.to(start.dtype), v.to(out.dtype))

    def per_score(x: Tensor | None) -> np.ndarray | None:
        if x is None:
            return None
        return to_numpy(x.expand(weights.shape).reshape(*shape, q.shape[2], k.shape[2]))

    case = {"q": to_numpy(q), "k": to_numpy(k), "v": to_numpy(v), "layout": "BNSD"}
    case |= scores.parameters()
    visible, bias = per_score(scores.visible), per_score(scores.bias)
    case |= dense.options(visible, bias)
    if scores.sinks is not None:
        sinks = dense.compact(to_numpy(scores.sinks.reshape(*shape, -1)))
        require(sinks.size == sinks.shape[1], "it has a sink for each row, not each head")
        case["sinks"] = np.resize(sinks, shape[1])
    if scores.kept is not None:
        case["dropout_mask"] = per_score(scores.kept)
    # A row that is masked with -inf is NaN, which the verdict should see.
    padding = None if visible is None else ~visible.any(-1) & to_numpy(out.isfinite().all(-1))
    return dense.simplified(dense.recorded(case, to_numpy(out), padding))


class _Scores:
    """The scores as cap * tanh(scale * q.k) + bias, or with no cap, and what became of them."""

    def __init__(self, start: Step) -> None:
        self.scale, self.cap = 1.0, 0.0
        self.bias: Tensor | None = None
        self.visible: Tensor | None = None
        self.sinks: Tensor | None = None
        self.kept: Tensor | None = None
        self._exponentiated = False  # by a softmax that is itself written out
        self._dropout_rate, self._shape, self._normalised = 0.0, start.shape, False
        if start.name == "baddbmm":
            self.scale = float(start.kwargs.get("alpha", 1))
            if beta := start.kwargs.get("beta", 1):
                bias = start.argument(0, "input").value.to(start.dtype)  # as autocast gives it
                self._add(bias.float() * beta)

    def parameters(self) -> dict[str, float]:
        found = {"softcap": self.cap, "dropout_rate": self._dropout_rate}
        # Dividing by the cap and multiplying again must not leave 0.12500000000000003.
        scale = float(f"{self.scale * self.cap:.15g}") if self.cap else self.scale
        return {"scale": scale} | {name: value for name, value in found.items() if value}

    def apply(self, step: Step) -> None:
        if step.name in RESHAPES and step.shape[-1] == self._shape[-1] and self.sinks is None:
            self.bias, self.visible, self.kept = (
                x if x is None else x.expand(self._shape).reshape(step.shape)
                for x in (self.bias, self.visible, self.kept)
            )
        elif step.name not in CASTS:
            known = self._on_weights(step) if self._normalised else self._on_scores(step)
            what = "weights" if self._normalised else "scores"
            require(known, f"its {what} pass through {step.name}, which no case can express")
        self._shape = step.shape

    def _on_scores(self, step: Step) -> bool:
        name, other = step.name, step.other()
        is_left = step.argument(0, "input") is SELF
        if self._exponentiated:
            self._normalised = name == "div" and is_left and is_total(other, step, "sum")
            return self._normalised
        if name == "exp":
            self._exponentiated = True
            return True
        if name == "softmax":
            self._normalised = step.is_along_last_axis(1)
            return self._normalised
        if name == "sub" and is_left and isinstance(other, Operand) and other.derived:
            return other.value.shape[-1] == 1  # the row's maximum, which softmax ignores
        if self.sinks is not None:
            return False
        if name == "cat":
            parts = step.argument(0, "tensors")
            if len(parts) != 2 or parts[0] is not SELF or step.shape[-1] != self._shape[-1] + 1:
                return False
            self.sinks = parts[1].value.float()
            return True
        if step.shape != self._shape:
            return False
        if name == "mul" or (name == "div" and is_left):
            return self._multiply(scalar(other), name == "div")
        if name == "add" or (name == "sub" and is_left):
            if not isinstance(other, Operand):
                return scalar(other) is not None  # softmax ignores a constant
            self._add(other.value.float() * step.kwargs.get("alpha", 1) * (-1) ** (name == "sub"))
            return not other.derived and (is_left or "alpha" not in step.kwargs)
        if name == "tanh":
            untouched = not self.cap and self.bias is None and self.visible is None
            self.cap = 1.0
            return untouched
        if name in ("max", "maximum", "clamp"):  # keeps a sum of masks finite
            floor = scalar(step.argument(1, "other", "min"))
            return floor is not None and floor <= dense.HIDING and step.argument(2, "max") is None
        if (fill := _fill(step)) and fill[1] <= _HIDING_FILL:
            self._hide(fill[0])
            return True
        return False

    def _on_weights(self, step: Step) -> bool:
        if step.name == "dropout":
            rate = step.argument(1, "p", default=0.5)
            if step.choice is not None and rate:
                require(self.kept is None and rate < 1, "it drops weights twice, or all of them")
                self.kept, self._dropout_rate = step.choice, float(rate)
            return True
        if step.name == "getitem" and self.sinks is not None:
            index = step.args[1]
            last = index[-1] if isinstance(index, tuple) else None
            drops_sink = step.shape == (*self._shape[:-1], self._shape[-1] - 1)
            return drops_sink and isinstance(last, slice) and not last.start
        if (fill := _fill(step)) and fill[1] == 0 and self.visible is not None:
            return not (fill[0] & self.visible).any()
        return False

    def _multiply(self, factor: float | None, divides: bool) -> bool:
        if factor is None or factor <= 0:
            return False
        factor = 1 / factor if divides else factor
        if self.cap:
            self.cap *= factor
        else:
            self.scale *= factor
        self.bias = None if self.bias is None else self.bias * factor
        return True

    def _add(self, added: Tensor) -> None:
        hidden = added <= dense.HIDING
        self._hide(hidden)
        added = added.masked_fill(hidden, 0)
        self.bias = added if self.bias is None else self.bias + added

    def _hide(self, hidden: Tensor) -> None:
        if hidden.any():
            self.visible = ~hidden if self.visible is None else self.visible & ~hidden


def _fill(step: Step) -> tuple[Tensor, float] | None:
    """Where the step overwrites its input with one number, and that number."""
    first, second, third = (
        step.argument(0, "condition", "input"),
        step.argument(1, "mask", "input"),
        step.argument(2, "value", "other"),
    )
    if step.name == "masked_fill" and first is SELF:
        where, value = second.value.bool(), third
    elif step.name == "where" and first is SELF:  # the method
        where, value = ~second.value, third
    elif step.name == "where":
        where, value = (~first.value, third) if second is SELF else (first.value, second)
    elif step.name == "setitem" and first is SELF:
        index = [*second] if isinstance(second, (list, tuple)) else [second]
        where, value = torch.zeros(step.shape, dtype=torch.bool, device=step.device), third
        where[tuple(x.value if isinstance(x, Operand) else x for x in index)] = True
    else:
        return None
    number = scalar(value)
    return None if number is None else (where, number)


def _factors(step: Step) -> tuple[list[Tensor], list[str], str]:
    """Any product as an einsum: its two operands, their axes and the result's."""
    if step.name == "einsum":
        equation, *given = step.args
        given = given[0] if len(given) == 1 else given
        require("->" in equation and len(given) == 2, f"its einsum {equation!r} is no plain matmul")
    else:
        at, equation = int(step.name == "baddbmm"), "...ij,...jk->...ik"
        given = [
            step.argument(at, "batch1" if at else "input"),
            step.argument(at + 1, "batch2", "mat2", "other"),
        ]
    operands = [operand.value for operand in given]
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    ranks = [*(x.ndim for x in operands), len(step.shape)]
    for i, (term, rank) in enumerate(zip(terms, ranks)):
        count = rank - len(term.replace("...", ""))
        require(count >= 0, "one of its matmuls takes a vector")
        terms[i] = term.replace("...", spare[:count][::-1])
    return operands, terms[:2], terms[2]


def _arranged(x: Tensor, axes: str, wanted: str, leading: Sequence[int]) -> Tensor:
    """`x` with the `wanted` axes, and broadcast along all but the last two."""
    if not set(axes) <= set(wanted) or len(set(axes)) < len(axes):
        raise Unsupported("its einsum is no plain matmul")
    x = x.permute([axes.index(axis) for axis in wanted if axis in axes])
    x = x[tuple(slice(None) if axis in axes else None for axis in wanted)]
    return x.expand(*leading, -1, -1)


def _queries_and_keys(start: Step) -> tuple[Tensor, Tensor]:
    operands, axes, result = _factors(start)
    if result[-1] in axes[0]:
        operands, axes = operands[::-1], axes[::-1]
    dim = "".join(axis for axis in axes[0] if axis not in result)[:1]
    rows, leading = result[:-1], start.shape[:-2]
    if rows[-1] in axes[1]:  # a decode step, with no axis for its one query
        rows, leading = rows + "_", start.shape[:-1]
    q = _arranged(operands[0], axes[0], rows + dim, leading)
    return q, _arranged(operands[1], axes[1], rows[:-1] + result[-1] + dim, leading)


def _values_and_output(product: Step, first: bool, out: Tensor) -> tuple[Tensor, Tensor]:
    operands, axes, result = _factors(product)
    if not first:
        operands, axes = operands[::-1], axes[::-1]
    rows, key = axes[0][:-1], axes[0][-1]
    require(key not in result, "its second matmul does not sum over the keys")
    dim = "".join(axis for axis in result if axis not in rows)[:1]
    leading = operands[0].shape[:-2]
    if rows[-1] in axes[1]:
        rows, leading = rows + "_", operands[0].shape[:-1]
    v = _arranged(operands[1], axes[1], rows[:-1] + key + dim, leading)
    return v, _arranged(out.detach(), result, rows + dim, leading)


def _batch_and_heads(
    start: torch.Size, later: Sequence[torch.Size], queries: int
) -> tuple[int, int]:
    """`bmm` merges the two axes. A view of its result may part them again."""
    if start[-2] != queries:
        leading = start[:-1]
    else:
        leading = max((s for s in (start, *later) if s[-2:] == start[-2:]), key=len)[:-2]
    return (leading[0], math.prod(leading[1:])) if len(leading) > 1 else (1, math.prod(leading))


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Some models widen q and k for the first matmul alone."""
    narrow = [q.to(v.dtype), k.to(v.dtype), v]
    if q.dtype == v.dtype or all(torch.equal(a.to(b.dtype), b) for a, b in zip(narrow, (q, k))):
        return narrow
    return q.float(), k.float(), v.float()
