"""The arguments of `npu_fusion_attention`: the 910B's op with gradients and the fewest limits."""

from __future__ import annotations

from typing import Any

import numpy as np

from npu_runner.ascend.problem import Problem
from npu_runner.ascend.repack import Repacking, require, template

UNBOUNDED = 2**31 - 1  # not -1, which would move the band
DENSE, CAUSAL, BAND = 1, 3, 4
MAX_HEADS, MAX_HEAD_DIM, MAX_TOKENS, MAX_SEQUENCES = 256, 768, 2**20, 1024


def window_keywords(window: tuple[int | None, int | None], *names: str) -> dict[str, Any]:
    """`sparse_mode` and its mask. The two ops spell the window's sides differently."""
    if window == (None, None):
        return {}
    keywords = {"atten_mask": template(bool), "sparse_mode": CAUSAL}
    if window != (None, 0):
        sides = (UNBOUNDED if side is None else min(side, UNBOUNDED) for side in window)
        keywords.update(zip(names, sides), sparse_mode=BAND)
    return keywords


def arguments(work: Repacking) -> dict[str, Any]:
    p = work.problem
    require(p.heads_q <= MAX_HEADS, f"it takes at most {MAX_HEADS} query heads, not {p.heads_q}")
    require(max(p.dims) <= MAX_HEAD_DIM, f"it takes head dims up to {MAX_HEAD_DIM}")
    work.fill_keyless_rows()
    work.align_bottom_right()
    window = work.problem.window()
    if window is not None and _arrange_for_window(work):
        masks = window_keywords(window, "pre_tockens", "next_tockens")
    else:
        _arrange(work, "BSND" if p.queries.layout == "TND" else p.queries.layout)
        masks = {"atten_mask": work.dense_mask(), "sparse_mode": DENSE}
    work.pad_dims((max(p.dims), p.dims[1]))

    p = work.problem
    tokens = max(p.queries.extent, p.keys.extent)
    require(tokens <= MAX_TOKENS, f"it takes at most {MAX_TOKENS} tokens, not {tokens}")
    keywords = {
        "query": p.q,
        "key": p.k,
        "value": p.v,
        "head_num": p.heads_q,
        "input_layout": p.queries.layout,
        "scale": p.scale,
        **masks,
    }
    if p.queries.layout == "TND":
        keywords["actual_seq_qlen"] = np.cumsum(p.queries.lengths).tolist()
        keywords["actual_seq_kvlen"] = np.cumsum(p.keys.lengths).tolist()
        if p.return_lse:  # only then, since CANN before 8.3 lacks it
            keywords["softmax_layout"] = "TND"
    if p.sinks is not None:
        keywords["sink"] = p.sinks
    return keywords


def aclnn_name(p: Problem, is_950: bool) -> str:
    """The op that torch_npu calls for these arguments."""
    if is_950:
        return "aclnnFlashAttentionScoreV4"
    if p.queries.layout != "TND":
        return "aclnnFlashAttentionScore" + ("" if p.sinks is None else "V3")
    version = "V5" if p.sinks is not None else "V4" if p.return_lse else ""
    return f"aclnnFlashAttentionVarLenScore{version}"


def _arrange_for_window(work: Repacking) -> bool:
    """The op has no `seqused` and wants a key for every row; TND can leave out all the rest."""
    p = work.problem
    complete = all(p.has_key(b).all() and p.keys.lengths[b] for b in range(p.batch))
    even = not (np.ptp(p.queries.lengths) or np.ptp(p.keys.lengths))
    if complete and even and (p.queries.layout != "TND" or p.batch > MAX_SEQUENCES):
        _arrange(work, p.queries.layout.replace("TND", "BSND"))
        return True
    if p.batch > MAX_SEQUENCES:
        return False
    if not complete:
        work.drop_keyless_rows()
    _arrange(work, "TND", always=not complete)
    return True


def _arrange(work: Repacking, layout: str, always: bool = False) -> None:
    """One layout throughout, in which no token past a length holds anything but zeros."""
    p = work.problem
    if always or p.queries.layout != layout or not p.queries.tight:
        work.move_queries(layout)
    if always or p.keys.layout != layout or not p.keys.tight:
        work.move_keys(layout)
    work.match_layout_out()
