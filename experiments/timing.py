"""Timing calls on a GPU: JAX's in this process, and PyTorch's in the runner's Python."""

import contextlib
import functools
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.mosaic.gpu import profiler
from jax.typing import ArrayLike
from safetensors.numpy import load_file, save_file

from lab import runner_process

ROUNDS, CALLS = 3, 5
METHOD = (
    f"Measured in one run: device time (CUPTI) of every kernel that the call launches, the median "
    f"of {ROUNDS * CALLS} calls in {ROUNDS} rounds that alternate between the contenders. Inputs "
    "are normal random and reused, so small cases run from the L2 cache."
)
_SCRIPT = str(Path(__file__).with_name("pytorch_peers.py"))


class Timer(NamedTuple):
    """A call that is ready to be timed. Both functions take the number of calls."""

    device_times: Callable[[int], list[float]]  # each call's kernels, in µs
    wall_time: Callable[[int], float]  # all calls back to back, in seconds


def jax_timer(call: Callable[..., object], *arguments: object) -> Timer:
    def device_times(count: int) -> list[float]:
        _, milliseconds = profiler.Cupti(finalize=False).measure(call, iterations=count)(*arguments)
        return [1e3 * value for value in milliseconds]

    def wall_time(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            results = call(*arguments)
        jax.block_until_ready(results)
        return time.perf_counter() - start

    return Timer(device_times, wall_time)


def each_once(call: Callable[..., object], arguments: Sequence[Sequence[object]]) -> list[float]:
    """The device time of a compiled call on each set of arguments, with no warm-up on that set."""
    turns = itertools.cycle(arguments)

    def rotate() -> None:
        jax.block_until_ready(call(*next(turns)))

    vars(rotate).update(lower=rotate, trace=rotate)  # or the profiler would put it in a jit
    return jax_timer(rotate).device_times(len(arguments))


def alternate(timers: Mapping[str, Timer]) -> dict[str, list[float]]:
    """Each contender's device times. They take turns, so that a drift of the clock hits all."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            samples[name] += timer.device_times(CALLS)
    return samples


class PeerProcess:
    """Make it early: PyTorch loads while the caller compiles."""

    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        self._process, self._folder = process, folder
        self.versions: dict[str, str] = {}

    def prepare(
        self, key: str, peer: str, options: Mapping[str, object], tensors: Mapping[str, ArrayLike]
    ) -> tuple[Timer, list[np.ndarray]]:
        """Calls the function `peer` of `pytorch_peers.py` once, and returns its results too."""
        path = self._folder / "tensors.safetensors"
        save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path)
        self.versions["torch"] = self._ask("prepare", key, peer, options, str(path))
        results = [x for _, x in sorted(load_file(path).items())]
        path.unlink()
        return Timer(*(functools.partial(self._ask, f, key) for f in Timer._fields)), results

    def version(self, distribution: str) -> str:
        """Raises a RuntimeError if it is not installed there."""
        return str(self._ask("version", distribution))

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]


@contextlib.contextmanager
def start_pytorch() -> Iterator[PeerProcess]:
    command, variables = [runner_process.find_python(), _SCRIPT], runner_process.environment()
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.suppress(BrokenPipeError),  # on closing the input of a process that has ended
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process,
    ):
        yield PeerProcess(process, Path(folder))
