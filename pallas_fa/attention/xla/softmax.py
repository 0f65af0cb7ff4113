"""The softmax of a tile of queries over all its keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_fa.attention.problem import Spec
from pallas_fa.attention.xla.blocks import Block, Carry, QueryTile, grouped_matmul
from pallas_fa.attention.xla.tiles import full

_UNSHIFTED_RANGE = -10.0, 50.0  # of a row's maximum, for which exp(score) needs no shift
_LARGE_LSE = 2.0**10  # from here on, its rounding to float32 would show in the gradients


def exp_below(x: jax.Array, bound: jax.Array) -> jax.Array:
    """exp(x - bound) for x <= bound, and 0 for x = -inf.

    XLA may fuse the multiplication that made x with this subtraction, which for a huge x then
    leaves a huge rounding error in place of 0. So equality is found by comparing.
    """
    return jnp.where(x == -jnp.inf, 0, jnp.exp(jnp.where(x >= bound, 0, x - bound)))


def _softmax_step(scores: jax.Array, row_max: jax.Array, row_sum: jax.Array) -> Carry:
    """The new row_max and row_sum, the unnormalised probs, and the factor for earlier sums."""
    new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
    probs, rescale = exp_below(scores, new_max), exp_below(row_max, new_max)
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


def online(
    tile: QueryTile, queries: jax.Array, k: jax.Array, v: jax.Array, dtype: DTypeLike = jnp.float32
) -> Carry:
    """A tile's output and LSE. `dtype` is that of the matmuls' operands."""
    spec = tile.spec

    def key_step(block: Block, state: Carry) -> Carry:
        scores, _ = block.scores(queries.astype(dtype), block.read_keys(k))
        row_max, row_sum, probs, rescale = _softmax_step(scores, *state[:2])
        dropped = block.drop(probs).astype(dtype)
        pv = grouped_matmul(spec, "bhrk,bhkd->bhrd", dropped, block.read_values(v))
        return row_max, row_sum, rescale * state[2] + pv

    acc = full(queries, (*queries.shape[:-1], spec.head_dim_v), 0)
    row_max, row_sum, acc = tile.over_keys(key_step, (*tile.softmax_start(queries), acc))
    return _normalise(spec, row_max, row_max, row_sum, row_sum, acc)


def unshifted(tile: QueryTile, queries: jax.Array, k: jax.Array, v: jax.Array) -> Carry:
    """`online` with fewer passes over the scores, which on a GPU lie in global memory.

    It takes exp(score) as it is, and finds the maximum on the way. If a row's turns out to be out
    of range, the tile runs once more with that row shifted by it. Matmuls take 16-bit operands.
    """
    spec, (lowest, highest) = tile.spec, _UNSHIFTED_RANGE
    narrow_queries, mantissa = queries.astype(spec.dtype), jnp.finfo(spec.dtype).nmant
    probs_dtype = jnp.bfloat16 if spec.dtype == jnp.bfloat16 else jnp.float32  # for its range
    first_max, first_sum = tile.softmax_start(queries)

    def attempt(shift: jax.Array, limit: jax.Array, over_keys: Callable[..., Carry]) -> Carry:
        def exp(x: jax.Array) -> jax.Array:  # see exp_below
            return jnp.exp(jnp.where(x >= shift + limit, limit, x - shift))

        def key_step(block: Block, sums: Carry) -> Carry:
            scores, _ = block.scores(narrow_queries[:, :, -block.shape[2] :], block.read_keys(k))
            probs = exp(scores)
            # Dividing by the sum of what the matmul gets keeps a lone key's value exact.
            rounded = lax.reduce_precision(probs, 8, mantissa)
            dropped = block.drop(rounded).astype(probs_dtype)
            return (
                jnp.maximum(sums[0], scores.max(-1, keepdims=True)),
                sums[1] + probs.sum(-1, keepdims=True),
                sums[2] + rounded.sum(-1, keepdims=True),
                sums[3] + grouped_matmul(spec, "bhrk,bhkd->bhrd", dropped, block.read_values(v)),
            )

        sink = first_sum * exp(first_max)
        zeros = full(queries, (*queries.shape[:-1], spec.head_dim_v), 0)
        row_max, *sums = over_keys(key_step, (first_max, sink, sink, zeros))
        return row_max, *_normalise(spec, row_max, shift, *sums)

    row_max, out, *lse = attempt(jnp.float32(0), jnp.float32(highest), tile.over_keys_peeled)
    fine = (lowest <= row_max) & (row_max <= highest) & jnp.isfinite(out).all(-1, keepdims=True)
    shifted = ~fine & (row_max != -jnp.inf)

    def again(*_: object) -> Carry:
        shift, limit = jnp.where(shifted, row_max, 0), jnp.where(shifted, 0, highest)
        return attempt(shift, limit, tile.over_keys)[1:]

    return lax.fori_loop(0, shifted.any().astype(jnp.int32), again, (out, *lse))


def normaliser(tile: QueryTile, queries: jax.Array, k: jax.Array, lse: jax.Array) -> Carry:
    """(bound, factor), with which a row's probs are exp(scores - bound) * factor.

    That is (LSE, 1), unless the LSE is so large that rounding has lost log(row_sum) from it. Then
    one more pass over the keys finds row_max and row_sum again.
    """
    if tile.spec.split_lse:  # the cotangents hold the factor
        return lse, jnp.ones_like(lse)

    def key_step(block: Block, state: Carry) -> Carry:
        return _softmax_step(block.scores(queries, block.read_keys(k))[0], *state)[:2]

    large = jnp.abs(lse) > _LARGE_LSE
    row_max, row_sum = tile.over_keys(key_step, tile.softmax_start(queries), large.any())
    row_sum = jnp.maximum(row_sum, 1)
    share = exp_below(row_max + jnp.log(row_sum), lse)  # below 1 if the LSE covers more keys
    return jnp.where(large, row_max, lse), jnp.where(large, share / row_sum, 1)
