"""The calls that `examples/qwen` makes of pallas_fa, on the best that JAX offers without it.

They do only what the table's rows need, and so less than ours: a batch's sequences are equally
long, each has one page and its own row of the pools, and a prefill starts from nothing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from experiments.bench.tokamax_peer import import_tokamax, ragged_dot_tiles
from experiments.moe.contenders import take_rows

CHUNK, UNROLL = 128, 8  # of the delta rule
_SUBSTITUTED = 8  # rows of a block that is inverted without matmuls
_FEW_TOKENS = 1024
_TILES = {"block_m": 128, "block_n": 128, "block_k": 64, "num_stages": 3}
_DECODE_TILES = {"block_m": 64, "block_n": 128, "block_k": 64, "num_stages": 4}

_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def plan_attention(*_: Array, **__: Any) -> None:
    return None


def append_kv(keys: Array, values: Array, k: Array, v: Array, **step: Any) -> tuple[Array, Array]:
    count = len(k) // len(keys)

    def write(cache: Array, new: Array) -> Array:
        new = new.reshape(len(cache), count, *new.shape[1:])
        return lax.dynamic_update_slice_in_dim(cache, new, step["seqused_kv"][0] - count, 1)

    return write(keys, k), write(values, v)


def flash_attention(q: Array, k: Array, v: Array, seqused_kv: Any = None, **_: Any) -> Array:
    attend = functools.partial(
        jax.nn.dot_product_attention, implementation="cudnn" if _on_gpu() else "xla"
    )
    batched = q.reshape(len(k), -1, *q.shape[-2:])
    if (length := batched.shape[1]) > 1:
        return attend(batched, k[:, :length], v[:, :length], is_causal=True).reshape(q.shape)
    return attend(batched, k, v, key_value_seq_lengths=seqused_kv).reshape(q.shape)


def gated_delta_rule(*tokens: Array, initial_state: Array | None = None, **_: Any) -> Any:
    if initial_state is None:
        return _chunked(*tokens)[0]
    if len(tokens[0]) == len(initial_state):
        return _recurrent(initial_state, *tokens)
    out, state = _chunked(*(x.reshape(len(initial_state), -1, *x.shape[1:]) for x in tokens))
    return out.reshape(tokens[2].shape), state


def _unit(q: Array, k: Array, heads: int) -> tuple[Array, Array]:
    q, k = (x.astype(jnp.float32) for x in (q, k))
    q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, heads // x.shape[-2], -2) for x in (q * q.shape[-1] ** -0.5, k))
    return q, k


def _recurrent(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Any:
    """One token. Both products share one reading of the old state."""
    (q, k), decay = _unit(q, k, v.shape[-2]), jnp.exp(g)[..., None]
    recalled, out = (decay * (state * x[..., None]).sum(-2) for x in (k, q))
    update = beta[..., None] * (v - recalled)
    out += (q * k).sum(-1, keepdims=True) * update
    return out.astype(v.dtype), decay[..., None] * state + k[..., None] * update[..., None, :]


def _by_halves(lower: Array) -> Array:
    """(I + lower)⁻¹, from the inverses of the two blocks on its diagonal."""
    half = lower.shape[-1] // 2
    if half <= _SUBSTITUTED // 2:
        inverse = jnp.broadcast_to(jnp.eye(2 * half), lower.shape)
        for j in range(2 * half - 1):
            inverse -= lower[..., j, None] * inverse[..., j, None, :]
        return inverse.astype(lower.dtype)
    first, second = _by_halves(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -second @ lower[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


_inverse = jax.custom_vjp(_by_halves)
_inverse.defvjp(lambda x: 2 * (_by_halves(x),), lambda y, dy: (-y.mT @ dy @ y.mT,))


@jax.jit
def _chunked(q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    """All chunks are solved at once, so the scan is left with one matmul for each."""
    shape, dtype, size = v.shape, v.dtype, min(CHUNK, v.shape[1])
    q, k = _unit(q, k, shape[2])
    q, k, v, g, beta = (
        x.reshape(len(x), -1, size, shape[2], x[0, 0, 0].size).transpose(1, 0, 3, 2, 4)
        for x in (q.astype(dtype), k.astype(dtype), v, g, beta)
    )
    since = (np.tri(size, dtype=np.float32) * g.mT).sum(-1, keepdims=True)
    between = jnp.exp(jnp.where(np.tri(size, dtype=bool), since - since.mT, -jnp.inf))
    solution = _inverse(jnp.tril(k @ k.mT * beta * between, -1).astype(dtype))
    reads = solution @ (k * beta * jnp.exp(since)).astype(dtype)
    values = solution @ (v * beta).astype(dtype)
    writes = (k * jnp.exp(since[..., -1:, :] - since)).astype(dtype).mT

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        (decay, erased, added), rounded = chunk, state.astype(dtype)
        return decay * state - _product(erased, rounded) + added, rounded

    first = jnp.zeros((*v.shape[1:3], k.shape[-1], shape[-1]), jnp.float32)
    chunks = jnp.exp(since[..., -1:, :]), writes @ reads, writes @ values
    state, states = lax.scan(advance, first, chunks, unroll=UNROLL)
    out = (q @ k.mT * between).astype(dtype) @ (values - reads @ states)
    out += (q * jnp.exp(since)).astype(dtype) @ states
    return out.transpose(1, 0, 3, 2, 4).reshape(shape), state


@jax.named_scope("route")
def route(logits: Array, _: None, k: int, **__: Any) -> tuple[Array, Array, None]:
    chosen, indices = lax.top_k(logits, k)
    return jax.nn.softmax(chosen.astype(jnp.float32)).astype(logits.dtype), indices, None


@functools.cache
def _tokamax() -> Any:
    tokamax = import_tokamax()
    ragged_dot_tiles(lambda x, _: _TILES if len(x) > _FEW_TOKENS else _DECODE_TILES).start()
    return functools.partial(tokamax.ragged_dot, implementation="mosaic")


def _rows_times(x: Array, w: Array, experts: Array, parts: int) -> Array:
    """Each expert's x @ w, as `parts` partial sums. XLA fuses the gather into them."""
    rows = (experts[:, None] * w.shape[1] + jnp.arange(w.shape[1])).ravel()
    chosen = w.reshape(-1, w.shape[2]).at[rows].get(mode="promise_in_bounds")
    products = x.reshape(-1, 1).astype(jnp.float32) * chosen
    sums = products.reshape(len(experts) * parts, -1, w.shape[2]).sum(1)
    return lax.optimization_barrier(sums).reshape(len(experts), parts, -1)


