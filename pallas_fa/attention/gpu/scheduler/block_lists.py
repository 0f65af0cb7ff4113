"""Block lists: for each tile, the blocks in which a dense mask or the segments leave a score.

A kernel's work tiles then count through a tile's list, and mask only the blocks that are not full.
Rows are a tile's own tokens and columns the other side's: queries and keys, or in the backward
kernel keys and queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._math import cdiv
from pallas_fa.attention import scans
from pallas_fa.attention.gpu.scheduler.tile_scheduler import AnyWorkTile, BwdWorkTile
from pallas_fa.attention.problem import Ints
from pallas_fa.attention.sparsity import Occupancy, intersect, split_axis

WORD_BITS = 32


class BlockShape(NamedTuple):
    rows: int  # tokens in a tile
    heads: int  # query heads that share a list
    columns: int

    @property
    def words(self) -> int:
        """Of `pack_bits`, in a block's row."""
        return cdiv(self.columns, WORD_BITS)


def pack_bits(mask: jax.Array, extent: int, block: int, axis: int = -1) -> jax.Array:
    """An axis of a bool array as int32 words. Every `block` bits start a new word."""
    axis %= mask.ndim
    before, after = mask.shape[:axis], mask.shape[axis + 1 :]
    bits = split_axis(jnp.broadcast_to(mask, (*before, extent, *after)), axis, block)
    bits = split_axis(bits, axis + 1, WORD_BITS).reshape(*before, -1, WORD_BITS, *after)
    shifted = bits.astype(jnp.int32) << lax.broadcasted_iota(jnp.int32, bits.shape, axis + 1)
    return shifted.sum(axis=axis + 1, dtype=jnp.int32)


def of_mask(words: jax.Array, shape: BlockShape) -> Occupancy:
    """`words` are from `pack_bits`: (B, Nq, rows, words), and the first three axes may be 1."""
    heads = min(shape.heads, words.shape[1])
    rows = shape.rows if words.shape[2] > 1 else 1
    grouped = split_axis(split_axis(split_axis(words, 3, shape.words), 2, rows), 1, heads)
    count = lax.population_count(grouped).sum(axis=(2, 4, 6))
    return Occupancy(count > 0, count == heads * rows * shape.columns)


class BlockLists(NamedTuple):
    entries: jax.Array  # int32, shaped like an `Occupancy`: 2 * block, plus 1 unless it is full
    ranks: Ints  # one longer: how many of the list's blocks come before each block

    def position(self, sequence: Ints, head_group: Ints, tile: Ints, block: Ints) -> jax.Array:
        return jnp.asarray(self.ranks).at[sequence, head_group, tile, block].get(mode="clip")


def make_lists(occupancies: list[Occupancy]) -> BlockLists:
    nonempty, full = intersect(occupancies)
    *lead, blocks = nonempty.shape
    ranks = scans.running_total(jnp.pad(nonempty.astype(jnp.int32), [(0, 0)] * 3 + [(1, 0)]))
    entries = 2 * jnp.arange(blocks, dtype=jnp.int32) + ~full
    place = *jnp.indices((*lead, 1), sparse=True)[:3], jnp.where(nonempty, ranks[..., :-1], blocks)
    return BlockLists(jnp.zeros_like(entries).at[place].set(entries, mode="drop"), ranks)


def restrict(
    kind: type[AnyWorkTile], table: Ints, lists: BlockLists, rows: int, heads: int, steps: int = 1
) -> jax.Array:
    """The table with its block ranges counted in the lists. A block takes so many `steps`."""
    work = kind(*jnp.asarray(table).T)

    def position(step: jax.Array) -> jax.Array:
        block, within = jnp.divmod(step, steps)
        tile = work.sequence, work.head // heads, work.token // rows
        before, after = (lists.position(*tile, block + n) for n in range(2))
        return before * steps + jnp.where(after > before, within, 0)

    side = "m" if isinstance(work, BwdWorkTile) else "n"
    changes = {n: position(getattr(work, n)) for n in (f"{side}_block_min", f"{side}_block_max")}
    if isinstance(work, BwdWorkTile):
        first, stop = changes.values()
        changes["rotation"] = work.rotation % jnp.maximum(stop - first, 1)
    column = jnp.arange(table.shape[1])
    for name, values in changes.items():
        table = jnp.where(column == kind._fields.index(name), values[:, None], table)
    return jnp.asarray(table)
