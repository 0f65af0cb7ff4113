"""Each query's keys, as the latent kernels' roles read them: straight from the caller's arrays.

A value here differs between threads. In the interpreter it is a vector, with an entry for each.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, lanes, registers, row_gather
from pallas_fa._gpu.launch import WARP_THREADS, divide
from pallas_fa._gpu.row_gather import Rows
from pallas_fa._gpu.types import Index
from pallas_fa.attention import sparse
from pallas_fa.attention.lengths import Lengths
from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Operands, Spec

BLOCK_KEYS = 64  # with 32, the QK matmul is slower for each key
_SCANNED = 16 * WARP_THREADS  # slots that a warp reads at once, to find the last used one


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["indices", "lengths", "block_table", "sequences"],
    meta_fields=["spec", "cache_rows"],
)
@dataclasses.dataclass(frozen=True)
class KeyLists:
    """Vectors outside a kernel, and Refs inside."""

    spec: Spec
    cache_rows: int
    indices: Any  # the lists, end to end. If None, each query lists the keys that it sees.
    lengths: Lengths
    block_table: Any
    sequences: Any  # each query's, for TND

    @classmethod
    def of(cls, spec: Spec, operands: Operands, cache_rows: int) -> "KeyLists":
        indices, places = operands.indices, sparse.Places.of(spec, operands.sequences)
        if operands.tree_mask is not None:  # XLA applies it, and the other masks with it
            indices = sparse.visible_indices(spec, operands)
            spec = dataclasses.replace(spec, causal=False, left=None, right=None)
        sequences = places.sequence if spec.layout_q == "TND" else None
        arrays = indices, operands.lengths, operands.block_table, sequences
        return cls(spec, cache_rows, *jax.tree.map(jnp.ravel, arrays))

    @property
    def queries(self) -> int:
        return self.spec.extent_q * (self.spec.batch if self.sequences is None else 1)

    @property
    def slots(self) -> int:
        return int(self.indices.shape[0]) // self.queries

    def of_query(self, query: jax.Array, wanted: Index = True) -> "KeyList":
        spec = self.spec
        if self.sequences is None:
            sequence, token = divide(query, spec.extent_q)
        else:
            sequence, token = self.sequences[query], query
        own = self.lengths.sequence(spec, sequence)
        places = sparse.Places(sequence, token - own.q_start, own)
        first, stop = key_range(spec, own, places.token + own.offset)
        count = jnp.where(places.real & wanted, jnp.maximum(stop - first, 0), 0)
        if spec.page_size is None:
            return KeyList(self, query, first, count, places.first_row(spec))
        return KeyList(self, query, first, count, sequence * (spec.extent_kv // spec.page_size))


class Found(NamedTuple):
    key: jax.Array  # or -1
    page: jax.Array | None


@dataclasses.dataclass(frozen=True)
class KeyList:
    """One query's. It sees `count` keys from `first`."""

    lists: KeyLists
    query: jax.Array
    first: jax.Array
    count: jax.Array
    start: jax.Array  # of its sequence, in the cache's rows or in the block table

    def _read(self, slot: jax.Array) -> jax.Array:
        if self.lists.indices is None:
            return self.first + slot
        exists = slot.astype(jnp.uint32) < self.lists.slots
        return row_gather.read(self.lists.indices, self.query * self.lists.slots + slot, exists)

    def _sees(self, key: jax.Array) -> jax.Array:
        return (key - self.first).astype(jnp.uint32) < self.count.astype(jnp.uint32)

    def used_blocks(self, first: Index = 0, stop: Index | None = None) -> jax.Array:
        """The end of the last block in [first, stop) with a used slot; else `first` or less."""

        def scan(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            slots = [state[0] - n - row_gather.lane() for n in range(1, _SCANNED, WARP_THREADS)]
            keys = list(map(self._read, slots))
            ends = (jnp.where(self._sees(k), s + 1, 0) for k, s in zip(keys, slots, strict=True))
            return state[0] - _SCANNED, lanes.maximum(functools.reduce(jnp.maximum, ends))

        end = self.count
        if self.lists.indices is not None:
            top = jnp.int32(self.lists.slots if stop is None else stop * BLOCK_KEYS), jnp.int32(0)
            _, end = lax.while_loop(lambda s: (s[0] > first * BLOCK_KEYS) & (s[1] == 0), scan, top)
        return divide(end + BLOCK_KEYS - 1, BLOCK_KEYS)[0]

    # A block's way to a gather has three steps, each of which waits for the last one's load.

    def keys(self, block: Index) -> jax.Array:
        return self._read(block * BLOCK_KEYS + row_gather.own_slot())

    def look_up(self, key: jax.Array, wanted: Index = True) -> Found:
        used, page, size = self._sees(key) & wanted, None, self.lists.spec.page_size
        if size is not None:
            page = row_gather.read(self.lists.block_table, self.start + divide(key, size)[0], used)
        return Found(jnp.where(used, key, -1), page)

    def row(self, found: Found) -> jax.Array:
        row, size = self.start + found.key, self.lists.spec.page_size
        if found.page is not None and size is not None:
            page = jnp.clip(found.page, 0, self.lists.cache_rows // size - 1)
            row = page * size + divide(found.key, size)[1]
        return jnp.where(found.key < 0, -1, row)

    def to_gather(self, block: Index) -> Rows:
        return row_gather.spread(self.row(self.look_up(self.keys(block))))

    def by_row(self, block: Index) -> jax.Array:
        """For a matrix in registers whose rows are the block's keys, in a cache without pages."""
        slot = block * BLOCK_KEYS + registers.row_index()
        if self.lists.indices is None:
            key = self.first + slot
        else:
            at = self.query * self.lists.slots + jnp.minimum(slot, self.lists.slots - 1)
            key = gmem.gather(self.lists.indices, at)
            key = (
                jnp.where(slot < self.lists.slots, key, -1)
                if self.lists.slots % BLOCK_KEYS
                else key
            )
        return jnp.where(self._sees(key), self.start + key, -1)

    def to_mask(self, block: Index) -> list[jax.Array]:
        """For `mask`. Call it before waiting for the QK matmul, which then hides its loads."""
        first = block * BLOCK_KEYS + row_gather.lane()
        return [self._read(first + n) for n in range(0, BLOCK_KEYS, WARP_THREADS)]

    def mask(self, scores: jax.Array, keys: list[jax.Array]) -> jax.Array:
        """-inf in the columns of unused slots."""
        words = [row_gather.ballot(self._sees(key)) for key in keys]

        def hide() -> jax.Array:
            return registers.mask_bits(scores, list(map(registers.per_row, words)), -jnp.inf)

        return lax.cond(words[0] & words[1] == -1, lambda: scores, hide)
