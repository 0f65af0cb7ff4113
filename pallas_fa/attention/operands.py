"""Checks a call's optional arrays, and gives each the shape that `Operands` documents.

Any of them may be a ShapeDtypeStruct, and the result is then one too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa import backends
from pallas_fa.attention import dropout, layouts
from pallas_fa.attention.lengths import as_array, as_ints
from pallas_fa.attention.problem import Array, Shaped, Spec

_MOST_INDICES = 2**30  # so that int32 counts them, padding and all
_seeds = jax.jit(dropout.seeds, static_argnums=(1, 2))


def _apply(function: Callable[[Any], Array], x: Shaped) -> Shaped:
    return jax.eval_shape(function, x) if isinstance(x, jax.ShapeDtypeStruct) else function(x)


def broadcastable(name: str, x: Shaped, full: tuple[int, ...], axes: str) -> Shaped:
    """`x` with as many axes as `full`, each of size 1 or of the size there."""
    shape = (1,) * (len(full) - len(x.shape)) + tuple(x.shape)
    if len(shape) > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ValueError(f"{name} has shape {x.shape}; it must broadcast to {axes} = {full}")
    return _apply(lambda x: x.reshape(shape), x)


def _typed(name: str, value: object, *dtypes: np.dtype | type, meaning: str = "") -> Array:
    x = as_array(name, value)
    # float64 is what NumPy and Python give by default.
    if np.float32 in dtypes and (x.dtype == np.float64 or type(value) is int):
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
    if x.dtype not in dtypes:
        names = " or ".join(dict.fromkeys(np.dtype(dtype).name for dtype in dtypes))
        raise ValueError(f"{name} has dtype {x.dtype}; it must be {names}{meaning}")
    return x


def _need_padded(name: str, spec: Spec) -> None:
    if spec.layout_q == "TND":
        raise ValueError(f"{name} was given with layout='TND'; it needs BSND or BNSD")


def _like_scores(name: str, x: Array, spec: Spec) -> Shaped:
    _need_padded(name, spec)
    full = spec.batch, spec.heads_q, spec.extent_q, spec.extent_kv
    return broadcastable(name, x, full, "(B, Nq, Sq, Skv)")


def mask(spec: Spec, value: object) -> Shaped:
    return _like_scores("mask", _typed("mask", value, bool, meaning=", with True = attend"), spec)


def bias(spec: Spec, value: object) -> Shaped:
    return _like_scores("bias", _typed("bias", value, np.float32, spec.dtype), spec)


def dropout_mask(spec: Spec, value: object) -> Shaped:
    keep = _typed("dropout_mask", value, bool, meaning=", with True = keep")
    return _like_scores("dropout_mask", keep, spec)


def dropout_seeds(shape: tuple[int, int], key: object) -> Shaped:
    """For `shape`: (B, Nq), or (1, 1) to drop alike in all."""
    key = as_array("dropout_key", key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ()
    if not typed and (key.dtype != np.uint32 or key.shape not in ((2,), (4,))):
        raise ValueError(
            f"dropout_key is {key.dtype}{list(key.shape)}; it must be one JAX key, such as "
            "jax.random.key(0)"
        )
    with backends.own_settings():
        return _apply(lambda key: _seeds(key, *shape), key)


def sinks(spec: Spec, value: object) -> Array:
    x = _typed("sinks", value, np.float32)
    if x.shape != (spec.heads_q,):
        raise ValueError(
            f"sinks has shape {x.shape}; it must be ({spec.heads_q},), one for each query head"
        )
    return x


def alibi_slopes(spec: Spec, value: object) -> Shaped:
    x = _typed("alibi_slopes", value, np.float32)
    if x.shape not in ((spec.heads_q,), (1, spec.heads_q), (spec.batch, spec.heads_q)):
        raise ValueError(
            f"alibi_slopes has shape {x.shape}; it must be (Nq,) = ({spec.heads_q},) or "
            f"(B, Nq) = ({spec.batch}, {spec.heads_q})"
        )
    return _apply(lambda x: x.reshape(-1, spec.heads_q), x)


def segment_ids(spec: Spec, value: object) -> tuple[Array, Array]:
    """The queries' and the keys'."""
    _need_padded("segment_ids", spec)
    pair = [value, value]
    if isinstance(value, tuple | list) and len(value) == 2:
        sides = [as_array("segment_ids", x) for x in value]
        pair = [*sides] if all(len(x.shape) > 1 for x in sides) else pair  # else rows of a batch
    # Saturating would make different ids equal.
    queries, keys = (as_ints("segment_ids", x, saturate=False) for x in pair)
    expected = (spec.batch, spec.extent_q), (spec.batch, spec.extent_kv)
    if (queries.shape, keys.shape) != expected:
        found = queries.shape if pair[0] is value else (queries.shape, keys.shape)
        raise ValueError(
            f"segment_ids has shape {found}; it must be a pair of (B, Sq) = {expected[0]} and "
            f"(B, Skv) = {expected[1]}, or one array if those are the same"
        )
    return queries, keys


def tree_mask(spec: Spec, value: object) -> Shaped:
    x = _typed("tree_mask", value, bool, meaning=", with True = attend")
    size = x.shape[-1] if x.shape else 0
    if not size or x.shape not in ((size, size), (1, size, size), (spec.batch, size, size)):
        raise ValueError(
            f"tree_mask has shape {x.shape}; for a batch of {spec.batch} it must be "
            f"({spec.batch}, M, M) or (M, M), with M at least the longest query"
        )
    return _apply(lambda x: x.reshape(-1, size, size), x)


def indices(spec: Spec, value: object) -> Shaped:
    x: Shaped = as_ints("indices", value)
    queries = (spec.extent_q,) if spec.layout_q == "TND" else (spec.batch, spec.extent_q)
    if x.shape[:-1] != queries:
        axes = "(T, K)" if spec.layout_q == "TND" else "(B, Sq, K)"
        raise ValueError(
            f"indices has shape {x.shape}; it must be {axes} = ({', '.join(map(str, queries))}, K)"
        )
    if math.prod(x.shape) > _MOST_INDICES:
        raise ValueError(
            f"indices has shape {x.shape}; it may have {_MOST_INDICES} entries: split the queries"
        )
    return x if x.shape[-1] else np.full((*queries, 1), -1, np.int32)


def scale(name: str, value: object, stored: Shaped, layout: str, in_blocks: bool = False) -> Shaped:
    """The scale of the 8-bit array `stored`, as one by channel or one by token.

    If `in_blocks`, a last axis that divides the channels gives a token a scale for each block.
    """
    tensor = name.removesuffix("_scale")
    if stored.dtype.itemsize > 1:
        raise ValueError(
            f"{name} was given, but {tensor} has dtype {stored.dtype}; it is only for int8 and "
            "float8_e4m3fn"
        )
    axes, given = layouts.axis_roles(layout), _typed(name, value, np.float32)
    blocks, width = given.shape[-1] if given.shape else 1, stored.shape[-1]
    if in_blocks and 1 < blocks < width and width % blocks == 0 and "NZ" not in layout:
        shape = [*stored.shape[:-1], blocks]
        x = broadcastable(name, given, tuple(shape), f"{tensor}'s shape, with blocks for channels")
        return _apply(functools.partial(_spread, shape=shape, final=shape), x)
    x = broadcastable(name, given, stored.shape, f"{tensor}'s shape")
    varying = {axis for axis, n in zip(axes, x.shape, strict=True) if n != 1} - {"N"}
    if "D" in varying and len(varying) > 1:
        raise ValueError(
            f"{name} has shape {x.shape}, which varies by token and by channel; it must be a "
            "scalar, or one a head, a head and channel, or a token and head"
        )
    full = varying if "D" in varying or not varying else {"B", "S"}
    shape = [
        m if axis in full else n for axis, n, m in zip(axes, x.shape, stored.shape, strict=True)
    ]
    heads = x.shape[axes.index("N")]
    final = [heads, -1] if "S" not in full else shape
    if "S" in full and layout.startswith("PA_NZ"):
        final = [shape[0], heads, layouts.logical_shape(layout, stored.shape)[1], 1]
    return _apply(functools.partial(_spread, shape=shape, final=final), x)


def _spread(x: Array, shape: list[int], final: list[int]) -> Array:
    return (x if list(x.shape) == shape else jnp.broadcast_to(x, shape)).reshape(final)
