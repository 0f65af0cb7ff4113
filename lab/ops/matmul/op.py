"""`a @ b`, as an op of the lab. It is summed in float32, in any order, and rounded once."""

import dataclasses
import math

import numpy as np

from lab.ops.op import Op
from lab.verdicts.findings import Cause, Explanation, Tensors
from lab.verdicts.judges import Call
from npu_runner.core.signature import Arguments
from npu_runner.ops.matmul import MATMUL

_LOW_PRECISION = Cause(
    "low-precision",
    "the errors are small and everywhere, as when sums or inputs have too few bits",
    "accumulate in float32, split-K partial sums too; for float32, turn TF32 off",
    exact=False,
)


def _reference(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """Each of K additions rounds a partial sum of at most |a| @ |b|; the errors add at random."""
    step = (math.sqrt(a.shape[-1]) + 1) * float(np.finfo(np.float32).eps)
    with np.errstate(invalid="ignore"):
        allowance = np.nan_to_num(step * (np.abs(a) @ np.abs(b)), nan=0.0, posinf=0.0)
        return {"out": a @ b, "allowance.out": allowance}


@dataclasses.dataclass(frozen=True)
class Matmul(Op):
    takes_tolerances = True

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        found = super().explain(outputs, call)
        for ratios in self.judge.error_ratios(outputs, call).values():
            wrong, wanted = ratios.reshape(-1, ratios.shape[-1]) > 1, call.expected["out"]
            error = np.linalg.norm(outputs["out"].astype(np.float64) - wanted)
            is_everywhere = all(wrong.any(axis).mean() > 0.75 for axis in (0, 1))
            if found.unexplained and is_everywhere and error < 0.1 * np.linalg.norm(wanted):
                found.causes, found.unexplained = [_LOW_PRECISION], []
        return found

    def work(self, arguments: Arguments, grad: bool) -> tuple[float, float]:
        sizes = MATMUL.sizes(arguments)
        terms = math.prod(MATMUL.shape("out", sizes)) * sizes["K"]
        return 2 * terms, super().work(arguments, grad)[1]


SAMPLES: dict[str, Arguments] = {
    "default": {"M": 256, "K": 1024, "N": 256},
    "batched": {"...": 2, "M": 5, "K": 24, "N": 9, "dtype": "float32"},
}
OP = Matmul(MATMUL, _reference, SAMPLES, function="lab.ops.matmul.xla:matmul")
