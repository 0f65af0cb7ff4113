"""A tiled attention kernel in NumPy, as someone might port it, with bugs that can be switched on.

It shares no code with the lab. Each name in BUGS is also a function, and so a backend:

    oplab run STORE --backends experiments/faults/attention_kernel.py:top_left
"""

import functools
from typing import Any

import numpy as np

type Options = dict[str, Any]  # the keywords of `flash_attention`

TILE = 32
NOISE = 0.05
HEADS_FIRST = ("BNSD", "PA_BNBD")
BUGS = (
    *("top_left", "no_causal", "strict_causal", "upper_triangle", "padded_diagonal"),
    *("no_mask", "mask_polarity", "no_window", "short_window", "open_window", "swapped_window"),
    *("unit_scale", "exp2_scale", "odd_scale", "tiled_heads", "reshape_layout", "swapped_axes"),
    *("cache_axes", "no_lengths", "no_boundaries", "no_table", "floor_tiles", "unmasked_tail"),
    *("no_sinks", "sink_per_split", "log2_lse", "sinkless_lse", "no_softcap", "half_sums"),
    *("half_scores", "nan_rows", "finite_fill", "infinite_lse", "half_lse", "dirty_padding"),
    *("top_left__log2_lse", "unit_scale__tiled_heads"),
    *("no_rescale", "skipped_row_tile", "page_start_lost", "noise", "one_row"),
    *("last_key_lost", "block_lost", "last_block_lost", "near_scale", "no_score_bias"),
)


def _token_major(array: np.ndarray, layout: str, bugs: set[str]) -> np.ndarray:
    if layout not in HEADS_FIRST:
        return array
    if "reshape_layout" in bugs or ("cache_axes" in bugs and layout == "PA_BNBD"):
        return array.reshape(len(array), array.shape[2], array.shape[1], -1)
    return array.transpose(0, 2, 1, 3)


def _sequence(
    array: np.ndarray, b: int, bounds: np.ndarray | None, table: np.ndarray | None, bugs: set[str]
) -> np.ndarray:
    """All the tokens that sequence b has room for, as (tokens, heads, dim)."""
    if table is not None:
        pages = table[b]
        if "no_table" in bugs:
            pages = (b * table.shape[1] + np.arange(table.shape[1])) % len(array)
        return np.concatenate([array[page] for page in pages])
    return array[b] if bounds is None else array[bounds[b] : bounds[b + 1]]


def _keep(position: np.ndarray, key: np.ndarray, o: Options, bugs: set[str]) -> np.ndarray:
    distance = position[:, None] - key
    keep = np.ones(distance.shape, bool)
    if o.get("causal") and "no_causal" not in bugs:
        keep &= distance < 0 if "upper_triangle" in bugs else distance >= ("strict_causal" in bugs)
        keep |= key < o["prefix"]
    if o.get("window") and "no_window" not in bugs:
        left, right = o["window"][:: -1 if "swapped_window" in bugs else 1]
        if left is not None:
            keep &= distance < left if bugs & {"short_window", "open_window"} else distance <= left
        if right is not None:
            keep &= -distance < right if "open_window" in bugs else -distance <= right
    return keep


