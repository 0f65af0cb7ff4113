"""The stored form of a case of any op: inputs, constants, and what its reference made of them.

The reference runs once, when the case is made, so that judging a store never runs code. Inputs
and constants keep their own names, and a name with a dot is the lab's (see docs/check/store.md).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays, as_stored, dtype_name
from npu_runner.ops.custom import MEASURED, allowance, faults, integers
from npu_runner.ops.custom.trials import Subject, gap
from npu_runner.store import Json

ARGUMENTS, OUTPUTS, PRECISION = "op.arguments", "op.outputs", "op.precision"
RTOL, ATOL, UNSEEN = "op.rtol", "op.atol", "op.unseen"
EXPECTED, ALLOWANCE = "expected.", "allowance."
BOUNDS, SEEN, SHARED, WITNESSES = "bounds.", "seen.", "shared.", "witnesses."
# No accelerator computes in 8 bits or in 64.
_COMPUTED_IN = {"float8_e4m3fn": "bfloat16", "float8_e5m2": "bfloat16", "float64": "float32"}


def describe(
    reference: Callable[..., object],
    given: Arguments,
    *,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    widen: Callable[[np.ndarray], np.ndarray] = lambda array: array.astype(np.float64),
    varies_integers: bool = True,
) -> tuple[dict[str, Json], Arrays]:
    """The parameters and tensors for `Store.write_case(name, CUSTOM_OP, ...)`, or ValueError.

    `given` holds NumPy arrays and JSON constants, in the order of the reference's parameters.
    The reference gets them by name, floats as float64. `precision` is the dtype that a kernel may
    round to, by default each input's own. `rtol` and `atol` replace the derived allowance.
    `widen` makes a stored float array float64, which NumPy cannot do without ml_dtypes.
    Without `varies_integers`, the reference is never given other lengths or indices.
    """
    tensors = {n: as_stored(n, x) for n, x in given.items() if isinstance(x, np.ndarray)}
    constants = {name: value for name, value in given.items() if name not in tensors}
    if not tensors:
        raise ValueError("an op needs at least one tensor")
    if odd := [name for name in given if not name.isidentifier()]:
        raise ValueError(f"{odd[0]!r} cannot name an argument; use letters, digits and _")
    if precision not in (None, *allowance.EPS):
        raise ValueError(f"precision={precision!r} must be one of {', '.join(allowance.EPS)}")
    floats = {name: dtype_name(x) for name, x in tensors.items() if _is_float(x)}
    precisions = {n: precision or _COMPUTED_IN.get(dtype, dtype) for n, dtype in floats.items()}
    by_step = sorted(precisions.values(), key=allowance.EPS.__getitem__) or [precision or "float32"]
    finest, coarsest = by_step[0], by_step[-1]
    inputs = tensors | {name: widen(tensors[name]) for name in floats}

    def call(changed: Arguments) -> Arrays:
        named = {**inputs, **constants, **changed}.items()
        # Copies, since it may write into them
        own = {n: x.copy() if isinstance(x, np.ndarray) else _frozen(x) for n, x in named}
        return _as_arrays(reference(**own))

    def evaluate(changed: Arguments) -> Arrays:
        return {n: widen(x) if _is_float(x) else x for n, x in call(changed).items()}

    expected, dtypes, least = evaluate({}), {}, {}
    for name, again in call({}).items():
        dtypes[name] = _result_dtype(again, coarsest)
        if _is_float(again):
            own = _result_dtype(again, finest)
            least[name] = min(allowance.EPS.get(own, math.inf), allowance.EPS[coarsest])
        if not np.array_equal(widen(again), widen(expected[name]), equal_nan=True):
            raise ValueError(
                f"the reference's {name} changes from call to call; make its random values an input"
            )
    params = {**constants, ARGUMENTS: list(given), OUTPUTS: list(map(list, dtypes.items()))}
    params[PRECISION] = coarsest
    numbers = {name: x for name, x in constants.items() if isinstance(x, float) and x}
    subject = Subject(evaluate, inputs, numbers, expected, varies_integers)
    if rtol is not None or atol is not None:
        params |= tolerances(rtol, atol)
        others = {n: x for n, x in expected.items() if n not in least}
        keys = {n: next(integers.keys_of(x, inputs), None) for n, x in others.items()}
        found = allowance.Measured({}, {n: integers.Acceptable(x) for n, x in keys.items()}, [])
    else:
        try:
            found = allowance.measure(subject, precisions, precision or "float32", least)
        except ValueError as error:
            raise ValueError(
                f"{error}, on inputs that were moved by one to three ulps for the allowance; "
                "let it take those, or give rtol or atol"
            ) from error
        params[UNSEEN] = _try_constants(subject, found)
    planted, witnesses = faults.survey(subject, found)
    params[MEASURED] = {
        "finest": finest,
        "coupled": sorted(set(found.coupled)),
        "scaled": allowance.scaled(subject),
        "keys": {n: dataclasses.asdict(x.key) for n, x in found.integers.items() if x.key},
        "faults": planted,
    }
    with np.errstate(over="ignore"):
        allowances = {n: np.asarray(x, np.float32) for n, x in found.allowances.items()}
    kinds = {
        EXPECTED: expected,
        ALLOWANCE: allowances,
        BOUNDS: {n: x.bounds for n, x in found.integers.items() if x.bounds is not None},
        SEEN: {n: x.seen for n, x in found.integers.items() if x.seen is not None},
        SHARED: {n: np.asarray(x) for n, x in found.shared.items()},
        WITNESSES: witnesses,
    }
    return params, tensors | {kind + n: x for kind, each in kinds.items() for n, x in each.items()}


def tolerances(rtol: float | None, atol: float | None) -> dict[str, float]:
    """The parameters that allow `atol + rtol * |expected|`. One that is not given is zero."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name}={value} must be a finite number, 0 or more")
    return {RTOL: float(rtol or 0), ATOL: float(atol or 0)}


