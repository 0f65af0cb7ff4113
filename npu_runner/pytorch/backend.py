"""The `torch-cpu` and `torch-cuda` backends."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable

import numpy as np
import torch

from npu_runner.core.tensors import Arrays
from npu_runner.pytorch.calls import Prepared, prepare
from npu_runner.pytorch.convert import Tensors, download, to_numpy
from npu_runner.store import Case, Timing
from npu_runner.worker import (
    NO_TRACE,
    DeviceLost,
    KeepLast,
    Result,
    Settings,
    Unavailable,
    one_line,
    time_wall,
)

Profile = tuple[list[float], list[str]]  # each call's summed kernel time in µs, and the kernels


class TorchBackend:
    """Options: `compile=true` for an op that is one function, and those of the ops."""

    def __init__(self, settings: Settings, target: torch.device, name: str) -> None:
        self.settings, self.target, self.device = settings, target, name
        self.versions = {"python": platform.python_version(), "torch": str(torch.__version__)}

    def run(self, case: Case, inputs: Arrays) -> Result:
        try:
            return self._run(case, inputs)
        except RuntimeError as error:
            try:
                self._wait()
            except RuntimeError:
                raise DeviceLost(one_line(error)) from error
            raise

    def _run(self, case: Case, inputs: Arrays) -> Result:
        call, op_called, notes = self._prepare(case, inputs)

        def call_and_wait() -> Tensors:
            outputs = call()
            self._wait()
            return outputs

        start = time.perf_counter()
        outputs = call_and_wait()
        first_call_s = time.perf_counter() - start
        # A copy: on a CPU the array is the tensor, which a later call may write to.
        arrays = {name: to_numpy(tensor).copy() for name, tensor in outputs.items()}
        details: dict[str, list[str]] = {}
        timing = last = None
        if self.settings.repeats:
            timed = KeepLast(call_and_wait)
            samples = time_wall(timed, self.settings)
            timing = Timing("wall", samples, first_call_s, "time.perf_counter")
            on_device, kernels = self._kernel_times(timed, len(samples))
            details |= {"kernels": kernels} if kernels else {}
            if on_device:
                profiler = "torch_npu" if self.target.type == "npu" else "torch"
                timing = Timing("device", on_device, first_call_s, f"{profiler}.profiler")
            elif self.target.type != "cpu":
                notes = [*notes, NO_TRACE]
            last = download(timed.last)
        return Result(arrays, op_called, timing, notes, details, last)

    def _kernel_times(self, call: Callable[[], object], count: int) -> Profile:
        return _profile(call, count) if self.target.type == "cuda" else ([], [])

    def _prepare(self, case: Case, inputs: Arrays) -> Prepared:
        if self.target.type == "cuda":
            _ask_for_determinism(bool(case.params.get("deterministic")) and case.grad)
        return prepare(case, inputs, self.target, self.settings)

    def _wait(self) -> None:
        if self.target.type == "cuda":
            torch.cuda.synchronize(self.target)


def _ask_for_determinism(wanted: bool) -> None:
    # Setting it imports PyTorch's compiler, which takes seconds.
    if wanted != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(wanted)


def _profile(call: Callable[[], object], count: int) -> Profile:
    """It has no times if the trace is incomplete."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            call()
    on_device = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted(on_device, key=lambda event: event.time_range.start)
    names = list(dict.fromkeys(event.name[:120] for event in events))
    if not events or len(events) % count:
        return [], names
    times = np.reshape([event.time_range.elapsed_us() for event in events], (count, -1))
    return times.sum(1).tolist(), names


def on_cpu(settings: Settings) -> TorchBackend:
    name = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    return TorchBackend(settings, torch.device("cpu"), name)


def on_cuda(settings: Settings) -> TorchBackend:
    if torch.version.cuda is None:
        raise Unavailable(f"PyTorch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no NVIDIA GPU")
    index, count = settings.options.get("device", "0"), torch.cuda.device_count()
    if not index.isdecimal() or int(index) >= count:
        raise Unavailable(f"there is no device {index}: {count} can be seen, numbered from 0")
    # Without it, some releases refuse a matrix product in deterministic mode.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(int(index))
    backend = TorchBackend(settings, torch.device("cuda"), torch.cuda.get_device_name())
    backend.versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    return backend
