"""Timing every contender on a workload, and checking that they agree.

Each workload has a process of its own. All compile at once; then they take the GPU in turn.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from experiments.attention import contenders
from experiments.attention.contenders import Results
from experiments.attention.workloads import Workload
from experiments.tables import Row

# Compiles, calls its argument to wait until it has the GPU alone, and then measures.
type Job = Callable[[Callable[[], None]], Row]

ROUNDS, CALLS = 3, 5
METHOD = (
    f"Measured in one run: device time (CUPTI) of every kernel that the call launches, the median "
    f"of {ROUNDS * CALLS} calls in {ROUNDS} rounds that alternate between the contenders. Inputs "
    "are normal random and reused, so small cases run from the L2 cache. Lengths and block tables "
    "are traced, so our time includes making the plan. Every contender's outputs were checked "
    "against ours."
)
RATES = {"tflops": "TFLOP/s", "tb_per_s": "TB/s"}
COSTS = {"first_call_s": "first call s", "peak_mib": "peak MiB"}
BESIDE_CUDNN = {"ours_us": "ours µs", "cuDNN_us": "cuDNN µs", "ratio": "cuDNN ÷ ours", **RATES}
_MOST_AT_ONCE = 24  # processes; each holds a CUDA context and its workload's tensors
_MOST_DIFFERENCE = 0.01  # of the norm: a few roundings to bfloat16


def device_times(call: Callable[..., Results], *arguments: object) -> tuple[Results, list[float]]:
    """The call's results, and its time in µs for each of `CALLS` calls."""
    measure = profiler.Cupti(finalize=False).measure(call, iterations=CALLS)
    results, milliseconds = measure(*arguments)
    return results, [1e3 * value for value in milliseconds]


@jax.jit
def _difference(ours: Results, theirs: Results) -> jax.Array:
    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, ours, theirs))).max()


def _prepare(workload: Workload, peers: Sequence[str]) -> tuple[dict[str, contenders.Entry], Row]:
    """Compiles and checks the contenders: the calls to time, and what is known so far."""
    inputs = jax.block_until_ready(workload.inputs())

    def first_call(entry: contenders.Entry) -> tuple[jax.stages.Compiled, Results]:
        compiled = jax.jit(entry.call).lower(*entry.arguments).compile()
        return compiled, entry.restore(jax.block_until_ready(compiled(*entry.arguments)))

    entry, start = contenders.ours(workload, inputs), time.perf_counter()
    compiled, results = first_call(entry)
    first_call_s, memory = time.perf_counter() - start, compiled.memory_analysis()
    calls, differences = {"ours": entry._replace(call=compiled)}, []
    for name in peers:
        with contextlib.suppress(contenders.CannotRun, NotImplementedError):
            entry = contenders.PEERS[name](workload, inputs)
            compiled, theirs = first_call(entry)
            calls[name] = entry._replace(call=compiled)
            differences.append(float(_difference(results, theirs)))
    if not differences:
        _, theirs = first_call(contenders.ours(workload, inputs, backend="xla"))
        differences.append(float(_difference(results, theirs)))
    if not all(difference <= _MOST_DIFFERENCE for difference in differences):
        raise RuntimeError(f"{workload.name}: the outputs differ by {differences} of their norm")
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return calls, {
        "first_call_s": first_call_s,
        "scratch_mib": memory.temp_size_in_bytes / 2**20,
        "peak_mib": (held + memory.temp_size_in_bytes) / 2**20,
        "difference": max(differences),
    }


def _contest(peers: Sequence[str], workload: Workload, wait_for_gpu: Callable[[], None]) -> Row:
    calls, facts = _prepare(workload, peers)
    wait_for_gpu()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, (call, arguments, _) in calls.items():
            samples[name] += device_times(call, *arguments)[1]
    times = {name: statistics.median(values) for name, values in samples.items()}
    ours = times.pop("ours")
    return {
        "case": workload.name,
        "ours_us": ours,
        "spread_us": max(samples["ours"]) - min(samples["ours"]),
        **{f"{name}_us": times.get(name) for name in peers},
        "ratio": min(times.values()) / ours if times else None,
        "tflops": workload.flops / ours / 1e6,
        "tb_per_s": workload.bytes / ours / 1e6,
        **facts,
    }


def _limits(wait_for_gpu: Callable[[], None]) -> Row:
    matrix = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
    vector = jax.random.normal(jax.random.key(1), (2**28,))
    probes = [(jax.jit(jnp.matmul), [matrix, matrix]), (jax.jit(jnp.sum), [vector])]
    jax.block_until_ready([call(*arguments) for call, arguments in probes])
    wait_for_gpu()
    matmul_us, read_us = (statistics.median(device_times(f, *xs)[1]) for f, xs in probes)
    return {
        "device": jax.devices()[0].device_kind,
        "tflops": 2 * len(matrix) ** 3 / matmul_us / 1e6,
        "tb_per_s": vector.nbytes / read_us / 1e6,
    }


def _run_job(job: Job, all_ready: threading.Barrier, gpu: threading.Lock) -> Row:
    with contextlib.ExitStack() as held:
        waited = []

        def wait_for_gpu() -> None:
            waited.append(all_ready.wait())
            held.enter_context(gpu)

        try:
            return job(wait_for_gpu)
        finally:
            if not waited:  # the others must not wait for ever on one that failed
                all_ready.wait()


def run(workloads: Sequence[Workload], peers: Sequence[str]) -> tuple[list[Row], Row]:
    """A row for each workload; and the device's name, matmul rate and read bandwidth."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # hold only the memory that is in use
    jobs: list[Job] = [_limits, *(functools.partial(_contest, peers, w) for w in workloads)]
    context, results = multiprocessing.get_context("spawn"), []
    for start in range(0, len(jobs), _MOST_AT_ONCE):
        batch = jobs[start : start + _MOST_AT_ONCE]
        with context.Manager() as manager, ProcessPoolExecutor(len(batch), context) as pool:
            shared = manager.Barrier(len(batch)), manager.Lock()
            futures = [pool.submit(_run_job, job, *shared) for job in batch]
            results += [future.result() for future in futures]
    limits, *rows = results
    for row in rows:
        row["percent_of_limit"] = 100 * max(row[r] / limits[r] for r in RATES)
    return rows, limits
