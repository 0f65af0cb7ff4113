"""Prefix sums, searches and sorts of a plan's small tables, in NumPy or as few XLA kernels."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.attention.problem import Ints

_DENSE_LIMIT = 1 << 21  # up to this many comparisons, one fused reduction beats a scan or a search


def array_module(*arrays: object) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def running_total(values: Ints) -> Ints:
    """Along the last axis."""
    if values.shape[-1] == 1:
        return values
    if isinstance(values, np.ndarray) or values.size * values.shape[-1] > _DENSE_LIMIT:
        return values.cumsum(axis=-1)
    index = jnp.arange(values.shape[-1])
    return jnp.where(index[:, None] >= index, values[..., None, :], 0).sum(axis=-1, dtype=jnp.int32)


def count_up_to(ascending: Ints, values: Ints) -> Ints:
    """How many of `ascending` are at most each value."""
    if array_module(ascending, values) is np:
        return np.searchsorted(ascending, values, side="right")
    dense = len(ascending) * len(values) <= 16 * _DENSE_LIMIT
    method = "compare_all" if dense else "scan_unrolled"
    return jnp.searchsorted(ascending, values, side="right", method=method)


def sorted_order(keys: Ints) -> Ints:
    """A stable argsort along the last axis."""
    if isinstance(keys, np.ndarray) or keys.shape[-1] ** 2 > 2 * _DENSE_LIMIT:
        return array_module(keys).argsort(keys, stable=True)
    if keys.ndim > 1:
        return jax.vmap(sorted_order)(keys)
    keys, index = jax.lax.optimization_barrier(keys), jnp.arange(len(keys))
    rank = (keys - (index < index[:, None]) < keys[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.zeros_like(index).at[rank].set(index, unique_indices=True, mode="promise_in_bounds")
