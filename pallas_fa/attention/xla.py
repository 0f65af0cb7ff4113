"""The `xla` backend: blockwise attention in plain JAX, for any device, in linear memory.

Three nested loops with run-time bounds go over the sequences, each one's real query rows, and the
keys that those rows can see. Tiles are gathered from the arrays where they lie, so no layout is
converted and no sequence is padded.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa.attention import layouts
from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Int, Operands, Sequences, Spec

OPTIONS = {"scale", "causal", "left", "right", "softcap", "return_lse", "deterministic"}
OPTIONS |= {"block_table", "mask", "sinks"}
_SCORES_PER_TILE = 2**23  # 32 MiB of float32
_OUT_OF_BOUNDS = 2**30

type Carry = tuple[jax.Array, ...]


class Tiling(NamedTuple):
    sequences: int
    queries: int
    keys: int


def choose_tiling(spec: Spec, sequences: Sequences) -> Tiling:
    if spec.deterministic:
        # The order of every sum must not follow the batch's shape.
        return Tiling(1, 64, 512)
    together = spec.batch if sequences.static else 1  # static sequences are all alike
    budget = _SCORES_PER_TILE // (together * spec.heads_q)
    queries = min(spec.max_q, 512 if budget >= 512 * 512 else 128)
    if spec.layout_q == "TND":
        # A batch of mostly decodes must not pay for a prefill's tile on each of them.
        queries = min(queries, max(16, 2 * spec.extent_q // spec.batch))
    keys = min(max(spec.max_kv, 1), max(budget // queries, 128), 512 if queries > 16 else 1024)
    return Tiling(together, queries, keys)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Consecutive tokens of some sequences, in all heads: (sequences, heads, tokens, ...)."""

    tokens: jax.Array  # counted from the start of the sequence
    valid: jax.Array  # the tokens that count; the others read as 0 and are never written
    outer: jax.Array  # sequence or page
    heads: jax.Array
    slots: jax.Array  # place on the array's token axis, out of bounds unless valid

    def read(self, array: jax.Array, layout: str) -> jax.Array:
        dim = layouts.logical_shape(layout, array.shape)[3]
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        vectors = _gather(array, index).astype(jnp.float32)
        return jnp.where(self.valid[:, None], vectors.reshape(*vectors.shape[:3], dim), 0)

    def add(self, array: jax.Array, layout: str, vectors: jax.Array) -> jax.Array:
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        shape = jnp.broadcast_shapes(*(i.shape for i in index)) + array.shape[len(index) :]
        return array.at[index].add(vectors.reshape(shape), mode="drop")

    def row_index(self, rows: jax.Array) -> tuple[jax.Array, ...]:
        """This tile in an array shaped like the LSE."""
        return (self.outer, self.heads, self.slots)[-rows.ndim :]


