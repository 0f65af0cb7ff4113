"""Ascend's inference attention in its two versions, as `torch_npu` has them."""

import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.ascend import arguments, axes, dequant, sparse
from pallas_fa.ascend.sparse import UNBOUNDED
from pallas_fa.attention.api import flash_attention
from pallas_fa.attention.arguments import renamed
from pallas_fa.attention.latent import latent_attention
from pallas_fa.attention.layouts import logical_shape
from pallas_fa.attention.problem import MAX_HEAD_DIM

INFER_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
CHIPS = ("910B", "A3", "950")
_QUANTISATION_PREFIXES = ("dequant_scale_", "dequant_offset_", "quant_scale_", "quant_offset_")
_LATENT_KEYWORDS = inspect.signature(latent_attention).parameters.keys()
_NAMES = sparse.NAMES | {
    "sinks": "learnable_sink",
    "scale": "softmax_scale",
    "bias": "pse_shift",
    "tree_mask": "atten_mask",
    "kv": "key",
    "q_rope": "query_rope",
    "k_rope": "key_rope",
    "k_scale": "dequant_scale_key",
    "kv_scale": "dequant_scale_key",
    "v_scale": "dequant_scale_value",
}
_V1_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
    "dequant_scale_key": "key_antiquant_scale",
    "dequant_scale_value": "value_antiquant_scale",
    "dequant_offset_key": "key_antiquant_offset",
    "dequant_offset_value": "value_antiquant_offset",
    "key_quant_mode": "key_antiquant_mode",
    "value_quant_mode": "value_antiquant_mode",
}
_V1_REFUSED = {
    "8-bit queries": "dequant_scale1 quant_scale1 dequant_scale2",
    "an 8-bit output": "quant_scale2 quant_offset2",
    "asymmetric quantisation": "antiquant_offset",
    "a quantised rotary part": "key_rope_antiquant_scale",
    "left padding": "query_padding_size kv_padding_size",
    "a shared prefix": "key_shared_prefix value_shared_prefix actual_shared_prefix_len",
}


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
    dequant_scale_key: jax.Array | None = None,
    dequant_scale_value: jax.Array | None = None,
    learnable_sink: jax.Array | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    chip: str = "910B",
    backend: str = "auto",
    interpret: bool = False,
    **quantisation: Any,
) -> tuple[jax.Array, jax.Array]:
    """torch_npu's inference attention, in sparse modes 0 to 4 and 9 (a draft tree).

    `chip` is the one to agree with. For a padded query of one token with no rope part, a "910B" or
    an "A3" ignores the mode and the window, and a "950" the window of an 8-bit cache; here that
    gives a warning. `pse_shift` is added after the scale. key and value may be 8-bit, with scales
    in modes 0 to 5; offsets and other quantisation are refused.

    A latent cache that is passed as both key and value is read in place. Any other rope part is
    joined to its tensor, which copies it.

    Returns:
      (out, lse). The LSE is (B, Nq, Sq, 1) or (T, Nq, 1), and +inf for a row with no key. Without
      `return_softmax_lse` it is empty.
    """
    _refuse_quantisation(quantisation)
    arguments.check_tensors(query=query)
    dequant.check_cache("key", key, dequant_scale_key)
    dequant.check_cache("value", value, dequant_scale_value)
    layout, _, layout_out = axes.check_layout(input_layout, INFER_LAYOUTS).partition("_")
    layout_out = layout_out or layout
    mode = arguments.check_choice("sparse_mode", sparse_mode, (*range(5), sparse.TREE))
    if chip not in CHIPS:
        raise ValueError(f"chip={chip!r} must be one of {', '.join(map(repr, CHIPS))}")
    heads_q = ("num_query_heads", num_query_heads)
    heads_kv = ("num_key_value_heads", num_key_value_heads or num_query_heads)
    paged, ragged = block_table is not None, "T" in layout

    def keys(name: str, x: jax.Array) -> jax.Array:
        if paged:
            return _cache(name, x, heads_kv, block_size)
        return axes.to_native(name, x, layout, heads_kv)

    q = axes.to_native("query", query, layout, heads_q)
    k, v, rope = keys("key", key), keys("value", value), None
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope and key_rope must be given together")
    if query_rope is not None and key_rope is not None:
        arguments.check_tensors(query_rope=query_rope, key_rope=key_rope)
        rope = axes.to_native("query_rope", query_rope, layout, heads_q), keys("key_rope", key_rope)

    keywords: dict[str, Any] = {"layout": axes.native(layout), "scale": softmax_scale}
    if learnable_sink is not None:
        keywords["sinks"] = jnp.asarray(learnable_sink, jnp.float32)
    if paged:
        keywords["layout_kv"] = {3: "PA_BBND", 4: "PA_BNBD", 5: "PA_NZ"}[key.ndim]
        keywords["block_table"] = block_table
    batch, extent_q = logical_shape(keywords["layout"], q.shape)[:2]
    one_token = not ragged and extent_q == 1
    if ragged:
        keywords["cu_seqlens_q"] = sparse.running_totals("actual_seq_qlen", actual_seq_qlen)
        batch = len(keywords["cu_seqlens_q"]) - 1
    elif not one_token or chip == "950":
        keywords["seqused_q"] = sparse.per_sequence("actual_seq_qlen", actual_seq_qlen, batch)
    if ragged and not paged:
        keywords["cu_seqlens_kv"] = sparse.running_totals("actual_seq_kvlen", actual_seq_kvlen)
    else:
        keywords["seqused_kv"] = sparse.per_sequence("actual_seq_kvlen", actual_seq_kvlen, batch)

    band = {"pre_tokens": pre_tokens, "next_tokens": next_tokens}
    if one_token and not rope and (chip != "950" or dequant_scale_key is not None):
        has_band = mode in (sparse.DEFAULT, sparse.BAND) and min(band.values()) < UNBOUNDED
        if has_band or (mode == sparse.TOP_LEFT and chip != "950"):
            sparse.warn_ignored(mode, band, f"the query has one token, and chip={chip!r}")
        band = dict.fromkeys(band, UNBOUNDED)
        if chip != "950" and (atten_mask is None or mode > sparse.DENSE):
            mode, atten_mask = sparse.DEFAULT, None
    if one_token and mode <= sparse.DENSE and atten_mask is not None and np.ndim(atten_mask) == 2:
        atten_mask = atten_mask[:, None]  # it has a row for each sequence
    keywords |= _mask_keywords(mode, atten_mask, band, q, k, keywords)
    if pse_shift is not None:
        arguments.check_tensors(pse_shift=pse_shift)
        keywords["bias"] = pse_shift
    for name in keywords.keys() & {"mask", "bias"} if not ragged else ():
        keywords[name] = _fit(keywords[name], extent_q, sparse.extent_kv(k, keywords))
    for name, x, scale, quant_mode in (
        ("key", k, dequant_scale_key, key_quant_mode),
        ("value", v, dequant_scale_value, value_quant_mode),
    ):
        if scale is not None:
            keywords[f"{name[0]}_scale"] = dequant.scale(name, x, scale, quant_mode, keywords)
        elif quant_mode:
            raise ValueError(f"{name}_quant_mode={quant_mode} needs dequant_scale_{name}")

    keywords |= {"layout_out": axes.native(layout_out), "return_lse": return_softmax_lse}
    keywords |= {"backend": backend, "interpret": interpret}
    with renamed(**_NAMES):
        if rope:
            shared = value is key and dequant_scale_value is dequant_scale_key
            result = _attend_with_rope(q, k, v, *rope, shared, keywords)
        else:
            result = flash_attention(q, k, v, **keywords)
    out, lse = result if return_softmax_lse else (result, None)
    if lse is not None:
        lse = (lse.T if ragged else lse)[..., None]
    return axes.from_native(out, layout_out), arguments.ascend_lse(lse)


