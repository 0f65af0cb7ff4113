"""Writing a step's keys and values into the KV cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends
from pallas_fa._memo import Memo
from pallas_fa.attention import layouts
from pallas_fa.attention.arguments import AuxTensors, check_arguments, renamed
from pallas_fa.attention.lengths import GivenLengths, Lengths, known
from pallas_fa.attention.options import Options
from pallas_fa.attention.problem import Sequences, Spec
from pallas_fa.attention.transforms import BACKENDS

_placed = Memo[None]()


def append_kv(
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    layout_kv: str,
    seqused_kv: ArrayLike,
    block_table: ArrayLike | None = None,
    layout: str = "BSND",
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The caches with k and v as each sequence's last tokens. Under donation this is in place.

    Args:
      k_cache, v_cache: in `layout_kv`, each of its tokens' dtype, or int8 or float8_e4m3fn. For
        `latent_attention` they are kv and k_rope.
      k, v: the new tokens, placed as the step's queries are by `layout`, `cu_seqlens_q` and
        `seqused_q`. Padding is not written.
      seqused_kv: int32[B], the lengths after the step.
      k_scale, v_scale: for an 8-bit cache, stored = real / scale, rounded to nearest and saturated.
        They are shaped as for `flash_attention`, so one by token must already hold the new tokens'.
        Floats for an int8 cache need one.
      backend, interpret: checked, but this is one XLA scatter for each cache on every backend.
      The rest are `flash_attention`'s, so one set of arguments serves both calls.

    Raises:
      ValueError: for a bad argument. Concrete lengths and tables are checked, also for two tokens
        in one slot. With traced ones, a token that has no place in the cache is dropped.
    """
    backends.check_choice("append_kv", BACKENDS, backend, interpret)
    if seqused_kv is None:
        raise ValueError(
            "seqused_kv=None, but append_kv needs each sequence's length after the step"
        )
    placement = functools.partial(
        Options,
        window=(0, 0),  # each new token sees only its own place
        layout=layout,
        layout_kv=layout_kv,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        seqused_q=seqused_q,
        seqused_kv=seqused_kv,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_kv=max_seqlen_kv,
    )
    keys = _describe("k", k_cache, k, k_scale, placement)
    values = _describe("v", v_cache, v, v_scale, placement)
    if np.shape(v)[:-1] != np.shape(k)[:-1]:
        raise ValueError(
            f"v has shape {np.shape(v)}; it must match k's, {np.shape(k)}, on every axis but the "
            "head dim"
        )
    specs, auxes = zip(keys, values, strict=True)
    for spec, (lengths, arrays) in (keys,) if keys[0] == values[0] else (keys, values):
        where = lengths, arrays.get("block_table")
        _placed(functools.partial(_check_places, spec, *where), spec, shapes=(), values=where)
    with backends.own_settings():
        return _append_both(specs, auxes, (k_cache, v_cache), (k, v))


def _describe(
    name: str, cache: Any, new: Any, scale: ArrayLike | None, placement: Callable[..., Options]
) -> tuple[Spec, AuxTensors]:
    """The write as an attention call, with the new tokens as its queries."""
    stored = getattr(cache, "dtype", None)
    if isinstance(new, jax.Array | np.ndarray) and new.dtype in (jnp.int8, jnp.float8_e4m3fn):
        if new.dtype != stored or scale is not None:
            raise ValueError(
                f"{name} has dtype {new.dtype}; tokens that are quantised already need a cache of "
                f"that dtype, and no {name}_scale"
            )
        new = jax.ShapeDtypeStruct(new.shape, jnp.bfloat16)
    elif stored == np.int8 and scale is None:
        raise ValueError(
            f"{name}_cache has dtype int8, which would keep only whole numbers; give {name}_scale "
            f"(stored = real / scale), or {name} as int8"
        )
    with renamed(q=name, k=f"{name}_cache", v=f"{name}_cache", k_scale=f"{name}_scale"):
        spec, aux = check_arguments(new, cache, cache, placement(k_scale=scale))
    if spec.heads_q != spec.heads_kv:
        raise ValueError(
            f"{name} has {spec.heads_q} heads; it must have its cache's {spec.heads_kv}"
        )
    return spec, aux


def _check_places(spec: Spec, lengths: Lengths, block_table: object) -> None:
    if all(known(x) is not None for x in jax.tree.leaves(lengths)):
        sequences = lengths.sequences(spec, np)
        for row in np.flatnonzero(sequences.offset < 0):
            raise ValueError(
                f"seqused_kv[{row}]={sequences.kv_len[row]} must be at least that sequence's "
                f"{sequences.q_len[row]} new tokens: it is the length after the step"
            )
        if (table := known(block_table)) is not None and spec.page_size:
            _refuse_collision(sequences, table, spec.page_size)


