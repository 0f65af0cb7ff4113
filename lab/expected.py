"""What the reference expects of a case: computed once, then kept in the store as a run.

A large case may be sampled. For each tensor NAME the result then holds only the rows that
were computed, as a matrix, with their flat row numbers in `rows.NAME`.
"""

import contextlib
import platform
from collections.abc import Mapping

import numpy as np

from lab import cases, devices, output
from lab.ops import OPS
from npu_runner.store import Case, Run, Store, StoreError

type Tensors = dict[str, np.ndarray]

BACKEND = "reference"
OP_CALLED = "lab.reference (NumPy, float64)"


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "pallas-fa": output.version("pallas-fa"),
        "numpy": np.__version__,
    }


def compute(
    case: Case | cases.Recipe, inputs: Mapping[str, np.ndarray], sample_rows: int | None = None
) -> Tensors:
    """`sample_rows` is the query positions to check in each sequence: 0 all, None by size."""
    result = OPS[case.op].reference(cases.arguments_of(case, inputs), sample_rows)
    return _only_computed_rows(result) if "sampled" in result else result


def load(store: Store, case: Case, inputs: Mapping[str, np.ndarray] | None = None) -> Tensors:
    """The stored reference. One that is missing, stale or damaged is computed and stored anew."""
    with contextlib.suppress(StoreError):
        run = store.read_run(case.name, BACKEND)
        if run is not None and run.op_called == OP_CALLED:
            return store.read_outputs(case, run)
    result = compute(case, store.read_inputs(case) if inputs is None else inputs)
    run = Run(BACKEND, "ok", "", devices.cpu_name(), versions(), OP_CALLED)
    with contextlib.suppress(StoreError):  # a store that is read-only or full can still be judged
        store.write_run(case, run, result)
    return result


def checked_part(name: str, got: np.ndarray, expected: Mapping[str, np.ndarray]) -> np.ndarray:
    """The part of a backend's tensor that lines up with `expected[name]`."""
    if f"rows.{name}" not in expected:
        return got
    return got.reshape(-1, expected[name].shape[1])[expected[f"rows.{name}"]]


def flat_index(name: str, index: int, expected: Mapping[str, np.ndarray]) -> int:
    """Where an element of `checked_part` lies in the whole tensor."""
    if f"rows.{name}" not in expected:
        return index
    width = expected[name].shape[1]
    return int(expected[f"rows.{name}"][index // width]) * width + index % width


def _only_computed_rows(result: Tensors) -> Tensors:
    kept = {"sampled": result["sampled"]}
    for name, value in result.items():
        if (allowance := result.get(f"allowance.{name}")) is not None:
            rows = np.flatnonzero(~np.isposinf(allowance))
            kept[name] = value.reshape(allowance.size, -1)[rows]
            kept[f"allowance.{name}"] = allowance.reshape(-1)[rows]
            kept[f"rows.{name}"], kept[f"shape.{name}"] = rows, np.array(value.shape)
    return kept
