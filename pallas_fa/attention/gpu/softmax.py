"""The online softmax on one block of scores, as functions of register arrays.

Scores are float32 (64, keys), and a value for each row is float32 (64,).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import registers
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.scores import FLOAT_MAX, LOG2_E, ScoreMod

_LARGE_EXPONENT = 2.0**25  # beyond it, rounding the shift could more than double the probs
# Of x, x^3, ... in a minimax fit of tanh over +-_TANH_RANGE. Its relative error is 1.1e-7.
_TANH_TERMS, _TANH_RANGE = (1.0, -0.33331901, 0.13278022, -0.047811847), 0.4

# row_max and log(row_sum). KV splits keep them apart: in their sum, a huge score rounds away
# how many keys tie for it.
type LseTerms = tuple[jax.Array, jax.Array]


class RowState(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array  # this lane's part of the sum; see `registers.partial_row_sum`


def lowest(spec: Spec) -> float:
    """row_max before any key. It is finite, so that differences are not NaN."""
    return -FLOAT_MAX if score_mod(spec).natural else -1e30


def initial_state(spec: Spec) -> RowState:
    return RowState(registers.full(lowest(spec)), registers.full(0.0))


def score_mod(spec: Spec) -> ScoreMod:
    return ScoreMod(spec, natural=spec.bias_shape is not None)


def softcap(spec: Spec, qk: jax.Array) -> jax.Array:
    return score_mod(spec).cap(qk, _scaled_tanh)


def _scaled_tanh(qk: jax.Array, factor: float) -> jax.Array:
    """Scores are nearly always well under the cap, where a polynomial is as exact and cheaper."""
    if not 1e-4 < abs(factor) < 1e2:  # its powers would leave float32's range
        return _tanh(qk * factor)

    def polynomial() -> jax.Array:
        *terms, last = (c * factor ** (2 * n + 1) for n, c in enumerate(_TANH_TERMS))
        square = qk * qk
        total = square * last + terms.pop()
        for term in reversed(terms):
            total = total * square + term
        return qk * total

    large = registers.any_in_warp_above(jnp.abs(qk), _TANH_RANGE / abs(factor))
    return lax.cond(large, lambda: _tanh(qk * factor), polynomial)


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
    exponent: tuple[jax.Array, jax.Array] | None  # from `_exponent`; None with a bias
    rescale: jax.Array  # for the sums over the earlier blocks
    old_row_sum: jax.Array

    def probs(self, scores: jax.Array) -> jax.Array:
        if self.exponent is None:
            return jnp.exp2((scores - broadcast_rows(self.row_max, scores)) * LOG2_E)
        factor, shift = self.exponent
        return jnp.exp2(scores * broadcast_rows(factor, scores) - broadcast_rows(shift, scores))

    def end(self, probs: jax.Array) -> RowState:
        row_sum = self.old_row_sum * self.rescale + registers.partial_row_sum(probs)
        return RowState(self.row_max, row_sum)


def begin(spec: Spec, state: RowState, scores: jax.Array) -> Step:
    row_max = registers.running_max(state.row_max, scores)
    if (mod := score_mod(spec)).natural:
        return Step(row_max, None, jnp.exp2((state.row_max - row_max) * LOG2_E), state.row_sum)
    factor, shift = _exponent(row_max, mod.scale_log2)
    rescale = jnp.exp2(_exponent(state.row_max, mod.scale_log2)[1] - shift)
    return Step(row_max, (factor, shift), rescale, state.row_sum)


def normalise(spec: Spec, state: RowState, sink: jax.Array | None) -> tuple[jax.Array, LseTerms]:
    """The factor for a row's output accumulator, and its LSE. A row with no key gets 0 and -inf."""
    row_sum = registers.total_row_sum(state.row_sum)
    empty = row_sum == 0.0
    factor = jnp.where(empty, 0.0, 1.0 / (1 - spec.dropout_rate) / row_sum)
    shift = state.row_max
    if not (mod := score_mod(spec)).natural:
        shift = registers.rounded_product(shift, registers.full(mod.scale_log2)) * math.log(2)
    shift = jnp.where(empty, -jnp.inf, shift)
    if sink is None:
        return factor, (shift, jnp.log(row_sum))
    top = jnp.maximum(jnp.maximum(shift, sink), -FLOAT_MAX)
    keys = row_sum * jnp.exp(shift - top)
    both = keys + jnp.exp(sink - top)
    return jnp.where(empty, 0.0, factor * keys / both), (top, jnp.log(both))
