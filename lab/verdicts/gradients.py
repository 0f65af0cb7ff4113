"""The gradients of a NumPy reference, which JAX takes in float64 by following its calls."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.scipy.special
import numpy as np

from lab.verdicts.findings import Tensors
from npu_runner.ops.custom import case as custom
from npu_runner.worker import one_line

type Reference = Callable[..., Any]


def with_gradients(reference: Reference, of: Sequence[str], wrt: Sequence[str]) -> Reference:
    """Also takes the cotangent dR of each result R in `of`, and returns dX for each X in `wrt`."""

    def differentiated(**given: Any) -> dict[str, Any]:
        cotangents = {name: given.pop(f"d{name}") for name in of}
        copies = {name: x.copy() for name, x in given.items() if isinstance(x, np.ndarray)}
        results = dict(custom.named_results(reference(**given | copies)))
        for name, cotangent in cotangents.items():
            if name not in results or np.shape(results[name]) != np.shape(cotangent):
                shapes = ", ".join(f"{key} {np.shape(x)}" for key, x in results.items())
                given_shape = np.shape(cotangent)
                raise ValueError(f"d{name} has shape {given_shape}; the results are {shapes}")
        try:
            gradients, again = _pull_back(reference, given, cotangents, wrt)
            # JAX has no views, so a write through one would be lost.
            if not all(np.allclose(x, results[n], equal_nan=True) for n, x in again.items()):
                raise ValueError("it gets other results, as from a write through a view")
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(
                f"JAX cannot follow the reference ({one_line(error)}); let it take "
                f"d{of[0]} and return its gradients itself"
            ) from error
        return results | gradients

    return differentiated


def _pull_back(
    reference: Reference, given: dict[str, Any], cotangents: Tensors, wrt: Sequence[str]
) -> tuple[dict[str, np.ndarray], Tensors]:
    """The gradients, and the results that they are of."""

    def forward(arrays: dict[str, Any]) -> dict[str, Any]:
        # Every float array is JAX's, so that any of them can be assigned to.
        floats = {name: jax.numpy.asarray(x) for name, x in given.items() if _is_float(x)}
        results = custom.named_results(reference(**given | _wrapped(floats | arrays)))
        return {name: _plain(results[name]) for name in cotangents}

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        results, pull_back = jax.vjp(forward, {name: given[name] for name in wrt})
        (found,) = pull_back({n: np.asarray(x, results[n].dtype) for n, x in cotangents.items()})
        return {f"d{name}": np.asarray(found[name]) for name in wrt}, jax.device_get(results)


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _plain(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.array if isinstance(x, _Followed) else x, tree)


def _wrapped(tree: Any) -> Any:
    """Floats stay JAX's. Anything else has no gradient, and so is NumPy's again."""

    def wrap(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return _Followed(x) if jax.numpy.issubdtype(x.dtype, np.inexact) else np.asarray(x)

    return jax.tree.map(wrap, tree)


def _follow(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _wrapped(function(*_plain(args), **_plain(kwargs)))


class _Followed(np.lib.mixins.NDArrayOperatorsMixin):
    """A JAX array that turns each NumPy or SciPy call on it into JAX's of the same name."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name, (out,) = ufunc.__name__, kwargs.pop("out", (None,))
        in_jax = getattr(jax.numpy, name, None) or getattr(jax.scipy.special, name)
        function = in_jax if method == "__call__" else getattr(in_jax, method)
        result = _follow(function, *args, **kwargs)
        if out is None:
            return result
        out[...] = result
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        path = f"{function.__module__}.{function.__name__}"
        return _follow(operator.attrgetter(path)(jax), *args, **kwargs)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("it makes a plain array of a value that has a gradient")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.array, name)
        return (lambda *a, **k: _follow(value, *a, **k)) if callable(value) else _wrapped(value)

    def __getitem__(self, index: Any) -> Any:
        return _follow(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array = self.array.at[index].set(_plain(value))

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Any:
        return (self[at] for at in range(len(self)))
