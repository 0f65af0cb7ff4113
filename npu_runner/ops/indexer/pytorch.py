"""The indexer as models write it: every score in float32, and then `topk`."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.ops.indexer import INDEXER, by_query, sequences

OP_CALLED = "matmuls and torch.topk, one sequence and head at a time"


def lightning_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    causal: bool = True,
    ratio: int = 1,
    q_offset: Tensor | int | None = None,
    k_scale: Tensor | float | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    given = {name: x for name, x in locals().items() if x is not None}
    scale = torch.as_tensor(given.get("k_scale", 1.0), device=k.device).reshape(-1, 1)
    q, weights = (by_query(x.float(), given) for x in (q, weights))
    k = k.float().reshape(-1, k.shape[-1]) * scale
    indices = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
    for rows in sequences(given):
        queries, keys, visible = (torch.from_numpy(x).to(q.device) for x in rows)
        scores, own = q.new_zeros(len(queries), len(keys)), k[keys].T
        for head in range(q.shape[1]):
            scores += weights[queries, head, None] * (q[queries, head] @ own).relu()
        is_hidden = torch.arange(len(keys), device=q.device) >= visible[:, None]
        best = scores.masked_fill(is_hidden, -torch.inf).topk(min(top_k, len(keys))).indices
        indices[queries, : best.shape[1]] = best.where(best < visible[:, None], -1).int()
    return indices.view(INDEXER.shape("indices", INDEXER.sizes(given)))