def _gather(array: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class _QueryBlock:
    """One tile of queries, and the loop over the keys that it sees."""

    spec: Spec
    operands: Operands
    tiling: Tiling
    sequence: Sequences  # this sequence's scalars
    rows: _Tile

    def key_bounds(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        sequence = self.sequence
        return key_range(self.spec, tokens + sequence.offset, sequence.kv_len, sequence.prefix)

    def over_keys(self, step: Callable[[_Tile, Carry], Carry], carry: Carry) -> Carry:
        spec, size = self.spec, self.tiling.keys
        if not spec.max_kv:
            return carry
        first, _ = self.key_bounds(self.rows.tokens[0])
        _, stop = self.key_bounds(jnp.minimum(self.rows.tokens[-1], self.sequence.q_len - 1))
        stop = jnp.maximum(first, stop)

        def body(block: jax.Array, carry: Carry) -> Carry:
            tokens = first + block * size + _iota(size)
            outer, slots = self.rows.outer, self.sequence.kv_start + tokens
            if self.operands.block_table is not None and spec.page_size is not None:
                pages = _gather(self.operands.block_table, (outer, tokens // spec.page_size))
                outer, slots = jnp.maximum(pages, 0), tokens % spec.page_size
            return step(_tile(tokens, stop, outer, spec.heads_kv, slots), carry)

        return lax.fori_loop(0, (stop - first + size - 1) // size, body, carry)

    def scores(self, q: jax.Array, k: jax.Array, keys: _Tile) -> tuple[jax.Array, jax.Array]:
        """Scaled and capped scores, (sequences, Nq, queries, keys), and which are visible."""
        spec, rows, mask = self.spec, self.rows, self.operands.mask
        scores = _grouped_matmul(spec, "bhrd,bhkd->bhrk", q, k) * spec.scale
        if spec.softcap is not None:
            scores = spec.softcap * jnp.tanh(scores / spec.softcap)
        first, stop = self.key_bounds(rows.tokens[:, None])
        visible = rows.valid[:, None] & (first <= keys.tokens) & (keys.tokens < stop)
        if mask is not None:
            index = (*(i[..., None] for i in (rows.outer, rows.heads, rows.tokens)), keys.tokens)
            broadcast = jnp.zeros((), jnp.int32)
            index = tuple(i if n > 1 else broadcast for i, n in zip(index, mask.shape, strict=True))
            visible &= _gather(mask, index)
        return scores, visible


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _tile(tokens: jax.Array, stop: Int, outer: jax.Array, heads: int, slots: Int) -> _Tile:
    valid = tokens < stop
    slots = jnp.where(valid, slots, _OUT_OF_BOUNDS)
    return _Tile(tokens, valid, outer, _iota(heads)[None, :, None], slots)


def _over_queries(
    spec: Spec, operands: Operands, step: Callable[[_QueryBlock, Carry], Carry], carry: Carry
) -> Carry:
    if not spec.batch or not spec.max_q:
        return carry
    tiling = choose_tiling(spec, operands.sequences)

    def one_sequence(number: jax.Array, carry: Carry) -> Carry:
        sequence = Sequences(*(jnp.asarray(field)[number] for field in operands.sequences))
        outer = (number + _iota(tiling.sequences))[:, None, None]

        def body(block: jax.Array, carry: Carry) -> Carry:
            tokens = block * tiling.queries + _iota(tiling.queries)
            rows = _tile(tokens, sequence.q_len, outer, spec.heads_q, sequence.q_start + tokens)
            return step(_QueryBlock(spec, operands, tiling, sequence, rows), carry)

        blocks = (sequence.q_len + tiling.queries - 1) // tiling.queries
        return lax.fori_loop(0, blocks, body, carry)

    return lax.fori_loop(0, spec.batch // tiling.sequences, one_sequence, carry)


def _matmul(spec: Spec, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # HIGH (TF32 on a GPU, three bfloat16 passes on a TPU) holds any 16-bit input exactly.
    precision = lax.Precision.HIGHEST if spec.dtype == jnp.float32 else lax.Precision.HIGH
    return jnp.einsum(subscripts, a, b, precision=precision)


def _pack_gqa(spec: Spec, rows: jax.Array) -> jax.Array:
    """The query heads that share a KV head, stacked as more rows of it."""
    return rows.reshape(rows.shape[0], spec.heads_kv, -1, rows.shape[-1])


def _grouped_matmul(spec: Spec, subscripts: str, rows: jax.Array, keys: jax.Array) -> jax.Array:
    result = _matmul(spec, subscripts, _pack_gqa(spec, rows), keys)
    return result.reshape(*rows.shape[:-1], -1)


def _transposed_matmul(spec: Spec, probs: jax.Array, rows: jax.Array) -> jax.Array:
    return _matmul(spec, "bhrk,bhrd->bhkd", _pack_gqa(spec, probs), _pack_gqa(spec, rows))


def _full(like: jax.Array, shape: tuple[int, ...], value: float) -> jax.Array:
    """Made from `like` so that under shard_map a loop's carry varies over the same mesh axes."""
    return jnp.full_like(like, value, jnp.float32, shape)


def forward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    plan: object,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    def query_step(block: _QueryBlock, results: Carry) -> Carry:
        queries = block.rows.read(q, spec.layout_q)

        def key_step(keys: _Tile, state: Carry) -> Carry:
            row_max, row_sum, acc = state
            scores, visible = block.scores(queries, keys.read(k, spec.layout_kv), keys)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(-1))
            shift = jnp.where(new_max == -jnp.inf, 0, new_max)
            probs, rescale = jnp.exp(scores - shift[..., None]), jnp.exp(row_max - shift)
            update = _grouped_matmul(spec, "bhrk,bhkd->bhrd", probs, keys.read(v, spec.layout_kv))
            return new_max, rescale * row_sum + probs.sum(-1), rescale[..., None] * acc + update

        shape = queries.shape[:-1]
        row_max, row_sum = _full(q, shape, -jnp.inf), _full(q, shape, 0)
        if operands.sinks is not None:  # a sink is a first key whose value is 0
            row_max, row_sum = jnp.maximum(row_max, operands.sinks[:, None]), row_sum + 1
        acc = _full(q, (*shape, spec.head_dim_v), 0)
        row_max, row_sum, acc = block.over_keys(key_step, (row_max, row_sum, acc))
        empty = (row_max == -jnp.inf)[..., None]
        out, lse = results
        out = block.rows.add(out, spec.layout_out, jnp.where(empty, 0, acc / row_sum[..., None]))
        return out, lse.at[block.rows.row_index(lse)].set(row_max + jnp.log(row_sum), mode="drop")

    initial = _full(q, layouts.out_shape(spec), 0), _full(q, layouts.lse_shape(spec), -jnp.inf)
    out, lse = _over_queries(spec, operands, query_step, initial)
    return out.astype(spec.dtype), lse


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    lse: jax.Array,
    delta: jax.Array,
    dout: jax.Array,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    def query_step(block: _QueryBlock, gradients: Carry) -> Carry:
        rows = block.rows
        row_lse, row_delta = (_gather(x, rows.row_index(x))[..., None] for x in (lse, delta))
        has_keys = row_lse != -jnp.inf
        queries = jnp.where(has_keys, rows.read(q, spec.layout_q), 0)
        row_dout = jnp.where(has_keys, rows.read(dout, spec.layout_out), 0)

        def key_step(keys: _Tile, state: Carry) -> Carry:
            row_dq, dk, dv = state
            key_vectors, values = keys.read(k, spec.layout_kv), keys.read(v, spec.layout_kv)
            scores, visible = block.scores(queries, key_vectors, keys)
            probs = jnp.where(visible, jnp.exp(scores - row_lse), 0)
            dprobs = _grouped_matmul(spec, "bhrd,bhkd->bhrk", row_dout, values)
            dscores = probs * (dprobs - row_delta) * spec.scale
            if spec.softcap is not None:
                dscores *= 1 - jnp.square(scores / spec.softcap)
            dscores = jnp.where(visible, dscores, 0)
            return (
                row_dq + _grouped_matmul(spec, "bhrk,bhkd->bhrd", dscores, key_vectors),
                keys.add(dk, spec.layout_kv, _transposed_matmul(spec, dscores, queries)),
                keys.add(dv, spec.layout_kv, _transposed_matmul(spec, probs, row_dout)),
            )

        dq, dk, dv = gradients
        row_dq, dk, dv = block.over_keys(key_step, (_full(q, queries.shape, 0), dk, dv))
        return rows.add(dq, spec.layout_q, row_dq), dk, dv

    zeros = tuple(_full(q, x.shape, 0) for x in (q, k, v))
    return tuple(x.astype(spec.dtype) for x in _over_queries(spec, operands, query_step, zeros))
