"""Seeded values for a bias, ALiBi, segments, dropout, a tree, key lists, or another cache."""

import dataclasses
import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab import room
from lab._math import cdiv
from lab.ops.recipe import Recipe
from lab.ops.values import Bernoulli, Distribution, Normal, Quantised, Random, Uniform
from npu_runner.ops.attention.call import AttentionCall

type Wanted = dict[str, Any]

_CACHE_DTYPES = {
    "int8": np.dtype(np.int8),
    **dict.fromkeys(("float8_e4m3fn", "fp8"), np.dtype(ml_dtypes.float8_e4m3fn)),
}
# The axes along which a cache's scale varies.
_SCALE_AXES = {
    "tensor": (),
    "head": ("Nkv",),
    "channel": ("Nkv", "D"),
    "token": ("Nkv", "B", "Skv", "Tkv", "P", "L"),
}
_SCALE_AXES["block"] = _SCALE_AXES["token"]
_BLOCKS = 4  # of a token's channels, as in DeepSeek's FP8 cache
_NZ_TILE_8_BIT = 32
_LEAST_FOR_ODD_ENTRIES = 8  # slots of a list


def pop_wanted(keywords: dict[str, Any]) -> Wanted:
    """Takes out the keywords that ask for values to be drawn, and those that depend on them."""
    kinds = {"bias": str, "alibi_slopes": bool, "segment_ids": int, "tree_mask": bool}
    kinds |= {"indices": object}
    names = [name for name, kind in kinds.items() if isinstance(keywords.get(name), kind)]
    names += ["kv_dtype", "kv_scales", "rope_dim", "k_scale", "v_scale"]
    names += ["dropout_rate"] * (keywords.get("dropout_mask") is None)
    wanted = {name: keywords.pop(name, None) for name in names}
    return {name: x for name, x in wanted.items() if x is not None and x is not False}


def with_drawn(plain: Recipe, wanted: Wanted) -> dict[str, Any]:
    """The arguments of the case `plain` with the `wanted` options."""
    call = AttentionCall(plain.params | plain.tensors)
    rng, dtype = np.random.default_rng([plain.seed, 1]), call["q"].dtype
    scores = (call.batch, call.heads, call.queries.extent, call.keys.extent)
    drawn = dict(wanted)
    if (axes := wanted.get("bias")) is not None:
        if not axes or set(axes.upper()) - set("BNQK"):
            raise ValueError(f"bias={axes!r} must name its axes with B, N, Q and K, as in 'NQK'")
        shape = tuple(n if a in axes.upper() else 1 for a, n in zip("BNQK", scores, strict=True))
        drawn["bias"] = Random(shape, dtype, Normal())
    if "alibi_slopes" in wanted:
        drawn["alibi_slopes"] = 2.0 ** (-8 * np.arange(1, call.heads + 1) / call.heads)
    if "segment_ids" in wanted:
        drawn["segment_ids"] = _documents(call, wanted["segment_ids"], rng)
    if rate := wanted.get("dropout_rate"):
        drawn["dropout_mask"] = Random(scores, np.dtype(bool), Bernoulli(1 - rate))
    if "tree_mask" in wanted:
        drawn["tree_mask"] = _trees(call.batch, int(call.queries.lengths.max()), rng)
    if (rope_dim := drawn.pop("rope_dim", 0 if "indices" in wanted else None)) is not None:
        drawn |= _latent(call, rope_dim)
    if isinstance(wanted.get("indices"), int | np.integer):
        drawn["indices"] = _lists(
            call.but(tree_mask=drawn.get("tree_mask")), wanted["indices"], rng
        )
    cache_dtype, scales = drawn.pop("kv_dtype", None), drawn.pop("kv_scales", None)
    if scales == "block" and not (
        rope_dim is not None and call.head_dim % _BLOCKS == 0 and "NZ" not in call.layout_kv
    ):
        raise ValueError(
            f"kv_scales='block' needs a latent cache, not NZ, whose dim {_BLOCKS} divides"
        )
    if cache_dtype is not None:
        for name in "kv":
            drawn = _quantised(call, name, cache_dtype, scales or "channel", rng) | drawn
    elif scales is not None:
        raise ValueError(f"kv_scales={scales!r} needs kv_dtype: int8 or float8_e4m3fn")
    return dict(call.but(**drawn).stored())


