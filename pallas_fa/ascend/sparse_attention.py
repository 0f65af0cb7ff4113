"""Ascend's calls for the sparse attention of DeepSeek-V3.2 and GLM-5, as `torch_npu` has them."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa.ascend import arguments
from pallas_fa.ascend.sparse import running_totals
from pallas_fa.attention.arguments import renamed
from pallas_fa.attention.latent import latent_attention
from pallas_fa.attention.lengths import as_ints, is_int
from pallas_fa.indexer.api import lightning_indexer

UNBOUNDED = 2**63 - 1
NO_MASK, CAUSAL = 0, 3


def _side(side: str, names: tuple[str, str], layout: str, lengths: Any) -> dict[str, Any]:
    """The library's keywords for the queries ("q") or the keys ("kv"), given Ascend's `names`."""
    allowed = ("BSND", "TND") if side == "q" else ("BSND", "TND", "PA_BSND")
    if layout not in allowed:
        raise ValueError(f"{names[0]}={layout!r} must be one of {', '.join(allowed)}")
    keywords = {"layout" if side == "q" else "layout_kv": layout.replace("PA_BSND", "PA_BBND")}
    if layout == "TND":
        return keywords | {f"cu_seqlens_{side}": running_totals(names[1], lengths)}
    return keywords | {f"seqused_{side}": lengths}


def _is_causal(sparse_mode: int, **window: int) -> bool:
    arguments.refuse("a window", **{n: None if x == UNBOUNDED else x for n, x in window.items()})
    return arguments.check_choice("sparse_mode", sparse_mode, (NO_MASK, CAUSAL)) == CAUSAL


def npu_lightning_indexer(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    *,
    actual_seq_lengths_query: jax.Array | None = None,
    actual_seq_lengths_key: jax.Array | None = None,
    block_table: jax.Array | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = CAUSAL,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    return_value: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Each query's `sparse_count` best visible keys, in any order, and then -1s.

    Returns:
      int32 (B, S, 1, sparse_count), or (T, 1, sparse_count); and values with no elements.
    """
    arguments.refuse("the chosen keys' scores", return_value=return_value or None)
    arguments.check_tensors(query=query, key=key, weights=weights)
    q_names = "layout_query", "actual_seq_lengths_query"
    k_names = "layout_key", "actual_seq_lengths_key"
    keywords = _side("q", q_names, layout_query, actual_seq_lengths_query)
    keywords |= _side("kv", k_names, layout_key, actual_seq_lengths_key)
    keywords |= {"causal": _is_causal(sparse_mode, pre_tokens=pre_tokens, next_tokens=next_tokens)}
    keywords |= {"block_table": block_table, "backend": backend, "interpret": interpret}
    with renamed(q="query", k="key", top_k="sparse_count", **_names(q_names, k_names)):
        indices = lightning_indexer(query, key, weights, sparse_count, **keywords)
    return indices[..., None, :], jnp.zeros(0, query.dtype)


def _names(q: tuple[str, str], kv: tuple[str, str]) -> dict[str, str]:
    lengths = {"seqused_q": q[1], "cu_seqlens_q": q[1], "seqused_kv": kv[1], "cu_seqlens_kv": kv[1]}
    return lengths | {"layout": q[0], "layout_kv": kv[0]}


def npu_sparse_flash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array | None,
    sparse_indices: jax.Array,
    scale_value: float,
    *,
    block_table: jax.Array | None = None,
    actual_seq_lengths_query: jax.Array | None = None,
    actual_seq_lengths_kv: jax.Array | None = None,
    query_rope: jax.Array | None = None,
    key_rope: jax.Array | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = CAUSAL,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: jax.Array | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Latent attention to the listed runs of `sparse_block_size` keys.

    `value` is `key`, or None for that. One that may differ from it costs a copy of the cache.

    Returns:
      out, and float32 softmax_max and softmax_sum: (B, 1, S, N) or (1, T, N), or without
      `return_softmax_lse` no elements. The first holds the LSE and the second ones.
    """
    arguments.check_tensors(query=query, key=key, value=key if value is None else value)
    arguments.check_choice("attention_mode", attention_mode, (0, 2))  # alike when value is key
    q_names = "layout_query", "actual_seq_lengths_query"
    k_names = "layout_kv", "actual_seq_lengths_kv"
    keywords = _side("q", q_names, layout_query, actual_seq_lengths_query)
    keywords |= _side("kv", k_names, layout_kv, actual_seq_lengths_kv)
    keywords |= {"causal": _is_causal(sparse_mode, pre_tokens=pre_tokens, next_tokens=next_tokens)}
    keywords |= {"block_table": block_table, "backend": backend, "interpret": interpret}
    keywords |= {"indices": _positions(sparse_indices, sparse_block_size, query.shape[:-2])}
    if value is not None and not _is_same(value, key):
        # The whole key then acts as the rotary part, and the value adds nothing to a score.
        query_rope, key_rope = (
            x if rope is None else jnp.concatenate([x, rope], -1)
            for x, rope in ((query, query_rope), (key, key_rope))
        )
        query, key = jnp.zeros_like(query), value
    tensors = {"q": "query", "kv": "key", "q_rope": "query_rope", "k_rope": "key_rope"}
    with renamed(**tensors, scale="scale_value", **_names(q_names, k_names)):
        out, lse = latent_attention(
            query,
            query_rope,
            key,
            key_rope,
            scale=scale_value,
            sinks=sinks,
            return_lse=True,
            **keywords,
        )
    lse = lse.swapaxes(-1, -2)[..., None, :, :] if return_softmax_lse else jnp.zeros(0, lse.dtype)
    return out, lse, jnp.ones_like(lse)


def _is_same(value: jax.Array, key: jax.Array) -> bool:
    if (value.shape, value.dtype) != (key.shape, key.dtype):
        raise ValueError(
            f"value is {value.dtype} {value.shape}; it must be like key, {key.dtype} {key.shape}"
        )
    if value is key or any(isinstance(x, jax.core.Tracer) for x in (value, key)):
        return value is key
    with jax.ensure_compile_time_eval():
        return bool(jnp.array_equal(value, key, equal_nan=True))


def _positions(sparse_indices: object, size: object, queries: tuple[int, ...]) -> jax.Array:
    if not is_int(size) or size < 1:
        raise ValueError(f"sparse_block_size={size!r} must be an int, 1 or more")
    runs = as_ints("sparse_indices", sparse_indices)
    if runs is None or runs.shape[:-1] != (*queries, 1):
        raise ValueError(
            f"sparse_indices has shape {jnp.shape(runs)}; it must start with {(*queries, 1)}"
        )
    if size == 1:
        return runs[..., 0, :]
    first = jnp.clip(runs[..., None], -1, 2**30 // size) * size
    return (first + jnp.arange(size, dtype=jnp.int32)).reshape(*queries, runs.shape[-1] * size)
