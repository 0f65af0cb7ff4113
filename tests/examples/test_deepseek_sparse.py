"""Tiny random DeepSeek-V3.2 and V4 layers decode through the indexer and sparse attention.

transformers runs each on a whole sequence of 40 tokens. Its projections, and V4's compressor, give
the inputs here. Later tokens are in the caches from the start, and only the lengths hide them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import backends, latent_attention, lightning_indexer

TOKENS, TOP_K, WINDOW, RATIO = 40, 5, 6, 4
STEPS = [(0, 30), *((n, n + 1) for n in range(30, TOKENS))]  # a prefill, and then decodes
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not backends.available("gpu"), reason="no H100")]
every_backend = pytest.mark.parametrize(
    ("backend", "dtype"), [("xla", np.float32), pytest.param("gpu", np.float16, marks=on_gpu)]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, transformers_oracle):
    transformers_oracle("sparse", path := tmp_path_factory.mktemp("sparse"))
    return path


def paged(x):
    """Three pages of 16, in reverse order."""
    return np.pad(x, [(0, 48 - len(x)), (0, 0)], constant_values=np.nan).reshape(3, 16, 1, -1)[::-1]


def rotate_halves(x):
    angles = np.arange(TOKENS)[:, None, None] * 10000.0 ** -(np.arange(0, 64, 2) / 64)
    cos, sin, (a, b, rest) = np.cos(angles), np.sin(angles), np.split(x, [32, 64], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def decode(step, dtype, *queries):
    """`step(its first position, its queries)`, along the sequence."""
    run = jax.jit(step)
    with jax.default_matmul_precision("highest"):
        outs = [run(a, *(x[None, a:b].astype(dtype) for x in queries))[0] for a, b in STEPS]
    return np.concatenate(outs)


def assert_close(out, expected, dtype):
    errors = np.abs(out - expected).max((1, 2)) / np.abs(expected).max()
    # In float16, rounding may change a token's keys at a near-tie.
    assert errors.max() < 1e-5 if dtype == np.float32 else np.quantile(errors, 0.9) < 5e-3


@every_backend
def test_v32(folder, backend, dtype):
    seen = np.load(folder / "deepseek_v32.npz")
    up_k, up_v = np.split(seen["up"].reshape(4, -1, 512), [32], 1)
    q, q_rope = np.split(seen["q"], [32], -1)
    index_q = rotate_halves(seen["index_q"].reshape(TOKENS, -1, 128))
    index_k = rotate_halves(seen["index_k"][:, None])[:, 0]
    keys, *cache = (paged(x).astype(dtype) for x in (index_k, seen["kv"], seen["k"][:, 0, 32:]))

    def step(first, index_q, weights, q, q_rope):
        call = {"layout_kv": "PA_ND", "block_table": np.int32([[2, 1, 0]]), "backend": backend}
        call["seqused_kv"] = first[None] + q.shape[1]
        chosen = lightning_indexer(index_q, keys, weights, TOP_K, **call)
        return latent_attention(q, q_rope, *cache, scale=96**-0.5, indices=chosen, **call)

    out = decode(step, dtype, index_q, seen["weights"], np.einsum("thd,hdc->thc", q, up_k), q_rope)
    assert_close(np.einsum("thc,hdc->thd", out, up_v), seen["out"], dtype)


@every_backend
def test_v4(folder, backend, dtype):
    seen = np.load(folder / "deepseek_v4.npz")
    # One cache holds the tokens, and after them the compressed keys.
    keys, cache = seen["scorer1"][None, :, None].astype(dtype), seen["k"][None].astype(dtype)
    attend = functools.partial(latent_attention, scale=512**-0.5, sinks=seen["sinks"])

    def step(first, index_q, weights, q):
        compressed = {"ratio": RATIO, "seqused_kv": (first[None] + q.shape[1]) // RATIO}
        chosen = lightning_indexer(
            index_q, keys, weights, TOP_K, q_offset=first, **compressed, backend=backend
        )
        window = first + jnp.arange(q.shape[1])[None, :, None] - jnp.arange(WINDOW)
        indices = jnp.concatenate([window, jnp.where(chosen < 0, -1, TOKENS + chosen)], -1)
        return attend(q, None, cache, None, indices=indices, backend=backend)

    assert_close(
        decode(step, dtype, seen["scorer0"], seen["weights"], seen["q"]), seen["out"], dtype
    )
