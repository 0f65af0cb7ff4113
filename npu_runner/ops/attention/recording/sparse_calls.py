"""Ascend's sparse attention ops as cases of `latent_attention`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from npu_runner.capture.calls import Recorded, Values
from npu_runner.ops.attention.cann.fusion import UNBOUNDED
from npu_runner.ops.attention.cann.sparse import CAUSAL, lse_of
from npu_runner.ops.attention.layouts import Sequences
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import require

_WINDOW = 4  # a mask mode


def sparse_flash_attention(given: Values, results: list[np.ndarray]) -> Recorded:
    """DeepSeek-V3.2's and GLM-5's, with tensors as NumPy arrays."""
    mode = given.get("sparse_mode", CAUSAL)
    require(mode in (0, CAUSAL), "its sparse_mode is neither 0 nor 3")
    sides = (given.get(name, UNBOUNDED) for name in ("pre_tokens", "next_tokens"))
    require(min(sides) >= UNBOUNDED, "it has a window")
    key, size = given["key"], given.get("sparse_block_size", 1)
    require(given["value"].tobytes() == key.tobytes(), "its value is not its key")
    runs = given["sparse_indices"][..., 0, :, None].clip(-1, 2**30 // size)
    case = {"q": given["query"], "k": key, "v": key, "latent": True, "sinks": given.get("sinks")}
    case.update(
        q_rope=given.get("query_rope"),
        k_rope=given.get("key_rope"),
        indices=np.int32(np.where(runs < 0, -1, runs * size + np.arange(size))).reshape(
            *runs.shape[:-2], -1
        ),
        scale=given["scale_value"],
        causal=mode == CAUSAL,
        block_table=given.get("block_table"),
    )
    for name, side, theirs in (("layout", "q", "query"), ("layout_kv", "kv", "kv")):
        case[name] = given.get(f"layout_{theirs}", "BSND").replace("PA_BSND", "PA_BBND")
        if (lengths := given.get(f"actual_seq_lengths_{theirs}")) is None:
            continue
        if case[name] == "TND":  # only then are they running totals
            case[f"cu_seqlens_{side}"] = np.array([0, *lengths], np.int32)
        else:
            case[f"seqused_{side}"] = np.array(lengths, np.int32)
    outputs = {"out": results[0]}
    if given.get("return_softmax_lse") and "block_table" not in given:
        outputs["lse"] = lse_of(results[1], results[2], is_ragged=case["layout"] == "TND")
    return Recorded("attention", case, outputs)


def shared_kv(given: Values, out: Tensor) -> Recorded:
    """DeepSeek-V4's, with tensors on the device.

    A sequence's keys become the raw ones in its queries' windows, and then its compressed ones. A
    query's list has those of both kinds that it sees.
    """
    require("ori_sparse_indices" not in given, "it lists raw keys, which has no documented meaning")
    modes = given.get("ori_mask_mode", _WINDOW), given.get("cmp_mask_mode", CAUSAL)
    require(
        modes == (_WINDOW, CAUSAL) and not given.get("ori_win_right"), "its masks are not causal"
    )
    require(given.get("layout_kv", "PA_ND") == "PA_ND", "its caches are not paged")
    require(given.get("softmax_scale"), "its softmax_scale is 0, which has no documented meaning")
    integers = {
        n: to_numpy(x) for n, x in given.items() if isinstance(x, Tensor) and x.dtype == torch.int32
    }
    layout, q = given.get("layout_q", "BSND"), given["q"]
    lengths = {name: integers.get(name) for name in ("cu_seqlens_q", "seqused_q")}
    lengths["cu_seqlens_q"] = lengths["cu_seqlens_q"] if layout == "TND" else None
    queries = Sequences.of("q", layout, q.shape, *lengths.values())
    left, ratio = given.get("ori_win_left", 128), max(given.get("cmp_ratio", 0), 1)

    def rows(kind: str, b: int, first: int, end: int) -> Tensor:
        cache = given[f"{kind}_kv"]
        column, slot = np.divmod(np.arange(first, end), cache.shape[1])
        at = integers[f"{kind}_block_table"][b, column].astype(np.int64), slot
        return cache[tuple(torch.from_numpy(x).to(cache.device) for x in at)]

    keys, lists = [], []
    for b, (count, total) in enumerate(
        zip(queries.lengths.tolist(), integers["seqused_kv"].tolist())
    ):
        position, first = np.arange(total - count, total)[:, None], max(total - count - left, 0)
        raw = position + np.arange(-min(left, total), 1)
        own, listed = [rows("ori", b, first, total)], [np.where(raw < 0, -1, raw - first)]
        if "cmp_kv" in given:
            chosen = np.arange(total // ratio)
            if "cmp_sparse_indices" in given:
                chosen = queries.head(integers["cmp_sparse_indices"], b, 0)
            is_seen = (chosen >= 0) & (chosen < (position + 1) // ratio)
            listed.append(np.where(is_seen, total - first + chosen, -1))
            own.append(rows("cmp", b, 0, total // ratio))
        keys.append(torch.cat(own))
        lists.append(np.hstack(listed))
    indices = np.full((*q.shape[:-2], 1, max(x.shape[1] for x in lists)), -1, np.int32)
    for b, entries in enumerate(lists):
        queries.head(indices, b, 0)[:, : entries.shape[1]] = entries
    counts = np.array([len(x) for x in keys], np.int32)
    if layout == "TND":
        kv, lengths["cu_seqlens_kv"] = torch.cat(keys), np.array([0, *counts.cumsum()], np.int32)
    else:
        kv, lengths["seqused_kv"] = torch.nn.utils.rnn.pad_sequence(keys, batch_first=True), counts
    case = {"q": to_numpy(q), "kv": to_numpy(kv), "indices": indices[..., 0, :], **lengths}
    case |= {"layout": layout, "scale": given["softmax_scale"]}
    case["sinks"] = to_numpy(given["sinks"].float()) if "sinks" in given else None
    return Recorded("attention", case, {"out": to_numpy(out)})
