from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.worker import require

OP_CALLED = "torch.topk"


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    require(str(x.dtype) not in ("torch.uint16", "torch.uint32"), f"torch.topk takes no {x.dtype}")
    return torch.topk(x, k)
