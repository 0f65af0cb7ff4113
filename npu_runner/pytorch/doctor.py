"""`python -m npu_runner doctor PLATFORM`: the checks of `checkup` on PyTorch's devices."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from npu_runner.core import checkup
from npu_runner.worker import Unavailable, require_torch

if TYPE_CHECKING:
    import torch

PACKAGES = {
    "ascend": ("torch", "torch_npu", "cann_ops_transformer"),
    "cuda": ("torch",),
    "cpu": ("torch",),
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m npu_runner doctor", description=__doc__)
    parser.add_argument("platform", choices=PACKAGES)
    parser.add_argument("--size", type=int, default=4096, help="of the matrices; 0 for no check")
    args = parser.parse_args(argv)
    versions = checkup.installed(*PACKAGES[args.platform])
    return checkup.probe(versions, functools.partial(_find, args.platform), args.size)


def _find(platform: str, versions: dict[str, str]) -> list[checkup.Device]:
    if platform == "ascend":
        from npu_runner.ascend import device

        try:
            device.load_torch_npu()
        finally:
            if (cann := device.cann_version()) != "unknown":
                versions["cann"] = cann
    require_torch()
    import torch

    if platform == "cpu":
        return [_device(torch.device("cpu"), f"CPU, {torch.get_num_threads()} threads")]
    if platform == "cuda":
        if torch.version.cuda is None:
            raise Unavailable("this PyTorch was built without CUDA; install a CUDA build of torch")
        versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
        if not torch.cuda.is_available():
            raise Unavailable(
                f"PyTorch cannot open the GPU; check that the driver (nvidia-smi) supports CUDA "
                f"{torch.version.cuda}"
            )
        torch.backends.cuda.matmul.allow_tf32 = False
    kind = "npu" if platform == "ascend" else "cuda"
    module = getattr(torch, kind)
    return [
        _device(torch.device(kind, i), f"{i}: {module.get_device_name(i)}", module)
        for i in range(module.device_count())
    ]


def _device(target: torch.device, name: str, module: ModuleType | None = None) -> checkup.Device:
    """`module` is torch.cuda or torch.npu, which have the same functions; None for the CPU."""
    import torch

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        product = a @ b
        if module:
            module.synchronize(target)
        return product

    def memory() -> tuple[int, int, int]:
        assert module
        return (
            module.memory_allocated(target),
            module.memory_reserved(target),
            module.max_memory_allocated(target),
        )

    return checkup.Device(
        name,
        put=lambda array: torch.from_numpy(array).to(target, copy=True),
        get=lambda tensor: tensor.cpu().numpy(),
        multiply=multiply,
        memory=memory if module else checkup.process_memory,
    )
