"""A call and the outputs that are said to be its result, and how far each row is from right."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lab.ops.attention import sizing
from lab.ops.attention.faults.fault import Fault
from lab.ops.attention.reference import nonfinite
from lab.ops.attention.reference.arithmetic import Arrays
from lab.ops.attention.reference.head import Head, solve
from lab.ops.attention.reference.problem import Problem
from lab.ops.attention.verdict import judge
from lab.verdicts.findings import Cause, Tensors, loosened
from lab.verdicts.judges import Call
from npu_runner.ops.attention.call import AttentionCall

SPOT_ROWS = 8


class Spot(NamedTuple):
    """A few rows of one head, on which a fault is tried before it is on the whole case."""

    sequence: int
    head: int
    rows: slice


@dataclasses.dataclass(eq=False)
class Trial:
    """`causes` are the faults that turned the stored call and outputs into these."""

    call: AttentionCall
    outputs: Tensors
    sample_rows: int | None = None
    causes: tuple[Cause, ...] = ()
    plants: tuple[Callable[[Head], Head], ...] = ()
    slack: float = 1.0  # on each allowance, for a module that rounds more than a kernel does

    @classmethod
    def of(cls, outputs: Tensors, stored: Call) -> "Trial":
        expected = stored.expected
        sampled = int(expected["sampled"][0]) if "sampled" in expected else None
        trial = cls(AttentionCall({}).but(**stored.arguments), outputs, sampled)
        trial.expected, trial.slack = dict(expected), float(expected.get("slack", 1))
        return trial

    def with_fault(self, fault: Fault) -> "Trial":
        return Trial(
            self.call.but(**fault.changed(self.call)),
            fault.arrange(dict(self.outputs)),
            self.sample_rows,
            (*self.causes, fault.cause),
            (*self.plants, *filter(None, [fault.plant])),
            self.slack,
        )

    def suppose(self, cause: Cause, outputs: Tensors) -> "Trial":
        """The trial with these `outputs` in place of the backend's."""
        changed = {**self.outputs, **outputs}
        trial = dataclasses.replace(self, outputs=changed, causes=(*self.causes, cause))
        trial.expected = self.expected
        return trial

    def _planted(self, head: Head) -> Head:
        for plant in self.plants:
            head = plant(head)
        return head

    @cached_property
    def expected(self) -> dict[str, np.ndarray]:
        arguments = dict(self.call.arguments)
        if self.outputs.keys() <= {"out", "lse"}:
            arguments |= {"dout": None, "dlse": None}
        return loosened(sizing.expect(arguments, self.sample_rows, self._planted), self.slack)

    @cached_property
    def ratios(self) -> dict[str, np.ndarray]:
        """Each row's worst error over its allowance: above 1 fails, and NaN was not sampled."""
        return judge(self.outputs, self.expected, self.call["q"].dtype).row_ratios

    @property
    def wrong(self) -> list[str]:
        return [name for name, ratios in self.ratios.items() if (ratios > 1).any()]

    def well_shaped(self, *names: str) -> list[str]:
        """Those of these outputs that the backend gave, and with the right shape."""
        given = [name for name in names if name in self.ratios]
        return [name for name in given if self.outputs[name].shape == self.expected[name].shape]

    def worst(self, name: str) -> float:
        return float(np.nanmax(self.ratios[name], initial=0.0))

    def by_head(self, name: str, per_row: np.ndarray) -> list[np.ndarray]:
        """For each sequence, a value for each real row of `name`, as (rows, heads)."""
        return [self.call.rows(name, per_row, b, slice(None)) for b in range(self.call.batch)]

    def marked(self, name: str, per_sequence: Sequence[np.ndarray | bool]) -> np.ndarray:
        """A flag for each row of `name`, from (rows, heads) flags for each sequence."""
        flags = np.zeros(self.ratios[name].shape, bool)
        for view, values in zip(self.by_head(name, flags), per_sequence, strict=True):
            view[:] = values
        return flags

    def real_rows(self, name: str) -> np.ndarray:
        """Which rows of `name` are not padding."""
        return self.marked(name, [True] * self.call.batch)

    def spots(self, name: str) -> list[Spot]:
        """Around the worst, a middling and the last of the wrong rows that hold real numbers."""
        got = self.outputs[name]
        telling = np.isfinite(got)
        if name != "lse":
            telling = telling.all(axis=-1) & ((got != 0).any(axis=-1) | (name != "out"))
        ratios = self.by_head(name, np.where(telling, self.ratios[name], 0.0))
        places = np.concatenate(
            [np.insert(np.argwhere(each > 1), 0, b, axis=1) for b, each in enumerate(ratios)]
        )
        if not len(places):
            return []
        worst = int(np.concatenate([each[each > 1] for each in ratios]).argmax())
        chosen = places[list(dict.fromkeys([worst, len(places) // 2, len(places) - 1]))].tolist()
        return [Spot(b, head, slice(row, row + SPOT_ROWS)) for b, row, head in chosen]

    @cached_property
    def problem(self) -> Problem:
        return Problem.of(**self.call.arguments)

    def head(self, sequence: int, heads: slice, rows: slice = slice(None)) -> Head:
        chosen = np.arange(self.call.queries.lengths[sequence])[rows]
        return self._planted(self.problem.head(sequence, heads, chosen))

    def forward_at(self, spot: Spot) -> Head:
        head = self.head(spot.sequence, slice(spot.head, spot.head + 1), spot.rows)
        return head.forward_of(np.arange(len(head.rows.q)))

    def at(self, spot: Spot, name: str) -> tuple[np.ndarray, Arrays]:
        """The backend's rows at a spot, shaped like the reference's, and the reference there."""
        expected = loosened(nonfinite.solve(self.forward_at(spot), solve), self.slack)
        got = self.call.rows(name, self.outputs[name], spot.sequence, spot.head)[spot.rows]
        return got.astype(np.float64).reshape(expected[name].shape), expected

    def fits_at(self, spots: list[Spot], name: str) -> bool:
        """Rows with no key say nothing here, since backends fill them in many ways."""
        judged = 0
        for sequence, head, rows in spots:
            # A fault may read the same tensors as fewer rows or heads.
            sequence, head = sequence % self.call.batch, head % self.call.heads
            length = int(self.call.queries.lengths[sequence])
            rows = rows if rows.start < length else slice(max(length - SPOT_ROWS, 0), length)
            got, expected = self.at(Spot(sequence, head, rows), name)
            if not (has_keys := expected["allowance.out"] != 0).any():  # only those have no error
                continue
            ratios = judge({name: got}, expected, self.call["q"].dtype).row_ratios[name]
            has_keys &= np.isfinite(got).reshape(len(ratios), -1).all(axis=1)
            if (ratios[has_keys] > 1).any() or np.isnan(expected[name]).any():
                return False
            judged += int(has_keys.sum())
        return judged > 0
