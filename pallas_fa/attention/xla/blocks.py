"""The loops over tiles of queries and of keys, and the block of scores where two meet."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa import backends
from pallas_fa._math import cdiv
from pallas_fa.attention import dropout, tree
from pallas_fa.attention.masks import key_range, sees, visible_keys
from pallas_fa.attention.problem import Int, Operands, Sequences, Spec
from pallas_fa.attention.scores import ScoreMod
from pallas_fa.attention.xla import tiles
from pallas_fa.attention.xla.tiles import (
    Tile,
    Tiling,
    full,
    gather,
    gather_broadcast,
    iota,
    make_tile,
)

_HALVED_QUERIES = 1024  # in a smaller tile, one more step costs more than a masked quarter
_SPLIT_ONCE = 256  # queries and keys, from which it pays to split their values before the matmul

type Carry = tuple[jax.Array, ...]
type _Step = Callable[[Block, Carry], Carry]


@dataclasses.dataclass(frozen=True)
class QueryTile:
    """One tile of queries, and the loop over the keys that it sees."""

    spec: Spec
    operands: Operands
    tiling: Tiling
    sequence: Sequences  # scalars, or (sequences, 1, 1)
    rows: Tile
    depths: jax.Array | None  # see `tree.depths`

    def _visible_keys(self) -> tuple[jax.Array, jax.Array]:
        tokens = self.rows.tokens
        first, stop = visible_keys(self.spec, self.sequence, tokens[0], len(tokens))
        return first, jnp.maximum(first, stop)

    def visit(self, step: _Step, carry: Carry, first: Int, stop: Int, size: int) -> Carry:
        """One step, on the `size` keys from `first`, as far as they lie before `stop`."""
        spec, operands, tokens = self.spec, self.operands, iota(size) + first
        outer, slots = self.rows.outer, self.sequence.kv_start + tokens
        if operands.block_table is not None and spec.page_size is not None:
            pages = gather(operands.block_table, (outer, tokens // spec.page_size))
            outer, slots = jnp.maximum(pages, 0), tokens % spec.page_size
        block = Block(self, make_tile(tokens, stop, outer, spec.heads_kv, slots, self.rows.whole))
        if self.rows.whole or (operands.mask is None and operands.q_segment_ids is None):
            return step(block, carry)
        # Skips an empty block. Unlike a cond, a loop is sure to update its carry in place.
        runs = block.visible.any().astype(jnp.int32)
        return lax.fori_loop(0, runs, lambda _, carry: step(block, carry), carry)

    def _loop(self, step: _Step, carry: Carry, first: Int, stop: Int) -> Carry:
        size = self.tiling.block_n

        def body(number: jax.Array, carry: Carry) -> Carry:
            return self.visit(step, carry, first + number * size, stop, size)

        return lax.fori_loop(0, (jnp.max(stop - first) + size - 1) // size, body, carry)

    def over_keys(self, step: _Step, carry: Carry, needed: Int = True) -> Carry:
        if not self.spec.max_kv:
            return carry
        if self.rows.whole and needed is True:
            return self.visit(step, carry, 0, self.spec.max_kv, self.spec.max_kv)
        first, stop = (0, self.spec.max_kv) if self.rows.whole else self._visible_keys()
        return self._loop(step, carry, first, jnp.where(needed, stop, first))

    def over_keys_peeled(self, step: _Step, carry: Carry) -> Carry:
        """`over_keys` with less memory traffic, for a `carry` that has a value for each row.

        The first step precedes the loop, so that a carry of zeros is never stored. Under a causal
        mask, the last step of a large tile takes only the later half of its rows.
        """
        if not self.spec.max_kv or self.rows.whole:
            return self.over_keys(step, carry)
        (first, stop), size, half = (
            self._visible_keys(),
            self.tiling.block_n,
            self.tiling.block_m // 2,
        )
        halved = self.spec.causal and self.depths is None and self.tiling.block_m >= _HALVED_QUERIES
        middle = stop
        if halved:
            size = min(size, self.tiling.block_m - half)
            middle = jnp.maximum(first, stop - size)
            position = self.rows.tokens[half - 1] + self.sequence.offset
            middle = jnp.clip(key_range(self.spec, self.sequence, position)[1], middle, stop)
        carry = self.visit(step, carry, first, middle, size)
        carry = self._loop(step, carry, first + size, middle)
        if not halved:
            return carry
        later = dataclasses.replace(self, rows=self.rows.after(half))
        ends = later.visit(step, tuple(x[:, :, half:] for x in carry), middle, stop, size)
        return tuple(x.at[:, :, half:].set(end) for x, end in zip(carry, ends, strict=True))

    def read_queries(self, q: jax.Array) -> jax.Array:
        parts = [x for x in (q, self.operands.q_rope) if x is not None]
        return jnp.concatenate([self.rows.read(x, self.spec.layout_q) for x in parts], -1)

    def softmax_start(self, queries: jax.Array) -> Carry:
        """row_max and row_sum before any key. A sink is a first key whose value is 0."""
        row_max, row_sum = (full(queries, (*queries.shape[:-1], 1), x) for x in (-jnp.inf, 0))
        if (sinks := self.operands.sinks) is None:
            return row_max, row_sum
        return jnp.maximum(row_max, sinks[:, None, None]), row_sum + 1


class Block:
    """A tile of queries against a tile of keys. Its arrays are (sequences, Nq, queries, keys)."""

    def __init__(self, tile: QueryTile, keys: Tile) -> None:
        self.spec, self.operands, self.keys = tile.spec, tile.operands, keys
        rows, operands = tile.rows, tile.operands
        sequence = Sequences(*(jnp.asarray(field)[..., None] for field in tile.sequence))
        outer, head, query = (index[..., None] for index in (rows.outer, rows.heads, rows.tokens))
        self.index = outer, head, query, (key := keys.tokens[..., None, :])
        self.visible = rows.valid[..., None] & keys.valid[..., None, :]
        cached = sequence.kv_len - sequence.q_len
        if tile.depths is None:
            self.positions = query + sequence.offset, key
            if self.spec.causal or (self.spec.left, self.spec.right) != (None, None):
                first, stop = key_range(self.spec, sequence, self.positions[0])
                self.visible &= (first <= key) & (key < stop)
        else:
            own, other = (gather(tile.depths, (outer, x)) for x in (query, key - cached))
            self.positions = own + sequence.offset, jnp.where(key < cached, key, cached + other)
            self.visible &= sees(self.spec, sequence, *self.positions)
        if operands.mask is not None:
            self.visible &= gather_broadcast(operands.mask, *self.index)
        self.mod, self.bias = ScoreMod(self.spec, natural=True), None
        if operands.bias is not None:
            self.bias = gather_broadcast(operands.bias, *self.index).astype(jnp.float32)
            self.visible &= self.bias != -jnp.inf
        if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
            ids = gather(operands.q_segment_ids, (outer, query))
            self.visible &= (ids >= 0) & (ids == gather(operands.kv_segment_ids, (outer, key)))
        if operands.tree_mask is not None:
            draft = key - cached
            self.visible &= (draft < 0) | gather_broadcast(operands.tree_mask, outer, query, draft)
        self.shape = jnp.broadcast_shapes(*(i.shape for i in self.index))

    def _read(self, array: jax.Array, scale: jax.Array | None) -> jax.Array:
        vectors, operands = self.keys.read(array, self.spec.layout_kv, scale), self.operands
        if operands.mask is None and operands.bias is None and operands.q_segment_ids is None:
            return vectors
        # A prob of 0 does not cancel a NaN, so keys that no row sees are cleared.
        seen = _pack_gqa(self.spec, jnp.broadcast_to(self.visible, self.shape)).any(2)
        return jnp.where(seen[..., None], vectors, 0)

    def read_keys(self, k: jax.Array) -> jax.Array:
        keys, operands = self._read(k, self.operands.k_scale), self.operands
        if operands.k_rope is None:
            return keys
        return jnp.concatenate([keys, self._read(operands.k_rope, operands.k_rope_scale)], -1)

    def read_values(self, v: jax.Array) -> jax.Array:
        return self._read(v, self.operands.v_scale)

    def scores(self, queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The scores, with -inf where masked, and the result of `ScoreMod.cap`."""
        slopes, (query, key), alibi = self.operands.alibi_slopes, self.positions, None
        if slopes is not None:
            alibi = gather_broadcast(slopes, *self.index[:2]), query - key
        capped = self.mod.cap(grouped_matmul(self.spec, "bhrd,bhkd->bhrk", queries, keys))
        return jnp.where(self.visible, self.mod.add(capped, self.bias, alibi), -jnp.inf), capped

    def drop(self, x: jax.Array) -> jax.Array:
        rate, seeds = self.spec.dropout_rate, self.operands.dropout_seeds
        if seeds is not None:
            words = (gather_broadcast(seeds, *self.index[:2], word) for word in range(2))
            keep = dropout.keep(next(words), next(words), self.index[2], self.index[3], rate)
        elif self.operands.dropout_mask is not None:
            keep = gather_broadcast(self.operands.dropout_mask, *self.index)
        else:
            return x
        return jnp.where(keep, x / (1 - rate), 0)

    def add_to_bias(self, dbias: jax.Array, dscores: jax.Array) -> jax.Array:
        shared = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
        index = tuple(
            jnp.zeros((1,) * 4, jnp.int32) if axis in shared else i
            for axis, i in enumerate(self.index)
        )
        if self.keys.tokens.ndim > 1:  # the sequences are at different keys
            shared = tuple(axis for axis in shared if axis)
            index = jnp.broadcast_to(index[0], self.index[0].shape), *index[1:]
        return dbias.at[index].add(dscores.sum(shared, keepdims=True), mode="drop")


