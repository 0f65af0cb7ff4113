"""Where the real tokens of a batch lie in a tensor of any layout, and how to move them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch

PADDED_LAYOUTS = ("BSND", "BNSD")
PAGED_LAYOUTS = ("PA_ND", "PA_BBND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")


def token_major(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """(sequences or pages, tokens, heads, dim); TND is one sequence. Only NZ pages are copied."""
    rank = 3 if layout == "TND" else 5 if layout.startswith("PA_NZ") else 4
    if tensor.ndim != rank:
        raise ValueError(f"layout {layout} needs {rank} axes, not shape {tuple(tensor.shape)}")
    if layout == "TND":
        return tensor[None]
    if layout in ("BNSD", "PA_BNBD"):
        return tensor.transpose(1, 2)
    if layout == "PA_NZ":
        return tensor.permute(0, 3, 1, 2, 4).flatten(3)
    if layout == "PA_NZ_TOKENS":
        return tensor.permute(0, 2, 4, 1, 3).flatten(1, 2)
    return tensor


def in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """The inverse of `token_major`, for the unpaged layouts."""
    return tensor[0] if layout == "TND" else tensor.transpose(1, 2) if layout == "BNSD" else tensor


class Sequences:
    """One side ("q" or "kv") of an attention call. Its methods take token-major tensors."""

    def __init__(
        self,
        side: str,
        tensor: torch.Tensor,
        layout: str,
        cu_seqlens: Any = None,
        seqused: Any = None,
        block_table: Any = None,
    ) -> None:
        allowed = (*PADDED_LAYOUTS, "TND", *(PAGED_LAYOUTS if side == "kv" else ()))
        if layout not in allowed:
            raise ValueError(f"the layout of {side} is {layout!r}; use one of {', '.join(allowed)}")
        self.layout, self.device = layout, tensor.device
        self.paged = layout in PAGED_LAYOUTS
        # `page_size` is the padded length for the unpaged layouts.
        self.pages, self.page_size, self.heads, _ = token_major(tensor, layout).shape
        if self.paged:
            if block_table is None or seqused is None:
                raise ValueError(f"layout_kv={layout!r} needs block_table and seqused_kv")
            self.table = np.asarray(block_table, np.int64)
            self.starts = np.zeros(len(self.table), np.int64)
            room = np.full(len(self.table), self.table.shape[1] * self.page_size)
        elif layout == "TND":
            if cu_seqlens is None:
                raise ValueError(f"layout TND needs cu_seqlens_{side}")
            bounds = np.asarray(cu_seqlens, np.int64)
            self.starts, room = bounds[:-1], np.diff(bounds)
            self.table = np.zeros((len(room), 1), np.int64)
            if bounds[0] < 0 or (room < 0).any() or bounds[-1] > self.page_size:
                raise ValueError(
                    f"cu_seqlens_{side}={bounds} must rise from 0 to at most {self.page_size}"
                )
        else:
            self.table = np.arange(self.pages)[:, None]
            self.starts, room = np.zeros(self.pages, np.int64), np.full(self.pages, self.page_size)
        self.lengths = room if seqused is None else np.asarray(seqused, np.int64)
        if self.lengths.shape != room.shape or ((self.lengths < 0) | (self.lengths > room)).any():
            raise ValueError(f"seqused_{side}={self.lengths} must lie between 0 and {room}")
        self.totals = np.concatenate([[0], np.cumsum(self.lengths)])  # cu_seqlens once packed
        # Every stored token is real, and they lie in order.
        self.gapless = not self.paged and self.totals[-1] == self.pages * self.page_size

    @cached_property
    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The page and the slot of each real token."""
        sequence = np.repeat(np.arange(len(self.lengths)), self.lengths)
        position = np.arange(len(sequence)) - self.totals[sequence] + self.starts[sequence]
        column, slot = np.divmod(position, max(self.page_size, 1))
        page = self.table[sequence, column]
        if ((page < 0) | (page >= self.pages)).any():
            raise ValueError(f"block_table names a page outside 0..{self.pages - 1}")
        return torch.from_numpy(page).to(self.device), torch.from_numpy(slot).to(self.device)

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The real tokens alone, one sequence after another: (tokens, heads, dim)."""
        return tensor.flatten(0, 1) if self.gapless else tensor[self._places]

    def batched(self, tensor: torch.Tensor) -> torch.Tensor:
        """The real tokens of equally long sequences: (batch, tokens, heads, dim)."""
        if self.gapless and self.layout != "TND":
            return tensor
        return self.packed(tensor).unflatten(0, (len(self.lengths), int(self.lengths[0])))

    def restored(self, tokens: torch.Tensor, fill: float = 0.0) -> torch.Tensor:
        """The inverse of `packed` and of `batched`, with `fill` in the padding."""
        shape = (self.pages, self.page_size, *tokens.shape[-2:])
        if self.gapless:
            return tokens.reshape(shape)
        tensor = tokens.new_full(shape, fill)
        tensor[self._places] = tokens.flatten(0, -3)
        return tensor
