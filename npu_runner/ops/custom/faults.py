"""The faults that any op can have, planted in its inputs: one is ignored, shifted or cut short.

A run is judged without the reference. So of each fault's results, the elements that differ
most are kept as witnesses, and a run is blind to the fault if none of them would fail it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom.allowance import EPS, Measured
from npu_runner.ops.custom.trials import Subject, differs, gap, is_float, magnitude

Plant = Callable[[Arrays], Arguments]  # all the inputs -> the arguments that the fault changes
_LARGEST_GUARD = 1e-3  # a smaller constant, such as eps, is meant to change next to nothing
_NOISE = 1e-10  # of float64 sums in another order
_TILE = 128
CUT_SHORT = " cut short along axis "
# A 16-bit result that is off by this many eps is sure to fail, by whether it is coupled.
SURE_TILT = {False: 0.9, True: 1.7}


def survey(subject: Subject, measured: Measured) -> tuple[list[str], Arrays]:
    """The faults that no integer result is sure to fail, and the witnesses of each result.

    Those are (faults, witnesses, 2): an element's flat index, and its value under the fault.
    """
    judged = {n: x for n, x in subject.expected.items() if x.size}
    names: list[str] = []
    rows: dict[str, list[np.ndarray]] = {name: [] for name in judged}
    for faults in (_of_inputs(subject), _of_statistics(subject, measured)):
        for label, results in faults:
            if not any(
                x.refuses(results[name], subject.expected[name], subject.inputs)
                for name, x in measured.integers.items()
            ):
                names.append(label)
                for name, wanted in judged.items():
                    allowance = measured.allowances.get(name, 0.0)
                    rows[name].append(_witnesses(results[name], wanted, allowance))
    return names, {name: np.array(found) for name, found in rows.items() if found}


def _of_inputs(subject: Subject) -> Iterator[tuple[str, Arrays]]:
    others = cache(partial(_other_case, subject))
    for label, forms in _plants(subject):
        plant, results = forms[0], None
        for form in forms:
            if (found := subject.attempt(form(subject.inputs))) is not None:
                plant, results = form, found
                if not _agree(found, subject.expected):
                    break
        # No values show a shift along the axis that a sum runs over: that is no fault.
        if results is not None and not (
            _agree(results, subject.expected)
            and all(
                _agree(subject.attempt({**inputs, **plant(inputs)}), right)
                for inputs, right in map(others, (1, -1))
            )
        ):
            yield label, results


def _plants(subject: Subject) -> Iterator[tuple[str, list[Plant]]]:
    """Each fault's name and how to plant it, with a second way if the first does nothing."""
    for name, value in subject.constants.items():
        for other in sorted({0.0, 1.0, 10 * value} - {value}) * (abs(value) > _LARGEST_GUARD):
            yield f"{name} ignored", [partial(_replaced, name, other)]
    for name, x in subject.varied.items():
        for neutral in (0, 1):
            yield f"{name} ignored", [partial(_filled, name, ..., neutral)]
        for axis, size in enumerate(x.shape):
            if size == 1:
                continue
            yield f"{name} shifted along axis {axis}", [partial(_shifted, name, axis)]
            # Along an axis that a result keeps, a kernel that stops short leaves a hole there.
            if all(y.shape.count(size) < x.shape.count(size) for y in subject.expected.values()):
                # A maximum is seldom the last element.
                lengths = sorted({1, max(size // 8, 1)})
                cuts: list[Plant] = [partial(_cut, name, axis, n) for n in lengths]
                label = f"{name}{CUT_SHORT}{axis}"
                if subject.attempt(cuts[0](subject.inputs)) is not None:
                    yield label, cuts
                    continue
                for last in (size - 1, size - 2):  # a label may point at one of them
                    yield label, [partial(_filled, name, _along(axis, last, last + 1), 0)]


def _of_statistics(subject: Subject, measured: Measured) -> Iterator[tuple[str, Arrays]]:
    """A norm or a softmax that writes all of a row, but leaves its last tile out of a sum."""
    expected = subject.expected
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, x in subject.varied.items():
        by_shape.setdefault(x.shape, []).extend([name] * is_float(x))
    for shape, names in by_shape.items():
        kept = [n for n, y in expected.items() if y.shape == shape and n in measured.allowances]
        for axis in [at for at, size in enumerate(shape) if size >= 16 and kept and names]:
            # A zero is lost to a sum, and not to a sum of exponentials.
            count = _TILE if shape[axis] > 2 * _TILE else shape[axis] // 8
            tile = _along(axis, -count, None)
            zeroed = {n: _filled(n, tile, 0, subject.inputs)[n] for n in names}
            forms = zeroed, _cut(names[0], axis, count, subject.inputs)
            found = [_written_whole(subject, form, kept, axis, count) for form in forms]
            tilts = [max(_tilt(y[n], expected[n], n, measured) for n in kept) for y in found]
            worst = found[int(np.argmax(tilts))]
            if max(tilts) < 1 and not _agree(worst, expected):
                yield f"{names[0]}{CUT_SHORT}{axis}", worst


def _written_whole(
    subject: Subject, changed: Arrays, kept: list[str], axis: int, count: int
) -> Arrays:
    """The results on these inputs, but with the right values in the last tile of those `kept`."""
    size = subject.expected[kept[0]].shape[axis]
    results = {n: x.copy() for n, x in subject.expected.items()}
    head = _along(axis, 0, size - count)
    with contextlib.suppress(Exception):  # the reference refuses them
        for name, planted in subject.call(changed).items():
            if name in kept:
                results[name][head] = planted[head]
            elif size not in results[name].shape:
                results[name][...] = planted
    return results


def _tilt(got: np.ndarray, wanted: np.ndarray, name: str, measured: Measured) -> float:
    """Above 1 if most elements are so far off that their lean is sure to fail."""
    ulps = SURE_TILT[name in measured.coupled]
    room = np.minimum(measured.allowances[name], ulps * measured.step * magnitude(wanted))
    room = room if measured.step > EPS["float32"] else 2 * measured.allowances[name]
    return float(np.median(np.fmin(gap(got, wanted), 1e100) / (room + 1e-100)))


def _along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _replaced(name: str, value: float, inputs: Arrays) -> Arguments:
    return {name: value}


def _filled(name: str, where: Any, value: int, inputs: Arrays) -> Arrays:
    filled = inputs[name].copy()
    filled[where] = value
    return {name: filled}


def _shifted(name: str, axis: int, inputs: Arrays) -> Arrays:
    return {name: np.roll(inputs[name], 1, axis)}


def _cut(name: str, axis: int, count: int, inputs: Arrays) -> Arrays:
    """Without the end of this axis, nor of the other inputs' axes that run with it."""
    size = inputs[name].shape[axis]
    axes = {n: x.shape.index(size) for n, x in inputs.items() if size in x.shape} | {name: axis}
    return {n: inputs[n][_along(along, None, -count)] for n, along in axes.items()}


def _agree(results: Arrays | None, right: Arrays | None) -> bool:
    if results is None or right is None:
        return True
    return not any(differs(results[name], x, _NOISE).any() for name, x in right.items())


def _other_case(subject: Subject, sign: int) -> tuple[Arrays, Arrays | None]:
    """Inputs with nothing constant in them, whose last elements stand out, and their results."""
    rng, inputs = np.random.default_rng(0), dict(subject.inputs)
    for name, x in subject.varied.items():
        if is_float(x) and not ((x == 0) | (x == 1)).all():
            values = np.full(x.shape, 8.0 * sign)
            values[(slice(-1),) * x.ndim] = 1.0
            inputs[name] = np.asarray(values * rng.uniform(0.5, 1.5, x.shape))
        elif (x == x.flat[0]).all():
            drawn = rng.integers(0, 2, x.shape) if x.size > 1 else np.array(x + (sign > 0))
            inputs[name] = drawn.astype(x.dtype)
    return inputs, subject.attempt(inputs)


def _witnesses(got: np.ndarray, wanted: np.ndarray, allowance: np.ndarray | float) -> np.ndarray:
    """The worst element under the allowance, under a coarse result's rounding, and outright."""
    error, size = np.fmin(gap(got, wanted), 1e200), magnitude(wanted)
    rooms = (allowance + 2.0**-23 * size + 1e-38, allowance + 2.0**-6 * size + 1e-38, 1.0)
    places = [int(np.argmax(error / room)) for room in rooms]
    return np.array([[at, got.flat[at]] for at in places])
