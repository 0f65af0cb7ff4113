"""Selections inside a model, such as a router's top-k, and which other outcomes rounding allows.

A call lists each as {"slot", "rows", "n", "k", "ordered", "after"}: k of n in each row, in order
for a sort, made once `after` calls had finished. Its case has the golden `indices.SLOT`, the best
few `candidates.SLOT` with their `scores.SLOT`, and the rounding of the scores at the cut.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from npu_runner.core.tensors import Arrays
from npu_runner.signoff import rounding
from npu_runner.signoff.cases import MASKED, ROUNDING

INDICES, CANDIDATES, SCORES = "indices.", "candidates.", "scores."
SLACK = "slack."  # in a run, with the tensors above: a selection that the replay could not settle
_SPARE = 16  # candidates past the cut; all keys' scores would grow with the square of the length
_MARGIN = 2.5


def described(slot: str, scores: np.ndarray, indices: np.ndarray) -> Arrays:
    """`scores` is (rows, n), the largest best."""
    scores, k = floored(scores), indices.shape[1]
    ranked = scores.copy()
    np.put_along_axis(ranked, indices, np.inf, 1)  # of equal scores, the chosen come first
    best = np.lexsort((-ranked, -scores))[:, : k + max(_SPARE, k // 8)]
    return {
        INDICES + slot: indices.astype(np.int32),
        CANDIDATES + slot: best.astype(np.int32),
        SCORES + slot: np.take_along_axis(scores, best, 1),
    }


def aligning(indices: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The order along the last axis that makes `indices` into `wanted`, where the sets agree."""
    return np.take_along_axis(np.argsort(indices), np.argsort(np.argsort(wanted)), -1)


def floored(scores: np.ndarray) -> np.ndarray:
    return np.where(scores > MASKED, scores, np.float32(MASKED))


class Choice:
    def __init__(self, slot: str, tensors: Mapping[str, np.ndarray]) -> None:
        self.indices, self.scores = tensors[INDICES + slot], tensors[SCORES + slot]
        self.candidates, self._tensors, self._slot = tensors[CANDIDATES + slot], tensors, slot
        self.k = self.indices.shape[1]
        # The last that is taken and the first that is not; in a sort, every place.
        self._cut = slice(self.k - 1, self.k + 1) if self.k < self.scores.shape[1] else slice(None)

    def at_cut(self, scores: np.ndarray | None = None) -> np.ndarray:
        """The golden scores there, or a trial's for the same candidates."""
        golden = self.scores[:, self._cut]
        own = golden
        if scores is not None:
            own = np.take_along_axis(scores, self.candidates[:, self._cut].astype(np.int64), 1)
        return np.where(golden > MASKED, own, np.float32(0))

    def takes_all(self) -> bool:
        """Whether no row has more than k to choose from."""
        return not (self.scores[:, self.k :] > MASKED).any()

    def slack(self, precision: str, reach: str) -> np.ndarray:
        """For each row, how far apart two scores may be and still swap."""
        measured = self._tensors[ROUNDING + self._slot]
        return np.nan_to_num(_MARGIN * rounding.honest(measured, precision, reach)[0], nan=np.inf)

    def accepts(self, indices: np.ndarray, slack: np.ndarray, ordered: bool = False) -> np.ndarray:
        """The rows in which each index is as good as the golden one in its place, within slack."""
        rows, span = len(indices), int(max(self.candidates.max(), indices.max(), 0)) + 2
        offsets = np.arange(rows)[:, None] * span
        keys, asked = (self.candidates + offsets).ravel(), indices.clip(-1) + offsets
        order = np.argsort(keys)
        at = order[np.searchsorted(keys, asked, sorter=order).clip(max=len(keys) - 1)]
        # One that is not listed scores no more than the last that is.
        own = np.where(keys[at] == asked, self.scores.ravel()[at], self.scores[:, -1:])
        own = np.where(indices < 0, np.float32(MASKED), own)
        own = own if ordered else -np.sort(-own)
        rising = np.sort(indices)
        is_repeated = ((np.diff(rising) == 0) & (rising[:, 1:] >= 0)).any(axis=1)
        is_near = np.abs(own - self.scores[:, : own.shape[1]]) <= slack[:, None]
        return is_near.all(axis=1) & ~is_repeated

    def unsure(self, slack: np.ndarray) -> np.ndarray:
        """For each row, how many of the chosen could give way to another."""
        scores, is_real = self.scores, self.scores[:, 1:] > MASKED
        if self.k == scores.shape[1]:
            return ((-np.diff(scores) <= slack[:, None]) & is_real).sum(axis=1)
        gaps = scores[:, : self.k] - scores[:, self.k, None]
        return (gaps <= slack[:, None]).sum(axis=1) * is_real[:, self.k - 1]
