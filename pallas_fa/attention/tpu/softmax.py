"""The online softmax on one block of scores (..., rows, keys), as functions of arrays.

row_max is (..., rows, 128), the same in every lane. row_sum holds a partial sum in each lane.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_fa._math import LOG2_E, cdiv
from pallas_fa.attention.problem import Lse, Operands, Spec
from pallas_fa.attention.scores import FLOAT_MAX, ScoreMod
from pallas_fa.attention.tpu.tiling import LANES

LOWEST = -1e38  # row_max before the first key; finite, so that differences are not NaN
# Unnormalised probs may exceed 1 by this much: float32 and bfloat16 have the range for it.
_LARGEST_PROB = 2.0**32
_CHECKED_ROWS = 32  # at a time: four chains of selects, and a short reduction after them


def score_mod(spec: Spec, operands: Operands) -> ScoreMod:
    return ScoreMod(spec, natural=operands.bias is not None or operands.alibi_slopes is not None)


def lowest(mod: ScoreMod) -> float:
    """row_max before the first key. A bias may hold the lowest float32 for a whole row."""
    return -FLOAT_MAX if mod.natural else LOWEST


def tile_lanes(rows: jax.Array, like: jax.Array) -> jax.Array:
    """Each row's value in as many lanes as `like` has."""
    width = like.shape[-1]
    if width > LANES:
        rows = jnp.concatenate([rows] * cdiv(width, LANES), axis=-1)
    return rows if rows.shape[-1] == width else rows[..., :width]


def lanes_to_rows(lanes: jax.Array) -> jax.Array:
    """(1, rows) as (rows, 128)."""
    return jnp.broadcast_to(lanes, (LANES, lanes.shape[1])).T


def exponentiate(
    scores: jax.Array, row_max: jax.Array, scale_log2: float
) -> tuple[jax.Array, jax.Array]:
    """The unnormalised probs, and their row_sum."""
    probs = jnp.exp2((scores - tile_lanes(row_max, scores)) * scale_log2)
    columns = lax.split(probs, [LANES] * (probs.shape[-1] // LANES), probs.ndim - 1)
    return probs, functools.reduce(jnp.add, columns)


def update_max(
    scores: jax.Array, row_max: jax.Array, scale_log2: float
) -> tuple[jax.Array, jax.Array]:
    """row_max after a block, and the factor that rescales the accumulators to it."""
    new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
    return new_max, jnp.exp2((row_max - new_max) * scale_log2)


def any_too_large(row_sum: jax.Array) -> jax.Array:
    """Whether a stale row_max was too low. NaN does not count: a higher one would not cure it."""
    found = jnp.zeros((_CHECKED_ROWS, LANES), jnp.float32)
    for part in lax.split(row_sum, [_CHECKED_ROWS] * (len(row_sum) // _CHECKED_ROWS)):
        found = jnp.where(part > _LARGEST_PROB, 1, found)
    return found.max() > 0


def finalize(
    row_max: jax.Array, row_sum: jax.Array, mod: ScoreMod, sink: jax.Array | None
) -> tuple[jax.Array, Lse]:
    """The factor that normalises a row's output, and its LSE: -inf with no key or sink."""
    row_sum = jnp.broadcast_to(row_sum.sum(axis=-1, keepdims=True), row_max.shape)
    top = max_score = row_max * (mod.scale_log2 / LOG2_E)
    if sink is None:
        factor = _reciprocal(row_sum)
    else:
        top = jnp.maximum(jnp.maximum(max_score, sink), lowest(mod))
        rescale = jnp.exp(max_score - top)
        row_sum = row_sum * rescale + jnp.exp(sink - top)
        factor = rescale * _reciprocal(row_sum)
    return factor, (top, jnp.log(row_sum)) if mod.spec.split_lse else top + jnp.log(row_sum)


def _reciprocal(row_sum: jax.Array) -> jax.Array:
    """One Newton step. row_sum is at least 1, or 0 in an empty row, whose output is 0 anyway."""
    row_sum = jnp.maximum(row_sum, 0.5)
    guess = pltpu.reciprocal(row_sum, approx=True)
    return guess * (2 - row_sum * guess)
