"""Passing whole arrays through a function on the host, from inside any JAX transformation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.sharding import PartitionSpec

type Arrays = list[Any]
type HostFunction = Callable[[Arrays, list[int]], tuple[Arrays, int]]


def through(function: HostFunction, arrays: Arrays, numbers: Sequence[Any]) -> tuple[Arrays, Any]:
    """`function` gets the arrays and the numbers, and gives arrays of their kind and a number.

    It runs once for all devices, and once for a whole `vmap`.
    """
    axes = jax.sharding.get_abstract_mesh().manual_axes
    is_first = jnp.asarray(lax.axis_index(axes) == 0 if axes else True)

    def on_host(is_first: Any, arrays: Arrays, numbers: Arrays) -> tuple[Arrays, np.ndarray]:
        arrays, number = list(map(np.asarray, arrays)), 0
        found = [np.zeros_like(x) for x in arrays]
        if np.all(is_first):
            found, number = function(arrays, [int(np.ravel(x)[0]) for x in numbers])
        found = [np.asarray(y).astype(x.dtype) for x, y in zip(arrays, found, strict=True)]
        return found, np.full(np.shape(is_first), number, np.int32)

    if not any(isinstance(x, jax.core.Tracer) for x in (~is_first, *arrays, *numbers)):
        found, number = on_host(is_first, arrays, list(numbers))  # with nothing to compile
        return list(map(_placed_like, arrays, found)), jnp.asarray(number)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    shapes_out = shapes, jax.ShapeDtypeStruct((), jnp.int32)
    given = is_first, arrays, list(numbers)
    results = jax.pure_callback(on_host, shapes_out, *given, vmap_method="broadcast_all")
    if axes:
        results = jax.tree.map(functools.partial(_from_first, is_first, axes), results)
    return list(map(_sharded_like, arrays, results[0])), results[1]


def gather(x: jax.Array, spec: PartitionSpec | None) -> jax.Array:
    """The whole array, of which `x` is this device's part under `shard_map`."""
    for dim, axes in enumerate(spec or ()):
        if axes:
            to = "varying" if unchecked_axes() else "invarying"
            x = lax.all_gather(x, axes, axis=dim, tiled=True, to=to)
    return x


def unchecked_axes() -> tuple[str, ...]:
    """Those of a `shard_map` with `check_vma=False`, where a gradient is the sum over devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return axes if axes and is_whole(lax.axis_index(axes)) else ()


def is_whole(x: Any) -> bool:
    """Whether it is the same on every device of a `shard_map`."""
    return not (isinstance(x, jax.Array) and jax.typeof(x).manual_axis_type.varying)


def own_part(whole: jax.Array, spec: PartitionSpec | None) -> jax.Array:
    for dim, axes in enumerate(spec or ()):
        if axes:
            size = whole.shape[dim] // lax.axis_size(axes)
            whole = lax.dynamic_slice_in_dim(whole, lax.axis_index(axes) * size, size, dim)
    return whole


def _from_first(is_first: jax.Array, axes: tuple[str, ...], x: jax.Array) -> jax.Array:
    return lax.psum(jnp.where(is_first, x, jnp.zeros_like(x)), axes).astype(x.dtype)


def _placed_like(x: jax.Array, y: np.ndarray) -> jax.Array:
    return jax.device_put(y, x.sharding if x.committed else None)


def _sharded_like(x: jax.Array, y: jax.Array) -> jax.Array:
    """On a mesh with explicit axes, the sharding is part of the type."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(y, sharding) if sharding.mesh.explicit_axes else y
