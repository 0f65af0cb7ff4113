"""The reference against results known in closed form, and against itself in other forms."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import cases, reference
from lab.ops.attention.reference import head
from lab.ops.attention.reference.layouts import Sequences


def counting(q_len, kv_len, **keywords):
    """With q = k = 0 the visible keys weigh the same, and v[j] = j makes the output their mean."""
    q, k = np.zeros((1, q_len, 1, 16), np.float16), np.zeros((1, kv_len, 1, 16), np.float16)
    result = reference.attention(q, k, k + np.arange(kv_len)[:, None, None], **keywords)
    return result["out"][0, :, 0, 0].tolist(), np.exp(result["lse"][0, 0]).tolist()


@pytest.mark.parametrize(
    ("lengths", "keywords", "means", "counts"),
    [
        ((2, 16), {"causal": True}, [7, 7.5], [15, 16]),
        ((2, 16), {"causal": True, "q_offset": 0}, [0, 0.5], [1, 2]),
        ((4, 2), {"causal": True}, [0, 0, 0, 0.5], [0, 0, 1, 2]),
        ((3, 8), {"window": (2, 1)}, [4.5, 5.5, 6], [4, 4, 3]),
        ((3, 8), {"window": (2, 1), "causal": True}, [4, 5, 6], [3, 3, 3]),
        ((3, 3), {"causal": True, "prefix": 2}, [0.5, 0.5, 1], [2, 2, 3]),
        ((2, 8), {"causal": True, "seqused_q": [1], "seqused_kv": [3]}, [1, 0], [3, 0]),
        ((2, 3), {"mask": [[True, False, True], [False] * 3]}, [1, 0], [2, 0]),
        ((3, 2), {"causal": True, "sinks": [math.log(2)]}, [0, 0, 0.25], [2, 3, 4]),
    ],
)
def test_masks_lengths_and_sinks(lengths, keywords, means, counts):
    assert counting(*lengths, **keywords) == (pytest.approx(means), pytest.approx(counts))


def test_scores_beyond_float16_do_not_overflow():
    q, k = np.full((1, 1, 1, 64), 128, np.float16), np.full((1, 4, 1, 64), 128, np.float16)
    result = reference.attention(q, k, k * 0 + np.arange(4)[:, None, None])
    assert result["out"].max() == 1.5 and result["lse"].item() == pytest.approx(131073.386)


def test_a_query_head_reads_the_key_head_of_its_group():
    q, k = np.zeros((1, 1, 6, 16), np.float16), np.zeros((1, 5, 2, 16), np.float16)
    out = reference.attention(q, k, k + np.arange(2)[:, None])["out"]
    assert out[0, 0, :, 0].tolist() == pytest.approx([0, 0, 0, 1, 1, 1])


PAGE_FORMS = {
    "PA_BBND": lambda x: x,
    "PA_BNBD": lambda x: x.transpose(0, 2, 1, 3),
    "PA_NZ": lambda x: x.reshape(4, 16, 2, 3, 16).transpose(0, 2, 3, 1, 4),
    "PA_NZ_TOKENS": lambda x: x.reshape(4, 1, 16, 2, 48).transpose(0, 3, 1, 4, 2),
}


@pytest.mark.parametrize("layout", PAGE_FORMS)
def test_pages_are_read_through_the_table_and_the_rest_is_never_touched(layout):
    q, k, v = cases.attention("x", 1, 4, 2, 3, 19, 48).inputs().values()

    def paged(x):
        cache = np.full((4, 16, 2, 48), np.nan, np.float16)
        cache[2], cache[0, :3] = x[0, :16], x[0, 16:]
        return PAGE_FORMS[layout](cache)

    table = {"block_table": [[2, 0, -7]], "seqused_kv": [19], "layout_kv": layout}
    got = reference.attention(q, paged(k), paged(v), causal=True, **table)
    np.testing.assert_array_equal(got["out"], reference.attention(q, k, v, causal=True)["out"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 30)), min_size=1, max_size=3),
    st.sampled_from(["BSND", "BNSD", "TND"]),
    st.fixed_dictionaries({"causal": st.booleans(), "window": st.sampled_from([None, (4, 2)])}),
)
def test_a_batch_in_blocks_equals_its_sequences_alone(lengths, layout, masks):
    q_len, kv_len = zip(*lengths, (1, 1), strict=True)
    recipe = cases.attention("x", None, 2, 1, q_len, kv_len, 16, layout=layout, grad=True)
    inputs = recipe.inputs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "BLOCK_ROWS", 7)
        whole = reference.attention(**inputs, layout=layout, **masks)

    def alone(arrays, name, b):
        each = np.array(kv_len if name[-1] in "kv" else q_len)
        rows = Sequences(layout, each, each, np.cumsum(each) - each).head(
            arrays[name], b, slice(None)
        )
        return rows[None]

    for b in range(len(q_len)):
        parts = {name: alone(inputs, name, b) for name in ("q", "k", "v", "dout")}
        single = reference.attention(**parts, **masks)
        for name in ("out", "dq", "dk", "dv"):
            np.testing.assert_allclose(alone(whole, name, b), single[name], atol=1e-12)


def test_sampled_rows_are_exact_and_include_both_ends():
    inputs = cases.attention("x", 1, 2, 2, 50, 50, 16).inputs()
    full, part = (reference.attention(**inputs, causal=True, sample_rows=n) for n in (None, 6))
    computed = np.isfinite(part["allowance.out"])
    assert computed.sum() == 12 and computed[0, [0, -1]].all() and "sampled" not in full
    np.testing.assert_allclose(part["out"][computed], full["out"][computed], atol=1e-14)


def logit(gate):
    return np.log(np.asarray(gate) / (1 - np.asarray(gate)))


def test_the_bias_chooses_and_the_gates_weigh():
    logits, bias = logit([[0.2, 0.6, 0.5, 0.1, 0.2]]), [0.9, 0, 0, 0]
    result = reference.route(logits, bias, 2, n_shared=1, route_scale=1.5, global_scale=2.0)
    assert result["indices"].tolist() == [[0, 1]]
    np.testing.assert_allclose(result["routed_weights"], [[0.6, 1.8]])
    np.testing.assert_allclose(result["shared_weights"], [[0.6]])
    raw = reference.route(np.log([[1.0, 3, 4, 2]]), None, 2, scoring="softmax", renormalize=False)
    np.testing.assert_allclose(raw["routed_weights"], [[0.4, 0.3]])


def test_a_group_scores_the_sum_of_its_best_two():
    logits = logit([[0.9, 0.1, 0.1, 0.6, 0.5, 0.01, 0.5, 0.5, 0.5]])
    assert reference.route(logits, None, 2, n_groups=3)["indices"].tolist() == [[3, 4]]


def test_ties_infinities_and_underflow():
    logits = np.array([[0] * 8, [-np.inf] * 7 + [1], [-100] * 8, [np.nan] * 8], ml_dtypes.bfloat16)
    result = reference.route(logits, None, 4)
    assert result["indices"][:3].tolist() == [[0, 1, 2, 3], [7, 0, 1, 2], [0, 1, 2, 3]]
    assert len(set(result["indices"][3])) == 4
    np.testing.assert_allclose(result["routed_weights"][:3], [[0.25] * 4, [1, 0, 0, 0], [0.25] * 4])


@pytest.mark.parametrize(
    "keywords", [{"n_shared": 2}, {"scoring": "softmax"}, {"renormalize": False, "route_scale": 3}]
)
def test_the_routers_gradient_is_its_finite_difference(keywords):
    random = np.random.default_rng(0)
    logits, direction, cotangent = *random.normal(size=(2, 5, 12)), random.normal(size=(5, 3))
    gradient = reference.route(logits, None, 3, drouted_weights=cotangent, **keywords)["dlogits"]
    above, below = (
        reference.route(logits + step * direction, None, 3, **keywords)["routed_weights"]
        for step in (1e-6, -1e-6)
    )
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(above - below, cotangent) / 2e-6)
