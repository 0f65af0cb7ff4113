"""Ascend's rule, which judges elements one by one. It is shown beside ours and decides nothing."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.verdicts.verdict import chunks

FAILING_SHARE = 0.005
EPSILON = 1e-6
SHOWN_FAILURES = 10


@dataclasses.dataclass
class Report:
    elements: int = 0
    failing: int = 0
    non_finite: int = 0
    max_abs_error: float = 0.0
    mean_abs_error: float = 0.0
    max_rel_error: float = 0.0
    mean_rel_error: float = 0.0
    first_failures: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.non_finite and self.failing <= FAILING_SHARE * self.elements


@dataclasses.dataclass(frozen=True)
class Errors:
    index: np.ndarray  # flat
    got: np.ndarray
    expected: np.ndarray
    absolute: np.ndarray
    relative: np.ndarray
    fails: np.ndarray

    def element(self, at: int) -> dict[str, Any]:
        return {
            "index": int(self.index[at]),
            "got": float(self.got[at]),
            "expected": float(self.expected[at]),
            "abs_error": float(self.absolute[at]),
            "rel_error": float(self.relative[at]),
        }


def errors(
    got: np.ndarray, expected: np.ndarray, dtype: DTypeLike, allowance: np.ndarray | None = None
) -> Iterator[Errors]:
    """Leaves out the rows whose `allowance` is infinite, which were not sampled."""
    rtol, atol = (0.0078125, 1e-4) if dtype == ml_dtypes.bfloat16 else (0.005, 2.5e-5)
    rows = np.arange(got.size) if allowance is None else np.flatnonzero(~np.isposinf(allowance))
    width = 1 if allowance is None else got.size // max(allowance.size, 1)
    got, expected = got.reshape(-1), expected.reshape(-1)
    for part in chunks(len(rows), width):
        index = (rows[part, None] * width + np.arange(width)).ravel()
        actual, wanted = got[index].astype(np.float64), expected[index]
        with np.errstate(all="ignore"):
            absolute, size = np.abs(actual - wanted), np.abs(wanted) + EPSILON
            if not np.isfinite(size).all():  # a NaN in the inputs leaves its rows unspecified
                excused = np.isnan(wanted) | (actual == wanted)
                absolute[excused], size[~np.isfinite(size)] = 0.0, 1.0
            absolute[np.isnan(absolute)] = np.inf
            fails = absolute > np.maximum(rtol * size, atol)
            yield Errors(index, actual, wanted, absolute, absolute / size, fails)


def judge(
    got: np.ndarray, expected: np.ndarray, dtype: DTypeLike, allowance: np.ndarray | None = None
) -> Report:
    report = Report()
    for part in errors(got, expected, dtype, allowance):
        report.elements += part.got.size
        report.failing += int(part.fails.sum())
        report.non_finite += int(np.isinf(part.absolute).sum())
        report.max_abs_error = max(report.max_abs_error, float(part.absolute.max()))
        report.max_rel_error = max(report.max_rel_error, float(part.relative.max()))
        report.mean_abs_error += float(part.absolute.sum())
        report.mean_rel_error += float(part.relative.sum())
        wanted = SHOWN_FAILURES - len(report.first_failures)
        report.first_failures += map(part.element, np.flatnonzero(part.fails)[:wanted])
    report.mean_abs_error /= max(report.elements, 1)
    report.mean_rel_error /= max(report.elements, 1)
    return report
