"""The fused router kernel: score, select and finalise a block of tokens without leaving VMEM.

Scores are made with experts across the lanes, as the logits arrive. For many tokens the block is
then transposed, so that selecting and finalising never cross the lanes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.router.problem import Routing, Spec
from pallas_fa.router.stages import clip_finite, sqrt_softplus
from pallas_fa.router.tpu import groups
from pallas_fa.topk import keys
from pallas_fa.topk.tpu import plans, tiles
from pallas_fa.topk.tpu.kernel import map_row_blocks

# Transposed, ranking the groups takes groups^2 / 8 steps of straight-line code.
_MAX_GROUPS_TRANSPOSED = 64
# On a full block, transposing wins even at a k where it would not for top-k alone, because the
# weights then take fewer vregs. See results/router_probe.md.
_MAX_EXPERTS_ALWAYS_TRANSPOSED = 256
_LARGEST_EXPONENT = np.float32(87.3)  # whose exponential still has a normal reciprocal


def forward(
    spec: Spec,
    logits: jax.Array,
    bias: jax.Array | None,
    scale: jax.Array | None,
    interpret: bool = False,
    plan: plans.Plan | None = None,
) -> Routing:
    tokens = len(logits)
    plan = plan or choose_plan(spec, tokens)
    # A kernel cannot take float16, and XLA converts it in half the time that it takes to bitcast.
    stored = logits.astype(jnp.float32) if logits.dtype == jnp.float16 else logits
    results = [(spec.k, stored.dtype), (spec.k, jnp.int32), (spec.shared, stored.dtype)]
    constants = [None if x is None else x.astype(jnp.float32)[None] for x in (bias, scale)]
    routed, indices, *shared = map_row_blocks(
        functools.partial(route_block, spec, plan),
        stored,
        constants,
        results[: 3 if spec.shared else 2],
        rows=plan.rows,
        name="route",
        interpret=interpret,
    )
    weights = [x.astype(logits.dtype) for x in (routed, *shared)]
    return weights[0], indices, weights[1] if shared else jnp.zeros((tokens, 0), logits.dtype)


def choose_plan(spec: Spec, tokens: int, chip: str | None = None) -> plans.Plan:
    transposed = spec.groups <= _MAX_GROUPS_TRANSPOSED
    if transposed and tokens >= tiles.LANES and spec.experts <= _MAX_EXPERTS_ALWAYS_TRANSPOSED:
        return plans.make(plans.TRANSPOSED, tokens, spec.experts, spec.k)
    return plans.choose("auto", tokens, spec.experts, spec.k, transposed=transposed, chip=chip)


def route_block(
    spec: Spec, plan: plans.Plan, stored: jax.Array, bias: jax.Array | None, scale: jax.Array | None
) -> list[jax.Array]:
    """Routed weights, indices and any shared weights. `bias` is (1, experts), `scale` (1, 1)."""
    axis, logits = plan.axis, stored.astype(jnp.float32)
    scores, sources = _score(spec, logits[:, : spec.experts], bias)
    scores = plan.orient(scores)
    ranking = keys.encode(scores, jnp.float32)
    if spec.groups > 1:
        ranking = groups.mask_losing_groups(spec, scores, ranking, axis)
    indices = plan.select(ranking, spec.k)[1]

    if spec.shared:  # then the gate is no softmax, and `sources` are the logits
        sources = logits
    sources = plan.orient(sources)
    routed = lax.slice_in_dim(sources, 0, spec.experts, axis=axis)
    chosen = [tiles.gather(routed, indices, axis)]
    if spec.shared:
        chosen.append(lax.slice_in_dim(sources, spec.experts, None, axis=axis))
    factor = np.float32(spec.scale) if scale is None else np.float32(spec.scale) * scale[0, 0]
    weights = [plan.restore(x * factor).astype(stored.dtype) for x in _finalize(spec, chosen, axis)]
    return [weights[0], plan.restore(indices), *weights[1:]]


def _score(spec: Spec, x: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The scores, with no NaN, and what `_finalize` needs of each expert."""
    if spec.scoring == "sigmoid":
        gates, sources = _sigmoid(x), x
    elif spec.scoring == "sqrtsoftplus":
        gates, sources = sqrt_softplus(clip_finite(x)), x
    else:
        x = clip_finite(x)
        exps = jnp.exp(x - jnp.max(x, axis=1, keepdims=True))
        row_sum = jnp.sum(exps, axis=1, keepdims=True)
        gates = exps * (1 / row_sum)
        # Renormalising cancels the row sum, unless that is NaN.
        sources = jnp.where(jnp.isnan(row_sum), row_sum, x) if spec.renormalize else gates
    scores = gates if bias is None else gates + bias
    return jnp.where(jnp.isnan(scores), -jnp.inf, scores), sources


def _sigmoid(x: jax.Array) -> jax.Array:
    # Division's own checks for 0, inf and NaN would cost more than all the rest.
    gate = pltpu.reciprocal(1 + jnp.exp(0 - x), full_range=False)
    return jnp.where(x < -_LARGEST_EXPONENT, np.float32(0), gate)


def _finalize(spec: Spec, chosen: list[jax.Array], axis: int) -> list[jax.Array]:
    """The gates of the chosen experts and of the shared ones."""
    if not spec.renormalize and spec.scoring == "sqrtsoftplus":
        return [sqrt_softplus(clip_finite(x)) for x in chosen]
    if not spec.renormalize:
        return chosen if spec.scoring == "softmax" else [_sigmoid(x) for x in chosen]

    def reduce_row(
        reduce: Callable[..., jax.Array], combine: Callable[..., jax.Array], xs: list[jax.Array]
    ) -> jax.Array:
        return functools.reduce(combine, (reduce(x, axis=axis, keepdims=True) for x in xs))

    chosen = [clip_finite(x) for x in chosen]
    row_max = reduce_row(jnp.max, jnp.maximum, chosen)
    if spec.scoring == "softmax":
        gates = [jnp.exp(x - row_max) for x in chosen]
    elif spec.scoring == "sqrtsoftplus":
        gates = [sqrt_softplus(x, jnp.minimum(row_max, 0)) for x in chosen]
    else:
        # sigmoid(x) / exp(shift): the largest is at least a half, however far the row underflows.
        shift = jnp.minimum(row_max, 0)
        gates = [1 / (jnp.exp(shift) + jnp.exp(shift - x)) for x in chosen]
    inverse = 1 / reduce_row(jnp.sum, jnp.add, gates)
    return [gate * inverse for gate in gates]
