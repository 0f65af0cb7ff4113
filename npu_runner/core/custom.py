"""The stored form of a case of any op: inputs, constants, and what its reference made of them.

The reference runs once, when the case is made, so that judging a store never runs code. Inputs
and constants keep their own names, and a name with a dot is the lab's (docs/store.md lists them).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu_runner.core import allowance
from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays, as_stored, dtype_name
from npu_runner.store import Json

ARGUMENTS, OUTPUTS, PRECISION = "op.arguments", "op.outputs", "op.precision"
RTOL, ATOL, UNSEEN = "op.rtol", "op.atol", "op.unseen"
EXPECTED, ALLOWANCE = "expected.", "allowance."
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
) -> tuple[dict[str, Json], Arrays]:
    """The parameters and tensors for `Store.write_case(name, CUSTOM_OP, ...)`, or ValueError.

    `given` holds NumPy arrays and JSON constants, in the order of the reference's parameters.
    The reference gets them by name, floats as float64. `precision` is the dtype that a kernel may
    round to, by default each input's own. `rtol` and `atol` replace the derived allowance.
    `widen` makes a stored float array float64, which NumPy cannot do without ml_dtypes.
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
    coarsest = precision or max(
        precisions.values(), key=allowance.EPS.__getitem__, default="float32"
    )
    inputs = tensors | {name: widen(tensors[name]) for name in floats}

    def call(arrays: Arrays, changed: Arguments = constants) -> Arrays:
        copies = {name: x.copy() for name, x in arrays.items()}  # it may write into them
        return _as_arrays(reference(**copies, **{n: _frozen(x) for n, x in changed.items()}))

    def evaluate(arrays: Arrays, changed: Arguments = constants) -> Arrays:
        return {n: widen(x) if _is_float(x) else x for n, x in call(arrays, changed).items()}

    expected, dtypes = evaluate(inputs), {}
    for name, again in call(inputs).items():
        dtypes[name] = _result_dtype(again, coarsest)
        if not np.array_equal(widen(again), widen(expected[name]), equal_nan=True):
            raise ValueError(
                f"the reference's {name} changes from call to call; make its random values an input"
            )
    params = {**constants, ARGUMENTS: list(given), OUTPUTS: list(map(list, dtypes.items()))}
    params[PRECISION] = coarsest
    stored = tensors | {EXPECTED + name: x for name, x in expected.items()}
    if rtol is not None or atol is not None:
        return params | tolerances(rtol, atol), stored
    try:
        allowed = allowance.derive(evaluate, inputs, expected, precisions)
    except ValueError as error:
        raise ValueError(
            f"{error}, on inputs that were moved by one rounding to derive the allowance; let it "
            "take those, or give rtol or atol"
        ) from error
    params[UNSEEN] = [
        name
        for name, value in constants.items()
        if isinstance(value, float) and value
        if _hardly_matters(
            lambda x: evaluate(inputs, {**constants, **x}), name, value, expected, allowed
        )
    ]
    most = np.finfo(np.float32).max
    return params, stored | {
        ALLOWANCE + name: np.asarray(np.minimum(x, most), np.float32) for name, x in allowed.items()
    }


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


def _hardly_matters(
    evaluate: Callable[[Arguments], Arrays],
    name: str,
    value: float,
    expected: Arrays,
    allowed: Arrays,
) -> bool:
    """Whether a kernel with ten times this constant could pass, as with eps on large inputs."""
    try:
        with np.errstate(all="ignore"):
            results = evaluate({name: 10 * value})
            gaps = {n: np.subtract(results[n], x, dtype=np.float64) for n, x in expected.items()}
    except Exception:  # the reference refuses that value, so it does matter
        return False
    return not any((np.abs(gap) > 2 * allowed[n]).any() for n, gap in gaps.items())
