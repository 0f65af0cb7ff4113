"""The training attention of the Ascend 910B and A3, as `torch_npu` has it."""

import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.ascend import arguments, axes, sparse
from pallas_fa.ascend.sparse import UNBOUNDED
from pallas_fa.attention.api import flash_attention
from pallas_fa.attention.arguments import renamed
from pallas_fa.attention.layouts import logical_shape
from pallas_fa.attention.lengths import as_array, known
from pallas_fa.attention.problem import Ints

FUSION_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
ROW_STATS_LANES = 8
_COMPRESSED_ALIBI_ROWS = 1024


def npu_fusion_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    head_num: int,
    input_layout: str,
    pse: jax.Array | None = None,
    padding_mask: jax.Array | None = None,
    atten_mask: jax.Array | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: jax.Array | None = None,
    actual_seq_qlen: jax.Array | None = None,
    actual_seq_kvlen: jax.Array | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: jax.Array | None = None,
    dropout_mask: jax.Array | None = None,
    seed: int = 0,
    offset: int = 0,
    *,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, int, int, int]:
    """torch_npu's training attention, differentiable, in sparse modes 0 to 6.

    As on Ascend, no mode applies without `atten_mask`; here that gives a warning. `pse` is added
    before the scale. Dropout follows `dropout_mask`, or else `seed` and `offset`.

    Returns:
      (out, softmax_max, softmax_sum, an empty array, seed, offset, the bits in a dropout mask).
      The kernels keep only the LSE, so softmax_max is the LSE and softmax_sum is 1: max + log(sum)
      is as on Ascend.
    """
    arguments.refuse("a second mask", padding_mask=padding_mask)
    if isinstance(keep_prob, bool) or not isinstance(keep_prob, Real) or not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob={keep_prob!r} must be a number above 0 and at most 1")
    arguments.check_tensors(query=query, key=key, value=value)
    layout = axes.check_layout(input_layout, FUSION_LAYOUTS)
    mode = arguments.check_choice("sparse_mode", sparse_mode, range(7))
    if softmax_layout not in ("", "TND") or (softmax_layout and layout != "TND"):
        raise ValueError(f"softmax_layout={softmax_layout!r} must be '', or 'TND' for TND inputs")
    q = axes.to_native("query", query, layout, ("head_num", head_num))
    heads_kv = 1
    if key.ndim == len(layout):
        merged = "H" in layout
        heads_kv = key.shape[-1] // max(q.shape[-1], 1) if merged else key.shape[layout.index("N")]
    k = axes.to_native("key", key, layout, ("key's head count", heads_kv))
    v = axes.to_native("value", value, layout, ("key's head count", heads_kv))

    keywords: dict[str, Any] = {"layout": axes.native(layout), "scale": scale, "sinks": sink}
    if layout == "TND":
        keywords["cu_seqlens_q"] = sparse.running_totals("actual_seq_qlen", actual_seq_qlen)
        keywords["cu_seqlens_kv"] = sparse.running_totals("actual_seq_kvlen", actual_seq_kvlen)
    elif actual_seq_qlen is not None or actual_seq_kvlen is not None:
        raise ValueError(f"actual_seq_qlen and actual_seq_kvlen need TND, not {input_layout!r}")
    if layout == "TND":
        arguments.refuse("an array over the scores in TND", pse=pse, dropout_mask=dropout_mask)
    batch, queries, heads, _ = logical_shape(keywords["layout"], q.shape)
    scores = batch, heads, queries, sparse.extent_kv(k, keywords)
    if pse is not None:
        keywords["bias"] = _scaled_bias(pse, scale, queries)
    if dropout_mask is not None and keep_prob == 1:
        raise ValueError("dropout_mask was given with keep_prob=1; it needs a keep_prob below 1")
    if dropout_mask is not None:
        keywords |= {"dropout_rate": 1 - keep_prob, "dropout_mask": _unpack(dropout_mask, scores)}
    else:
        keywords |= arguments.dropout_keywords(1 - keep_prob, seed, offset)
    band = {"pre_tockens": pre_tockens, "next_tockens": next_tockens}
    if atten_mask is not None:
        keywords |= sparse.mask_keywords(
            mode, atten_mask, band, sparse.diagonal_of(q, k, keywords), prefix
        )
    elif mode != sparse.DEFAULT or min(band.values()) < UNBOUNDED:
        sparse.warn_ignored(mode, band, "atten_mask is None")
    attend = _attend_padded if layout == "TND" and "mask" in keywords else flash_attention
    with renamed(**sparse.NAMES, sinks="sink", bias="pse"):
        out, lse = attend(
            q, k, v, return_lse=True, backend=backend, interpret=interpret, **keywords
        )

    if layout == "TND":
        lse = lse.T if softmax_layout else _head_major(lse, keywords["cu_seqlens_q"])
    row_max = jnp.broadcast_to(lse[..., None], (*lse.shape, ROW_STATS_LANES))
    results = axes.from_native(out, layout), row_max, jnp.ones_like(row_max), jnp.zeros(0, q.dtype)
    return *results, seed, offset, math.prod(scores) if keep_prob < 1 and layout != "TND" else 0


