"""Models with sparse attention, recorded in the latent form in which they are served.

transformers runs DeepSeek-V3.2 and GLM-5 on expanded heads under a dense mask. DeepSeek-V4 has one
key, which is also the value, and repeats it for each head.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional

from npu_runner.capture.calls import Argument, Recorded, Values
from npu_runner.capture.modules import Frame
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.recording import dense, eager
from npu_runner.pytorch.convert import to_numpy, to_torch

_PLAIN = {"q", "k", "v", "layout", "scale", "causal", "window", "mask", "sinks", "return_lse"}
_RERUN = (
    "the model ran on expanded heads; this is scaled_dot_product_attention on the absorbed ones, "
    "which gives the model's output once it is projected up"
)
_DEPARTS = "it is stored on expanded heads, since the absorbed ones do not give the model's output"


class _Expansion(NamedTuple):
    """A module that made every head's key and value from one latent."""

    module: Module
    latent: Tensor  # (B, 1, Skv, D)
    heads: Tensor  # (B, 1, Skv, N * (key's dims + value's))


class SparseFollower(eager.AttentionFollower):
    """Knows a sparse model by its indexer, a module that returns integers (B, Sq, K)."""

    _expansion: _Expansion | None = None
    _indexer, _chosen = "", torch.zeros(0)  # later layers may reuse its choice

    def leave(self, frame: Frame, args: Sequence[Argument], result: object) -> None:
        if not isinstance(result, Tensor):
            return
        if result.ndim == 3 and result.dtype in (torch.int32, torch.int64):
            self._indexer, self._chosen = frame.path, result
        is_one_head = result.ndim == 4 and result.shape[1] == 1
        if is_one_head and args and getattr(args[0], "shape", ())[:-1] == result.shape[:-1]:
            self._expansion = _Expansion(frame.module, args[0].detach(), result.detach())

    def revise(self, call: Recorded) -> Recorded:
        if call.op != "attention" or call.arguments.get("layout") != "BNSD":
            return call
        expansion, self._expansion = self._expansion, None
        if "sinks" in call.arguments:
            has_indexer = self._indexer.startswith(f"{self.recorder.modules.path}.")
            return _shared_key(call, has_indexer) or call
        if expansion and self._indexer:
            return _absorbed(call, expansion, self._chosen.to(expansion.latent.device)) or call
        return call


def _visible(call: AttentionCall) -> np.ndarray | None:
    """(B, Sq, Skv), if masks that all heads share are all that acts on the scores."""
    if {name for name in call.arguments if name in call} - _PLAIN:
        return None
    visible = np.stack([call.visible(b) for b in range(call.batch)])
    return visible[:, 0] if visible.shape[1] == 1 else None


def _is_expanded(call: AttentionCall, expansion: _Expansion) -> bool:
    """Whether k and v are made of the expansion, and of a rotary key that all heads share."""
    k, v = (to_torch(call[name], expansion.heads.device) for name in "kv")
    if expansion.heads.shape[-1] % call.heads or call.group != 1:
        return False
    heads = expansion.heads[:, 0].unflatten(-1, (call.heads, -1)).transpose(1, 2).to(k.dtype)
    dim = heads.shape[-1] - v.shape[-1]
    is_shared = bool((k[..., dim:] == k[:, :1, :, dim:]).all())
    return is_shared and torch.equal(heads, torch.cat([k[..., :dim], v], -1))


def _absorbed(call: Recorded, expansion: _Expansion, chosen: Tensor) -> Recorded | None:
    """None unless that is the question which the model asked."""
    given, device, indices = AttentionCall(call.arguments), chosen.device, to_numpy(chosen.int())
    visible, heads = _visible(given), given.heads
    if (
        visible is None
        or visible.shape[:2] != indices.shape[:2]
        or not _is_expanded(given, expansion)
    ):
        return None
    listed = given.but(indices=indices, mask=None, causal=None, window=None)
    if not all((listed.visible(b, 0) == visible[b]).all() for b in range(given.batch)):
        return None
    dim = expansion.heads.shape[-1] // heads - given.head_dim_v
    arrays = given["q"], given["k"][:, :1, :, dim:], call.outputs["out"], visible
    q, k_rope, out, mask = (to_torch(x, device) for x in arrays)
    # Through the module, since its weights may be quantised or have an adapter.
    identity = torch.eye(expansion.latent.shape[-1], dtype=expansion.latent.dtype, device=device)
    weights = expansion.module.forward(identity).float().unflatten(-1, (heads, -1)).transpose(0, 1)
    kv = expansion.latent.to(q.dtype)
    absorbed = (q[..., :dim].float() @ weights[..., :dim].mT).to(q.dtype)
    queries, keys = torch.cat([absorbed, q[..., dim:]], -1), torch.cat([kv, k_rope], -1)
    keys, has_keys = keys.expand(-1, heads, -1, -1), mask.any(-1)[:, None, :, None]
    ours = functional.scaled_dot_product_attention(
        queries, keys, keys, mask[:, None], scale=given.scale
    )
    ours = ours[..., : kv.shape[-1]].to(q.dtype).where(has_keys, 0)
    theirs = out.float().where(has_keys, 0)
    # The two forms round other products, so half of the digits must agree.
    apart = (ours.float() @ weights[..., dim:] - theirs).norm(dim=(1, 3))
    if not (apart <= torch.finfo(q.dtype).eps ** 0.5 * theirs.norm(dim=(1, 3))).all():
        return call._replace(notes=(*call.notes, _DEPARTS))
    tensors = {"q": absorbed, "kv": kv, "out": ours}
    tensors |= {"q_rope": q[..., dim:], "k_rope": k_rope} if k_rope.shape[-1] else {}
    case: Values = {name: to_numpy(x) for name, x in tensors.items()}
    return _latent(case, {"indices": indices, "scale": given.scale}, (_RERUN,))


def _shared_key(call: Recorded, has_indexer: bool) -> Recorded | None:
    given = AttentionCall(dense.simplified(call).arguments)
    is_shared = given.kv_heads == 1 and given["k"].tobytes() == given["v"].tobytes()
    if not is_shared or (visible := _visible(given)) is None:
        return None
    masks = {name: given[name] for name in ("causal", "window")}
    if has_indexer or "mask" in given:
        keys = np.argsort(~visible, kind="stable")[..., : max(visible.sum(-1).max(), 1)]
        masks = {
            "indices": np.where(np.take_along_axis(visible, keys, -1), keys, -1).astype(np.int32)
        }
    tensors = {"q": given["q"], "kv": given["k"], "out": call.outputs["out"]}
    return _latent(tensors, masks | {"sinks": given["sinks"], "scale": given.scale}, call.notes)


def _latent(bnsd: Values, options: Values, notes: tuple[str, ...]) -> Recorded:
    case: Values = (
        {name: x.swapaxes(1, 2) for name, x in bnsd.items()} | options | {"layout": "BSND"}
    )
    outputs = {"out": case.pop("out")}
    sizes = dict(zip(("tokens", "heads", "head_dim"), case["q"].shape[1:]), kv_heads=1)
    return Recorded("latent_attention", case, outputs, notes, summary=sizes)
