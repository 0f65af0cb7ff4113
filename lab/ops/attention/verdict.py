"""Our rule for attention: every row within what honest rounding causes on this input."""

import numpy as np
from numpy.typing import DTypeLike

from lab.ops.attention import blindness
from lab.verdicts.findings import Tensors
from lab.verdicts.numbers import Wanted
from lab.verdicts.verdict import SURE_TO_SHOW, Verdict

TENSORS = ("out", "lse", "dq", "dq_rope", "dkv", "dk_rope", "dk", "dv", "dsinks", "dbias")
FLOAT32_TENSORS = ("lse", "dsinks")
NARROW_LSE = "lse has 16 bits; it must be float32"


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
            allowance, wide = expected[f"allowance.{name}"], expected.get(f"wide.{name}")
            Wanted(name, wanted, allowance, own, wide=wide).check(verdict, got)
    # Its type tells, even where the rounding happens to be small.
    if verdict.passed and "lse" in outputs and outputs["lse"].itemsize < 4:
        verdict.problems.append(NARROW_LSE)
    if verdict.passed:
        verdict.blind_to = blindness.blind_to(expected, outputs)
        verdict.blind_to += [f"an all-zero {x}" for x in outputs if _passes_zeros(x, expected)]
        verdict.blind_to_16_bit = blindness.blind_to(expected, outputs, blindness.PRECISION)
    return verdict


def _passes_zeros(name: str, expected: Tensors) -> bool:
    """Through an allowance that is too wide, and not because 0 is right."""
    if f"wide.{name}" not in expected:
        return False
    limit = expected[f"allowance.{name}"].reshape(-1, 1)
    return not (np.abs(expected[name]).reshape(len(limit), -1) > SURE_TO_SHOW * limit).any()
