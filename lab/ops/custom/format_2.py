"""Judging a case of store format 2, whose reference was not tried as a new case's is.

Its allowance is used as stored. Where that could let a wrong result through, the pass is blind.
"""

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

ADVICE = "add the case again with --replace"


def upgraded(stored: Arguments) -> Arguments:
    """With as much of a new case as its tensors alone tell."""
    inputs, keys, bounds = _inputs(stored), {}, {}
    for name, x in _results(stored).items():
        if x.dtype.kind == "f":
            continue
        if key := next(keys_of(x, inputs), None):
            keys[name] = vars(key) | {
                "rounding": EPS[stored[custom.PRECISION]] * _is_float(inputs[key.input])
            }
        elif (allowance := stored.get(custom.ALLOWANCE + name, np.zeros(()))).any():
            bounds[custom.BOUNDS + name] = np.stack([x - allowance, x + allowance])
    coupled = list(custom.outputs(stored))
    facts = {"finest": stored[custom.PRECISION], "coupled": coupled, "keys": keys, "faults": []}
    return {**stored, **bounds, MEASURED: facts}


def qualify(verdict: Verdict, outputs: Tensors, stored: Arguments) -> None:
    verdict.notes.append(f"an earlier release measured its allowance; {ADVICE}")
    inputs, results = _inputs(stored), _results(stored)
    if verdict.passed:
        verdict.blind_to += _untried(stored)
    elif any((x == np.rint(x)).all() for x in inputs.values()) and all(
        x.dtype.kind == "f"
        and name in outputs
        and outputs[name].shape == x.shape
        and (
            gap(outputs[name].astype(np.float64), x) <= _close(stored) * magnitude(x).max(initial=0)
        ).all()
        for name, x in results.items()
    ):
        verdict.problems = []
        verdict.undecided = f"it is close, and the case allows whole numbers no rounding; {ADVICE}"


def _close(stored: Arguments) -> float:
    return max(2.0**-10, 2 * EPS[stored[custom.PRECISION]])


def _untried(stored: Arguments) -> Iterator[str]:
    inputs, results, step = _inputs(stored), _results(stored), EPS[stored[custom.PRECISION]]
    allowances = {name: stored[custom.ALLOWANCE + name] for name in results}
    for name, x in results.items():
        if (
            x.itemsize > 1
            and x.dtype.kind != "f"
            and allowances[name].any()
            and not any(keys_of(x, inputs))
        ):
            yield f"a wrong index in {name} near a tie"
    sums = [x for x in results.values() if x.dtype.kind == "f"]
    least = min((np.median(x) for x in allowances.values() if x.size), default=0.0)
    for name, x in inputs.items():
        if not x.size or not _is_float(x):
            continue
        values = x.astype(np.float64)
        if x.size > 1 and x.itemsize > 2 and step > EPS["float32"]:
            yield f"rounding {name} to {stored[custom.PRECISION]}"
        if np.allclose(values, 1, rtol=8 * step, atol=0) or magnitude(values).max() <= 2 * least:
            yield f"{name} ignored"
        for axis, size in enumerate(x.shape):
            if size * step > 1 and sums and all(size not in y.shape for y in sums):
                yield f"{name} cut short along axis {axis}"


def _is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def _inputs(stored: Arguments) -> dict[str, np.ndarray]:
    given = custom.arguments(stored, stored)
    return {name: x for name, x in given.items() if isinstance(x, np.ndarray)}


def _results(stored: Arguments) -> Tensors:
    return {name: stored[custom.EXPECTED + name] for name in custom.outputs(stored)}
