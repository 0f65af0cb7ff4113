"""Stored arrays to torch tensors and back, bit for bit."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike

from npu_runner.core.tensors import BFLOAT16

Tensors = dict[str, torch.Tensor]


def to_torch(array: ArrayLike, device: torch.device | str = "cpu") -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()
