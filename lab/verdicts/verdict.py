"""A verdict, and the row-by-row check that the verdicts of every op share."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

CHUNK_ELEMENTS = 2**20
# A fault is sure to show only if it moves a result by this many allowances, since the faulty
# kernel's own rounding may take one of them back.
SURE_TO_SHOW = 2.0


@dataclass
class Verdict:
    """`ratios` holds each checked tensor's worst error over its allowance: above 1 fails."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)
    sampled: bool = False
    # The same for each row, in its allowance's shape; NaN where a row was not sampled
    row_ratios: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    blind_to: list[str] = field(default_factory=list)  # the standard faults that could pass too
    blind_to_16_bit: list[str] = field(default_factory=list)  # what could be kept in 16 bits too
    # Of the main output. A row is not judged if it was not sampled, a NaN input reaches it, or its
    # allowance is so wide that any plausible value passes.
    rows: int = 0
    rows_judged: int = 0
    flat_rule: bool | None = None  # the router's weights under a flat 1e-3; it decides nothing

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def unjudged(self) -> str | None:
        """Why this is no pass even if there is no problem."""
        if self.rows and not self.rows_judged:
            return "no row could be judged: the reference's are NaN, or allow any plausible value"
        return None

    def note_wide(self, name: str, wide: np.ndarray) -> None:
        if wide.any():
            self.notes.append(
                f"{wide.sum()} of {wide.size} rows of {name} were not judged: rounding may change "
                "them so much that any plausible value passes"
            )

    def has_shape(self, name: str, got: np.ndarray, expected: np.ndarray) -> bool:
        if got.shape != expected.shape:
            self.problems.append(f"{name} has shape {got.shape}, not {expected.shape}")
        return got.shape == expected.shape

    def check(
        self,
        name: str,
        got: np.ndarray,
        expected: np.ndarray,
        allowance: np.ndarray,
        dtype: DTypeLike,
        rtol: float | np.ndarray | None = None,
        wide: np.ndarray | None = None,
    ) -> None:
        """Allows each element its row's `allowance`, plus `rtol` or else one ulp of `dtype`.

        The first tensor to be checked is the main output, whose rows are counted.
        A row with an infinite allowance was not sampled, and need only be finite. A `wide` row
        is held to its allowance, but does not count as judged.
        """
        if not self.has_shape(name, got, expected):
            self.row_ratios[name] = np.full(allowance.shape, np.inf)
            return
        is_main = not self.ratios
        self.ratios[name], self.row_ratios[name] = 0.0, np.zeros(allowance.shape)
        if not expected.size:
            return
        shape, width = got.shape, expected.size // allowance.size
        got, expected = got.reshape(-1, width), expected.reshape(-1, width)
        limits, by_row = allowance.reshape(-1, 1), self.row_ratios[name].reshape(-1)
        sampled = ~np.isposinf(limits[:, 0])
        judged = sampled.copy() if wide is None else sampled & ~wide.reshape(-1)
        wrong_rows = non_finite = 0
        worst = first_non_finite = ""

        def place(rows: slice, at: int) -> str:
            index = np.unravel_index(rows.start * width + at, shape)
            return f"{name}[{', '.join(map(str, index))}]"

        for rows in chunks(len(got), width):
            actual, wanted = got[rows].astype(np.float64), expected[rows]
            relative = rtol[rows] if isinstance(rtol, np.ndarray) else rtol
            ratio, allowed = error_ratios(actual, wanted, limits[rows], dtype, relative)
            by_row[rows] = ratio.max(axis=1)
            judged[rows] &= ~unspecified(wanted, allowed).all(axis=1)
            stray = (ratio > 1) & ~np.isfinite(actual)
            if stray.any() and not non_finite:
                at = int(stray.argmax())
                first_non_finite = f"{place(rows, at)} is {actual.flat[at]}"
            non_finite += int(stray.sum())
            ratio[stray] = 0.0
            wrong_rows += int((ratio > 1).any(axis=1).sum())
            at = int(ratio.argmax())
            if ratio.flat[at] > self.ratios[name]:
                self.ratios[name] = float(ratio.flat[at])
                worst = (
                    f"{place(rows, at)} is {actual.flat[at]:.7g}, "
                    f"not {wanted.flat[at]:.7g} (allowed error {allowed.flat[at]:.2g})"
                )
        by_row[~sampled & (by_row == 0)] = np.nan
        if is_main:
            # Padding and rows with no key have no allowance, and cannot stand in for the others.
            only_empty = (sampled & ~judged).any() and not limits[judged].any()
            self.rows, self.rows_judged = len(got), 0 if only_empty else int(judged.sum())
        if wide is not None:
            self.note_wide(name, wide)
        if not sampled.any():
            self.notes.append(f"{name} was checked only for NaN and inf: it needs every row")
        if non_finite:
            self.ratios[name] = np.inf
            self.problems.append(
                f"{name} has {non_finite} NaN or inf that the reference lacks: {first_non_finite}"
            )
        if wrong_rows:
            self.problems.append(
                f"{name} is wrong in {wrong_rows} of {sampled.sum()} rows: {worst}"
            )


def chunks(n_rows: int, width: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, n_rows, step))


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
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        if rtol is None:
            binade = (wanted.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
            smallest = max(float(info.smallest_subnormal), 2.0**-126)
            allowed = limit + np.maximum(binade * float(info.eps), smallest)
        else:
            allowed = limit + rtol * np.abs(wanted)
        ratio = np.abs(actual - wanted) / allowed
        odd = ~np.isfinite(ratio)
        if odd.any():
            a, w, room = actual[odd], wanted[odd], allowed[odd]
            overflowed = (a == np.sign(w) * np.inf) & (np.abs(w) + room > float(info.max))
            fine = (a == w) | unspecified(w, room) | (overflowed & np.isfinite(room))
            fine |= (np.isposinf(limit) & np.isfinite(actual))[odd]
            ratio[odd] = np.where(fine, 0.0, np.inf)
    return ratio, allowed
