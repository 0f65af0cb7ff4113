"""Faults in sinks, a bias, ALiBi, segments, dropout and a draft tree."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from lab.ops.attention.faults.fault import Fault, mapped, misindexed, only, scaled, with_terms
from lab.ops.attention.reference.head import Head
from npu_runner.ops.attention.call import AttentionCall


def _misscaled(call: AttentionCall, name: str, option: str, noun: str, fix: str) -> list[Fault]:
    ways = {
        f"{noun} is multiplied by the softmax scale": call.scale,
        f"{noun} goes into exp2 without the factor log2(e)": math.log(2),
    }
    return [Fault(name, what, fix, scaled(option, factor)) for what, factor in ways.items()]


def sinks(call: AttentionCall) -> Iterator[Fault]:
    if "sinks" not in call:
        return
    values = np.asarray(call["sinks"], np.float64)
    fix = "add exp(sinks[h]) to the softmax denominator once, unscaled"
    fault = partial(Fault, blind_to="sinks" * bool(np.isfinite(values).any()), least_keys=1)
    yield fault("sinks-dropped", "sinks are ignored", fix, {"sinks": None})
    once = "when the keys are split and merged, give the sinks to one part only"
    for count in (2, 3, 4, 8, 16):
        what, more = f"each sink is counted {count} times", {"sinks": values + math.log(count)}
        yield (fault if count == 2 else Fault)("sinks-counted-twice", what, once, more)
    yield from _misscaled(call, "sinks-scaled", "sinks", "each sink", fix)
    if call.group > 1:
        what, changes = "sinks are indexed by KV head", {"sinks": _by_kv_head(call, values)}
        yield Fault("sinks-by-key-head", what, "index by query head", changes)


def _by_kv_head(call: AttentionCall, values: np.ndarray) -> np.ndarray:
    return values[..., np.arange(call.heads) // call.group]


def bias(call: AttentionCall) -> Iterator[Fault]:
    if "bias" not in call:
        return
    fix, dtype = "add the bias to the scores after the scale and any softcap", call["q"].dtype
    yield Fault("bias-ignored", "bias is ignored", fix, {"bias": None}, "bias", least_keys=2)
    fix += ". Ascend scales its pse, unless pse_type=0"
    yield from _misscaled(call, "bias-scaled", "bias", "the bias", fix)
    yield from misindexed(call, "bias")
    if call.full_rank("bias").dtype != dtype:
        rounded = mapped(lambda x: x.astype(dtype), "bias")
        yield Fault("bias-rounded", f"the bias is rounded to {dtype}", "add it in float32", rounded)


def alibi(call: AttentionCall) -> Iterator[Fault]:
    if "alibi_slopes" not in call:
        return
    slopes = np.asarray(call["alibi_slopes"], np.float64)
    fix = "subtract alibi_slopes[h] * |p - j| from the scaled score, with p = i + Lkv - Lq"
    off = {"alibi_slopes": None}
    yield Fault("alibi-ignored", "ALiBi is ignored", fix, off, "alibi", least_keys=2)
    yield from _misscaled(call, "alibi-scaled", "alibi_slopes", "ALiBi", fix)
    for name, what, supposed in (
        ("sign", "ALiBi's penalty is added, not subtracted", -slopes),
        ("heads", "the slopes are in reverse order", slopes[..., ::-1]),
        ("heads", "the slopes are indexed by KV head", _by_kv_head(call, slopes)),
    ):
        yield Fault(f"alibi-{name}", what, fix, {"alibi_slopes": supposed})
    if call.offsets.any():
        what = "ALiBi's distance is measured from key i, as on Ascend, whatever the lengths"
        yield Fault(
            "alibi-top-left", what, fix, plant=lambda x: with_terms(x, position=x.terms.query)
        )


def segments(call: AttentionCall) -> Iterator[Fault]:
    if "segment_ids" not in call:
        return
    names = ("segment_ids", "segment_ids_kv")
    fix = "show a query only the keys with its own id, and none if that is negative"
    yield Fault("segments-ignored", "segment_ids is ignored", fix, dict.fromkeys(names), "segments")
    if (lowest := min(int(np.min(call[name], initial=0)) for name in names)) < 0:
        what = "a negative id is taken for a segment, not padding"
        yield Fault("segment-padding", what, fix, mapped(lambda x: np.int64(x) - lowest, *names))


def dropout(call: AttentionCall) -> Iterator[Fault]:
    if not (rate := call["dropout_rate"]):
        return
    off = {"dropout_rate": None, "dropout_mask": None}
    fix = "multiply the normalised weights by dropout_mask / (1 - dropout_rate); True keeps"

    def as_mask(call: AttentionCall) -> dict[str, Any]:
        keep = call["dropout_mask"]
        return off | {"mask": keep & call["mask"] if "mask" in call else keep}

    packed = "the dropout mask's bits are packed highest first, and Ascend reads them lowest first"
    for name, what, changes in (
        ("ignored", "dropout is ignored", off),
        ("unscaled", "the kept weights are not divided by 1 - rate", {"dropout_rate": 1e-300}),
        ("rate", "the rate is taken for Ascend's keep_prob", {"dropout_rate": 1 - rate}),
        ("inverted", "the dropout mask is inverted", mapped(np.logical_not, "dropout_mask")),
        ("before-softmax", "keys are dropped before the softmax, so the rest sum to 1", as_mask),
        ("bit-order", packed, mapped(_bits_reversed, "dropout_mask")),
    ):
        yield Fault(f"dropout-{name}", what, fix, changes)


def _bits_reversed(keep: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.packbits(keep), count=keep.size, bitorder="little")
    return bits.astype(bool).reshape(keep.shape)


def tree(call: AttentionCall) -> Iterator[Fault]:
    if "tree_mask" not in call:
        return
    mask = call.full_rank("tree_mask").astype(bool)
    fix = "show query i key Lkv - Lq + j only where tree_mask[b, i, j]; on Ascend True hides"
    yield Fault("tree-ignored", "tree_mask is ignored", fix, {"tree_mask": None}, "tree-mask")
    for name, what, supposed in (
        ("ignored", "a causal mask stands in for tree_mask", np.tril(np.ones_like(mask))),
        ("inverted", "tree_mask is inverted", ~mask),
        ("transposed", "tree_mask is transposed", mask.mT),
        ("broadcast", "every sequence has the first one's tree", mask[:1]),
    ):
        yield Fault(f"tree-{name}", what, fix, {"tree_mask": supposed})
    if call.is_banded or "alibi_slopes" in call:
        yield Fault(
            "tree-positions",
            "a draft's position is its index among the drafts, not its depth",
            "put a draft at Lkv - Lq + its depth, as query and as key, for windows and ALiBi",
            blind_to="tree-mask",
            plant=_drafts_by_index,
            least_keys=2 if "alibi_slopes" in call else None,
        )


def _drafts_by_index(head: Head) -> Head:
    terms, position = head.terms, head.terms.offset + head.terms.query
    moved = with_terms(head, depth=None, position=position, diagonal=position)
    return only(moved, position != terms.position)
