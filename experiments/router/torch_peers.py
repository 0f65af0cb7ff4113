"""The router's PyTorch peer. It runs in the runner's Python."""

from types import SimpleNamespace

import torch

from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors


def flashinfer(case: SimpleNamespace, t: Tensors) -> Entry:
    from flashinfer.fused_moe import fused_topk_deepseek

    logits, bias = t["logits"].bfloat16(), t["bias"].bfloat16()
    weights = logits.new_empty(len(logits), case.k)
    indices = torch.empty_like(weights, dtype=torch.int32)

    def call() -> list[torch.Tensor]:
        options = case.n_groups, case.top_groups, case.k, case.route_scale
        fused_topk_deepseek(logits, bias, *options, weights, indices)
        return [indices, weights]

    return Entry(call)