def _flash(
    scores: np.ndarray, v: np.ndarray, sink: float, bugs: set[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Online softmax over tiles of keys."""
    acc_dtype = v.dtype if "half_sums" in bugs else np.float32
    row_max = np.full(len(scores), max(sink, -1e30), np.float32)
    sink_prob = np.exp(sink - row_max) * (2 if "sink_per_split" in bugs else 1)
    row_sum, acc = np.zeros(len(scores), acc_dtype), np.zeros((len(scores), v.shape[1]), acc_dtype)
    for start in range(0, len(v), TILE):
        tile = scores[:, start : start + TILE]
        new_max = np.maximum(row_max, tile.max(axis=1))
        p, rescale = np.exp(tile - new_max[:, None]), np.exp(row_max - new_max)
        row_sum = (row_sum * rescale + p.sum(axis=1)).astype(acc_dtype)
        sink_prob = sink_prob * rescale
        kept = acc if "no_rescale" in bugs else acc * rescale[:, None]
        values = v[start : start + TILE].astype(np.float32)
        acc = (kept + p.astype(v.dtype).astype(np.float32) @ values).astype(acc_dtype)
        row_max = new_max
    keys_only = row_sum.astype(np.float32)
    denominator = keys_only + sink_prob
    out = acc / (denominator if "nan_rows" in bugs else np.maximum(denominator, 1e-30))[:, None]
    lse = row_max + np.log(keys_only if "sinkless_lse" in bugs else denominator)
    if "infinite_lse" in bugs:
        lse[denominator == 0] = np.inf
    return out, lse * np.float32(1.4426950408889634 if "log2_lse" in bugs else 1)


def _scores(q: np.ndarray, k: np.ndarray, o: Options, bugs: set[str]) -> np.ndarray:
    scale = o.get("scale", 1 / np.sqrt(q.shape[1]))
    if "unit_scale" in bugs:
        scale = 1.0
    scale *= 1.37 if "odd_scale" in bugs else 0.6931471805599453 if "exp2_scale" in bugs else 1
    scale *= 1.02 if "near_scale" in bugs else 1
    scores = q.astype(np.float32) @ k.astype(np.float32).T
    if "half_scores" in bugs:
        scores = scores.astype(q.dtype).astype(np.float32)
    scores *= np.float32(scale)
    if o.get("softcap") and "no_softcap" not in bugs:
        scores = np.float32(o["softcap"]) * np.tanh(scores / np.float32(o["softcap"]))
    return scores


@np.errstate(all="ignore")
def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bug: str = "", flash: Any = _flash, **o: Any
) -> dict[str, np.ndarray]:
    bugs = set(bug.split("__"))
    layout = o.get("layout", "BSND")
    layout_kv, layout_out = o.get("layout_kv", layout), o.get("layout_out", layout)
    if "swapped_axes" in bugs:
        layout = layout_kv = layout_out = "BNSD"
    page = k.shape[2 if layout_kv == "PA_BNBD" else 1]
    q = _token_major(q, layout, bugs)
    k, v = (_token_major(x, layout_kv, bugs) for x in (k, v))
    bounds_q, bounds_kv, table = o.get("cu_seqlens_q"), o.get("cu_seqlens_kv"), o.get("block_table")
    if "no_boundaries" in bugs:
        bounds_q, bounds_kv = np.array([0, len(q)]), np.array([0, len(k)])
    heads, kv_heads = q.shape[-2], k.shape[-2]
    out = np.full((*q.shape[:-1], v.shape[-1]), 7.0 * ("dirty_padding" in bugs), np.float32)
    lse = np.full((*q.shape[:-1], 1), -np.inf, np.float32)
    for b in range(len(q) if bounds_q is None else len(bounds_q) - 1):
        queries, outs, lses = (_sequence(x, b, bounds_q, None, bugs) for x in (q, out, lse))
        keys, values = (_sequence(x, b, bounds_kv, table, bugs) for x in (k, v))
        n_q = o["seqused_q"][b] if "seqused_q" in o else len(queries)
        n_kv = o["seqused_kv"][b] if "seqused_kv" in o and "no_lengths" not in bugs else len(keys)
        shift = len(keys) - len(queries) if "padded_diagonal" in bugs else n_kv - n_q
        shift = 0 if "top_left" in bugs else o.get("q_offset", shift)
        if "floor_tiles" in bugs:
            n_kv -= n_kv % TILE
        if "skipped_row_tile" in bugs:
            n_q -= n_q % TILE
        if "unmasked_tail" in bugs:
            keys, values = (np.pad(x, ((0, TILE), (0, 0), (0, 0))) for x in (keys, values))
            n_kv += -n_kv % TILE
        band = _keep(np.arange(n_q) + shift, np.arange(n_kv), {"prefix": 0, **o}, bugs)
        if "page_start_lost" in bugs and table is not None:
            band[:, page : page + 1] = False
        if "last_key_lost" in bugs:
            band[:, -1:] = False
        if "last_block_lost" in bugs:
            band[:, -16:] = False
        if "block_lost" in bugs:
            band[:, n_kv // 48 * 16 :][:, :16] = False
        for h in range(heads):
            g = h % kv_heads if "tiled_heads" in bugs else h // (heads // kv_heads)
            keep = band
            if "mask" in o and "no_mask" not in bugs:
                dense = o["mask"][b % len(o["mask"]), h % o["mask"].shape[1], :n_q, :n_kv]
                keep = band & (dense != ("mask_polarity" in bugs))
            scores = _scores(queries[:n_q, h], keys[:n_kv, g], o, bugs)
            if "bias" in o and "no_score_bias" not in bugs:
                bias = o["bias"][b % len(o["bias"]), h % o["bias"].shape[1], :n_q, :n_kv]
                scores += bias.astype(np.float32)
            scores = np.where(keep, scores, np.float32(-1e9 if "finite_fill" in bugs else -np.inf))
            sink = float(o["sinks"][h]) if "sinks" in o and "no_sinks" not in bugs else -np.inf
            outs[:n_q, h], lses[:n_q, h, 0] = flash(scores, values[:n_kv, g], sink, bugs)
    if "noise" in bugs:
        out += NOISE * np.random.default_rng(0).standard_normal(out.shape)
    if "one_row" in bugs:
        out.reshape(-1, out.shape[-1])[5] += 0.5
    if layout_out == "BNSD":
        swapped = out.transpose(0, 2, 1, 3)
        out = out.reshape(swapped.shape) if "reshape_layout" in bugs else swapped
    lse = lse[..., 0] if "swapped_axes" in bugs else lse[..., 0].swapaxes(-1, -2)
    return {"out": out.astype(v.dtype), "lse": lse.astype(v.dtype) if "half_lse" in bugs else lse}


globals().update({name: functools.partial(attention, bug=name) for name in BUGS})
