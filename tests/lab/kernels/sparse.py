"""Sparse attention on BSND or paged tensors, as a user would write it, with bugs to plant."""

import functools

import jax
import jax.numpy as jnp


def attention(
    q, q_rope, kv, k_rope, *, scale, indices, seqused_kv, causal=False, sinks=None,
    block_table=None, return_lse=False, bug="",
):  # fmt: skip
    (batch, queries, slots), length = indices.shape, seqused_kv[:, None, None]
    indices = jnp.roll(indices, 1, 1) if bug == "other-querys-list" else indices
    used = (indices >= 0) & (indices < length)
    if causal and bug != "causal-ignored":
        used &= indices <= length - queries + jnp.arange(queries)[:, None]
    if bug in ("unused-as-key-0", "unused-as-last-key", "unused-as-zeros"):
        used |= indices < 0
    if bug == "list-cut-short":
        used &= jnp.cumsum(indices < 0, -1) == 0
    if bug == "repeats-counted-once":
        used &= ~jnp.tril(indices[..., None] == indices[..., None, :], -1).any(-1)
    if bug == "list-tail-dropped":
        used &= jnp.arange(slots) < (slots - 1) // 16 * 16
    key = jnp.where(indices < 0, (length - 1) * (bug == "unused-as-last-key"), indices)
    first, size = jnp.arange(batch)[:, None, None], kv.shape[1]
    if block_table is not None and bug != "indices-as-cache-rows":
        first, key = block_table[first, key // size], key % size
    rows = key if bug.startswith("indices-as") else first * size + key
    keys = jnp.concatenate([kv, k_rope], -1).astype("float32")
    keys = keys.reshape(-1, keys.shape[-1])[rows]
    keys *= (indices >= 0)[..., None] if bug == "unused-as-zeros" else 1
    scores = jnp.einsum("bqnd,bqkd->bqnk", jnp.concatenate([q, q_rope], -1), keys) * scale
    weights = jnp.where(used[:, :, None], jnp.exp(scores), 0)
    total = weights.sum(-1) + (0 if sinks is None or bug == "sinks-dropped" else jnp.exp(sinks))
    values = keys[..., : kv.shape[-1]]
    if bug == "backward-dkv-without-dv":
        values = jax.lax.stop_gradient(values)
    divisor = jax.lax.stop_gradient(total) if bug == "backward-delta-dropped" else total
    out = weights @ values / divisor[..., None].clip(1e-30)
    return out.astype(q.dtype), jnp.log(total).swapaxes(1, 2)


cut_short = functools.partial(attention, bug="list-cut-short")
