"""A call's masks as Ascend's ops take them: one bottom-right window, if they amount to one."""

from __future__ import annotations

from typing import Optional

import numpy as np

from npu_runner.ops.attention.call import AttentionCall

Window = tuple[Optional[int], Optional[int]]
_FAR = 2**40  # beyond any key


def causal_as_window(call: AttentionCall) -> AttentionCall:
    """The same call, in which `causal` and `prefix` remain only if the prefix shows some key."""
    if not call["causal"]:
        return call.without("causal")
    if (call.per_sequence("prefix") > np.maximum(call.offsets + 1, 0)).any():
        return call
    return call.without("causal").but(window=(call.window[0], 0))


def has_key(call: AttentionCall, sequence: int) -> np.ndarray:
    """Which rows see a key: bool (Lq, Nq or 1)."""
    if "indices" in call:
        return (call.listed(sequence) >= 0).any(1, keepdims=True)
    if call.mask_tensors:
        return call.visible(sequence).any(-1).T
    return np.less(*call.key_range(sequence))[:, None]


def mask_axes(call: AttentionCall) -> tuple[int, int]:
    """How many sequences and heads the tensors that hide keys tell apart."""
    shapes = {name: call.full_rank(name).shape for name in call.mask_tensors}
    heads = [shape[1] for name, shape in shapes.items() if "Nq" in call.axes(name)]
    return max((shape[0] for shape in shapes.values()), default=1), max(heads, default=1)


def all_have_keys(call: AttentionCall) -> bool:
    return all(has_key(call, b).all() for b in range(call.batch))


def bottom_right_window(call: AttentionCall) -> Window | None:
    """The masks of a call from `causal_as_window`, if they are a window with no negative side."""
    if call.mask_tensors or "prefix" in call:
        return None
    lq, lkv = call.queries.lengths, call.keys.lengths
    live = (lq > 0) & (lkv > 0)
    shifts = (call.offsets - (lkv - lq))[live]
    if not shifts.any():
        return call.window
    sides: list[int | None] = []
    for side, sign, reach in zip(call.window, (-1, 1), (lkv[live] - 1, lq[live] - 1)):
        wanted = (_FAR if side is None else side) + sign * shifts
        hides = wanted < reach
        if not hides.any():
            sides.append(None)
            continue
        common = int(wanted[hides][0])
        if common < 0 or (np.minimum(wanted, reach) != np.minimum(common, reach)).any():
            return None
        sides.append(common)
    return sides[0], sides[1]
