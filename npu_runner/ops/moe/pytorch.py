"""The expert layer as models write it: a loop over the experts that have tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_runner.ops.grouped_matmul.pytorch import matrices

OP_CALLED = "a loop over the experts in plain PyTorch"
_CURVES = {
    "silu": torch.sigmoid,
    "gelu": lambda x: (1 + torch.erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def activate(
    hidden: Tensor,
    activation: str = "silu",
    swiglu_alpha: float = 1.0,
    swiglu_limit: float | None = None,
    up_bias: float = 0.0,
    gate_softcap: float | None = None,
    up_softcap: float | None = None,
) -> Tensor:
    gate, up = hidden.float().chunk(2, -1)
    if swiglu_limit is not None:
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    curve = _CURVES[activation](swiglu_alpha * gate)
    gate, up = (
        x if cap is None else cap * torch.tanh(x / cap)
        for x, cap in ((gate, gate_softcap), (up, up_softcap))
    )
    return (gate * curve * (up + up_bias)).to(hidden.dtype)


def moe(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    weights: Tensor,
    indices: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    w_in_scale: Tensor | None = None,
    w_out_scale: Tensor | None = None,
    activation: str = "silu",
    swiglu_alpha: float = 1.0,
    swiglu_limit: float | None = None,
    up_bias: float = 0.0,
    gate_softcap: float | None = None,
    up_softcap: float | None = None,
) -> Tensor:
    form: Any = activation, swiglu_alpha, swiglu_limit, up_bias, gate_softcap, up_softcap
    used = [e for e in indices.unique().tolist() if 0 <= e < len(w_in)] or [0]
    firsts = matrices(w_in, w_in_scale, x.dtype, used)
    seconds = matrices(w_out, w_out_scale, x.dtype, used)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, first, second in zip(used, firsts, seconds):
        tokens, slots = torch.where(indices == expert)
        hidden = x[tokens] @ first + (0 if b_in is None else b_in[expert])
        y = activate(hidden, *form).to(x.dtype) @ second + (0 if b_out is None else b_out[expert])
        out.index_add_(0, tokens, y.float() * weights[tokens, slots, None])
    return out.to(x.dtype)
