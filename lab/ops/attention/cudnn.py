"""cuDNN's fused attention through JAX, as a peer to compare with."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from lab.verdicts.findings import Tensors
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention import BASIC_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.worker import Unsupported
from pallas_fa import _jax_compat

type Arrays = dict[str, jax.Array]

fused = _jax_compat.cudnn_attention()

TAKES = {"attention": (*BASIC_ATTENTION, "segment_ids", "tree_mask")}
MAX_MASK_ELEMENTS = 2**30
_LAYOUTS = {"BSND": "BTNH", "BNSD": "BNTH"}


def prepare(stored: Arguments) -> tuple[Callable[[Arrays], Arrays], Tensors, str, list[str]]:
    """The call, the arrays that it takes, its name, and notes."""
    call = AttentionCall(stored)
    layout, layout_out = call.layout, call.layout_out
    if call["k"].itemsize != 2 or not (call["q"].size and call["k"].size):
        raise Unsupported("cuDNN takes only float16 and bfloat16 tensors that are not empty")
    arrays: dict[str, np.ndarray] = {
        name: stored[name] for name in ("q", "k", "v", "dout") if name in stored
    }
    masking, notes = _native_mask(call), []
    if masking is None:
        arrays["mask"] = _dense_mask(call)
        arrays |= {"live": arrays["mask"].any(3), "seen": arrays["mask"].any((1, 2))[:, None]}
        notes.append("masks and lengths went in as a dense bias, so no block was skipped")
    if len({layout, call.layout_kv, layout_out}) > 1:
        notes.append("cuDNN takes one layout, so the time includes a transposition")

    def forward(arrays: Arrays) -> Arrays:
        q, k, v = arrays["q"], *(_convert(arrays[n], call.layout_kv, layout) for n in "kv")
        if masking is None:  # a bias does not hide a NaN
            live, seen = (_convert(arrays[n][..., None], "BNSD", layout) for n in ("live", "seen"))
            q, k, v = jnp.where(live, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)
        results = fused.dot_product_attention(
            q,
            k,
            v,
            mask=arrays.get("mask"),
            scale=call.scale,
            qkv_layout=_LAYOUTS[layout],
            return_residual=bool(call["return_lse"]),
            **masking or {},
        )
        out, lse = results if call["return_lse"] else (results, None)
        if masking is None:
            out = jnp.where(live, out, 0)
            lse = None if lse is None else jnp.where(arrays["live"], lse, -jnp.inf)
        return {"out": _convert(out, layout, layout_out)} | ({} if lse is None else {"lse": lse})

    return forward, arrays, "cuDNN fused attention", notes


def _convert(x: jax.Array, layout: str, wanted: str) -> jax.Array:
    return x if layout == wanted else x.swapaxes(1, 2)


def _native_mask(call: AttentionCall) -> dict[str, object] | None:
    """cuDNN's own mask arguments, if it has some for this case. Its causal mask is top-left."""
    if call.mask_tensors or not (call.queries.gapless and call.keys.gapless):
        return None
    first, end = np.stack([call.key_range(b) for b in range(call.batch)], axis=1)
    if not first.any() and (end == call.keys.extent).all():
        return {}
    width = int((end - first).max())
    diagonal = (
        call.queries.extent == call.keys.extent
        and (end == np.arange(1, call.queries.extent + 1)).all()
    )
    if not diagonal or (first != np.maximum(end - width, 0)).any():
        return None
    return {
        "mask_type": fused.MaskType.CAUSAL,
        "sliding_window_length": width if first.any() else None,
    }


def _dense_mask(call: AttentionCall) -> np.ndarray:
    heads = call.full_rank("mask").shape[1] if "mask" in call else 1
    size = (call.batch, heads, call.queries.extent, call.keys.extent)
    if np.prod(size) > MAX_MASK_ELEMENTS:
        raise Unsupported(f"cuDNN has no such mask, and a dense one of shape {size} is too large")
    mask = np.zeros(size, bool)
    for b in range(call.batch):
        mask[b, :, : call.queries.lengths[b], : call.keys.lengths[b]] = call.visible(b)
    return mask
