"""An op that is ready on its device, and how any such op is run and timed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from npu_runner.core.tensors import Arrays
from npu_runner.store import Json, Timing
from npu_runner.worker import NO_TRACE, KeepLast, Result, Settings

Keywords = dict[str, Any]  # an op's arguments by name, with tensors as NumPy arrays
MIN_WARMUP = 5  # Huawei's advice; the first calls load kernels and grow the allocator


@dataclass(frozen=True)
class Launch:
    """`call` queues the op; `fetch` turns what it returned into NumPy arrays."""

    op_called: str
    call: Callable[[], object]
    fetch: Callable[[Any], Arrays]
    parts: Mapping[str, Callable[[], object]] = field(default_factory=dict)  # timed apart
    notes: Sequence[str] = ()
    details: Mapping[str, Json] = field(default_factory=dict)
    handles: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed after it


# A vendor's op by name, and what makes it ready or raises Unsupported.
Attempt = tuple[str, Callable[[], Launch]]


class Samples(NamedTuple):
    us: list[float]
    kernels: list[str]  # as the profiler names them; none if events did the timing


class Device(Protocol):
    def synchronize(self) -> None: ...
    def peak_bytes(self) -> int: ...
    def time(self, call: Callable[[], object], count: int) -> Samples: ...


def measure(device: Device, launch: Launch, settings: Settings) -> Result:
    """Runs and times the op."""
    start = time.perf_counter()
    result = launch.call()
    device.synchronize()
    first_call_s = time.perf_counter() - start
    details = {**launch.details, "peak_memory_bytes": device.peak_bytes()}
    outputs = launch.fetch(result)
    if not settings.repeats:
        return Result(outputs, launch.op_called, None, launch.notes, details)

    def sample(call: Callable[[], object]) -> Samples:
        for _ in range(max(settings.warmup, MIN_WARMUP)):
            call()
        device.synchronize()
        return device.time(call, settings.repeats)

    whole = sample(timed := KeepLast(launch.call))
    last = launch.fetch(timed.last)
    parts = {name: sample(call) for name, call in launch.parts.items()}
    details["kernels"] = whole.kernels
    details["part_timers"] = {name: _timer(part)[1] for name, part in parts.items()}
    timer, method = _timer(whole)
    parts_us = {name: part.us for name, part in parts.items()}
    timing = Timing(timer, whole.us, first_call_s, method, parts_us)
    notes = [*launch.notes, *[NO_TRACE] * (timer == "wall")]
    return Result(outputs, launch.op_called, timing, notes, details, last)


def _timer(samples: Samples) -> tuple[str, str]:
    # Events also count the device's waits for the host, so they compare with wall times.
    return ("device", "torch_npu.profiler") if samples.kernels else ("wall", "NPU events")
