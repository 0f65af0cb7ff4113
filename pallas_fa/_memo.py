"""Skipping checks that an eager call has just passed, as in each layer of a decode step."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

_MOST_ENTRIES = 64
_MOST_BYTES = 1 << 20  # of an array that an entry keeps alive


class _Unknown(Exception):
    """An argument cannot be compared with an earlier one."""


class _Same:
    """A JAX array never changes, so it stands for its values."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


def _of_value(x: Any) -> object:
    if x is None or isinstance(x, bool | int | float | str | np.generic):
        return type(x), x
    if isinstance(x, tuple | list):
        return type(x), *map(_of_value, x)
    if isinstance(x, jax.core.Tracer):
        raise _Unknown
    if isinstance(x, jax.Array | np.ndarray) and x.nbytes <= _MOST_BYTES:
        return _Same(x) if isinstance(x, jax.Array) else (x.shape, x.dtype, x.tobytes())
    raise _Unknown


def _of_shape(x: Any) -> object:
    shaped = isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return (x.shape, x.dtype) if shaped else _of_value(x)


class Memo[T]:
    """The results of a check that raises on bad arguments. They must hold no array."""

    def __init__(self) -> None:
        self._results: dict[Hashable, T] = {}

    def __call__(self, check: Callable[[], T], static: Hashable, shapes: Any, values: Any) -> T:
        """`check()`, which depends on `static`, the arrays' `shapes` and dtypes, and `values`."""
        try:
            key: Hashable = static, *map(_of_shape, shapes), *map(_of_value, values)
            return self._results[key]
        except _Unknown:
            key = None
        except KeyError:
            if len(self._results) >= _MOST_ENTRIES:
                self._results.clear()
        result = check()
        if key:
            self._results[key] = result
        return result
