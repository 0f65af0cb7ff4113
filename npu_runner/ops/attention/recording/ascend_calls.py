"""Each Ascend op's arguments as the library's, and its results as a run's outputs.

Every reader takes the call's arguments by name, with tensors as NumPy arrays. It raises
Unsupported where no case would ask the same question.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from npu_runner.ascend import device
from npu_runner.capture.calls import Recorded, Values
from npu_runner.core.tensors import as_float32
from npu_runner.ops.attention import LATENT_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann.fusion import UNBOUNDED
from npu_runner.ops.attention.layouts import Sequences, in_layout
from npu_runner.worker import require

_TREE_MODE = 9
_LAYOUTS = ("BSND", "BNSD", "TND")
_V1_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    **{f"{x}_antiquant_scale": f"dequant_scale_{x}" for x in ("key", "value", "key_rope")},
    **{f"{x}_antiquant_offset": f"dequant_offset_{x}" for x in ("key", "value")},
    **{f"{x}_antiquant_mode": f"{x}_quant_mode" for x in ("key", "value")},
}
_TENSORS = ("query", "key", "value", "query_rope", "key_rope", "atten_mask")
_INFER_TENSORS = (
    *(*_TENSORS, "block_table", "learnable_sink", "pse_shift"),
    *(f"dequant_{part}_{x}" for part in ("scale", "offset") for x in ("key", "value")),
)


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
    outputs["lse"] = results[1] if given.get("return_softmax_lse") else None
    return Recorded("attention", case, outputs)


def fusion(given: Values, results: list[np.ndarray]) -> Recorded:
    drops_sink = "sink" in given and device.current_family() == "950"
    require(not drops_sink, "on a 950 it ignores its sink, so its output answers another question")
    return fusion_v2(given, results)


def fusion_v2(given: Values, results: list[np.ndarray]) -> Recorded:
    _refuse_others(given, (*_TENSORS, "sink", "pse", "dropout_mask"))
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
    given = {name.replace("_tockens", "_tokens"): value for name, value in given.items()}
    case.update(_sparse(case, given))
    if "pse" in given:
        case.update(_pse(case, given))
    if given.get("keep_prob", 1) != 1:
        case.update(_dropout(case, given))
    if "query_rope" in given:
        ropes = (given["query_rope"], given["head_num"]), (given["key_rope"], heads_kv)
        case.update(_joined(case, *(_native(x, layout, heads) for x, heads in ropes)))
    return Recorded("attention", case, {"out": _native(results[0], layout, given["head_num"])})


def infer_v1(given: Values, results: list[np.ndarray]) -> Recorded:
    given = {_V1_NAMES.get(name, name): value for name, value in given.items()}
    for part in ("scale", "offset"):
        if f"antiquant_{part}" in given and f"dequant_{part}_key" not in given:
            for name, x in zip(("key", "value"), given.pop(f"antiquant_{part}")):
                given[f"dequant_{part}_{name}"] = x
                given[f"{name}_quant_mode"] = given.get("antiquant_mode", 0)
    return infer(given, results)


def infer(given: Values, results: list[np.ndarray]) -> Recorded:
    _refuse_others(given, _INFER_TENSORS)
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

    def cache(x: np.ndarray) -> np.ndarray:
        return x if paged and x.ndim > 3 else _native(x, "BSH" if paged else layout, heads_kv)

    case.update(k=cache(given["key"]), v=cache(given["value"]))
    if paged:
        case["layout_kv"] = {3: "PA_BBND", 4: "PA_BNBD", 5: "PA_NZ"}[given["key"].ndim]
    if "pse_shift" in given:  # unlike the training op's, it is added after the scale
        case["bias"] = _per_score(case, as_float32(given["pse_shift"]))
    if "learnable_sink" in given:
        case["sinks"] = as_float32(given["learnable_sink"])
    decode = not ragged and _extent(case, "q") == 1
    # For one query with no rope, a 910B or an A3 drops the mode and the window. A 950 drops only
    # the window, and only with a quantised cache.
    one_token = decode and "query_rope" not in given
    ignores_mode = one_token and device.current_family() != "950"
    batch = len(given["actual_seq_qlen"]) if ragged else len(case["q"])
    for side, is_total in (("q", ragged), ("kv", ragged and not paged)):
        lengths = given.get(f"actual_seq_{side}len")
        if is_total:
            case[f"cu_seqlens_{side}"] = _totals(given[f"actual_seq_{side}len"])
        elif lengths is not None and not (ignores_mode and side == "q"):
            case[f"seqused_{side}"] = np.resize(np.array(lengths, np.int32), batch)
    for name, theirs in (("k", "key"), ("v", "value")):
        offset = given.get(f"dequant_offset_{theirs}")
        require(offset is None or not as_float32(offset).any(), "its cache has a zero point")
        if f"dequant_scale_{theirs}" in given:
            require(case[name].itemsize == 1, "its scaled cache is not of 8 bits")
            scale, mode = given[f"dequant_scale_{theirs}"], given.get(f"{theirs}_quant_mode", 0)
            case[f"{name}_scale"] = _cache_scale(case, name, as_float32(scale), mode)
    mode, mask = given.get("sparse_mode", 0), given.get("atten_mask")
    if ignores_mode or (one_token and case["k"].itemsize == 1):
        given = given | {"pre_tokens": UNBOUNDED, "next_tokens": UNBOUNDED}
    if decode and mode < 2 and mask is not None and mask.ndim == 2:  # a row for each sequence
        given = given | {"atten_mask": mask[:, None]}
    if mode < 2 or not ignores_mode:
        case.update(_sparse(case, given))
    outputs = {"out": _native(results[0], layout_out, heads_q)}
    if given.get("return_softmax_lse"):
        outputs["lse"] = results[1][..., 0].T if ragged else results[1][..., 0]
    if "query_rope" in given:
        q_rope, k_rope = _native(given["query_rope"], layout, heads_q), cache(given["key_rope"])
        if heads_kv == 1 and _is_latent(case):
            latent = {"latent": True, "q_rope": q_rope, "k_rope": k_rope}
            return Recorded("attention", case | latent, outputs)
        case.update(_joined(case, q_rope, k_rope))
    return Recorded("attention", case, outputs)


def paged_attention(given: Values, results: list[np.ndarray]) -> Recorded:
    """ATB's decode step, which fills `out`."""
    _refuse_others(given, ("query", "key_cache", "value_cache", "block_table"))
    require(given["key_cache"].shape[2] == given["num_kv_heads"], "its cache is in the NZ format")
    q = given["query"].reshape(len(given["query"]), 1, given["num_heads"], -1)
    case = {"q": q, "k": given["key_cache"], "v": given["value_cache"], "layout_kv": "PA_BBND"}
    case.update(
        scale=given["scale_value"],
        block_table=given["block_table"][: len(q)],
        seqused_kv=np.array(given["context_lens"][: len(q)], np.int32),
    )
    return Recorded("attention", case, {"out": results[0].reshape(*q.shape[:3], -1)})


