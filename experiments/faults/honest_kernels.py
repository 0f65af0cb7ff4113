"""Right attention kernels that differ as real ones do. They share no code with the lab."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from experiments.faults import attention_kernel

_F32 = np.float32
_LOG2_E, _LN_2 = _F32(1.4426950408889634), _F32(0.6931471805599453)


@dataclasses.dataclass(frozen=True)
class Style:
    tile: int = 64
    backwards: bool = False  # from the last tile of keys to the first
    splits: int = 1  # split-KV, merged by the LSEs
    base_2: bool = False
    rounded_sum: bool = False  # the denominator sums P after it is rounded
    normalised: bool = False  # P is divided by the denominator before it is rounded
    stale_max: float = 0.0  # the row's maximum is raised only when it grows by more than this
    rounded_splits: bool = False  # each split's output is rounded before the merge

    def __call__(
        self, scores: np.ndarray, v: np.ndarray, sink: float, bugs: set[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        starts = np.arange(0, len(v), self.tile)[:: -1 if self.backwards else 1]
        parts = [self._split(scores, v, part) for part in np.array_split(starts, self.splits)]
        lses = np.array([*(lse for _, lse in parts), np.full(len(scores), sink)], _F32)
        top = np.maximum(lses.max(axis=0), _F32(-1e30))
        weights = np.exp(lses - top)
        total = weights.sum(axis=0)
        out = sum(w[:, None] * out for w, (out, _) in zip(weights, parts, strict=False))
        return out / np.maximum(total, _F32(1e-30))[:, None], top + np.log(total)

    def _split(
        self, scores: np.ndarray, v: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        exp, log = (np.exp2, np.log2) if self.base_2 else (np.exp, np.log)
        scores = scores * _LOG2_E if self.base_2 else scores
        row_max, row_sum = np.full(len(scores), -1e30, _F32), np.zeros(len(scores), _F32)
        acc, divisor = np.zeros((len(scores), v.shape[1]), _F32), _F32(1)
        if self.normalised:
            row_max = scores.max(axis=1, initial=-1e30)
            divisor = np.maximum(exp(scores - row_max[:, None]).sum(axis=1, keepdims=True), 1e-30)
        for start in starts:
            tile = scores[:, start : start + self.tile]
            tile_max = tile.max(axis=1)
            new_max = np.where(tile_max > row_max + self.stale_max, tile_max, row_max)
            p, rescale = exp(tile - new_max[:, None]), exp(row_max - new_max)
            rounded = (p / divisor).astype(v.dtype).astype(_F32)
            row_sum = row_sum * rescale + (rounded if self.rounded_sum else p).sum(axis=1)
            acc = acc * rescale[:, None] + rounded @ v[start : start + self.tile].astype(_F32)
            row_max = new_max
        out = acc if self.normalised else acc / np.maximum(row_sum, _F32(1e-30))[:, None]
        out = out.astype(v.dtype).astype(_F32) if self.rounded_splits else out
        return out, (row_max + log(row_sum)) * (_LN_2 if self.base_2 else 1)


STYLES = {
    "tiles of 128": Style(128),
    "tiles of 16, backwards": Style(16, backwards=True),
    "base-2 exp, backwards": Style(base_2=True, backwards=True),
    "split-KV in 4": Style(32, splits=4),
    "split-KV in 7, base-2 exp": Style(16, splits=7, base_2=True),
    "split-KV in 3, partial outputs rounded": Style(splits=3, rounded_splits=True),
    "denominator of rounded P": Style(rounded_sum=True),
    "denominator of rounded P, split-KV in 2": Style(32, splits=2, rounded_sum=True),
    "P normalised, then rounded": Style(256, normalised=True),
    "stale maximum, base-2 exp, denominator of rounded P": Style(
        base_2=True, stale_max=8.0, rounded_sum=True
    ),
}
KERNELS: dict[str, Callable[..., dict[str, np.ndarray]]] = {
    name: functools.partial(attention_kernel.attention, flash=style)
    for name, style in STYLES.items()
}
