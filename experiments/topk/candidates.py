"""The six candidates of the published top-k probe, written from its description.

They are exact on the probe's inputs, which have no ties, and promise nothing more. The library's
own methods, in `pallas_fa.topk.tpu.methods`, are exact on every input.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.topk import keys
from pallas_fa.topk.keys import Pair
from pallas_fa.topk.tpu import tiles

_LOWEST_FINITE = np.finfo(np.float32).min


def masked(x: jax.Array, k: int) -> Pair:
    """k rounds of the row's maximum, then the lowest free index that holds it."""
    lane = tiles.iota(x.shape, 1).astype(jnp.float32)  # the lanes reduce only floats
    free = jnp.ones(x.shape, bool)
    values, indices = [], []
    for _ in range(k):
        values.append(jnp.max(jnp.where(free, x, -jnp.inf), axis=1, keepdims=True))
        holders = jnp.where(free & (x == values[-1]), lane, x.shape[1])
        indices.append(jnp.min(holders, axis=1, keepdims=True))
        free &= lane != indices[-1]
    return tiles.join(values, 1), tiles.join(indices, 1).astype(jnp.int32)


def lifted(x: jax.Array, k: int) -> Pair:
    """Winners become -inf. Once only -inf is left, the row's own are lifted above those."""
    lane, empty = tiles.iota(x.shape, 1), x == -jnp.inf
    count = jnp.sum(jnp.where(empty, 0.0, 1.0), axis=1, keepdims=True)
    values: list[jax.Array] = []
    indices: list[jax.Array] = []
    for j in range(k):
        if j:
            x = jnp.where(empty & (jnp.maximum(count, 1) == j), _LOWEST_FINITE, x)
            x = jnp.where(lane == indices[-1], -jnp.inf, x)
        values.append(jnp.max(x, axis=1, keepdims=True))
        indices.append(jnp.argmax(x, axis=1, keepdims=True))
    real = lane[:, :k].astype(jnp.float32) < count
    return jnp.where(real, tiles.join(values, 1), -jnp.inf), tiles.join(indices, 1)


def rank(x: jax.Array, k: int) -> Pair:
    """Each element counts how many beat it, in width - 1 rotations of the row."""
    key, lane = keys.encode(x, x.dtype), tiles.iota(x.shape, 1)
    ranks = jnp.zeros_like(key)
    for by in range(1, x.shape[1]):
        other = pltpu.roll(key, by, 1)
        ranks += ((other > key) | ((other == key) & (lane >= by))).astype(jnp.int32)
    places = lane.astype(jnp.float32)
    holders = [jnp.max(jnp.where(ranks == j, places, 0), axis=1, keepdims=True) for j in range(k)]
    indices = tiles.join(holders, 1).astype(jnp.int32)
    return tiles.gather(x, indices, 1), indices


_unstable = functools.partial(lax.top_k, is_stable=False)

# The published name -> the function, and whether it runs inside a Pallas kernel.
CANDIDATES: dict[str, tuple[Callable[..., Pair], bool]] = {
    "xla_unstable": (_unstable, False),
    "xla_stable": (lax.top_k, False),
    "pallas_lax_top_k": (_unstable, True),
    "pallas_mask_selected": (masked, True),
    "pallas_lifted": (lifted, True),
    "pallas_rank_count": (rank, True),
}
