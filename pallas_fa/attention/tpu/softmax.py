"""The mathematics of attention on one block of scores, as functions of arrays.

A value that belongs to a row is held in all 128 lanes of that row.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Spec
from pallas_fa.attention.tpu.tiling import LANES

LOG2_E = math.log2(math.e)
LOWEST = -1e38  # a row's peak before it has seen a key; finite, so that differences are not NaN
# Weights may exceed 1 by this much: float32 and bfloat16 have the range, and lose few bits to it.
_LARGEST_WEIGHT = 2.0**32
_CHECKED_ROWS = 32  # at a time: four chains of selects, and a short reduction after them


class Scoring(NamedTuple):
    """A weight is exp2(gain * shape(q k^T)), with a positive gain."""

    factor: float
    capped: bool
    gain: float

    @classmethod
    def of(cls, spec: Spec) -> Scoring:
        if spec.softcap is not None:
            return cls(spec.scale / spec.softcap, True, spec.softcap * LOG2_E)
        if spec.scale > 1e-20:
            return cls(1.0, False, spec.scale * LOG2_E)
        return cls(spec.scale, False, LOG2_E)

    def shape(self, products: jax.Array) -> jax.Array:
        scores = products if self.factor == 1 else products * self.factor
        return jnp.tanh(scores) if self.capped else scores


def across(rows: jax.Array, like: jax.Array) -> jax.Array:
    """Each row's value in as many lanes as `like` has."""
    width = like.shape[-1]
    if width > LANES:
        rows = jnp.concatenate([rows] * -(-width // LANES), axis=-1)
    return rows if rows.shape[-1] == width else rows[..., :width]


def along_rows(lanes: jax.Array) -> jax.Array:
    """(1, rows) as (rows, 128)."""
    return jnp.broadcast_to(lanes, (LANES, lanes.shape[1])).T


def weigh(scores: jax.Array, peak: jax.Array, gain: float) -> tuple[jax.Array, jax.Array]:
    """The weights relative to `peak`, and each lane's share of their sum."""
    weights = jnp.exp2((scores - across(peak, scores)) * gain)
    columns = lax.split(weights, [LANES] * (weights.shape[-1] // LANES), weights.ndim - 1)
    return weights, functools.reduce(jnp.add, columns)


def raise_peak(scores: jax.Array, peak: jax.Array, gain: float) -> tuple[jax.Array, jax.Array]:
    """The peak after a block, and the factor that brings earlier sums to it."""
    higher = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    return higher, jnp.exp2((peak - higher) * gain)


def any_too_large(shares: jax.Array) -> jax.Array:
    """Whether a peak was too low. NaN does not count: a higher peak would not cure it."""
    found = jnp.zeros((_CHECKED_ROWS, LANES), jnp.float32)
    for part in lax.split(shares, [_CHECKED_ROWS] * (len(shares) // _CHECKED_ROWS)):
        found = jnp.where(part > _LARGEST_WEIGHT, 1, found)
    return found.max() > 0


def normalise(
    peak: jax.Array, shares: jax.Array, gain: float, sink: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The factor for a row's weighted sum, and its LSE. With no key or sink, that is -inf."""
    total = jnp.broadcast_to(shares.sum(axis=-1, keepdims=True), peak.shape)
    top = peak * (gain / LOG2_E)
    if sink is None:
        return _reciprocal(total), top + jnp.log(total)
    higher = jnp.maximum(jnp.maximum(top, sink), LOWEST)
    decay = jnp.exp(top - higher)
    total = total * decay + jnp.exp(sink - higher)
    return decay * _reciprocal(total), higher + jnp.log(total)


def _reciprocal(total: jax.Array) -> jax.Array:
    """A total is 0, in a row whose sum is 0 too, or at least 1: no special case of 1 / x arises."""
    total = jnp.maximum(total, 0.5)
    guess = pltpu.reciprocal(total, approx=True)
    return guess * (2 - total * guess)
