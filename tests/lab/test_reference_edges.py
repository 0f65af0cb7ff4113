"""Drafts that sit at their depth, and rows that a finite bias masks wholly."""

import jax
import ml_dtypes
import numpy as np
import pytest

import lab
from experiments.faults import honest_kernels
from lab import cases, reference
from lab.explain import explain_outputs

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("keywords", "wanted"), [({"window": (7, 0)}, 18.625), ({"alibi_slopes": [0.25]}, 19.568)]
)
def test_every_child_of_a_root_sits_at_the_same_position(keywords, wanted):
    tree = np.eye(6, dtype=bool) | (np.arange(6) == 0)
    q, k = np.zeros((1, 6, 1, 16), BF16), np.zeros((1, 26, 1, 16), BF16)
    v = k + np.array([*range(21), *[30] * 5])[:, None, None]
    out = reference.attention(q, k, v, tree_mask=tree, **keywords)["out"]
    assert out[0, 1:, 0, 0] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_a_draft_gives_what_decoding_its_path_alone_gives(seed):
    rng = np.random.default_rng(seed)
    drafts, cached = rng.integers(1, 10, 2), rng.integers(0, 12, 2)
    options = {"causal": bool(seed % 2), "alibi_slopes": rng.random(4) if seed % 3 else None}
    options["window"] = (int(rng.integers(6)), [0, 2, None][seed % 3]) if seed % 4 else None
    q, k, v = rng.normal(size=(2, 10, 4, 8)), *rng.normal(size=(2, 2, 22, 2, 8))
    trees, paths = np.ones((2, 11, 11), bool), {}
    for b in range(2):
        order = rng.permutation(drafts[b]).tolist()  # parents need not come first
        for n, draft in enumerate(order):
            parent = rng.integers(-1, n)
            paths[b, draft] = [*(paths[b, order[parent]] if parent >= 0 else []), draft]
            trees[b, draft, : drafts[b]] = np.isin(range(drafts[b]), paths[b, draft])
    lengths = {"seqused_q": drafts, "seqused_kv": cached + drafts}
    whole = reference.attention(q, k, v, tree_mask=trees, **lengths, **options)
    for (b, draft), path in paths.items():
        keys = [*range(cached[b]), *(cached[b] + path)]
        alone = reference.attention(q[[b]][:, [draft]], k[[b]][:, keys], v[[b]][:, keys], **options)
        np.testing.assert_allclose(whole["out"][b, draft], alone["out"][0, 0], atol=1e-12)
        np.testing.assert_allclose(whole["lse"][b, :, draft], alone["lse"][0, :, 0], atol=1e-12)


@pytest.mark.parametrize("option", [{"window": (5, 0)}, {"alibi_slopes": True}], ids=str)
def test_drafts_that_sit_at_their_index_are_named_or_declared(option):
    recipe = cases.attention("x", 1, 2, 1, 8, 28, 32, tree_mask=True, **option)
    inputs = recipe.inputs()
    given = cases.arguments_of(recipe, inputs) | {"return_lse": False}
    dense = np.pad(given["tree_mask"], ((0, 0), (0, 0), (20, 0)), constant_values=True)
    by_index = reference.attention(**given | {"tree_mask": None, "mask": dense[:, None]})
    found = explain_outputs(recipe, inputs, {"out": by_index["out"].astype(np.float16)})
    assert (found.result, found.causes[0].name) == ("explained", "tree-positions")
    assert lab.check_attention(reference.attention(**given)["out"], **given).blind_to == []
    given["v"] = np.ones_like(given["v"])
    assert "tree-mask" in lab.check_attention(np.ones_like(given["q"]), **given).blind_to


def left_padded(fill, dtype, spread=1.0):
    values = cases.Normal(spread)
    inputs = cases.attention(
        "x", 1, 2, 2, 64, 64, 64, dtype=dtype, values=values, grad=True
    ).inputs()
    query, key = np.ogrid[:64, :64]
    return inputs | {
        "bias": np.where((key <= query) & (key >= 8), 0, fill).astype("f4")[None, None]
    }


def from_jax(q, k, v, bias, dout):
    out, pull_back = jax.vjp(jax.nn.dot_product_attention, q, k, v, bias)
    return dict(zip(("out", "dq", "dk", "dv", "dbias"), (out, *pull_back(dout)), strict=True))


def from_a_float32_lse(q, k, v, bias, dout):
    """The gradients of a flash backward pass that rebuilds P as exp(scores - lse)."""
    q32, k32, v32, dout = (x.astype("f4").swapaxes(1, 2) for x in (q, k, v, dout))
    scores = q32 @ k32.mT / 8 + bias
    top = scores.max(-1, keepdims=True)
    row_sum = np.exp(scores - top).sum(-1, keepdims=True)
    out, p = np.exp(scores - top) / row_sum @ v32, np.exp(scores - (top + np.log(row_sum)))
    ds = p * (dout @ v32.mT - (dout * out).sum(-1, keepdims=True)) / 8
    results = {"out": out, "dq": ds @ k32, "dk": ds.mT @ q32, "dv": p.mT @ dout}
    return {name: x.swapaxes(1, 2).astype(q.dtype) for name, x in results.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("fill", [-1e9, -1e30, ml_dtypes.finfo(BF16).min, np.finfo("f4").min])
def test_rows_under_a_huge_bias_are_judged_and_so_are_their_gradients(fill, dtype):
    inputs = left_padded(fill, dtype)
    right = from_jax(**inputs)
    verdict = lab.check_attention(right, **inputs)
    assert (verdict.rows_judged, verdict.notes) == (verdict.rows, [])
    wrong = from_a_float32_lse(**inputs)
    for name in ("dq", "dk", "dv"):
        with pytest.raises(AssertionError, match=f"{name} is wrong"):
            lab.check_attention(right | {name: wrong[name]}, **inputs)
    for name in ("out", "dq"):
        with pytest.raises(AssertionError, match=f"{name} is wrong in 16 of"):
            lab.check_attention(right | {name: right[name].at[:, :8].multiply(1.2)}, **inputs)


def test_a_backward_pass_that_loses_the_row_sum_is_named():
    inputs = left_padded(-1e9, "bfloat16")
    recipe = cases.from_tensors("x", "attention", inputs, {})
    found = explain_outputs(recipe, inputs, from_a_float32_lse(**inputs))
    assert [cause.name for cause in found.causes] == ["backward-lse-rounded"]


@pytest.mark.parametrize("spread", [1, 3, 8])
@pytest.mark.parametrize("fill", [-65504, -1e6, -1e7, -1e8, -1e9, -1e10])
def test_a_bias_that_only_coarsens_the_scores_accuses_no_honest_kernel(fill, spread):
    inputs = left_padded(fill, "float16", spread)
    verdict = lab.check_attention(from_jax(**inputs), **inputs)
    assert (fill, spread) != (-1e7, 1) or verdict.rows_judged == verdict.rows - 16
    del inputs["dout"]
    for name in ("tiles of 128", "base-2 exp, backwards"):
        assert lab.check_attention(honest_kernels.KERNELS[name], **inputs).passed
