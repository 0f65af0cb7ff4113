"""An attention call as a value: its geometry, and copies of it with arguments changed."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lab.ops.attention.reference import layouts
from lab.ops.attention.reference.layouts import Sequences


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """`arguments` are those of `lab.reference.attention`. One that is absent reads as None."""

    arguments: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def __contains__(self, name: str) -> bool:
        return self[name] is not None

    def but(self, **changes: Any) -> "Call":
        merged = {**self.arguments, **changes}
        return Call({name: value for name, value in merged.items() if value is not None})

    @property
    def layout(self) -> str:
        return str(self["layout"] or "BSND").upper()

    @property
    def layout_out(self) -> str:
        return str(self["layout_out"] or self.layout).upper()

    @property
    def layout_kv(self) -> str:
        named = str(self["layout_kv"] or self.layout).upper()
        return layouts.resolve_kv_layout(named, self["k"], self["v"], self.head_dim)

    @cached_property
    def queries(self) -> Sequences:
        return layouts.locate("q", self["q"], self.layout, self["cu_seqlens_q"], self["seqused_q"])

    @cached_property
    def keys(self) -> Sequences:
        lengths = self["cu_seqlens_kv"], self["seqused_kv"]
        return layouts.locate("kv", self["k"], self.layout_kv, *lengths, self["block_table"])

    @property
    def batch(self) -> int:
        return len(self.queries.lengths)

    @property
    def heads(self) -> int:
        return layouts.head_count(self["q"], self.layout)

    @property
    def kv_heads(self) -> int:
        return layouts.head_count(self["k"], self.layout_kv)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def head_dim(self) -> int:
        return int(self["q"].shape[-1])

    @property
    def scale(self) -> float:
        return float(self["scale"] if "scale" in self else self.head_dim**-0.5)

    @property
    def window(self) -> tuple[int | None, int | None]:
        left, right = self["window"] or (None, None)
        return left, right

    @property
    def is_banded(self) -> bool:
        """Whether what a query sees depends on where it sits among the keys."""
        return bool(self["causal"]) or self.window != (None, None)

    @property
    def page_size(self) -> int:
        """0 unless paged."""
        return layouts.page_size(self["k"], self.layout_kv) if "block_table" in self else 0

    @property
    def offsets(self) -> np.ndarray:
        """The key at which each sequence's first query sits."""
        if "q_offset" in self:
            return self.per_sequence("q_offset")
        return self.keys.lengths - self.queries.lengths

    def per_sequence(self, name: str) -> np.ndarray:
        return np.broadcast_to(np.asarray(self.arguments.get(name, 0), np.int64), self.batch)

    def room(self, side: str) -> np.ndarray:
        """The tokens that each sequence has room for on `side`, "q" or "kv"."""
        whole = self.but(seqused_q=None, seqused_kv=self["seqused_kv"] if self.page_size else None)
        if side == "kv" and self.page_size:
            return np.full(self.batch, self["block_table"].shape[1] * self.page_size)
        return (whole.queries if side == "q" else whole.keys).lengths

    @property
    def mask(self) -> np.ndarray:
        """The dense mask with its four axes, any of which may be 1."""
        mask = np.asarray(self["mask"])
        return mask.reshape((1,) * (4 - mask.ndim) + mask.shape)

    def head_axis(self, name: str) -> int:
        """The axis of an input or output that counts heads."""
        if name in ("sinks", "dsinks"):
            return 0
        if name in ("lse", "dlse"):
            return 0 if self.layout == "TND" else 1
        if name == "mask":
            return 1
        return 2 if self.place(name).layout in ("BSND", "PA_ND", "PA_BBND") else 1

    def place(self, name: str) -> Sequences:
        """Where the sequences lie in an input or output."""
        if name in ("k", "v", "dk", "dv"):
            return self.keys
        if name in ("lse", "dlse"):
            return dataclasses.replace(self.queries, layout=self.layout.replace("BSND", "BNSD"))
        layout = self.layout_out if name in ("out", "dout") else self.layout
        return dataclasses.replace(self.queries, layout=layout)

    def rows(self, name: str, array: np.ndarray, sequence: int, head: int | slice) -> np.ndarray:
        """A head's real rows of the tensor `name`, or of an array with one value for each row."""
        if name in ("lse", "dlse") and self.layout == "TND":
            array = array.T
        return self.place(name).head(array, sequence, head)

    def key_range(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """The first key of each row and the end of its keys, a dense mask apart."""
        count, (left, right) = int(self.keys.lengths[sequence]), self.window
        sits = np.arange(self.queries.lengths[sequence]) + self.offsets[sequence]
        first = np.zeros_like(sits) if left is None else sits - left
        end = np.full_like(sits, count) if right is None else sits + right + 1
        if self["causal"]:
            end = np.minimum(end, np.maximum(sits + 1, self.per_sequence("prefix")[sequence]))
        return first.clip(0, count), end.clip(0, count)

    def visible(self, sequence: int, head: int, rows: slice) -> np.ndarray:
        """Which keys each of these rows sees."""
        first, end = self.key_range(sequence)
        key = np.arange(self.keys.lengths[sequence])
        visible = (key >= first[rows, None]) & (key < end[rows, None])
        if "mask" in self:
            full = (self.batch, self.heads, int(self.room("q")[0]), int(self.room("kv")[0]))
            visible &= np.broadcast_to(self.mask, full)[sequence, head, : len(first)][
                rows, : len(key)
            ]
        return visible

    def excerpt(self, sequence: int, head: int, rows: slice) -> "Call":
        """A call of one head whose result is these rows of this call's."""
        q = self.rows("q", self["q"], sequence, head)[rows]
        k, v = (self.rows(name, self[name], sequence, head // self.group) for name in "kv")
        return Call({}).but(
            q=q[None, :, None],
            k=k[None, :, None],
            v=v[None, :, None],
            mask=self.visible(sequence, head, rows),
            scale=self.scale,
            softcap=self["softcap"],
            sinks=self["sinks"][head : head + 1] if "sinks" in self else None,
        )
