"""What honest rounding does to each value of a golden run, and the allowance that follows.

The golden model runs again in narrower dtypes, and each such *trial* gives every row of every
value its largest error and its RMS error: an array of (trial, 2, rows). A row is the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npu_runner.signoff.cases import MASKED

# Half an ulp, relative. float32's is widened: its long sums round, and a 16-bit kernel's do not.
UNITS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-18}
# An 8-bit port's errors are taken to be bfloat16's, scaled. e4m3 has 4 bits less.
FLOAT8, FLOAT8_UNIT = "float8", 2.0**-4
PRECISIONS = (*UNITS, FLOAT8)
# How far back a value's error may come from, since a port need not have every module: its own
# module, its layer, the model's input, or that with routers that flip near-ties on the way.
OWN, LAYER, FREE, LOOSE = REACHES = ("own", "layer", "free", "loose")
TRIALS = (*UNITS, LAYER, FREE, LOOSE)  # the last three run in bfloat16
PEAK_MARGIN = 4.0
_NARROW = 16  # in a shorter row, a small error is mostly luck


def as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def unmasked(got: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With 0 where both hold a mask's fill value, which differs from dtype to dtype."""
    if not expected.min() <= MASKED:
        return got, expected
    both = (expected <= MASKED) & (got <= np.finfo(np.float16).min)
    return np.where(both, 0, got), np.where(both, 0, expected)


def rms(rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        found = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        if len(odd := np.flatnonzero(~np.isfinite(found))):
            usable = np.where(np.abs(rows[odd]) < -MASKED, rows[odd], 0).astype(np.float64)
            found[odd] = np.sqrt(np.mean(usable**2, axis=1))
    return found


def errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A trial's. Its NaN or overflow is no rounding, and earns a port nothing."""
    with np.errstate(all="ignore"):
        gaps = as_rows(np.atleast_1d(got - expected))
        peak = np.abs(gaps, out=gaps).max(axis=1)
        if not peak.max() < -MASKED:
            gaps[~(gaps < -MASKED)] = 0
            peak = gaps.max(axis=1)
    return np.stack([peak, rms(gaps)])


def pool(measured: Sequence[np.ndarray], values: Sequence[np.ndarray], is_gradient: bool) -> None:
    """Raises each row's errors to what is usual for that value, over all of its module's calls.

    A row that is NaN, as padding is, stays so.
    """
    sizes = [rms(as_rows(value)) for value in values]
    every = np.concatenate(measured, axis=-1)
    real, size = ~np.isnan(every[0, 0]), np.concatenate(sizes)
    width = min(as_rows(value).shape[1] for value in values)
    if not (real & (size > 0)).any():
        return
    is_narrow = width < _NARROW
    base = np.median(size[real & (size > 0)]) * (1.0 if is_narrow else 0.1)
    relative = every[..., real] / (size[real] + base)
    # A gradient jumps in whichever row rounding carries over a kink, such as a ReLU's.
    peak = np.quantile(relative[:, 0], 1.0 if is_narrow or is_gradient else 0.9, axis=-1)
    peak *= 1 + 8 / (real.sum() * width)  # a handful of samples may all be lucky
    usual = np.stack([peak, np.median(relative[:, 1], axis=-1)], axis=1)[..., None]
    units = np.array([UNITS.get(trial, UNITS["bfloat16"]) for trial in TRIALS], np.float32)
    least = units[:, None, None] * np.array([[1.0], [0.5]], np.float32)  # of rounding the result
    for own, rows in zip(measured, sizes):
        np.maximum(own, np.maximum(usual * (rows + base), least * rows), out=own)


def honest(rounding: np.ndarray, precision: str, reach: str) -> np.ndarray:
    """(2, rows): the errors of an honest port of that dtype."""
    of = dict(zip(TRIALS, rounding))
    scale = UNITS[precision] / UNITS["bfloat16"]
    found = np.maximum(of[precision], scale * of["bfloat16"])
    if reach == OWN:
        return found
    found = np.maximum(found, 2 * of[precision] * (precision != "bfloat16"))  # underflow adds up
    for wider in REACHES[1 : REACHES.index(reach) + 1]:
        # A flipped choice moves a token equally far in any dtype, but float32 hardly flips one.
        is_flip = wider == LOOSE and precision != "float32"
        found = np.maximum(found, of[wider] * (1.0 if is_flip else scale))
    return found


def whole_margin(rows: int) -> float:
    """On the mean RMS error, which varies far less than any one row's largest."""
    return 2.0 + 3.0 / rows**0.5


class Direction:
    """A change to a value. Sizes are in units of each row's honest RMS error, `usual`.

    Rounding errs every way at once, so little of it lies along one direction. A row whose `usual`
    is NaN does not count.
    """

    def __init__(self, change: np.ndarray, usual: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            self._kept = np.flatnonzero(usual > 0)
            self._usual = usual[self._kept, None].astype(np.float64)
            self._change = as_rows(change)[self._kept] / self._usual
            squares = self._change**2
            sizes = np.sqrt(squares.mean(axis=1))
            self._total = sizes.sum()
            # Rounding falls along it by chance, the more so the fewer rows or elements carry it.
            by_rows = np.linalg.norm(sizes) / self._total
            chance = min(2 * by_rows, 4 * np.linalg.norm(squares) / squares.sum())
            size = np.nan_to_num(by_rows**2 * self._total, nan=np.inf)
        self.size, self.allowed = (float(size), 0.35 + float(chance)) if self._total else (0.0, 1.0)
        # A term under one honest error may be lost in rounding altogether.
        self.is_visible = not self.size < max(1.6 * self.allowed, 1.0)

    def of(self, errors: np.ndarray) -> float:
        """How far the errors go along it."""
        scaled = as_rows(errors)[self._kept] / self._usual
        return float(np.mean(scaled * self._change, axis=1).sum() / self._total)
