"""The judge of numbers: every element lies within what honest rounding causes on this input."""

import dataclasses

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.verdicts.verdict import Verdict, chunks


@dataclasses.dataclass(frozen=True)
class Wanted:
    """A result of the reference, or a gradient, and the error that it is allowed.

    That is its row's `allowance`, plus `rtol` or else one ulp of `dtype`. A row with an infinite
    allowance was not sampled, and need only be finite.
    """

    name: str
    values: np.ndarray
    allowance: np.ndarray  # its shape is that of the leading axes, which number the rows
    dtype: DTypeLike
    rtol: float | np.ndarray | None = None
    wide: np.ndarray | None = None  # the rows that are held to it, but do not count as judged
    by_element: bool = False  # each element has its own allowance, and a row is the last axis

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1] if self.by_element else self.allowance.shape

    def as_rows(self, array: np.ndarray) -> np.ndarray:
        rows = int(np.prod(self.row_shape))
        return array.reshape(rows, -1 if rows else 1)

    def ratios(self, got: np.ndarray) -> np.ndarray:
        """Each element's error over what it is allowed: above 1 fails."""
        return self._of_rows(self.as_rows(got), slice(None))[0].reshape(self.values.shape)

    def passes(self, got: np.ndarray, margin: float = 1.0) -> bool:
        return not (self.ratios(got) > margin).any()

    def place(self, at: int) -> str:
        index = ", ".join(map(str, np.unravel_index(at, self.values.shape)))
        return f"{self.name}[{index}]" if index else self.name

    def _of_rows(self, got: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        wanted, limit = (self.as_rows(x)[rows] for x in (self.values, self.allowance))
        rtol = self.rtol[rows] if isinstance(self.rtol, np.ndarray) else self.rtol
        return error_ratios(got[rows].astype(np.float64), wanted, limit, self.dtype, rtol)

    def check(self, verdict: Verdict, got: np.ndarray) -> None:
        """The first tensor to be checked is the main output, whose rows are counted."""
        name = self.name
        if not verdict.has_shape(name, got, self.values):
            verdict.row_ratios[name] = np.full(self.row_shape, np.inf)
            return
        is_main = not verdict.ratios
        verdict.ratios[name], verdict.row_ratios[name] = 0.0, np.zeros(self.row_shape)
        if not got.size:
            return
        got, wanted, limits = map(self.as_rows, (got, self.values, self.allowance))
        by_row, width = verdict.row_ratios[name].reshape(-1), got.shape[1]
        sampled = ~np.isposinf(limits[:, 0])
        specified, wrong, non_finite = sampled.copy(), 0, 0
        worst = first_non_finite = ""
        for rows in chunks(len(got), width):
            actual, start = got[rows].astype(np.float64), rows.start * width
            ratio, allowed = self._of_rows(got, rows)
            by_row[rows] = ratio.max(axis=1)
            specified[rows] &= ~unspecified(wanted[rows], allowed).all(axis=1)
            stray = (ratio > 1) & ~np.isfinite(actual)
            if stray.any() and not non_finite:
                at = int(stray.argmax())
                first_non_finite = f"{self.place(start + at)} is {actual.flat[at]}"
            non_finite += int(stray.sum())
            ratio[stray] = 0.0
            wrong += int((ratio > 1 if self.by_element else (ratio > 1).any(axis=1)).sum())
            at = int(ratio.argmax())
            if ratio.flat[at] > verdict.ratios[name]:
                verdict.ratios[name] = float(ratio.flat[at])
                worst = (
                    f"{self.place(start + at)} is {actual.flat[at]:.7g}, "
                    f"not {wanted[rows].flat[at]:.7g} (allowed error {allowed.flat[at]:.2g})"
                )
        by_row[~sampled & (by_row == 0)] = np.nan
        judged = specified if self.wide is None else specified & ~self.wide.reshape(-1)
        if is_main or (self.by_element and not specified.any()):
            # Padding and rows with no key have no allowance, and cannot stand in for the others.
            only_empty = (sampled & ~judged).any() and not (self.by_element or limits[judged].any())
            verdict.rows, verdict.rows_judged = len(got), 0 if only_empty else int(judged.sum())
        if self.wide is not None and self.wide.any():
            verdict.notes.append(
                f"{self.wide.sum()} of {self.wide.size} rows of {name} were not judged: rounding "
                "may change them so much that any plausible value passes"
            )
        if not sampled.any():
            verdict.notes.append(f"{name} was checked only for NaN and inf: it needs every row")
        if non_finite:
            verdict.ratios[name] = np.inf
            verdict.problems.append(
                f"{name} has {non_finite} NaN or inf that the reference lacks: {first_non_finite}"
            )
        if wrong:
            among = f"{got.size} elements" if self.by_element else f"{sampled.sum()} rows"
            verdict.problems.append(f"{name} is wrong in {wrong} of {among}: {worst}")


def eps_of(dtype: DTypeLike) -> float:
    """0 for an integer."""
    kind = np.dtype(dtype)
    return float(ml_dtypes.finfo(kind).eps) if "float" in kind.name else 0.0


def ulp(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The spacing of `dtype` at these float64 values. No kernel keeps float32's subnormals."""
    info = ml_dtypes.finfo(dtype)
    binade = (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    return np.maximum(binade * float(info.eps), max(float(info.smallest_subnormal), 2.0**-126))


def unspecified(wanted: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The elements that a NaN in the inputs reaches, and that may therefore hold anything."""
    return np.isnan(wanted) | (np.isnan(allowed) & np.isfinite(wanted))


def error_ratios(
    actual: np.ndarray,
    wanted: np.ndarray,
    limit: np.ndarray,
    dtype: DTypeLike,
    rtol: float | np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each element's error over what it is allowed, and that."""
    with np.errstate(all="ignore"):
        allowed = limit + (ulp(wanted, dtype) if rtol is None else rtol * np.abs(wanted))
        ratio = np.abs(actual - wanted) / allowed
        odd = ~np.isfinite(ratio)
        if odd.any():
            a, w, room = actual[odd], wanted[odd], allowed[odd]
            largest = float(ml_dtypes.finfo(dtype).max)
            overflowed = (a == np.sign(w) * np.inf) & (np.abs(w) + room > largest)
            fine = (a == w) | unspecified(w, room) | (overflowed & np.isfinite(room))
            fine |= (np.isposinf(limit) & np.isfinite(actual))[odd]
            ratio[odd] = np.where(fine, 0.0, np.inf)
    return ratio, allowed
