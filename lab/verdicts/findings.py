"""What an op reports about a mismatch: its causes, and where the errors lie."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

type Tensors = Mapping[str, np.ndarray]
# What a backend promises of the indices that it chooses: that equal scores go to the lower index,
# only that they are sorted by score, or nothing.
type Order = Literal["exact", "sorted", "any"]

MAX_RANGES = 6


class ErrorMap(NamedTuple):
    tensor: str
    ratios: np.ndarray  # (lines, columns): error over allowance; NaN where not sampled
    down: str  # what a line is
    across: str  # what a column is
    starts: Sequence[int] = (0,)  # the column at which each sequence starts


@dataclass(frozen=True)
class Cause:
    name: str  # stable, for scripts
    what: str  # what the backend did
    fix: str  # the argument or the step to change
    exact: bool = True  # False: it matches the errors in size, but does not reproduce them


@dataclass
class Explanation:
    problems: list[str] = field(default_factory=list)  # the verdict's; none if the backend agrees
    causes: list[Cause] = field(default_factory=list)  # all of them together
    evidence: list[str] = field(default_factory=list)
    alternatives: list[Cause] = field(default_factory=list)  # these fit just as well
    unexplained: list[str] = field(default_factory=list)  # the tensors that are still wrong
    where: list[str] = field(default_factory=list)
    tried: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        if not self.problems:
            return "agrees"
        if not self.causes:
            return "nothing fits"
        if self.unexplained:
            return "partly explained"
        return "explained" if all(cause.exact for cause in self.causes) else "likely"

    def add_alternatives(self, causes: Iterable[Cause]) -> None:
        for cause in causes:
            if all(cause.what != other.what for other in (*self.causes, *self.alternatives)):
                self.alternatives.append(cause)

    def lines(self) -> list[tuple[str, str]]:
        """The explanation as labelled sentences."""
        lines = [("Problem", problem) for problem in self.problems]
        for cause in self.causes:
            lines += [("Cause" if cause.exact else "Likely", f"{cause.what} [{cause.name}]")]
            lines += [("Fix", cause.fix)]
        lines += [("Evidence", text) for text in self.evidence]
        for cause in self.alternatives:
            alike = "the same output comes" if cause.exact else "errors of this size also come"
            lines += [("Or", f"on this case {alike} if {cause.what} [{cause.name}]")]
        if self.problems and self.unexplained:
            what, tried = ", ".join(self.unexplained), f" ({self.tried} tried)" * bool(self.tried)
            lines += [("Unknown", f"no known mistake gives the backend's {what}{tried}")]
        return lines + [("Where", x) for x in self.where] + [("Note", x) for x in self.notes]


def loosened(expected: Tensors, slack: float) -> dict[str, np.ndarray]:
    return {name: x * slack if name.startswith("allowance.") else x for name, x in expected.items()}


def ranges(numbers: np.ndarray) -> str:
    """Such as "0-3, 7", cut short after a few runs."""
    values = np.unique(numbers)
    runs = np.split(values, np.flatnonzero(np.diff(values) > 1) + 1)
    words = [f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    if len(words) > MAX_RANGES:
        words = [*words[: MAX_RANGES - 2], "...", words[-1]]
    return ", ".join(words)


def among(kind: str, numbers: np.ndarray, count: int) -> str:
    distinct = len(np.unique(numbers))
    if distinct == count:
        return f"every {kind}"
    return f"{kind}{'s' * (distinct > 1)} {ranges(numbers)} of {count}"
