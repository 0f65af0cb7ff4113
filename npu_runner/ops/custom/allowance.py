"""The error that rounding explains in any function's results, measured by calling the function.

Rounding an intermediate value moves a result about as far as rounding the inputs does. So the
float64 reference is called again on inputs that are moved at random, each by its own dtype's
rounding. docs/check/any_op.md has the rule and what it misses.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom import angles, integers
from npu_runner.ops.custom.trials import Subject, gap, is_float, magnitude

# The dtypes that a kernel may compute in, and the relative spacing of each one's values.
EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
# Inputs are moved this many times their rounding, to reach every jump that a kernel may cross.
OVERSHOOT = 3.0
_MASK_VALUES = 3


@dataclasses.dataclass
class Measured:
    allowances: Arrays  # of the float results, before the rounding of the result itself
    integers: dict[str, integers.Acceptable]
    # The results whose elements all hang on a few numbers, so that one rounding tilts them all
    coupled: list[str]
    step: float = 0.0  # the coarsest rounding of any input
    shared: Arrays = dataclasses.field(default_factory=dict)  # what each row adds to an allowance


def measure(
    subject: Subject, precisions: Mapping[str, str], default: str, least: Mapping[str, float]
) -> Measured:
    """`precisions` has each float input's key of EPS, and `default` that of any other data.

    `least` is the relative rounding that each float result is allowed in any case.
    """
    floats = {name: x for name, x in subject.expected.items() if is_float(x)}
    spreads = {name: subject.spread(name) for name in subject.varied if name in precisions}
    fine = min(EPS[default], EPS["float32"])
    # Adding values in turn errs by about this much, and by more if one dominates.
    summing = fine * max(8.0, math.sqrt(_longest_sum(subject, spreads)) / 3)
    roundings = {name: _rounding(subject, name, precisions, default) for name in subject.varied}
    steps = {name: max(x, summing) for name, x in roundings.items() if x}

    slopes, jumps = ({name: np.zeros(x.shape) for name, x in floats.items()} for _ in range(2))
    others = {name: x for name, x in subject.expected.items() if name not in floats}
    watched = {name: integers.Watch(x, subject.inputs, steps) for name, x in others.items()}
    moved: Arrays = {}
    pairs = subject.pairs({name: OVERSHOOT * x for name, x in steps.items()})
    for (moved, up), (opposite, down) in pairs:
        for name, wanted in subject.expected.items():
            if not up[name].shape == down[name].shape == wanted.shape:
                continue  # a shape may depend on the values
            if name in watched:
                watched[name].add((moved, up[name]), (opposite, down[name]))
                continue
            slope, jump = _slope_and_jump(up[name], down[name], wanted)
            slopes[name] = np.maximum(slopes[name], slope / OVERSHOOT)
            jumps[name] = np.maximum(jumps[name], jump)

    sizes = [np.median(magnitude(subject.inputs[name])) for name in steps]
    input_size = min(filter(None, sizes), default=0.0)
    angle_error = 2 * fine * angles.largest(subject, moved) if floats else 0.0
    shares = _coarse_shares(subject, {n: x for n, x in steps.items() if x > 2 * summing}, least)
    allowances, shared = {}, {}
    for name, wanted in floats.items():
        size = magnitude(wanted)
        own = np.maximum(np.maximum(slopes[name], least[name] * size), shares.get(name, 0.0))
        # A formula may cancel where its function does not, as 1 + erf(x) does. So an element also
        # gets its row's usual error, to which a constant such as a mask's -1e9 adds nothing.
        usual = shared[name] = _typical_of_row(np.minimum(own, 4 * slopes[name]))
        dominance = size / (size.sum(-1, keepdims=True) + 1e-300) if size.ndim else 1.0
        floor = np.maximum(
            2 * summing * size * (1 + dominance), 8 * fine * min(input_size, size.max(initial=0))
        )
        allowances[name] = np.maximum(own + usual, floor) + jumps[name]
        if angle_error:
            in_row = size.max(-1, keepdims=True, initial=0) if size.ndim else size
            allowances[name] = allowances[name] + angle_error * in_row
    acceptable = {
        name: integers.widened(x.acceptable(), name, subject, steps) for name, x in watched.items()
    }
    coupled = [
        name
        for name, x in subject.expected.items()
        if any(spread is None or 3 * spread[name] > x.size for spread in spreads.values())
    ]
    longest = max(x.size for x in subject.inputs.values())
    coupled += [name for name, x in others.items() if 4 * x.size < longest]  # counts
    return Measured(allowances, acceptable, coupled, max(roundings.values(), default=0.0), shared)


def scaled(subject: Subject) -> list[str]:
    """The results that are a polynomial with constants of its own, as `0.3 * x` is."""
    floats = [name for name, x in subject.inputs.items() if is_float(x)]
    samples = []
    for size in range(1, 5):
        filled = {n: np.full_like(subject.inputs[n], size << at) for at, n in enumerate(floats)}
        if (results := subject.attempt(filled)) is None:
            return []
        heads = {n: x.flat[:256] for n, x in results.items() if is_float(x)}
        samples.append({n: np.nan_to_num(x, posinf=0, neginf=0) for n, x in heads.items()})
    lines = {name: np.array([x[name] for x in samples]) for name in samples[0]}
    return [
        name
        for name, x in lines.items()
        if (np.abs(np.diff(x, 3, axis=0)) <= 1e-12 * np.abs(x).max(axis=0)).all()
        and (np.abs(np.diff(x, axis=0) * 256 % 1 - 0.5) < 0.5 - 1e-9).any()
        and len(np.unique(x[0])) <= 4  # more are a table, whose roundings differ
    ]


def _rounding(subject: Subject, name: str, precisions: Mapping[str, str], default: str) -> float:
    """The relative rounding that an input is allowed. What is compared or indexes has none."""
    x = subject.inputs[name]
    if is_float(x) and not (np.isnan(x) | (x == np.rint(x))).all():
        return EPS[precisions[name]]
    is_mask = x.size > 4 * _MASK_VALUES and len(np.unique(x)) <= _MASK_VALUES
    is_data = x.size >= subject.largest_result and not is_mask
    # Data may meet exact ties, where a length or a label has an edge that must stay sharp.
    if x.dtype == bool or not subject.is_smooth_in(name, 0.1 * (is_data and is_float(x))):
        return 0.0
    own = EPS[precisions.get(name, default)]
    # Pixels are rounded as any data is. Positions, counts and masks are held in float32.
    return own if is_data else min(own, EPS["float32"])


def _longest_sum(subject: Subject, spreads: Mapping[str, dict[str, int] | None]) -> int:
    """The most terms that an element plausibly sums: an axis, or the axes that a result lacks."""
    inputs, expected = subject.inputs, subject.expected
    smallest = min(expected.values(), key=np.size)
    is_elementwise = spreads.keys() == inputs.keys() and all(
        spread and 0 < max(spread.values()) * inputs[name].size <= 4 * smallest.size
        for name, spread in spreads.items()
    )
    if is_elementwise:
        return 1
    others = [x for x in inputs.values() if x.size != smallest.size]
    lacked = [math.prod((Counter(x.shape) - Counter(smallest.shape)).elements()) for x in others]
    longest_axis = max(max(x.shape, default=1) for x in inputs.values())
    return max(longest_axis, min((count for count in lacked if count > 1), default=1))


def _slope_and_jump(
    up: np.ndarray, down: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The part of two opposite moves' effects that is opposite too, and the rest.

    The rest is a jump, as across a rounding or a threshold: a kernel makes all of it or none.
    """
    with np.errstate(invalid="ignore"):
        rise, fall = up - wanted, down - wanted
        slope, jump = np.abs(rise - fall) / 2, np.abs(rise + fall)
    if np.isfinite(jump).all():
        return slope, jump
    # A NaN left the function's domain, and says nothing. To or from an infinity is a jump.
    sides = [np.where(np.isnan(x), 0.0, gap(x, wanted)) for x in (up, down)]
    farther, odd = np.maximum(*sides), ~np.isfinite(jump)
    slope = np.where(odd, magnitude(farther), slope)
    return slope, np.where(odd, np.where(np.isinf(farther), np.inf, 0.0), jump)


