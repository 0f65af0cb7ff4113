"""Exact values, carried along with how far honest rounding may move them.

Roundings err independently, so their bounds add as squares. docs/check/verdicts.md gives the rule.
"""

import dataclasses
from typing import Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

# An error is uniform within its bound, and about 0.42 of it in size, so this is 7 deviations.
MARGIN = 3.0
FLOAT32_UNIT = 2.0**-24


def unit(dtype: DTypeLike) -> float:
    """The largest relative error of one step. In float32 that may be an exp, of a few ulps."""
    return max(float(ml_dtypes.finfo(dtype).eps) / 2, 8 * FLOAT32_UNIT)


@dataclasses.dataclass(frozen=True)
class Noisy:
    value: np.ndarray
    noise: np.ndarray | float = 0.0  # the sum of the squares of its errors' bounds

    @classmethod
    def of(cls, stored: np.ndarray) -> Self:
        return cls(stored.astype(np.float64))

    @property
    def T(self) -> "Noisy":
        return Noisy(self.value.T, np.transpose(self.noise))

    def rounded(self, dtype: DTypeLike, times: float = 1) -> "Noisy":
        info, size = ml_dtypes.finfo(dtype), np.abs(self.value)
        flushed = max(float(info.smallest_subnormal) / 2, 2.0**-126)
        bound = np.where(size > float(info.max), np.inf, np.maximum(unit(dtype) * size, flushed))
        return Noisy(self.value, self.noise + times * bound**2)

    def __add__(self, other: "Noisy") -> "Noisy":
        return Noisy(self.value + other.value, self.noise + other.noise)

    def __mul__(self, other: "Noisy") -> "Noisy":
        noise = self.noise * (other.value**2 + other.noise) + self.value**2 * other.noise
        return Noisy(self.value * other.value, noise)

    def __matmul__(self, other: "Noisy") -> "Noisy":
        return self.times(other, self.value)

    def times(self, other: "Noisy", source: np.ndarray) -> "Noisy":
        """Summed in float32: each addition rounds, and a tensor core truncates once in 16 terms.

        Columns that are equal in `source` share their errors.
        """
        terms, value, squares = len(other.value), self.value @ other.value, self.value**2
        summing = FLOAT32_UNIT**2 * (4 * terms + (terms / 16) ** 2)
        repeats = _repeats(source, other.value)
        noise = (repeats * self.noise + summing * squares) @ other.value**2 + summing * value**2
        if np.ndim(other.noise):
            noise += (repeats * squares) @ other.noise
        return Noisy(value, noise)


def _repeats(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """How often each term of a product occurs. Equal terms round alike, and so err in step."""
    sides = left[:8].T, right[:, :8]
    real, imaginary = (x @ np.cos(np.arange(x.shape[1]) + 1.0) for x in sides)
    fingerprints = (real + 1j * imaginary).astype(np.complex64)
    found = np.unique_all(fingerprints)  # each NaN apart
    return found.counts[found.inverse_indices]


def times_weights(
    x: Noisy, w: np.ndarray, scale: np.ndarray | None, group: int, dtype: DTypeLike
) -> Noisy:
    """By one group's matrix. A kernel may round a scale, and an 8-bit weight times its scale."""
    matrix = w[group].astype(np.float64)
    if scale is None:
        return x @ Noisy(matrix)
    factors = scale[group * len(scale) // len(w)].astype(np.float64)
    blocks = matrix.reshape(len(factors), -1, factors.shape[1], w.shape[2] // factors.shape[1])
    matrix = (blocks * factors[:, None, :, None]).reshape(matrix.shape)
    # Each term's error is the same whether it is laid on the weight or on x, which is smaller.
    return (x.rounded(dtype, 2) @ Noisy(matrix)).rounded(dtype)


class Total:
    """A result, or a gradient, that is put together from parts."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        # The root of the noise fits float32, and a weight's gradient may take much of the memory.
        self.value, self._error = np.zeros(shape), np.zeros(shape, np.float32)

    def add(self, where: np.ndarray | int | slice | tuple[np.ndarray, ...], part: Noisy) -> None:
        """`where` names no place twice."""
        self.value[where] += part.value
        noise = np.square(self._error[where], dtype=np.float64) + part.noise
        self._error[where] = np.sqrt(np.where(np.isnan(noise), np.inf, noise))

    def named(self, name: str) -> dict[str, np.ndarray]:
        """With its allowance, which is infinite where a step may overflow."""
        self._error *= MARGIN
        return {name: self.value, f"allowance.{name}": self._error}
