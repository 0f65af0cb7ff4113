"""How a recording finds an indexer: as Ascend's op, or written out as DeepSeek-V3.2's is."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_runner.capture.calls import Call, Recorded, Values, tensors_in
from npu_runner.capture.dataflow import CASTS, RESHAPES, Step, scalar
from npu_runner.capture.recorder import Follower, Recorder
from npu_runner.ops.indexer import INDEXER, with_tail_cleared
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import Unsupported, require

_LAYOUTS = {"BSND": "BSND", "TND": "TND", "PA_BSND": "PA_BBND"}
_SUMMED = re.compile(r"matmul (mul )*relu (mul )+sum ")


def of_ascend(call: Call) -> Recorded:
    given, indices = call.named(), next(tensors_in([call.result]))  # vllm-ascend's may be bare
    require(given.get("sparse_mode", 3) in (0, 3), "its sparse_mode is neither 0 nor 3")
    sides = (given.get(name, math.inf) for name in ("pre_tokens", "next_tokens"))
    require(min(sides) >= 2**31 - 1, "it has a window")
    case: Values = {"q": given["query"], "k": given["key"], "weights": given["weights"]}
    case |= {"top_k": indices.shape[-1], "causal": given.get("sparse_mode", 3) == 3}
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
    outputs = {"indices": with_tail_cleared(to_numpy(indices), case)}
    return Recorded(INDEXER.name, case, outputs, summary={"tokens": case["q"].shape[:-2].numel()})


class IndexerFollower(Follower):
    """Looks for topk(masked(Σ weights · relu(q @ kᵀ))), with positive scales around the relu.

    The sum over the heads is a matmul, or a product and a `sum`.
    """

    _scored: tuple[Step, Step] | None = None  # the relu, and that matmul

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._ratios: dict[str, int] = {}  # by module; one row's mask does not show it

    def see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        relu = factors[1] if len(factors) == 2 else None
        if relu and (step.name, relu.name, relu.history[0].name) == ("matmul", "relu", "matmul"):
            self._scored = relu, step
        elif step.name == "topk":
            steps = step.history
            if self._scored and self._scored[1] in step.before:
                steps, self._scored = (*self._scored[0].history, *steps), None
            elif not _SUMMED.match(" ".join(x.name for x in steps)):
                return
            site = self.recorder.site(INDEXER.name, "topk", steps)
            if value.numel():  # the first tokens of a sequence fill no compressed key
                self.recorder.keep(site, step.device, lambda: self._read(site.module, steps, value))

    def flush(self) -> None:
        self._scored = None

    def _read(self, module: str, steps: Sequence[Step], best: Tensor) -> Recorded:
        product, topk = steps[0], steps[-1]
        at = next(i for i, x in enumerate(steps) if i and x.name in ("matmul", "sum"))
        total, scaling = steps[at], [x for x in steps[1:at] if x.name != "relu"]
        q, k = (x.value for x in product.args)
        if total.name == "matmul":
            weights = total.args[0].value.transpose(-1, -2)
        else:
            weights = getattr(scaling.pop().other(), "value", q)
            require(total.argument(1, "dim") in (2, -2), "it does not sum over the heads")
        fits = q.ndim == k.ndim == 4 and k.shape[1] == 1 and weights.shape == (*q.shape[:3], 1)
        require(fits, "its heads do not share one key, with a weight for each")
        scales = [scalar(x.other()) if x.name == "mul" else None for x in scaling]
        require(all(x and x > 0 for x in scales), "more than a positive scale acts on its scores")
        masking = {x.name for x in steps[at + 1 : -1]} <= {*CASTS, *RESHAPES, "masked_fill"}
        require(masking, "more than a mask precedes its top-k")
        require(topk.argument(3, "largest", default=True), "it takes the lowest scores")
        require(product.dtype == total.dtype == torch.float32, "its scores are not float32")
        assert topk.input is not None and topk.choice is not None
        k = k.permute(0, 3, 1, 2)
        for narrow in (torch.bfloat16, torch.float16):  # the model's own, before it widened them
            if q.dtype == torch.float32 and all((x.to(narrow) == x).all() for x in (q, k)):
                q, k = q.to(narrow), k.to(narrow)
        case = {"q": q, "k": k, "weights": weights[..., 0], "top_k": best.shape[-1]}
        outputs = {"indices": topk.choice.masked_fill(best.isneginf(), -1).int()}
        case |= _causal(to_numpy(~topk.input.isneginf()), self._ratios.get(module, 1))
        self._ratios[module] = case["ratio"] or 1
        return Recorded(INDEXER.name, case, outputs, summary={"tokens": q.shape[1]})


def _causal(is_visible: np.ndarray, likely: int) -> Values:
    """The arguments that give this (B, Sq, Skv) mask, apart from defaults."""
    visible, (_, rows, keys) = is_visible.sum(-1), is_visible.shape
    require((is_visible == (np.arange(keys) < visible[..., None])).all(), "its mask is not causal")
    lengths, i = rows - (visible[:, ::-1] > 0).argmax(1), np.arange(rows)
    # Row i sees (i + offset + 1) // ratio keys.
    for ratio in (likely, *range(1, rows + 1)):
        least = np.where(visible > 0, visible * ratio - i - 1, -rows).max(1)
        wanted = np.where(i < lengths[:, None], (i + least[:, None] + 1) // ratio, 0).clip(0)
        if (wanted == visible).all():
            return {
                "ratio": ratio if ratio > 1 else None,
                "seqused_q": np.int32(lengths) if (lengths < rows).any() else None,
                "q_offset": np.int32(least) if (least != keys * ratio - lengths).any() else None,
            }
    raise Unsupported("its mask is not causal")


READERS = {"npu_lightning_indexer": of_ascend}
UNREAD, FOLLOWER = "lightning_indexer", IndexerFollower
