"""How far honest rounding moves the delta rule's results. docs/check/verdicts.md gives the rule.

The recurrence runs again, with random errors wherever a chunked kernel rounds to the input's dtype.
"""

import dataclasses
import functools
from typing import Any

import ml_dtypes
import numpy as np

from lab.ops.delta_rule import reference
from lab.ops.delta_rule.reference import Named, Recurrence, State, Tokens
from lab.ops.grouped_matmul.rounding import FLOAT32_UNIT, unit

MARGIN = 8.0  # deviations
CHUNK = 128  # the most tokens that a kernel takes at once
SAMPLES = 64  # the errors from which a row's deviation is estimated, at least
_ALIKE = 16  # so many tokens in a row round what they recall alike, as repeated keys do
_VARIANCE = "variance."


class Rounded(State):
    """A chunk's updates are found together, so one's error is not corrected by the next, as it is
    in the recurrence. `recall` therefore sees an error only about a chunk after it was written."""

    def __init__(self, value: np.ndarray, dtype: np.dtype, rng: np.random.Generator) -> None:
        self._dtype, self._rng, self._unseen, self._tokens = dtype, rng, np.zeros_like(value), 0
        self._deviation, self._least = unit(dtype) / 2, float(ml_dtypes.finfo(dtype).tiny)
        self._recalled: np.ndarray | float = 0.0
        self._shared: np.ndarray | float = 0.0
        super().__init__(self.blurred(value))

    def _noise(self, size: np.ndarray) -> np.ndarray:
        return self._rng.standard_normal(size.shape) * (self._deviation * (size + self._least))

    def operand(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self._dtype).astype(np.float64)

    def blurred(self, x: np.ndarray) -> np.ndarray:
        return x + self._noise(np.abs(x))

    def decay(self, g: np.ndarray) -> None:
        super().decay(g)
        self._unseen = self._unseen * ((1 - 1 / CHUNK) * np.exp(g))
        if self._tokens % _ALIKE == 0:
            self._shared = self._noise(np.ones_like(self.value[:, 0]))
        self._tokens += 1

    def write(self, key: np.ndarray, value: np.ndarray, rate: np.ndarray | float = 1) -> None:
        error, self._recalled = self._noise(2 * np.abs(value)) + self._shared * self._recalled, 0.0
        super().write(key, value + error, rate)
        self._unseen = self._unseen + (rate * key)[:, :, None] * error[:, None]

    def read(self, key: np.ndarray) -> np.ndarray:
        return super().read(key) + self._noise(np.sqrt(2 * key[:, None] ** 2 @ self.value**2)[:, 0])

    def recall(self, key: np.ndarray) -> np.ndarray:
        self._recalled = recalled = self.read(key) - (key[:, None] @ self._unseen)[:, 0]
        return recalled

    def times(self, value: np.ndarray) -> np.ndarray:
        size = np.sqrt(self.value**2 @ (2 * value[:, :, None] ** 2))[:, :, 0]
        return super().times(value) + self._noise(size)


@dataclasses.dataclass(frozen=True)
class _WithVariances(Recurrence):
    dtype: np.dtype

    def results(self, tokens: Tokens, first: np.ndarray, dlast: np.ndarray) -> Named:
        exact, rng = super().results(tokens, first, dlast), np.random.default_rng(0)
        least = 4 if tokens.dout is not None or len(tokens.q) < 8 else 1
        trials = max(least, SAMPLES // min(first.shape[1:]))
        # The trials run side by side, as more heads.
        many: Any = (x if x is None else np.tile(x, (1, trials, 1)) for x in tokens)
        noisy = Tokens(*many)
        # Kernels subtract running sums of g, which are float32.
        sums = _nearby(np.abs(noisy.g).clip(max=100))
        noisy = noisy._replace(g=noisy.g + FLOAT32_UNIT * sums * rng.standard_normal(sums.shape))
        states = (Rounded(np.tile(x, (trials, 1, 1)), self.dtype, rng) for x in (first, dlast))
        variances = {}
        for name, x in self.run(noisy, *states).items():
            x, right = (y.swapaxes(0, 1) if "state" in name else y for y in (x, exact[name]))
            errors = x.reshape(len(x), trials, *right.shape[1:]) - right[:, None]
            own = tokens.v if name == "out" else right
            variance = _pooled((errors**2).mean(1), right**2, own**2)
            variance += (unit(self.dtype) * right / 2) ** 2
            variances[name] = variance.swapaxes(0, 1) if "state" in name else variance
        if "dg" in exact:
            for name in ("dk", "dv", "dbeta"):  # the solve's gradient mixes a chunk's errors
                variances[name] = np.maximum(variances[name], _nearby(variances[name]) / CHUNK)
            # A kernel's dg is a running sum through its chunk, of terms that mostly cancel.
            variances["dg"] += unit(self.dtype) ** 2 * _nearby(exact["moved"])
        return exact | {_VARIANCE + name: x for name, x in variances.items()}


def _pooled(errors: np.ndarray, values: np.ndarray, own: np.ndarray) -> np.ndarray:
    """From squares that are (rows, heads, channels): a row's mean, and more in large elements.

    An error in a token's score with itself reaches each element in proportion to its `own`.
    """
    of_errors, of_values, of_own = (
        np.nan_to_num(x / x.mean(-1, keepdims=True)) for x in (errors, values, own)
    )
    by_channel = np.maximum(of_errors.mean(0), of_values.mean(0)) + FLOAT32_UNIT
    shares = np.maximum(np.maximum(of_errors, of_own), by_channel.clip(1))
    # One large channel would make a row's mean a single sample, so the channels are also levelled.
    levels = (by_channel / np.median(by_channel, axis=-1, keepdims=True)).clip(1)
    levelled = (errors / levels).mean(-1, keepdims=True) * levels
    floor = FLOAT32_UNIT**2 * np.nan_to_num(values).mean((0, 2), keepdims=True)
    return np.maximum(errors.mean(-1, keepdims=True) * shares, levelled) + floor


def _nearby(x: np.ndarray) -> np.ndarray:
    """Each token's sum over those within half a chunk."""
    sums = np.pad(x, [(CHUNK // 2 + 1, CHUNK // 2), (0, 0), (0, 0)]).cumsum(0)
    return sums[CHUNK + 1 :] - sums[: len(x)]


def with_allowances(**given: Any) -> Named:
    """The reference's results, and `allowance.NAME` for each. Padding and idle slots have none."""
    recurrence = functools.partial(_WithVariances, dtype=given["q"].dtype)
    found = reference.gated_delta_rule(**given, recurrence=recurrence)
    results = {name: x for name, x in found.items() if not name.startswith(_VARIANCE)}
    return results | {
        f"allowance.{name}": MARGIN * np.sqrt(found.get(_VARIANCE + name, np.zeros(x.shape)))
        for name, x in results.items()
    }
