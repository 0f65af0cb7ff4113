"""The router's three stages in plain JAX. Experts lie along the last axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_fa.router.problem import GROUP_SCORES, SCORINGS
from pallas_fa.topk.keys import MIN_KEY

FLOAT_MAX = float(np.finfo(np.float32).max)


def _check(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}")


def _flip_negatives(bits: jax.Array) -> jax.Array:
    # On an H100, `topk.keys`' select slows the router by 2%, and this form slows top_k by 1.6%.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def to_key(scores: jax.Array) -> jax.Array:
    """int32 keys that sort as the float32 `scores` do, which must not hold NaN."""
    return _flip_negatives(lax.bitcast_convert_type(scores, jnp.int32))


def from_key(keys: jax.Array) -> jax.Array:
    """The inverse of `to_key`."""
    return lax.bitcast_convert_type(_flip_negatives(keys), jnp.float32)


def clip_finite(x: jax.Array) -> jax.Array:
    """Pulls infinities in to the largest floats, so that differences are never inf - inf."""
    return jnp.minimum(jnp.maximum(x, -FLOAT_MAX), FLOAT_MAX)


def sqrt_softplus(
    x: jax.Array,
    shift: float | jax.Array = 0.0,
    reciprocal: Callable[[jax.Array], jax.Array] = lambda x: 1 / x,
) -> jax.Array:
    """sqrt(softplus(x) / exp(shift)), which underflows only if the result does. Kernels use it too.

    `shift` is 0, or for a negative x anything from x to 0. With e = exp(-|x|), softplus is
    max(x, 0) + e * ratio, and ratio = log1p(e) / e comes from the series of atanh(e / (2 + e)).
    """
    negative = x < 0
    e = jnp.exp(jnp.where(negative, x, 0 - x))
    inverse = reciprocal(2 + e)
    square = (e * inverse) * (e * inverse)
    series = square * (2 / 15) + 2 / 13
    for odd in range(11, 0, -2):
        series = series * square + 2 / odd
    ratio = series * inverse
    root = jnp.sqrt(jnp.where(negative, ratio, x + e * ratio))
    return root * jnp.exp(0.5 * (jnp.where(negative, x, 0) - shift))


def score(
    routed: jax.Array, bias: jax.Array | None = None, *, scoring: str = "sigmoid"
) -> jax.Array:
    """The float32 scores that experts compete on: the gates of `routed`, plus `bias`."""
    x = routed.astype(jnp.float32)
    _check("scoring", scoring, SCORINGS)
    if scoring == "sigmoid":
        scores = jax.nn.sigmoid(x)
    elif scoring == "softmax":
        scores = jax.nn.softmax(clip_finite(x))
    else:
        scores = sqrt_softplus(clip_finite(x))
    return scores if bias is None else scores + bias


def select(
    scores: jax.Array, k: int, *, n_groups: int = 1, top_groups: int = 1, group_score: str = "top2"
) -> jax.Array:
    """The int32 indices of the k best `scores`, best first, ties to the lower index.

    NaN counts as -inf. Only experts in the `top_groups` best of `n_groups` equal groups can be
    chosen. A group scores the sum of its best two, or with `group_score="max"` its best one. Tied
    groups also go to the lower index.
    """
    _check("group_score", group_score, GROUP_SCORES)
    keys = _ranking_keys(scores)
    if top_groups < n_groups:
        grouped = keys.reshape(*keys.shape[:-1], n_groups, keys.shape[-1] // n_groups)
        best = from_key(lax.top_k(grouped, {"max": 1, "top2": 2}[group_score])[0])
        winners = lax.top_k(_ranking_keys(best.sum(-1)), top_groups)[1]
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
    _check("scoring", scoring, SCORINGS)
    x = clip_finite(logits.astype(jnp.float32))
    if scoring != "softmax":
        shared = x[..., x.shape[-1] - n_shared :]
        x = jnp.concatenate([jnp.take_along_axis(x, indices, -1), shared], -1)
    if scoring == "sqrtsoftplus":
        shift = lax.stop_gradient(jnp.minimum(x.max(-1, keepdims=True), 0))
        gates = sqrt_softplus(x, shift if renormalize else 0.0)
        gates = gates / gates.sum(-1, keepdims=True) if renormalize else gates
    elif scoring == "sigmoid":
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
