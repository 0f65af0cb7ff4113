"""The forward and the backward pass."""

import jax
import jax.numpy as jnp

from pallas_fa.attention import layouts
from pallas_fa.attention.problem import COMMON_OPTIONS, Lse, Operands, Qkv, Saved, Spec
from pallas_fa.attention.xla import softmax, sparse, tiles
from pallas_fa.attention.xla.blocks import (
    Block,
    Carry,
    QueryTile,
    grouped_matmul,
    over_queries,
    transposed_matmul,
)
from pallas_fa.attention.xla.softmax import exp_below, normaliser
from pallas_fa.attention.xla.tiles import full

OPTIONS = COMMON_OPTIONS | {"indices", "scale_blocks"}


def _gathers(spec: Spec, operands: Operands) -> bool:
    """With no query or no key, `indices` changes nothing."""
    return operands.indices is not None and bool(spec.batch and spec.max_q and spec.max_kv)


def forward(
    spec: Spec, qkv: Qkv, operands: Operands, plan: object, interpret: bool
) -> tuple[jax.Array, Lse]:
    q, k, v = qkv
    if _gathers(spec, operands):
        return sparse.forward(spec, q, k, operands)
    narrow = tiles.on_gpu() and spec.dtype.itemsize == 2 and spec.kv_dtype is None

    def attend(tile: QueryTile, queries: jax.Array) -> Carry:
        if not narrow or spec.max_q <= 16 or spec.deterministic:
            return softmax.online(tile, queries, k, v)
        if tile.rows.whole and not spec.dropout_rate:  # whose factor could overflow a float16 prob
            return softmax.online(tile, queries, k, v, spec.dtype)
        return softmax.unshifted(tile, queries, k, v)

    def query_step(tile: QueryTile, results: Carry) -> Carry:
        (out, *lse), (rows, *terms) = results, attend(tile, tile.read_queries(q))
        return tile.rows.write(out, spec.layout_out, rows), *map(tile.rows.write_lse, lse, terms)

    out = full(q, layouts.out_shape(spec), 0).astype(spec.dtype)
    empty = [full(q, layouts.lse_shape(spec), -jnp.inf)] * (1 + spec.split_lse)
    out, *lse = over_queries(spec, operands, query_step, (out, *empty))
    return out, (lse[0], lse[1]) if spec.split_lse else lse[0]


def backward(
    spec: Spec, saved: Saved[jax.Array], operands: Operands, interpret: bool
) -> tuple[jax.Array, ...]:
    q, k, v, dout, lse, delta = saved
    if _gathers(spec, operands):
        return sparse.backward(spec, q, k, operands, delta, dout)

    def query_step(tile: QueryTile, gradients: Carry) -> Carry:
        rows = tile.rows
        row_lse, row_delta = map(rows.read_lse, (lse, delta))
        has_keys = rows.valid[..., None] & (row_lse != -jnp.inf)
        queries = jnp.where(has_keys, tile.read_queries(q), 0)
        row_dout = jnp.where(has_keys, rows.read(dout, spec.layout_out), 0)
        bound, factor = normaliser(tile, queries, k, jnp.where(has_keys, row_lse, 0))

        def key_step(block: Block, state: Carry) -> Carry:
            row_dq, dk, dv, *dbias = state
            keys, values = block.read_keys(k), block.read_values(v)
            scores, capped = block.scores(queries, keys)
            probs = jnp.where(block.visible, exp_below(scores, bound) * factor, 0)
            dprobs = block.drop(grouped_matmul(spec, "bhrd,bhkd->bhrk", row_dout, values))
            dscores = jnp.where(block.visible, probs * (dprobs - row_delta), 0)
            dqk = spec.scale * block.mod.softcap_bwd(capped, dscores)
            dqk = jnp.where(block.visible, dqk, 0)
            more_dv = transposed_matmul(spec, block.drop(probs), row_dout)
            return (
                row_dq + grouped_matmul(spec, "bhrk,bhkd->bhrd", dqk, keys),
                block.keys.add(dk, spec.layout_kv, transposed_matmul(spec, dqk, queries)),
                block.keys.add(dv, spec.layout_kv, more_dv),
                *(block.add_to_bias(x, dscores) for x in dbias),
            )

        row_dq, *others = tile.over_keys(key_step, (full(q, queries.shape, 0), *gradients[1:]))
        return rows.add(gradients[0], spec.layout_q, row_dq), *others

    biases = [operands.bias] if spec.bias_grad and operands.bias is not None else []
    shapes = [x.shape for x in (q, k, v, *biases)]
    if spec.rope_dim:  # a tile has its rotary part joined on
        shapes[:2] = [(*shape[:-1], spec.head_dim + spec.rope_dim) for shape in shapes[:2]]
    zeros = tuple(full(q, shape, 0) for shape in shapes)
    gradients = over_queries(spec, operands, query_step, zeros, backward=True)
    dq, dk, dv = (x.astype(spec.dtype) for x in gradients[:3])
    if not spec.rope_dim:
        return dq, dk, dv, *gradients[3:]
    (dq, dq_rope), (dk, dk_rope) = (jnp.split(x, [spec.head_dim], -1) for x in (dq, dk))
    return dq, dk, dv, dq_rope, dk_rope