def _scaled_bias(pse: jax.Array, scale: float, queries: int) -> jax.Array:
    arguments.check_tensors(pse=pse)
    if pse.ndim == 4 and pse.shape[2] == _COMPRESSED_ALIBI_ROWS < queries:
        raise arguments.UnsupportedArgument(
            f"pse has shape {pse.shape}, which is Ascend's compressed ALiBi; pass all {queries} "
            "rows, or give the slopes to pallas_fa.flash_attention as alibi_slopes"
        )
    return pse if isinstance(scale, Real) and scale == 1 else pse.astype(jnp.float32) * scale


def _unpack(bits: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Ascend's dropout mask has a bit for each score, lowest first, and 1 keeps."""
    array, count = as_array("dropout_mask", bits), math.prod(shape)
    if array.dtype != np.uint8 or array.ndim != 1 or 8 * array.size < count:
        raise ValueError(
            f"dropout_mask is {array.dtype}{list(array.shape)}; it must be flat uint8, with a bit "
            f"for each of the (B, N, Sq, Skv) = {shape} scores"
        )
    return jnp.unpackbits(array, count=count, bitorder="little").reshape(shape) == 1


def _token_positions(totals: Ints, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each token's sequence and its position there. Tokens past the end get sequence B."""
    sequence = jnp.searchsorted(jnp.asarray(totals)[1:], jnp.arange(tokens), side="right")
    return sequence, jnp.arange(tokens) - jnp.asarray(totals)[sequence]


def _head_major(lse: jax.Array, totals: Ints) -> jax.Array:
    """Ascend's default: an array of shape (T, N) whose memory holds each sequence as (N, Lq)."""
    heads, tokens = lse.shape
    sequence, position = _token_positions(totals, tokens)
    bounds = jnp.append(jnp.asarray(totals), tokens)
    start, length = bounds[sequence], jnp.diff(bounds)[sequence]
    index = start * heads + jnp.arange(heads)[:, None] * length + position
    return jnp.zeros(lse.size, lse.dtype).at[index].set(lse).reshape(tokens, heads)


def _attend_padded(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    cu_seqlens_q: Ints,
    cu_seqlens_kv: Ints,
    mask: jax.Array,
    **keywords: Any,
) -> tuple[jax.Array, jax.Array]:
    """TND under one dense (longest Lq, longest Lkv) mask, by way of a padded copy."""
    if mask.ndim != 2:
        raise ValueError(f"mask has shape {mask.shape}; for TND it must be (max Lq, max Lkv)")
    padded = []
    for name, x, totals, extent in (
        ("q", q, cu_seqlens_q, mask.shape[0]),
        ("kv", k, cu_seqlens_kv, mask.shape[1]),
        ("kv", v, cu_seqlens_kv, mask.shape[1]),
    ):
        keywords[f"seqused_{name}"] = lengths = totals[1:] - totals[:-1]
        if known(lengths) is not None and max(lengths) > extent:
            raise ValueError(
                f"mask has shape {mask.shape}, but a sequence has {max(lengths)} tokens"
            )
        padded.append(jnp.take(x, totals[:-1, None] + np.arange(extent), axis=0, mode="clip"))
    keywords.update(layout="BSND", mask=mask)
    out, lse = flash_attention(*padded, **keywords)
    positions = _token_positions(cu_seqlens_q, len(q))
    lse = lse.swapaxes(1, 2).at[positions].get(mode="fill", fill_value=-np.inf)
    return out.at[positions].get(mode="fill", fill_value=0), lse.T