def over_queries(
    spec: Spec,
    operands: Operands,
    step: Callable[[QueryTile, Carry], Carry],
    carry: Carry,
    backward: bool = False,
) -> Carry:
    if not spec.batch or not spec.max_q:
        return carry
    tiling = tiles.choose_tiling(spec, operands.sequences, backward)
    depths = tree.depths(operands) if spec.by_depth else None

    whole = tiling.whole

    def one_group(number: Int, carry: Carry) -> Carry:
        outer = (iota(tiling.sequences) + number * tiling.sequences)[:, None, None]
        own = jnp.asarray(number) if tiling.sequences == 1 else outer
        # Constants in place of these would make XLA hang while it simplifies the loops on a mesh.
        fields = (x[0] if whole else gather(jnp.asarray(x), (own,)) for x in operands.sequences)
        sequence = Sequences(*fields)
        if spec.batch % tiling.sequences:
            sequence = sequence._replace(q_len=jnp.where(outer < spec.batch, sequence.q_len, 0))

        def body(block: Int, carry: Carry) -> Carry:
            tokens = block * tiling.block_m + iota(tiling.block_m)
            slots = sequence.q_start + tokens
            rows = make_tile(tokens, sequence.q_len, outer, spec.heads_q, slots, whole)
            return step(QueryTile(spec, operands, tiling, sequence, rows, depths), carry)

        blocks = cdiv(sequence.q_len.max(), tiling.block_m)
        return body(0, carry) if whole else lax.fori_loop(0, blocks, body, carry)

    steps = cdiv(spec.batch, tiling.sequences)
    return one_group(0, carry) if whole else lax.fori_loop(0, steps, one_group, carry)


