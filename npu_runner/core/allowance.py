"""The error that rounding explains in any function's results, measured by calling the function.

Rounding an intermediate value moves a result about as far as rounding the inputs does. So the
float64 reference is called again on inputs that are moved at random by up to one ulp, and each
element is allowed the farthest that it went. docs/any_op.md has the rule and what it misses.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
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
    coarsest = max(precisions.values(), key=EPS.__getitem__, default="float32")
    step, fine_step = EPS[coarsest], min(EPS[coarsest], EPS["float32"])
    # Adding values in turn errs by about this much, and by twice that if one dominates.
    summing = fine_step * max(8.0, math.sqrt(_longest_sum(inputs, expected)) / 3)
    # Whole numbers are masks, counts or positions, which a reference may compare or index with.
    steps = {n: max(EPS[x], summing) for n, x in precisions.items() if not _is_whole(inputs[n])}
    floats = {name: x for name, x in expected.items() if x.dtype.kind == "f"}
    integers = {name: x for name, x in expected.items() if name not in floats}
    # An integer either changes or does not, so its trials must reach past every honest rounding.
    allowances = _reach(evaluate, inputs, integers, {n: 2 * x for n, x in steps.items()}, 0.0)
    for name, x in integers.items():
        if x.itemsize == 1 and allowances[name].any():  # quantised, by a scale that was rounded too
            allowances[name] = np.maximum(allowances[name], np.floor(2 * step * _size(x)))
    input_size = min((np.median(_size(inputs[name])) for name in steps), default=0.0)
    for name, reach in _reach(evaluate, inputs, floats, steps, 2 * fine_step).items():
        size = _size(floats[name])
        own = np.maximum(reach, step * size)
        # A formula may cancel where its function does not, as 1 + erf(x) does. So an element also
        # gets its row's usual error, to which a constant such as a mask's -1e9 adds nothing.
        shared = _typical_of_row(np.minimum(own, 4 * reach))
        least = np.maximum(2 * summing * size, 8 * fine_step * min(input_size, size.max(initial=0)))
        allowances[name] = np.maximum(own + shared, least)
    return allowances


def _size(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(array.astype(np.float64)), nan=0.0, posinf=0.0)


def _longest_sum(inputs: Arrays, expected: Arrays) -> int:
    """The most terms that an element plausibly sums: an axis, or the axes that a result lacks."""
    smallest = min(expected.values(), key=np.size)
    others = [x for x in inputs.values() if x.size != smallest.size]
    lacked = [math.prod((Counter(x.shape) - Counter(smallest.shape)).elements()) for x in others]
    longest_axis = max(max(x.shape, default=1) for x in inputs.values())
    return max(longest_axis, min((count for count in lacked if count > 1), default=1))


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
    """The mean over the last axis, unless a few huge values make that."""
    if not allowance.ndim or not allowance.size:
        return np.zeros(())
    upper_quartile = np.quantile(allowance, 0.75, axis=-1, keepdims=True)
    return np.minimum(allowance.mean(axis=-1, keepdims=True), upper_quartile)
