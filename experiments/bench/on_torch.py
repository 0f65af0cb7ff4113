"""A worker for a PyTorch peer, in the runner's Python. Between cases it holds no tensor."""

import concurrent.futures
import contextlib
import functools
import gc
import importlib
import importlib.metadata
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from experiments.bench import worker
from experiments.bench.case import Entry, Job, Normal, sample

Tensors = dict[str, torch.Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_THREADS = 6  # that compile Triton kernels
_loaded: dict[str, Callable[[], Any]] = {}


def with_gradients(entry: Entry, dout: torch.Tensor) -> Entry:
    """The result, then the gradient of each argument."""

    def call(*arguments: torch.Tensor) -> list[torch.Tensor]:
        out = entry.call(*arguments)
        return [out, *torch.autograd.grad(out, entry.arguments, dout)]

    for x in entry.arguments:
        x.requires_grad_()
    return entry._replace(call=call)


def time_candidate(call: Callable[[], object], quantiles: Sequence[float] | None = None) -> Any:
    """For a peer's tuner: workers compile at once, but time one candidate at a time."""
    import triton.testing

    call()
    with worker.lock("tuning"):
        return triton.testing.do_bench(call, 2, 10, quantiles=quantiles, return_mode="median")


@functools.cache
def tune_triton_in_threads() -> None:
    """Triton's tuner compiles its candidates one after another, for many minutes in all."""
    import triton
    from triton.runtime.autotuner import Autotuner

    prune, bench, pending = Autotuner.prune_configs, Autotuner._bench, {}

    def prune_and_note(self: Any, keywords: dict[str, Any]) -> Any:
        pending[self] = prune(self, keywords)
        return pending[self]

    def compile_all_and_bench(self: Any, *arguments: Any, config: Any, **keywords: Any) -> Any:
        pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
        with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                for each in pending.pop(self, []):  # one that fails here fails again in the tuner
                    self.fn.run(*arguments, **keywords | each.all_kwargs() | {"warmup": True})
        return bench(self, *arguments, config=config, **keywords)

    Autotuner.prune_configs, Autotuner._bench = prune_and_note, compile_all_and_bench
    Autotuner.do_bench = staticmethod(time_candidate)


def _tensor(name: str, x: Normal | np.ndarray) -> torch.Tensor:
    if not isinstance(x, Normal):
        return torch.tensor(x, device=DEVICE)
    noise = torch.tensor(x.noise(name), device=DEVICE).to(getattr(torch, x.dtype))
    size = math.prod(x.shape)
    return noise.repeat(math.ceil(size / len(noise)))[:size].view(x.shape)


def load(name: str, job: Job) -> dict[str, Any]:
    module, function = str(job.contender.make).split(":")
    make = getattr(importlib.import_module(module), function)
    entry = make(job.options, {key: _tensor(key, x) for key, x in job.inputs().items()})
    cycle = itertools.cycle([[each] for each in entry.cycle] or [[]])
    _loaded[name] = lambda: entry.call(*entry.arguments, *next(cycle))
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    results = _loaded[name]()
    peak = torch.cuda.max_memory_allocated() - held
    samples = (sample(x.detach()).cpu() for x in tree_leaves(entry.restore(results)))
    return {
        "results": [(x.float() if x.itemsize < 4 else x).numpy() for x in samples],
        "peak_bytes": peak,
    }


def unload() -> None:
    _loaded.clear()
    gc.collect(1)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.synchronize()


def prepare(job: Job) -> dict[str, Any]:
    """The peer compiles and tunes in its first call."""
    start = time.perf_counter()
    load("", job)
    unload()
    _start_profiler()
    return {"compile_s": time.perf_counter() - start, "versions": versions(job.contender.package)}


def versions(package: str) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("torch", package) if name}


@functools.cache
def _start_profiler() -> None:
    """Its first start is slow."""
    if DEVICE == "cuda":
        _kernel_times(lambda: torch.ones(1, device=DEVICE), 1)


def _kernel_times(call: Callable[[], object], count: int) -> list[float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            call()
            torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    # As for JAX, only kernels count.
    return [e.time_range.elapsed_us() for e in events if not e.name.startswith("Mem")]


def device_times(name: str, count: int) -> list[float]:
    wall_time(name, 1)
    for _ in range(3):  # the profiler may lose an event
        if (times := _kernel_times(_loaded[name], count)) and len(times) % count == 0:
            return np.reshape(times, (count, -1)).sum(1).tolist()
    raise RuntimeError(f"the profiler saw {len(times)} kernels in {count} calls")


def wall_time(name: str, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        _loaded[name]()
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    worker.serve(globals(), unload)
