"""The online softmax on one block of scores, as functions of register arrays.

Scores are float32 (64, keys), and a value for each row is float32 (64,).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu import registers
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa.attention.problem import Spec

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # row_max before any key; finite, so that differences are not NaN
_LARGE_EXPONENT = 2.0**25  # beyond it, rounding the shift could more than double the probs


class RowState(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array  # this lane's part of the sum; see `registers.partial_row_sum`


def initial_state() -> RowState:
    return RowState(registers.full(LOWEST), registers.full(0.0))


def scale_log2(spec: Spec) -> float:
    """The positive factor that takes the results of `modify_scores` to base-2 exponents."""
    if spec.softcap is not None:
        return spec.softcap * LOG2_E
    return LOG2_E * (spec.scale if _folds_scale(spec) else 1.0)


def _folds_scale(spec: Spec) -> bool:
    return spec.scale > 1e-20


def modify_scores(spec: Spec, qk: jax.Array) -> jax.Array:
    """Applies what cannot be folded into `scale_log2`."""
    if spec.softcap is not None:
        return _tanh(qk * (spec.scale / spec.softcap))
    return qk if _folds_scale(spec) else qk * spec.scale


def _tanh(x: jax.Array) -> jax.Array:
    # The hardware's tanh has 11 bits, and the cap would multiply its error.
    square = x * x
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return jnp.where(square < 1 / 32, series, 1.0 - 2.0 / (jnp.exp2(x * (2 * LOG2_E)) + 1.0))


def _exponent(row_max: jax.Array, scale_log2: float) -> tuple[jax.Array, jax.Array]:
    """A row's probs are exp2(factor * score - shift), which is one fused multiply-add.

    The shift's rounding is common to the row, so it cancels. For a huge row_max it could overflow
    the probs, so the factor becomes a power of two, which makes the shift exact. At that size
    unequal scores are so far apart that either factor gives the same probs.
    """
    large = jnp.abs(row_max) > _LARGE_EXPONENT / scale_log2
    factor = jnp.where(large, 2.0 ** math.ceil(math.log2(scale_log2)), scale_log2)
    return factor, registers.rounded_product(row_max, factor)


class Step(NamedTuple):
    """One block's step of the online softmax, in stages that a kernel can spread out."""

    row_max: jax.Array
    factor: jax.Array
    shift: jax.Array
    rescale: jax.Array  # for the sums over the earlier blocks
    old_row_sum: jax.Array

    def probs(self, scores: jax.Array) -> jax.Array:
        return jnp.exp2(
            scores * broadcast_rows(self.factor, scores) - broadcast_rows(self.shift, scores)
        )

    def end(self, probs: jax.Array) -> RowState:
        row_sum = self.old_row_sum * self.rescale + registers.partial_row_sum(probs)
        return RowState(self.row_max, row_sum)


def begin(state: RowState, scores: jax.Array, scale_log2: float) -> Step:
    row_max = jnp.maximum(state.row_max, registers.row_max(scores))
    factor, shift = _exponent(row_max, scale_log2)
    return Step(
        row_max,
        factor,
        shift,
        jnp.exp2(_exponent(state.row_max, scale_log2)[1] - shift),
        state.row_sum,
    )


def normalise(
    state: RowState, scale_log2: float, sink: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The factor for a row's output accumulator, and its LSE. A row with no key gets 0 and -inf."""
    row_sum = registers.total_row_sum(state.row_sum)
    empty = row_sum == 0.0
    factor = jnp.where(empty, 0.0, 1.0 / row_sum)
    shift = registers.rounded_product(state.row_max, registers.full(scale_log2))
    lse = jnp.where(empty, -jnp.inf, shift * math.log(2) + jnp.log(row_sum))
    if sink is None:
        return factor, lse
    top = jnp.maximum(jnp.maximum(lse, sink), LOWEST)
    keys = jnp.exp(lse - top)
    both = keys + jnp.exp(sink - top)
    return jnp.where(empty, 0.0, factor * keys / both), jnp.where(empty, sink, top + jnp.log(both))


def dscores_factor(spec: Spec, scores: jax.Array, probs: jax.Array) -> jax.Array:
    """The gradient for q k^T is this * (dprobs - delta) * `spec.scale`. `scores` are unmasked."""
    return probs if spec.softcap is None else probs * (1.0 - scores * scores)
