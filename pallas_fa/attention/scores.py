"""What happens to a block of scores between the QK matmul and the masks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa.attention.problem import Spec


class Block(NamedTuple):
    """What `score_mod` sees of a block. Each array broadcasts to its scores."""

    position: jax.Array | None  # the key at which each query sits; needed only with a slope
    key: jax.Array | None
    bias: jax.Array | None = None
    slope: jax.Array | None = None


def score_mod(spec: Spec, qk: jax.Array, block: Block) -> tuple[jax.Array, jax.Array | None]:
    """softcap(scale * qk) + bias - slope * |p - j|, and the softcap's derivative if it has one."""
    scores, dcap = qk * spec.scale, None
    if spec.softcap is not None:
        capped = jnp.tanh(scores / spec.softcap)
        scores, dcap = spec.softcap * capped, 1 - capped * capped
    if block.bias is not None:
        scores += block.bias
    if block.slope is not None and block.position is not None and block.key is not None:
        scores -= block.slope * jnp.abs(block.position - block.key).astype(scores.dtype)
    return scores, dcap
