"""The built-in ops that are one PyTorch call on any device."""

from __future__ import annotations

from collections.abc import Callable

import torch

from npu_runner.core.signature import Arguments
from npu_runner.pytorch.convert import Tensors
from npu_runner.worker import Unsupported

PLAIN_OPS = {"top_k": ("x", "k"), "matmul": ("a", "b")}


def prepare(op: str, given: Arguments) -> tuple[Callable[[], Tensors], str]:
    """The call, and the op that it runs. `given` holds parameters, and tensors on the device."""
    if op == "top_k":
        if given["x"].dtype in (getattr(torch, name, None) for name in ("uint16", "uint32")):
            raise Unsupported(f"torch.topk takes no {given['x'].dtype}")
        names = ("values", "indices")
        return lambda: dict(zip(names, torch.topk(given["x"], given["k"]))), "torch.topk"
    # By default cuBLAS may add split-K partial sums in 16 bits.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return lambda: {"out": torch.matmul(given["a"], given["b"])}, "torch.matmul"