def _refuse_collision(sequences: Sequences, table: np.ndarray, page_size: int) -> None:
    new = np.asarray(sequences.q_len)
    row, number = np.nonzero(np.arange(new.max(initial=0)) < new[:, None])
    entry, slot = np.divmod(sequences.offset[row] + number, page_size)
    place = table[row, entry].astype(np.int64) * page_size + slot
    order = place.argsort(stable=True)
    for index in np.flatnonzero(np.diff(place[order]) == 0):
        a, b = order[index : index + 2]
        raise ValueError(
            f"block_table[{row[a]}, {entry[a]}] and block_table[{row[b]}, {entry[b]}] are both "
            f"{table[row[a], entry[a]]}, so two new tokens would go to its slot {slot[a]}; give "
            "each its own block, copying a shared one before it is written"
        )


@functools.partial(jax.jit, static_argnums=0)
def _append_both(*pairs: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    keys, values = map(_append, *pairs)
    return keys, values


def _append(spec: Spec, aux: AuxTensors, cache: jax.Array, new: jax.Array) -> jax.Array:
    if not (cache.size and new.size and spec.batch and spec.max_kv):
        return cache
    outer, slot = _places(spec, aux, len(cache))
    new = new.swapaxes(1, 2) if spec.layout_q == "BNSD" else new
    if new.dtype != cache.dtype:
        scale = aux.arrays.get("k_scale", jnp.ones((1, 1)))
        if scale.ndim > 2:  # by token
            index = _index(layouts.scale_layout(spec.layout_kv), scale, outer, slot)
            scale = scale.at[index].get(mode="clip")
        new = _quantise(new, scale, cache.dtype)
    if spec.layout_kv == "PA_NZ":
        new = new.reshape(*new.shape[:-1], -1, cache.shape[-1])
    sharding = jax.typeof(cache).sharding
    return cache.at[_index(spec.layout_kv, cache, outer, slot)].set(
        new,
        mode="drop",
        unique_indices=True,  # or a GPU writes narrow values with atomics
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def _places(spec: Spec, aux: AuxTensors, outer_size: int) -> tuple[jax.Array, jax.Array]:
    """Each new token's page or sequence, and its slot there: (B, S), or (T,) for TND.

    Those that are not to be written get distinct places outside the cache.
    """
    assert isinstance(aux.lengths, GivenLengths)
    sequences, token = aux.lengths.sequences(spec), jnp.arange(spec.extent_q)
    if spec.layout_q == "TND":
        row = (sequences.q_start[1:] <= token[:, None]).sum(1)
    else:
        row, token = jnp.broadcast_arrays(jnp.arange(spec.batch)[:, None], token)
    q_start, q_len, kv_start, kv_len, *_ = (jnp.asarray(x)[row] for x in sequences)
    # Not the clamped length: one that is too long must not move new tokens on to old ones.
    length = jnp.maximum(jnp.asarray(aux.lengths.seqused_kv)[row], 0)
    number = token - q_start
    position = length - q_len + number
    valid = (number >= 0) & (number < q_len) & (position >= 0) & (position < kv_len)
    outer, slot = row, kv_start + position
    if spec.page_size:
        table = aux.arrays["block_table"]
        outer = table.at[row, position // spec.page_size].get(mode="clip")
        valid, slot = valid & (outer >= 0) & (outer < outer_size), position % spec.page_size
    outside = outer_size + jnp.arange(valid.size).reshape(valid.shape)
    return jnp.where(valid, outer, outside), jnp.where(valid, slot, outside)


def _index(layout: str, array: jax.Array, outer: jax.Array, slot: jax.Array) -> tuple[Any, ...]:
    """Unlike `layouts.locate`, it takes the heads as a slice, so that they may stay sharded."""
    whole, tile = slice(None), array.shape[-1]
    if layout == "PA_NZ_TOKENS":
        return outer, whole, slot // tile, whole, slot % tile
    return tuple({"B": outer, "S": slot}.get(axis, whole) for axis in layouts.axis_roles(layout))


def _quantise(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> jax.Array:
    # The scale of a token of zeros may well be 0.
    x = jnp.where(scale == 0, 0, x.astype(jnp.float32) / jnp.where(scale == 0, 1, scale))
    if dtype == jnp.int8:
        return jnp.clip(jnp.round(x), -128, 127).astype(dtype)
    largest = float(jnp.finfo(dtype).max)  # past it, float8_e4m3fn has only NaN
    return jnp.clip(x, -largest, largest).astype(dtype)
