"""The `xla` backend with `indices`: a chunk of queries at a time gathers all its keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._math import cdiv
from pallas_fa.attention import sparse
from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.xla.blocks import Carry, matmul
from pallas_fa.attention.xla.softmax import exp_below

_VALUES_PER_CHUNK = 2**25  # 128 MiB of float32


class _Chunk:
    """Its arrays are float32. Queries and keys have their rotary parts joined on."""

    def __init__(
        self, spec: Spec, queries: list[jax.Array], caches: list[sparse.FlatCache], rows: jax.Array
    ) -> None:
        self.spec, self.rows, self.seen = spec, rows, rows[:, None] >= 0
        self.queries = self.unless_empty(jnp.concatenate(queries, -1))
        self.keys = jnp.concatenate([cache.read(rows) for cache in caches], -1)
        self.values = self.keys[..., : spec.head_dim]

    def unless_empty(self, x: jax.Array) -> jax.Array:
        """Zeros for a query with no key, such as padding, which may hold NaN."""
        return jnp.where(self.seen.any(-1, keepdims=True), x.astype(jnp.float32), 0)

    def softmax(self, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The probs and the LSE."""
        scores = self.spec.scale * matmul(self.spec, "qnd,qkd->qnk", self.queries, self.keys)
        scores = jnp.where(self.seen, scores, -jnp.inf)
        sink = jnp.float32(-jnp.inf) if sinks is None else sinks[:, None]
        top = jnp.maximum(scores.max(-1, keepdims=True), sink)
        probs = exp_below(scores, top)
        total = jnp.maximum(probs.sum(-1, keepdims=True) + exp_below(sink, top), 1)
        return probs / total, (top + jnp.log(total))[..., 0]


def _over_chunks(
    spec: Spec,
    q: jax.Array,
    kv: jax.Array,
    operands: Operands,
    step: Callable[[_Chunk, jax.Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `step(chunk, its queries' numbers, carry)`. The last numbers may be out of bounds."""
    queries, caches = sparse.flat_queries(spec, q, operands), sparse.flat_caches(spec, kv, operands)
    rows = sparse.chosen_rows(spec, operands, len(caches[0].values))
    size = _VALUES_PER_CHUNK // (rows.shape[1] * max(spec.head_dim, spec.heads_q))
    # One query's additions to a key's gradient are all equal, so their order cannot matter.
    size = 1 if spec.deterministic else min(max(size, 1), len(rows))

    def body(number: jax.Array, carry: Carry) -> Carry:
        at = number * size + jnp.arange(size)
        own = [x.at[at].get(mode="clip") for x in queries]
        return step(_Chunk(spec, own, caches, rows.at[at].get(fill_value=-1)), at, carry)

    return lax.fori_loop(0, cdiv(len(rows), size), body, carry)


def forward(
    spec: Spec, q: jax.Array, kv: jax.Array, operands: Operands
) -> tuple[jax.Array, jax.Array]:
    def step(chunk: _Chunk, at: jax.Array, results: Carry) -> Carry:
        probs, lse = chunk.softmax(operands.sinks)
        out = matmul(spec, "qnk,qkd->qnd", probs, chunk.values).astype(spec.dtype)
        return results[0].at[at].set(out, mode="drop"), results[1].at[at].set(lse, mode="drop")

    out = jnp.zeros_like(sparse.by_query(q, spec.layout_q))
    empty = out, jnp.zeros_like(out, jnp.float32, out.shape[:2])
    out, lse = _over_chunks(spec, q, kv, operands, step, empty)
    return sparse.in_layout(spec, out, spec.layout_out), sparse.finish_lse(spec, operands, lse)


def backward(
    spec: Spec, q: jax.Array, kv: jax.Array, operands: Operands, delta: jax.Array, dout: jax.Array
) -> tuple[jax.Array, ...]:
    delta, dout = sparse.statistic_by_query(delta), sparse.by_query(dout, spec.layout_out)
    latent, num_rows = spec.head_dim, kv.size // spec.head_dim

    def step(chunk: _Chunk, at: jax.Array, gradients: Carry) -> Carry:
        probs, _ = chunk.softmax(operands.sinks)
        own = chunk.unless_empty(dout.at[at].get(mode="clip"))
        dprobs = matmul(spec, "qnd,qkd->qnk", own, chunk.values)
        dscores = probs * (dprobs - delta.at[at].get(mode="clip")[..., None])
        dqk = jnp.where(chunk.seen, spec.scale * dscores, 0)
        dq = matmul(spec, "qnk,qkd->qnd", dqk, chunk.keys).astype(spec.dtype)
        dk = matmul(spec, "qnk,qnd->qkd", dqk, chunk.queries)
        dk = dk.at[..., :latent].add(matmul(spec, "qnk,qnd->qkd", probs, own))
        return (
            gradients[0].at[at].set(dq, mode="drop"),
            gradients[1].at[chunk.rows].add(dk, mode="drop", wrap_negative_indices=False),
        )

    width = latent + (spec.rope_dim or 0)
    dq = jnp.zeros_like(q, shape=(*dout.shape[:2], width))
    zeros = dq, jnp.zeros_like(q, jnp.float32, (num_rows, width))
    dq_parts, dk_parts = (
        jnp.split(x, [latent] if spec.rope_dim else [], -1)
        for x in _over_chunks(spec, q, kv, operands, step, zeros)
    )
    return sparse.finish_gradients(spec, kv, dq_parts, dk_parts)
