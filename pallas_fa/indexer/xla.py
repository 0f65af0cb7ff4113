"""The indexer in plain JAX, for any device.

A tile is some queries of one sequence. A group of tiles goes through its keys a block at a time,
and keeps the best so far.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._math import cdiv
from pallas_fa.indexer.problem import Keys, Queries, count_sequences

_TILE_QUERIES = 128
_PRODUCTS = 1 << 25  # of a query's head and a key, in one step: 128 MiB of float32
_BLOCK_KEYS = 4096  # at least. Each step sorts the best so far again, so a block should be larger.

type _Best = tuple[jax.Array, jax.Array]  # scores and positions


def _read(keys: Keys[jax.Array], sequence: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
    """(tiles, keys, D), and their scales if there are any."""
    outer, token = sequence[:, None], key[None]
    if keys.block_table is not None:
        entry, token = jnp.divmod(token, keys.k.shape[1])
        outer = keys.block_table.at[outer, entry].get(mode="clip")
    elif keys.starts is not None:
        outer, token = 0 * outer, keys.starts[outer] + token
    return tuple(x.at[outer, token].get(mode="clip") for x in keys[:2] if x is not None)


def _scores(q: jax.Array, weights: jax.Array, k: jax.Array, *scale: jax.Array) -> jax.Array:
    if q.dtype.itemsize == 1:  # exact, and every device multiplies it
        q, k = q.astype(jnp.bfloat16), k.astype(jnp.bfloat16)
    precision = None if q.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    qk = jnp.einsum("tqnd,tkd->tqnk", q, k, precision=precision, preferred_element_type=jnp.float32)
    qk = qk * scale[0][:, None, None] if scale else qk
    scores = (weights[..., None] * jax.nn.relu(qk)).sum(2)
    # -inf is kept for hidden keys, and a sum of zeros may have either sign.
    return jnp.where(scores == 0, 0, jnp.nan_to_num(scores, nan=jnp.inf))


def choose_keys(
    queries: Queries[jax.Array], keys: Keys[jax.Array], top_k: int, max_kv: int, interpret: bool
) -> jax.Array:
    (rows, heads, _), batch, kept = queries.q.shape, count_sequences(keys), min(top_k, max_kv)
    block = min(max(_BLOCK_KEYS, 2 * kept), max_kv)
    most = max(_PRODUCTS // (heads * block), 1)
    size = min(cdiv(rows, batch), _TILE_QUERIES, most)
    num_tiles = min(rows, (rows + batch * (size - 1)) // size + 1)
    group = min(most // size, num_tiles, _TILE_QUERIES)

    row = jnp.arange(rows)
    changes = queries.sequence != jnp.roll(queries.sequence, 1)
    begins = (row - lax.cummax(jnp.where(changes, row, 0))) % size == 0
    (firsts,) = jnp.nonzero(begins, size=cdiv(num_tiles, group) * group, fill_value=rows)

    def run_group(number: jax.Array, chosen: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(firsts, number * group, group)[:, None] + jnp.arange(size)
        q, weights, sequence, visible = (x.at[row].get(mode="clip") for x in queries)
        own = (row < rows) & (sequence == sequence[:, :1])
        visible = jnp.where(own, visible, 0)

        def step(index: jax.Array, best: _Best) -> _Best:
            key = index * block + jnp.arange(block)
            scores = _scores(q, weights, *_read(keys, sequence[:, 0], key))
            scores = jnp.where(key < visible[..., None], scores, -jnp.inf)
            scores, slots = lax.top_k(jnp.concatenate([best[0], scores], -1), kept)
            earlier = jnp.take_along_axis(best[1], slots, -1, mode="clip")
            return scores, jnp.where(slots < kept, earlier, slots - kept + index * block)

        none = jnp.full((group, size, kept), -jnp.inf), jnp.full((group, size, kept), -1)
        _, positions = lax.fori_loop(0, cdiv(visible.max(), block), step, none)
        return chosen.at[jnp.where(own, row, rows), :kept].set(positions, mode="drop")

    groups = cdiv(begins.sum(), group)
    return lax.fori_loop(0, groups, run_group, jnp.full((rows, top_k), -1, jnp.int32))
