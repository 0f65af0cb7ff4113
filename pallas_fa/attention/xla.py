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

from pallas_fa.attention import dropout, layouts, tree, xla_sparse
from pallas_fa.attention.masks import key_range, sees, visible_keys
from pallas_fa.attention.problem import COMMON_OPTIONS, Int, Lse, Operands, Sequences, Spec
from pallas_fa.attention.scores import ScoreMod

OPTIONS = COMMON_OPTIONS | {"indices", "scale_blocks"}
_SCORES_PER_TILE = 2**23  # 32 MiB of float32
_SCORES_PER_GPU_TILE = 2**26  # a GPU waits for the host at each step of a loop
_HALVED_QUERIES = 1024  # in a smaller tile, one more step costs more than a masked quarter
_OUT_OF_BOUNDS = 2**30
_UNSHIFTED_RANGE = -10.0, 50.0  # of a row's maximum, for which exp(score) needs no shift
_LARGE_LSE = 2.0**10  # from here on, its rounding to float32 would show in the gradients

type Carry = tuple[jax.Array, ...]
type _Step = Callable[[_Block, Carry], Carry]


class Tiling(NamedTuple):
    sequences: int
    block_m: int
    block_n: int


def _on_gpu() -> bool:
    """It selects between forms that are right on every device."""
    return jax.default_backend() == "gpu"


