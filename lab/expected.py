"""What the reference expects of a case: computed once, then kept in the store as a run.

A large case may be sampled: the other rows then have an infinite allowance. Of each tensor NAME
the store keeps only the sampled rows, as a matrix, with their flat row numbers in `rows.NAME`.
"""

import contextlib

import numpy as np

from lab import cases, devices, output
from lab.ops import OPS
from lab.verdicts.findings import Tensors
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom import CUSTOM_OP
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import Case, Run, Store, StoreError

BACKEND = "reference"
# A stored reference with another name has other allowances, and is computed again.
OP_CALLED = "lab.reference (float64, rule 4)"


def compute(case: Case | cases.Recipe, inputs: Tensors, sample_rows: int | None = None) -> Arrays:
    """`sample_rows` is the query positions to check in each sequence: 0 all, None by size."""
    return OPS[case.op].expect(cases.arguments_of(case, inputs), sample_rows)


def load(store: Store, case: Case, inputs: Tensors) -> Arrays:
    """The stored reference. One that is missing, stale or damaged is computed and stored anew."""
    if case.op in (CUSTOM_OP, MODULE_OP):  # the case itself holds it
        return compute(case, inputs)
    with contextlib.suppress(StoreError, KeyError):
        run = store.read_run(case.name, BACKEND)
        if run is not None and run.op_called == OP_CALLED:
            return _unpacked(store.read_outputs(case, run))
    result, versions = compute(case, inputs), output.versions("numpy")
    run = Run(BACKEND, "ok", "", devices.cpu_name(), versions, OP_CALLED, notes=notes(result))
    with contextlib.suppress(StoreError):  # a store that is read-only or full can still be judged
        store.write_run(case, run, packed(result))
    return result


def notes(result: Arrays) -> list[str]:
    return ["computed on this machine's GPU"] * ("on_gpu" in result)


def packed(result: Arrays) -> Arrays:
    """As it is stored."""
    kept = dict(result)
    for name in result if "sampled" in result else ():
        if (allowance := result.get(f"allowance.{name}")) is not None and allowance.size:
            rows = kept[f"rows.{name}"] = np.flatnonzero(~np.isposinf(allowance))
            for key in (name, f"allowance.{name}"):
                matrix = result[key].reshape(allowance.size, -1)
                kept[key], kept[f"shape.{key}"] = matrix[rows], np.array(result[key].shape)
                kept[f"fill.{key}"] = matrix[np.isposinf(allowance).argmax(), :1]
    return kept


def _unpacked(stored: Arrays) -> Arrays:
    for name in [key.removeprefix("rows.") for key in stored if key.startswith("rows.")]:
        rows = stored.pop(f"rows.{name}")
        for key in (name, f"allowance.{name}"):
            matrix = stored[key]
            stored[key] = np.full(stored.pop(f"shape.{key}"), stored.pop(f"fill.{key}"))
            stored[key].reshape(-1, matrix.shape[1])[rows] = matrix
    return stored
