"""Judging a case of store format 2, whose reference was not tried as a new case's is.

Its allowance is used as stored. Where that could let a wrong result through, the pass is blind.
"""

import math
from collections.abc import Iterator

import numpy as np

from lab.verdicts.findings import Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import MEASURED
from npu_runner.ops.custom import case as custom
from npu_runner.ops.custom.allowance import EPS
from npu_runner.ops.custom.integers import keys_of
from npu_runner.ops.custom.trials import gap, magnitude
from npu_runner.signoff.cases import is_float

ADVICE = "add the case again with --replace"


def upgraded(stored: Arguments) -> Arguments:
    """With as much of a new case as its tensors alone tell."""
    inputs, keys, bounds = _inputs(stored), {}, {}
    for name, x in _results(stored).items():
        if x.dtype.kind == "f":
            continue
        if key := next(keys_of(x, inputs), None):
            rounding = EPS[stored[custom.PRECISION]] * is_float(inputs[key.input])
            keys[name] = vars(key) | {"rounding": rounding}
        elif (allowance := stored.get(custom.ALLOWANCE + name, np.zeros(()))).any():
            bounds[custom.BOUNDS + name] = np.stack([x - allowance, x + allowance])
    coupled = list(custom.outputs(stored))
    facts = {"finest": stored[custom.PRECISION], "coupled": coupled, "keys": keys, "faults": []}
    return {**stored, **bounds, MEASURED: facts}


def qualify(verdict: Verdict, outputs: Tensors, stored: Arguments) -> None:
    verdict.notes.append(f"an earlier release measured its allowance; {ADVICE}")
    if verdict.passed:
        verdict.blind_to += _untried(stored)
    elif _has_whole_data(stored) and _is_close(outputs, stored):
        verdict.problems = []
        verdict.undecided = f"it is close, and the case allows whole numbers no rounding; {ADVICE}"


def _has_whole_data(stored: Arguments) -> bool:
    largest = max(x.size for x in _results(stored).values())
    data = [x for x in _inputs(stored).values() if x.size >= largest and x.dtype != bool]
    return any((x == np.rint(x)).all() for x in data)


def _is_close(outputs: Tensors, stored: Arguments) -> bool:
    share = max(2.0**-10, 2 * EPS[stored[custom.PRECISION]])
    for name, x in _results(stored).items():
        if not is_float(x) or name not in outputs or outputs[name].shape != x.shape:
            return False
        if (gap(outputs[name].astype(np.float64), x) > share * magnitude(x).max(initial=0)).any():
            return False
    return True


def _untried(stored: Arguments) -> Iterator[str]:
    inputs, step = _inputs(stored), EPS[stored[custom.PRECISION]]
    floats, errors = [], []
    for name, y in _results(stored).items():
        allowance = stored[custom.ALLOWANCE + name]
        if is_float(y) and y.size:
            floats.append(y)
            errors.append(np.median(allowance))
        elif y.itemsize > 1 and allowance.any() and not any(keys_of(y, inputs)):
            yield f"a wrong index in {name} near a tie"
    for name, x in inputs.items():
        if not (floats and x.size and is_float(x)):
            continue
        if x.size > 1 and x.itemsize > 2 and step > EPS["float32"]:
            yield f"rounding {name} to {stored[custom.PRECISION]}"
        is_ones = np.allclose(x.astype(np.float64), 1, rtol=8 * step, atol=0)
        if is_ones or magnitude(x).max() <= 2 * min(errors):
            yield f"{name} ignored"
        summed = [size for size in x.shape if all(size not in y.shape for y in floats)]
        if math.prod(summed) * step > 1 / 4:
            yield f"{name} shifted or cut short"


def _inputs(stored: Arguments) -> dict[str, np.ndarray]:
    given = custom.arguments(stored, stored)
    return {name: x for name, x in given.items() if isinstance(x, np.ndarray)}


def _results(stored: Arguments) -> Tensors:
    return {name: stored[custom.EXPECTED + name] for name in custom.outputs(stored)}
