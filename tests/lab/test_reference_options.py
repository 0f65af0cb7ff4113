"""Bias, ALiBi, segments, dropout, trees, 8-bit and latent caches, against a plain JAX version."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import lab
from lab import reference
from tests.lab.test_reference import counting

B, N, NKV, SQ, SKV, D = 2, 4, 2, 24, 40, 32
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def drawn(seed, dtype):
    rng = np.random.default_rng(seed)
    shapes = {"q": (SQ, N), "k": (SKV, NKV), "v": (SKV, NKV), "dout": (SQ, N)}
    return rng, {n: rng.normal(size=(B, *shape, D)).astype(dtype) for n, shape in shapes.items()}


def plain(q, k, v, bias, alibi, visible, keep, dtype):
    """In float32, with P rounded to `dtype` on the way forward and dS on the way back."""

    @jax.custom_vjp
    def round_back(x):
        return x

    round_back.defvjp(lambda x: (x, None), lambda _, g: (g.astype(dtype).astype(g.dtype),))
    k, v = (jnp.repeat(x, N // NKV, 2) for x in (k, v))
    scores = 3 * jnp.tanh(jnp.einsum("bqnd,bknd->bnqk", q, k) * D**-0.5 / 3)
    scores = round_back(scores + bias - alibi)
    p = jax.nn.softmax(scores, where=visible) * keep
    p += jax.lax.stop_gradient(p.astype(dtype).astype(p.dtype) - p)
    return jnp.einsum("bnqk,bknd->bqnd", p, v), jax.nn.logsumexp(scores, -1, where=visible)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("shape", [(B, N, SQ, SKV), (N, SQ, SKV), (B, 1, 1, SKV), (N, SQ, 1), ()])
def test_honest_rounding_passes_and_a_small_fault_fails(dtype, shape):
    rng, tensors = drawn(len(shape), dtype)
    ids = rng.integers(-1, 2, (B, SQ)), rng.integers(-1, 2, (B, SKV))
    options = {
        "bias": rng.normal(size=shape).astype(np.float32),
        "alibi_slopes": rng.random((B, N), np.float32) / 4,
        "segment_ids": ids,
        "dropout_rate": 0.25,
        "dropout_mask": rng.random((B, N, SQ, SKV)) < 0.75,
        "tree_mask": rng.random((B, SQ + 1, SQ + 1)) < 0.7,
        "softcap": 3.0,
    }
    visible = (ids[0][:, :, None] == ids[1][:, None]) & (ids[0][:, :, None] >= 0)
    visible[:, :, -SQ:] &= options["tree_mask"][:, :SQ, :SQ]
    depth = (options["tree_mask"][:, :SQ, :SQ] & ~np.eye(SQ, dtype=bool)).sum(axis=2)
    position = np.hstack([np.tile(np.arange(SQ - SKV, 0), (B, 1)), depth])
    distance = np.float32(abs(depth[:, None, :, None] - position[:, None, None]))
    alibi = options["alibi_slopes"][..., None, None] * distance
    fixed = alibi, visible[:, None], options["dropout_mask"] / np.float32(0.75)
    leaves = [np.float32(tensors[name]) for name in "qkv"] + [options["bias"]]
    out, pull_back, lse = jax.vjp(lambda *x: plain(*x, *fixed, dtype), *leaves, has_aux=True)
    *gradients, dbias = pull_back(np.float32(tensors["dout"]))
    outputs = dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True))
    outputs = {name: np.asarray(x).astype(dtype) for name, x in outputs.items()}
    lab.check_attention(outputs | {"lse": lse, "dbias": dbias}, **tensors, **options)
    with pytest.raises(AssertionError, match="dbias is wrong"):
        wrong = 1.25 * dbias if shape[-1:] == (SKV,) else dbias + 30
        lab.check_attention({"dbias": wrong}, **tensors, **options)
    with pytest.raises(AssertionError, match="out is wrong"):
        lab.check_attention(1.05 * out, **tensors, **options)


@pytest.mark.parametrize(
    ("keywords", "means", "counts"),
    [
        ({"bias": [[0, -np.inf, np.log(3)], [-np.inf] * 3]}, [1.5, 0], [4, 0]),
        ({"alibi_slopes": [np.log(2)], "q_offset": 0}, [4 / 7, 1], [1.75, 2]),
        ({"segment_ids": ([[7, -1]], [[7, -1, 7]])}, [1, 0], [2, 0]),
        ({"tree_mask": [[[True, False], [False, True]]]}, [0.5, 1], [2, 2]),
        ({"dropout_rate": 0.5, "dropout_mask": [True, True, False]}, [2 / 3, 2 / 3], [3, 3]),
    ],
)
def test_closed_forms(keywords, means, counts):
    assert counting(2, 3, **keywords) == (pytest.approx(means), pytest.approx(counts))


@pytest.mark.parametrize("hide", ["mask", "segment_ids", "freed page"])
def test_padding_may_hold_nan_and_the_result_is_still_judged(hide):
    _, tensors = drawn(0, np.float16)
    real = np.arange(SKV) >= 8
    options = {"mask": real}
    if hide == "segment_ids":
        options = {hide: (np.zeros((B, SQ), int) - (np.arange(SQ) == 3), np.tile(real - 1, (B, 1)))}
    elif hide == "freed page":
        options = {"window": (8, 0), "dout": None}
    wanted = reference.attention(**tensors | options)
    tensors["k"][:, :8] = tensors["v"][:, :8] = np.nan
    if hide == "segment_ids":
        tensors["q"][:, 3] = tensors["dout"][:, 3] = np.nan
    elif hide == "freed page":
        tensors |= {name: tensors[name].reshape(-1, 8, NKV, D) for name in "kv"}
        table = np.where(np.arange(5) > 0, np.arange(10).reshape(B, 5), 999)
        options |= {"layout_kv": "PA_BBND", "block_table": table, "seqused_kv": [SKV] * B}
    for name, got in reference.attention(**tensors | options).items():
        np.testing.assert_allclose(got, wanted[name], rtol=1e-12, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("stored", [np.int8, FP8])
@pytest.mark.parametrize("shape", [(), (NKV, 1), (NKV, D), (B, SKV, NKV, 1)])
def test_an_8_bit_cache_may_be_scaled_into_qs_dtype(stored, shape):
    rng, tensors = drawn(1, BF16)
    q, scales = (
        tensors["q"],
        {f"{n}_scale": np.float32(rng.uniform(1, 2, shape) / 40) for n in "kv"},
    )
    k, v = ((25 * np.float32(tensors[name])).astype(stored) for name in "kv")
    real = [np.float64(x) * scale for x, scale in zip((k, v), scales.values(), strict=True)]
    exact = reference.attention(q, *real)
    np.testing.assert_allclose(reference.attention(q, k, v, **scales)["out"], exact["out"])
    rounded = reference.attention(q, *(x.astype(BF16) for x in real))
    lab.check_attention((rounded["out"].astype(BF16), rounded["lse"]), q, k, v, **scales)
    for name in scales:
        with pytest.raises(AssertionError, match="is wrong"):
            lab.check_attention(exact["out"], q, k, v, **scales | {name: 1.1 * scales[name]})


def test_scaling_into_qs_dtype_keeps_its_margin_where_two_opposite_values_compete():
    rng, rows = np.random.default_rng(0), 20000
    q = rng.uniform(-10, 10, (1, rows, 1, D)).astype(np.float16)
    k, v = rng.integers(-127, 128, (2, 1, 64, 1, D)).astype(np.int8)
    scales = {name: np.float32(rng.uniform(0.05, 0.1, D)) for name in ("k_scale", "v_scale")}
    real = (np.float16(x * scale) for x, scale in zip((k, v), scales.values(), strict=True))
    out = reference.attention(q, *real)["out"].astype(np.float16)
    assert 0.2 < lab.check_attention(out, q, k, v, **scales).ratios["out"] < 0.6


def test_latent_attention_is_attention_on_the_joined_dims():
    _, tensors = drawn(2, BF16)
    q, k = tensors["q"], tensors["k"][:, :, :1]
    wanted = reference.attention(q, k, k[..., :24], scale=0.1, causal=True)
    parts = q[..., :24], q[..., 24:], k[..., :24], k[..., 24:]
    verdict = lab.check_latent_attention(
        (wanted["out"], wanted["lse"]), *parts, scale=0.1, causal=True
    )
    assert max(verdict.ratios.values()) < 1e-6


def test_dropout_needs_its_mask():
    with pytest.raises(ValueError, match="dropout_mask"):
        counting(2, 3, dropout_rate=0.1)
