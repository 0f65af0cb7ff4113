"""cuDNN's fused attention through JAX, as a peer to compare with."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lab import cases
from lab.backends.on_jax import Arrays, Call, JaxBackend
from lab.workload import Geometry
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, Unsupported
from pallas_fa import _jax_compat

fused = _jax_compat.cudnn_attention()

MAX_MASK_ELEMENTS = 2**30
_LAYOUTS = {"BSND": "BTNH", "BNSD": "BNTH"}


def make(settings: Settings) -> JaxBackend:
    backend = JaxBackend(settings, prepare, needs="cuda")
    try:
        backend.versions["cudnn"] = str(fused.check_cudnn_version())
    except RuntimeError as error:
        raise Unavailable(str(error)) from error
    return backend


def prepare(case: Case, inputs: dict[str, np.ndarray]) -> Call:
    if case.op != "attention":
        raise Unsupported("cuDNN has no router")
    cases.check(case, inputs)
    given = cases.keywords(case, inputs)
    shape = Geometry.of(given)
    layout, layout_out = shape.layout, (given.get("layout_out") or shape.layout).upper()
    _refuse_what_it_lacks(shape, given | inputs)
    arrays: Arrays = {name: inputs[name] for name in ("q", "k", "v", "dout") if name in inputs}
    masking, notes = _native_mask(shape, given), []
    if masking is None:
        arrays["mask"] = _dense_mask(shape, inputs)
        arrays |= {"live": arrays["mask"].any(3), "seen": arrays["mask"].any((1, 2))[:, None]}
        notes.append("masks and lengths went in as a dense bias, so no block was skipped")
    if len({layout, shape.layout_kv, layout_out}) > 1:
        notes.append("cuDNN takes one layout, so the time includes a transposition")

    def forward(arrays: Arrays) -> Arrays:
        q, k, v = arrays["q"], *(_convert(arrays[n], shape.layout_kv, layout) for n in "kv")
        if masking is None:  # a bias does not hide a NaN
            live, seen = (_convert(arrays[n][..., None], "BNSD", layout) for n in ("live", "seen"))
            q, k, v = jnp.where(live, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)
        results = fused.dot_product_attention(
            q,
            k,
            v,
            mask=arrays.get("mask"),
            scale=shape.head_dim**-0.5 if given.get("scale") is None else float(given["scale"]),
            qkv_layout=_LAYOUTS[layout],
            return_residual=bool(given.get("return_lse")),
            **masking or {},
        )
        out, lse = results if given.get("return_lse") else (results, None)
        if masking is None:
            out = jnp.where(live, out, 0)
            lse = None if lse is None else jnp.where(arrays["live"], lse, -jnp.inf)
        return {"out": _convert(out, layout, layout_out)} | ({} if lse is None else {"lse": lse})

    return Call(forward, arrays, "cuDNN fused attention", notes)


def _refuse_what_it_lacks(shape: Geometry, given: dict[str, Any]) -> None:
    for layout in (shape.layout, shape.layout_kv):
        if layout not in _LAYOUTS:
            raise Unsupported(f"this backend gives cuDNN only BSND and BNSD, not {layout}")
    for name in ("sinks", "softcap", "dlse"):
        if given.get(name) is not None:
            raise Unsupported(f"JAX's cuDNN attention has no {name}")
    if given["q"].dtype == np.float32 or not (given["q"].size and given["k"].size):
        raise Unsupported("cuDNN takes only float16 and bfloat16 tensors that are not empty")


def _convert(x: Any, layout: str, wanted: str) -> Any:
    return x if layout == wanted else x.swapaxes(1, 2)


def _native_mask(shape: Geometry, given: dict[str, Any]) -> dict[str, Any] | None:
    """cuDNN's own mask arguments, if it has some for this case. Its causal mask is top-left."""
    if given.get("mask") is not None or (shape.q_lengths != shape.extent_q).any():
        return None
    first, end = np.stack([shape.key_ranges(b) for b in range(shape.batch)], axis=1)
    if (shape.kv_lengths != shape.extent_kv).any():
        return None
    if not first.any() and (end == shape.extent_kv).all():
        return {}
    width = int((end - first).max())
    diagonal = shape.extent_q == shape.extent_kv and (end == np.arange(1, shape.extent_q + 1)).all()
    if not diagonal or (first != np.maximum(end - width, 0)).any():
        return None
    return {
        "mask_type": fused.MaskType.CAUSAL,
        "sliding_window_length": width if first.any() else None,
    }


def _dense_mask(shape: Geometry, inputs: dict[str, np.ndarray]) -> np.ndarray:
    given = inputs.get("mask", np.ones((), bool))
    size = np.broadcast_shapes((shape.batch, 1, shape.extent_q, shape.extent_kv), given.shape)
    if np.prod(size) > MAX_MASK_ELEMENTS:
        raise Unsupported(f"cuDNN has no such mask, and a dense one of shape {size} is too large")
    mask, keys = np.zeros(size, bool), np.arange(shape.extent_kv)
    for b in range(shape.batch):
        first, end = shape.key_ranges(b)
        mask[b, :, : len(first)] = (keys >= first[:, None]) & (keys < end[:, None])
    return mask & given
