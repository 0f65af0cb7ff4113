"""What is known about one program after compiling it."""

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
    """Counts are static: an instruction in a loop counts once. Times follow the loops."""

    name: str
    chip: str
    status: str = "ok"  # or "floor", with no estimate; or "failed", with a reason and no counts
    reason: str | None = None
    microseconds: float | None = None  # estimated, for the whole call
    bound: str | None = None  # the largest of `utilization`; of a floor, memory or MXU
    floor_microseconds: float | None = None  # `flops` or `bytes` at the chip's peak rate
    flops: int | None = None
    bytes: int | None = None
    # The model's "median" and "worst" error over "calls" measured on this chip; None if unchecked.
    error: dict[str, float] | None = None
    cycles: int | None = None  # estimated, on the first core and with no waits for HBM
    bundles: int | None = None
    xlu_ops: int | None = None
    spills: int | None = None
    fills: int | None = None
    vmem_bytes: int | None = None
    dmas: int | None = None
    hlo_ops: int | None = None
    # Memory, MXU, vector unit, spills -> the share of `microseconds` that each would need alone.
    utilization: dict[str, float] = dataclasses.field(default_factory=dict)
    op_microseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # by HLO op
    # Unit -> the share of its slots that the compiler filled.
    units: dict[str, float] = dataclasses.field(default_factory=dict)
    # MXU, XLU, EUP -> the share of `cycles` for which they are held. Only on v4.
    busy: dict[str, float] = dataclasses.field(default_factory=dict)
    # Cause -> cycles, largest first. With "issue" and "timing wrapper" they add up to `cycles`.
    stalls: dict[str, int] = dataclasses.field(default_factory=dict)
    loops: list[Loop] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # what the estimate assumes

    @property
    def ok(self) -> bool:
        return self.status != "failed"

    @property
    def error_text(self) -> str | None:
        text = (
            "median error {median:.1%}, worst {worst:.1%}, over {calls} calls measured on this chip"
        )
        return text.format(**self.error) if self.error else None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
