"""The kernels behind `scaled_dot_product_attention`, called by name.

The public function hides the LSE and which kernel it chose, so this calls the ATen ops that it
dispatches to. Tensors are (batch, heads, tokens, dim). Each kernel returns the output, the LSE with
a last axis of 1, and its backward: a function from (dout, out, lse) to (dq, dk, dv).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as functional

aten = torch.ops.aten
Gradients = Sequence[torch.Tensor]
Forward = tuple[torch.Tensor, torch.Tensor, Callable[..., Gradients]]
# Older releases have other signatures for these ops.
HAS_FUSED_KERNELS = torch.__version__ >= "2.5"
_BIAS_ALIGNMENT = 16


@dataclass(frozen=True)
class Call:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    top_left_causal: bool = False
    visible: torch.Tensor | None = None  # bool; every row sees a key
    band: tuple[int, int] | None = None  # bottom-right (left, right), -1 unbounded; flash only
    # cu_seqlens and max_seqlen of q and k; flash only
    ragged: tuple[torch.Tensor, torch.Tensor, int, int] | None = None
    added: torch.Tensor | None = None  # float32; goes with `visible`
    dropout: torch.Tensor | None = None  # each weight's factor; math only
    softcap: float | None = None  # math only
    dlse: torch.Tensor | None = None  # math only

    def bias(self, dtype: torch.dtype | None = None) -> torch.Tensor | None:
        if self.visible is None:
            return None
        *others, keys = self.visible.shape if self.added is None else self.added.shape
        room = keys + -keys % _BIAS_ALIGNMENT
        bias = self.q.new_zeros((*others, room), dtype=dtype)[..., :keys]
        if self.added is not None:
            bias.copy_(self.added)
        return bias.masked_fill_(~self.visible, -torch.inf).expand(*self.q.shape[:3], keys)


def flash_cpu(call: Call) -> Forward:
    qkv, causal = (call.q, call.k, call.v), call.top_left_causal
    bias = call.bias(None if call.added is None else torch.float32)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *qkv, 0.0, causal, attn_mask=bias, scale=call.scale
    )

    def backward(dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Gradients:
        # This kernel keeps the running sums of dk and dv in its inputs' dtype.
        wide = [x.float() for x in (dout, *qkv, out)]
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *wide, lse[..., 0], 0.0, causal, attn_mask=call.bias(torch.float32), scale=call.scale
        )

    return out, lse[..., None], backward


def flash(call: Call) -> Forward:
    """FlashAttention-2. Its own causal mask is bottom-right, unlike that of the public function."""

    def inward(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2)[0] if call.ragged else x.transpose(1, 2)

    def outward(x: torch.Tensor) -> torch.Tensor:
        return (x[None] if call.ragged else x).transpose(1, 2)

    qkv = [inward(x) for x in (call.q, call.k, call.v)]
    lengths = call.ragged or (None, None, call.q.shape[2], call.k.shape[2])
    left, right = call.band or (-1, -1)
    causal = (left, right) == (-1, 0)
    options = {"scale": call.scale, "window_size_left": left, "window_size_right": right}
    out, lse, *random_state, _ = aten._flash_attention_forward(
        *qkv, *lengths, 0.0, causal, False, **options
    )
    lse_shape = lse.shape

    def backward(dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Gradients:
        saved = (inward(out), lse.reshape(lse_shape).contiguous(), *lengths)
        gradients = aten._flash_attention_backward(
            inward(dout), *qkv, *saved, 0.0, causal, *random_state, **options
        )
        return [outward(x) for x in gradients]

    return outward(out), lse.reshape(*call.q.shape[:3], 1), backward


def efficient(call: Call) -> Forward:
    arguments, causal = (call.q, call.k, call.v, call.bias()), call.top_left_causal
    out, padded_lse, *random_state = aten._scaled_dot_product_efficient_attention(
        *arguments, True, 0.0, causal, scale=call.scale
    )
    rows = call.q.shape[2]

    def backward(dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Gradients:
        lse = functional.pad(lse[..., 0], (0, padded_lse.shape[2] - rows), value=torch.inf)
        # This kernel assumes that the output lies as its own forward pass leaves it.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        saved, wanted = (out, lse.contiguous(), *random_state), [True, True, True, False]
        return aten._scaled_dot_product_efficient_attention_backward(
            dout, *arguments, *saved, 0.0, wanted, causal, scale=call.scale
        )[:3]

    return out, padded_lse[:, :, :rows, None], backward


def cudnn(call: Call) -> Forward:
    qkv, causal = (call.q, call.k, call.v), call.top_left_causal
    first_out, first_lse, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        *qkv, None, True, 0.0, causal, scale=call.scale
    )

    def like_out(x: torch.Tensor) -> torch.Tensor:
        # PyTorch caches a cuDNN plan by the strides of q, k and v alone.
        return x if x.stride() == first_out.stride() else torch.empty_like(first_out).copy_(x)

    def backward(dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Gradients:
        saved = (like_out(out), lse.reshape(first_lse.shape).contiguous(), seed, offset, None)
        return aten._scaled_dot_product_cudnn_attention_backward(
            like_out(dout), *qkv, *saved, *lengths, 0.0, causal, scale=call.scale
        )

    return first_out, first_lse.reshape(*call.q.shape[:3], 1), backward


def math(call: Call) -> Forward:
    """Matrix products and a softmax in float32, for what no fused kernel can do.

    Its backward also returns the gradient of `added`.
    """
    heads = call.k.shape[1]

    def grouped(x: torch.Tensor) -> torch.Tensor:
        return x.float().unflatten(1, (heads, -1)).flatten(2, 3)

    def ungrouped(x: torch.Tensor) -> torch.Tensor:
        return x.reshape(*call.q.shape[:3], x.shape[-1])

    def dropped(x: torch.Tensor) -> torch.Tensor:
        return x if call.dropout is None else x * call.dropout

    q, k, v = grouped(call.q), call.k.float(), call.v.float()
    scores, dscale = ungrouped(q @ k.mT) * call.scale, call.scale
    if call.softcap:
        tanh = torch.tanh(scores / call.softcap)
        scores, dscale = call.softcap * tanh, dscale * (1 - tanh**2)
    if call.added is not None:
        scores += call.added
    if call.visible is not None:
        scores.masked_fill_(~call.visible, -torch.inf)

    keys_lse = scores.logsumexp(-1, keepdim=True)

    def backward(dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Gradients:
        # Not exp(scores - lse): under a bias of -1e9, a float32 LSE has lost the row's sum.
        p = scores.softmax(-1) * torch.exp(keys_lse - lse)
        delta = (dout.float() * out).sum(-1, keepdim=True)
        if call.dlse is not None:
            delta = delta - call.dlse
        dbias = p * (dropped(ungrouped(grouped(dout) @ v.mT)) - delta)
        dscores = grouped(dbias * dscale)
        return ungrouped(dscores @ k), dscores.mT @ q, grouped(dropped(p)).mT @ grouped(dout), dbias

    out = ungrouped(grouped(dropped(scores.softmax(-1))) @ v)
    return out, keys_lse, backward


OP_NAMES: dict[Callable[[Call], Forward], str] = {
    flash_cpu: "aten::_scaled_dot_product_flash_attention_for_cpu",
    flash: "aten::_flash_attention_forward (FlashAttention-2)",
    efficient: "aten::_scaled_dot_product_efficient_attention",
    cudnn: "aten::_scaled_dot_product_cudnn_attention",
    math: "torch.matmul and softmax in float32 (no fused kernel)",
}


def pytorch_prefers_cudnn(call: Call) -> bool:
    """Whether `scaled_dot_product_attention` itself would choose cuDNN for this call."""
    choice = torch._fused_sdp_choice(
        call.q,
        call.k,
        call.v,
        is_causal=call.top_left_causal,
        scale=call.scale,
        enable_gqa=call.q.shape[1] != call.k.shape[1],
    )
    return choice == int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)
