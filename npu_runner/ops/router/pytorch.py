"""The router in plain PyTorch, in float32."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from npu_runner.ops.router import ROUTER

OP_CALLED = "torch.topk"
_FLOAT_MAX = torch.finfo(torch.float32).max
_TAIL = -20.0  # below this, softplus is exp in float32


def select(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    scoring: str,
    n_groups: int,
    top_groups: int,
    group_score: str,
) -> Tensor:
    """The chosen experts. `torch.topk` promises no order among ties."""
    scores = _gates(logits, scoring)
    if bias is not None:
        scores = scores + bias
    if top_groups < n_groups:
        # Finite, so that an expert of a chosen group always beats a barred one.
        groups = scores.nan_to_num(-_FLOAT_MAX).unflatten(1, (n_groups, -1))
        totals = groups.topk(min(1 + (group_score == "top2"), groups.shape[-1])).values.sum(-1)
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
    group_score: str = "top2",
    select: Callable[..., Tensor] = select,
) -> tuple[Tensor, Tensor, Tensor]:
    experts = logits.shape[1] - n_shared
    for name, value in (("scoring", scoring), ("group_score", group_score)):
        if value not in (choices := ROUTER.row(name).choices):
            raise ValueError(f"{name}={value!r}; use {' or '.join(map(repr, choices))}")
    if not 1 <= top_groups <= n_groups or experts % n_groups:
        raise ValueError(
            f"n_groups={n_groups} must divide the {experts} routed experts and be at least "
            f"top_groups={top_groups}"
        )
    if not 1 <= k <= (open_experts := experts // n_groups * top_groups):
        raise ValueError(f"k={k} must lie between 1 and the {open_experts} open experts")
    routed = logits.detach()[:, :experts].float()
    indices = select(routed, bias, k, scoring, n_groups, top_groups, group_score).long()
    if scoring == "softmax":
        x = _finite(logits.float())
        gates = (
            x.gather(1, indices).softmax(-1) if renormalize else x.softmax(-1).gather(1, indices)
        )
    else:
        x = torch.cat([logits.gather(1, indices), logits[:, experts:]], 1).float()
        # Dividing in the log domain keeps the ratios when every gate underflows.
        gates = _log_gates(_finite(x), scoring).softmax(-1) if renormalize else _gates(x, scoring)
    scale = global_scale.float() if isinstance(global_scale, Tensor) else global_scale
    weights = (route_scale * scale * gates).to(logits.dtype)
    return weights[:, :k], indices.int(), weights[:, k:]


def _gates(x: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        root = functional.softplus(_finite(x).clamp(min=_TAIL)).sqrt()
        return torch.where(x < _TAIL, (x.clamp(max=0) / 2).exp(), root)
    return _finite(x).softmax(-1) if scoring == "softmax" else x.sigmoid()


def _log_gates(x: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return functional.logsigmoid(x)
    return torch.where(x < _TAIL, x / 2, _gates(x.clamp(min=_TAIL), scoring).log())


def _finite(x: Tensor) -> Tensor:
    return x.clamp(-_FLOAT_MAX, _FLOAT_MAX)
