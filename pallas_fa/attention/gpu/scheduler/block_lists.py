"""Block sparsity: for each tile, the blocks in which a dense mask or the segments leave a score.

A kernel's items then count through a tile's list, and mask only the blocks that are not full.
Rows are a tile's own tokens and columns the other side's: queries and keys, or in the backward
kernel keys and queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler.work import AnyItem, BackwardItem
from pallas_fa.attention.problem import Ints

WORD_BITS = 32


class BlockShape(NamedTuple):
    rows: int  # tokens in a tile
    heads: int  # query heads that share a list
    columns: int

    @property
    def words(self) -> int:
        """Of `pack_bits`, in a block's row."""
        return -(-self.columns // WORD_BITS)


class Occupancy(NamedTuple):
    """bool (B, head groups, tiles, blocks); the first three axes may be 1."""

    nonempty: jax.Array
    full: jax.Array


def pad_to_multiple(x: jax.Array, axis: int, multiple: int, fill: int = 0) -> jax.Array:
    widths = [(0, -n % multiple * (i == axis % x.ndim)) for i, n in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % multiple else x


def _cut(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    """Makes two axes of one, the second of `size`."""
    x = pad_to_multiple(x, axis, size, fill)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def pack_bits(mask: jax.Array, extent: int, block: int, axis: int = -1) -> jax.Array:
    """An axis of a bool array as int32 words. Every `block` bits start a new word."""
    axis %= mask.ndim
    before, after = mask.shape[:axis], mask.shape[axis + 1 :]
    bits = _cut(jnp.broadcast_to(mask, (*before, extent, *after)), axis, block)
    bits = _cut(bits, axis + 1, WORD_BITS).reshape(*before, -1, WORD_BITS, *after)
    shifted = bits.astype(jnp.int32) << lax.broadcasted_iota(jnp.int32, bits.shape, axis + 1)
    return shifted.sum(axis=axis + 1, dtype=jnp.int32)


def of_mask(words: jax.Array, shape: BlockShape) -> Occupancy:
    """`words` are from `pack_bits`: (B, Nq, rows, words), and the first three axes may be 1."""
    heads = min(shape.heads, words.shape[1])
    rows = shape.rows if words.shape[2] > 1 else 1
    grouped = _cut(_cut(_cut(words, 3, shape.words), 2, rows), 1, heads)
    count = lax.population_count(grouped).sum(axis=(2, 4, 6))
    return Occupancy(count > 0, count == heads * rows * shape.columns)


def of_segments(row_ids: jax.Array, column_ids: jax.Array, shape: BlockShape) -> Occupancy:
    """For int32 (B, tokens) ids. A block is empty if the two sides' ids cannot overlap.

    That is judged by their ranges, which is exact for sorted ids, and by a 32-bit Bloom filter.
    """

    def summary(ids: jax.Array, size: int) -> list[jax.Array]:
        ids = _cut(ids, 1, size, fill=-1)
        real = ids >= 0
        low = jnp.where(real, ids, jnp.iinfo(jnp.int32).max).min(axis=-1)
        bloom = jnp.bitwise_or.reduce(jnp.where(real, 1 << (ids & 31), 0), axis=-1)
        return [low, ids.max(axis=-1), bloom, ids.min(axis=-1) == ids.max(axis=-1)]

    low, high, bloom, uniform = (x[:, None, :, None] for x in summary(row_ids, shape.rows))
    other = [x[:, None, None] for x in summary(column_ids, shape.columns)]
    nonempty = (low <= other[1]) & (other[0] <= high) & (bloom & other[2] != 0)
    return Occupancy(nonempty, nonempty & uniform & other[3])


class BlockLists(NamedTuple):
    entries: jax.Array  # int32, shaped like an `Occupancy`: 2 * block, plus 1 unless it is full
    ranks: Ints  # one longer: how many of the list's blocks come before each block

    def position(self, sequence: Ints, head_group: Ints, tile: Ints, block: Ints) -> jax.Array:
        return jnp.asarray(self.ranks).at[sequence, head_group, tile, block].get(mode="clip")


def make_lists(occupancies: list[Occupancy]) -> BlockLists:
    nonempty, full = occupancies[0]
    for other in occupancies[1:]:
        nonempty, full = nonempty & other.nonempty, full & other.full
    *lead, blocks = nonempty.shape
    ranks = scans.running_total(jnp.pad(nonempty.astype(jnp.int32), [(0, 0)] * 3 + [(1, 0)]))
    entries = 2 * jnp.arange(blocks, dtype=jnp.int32) + ~full
    place = *jnp.indices((*lead, 1), sparse=True)[:3], jnp.where(nonempty, ranks[..., :-1], blocks)
    return BlockLists(jnp.zeros_like(entries).at[place].set(entries, mode="drop"), ranks)


def restrict(
    kind: type[AnyItem], table: Ints, lists: BlockLists, rows: int, heads: int, steps: int = 1
) -> jax.Array:
    """The table with `first` and `stop` counted in the lists. A block takes so many `steps`."""
    item = kind(*jnp.asarray(table).T)

    def position(step: jax.Array) -> jax.Array:
        block, within = jnp.divmod(step, steps)
        tile = item.sequence, item.head // heads, item.token // rows
        before, after = (lists.position(*tile, block + n) for n in range(2))
        return before * steps + jnp.where(after > before, within, 0)

    changes = {"first": position(item.first), "stop": position(item.stop)}
    if isinstance(item, BackwardItem):
        changes["rotation"] = item.rotation % jnp.maximum(changes["stop"] - changes["first"], 1)
    column = jnp.arange(len(item))
    for name, values in changes.items():
        table = jnp.where(column == kind._fields.index(name), values[:, None], table)
    return jnp.asarray(table)
