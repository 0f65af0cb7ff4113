"""What a judge says of a run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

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
    flat_rule: bool | None = None  # under a flat 1e-3, if the op says; it decides nothing
    undecided: str | None = None  # why the case's rule cannot say whether these outputs are right
    resolution: float | None = None  # a whole result that is off by this share is sure to fail
    # Of a stored run: those of the call that the verdict is about
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def unjudged(self) -> str | None:
        """Why this is no pass even if there is no problem."""
        if self.rows and not self.rows_judged:
            return "no row could be judged: the reference's are NaN, or allow any plausible value"
        return self.undecided

    def has_shape(self, name: str, got: np.ndarray, expected: np.ndarray) -> bool:
        if got.shape != expected.shape:
            self.problems.append(f"{name} has shape {got.shape}, not {expected.shape}")
        return got.shape == expected.shape


def chunks(n_rows: int, width: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, n_rows, step))
