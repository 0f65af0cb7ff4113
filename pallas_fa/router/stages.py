"""The router's three stages in plain JAX. Experts lie along the last axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_fa.topk.keys import MIN_KEY, decode, encode

FLOAT_MAX = float(np.finfo(np.float32).max)


def to_key(scores: jax.Array) -> jax.Array:
    """int32 keys that sort as the float32 `scores` do, which must not hold NaN."""
    return encode(scores, jnp.float32)


def from_key(keys: jax.Array) -> jax.Array:
    """The inverse of `to_key`."""
    return decode(keys, jnp.float32, jnp.float32)


def clip_finite(x: jax.Array) -> jax.Array:
    """Pulls infinities in to the largest floats, so that differences are never inf - inf."""
    return jnp.minimum(jnp.maximum(x, -FLOAT_MAX), FLOAT_MAX)


def score(
    routed: jax.Array, bias: jax.Array | None = None, *, scoring: str = "sigmoid"
) -> jax.Array:
    """The float32 scores that experts compete on: sigmoid or softmax of `routed`, plus `bias`."""
    x = routed.astype(jnp.float32)
    scores = jax.nn.softmax(clip_finite(x)) if scoring == "softmax" else jax.nn.sigmoid(x)
    return scores if bias is None else scores + bias


def select(scores: jax.Array, k: int, *, n_groups: int = 1, top_groups: int = 1) -> jax.Array:
    """The int32 indices of the k best `scores`, best first, ties to the lower index.

    NaN counts as -inf. Only experts in the `top_groups` best of `n_groups` equal groups can be
    chosen; a group scores the sum of its best two, and tied groups also go to the lower index.
    """
    keys = _ranking_keys(scores)
    if top_groups < n_groups:
        grouped = keys.reshape(*keys.shape[:-1], n_groups, keys.shape[-1] // n_groups)
        top2 = from_key(lax.top_k(grouped, 2)[0])
        winners = lax.top_k(_ranking_keys(top2.sum(-1)), top_groups)[1]
        kept = (winners[..., None] == jnp.arange(n_groups, dtype=jnp.int32)).any(-2)
        keys = jnp.where(kept[..., None], grouped, MIN_KEY).reshape(keys.shape)
    return lax.top_k(keys, k)[1]


def _ranking_keys(scores: jax.Array) -> jax.Array:
    scores = scores.astype(jnp.float32)
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    return jnp.where(scores == 0, 0, to_key(scores))  # -0 ties with +0


def finalize(
    logits: jax.Array,
    indices: jax.Array,
    *,
    n_shared: int = 0,
    scale: float | jax.Array = 1.0,
    scoring: str = "sigmoid",
    renormalize: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The weights of the experts in `indices` and of the shared ones, in the dtype of `logits`."""
    x = clip_finite(logits.astype(jnp.float32))
    if scoring == "sigmoid":
        shared = x[..., x.shape[-1] - n_shared :]
        x = jnp.concatenate([jnp.take_along_axis(x, indices, -1), shared], -1)
        # Dividing in the log domain keeps the ratios when every gate underflows.
        gates = jax.nn.softmax(jax.nn.log_sigmoid(x)) if renormalize else jax.nn.sigmoid(x)
    elif renormalize:
        # The row's denominator cancels, unless it is NaN.
        poisoned = jnp.isnan(x).any(-1, keepdims=True)
        gates = jax.nn.softmax(jnp.where(poisoned, jnp.nan, jnp.take_along_axis(x, indices, -1)))
    else:
        gates = jnp.take_along_axis(jax.nn.softmax(x), indices, -1)
    weights = (gates * scale).astype(logits.dtype)
    k = indices.shape[-1]
    return weights[..., :k], weights[..., k:]