def choose_tiling(spec: Spec, sequences: Sequences, backward: bool) -> Tiling:
    if spec.deterministic:
        # The order of every sum must not follow the batch's shape.
        return Tiling(1, 64, 512)
    together = spec.batch if sequences.static else 1  # static sequences are all alike
    budget = _SCORES_PER_TILE
    if _on_gpu() and spec.max_q > 16:
        budget = _SCORES_PER_GPU_TILE // (4 if backward else 1)  # which holds four such arrays
    budget //= together * spec.heads_q
    # A large tile on the edge of a mask is half empty, so it needs long rows.
    long = _on_gpu() and min(spec.max_kv, spec.max_kv if spec.left is None else spec.left) >= 4096
    side = 1024 if long and budget >= 1024 * 1024 else 512
    queries = min(spec.max_q, side if budget >= side * side else 128)
    if spec.layout_q == "TND":
        # A batch of mostly decodes must not pay for a prefill's tile on each of them.
        queries = min(queries, max(16, 2 * spec.extent_q // spec.batch))
    keys = min(max(spec.max_kv, 1), max(budget // queries, 128), side if queries > 16 else 1024)
    return Tiling(together, queries, keys)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Consecutive tokens of some sequences, in all heads: (sequences, heads, tokens, ...)."""

    tokens: jax.Array  # counted from the start of the sequence
    valid: jax.Array  # the tokens that count; the others read as 0 and are never written
    outer: jax.Array  # sequence or page
    heads: jax.Array
    slots: jax.Array  # place on the array's token axis, out of bounds unless valid

    def read(self, array: jax.Array, layout: str, scale: jax.Array | None = None) -> jax.Array:
        dim = layouts.logical_shape(layout, array.shape)[3]
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        vectors = _gather(array, index).astype(jnp.float32)
        vectors = vectors.reshape(*vectors.shape[:3], dim)
        if scale is not None and scale.ndim > 2:
            by_token = self.read(scale, layouts.scale_layout(layout))
            vectors *= by_token.repeat(dim // scale.shape[-1], -1)
        elif scale is not None:
            vectors *= scale[:, None]
        return jnp.where(self.valid[:, None], vectors, 0)

    def write(self, array: jax.Array, layout: str, vectors: jax.Array) -> jax.Array:
        # Indices that are known to be distinct spare a GPU its atomics.
        slots = jnp.where(self.valid, self.slots, _OUT_OF_BOUNDS + _iota(len(self.tokens)))
        index = layouts.locate(layout, array.shape, self.outer, self.heads, slots)
        return array.at[index].set(vectors.astype(array.dtype), mode="drop", unique_indices=True)

    def add(self, array: jax.Array, layout: str, vectors: jax.Array) -> jax.Array:
        index = layouts.locate(layout, array.shape, self.outer, self.heads, self.slots)
        shape = jnp.broadcast_shapes(*(i.shape for i in index)) + array.shape[len(index) :]
        return array.at[index].add(vectors.reshape(shape), mode="drop")

    def after(self, count: int) -> "_Tile":
        """Of a tile of queries, all but the first `count`."""
        rest = {name: getattr(self, name)[count:] for name in ("tokens", "valid", "slots")}
        return dataclasses.replace(self, **rest)

    def row_index(self, rows: jax.Array) -> tuple[jax.Array, ...]:
        """This tile in an array shaped like the LSE."""
        return (self.outer, self.heads, self.slots)[-rows.ndim :]


def _gather(array: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _gather_broadcast(array: jax.Array, *index: Int) -> jax.Array:
    """Like `_gather`, without repeating along an axis of size 1."""
    pairs = zip(index, array.shape, strict=True)
    return _gather(array, tuple(jnp.asarray(i if n > 1 else 0) for i, n in pairs))


@dataclasses.dataclass(frozen=True)
class _QueryTile:
    """One tile of queries, and the loop over the keys that it sees."""

    spec: Spec
    operands: Operands
    tiling: Tiling
    sequence: Sequences  # this sequence's scalars
    rows: _Tile
    depths: jax.Array | None  # see `tree.depths`

    def key_bounds(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        sequence = self.sequence
        return key_range(self.spec, sequence, tokens + sequence.offset)

    def _visible_keys(self) -> tuple[jax.Array, jax.Array]:
        tokens = self.rows.tokens
        first, stop = visible_keys(self.spec, self.sequence, tokens[0], len(tokens))
        return first, jnp.maximum(first, stop)

    def visit(self, step: _Step, carry: Carry, first: Int, stop: Int, size: int) -> Carry:
        """One step, on the `size` keys from `first`, as far as they lie before `stop`."""
        spec, operands, tokens = self.spec, self.operands, _iota(size) + first
        outer, slots = self.rows.outer, self.sequence.kv_start + tokens
        if operands.block_table is not None and spec.page_size is not None:
            pages = _gather(operands.block_table, (outer, tokens // spec.page_size))
            outer, slots = jnp.maximum(pages, 0), tokens % spec.page_size
        block = _Block(self, _tile(tokens, stop, outer, spec.heads_kv, slots))
        if operands.mask is None and operands.q_segment_ids is None:
            return step(block, carry)
        # Skips an empty block. Unlike a cond, a loop is sure to update its carry in place.
        runs = block.visible.any().astype(jnp.int32)
        return lax.fori_loop(0, runs, lambda _, carry: step(block, carry), carry)

    def _loop(self, step: _Step, carry: Carry, first: Int, stop: Int) -> Carry:
        size = self.tiling.block_n

        def body(number: jax.Array, carry: Carry) -> Carry:
            return self.visit(step, carry, first + number * size, stop, size)

        return lax.fori_loop(0, (stop - first + size - 1) // size, body, carry)

    def over_keys(self, step: _Step, carry: Carry, needed: Int = True) -> Carry:
        if not self.spec.max_kv:
            return carry
        first, stop = self._visible_keys()
        return self._loop(step, carry, first, jnp.where(needed, stop, first))

    def over_keys_peeled(self, step: _Step, carry: Carry) -> Carry:
        """`over_keys` with less memory traffic, for a `carry` that has a value for each row.

        The first step precedes the loop, so that a carry of zeros is never stored. Under a causal
        mask, the last step of a large tile takes only the later half of its rows.
        """
        if not self.spec.max_kv:
            return carry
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
            middle = jnp.clip(self.key_bounds(self.rows.tokens[half - 1])[1], middle, stop)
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
        row_max, row_sum = (_full(queries, (*queries.shape[:-1], 1), x) for x in (-jnp.inf, 0))
        if (sinks := self.operands.sinks) is None:
            return row_max, row_sum
        return jnp.maximum(row_max, sinks[:, None, None]), row_sum + 1


class _Block:
    """A tile of queries against a tile of keys. Its arrays are (sequences, Nq, queries, keys)."""

    def __init__(self, tile: _QueryTile, keys: _Tile) -> None:
        self.spec, self.operands, self.keys = tile.spec, tile.operands, keys
        rows, operands, sequence = tile.rows, tile.operands, tile.sequence
        self.index = (*(i[..., None] for i in (rows.outer, rows.heads, rows.tokens)), keys.tokens)
        outer, _, query, key = self.index
        cached, self.visible = sequence.kv_len - sequence.q_len, rows.valid[:, None] & keys.valid
        if tile.depths is None:
            self.positions, (first, stop) = (query + sequence.offset, key), tile.key_bounds(query)
            self.visible = self.visible & (first <= key) & (key < stop)
        else:
            own, other = (_gather(tile.depths, (outer, x)) for x in (query, key - cached))
            self.positions = own + sequence.offset, jnp.where(key < cached, key, cached + other)
            self.visible &= sees(self.spec, sequence, *self.positions)
        if operands.mask is not None:
            self.visible &= _gather_broadcast(operands.mask, *self.index)
        self.mod, self.bias = ScoreMod(self.spec, natural=True), None
        if operands.bias is not None:
            self.bias = _gather_broadcast(operands.bias, *self.index).astype(jnp.float32)
            self.visible &= self.bias != -jnp.inf
        if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
            ids = _gather(operands.q_segment_ids, (outer, query))
            self.visible &= (ids >= 0) & (ids == _gather(operands.kv_segment_ids, (outer, key)))
        if operands.tree_mask is not None:
            draft = key - cached
            self.visible &= (draft < 0) | _gather_broadcast(operands.tree_mask, outer, query, draft)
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
            alibi = _gather_broadcast(slopes, *self.index[:2]), query - key
        capped = self.mod.cap(_grouped_matmul(self.spec, "bhrd,bhkd->bhrk", queries, keys))
        return jnp.where(self.visible, self.mod.add(capped, self.bias, alibi), -jnp.inf), capped

    def drop(self, x: jax.Array) -> jax.Array:
        rate, seeds = self.spec.dropout_rate, self.operands.dropout_seeds
        if seeds is not None:
            words = (_gather_broadcast(seeds, *self.index[:2], word) for word in range(2))
            keep = dropout.keep(next(words), next(words), self.index[2], self.index[3], rate)
        elif self.operands.dropout_mask is not None:
            keep = _gather_broadcast(self.operands.dropout_mask, *self.index)
        else:
            return x
        return jnp.where(keep, x / (1 - rate), 0)

    def add_to_bias(self, dbias: jax.Array, dscores: jax.Array) -> jax.Array:
        shared = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
        index = tuple(
            jnp.zeros((1,) * 4, jnp.int32) if axis in shared else i
            for axis, i in enumerate(self.index)
        )
        return dbias.at[index].add(dscores.sum(shared, keepdims=True), mode="drop")


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _tile(tokens: jax.Array, stop: Int, outer: jax.Array, heads: int, slots: Int) -> _Tile:
    valid = tokens < stop
    slots = jnp.where(valid, slots, _OUT_OF_BOUNDS)
    return _Tile(tokens, valid, outer, _iota(heads)[None, :, None], slots)


def _over_queries(
    spec: Spec,
    operands: Operands,
    step: Callable[[_QueryTile, Carry], Carry],
    carry: Carry,
    backward: bool = False,
) -> Carry:
    if not spec.batch or not spec.max_q:
        return carry
    tiling = choose_tiling(spec, operands.sequences, backward)
    depths = tree.depths(operands) if spec.by_depth else None

    def one_sequence(number: jax.Array, carry: Carry) -> Carry:
        sequence = Sequences(*(jnp.asarray(field)[number] for field in operands.sequences))
        outer = (number + _iota(tiling.sequences))[:, None, None]

        def body(block: jax.Array, carry: Carry) -> Carry:
            tokens = block * tiling.block_m + _iota(tiling.block_m)
            rows = _tile(tokens, sequence.q_len, outer, spec.heads_q, sequence.q_start + tokens)
            return step(_QueryTile(spec, operands, tiling, sequence, rows, depths), carry)

        blocks = (sequence.q_len + tiling.block_m - 1) // tiling.block_m
        return lax.fori_loop(0, blocks, body, carry)

    return lax.fori_loop(0, spec.batch // tiling.sequences, one_sequence, carry)


def _matmul(spec: Spec, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if a.dtype.itemsize == 2:
        return jnp.einsum(subscripts, a, b.astype(a.dtype), preferred_element_type=jnp.float32)
    # HIGH (TF32 on a GPU, three bfloat16 passes on a TPU) holds any 16-bit input exactly.
    wide = spec.dtype == jnp.float32 or spec.kv_dtype is not None
    precision = lax.Precision.HIGHEST if wide else lax.Precision.HIGH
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


def _exp_below(x: jax.Array, bound: jax.Array) -> jax.Array:
    """exp(x - bound) for x <= bound, and 0 for x = -inf.

    XLA may fuse the multiplication that made x with this subtraction, which for a huge x then
    leaves a huge rounding error in place of 0. So equality is found by comparing.
    """
    return jnp.where(x == -jnp.inf, 0, jnp.exp(jnp.where(x >= bound, 0, x - bound)))


def _softmax_step(scores: jax.Array, row_max: jax.Array, row_sum: jax.Array) -> Carry:
    """The new row_max and row_sum, the unnormalised probs, and the factor for earlier sums."""
    new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
    probs, rescale = _exp_below(scores, new_max), _exp_below(row_max, new_max)
    return new_max, rescale * row_sum + probs.sum(-1, keepdims=True), probs, rescale


def _normalise(
    spec: Spec,
    row_max: jax.Array,
    shift: jax.Array,
    lse_sum: jax.Array,
    out_sum: jax.Array,
    acc: jax.Array,
) -> Carry:
    """The output, and the LSE or its two terms."""
    empty = row_max == -jnp.inf
    lse_sum, out_sum = (jnp.where(empty, 1, x) for x in (lse_sum, out_sum))
    out = jnp.where(empty, 0, acc / out_sum).astype(spec.dtype)
    terms = (shift, jnp.log(lse_sum)) if spec.split_lse else (shift + jnp.log(lse_sum),)
    return out, *(jnp.where(empty, -jnp.inf, x) for x in terms)


def _online_softmax(tile: _QueryTile, queries: jax.Array, k: jax.Array, v: jax.Array) -> Carry:
    """A tile's output and LSE."""
    spec = tile.spec

    def key_step(block: _Block, state: Carry) -> Carry:
        scores, _ = block.scores(queries, block.read_keys(k))
        row_max, row_sum, probs, rescale = _softmax_step(scores, *state[:2])
        pv = _grouped_matmul(spec, "bhrk,bhkd->bhrd", block.drop(probs), block.read_values(v))
        return row_max, row_sum, rescale * state[2] + pv

    acc = _full(queries, (*queries.shape[:-1], spec.head_dim_v), 0)
    row_max, row_sum, acc = tile.over_keys(key_step, (*tile.softmax_start(queries), acc))
    return _normalise(spec, row_max, row_max, row_sum, row_sum, acc)


def _unshifted_softmax(tile: _QueryTile, queries: jax.Array, k: jax.Array, v: jax.Array) -> Carry:
    """`_online_softmax` with fewer passes over the scores, which on a GPU lie in global memory.

    It takes exp(score) as it is, and finds the maximum on the way. If a row's turns out to be out
    of range, the tile runs once more with that row shifted by it. Matmuls take 16-bit operands.
    """
    spec, (lowest, highest) = tile.spec, _UNSHIFTED_RANGE
    narrow_queries, mantissa = queries.astype(spec.dtype), jnp.finfo(spec.dtype).nmant
    probs_dtype = jnp.bfloat16 if spec.dtype == jnp.bfloat16 else jnp.float32  # for its range
    first_max, first_sum = tile.softmax_start(queries)

    def attempt(shift: jax.Array, limit: jax.Array, over_keys: Callable[..., Carry]) -> Carry:
        def exp(x: jax.Array) -> jax.Array:  # see _exp_below
            return jnp.exp(jnp.where(x >= shift + limit, limit, x - shift))

        def key_step(block: _Block, sums: Carry) -> Carry:
            scores, _ = block.scores(narrow_queries[:, :, -block.shape[2] :], block.read_keys(k))
            probs = exp(scores)
            # Dividing by the sum of what the matmul gets keeps a lone key's value exact.
            rounded = lax.reduce_precision(probs, 8, mantissa)
            dropped = block.drop(rounded).astype(probs_dtype)
            return (
                jnp.maximum(sums[0], scores.max(-1, keepdims=True)),
                sums[1] + probs.sum(-1, keepdims=True),
                sums[2] + rounded.sum(-1, keepdims=True),
                sums[3] + _grouped_matmul(spec, "bhrk,bhkd->bhrd", dropped, block.read_values(v)),
            )

        sink = first_sum * exp(first_max)
        zeros = _full(queries, (*queries.shape[:-1], spec.head_dim_v), 0)
        row_max, *sums = over_keys(key_step, (first_max, sink, sink, zeros))
        return row_max, *_normalise(spec, row_max, shift, *sums)

    row_max, out, *lse = attempt(jnp.float32(0), jnp.float32(highest), tile.over_keys_peeled)
    fine = (lowest <= row_max) & (row_max <= highest) & jnp.isfinite(out).all(-1, keepdims=True)
    shifted = ~fine & (row_max != -jnp.inf)

    def again(*_: object) -> Carry:
        shift, limit = jnp.where(shifted, row_max, 0), jnp.where(shifted, 0, highest)
        return attempt(shift, limit, tile.over_keys)[1:]

    return lax.fori_loop(0, shifted.any().astype(jnp.int32), again, (out, *lse))


def _gathers(spec: Spec, operands: Operands) -> bool:
    """With no query or no key, `indices` changes nothing."""
    return operands.indices is not None and bool(spec.batch and spec.max_q and spec.max_kv)


def forward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    plan: object,
    interpret: bool,
) -> tuple[jax.Array, Lse]:
    if _gathers(spec, operands):
        return xla_sparse.forward(spec, q, k, operands)
    narrow = _on_gpu() and spec.dtype.itemsize == 2 and spec.kv_dtype is None
    unshifted = narrow and spec.max_q > 16 and not spec.deterministic

    def query_step(tile: _QueryTile, results: Carry) -> Carry:
        softmax = _unshifted_softmax if unshifted else _online_softmax
        (out, *lse), (rows, *terms) = results, softmax(tile, tile.read_queries(q), k, v)
        index, pairs = tile.rows.row_index(lse[0]), zip(lse, terms, strict=True)
        lse = [x.at[index].set(term[..., 0], mode="drop") for x, term in pairs]
        return tile.rows.write(out, spec.layout_out, rows), *lse

    out = _full(q, layouts.out_shape(spec), 0).astype(spec.dtype)
    empty = [_full(q, layouts.lse_shape(spec), -jnp.inf)] * (1 + spec.split_lse)
    out, *lse = _over_queries(spec, operands, query_step, (out, *empty))
    return out, (lse[0], lse[1]) if spec.split_lse else lse[0]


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
    if _gathers(spec, operands):
        return xla_sparse.backward(spec, q, k, operands, delta, dout)

    def query_step(tile: _QueryTile, gradients: Carry) -> Carry:
        rows = tile.rows
        row_lse, row_delta = (_gather(x, rows.row_index(x))[..., None] for x in (lse, delta))
        has_keys = rows.valid[:, None] & (row_lse != -jnp.inf)
        queries = jnp.where(has_keys, tile.read_queries(q), 0)
        row_dout = jnp.where(has_keys, rows.read(dout, spec.layout_out), 0)
        bound, factor = _normaliser(tile, queries, k, jnp.where(has_keys, row_lse, 0))

        def key_step(block: _Block, state: Carry) -> Carry:
            row_dq, dk, dv, *dbias = state
            keys, values = block.read_keys(k), block.read_values(v)
            scores, capped = block.scores(queries, keys)
            probs = jnp.where(block.visible, _exp_below(scores, bound) * factor, 0)
            dprobs = block.drop(_grouped_matmul(spec, "bhrd,bhkd->bhrk", row_dout, values))
            dscores = jnp.where(block.visible, probs * (dprobs - row_delta), 0)
            dqk = spec.scale * block.mod.softcap_bwd(capped, dscores)
            dqk = jnp.where(block.visible, dqk, 0)
            more_dv = _transposed_matmul(spec, block.drop(probs), row_dout)
            return (
                row_dq + _grouped_matmul(spec, "bhrk,bhkd->bhrd", dqk, keys),
                block.keys.add(dk, spec.layout_kv, _transposed_matmul(spec, dqk, queries)),
                block.keys.add(dv, spec.layout_kv, more_dv),
                *(block.add_to_bias(x, dscores) for x in dbias),
            )

        row_dq, *others = tile.over_keys(key_step, (_full(q, queries.shape, 0), *gradients[1:]))
        return rows.add(gradients[0], spec.layout_q, row_dq), *others

    biases = [operands.bias] if spec.bias_grad and operands.bias is not None else []
    shapes = [x.shape for x in (q, k, v, *biases)]
    if spec.rope_dim:  # a tile has its rotary part joined on
        shapes[:2] = [(*shape[:-1], spec.head_dim + spec.rope_dim) for shape in shapes[:2]]
    zeros = tuple(_full(q, shape, 0) for shape in shapes)
    gradients = _over_queries(spec, operands, query_step, zeros, backward=True)
    dq, dk, dv = (x.astype(spec.dtype) for x in gradients[:3])
    if not spec.rope_dim:
        return dq, dk, dv, *gradients[3:]
    (dq, dq_rope), (dk, dk_rope) = (jnp.split(x, [spec.head_dim], -1) for x in (dq, dk))
    return dq, dk, dv, dq_rope, dk_rope


def _normaliser(tile: _QueryTile, queries: jax.Array, k: jax.Array, lse: jax.Array) -> Carry:
    """(bound, factor), with which a row's probs are exp(scores - bound) * factor.

    That is (LSE, 1), unless the LSE is so large that rounding has lost log(row_sum) from it. Then
    one more pass over the keys finds row_max and row_sum again.
    """
    if tile.spec.split_lse:  # the cotangents hold the factor
        return lse, jnp.ones_like(lse)

    def key_step(block: _Block, state: Carry) -> Carry:
        return _softmax_step(block.scores(queries, block.read_keys(k))[0], *state)[:2]

    large = jnp.abs(lse) > _LARGE_LSE
    row_max, row_sum = tile.over_keys(key_step, tile.softmax_start(queries), large.any())
    row_sum = jnp.maximum(row_sum, 1)
    share = _exp_below(row_max + jnp.log(row_sum), lse)  # below 1 if the LSE covers more keys
    return jnp.where(large, row_max, lse), jnp.where(large, share / row_sum, 1)
