"""An op's one list of faults gives both what a pass is blind to and the cause of a mismatch.

Each fault is planted in the op's reference. docs/contribute/extending.md shows how to write one.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lab.output import cell
from lab.verdicts.findings import Cause, Explanation
from npu_runner.core.signature import Arguments

# A fit must divide the worst error by this, or an error near the allowance could fit by luck.
IMPROVEMENT = 2.0
# What the reference raises for a fault that makes no sense in this case, such as a page too far.
INAPPLICABLE = (ValueError, IndexError)
TOO_LARGE_FOR_PAIRS = "more mistakes are tried on a smaller case; shrink it first"


@dataclass(frozen=True, eq=False)
class Fault:
    """One way to get an op wrong. `name`, `what` and `fix` are its `Cause`."""

    name: str = ""  # without one, `explain` does not try it
    what: str = ""
    fix: str = ""
    # The reference's arguments that differ. A function of the arguments puts off a costly copy.
    changes: Arguments | Callable[[Any], Arguments] = field(default_factory=dict)
    blind_to: str = ""  # what a pass calls it; without one, it is not tried on a pass

    @property
    def cause(self) -> Cause:
        return Cause(self.name, self.what, self.fix)

    def changed(self, arguments: Any) -> Arguments:
        return self.changes(arguments) if callable(self.changes) else self.changes


# An op's list: the reference's arguments -> the faults that could change that call
type Faults = Callable[[Arguments], Iterable[Fault]]


def planted(faults: Sequence[Fault], arguments: Arguments) -> Arguments:
    """The reference's arguments with all these faults in them."""
    for fault in faults:
        arguments = {**arguments, **fault.changed(arguments)}
    return arguments


@np.errstate(all="ignore")
def blind_to(
    faults: Iterable[Fault], arguments: Arguments, shows: Callable[[Arguments], bool]
) -> list[str]:
    """The faults that could pass. `shows` says whether faulty arguments are sure to fail.

    Faults that share a `blind_to` are forms of one, which is listed if any form could pass.
    """
    blind: list[str] = []
    for fault in faults:
        is_open = fault.blind_to and fault.blind_to not in blind
        if is_open and not shows(planted([fault], arguments)):
            blind.append(fault.blind_to)
    return blind


@np.errstate(all="ignore")
def explain(
    faults: Iterable[Fault],
    arguments: Arguments,
    errors: Callable[[Arguments], Mapping[str, float]],
    found: Explanation,
    pairs: bool = False,
) -> None:
    """Adds to `found` the fault, or else with `pairs` the two, under which the backend is right.

    `errors` gives each of its outputs' worst error under some arguments, over the allowance.
    Of two faults that fit equally, the earlier is the cause.
    """
    before = errors(arguments)
    if not (wrong := [name for name, error in before.items() if error > 1]):
        return
    named, worst = [fault for fault in faults if fault.name], max(before.values())
    for count in (1, 2) if pairs else (1,):
        fits = []
        for chosen in itertools.combinations(named, count):
            found.tried += 1
            with contextlib.suppress(*INAPPLICABLE):
                left = max(errors(planted(chosen, arguments)).values())
                if left <= min(1.0, worst / IMPROVEMENT):
                    fits.append((left, [fault.cause for fault in chosen]))
        if fits:
            left, causes = min(fits, key=lambda fit: round(fit[0], 1))
            found.causes += causes
            found.add_alternatives(cause for _, each in fits for cause in each)
            found.evidence.append(evidence(f"rows of {', '.join(wrong)}", worst, left))
            return
    found.unexplained += wrong


def evidence(rows: str, before: float, after: float) -> str:
    was = f"{cell(before)} times" if before < np.inf else "infinitely above"
    return (
        f"with that supposed, all {rows} agree: the worst error is {after:.2f} of the allowance, "
        f"and was {was} it"
    )
