"""Calling a user's kernel or reference in this process, in whichever framework it is written."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from npu_runner.core.loading import FRAMEWORKS

type Values = Mapping[str, Any]
type Function = Callable[[Values], Values]  # from named arguments to named results

# By name, since only a process whose own code has loaded PyTorch may load this.
_IN_TORCH = "npu_runner.pytorch.in_process"


def of_values(values: Iterable[object]) -> set[str]:
    """ "torch" and "jax", if any of these arrays, functions or modules is theirs."""
    owners = [
        name
        for x in values
        for name in (
            x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", None),
            *(kind.__module__ for kind in type(x).__mro__),
        )
    ]
    return {FRAMEWORKS[top] for x in owners if (top := str(x).partition(".")[0]) in FRAMEWORKS}


def of_function(function: Any) -> set[str]:
    """Those that it belongs to or names."""
    while isinstance(function, functools.partial):
        function = function.func
    named: list[object] = [function]
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        named += [*found.nonlocals.values(), *found.globals.values()]
    return of_values(named)


def call(
    framework: str, function: Function, given: Values, wrt: Sequence[str], cotangents: Values
) -> Values:
    """The results, and dX for each X in `wrt`. `cotangents` go by their results' names."""
    if framework == "torch":
        return importlib.import_module(_IN_TORCH).call(function, given, wrt, cotangents)
    import jax

    def forward(leaves: Values) -> tuple[Values, Values]:
        results = function({**given, **leaves})
        return {name: x for name, x in results.items() if name in cotangents}, results

    leaves = {name: jax.numpy.asarray(given[name]) for name in wrt}
    pulled, pull_back, results = jax.vjp(forward, leaves, has_aux=True)
    (found,) = pull_back({n: jax.numpy.asarray(cotangents[n], x.dtype) for n, x in pulled.items()})
    return {**results, **{f"d{name}": x for name, x in found.items()}}


def in_float64(function: Function, given: Values, wrt: Sequence[str], cotangents: Values) -> Values:
    """As `call`, for a PyTorch reference. It gets and gives NumPy arrays."""
    return importlib.import_module(_IN_TORCH).call_in_float64(function, given, wrt, cotangents)


def has_torch() -> bool:
    return "torch" in sys.modules
