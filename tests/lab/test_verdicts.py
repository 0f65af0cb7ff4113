import ml_dtypes
import numpy as np
import pytest

from lab import cases, reference
from lab.ops.attention import verdict as attention
from lab.ops.router.op import OP as ROUTER
from lab.verdicts import ascend_rule

GRADIENTS = ("dq", "dk", "dv")


def flash_in(dtype, q, k, v, dout):
    """One head as kernels compute it: float32 sums, with P, dS and the results rounded."""

    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    q, k, v, dout = (x[0, :, 0].astype(np.float32) for x in (q, k, v, dout))
    scale = np.float32(q.shape[1] ** -0.5)
    scores = q @ k.T * scale
    top = scores.max(1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(1, keepdims=True)
    out, lse = rounded(rounded(weights) @ v / total), top + np.log(total)
    p = np.exp(scores - lse)
    ds = rounded(p * (dout @ v.T - (dout * out).sum(1, keepdims=True)) * scale)
    results = {"out": out, "dq": ds @ k, "dk": ds.T @ q, "dv": rounded(p).T @ dout}
    return {name: rounded(x)[None, :, None] for name, x in results.items()} | {"lse": lse.T[None]}


def judged(dtype, values=cases.Normal(), kv_len=300, kernel_dtype=None):  # noqa: B008
    recipe = cases.attention("x", 1, 1, 1, 64, kv_len, 64, dtype=dtype, values=values, grad=True)
    inputs = recipe.inputs()
    own = inputs["q"].dtype
    return flash_in(kernel_dtype or own, **inputs), reference.attention(**inputs), own


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("kv_len", [1, 300, 4096])
@pytest.mark.parametrize(
    "values", [cases.Normal(), cases.Normal(0.01), cases.Uniform(-10, 10), cases.Uniform(2, 3)]
)
def test_honest_rounding_passes(dtype, kv_len, values):
    verdict = attention.judge(*judged(dtype, values, kv_len))
    assert verdict.passed and set(verdict.ratios) == {"out", "lse", *GRADIENTS}


def test_bfloat16_arithmetic_fails_a_float16_case():
    verdict = attention.judge(*judged("float16", kernel_dtype=ml_dtypes.bfloat16))
    assert all(verdict.ratios[name] > 1 for name in ("out", *GRADIENTS))


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("name", ["out", *GRADIENTS])
def test_one_row_a_few_percent_off_fails(name, dtype, error):
    outputs, expected, own = judged(dtype)
    outputs[name][0, 9] *= 1 + error
    (problem,) = attention.judge(outputs, expected, own).problems
    assert problem.startswith(f"{name} is wrong in 1 of") and f"{name}[0, 9, 0," in problem


def test_the_lse_is_allowed_only_the_rounding_of_its_weights():
    outputs, expected, own = judged("bfloat16", kv_len=4096)
    outputs["lse"][0, 0, 3] += 1e-3
    assert "lse is wrong in 1 of 64" in attention.judge(outputs, expected, own).problems[0]


@pytest.mark.parametrize(
    ("name", "value"), [("out", 1e-4), ("out", np.nan), ("lse", np.inf), ("lse", -1e30)]
)
def test_a_row_with_no_key_allows_nothing_else(name, value):
    expected = reference.attention(**cases.attention("x", 1, 1, 1, 4, 2, 16).inputs(), causal=True)
    outputs = {"out": expected["out"].astype(np.float16), "lse": expected["lse"].astype(np.float32)}
    assert attention.judge(outputs, expected, np.float16).passed
    outputs[name].flat[0] = value
    assert not attention.judge(outputs, expected, np.float16).passed


def test_a_wrong_shape_is_not_broadcast():
    outputs, expected, own = judged("float16")
    assert "has shape" in attention.judge({"out": outputs["out"][0]}, expected, own).problems[0]


@pytest.mark.parametrize(
    ("dtype", "wanted", "limit"),
    [
        (np.float16, 2.0, 0.01),
        (np.float16, 0.0, 2.5e-5),
        (ml_dtypes.bfloat16, -2.0, 0.015625),
        (ml_dtypes.bfloat16, 0.0, 1e-4),
    ],
)
def test_ascends_thresholds(dtype, wanted, limit):
    report = ascend_rule.judge(wanted + limit * np.array([0.99, -1.01]), np.full(2, wanted), dtype)
    assert [failure["index"] for failure in report.first_failures] == [1]
    assert report.max_abs_error == pytest.approx(1.01 * limit)
    assert report.mean_abs_error == pytest.approx(limit)


@pytest.mark.parametrize(
    ("wrong", "passed"), [([9] * 5, True), ([9] * 6, False), ([np.nan], False)]
)
def test_ascends_rule_forgives_half_a_percent_but_no_nan(wrong, passed):
    got = np.append(wrong, np.ones(1000 - len(wrong)))
    assert ascend_rule.judge(got, np.ones(1000), np.float16).passed == passed


def routed(indices, gap, order="exact"):
    """Experts 0 and 1 score 0.5 and 0.5 - gap; the weights are right for `indices`."""
    logits, bias = np.array([[0, 0, -1, -2]], np.float32), np.array([0, -gap, 0, 0], np.float32)
    weights = reference.route(logits, bias, 2, indices=np.clip([indices], 0, 3))["routed_weights"]
    outputs = {"indices": np.array([indices]), "routed_weights": weights}
    return ROUTER.verdict(
        outputs, ROUTER.call({"logits": logits, "bias": bias, "k": 2}, order=order)
    )


@pytest.mark.parametrize(
    ("indices", "ulps", "keywords", "passed", "said"),
    [
        ([1, 0], 3, {}, True, "near-ties swapped"),
        ([1, 0], 6, {}, False, "indices are wrong"),
        ([1, 0], 0, {}, False, "equal scores in another order"),
        ([1, 0], 0, {"order": "sorted"}, True, "equal scores in another order"),
        ([0, 2], 0, {"order": "sorted"}, False, "indices are wrong"),
        ([0, 0], 0, {}, False, "repeated or outside"),
        ([0, 4], 0, {}, False, "repeated or outside"),
    ],
)
def test_the_routers_indices(indices, ulps, keywords, passed, said):
    verdict = routed(indices, ulps * 2.0**-24, **keywords)
    assert verdict.passed == passed and said in (verdict.notes if passed else verdict.problems)[0]
