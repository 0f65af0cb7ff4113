"""Block sparsity: which blocks a dense mask or segment ids leave empty, and which they leave full.

Rows are a tile's own tokens, and columns are those of the other side.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Occupancy(NamedTuple):
    """bool (B, head groups, tiles, blocks); the first three axes may be 1."""

    nonempty: jax.Array
    full: jax.Array


def intersect(occupancies: list[Occupancy]) -> Occupancy:
    return Occupancy(*(functools.reduce(operator.and_, x) for x in zip(*occupancies, strict=True)))


def pad_to_multiple(x: jax.Array, axis: int, multiple: int, fill: int = 0) -> jax.Array:
    widths = [(0, -n % multiple * (i == axis % x.ndim)) for i, n in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % multiple else x


def split_axis(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    """Makes two axes of one, the second of `size`."""
    x = pad_to_multiple(x, axis, size, fill)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def of_segments(
    row_ids: jax.Array, column_ids: jax.Array, rows: int, columns: int, bloom_words: int = 1
) -> Occupancy:
    """For int32 (B, tokens) ids. A block is empty if the two sides' ids cannot overlap.

    That is judged by their ranges, which is exact for sorted ids, and by a Bloom filter.
    """

    def summary(ids: jax.Array, size: int) -> list[jax.Array]:
        ids = split_axis(ids, 1, size, fill=-1)
        low = jnp.where(ids >= 0, ids, jnp.iinfo(jnp.int32).max).min(axis=-1)
        in_word = (ids >> 5)[..., None] % bloom_words == jnp.arange(bloom_words)
        bits = jnp.where(in_word, jnp.where(ids >= 0, 1 << (ids & 31), 0)[..., None], 0)
        bloom = jnp.bitwise_or.reduce(bits, axis=2)
        return [low, ids.max(axis=-1), bloom, ids.min(axis=-1) == ids.max(axis=-1)]

    low, high, bloom, uniform = (x[:, None, :, None] for x in summary(row_ids, rows))
    other = [x[:, None, None] for x in summary(column_ids, columns)]
    nonempty = (low <= other[1]) & (other[0] <= high) & (bloom & other[2] != 0).any(axis=-1)
    return Occupancy(nonempty, nonempty & uniform & other[3])
