"""A run in which nothing is replaced: how its error grows, and how far its logits end up."""

from __future__ import annotations

import math

import numpy as np

from npu_runner.signoff import rounding
from npu_runner.signoff.cases import Call, Calls, Place, is_float, widened
from npu_runner.signoff.observer import Observer
from npu_runner.store import Json

_BLOCK = 2**21  # logits at a time


class FreeRun(Observer):
    """`figures` has, for each step, `layers`, `error`, `top1` and `kl`."""

    def __init__(self, golden: Calls) -> None:
        super().__init__(golden)
        self.figures: list[dict[str, Json]] = [
            {"layers": {}, "error": None, "top1": None, "kl": None} for _ in golden.roots
        ]

    def forces(self, call: Call, is_result: bool) -> bool:
        return False

    def wants(self, call: Call) -> bool:
        return call.is_layer or call.parent is None

    def see(self, place: Place, got: np.ndarray, blamed: Call, name: str) -> None:
        if place[0] != blamed.order or not self.wants(blamed) or name != self._main_result(blamed):
            return
        expected = self.golden.value(*place)
        if got.size != expected.size or not is_float(got):
            return
        padding = self.golden.padding(blamed.step, expected.shape)
        has_classes = expected.ndim > 1 and expected.shape[-1] > 1
        got, expected = rounding.unmasked(widened(got).reshape(expected.shape), expected)
        got, expected = rounding.as_rows(got), rounding.as_rows(expected)
        if padding is not None:
            got, expected = got[~padding], expected[~padding]
        with np.errstate(all="ignore"):
            error = _plain(np.linalg.norm(got - expected) / np.linalg.norm(expected))
        figures = self.figures[blamed.step]
        if blamed.parent is not None:
            figures["layers"][blamed.path + f"#{blamed.nth}" * bool(blamed.nth)] = error
            return
        figures["error"] = error
        if has_classes and expected.size and (name.endswith("logits") or name in ("out", "out.0")):
            figures["top1"] = float(np.mean(got.argmax(axis=1) == expected.argmax(axis=1)))
            figures["kl"] = _plain(_mean_kl(expected, got))

    def _main_result(self, call: Call) -> str | None:
        shaped = [x for x in call.outputs if self._spec((call.order, x))[0]]  # not the loss
        return "out.logits" if "out.logits" in shaped else next(iter(shaped or call.outputs), None)


def _mean_kl(golden: np.ndarray, port: np.ndarray) -> float:
    total, step = 0.0, max(1, _BLOCK // golden.shape[1])
    with np.errstate(all="ignore"):
        for start in range(0, len(golden), step):
            p, q = (x[start : start + step] for x in (golden, port))
            weights = np.exp(p - p.max(axis=1, keepdims=True), dtype=np.float64)
            weights /= weights.sum(axis=1, keepdims=True)
            # log E[exp(d)] - E[d], which keeps its digits where the logits nearly agree
            shift = (q - p).astype(np.float64)
            shift -= np.einsum("ij,ij->i", weights, shift)[:, None]
            total += np.log(np.einsum("ij,ij->i", weights, np.exp(shift.clip(max=700)))).sum()
    return max(total / len(golden), 0.0) if math.isfinite(total) else math.nan


def _plain(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
