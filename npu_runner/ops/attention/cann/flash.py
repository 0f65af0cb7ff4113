"""The arguments of aclnnFlashAttn and of its metadata op, on the Ascend 950."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.launch import Keywords
from npu_runner.ops.attention.cann.repack import Repacking, template
from npu_runner.ops.attention.layouts import Sequences
from npu_runner.worker import require

HEAD_DIMS = ((64, 64), (72, 72), (128, 128), (192, 128), (256, 256))
FIRST_HEAD_DIMS = ((64, 64), (128, 128), (256, 256))  # of ABI A, which has no `head_dim_v`
NO_MASK, CAUSAL, WINDOW = 0, 3, 4
MAX_BATCH = 65535
_MAX_SIDE = 2**30  # the op adds lengths to a side in 32 bits


def arguments(work: Repacking, has_head_dim_v: bool) -> tuple[Keywords, Keywords]:
    """The keywords of `flash_attn_metadata`, and those of `flash_attn` but for the metadata."""
    _repack(work, has_head_dim_v)
    call, window = work.call, work.window
    assert window is not None
    mode = NO_MASK if window == (None, None) else CAUSAL if window == (None, 0) else WINDOW
    left, right = (-1 if mode != WINDOW or n is None else min(n, _MAX_SIDE) for n in window)
    shared = {
        **_lengths("q", call.queries),
        **_lengths("kv", call.keys),
        "mask_mode": mode,
        "win_left": left,
        "win_right": right,
        "layout_q": call.layout,
        "layout_kv": call.layout_kv,
        "layout_out": call.layout_out,
    }
    metadata = {
        "num_heads_q": call.heads,
        "num_heads_kv": call.kv_heads,
        "head_dim": work.dims[0],
        "batch_size": call.batch,
    }
    if work.dims[0] != work.dims[1]:
        metadata["head_dim_v"] = work.dims[1]
    if "dout" in call:
        metadata["is_grad_enabled"] = True
    attention = {
        "q": call["q"],
        "k": call["k"],
        "v": call["v"],
        "block_table": work.block_table() if call.keys.paged else None,
        "sinks": call["sinks"],
        "attn_mask": None if mode == NO_MASK else template(np.int8),
        "softmax_scale": call.scale,
        "return_softmax_lse": bool(call["return_lse"]) or "dout" in call,
    }
    return {**metadata, **shared}, {**attention, **shared}


def _repack(work: Repacking, has_head_dim_v: bool) -> None:
    _check(work)
    work.align_bottom_right()
    call = work.call
    require(work.window is not None, "this q_offset is not one bottom-right window for the batch")
    require(call.keys.extent, "the block table is empty")
    layout = call.layout
    if call.layout_kv == "PA_NZ_TOKENS":
        work.convert_cache("PA_BNBD")
    if _has_tail(call.queries):
        work.move("q", layout)
    if _has_tail(call.keys) or not (call.keys.paged or call.layout_kv == layout):
        work.move("kv", layout)
    require(work.call["q"].size and work.call["k"].size, "it takes no empty tensor")
    if "dout" in call or layout != "BNSD":
        work.match_layout_out()
    d, dv = work.dims
    allowed = HEAD_DIMS if has_head_dim_v else FIRST_HEAD_DIMS
    work.pad_dims(next(dims for dims in allowed if dims[0] >= d and dims[1] >= dv))


def _check(work: Repacking) -> None:
    call = work.call
    work.require_16_bits()
    work.require_only()
    work.require_wide_cache()
    require("mask" not in call, "it has no dense mask")
    require("prefix" not in call, "it has no prefix mask")
    require(call.scale != 0, "a scale of 0 may be read as 1/sqrt(D)")
    require(call.batch <= MAX_BATCH, f"it takes at most {MAX_BATCH} sequences")
    require(max(work.dims) <= HEAD_DIMS[-1][0], f"it takes head dims up to 256, not {work.dims}")


def _has_tail(side: Sequences) -> bool:
    """`cu_seqlens` must end at T."""
    return side.layout == "TND" and side.room.sum() != side.page_size


def _lengths(name: str, side: Sequences) -> Keywords:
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
