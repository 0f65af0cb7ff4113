"""The arguments of `npu_fused_infer_attention_score_v2`: the 910B's op for serving."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.fusion import MAX_HEADS, window_keywords
from npu_runner.ascend.launch import Keywords
from npu_runner.ascend.masks import all_have_keys
from npu_runner.ascend.repack import Repacking, require
from npu_runner.core.call import AttentionCall
from npu_runner.core.tensors import BFLOAT16

MAX_GROUP, MAX_HEAD_DIM, MAX_BATCH, MAX_RAGGED_BATCH = 64, 512, 65536, 4096
MAX_DECODE_KEYS, MAX_CACHE_ROW = 262144, 65535
PREFILL_BLOCK_SIZES = (128, 256, 384, 512)
FIX_EMPTY_ROWS = 2  # an `inner_precise`


def arguments(work: Repacking) -> Keywords:
    call = work.call
    require("dout" not in call, "it has no gradient")
    require(
        call.dtype in ("float16", "bfloat16"), f"it takes float16 and bfloat16, not {call.dtype}"
    )
    require(call.heads <= MAX_HEADS, f"it takes at most {MAX_HEADS} query heads, not {call.heads}")
    require(
        call.heads <= MAX_GROUP * call.kv_heads, f"at most {MAX_GROUP} heads may share a KV head"
    )
    work.fill_keyless_rows()
    work.align_bottom_right()
    keywords = _ragged(work) if call.layout == "TND" else _padded(work)
    call = work.call
    k, v = call["k"], call["v"]
    if call.keys.paged:
        require(call.keys.used_entries.sum() <= call.keys.pages, "sequences may not share blocks")
        require(k.size < 2**31, "its cache must have fewer than 2^31 elements")
        keywords.update(block_table=work.block_table(), block_size=call.keys.page_size)
        if call.layout_kv == "PA_BBND":
            require(k[0, 0].size <= MAX_CACHE_ROW, f"a cache row holds at most {MAX_CACHE_ROW}")
            k, v = (x.reshape(*x.shape[:2], -1) for x in (k, v))
    layouts = dict.fromkeys((call.layout, call.layout_out))
    return {
        "query": call["q"],
        "key": k,
        "value": v,
        "num_query_heads": call.heads,
        "num_key_value_heads": call.kv_heads,
        "softmax_scale": call.scale,
        "input_layout": "_".join(layouts),
        "return_softmax_lse": bool(call["return_lse"]),
        **keywords,
    }


def _decode_window_hides(call: AttentionCall, left: int | None) -> bool:
    """With one query a sequence, the op ignores `sparse_mode` and the window."""
    return left is not None and bool((call.keys.lengths > left + 1).any())


def _padded(work: Repacking) -> Keywords:
    call = work.call
    layout, decode = call.layout, call.queries.extent == 1
    require("sinks" not in call, "it takes sinks only in TND")
    require(
        "mask" not in call or call.full_rank("mask").shape[1] == 1,
        "it takes no mask that differs by head",
    )
    require(max(work.dims) <= MAX_HEAD_DIM, f"it takes head dims up to {MAX_HEAD_DIM}")
    require(call.batch <= MAX_BATCH, f"it takes at most {MAX_BATCH} sequences")
    too_long = decode and call.keys.extent > MAX_DECODE_KEYS
    require(not too_long, f"it decodes at most {MAX_DECODE_KEYS} keys")
    if call.keys.paged:
        fits = decode or call.keys.page_size in PREFILL_BLOCK_SIZES
        require(fits, f"a prefill needs a block size in {PREFILL_BLOCK_SIZES}")
        _convert_cache(work, heads_first=layout == "BNSD")
    elif call.layout_kv != layout:
        work.move("kv", layout)
    if decode or layout != "BNSD":
        work.match_layout_out()
    width = -(-max(work.dims) // 16) * 16  # k and v must have one shape
    work.pad_dims((width, width))

    keywords: Keywords = {}
    call, window = work.call, work.window
    if not call.keys.gapless:
        keywords["actual_seq_kvlen"] = call.keys.lengths.tolist()
    if not decode and not call.queries.gapless:
        keywords["actual_seq_qlen"] = call.queries.lengths.tolist()
    if window is None or (decode and _decode_window_hides(call, window[0])):
        mask = work.dense_mask()
        keywords["atten_mask"] = (
            np.broadcast_to(mask, (call.batch, *mask.shape[1:])) if decode else mask
        )
    elif not decode:
        keywords.update(window_keywords(window, "pre_tokens", "next_tokens"))
        if not all_have_keys(call):
            keywords["inner_precise"] = FIX_EMPTY_ROWS
    return keywords


def _ragged(work: Repacking) -> Keywords:
    call, window = work.call, work.window
    is_mha = call.heads == call.kv_heads
    dims = [(128, 128), *[(64, 64)] * is_mha, *[(192, 128)] * (not call.keys.paged)]
    require(work.dims in dims, f"here TND takes the head dims {dims}, not {work.dims}")
    require(call.batch <= MAX_RAGGED_BATCH, f"TND takes at most {MAX_RAGGED_BATCH} sequences")
    require(window is not None, "TND takes no dense mask, which these masks need")
    assert window is not None
    complete = all_have_keys(call)
    require(complete and call.queries.lengths.all(), "TND needs a query and a key in every row")
    ignored = call.queries.lengths.max() == 1 and _decode_window_hides(call, window[0])
    require(not ignored, "it ignores a window when every sequence has one query")
    keywords = window_keywords(window, "pre_tokens", "next_tokens")
    if "sinks" in call:
        bits = call["sinks"].view(np.uint32)
        require(
            not (bits & 0xFFFF).any(), "it takes sinks only in bfloat16, which would round them"
        )
        keywords["learnable_sink"] = (bits >> 16).astype(np.uint16).view(BFLOAT16)
    if not call.queries.gapless:
        work.move("q", "TND")
    if call.keys.paged:
        _convert_cache(work, heads_first=not is_mha)
    elif not call.keys.gapless:
        work.move("kv", "TND")
    keys = call.keys.lengths if call.keys.paged else np.cumsum(call.keys.lengths)
    keywords["actual_seq_qlen"] = np.cumsum(call.queries.lengths).tolist()
    keywords["actual_seq_kvlen"] = keys.tolist()
    return keywords


def _convert_cache(work: Repacking, heads_first: bool) -> None:
    """PA_BBND always serves. `heads_first` says that PA_BNBD does too."""
    if work.call.layout_kv != "PA_BBND":
        work.convert_cache("PA_BNBD" if heads_first else "PA_BBND")
