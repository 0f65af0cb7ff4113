"""Rows whose LSE is too large for float32 to keep log(row_sum) in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_fa
from tests.pallas_fa.attention.cases import BF16, FP16, Case, make_case
from tests.pallas_fa.attention.test_hard_inputs import assert_rows, filled, uniform, with_cotangent

LOWEST = np.finfo(np.float32).min


def left_padded(tokens, hidden, **options):
    """Causal, by a bias, after 8 tokens of padding: their rows hold nothing but `hidden`."""
    query, key = np.ogrid[:tokens, :tokens]
    bias = np.where((key <= query) & (key >= 8), 0, hidden).astype(np.float32)[None, None]
    return make_case([tokens], [tokens], heads=(1, 1), bias=bias, grad=True, **options)


def assert_like_jax(outputs, case):
    def plain(q, k, v, bias, sinks):
        scores = jnp.einsum("bqnd,bknd->bnqk", q, k) * q.shape[-1] ** -0.5 + bias
        length = case.keywords.get("seqused_kv", [k.shape[1]])[0]
        scores = jnp.where(jnp.arange(k.shape[1]) < length, scores, -jnp.inf)
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks, (*scores.shape[:3], 1))], -1)
        top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        lse = top + jnp.log(jnp.exp(scores - top).sum(-1, keepdims=True))
        return jnp.einsum("bnqk,bknd->bqnd", jax.nn.softmax(scores)[..., :-1], v), lse[..., 0]

    inputs = case.q, case.k, case.v, case.keywords["bias"], case.keywords.get("sinks", [-np.inf])
    with jax.default_device(jax.devices("cpu")[0]):
        results, pull_back = jax.vjp(plain, *map(np.float32, inputs))
        results += pull_back((np.float32(case.dout), case.dlse))
    expected = dict(zip(("out", "lse", "dq", "dk", "dv", "dbias", "dsinks"), results, strict=True))
    assert {"out", "dq", "dk", "dv"} <= set(outputs)
    for name, found in outputs.items():
        # Each token against its own size: the padding's gradients are the small ones.
        size = np.abs(np.float64(expected[name]))
        size = 0.1 + (size if name == "lse" else size.max(-1, keepdims=True))
        np.testing.assert_allclose(
            np.float32(found) / size, np.float64(expected[name]) / size, atol=0.04, err_msg=name
        )


@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        pytest.param(-1e9, {}, id="1e9"),
        pytest.param(LOWEST, {"dtype": FP16, "sinks": np.float32([LOWEST])}, id="lowest-sink"),
        pytest.param(
            -1e8, {"dtype": FP16, "deterministic": True}, id="1e8", marks=pytest.mark.slow
        ),
        pytest.param(
            -1e4, {"dtype": FP16, "dims": (192, 192)}, id="1e4-wide", marks=pytest.mark.slow
        ),
    ],
)
def test_left_padding_as_a_finite_bias(backend, hidden, options):
    case = left_padded(backend.size(64, 600, 3100), hidden, **options)
    assert_like_jax(backend.run(case), case)


@pytest.mark.parametrize("policy", [None, pallas_fa.checkpoint_policy], ids=["all", "saved"])
def test_the_drop_in_under_remat(compiled, policy):
    case = left_padded(64, -1e9)
    case.dlse = np.zeros_like(case.dlse)

    def attend(*qkv):
        return pallas_fa.dot_product_attention(*qkv, case.keywords["bias"], backend=compiled.name)

    out, pull_back = jax.vjp(jax.checkpoint(attend, policy=policy), case.q, case.k, case.v)
    results = out, *pull_back(case.dout)
    assert_like_jax(dict(zip(("out", "dq", "dk", "dv"), results, strict=True)), case)


@pytest.mark.parametrize("keys", [80, 4800], ids=["in-a-cluster", "in-a-second-kernel"])
def test_kv_splits_weigh_huge_scores_that_tie_by_their_number(backend, keys):
    """The first 16 keys hold 1. They are a fifth of those that tie."""
    key = np.arange(keys)
    ties = (key < 16) | (key >= keys - 64)
    case = Case(filled([2**13]), filled(ties * 2**13), filled(key < 16), {})
    np.testing.assert_allclose(np.float32(backend.run(case)["out"]), 0.2, rtol=2**-8)


def test_kv_splits_of_unequal_length_keep_their_weights(backend):
    keys = backend.size(1280, 1280, 40960)
    case = uniform(1, np.arange(keys) < keys // 8, bias=np.full(keys, -1e9, np.float32))
    case.keywords["seqused_kv"] = [keys * 5 // 8]
    np.testing.assert_allclose(np.float32(backend.run(case)["out"]), 0.2, rtol=2**-8)


def test_huge_scores_with_no_bias_give_a_right_gradient_or_nan(backend):
    case = with_cotangent(Case(filled([2**12, 0]), filled([2**12] * 4), filled([1] * 4), {}))
    outputs = backend.run(case)
    assert_rows(outputs["out"], [1, 1])
    assert_rows(outputs["dq"][0, 1], [0])
    if backend.name == "xla":
        assert_rows(outputs["dv"], [0.5] * 4)
    else:
        assert all(np.isnan(x).all() for x in (outputs["dq"][0, 0], outputs["dk"], outputs["dv"]))


def test_a_bias_of_zero_makes_them_right(compiled):
    q, k, v = filled([2**12]), filled([2**12] * 4), filled([1] * 4)
    outputs = compiled.run(with_cotangent(Case(q, k, v, {"bias": np.zeros(1, BF16)})))
    assert_rows(outputs["dv"], [0.25] * 4)
