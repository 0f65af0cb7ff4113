"""The attention calls of the Ascend 910B and A3, as `torch_npu` has them."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.ascend import arguments, axes, sparse
from pallas_fa.ascend.sparse import UNBOUNDED
from pallas_fa.attention.api import flash_attention
from pallas_fa.attention.layouts import logical_shape
from pallas_fa.attention.lengths import known
from pallas_fa.attention.problem import Ints

FUSION_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
INFER_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
ROW_STATS_LANES = 8
_QUANTISATION_PREFIXES = ("dequant_scale_", "dequant_offset_", "quant_scale_", "quant_offset_")
_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "atten_mask",
    "layout": "input_layout",
    "cu_seqlens_q": "(0, *actual_seq_qlen)",
    "cu_seqlens_kv": "(0, *actual_seq_kvlen)",
    "seqused_q": "actual_seq_qlen",
    "seqused_kv": "actual_seq_kvlen",
}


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

    As on Ascend, no mode applies without `atten_mask`; here that gives a warning.

    Returns:
      (out, softmax_max, softmax_sum, an empty array, seed, offset, 0). The kernels keep only the
      LSE, so softmax_max is the LSE and softmax_sum is 1: max + log(sum) is as on Ascend.
    """
    arguments.refuse("dropout", keep_prob=None if keep_prob == 1 else keep_prob)
    arguments.refuse("dropout", dropout_mask=dropout_mask)
    arguments.refuse("a bias on the scores", pse=pse, padding_mask=padding_mask)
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
    band = {"pre_tockens": pre_tockens, "next_tockens": next_tockens}
    if atten_mask is not None:
        keywords |= sparse.mask_keywords(mode, atten_mask, band, _diagonal(q, k, keywords), prefix)
    elif mode != sparse.DEFAULT or min(band.values()) < UNBOUNDED:
        _warn_ignored(mode, band, "atten_mask is None")
    attend = _attend_padded if layout == "TND" and "mask" in keywords else flash_attention
    with arguments.renamed(**_NAMES, sinks="sink"):
        out, lse = attend(
            q, k, v, return_lse=True, backend=backend, interpret=interpret, **keywords
        )

    if layout == "TND":
        lse = lse.T if softmax_layout else _head_major(lse, keywords["cu_seqlens_q"])
    row_max = jnp.broadcast_to(lse[..., None], (*lse.shape, ROW_STATS_LANES))
    unused = jnp.zeros(0, out.dtype)
    return axes.from_native(out, layout), row_max, jnp.ones_like(row_max), unused, seed, offset, 0


def npu_fused_infer_attention_score_v2(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    query_rope: jax.Array | None = None,
    key_rope: jax.Array | None = None,
    pse_shift: jax.Array | None = None,
    atten_mask: jax.Array | None = None,
    actual_seq_qlen: jax.Array | None = None,
    actual_seq_kvlen: jax.Array | None = None,
    block_table: jax.Array | None = None,
    learnable_sink: jax.Array | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    backend: str = "auto",
    interpret: bool = False,
    **quantisation: Any,
) -> tuple[jax.Array, jax.Array]:
    """torch_npu's inference attention, in sparse modes 0 to 4. Quantisation is refused.

    As on Ascend, a padded query of one token ignores the mode and the window; here that gives a
    warning. A rope part is joined to its tensor, which copies it.

    Returns:
      (out, lse). The LSE is (B, Nq, Sq, 1) or (T, Nq, 1), and +inf for a row with no key. Without
      `return_softmax_lse` it is empty.
    """
    _refuse_quantisation(quantisation)
    arguments.refuse("a bias on the scores", pse_shift=pse_shift)
    arguments.check_tensors(query=query, key=key, value=value)
    layout, _, layout_out = axes.check_layout(input_layout, INFER_LAYOUTS).partition("_")
    layout_out = layout_out or layout
    mode = arguments.check_choice("sparse_mode", sparse_mode, range(5))
    heads_q = ("num_query_heads", num_query_heads)
    heads_kv = ("num_key_value_heads", num_key_value_heads or num_query_heads)
    paged, ragged = block_table is not None, "T" in layout

    def keys(name: str, x: jax.Array) -> jax.Array:
        if paged:
            return _cache(name, x, heads_kv, block_size)
        return axes.to_native(name, x, layout, heads_kv)

    q, k, v = (
        axes.to_native("query", query, layout, heads_q),
        keys("key", key),
        keys("value", value),
    )
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope and key_rope must be given together")
    if query_rope is not None and key_rope is not None:
        q = jnp.concatenate([q, axes.to_native("query_rope", query_rope, layout, heads_q)], -1)
        k = jnp.concatenate([k, keys("key_rope", key_rope)], 2 if k.ndim == 5 else -1)

    keywords: dict[str, Any] = {
        "layout": axes.native(layout),
        "layout_out": axes.native(layout_out),
        "scale": softmax_scale,
        "sinks": None if learnable_sink is None else jnp.asarray(learnable_sink, jnp.float32),
    }
    if paged:
        keywords["layout_kv"] = {3: "PA_BBND", 4: "PA_BNBD", 5: "PA_NZ"}[key.ndim]
        keywords["block_table"] = block_table
    batch, extent_q = logical_shape(keywords["layout"], q.shape)[:2]
    decode = not ragged and extent_q == 1
    if ragged:
        keywords["cu_seqlens_q"] = sparse.running_totals("actual_seq_qlen", actual_seq_qlen)
        batch = len(keywords["cu_seqlens_q"]) - 1
    elif not decode:
        keywords["seqused_q"] = sparse.per_sequence("actual_seq_qlen", actual_seq_qlen, batch)
    if ragged and not paged:
        keywords["cu_seqlens_kv"] = sparse.running_totals("actual_seq_kvlen", actual_seq_kvlen)
    else:
        keywords["seqused_kv"] = sparse.per_sequence("actual_seq_kvlen", actual_seq_kvlen, batch)

    band = {"pre_tokens": pre_tokens, "next_tokens": next_tokens}
    has_band = mode in (sparse.DEFAULT, sparse.BAND) and min(band.values()) < UNBOUNDED
    if decode:
        if has_band or mode == sparse.TOP_LEFT:
            _warn_ignored(mode, band, "the query has one token")
        if atten_mask is not None and mode <= sparse.DENSE:
            mask = arguments.keep_mask("atten_mask", atten_mask)
            keywords["mask"] = mask[:, None, None] if mask.ndim == 2 else mask
    elif atten_mask is not None:
        keywords |= sparse.mask_keywords(mode, atten_mask, band, _diagonal(q, k, keywords))
    elif mode != sparse.DEFAULT:
        raise ValueError(f"atten_mask=None, but sparse_mode={mode} needs a mask, as on Ascend")
    elif has_band:
        _warn_ignored(mode, band, "atten_mask is None")
    if "mask" in keywords and not ragged:
        keywords["mask"] = _fit(keywords["mask"], extent_q, _extent_kv(k, keywords))

    with arguments.renamed(**_NAMES, sinks="learnable_sink", scale="softmax_scale"):
        result = flash_attention(
            q, k, v, return_lse=return_softmax_lse, backend=backend, interpret=interpret, **keywords
        )
    out, lse = result if return_softmax_lse else (result, None)
    if lse is not None:
        lse = (lse.T if ragged else lse)[..., None]
    return axes.from_native(out, layout_out), arguments.ascend_lse(lse)


