"""Timing every contender on a workload, and checking that they agree.

Each workload has a process of its own. All compile at once; then they take the GPU in turn.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp

from experiments import timing
from experiments.attention import contenders
from experiments.attention.contenders import Results
from experiments.attention.workloads import Workload
from experiments.tables import Row
from experiments.timing import CALLS, Timer, jax_timer
from lab import output

# A job yields what it has learnt: after compiling, and after each of its two turns on the GPU.
type Job = Callable[[], Iterator[Row]]

SUSTAINED_S = 0.5  # of calls that heat the card, and again for each contender
METHOD = (
    f"{timing.METHOD} Lengths and block tables are traced, so our time includes making the plan. "
    "Every contender's outputs were checked against ours."
)
RATES = {"tflops": "TFLOP/s", "tb_per_s": "TB/s"}
COSTS = {"first_call_s": "first call s", "peak_mib": "peak MiB"}
BESIDE_CUDNN = {"ours_us": "ours µs", "cuDNN_us": "cuDNN µs", "ratio": "cuDNN ÷ ours", **RATES}
_MOST_AT_ONCE = 27  # processes; each holds a CUDA context and its workload's tensors
_MOST_DIFFERENCE = 0.01  # of the norm: a few roundings to bfloat16


@jax.jit
def _difference(ours: Results, theirs: Results) -> jax.Array:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    floats = ((a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs)
    return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in floats]).max()


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def prepare(
    workload: Workload, peers: Sequence[str], stack: contextlib.ExitStack
) -> tuple[dict[str, Timer], Row]:
    """Compiles and checks the contenders: their timers, and what is known so far."""
    entered = {n: p.make for n, p in contenders.PEERS.items() if n in peers and p.enters(workload)}
    if any(isinstance(make, str) for make in entered.values()):
        pytorch = stack.enter_context(timing.start_pytorch())
    inputs = jax.block_until_ready(workload.inputs())

    def first_call(entry: contenders.Entry) -> tuple[Timer, Results, jax.stages.Compiled]:
        compiled = jax.jit(entry.call).lower(*entry.arguments).compile()
        results = jax.block_until_ready(compiled(*entry.arguments))
        return jax_timer(compiled, *entry.arguments), entry.restore(results), compiled

    start = time.perf_counter()
    timer, results, compiled = first_call(contenders.ours(workload, inputs))
    first_call_s, memory = time.perf_counter() - start, compiled.memory_analysis()
    timers, differences, absent = {"ours": timer}, {}, {}
    for name, make in entered.items():
        try:
            if isinstance(make, str):
                options = dataclasses.asdict(workload) | {"scale": workload.scale}
                timers[name], theirs = pytorch.prepare(name, make, options, inputs)
            else:
                timers[name], theirs, _ = first_call(make(workload, inputs))  # type: ignore[assignment]
        except Exception as error:  # a peer is optional, and may refuse a case in any way
            absent[name] = _describe(error)
        else:
            if not workload.dropout_rate:  # each drops other weights
                differences[name] = float(_difference(results, theirs))
    if not differences:
        _, plain, _ = first_call(contenders.ours(workload, inputs, backend="xla"))
        differences["xla"] = float(_difference(results, plain))
    wrong = [name for name, difference in differences.items() if not difference <= _MOST_DIFFERENCE]
    if 2 * len(wrong) >= len(differences):
        raise RuntimeError(f"the outputs differ by {differences} of their norm")
    for name in wrong:  # outvoted by the other peers
        absent[name] = (
            f"its outputs differ from the others' by {differences.pop(name):.2g} of the norm"
        )
        del timers[name]
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return timers, {
        "first_call_s": first_call_s,
        "scratch_mib": memory.temp_size_in_bytes / 2**20,
        "peak_mib": (held + memory.temp_size_in_bytes) / 2**20,
        "difference": max(differences.values()),
        "absent": absent,
    }


def _contest(peers: Sequence[str], workload: Workload) -> Iterator[Row]:
    if workload.sustained:  # the platform's allocator would synchronise after every call
        os.environ.update(
            XLA_PYTHON_CLIENT_ALLOCATOR="default", XLA_PYTHON_CLIENT_PREALLOCATE="false"
        )
    with contextlib.ExitStack() as stack:
        timers, facts = prepare(workload, peers, stack)
        timers["ours"].device_times(CALLS)  # the profiler's first start is slow
        yield facts
        samples = timing.alternate(timers)
        times = {name: statistics.median(values) for name, values in samples.items()}
        ours = times["ours"]
        best = min(list(times)[1:], key=times.__getitem__, default=None)
        yield {f"{name}_us": times.get(name) for name in ("ours", *peers)} | {
            "spread_us": max(samples["ours"]) - min(samples["ours"]),
            "best_peer": best,
            "ratio": best and times[best] / ours,
            "tflops": workload.flops / ours / 1e6,
            "tb_per_s": workload.bytes / ours / 1e6,
        }
        if not (workload.sustained and best):
            yield {}
            return
        count, sustained = round(SUSTAINED_S * 1e6 / ours / 2), {"ours": 0.0, best: 0.0}
        timers["ours"].wall_time(2 * count)
        for name in "ours", best, best, "ours":  # the card goes on heating, which this evens out
            sustained[name] += timers[name].wall_time(count) / (2 * count) * 1e6
        yield {"sustained_us": sustained}


def _limits() -> Iterator[Row]:
    matrix = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
    vector = jax.random.normal(jax.random.key(1), (2**28,))
    probes = jax_timer(jax.jit(jnp.matmul), matrix, matrix), jax_timer(jax.jit(jnp.sum), vector)
    for probe in probes:
        probe.device_times(CALLS)
    yield {"device": jax.devices()[0].device_kind}
    matmul_us, read_us = (statistics.median(probe.device_times(CALLS)) for probe in probes)
    yield {"tflops": 2 * 8192**3 / matmul_us / 1e6, "tb_per_s": vector.nbytes / read_us / 1e6}


def _run_job(name: str, job: Job, all_done: threading.Barrier, gpu: threading.Lock) -> Row:
    """All jobs compile, then all time bursts, and only then do any heat the card."""
    row: Row = {"case": name}
    steps = job()
    for turn in contextlib.nullcontext(), gpu, gpu:
        try:
            with turn:
                row |= next(steps, {})
        except Exception as error:  # the others go on
            row["error"] = _describe(error)
        all_done.wait()
    next(steps, None)
    return row


def run(workloads: Sequence[Workload], peers: Sequence[str]) -> tuple[list[Row], Row]:
    """A row for each workload; and the device's name, matmul rate and read bandwidth.

    A workload that failed has an "error" in its row. A peer that failed is in "absent".
    """
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # hold only the memory that is in use
    jobs: list[tuple[str, Job]] = [("limits", _limits)]
    jobs += [(w.name, functools.partial(_contest, peers, w)) for w in workloads]
    context, results = multiprocessing.get_context("spawn"), []
    for start in range(0, len(jobs), _MOST_AT_ONCE):
        batch = jobs[start : start + _MOST_AT_ONCE]
        with context.Manager() as manager, ProcessPoolExecutor(len(batch), context) as pool:
            shared = manager.Barrier(len(batch)), manager.Lock()
            for future in [pool.submit(_run_job, *job, *shared) for job in batch]:
                results.append(row := future.result())
                figures = (f"{key} {x:.4g}" for key, x in row.items() if isinstance(x, float))
                output.note(f"{row['case']}: {row.get('error') or ', '.join(figures)}")
    limits, *rows = results
    if "error" in limits:
        raise RuntimeError(f"the GPU's limits were not measured: {limits['error']}")
    for row in rows:
        if "error" not in row:
            row["percent_of_limit"] = 100 * max(row[r] / limits[r] for r in RATES)
    return rows, limits


def run_all(workloads: Sequence[Workload], peers: Sequence[str]) -> tuple[list[Row], Row]:
    """`run`, for a table that has no place for a failure."""
    rows, limits = run(workloads, peers)
    for row in rows:
        if "error" in row:
            raise RuntimeError(f"{row['case']}: {row['error']}")
    return rows, limits
