"""The error that rounding explains in any function's results, measured by calling the function.

Rounding an intermediate value moves a result about as far as rounding the inputs does. So the
float64 reference is called again on inputs that are moved at random by up to one ulp, and each
element is allowed the farthest that it went. docs/verdicts.md has the rule and what it misses.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import numpy as np

from npu_runner.core.tensors import Arrays

Evaluate = Callable[[Arrays], Arrays]

# The dtypes that a kernel may compute in, and the relative spacing of each one's values.
EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
PAIRS = 8  # of opposite moves, so that an exact tie is always broken both ways


def derive(
    evaluate: Evaluate, inputs: Arrays, expected: Arrays, precisions: Mapping[str, str]
) -> Arrays:
    """Each element's allowed error, before the rounding of the result itself.

    `precisions` gives each float input's key of EPS. An integer result is allowed nothing, except
    where rounding decides it.
    """
    terms = _longest_sum(inputs, expected)
    steps = {name: _step(precision, terms) for name, precision in precisions.items()}
    coarsest = max(steps.values(), default=_step("float32", terms))
    # Whole numbers are masks, counts or positions, which a reference may compare or index with.
    steps = {name: step for name, step in steps.items() if not _is_whole(inputs[name])}
    floats = {name: x for name, x in expected.items() if x.dtype.kind == "f"}
    integers = {name: x for name, x in expected.items() if name not in floats}
    # An integer either changes or does not, so its trials must reach past every honest rounding.
    allowances = _reach(evaluate, inputs, integers, {n: 2 * x for n, x in steps.items()}, 0.0)
    angle_step = 2 * min(EPS["float32"], coarsest)
    for name, reach in _reach(evaluate, inputs, floats, steps, angle_step).items():
        size = np.nan_to_num(np.abs(floats[name]), nan=0.0, posinf=0.0)
        own = np.maximum(reach, coarsest * size)
        allowances[name] = own + _typical_of_row(own)
    return allowances


def _step(precision: str, terms: int) -> float:
    """One ulp, or the error of adding `terms` values in turn in float32 if that is more."""
    accumulator = min(EPS[precision], EPS["float32"])
    return max(EPS[precision], accumulator * max(4.0, math.sqrt(terms) / 3))


def _longest_sum(inputs: Arrays, expected: Arrays) -> int:
    """The most terms that an element plausibly sums: an input's axis, or all that reduce to it."""
    fewest = max(1, min(x.size for x in expected.values()))
    return max(max((*x.shape, x.size // fewest)) for x in inputs.values())


def _is_whole(array: np.ndarray) -> bool:
    return bool((np.isnan(array) | (array == np.rint(array))).all())


def _reach(
    evaluate: Evaluate,
    inputs: Arrays,
    expected: Arrays,
    steps: Mapping[str, float],
    angle_step: float,
) -> Arrays:
    """The farthest that each element moves when inputs move by up to their relative `steps`."""
    farthest = {name: np.zeros(x.shape) for name, x in expected.items()}
    for seed, sign in np.ndindex(PAIRS if expected else 0, 2):
        move = _Mover(seed, (-1) ** sign)
        moved = {name: move(inputs[name], step) for name, step in steps.items()}
        with np.errstate(all="ignore"), _rounded_angles(move, angle_step):
            results = evaluate(inputs | moved)
            for name, wanted in expected.items():
                if results[name].shape == wanted.shape:  # a shape may depend on the values
                    gap = np.abs(np.subtract(results[name], wanted, dtype=np.float64))
                    gap = np.nan_to_num(gap, nan=0.0, posinf=0.0)
                    np.maximum(farthest[name], gap, out=farthest[name])
    return farthest


class _Mover:
    def __init__(self, seed: int, sign: int) -> None:
        self._rng, self._sign = np.random.default_rng(seed), sign

    def __call__(self, array: np.ndarray, step: float) -> np.ndarray:
        return np.asarray(array * (1 + self._sign * self._rng.uniform(-step, step, array.shape)))


@contextlib.contextmanager
def _rounded_angles(move: _Mover, step: float) -> Iterator[None]:
    """Moves the arguments of NumPy's sin, cos and exp, which a kernel holds in float32 at best.

    A rotary embedding makes large angles from positions, which no move of an input would reach.
    """

    def rounding(function: np.ufunc) -> Callable[..., np.ndarray]:
        return lambda x, *more, **named: function(move(np.asarray(x), step), *more, **named)

    with mock.patch.multiple(np, sin=rounding(np.sin), cos=rounding(np.cos), exp=rounding(np.exp)):
        yield


def _typical_of_row(allowance: np.ndarray) -> np.ndarray:
    """Covers cancellation inside a formula, as in 1 + erf(x). A few huge values do not raise it."""
    if not allowance.ndim or not allowance.size:
        return np.zeros(())
    upper_quartile = np.quantile(allowance, 0.75, axis=-1, keepdims=True)
    return np.minimum(allowance.mean(axis=-1, keepdims=True), upper_quartile)