@jax.named_scope("moe")
def moe(*arrays: Array, **_: Any) -> Array:
    return _moe(*arrays)


@jax.jit  # so that the layers share one trace
def _moe(x: Array, w_in: Array, w_out: Array, weights: Array, indices: Array) -> Array:
    (tokens, k), experts = indices.shape, indices.ravel()
    if tokens == 1:  # tokamax takes twice as long
        gate, up = jnp.split(_rows_times(jnp.tile(x, k), w_in, experts, 8).sum(1), 2, -1)
        hidden = lax.optimization_barrier(jax.nn.silu(gate) * up * weights.T)
        return _rows_times(hidden, w_out, experts, 4).sum((0, 1))[None].astype(x.dtype)
    dot, order = _tokamax() if _on_gpu() else lax.ragged_dot, jnp.argsort(experts)
    back = jnp.zeros_like(order).at[order].set(jnp.arange(tokens * k), unique_indices=True)
    sizes = (experts[:, None] == jnp.arange(len(w_in))).sum(0)
    rows = take_rows(x, order // k, back.reshape(tokens, k))
    gate, up = jnp.split(dot(rows, w_in, sizes), 2, -1)
    y = take_rows(dot(jax.nn.silu(gate) * up, w_out, sizes), back, order[:, None])
    return (y.reshape(tokens, k, -1) * weights[..., None]).sum(1)
