"""The router's contract. Every backend passes the same suite; a new one is a line in BACKENDS."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from lab.ops.router import standard
from pallas_fa import backends, route
from tests import jax_internals

INF, NAN = np.inf, np.nan
MANY_ROWS = 20_011  # enough for the kernel's large-batch tiling, and ends in a partial block

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not backends.available("gpu"), reason="no H100")]


def interpreted(*args, backend="gpu", **keywords):
    outputs = jax.block_until_ready(route(*args, backend=backend, interpret=True, **keywords))
    if outputs[1].size and not isinstance(outputs[1], jax.core.Tracer):
        assert not jax_internals.races_found(backend)
    return outputs


def in_a_large_batch(logits, *args, **keywords):
    """The same rows, as the last of many."""
    rows = len(logits)
    batch = jnp.pad(logits, ((MANY_ROWS - rows, 0), (0, 0)))
    return tuple(x[MANY_ROWS - rows :] for x in route(batch, *args, backend="gpu", **keywords))


BACKENDS = [
    pytest.param(functools.partial(route, backend="xla"), id="xla"),
    pytest.param(interpreted, id="gpu-interpret"),
    pytest.param(functools.partial(interpreted, backend="tpu"), id="tpu-interpret"),
    pytest.param(functools.partial(route, backend="gpu"), id="gpu", marks=on_gpu),
    pytest.param(in_a_large_batch, id="gpu-large", marks=on_gpu),
]
pytestmark = pytest.mark.parametrize("run", BACKENDS)


def check(run, logits, bias, k, **keywords):
    outputs = run(logits, bias, k, **keywords)
    assert [x.dtype for x in outputs] == [logits.dtype, np.int32, logits.dtype]
    lab.check_route(outputs, logits, bias, k, **keywords)
    return [np.asarray(x) for x in outputs]


@pytest.mark.parametrize(("tokens", "experts", "shared", "k"), standard.ROUTER)
def test_standard_cases(run, normal_inputs, tokens, experts, shared, k):
    logits, bias = normal_inputs(tokens, experts, shared)
    check(run, logits, bias, k, n_shared=shared, route_scale=1.5, global_scale=2.0)


def test_random_options_on_awkward_rows(run, random_case):
    logits, bias, k, keywords = random_case
    check(run, logits, bias, k, **keywords)


def test_the_largest_row_and_k(run, normal_inputs):
    check(run, *normal_inputs(3, 1024, 3, jnp.bfloat16), 32, n_shared=3)


def eight_experts(run, rows, bias=(0.0,) * 8):
    """Top 4 of 8 for up to four rows: tests that share this shape share a compilation."""
    logits = np.zeros((4, 8), np.float32)
    logits[: len(rows)] = rows
    weights, indices, _ = check(run, logits, np.float32(bias), 4)
    return weights[: len(rows)], indices[: len(rows)].tolist()


def test_nan_and_infinite_rows(run):
    weights, indices = eight_experts(run, [[NAN] * 8, [0] * 8, [-INF] * 7 + [1], [-INF] * 8])
    assert indices == [[0, 1, 2, 3], [0, 1, 2, 3], [7, 0, 1, 2], [0, 1, 2, 3]]
    assert np.isnan(weights[0]).all()
    np.testing.assert_allclose(weights[1:], [[0.25] * 4, [1, 0, 0, 0], [0.25] * 4], rtol=1e-6)


def test_nan_ranks_last_and_spares_the_other_weights(run):
    weights, indices = eight_experts(run, [[NAN, 0, NAN, 0, -INF, 0, NAN, 0]])
    assert indices == [[1, 3, 5, 7]]
    np.testing.assert_allclose(weights, 0.25, rtol=1e-6)


def test_sigmoids_that_saturate_in_float32_tie(run):
    assert eight_experts(run, [[0, 30, 20, INF, 0, 25, 40, 50]])[1] == [[1, 2, 3, 5]]


def test_scores_one_ulp_apart_keep_their_order(run):
    bias = 1 + np.float32([0, 2, 1, 7, 3, 6, 5, 4]) * np.finfo(np.float32).eps
    assert eight_experts(run, [[-INF] * 8], bias)[1] == [[3, 5, 6, 7]]
    assert eight_experts(run, [[-INF] * 8], -bias)[1] == [[0, 2, 1, 4]]


def test_experts_masked_by_the_bias_come_last_and_once(run):
    bias = [-INF, -INF, 0, -INF, np.finfo(np.float32).min, -INF, -INF, -INF]
    assert eight_experts(run, [[0] * 8], bias)[1] == [[2, 4, 0, 1]]


def test_underflow_keeps_the_ratios(run):
    logits = np.float32([[-100] * 16, [-50] * 16, [-1000, -1000 + np.log(3)] + [-INF] * 14])
    weights, _, _ = check(run, logits, None, 8)
    np.testing.assert_allclose(weights[:2], 0.125, rtol=1e-6)
    np.testing.assert_allclose(weights[2], [0.25, 0.75] + [0] * 6, rtol=1e-4)


def test_gates_are_good_to_a_few_ulps_far_into_the_tail(run):
    logits = np.linspace(-80, 20, 256, dtype=np.float32).reshape(32, 8)
    gates, indices, _ = check(run, logits, None, 8, renormalize=False)
    exact = 1 / (1 + np.exp(-np.take_along_axis(logits, indices, 1).astype(float)))
    np.testing.assert_allclose(gates, exact, rtol=4 * np.finfo(np.float32).eps)


def test_no_tokens(run):
    outputs = run(np.zeros((0, 17), np.float16), None, 4, n_shared=1, n_groups=4, top_groups=2)
    assert [(x.shape, x.dtype) for x in outputs] == [
        ((0, 4), np.float16),
        ((0, 4), np.int32),
        ((0, 1), np.float16),
    ]


def test_jit_and_vmap_over_logits_bias_and_scale(run, normal_inputs):
    logits, bias = normal_inputs(10, 20, 1)
    batch = logits.reshape(2, 5, 21), np.stack([bias, -bias]), np.float32([2, 0.5])

    def one(logits, bias, scale):
        return run(logits, bias, 3, n_shared=1, global_scale=scale)

    outputs = jax.jit(jax.vmap(one))(*batch)
    for i, (logits, bias, scale) in enumerate(zip(*batch, strict=True)):
        lab.check_route([x[i] for x in outputs], logits, bias, 3, n_shared=1, global_scale=scale)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (np.float32, {"n_shared": 2}),
        (jnp.bfloat16, {"scoring": "softmax", "renormalize": False}),
    ],
)
def test_gradient(run, normal_inputs, dtype, keywords):
    logits, bias = normal_inputs(4, 12, keywords.get("n_shared", 0), dtype)
    logits[1] -= 200  # every sigmoid underflows
    logits[2, :10] = -INF
    scale = np.float32([2.0])

    def weigh(logits, bias, scale):
        routed, indices, shared = run(logits, bias, 3, global_scale=scale, **keywords)
        return (routed, shared), indices

    weights, pull_back, indices = jax.vjp(weigh, logits, bias, scale, has_aux=True)
    rng = np.random.default_rng(1)
    cotangents = tuple(rng.normal(size=w.shape).astype(dtype) for w in weights)
    dlogits, dbias, dscale = pull_back(cotangents)
    given = dict(zip(("drouted_weights", "dshared_weights"), cotangents, strict=True))
    outputs = {"indices": indices, "dlogits": dlogits}
    outputs |= zip(("routed_weights", "shared_weights"), weights, strict=True)
    lab.check_route(outputs, logits, bias, 3, global_scale=scale, **given, **keywords)
    assert not dbias.any()
    terms = np.hstack(weights).astype(float) * np.hstack(cotangents).astype(float) / 2
    np.testing.assert_allclose(dscale, [terms.sum()], atol=jnp.finfo(dtype).eps * abs(terms).sum())


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_scores_are_the_differentiable_gates_of_the_routed_experts(run, normal_inputs, scoring):
    shared = int(scoring == "sigmoid")
    logits, bias = normal_inputs(8, 8, shared, np.float32)
    options = {"n_shared": shared, "scoring": scoring, "route_scale": 2.0}

    def first_expert(logits):
        *routing, scores = run(logits, bias, 2, return_scores=True, **options)
        return scores[:, 0].sum(), (routing, scores)

    gradient, (routing, scores) = jax.grad(first_expert, has_aux=True)(logits)
    lab.check_route(routing, logits, bias, 2, **options)
    gates = np.exp(logits[:, :8].astype(float))
    gates /= 1 + gates if shared else gates.sum(1, keepdims=True)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, gates, rtol=1e-5)
    np.testing.assert_allclose(gradient[:, 0], gates[:, 0] * (1 - gates[:, 0]), atol=1e-6)


@pytest.mark.parametrize(("renormalize", "groups"), [(True, 5), (False, 40)])
def test_sqrtsoftplus_with_groups_that_score_their_best(run, normal_inputs, renormalize, groups):
    logits, bias = normal_inputs(12, 120, 1, np.float32)
    logits[0], logits[1], logits[2, 7], logits[3, 9:] = 9 * logits[0], logits[1] - 400, 0, -INF
    options = {"n_groups": groups, "top_groups": 2, "group_score": "max", "n_shared": 1}
    outputs = run(logits, bias, 4, scoring="sqrtsoftplus", renormalize=renormalize, **options)

    gates = np.sqrt(np.logaddexp(0, logits.astype(np.float64)))
    scores = (gates[:, :-1] + bias).reshape(12, groups, -1)
    best = scores.max(2, keepdims=True)
    scores = np.where(best >= np.sort(best, 1)[:, -2:-1], scores, -INF).reshape(12, -1)
    indices = np.argsort(-scores, stable=True)[:, :4]
    np.testing.assert_array_equal(outputs[1], indices)
    chosen = np.hstack([np.take_along_axis(gates, indices, 1), gates[:, -1:]])
    with np.errstate(invalid="ignore"):  # where all are -inf, the weights are equal
        wanted = np.nan_to_num(chosen / chosen.sum(1, keepdims=True), nan=0.2)
    weights = np.hstack([outputs[0], outputs[2]])
    np.testing.assert_allclose(weights, wanted if renormalize else chosen, rtol=2e-6, atol=1e-37)
