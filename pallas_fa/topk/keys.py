"""Values as int32 keys that sort in IEEE total order: -NaN, -inf, ..., -0, +0, ..., +inf, +NaN.

The kernels only ever see integers, so no NaN payload, signed zero or subnormal can be lost.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

MIN_KEY = np.int32(np.iinfo(np.int32).min)  # below the key of -inf: padding, and masked entries
NO_INDEX = np.int32(np.iinfo(np.int32).max)  # an index that loses every tie
MAX_WIDTH = 1024  # of a row that a kernel keeps on chip and unrolls over

type Pair = tuple[jax.Array, jax.Array]  # values or keys, and their int32 indices


def storage(dtype: DTypeLike) -> np.dtype:
    """The signed integers that a kernel reads and writes in place of `dtype`."""
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")


def encode(stored: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The keys of `dtype` values, given as they are or as their `storage`."""
    if stored.dtype != storage(dtype):
        stored = lax.bitcast_convert_type(stored, storage(dtype))
    return _reorder(stored.astype(jnp.int32), dtype)


def decode(keys: jax.Array, dtype: DTypeLike, stored: DTypeLike) -> jax.Array:
    """The inverse of `encode`, as an array of `stored`."""
    bits = _reorder(keys, dtype).astype(storage(dtype))
    return bits if bits.dtype == stored else lax.bitcast_convert_type(bits, stored)


def _reorder(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(bits < 0, bits ^ NO_INDEX, bits)
    return bits ^ MIN_KEY if jnp.issubdtype(dtype, jnp.unsignedinteger) else bits
