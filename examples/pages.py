"""The host's side of a paged cache: which pages each sequence holds, and where new tokens go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Step(NamedTuple):
    """New tokens lie end to end, as in the `TND` layout. All of these are traced."""

    positions: Any  # of each token, in its own sequence
    block_table: Any
    cu_seqlens_q: Any
    seqused_kv: Any  # with the new tokens


class Pages:
    """Sequences that grow together. Each takes a page from a shared pool when it needs one."""

    def __init__(self, longest: Sequence[int], size: int) -> None:
        """`longest` bounds each sequence's length."""
        self._longest, self.size = np.array(longest), size
        most = -(-self._longest // size)
        self.count = int(most.sum())
        self._table = np.full((len(most), most.max()), -1, np.int32)
        self._lengths = np.zeros(len(most), np.int32)

    def append(self, counts: Sequence[int]) -> Step:
        """Makes room for so many more tokens in each sequence."""
        if len(counts) != len(self._lengths) or min(counts) < 1:
            raise ValueError(f"each of the {len(self._lengths)} sequences needs a new token")
        lengths = self._lengths + np.array(counts, np.int32)
        if (lengths > self._longest).any():
            raise ValueError(f"lengths of {lengths} would pass the batch's bounds, {self._longest}")
        held = self._table >= 0
        new = ~held & (np.arange(held.shape[1]) * self.size < lengths[:, None])
        self._table[new] = held.sum() + np.arange(new.sum())
        self._lengths, bounds = lengths, np.cumsum([0, *counts], dtype=np.int32)
        positions = np.arange(bounds[-1], dtype=np.int32) + np.repeat(lengths - bounds[1:], counts)
        return Step(positions, self._table.copy(), bounds, lengths)
