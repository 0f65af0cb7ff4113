"""Finds one head of one sequence in an array of any layout."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lab._math import cdiv

DENSE_LAYOUTS = ("BSND", "BNSD", "TND")
PAGED_LAYOUTS = ("PA_ND", "PA_BBND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")


@dataclass(frozen=True)
class Sequences:
    """Where the sequences of a batch lie. `starts` matters only for TND, `table` for pages."""

    layout: str
    lengths: np.ndarray
    padded_lengths: np.ndarray
    starts: np.ndarray
    table: np.ndarray | None = None

    def head(self, array: np.ndarray, sequence: int, head: int | slice) -> np.ndarray:
        """The real tokens of a head (or heads), tokens first. A view, unless paged."""
        length = int(self.lengths[sequence])
        if self.layout == "BSND":
            return array[sequence, :length, head]
        if self.layout == "BNSD":
            return array[sequence].swapaxes(0, 1)[:length, head]
        if self.layout == "TND":
            return array[self.starts[sequence] : self.starts[sequence] + length, head]
        assert self.table is not None
        used = self.table[sequence, : cdiv(length, page_size(array, self.layout))]
        freed = (used < 0) | (used >= len(array))  # such as a page that a window has passed
        used = np.where(freed, 0, used)
        if self.layout in ("PA_ND", "PA_BBND"):
            pages = array[used, :, head]
        elif self.layout == "PA_BNBD":
            pages = array[used, head]
        elif self.layout == "PA_NZ":
            pages = array[used, head].transpose(0, 2, 1, 3)
        else:
            pages = array[used, head].transpose(0, 1, 3, 2)
        pages[freed] = 0
        return pages.reshape(-1, head_dim(array, self.layout))[:length]


def head_count(array: np.ndarray, layout: str) -> int:
    return array.shape[2 if layout in ("BSND", "PA_ND", "PA_BBND") else 1]


def head_dim(array: np.ndarray, layout: str) -> int:
    if layout == "PA_NZ":
        return array.shape[2] * array.shape[4]
    return array.shape[3 if layout == "PA_NZ_TOKENS" else -1]


def page_size(array: np.ndarray, layout: str) -> int:
    if layout == "PA_NZ_TOKENS":
        return array.shape[2] * array.shape[4]
    return array.shape[{"PA_ND": 1, "PA_BBND": 1, "PA_BNBD": 2, "PA_NZ": 3}[layout]]


def padded_length(array: np.ndarray, layout: str) -> int:
    return array.shape[{"BSND": 1, "BNSD": 2, "TND": 0}[layout]]


def resolve_kv_layout(layout: str, k: np.ndarray, v: np.ndarray, dim: int) -> str:
    """PA_NZ has two published shapes; where both fit, it is the shipped one."""
    if layout == "PA_NZ" and not (head_dim(k, layout) == dim and k.shape[3] == v.shape[3]):
        return "PA_NZ_TOKENS"
    return layout


def locate(
    side: str,
    array: np.ndarray,
    layout: str,
    cu_seqlens: ArrayLike | None,
    seqused: ArrayLike | None,
    table: ArrayLike | None = None,
) -> Sequences:
    """Describes the `side` ("q" or "kv") of a call, refusing lengths that do not fit."""
    allowed = DENSE_LAYOUTS + (PAGED_LAYOUTS if side == "kv" else ())
    if layout not in allowed:
        raise ValueError(f"the layout of {side} is {layout!r}; use one of {', '.join(allowed)}")
    starts, pages = np.zeros(0, np.int64), None
    if layout in PAGED_LAYOUTS:
        if table is None or seqused is None:
            raise ValueError(f"layout_kv={layout!r} needs block_table and seqused_kv")
        pages = np.asarray(table)
        room = np.full(len(pages), pages.shape[1] * page_size(array, layout))
    elif layout == "TND":
        if cu_seqlens is None:
            raise ValueError(f"layout TND needs cu_seqlens_{side}")
        starts = np.asarray(cu_seqlens, np.int64)
        room = np.diff(starts)
        if starts[0] < 0 or (room < 0).any() or starts[-1] > len(array):
            raise ValueError(f"cu_seqlens_{side}={starts} must rise from 0 to at most {len(array)}")
    else:
        room = np.full(len(array), padded_length(array, layout))
    lengths = room if seqused is None else np.asarray(seqused, np.int64)
    if lengths.shape != room.shape or (lengths < 0).any() or (lengths > room).any():
        raise ValueError(f"seqused_{side}={lengths} must lie between 0 and {room}")
    return Sequences(layout, lengths, room, starts, pages)
