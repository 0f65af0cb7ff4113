"""A stored router case as torch tensors, and the router's two halves in plain PyTorch."""

from __future__ import annotations

import torch

from npu_runner.core.tensors import Arrays
from npu_runner.ops.router import ROUTER
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Case

_FLOAT_MAX = torch.finfo(torch.float32).max


class RouterCase:
    def __init__(self, case: Case, inputs: Arrays, device: torch.device) -> None:
        given = ROUTER.defaults | {n: x for n, x in (case.params | inputs).items() if x is not None}
        if missing := [name for name in ROUTER.names("input") if name not in given]:
            raise ValueError(f"the case lacks {', '.join(missing)}")
        self.logits = to_torch(given["logits"], device)
        self.bias, self.dout, self.dshared = (
            to_torch(given[name], device) if name in given else None
            for name in ("bias", "dout", "dshared")
        )
        self.k, self.n_shared = int(given["k"]), int(given["n_shared"])
        self.n_routed = self.logits.shape[1] - self.n_shared
        global_scale = to_torch(given["global_scale"]).item()
        self.scale = float(given["route_scale"]) * global_scale
        self.scoring = given["scoring"]
        self.renormalize = bool(given["renormalize"])
        self.n_groups = int(given["n_groups"])
        self.top_groups = int(given["top_groups"])
        if self.scoring not in ("sigmoid", "softmax"):
            raise ValueError(f"scoring={self.scoring!r}; use 'sigmoid' or 'softmax'")
        if not 1 <= self.top_groups <= self.n_groups or self.n_routed % self.n_groups:
            raise ValueError(
                f"n_groups={self.n_groups} must divide the {self.n_routed} routed experts and be "
                f"at least top_groups={self.top_groups}"
            )
        if not 1 <= self.k <= (open_experts := self.n_routed // self.n_groups * self.top_groups):
            raise ValueError(f"k={self.k} must lie between 1 and the {open_experts} open experts")

    def select(self) -> torch.Tensor:
        """The int64 indices of the chosen experts. `torch.topk` promises no order among ties."""
        routed = self.logits[:, : self.n_routed].float()
        scores = _finite(routed).softmax(-1) if self.scoring == "softmax" else routed.sigmoid()
        if self.bias is not None:
            scores = scores + self.bias
        if self.top_groups < self.n_groups:
            # Finite, so that an expert of a chosen group always beats a barred one.
            groups = scores.nan_to_num(-_FLOAT_MAX).unflatten(1, (self.n_groups, -1))
            totals = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
            barred = torch.ones_like(totals, dtype=torch.bool)
            barred.scatter_(1, totals.topk(self.top_groups).indices, False)
            scores = groups.masked_fill(barred[..., None], -torch.inf).flatten(1)
        return scores.topk(self.k).indices

    def finish(self, indices: torch.Tensor) -> Tensors:
        """The stored outputs for these experts, with `dlogits` if the case has gradients."""
        logits = self.logits if self.dout is None else self.logits.detach().requires_grad_()
        weights = self._weights(logits, indices.long())
        stored = weights.detach().to(logits.dtype)
        outputs = {
            "routed_weights": stored[:, : self.k],
            "indices": indices.int(),
            "shared_weights": stored[:, self.k :],
        }
        if self.dout is not None:
            cotangent = torch.zeros_like(weights)
            cotangent[:, : self.k] = self.dout
            if self.dshared is not None:
                cotangent[:, self.k :] = self.dshared
            (outputs["dlogits"],) = torch.autograd.grad(weights, logits, cotangent)
        return outputs

    def _weights(self, logits: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        if self.scoring == "softmax":
            x = _finite(logits.float())
            if self.renormalize:
                return self.scale * x.gather(1, indices).softmax(-1)
            return self.scale * x.softmax(-1).gather(1, indices)
        x = torch.cat([logits.gather(1, indices), logits[:, self.n_routed :]], 1).float()
        if not self.renormalize:
            return self.scale * x.sigmoid()
        # Dividing in the log domain keeps the ratios when every sigmoid underflows.
        return self.scale * torch.nn.functional.logsigmoid(_finite(x)).softmax(-1)


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-_FLOAT_MAX, _FLOAT_MAX)