def _refuse_quantisation(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name.endswith("_quant_mode"):
            value = value or None
        elif not (name.startswith(_QUANTISATION_PREFIXES) or name.endswith("_dtype")):
            raise TypeError(
                f"npu_fused_infer_attention_score_v2() got an unexpected keyword argument {name!r}"
            )
        arguments.refuse("quantisation", **{name: value})


def _warn_ignored(mode: int, band: dict[str, int], why: str) -> None:
    stated = ", ".join(f"{name}={side}" for name, side in band.items())
    warnings.warn(
        f"sparse_mode={mode}, {stated} have no effect, as on Ascend, because {why}; "
        "pallas_fa.flash_attention applies `causal` and `window` in every case",
        stacklevel=3,
    )


def _cache(name: str, x: jax.Array, heads: tuple[str, int], block_size: int) -> jax.Array:
    """A cache of (blocks, block_size, H) or (blocks, N, block_size, D), or an NZ one."""
    if x.ndim != 5:
        x = axes.to_native(name, x, "BSH" if x.ndim == 3 else "BNSD", heads)
        if block_size and block_size not in x.shape[1:3]:
            raise ValueError(f"block_size={block_size} does not fit {name}, of shape {x.shape}")
    return x


def _extent_kv(k: jax.Array, keywords: dict[str, Any]) -> int:
    tokens = logical_shape(keywords.get("layout_kv", keywords["layout"]), k.shape)[1]
    return tokens * np.shape(keywords["block_table"])[-1] if "block_table" in keywords else tokens


def _diagonal(q: jax.Array, k: jax.Array, keywords: dict[str, Any]) -> Any:
    """Lkv - Lq: an int, or one for each sequence."""

    def lengths(side: str, extent: int) -> Any:
        totals, used = keywords.get(f"cu_seqlens_{side}"), keywords.get(f"seqused_{side}")
        return totals[1:] - totals[:-1] if totals is not None else extent if used is None else used

    keys = lengths("kv", _extent_kv(k, keywords))
    queries = lengths("q", logical_shape(keywords["layout"], q.shape)[1])
    if np.ndim(keys) and np.ndim(queries) and len(keys) != len(queries):
        raise ValueError(
            f"actual_seq_kvlen has {len(keys)} lengths; it must have {len(queries)}, "
            "like actual_seq_qlen"
        )
    return keys - queries


def _fit(mask: jax.Array, rows: int, keys: int) -> jax.Array:
    """Ascend lets a mask be larger than the scores, or stop at the last block that is used."""
    if mask.ndim < 2:
        return mask
    mask = mask[..., :rows, :keys]
    missing = keys - mask.shape[-1]
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, missing)]) if missing else mask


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
