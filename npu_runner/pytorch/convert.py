"""Stored arrays to torch tensors and back, bit for bit."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike

from npu_runner.core.tensors import ML_DTYPES, Arrays, dtype_name

Tensors = dict[str, torch.Tensor]


def to_torch(array: ArrayLike, device: torch.device | str = "cpu") -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if (name := dtype_name(array)) in ML_DTYPES:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, name)).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().contiguous()
    if (dtype := ML_DTYPES.get(str(tensor.dtype).removeprefix("torch."))) is not None:
        return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
    return tensor.numpy()


def download(tensors: Tensors) -> Arrays:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}
