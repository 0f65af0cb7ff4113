"""The arguments of `npu_fused_infer_attention_score_v2`: the 910B's op for serving."""

from __future__ import annotations

from typing import Any

import numpy as np

from npu_runner.ascend.fusion import MAX_HEADS, window_keywords
from npu_runner.ascend.problem import Problem
from npu_runner.ascend.repack import Repacking, require
from npu_runner.core.tensors import BFLOAT16

MAX_GROUP, MAX_HEAD_DIM, MAX_BATCH, MAX_RAGGED_BATCH = 64, 512, 65536, 4096
MAX_DECODE_KEYS, MAX_CACHE_ROW = 262144, 65535
PREFILL_BLOCK_SIZES = (128, 256, 384, 512)
FIX_EMPTY_ROWS = 2  # an `inner_precise`


def arguments(work: Repacking) -> dict[str, Any]:
    p = work.problem
    require(p.dout is None, "it has no gradient")
    require(p.dtype in ("float16", "bfloat16"), f"it takes float16 and bfloat16, not {p.dtype}")
    require(p.heads_q <= MAX_HEADS, f"it takes at most {MAX_HEADS} query heads, not {p.heads_q}")
    require(p.heads_q <= MAX_GROUP * p.heads_kv, f"at most {MAX_GROUP} heads may share a key head")
    work.fill_keyless_rows()
    work.align_bottom_right()
    keywords = _ragged(work) if p.queries.layout == "TND" else _padded(work)
    p = work.problem
    k, v = p.k, p.v
    if p.keys.paged:
        require(p.keys.used_entries.sum() <= p.keys.pages, "sequences may not share blocks")
        require(k.size < 2**31, "its cache must have fewer than 2^31 elements")
        keywords.update(block_table=work.block_table(), block_size=p.keys.page_size)
        if p.keys.layout == "PA_BBND":
            require(k[0, 0].size <= MAX_CACHE_ROW, f"a cache row holds at most {MAX_CACHE_ROW}")
            k, v = (x.reshape(*x.shape[:2], -1) for x in (k, v))
    layouts = dict.fromkeys((p.queries.layout, p.layout_out))
    return {
        "query": p.q,
        "key": k,
        "value": v,
        "num_query_heads": p.heads_q,
        "num_key_value_heads": p.heads_kv,
        "softmax_scale": p.scale,
        "input_layout": "_".join(layouts),
        "return_softmax_lse": p.return_lse,
        **keywords,
    }


def _decode_window_hides(p: Problem, left: int | None) -> bool:
    """With one query a sequence, the op ignores `sparse_mode` and the window."""
    return left is not None and bool((p.keys.lengths > left + 1).any())


def _padded(work: Repacking) -> dict[str, Any]:
    p = work.problem
    layout, decode = p.queries.layout, p.queries.extent == 1
    require(p.sinks is None, "it takes sinks only in TND")
    require(p.mask is None or p.mask.shape[1] == 1, "it takes no mask that differs by head")
    require(max(p.dims) <= MAX_HEAD_DIM, f"it takes head dims up to {MAX_HEAD_DIM}")
    require(p.batch <= MAX_BATCH, f"it takes at most {MAX_BATCH} sequences")
    too_long = decode and p.keys.extent > MAX_DECODE_KEYS
    require(not too_long, f"it decodes at most {MAX_DECODE_KEYS} keys")
    if p.keys.paged:
        fits = decode or p.keys.page_size in PREFILL_BLOCK_SIZES
        require(fits, f"a prefill needs a block size in {PREFILL_BLOCK_SIZES}")
        _convert_cache(work, heads_first=layout == "BNSD")
    elif p.keys.layout != layout:
        work.move_keys(layout)
    if decode or layout != "BNSD":
        work.match_layout_out()
    width = -(-max(p.dims) // 16) * 16  # k and v must have one shape
    work.pad_dims((width, width))

    keywords: dict[str, Any] = {}
    p, window = work.problem, work.problem.window()
    if not p.keys.tight:
        keywords["actual_seq_kvlen"] = p.keys.lengths.tolist()
    if not decode and not p.queries.tight:
        keywords["actual_seq_qlen"] = p.queries.lengths.tolist()
    if window is None or (decode and _decode_window_hides(p, window[0])):
        mask = work.dense_mask()
        keywords["atten_mask"] = (
            np.broadcast_to(mask, (p.batch, *mask.shape[1:])) if decode else mask
        )
    elif not decode:
        keywords.update(window_keywords(window, "pre_tokens", "next_tokens"))
        if not all(p.has_key(b).all() for b in range(p.batch)):
            keywords["inner_precise"] = FIX_EMPTY_ROWS
    return keywords


def _ragged(work: Repacking) -> dict[str, Any]:
    p, window = work.problem, work.problem.window()
    is_mha = p.heads_q == p.heads_kv
    dims = [(128, 128), *[(64, 64)] * is_mha, *[(192, 128)] * (not p.keys.paged)]
    require(p.dims in dims, f"here TND takes the head dims {dims}, not {p.dims}")
    require(p.batch <= MAX_RAGGED_BATCH, f"TND takes at most {MAX_RAGGED_BATCH} sequences")
    require(window is not None, "TND takes no dense mask, which these masks need")
    assert window is not None
    complete = all(p.has_key(b).all() for b in range(p.batch))
    require(complete and p.queries.lengths.all(), "TND needs a query and a key in every row")
    ignored = p.queries.lengths.max() == 1 and _decode_window_hides(p, window[0])
    require(not ignored, "it ignores a window when every sequence has one query")
    keywords = window_keywords(window, "pre_tokens", "next_tokens")
    if p.sinks is not None:
        bits = p.sinks.view(np.uint32)
        require(
            not (bits & 0xFFFF).any(), "it takes sinks only in bfloat16, which would round them"
        )
        keywords["learnable_sink"] = (bits >> 16).astype(np.uint16).view(BFLOAT16)
    if not p.queries.tight:
        work.move_queries("TND")
    if p.keys.paged:
        _convert_cache(work, heads_first=not is_mha)
    elif not p.keys.tight:
        work.move_keys("TND")
    keys = p.keys.lengths if p.keys.paged else np.cumsum(p.keys.lengths)
    keywords["actual_seq_qlen"] = np.cumsum(p.queries.lengths).tolist()
    keywords["actual_seq_kvlen"] = keys.tolist()
    return keywords


def _convert_cache(work: Repacking, heads_first: bool) -> None:
    """PA_BBND always serves. `heads_first` says that PA_BNBD does too."""
    if work.problem.keys.layout != "PA_BBND":
        work.convert_cache("PA_BNBD" if heads_first else "PA_BBND")
