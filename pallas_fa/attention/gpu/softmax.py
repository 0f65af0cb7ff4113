"""The online softmax on one block of scores, as functions of register arrays.

Scores are float32 (64, keys), and a value for each row is float32 (64,).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import registers
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._math import LOG2_E
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.scores import FLOAT_MAX, ScoreMod

_LARGE_EXPONENT = 2.0**25  # beyond it, rounding the shift could more than double the probs
# Of x, x^3, ... in a minimax fit of tanh over +-_TANH_RANGE. Its relative error is 1.1e-7.
_TANH_TERMS, _TANH_RANGE = (1.0, -0.33331901, 0.13278022, -0.047811847), 0.4
# A shorter fit, to 1.2e-6, for `defers_softcap`. It never falls, so a score below its range is off
# only where the weight is tiny: by 4e-5 of the largest at most, with these caps and row maxima.
_SHORT_TERMS = 0.99999884, -0.33310019, 0.12633909
_SHORT_CAPS, _SHORT_MAXIMA = (20, 200), (-0.15, 0.3)
_FACTORS = 1e-4, 1e2  # of tanh's argument, whose powers stay in float32's range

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
    if not _FACTORS[0] < abs(factor) < _FACTORS[1]:
        return _tanh(qk * factor)

    large = registers.any_in_warp_above(jnp.abs(qk), _TANH_RANGE / abs(factor))
    return lax.cond(large, lambda: _tanh(qk * factor), lambda: _odd(qk, _TANH_TERMS, factor))


def _odd(x: jax.Array, terms: tuple[float, ...], factor: float, times: float = 1) -> jax.Array:
    """An odd polynomial of `factor * x`."""
    *rest, last = (times * c * factor ** (2 * n + 1) for n, c in enumerate(terms))
    square = x * x
    total = square * last + rest.pop()
    for term in reversed(rest):
        total = total * square + term
    return x * total


def defers_softcap(spec: Spec) -> bool:
    """Whether `begin` can take scores before their softcap, provided nothing is added to them.

    tanh keeps their order. So the maxima, which are needed anyway, say if a polynomial holds.
    """
    if not spec.softcap or not _SHORT_CAPS[0] <= spec.softcap <= _SHORT_CAPS[1]:
        return False
    return _FACTORS[0] < spec.scale / spec.softcap < _FACTORS[1]


def _tanh(x: jax.Array) -> jax.Array:
    # The hardware's tanh has 11 bits, and the cap would multiply its error.
    square = x * x
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return jnp.where(square < 1 / 32, series, _tanh_by_exp(x, 1))


def _tanh_by_exp(x: jax.Array, factor: float) -> jax.Array:
    """Its error is absolute, about 3e-7."""
    return 1.0 - 2.0 / (jnp.exp2(x * (2 * LOG2_E * factor)) + 1.0)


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
    probs: Callable[[jax.Array], jax.Array]  # of the scores, or of some of their columns
    rescale: jax.Array  # for the sums over the earlier blocks
    old_row_sum: jax.Array

    def end(self, probs: jax.Array) -> RowState:
        row_sum = self.old_row_sum * self.rescale + registers.partial_row_sum(probs)
        return RowState(self.row_max, row_sum)


def begin(spec: Spec, state: RowState, scores: jax.Array, deferred: bool = False) -> Step:
    if deferred:
        return _begin_before_softcap(spec, state, scores)
    row_max = registers.running_max(state.row_max, scores)
    if (mod := score_mod(spec)).natural:
        rescale = jnp.exp2((state.row_max - row_max) * LOG2_E)
        return Step(
            row_max,
            lambda x: jnp.exp2((x - broadcast_rows(row_max, x)) * LOG2_E),
            rescale,
            state.row_sum,
        )
    factor, shift = _exponent(row_max, mod.scale_log2)

    def probs(x: jax.Array) -> jax.Array:
        return jnp.exp2(x * broadcast_rows(factor, x) - broadcast_rows(shift, x))

    rescale = jnp.exp2(_exponent(state.row_max, mod.scale_log2)[1] - shift)
    return Step(row_max, probs, rescale, state.row_sum)


def _begin_before_softcap(spec: Spec, state: RowState, qk: jax.Array) -> Step:
    mod = score_mod(spec)
    factor, (low, high) = spec.scale / mod.unit, _SHORT_MAXIMA

    def exact(x: jax.Array) -> jax.Array:
        return jnp.where(x == -jnp.inf, x, _tanh_by_exp(x, factor))

    top = registers.running_max(jnp.where(state.row_max >= 0, 0.0, -jnp.inf), qk)
    sunk = (jnp.maximum(top * factor, state.row_max) < low) & (top != -jnp.inf)
    outside = registers.any_in_warp_above(jnp.where(sunk, 1.0, top * factor), high)
    top = lax.cond(outside, exact, lambda x: _odd(x, _SHORT_TERMS, factor), top)
    row_max = jnp.maximum(state.row_max, top)

    def probs(x: jax.Array) -> jax.Array:
        shift = broadcast_rows(row_max * mod.scale_log2, x)
        return lax.cond(
            outside,
            lambda: jnp.exp2(exact(x) * mod.scale_log2 - shift),
            lambda: jnp.exp2(_odd(x, _SHORT_TERMS, factor, mod.scale_log2) - shift),
        )

    rescale = jnp.exp2((state.row_max - row_max) * mod.scale_log2)
    return Step(row_max, probs, rescale, state.row_sum)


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
