"""How large honest rounding errors are. docs/check/verdicts.md derives each term."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

FLOAT32_ULP = 2.0**-23
# A rounding error is uniform within its bound, so four root-sum-squares of the bounds are at
# least 6.9 standard deviations: less than one false alarm in 1e11 elements.
MARGIN = 4.0
EXP_ERROR = 2.0**-18
# A kernel that rounds P to 16 bits may use a cheaper exp: the cubic polynomial in PyTorch's CPU
# kernel errs by up to 1.1e-4. That vanishes in P's own rounding, but shows in the float32 LSE.
FAST_EXP_ERROR = 2.0**-13
TANH_ERROR = 2.0**-21


@dataclass(frozen=True)
class Precision:
    dtype: np.dtype
    unit: float  # the largest relative error of one rounding
    flush: float  # smaller values round to zero

    @classmethod
    def of(cls, dtype: DTypeLike) -> "Precision":
        info = ml_dtypes.finfo(dtype)
        return cls(
            np.dtype(dtype),
            unit=max(float(info.eps) / 2, 4 * FLOAT32_ULP),
            flush=max(float(info.smallest_subnormal) / 2, 2.0**-100),
        )

    @property
    def fast_exp(self) -> float:
        return FAST_EXP_ERROR if self.unit > FAST_EXP_ERROR else 0.0

    def coherent(self, terms: np.ndarray) -> np.ndarray:
        """The relative error of a sum whose terms all err one way (tensor cores truncate)."""
        return self.unit + FLOAT32_ULP * (terms / 16 + terms**0.5)


def dot_error(dim: int) -> float:
    """The error of a float32 dot product, as a fraction of the product of the two norms."""
    return FLOAT32_ULP * (4 + dim / 16)


def norms(rows: np.ndarray) -> np.ndarray:
    return (rows * rows).sum(axis=1) ** 0.5


def max_abs(rows: np.ndarray) -> np.ndarray:
    return abs(rows).max(axis=-1, initial=0.0)


def repeats(*parts: np.ndarray) -> np.ndarray:
    """How often each row occurs. Equal rows round alike, so their errors add up in step."""
    fingerprint = sum((part * np.cos(np.arange(part.shape[1]) + 1.0)).sum(1) for part in parts)
    _, which, counts = np.unique(fingerprint, return_inverse=True, return_counts=True)
    return counts[which].astype(np.float64)
