"""Our rule for attention: every row within what honest rounding causes on this input."""

import numpy as np
from numpy.typing import DTypeLike

from lab.ops.attention import blindness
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
            got, wanted = outputs[name], expected[name]
            leaks = expected.get(f"leaks.{name}")
            if leaks is not None and got.shape == leaks.shape:
                leaks = leaks & ~np.isfinite(got) & np.isfinite(wanted)
                wanted = np.where(leaks, np.nan, wanted)
                if leaks.any():
                    verdict.notes.append(
                        f"{leaks.sum()} elements of {name} were not judged: a NaN or inf in the "
                        "inputs leaked into them, as 0 times NaN, from a key that they do not see"
                    )
            verdict.check(name, got, wanted, expected[f"allowance.{name}"], own)
    if verdict.passed:
        verdict.blind_to = blindness.blind_to(expected, outputs)
    return verdict
