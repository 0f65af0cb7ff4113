"""Faults in a bias, ALiBi, segments, dropout, a draft tree, and an 8-bit or latent cache."""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from lab.ops.attention.explain.mask_faults import MAX_DENSE_ELEMENTS
from lab.ops.attention.explain.trial import Trial
from lab.verdicts.findings import Cause


def bias(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if "bias" not in call:
        return
    values = np.asarray(call["bias"], np.float64)
    fix = "add the bias to the scores after the scale and any softcap"
    yield trial.suppose(Cause("bias-ignored", "bias is ignored", fix), bias=None)
    for factor, what, advice in (
        (call.scale, "is multiplied by the softmax scale", ". Ascend's pse is, unless pse_type=0"),
        (math.log(2), "goes into exp2 without the factor log2(e)", ""),
    ):
        cause = Cause("bias-scaled", f"the bias {what}", fix + advice)
        yield trial.suppose(cause, bias=values * factor)
    full = call.full_rank("bias")
    for axis, kind in enumerate(("sequence", "head")):
        what = f"the first {kind}'s bias is used for every {kind}"
        if full.shape[axis] > 1:
            first = np.broadcast_to(full.take([0], axis), full.shape).reshape(values.shape)
            yield trial.suppose(Cause("bias-broadcast", what, f"index it by {kind}"), bias=first)
    if full.shape[2] == full.shape[3] > 1:
        cause = Cause("bias-transposed", "bias is transposed", "index it as [query, key]")
        yield trial.suppose(cause, bias=values.swapaxes(-1, -2))
    if call["bias"].dtype != (dtype := call["q"].dtype):
        cause = Cause("bias-rounded", f"the bias is rounded to {dtype}", "add it in float32")
        yield trial.suppose(cause, bias=values.astype(dtype))


def alibi(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if "alibi_slopes" not in call:
        return
    slopes = np.asarray(call["alibi_slopes"], np.float64)
    fix = "subtract alibi_slopes[h] * |p - j| from the scaled score, with p = i + Lkv - Lq"
    for name, what, supposed in (
        ("ignored", "ALiBi is ignored", None),
        ("sign", "ALiBi's penalty is added, not subtracted", -slopes),
        ("scaled", "ALiBi is multiplied by the softmax scale", slopes * call.scale),
        ("scaled", "ALiBi goes into exp2 without the factor log2(e)", slopes * math.log(2)),
        ("heads", "the slopes are in reverse order", slopes[..., ::-1]),
        (
            "heads",
            "the slopes are indexed by KV head",
            slopes[..., np.arange(call.heads) // call.group],
        ),
    ):
        yield trial.suppose(Cause(f"alibi-{name}", what, fix), alibi_slopes=supposed)
    shape = (call.batch, call.heads, call.queries.extent, call.keys.extent)
    if call.offsets.any() and math.prod(shape) <= MAX_DENSE_ELEMENTS:
        top_left, dense = call.but(q_offset=0), np.zeros(shape)
        for b, (lq, lkv) in enumerate(zip(call.queries.lengths, call.keys.lengths, strict=True)):
            dense[b, :, :lq, :lkv] = top_left.added(b)
        what = "ALiBi's distance is measured from key i, as on Ascend, whatever the lengths"
        yield trial.suppose(Cause("alibi-top-left", what, fix), alibi_slopes=None, bias=dense)


def segments(trial: Trial) -> Iterator[Trial]:
    call, names = trial.call, ("segment_ids", "segment_ids_kv")
    if "segment_ids" not in call:
        return
    fix = "show a query only the keys with its own id, and none if that is negative"
    cause = Cause("segments-ignored", "segment_ids is ignored", fix)
    yield trial.suppose(cause, **dict.fromkeys(names))
    if (lowest := min(int(np.min(call[name], initial=0)) for name in names)) < 0:
        cause = Cause("segment-padding", "a negative id is taken for a segment, not padding", fix)
        yield trial.suppose(cause, **{name: np.int64(call[name]) - lowest for name in names})


def dropout(trial: Trial) -> Iterator[Trial]:
    call, rate = trial.call, trial.call["dropout_rate"]
    if not rate:
        return
    keep, off = np.asarray(call["dropout_mask"]), {"dropout_rate": None, "dropout_mask": None}
    fix = "multiply the normalised weights by dropout_mask / (1 - dropout_rate); True keeps"
    yield trial.suppose(Cause("dropout-ignored", "dropout is ignored", fix), **off)
    for name, what, changes in (
        ("unscaled", "the kept weights are not divided by 1 - rate", {"dropout_rate": 1e-300}),
        ("rate", "the rate is taken for Ascend's keep_prob", {"dropout_rate": 1 - rate}),
        ("inverted", "the dropout mask is inverted", {"dropout_mask": ~keep}),
        (
            "before-softmax",
            "keys are dropped before the softmax, so the rest sum to 1",
            off | {"mask": keep & call["mask"] if "mask" in call else keep},
        ),
        (
            "bit-order",
            "the dropout mask's bits are packed highest first, and Ascend reads them lowest first",
            {"dropout_mask": _bits_reversed(keep)},
        ),
    ):
        yield trial.suppose(Cause(f"dropout-{name}", what, fix), **changes)


def _bits_reversed(keep: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.packbits(keep), count=keep.size, bitorder="little")
    return bits.astype(bool).reshape(keep.shape)


def tree(trial: Trial) -> Iterator[Trial]:
    if "tree_mask" not in trial.call:
        return
    mask = np.asarray(trial.call["tree_mask"])
    fix = "show query i key Lkv - Lq + j only where tree_mask[b, i, j]; on Ascend True hides"
    for name, what, supposed in (
        ("ignored", "tree_mask is ignored", None),
        ("ignored", "a causal mask stands in for tree_mask", np.tril(np.ones_like(mask))),
        ("inverted", "tree_mask is inverted", ~mask),
        ("transposed", "tree_mask is transposed", mask.swapaxes(-1, -2)),
        (
            "broadcast",
            "every sequence has the first one's tree",
            trial.call.full_rank("tree_mask")[:1],
        ),
    ):
        yield trial.suppose(Cause(f"tree-{name}", what, fix), tree_mask=supposed)


def quantised_cache(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if call["k"].itemsize > 1:
        return
    fix = "real = stored * scale, with k_scale for k and v_scale for v"
    scales = {n: np.float32(call[n]) for n in ("k_scale", "v_scale", "k_rope_scale") if n in call}
    for names in dict.fromkeys([tuple(scales), *((name,) for name in scales)]):
        for kind, what, change in (
            ("ignored", "is ignored", lambda x: np.float32(1)),
            ("inverted", "divides, and should multiply", np.reciprocal),
            ("broadcast", "is read as one number, its first", lambda x: np.ravel(x)[0]),
        ):
            cause = Cause(f"cache-scale-{kind}", f"{' and '.join(names)}: the scale {what}", fix)
            if names:
                yield trial.suppose(cause, **{name: change(scales[name]) for name in names})
    cause = Cause("cache-scales-swapped", "k_scale and v_scale are exchanged", fix)
    yield trial.suppose(cause, k_scale=call["v_scale"], v_scale=call["k_scale"])
    others = (np.uint8,) if call["k"].dtype == np.int8 else (ml_dtypes.float8_e4m3fnuz, np.int8)
    for dtype in map(np.dtype, others):
        cause = Cause("cache-dtype", f"the cache is read as {dtype}", f"it is {call['k'].dtype}")
        yield trial.suppose(cause, k=call["k"].view(dtype), v=call["v"].view(dtype))


def rope(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if "k_rope" not in call:
        return
    fix = "the score is scale * (q.kv + q_rope.k_rope)"
    for name, what, factor in (
        ("rope-ignored", "the rotary part of the score is left out", 0.0),
        ("rope-unscaled", "the rotary part of the score is not scaled", 1 / (call.scale or 1)),
    ):
        yield trial.suppose(Cause(name, what, fix), q_rope=np.float64(call["q_rope"]) * factor)


FAULTS = (bias, alibi, segments, dropout, tree, quantised_cache, rope)
