"""What is known about one program after compiling it."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Loop:
    op: str  # the HLO op that it is in
    first_bundle: int
    bundles: int
    depth: int  # how many loops surround it
    iterations: int  # in the whole run of that op
    cycles: int  # of all of them, inner loops included
    cycles_per_iteration: int  # the median
    length_known: bool  # false when it depends on the inputs, so that `iterations` is assumed


@dataclasses.dataclass(frozen=True)
class Row:
    """Counts are static: an instruction in a loop counts once. `cycles` follows the loops."""

    name: str
    chip: str
    status: str = "ok"  # or "failed", with a reason and no counts
    reason: str | None = None
    cycles: int | None = None  # estimated, and only for v4
    bundles: int | None = None
    xlu_ops: int | None = None
    spills: int | None = None
    fills: int | None = None
    vmem_bytes: int | None = None
    dmas: int | None = None
    hlo_ops: int | None = None
    # Unit -> the share of its slots that the compiler filled.
    units: dict[str, float] = dataclasses.field(default_factory=dict)
    # MXU, XLU, EUP -> the share of `cycles` for which they are held.
    busy: dict[str, float] = dataclasses.field(default_factory=dict)
    # Cause -> cycles, largest first. With "issue" and "timing wrapper" they add up to `cycles`.
    stalls: dict[str, int] = dataclasses.field(default_factory=dict)
    loops: list[Loop] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # what `cycles` leaves out

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
