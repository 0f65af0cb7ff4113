"""How far a router's results may lie from the reference's."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

NEAR_TIE_ULPS = 4
FLAT_ATOL = 1e-3
# Two float32 exponentials, a sum and a quotient.
GATE_ERROR = 2.0**-17
# An exponent's rounding error grows with its size; past this the gate is 0 or 1 in float32.
LARGEST_EXPONENT = 128.0


def flat_rtol(dtype: DTypeLike) -> float:
    return 2.0**-7 if dtype == ml_dtypes.bfloat16 else 1e-3


def of_weights(logits: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """Each token's absolute (tokens,) and relative (tokens, 1) tolerance.

    A weight is computed in float32 and rounded at most twice, before and after its scale.
    """
    info = ml_dtypes.finfo(dtype)
    size = np.fmin(np.abs(logits.astype(np.float32)), LARGEST_EXPONENT).max(axis=1, keepdims=True)
    rtol = float(info.eps) + GATE_ERROR + 2.0**-22 * size.astype(np.float64)
    return np.full(len(logits), max(2 * float(info.smallest_subnormal), 2.0**-120)), rtol


def weight_ratios(
    got: np.ndarray, wanted: np.ndarray, logits: np.ndarray, dtype: DTypeLike
) -> np.ndarray:
    """Each weight's error over its tolerance. NaN where the reference's weight is NaN."""
    atol, rtol = of_weights(logits, dtype)
    with np.errstate(all="ignore"):
        ratios = np.abs(got.astype(np.float64) - wanted) / (atol[:, None] + rtol * np.abs(wanted))
    return np.where(np.isnan(ratios) & ~np.isnan(wanted), np.inf, ratios)
