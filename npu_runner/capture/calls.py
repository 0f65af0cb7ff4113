"""Each recorded op's arguments as the library's, and its results as a run's outputs.

Every function takes the call's arguments by name, with tensors as NumPy arrays. It raises
Unsupported where no case would ask the same question.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from npu_runner.ascend.fusion import UNBOUNDED
from npu_runner.ascend.repack import require
from npu_runner.core.tensors import BFLOAT16

Values = dict[str, Any]  # arguments by name
Recorded = tuple[Values, Values]
_LAYOUTS = ("BSND", "BNSD", "TND")
_V1_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}


def sdpa(given: Values, out: np.ndarray) -> Recorded:
    require(not given.get("dropout_p"), "it uses dropout")
    q, k, v, mask = (given.get(name) for name in ("query", "key", "value", "attn_mask"))
    leading = out.shape[:-3]

    def batched(x: np.ndarray) -> np.ndarray:
        x = x[(None,) * (3 - x.ndim)]
        return np.broadcast_to(x, (*leading, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    case = {"q": batched(q), "k": batched(k), "v": batched(v), "layout": "BNSD"}  # type: ignore[arg-type]
    case["scale"] = given.get("scale")
    if given.get("is_causal"):
        case.update(causal=True, q_offset=0)  # PyTorch aligns it top-left
    if mask is not None:
        if mask.dtype != bool:
            scores = _as_float32(mask)
            mask = scores == 0
            # The least finite value hides a key only if its row has another one to prefer.
            hides = np.isneginf(scores) | ((scores <= -6e4) & mask.any(-1, keepdims=True))
            require((mask | hides).all(), "its attn_mask adds a bias to the scores")
        case["mask"] = batched(mask) if len(leading) > 1 else np.array(mask, ndmin=4)
    return case, {"out": batched(out)}


def flash_attn(given: Values, results: list[np.ndarray]) -> Recorded:
    require(not given.get("dropout_p"), "it uses dropout")
    mode = given.get("mask_mode", 0)
    require(mode in (0, 3, 4), f"mask_mode={mode} has no documented meaning")
    same = ("q", "k", "v", "block_table", "sinks", "cu_seqlens_q", "cu_seqlens_kv")
    case = {name: given.get(name) for name in (*same, "seqused_q", "seqused_kv")}
    case.update(
        scale=given.get("softmax_scale", 1.0),
        layout=given.get("layout_q", "BSND"),
        layout_kv=given.get("layout_kv", "BSND"),
        layout_out=given.get("layout_out", "BSND"),
        causal=mode == 3,
    )
    if mode == 4:
        sides = (given.get(name, -1) for name in ("win_left", "win_right"))
        case["window"] = [None if side < 0 else side for side in sides]
    outputs = {"out": results[0], "metadata": given.get("metadata")}
    return case, {**outputs, "lse": results[1] if given.get("return_softmax_lse") else None}


def fusion(given: Values, results: list[np.ndarray]) -> Recorded:
    require(given.get("keep_prob", 1) == 1, "it uses dropout")
    _refuse_others(given, ("query", "key", "value", "atten_mask", "sink"))
    layout = given["input_layout"].upper()
    q = _native(given["query"], layout, given["head_num"])
    heads_kv = given["key"].shape[-1] // q.shape[-1]  # needed only where heads are merged
    case = {
        "q": q,
        "k": _native(given["key"], layout, heads_kv),
        "v": _native(given["value"], layout, heads_kv),
        "layout": _nearest(layout),
        "scale": given.get("scale", 1.0),
        "sinks": given.get("sink"),
    }
    if layout == "TND":
        case["cu_seqlens_q"] = _totals(given["actual_seq_qlen"])
        case["cu_seqlens_kv"] = _totals(given["actual_seq_kvlen"])
    case.update(_sparse(case, given, "pre_tockens", "next_tockens"))
    return case, {"out": _native(results[0], layout, given["head_num"])}


def infer_v1(given: Values, results: list[np.ndarray]) -> Recorded:
    return infer({_V1_NAMES.get(name, name): value for name, value in given.items()}, results)


def infer(given: Values, results: list[np.ndarray]) -> Recorded:
    _refuse_others(given, ("query", "key", "value", "atten_mask", "block_table", "learnable_sink"))
    layout, _, layout_out = given.get("input_layout", "BSH").partition("_")
    layout_out = layout_out or layout
    heads_q = given.get("num_query_heads", 1)
    heads_kv = given.get("num_key_value_heads") or heads_q
    case = {
        "q": _native(given["query"], layout, heads_q),
        "layout": _nearest(layout),
        "layout_out": _nearest(layout_out),
        "scale": given.get("softmax_scale", 1.0),
        "block_table": given.get("block_table"),
    }
    paged, ragged = "block_table" in given, "T" in layout
    for name, x in (("k", given["key"]), ("v", given["value"])):
        if paged:
            case[name] = _native(x, "BSH", heads_kv) if x.ndim == 3 else x
            case["layout_kv"] = {3: "PA_BBND", 4: "PA_BNBD", 5: "PA_NZ"}[x.ndim]
        else:
            case[name] = _native(x, layout, heads_kv)
    if "learnable_sink" in given:
        case["sinks"] = _as_float32(given["learnable_sink"])
    decode = not ragged and _extent(case, "q") == 1
    batch = len(given["actual_seq_qlen"]) if ragged else len(case["q"])
    for side, is_total in (("q", ragged), ("kv", ragged and not paged)):
        lengths = given.get(f"actual_seq_{side}len")
        if is_total:
            case[f"cu_seqlens_{side}"] = _totals(given[f"actual_seq_{side}len"])
        elif lengths is not None and not (decode and side == "q"):
            case[f"seqused_{side}"] = np.resize(np.array(lengths, np.int32), batch)
    if not decode:
        case.update(_sparse(case, given, "pre_tokens", "next_tokens"))
    elif "atten_mask" in given and given.get("sparse_mode", 0) < 2:  # it ignores the other modes
        mask = given["atten_mask"]
        case["mask"] = _dense(case, mask[:, None] if mask.ndim == 2 else mask)
    outputs = {"out": _native(results[0], layout_out, heads_q)}
    if given.get("return_softmax_lse"):
        outputs["lse"] = results[1][..., 0].T if ragged else results[1][..., 0]
    return case, outputs


def gating(given: Values, results: list[np.ndarray]) -> Recorded:
    _refuse_others(given, ("x", "bias"))
    require(not given.get("renorm"), "it renormalises after the choice")
    sigmoid = given.get("norm_type", 0) == 1
    require(not sigmoid or given.get("eps", 0) <= 1e-9, "its eps is large enough to matter")
    case = {
        "logits": given["x"],
        "bias": _as_float32(given["bias"]) if "bias" in given else None,
        "k": given["k"],
        "scoring": "sigmoid" if sigmoid else "softmax",
        "renormalize": sigmoid,
        "route_scale": given.get("routed_scaling_factor", 1.0),
    }
    if given.get("k_group", 1) < given.get("group_count", 1):
        require(given.get("group_select_mode") == 1, "its groups score their best one, not two")
        case.update(n_groups=given["group_count"], top_groups=given.get("k_group", 1))
    weights, indices = results[:2]
    return case, {"routed_weights": weights, "indices": indices, "shared_weights": weights[:, :0]}


def _refuse_others(given: Values, tensors: Collection[str]) -> None:
    """Quantisation, biases, rope and the like each come with a tensor of their own."""
    for name, value in given.items():
        require(name in tensors or not isinstance(value, np.ndarray), f"it uses {name}")


def _as_float32(x: np.ndarray) -> np.ndarray:
    if x.dtype == BFLOAT16:
        return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.float32)


def _nearest(layout: str) -> str:
    return layout if layout in _LAYOUTS else "TND" if "T" in layout else "BSND"


def _native(x: np.ndarray, layout: str, heads: int) -> np.ndarray:
    """A layout's name lists its axes, with H for N and D merged."""
    if "H" in layout:
        x = x.reshape(*x.shape[:-1], heads, -1)
    return x.transpose([layout.replace("H", "ND").index(axis) for axis in _nearest(layout)])


