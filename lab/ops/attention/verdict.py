"""Our rule for attention: every row within what honest rounding causes on this input."""

import numpy as np
from numpy.typing import DTypeLike

from lab.ops.op import Tensors
from lab.verdicts.verdict import Verdict

TENSORS = ("out", "lse", "dq", "dk", "dv", "dsinks", "dbias")
FLOAT32_TENSORS = ("lse", "dsinks")


def judge(outputs: Tensors, expected: Tensors, dtype: DTypeLike) -> Verdict:
    """Checks the tensors in `outputs` against the result of `lab.reference.attention`."""
    verdict = Verdict(sampled="sampled" in expected)
    for name in TENSORS:
        if name in outputs and name not in expected:
            verdict.problems.append(
                f"the reference has no {name}: it needs dout (and sinks, or a bias)"
            )
        elif name in outputs:
            own = np.float32 if name in FLOAT32_TENSORS else dtype
            verdict.check(name, outputs[name], expected[name], expected[f"allowance.{name}"], own)
    return verdict
