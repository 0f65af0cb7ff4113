"""PyTorch's own attention, called as most code calls it. Its `is_causal` is top-left."""

import torch
from torch import Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, layout: str = "BNSD"
) -> Tensor:
    if layout == "BSND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, causal).transpose(1, 2)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=True
    )
