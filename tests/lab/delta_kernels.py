"""A chunked delta rule in JAX that shares nothing with the lab or the library, and its bugs.

It rounds every matmul's operands to the input's dtype, as flash-linear-attention's kernels do, and
their cotangents too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np


@functools.partial(jax.jit, static_argnames=("dtype", "bug"))
def _chunk(state, q, k, v, g, beta, dtype, bug):
    """The tokens are (heads, size, channels)."""

    def low(x):
        return x.astype(dtype).astype(jnp.float32)

    size = q.shape[1]
    total = g.cumsum(1)
    # Where the decay of each token's query, recall and write stands
    of_q = of_recall = of_write = total
    if bug == "decay after update":
        of_recall = of_write = total - g
    elif bug == "decay after output":
        of_q = of_recall = of_write = total - g
    elif bug == "stale recall":
        of_recall = total - g

    def pairs(x, at, below):
        mask = np.tri(size, k=-below, dtype=bool)[..., None]
        decay = jnp.exp(jnp.where(mask, at[:, :, None] - of_write[:, None], -jnp.inf))
        if g.shape[-1] == 1:
            return x @ k.mT * decay[..., 0]
        return (x[:, :, None] * low(k[:, None] * decay)).sum(-1)

    system = jnp.eye(size) + beta * pairs(k, of_recall, 1)
    eye = jnp.broadcast_to(jnp.eye(size), system.shape)
    inverse = low(jax.scipy.linalg.solve_triangular(system, eye, lower=True))
    w, u = (low(inverse @ low(beta * x)) for x in (k * jnp.exp(of_recall), v))
    updates = low(u - w @ low(state))
    scores = pairs(q, of_q, 0)
    out = low(q * jnp.exp(of_q)) @ low(state) + low(scores) @ updates
    writes = low(k * jnp.exp(total[:, -1:] - of_write))
    return state * jnp.exp(total[:, -1, :, None]) + writes.mT @ updates, out


def gated_delta_rule(
    q, k, v, g, beta, *, scale=None, normalize_qk=False, initial_state=None, return_state=False,
    state_indices=None, layout="BSND", cu_seqlens_q=None, seqused_q=None, chunk=64, bug="",
):  # fmt: skip
    assert layout == "BSND" or cu_seqlens_q is not None
    dtype, shape, heads = q.dtype, v.shape, v.shape[-2]
    scale = 1.0 if "unscaled" in bug else scale or q.shape[-1] ** -0.5
    edges = np.arange(len(q) + 1) * q.shape[1] if cu_seqlens_q is None else cu_seqlens_q
    lengths = np.diff(edges) if seqused_q is None or bug == "no lengths" else seqused_q
    slots = range(len(lengths)) if state_indices is None else state_indices
    # Where each token of each chunk lies. Past a sequence's end, that is a row of zeros.
    within = np.arange(-(-max(np.diff(edges)) // chunk) * chunk)
    starts, is_used = edges[:-1, None] + within, within < lengths[:, None]
    is_used &= (np.array(slots) >= 0)[:, None]
    is_read = within < np.diff(edges)[:, None] if bug == "padding in state" else is_used

    @jax.jit
    def run(q, k, v, g, beta, pool):
        q, k, v, g, beta = (
            x.astype(jnp.float32).reshape(
                -1, x.shape[len(shape) - 2], x.shape[-1] if x.ndim == len(shape) else 1
            )
            for x in (q, k, v, g, beta)
        )
        if normalize_qk:
            q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (x.astype(dtype).astype(jnp.float32) for x in (q, k))
        group = heads // q.shape[1]
        q, k = (
            jnp.tile(x, (1, group, 1)) if "tiled" in bug else x.repeat(group, 1) for x in (q, k)
        )
        tokens = [
            jnp.where(is_read[..., None, None], x[starts], 0)
            .reshape(len(starts), -1, chunk, *x.shape[1:])
            .swapaxes(2, 3)
            for x in (q * scale, k, v, g * np.log(2) if bug == "exp2" else g, beta)
        ]
        pool = jnp.zeros((len(lengths), heads, q.shape[-1], v.shape[-1])) if pool is None else pool
        pool = pool.mT if bug == "value-major" else pool

        def step(state, own):
            is_first, *own = own
            if bug == "no carry":
                state = jnp.where(is_first | ~own[-1].any(), state, 0)
            elif bug == "no carried gradient":
                state = jnp.where(is_first | ~own[-1].any(), state, jax.lax.stop_gradient(state))
            return _chunk(state, *own, dtype, bug)

        def sequence(last, own):
            index, first, *own = own
            first = jnp.where((index > 0) & (bug == "no reset"), last, first)
            last, out = jax.lax.scan(step, first, (jnp.arange(len(own[0])) == 0, *own))
            return last, (last, out.swapaxes(1, 2).reshape(-1, *v.shape[1:]))

        places = np.arange(len(slots)) if bug == "slot b" else np.array(slots)
        first = pool[places] * (bug != "from zeros")
        last, out = jax.lax.scan(sequence, first[0], (np.arange(len(first)), first, *tokens))[1]
        kept = np.flatnonzero(np.array(slots) >= 0)
        pool = pool.at[places[kept]].set(last[kept])
        blank = jnp.full_like(v, bug == "dirty padding")
        out = blank.at[starts[is_used]].set(out[is_used]).reshape(shape).astype(dtype)
        return out, pool.mT if bug == "value-major" else pool

    return run(q, k, v, g, beta, initial_state)


@functools.cache
def _program(static):
    given = {name: np.array(x) if isinstance(x, tuple) else x for name, x in static}

    def forward(leaves):
        return dict(zip(("out", "state"), gated_delta_rule(**leaves, **given), strict=True))

    @jax.jit
    def both(leaves, dout, dstate):
        if dout is None:
            return forward(leaves)
        results, pull_back = jax.vjp(forward, leaves)
        (gradients,) = pull_back({"out": dout, "state": dstate})
        return results | {f"d{name}": x for name, x in gradients.items()}

    return both


def outputs(dout=None, dstate=None, **given):
    """Its results by name, with gradients if there is a `dout`."""
    names = [name for name in ("q", "k", "v", "g", "beta", "initial_state") if name in given]
    leaves = {name: given.pop(name) for name in names}
    static = tuple((name, tuple(x) if np.ndim(x) else x) for name, x in given.items())
    return jax.device_get(_program(static)(leaves, dout, dstate))
