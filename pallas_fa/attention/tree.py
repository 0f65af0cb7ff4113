"""Draft trees. As a query and as a key, a draft sits at the cached length plus its depth."""

import jax
import jax.numpy as jnp

from pallas_fa.attention.masks import sees
from pallas_fa.attention.problem import Int, Operands, Sequences, Spec


def depths(operands: Operands) -> jax.Array:
    """int32 (B, M): how many other drafts each one's row of `tree_mask` shows."""
    assert operands.tree_mask is not None
    draft = jnp.arange(operands.tree_mask.shape[-1])
    others = (draft != draft[:, None]) & (draft < operands.sequences.q_len[:, None, None])
    return (operands.tree_mask & others).sum(-1, dtype=jnp.int32)


def visible_drafts(spec: Spec, operands: Operands) -> jax.Array:
    """`tree_mask`, less what the causal mask and the window hide."""
    assert operands.tree_mask is not None
    if not spec.by_depth:
        return operands.tree_mask
    seqlens, depth = Sequences(*(x[:, None, None] for x in operands.sequences)), depths(operands)
    key = seqlens.kv_len - seqlens.q_len + depth[:, None]
    return operands.tree_mask & sees(spec, seqlens, seqlens.offset + depth[..., None], key)


def key_positions(operands: Operands, shape: tuple[int, int], kv_start: Int = 0) -> jax.Array:
    """int32 (B or 1, slots), in which a sequence's slots and positions count from `kv_start`."""
    seqlens, depth = operands.sequences, depths(operands)
    draft = jnp.arange(depth.shape[1])
    cached, first = (
        (seqlens.kv_len - seqlens.q_len)[:, None],
        (kv_start + seqlens.kv_len - seqlens.q_len)[:, None],
    )
    slot = jnp.where(
        (draft < seqlens.q_len[:, None]) & (cached + draft >= 0), first + draft, shape[1]
    )
    row = jnp.minimum(jnp.arange(len(depth)), shape[0] - 1)[:, None]
    slots = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    return slots.at[row, slot].set(first + depth, mode="drop")
