"""A matmul for each group."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.ops.grouped_matmul import sizes_within
from npu_runner.ops.matmul.pytorch import matmul

OP_CALLED = "a loop of torch.matmul"


def matrices(w: Tensor, scale: Tensor | None, dtype: torch.dtype, used: list[int]) -> list[Tensor]:
    """Those of the groups `used`, with any scale applied."""
    each = w.unbind()  # indexing w would give each matrix a gradient as large as w
    if scale is None:
        return [each[group] for group in used]
    blocks = scale.shape[1], -1, scale.shape[2], w.shape[2] // scale.shape[2]
    factors = scale.float().repeat_interleave(len(w) // len(scale), 0)[:, :, None, :, None]
    real = (each[group].float().reshape(blocks) * factors[group] for group in used)
    return [matrix.reshape(w.shape[1:]).to(dtype) for matrix in real]


def grouped_matmul(
    x: Tensor,
    w: Tensor,
    group_sizes: Tensor,
    w_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: str | None = None,
) -> Tensor:
    dtype = x.dtype
    if x_scale is not None and w_scale is not None:
        x, dtype = x.float() * x_scale, getattr(torch, out_dtype) if out_dtype else w_scale.dtype
    sizes = sizes_within(group_sizes.cpu().numpy(), len(x)).tolist()
    *groups, rest = x.split([*sizes, len(x) - sum(sizes)])
    used = [group for group, size in enumerate(sizes) if size] or [0]
    each = zip(used, matrices(w, w_scale, x.dtype, used))
    products = [matmul(groups[group], matrix) for group, matrix in each]
    return torch.cat([*products, x.new_zeros(len(rest), w.shape[2])]).to(dtype)