def _refuse_others(given: Values, tensors: Collection[str]) -> None:
    """Each feature that no case has, such as a quantised query, comes with a tensor."""
    for name, value in given.items():
        require(name in tensors or not isinstance(value, np.ndarray), f"it uses {name}")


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


def _per_score(case: Values, x: np.ndarray) -> np.ndarray:
    """A mask or bias may be larger than the scores, or stop at the last block that is used."""
    require(case["layout"] != "TND", "it has a dense mask or bias in TND")
    keys = _extent(case, "k")
    x = np.array(x[:, None] if x.ndim == 3 else x, ndmin=4)[:, :, : _extent(case, "q"), :keys]
    return np.pad(x, [(0, 0)] * 3 + [(0, keys - x.shape[3])])


def _pse(case: Values, given: Values) -> Values:
    """By `pse_type`: a bias after the scale (0) or before it (1), or slopes (2, 3)."""
    kind, pse = given.get("pse_type", 1), as_float32(given["pse"])
    if kind < 2:
        bias = _per_score(case, pse * np.float32(case["scale"] if kind else 1))
        require(bias.shape[2] in (1, _extent(case, "q")), "its pse holds only ALiBi's last rows")
        return {"bias": bias}
    q_start, kv_start = (given.get(f"{side}_start_idx", [0])[0] for side in ("q", "kv"))
    if kind == 2 and (AttentionCall(case).offsets == q_start - kv_start).all():
        return {"alibi_slopes": pse}
    require(case["layout"] != "TND", "its ALiBi is not aligned as its mask is, in TND")
    rows, keys = np.arange(_extent(case, "q")) + q_start, np.arange(_extent(case, "k")) + kv_start
    distance = np.abs(keys - rows[:, None]) ** (1 if kind == 2 else 0.5)
    return {"bias": _per_score(case, -np.atleast_2d(pse)[..., None, None] * distance).astype("f4")}


def _dropout(case: Values, given: Values) -> Values:
    require(case["layout"] != "TND", "it uses dropout in TND")
    require("dropout_mask" in given, "it uses dropout, and a 950 does not give out the mask")
    shape = (len(case["q"]), given["head_num"], _extent(case, "q"), _extent(case, "k"))
    bits = np.unpackbits(given["dropout_mask"].ravel(), bitorder="little")[: np.prod(shape)]
    return {"dropout_rate": 1 - given["keep_prob"], "dropout_mask": bits.reshape(shape) == 1}


