"""The router in plain PyTorch, in float32."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

OP_CALLED = "torch.topk"
_FLOAT_MAX = torch.finfo(torch.float32).max


def select(
    logits: Tensor, bias: Tensor | None, k: int, scoring: str, n_groups: int, top_groups: int
) -> Tensor:
    """The chosen experts. `torch.topk` promises no order among ties."""
    scores = _finite(logits).softmax(-1) if scoring == "softmax" else logits.sigmoid()
    if bias is not None:
        scores = scores + bias
    if top_groups < n_groups:
        # Finite, so that an expert of a chosen group always beats a barred one.
        groups = scores.nan_to_num(-_FLOAT_MAX).unflatten(1, (n_groups, -1))
        totals = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
        barred = torch.ones_like(totals, dtype=torch.bool)
        barred.scatter_(1, totals.topk(top_groups).indices, False)
        scores = groups.masked_fill(barred[..., None], -torch.inf).flatten(1)
    return scores.topk(k).indices


def router(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    n_shared: int = 0,
    route_scale: float = 1.0,
    global_scale: float | Tensor = 1.0,
    scoring: str = "sigmoid",
    renormalize: bool = True,
    n_groups: int = 1,
    top_groups: int = 1,
    select: Callable[..., Tensor] = select,
) -> tuple[Tensor, Tensor, Tensor]:
    experts = logits.shape[1] - n_shared
    if scoring not in ("sigmoid", "softmax"):
        raise ValueError(f"scoring={scoring!r}; use 'sigmoid' or 'softmax'")
    if not 1 <= top_groups <= n_groups or experts % n_groups:
        raise ValueError(
            f"n_groups={n_groups} must divide the {experts} routed experts and be at least "
            f"top_groups={top_groups}"
        )
    if not 1 <= k <= (open_experts := experts // n_groups * top_groups):
        raise ValueError(f"k={k} must lie between 1 and the {open_experts} open experts")
    routed = logits.detach()[:, :experts].float()
    indices = select(routed, bias, k, scoring, n_groups, top_groups).long()
    if scoring == "softmax":
        x = _finite(logits.float())
        gates = (
            x.gather(1, indices).softmax(-1) if renormalize else x.softmax(-1).gather(1, indices)
        )
    else:
        x = torch.cat([logits.gather(1, indices), logits[:, experts:]], 1).float()
        # Dividing in the log domain keeps the ratios when every sigmoid underflows.
        gates = (
            torch.nn.functional.logsigmoid(_finite(x)).softmax(-1) if renormalize else x.sigmoid()
        )
    scale = global_scale.float() if isinstance(global_scale, Tensor) else global_scale
    weights = (route_scale * scale * gates).to(logits.dtype)
    return weights[:, :k], indices.int(), weights[:, k:]


def _finite(x: Tensor) -> Tensor:
    return x.clamp(-_FLOAT_MAX, _FLOAT_MAX)