def _coarse_shares(
    subject: Subject, coarse: Mapping[str, float], least: Mapping[str, float]
) -> Arrays:
    """With mixed dtypes, the rounding of the part of each result that the narrow inputs make.

    That is all of a norm with a float32 weight, and only the update in `p - lr * g`.
    """
    step = max(coarse.values(), default=0.0)
    if not (finer := [name for name, x in least.items() if x < step]):
        return {}
    without = subject.attempt({name: np.zeros_like(subject.inputs[name]) for name in coarse})
    shares = {}
    for name in finer:
        size = magnitude(subject.expected[name])
        part = gap(without[name], subject.expected[name]) if without else size
        part = np.minimum(part, size + 4 * _typical_of_row(size))
        shares[name] = step * (part + np.minimum(2 * _typical_of_row(part), size))
    return shares


def _typical_of_row(allowance: np.ndarray) -> np.ndarray:
    """The mean over the last axis, unless a few huge values make that."""
    if not allowance.ndim or not allowance.size:
        return np.zeros(())
    upper_quartile = np.quantile(allowance, 0.75, axis=-1, keepdims=True)
    typical = np.minimum(allowance.mean(axis=-1, keepdims=True), upper_quartile)
    # A short row may be small by chance.
    return np.clip(np.median(typical), typical, typical * (1 + 4 / allowance.shape[-1] ** 0.5))
