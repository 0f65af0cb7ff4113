"""Latent attention as one flat list of queries, each with its own rows of the cache.

With one KV head, every cache but an NZ one is a matrix of such rows. Lengths, masks and pages only
decide which rows a query gets, so the matmuls see none of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa.attention import layouts, tree
from pallas_fa.attention.masks import slot_range
from pallas_fa.attention.problem import Operands, Sequences, Shapes, Spec
from pallas_fa.attention.scans import count_up_to


class Places(NamedTuple):
    """Where each query lies. The arrays broadcast to (B, Sq), or for TND to (T,)."""

    sequence: jax.Array
    token: jax.Array  # counted from the start of its sequence
    of_sequence: Sequences

    @classmethod
    def of(cls, shapes: Shapes, sequences: Sequences) -> "Places":
        token = jnp.arange(shapes.extent_q)
        if shapes.layout_q != "TND":
            fields = (jnp.asarray(x)[:, None] for x in sequences)
            return cls(jnp.arange(shapes.batch)[:, None], token, Sequences(*fields))
        sequence = jnp.maximum(count_up_to(jnp.asarray(sequences.q_start), token) - 1, 0)
        own = Sequences(*(jnp.asarray(x)[sequence] for x in sequences))
        return cls(sequence, token - own.q_start, own)

    @property
    def real(self) -> jax.Array:
        """False for padding."""
        return (self.token >= 0) & (self.token < self.of_sequence.q_len)

    def first_row(self, spec: Spec) -> jax.Array:
        """That of the sequence's first key, in a cache without pages."""
        if spec.layout_kv == "TND":
            return jnp.asarray(self.of_sequence.kv_start)
        return self.sequence * spec.extent_kv


def _read(x: jax.Array, *index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _flat_places(spec: Spec, operands: Operands) -> Places:
    """Each array is (queries, 1)."""
    places = Places.of(spec, operands.sequences)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, places.real.shape).reshape(-1, 1), places)


def visible_indices(spec: Spec, operands: Operands) -> jax.Array:
    """int32 (queries, K), with -1 for the unused and the hidden."""
    assert operands.indices is not None
    key = operands.indices.reshape(-1, operands.indices.shape[-1])
    sequence, token, own = places = _flat_places(spec, operands)
    depth = _read(tree.depths(operands), sequence, token) if spec.by_depth else token
    first, stop = slot_range(spec, own, depth)
    seen = places.real & (first <= key) & (key < stop)
    if operands.tree_mask is not None:
        draft = key - (own.kv_len - own.q_len)
        seen &= (draft < 0) | _read(tree.visible_drafts(spec, operands), sequence, token, draft)
    return jnp.where(seen, key, -1)


def chosen_rows(spec: Spec, operands: Operands, num_rows: int) -> jax.Array:
    """`visible_indices`, as rows of the cache."""
    key, places = visible_indices(spec, operands), _flat_places(spec, operands)
    row = places.first_row(spec) + key
    if operands.block_table is not None and spec.page_size is not None:
        entry, within = jnp.divmod(jnp.maximum(key, 0), spec.page_size)
        page = _read(operands.block_table, places.sequence, entry)
        row = jnp.clip(page, 0, num_rows // spec.page_size - 1) * spec.page_size + within
    return jnp.where(key >= 0, row, -1)


def by_query(x: jax.Array, layout: str) -> jax.Array:
    """(queries, heads, D)."""
    x = x.swapaxes(1, 2) if layout == "BNSD" else x
    return x.reshape(-1, *x.shape[-2:])


def in_layout(spec: Spec, x: jax.Array, layout: str) -> jax.Array:
    """The inverse of `by_query`."""
    x = x if layout == "TND" else x.reshape(spec.batch, spec.extent_q, *x.shape[1:])
    return x.swapaxes(1, 2) if layout == "BNSD" else x


def statistic_by_query(x: jax.Array) -> jax.Array:
    """The LSE, or an array shaped like it, as (queries, heads)."""
    return x.swapaxes(-1, -2).reshape(-1, x.shape[-2])


def finish_lse(spec: Spec, operands: Operands, lse: jax.Array) -> jax.Array:
    """From (queries, heads). Padding has no sink."""
    real = Places.of(spec, operands.sequences).real[..., None]
    return jnp.where(real, lse.reshape(*real.shape[:-1], spec.heads_q), -jnp.inf).swapaxes(-1, -2)


class FlatCache(NamedTuple):
    values: jax.Array  # (rows, D)
    scale: jax.Array | None  # (rows or 1, equal blocks of channels)

    @classmethod
    def of(cls, spec: Spec, x: jax.Array, scale: jax.Array | None) -> "FlatCache":
        """An NZ cache is copied."""
        x = layouts.nz_to_bnbd(spec.layout_kv, x) if spec.layout_kv.startswith("PA_NZ") else x
        scale = None if scale is None else scale.reshape(-1, scale.shape[-1])
        return cls(x.reshape(-1, x.shape[-1]), scale)

    def read(self, rows: jax.Array) -> jax.Array:
        """In float32, with zeros for row -1."""
        values = _read(self.values, rows).astype(jnp.float32)
        if self.scale is not None:
            values *= _read(self.scale, rows).repeat(values.shape[-1] // self.scale.shape[1], -1)
        return jnp.where(rows[..., None] >= 0, values, 0)


def flat_caches(spec: Spec, kv: jax.Array, operands: Operands) -> list[FlatCache]:
    """The latent one, and the rotary one if there is any."""
    pairs = (kv, operands.k_scale), (operands.k_rope, operands.k_rope_scale)
    return [FlatCache.of(spec, x, scale) for x, scale in pairs if x is not None]


def flat_queries(spec: Spec, q: jax.Array, operands: Operands) -> list[jax.Array]:
    return [by_query(x, spec.layout_q) for x in (q, operands.q_rope) if x is not None]


def finish_gradients(
    spec: Spec, kv: jax.Array, dq: list[jax.Array], dk: list[jax.Array]
) -> tuple[jax.Array, ...]:
    """A backend's results, from those for `flat_queries` and `flat_caches`. dk includes dv."""

    def like_cache(x: jax.Array) -> jax.Array:
        return x.astype(spec.dtype).reshape(*kv.shape[:-1], x.shape[-1])

    dq = [in_layout(spec, x.astype(spec.dtype), spec.layout_q) for x in dq]
    return dq[0], like_cache(dk[0]), jnp.zeros_like(kv), *dq[1:], *map(like_cache, dk[1:])
