"""The sizes of an attention call, and the scores that its masks leave."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lab.ops.attention import reference as attention_op
from lab.ops.attention.reference import layouts


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The sizes of an attention call, whatever its layouts."""

    layout: str
    layout_kv: str
    q_lengths: np.ndarray
    kv_lengths: np.ndarray
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Geometry":
        """From the arguments of `flash_attention`, by name."""
        q, k, v = given["q"], given["k"], given["v"]
        layout = (given.get("layout") or "BSND").upper()
        kv = layouts.resolve_kv_layout(
            (given.get("layout_kv") or layout).upper(), k, v, q.shape[-1]
        )
        queries = layouts.locate("q", q, layout, given.get("cu_seqlens_q"), given.get("seqused_q"))
        keys = layouts.locate(
            "kv", k, kv, *map(given.get, ("cu_seqlens_kv", "seqused_kv", "block_table"))
        )
        heads = layouts.head_count(q, layout), layouts.head_count(k, kv)
        dims = q.shape[-1], layouts.head_dim(v, kv)
        return cls(layout, kv, queries.lengths, keys.lengths, *heads, *dims, given)

    @property
    def batch(self) -> int:
        return len(self.q_lengths)

    @property
    def extent_q(self) -> int:
        return layouts.padded_length(self.arguments["q"], self.layout)

    @property
    def extent_kv(self) -> int:
        """Of an unpaged k."""
        return layouts.padded_length(self.arguments["k"], self.layout_kv)

    def key_ranges(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys [first, end) of each real query, before any dense mask."""
        given = self.arguments
        q_length, kv_length = int(self.q_lengths[sequence]), int(self.kv_lengths[sequence])
        offset = kv_length - q_length
        if given.get("q_offset") is not None:
            offset = attention_op.of_sequence(given["q_offset"], sequence)
        prefix = attention_op.of_sequence(given.get("prefix"), sequence)
        return attention_op.key_ranges(
            np.arange(q_length) + offset,
            kv_length,
            given.get("causal", False),
            given.get("window"),
            prefix,
        )

    def visible(self) -> tuple[int, int]:
        """The (query, key) pairs of one head, and the keys that some query sees."""
        pairs = keys = 0
        for sequence in range(self.batch):
            first, end = self.key_ranges(sequence)
            if (live := end > first).any():
                pairs += int((end - first)[live].sum())
                keys += int(end[live].max() - first[live].min())
        return pairs, keys
