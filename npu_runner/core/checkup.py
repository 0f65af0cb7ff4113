"""The checks of `oplab doctor`, for any framework. Needs only NumPy.

A probe is a process that prints one JSON object a line: first what is installed, then one for each
device. So a driver that crashes or hangs still leaves the versions.
"""

from __future__ import annotations

import contextlib
import functools
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np

from npu_runner.store import Json
from npu_runner.worker import Settings, Unavailable, event_stream, one_line, time_wall

WARMUPS = 5
# Of a float32 product, for each term of its sums. Honest rounding stays ten times below it, and
# products in 16 bits or TF32 land above it.
TOLERANCE_PER_TERM = 2.0**-18


@dataclass(frozen=True)
class Device:
    name: str
    put: Callable[[np.ndarray], Any]
    get: Callable[[Any], np.ndarray]
    multiply: Callable[[Any, Any], Any]  # in full float32; waits for the result
    memory: Callable[[], tuple[int | None, int | None, int | None]]  # allocated, reserved, peak


def installed(*packages: str) -> dict[str, str]:
    """The versions of Python and of those packages that it has."""
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def process_memory() -> tuple[int | None, int | None, int | None]:
    """For a CPU, whose frameworks keep no count: this process's resident bytes, now and at most."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return None, None, peak
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * resource.getpagesize()
    return resident, None, max(peak * 1024, resident)


def examine(device: Device, size: int) -> dict[str, Json]:
    """A round trip, a timed `size` x `size` product against NumPy's, and the memory in use."""
    a, b, expected, cpu_ms = _on_the_cpu(size)
    left, right = device.put(a), device.put(b)
    intact = np.array_equal(device.get(left), a)
    for _ in range(WARMUPS):
        product = device.multiply(left, right)
    samples = time_wall(lambda: device.multiply(left, right), Settings(repeats=10, warmup=0))
    matmul_ms = statistics.median(samples) / 1e3
    difference = float(np.abs(device.get(product) - expected).max())
    allowed = size * TOLERANCE_PER_TERM
    problems = [] if intact else ["a tensor came back from the device changed"]
    if not difference <= allowed:
        problems.append(f"the product is off by {difference:.3g}; rounding explains {allowed:.3g}")
    memory = zip(("allocated_bytes", "reserved_bytes", "peak_bytes"), device.memory())
    return {
        "status": "failed" if problems else "ok",
        "problem": "; ".join(problems),
        "round_trip": intact,
        "size": size,
        "matmul_ms": matmul_ms,
        "cpu_ms": cpu_ms,
        "speedup": cpu_ms / matmul_ms,
        "largest_difference": difference,
        **dict(memory),
    }


@functools.lru_cache(maxsize=1)
def _on_the_cpu(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    a[:256] @ b  # starts the library's threads
    start = time.perf_counter()
    product = a @ b
    return a, b, product, (time.perf_counter() - start) * 1e3


def probe(
    versions: dict[str, str], find: Callable[[dict[str, str]], Sequence[Device]], size: int
) -> int:
    """Reports on the devices that `find` returns; it may add versions. Size 0 opens none."""
    with event_stream() as emit:
        emit({"versions": versions})
        try:
            devices = find(versions) if size else ()
        except Exception as error:
            status = "missing" if isinstance(error, Unavailable) else "failed"
            emit({"status": status, "problem": one_line(error), "versions": versions})
            return int(status == "failed")
        failed = False
        for device in devices:
            try:
                row = examine(device, size)
            except Exception as error:
                row = {"status": "failed", "problem": one_line(error)}
            emit({"device": device.name, **row, "versions": versions})
            failed |= row["status"] == "failed"
    return int(failed)
