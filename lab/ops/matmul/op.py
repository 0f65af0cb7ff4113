"""`a @ b`, as an op of the lab. It is summed in float32, in any order, and rounded once."""

import math
from collections.abc import Iterator

import numpy as np

from lab.ops import elementwise
from lab.ops.op import Arguments, Op, Shapes, Tensors, portions
from lab.verdicts.findings import Cause, Explanation
from npu_runner.ops.matmul import MATMUL

DTYPES = ("float16", "bfloat16", "float32")


def _check(params: Arguments, tensors: Arguments) -> Shapes:
    a, b = tensors["a"], tensors["b"]
    if params:
        raise ValueError(f"matmul has no parameter {min(params)!r}")
    if a.dtype != b.dtype or a.dtype.name not in DTYPES:
        raise ValueError(
            f"a is {a.dtype} and b is {b.dtype}; use --dtype, with one of {', '.join(DTYPES)}, or "
            "give a reference of your own with --op FILE.py:FUNCTION"
        )
    batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    fit = min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2]
    if not (fit and a.size and b.size and all(x == y or 1 in (x, y) for x, y in batches)):
        raise ValueError(
            f"a has shape {a.shape} and b {b.shape}; they must be (..., M, K) and (..., K, N), not "
            "empty, with leading axes that broadcast"
        )
    return {"out": (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])}


def _reference(given: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
    """Each of K additions rounds a partial sum of at most |a| @ |b|; the errors add at random."""
    a, b = given["a"].astype(np.float64), given["b"].astype(np.float64)
    step = (math.sqrt(a.shape[-1]) + 1) * float(np.finfo(np.float32).eps)
    with np.errstate(invalid="ignore"):
        allowance = np.nan_to_num(step * (np.abs(a) @ np.abs(b)), nan=0.0, posinf=0.0)
        return {"out": a @ b, "allowance.out": allowance}


def _dtypes(given: Arguments) -> dict[str, str]:
    return {"out": given["a"].dtype.name}


def _explain(outputs: Tensors, given: Arguments, expected: Tensors, _: bool) -> Explanation:
    found = elementwise.explain(outputs, expected, _dtypes(given))
    if found.unexplained and outputs["out"].shape == (wanted := expected["out"]).shape:
        error = np.linalg.norm(outputs["out"].astype(np.float64) - wanted)
        if error < 0.1 * np.linalg.norm(wanted) and _is_everywhere(outputs["out"], expected, given):
            what = "the errors are small and everywhere, as when sums or inputs have too few bits"
            fix = "accumulate in float32, split-K partial sums too; for float32, turn TF32 off"
            found.causes, found.unexplained = [Cause("low-precision", what, fix, exact=False)], []
    return found


def _is_everywhere(out: np.ndarray, expected: Tensors, given: Arguments) -> bool:
    (errors,) = elementwise.maps({"out": out}, expected, _dtypes(given))
    return all((errors.ratios > 1).any(axis).mean() > 0.75 for axis in (0, 1))


def _smaller(call: Arguments) -> Iterator[Arguments]:
    a, b = call["a"], call["b"]
    yield {"a": a[(0,) * (a.ndim - 2)], "b": b[(0,) * (b.ndim - 2)]}
    yield from ({"a": a[..., kept, :], "b": b} for kept in portions(a.shape[-2]))
    yield from ({"a": a, "b": b[..., kept]} for kept in portions(b.shape[-1]))
    yield from ({"a": a[..., kept], "b": b[..., kept, :]} for kept in portions(a.shape[-1]))


def _work(given: Arguments, grad: bool) -> tuple[float, float]:
    a, b, elements = given["a"], given["b"], math.prod(_check({}, given)["out"])
    return 2 * elements * a.shape[-1], a.nbytes + b.nbytes + elements * a.itemsize


OP = Op(
    function="lab.ops.matmul.xla:matmul",
    signature=MATMUL,
    check=_check,
    reference=_reference,
    judge=lambda got, given, expected, _: elementwise.judge(got, expected, _dtypes(given)),
    takes_tolerances=True,
    explain=_explain,
    error_maps=lambda got, given, expected, _: elementwise.maps(got, expected, _dtypes(given)),
    cuts=[_smaller],
    required_outputs=lambda given: (["out"], []),
    work=_work,
)
