"""A call's bias, ALiBi, dropout, draft tree and cache scales, as Ascend's ops take them."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.launch import Keywords
from npu_runner.core.tensors import BFLOAT16, as_float32
from npu_runner.ops.attention.call import ALL, AttentionCall
from npu_runner.ops.attention.cann.repack import MAX_MASK_BYTES, Repacking
from npu_runner.ops.attention.layouts import by_token
from npu_runner.worker import require

# `pse_type`. The default, 1, adds pse before the scale, and bias / scale would be rounded.
UNSCALED_PSE, ALIBI_PSE = 0, 2
PER_CHANNEL, PER_TOKEN, PER_TOKEN_AND_HEAD = 0, 1, 3  # `key_quant_mode`
_DROPOUT_BITS, _DROPOUT_SPARE_BYTES = 128, 32  # as torch_npu sizes the masks that it makes


def exactly(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`values` in `dtype`; None if that would round them more than float32 does."""
    values = np.asarray(values, np.float32, order="C")
    with np.errstate(over="ignore"):
        if dtype == BFLOAT16:
            narrow = (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        else:
            narrow = values.astype(dtype)
    return narrow if np.array_equal(as_float32(narrow), values) else None


def dense_pse(work: Repacking) -> np.ndarray:
    """The bias and ALiBi as one (B or 1, Nq, Sq, Skv) in q's dtype. A mask stands in for -inf."""
    call = work.call
    tensors = [call.full_rank(name) for name in ("bias", "alibi_slopes") if name in call]
    batch = max(map(len, tensors)) if call.is_uniform else call.batch
    shape = (batch, call.heads, call.queries.extent, call.keys.extent)
    require(4 * np.prod(shape) <= MAX_MASK_BYTES, f"its bias, {shape}, would exceed 2 GiB")
    added = np.zeros(shape, np.float32)
    for b in range(batch):
        lq, lkv = call.queries.lengths[b], call.keys.lengths[b]
        added[b, :, :lq, :lkv] = np.where(call.visible(b), call.added(b), 0)
    pse = exactly(added, call["q"].dtype)
    what = "a bias" if "bias" in call else "ALiBi on these lengths"
    require(pse is not None, f"it takes {what} only as a tensor of {call.dtype}, which would round")
    assert pse is not None
    if "alibi_slopes" in call or call.full_rank("bias").shape != shape:
        work.notes.append(f"the bias expanded on the host to {shape}")
    return pse


def pse_keywords(work: Repacking) -> Keywords:
    """Those of `npu_fusion_attention_v2`, which makes ALiBi itself for square scores, by row."""
    call, offset = work.call, int(work.call.offsets[0])
    by_row = "tree_mask" not in call and not np.ptp(call.offsets)
    if "bias" in call or call.queries.extent != call.keys.extent or not by_row:
        return {"pse": dense_pse(work), "pse_type": UNSCALED_PSE}
    slopes = as_float32(call["alibi_slopes"])
    slopes = slopes[0] if slopes.shape[:-1] == (1,) else slopes
    # Its distance is |i + q_start_idx - j - kv_start_idx|.
    starts = {"q_start_idx": [max(offset, 0)], "kv_start_idx": [max(-offset, 0)]}
    return {"pse": slopes, "pse_type": ALIBI_PSE, **starts}


def dropout_keywords(call: AttentionCall) -> Keywords:
    """A bit for each score of a padded call, lowest first, 1 = keep."""
    shape = (call.batch, call.heads, call.queries.extent, call.keys.extent)
    bits = np.packbits(np.broadcast_to(call["dropout_mask"], shape), bitorder="little")
    spare = -len(bits) % (_DROPOUT_BITS // 8) + _DROPOUT_SPARE_BYTES
    return {"keep_prob": 1 - call["dropout_rate"], "dropout_mask": np.pad(bits, (0, spare))}


def tree_squares(call: AttentionCall) -> np.ndarray | None:
    """Each sequence's masks among its last Lq keys, True = hidden; flat and joined for TND.

    None unless they are all that hides a key, and lower-triangular: the op skips later keys.
    """
    squares = []
    for b, cached in enumerate(call.keys.lengths - call.queries.lengths):
        visible = call.visible(b)
        square = visible[0, :, cached:]
        if len(visible) > 1 or not visible[..., :cached].all() or np.triu(square, 1).any():
            return None
        squares.append(~square)
    ragged = call.layout == "TND"
    return np.concatenate([x.ravel() for x in squares]) if ragged else np.stack(squares)


class CacheScales:
    """The scales of k and v in one mode: by channel in q's dtype, or by token in float32."""

    def __init__(self, call: AttentionCall) -> None:
        self._call = call = call.but(**{n: 1.0 for n in ("k_scale", "v_scale") if n not in call})
        scales = [by_token(call.full_rank(f"{n}_scale"), call.layout_kv) for n in "kv"]
        by_channel = all(x.shape[:2] == (1, 1) for x in scales)
        if by_channel and all(exactly(x, call["q"].dtype) is not None for x in scales):
            self.mode = PER_CHANNEL
            return
        require(
            all(x.shape[3] == 1 for x in scales),
            f"it takes a scale for each channel only in {call.dtype}, and only for both k and v",
        )
        self.mode = PER_TOKEN if all(x.shape[2] == 1 for x in scales) else PER_TOKEN_AND_HEAD

    def keywords(
        self, work: Repacking, leading: tuple[int, ...], inner: tuple[int, ...]
    ) -> Keywords:
        """For the repacked call. The op wants axes of 1 before, or within, some of the shapes."""
        keywords: Keywords = {"key_quant_mode": self.mode, "value_quant_mode": self.mode}
        call, keys = self._call, work.call.keys
        for name, theirs in (("k", "key"), ("v", "value")):
            full = np.broadcast_to(as_float32(call[f"{name}_scale"]), call[name].shape)
            if self.mode == PER_CHANNEL:
                real = by_token(full[:1], call.layout_kv)[0, 0]
                padded = np.pad(real, [(0, 0), (0, work.dims[0] - real.shape[1])])
                scale = exactly(padded.reshape(*leading, len(real), *inner, -1), call["q"].dtype)
            else:
                scale = np.ones((call.batch, call.kv_heads, keys.extent), np.float32)
                for b, length in enumerate(keys.lengths):
                    scale[b, :, :length] = call.rows(name, full, b, ALL)[:length, :, 0].T
                if self.mode == PER_TOKEN:
                    scale = scale[:, 0].reshape(*leading, call.batch, -1)
            keywords[f"dequant_scale_{theirs}"] = scale
        if self.mode != PER_CHANNEL:
            work.notes.append("the cache's scales given for each sequence and token")
        return keywords
