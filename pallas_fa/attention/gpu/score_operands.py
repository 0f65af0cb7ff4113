"""The operands that change or hide scores, in the form that the kernels read them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu.launch import round_up
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv
from pallas_fa.attention import tree
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.scheduler import block_lists
from pallas_fa.attention.gpu.scheduler.block_lists import (
    WORD_BITS,
    BlockLists,
    BlockShape,
    pack_bits,
)
from pallas_fa.attention.masks import Sequence
from pallas_fa.attention.problem import Ints, Operands, Spec
from pallas_fa.attention.sparsity import of_segments, pad_to_multiple

WIDEST_BLOCK = 128  # keys


class ScoreOperands[T](NamedTuple):
    """Arrays outside a kernel, and Refs inside. Leading axes of size 1 are broadcast."""

    mask: T | None  # from `pack_bits`: (B, Nq, rows, words)
    dropout_mask: T | None  # the same
    tree: T | None  # from `_pack_tree`
    depths: T | None  # with `spec.by_depth`: int32 (B, M, 1)
    key_positions: T | None  # with that and ALiBi: int32 (B, slots from `first_tabled_slot`)
    row_ids: T | None  # segments: int32 (B, rows, 1); padding is -1
    column_ids: T | None  # int32 (B, columns) in whole blocks; padding is -2
    lists: T | None  # `BlockLists.entries`; given exactly if there is a mask or segments
    padded_keys: T | None  # bits (B, Nkv, words): the keys to zero, since they may hold NaN
    padded_queries: T | None  # bits (B, 1, words)
    bias: T | None  # (B, Nq, Sq, Skv); a bias with no key axis is one block wide
    slopes: T | None  # float32 (B, Nq, 1)
    seeds: T | None  # uint32 (B, Nq, 2)

    def block_at(self, tile: tuple[Index, Index, Index], position: jax.Array) -> "ListEntry":
        """The block at a `position` of the list of a (sequence, head group, tile)."""
        if self.lists is None:
            return ListEntry(position, None)
        entry = element(self.lists, *tile, position)  # type: ignore[arg-type]
        return ListEntry(entry >> 1, entry & 1 == 1)


class ListEntry(NamedTuple):
    block: jax.Array
    partial: jax.Array | None  # whether the mask or the segments hide some of it


def element(ref: Ref, *indices: Index) -> jax.Array:
    """One scalar. Indices are clamped, which broadcasts an axis of size 1."""
    pairs = zip(indices, ref.shape, strict=True)
    return ref[tuple(jnp.minimum(index, size - 1) for index, size in pairs)]


def block_words(
    bits: Ref, sequence: Index, head: Index, block: Index, size: int
) -> list[jax.Array]:
    """The words of one block of `size` tokens in `padded_keys` or `padded_queries`."""
    words = cdiv(size, WORD_BITS)
    return [element(bits, sequence, head, block * words + word) for word in range(words)]


def prepare(
    spec: Spec, operands: Operands, shape: BlockShape, transposed: bool = False
) -> tuple[ScoreOperands[jax.Array], BlockLists | None]:
    """For a kernel whose rows are queries; or, if `transposed`, keys."""

    def pack(mask: jax.Array | None) -> jax.Array | None:
        if mask is None:
            return None
        if transposed:
            return pack_bits(mask, spec.extent_q, shape.columns, axis=2).swapaxes(2, 3)
        return pack_bits(mask, spec.extent_kv, shape.columns)

    mask, occupancies = pack(operands.mask), []
    row_ids = column_ids = key_padding = padded_keys = padded_queries = None
    if operands.mask is not None and mask is not None:
        occupancies.append(block_lists.of_mask(mask, shape))
        batch, heads, queries, keys = operands.mask.shape
        if queries == 1:
            by_kv_head = operands.mask.reshape(batch, min(heads, spec.heads_kv), -1, keys)
            key_padding = ~by_kv_head.any(axis=2)
    if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
        q_ids, kv_ids = operands.q_segment_ids, operands.kv_segment_ids
        rows, columns = (kv_ids, q_ids) if transposed else (q_ids, kv_ids)
        occupancies.append(of_segments(rows, columns, shape.rows, shape.columns))
        row_ids = jnp.maximum(rows, -1)[..., None]
        column_ids = pad_to_multiple(jnp.where(columns < 0, -2, columns), 1, shape.columns, -2)
        key_padding = (kv_ids[:, None] < 0) | (False if key_padding is None else key_padding)
        if transposed:
            padded_queries = pack_bits(q_ids[:, None] < 0, spec.extent_q, shape.columns)
    if key_padding is not None:
        block = shape.rows if transposed else shape.columns
        padded_keys = pack_bits(key_padding, spec.extent_kv, block)
    lists = block_lists.make_lists(occupancies) if occupancies else None
    key_positions = None
    if spec.by_depth and operands.alibi_slopes is not None:
        slots = round_up(spec.max_q + 1, 2) + 2 * WIDEST_BLOCK
        start = -first_tabled_slot(operands.sequences)
        key_positions = tree.key_positions(operands, (spec.batch, slots), start)
    return ScoreOperands(
        mask=mask,
        dropout_mask=pack(operands.dropout_mask),
        tree=None if operands.tree_mask is None else _pack_tree(spec, operands),
        depths=tree.depths(operands)[..., None] if spec.by_depth else None,
        key_positions=key_positions,
        row_ids=row_ids,
        column_ids=column_ids,
        lists=lists and lists.entries,
        padded_keys=padded_keys,
        padded_queries=padded_queries,
        bias=None if operands.bias is None else _bias_for_tma(operands.bias),
        slopes=None if operands.alibi_slopes is None else operands.alibi_slopes[..., None],
        seeds=operands.dropout_seeds,
    ), lists


def first_tabled_slot(sequence: Sequence) -> Ints:
    """A block before the drafts, and even, as a pair of columns is loaded at once."""
    return (sequence.kv_len - sequence.q_len & ~1) - WIDEST_BLOCK


def _pack_tree(spec: Spec, operands: Operands) -> jax.Array:
    """Bits (B, M, words). A block's worth of ones comes first, for the keys before the tree."""
    widths = (0, 0), (0, 0), (WIDEST_BLOCK, 0)
    bits = jnp.pad(tree.visible_drafts(spec, operands), widths, constant_values=True)
    return pack_bits(bits, bits.shape[2], WORD_BITS)


def _bias_for_tma(bias: jax.Array) -> jax.Array:
    if bias.shape[3] == 1:
        return jnp.broadcast_to(bias, (*bias.shape[:3], WIDEST_BLOCK))
    return pad_to_multiple(bias, 3, tensors.ALIGNMENT)
