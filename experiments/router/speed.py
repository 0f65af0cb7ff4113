"""How much faster is the fused router than XLA, torch.compile and PyTorch eager on a Hopper GPU?"""

import contextlib
import dataclasses
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

import pallas_fa
from experiments import tables
from experiments.bench.worker import lock
from experiments.tables import Row
from lab import cases, check_route, sweep
from npu_runner.store import Case, Store

NAME, TITLE = "router_speed", "The router's speed on a Hopper GPU"
type Results = Sequence[jax.Array | np.ndarray]  # routed weights, indices, shared weights

SHAPES = [  # tokens, experts, shared experts, k
    (1, 64, 1, 8),
    (128, 256, 1, 6),
    (4096, 256, 1, 8),
    (16384, 256, 1, 8),
    (65536, 128, 2, 8),
]
SCALES: dict[str, Any] = {"route_scale": 1.5, "global_scale": 2.0}
CALLS = 15
CHECKED_ROWS = 4096  # spread over a larger case
PEERS = ("xla", "torch_compile", "torch_eager")
COLUMNS = {
    "case": "T, N, shared, k",
    "ours_us": "ours µs",
    "xla_us": "XLA µs",
    "torch_compile_us": "torch.compile µs",
    "torch_eager_us": "eager µs",
    "ratio": "best peer ÷ ours",
    "launches": "launches",
    "gb_per_s": "GB/s",
    "percent_of_copy": "% of copy",
    "compile_s": "compile s",
}


def plain_jax(
    logits: jax.Array,
    bias: jax.Array,
    k: int,
    n_shared: int,
    route_scale: float,
    global_scale: float,
) -> Results:
    """The router as a JAX user would write it, with no care for NaN or underflow."""
    gates, experts = jax.nn.sigmoid(logits.astype(jnp.float32)), len(bias)
    indices = jax.lax.top_k(gates[:, :experts] + bias, k)[1]
    chosen = jnp.hstack([jnp.take_along_axis(gates, indices, 1), gates[:, experts:]])
    weights = chosen / chosen.sum(1, keepdims=True) * (route_scale * global_scale)
    return weights[:, :k].astype(logits.dtype), indices, weights[:, k:].astype(logits.dtype)


def device_time(call: Callable[..., Results], *arrays: jax.Array) -> tuple[Results, float, int]:
    """The outputs, the median over calls of their kernels' time in µs, and the launches."""
    outputs, calls = profiler.measure(call, aggregate=False, iterations=CALLS)(*arrays)
    assert calls
    return outputs, statistics.median(sum(ms for _, ms in c) for c in calls) * 1e3, len(calls[0])