def arguments(params: Arguments, tensors: Arguments) -> Arguments:
    """What a backend is given: the case's own tensors and constants, in the reference's order."""
    given = {**params, **tensors}
    return {name: _frozen(given[name]) for name in params[ARGUMENTS]}


def inputs_only(tensors: Arrays) -> Arrays:
    """A case's tensors, without the reference's results."""
    return {name: array for name, array in tensors.items() if "." not in name}


def outputs(params: Arguments) -> dict[str, str]:
    """The names of the results in order, each with the dtype that it may be rounded to."""
    return dict(params[OUTPUTS])


def named_results(results: object, names: Sequence[str] | None = None) -> Arguments:
    """An array, a tuple or a dict as a dict, under `names` if the results have none of their own.

    Without `names`, one array is `out`, and those of a tuple are `out0`, `out1` and so on.
    """
    if names is None and hasattr(results, "_asdict"):
        results = results._asdict()
    if not isinstance(results, Mapping):
        listed = list(results) if isinstance(results, (tuple, list)) else [results]
        numbered = [f"out{place}" for place in range(len(listed))]
        known = names or (["out"] if len(listed) == 1 else [])
        results = dict(zip([*known, *numbered[len(known) :]], listed))
    elif names and len(names) == len(results) == 1:
        results = dict(zip(names, results.values()))
    return {str(name): value for name, value in results.items() if value is not None}


def _frozen(value: object) -> object:
    """JSON has only lists, where an `axis` or a static argument of `jax.jit` must be a tuple."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _as_arrays(results: object) -> Arrays:
    arrays = {name: np.asarray(value) for name, value in named_results(results).items()}
    if not arrays:
        raise ValueError("the reference returned nothing; return an array, a tuple or a dict")
    if odd := [name for name in arrays if "." in name or not name]:
        raise ValueError(f"{odd[0]!r} cannot name a result; use a name with no dot")
    return {name: as_stored(name, array) for name, array in arrays.items()}


def _is_float(array: np.ndarray) -> bool:
    return "float" in dtype_name(array)


def _result_dtype(result: np.ndarray, precision: str) -> str:
    """The case's precision, unless the reference itself returns integers or something narrower."""
    name = dtype_name(result)
    is_finer = allowance.EPS.get(name, math.inf) <= allowance.EPS[precision]
    return precision if is_finer else name


def _try_constants(subject: Subject, found: allowance.Measured) -> list[str]:
    """The constants that could be ten times larger and pass, as eps on large inputs.

    One that most of a result hangs on makes it coupled, since a kernel may round it.
    """
    unseen = []
    for name, value in subject.constants.items():
        if (results := subject.attempt({name: 10 * value})) is None:
            continue  # the reference refuses that value, so it does matter
        gaps = {n: gap(results[n], x) for n, x in subject.expected.items()}
        moved = {n: x > 2 * found.allowances.get(n, 0.0) for n, x in gaps.items()}
        found.coupled += [n for n, x in moved.items() if 2 * x.sum() > x.size]
        unseen += [name] * (not any(x.any() for x in moved.values()))
    return unseen
