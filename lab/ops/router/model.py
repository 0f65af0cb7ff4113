"""A router call, with how far its results may stray, and a switch for each usual mistake."""

import dataclasses
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lab.ops.router import reference
from lab.verdicts.numbers import Wanted, eps_of
from npu_runner.core.signature import Arguments

NEAR_TIE_ULPS = 4
GATE_ERROR = 2.0**-17  # two float32 exponentials, a sum and a quotient
# An exponent's rounding error grows with its size; past this the gate is 0 or 1 in float32.
LARGEST_EXPONENT = 128.0


@dataclasses.dataclass(frozen=True)
class Model:
    logits: np.ndarray
    bias: np.ndarray | None
    k: int
    n_shared: int = 0
    route_scale: float = 1.0
    global_scale: ArrayLike = 1.0
    scoring: str = "sigmoid"
    renormalize: bool = True
    n_groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"  # or "max", or "sum"
    # The defaults of these are right.
    bias_on_logits: bool = False
    score_dtype: DTypeLike | None = None
    by_index: bool = False
    bias_in_weights: bool = False
    shared_in_sum: bool = True
    shared_divided: bool = True
    shared_scaled: bool = True
    sum_over_all: bool = False
    epsilon: float = 0.0

    @classmethod
    def of(cls, arguments: Arguments) -> "Model":
        given = {name: x for name, x in arguments.items() if name in cls.__dataclass_fields__}
        bias = given.pop("bias", None)
        return cls(bias=None if bias is None else np.asarray(bias, np.float64), **given)

    @property
    def experts(self) -> int:
        return self.logits.shape[1] - self.n_shared

    @cached_property
    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """What experts are ranked by, and its rounding error."""
        routed, bias = self.logits[:, : self.experts].astype(np.float64), self.bias
        if self.bias_on_logits and bias is not None:
            routed, bias = routed + bias, None
        scores, ulps = reference.selection_scores(routed, bias, self.scoring)
        if self.score_dtype is not None:
            size = np.maximum(np.abs(scores), scores - (0 if bias is None else bias))
            ulps = size * eps_of(self.score_dtype) / 2
        return scores, ulps

    def _barred(self, scores: np.ndarray) -> np.ndarray:
        return reference.barred(scores, self.n_groups, self.top_groups, self.group_score)

    @cached_property
    def open_scores(self) -> np.ndarray:
        """-inf outside the chosen groups."""
        return np.where(self._barred(self.scores[0]), -np.inf, self.scores[0])

    @cached_property
    def choice(self) -> np.ndarray:
        scores = self.scores[0].astype(self.score_dtype).astype(np.float64)
        chosen = np.lexsort((-scores, self._barred(scores)))[:, : self.k]
        return np.sort(chosen, axis=1) if self.by_index else chosen

    def would_choose(self, indices: np.ndarray, *, ordered: bool) -> bool:
        """Whether `indices` are every token's best, near-ties apart."""
        scores, ulps = self.open_scores, self.scores[1]
        chosen, errors = (np.take_along_axis(x, indices, axis=1) for x in (scores, ulps))
        chosen = chosen if ordered else -np.sort(-chosen, axis=1)
        best = -np.sort(-scores, axis=1)[:, : self.k]
        near = np.abs(chosen - best) <= NEAR_TIE_ULPS * errors.max(axis=1)[:, None]
        return bool(((chosen == best) | near | np.isnan(scores).any(axis=1)[:, None]).all())

    def weights(self, indices: np.ndarray) -> np.ndarray:
        """The routed ones for this choice, then the shared ones."""
        gates = reference.selection_scores(self.logits, None, self.scoring)[0]
        routed, shared = np.split(gates, [self.experts], axis=1)
        routed = self.scores[0] if self.bias_in_weights else routed
        chosen = np.take_along_axis(routed, indices, axis=1)
        total = (routed if self.sum_over_all else chosen).sum(axis=1, keepdims=True)
        total += self.shared_in_sum * shared.sum(axis=1, keepdims=True) + self.epsilon
        total = total if self.renormalize else np.ones_like(total)
        factor = self.route_scale * float(np.reshape(self.global_scale, ()))
        shared = shared * factor**self.shared_scaled / total**self.shared_divided
        return np.concatenate([chosen * factor / total, shared], axis=1)

    @cached_property
    def tolerances(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each token's weights: the absolute (tokens,) and the relative (tokens, 1).

        A weight is computed in float32 and rounded at most twice, before and after its scale.
        """
        info, size = ml_dtypes.finfo(self.logits.dtype), np.abs(self.logits.astype(np.float32))
        size = np.fmin(size, LARGEST_EXPONENT).max(axis=1, keepdims=True).astype(np.float64)
        atol = np.full(len(size), max(2 * float(info.smallest_subnormal), 2.0**-120))
        return atol, float(info.eps) + GATE_ERROR + 2.0**-22 * size

    def wanted(self, weights: np.ndarray, name: str = "") -> Wanted:
        return Wanted(name, weights, self.tolerances[0], self.logits.dtype, self.tolerances[1])
