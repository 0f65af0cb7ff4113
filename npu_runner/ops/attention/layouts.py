"""Where the real tokens of a batch lie in a tensor of any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from typing import Any

    Tensor = TypeVar("Tensor", bound=Any)  # NumPy's or PyTorch's

# B sequence, S its token, T packed token, P page, L slot in a page, N head, D head dim.
# A letter that appears twice is one axis in tiles.
AXES = {
    "BSND": "BSND",
    "BNSD": "BNSD",
    "TND": "TND",
    "NTD": "NTD",  # a ragged LSE
    "PA_BBND": "PLND",
    "PA_BNBD": "PNLD",
    "PA_NZ": "PNDLD",
    "PA_NZ_TOKENS": "PNLDL",
}
QUERY_LAYOUTS = ("BSND", "BNSD", "TND")
KEY_LAYOUTS = (*QUERY_LAYOUTS, "PA_BBND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")
_LOGICAL = ("BP", "STL", "N", "D")


def logical_shape(layout: str, shape: Sequence[int]) -> tuple[int, ...]:
    """(sequences or pages, tokens, heads, head dim). TND counts as one sequence."""
    axes = AXES[layout]
    if len(shape) != len(axes):
        raise ValueError(f"layout {layout} needs {len(axes)} axes, not shape {tuple(shape)}")
    return tuple(math.prod(n for a, n in zip(axes, shape) if a in group) for group in _LOGICAL)


def resolve_kv_layout(layout: str, k: Sequence[int], v: Sequence[int], head_dim: int) -> str:
    """From k's and v's shapes. PA_NZ has two published shapes; where both fit, the shipped one."""
    layout = layout.upper().replace("PA_ND", "PA_BBND")
    if layout == "PA_NZ" and len(k) == len(v) == 5 and (k[2] * k[4], k[3]) != (head_dim, v[3]):
        return "PA_NZ_TOKENS"
    return layout


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.transpose(order) if isinstance(x, np.ndarray) else x.permute(order)  # type: ignore[return-value]


def token_order(layout: str) -> list[int]:
    """The stored axes, in the order of the logical ones."""
    return [i for group in _LOGICAL for i, axis in enumerate(AXES[layout]) if axis in group]


def by_token(x: Tensor, layout: str) -> Tensor:
    """The tensor in its `logical_shape`. A view, except of the NZ layouts."""
    shape = logical_shape(layout, x.shape)
    x = _transposed(x, token_order(layout))
    return x[None] if x.ndim == 3 else x if x.ndim == 4 else x.reshape(shape)


def in_layout(tokens: Tensor, layout: str) -> Tensor:
    """The inverse of `by_token`, as a view. Not for the NZ layouts."""
    return _transposed(tokens if len(AXES[layout]) == 4 else tokens[0], token_order(layout))


@dataclass(frozen=True)
class Sequences:
    """Where the queries, or the keys, lie. An unpaged tensor counts as pages of its full length."""

    layout: str
    pages: int
    page_size: int
    table: np.ndarray  # (B, pages of a sequence)
    starts: np.ndarray  # (B,); not 0 only in TND
    room: np.ndarray  # (B,) the tokens that each sequence could hold
    lengths: np.ndarray  # (B,)

    @classmethod
    def of(
        cls,
        side: str,
        layout: str,
        shape: Sequence[int],
        cu_seqlens: ArrayLike | None = None,
        seqused: ArrayLike | None = None,
        block_table: ArrayLike | None = None,
    ) -> Sequences:
        """The `side` ("q" or "kv") whose tensor has this shape. Refuses lengths that do not fit."""
        allowed = KEY_LAYOUTS if side == "kv" else QUERY_LAYOUTS
        if layout not in allowed:
            raise ValueError(f"the layout of {side} is {layout!r}; use one of {', '.join(allowed)}")
        pages, page_size, _, _ = logical_shape(layout, shape)
        if layout == "TND":
            if cu_seqlens is None:
                raise ValueError(f"layout TND needs cu_seqlens_{side}")
            bounds = np.asarray(cu_seqlens, np.int64)
            starts, room = bounds[:-1], np.diff(bounds)
            table = np.zeros((len(room), 1), np.int64)
            if bounds[0] < 0 or (room < 0).any() or bounds[-1] > page_size:
                raise ValueError(
                    f"cu_seqlens_{side}={bounds} must rise from 0 to at most {page_size}"
                )
        else:
            if layout in QUERY_LAYOUTS:
                block_table = np.arange(pages)[:, None]
            elif block_table is None or seqused is None:
                raise ValueError(f"layout_kv={layout!r} needs block_table and seqused_kv")
            table = np.asarray(block_table, np.int64)
            starts = np.zeros(len(table), np.int64)
            room = starts + table.shape[1] * page_size
        lengths = room if seqused is None else np.asarray(seqused, np.int64)
        if lengths.shape != room.shape or ((lengths < 0) | (lengths > room)).any():
            raise ValueError(f"seqused_{side}={lengths} must lie between 0 and {room}")
        return cls(layout, pages, page_size, table, starts, room, lengths)

    @property
    def paged(self) -> bool:
        return self.layout.startswith("PA_")

    @property
    def extent(self) -> int:
        """The padded length; in TND, that of all the sequences together."""
        return self.page_size * self.table.shape[1]

    @property
    def gapless(self) -> bool:
        """Whether every stored token is a real one, and they lie in order."""
        return not self.paged and self.lengths.sum() == self.pages * self.page_size

    @property
    def cu_seqlens(self) -> np.ndarray:
        """Of the real tokens, once they are packed."""
        return np.append(0, np.cumsum(self.lengths))

    @property
    def used_entries(self) -> np.ndarray:
        """Which entries of `table` a length reaches."""
        return np.arange(self.table.shape[1]) * self.page_size < self.lengths[:, None]

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of every real token, in order."""
        owner = np.repeat(np.arange(len(self.lengths)), self.lengths)
        position = np.arange(len(owner)) + (self.starts - self.cu_seqlens[:-1])[owner]
        column, slot = np.divmod(position, max(self.page_size, 1))
        return self.table[owner, column], slot

    def head(self, array: np.ndarray, sequence: int, head: int | slice) -> np.ndarray:
        """The real tokens of a head (or heads), tokens first. A view, unless paged.

        An unpaged array may lack the last axis, and so hold one value for each row.
        """
        start, length = self.starts[sequence], self.lengths[sequence]
        if self.paged:
            used = self.table[sequence, self.used_entries[sequence]]
            pages = by_token(array[used.clip(0, self.pages - 1)], self.layout)  # some may be freed
            return pages.reshape(-1, *pages.shape[2:])[:length, head]
        if array.ndim < len(self.layout):
            return self.head(array[..., None], sequence, head)[..., 0]
        return by_token(array, self.layout)[self.table[sequence, 0], start : start + length, head]
