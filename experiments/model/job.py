"""What all contenders share: the job, the data and the clock. It needs only NumPy."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Measured = dict[str, Any]

STEPS, RUNS = 8, 5  # decode steps in a run; timed runs
RATE = 1e-3
COMPARED = 4096  # logits
PERIOD = 1_000_003


class Shape(NamedTuple):
    batch: int
    cached: int  # tokens of each sequence
    new: int

    @property
    def steps(self) -> int:
        return STEPS if self.cached else 1


class Job(NamedTuple):
    contender: str
    config: dict[str, Any]
    dtype: str
    trains: bool
    rows: dict[str, Shape]
    recipes: dict[str, tuple[int, float, float]]  # a parameter is noise[start:] · scale + shift


def noise() -> np.ndarray:
    """Repeated, it gives both frameworks the same weights, with no copy from the host."""
    return np.random.default_rng(0).standard_normal(PERIOD, np.float32)


def tokens(vocabulary: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(vocabulary, size=shape, dtype=np.int32)


def timed(run: Callable[[], object], shape: Shape) -> list[float]:
    """A step's milliseconds in each run. `run` waits for the device."""
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start) / shape.steps)
    return times