def _totals(totals: Sequence[int]) -> np.ndarray:
    """Zeros at the end stand for unused sequences."""
    return np.maximum.accumulate([0, *totals]).astype(np.int32)


def _extent(case: Values, name: str) -> int:
    if name == "k" and case.get("block_table") is not None:
        axis = {"PA_BBND": 1, "PA_BNBD": 2, "PA_NZ": 3}[case["layout_kv"]]
        return int(case["k"].shape[axis] * case["block_table"].shape[1])
    return int(case[name].shape[case["layout"].index("S")])


def _dense(case: Values, hidden: np.ndarray) -> np.ndarray:
    """Ascend's mask may be larger than the scores, or stop at the last block that is used."""
    require(case["layout"] != "TND", "it has a dense mask in TND")
    keys = _extent(case, "k")
    mask = np.array(hidden[:, None] if hidden.ndim == 3 else hidden, ndmin=4) == 0
    mask = mask[:, :, : _extent(case, "q"), :keys]
    return np.pad(mask, [(0, 0)] * 3 + [(0, keys - mask.shape[3])])


def _sparse(case: Values, given: Values, *sides: str) -> Values:
    """The masks of a `sparse_mode`. Without `atten_mask`, Ascend applies none."""
    if "atten_mask" not in given:
        return {}
    mode = given.get("sparse_mode", 0)
    require(mode <= 6, f"sparse_mode={mode} has no form in a case")
    masks: Values = {"causal": mode in (2, 3, 5, 6)}
    if mode in (0, 1, 5):
        masks["mask"] = _dense(case, given["atten_mask"])
    if mode in (5, 6):
        masks["prefix"] = np.array(given["prefix"], np.int32)
    band = [given.get(name, UNBOUNDED) for name in sides]
    if mode in (0, 4) and min(band) < UNBOUNDED:
        require(min(band) >= 0, f"its band, {band}, has a negative side")
        masks["window"] = [side if side < UNBOUNDED else None for side in band]
    if mode == 2 or (mode == 0 and "window" in masks):
        masks["q_offset"] = 0
    return masks
