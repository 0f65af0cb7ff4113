"""A user's own PyTorch function as a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from npu_runner.ascend.device import TorchDevice, load_torch_npu
from npu_runner.core.tensors import Arrays
from npu_runner.core.user_function import UserFunction
from npu_runner.ops import OPS
from npu_runner.pytorch import backend
from npu_runner.pytorch.backend import Profile, TorchBackend
from npu_runner.pytorch.calls import Prepared, with_gradients
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable


class TorchFunction(TorchBackend):
    """Runs on the option `torch_device`, or else on an Ascend card, a GPU or the CPU."""

    def __init__(self, settings: Settings) -> None:
        options = settings.options
        if options.get("module", "").partition(".")[0] == "torch_npu":
            load_torch_npu()  # it says what is missing
        self.function = UserFunction(settings, "torch")
        present = [
            k for k in ("npu", "cuda") if hasattr(torch, k) and getattr(torch, k).is_available()
        ]
        target = torch.device(options.get("torch_device", [*present, "cpu"][0]))
        index = target.index or int(options.get("device", 0))
        if target.type == "cpu":
            name = backend.on_cpu(settings).device
        else:
            if target.type in present:
                getattr(torch, target.type).set_device(index)
            name = getattr(torch, target.type).get_device_name(index)
        super().__init__(settings, target, name)
        self._card = None
        if target.type == "npu":
            with contextlib.suppress(Unavailable):  # on an unknown chip, the wall clock must do
                self._card = TorchDevice(index, profile=options.get("timer") != "events")
                self.versions |= self._card.versions
        self.versions |= self.function.versions

    def _prepare(self, case: Case, inputs: Arrays) -> Prepared:
        forward: Callable[[Tensors], Tensors]
        forward, notes = self.function.bind(case)
        # A name with a dot is the lab's, such as an expected result.
        tensors = {name: to_torch(array) for name, array in inputs.items() if "." not in name}
        on_card = self.target.type == "npu"
        tensors = {n: x.npu() if on_card else x.to(self.target) for n, x in tensors.items()}
        if not OPS[case.op].positional:  # no signature promises that it leaves its inputs alone
            forward = _InPlace(forward, notes)
        return Prepared(with_gradients(case, forward, tensors), self.function.name, notes)

    def _kernel_times(self, call: Callable[[], object], count: int) -> Profile:
        if self._card is None:
            return super()._kernel_times(call, count)
        samples = self._card.time(call, count)
        return (samples.us, samples.kernels) if samples.kernels else ([], [])

    def _wait(self) -> None:
        if self.target.type != "cpu":
            getattr(torch, self.target.type).synchronize()


class _InPlace:
    """Lets an op write into its inputs: each call gets copies of those that the first wrote."""

    def __init__(self, forward: Callable[[Tensors], Tensors], notes: list[str]) -> None:
        self._forward, self._notes = forward, notes
        self._written: list[str] | None = None

    def __call__(self, tensors: Tensors) -> Tensors:
        copied = tensors if self._written is None else self._written
        copies = {name: tensors[name].clone() for name in copied}
        results = self._forward(tensors | copies)
        if self._written is None:
            self._written = [name for name, x in copies.items() if x._version]
            self._notes += [
                f"it writes into {n}, so its time includes a copy" for n in self._written
            ]
        return results
