"""A user's own PyTorch function as a backend."""

from __future__ import annotations

import torch

from npu_runner.core.options import OPS
from npu_runner.core.tensors import Arrays
from npu_runner.core.user_function import UserFunction
from npu_runner.pytorch import backend
from npu_runner.pytorch.backend import Prepared, TorchBackend
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings


class TorchFunction(TorchBackend):
    """Runs on the option `torch_device`, or else on an Ascend card, a GPU or the CPU."""

    def __init__(self, settings: Settings) -> None:
        self.function = UserFunction(settings)
        present = [
            k for k in ("npu", "cuda") if hasattr(torch, k) and getattr(torch, k).is_available()
        ]
        target = torch.device(settings.options.get("torch_device", [*present, "cpu"][0]))
        if target.type != "cpu" and "device" in settings.options:
            getattr(torch, target.type).set_device(int(settings.options["device"]))
        if target.type == "cpu":
            name = backend.on_cpu(settings).device
        else:
            name = getattr(torch, target.type).get_device_name(target)
        super().__init__(settings, target, name)
        self.versions |= self.function.versions

    def _prepare(self, case: Case, inputs: Arrays) -> Prepared:
        cotangents = OPS[case.op].results
        forward, notes = self.function.bind(case)
        tensors = {name: to_torch(array, self.target) for name, array in inputs.items()}
        leaves = [name for name in OPS[case.op].differentiable if case.grad and name in tensors]
        for name in leaves:
            tensors[name].requires_grad_()

        def call() -> Tensors:
            with torch.set_grad_enabled(case.grad):
                results = forward(tensors)
            outputs = {name: torch.as_tensor(value) for name, value in results.items()}
            if leaves:
                pulled = [name for name in outputs if cotangents.get(name) in tensors]
                gradients = torch.autograd.grad(
                    [outputs[name] for name in pulled],
                    [tensors[name] for name in leaves],
                    [tensors[cotangents[name]].to(outputs[name].dtype) for name in pulled],
                    allow_unused=True,
                )
                outputs |= {f"d{n}": x for n, x in zip(leaves, gradients) if x is not None}
            return outputs

        return call, self.function.name, notes

    def _wait(self) -> None:
        if self.target.type != "cpu":
            getattr(torch, self.target.type).synchronize(self.target)
