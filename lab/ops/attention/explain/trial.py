"""A call and the outputs that are said to be its result, and how far each row is from right."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lab.ops.attention import reference, sizing
from lab.ops.attention.verdict import judge
from lab.ops.op import Arguments, Tensors
from lab.verdicts.findings import Cause
from npu_runner.ops.attention import ATTENTION
from npu_runner.ops.attention.call import AttentionCall

SPOT_ROWS = 8
# The options that `Trial.excerpt` and the hypotheses take account of.
KNOWN_OPTIONS = (
    *("causal", "window", "prefix", "q_offset", "mask", "seqused_q", "seqused_kv"),
    *("scale", "softcap", "sinks", "bias", "alibi_slopes", "segment_ids", "segment_ids_kv"),
    *("dropout_rate", "dropout_mask", "tree_mask", "k_scale", "v_scale", "kv_scale"),
    *("q_rope", "kv", "k_rope", "k_rope_scale"),
)


def unknown_options(arguments: Arguments) -> list[str]:
    known = (*KNOWN_OPTIONS, *ATTENTION.names("input", "cotangent", "layout"))
    return [name for name in ATTENTION.in_use(arguments) if name not in known]


class Spot(NamedTuple):
    """A few rows of one head, on which a hypothesis is tried before it is on the whole case."""

    sequence: int
    head: int
    rows: slice


@dataclasses.dataclass(eq=False)
class Trial:
    """`causes` are the hypotheses that turned the stored call and outputs into these."""

    call: AttentionCall
    outputs: Tensors
    sample_rows: int | None = None
    causes: tuple[Cause, ...] = ()

    @classmethod
    def of(cls, arguments: Arguments, outputs: Tensors, expected: Tensors) -> "Trial":
        """`expected` is what `lab.expected` gives for these arguments."""
        sampled = int(expected["sampled"][0]) if "sampled" in expected else None
        trial = cls(AttentionCall({}).but(**arguments), outputs, sampled)
        trial.expected = dict(expected)
        return trial

    def suppose(
        self, cause: Cause, outputs: Tensors | None = None, /, **changes: object
    ) -> "Trial":
        """The trial with `changes` made to the call, and `outputs` in place of the backend's."""
        trial = Trial(
            self.call.but(**changes) if changes else self.call,
            {**self.outputs, **(outputs or {})},
            self.sample_rows,
            (*self.causes, cause),
        )
        if not changes and "expected" in vars(self):
            trial.expected = self.expected
        return trial

    @cached_property
    def expected(self) -> dict[str, np.ndarray]:
        arguments = dict(self.call.arguments)
        if self.outputs.keys() <= {"out", "lse"}:
            arguments |= {"dout": None, "dlse": None}
        return sizing.expect(arguments, self.sample_rows, survey=False)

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
        everything = slice(None)
        return [self.call.rows(name, per_row, b, everything) for b in range(self.call.batch)]

    def real_rows(self, name: str) -> np.ndarray:
        """Which rows of `name` are not padding."""
        flags = np.zeros(self.ratios[name].shape, bool)
        for view in self.by_head(name, flags):
            view[:] = True
        return flags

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

    def excerpt(self, spot: Spot) -> AttentionCall:
        """A call of one head whose result is this call's at the spot."""
        call, (sequence, head, rows) = self.call, spot
        q, visible = call.rows("q", call["q"], sequence, head)[rows], call.visible(*spot)
        k, v = (call.real_rows(name, sequence, head // call.group) for name in "kv")
        if "k_rope" in call:
            q = np.hstack([q, call.rows("q", call["q_rope"], sequence, head)[rows].astype(q.dtype)])
            k = np.hstack([k, call.real_rows("k_rope", sequence, 0)])
        k[~visible.any(0)] = v[~visible.any(0)] = 0.0
        return AttentionCall({}).but(
            q=q[None, :, None],
            k=k[None, :, None],
            v=v[None, :, None],
            # A scale of 1 keeps the allowance for scaling an 8-bit cache.
            **{name: 1.0 for name in ("k_scale", "v_scale") if name in call},
            mask=visible,
            bias=call.added(*spot) if call.adds_to_scores else None,
            dropout_rate=call["dropout_rate"],
            dropout_mask=call.per_score("dropout_mask", *spot) if call["dropout_rate"] else None,
            scale=call.scale,
            softcap=call["softcap"],
            sinks=call["sinks"][head : head + 1] if "sinks" in call else None,
        )

    def at(self, spot: Spot, name: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The backend's rows at a spot, shaped like the reference's, and the reference there."""
        expected = reference.attention(**self.excerpt(spot).arguments)
        got = self.call.rows(name, self.outputs[name], spot.sequence, spot.head)[spot.rows]
        return got.astype(np.float64).reshape(expected[name].shape), expected

    def fits_at(self, spots: list[Spot], name: str) -> bool:
        """Rows with no key say nothing here, since backends fill them in many ways."""
        if self.call.heads % self.call.kv_heads:
            return False
        judged = 0
        for sequence, head, rows in spots:
            # A hypothesis may read the same tensors as fewer rows or heads.
            length = int(self.call.queries.lengths[sequence % self.call.batch])
            rows = rows if rows.start < length else slice(max(length - SPOT_ROWS, 0), length)
            spot = Spot(sequence % self.call.batch, head % self.call.heads, rows)
            has_keys = self.call.visible(*spot).any(axis=1)
            if not has_keys.any():
                continue
            got, expected = self.at(spot, name)
            ratios = judge({name: got}, expected, self.call["q"].dtype).row_ratios[name].ravel()
            has_keys &= np.isfinite(got).reshape(len(ratios), -1).all(axis=1)
            if (ratios[has_keys] > 1).any() or np.isnan(expected[name]).any():
                return False
            judged += int(has_keys.sum())
        return judged > 0
