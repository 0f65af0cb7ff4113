"""Each query's rows of the cache, in the forms that the latent kernels' roles read them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers, row_gather
from pallas_fa._gpu.launch import WARP_THREADS, divide
from pallas_fa._gpu.types import Index
from pallas_fa.attention import sparse
from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.sparsity import pad_to_multiple

BLOCK_KEYS = 64  # with 32, the QK matmul is slower for each key


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["rows", "counts", "firsts"], meta_fields=[]
)
@dataclasses.dataclass(frozen=True)
class KeyLists:
    """Arrays outside a kernel, and Refs inside."""

    rows: Any  # int32, with -1 for an unused slot. The lists lie end to end, in whole blocks.
    counts: Any  # int32 (queries,): every later slot of a list is unused
    firsts: Any = None  # int32 (queries,), if the lists are instead runs of one shared list

    @classmethod
    def of(cls, spec: Spec, operands: Operands, num_rows: int) -> "KeyLists":
        if operands.indices is not None:
            rows = sparse.chosen_rows(spec, operands, num_rows)
            counts = jnp.where(rows >= 0, jnp.arange(1, rows.shape[1] + 1), 0).max(1)
            return cls(pad_to_multiple(rows, 1, BLOCK_KEYS, -1).ravel(), counts)
        places = sparse.Places.of(spec, operands.sequences)
        own = places.of_sequence
        first, stop = key_range(spec, own, places.token + own.offset)
        counts = jnp.where(places.real & (stop > first), stop - first, 0)
        firsts = jnp.where(counts > 0, places.first_row(spec) + first, 0)
        return cls(jnp.arange(num_rows + BLOCK_KEYS), counts.ravel(), firsts.ravel())

    def num_blocks(self, query: Index) -> jax.Array:
        return divide(self.counts[query] + BLOCK_KEYS - 1, BLOCK_KEYS)[0]

    def _block(self, query: Index, block: Index) -> tuple[Index, Index]:
        """Where it starts in `rows`, and how many of its slots are the query's."""
        done = block * BLOCK_KEYS
        if self.firsts is None:  # its loads need not wait for the count
            slots = self.rows.shape[0] // self.counts.shape[0]
            return query * slots + done, slots - done
        return self.firsts[query] + done, self.counts[query] - done

    def to_gather(self, query: Index, block: Index, wanted: Index = True) -> row_gather.Rows:
        first, count = self._block(query, block)
        return row_gather.read_rows(self.rows, first, jnp.where(wanted, count, 0), BLOCK_KEYS)

    def by_row(self, query: Index, block: Index) -> jax.Array:
        """For a matrix in registers whose rows are the block's keys."""
        (first, count), slot = self._block(query, block), registers.row_index()
        return jnp.where(slot < count, gmem.gather(self.rows, first + slot), -1)

    def to_mask(self, query: Index, block: Index) -> list[jax.Array]:
        """For `mask`. Call it before waiting for the QK matmul, which then hides its loads."""
        first, count = self._block(query, block)
        return [
            row_gather.read_by_lane(self.rows, first + n, count - n)
            for n in range(0, BLOCK_KEYS, WARP_THREADS)
        ]


def mask(scores: jax.Array, by_lane: list[jax.Array]) -> jax.Array:
    """-inf in the columns of unused slots."""
    words = list(map(row_gather.used_bits, by_lane))

    def hide() -> jax.Array:
        return registers.mask_bits(scores, list(map(registers.per_row, words)), -jnp.inf)

    return lax.cond(words[0] & words[1] == -1, lambda: scores, hide)
