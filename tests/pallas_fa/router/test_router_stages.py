import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from pallas_fa.router import finalize, score, select, stages

INF, NAN = np.inf, np.nan
LN3 = np.log(3)


def test_score_is_the_float32_gate_plus_the_bias():
    scores = score(np.float16([[0, INF, -INF]]), np.float32([1e-4, 0, -2]))
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, [[0.5001, 1, -2]], rtol=1e-7)


def test_softmax_scores():
    scores = score(np.float32([[0, LN3, -INF], [INF, 0, INF], [-INF] * 3]), scoring="softmax")
    np.testing.assert_allclose(scores, [[0.25, 0.75, 0], [0.5, 0, 0.5], [1 / 3] * 3], rtol=1e-6)


def test_keys_sort_as_floats_do():
    ascending = np.float32([-INF, -3e38, -1, -1e-30, 0, 1e-30, 1, 3e38, INF])
    keys = np.asarray(stages.to_key(ascending))
    assert keys[0] > stages.MIN_KEY and (keys[:-1] < keys[1:]).all()
    np.testing.assert_array_equal(stages.from_key(keys), ascending)


def test_select_orders_by_score_and_then_index():
    scores = np.float32([NAN, -0.0, 2, -INF, 0.0, 2, INF, -1])
    assert select(scores, 8).tolist() == [6, 2, 5, 1, 4, 7, 0, 3]


def test_select_scores_a_group_by_its_best_two():
    # The first group has the best expert and the last the best total, but both lose.
    scores = np.float32([[9, 0, 0, 5, 5, -9, 6, -INF, 4, 4, 4, 4]])
    assert select(scores, 3, n_groups=4, top_groups=1).tolist() == [[3, 4, 5]]
    assert select(scores, 6, n_groups=4, top_groups=2).tolist() == [[6, 3, 4, 8, 5, 7]]


def test_finalize_counts_shared_experts_in_the_sum():
    logits, indices = np.float32([[0, 9, LN3, -LN3]]), np.int32([[2, 0]])
    routed, shared = finalize(logits, indices, n_shared=1, scale=6.0)
    np.testing.assert_allclose(np.hstack([routed, shared]), [[3, 2, 1]], rtol=1e-6)
    routed, shared = finalize(logits, indices, n_shared=1, renormalize=False)
    np.testing.assert_allclose(np.hstack([routed, shared]), [[0.75, 0.5, 0.25]], rtol=1e-6)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_finalize_has_the_reference_gradient(normal_inputs, scoring, renormalize):
    logits, _ = normal_inputs(6, 16, dtype=np.float32)
    cotangent = normal_inputs(6, 4, dtype=np.float32)[0]
    options = {"scoring": scoring, "renormalize": renormalize}
    expected = lab.reference.route(logits, None, 4, drouted_weights=cotangent, **options)

    def loss(logits):
        return jnp.vdot(finalize(logits, expected["indices"], **options)[0], cotangent)

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(logits), expected["dlogits"], atol=2e-6)


def test_sqrtsoftplus_and_its_slope_are_exact_to_float32():
    x = np.float32([*np.linspace(-30, 30, 601), -170, 1e30])
    gates, slopes = jax.jvp(lambda x: score(x, scoring="sqrtsoftplus"), [x], [np.ones_like(x)])
    exact = np.sqrt(np.logaddexp(0, x.astype(np.float64)))
    np.testing.assert_allclose(gates, exact, rtol=2e-6)
    np.testing.assert_allclose(slopes, 0.5 / exact / (1 + np.exp(-x.astype(np.float64))), rtol=4e-6)
