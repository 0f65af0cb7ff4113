"""Our rule for attention: every row within what honest rounding causes on this input."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from lab.verdicts.verdict import Verdict, chunks, element

TENSORS = ("out", "lse", "dq", "dk", "dv", "dsinks")
FLOAT32_TENSORS = ("lse", "dsinks")


def judge(
    outputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], dtype: DTypeLike
) -> Verdict:
    """Checks the tensors in `outputs` against the result of `lab.reference.attention`."""
    verdict = Verdict(sampled="sampled" in expected)
    for name in TENSORS:
        if name not in outputs:
            continue
        if name not in expected:
            verdict.problems.append(f"the reference has no {name}: it needs dout (and sinks)")
            continue
        sample = expected.get(f"rows.{name}")
        if sample is not None and not _rest_is_sound(verdict, name, outputs[name], expected):
            continue
        verdict.check(
            name,
            outputs[name],
            expected[name],
            expected[f"allowance.{name}"],
            np.float32 if name in FLOAT32_TENSORS else dtype,
            sample=sample,
        )
    return verdict


def _rest_is_sound(
    verdict: Verdict, name: str, got: np.ndarray, expected: Mapping[str, np.ndarray]
) -> bool:
    """What can be checked outside the sampled rows: the shape, and that values are finite."""
    shape, sample = tuple(expected[f"shape.{name}"].tolist()), expected[f"rows.{name}"]
    if not verdict.has_shape(name, got, np.broadcast_to(0, shape)):
        return False
    if not sample.size:
        verdict.notes.append(f"{name} was checked only for NaN and inf: it needs every row")
    matrix = got.reshape(-1, expected[name].shape[1])
    others = np.ones(len(matrix), bool)
    others[sample] = False
    for rows in chunks(*matrix.shape):
        stray = ~np.isfinite(matrix[rows]) & others[rows, None]
        if stray.any() and name == "lse":
            stray &= matrix[rows] != -np.inf  # a row with no key
        if stray.any():
            at = rows.start * matrix.shape[1] + int(stray.argmax())
            verdict.problems.append(
                f"{name} has NaN or inf outside the sampled rows: "
                f"{element(name, at, shape)} is {got.flat[at]}"
            )
            break
    return True