def matmul(spec: Spec, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if a.dtype.itemsize == 2:
        return jnp.einsum(subscripts, a, b.astype(a.dtype), preferred_element_type=jnp.float32)
    if spec.dtype != jnp.float32 and spec.kv_dtype is None:
        # HIGH (TF32 on a GPU, three bfloat16 passes on a TPU) holds any 16-bit input exactly.
        return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGH)
    if min(a.shape[-2:]) <= 16 or not backends.available("gpu"):
        return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)
    # Six products of bfloat16 terms are as exact as float32's, and run on the tensor cores.
    if not subscripts.endswith("->bhrk") or min(a.shape[2], b.shape[2]) < _SPLIT_ONCE:
        return jnp.einsum(subscripts, a, b, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)
    # One long contraction, with the small products first.
    a, b = _bfloat16_terms(a, (2, 1, 0, 1, 0, 0)), _bfloat16_terms(b, (0, 1, 2, 0, 1, 0))
    return matmul(spec, subscripts, a, b)


def _bfloat16_terms(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    """x is the sum of three terms, of which the first is the largest. Here they lie end to end."""
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(x, 8, 7))
        x -= terms[-1]
    return jnp.concatenate([terms[n].astype(jnp.bfloat16) for n in order], -1)


def _pack_gqa(spec: Spec, rows: jax.Array) -> jax.Array:
    """The query heads that share a KV head, stacked as more rows of it."""
    return rows.reshape(rows.shape[0], spec.heads_kv, -1, rows.shape[-1])


def grouped_matmul(spec: Spec, subscripts: str, rows: jax.Array, keys: jax.Array) -> jax.Array:
    result = matmul(spec, subscripts, _pack_gqa(spec, rows), keys)
    return result.reshape(*rows.shape[:-1], -1)


def transposed_matmul(spec: Spec, probs: jax.Array, rows: jax.Array) -> jax.Array:
    return matmul(spec, "bhrk,bhrd->bhkd", _pack_gqa(spec, probs), _pack_gqa(spec, rows))
