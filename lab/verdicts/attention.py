"""Our rule for attention: every row within what honest rounding causes on this input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lab.verdicts.verdict import Verdict

TENSORS = ("out", "lse", "dq", "dk", "dv", "dsinks")
FLOAT32_TENSORS = ("lse", "dsinks")


def judge(
    outputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], dtype: Any
) -> Verdict:
    """Checks the tensors in `outputs` against the result of `lab.reference.attention`."""
    verdict = Verdict(sampled="sampled" in expected)
    for name in TENSORS:
        if name not in outputs:
            continue
        if name not in expected:
            verdict.problems.append(f"the reference has no {name}: it needs dout (and sinks)")
            continue
        verdict.check(
            name,
            outputs[name],
            expected[name],
            expected[f"allowance.{name}"],
            np.float32 if name in FLOAT32_TENSORS else dtype,
        )
    return verdict
