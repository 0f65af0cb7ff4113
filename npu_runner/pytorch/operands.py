"""An attention call's tensors on a device: gathering the real tokens, and scattering results."""

from __future__ import annotations

import numpy as np
import torch

from npu_runner.core.call import AttentionCall
from npu_runner.core.layouts import Sequences, by_token, in_layout
from npu_runner.pytorch.convert import Tensors, to_torch


class Operands:
    """`stored` holds q, k, v and any dout and dlse (with a last axis of 1), in stored layouts."""

    def __init__(self, call: AttentionCall, device: torch.device) -> None:
        self.call, self.device = call, device
        q, k, v = (to_torch(call[name], device) for name in "qkv")
        if not q.dtype == k.dtype == v.dtype:
            raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")
        self.dtype, self.stored = q.dtype, {"q": q, "k": k, "v": v}
        if "dout" in call:
            if call.keys.paged:
                raise ValueError(
                    f"layout_kv={call.layout_kv!r} has no gradients; use an unpaged one"
                )
            self.stored["dout"] = to_torch(call["dout"], device).to(q.dtype)
        if "dlse" in call:
            self.stored["dlse"] = to_torch(call["dlse"], device).float()[..., None]
        self.mask = to_torch(call.full_rank("mask"), device).bool() if "mask" in call else None
        self.sinks = to_torch(call["sinks"], device).float() if "sinks" in call else None
        # Worked out here, so that no timed call waits for the host.
        self._sides: dict[str, tuple[Sequences, tuple[torch.Tensor, ...] | None]] = {}
        for side, names in ((call.queries, "q dout dlse out lse dq"), (call.keys, "k v dk dv")):
            places = None if side.gapless else tuple(to_torch(x, device) for x in side.places())
            self._sides |= {name: (call.place(name), places) for name in names.split()}

    def visible(self, sequences: slice, rows: slice, keys: slice) -> torch.Tensor:
        """Every mask as one bool tensor of 4 axes, True = attend, for sequences that are alike."""
        ranges = self.call.key_range(sequences.start)
        first, end = (to_torch(x[rows, None], self.device) for x in ranges)
        key = torch.arange(keys.start, keys.stop, device=self.device)
        visible = ((key >= first) & (key < end))[None, None]
        if self.mask is None:
            return visible
        parts = zip((sequences, slice(None), rows, keys), self.mask.shape)
        return visible & self.mask[tuple(part if n > 1 else slice(None) for part, n in parts)]

    def real_tokens(self, batched: bool) -> Tensors:
        """`stored` as (B, heads, tokens, dim), or with all sequences packed into B = 1."""
        tokens = {}
        for name, tensor in self.stored.items():
            side, places = self._sides[name]
            x = by_token(tensor, side.layout)
            x = x if places is None else x[places]
            size = (len(side.lengths), side.lengths[0]) if batched else (1, np.sum(side.lengths))
            tokens[name] = x.reshape(*size, *x.shape[-2:]).transpose(1, 2)
        return tokens

    def as_stored(self, name: str, result: torch.Tensor) -> torch.Tensor:
        """The inverse of `real_tokens`, with 0 in the padding (-inf in the LSE's)."""
        side, places = self._sides[name]
        tokens = (result if name == "lse" else result.to(self.dtype)).transpose(1, 2)
        shape = (side.pages, side.page_size, *tokens.shape[-2:])
        if places is None:
            tensor = tokens.reshape(shape)
        else:
            tensor = tokens.new_full(shape, -torch.inf if name == "lse" else 0.0)
            tensor[places] = tokens.flatten(0, 1)
        tensor = in_layout(tensor, side.layout)
        return tensor[..., 0] if name == "lse" else tensor
