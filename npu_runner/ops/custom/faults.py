"""The faults that any op can have, planted in its inputs: one is ignored, shifted or cut short.

A run is judged without the reference. So of each fault's float results, the elements that differ
most are kept as witnesses, and a run is blind to the fault if none of them would fail it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom.integers import Acceptable
from npu_runner.ops.custom.trials import Subject, differs, gap, is_float, magnitude

Plant = Callable[[Arrays], Arguments]  # all the inputs -> the arguments that the fault changes
_LARGEST_GUARD = 1e-3  # a smaller constant, such as eps, is meant to change next to nothing
_NOISE = 1e-10  # of float64 sums in another order


def survey(
    subject: Subject, allowances: Arrays, integers: Mapping[str, Acceptable]
) -> tuple[list[str], Arrays]:
    """The faults that no integer result shows, and the witnesses of each float result.

    Those are (faults, witnesses, 2): an element's flat index, and its value under the fault.
    """
    floats = {n: x for n, x in subject.expected.items() if is_float(x) and x.size}
    names: list[str] = []
    rows: dict[str, list[np.ndarray]] = {name: [] for name in floats}
    others = functools.cache(functools.partial(_other_case, subject))
    for label, *forms in _faults(subject):
        for plant in forms:
            if (results := subject.attempt(plant(subject.inputs))) is not None:
                break
        if results is None or any(
            x.refuses(results[name], subject.expected[name], subject.inputs)
            for name, x in integers.items()
        ):
            continue
        # No values show a shift along the axis that a sum runs over: that is no fault.
        if _agree(results, subject.expected) and all(
            _agree(subject.attempt({**inputs, **plant(inputs)}), right)
            for inputs, right in map(others, (1, -1))
        ):
            continue
        names.append(label)
        for name, wanted in floats.items():
            rows[name].append(_witnesses(results[name], wanted, allowances.get(name, 0.0)))
    return names, {name: np.array(found) for name, found in rows.items() if found}


def _faults(subject: Subject) -> Iterator[tuple[str, Plant] | tuple[str, Plant, Plant]]:
    """Each fault's name and how to plant it, with a second way if the reference may refuse one."""
    for name, value in subject.constants.items():
        for other in (
            sorted({0.0, 1.0, 10 * value} - {value}) if abs(value) > _LARGEST_GUARD else ()
        ):
            yield f"{name} ignored", functools.partial(_replaced, name, other)
    for name, x in subject.varied.items():
        for neutral in (0, 1):
            yield f"{name} ignored", functools.partial(_filled, name, ..., neutral)
        for axis, size in enumerate(x.shape):
            if size == 1:
                continue
            yield f"{name} shifted along axis {axis}", functools.partial(_shifted, name, axis)
            # Along an axis that a result keeps, a kernel that stops short leaves a hole there.
            if all(y.shape.count(size) < x.shape.count(size) for y in subject.expected.values()):
                last = (*[slice(None)] * axis, -1)
                forms = (
                    functools.partial(_cut, name, axis),
                    functools.partial(_filled, name, last, 0),
                )
                yield f"{name} cut short along axis {axis}", *forms


def _replaced(name: str, value: float, inputs: Arrays) -> Arguments:
    return {name: value}


def _filled(name: str, where: object, value: int, inputs: Arrays) -> Arrays:
    filled = inputs[name].copy()
    filled[where] = value  # type: ignore[call-overload]
    return {name: filled}


def _shifted(name: str, axis: int, inputs: Arrays) -> Arrays:
    return {name: np.roll(inputs[name], 1, axis)}


def _cut(name: str, axis: int, inputs: Arrays) -> Arrays:
    """Without the last element of this axis, nor of the other inputs' axes that run with it."""
    size = inputs[name].shape[axis]
    axes = {n: x.shape.index(size) for n, x in inputs.items() if size in x.shape} | {name: axis}
    return {n: np.delete(inputs[n], -1, along) for n, along in axes.items()}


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
