"""An attention call's tensors on a device: gathering the real tokens, and scattering results."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from npu_runner.core.tensors import as_float32
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.layouts import Sequences, by_token, in_layout
from npu_runner.pytorch.convert import Tensors, to_torch

_TOKENS = {
    "q": ("q", "q_rope", "dout", "dlse", "out", "lse", "dq", "dq_rope"),
    "kv": ("k", "v", "k_rope", "dk", "dv", "dkv", "dk_rope"),
}
_OTHERS = (
    *("mask", "bias", "alibi_slopes", "segment_ids", "segment_ids_kv", "dropout_mask"),
    *("tree_mask", "k_scale", "v_scale", "k_rope_scale"),
)


class Part(NamedTuple):
    """A block of the scores of sequences that are alike."""

    sequences: slice
    rows: slice
    keys: slice


class Operands:
    """`stored` holds the tensors that have tokens (dlse with a last axis of 1), as stored."""

    def __init__(self, call: AttentionCall, device: torch.device) -> None:
        self.call, self.device = call, device
        tensors = {
            name: to_torch(call.full_rank(name), device)
            for name in call.tensors
            if name in _TOKENS["q"] + _TOKENS["kv"] + _OTHERS
        }
        q, k, v = (tensors[name] for name in "qkv")
        if k.dtype != v.dtype or (k.dtype != q.dtype and k.element_size() > 1):
            raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")
        self.dtype, self.others = q.dtype, {n: tensors.pop(n) for n in _OTHERS if n in tensors}
        self.stored = tensors
        if "dout" in call:
            if call.keys.paged:
                raise ValueError(
                    f"layout_kv={call.layout_kv!r} has no gradients; use an unpaged one"
                )
            tensors["dout"] = tensors["dout"].to(q.dtype)
        if "dlse" in call:
            tensors["dlse"] = tensors["dlse"].float()[..., None]
        # Worked out here, so that no timed call waits for the host.
        self._sides: dict[str, tuple[Sequences, tuple[torch.Tensor, ...] | None]] = {}
        for side, names in zip((call.queries, call.keys), _TOKENS.values()):
            places = None if side.gapless else tuple(to_torch(x, device) for x in side.places())
            self._sides |= {name: (call.place(name), places) for name in names}

    def row_sinks(self, batched: bool) -> torch.Tensor | None:
        """Each row's sink, to broadcast with `real_tokens`. A negative segment id has none."""
        call = self.call
        if "sinks" not in call:
            return None
        padding = np.zeros(call.queries.lengths.sum(), bool)
        if "segment_ids" in call:
            ids = [
                call.of_sequence("segment_ids", b)[:n] for b, n in enumerate(call.queries.lengths)
            ]
            padding = np.concatenate(ids) < 0
        padding = padding.reshape(call.batch if batched else 1, 1, -1, 1)
        sinks = np.where(padding, np.float32(-np.inf), as_float32(call["sinks"])[:, None, None])
        return to_torch(sinks, self.device)

    def block(self, tensor: torch.Tensor, part: Part) -> torch.Tensor:
        """A view of a tensor that broadcasts to (B, Nq, Sq, Skv)."""
        axes = zip((part.sequences, slice(None), part.rows, part.keys), tensor.shape)
        return tensor[tuple(axis if n > 1 else slice(None) for axis, n in axes)]

    def _positions(self, part: Part) -> tuple[torch.Tensor, torch.Tensor]:
        query, key = self.call.positions(part.sequences.start)
        return to_torch(query[part.rows, None], self.device), to_torch(key[part.keys], self.device)

    def visible(self, part: Part) -> torch.Tensor:
        """Every mask as one bool tensor of 4 axes, True = attend."""
        call, others, b = self.call, self.others, part.sequences.start
        first, end = (to_torch(x[part.rows, None], self.device) for x in call.band(b))
        key = self._positions(part)[1]
        visible = ((key >= first) & (key < end))[None, None]
        if "mask" in call:
            visible = visible & self.block(others["mask"], part).bool()
        if "bias" in call.mask_tensors:
            visible = visible & (self.block(others["bias"], part) != -torch.inf)
        if "segment_ids" in call:
            q_ids = self.block(others["segment_ids"][:, None, :, None], part)
            kv_ids = self.block(others["segment_ids_kv"][:, None, None], part)
            visible = visible & (q_ids == kv_ids) & (q_ids >= 0)
        if "tree_mask" in call:
            slot = torch.arange(part.keys.start, part.keys.stop, device=self.device)
            draft = slot - int(call.keys.lengths[b] - call.queries.lengths[b])
            tree = self.block(others["tree_mask"][:, None], part._replace(keys=slice(None)))
            visible = visible & (tree[..., draft.clamp(0)] | (draft < 0))
        return visible

    def added(self, part: Part) -> torch.Tensor | None:
        """What the bias and ALiBi add to the scores, in float32."""
        total = self.block(self.others["bias"], part).float() if "bias" in self.call else None
        if "alibi_slopes" in self.call:
            distance = torch.sub(*self._positions(part)).abs()
            alibi = (
                -self.block(self.others["alibi_slopes"].float()[..., None, None], part) * distance
            )
            total = alibi if total is None else total + alibi
        return total

    def dropout(self, part: Part) -> torch.Tensor | None:
        """The factor of each normalised weight."""
        rate = self.call["dropout_rate"]
        return self.block(self.others["dropout_mask"], part) / (1 - rate) if rate else None

    def real_tokens(self, batched: bool) -> Tensors:
        """`stored` as (B or 1 if packed, heads, tokens, dim), in q's dtype, with rope joined."""
        tokens = {}
        for name, tensor in self.stored.items():
            side, places = self._sides[name]
            if tensor.element_size() == 1:
                scale = self.others.get(f"{name}_scale")
                if scale is not None and 1 < (blocks := scale.shape[-1]) < tensor.shape[-1]:
                    scale = scale.repeat_interleave(tensor.shape[-1] // blocks, -1)
                tensor = (tensor if scale is None else tensor.float() * scale.float()).to(
                    self.dtype
                )
            x = by_token(tensor, side.layout)
            x = x if places is None else x[places]
            size = (len(side.lengths), side.lengths[0]) if batched else (1, np.sum(side.lengths))
            tokens[name] = x.reshape(*size, *x.shape[-2:]).transpose(1, 2)
        if "q_rope" in tokens:
            tokens |= {n: torch.cat([tokens[n], tokens.pop(f"{n}_rope")], -1) for n in "qk"}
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
