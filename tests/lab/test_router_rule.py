import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lab
import pallas_fa
from lab import cases, reference
from lab.ops.router.op import OP

TENSORS = ("routed_weights", "indices", "shared_weights", "dlogits")


def judge(outputs, order="exact", **arguments):
    return OP.verdict(outputs, OP.call(arguments, order=order))


def right(recipe):
    arguments = cases.keywords(recipe, recipe.inputs())
    return reference.route(**arguments), arguments


@pytest.mark.parametrize("logit", [0.0, -7.0])
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(np.float16, 1e-3), (ml_dtypes.bfloat16, 2**-7), (np.float32, 9e-6)]
)
def test_the_tolerance_scales_with_the_weight_and_its_dtype(dtype, rtol, logit):
    logits, weight = np.array([[logit, -8]], dtype), 1 / (1 + np.exp(-logit))
    for share in (0.9, 1.3):
        outputs = {"indices": np.array([[0]]), "routed_weights": np.array([[1 + share * rtol]])}
        outputs["routed_weights"] *= weight
        assert judge(outputs, logits=logits, bias=None, k=1, renormalize=False).passed == (
            share < 1
        )


def test_small_weights_zeroed_fail_though_the_flat_rule_passes_them():
    options = {"dtype": "float32", "scoring": "softmax", "renormalize": False, "bias": False}
    outputs, arguments = right(cases.router("x", 16, 64, 32, **options))
    outputs["routed_weights"][outputs["routed_weights"] < 1e-3] = 0
    found = judge(outputs, **arguments)
    assert "routed_weights is wrong" in found.problems[0] and found.flat_rule


def test_a_router_that_promises_no_order_is_judged_as_sets():
    outputs, arguments = right(cases.router("x", 16, 64, 6, n_groups=8, top_groups=4))
    backwards = {name: x[:, ::-1].copy() for name, x in outputs.items()}
    assert not judge(backwards, **arguments).passed
    assert lab.check_route(lambda *_, **__: backwards, **arguments, ordered=False).rows_judged == 16
    unpaired = backwards | {"routed_weights": outputs["routed_weights"]}
    assert "routed_weights" in judge(unpaired, "any", **arguments).problems[0]
    backwards["indices"][3, 0] = min(set(range(64)) - set(backwards["indices"][3]))
    assert "wrong in 1 of 16" in judge(backwards, "any", **arguments).problems[0]


def test_a_pass_names_what_its_values_hide():
    logits = np.array([[4, 3, 0, 0, -9, -9, -9, -9, -30]], np.float16)
    arguments = {"logits": logits, "bias": np.full(8, 1e-5, np.float32), "k": 2, "n_shared": 1}
    arguments |= {"n_groups": 2, "top_groups": 1}
    found = judge(reference.route(**arguments), **arguments)
    assert found.passed and found.blind_to == ["order", "bias", "groups", "shared-experts"]


def test_nothing_judged_is_no_pass():
    arguments = {"logits": np.full((2, 8), np.nan, np.float32), "bias": None, "k": 2}
    with pytest.raises(AssertionError, match="no row could be judged"):
        lab.check_route(reference.route(**arguments), **arguments)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 2, 30]),
    st.sampled_from([(8, 1, 1), (8, 2, 1), (64, 8, 7), (64, 4, 2), (256, 8, 4), (160, 1, 1)]),
    st.integers(1, 4),
    st.sampled_from([{"n_shared": 2}, {"scoring": "softmax"}, {"bias": False}, {}]),
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.booleans(),
)
def test_sharp_values_see_everything(tokens, experts, k, options, dtype, renormalize):
    experts, n_groups, top_groups = experts
    options = options | {"n_groups": n_groups, "top_groups": top_groups, "renormalize": renormalize}
    outputs, arguments = right(
        cases.router("x", tokens, experts, k, dtype=dtype, sharp=True, **options)
    )
    assert lab.check_route(outputs, **arguments).blind_to == []


@pytest.mark.parametrize(("saturated", "blind"), [(1, False), (4, True)])
def test_a_pass_says_where_any_experts_would_do(saturated, blind):
    logits = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)
    logits[:saturated] += 40  # every sigmoid is 1
    found = judge(reference.route(logits, None, 2), "sorted", logits=logits, bias=None, k=2)
    assert found.passed and f"only the weights of {saturated} of 4 rows" in found.notes[-1]
    assert ("any choice of experts" in found.blind_to) == blind


def test_a_pass_says_if_it_would_allow_ranking_in_16_bits():
    recipe = cases.router("x", 1, 16, 2, dtype="bfloat16")
    for each, hidden in ((recipe, ["scores"]), (recipe.sharpened(), [])):
        outputs, arguments = right(each)
        assert judge(outputs, **arguments).blind_to_16_bit == hidden


V2 = {"scoring": "softmax", "n_groups": 8, "top_groups": 2, "group_score": "max", "bias": False}
V4 = {"scoring": "sqrtsoftplus"}


@pytest.mark.parametrize("size", [2, 40, 400])
@pytest.mark.parametrize("options", [V2, V4 | {"n_shared": 1}, V4 | {"renormalize": False}])
def test_deepseeks_routers_pass_with_their_gradients(options, size):
    case = cases.router(
        "x", 64, 32, 4, dtype="float32", grad=True, logits=cases.Normal(size), **options
    )
    given = cases.arguments_of(case, case.inputs())
    keywords = {name: x for name, x in cases.keywords(case, given).items() if name[0] != "d"}
    results, pull_back = jax.vjp(
        lambda x: pallas_fa.route(**keywords | {"logits": x})[::2], given["logits"]
    )
    cotangents = given["drouted_weights"], given.get("dshared_weights", results[1])
    outputs = dict(
        zip(TENSORS, (*pallas_fa.route(**keywords), *pull_back(cotangents)), strict=True)
    )
    assert judge(jax.device_get(outputs), **given).problems == []


@pytest.mark.parametrize(
    ("options", "mistake", "cause"),
    [
        (V2, {"group_score": "top2"}, "group-score"),
        (V4, {"scoring": "sigmoid"}, "wrong-scoring"),
        ({}, V4, "wrong-scoring"),
    ],
)
def test_one_sharp_token_shows_another_models_routing(options, mistake, cause):
    case = cases.router("x", 1, 32, 4, sharp=True, **options)
    given = cases.keywords(case, case.inputs())
    outputs = dict(zip(TENSORS, jax.device_get(pallas_fa.route(**given | mistake)), strict=False))
    found = case.record.explain(outputs, OP.call(given, order="exact"))
    assert found.problems and cause in [x.name for x in (*found.causes, *found.alternatives)]
