"""Signing off a JAX port of a model. Importing this, for `tap`, loads neither JAX nor NumPy."""

from collections.abc import Callable
from typing import Any

active: Callable[..., Any] | None = None  # what `tap` does, while a replay runs


def tap[T](path: str, x: T, *index: Any, input: bool = False, spec: Any = None) -> T:
    """Says that `x` is the output of the golden model's module `path`. Go on with the result.

    Outside a replay it is `x` itself. In one, `x` is judged, and the result is the golden value.
    `x` is an array or a pytree, in any shape of the right size. `input=True` says that it is the
    module's first argument instead, for which the parent answers. A path may name a parameter,
    whose gradient is then judged.

    Each `{}` in `path` takes one of `index`, which may be traced, as under `lax.scan`. With no
    index, the tap's runs are counted. Under `shard_map`, `spec` says how `x` is split.
    """
    return x if active is None else active(path, x, index, input, spec)
