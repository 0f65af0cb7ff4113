"""Checks a case with the library's own checks, from shapes alone and without touching a device."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from lab.cases.values import Random, float_dtype

type Tensor = Random | np.ndarray

# The arrays that a case may hold, the required ones first.
TENSORS = {
    "attention": (
        *("q", "k", "v", "mask", "sinks", "block_table", "q_offset", "prefix"),
        *("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv", "dout", "dlse"),
    ),
    "router": ("logits", "bias", "dout", "dshared"),
}
COTANGENTS = ("dout", "dlse", "dshared")
_ROUTER_DEFAULTS = {
    "n_shared": 0,
    "route_scale": 1.0,
    "global_scale": 1.0,
    "scoring": "sigmoid",
    "renormalize": True,
    "n_groups": 1,
    "top_groups": 1,
}


def result_shapes(
    op: str, params: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    """The shapes that cotangents must have. ValueError if the library would refuse the call."""
    _refuse_unknown(f"tensor of {op}", tensors, TENSORS[op])
    required = TENSORS[op][: 3 if op == "attention" else 1]
    if missing := [name for name in required if name not in tensors]:
        raise ValueError(f"{op} needs the tensors {', '.join(required)}; {missing[0]} is missing")
    shapes = (_attention if op == "attention" else _router)(params, tensors)
    for name, shape in shapes.items():
        if name not in tensors:
            continue
        dtype = np.dtype(np.float32) if name == "dlse" else tensors[required[0]].dtype
        if (tensors[name].shape, tensors[name].dtype) != (shape, dtype):
            raise ValueError(
                f"{name} is {tensors[name].dtype} {tensors[name].shape}; it must be {dtype} {shape}"
            )
        if "dout" not in tensors:
            raise ValueError(f"{name} was given without dout; give dout too, zeros if need be")
    return shapes


def _refuse_unknown(kind: str, given: Mapping[str, Any], known: Any) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not a {kind}; use {', '.join(known)}")


def _attention(params: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    import jax

    from pallas_fa.attention import arguments, layouts

    known = list(inspect.signature(arguments.check_arguments).parameters)[3:]
    _refuse_unknown("parameter of attention", params, known)
    arrays = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, Random) else x
        for name, x in tensors.items()
        if name not in COTANGENTS
    }
    spec, _ = arguments.check_arguments(**params, **arrays)
    if spec.paged and "dout" in tensors:
        raise ValueError(f"layout_kv={spec.layout_kv!r} has no gradients; use an unpaged layout")
    if not spec.batch:
        raise ValueError("the batch is empty; a case needs at least one sequence")
    return {"dout": layouts.out_shape(spec), "dlse": layouts.lse_shape(spec)}


def _router(params: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    from pallas_fa.router import api

    _refuse_unknown("parameter of the router", params, ("k", *_ROUTER_DEFAULTS))
    if "k" not in params:
        raise ValueError("the router needs k, the number of experts that a token gets")
    logits, bias, given = tensors["logits"], tensors.get("bias"), {**_ROUTER_DEFAULTS, **params}
    float_dtype(logits.dtype)
    if len(logits.shape) != 2:
        raise ValueError(
            f"logits has shape {logits.shape}; it must be (tokens, experts + n_shared)"
        )
    scale, _ = api.split_scales(given.pop("route_scale"), given.pop("global_scale"))
    spec = api.describe(logits.shape[1], scale=scale, **given)
    if bias is not None and (bias.shape, bias.dtype) != ((spec.experts,), np.float32):
        raise ValueError(
            f"bias is {bias.dtype} {bias.shape}; it must be float32 ({spec.experts},), one for "
            f"each routed expert: logits has {logits.shape[1]} columns and n_shared={spec.shared}"
        )
    return {"dout": (logits.shape[0], spec.k), "dshared": (logits.shape[0], spec.shared)}
