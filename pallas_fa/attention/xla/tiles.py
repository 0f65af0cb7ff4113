"""How large a tile is, and reading and writing one where it lies."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.attention import layouts
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Int, Sequences, Spec

_SCORES_PER_TILE = 2**23  # 32 MiB of float32
_SCORES_PER_GPU_TILE = 2**26  # a GPU waits for the host at each step of a loop
_WHOLE_SCORES = 2**21  # of a head, up to which one tile pays although masks skip none of it
_SHARED_TILE = 2**24  # scores or keys' values, of sequences with lengths of their own
_OUT_OF_BOUNDS = 2**30


class Tiling(NamedTuple):
    sequences: int
    block_m: int
    block_n: int
    whole: bool = False  # one tile of each, and no loop


def on_gpu() -> bool:
    """It selects between forms that are right on every device."""
    return jax.default_backend() == "gpu"


def choose_tiling(spec: Spec, sequences: Sequences, backward: bool) -> Tiling:
    if spec.deterministic:
        # The order of every sum must not follow the batch's shape.
        return Tiling(1, 64, 512)
    together = spec.batch if sequences.static else 1  # static sequences are all alike
    budget = _SCORES_PER_TILE
    if on_gpu() and spec.max_q > 16:
        budget = _SCORES_PER_GPU_TILE // (4 if backward else 1)  # which holds four such arrays
    budget //= together * spec.heads_q
    largest = max(spec.max_q, spec.head_dim) * spec.max_kv  # the scores, or the keys in float32
    if on_gpu() and sequences.static and 0 < largest <= min(budget, _WHOLE_SCORES):
        first, stop = visible_keys(spec, sequences, 0, spec.max_q, np)
        if (stop - first == spec.max_kv).all():  # a key that no query sees may hold NaN
            return Tiling(together, spec.max_q, spec.max_kv, whole=True)
    # A large tile on the edge of a mask is half empty, so it needs long rows.
    long = on_gpu() and min(spec.max_kv, spec.max_kv if spec.left is None else spec.left) >= 4096
    side = 1024 if long and budget >= 1024 * 1024 else 512
    queries = min(spec.max_q, side if budget >= side * side else 128)
    if spec.layout_q == "TND":
        # A batch of mostly decodes must not pay for a prefill's tile on each of them.
        queries = min(queries, max(16, 2 * spec.extent_q // spec.batch))
    keys = min(max(spec.max_kv, 1), max(budget // queries, 128), side if queries > 16 else 1024)
    if on_gpu() and not sequences.static and spec.max_q <= queries:
        # Short rows share their steps, although each then takes as many as the longest.
        each = keys * max(spec.heads_q * queries, spec.heads_kv * spec.head_dim)
        together = min(max(_SHARED_TILE // each, 1), spec.batch)
    return Tiling(together, queries, keys)


@dataclasses.dataclass(frozen=True)
class Tile:
    """Consecutive tokens of some sequences, in all heads: (sequences, heads, tokens, ...).

    A value for each token is a vector, or (sequences, 1, tokens) where sequences differ in it.
    """

    tokens: jax.Array  # counted from the start of the sequence
    valid: jax.Array  # the tokens that count; the others read as 0 and are never written
    outer: jax.Array  # sequence or page
    heads: jax.Array
    slots: jax.Array  # place on the array's token axis, out of bounds unless valid
    whole: bool = False  # it is all of a BSND or BNSD array, so it needs no gather or scatter

    def read(self, array: jax.Array, layout: str, scale: jax.Array | None = None) -> jax.Array:
        dim = layouts.logical_shape(layout, array.shape)[3]
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        vectors = (_swap(layout, array) if self.whole else gather(array, index)).astype(jnp.float32)
        vectors = vectors.reshape(*vectors.shape[:3], dim)
        if scale is not None and scale.ndim > 2:
            by_token = self.read(scale, layouts.scale_layout(layout))
            vectors *= by_token.repeat(dim // scale.shape[-1], -1)
        elif scale is not None:
            vectors *= scale[:, None]
        return vectors if self.whole else jnp.where(self.valid[..., None], vectors, 0)

    def write(self, array: jax.Array, layout: str, vectors: jax.Array) -> jax.Array:
        if self.whole:
            return _swap(layout, vectors).astype(array.dtype)
        # Indices that are known to be distinct spare a GPU its atomics.
        outside = _OUT_OF_BOUNDS + iota(self.slots.size).reshape(self.slots.shape)
        slots = jnp.where(self.valid, self.slots, outside)
        index = layouts.locate(layout, array.shape, self.outer, self.heads, slots)
        return array.at[index].set(vectors.astype(array.dtype), mode="drop", unique_indices=True)

    def add(self, array: jax.Array, layout: str, vectors: jax.Array) -> jax.Array:
        if self.whole:
            return array + _swap(layout, vectors)
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        shape = jnp.broadcast_shapes(*(i.shape for i in index)) + array.shape[len(index) :]
        return array.at[index].add(vectors.reshape(shape), mode="drop")

    def after(self, count: int) -> "Tile":
        """Of a tile of queries, all but the first `count`."""
        rest = {name: getattr(self, name)[..., count:] for name in ("tokens", "valid", "slots")}
        return dataclasses.replace(self, **rest)

    def read_lse(self, lse: jax.Array) -> jax.Array:
        """A column, from an array shaped like the LSE."""
        return (lse if self.whole else gather(lse, self._lse_index(lse)))[..., None]

    def write_lse(self, lse: jax.Array, column: jax.Array) -> jax.Array:
        values = column[..., 0]
        return values if self.whole else lse.at[self._lse_index(lse)].set(values, mode="drop")

    def _lse_index(self, lse: jax.Array) -> tuple[jax.Array, ...]:
        return (self.outer, self.heads, self.slots)[-lse.ndim :]


def _swap(layout: str, x: jax.Array) -> jax.Array:
    return x if layout == "BNSD" else x.swapaxes(1, 2)


def gather(array: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def gather_broadcast(array: jax.Array, *index: Int) -> jax.Array:
    """Like `gather`, without repeating along an axis of size 1."""
    pairs = zip(index, array.shape, strict=True)
    return gather(array, tuple(jnp.asarray(i if n > 1 else 0) for i, n in pairs))


def iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def make_tile(
    tokens: jax.Array, stop: Int, outer: jax.Array, heads: int, slots: Int, whole: bool
) -> Tile:
    valid = jnp.ones_like(tokens, bool) if whole else tokens < stop
    slots = jnp.where(valid, slots, _OUT_OF_BOUNDS)
    return Tile(tokens, valid, outer, iota(heads)[None, :, None], slots, whole)


def full(like: jax.Array, shape: tuple[int, ...], value: float) -> jax.Array:
    """Made from `like` so that under shard_map a loop's carry varies over the same mesh axes."""
    return jnp.full_like(like, value, jnp.float32, shape)
