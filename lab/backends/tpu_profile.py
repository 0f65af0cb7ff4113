"""A program's time on a TPU, from JAX's profiler. Dispatch alone outlasts a small kernel."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

_DEVICE_PLANE, _PROGRAM_LINE = "/device:TPU:", "XLA Modules"


def measure(call: Callable[[], object], count: int) -> list[float]:
    """The microseconds of each of `count` calls. Raises LookupError if the trace lacks them."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(count):
                jax.block_until_ready(call())
        trace = max(Path(folder).rglob("*.xplane.pb"))
        return program_times(jax.profiler.ProfileData.from_file(str(trace)), count)


def program_times(profile: jax.profiler.ProfileData, count: int) -> list[float]:
    """A call may run several programs, which add up. A chip's two cores run side by side."""
    cores = [
        sorted((event.start_ns, event.duration_ns) for event in line.events)
        for plane in profile.planes
        for line in plane.lines
        if plane.name.startswith(_DEVICE_PLANE) and line.name == _PROGRAM_LINE
    ]
    cores = [events for events in cores if events]
    if not cores or any(len(events) % count for events in cores):
        found = sum(map(len, cores))
        raise LookupError(f"the profiler saw {found} programs on a TPU in {count} calls")

    def nanoseconds(events: list[tuple[float, float]], call: int) -> float:
        each = len(events) // count
        return sum(duration for _, duration in events[call * each : (call + 1) * each])

    return [max(nanoseconds(events, call) for events in cores) / 1e3 for call in range(count)]
