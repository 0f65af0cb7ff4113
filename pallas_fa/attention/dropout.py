"""Which weights dropout keeps: a counter-based hash of (key, sequence, head, query, key position).

No mask is stored. The backward pass hashes again, and every backend, tiling and mesh agrees.
Each sequence and head has two seeds, which start one Weyl sequence along the queries and one along
the keys. A weight's random bits are a mix of its two counters.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# The fractions of the golden ratio and of the square root of 2, made odd.
QUERY_STEP, KEY_STEP = 0x9E3779B9, 0x6A09E667
_MULTIPLIERS = 0x7FEB352D, 0x846CA68B  # of Chris Wellons's lowbias32


def _mix(x: jax.Array) -> jax.Array:
    """Only the result's high bits are well mixed."""
    x = x * np.uint32(_MULTIPLIERS[0])
    return (x ^ (x >> np.uint32(15))) * np.uint32(_MULTIPLIERS[1])


def _hash(x: jax.Array) -> jax.Array:
    x = _mix(x ^ (x >> np.uint32(16)))
    return x ^ (x >> np.uint32(16))


def seeds(key: jax.Array, batch: int, heads: int) -> jax.Array:
    """uint32 (batch, heads, 2). It reads only the key's bits, since rbg keys vary by platform."""
    state = jnp.arange(batch * heads * 2, dtype=jnp.uint32).reshape(batch, heads, 2)
    for word in jax.random.key_data(key):
        state = _hash(_hash(state + np.uint32(QUERY_STEP)) ^ word)
    return state


def counter(seed: jax.Array, index: ArrayLike, step: int) -> jax.Array:
    return seed + jnp.asarray(index).astype(jnp.uint32) * np.uint32(step)


def shift(seeds: jax.Array, first_query: ArrayLike, first_key: ArrayLike) -> jax.Array:
    """The seeds for a part of the sequences, whose indices count from these."""
    by_query = counter(seeds[..., 0], first_query, QUERY_STEP)
    return jnp.stack([by_query, counter(seeds[..., 1], first_key, KEY_STEP)], axis=-1)


def keep_by_counters(by_query: jax.Array, by_key: jax.Array, rate: float) -> jax.Array:
    return _mix(by_query ^ by_key) >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def keep(
    query_seed: jax.Array, key_seed: jax.Array, query: ArrayLike, key: ArrayLike, rate: float
) -> jax.Array:
    """True where a weight is kept. Indices count within the sequence, and all four broadcast."""
    by_query = counter(query_seed, query, QUERY_STEP)
    return keep_by_counters(by_query, counter(key_seed, key, KEY_STEP), rate)
