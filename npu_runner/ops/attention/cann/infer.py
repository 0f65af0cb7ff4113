"""The arguments of `npu_fused_infer_attention_score_v2`: the op that serving engines call."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.launch import Keywords
from npu_runner.core.tensors import BFLOAT16, dtype_name
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann import scores
from npu_runner.ops.attention.cann.fusion import MAX_HEADS, window_keywords
from npu_runner.ops.attention.cann.masks import all_have_keys, bottom_right_window, mask_axes
from npu_runner.ops.attention.cann.repack import Repacking
from npu_runner.worker import require

MAX_GROUP, MAX_HEAD_DIM, MAX_BATCH, MAX_RAGGED_BATCH = 64, 512, 65536, 4096
MAX_DECODE_KEYS, MAX_CACHE_ROW = 262144, 65535
PREFILL_BLOCK_SIZES = (128, 256, 384, 512)
HIGH_PERFORMANCE, FIX_EMPTY_ROWS = 1, 2  # `inner_precise`
TREE = 9  # a `sparse_mode`
LATENT_DIM, ROPE_DIM, LATENT_HEADS = 512, 64, (1, 2, 4, 8, 16, 32, 64, 128)
INT8_TILE, MAX_INT8_QUERIES, INT8_NZ_BLOCK_SIZES = 32, 16, (128, 512)


def arguments(work: Repacking, in_place: bool = True) -> Keywords:
    """Without `in_place`, an int8 NZ cache is converted too."""
    call = work.call
    require("dout" not in call, "it has no gradient")
    work.require_only(
        *("segment_ids", "tree_mask", "bias", "alibi_slopes"),
        *("k_scale", "v_scale", "q_rope", "k_rope"),
    )
    work.require_16_bits()
    require(call.heads <= MAX_HEADS, f"it takes at most {MAX_HEADS} query heads, not {call.heads}")
    require(
        call.rope_dim or call.group <= MAX_GROUP, f"at most {MAX_GROUP} heads may share a KV head"
    )
    work.fill_keyless_rows()
    work.align_bottom_right()
    if call.rope_dim:
        keywords = _latent(work)
    elif call["k"].itemsize == 1:
        keywords = _int8(work, in_place)
    else:
        keywords = _ragged(work) if call.layout == "TND" else _padded(work)
    call = work.call
    caches = {"key": call["k"], "value": call["v"]}
    if call.rope_dim:
        keywords["query_rope"], caches["key_rope"] = call["q_rope"], call["k_rope"]
    if call.keys.paged:
        require(call.keys.used_entries.sum() <= call.keys.pages, "sequences may not share blocks")
        require(call["k"].size < 2**31, "its cache must have fewer than 2^31 elements")
        keywords.update(block_table=work.block_table(), block_size=call.keys.page_size)
        if call.layout_kv == "PA_BBND":
            fits = call["k"][0, 0].size <= MAX_CACHE_ROW
            require(fits, f"a cache row holds at most {MAX_CACHE_ROW}")
            caches = {name: x.reshape(*x.shape[:2], -1) for name, x in caches.items()}
    return {
        "query": call["q"],
        **caches,
        "num_query_heads": call.heads,
        "num_key_value_heads": call.kv_heads,
        "softmax_scale": call.scale,
        "input_layout": "_".join(dict.fromkeys((call.layout, call.layout_out))),
        "return_softmax_lse": bool(call["return_lse"]),
        **keywords,
        **_lengths(work),
    }


def _padded(work: Repacking, alignment: int = 16) -> Keywords:
    call = work.call
    layout, decode = call.layout, call.queries.extent == 1
    require("sinks" not in call, "it takes sinks only in TND")
    require(mask_axes(call)[1] == 1, "it takes no mask that differs by head")
    require(max(work.dims) <= MAX_HEAD_DIM, f"it takes head dims up to {MAX_HEAD_DIM}")
    require(call.batch <= MAX_BATCH, f"it takes at most {MAX_BATCH} sequences")
    too_long = decode and call.keys.extent > MAX_DECODE_KEYS
    require(not too_long, f"it decodes at most {MAX_DECODE_KEYS} keys")
    fits = decode or call.page_size in (0, *PREFILL_BLOCK_SIZES)
    require(fits, f"a prefill needs a block size in {PREFILL_BLOCK_SIZES}")
    _arrange(work, heads_first=layout == "BNSD")
    if decode or layout != "BNSD":
        work.match_layout_out()
    width = max(work.dims) + -max(work.dims) % alignment  # k and v must have one shape
    work.pad_dims((width, width))

    call, window = work.call, work.window
    keywords: Keywords = {"pse_shift": scores.dense_pse(work)} if call.adds_to_scores else {}
    # With one query a sequence, a 910B ignores `sparse_mode` and the window.
    if window is None or (
        decode and window[0] is not None and call.keys.lengths.max() > window[0] + 1
    ):
        mask = work.dense_mask()
        keywords["atten_mask"] = (
            np.broadcast_to(mask, (call.batch, *mask.shape[1:])) if decode else mask
        )
    elif not decode:
        keywords.update(window_keywords(window))
        if not all_have_keys(call):
            keywords["inner_precise"] = FIX_EMPTY_ROWS
    return keywords


def _ragged(work: Repacking) -> Keywords:
    """What vllm-ascend sends, which is more than is documented. CANN refuses what it lacks."""
    call, window = work.call, work.window
    dims = [(64, 64), (128, 128), (256, 256), *[(192, 128)] * (not call.keys.paged)]
    require(work.dims in dims, f"here TND takes the head dims {dims}, not {work.dims}")
    require(not call.adds_to_scores, "TND takes no bias")
    require(window is not None, "TND takes no dense mask, which these masks need")
    assert window is not None
    require(all_have_keys(call), "TND needs a key in every row")
    keywords = window_keywords(window)
    if "sinks" in call:
        keywords["learnable_sink"] = sinks = scores.exactly(call["sinks"], BFLOAT16)
        require(sinks is not None, "it takes sinks only in bfloat16, which would round them")
    _arrange(work, heads_first=call.group > 1)
    return keywords


def _latent(work: Repacking) -> Keywords:
    call = work.call
    require(
        call["k"].itemsize == call["k_rope"].itemsize == 2, "an 8-bit latent cache needs an int8 q"
    )
    require(
        call.heads in LATENT_HEADS, f"with rope it takes {LATENT_HEADS} heads, not {call.heads}"
    )
    require("sinks" not in call, "with rope it takes no sinks")
    fits = call.head_dim <= LATENT_DIM and call.rope_dim <= ROPE_DIM
    require(fits, f"it takes up to {LATENT_DIM} latent and {ROPE_DIM} rotary dims")
    keywords = _draft_masks(work)
    require(
        keywords is not None,
        "with rope it needs no window, a key in every row, and a lower-triangular tree",
    )
    work.pad_dims((LATENT_DIM, LATENT_DIM), ROPE_DIM)
    if work.call.layout_kv != "PA_NZ":
        _arrange(work, heads_first=call.layout != "BSND")
    elif call.layout == "TND":
        work.compact("q", "TND")
    work.match_layout_out()
    return keywords or {}


def is_int8_nz(call: AttentionCall) -> bool:
    """Whether the cache has the form that the op may read in place."""
    form = call["k"].dtype, call.layout_kv, call["k"].shape[-1], call.head_dim, call.head_dim_v
    return form == (np.int8, "PA_NZ", INT8_TILE, 128, 128) and call.page_size in INT8_NZ_BLOCK_SIZES


def _int8(work: Repacking, in_place: bool) -> Keywords:
    call = work.call
    require(call["k"].dtype == np.int8, f"it takes no cache of {dtype_name(call['k'])}")
    require(not call["latent"], "an 8-bit latent cache needs an int8 q")
    require(not call.adds_to_scores, "it takes no bias with an int8 cache")
    require("sinks" not in call, "it takes no sinks with an int8 cache")
    scales = scores.CacheScales(call)
    work.call = call.but(k_scale=None, v_scale=None)
    if call.layout == "TND":
        work.move("q", "BNSD")
    call, decode = work.call, work.call.queries.extent == 1
    short = call.queries.extent <= MAX_INT8_QUERIES and call.dtype == "bfloat16"
    by_head = scales.mode == scores.PER_TOKEN_AND_HEAD
    require(decode or short, f"a prefill on int8 needs up to {MAX_INT8_QUERIES} bfloat16 queries")
    require(decode or not by_head, "a prefill on int8 takes no float32 scale for each head")
    is_native = in_place and is_int8_nz(call)
    masks = _draft_masks(work) if is_native and short and not by_head else None
    if masks is not None and decode == (not masks):
        work.match_layout_out()
        masks["inner_precise"] = HIGH_PERFORMANCE
        return masks | scales.keywords(work, (), (1,) * (call.layout == "BNSD"))
    if call.keys.paged and (call.page_size % INT8_TILE or not decode):
        work.move("kv", call.layout)
    return _padded(work, INT8_TILE) | scales.keywords(work, (1,) * decode, ())


def _draft_masks(work: Repacking) -> Keywords | None:
    """No mask, a causal one or a tree: all that goes with rope, or with an int8 NZ cache."""
    call = work.call
    if not all_have_keys(call):
        return None
    if "tree_mask" not in call:
        window = bottom_right_window(call)
        if window is None or window not in ((None, None), (None, 0)):
            return None
        decode = call.queries.lengths.max() == 1
        return {} if decode else window_keywords(window)
    is_square = call.layout == "TND" or call.queries.gapless
    if not is_square or (call.queries.lengths > call.keys.lengths).any():
        return None
    if (hidden := scores.tree_squares(call)) is None:
        return None
    return {"atten_mask": hidden, "sparse_mode": TREE} if hidden.any() else {}


def _arrange(work: Repacking, heads_first: bool) -> None:
    """Unpaged keys in q's layout, TND with no gap, and pages as PA_BBND or `heads_first`."""
    call, ragged = work.call, work.call.layout == "TND"
    if ragged:
        work.compact("q", "TND")
    if call.keys.paged:
        if call.layout_kv != "PA_BBND":
            work.convert_cache("PA_BNBD" if heads_first else "PA_BBND")
    elif call.layout_kv != call.layout or (ragged and not call.keys.gapless):
        work.move("kv", call.layout)


def _lengths(work: Repacking) -> Keywords:
    """Running totals on a TND side; elsewhere each sequence's length, if one is short."""
    call, keywords = work.call, {}
    if call.layout == "TND":
        require(call.batch <= MAX_RAGGED_BATCH, f"TND takes at most {MAX_RAGGED_BATCH} sequences")
        require(call.queries.lengths.all(), "TND needs a query in every sequence")
    for name, side in (("actual_seq_qlen", call.queries), ("actual_seq_kvlen", call.keys)):
        if side.layout == "TND":
            keywords[name] = side.cu_seqlens[1:].tolist()
        elif not side.gapless and (side is call.keys or side.extent > 1):
            keywords[name] = side.lengths.tolist()
    return keywords
