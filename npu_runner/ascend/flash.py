"""The arguments of aclnnFlashAttn and of its metadata op, on the Ascend 950."""

from __future__ import annotations

from typing import Any

import numpy as np

from npu_runner.ascend.problem import Problem, Side
from npu_runner.ascend.repack import Repacking, require, template

HEAD_DIMS = ((64, 64), (72, 72), (128, 128), (192, 128), (256, 256))
NO_MASK, CAUSAL, WINDOW = 0, 3, 4
MAX_BATCH = 65535
_MAX_SIDE = 2**30  # the op adds lengths to a side in 32 bits


def arguments(work: Repacking, has_head_dim_v: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `flash_attn_metadata`, and those of `flash_attn` but for the metadata."""
    _repack(work, has_head_dim_v)
    p, window = work.problem, work.problem.window()
    assert window is not None
    mode = NO_MASK if window == (None, None) else CAUSAL if window == (None, 0) else WINDOW
    left, right = (-1 if mode != WINDOW or n is None else min(n, _MAX_SIDE) for n in window)
    shared = {
        **_lengths("q", p.queries),
        **_lengths("kv", p.keys),
        "mask_mode": mode,
        "win_left": left,
        "win_right": right,
        "layout_q": p.queries.layout,
        "layout_kv": p.keys.layout,
        "layout_out": p.layout_out,
    }
    metadata = {
        "num_heads_q": p.heads_q,
        "num_heads_kv": p.heads_kv,
        "head_dim": p.dims[0],
        "batch_size": p.batch,
    }
    if p.dims[0] != p.dims[1]:
        metadata["head_dim_v"] = p.dims[1]
    if p.dout is not None:
        metadata["is_grad_enabled"] = True
    attention = {
        "q": p.q,
        "k": p.k,
        "v": p.v,
        "block_table": work.block_table() if p.keys.paged else None,
        "sinks": p.sinks,
        "attn_mask": None if mode == NO_MASK else template(np.int8),
        "softmax_scale": p.scale,
        "return_softmax_lse": p.return_lse or p.dout is not None,
    }
    return {**metadata, **shared}, {**attention, **shared}


def _repack(work: Repacking, has_head_dim_v: bool) -> None:
    _check(work.problem)
    work.align_bottom_right()
    p = work.problem
    require(p.window() is not None, "this q_offset is not one bottom-right window for the batch")
    require(p.keys.extent, "the block table is empty")
    layout = p.queries.layout
    if p.keys.layout == "PA_NZ_TOKENS":
        work.convert_cache("PA_BNBD")
    if _has_tail(p.queries):
        work.move_queries(layout)
    if _has_tail(p.keys) or not (p.keys.paged or p.keys.layout == layout):
        work.move_keys(layout)
    require(work.problem.q.size and work.problem.k.size, "it takes no empty tensor")
    if p.dout is not None or layout != "BNSD":
        work.match_layout_out()
    allowed = [dims for dims in HEAD_DIMS if has_head_dim_v or dims[0] == dims[1]]
    work.pad_dims(next(dims for dims in allowed if dims[0] >= p.dims[0] and dims[1] >= p.dims[1]))


def _check(p: Problem) -> None:
    require(p.dtype in ("float16", "bfloat16"), f"it takes float16 and bfloat16, not {p.dtype}")
    require(p.mask is None, "it has no dense mask")
    require(p.prefixes is None, "it has no prefix mask")
    require(p.scale != 0, "a scale of 0 may be read as 1/sqrt(D)")
    require(p.batch <= MAX_BATCH, f"it takes at most {MAX_BATCH} sequences")
    require(max(p.dims) <= HEAD_DIMS[-1][0], f"it takes head dims up to 256, not {p.dims}")


def _has_tail(side: Side) -> bool:
    """`cu_seqlens` must end at T."""
    return side.layout == "TND" and side.room.sum() != side.page_size


def _lengths(name: str, side: Side) -> dict[str, Any]:
    longest = int(side.lengths.max())
    is_short = side.paged or (side.lengths != side.room).any()
    totals = np.append(0, np.cumsum(side.room)).astype(np.int32)
    # A stated maximum must be exact, and the forward and gradient ops differ on whether that is
    # the used length or the stored one. Where those differ, `seqused` lets it be left out.
    is_exact = longest > 0 and (side.paged or longest == side.room.max())
    return {
        f"cu_seqlens_{name}": totals if side.layout == "TND" else None,
        f"seqused_{name}": side.lengths.astype(np.int32) if is_short else None,
        f"max_seqlen_{name}": longest if is_exact else -1,
    }
