"""What happens to a block of scores between the QK matmul and the masks, on every backend."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._math import LOG2_E
from pallas_fa.attention.problem import Spec

FLOAT_MAX = float(jnp.finfo(jnp.float32).max)


def _tanh(qk: jax.Array, factor: float) -> jax.Array:
    return jnp.tanh(qk * min(max(factor, -FLOAT_MAX), FLOAT_MAX))


class ScoreMod(NamedTuple):
    """softcap(scale * qk) + bias - slope * |p - j|, as `add(cap(qk), ...) * unit`.

    A kernel folds `unit` into the multiplication that its exponential needs anyway.
    """

    spec: Spec
    natural: bool  # the unit is 1. A bias may be any finite number, so nothing may scale it.

    @property
    def _folds_scale(self) -> bool:
        return self.spec.scale > 1e-20

    @property
    def _capped_unit(self) -> float:
        """What the results of `cap` must be multiplied by. It is positive."""
        return self.spec.softcap or (self.spec.scale if self._folds_scale else 1.0)

    @property
    def unit(self) -> float:
        return 1.0 if self.natural else self._capped_unit

    @property
    def scale_log2(self) -> float:
        """The factor that takes the results of `add` to base-2 exponents."""
        return LOG2_E * self.unit

    @property
    def lse_factor(self) -> float:
        """What a backward pass multiplies the LSE by, for `probs`."""
        return 1.0 if self.natural else LOG2_E

    def cap(
        self, qk: jax.Array, tanh: Callable[[jax.Array, float], jax.Array] = _tanh
    ) -> jax.Array:
        """`tanh(qk, factor)` is that of their product."""
        if self.spec.softcap is not None:
            return tanh(qk, self.spec.scale / self.spec.softcap)
        return qk if self._folds_scale else qk * self.spec.scale

    def add(
        self, capped: jax.Array, bias: jax.Array | None, alibi: tuple[jax.Array, ...] | None
    ) -> jax.Array:
        """`alibi` is each score's slope, and the distance between its query and its key."""
        scores = capped * self._capped_unit if self.natural else capped
        scores = scores if bias is None else scores + bias
        if alibi is None:
            return scores
        slope, distance = alibi[0], jnp.abs(alibi[1]).astype(scores.dtype)
        if self.natural:
            return scores - slope * distance
        return scores + slope * (-1 / self.unit) * distance

    def probs(self, scores: jax.Array, lse: jax.Array) -> jax.Array:
        """In a backward pass, from the results of `add`."""
        if self.natural:
            return jnp.exp2((scores - lse) * LOG2_E)
        return jnp.exp2(scores * self.scale_log2 - lse)

    def softcap_bwd(self, capped: jax.Array, gradient: jax.Array) -> jax.Array:
        """Takes a gradient for the scores to one for q k^T, but for the factor `spec.scale`."""
        return gradient if self.spec.softcap is None else gradient * (1.0 - capped * capped)
