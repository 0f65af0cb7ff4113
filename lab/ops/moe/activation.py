"""The named activations in float64, with their slopes."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from lab.ops.grouped_matmul.rounding import MARGIN, Noisy, unit

_erfc = np.vectorize(math.erfc, [np.float64])


@dataclasses.dataclass(frozen=True)
class Activation:
    """npu_runner/ops/moe/__init__.py has the formula."""

    activation: str = "silu"
    swiglu_alpha: float = 1.0
    swiglu_limit: float | None = None
    up_bias: float = 0.0
    gate_softcap: float | None = None
    up_softcap: float | None = None

    def _curve(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What multiplies the gate, and its slope."""
        if self.activation == "gelu":
            return _erfc(-x / np.sqrt(2)) / 2, np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
        linear, cubic = (1.0, 0.0) if self.activation == "silu" else (np.sqrt(8 / np.pi), 0.044715)
        sigmoid = 1 / (1 + np.exp(-linear * x * (1 + cubic * x * x)))
        return sigmoid, sigmoid * (1 - sigmoid) * linear * (1 + 3 * cubic * x * x)

    def _of_gate(self, gate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clipped = np.minimum(gate, self.swiglu_limit or np.inf)
        bounded, bounded_slope = _softcapped(clipped, self.gate_softcap)
        curve, curve_slope = self._curve(self.swiglu_alpha * clipped)
        slope = bounded_slope * curve + bounded * curve_slope * self.swiglu_alpha
        return bounded * curve, slope * (clipped == gate)

    def _of_up(self, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clipped = up.clip(-(limit := self.swiglu_limit or np.inf), limit)
        bounded, slope = _softcapped(clipped, self.up_softcap)
        return bounded + self.up_bias, slope * (clipped == up)

    def __call__(self, gate: Noisy, up: Noisy, dtype: DTypeLike) -> Iterator[Noisy]:
        """The activation, then its slopes in gate and in up. Each step may round to `dtype`."""
        (left, left_slope), (right, right_slope) = (
            map(_spread, *(f(x.value + side * MARGIN * np.sqrt(x.noise)) for side in (-1, 0, 1)))
            for f, x in ((self._of_gate, gate), (self._of_up, up))
        )
        # A curve that is made as (1 + tanh) / 2, or a slope from 1 - sigmoid, errs by an amount
        # that does not shrink with it.
        step = unit(dtype) * gate.value.clip(-8, self.swiglu_limit or np.inf)
        left = Noisy(left.value, left.noise + (step / 2) ** 2)
        steep = (self.swiglu_alpha * step.clip(max=8 * unit(dtype))) ** 2 + unit(dtype) ** 2
        yield (left * right).rounded(dtype, 3)
        yield (Noisy(left_slope.value, left_slope.noise + steep) * right).rounded(dtype, 2)
        yield (left * right_slope).rounded(dtype, 2)


def _softcapped(x: np.ndarray, cap: float | None) -> tuple[np.ndarray, np.ndarray | float]:
    return (x, 1.0) if cap is None else (cap * (tanh := np.tanh(x / cap)), 1 - tanh * tanh)


def _spread(below: np.ndarray, value: np.ndarray, above: np.ndarray) -> Noisy:
    """From a function at both ends of its argument's allowance. A slope jumps at a limit."""
    smooth, jump = (above - below) / 2, above + below - 2 * value
    # About a fifth of the values this near a limit cross it, so 10 makes the usual 7 deviations.
    return Noisy(value, (smooth**2 + 10 * jump**2) / MARGIN**2)
