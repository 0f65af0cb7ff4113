"""In 16 bits, kernels as JAX runs them pass, and small faults with a pattern pass only marked."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from scipy import special

from tests.lab.custom.test_hard_inputs import BF16, FP16, FP32, normal, outcome, truncated

pytestmark = [
    pytest.mark.filterwarnings("ignore::lab.BlindPassWarning"),
    pytest.mark.parametrize("dtype", [BF16, FP16], ids=str),
]


def stepwise(kernel, *inputs):
    return jax.jit(kernel, compiler_options={"xla_allow_excess_precision": False})(*inputs)


def softmax(x):
    return special.softmax(x, -1)


def gelu(x):
    return x * special.ndtr(x)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, stop: jnp.exp(x - jax.nn.logsumexp(x[:, :stop], -1, keepdims=True)),
        lambda x, stop: jnp.exp(
            x.astype(FP32) - jax.nn.logsumexp(x[:, :stop], -1, keepdims=True)
        ).astype(x.dtype),
    ],
)
def test_a_rounded_lse_may_be_exponentiated_and_excuses_nothing_else(kernel, dtype):
    x = normal(8, 2048, dtype=dtype)
    assert outcome(stepwise(lambda x: kernel(x, None), x), softmax, x) == "blind"
    assert outcome(stepwise(lambda x: kernel(x, 1792), x), softmax, x) == "mismatch"
    as_far = softmax(x.astype(FP32)) * (1 + 4 * float(ml_dtypes.finfo(dtype).eps))
    assert outcome(as_far.astype(dtype), softmax, x) == "mismatch"


def test_gelu_may_cancel_but_not_take_another_form(dtype):
    x = normal(16, 256, dtype=dtype, mean=-2, std=1.5)
    cancelling = stepwise(lambda x: 0.5 * x * (1 + jax.lax.erf(x / 2**0.5)), x)
    assert outcome(cancelling, gelu, x) == "blind"
    x = normal(16, 256, dtype=dtype, std=2)
    assert outcome(gelu(x.astype(FP32)).astype(dtype), gelu, x) == "pass"
    assert outcome(jax.nn.gelu(x.astype(FP32), approximate=True).astype(dtype), gelu, x) == "blind"


@pytest.mark.parametrize("shape", [(1, 40), (32, 1000)])
def test_n_minus_1_for_n_is_no_clean_pass(shape, dtype):
    def norm(x, b, ddof=0):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, ddof=ddof, keepdims=True) + b

    x, b = normal(*shape, dtype=dtype), normal(shape[1], dtype=dtype)
    right, wrong = (norm(x.astype(FP32), b.astype(FP32), n).astype(dtype) for n in (0, 1))
    assert outcome(right, norm, x, b) == "pass" != outcome(wrong, norm, x, b)


@pytest.mark.parametrize("constant", [0.3, 1.7])
def test_a_constant_may_be_rounded_and_a_result_not_truncated(constant, dtype):
    x, scale = normal(16, 256, dtype=dtype), lambda x: constant * x
    assert outcome(scale(jnp.asarray(x)), scale, x) == "pass"
    assert outcome(truncated(scale(x.astype(FP32)), dtype), scale, x) == "mismatch"
    assert outcome((1.02 * scale(x.astype(FP32))).astype(dtype), scale, x) == "mismatch"


def test_a_lean_among_few_values_is_no_clean_pass(dtype):
    x, total = normal(32, 64, dtype=dtype), lambda x: (x * x).sum(-1)
    assert outcome(total(x.astype(FP32)).astype(dtype), total, x) == "pass"
    assert outcome(truncated(total(x.astype(FP32)), dtype), total, x) == "blind"


@pytest.mark.parametrize("spread", [0.0, 0.05])
def test_sigmoids_may_be_ranked_in_16_bits(spread, dtype):
    def best(x, bias):
        return np.argsort(-special.expit(x) - bias * bool(spread))[:, :8]

    x, bias = normal(64, 128, dtype=dtype, std=2), normal(128, dtype=dtype, std=spread)
    ranked = np.asarray(stepwise(lambda x, b: jax.lax.top_k(jax.nn.sigmoid(x) + b, 40)[1], x, bias))
    assert outcome(ranked[:, :8], best, x, bias) != "mismatch"
    assert outcome(ranked[:, [*range(7), 39]], best, x, bias) == "mismatch"


def test_a_top_p_count_may_round_each_step(dtype):
    def count(x, xp=np, weights=softmax):
        return (xp.cumsum(-xp.sort(-weights(x)), -1) < 0.9).sum(-1)

    x, reference = normal(16, 500, dtype=dtype, std=2), lambda x: count(x)
    assert outcome(stepwise(lambda x: count(x, jnp, jax.nn.softmax), x), reference, x) != "mismatch"
    assert outcome(count(x.astype(FP32)) + 1, reference, x) == "mismatch"
