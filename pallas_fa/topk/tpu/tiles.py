"""A row of keys split into (8, 128) tiles, one per vreg, and the operations that the methods share.

Tiles are stacked on a leading axis, where slicing and joining cost nothing. A row lies either
across the 128 lanes (`axis` 1 of a tile) or, transposed, down the 8 sublanes (`axis` 0).
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_fa.topk.keys import Pair

SUBLANES, LANES = 8, 128
TILE = (SUBLANES, LANES)

# Cross-lane reductions take only floats, so a key and its index are packed into two positive normal
# floats, `high` and `low`. The pair sorts as (key, -index) does, and 0.0 is below them all.
_INDEX_BITS = 13
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_NORMAL = 1 << 29
_HALF = 16


def iota(shape: Sequence[int], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, tuple(shape), axis)


def fusion_barrier[T](x: T) -> T:
    """`x`, at no cost on a TPU. Interpreted, XLA would fuse earlier rounds into every use."""
    return lax.platform_dependent(x, mosaic=lambda x: x, default=lax.optimization_barrier)


def pad(x: jax.Array, multiple: int, axis: int, fill: ArrayLike) -> jax.Array:
    shape = list(x.shape)
    shape[axis] = -shape[axis] % multiple
    return lax.concatenate([x, jnp.full(shape, fill, x.dtype)], axis) if shape[axis] else x


def split(x: jax.Array, axis: int, fill: ArrayLike) -> jax.Array:
    """The stack of a matrix's tiles, with `fill` past its end along `axis`."""
    x = pad(x, TILE[axis], axis, fill)
    if axis == 0:
        return x.reshape(-1, SUBLANES, x.shape[1])
    return jnp.stack([x[:, at : at + LANES] for at in range(0, x.shape[1], LANES)])


def positions(tiles: jax.Array, axis: int) -> jax.Array:
    """Where in its row each element of `tiles` lies."""
    return iota(tiles.shape, 0) * TILE[axis] + iota(tiles.shape, axis + 1)


def join(columns: Sequence[jax.Array], axis: int) -> jax.Array:
    """Joins arrays that are each constant along `axis`: position j comes from array j."""
    size, parts = TILE[axis], []
    shape = list(columns[0].shape)
    shape[axis] = size
    position = iota(shape, axis)
    for first in range(0, len(columns), size):
        part = jnp.broadcast_to(columns[first], shape)
        for j, column in enumerate(columns[first + 1 : first + size], start=1):
            part = jnp.where(position == j, column, part)
        parts.append(part)
    return lax.slice_in_dim(lax.concatenate(parts, axis), 0, len(columns), axis=axis)


def sort_stack(keys: jax.Array, indices: jax.Array, keep: int) -> Pair:
    """The first `keep` of a stable, descending insertion sort along the leading axis."""
    best, where = keys[:1], indices[:1]
    for i in range(1, len(keys)):
        key, index = keys[i : i + 1], indices[i : i + 1]
        wins = key > best
        # Each slot passes the smaller of its entry and the new key on to the next slot, which takes
        # it only where the new key beats that slot's entry.
        moved = jnp.where(wins, best, key), jnp.where(wins, where, index)
        best, where = (
            _insert(wins, old, new, down, grow=i < keep)
            for old, new, down in zip((best, where), (key, index), moved, strict=True)
        )
    return best, where


def _insert(
    wins: jax.Array, old: jax.Array, new: jax.Array, moved: jax.Array, *, grow: bool
) -> jax.Array:
    arriving = jnp.concatenate([new, moved])
    result = jnp.where(wins, arriving[:-1], old)
    return fusion_barrier(jnp.concatenate([result, arriving[-1:]]) if grow else result)


def pop(stack: jax.Array, taken: jax.Array, fill: ArrayLike, keep: int) -> jax.Array:
    """A sorted stack with its head removed where `taken`, truncated to `keep` entries."""
    following = jnp.concatenate([stack, jnp.full_like(stack[:1], fill)])[1 : keep + 1]
    return fusion_barrier(jnp.where(taken[None], following, stack[:keep]))


def to_floats(keys: jax.Array, indices: jax.Array) -> Pair:
    high = (keys >> _HALF) + _NORMAL
    low = ((keys & 0xFFFF) << _INDEX_BITS) | (indices ^ (_NORMAL | _INDEX_MASK))
    return lax.bitcast_convert_type(high, jnp.float32), lax.bitcast_convert_type(low, jnp.float32)


def from_floats(high: jax.Array, low: jax.Array) -> Pair:
    high, low = lax.bitcast_convert_type(high, jnp.int32), lax.bitcast_convert_type(low, jnp.int32)
    return (high << _HALF) | ((low >> _INDEX_BITS) & 0xFFFF), ~low & _INDEX_MASK


def all_reduce(reduce: Callable[..., jax.Array], tile: jax.Array, axis: int) -> jax.Array:
    """A reduction along `axis`, repeated all along it."""
    return jnp.broadcast_to(reduce(tile, axis=axis, keepdims=True), tile.shape)


def lane_max(tile: jax.Array) -> jax.Array:
    return all_reduce(jnp.max, tile, 1)


def permute_lanes(x: jax.Array, sources: jax.Array) -> jax.Array:
    """`take_along_axis` within one tile, without the arithmetic for negative indices."""
    numbers = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
    mode = lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return lax.gather(x, sources[..., None], numbers, (1, 1), mode=mode)


def gather(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis` on a matrix of 32-bit values, bit for bit."""
    tiles = split(x, axis, 0)
    if axis == 1:
        parts = []
        for wanted in split(indices, 1, 0):
            found = jnp.stack([permute_lanes(tile, wanted & (LANES - 1)) for tile in tiles])
            parts.append(_pick(found, wanted >> _bits(LANES)))
        return lax.concatenate(parts, 1)[:, : indices.shape[1]]
    # v4 cannot gather along sublanes: each index picks its tile, and a sum drops the other seven.
    tiles, rows = lax.bitcast_convert_type(tiles, jnp.int32), []
    for j in range(len(indices)):
        wanted = jnp.broadcast_to(indices[j : j + 1], tiles.shape[1:])
        mine = (wanted & (SUBLANES - 1)) == iota(wanted.shape, 0)
        tile = jnp.where(mine, _pick(tiles, wanted >> _bits(SUBLANES)), np.int32(0))
        rows.append(jnp.sum(tile, axis=0, keepdims=True, dtype=jnp.int32))
    return lax.bitcast_convert_type(join(rows, 0), x.dtype)


def _pick(tiles: jax.Array, numbers: jax.Array) -> jax.Array:
    """Element by element, the tile that `numbers` names: one select for each tile."""
    while len(tiles) > 1:
        half = 1 << _bits(len(tiles)) - 1
        pairs = len(tiles) - half
        chosen = jnp.where(((numbers & half) != 0)[None], tiles[half:], tiles[:pairs])
        tiles = jnp.concatenate([chosen, tiles[pairs:half]]) if pairs < half else chosen
    return tiles[0]


def _bits(count: int) -> int:
    return (count - 1).bit_length()
