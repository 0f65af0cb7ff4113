"""Masking a block of scores. Structured masks cost nothing where every row sees every column."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.registers import WORD_BITS
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.masks import key_range, query_range
from pallas_fa.attention.problem import Spec


def pack_mask(mask: jax.Array | None, extent: int, block: int) -> jax.Array | None:
    """A dense mask as bits along its last axis; every `block` of them starts a new word."""
    if mask is None:
        return None
    blocks, words = -(-extent // block), -(-block // WORD_BITS)
    lead = mask.shape[:3]
    mask = jnp.broadcast_to(mask, (*lead, extent))
    mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, blocks * block - extent)])
    mask = mask.reshape(*lead, blocks, block)
    mask = jnp.pad(mask, [(0, 0)] * 4 + [(0, words * WORD_BITS - block)])
    bits = mask.reshape(*lead, blocks * words, WORD_BITS).astype(jnp.int32)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(axis=-1, dtype=jnp.int32)


def apply_mask(
    spec: Spec,
    tiling: Tiling,
    mask: Ref | None,
    item: Item,
    consumer: jax.Array,
    block: jax.Array,
    scores: jax.Array,
) -> jax.Array:
    """For scores whose rows are one consumer's queries and whose columns are keys."""
    key, token = block * tiling.keys, item.token + consumer * tiling.consumer_tokens
    row_token, row_head = gmem.row_token_and_head(tiling.heads)
    kv_len = jnp.where(item.stop > item.first, item.kv_len, 0)

    def bounds(rows: Index) -> tuple[jax.Array, jax.Array]:
        first, stop = key_range(spec, token + item.offset + rows, kv_len, item.prefix)
        return first - key, stop - key

    scores = _mask_if(bounds(0)[1] < tiling.keys, scores, lambda: (None, bounds(row_token)[1]))
    if spec.left is not None:
        edge = bounds(tiling.consumer_tokens - 1)[0] > 0
        scores = _mask_if(edge, scores, lambda: (bounds(row_token)[0], None))
    place = (item.sequence, item.head + row_head, token + row_token)
    return scores if mask is None else _apply_dense_mask(scores, mask, place, block)


def apply_mask_transposed(
    spec: Spec, mask: Ref | None, queries: Rows, key: jax.Array, scores: jax.Array
) -> jax.Array:
    """For scores whose rows are the keys from `key`, and whose columns are `queries`."""
    item, query, head = queries.item, queries.token, queries.head
    block, row = lax.div(query, scores.shape[1]), registers.row_index()

    def first(rows: Index) -> jax.Array:
        seen_from = query_range(spec, item, key + rows)[0] - query
        return jnp.where(key + rows < item.kv_len, seen_from, scores.shape[1])

    scores = _mask_if(first(ROWS - 1) > 0, scores, lambda: (first(row), None))
    if spec.left is not None:
        edge = query_range(spec, item, key)[1] - query < scores.shape[1]
        scores = _mask_if(
            edge, scores, lambda: (None, query_range(spec, item, key + row)[1] - query)
        )
    place = (item.sequence, head, key + row)
    return scores if mask is None else _apply_dense_mask(scores, mask, place, block)


def _mask_if(
    edge: jax.Array,
    scores: jax.Array,
    bounds: Callable[[], tuple[jax.Array | None, jax.Array | None]],
) -> jax.Array:
    return lax.cond(
        edge, lambda: registers.mask_columns(scores, *bounds(), -jnp.inf), lambda: scores
    )


def _apply_dense_mask(
    scores: jax.Array, mask: Ref, place: tuple[Index, Index, Index], block: jax.Array
) -> jax.Array:
    """Applies a mask from `pack_mask`. `place` indexes its first three axes for each row."""
    row = 0 * registers.row_index()
    for index, size in zip(place, mask.shape[:3], strict=True):
        row = row * size + jnp.minimum(index, size - 1)
    words = -(-scores.shape[1] // WORD_BITS)
    first = jnp.minimum(block * words, mask.shape[3] - words)
    bits = [gmem.gather(mask, row, first + word) for word in range(words)]
    return registers.mask_bits(scores, bits, -jnp.inf)
