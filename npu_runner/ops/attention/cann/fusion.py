"""The arguments of `npu_fusion_attention`: the training op, with the fewest limits."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.launch import Keywords
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann import scores
from npu_runner.ops.attention.cann.masks import Window, all_have_keys
from npu_runner.ops.attention.cann.repack import Repacking, template
from npu_runner.worker import require

UNBOUNDED = 2**31 - 1  # not -1, which would move the band
DENSE, CAUSAL, BAND = 1, 3, 4
MAX_HEADS, MAX_HEAD_DIM, MAX_TOKENS, MAX_SEQUENCES = 256, 768, 2**20, 1024


def window_keywords(window: Window, unit: str = "tokens") -> Keywords:
    """`sparse_mode` and its mask. The two ops spell the window's sides differently."""
    if window == (None, None):
        return {}
    keywords = {"atten_mask": template(bool), "sparse_mode": CAUSAL}
    if window != (None, 0):
        sides = (UNBOUNDED if side is None else min(side, UNBOUNDED) for side in window)
        keywords.update(zip((f"pre_{unit}", f"next_{unit}"), sides), sparse_mode=BAND)
    return keywords


def arguments(work: Repacking, is_950: bool = False) -> Keywords:
    """With `pse_type` among them, they are those of `npu_fusion_attention_v2`."""
    _check(work, is_950)
    if work.call.rope_dim:
        work.join_rope()
    call = work.call
    require(call.heads <= MAX_HEADS, f"it takes at most {MAX_HEADS} query heads, not {call.heads}")
    require(max(work.dims) <= MAX_HEAD_DIM, f"it takes head dims up to {MAX_HEAD_DIM}")
    work.fill_keyless_rows()
    work.align_bottom_right()
    window = work.window
    is_v2 = call.adds_to_scores or (is_950 and "sinks" in call)  # there, v1 drops its sink
    if window is not None and _arrange_for_window(work):
        masks = window_keywords(window, "tokens" if is_v2 else "tockens")
    else:
        _arrange(work, "BSND" if call.layout == "TND" else call.layout)
        masks = {"atten_mask": work.dense_mask(), "sparse_mode": DENSE}
    work.pad_dims((max(work.dims), work.dims[1]))

    call = work.call
    tokens = max(call.queries.extent, call.keys.extent)
    require(tokens <= MAX_TOKENS, f"it takes at most {MAX_TOKENS} tokens, not {tokens}")
    keywords = {
        "query": call["q"],
        "key": call["k"],
        "value": call["v"],
        "head_num": call.heads,
        "input_layout": call.layout,
        "scale": call.scale,
        **masks,
    }
    if call.layout == "TND":
        keywords["actual_seq_qlen"] = np.cumsum(call.queries.lengths).tolist()
        keywords["actual_seq_kvlen"] = np.cumsum(call.keys.lengths).tolist()
        if call["return_lse"]:  # only then, since CANN before 8.3 lacks it
            keywords["softmax_layout"] = "TND"
    if "sinks" in call:
        keywords["sink"] = call["sinks"]
    if is_v2:
        keywords |= scores.pse_keywords(work) if call.adds_to_scores else {"pse_type": 1}
    if call["dropout_rate"]:
        keywords |= scores.dropout_keywords(call)
    return keywords


def _check(work: Repacking, is_950: bool) -> None:
    call = work.call
    work.require_wide_cache()
    work.require_only(
        *("segment_ids", "tree_mask", "bias", "alibi_slopes"),
        *("dropout_rate", "dropout_mask", "q_rope", "k_rope"),
    )
    require("bias" not in call or "dout" not in call, "it computes no gradient of a bias")
    if call["dropout_rate"]:
        require(not is_950, "on a 950 it draws its own dropout mask, from a seed")
        require("dout" not in call, "its backward draws the dropout mask again, from a seed")


def aclnn_name(call: AttentionCall, is_950: bool) -> str:
    """The op that torch_npu calls for these arguments."""
    if is_950:
        return "aclnnFlashAttentionScoreV4"
    if call.layout != "TND":
        return "aclnnFlashAttentionScore" + (
            "V3" if "sinks" in call else "V2" * call.adds_to_scores
        )
    version = "V5" if "sinks" in call else "V4" if call["return_lse"] else ""
    return f"aclnnFlashAttentionVarLenScore{version}"


@np.errstate(all="ignore")
def lse_of(row_max: np.ndarray, row_sum: np.ndarray, is_ragged: bool) -> np.ndarray:
    lse = row_max[..., 0] + np.log(row_sum[..., 0])
    return lse.T if is_ragged else lse


def _arrange_for_window(work: Repacking) -> bool:
    """The op has no `seqused` and wants a key for every row; TND can leave out all the rest."""
    call = work.call
    complete = all_have_keys(call) and call.keys.lengths.all()
    even = not (np.ptp(call.queries.lengths) or np.ptp(call.keys.lengths))
    padded_only = call.batch > MAX_SEQUENCES or call.has_score_tensors
    if complete and even and (call.layout != "TND" or padded_only):
        _arrange(work, call.layout.replace("TND", "BSND"))
        return True
    if padded_only:
        return False
    if not complete:
        work.pack_rows_with_keys()
    _arrange(work, "TND")
    return True


def _arrange(work: Repacking, layout: str) -> None:
    """One layout throughout, in which no token past a length holds anything but zeros."""
    work.compact("q", layout)
    work.compact("kv", layout)
    work.match_layout_out()
