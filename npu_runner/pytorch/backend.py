"""The `torch-cpu` and `torch-cuda` backends."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable

import numpy as np
import torch

from npu_runner.core import custom
from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention import RUNNER_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.custom import ATEN_OP
from npu_runner.ops.router import BASIC_ROUTER
from npu_runner.pytorch import aten, plain
from npu_runner.pytorch.attention import KERNELS, Attention
from npu_runner.pytorch.convert import Tensors, to_numpy, to_torch
from npu_runner.pytorch.plain import PLAIN_OPS
from npu_runner.pytorch.router import RouterCase
from npu_runner.store import Case, Timing
from npu_runner.worker import (
    DeviceLost,
    KeepLast,
    Result,
    Settings,
    Unavailable,
    check_takes,
    one_line,
    time_wall,
)

Prepared = tuple[Callable[[], Tensors], str, list[str]]  # the call, the op that it runs, and notes
Profile = tuple[list[float], list[str]]  # each call's summed kernel time in µs, and the kernels
TAKES = {
    **dict.fromkeys(("attention", "latent_attention"), (*RUNNER_ATTENTION, "softcap")),
    "router": BASIC_ROUTER,
    **PLAIN_OPS,
}


class TorchBackend:
    """Options: `kernel=` one of KERNELS for attention; `compile=true` compiles the router."""

    def __init__(self, settings: Settings, target: torch.device, name: str) -> None:
        self.settings, self.target, self.device = settings, target, name
        self.versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        self.kernel = settings.options.get("kernel", "auto")
        self.compile = settings.options.get("compile", "false").lower() in ("true", "1")
        if self.kernel not in KERNELS:
            raise Unavailable(f"there is no kernel={self.kernel}; use one of {', '.join(KERNELS)}")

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
            last = {name: to_numpy(tensor) for name, tensor in timed.last.items()}
        return Result(arrays, op_called, timing, notes, details, last)

    def _kernel_times(self, call: Callable[[], object], count: int) -> Profile:
        return _profile(call, count) if self.target.type == "cuda" else ([], [])

    def _prepare(self, case: Case, inputs: Arrays) -> Prepared:
        if ATEN_OP in case.params:
            tensors = {n: to_torch(x, self.target) for n, x in custom.inputs_only(inputs).items()}
            return *aten.prepare(case.params, tensors), []
        check_takes(case, TAKES, "the PyTorch backend")
        if case.op in PLAIN_OPS:
            tensors = {name: to_torch(array, self.target) for name, array in inputs.items()}
            return *plain.prepare(case.op, case.params | tensors), []
        steps = dict.fromkeys(("attention", "latent_attention"), self._attention)
        return (steps | {"router": self._router})[case.op](case, inputs)

    def _attention(self, case: Case, inputs: Arrays) -> Prepared:
        call = AttentionCall(case.params | inputs).checked()
        attention = Attention(call, self.target, self.kernel)
        if self.target.type == "cuda":
            _ask_for_determinism(bool(call["deterministic"]) and case.grad)
        return attention, attention.op_called, attention.notes

    def _router(self, case: Case, inputs: Arrays) -> Prepared:
        router = RouterCase(case, inputs, self.target)
        _ask_for_determinism(False)

        def route() -> Tensors:
            return router.finish(router.select())

        if not self.compile:
            return route, "torch.topk (eager)", []
        torch.compiler.reset()  # or it stops compiling after a few shapes
        return torch.compile(route, dynamic=False), "torch.topk (torch.compile)", []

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
