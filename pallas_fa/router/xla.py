"""The router as plain JAX: the three stages, one after another."""

import jax
import jax.numpy as jnp

from pallas_fa.router import stages
from pallas_fa.router.problem import Routing, Spec


def forward(
    spec: Spec,
    logits: jax.Array,
    bias: jax.Array | None,
    scale: jax.Array | None,
    interpret: bool = False,
) -> Routing:
    scores = stages.score(logits[:, : spec.experts], bias, scoring=spec.scoring)
    indices = stages.select(
        scores,
        spec.k,
        n_groups=spec.groups,
        top_groups=spec.top_groups,
        group_score=spec.group_score,
    )
    routed, shared = weights(spec, logits, indices, scale)
    return routed, indices, shared


def weights(
    spec: Spec, logits: jax.Array, indices: jax.Array, scale: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The differentiable part of the router: routed and shared weights, given the indices."""
    return stages.finalize(
        logits,
        indices,
        n_shared=spec.shared,
        scale=spec.scale if scale is None else spec.scale * scale.astype(jnp.float32),
        scoring=spec.scoring,
        renormalize=spec.renormalize,
    )