def npu_fused_infer_attention_score(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    pse_shift: jax.Array | None = None,
    atten_mask: jax.Array | None = None,
    actual_seq_lengths: jax.Array | None = None,
    actual_seq_lengths_kv: jax.Array | None = None,
    dequant_scale1: jax.Array | None = None,
    quant_scale1: jax.Array | None = None,
    dequant_scale2: jax.Array | None = None,
    quant_scale2: jax.Array | None = None,
    quant_offset2: jax.Array | None = None,
    antiquant_scale: jax.Array | None = None,
    antiquant_offset: jax.Array | None = None,
    block_table: jax.Array | None = None,
    query_padding_size: jax.Array | None = None,
    kv_padding_size: jax.Array | None = None,
    key_antiquant_scale: jax.Array | None = None,
    key_antiquant_offset: jax.Array | None = None,
    value_antiquant_scale: jax.Array | None = None,
    value_antiquant_offset: jax.Array | None = None,
    key_shared_prefix: jax.Array | None = None,
    value_shared_prefix: jax.Array | None = None,
    actual_shared_prefix_len: jax.Array | None = None,
    query_rope: jax.Array | None = None,
    key_rope: jax.Array | None = None,
    key_rope_antiquant_scale: jax.Array | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    chip: str = "910B",
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The first version of `npu_fused_infer_attention_score_v2`, which vllm-ascend calls most.

    It has no sink, and other names. `antiquant_scale` is the key's and the value's, stacked.
    Without `softmax_lse_flag` the LSE is one zero.
    """
    keywords, v1_names = dict(locals()), dict(_V1_NAMES)
    for feature, names in _V1_REFUSED.items():
        arguments.refuse(feature, **{name: keywords.pop(name) for name in names.split()})
    keywords |= {new: keywords.pop(old) for new, old in v1_names.items()}
    del keywords["antiquant_scale"], keywords["antiquant_mode"]
    arguments.check_choice("antiquant_mode", antiquant_mode, (0, 1))
    if antiquant_scale is not None:
        arguments.check_tensors(antiquant_scale=antiquant_scale)
        if antiquant_scale.shape[:1] != (2,) or key_antiquant_scale is not None:
            raise ValueError(
                f"antiquant_scale has shape {antiquant_scale.shape}; it must stack the key's scale "
                "and the value's, in place of key_antiquant_scale and value_antiquant_scale"
            )
        for name, own in ("key", antiquant_scale[:1]), ("value", antiquant_scale[1:]):
            keywords |= {f"dequant_scale_{name}": own, f"{name}_quant_mode": antiquant_mode}
            v1_names[f"dequant_scale_{name}"] = "antiquant_scale"
            v1_names[f"{name}_quant_mode"] = "antiquant_mode"
    try:
        out, lse = npu_fused_infer_attention_score_v2(**keywords)
    except ValueError as error:
        error.args = (re.sub(r"\w+", lambda word: v1_names.get(word[0], word[0]), str(error)),)
        raise
    return out, lse if softmax_lse_flag else jnp.zeros(1, jnp.float32)


def _mask_keywords(
    mode: int,
    atten_mask: jax.Array | None,
    band: dict[str, int],
    q: jax.Array,
    k: jax.Array,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    if atten_mask is not None and mode == sparse.TREE:
        return sparse.tree_keywords(atten_mask, keywords.get("cu_seqlens_q"))
    if atten_mask is not None:
        return sparse.mask_keywords(mode, atten_mask, band, sparse.diagonal_of(q, k, keywords))
    if mode != sparse.DEFAULT:
        raise ValueError(f"atten_mask=None, but sparse_mode={mode} needs a mask, as on Ascend")
    if min(band.values()) < UNBOUNDED:
        sparse.warn_ignored(mode, band, "atten_mask is None")
    return {}


def _attend_with_rope(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_rope: jax.Array,
    k_rope: jax.Array,
    v_is_k: bool,
    keywords: dict[str, Any],
) -> Any:
    layout_kv = keywords.get("layout_kv", keywords["layout"])
    latent = {name: x for name, x in keywords.items() if x is not None and name != "v_scale"}
    if quantised := "k_scale" in latent:
        latent["kv_scale"] = latent.pop("k_scale")
    fits = (
        v_is_k and logical_shape(layout_kv, k.shape)[2] == 1 and latent.keys() <= _LATENT_KEYWORDS
    )
    if fits and (quantised or q.shape[-1] + q_rope.shape[-1] > MAX_HEAD_DIM):
        return latent_attention(q, q_rope, k, k_rope, **latent)
    if quantised:
        raise arguments.UnsupportedArgument(
            "key_rope was given with an 8-bit key; that needs one latent cache as both key and "
            "value, with one scale, and sparse_mode 3 or 9 or no mask"
        )
    q = jnp.concatenate([q, q_rope], -1)
    k = jnp.concatenate([k, k_rope], 2 if layout_kv == "PA_NZ" else -1)
    return flash_attention(q, k, v, **keywords)


def _refuse_quantisation(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name.endswith("_quant_mode"):
            value = value or None
        elif not (name.startswith(_QUANTISATION_PREFIXES) or name.endswith("_dtype")):
            raise TypeError(
                f"npu_fused_infer_attention_score_v2() got an unexpected keyword argument {name!r}"
            )
        arguments.refuse("quantisation beyond a scaled key and value", **{name: value})


def _cache(name: str, x: jax.Array, heads: tuple[str, int], block_size: int) -> jax.Array:
    """A cache of (blocks, block_size, H) or (blocks, N, block_size, D), or an NZ one."""
    if x.ndim != 5:
        x = axes.to_native(name, x, "BSH" if x.ndim == 3 else "BNSD", heads)
        if block_size and block_size not in x.shape[1:3]:
            raise ValueError(f"block_size={block_size} does not fit {name}, of shape {x.shape}")
    return x


def _fit(mask: jax.Array, rows: int, keys: int) -> jax.Array:
    """Ascend lets a mask or bias exceed the scores, or stop at the last block that is used."""
    if mask.ndim < 2:
        return mask
    mask = mask[..., :rows, :keys]
    missing = keys - mask.shape[-1]
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, missing)]) if missing else mask
