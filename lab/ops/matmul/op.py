"""`a @ b`, as an op of the lab. It is summed in float32, in any order, and rounded once."""

import dataclasses
import math

import numpy as np

from lab.ops import elementwise
from lab.ops.op import Op
from lab.verdicts.findings import Cause, Explanation, Order, Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.matmul import MATMUL


def _reference(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """Each of K additions rounds a partial sum of at most |a| @ |b|; the errors add at random."""
    a, b = a.astype(np.float64), b.astype(np.float64)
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


@dataclasses.dataclass(frozen=True)
class Matmul(Op):
    takes_tolerances = True

    def verdict(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Verdict:
        return elementwise.judge(outputs, expected, _dtypes(arguments))

    def explain(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Explanation:
        return _explain(outputs, arguments, expected, False)

    def error_ratios(self, outputs: Tensors, arguments: Arguments, expected: Tensors) -> Tensors:
        return {x.tensor: x.ratios for x in elementwise.maps(outputs, expected, _dtypes(arguments))}

    def work(self, arguments: Arguments, grad: bool) -> tuple[float, float]:
        sizes = MATMUL.sizes(arguments)
        terms = math.prod(MATMUL.shape("out", sizes)) * sizes["K"]
        return 2 * terms, super().work(arguments, grad)[1]


SAMPLES: dict[str, Arguments] = {
    "default": {"M": 256, "K": 1024, "N": 256},
    "batched": {"...": 2, "M": 5, "K": 24, "N": 9, "dtype": "float32"},
}
OP = Matmul(MATMUL, _reference, SAMPLES, function="lab.ops.matmul.xla:matmul")