@dataclasses.dataclass
class Contest:
    """Every contender on one stored case. All are compiled before any is timed."""

    store: Store
    case: Case
    sessions: dict[str, sweep.Session]

    def compile(self) -> None:
        self.inputs = self.store.read_inputs(self.case)
        self.arrays = jnp.asarray(self.inputs["logits"]), jnp.asarray(self.inputs["bias"])
        self.compiled, self.compile_s = {}, {}
        functions: dict[str, Callable[..., Results]] = {
            "ours": functools.partial(pallas_fa.route, backend="gpu"),
            "xla_backend": functools.partial(pallas_fa.route, backend="xla"),
            "xla_plain": plain_jax,
        }
        for name, function in functions.items():
            start = time.perf_counter()
            self.compiled[name] = jax.jit(functools.partial(function, **self.case.params))
            jax.block_until_ready(self.compiled[name](*self.arrays))
            self.compile_s[name] = time.perf_counter() - start

    def check(self, outputs: Results, ordered_ties: bool) -> None:
        rows = slice(None, None, max(len(outputs[0]) // CHECKED_ROWS, 1))
        sampled = tuple(np.asarray(x)[rows] for x in outputs)
        logits, bias = self.inputs["logits"][rows], self.inputs["bias"]
        check_route(sampled, logits, bias, ordered_ties=ordered_ties, **self.case.params)

    def measure(self, copy_gb_per_s: float) -> Row:
        times, launches = {}, {}
        for name, call in self.compiled.items():
            outputs, times[name], launches[name] = device_time(call, *self.arrays)
            self.check(outputs, ordered_ties=name != "xla_plain")
        moved = sum(x.nbytes for x in (*self.arrays, *outputs))
        for name, session in self.sessions.items():
            outcome = session.run(self.case.name)
            run = self.store.read_run(self.case.name, "torch-cuda")
            if not (outcome.status == "ok" and run and run.timing and run.timing.timer == "device"):
                raise RuntimeError(f"{name} gave no device time: {outcome.reason}")
            stored = self.store.read_outputs(self.case, run)
            self.check([stored[n] for n in ("routed_weights", "indices", "shared_weights")], False)
            times[name], self.versions = statistics.median(run.timing.samples_us), run.versions
        times["xla"] = min(times["xla_backend"], times["xla_plain"])
        gb_per_s = moved / times["ours"] / 1e3
        return {
            "case": self.case.name,
            **{f"{name}_us": us for name, us in times.items()},
            "ratio": min(times[peer] for peer in PEERS) / times["ours"],
            "launches": launches["ours"],
            "gb_per_s": gb_per_s,
            "percent_of_copy": 100 * gb_per_s / copy_gb_per_s,
            "compile_s": self.compile_s["ours"],
        }


def prepare(stack: contextlib.ExitStack) -> list[Contest]:
    store = Store(stack.enter_context(tempfile.TemporaryDirectory()))

    def session(**options: str) -> sweep.Session:
        settings = sweep.Settings(repeats=CALLS, options=options)
        return stack.enter_context(sweep.Session(store, "torch-cuda", settings))

    eager, contests = session(), []
    for tokens, experts, shared, k in SHAPES:
        name = f"{tokens}, {experts}, {shared}, {k}"
        case = cases.router(name, tokens, experts, k, n_shared=shared, **SCALES).write(store)
        sessions = {"torch_compile": session(compile="true"), "torch_eager": eager}
        contests.append(Contest(store, case, sessions))
    # torch.compile takes most of the time, so each case has a process of its own for it.
    with ThreadPoolExecutor(len(contests) + 1) as pool:
        warming = [pool.submit(c.sessions["torch_compile"].run, c.case.name) for c in contests]
        warming.append(pool.submit(eager.run, contests[0].case.name))
        for contest in contests:
            contest.compile()
        for future in warming:
            future.result()
    return contests


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    with contextlib.ExitStack() as stack:
        with lock("gpu", shared=True):
            contests = prepare(stack)
        stack.enter_context(lock("gpu"))
        add_one, large = jax.jit(lambda x: x + 1), jnp.zeros(2**28, jnp.float32)
        copy_gb_per_s = 2 * large.nbytes / device_time(add_one, large)[1] / 1e3
        launch_us = device_time(add_one, large[:1])[1]
        rows = [contest.measure(copy_gb_per_s) for contest in contests]
    tables.write(
        NAME,
        TITLE,
        rows,
        COLUMNS,
        device=jax.devices()[0].device_kind,
        versions={"torch": contests[0].versions["torch"]},
        method=f"Measured in one run: device time, the median of {CALLS} calls (CUPTI for JAX, "
        "`torch.profiler` for PyTorch). Logits are float16. Calls reuse their buffers, so every "
        "case runs from the L2 cache. XLA is the faster of plain JAX and our `xla` backend.",
        notes=[
            f"In the same run a copy of 1 GiB moved {copy_gb_per_s:.0f} GB/s, and the smallest "
            f"kernel took {launch_us:.2f} µs. GB/s counts the inputs and outputs once. Every "
            f"contender's outputs agree with the reference (on {CHECKED_ROWS} evenly spaced rows, "
            "where there are more)."
        ],
    )
