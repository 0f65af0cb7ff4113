"""A stored attention case as torch tensors: its sequences, its masks and its outputs' layouts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from npu_runner.pytorch.convert import arguments_of, to_torch
from npu_runner.pytorch.sequences import Sequences, in_layout, token_major
from npu_runner.store import Case

_OPTIONAL = (
    *("scale", "causal", "window", "q_offset", "prefix", "mask", "sinks", "softcap"),
    *("layout", "layout_kv", "layout_out", "block_table", "dout", "dlse"),
    *("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv"),
    *("max_seqlen_q", "max_seqlen_kv", "return_lse", "deterministic"),
)


class AttentionCase:
    """Tensors stay in their stored layouts; `offsets` and `prefixes` have one entry a sequence."""

    def __init__(self, case: Case, inputs: Mapping[str, np.ndarray], device: Any) -> None:
        given = arguments_of(case, inputs, ("q", "k", "v"), _OPTIONAL)

        def tensor(name: str, dtype: Any = None) -> Any:
            return to_torch(given[name], device).to(dtype) if name in given else None

        self.q, self.k, self.v = tensor("q"), tensor("k"), tensor("v")
        self.dout, self.dlse = tensor("dout", self.q.dtype), tensor("dlse", torch.float32)
        self.mask, self.sinks = tensor("mask", torch.bool), tensor("sinks", torch.float32)
        if self.mask is not None:
            self.mask = self.mask[(None,) * (4 - self.mask.ndim)]
        self.scale = float(given.get("scale", self.q.shape[-1] ** -0.5))
        self.softcap = given.get("softcap")
        self.causal = bool(given.get("causal", False))
        self.left, self.right = given.get("window", (None, None))
        self.deterministic = bool(given.get("deterministic", False))

        layout = given.get("layout", "BSND").upper()
        self.layout_out = given.get("layout_out", layout).upper()
        layout_kv = _tell_nz_apart(given.get("layout_kv", layout).upper(), self.q, self.k, self.v)
        self.queries = Sequences(
            "q", self.q, layout, given.get("cu_seqlens_q"), given.get("seqused_q")
        )
        lengths_kv = (given.get(name) for name in ("cu_seqlens_kv", "seqused_kv", "block_table"))
        self.keys = Sequences("kv", self.k, layout_kv, *lengths_kv)
        self.value_dim = token_major(self.v, layout_kv).shape[-1]
        self.batch = len(self.queries.lengths)
        self._check()
        self.bottom_right = self.keys.lengths - self.queries.lengths
        self.offsets = np.broadcast_to(given.get("q_offset", self.bottom_right), self.batch)
        self.prefixes = np.broadcast_to(given.get("prefix", 0), self.batch)

    def _check(self) -> None:
        if len(self.keys.lengths) != self.batch:
            raise ValueError(f"q has {self.batch} sequences and k has {len(self.keys.lengths)}")
        if self.queries.heads % self.keys.heads:
            raise ValueError(
                f"q has {self.queries.heads} heads, not a multiple of k's {self.keys.heads}"
            )
        if not self.q.dtype == self.k.dtype == self.v.dtype:
            raise ValueError(f"q, k and v are {self.q.dtype}, {self.k.dtype} and {self.v.dtype}")
        if self.dout is not None and self.keys.paged:
            raise ValueError(f"layout_kv={self.keys.layout!r} has no gradients; use an unpaged one")

    @property
    def uniform(self) -> bool:
        """Whether all sequences have the same lengths and the same positional mask."""
        columns = (self.queries.lengths, self.keys.lengths, self.offsets, self.prefixes)
        return all(len(set(column.tolist())) == 1 for column in columns)

    def key_ranges(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and the end (exclusive) key of each real row, before the dense mask."""
        length = self.keys.lengths[sequence]
        position = np.arange(self.queries.lengths[sequence]) + self.offsets[sequence]
        first, end = np.zeros_like(position), np.full_like(position, length)
        if self.causal:
            end = np.maximum(position + 1, self.prefixes[sequence])
        if self.left is not None:
            first = position - self.left
        if self.right is not None:
            end = np.minimum(end, position + self.right + 1)
        return first.clip(0, length), end.clip(0, length)

    def visible(self, sequences: slice, rows: slice, keys: slice) -> torch.Tensor:
        """Every mask as one bool tensor of 4 axes, True = attend, for sequences that are alike."""
        device = self.q.device
        first, end = (to_torch(x[rows, None], device) for x in self.key_ranges(sequences.start))
        key = torch.arange(keys.start, keys.stop, device=device)
        visible = ((key >= first) & (key < end))[None, None]
        if self.mask is None:
            return visible
        parts = zip((sequences, slice(None), rows, keys), self.mask.shape)
        return visible & self.mask[tuple(part if n > 1 else slice(None) for part, n in parts)]

    def real_tokens(self, *, batched: bool) -> dict[str, torch.Tensor]:
        """q, k, v and any dout and dlse (with a last axis of 1), batched or packed."""
        sources = {
            "q": (self.q, self.queries.layout, self.queries),
            "k": (self.k, self.keys.layout, self.keys),
            "v": (self.v, self.keys.layout, self.keys),
            "dout": (self.dout, self.layout_out, self.queries),
        }
        if self.dlse is not None:
            layout = "TND" if self.queries.layout == "TND" else "BSND"
            sources["dlse"] = (self.dlse.transpose(-1, -2)[..., None], layout, self.queries)
        return {
            name: (side.batched if batched else side.packed)(token_major(tensor, layout))
            for name, (tensor, layout, side) in sources.items()
            if tensor is not None
        }

    def as_stored(self, results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Results in the form of `real_tokens` (lse with a last axis of 1), in stored layouts."""
        outputs = dict(results)
        for name, side, layout in (
            ("out", self.queries, self.layout_out),
            ("dq", self.queries, self.queries.layout),
            ("dk", self.keys, self.keys.layout),
            ("dv", self.keys, self.keys.layout),
        ):
            if name in results:
                outputs[name] = in_layout(side.restored(results[name].to(self.q.dtype)), layout)
        if "lse" in results:
            lse = self.queries.restored(results["lse"], -torch.inf)[..., 0].transpose(1, 2)
            outputs["lse"] = lse[0] if self.queries.layout == "TND" else lse
        return outputs


def _tell_nz_apart(layout: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """PA_NZ has two published shapes; where both fit, it is the shipped one."""
    if layout != "PA_NZ" or k.ndim != 5:
        return layout
    shipped = k.shape[2] * k.shape[4] == q.shape[-1] and k.shape[3] == v.shape[3]
    return layout if shipped else "PA_NZ_TOKENS"
