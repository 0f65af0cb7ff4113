"""The mathematics of attention on one block of scores, as functions of register arrays."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu import registers
from pallas_fa._gpu.registers import across
from pallas_fa.attention.problem import Spec

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # a row's peak before it has seen a key; finite, so that differences are not NaN
_LARGE_EXPONENT = 2.0**25  # beyond it, rounding peak * gain could more than double the weights


class RowState(NamedTuple):
    peak: jax.Array  # the largest score so far
    total: jax.Array  # this lane's share of the sum of exp2(gain * score - the rounded gain * peak)


def fresh_state() -> RowState:
    return RowState(registers.filled(LOWEST), registers.filled(0.0))


def gain(spec: Spec) -> float:
    """The positive factor that takes the results of `shape_scores` to base-2 exponents."""
    if spec.softcap is not None:
        return spec.softcap * LOG2_E
    return LOG2_E * (spec.scale if _folds_scale(spec) else 1.0)


def _folds_scale(spec: Spec) -> bool:
    return spec.scale > 1e-20


def shape_scores(spec: Spec, products: jax.Array) -> jax.Array:
    """Applies what cannot be folded into `gain`."""
    if spec.softcap is not None:
        return _tanh(products * (spec.scale / spec.softcap))
    return products if _folds_scale(spec) else products * spec.scale


def _tanh(x: jax.Array) -> jax.Array:
    # The hardware's tanh has 11 bits, and the cap would multiply its error.
    square = x * x
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return jnp.where(square < 1 / 32, series, 1.0 - 2.0 / (jnp.exp2(x * (2 * LOG2_E)) + 1.0))


def _exponent(peak: jax.Array, gain: float) -> tuple[jax.Array, jax.Array]:
    """A row's weights are exp2(factor * score - shift), which is one fused multiply-add.

    The shift's rounding is common to the row, so it cancels. For a huge peak it could overflow the
    weights, so the factor becomes a power of two: there, unequal scores are far apart either way.
    """
    large = jnp.abs(peak) > _LARGE_EXPONENT / gain
    factor = jnp.where(large, 2.0 ** math.ceil(math.log2(gain)), gain)
    return factor, registers.rounded_product(peak, factor)


class Step(NamedTuple):
    """One block's step of the online softmax, in stages that a kernel can spread out."""

    peak: jax.Array
    factor: jax.Array
    shift: jax.Array
    decay: jax.Array  # of the earlier blocks' weights
    earlier_total: jax.Array

    def weights(self, scores: jax.Array) -> jax.Array:
        return jnp.exp2(scores * across(self.factor, scores) - across(self.shift, scores))

    def end(self, weights: jax.Array) -> RowState:
        total = self.earlier_total * self.decay + registers.partial_row_sum(weights)
        return RowState(self.peak, total)


def begin(state: RowState, scores: jax.Array, gain: float) -> Step:
    peak = jnp.maximum(state.peak, registers.row_max(scores))
    factor, shift = _exponent(peak, gain)
    return Step(peak, factor, shift, jnp.exp2(_exponent(state.peak, gain)[1] - shift), state.total)


def normalise(state: RowState, gain: float, sink: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The factor for a row's weighted sum, and its LSE. A row with no key gets 0 and -inf."""
    total = registers.total_row_sum(state.total)
    empty = total == 0.0
    factor = jnp.where(empty, 0.0, 1.0 / total)
    shift = registers.rounded_product(state.peak, registers.filled(gain))
    lse = jnp.where(empty, -jnp.inf, shift * math.log(2) + jnp.log(total))
    if sink is None:
        return factor, lse
    top = jnp.maximum(jnp.maximum(lse, sink), LOWEST)
    keys = jnp.exp(lse - top)
    both = keys + jnp.exp(sink - top)
    return jnp.where(empty, 0.0, factor * keys / both), jnp.where(empty, sink, top + jnp.log(both))


def slopes(spec: Spec, scores: jax.Array, weights: jax.Array) -> jax.Array:
    """Times `spec.scale` * (dweights - delta), the gradient for q k^T. `scores` are unmasked."""
    return weights if spec.softcap is None else weights * (1.0 - scores * scores)