def _cache_scale(case: Values, name: str, scale: np.ndarray, mode: int) -> np.ndarray:
    """A quantisation mode's scales, shaped to broadcast with the stored cache."""
    call = AttentionCall(case)
    heads, keys = call.kv_heads, call.keys
    if scale.size == 1:
        return scale.reshape((1,) * case[name].ndim)
    known = range(6 if keys.paged else 4) if call.layout_kv != "TND" else (0, 2)
    require(mode in known, f"its scales are of mode {mode}, in {call.layout_kv}")
    if mode in (0, 2):
        scale = scale.reshape(1, 1, heads, -1)
    else:
        by_sequence = mode in (1, 3)
        shape = call.batch if by_sequence else keys.pages, heads if mode in (3, 5) else 1, -1, 1
        scale = scale.reshape(shape).swapaxes(1, 2)
        scale = _in_pages(scale, keys) if by_sequence and keys.paged else scale[:, : keys.page_size]
    if call.layout_kv != "PA_NZ":
        return in_layout(scale, call.layout_kv)
    tile = min(scale.shape[3], case[name].shape[4])
    return scale.reshape(*scale.shape[:3], -1, tile).transpose(0, 2, 3, 1, 4)


def _in_pages(by_sequence: np.ndarray, keys: Sequences) -> np.ndarray:
    """(B, Skv, ...) as (pages, page size, ...)."""
    real = np.concatenate([x[:length] for x, length in zip(by_sequence, keys.lengths)])
    page, slot = keys.places()
    held = (page >= 0) & (page < keys.pages)
    places, paged = (page[held], slot[held]), np.ones((keys.pages, keys.page_size, *real.shape[1:]))
    paged[places] = real[held]
    require((paged[places] == real[held]).all(), "sequences that share a page scale it differently")
    return paged.astype(np.float32)


def _is_latent(case: Values) -> bool:
    """Whether the value is the key, and `latent_attention` has every option in use."""
    pairs = ("k", "v"), ("k_scale", "v_scale")
    same = all(
        np.asarray(case.get(k, 0)).tobytes() == np.asarray(case.get(v, 0)).tobytes()
        for k, v in pairs
    )
    used = {name for name, value in case.items() if value is not None}
    return same and used <= {*LATENT_ATTENTION.options, *pairs[0], *pairs[1]}


def _joined(case: Values, q_rope: np.ndarray, k_rope: np.ndarray) -> Values:
    """The rotary parts as further dims of q and k, which gives the same scores."""
    require(k_rope.dtype == case["k"].dtype, "its rotary keys lie beside a quantised cache")
    axis = 2 if case.get("layout_kv") == "PA_NZ" else -1
    return {
        "q": np.concatenate([case["q"], q_rope], -1),
        "k": np.concatenate([case["k"], k_rope], axis),
    }


def _tree(case: Values, hidden: np.ndarray) -> np.ndarray:
    """In TND, the sequences' squares are flattened and joined."""
    if case["layout"] != "TND":
        return hidden == 0
    lengths = np.diff(case["cu_seqlens_q"])
    tree = np.zeros((len(lengths), lengths.max(), lengths.max()), bool)
    for b, square in enumerate(np.split(hidden.ravel(), np.cumsum(lengths**2))[:-1]):
        tree[b, : lengths[b], : lengths[b]] = square.reshape(lengths[b], lengths[b]) == 0
    return tree


def _sparse(case: Values, given: Values) -> Values:
    """The masks of a `sparse_mode`. Without `atten_mask`, Ascend applies none."""
    if "atten_mask" not in given:
        return {}
    mode = given.get("sparse_mode", 0)
    if mode == _TREE_MODE:
        tree = _tree(case, given["atten_mask"])
        require(not np.triu(tree, 1).any(), "its tree shows later drafts, which the op may skip")
        return {"tree_mask": tree}
    require(mode <= 6, f"sparse_mode={mode} has no form in a case")
    masks: Values = {"causal": mode in (2, 3, 5, 6)}
    if mode in (0, 1, 5):
        masks["mask"] = _per_score(case, given["atten_mask"] == 0)
    if mode in (5, 6):
        masks["prefix"] = np.array(given["prefix"], np.int32)
    band = [given.get(name, UNBOUNDED) for name in ("pre_tokens", "next_tokens")]
    if mode in (0, 4) and min(band) < UNBOUNDED:
        require(min(band) >= 0, f"its band, {band}, has a negative side")
        masks["window"] = [side if side < UNBOUNDED else None for side in band]
    if mode == 2 or (mode == 0 and "window" in masks):
        masks["q_offset"] = 0
    return masks
