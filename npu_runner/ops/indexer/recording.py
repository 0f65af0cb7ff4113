"""How a recording finds an indexer: as Ascend's op, or written out as DeepSeek-V3.2's is."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_runner.capture.calls import Call, Recorded, Values
from npu_runner.capture.dataflow import CASTS, RESHAPES, Step, scalar
from npu_runner.capture.recorder import Follower
from npu_runner.ops.indexer import INDEXER, with_tail_cleared
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import require

_LAYOUTS = {"BSND": "BSND", "TND": "TND", "PA_BSND": "PA_BBND"}


def of_ascend(call: Call) -> Recorded:
    given = call.named()
    require(given.get("sparse_mode", 3) in (0, 3), "its sparse_mode is neither 0 nor 3")
    sides = (given.get(name, math.inf) for name in ("pre_tokens", "next_tokens"))
    require(min(sides) >= 2**31 - 1, "it has a window")
    case: Values = {"q": given["query"], "k": given["key"], "weights": given["weights"]}
    case |= {"top_k": call.result[0].shape[-1], "causal": given.get("sparse_mode", 3) == 3}
    for name, side, theirs in (("layout", "q", "query"), ("layout_kv", "kv", "key")):
        case[name] = _LAYOUTS[given.get(f"layout_{theirs}", "BSND")]
        if (lengths := given.get(f"actual_seq_lengths_{theirs}")) is None:
            continue
        if case[name] == "TND":  # only then are they running totals
            case[f"cu_seqlens_{side}"] = torch.cat([lengths[:1] * 0, lengths]).int()
        else:
            case[f"seqused_{side}"] = lengths.int()
    if (table := given.get("block_table")) is not None:  # only the pages in use are kept
        starts = torch.arange(table.shape[1], device=table.device) * case["k"].shape[1]
        used, table = table.where(starts < case["seqused_kv"][:, None], 0).unique(
            return_inverse=True
        )
        case |= {"k": case["k"][used.long()], "block_table": table.int()}
    outputs = {"indices": with_tail_cleared(to_numpy(call.result[0]), case)}
    return Recorded(INDEXER.name, case, outputs, summary={"tokens": case["q"].shape[:-2].numel()})


class IndexerFollower(Follower):
    """Looks for topk(masked(weights @ relu(q @ kᵀ · scale)))."""

    _scored: tuple[Step, Step] | None = None  # the relu, and the sum over the heads

    def see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        relu = factors[1] if len(factors) == 2 else None
        if relu and (step.name, relu.name, relu.history[0].name) == ("matmul", "relu", "matmul"):
            self._scored = relu, step
        elif step.name == "topk" and self._scored and self._scored[1] in step.before:
            (relu, total), self._scored = self._scored, None
            site = self.recorder.site(INDEXER.name, "topk", (*relu.history, *step.history))
            self.recorder.keep(site, step.device, lambda: _written_out(relu, total, step, value))

    def flush(self) -> None:
        self._scored = None


def _written_out(relu: Step, total: Step, topk: Step, best: Tensor) -> Recorded:
    product, *between = relu.before
    q, k, weights = (x.value for x in (*product.args, total.args[0]))
    shapes = q.shape[:1], q.shape[1:2], (1, q.shape[-2])
    fits = q.ndim == k.ndim == 4 and k.shape[1] == 1 and weights.shape == sum(shapes, ())
    require(fits, "its heads do not share one key, with a weight for each")
    scales = [scalar(x.other()) if x.name == "mul" else None for x in between]
    require(all(x and x > 0 for x in scales), "more than a positive scale precedes its relu")
    masking = {x.name for x in topk.before[1:]} <= {*CASTS, *RESHAPES, "masked_fill"}
    require(masking, "more than a mask precedes its top-k")
    require(topk.argument(3, "largest", default=True), "it takes the lowest scores")
    require(product.dtype == total.dtype == torch.float32, "its scores are not float32")
    assert topk.input is not None and topk.choice is not None
    k = k.permute(0, 3, 1, 2)
    for narrow in (torch.bfloat16, torch.float16):  # the model's own, before it widened them
        if q.dtype == torch.float32 and all((x.to(narrow) == x).all() for x in (q, k)):
            q, k = q.to(narrow), k.to(narrow)
    case = {"q": q, "k": k, "weights": weights[:, :, 0], "top_k": best.shape[-1]}
    outputs = {"indices": topk.choice.masked_fill(best.isneginf(), -1).int()}
    case |= _causal(to_numpy(~topk.input.isneginf()))
    return Recorded(INDEXER.name, case, outputs, summary={"tokens": q.shape[1]})


def _causal(is_visible: np.ndarray) -> Values:
    """The arguments that give this (B, Sq, Skv) mask, apart from defaults."""
    visible, (batch, rows, keys) = is_visible.sum(-1), is_visible.shape
    lengths = rows - (visible[:, ::-1] > 0).argmax(1)
    offsets = visible[np.arange(batch), lengths - 1] - lengths
    i = np.arange(rows)
    wanted = np.where(i < lengths[:, None], i + offsets[:, None] + 1, 0)
    require((is_visible == (np.arange(keys) < wanted[..., None])).all(), "its mask is not causal")
    return {
        "seqused_q": np.int32(lengths) if (lengths < rows).any() else None,
        "q_offset": np.int32(offsets) if (offsets != keys - lengths).any() else None,
    }


READERS = {"npu_lightning_indexer": of_ascend}
UNREAD, FOLLOWER = "lightning_indexer", IndexerFollower