def _documents(call: AttentionCall, count: int, rng: np.random.Generator) -> object:
    """Runs of keys. A query has the id of the key at its position."""
    if count < 1:
        raise ValueError(f"segment_ids={count} must be a number of documents, 1 or more")
    ends = rng.random((call.batch, 1, min(count, call.keys.extent + 1) - 1))
    ends *= call.keys.lengths[:, None, None]
    positions = np.arange(call.queries.extent) + call.offsets[:, None], np.arange(call.keys.extent)
    return tuple((x[..., None] >= ends).sum(-1) for x in positions)


def _trees(batch: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Each draft token sees itself and its ancestors."""
    trees = np.tile(np.eye(max(size, 1), dtype=bool), (batch, 1, 1))
    for token in range(1, size):
        trees[:, token] |= trees[np.arange(batch), rng.integers(token, size=batch)]
    return trees


def _lists(call: AttentionCall, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct visible keys in any order, as an indexer gives them.

    Then a few slots of most lists get what else may stand there: -1, a repeat, a key that a mask
    may hide, and a position past the length.
    """
    if count < 1:
        raise ValueError(f"indices={count} must be the length of a query's list, 1 or more")
    queries = (call.queries.extent,) if call.layout == "TND" else (call.batch, call.queries.extent)
    room.require_memory("indices", 4 * math.prod(queries) * count)
    indices = np.full((*queries, count), -1, np.int32)
    for b, length in enumerate(call.keys.lengths.tolist()):
        rows = zip(call.lists(b, indices), *call.key_range(b), strict=True)
        for query, (own, first, end) in enumerate(rows):
            used = min(max(end - first, 0), count)
            own[:used] = first + rng.choice(max(end - first, 0), used, replace=False)
            if query % 4 < 3 and count >= _LEAST_FOR_ODD_ENTRIES:
                odd = [-1, own[0], min(end, length - 1), max(first - 1, 0), length]
                own[1 + rng.choice(count - 1, len(odd), replace=False)] = odd
    return indices


def _with_dim(call: AttentionCall, name: str, dim: int, tile: int = 16) -> tuple[int, ...]:
    shape = list(call[name].shape)
    if name != "q" and call.layout_kv == "PA_NZ":
        shape[2], shape[4] = cdiv(dim, tile), tile
    else:
        shape[call.axes(name).index("D")] = dim
    return tuple(shape)


def _latent(call: AttentionCall, dim: int) -> Wanted:
    if dim < 0 or call.head_dim_v != call.head_dim:
        raise ValueError(f"rope_dim={dim} must be 0 or more, and v has the latent cache's head dim")
    parts = {f"{n}_rope": dataclasses.replace(call[n], shape=_with_dim(call, n, dim)) for n in "qk"}
    return (
        {"latent": True}
        | (parts if dim else {})
        | ({} if "scale" in call else {"scale": (call.head_dim + dim) ** -0.5})
    )


def _quantised(
    call: AttentionCall, name: str, dtype: DTypeLike, scales: str, rng: np.random.Generator
) -> Wanted:
    """The cache in 8 bits, and scales that bring it back to about its distribution."""
    stored = _CACHE_DTYPES.get(dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name)
    if stored is None or scales not in _SCALE_AXES:
        raise ValueError(
            f"kv_dtype={dtype!r} must be int8 or float8_e4m3fn, and kv_scales={scales!r} one of "
            f"{', '.join(_SCALE_AXES)}"
        )
    shape, dim = call[name].shape, call.head_dim if name == "k" else call.head_dim_v
    if call.layout_kv == "PA_NZ" and not (call.head_dim | call.head_dim_v) % _NZ_TILE_8_BIT:
        shape = _with_dim(call, name, dim, _NZ_TILE_8_BIT)
    values: Distribution = call[name].values
    if isinstance(values, Uniform):
        values, largest = Uniform(values.low, values.high), max(-values.low, values.high)
    else:
        largest = 4 * getattr(values, "std", 1.0)
    most = 127.0 if stored == np.int8 else 448.0
    step = (largest or 1.0) / most
    sizes = [
        n if a in _SCALE_AXES[scales] else 1 for a, n in zip(call.axes(name), shape, strict=True)
    ]
    sizes[-1] = _BLOCKS if scales == "block" else sizes[-1]
    # Ascend's op takes most kinds of scale only in q's dtype.
    scale = (step * rng.uniform(0.5, 1.5, sizes)).astype(call["q"].dtype).astype(np.float32)
    cache = Random(shape, stored, Quantised(values, step, most))
    return {name: cache, f"{name}_scale": scale.item() if scales == "tensor" else scale}
