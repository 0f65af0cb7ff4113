"""Stored arrays to torch tensors and back, bit for bit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from npu_runner.core.tensors import BFLOAT16
from npu_runner.store import Case
from npu_runner.worker import Unsupported


def to_torch(array: Any, device: Any = "cpu") -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def arguments_of(
    case: Case, inputs: Mapping[str, np.ndarray], required: Collection[str], known: Collection[str]
) -> dict[str, Any]:
    """A case's parameters and tensors together. One that is unknown is refused, never ignored."""
    given = {name: value for name, value in {**case.params, **inputs}.items() if value is not None}
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"the case lacks {', '.join(missing)}")
    if unknown := sorted(set(given) - {*required, *known}):
        raise Unsupported(f"the runner does not know the argument {', '.join(unknown)}")
    return given
