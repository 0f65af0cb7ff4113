"""The delta rule in plain JAX, for any device: matmuls within chunks, and a scan over them.

Every decay is the exponential of a sum of g over just the tokens between, never of a difference of
running sums, so steep decays neither overflow nor cost precision.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_fa._math import cdiv
from pallas_fa.delta_rule.problem import CHUNK, NORM_EPSILON, Lengths, Spec, Tokens

# Chunks that are solved side by side. A gradient keeps one state for so many, and recomputes.
_BLOCK = 8

type _Matmul = Callable[[jax.Array, jax.Array], jax.Array]
type _Results = tuple[jax.Array, jax.Array | None]


class _Solved(NamedTuple):
    """What does not depend on a chunk's first state S. Its updates are `values - reads @ S`."""

    values: jax.Array
    reads: jax.Array
    queries: jax.Array  # as they meet S
    scores: jax.Array  # how much of each update a query sees
    writes: jax.Array  # the keys as they meet the last state
    decay: jax.Array


def unsupported(spec: Spec, tokens: Tokens[jax.Array], gradient: bool) -> None:
    """It takes every call."""


_exact = functools.partial(jnp.matmul, precision="highest")


def _for_16_bits(a: jax.Array, b: jax.Array) -> jax.Array:
    """A repeated key with beta near 2 compounds the rounding of operands, even to a GPU's TF32."""
    three_passes = functools.partial(jnp.matmul, precision="high")
    return lax.platform_dependent(a, b, tpu=three_passes, default=_exact)


def _sum_after(g: jax.Array) -> jax.Array:
    """Over the later tokens."""
    later = jnp.concatenate([g[..., 1:, :], jnp.zeros_like(g[..., :1, :])], axis=-2)
    return lax.cumsum(later, g.ndim - 2, reverse=True)


def _straddling(size: int) -> dict[int, np.ndarray]:
    """For blocks of 2, 4, ...: half their size, and the pairs of tokens across their middle."""
    row, column = np.indices((size, size))
    halves = (1 << level for level in range(size.bit_length() - 1))
    return {half: (row > column) & ((row ^ column) // half == 1) for half in halves}


def _decayed_products(rows: jax.Array, k: jax.Array, g: jax.Array, matmul: _Matmul) -> jax.Array:
    """Σ rows[i] · k[j] · exp(g[j + 1] + ... + g[i]) over the channels, for j ≤ i."""
    *outer, size, channels = g.shape
    if channels == 1:
        between = jnp.cumsum(jnp.where(np.tri(size, k=-1, dtype=bool), g, 0), -2)
        return jnp.tril(matmul(rows, k.mT) * jnp.exp(between))
    # A pair's decay splits, at a token between the two, into a factor for each side of a matmul.
    products = jnp.where(np.eye(size, dtype=bool), (rows * k).sum(-1, keepdims=True), 0)
    for half, pairs in _straddling(size).items():
        halves = g.reshape(*outer, -1, half, channels)
        later, earlier = (
            jnp.exp(x).reshape(g.shape) for x in (halves.cumsum(-2), _sum_after(halves))
        )
        products = jnp.where(pairs, matmul(rows * later, (k * earlier).mT), products)
    return products


def _inverse(lower: jax.Array) -> jax.Array:
    """(I + the part below the diagonal)⁻¹, by doubling blocks. Unlike powers, that is stable."""
    inverse = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
    for half, pairs in _straddling(lower.shape[-1]).items():
        corners = jnp.where(pairs, lower, 0)
        inverse -= corners if half == 1 else _exact(_exact(inverse, corners), inverse)
    return inverse


def _solve(spec: Spec, chunks: Tokens[jax.Array], matmul: _Matmul) -> _Solved:
    """The arrays end in (head, token, channel)."""
    q, k, v, g, beta = (x.astype(jnp.float32) for x in chunks)
    if spec.normalize_qk:
        q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPSILON) for x in (q, k))
    q, k = (jnp.repeat(x, spec.group, -3) for x in (q * spec.scale, k))
    scores, system = _decayed_products(jnp.stack([q, beta * k]), k, g, matmul)
    solution, since_start = _inverse(system) * beta.mT, jnp.exp(g.cumsum(-2))
    return _Solved(
        matmul(solution, v),
        matmul(solution, k * since_start),
        q * since_start,
        scores,
        k * jnp.exp(_sum_after(g)),
        since_start[..., -1, :, None],
    )


def _advance(state: jax.Array, chunk: _Solved, matmul: _Matmul) -> tuple[jax.Array, jax.Array]:
    updates = chunk.values - matmul(chunk.reads, state)
    out = matmul(chunk.queries, state) + matmul(chunk.scores, updates)
    return chunk.decay * state + matmul(chunk.writes.mT, updates), out


