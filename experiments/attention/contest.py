"""Attention's workloads as cases of the harness, beside the GPU's own limits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from experiments.attention import contenders
from experiments.attention.workloads import Workload
from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Entry, Normal
from experiments.tables import Row

METHOD = (
    f"{report.METHOD} Inputs are reused, so small cases run from the L2 cache. Lengths and block "
    "tables are traced, so our time includes making the plan."
)
RATES = {"tflops": "TFLOP/s", "tb_per_s": "TB/s"}
COSTS = {"compile_s": "compile s", "peak_mib": "peak MiB"}
BESIDE_CUDNN = {"ours_us": "ours µs", "cuDNN_us": "cuDNN µs", "ratio": "cuDNN ÷ ours", **RATES}
_SIDE, _FLOATS = 8192, 2**28  # of the matmul and the sum that find the limits


def case(workload: Workload, peers: Sequence[str]) -> Case:
    entered = {"ours": Contender(contenders.ours)}
    for name, peer in contenders.PEERS.items():
        if name in peers and peer.enters(workload):
            unlike = math.inf if workload.dropout_rate else None  # each drops other weights
            kernel = workload.latent, workload.fp8, workload.head_dim, workload.alibi
            process = kernel if name in ("FlashInfer", "FlexAttention") else None
            entered[name] = peer.contender._replace(tolerance=unlike, process=process)
    reference = Contender(functools.partial(contenders.ours, backend="xla"))
    made = Case(workload.name, workload, workload.inputs, entered, reference)
    return made._replace(sustained=workload.sustained)


def _probe(_: None, arrays: dict[str, jax.Array]) -> Entry:
    return Entry(jnp.matmul if len(arrays) == 2 else jnp.sum, list(arrays.values()))


def _row(outcome: contest.Outcome, limits: Row) -> Row:
    row, workload = report.row(outcome), outcome.case.options
    if "error" in row:
        return row
    facts, us = outcome.facts["ours"], row["ours_us"]
    row |= {"tflops": workload.flops / us / 1e6, "tb_per_s": workload.bytes / us / 1e6}
    row["percent_of_limit"] = 100 * max(row[rate] / limits[rate] for rate in RATES)
    row["compile_s"] = facts["compile_s"]
    row["peak_mib"] = (facts["input_bytes"] + facts["peak_bytes"]) / 2**20
    return row | ({"sustained_us": outcome.sustained_us} if outcome.sustained_us else {})


def run(workloads: Sequence[Workload], peers: Sequence[str]) -> tuple[list[Row], Row]:
    """A row for each workload; and the device's name, matmul rate, read bandwidth and versions."""
    probe, matrix = {"ours": Contender(_probe)}, Normal((_SIDE, _SIDE))
    probes = [
        Case("matmul", None, lambda: {"a": matrix, "b": matrix}, probe),
        Case("sum", None, lambda: {"x": Normal((_FLOATS,), "float32")}, probe),
    ]
    (matmul, read, *outcomes), device = contest.run([*probes, *(case(w, peers) for w in workloads)])
    if failure := matmul.absent or read.absent:
        raise RuntimeError(f"the GPU's limits were not measured: {failure['ours']}")
    limits: Row = {"device": device, "versions": report.versions(outcomes)}
    limits["tflops"] = 2 * _SIDE**3 / matmul.us["ours"] / 1e6
    limits["tb_per_s"] = 4 * _FLOATS / read.us["ours"] / 1e6
    return [_row(outcome, limits) for outcome in outcomes], limits


def finish(name: str, title: str, rows: list[Row], columns: Row, limits: Row, **about: Any) -> int:
    """`report.finish`, for what `run` returned."""
    about = {"device": limits["device"], "versions": limits["versions"], "method": METHOD, **about}
    return report.finish(name, title, rows, columns, **about)
