"""What a speed table describes. The runner's Python loads this too, so it needs only NumPy."""

import functools
import math
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PERIOD = 1_000_003  # a prime, so that no two rows of a tensor are alike
_SAMPLED = 2**18  # elements of a result


class Normal(NamedTuple):
    """A random tensor too large to send. Each process makes it by repeating the same `noise`."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0
    shift: float = 0.0

    def noise(self, name: str) -> np.ndarray:
        return _noise(name)[: math.prod(self.shape)] * np.float32(self.scale) + self.shift


@functools.cache
def _noise(name: str) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(PERIOD, np.float32)


Inputs = dict[str, Normal | np.ndarray]


class Entry(NamedTuple):
    """A contender, ready to run. What it did before, a plan or a change of layout, is not timed."""

    call: Callable[..., Any]
    arguments: Sequence[Any] = ()
    restore: Callable[[Any], Any] = lambda results: results  # to ours, or the first few of them
    cycle: Sequence[Any] = ()  # a last argument that changes from call to call


class Contender(NamedTuple):
    # (the case's options, its tensors) -> Entry. JAX traces it. PyTorch's are "module:function".
    make: Callable[[Any, Any], Entry] | str
    package: str = ""  # the distribution that has its kernels
    process: object = None  # a PyTorch peer gets one for each value, and they compile at once
    tolerance: float | None = None  # in place of the case's; inf if its results cannot be ours
    registers: str = ""  # a module that tells XLA of its kernels


def distance(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """The largest difference of two results, as a share of its norm."""
    pairs = ((a.reshape(b.shape), np.float64(b)) for a, b in zip(ours, theirs, strict=False))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def share_not_chosen(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """For a first result whose rows are sets of indices."""
    rows = (x[0].reshape(-1, x[0].shape[-1]) for x in (ours, theirs))
    return float(np.mean([~np.isin(b, a) for a, b in zip(*rows, strict=True)]))


class Case(NamedTuple):
    name: str
    options: Any  # a PyTorch peer gets a namespace of its attributes
    inputs: Callable[[], Inputs]
    contenders: Mapping[str, Contender]  # "ours" first
    reference: Contender | None = None  # not timed: it checks ours where no peer can
    group: str = ""  # the summary that it counts in
    difference: Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], float] = distance
    tolerance: float = 0.01  # a few roundings to bfloat16
    sustained: bool = False  # also timed back to back, on a hot card


class Job(NamedTuple):
    """One contender in one case, as a worker gets it."""

    contender: Contender
    options: Any
    inputs_file: Path
    compiled_file: Path  # for JAX

    def inputs(self) -> Inputs:
        return pickle.loads(self.inputs_file.read_bytes())


def sample(x: Any) -> Any:
    """Evenly spaced rows of a large array, of any framework."""
    if (size := math.prod(x.shape)) <= _SAMPLED:
        return x
    step = size // _SAMPLED + 1
    while math.gcd(step, size) > 1:  # or it might meet only one head
        step += 1
    return x.reshape(-1, x.shape[-1])[::step]