def _in_blocks(x: jax.Array, fill: int = 0) -> jax.Array:
    """Splits the first axis in two."""
    blocks = cdiv(len(x), _BLOCK)
    size = cdiv(len(x), blocks)
    padding = [(0, blocks * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(blocks, size, *x.shape[1:])


def _padded(
    spec: Spec,
    tokens: Tokens[jax.Array],
    length: jax.Array,
    state: jax.Array,
    size: int,
    matmul: _Matmul,
) -> tuple[jax.Array, jax.Array]:
    """All sequences advance together."""
    exists = (jnp.arange(spec.extent) < length[:, None])[..., None, None]

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(jnp.where(exists, x, 0), [(0, 0), (0, -spec.extent % size), (0, 0), (0, 0)])
        return _in_blocks(x.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4))

    @jax.checkpoint
    def block(state: jax.Array, chunks: Tokens[jax.Array]) -> tuple[jax.Array, jax.Array]:
        advance = functools.partial(_advance, matmul=matmul)
        state, out = lax.scan(advance, state, _solve(spec, chunks, matmul))
        return state, out.astype(chunks.v.dtype)

    state, out = lax.scan(block, state, jax.tree.map(chunked, tokens))
    out = out.transpose(2, 0, 1, 4, 3, 5).reshape(spec.sequences, -1, spec.heads_v, spec.dim_v)
    return jnp.where(exists, out[:, : spec.extent], 0), state


def _ragged(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array,
    size: int,
    matmul: _Matmul,
) -> tuple[jax.Array, jax.Array]:
    """One chunk after another, since a sequence may be any share of the tokens."""
    chunks, within = spec.chunks(lengths, size), jnp.arange(size)
    rows = jnp.where(within < chunks.length[:, None], chunks.token[:, None] + within, spec.extent)
    starts, ends = (jnp.diff(chunks.owner, **{side: -1}) != 0 for side in ("prepend", "append"))
    # The sequence whose state a chunk loads, and whose it stores. Others name none that exists.
    loads, stores = (jnp.where(x, chunks.owner, spec.sequences) for x in (starts, ends))

    def advance(
        state: jax.Array, step: tuple[_Solved, jax.Array, jax.Array]
    ) -> tuple[jax.Array, _Results]:
        chunk, fresh, loaded = step
        state, out = _advance(jnp.where(fresh, loaded, state), chunk, matmul)
        return state, (out, state)

    @jax.checkpoint
    def run(
        state: jax.Array, chunks: Tokens[jax.Array], loads: jax.Array
    ) -> tuple[jax.Array, _Results]:
        loaded = initial.at[loads].get(mode="clip")
        return lax.scan(
            advance, state, (_solve(spec, chunks, matmul), loads < spec.sequences, loaded)
        )

    def block(carry: tuple[jax.Array, jax.Array], step: tuple[Any, ...]) -> tuple[Any, jax.Array]:
        (state, final), (*inputs, stores) = carry, step
        state, (out, states) = run(state, *inputs)
        return (state, final.at[stores].add(states, mode="drop")), out.astype(tokens.v.dtype)

    rows = _in_blocks(rows, spec.extent)
    steps = (
        jax.tree.map(lambda x: x[0].at[rows].get(mode="fill", fill_value=0).swapaxes(2, 3), tokens),
        *(_in_blocks(x, spec.sequences) for x in (loads, stores)),
    )
    (_, final), out = lax.scan(block, (initial[0], jnp.zeros_like(initial)), steps)
    return jnp.zeros_like(tokens.v).at[0, rows].add(out.swapaxes(2, 3), mode="drop"), final


def forward(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    interpret: bool,
) -> tuple[jax.Array | None, ...]:
    """`backward` makes its own checkpoints, so these only have the shape that a pass must."""
    unused = jnp.zeros(spec.checkpoints_shape, jnp.float32) if spec.segment else None
    return *_forward(spec, tokens, lengths, initial), unused


def _forward(
    spec: Spec, tokens: Tokens[jax.Array], lengths: Lengths[jax.Array], initial: jax.Array | None
) -> _Results:
    sequences = spec.sequence(lengths, jnp.arange(spec.sequences))
    state = jnp.zeros(spec.state_shape, jnp.float32) if initial is None else initial
    if spec.pool is not None:
        slots = jnp.where(sequences.slot < 0, spec.pool, sequences.slot)
        state = state.at[slots].get(mode="fill", fill_value=0)
    out = jnp.zeros_like(tokens.v)
    if out.size and spec.sequences:
        typical = cdiv(spec.extent, spec.sequences) if spec.ragged else spec.extent
        size = min(CHUNK, 1 << (typical - 1).bit_length())
        matmul = _for_16_bits if out.dtype.itemsize == 2 else _exact
        if spec.heads_first:
            tokens = jax.tree.map(lambda x: x.swapaxes(1, 2), tokens)
        if spec.ragged:
            out, state = _ragged(spec, tokens, lengths, state, size, matmul)
        else:
            out, state = _padded(spec, tokens, sequences.length, state, size, matmul)
        out = out.swapaxes(1, 2) if spec.heads_first else out
    if spec.pool is not None:
        return out, jnp.asarray(initial).at[slots].set(state, mode="drop")
    return out, state if spec.return_state else None


def backward(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    checkpoints: jax.Array | None,
    dout: jax.Array,
    dstate: jax.Array | None,
    interpret: bool,
) -> tuple[Tokens[jax.Array], jax.Array | None]:
    """`dstate` is given if `spec.return_state`."""
    _, pull_back = jax.vjp(lambda x, state: _forward(spec, x, lengths, state), tokens, initial)
    return pull_back((dout, dstate))
