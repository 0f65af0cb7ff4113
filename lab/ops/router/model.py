"""A router with a switch for each thing that a port gets wrong."""

import dataclasses
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lab.ops.router import reference, tolerance
from npu_runner.core.signature import Arguments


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
            ulps = size * float(ml_dtypes.finfo(self.score_dtype).eps) / 2
        return scores, ulps

    def in_groups(self, scores: np.ndarray) -> np.ndarray:
        """-inf outside the chosen groups."""
        if self.top_groups == self.n_groups:
            return scores
        size = self.experts // self.n_groups
        terms = {"top2": 2, "max": 1, "sum": size}[self.group_score]
        totals = np.sort(scores.reshape(-1, self.n_groups, size))[..., -terms:].sum(axis=-1)
        ranks = np.argsort(np.argsort(-totals, axis=1, kind="stable"), axis=1)
        return np.where(np.repeat(ranks < self.top_groups, size, axis=1), scores, -np.inf)

    @cached_property
    def choice(self) -> np.ndarray:
        scores = self.scores[0].astype(self.score_dtype).astype(np.float64)
        chosen = np.argsort(-self.in_groups(scores), axis=1, kind="stable")[:, : self.k]
        return np.sort(chosen, axis=1) if self.by_index else chosen

    def would_choose(self, indices: np.ndarray, *, ordered: bool) -> bool:
        """Whether `indices` are every token's best, near-ties apart."""
        scores, ulps = self.in_groups(self.scores[0]), self.scores[1]
        chosen, errors = (np.take_along_axis(x, indices, axis=1) for x in (scores, ulps))
        chosen = chosen if ordered else -np.sort(-chosen, axis=1)
        best = -np.sort(-scores, axis=1)[:, : self.k]
        near = np.abs(chosen - best) <= tolerance.NEAR_TIE_ULPS * errors.max(axis=1)[:, None]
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
