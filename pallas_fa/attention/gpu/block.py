"""One block of scores in a consumer's registers, and all that depends on where it lies.

Masks cost nothing in a block where every row sees every column.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem, registers
from pallas_fa._gpu.launch import ROWS
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv
from pallas_fa.attention import dropout
from pallas_fa.attention.gpu import softmax
from pallas_fa.attention.gpu.scheduler.block_lists import WORD_BITS
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.score_operands import (
    WIDEST_BLOCK,
    ListEntry,
    ScoreOperands,
    element,
    first_tabled_slot,
)
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.masks import query_range, slot_range
from pallas_fa.attention.problem import Spec

type _Bounds = tuple[jax.Array | None, jax.Array | None]  # each row's columns [first, stop)


class _Block:
    """Make it before waiting for the QK matmul, which then hides the loads that start here."""

    columns: int
    # Provided by subclasses, and computed on use so that unused ones cost nothing:
    _row_token: Index  # each row's index in its sequence
    _head: Index  # each row's query head
    _first_distance: jax.Array  # each row's p - j in column 0, or its negative

    def __init__(
        self, spec: Spec, operands: ScoreOperands[Ref], queries: Rows, entry: ListEntry
    ) -> None:
        self.spec, self.operands, self.queries, self.entry = spec, operands, queries, entry
        slopes, seeds = operands.slopes, operands.seeds
        self._slope = None if slopes is None else self._of_head(slopes, 0)
        self._seeds = None if seeds is None else [self._of_head(seeds, n) for n in range(2)]

    def scores(self, capped: jax.Array, bias: jax.Array | None) -> jax.Array:
        """Adds the bias and ALiBi to the result of `softmax.softcap`, and applies the masks."""
        alibi = None
        if self._slope is not None:
            distance = self._distance()
            alibi = registers.broadcast_rows(registers.per_row(self._slope), capped), distance
        scores = softmax.score_mod(self.spec).add(capped, bias, alibi)
        scores = self._apply_structured_masks(scores)
        if self.entry.partial is None:
            return scores
        return lax.cond(self.entry.partial, self._apply_dense_masks, lambda x: x, scores)

    def dropout(self) -> Callable[[jax.Array], jax.Array]:
        """A function that zeroes the dropped elements of a matrix shaped like the scores."""
        if self.operands.dropout_mask is not None:
            words = self._words(self.operands.dropout_mask)
            return lambda x: registers.mask_bits(x, words, 0.0)
        if self._seeds is None:
            return lambda x: x
        (row_seed, row_step), (column_seed, column_step) = self._by_side(
            *zip(self._seeds, (dropout.QUERY_STEP, dropout.KEY_STEP), strict=True)
        )
        first = dropout.counter(column_seed, self.entry.block * self.columns, column_step)
        by_column = registers.iota(first, column_step, self.columns)
        by_row = dropout.counter(row_seed, self._row_token, row_step)
        by_row = registers.broadcast_rows(by_row, by_column)
        keep = dropout.keep_by_counters(by_row, by_column, self.spec.dropout_rate)
        return lambda x: jnp.where(keep, x, 0.0)

    def _distance(self) -> jax.Array:
        """Each score's p - j, or its negative."""
        return registers.iota(self._first_distance.astype(jnp.float32), -1.0, self.columns)

    def _by_side[T](self, of_queries: T, of_keys: T) -> tuple[T, T]:
        """That of the rows, and that of the columns."""
        raise NotImplementedError

    def _apply_structured_masks(self, scores: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _apply_dense_masks(self, scores: jax.Array) -> jax.Array:
        operands, sequence = self.operands, self.queries.work.sequence
        if operands.mask is not None:
            scores = registers.mask_bits(scores, self._words(operands.mask), -jnp.inf)
        if operands.row_ids is not None and operands.column_ids is not None:
            ids = gmem.gather(operands.row_ids, _row(operands.row_ids, sequence, self._row_token))
            start = _row(operands.column_ids, sequence), self.entry.block * self.columns
            others = gmem.repeat_row(operands.column_ids, *start, self.columns)
            scores = jnp.where(registers.broadcast_rows(ids, scores) == others, scores, -jnp.inf)
        return scores

    def _words(self, bits: Ref) -> list[jax.Array]:
        """Each row's words of this block, in an array from `pack_bits`."""
        row = _row(bits, self.queries.work.sequence, self._head, self._row_token)
        words = cdiv(self.columns, WORD_BITS)
        first = jnp.minimum(self.entry.block * words, bits.shape[3] - words)
        return [gmem.gather(bits, row, first + word) for word in range(words)]

    def _of_head(self, ref: Ref, column: int) -> jax.Array:
        sequence = self.queries.work.sequence
        if self.queries.heads == 1:
            return element(ref, sequence, self.queries.head, column)
        return gmem.gather(ref, _row(ref, sequence, self._head), column)


class Block(_Block):
    """Rows are one consumer's queries, and columns are the keys of a block."""

    def __init__(
        self, spec: Spec, operands: ScoreOperands[Ref], queries: Rows, entry: ListEntry, keys: int
    ) -> None:
        self.columns = keys
        super().__init__(spec, operands, queries, entry)

    @property
    def _row_token(self) -> Index:  # type: ignore[override]
        return self.queries.token + gmem.row_token_and_head(self.queries.heads)[0]

    @property
    def _head(self) -> Index:  # type: ignore[override]
        return self.queries.head + gmem.row_token_and_head(self.queries.heads)[1]

    @property
    def _first_distance(self) -> jax.Array:  # type: ignore[override]
        return self._row_token + self.queries.work.offset - self.entry.block * self.columns

    def _depth(self, depths: Ref) -> jax.Array:
        return gmem.gather(depths, _row(depths, self.queries.work.sequence, self._row_token))

    def _distance(self) -> jax.Array:
        work, depths, keys = self.queries.work, self.operands.depths, self.operands.key_positions
        if depths is None or keys is None:
            return super()._distance()
        first_key = self.entry.block * self.columns
        # Both ends of the table hold no draft, so they serve for every block beyond them.
        column = jnp.clip(first_key - first_tabled_slot(work), 0, keys.shape[1] - WIDEST_BLOCK)
        key = gmem.repeat_row(keys, work.sequence, column, self.columns)
        position = self._depth(depths) + (work.offset - first_key + column)
        return (registers.broadcast_rows(position, key) - key).astype(jnp.float32)

    def _by_side[T](self, of_queries: T, of_keys: T) -> tuple[T, T]:
        return of_queries, of_keys

    def _apply_structured_masks(self, scores: jax.Array) -> jax.Array:
        spec, work, token = self.spec, self.queries.work, self.queries.token
        assert isinstance(work, WorkTile)
        key, depths = self.entry.block * self.columns, self.operands.depths
        row_token, _ = gmem.row_token_and_head(self.queries.heads)
        seqlens = work._replace(
            kv_len=jnp.where(work.n_block_max > work.n_block_min, work.kv_len, 0)
        )
        last: Index
        if depths is None:
            seqlens, last = seqlens._replace(offset=token + work.offset), self.queries.tokens - 1
        else:
            last = work.q_len - 1

        def bounds(rows: Index | None = None) -> tuple[jax.Array, jax.Array]:
            """Of one row, or else of each."""
            if rows is None:
                rows = row_token if depths is None else self._depth(depths)
            first, stop = slot_range(spec, seqlens, rows)
            return first - key, stop - key

        scores = _mask_if(bounds(0)[1] < self.columns, scores, lambda: (None, bounds()[1]))
        if spec.left is not None:
            scores = _mask_if(bounds(last)[0] > 0, scores, lambda: (bounds()[0], None))
        if (tree := self.operands.tree) is None:
            return scores
        in_tree = key - (work.kv_len - work.q_len)  # the block's first key, from the tree's first
        apply = functools.partial(self._apply_tree, scores, tree, in_tree + WIDEST_BLOCK)
        return lax.cond(in_tree > -self.columns, apply, lambda: scores)

    def _apply_tree(self, scores: jax.Array, tree: Ref, first_bit: jax.Array) -> jax.Array:
        row = _row(tree, self.queries.work.sequence, self._row_token)
        first, shift = first_bit >> 5, first_bit & (WORD_BITS - 1)
        words = [
            gmem.gather(tree, row, jnp.minimum(first + n, tree.shape[2] - 1))
            for n in range(cdiv(self.columns, WORD_BITS) + 1)
        ]
        shift = registers.per_row(shift)
        aligned = [  # in two steps, since a shift by 32 is undefined
            lax.shift_right_logical(low, shift) | (high << 1 << (WORD_BITS - 1 - shift))
            for low, high in itertools.pairwise(words)
        ]
        return registers.mask_bits(scores, aligned, -jnp.inf)


class TransposedBlock(_Block):
    """Rows are the 64 keys from `key`, and columns are a block of one head's queries."""

    def __init__(
        self, spec: Spec, operands: ScoreOperands[Ref], queries: Rows, entry: ListEntry, key: Index
    ) -> None:
        self.columns, self.key, self._head = queries.tokens, key, queries.head
        super().__init__(spec, operands, queries, entry)

    @property
    def _row_token(self) -> Index:  # type: ignore[override]
        return self.key + registers.row_index()

    @property
    def _first_distance(self) -> jax.Array:  # type: ignore[override]
        return self._row_token - self.queries.work.offset - self.queries.token

    def _by_side[T](self, of_queries: T, of_keys: T) -> tuple[T, T]:
        return of_keys, of_queries

    def _apply_structured_masks(self, scores: jax.Array) -> jax.Array:
        spec, work, query, key = self.spec, self.queries.work, self.queries.token, self.key
        row = registers.row_index()

        def first(rows: Index) -> jax.Array:
            seen_from = query_range(spec, work, key + rows)[0] - query
            return jnp.where(key + rows < work.kv_len, seen_from, self.columns)

        def stop(rows: Index) -> jax.Array:
            return query_range(spec, work, key + rows)[1] - query

        scores = _mask_if(first(ROWS - 1) > 0, scores, lambda: (first(row), None))
        if spec.left is not None:
            scores = _mask_if(stop(0) < self.columns, scores, lambda: (None, stop(row)))
        return scores


def _mask_if(edge: jax.Array, scores: jax.Array, bounds: Callable[[], _Bounds]) -> jax.Array:
    return lax.cond(
        edge, lambda: registers.mask_columns(scores, *bounds(), -jnp.inf), lambda: scores
    )


def _row(ref: Ref, *indices: Index) -> jax.Array:
    """A row of `ref` with its leading axes flattened. Clamping broadcasts an axis of size 1."""
    row = jnp.int32(0)
    for index, size in zip(indices, ref.shape[:-1], strict=True):
        row = row * size + jnp.minimum(index, size - 1)
    return row
