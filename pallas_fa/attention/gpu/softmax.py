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
from pallas_fa.attention.problem import Lse, Spec

LOG2_E = math.log2(math.e)
_FLOAT_MAX = float(jnp.finfo(jnp.float32).max)
_LARGE_EXPONENT = 2.0**25  # beyond it, rounding the shift could more than double the probs
# Of x, x^3, ... in a minimax fit of tanh over +-_TANH_RANGE. Its relative error is 1.1e-7.
_TANH_TERMS, _TANH_RANGE = (1.0, -0.33331901, 0.13278022, -0.047811847), 0.4


class RowState(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array  # this lane's part of the sum; see `registers.partial_row_sum`


def lowest(spec: Spec) -> float:
    """row_max before any key. It is finite, so that differences are not NaN."""
    return -_FLOAT_MAX if is_biased(spec) else -1e30


def initial_state(spec: Spec) -> RowState:
    return RowState(registers.full(lowest(spec)), registers.full(0.0))


def is_biased(spec: Spec) -> bool:
    """A bias may be any finite number, so its scores are subtracted before they are scaled."""
    return spec.bias_shape is not None


def _capped_unit(spec: Spec) -> float:
    """What the results of `softcap` must be multiplied by. It is positive."""
    return spec.softcap or (spec.scale if _folds_scale(spec) else 1.0)


def _unit(spec: Spec) -> float:
    """The same for the results of `add_biases`."""
    return 1.0 if is_biased(spec) else _capped_unit(spec)


def scale_log2(spec: Spec) -> float:
    """The factor that takes the results of `add_biases` to base-2 exponents."""
    return LOG2_E * _unit(spec)


def _folds_scale(spec: Spec) -> bool:
    return spec.scale > 1e-20


def softcap(spec: Spec, qk: jax.Array) -> jax.Array:
    """Applies the cap, and whatever of the scale cannot be folded into `scale_log2`."""
    if spec.softcap is not None:
        return _scaled_tanh(qk, spec.scale / spec.softcap)
    return qk if _folds_scale(spec) else qk * spec.scale


def add_biases(
    spec: Spec, capped: jax.Array, bias: jax.Array | None, alibi: tuple[jax.Array, ...] | None
) -> jax.Array:
    """`alibi` is each score's slope, and the distance between its query and its key."""
    scores = capped if bias is None else capped * _capped_unit(spec) + bias
    if alibi is None:
        return scores
    slope, distance = alibi
    return scores + slope * (-1 / _unit(spec)) * jnp.abs(distance)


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
    if is_biased(spec):
        return Step(row_max, None, jnp.exp2((state.row_max - row_max) * LOG2_E), state.row_sum)
    factor, shift = _exponent(row_max, scale_log2(spec))
    rescale = jnp.exp2(_exponent(state.row_max, scale_log2(spec))[1] - shift)
    return Step(row_max, (factor, shift), rescale, state.row_sum)


def normalise(
    spec: Spec, state: RowState, sink: jax.Array | None
) -> tuple[jax.Array, Lse[jax.Array]]:
    """The factor for a row's output accumulator, and its LSE. A row with no key gets 0 and -inf."""
    row_sum = registers.total_row_sum(state.row_sum)
    empty = row_sum == 0.0
    factor = jnp.where(empty, 0.0, 1.0 / (1 - spec.dropout_rate) / row_sum)
    shift = state.row_max
    if not is_biased(spec):
        shift = registers.rounded_product(shift, registers.full(scale_log2(spec))) * math.log(2)
    if spec.split_lse:
        if sink is None:
            return factor, (shift, jnp.log(row_sum))
        top = jnp.maximum(shift, sink)
        keys = row_sum * jnp.exp(shift - top)
        both = keys + jnp.exp(sink - top)
        return jnp.where(empty, 0.0, factor * keys / both), (top, jnp.log(both))
    lse = jnp.where(empty, -jnp.inf, shift + jnp.log(row_sum))
    if sink is None:
        return factor, lse
    top = jnp.maximum(jnp.maximum(lse, sink), lowest(spec))
    keys = jnp.exp(lse - top)
    both = keys + jnp.exp(sink - top)
    return jnp.where(empty, 0.0, factor * keys / both), jnp.where(empty, sink, top + jnp.log(both))


def lse_factor(spec: Spec) -> float:
    """What the backward pass multiplies the LSE by, for `recompute_probs`."""
    return 1.0 if is_biased(spec) else LOG2_E


def recompute_probs(spec: Spec, scores: jax.Array, lse: jax.Array) -> jax.Array:
    if is_biased(spec):
        return jnp.exp2((scores - lse) * LOG2_E)
    return jnp.exp2(scores * scale_log2(spec) - lse)


def through_softcap(spec: Spec, capped: jax.Array, gradient: jax.Array) -> jax.Array:
    """Takes a gradient for the scores to one for q k^T, but for the factor `spec.scale`."""
    return gradient if spec.softcap is None else gradient * (1.0 - capped * capped)
