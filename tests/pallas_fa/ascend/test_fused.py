"""torch_npu's signatures against the reference."""

import numpy as np
import pytest

import lab
from pallas_fa import ascend
from tests.pallas_fa.attention.cases import BF16, make_case

TEMPLATE = np.triu(np.ones((2048, 2048), bool), 1)
ROWS, KEYS = np.ogrid[:6, :10]
HIDDEN = np.random.default_rng(0).random((6, 10)) < 0.3
infer = ascend.npu_fused_infer_attention_score_v2


def check(case, out, lse=None, **meaning):
    outputs = {"out": out, "lse": None if lse is None else np.where(lse == np.inf, -np.inf, lse)}
    lab.check_attention(outputs, case.q, case.k, case.v, **case.keywords | {"scale": 1.0} | meaning)


def merged(x):
    return x.reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(
    ("keywords", "visible"),
    [
        ({"atten_mask": HIDDEN, "next_tockens": 2}, ~HIDDEN & (KEYS <= ROWS + 2)),
        ({"sparse_mode": 2}, KEYS <= ROWS),
        ({"sparse_mode": 4, "pre_tockens": 3, "next_tockens": -1}, abs(KEYS - ROWS - 2) <= 1),
        (
            {"sparse_mode": 6, "prefix": [7, 7], "atten_mask": np.zeros((3072, 2048), bool)},
            (KEYS <= ROWS + 4) | (KEYS < 7),
        ),
    ],
)
def test_fusion_sparse_modes(keywords, visible):
    case = make_case([6, 6], [10, 10])
    q, k, v = (merged(x).swapaxes(0, 1) for x in (case.q, case.k, case.v))
    out, most, total, *_ = ascend.npu_fusion_attention(
        q, k, v, 2, "SBH", **{"atten_mask": TEMPLATE} | keywords
    )
    assert most.shape == total.shape == (2, 2, 6, 8)
    lse = np.asarray(most + np.log(total))[..., 0]
    check(case, out.swapaxes(0, 1).reshape(case.q.shape), lse, mask=visible)


def test_fusion_ragged_with_a_dense_mask_and_both_statistic_layouts():
    case = make_case([6, 3], [10, 5], layout="TND")
    arguments = (case.q, case.k, case.v, 2, "TND")
    keywords = {"actual_seq_qlen": [6, 9, 0], "actual_seq_kvlen": [10, 15, 0]}
    keywords["atten_mask"] = KEYS > ROWS
    out, by_token, *_ = ascend.npu_fusion_attention(*arguments, softmax_layout="TND", **keywords)
    lse = np.asarray(by_token)[..., 0].T
    check(case, out, lse, causal=True, q_offset=0)
    by_head = ascend.npu_fusion_attention(*arguments, **keywords)[1]
    np.testing.assert_array_equal(by_head[..., 0].ravel(), [*lse[:, :6].flat, *lse[:, 6:].flat])


def test_modes_that_ascend_ignores_are_ignored_with_a_warning():
    case = make_case([1], [10])
    with pytest.warns(UserWarning, match="atten_mask is None"):
        out = ascend.npu_fusion_attention(case.q, case.k, case.v, 2, "BSND", sparse_mode=2)[0]
    check(case, out)
    with pytest.warns(UserWarning, match="the query has one token"):
        out, lse = infer(
            *map(merged, (case.q, case.k, case.v)),
            num_query_heads=2,
            num_key_value_heads=1,
            sparse_mode=4,
            pre_tokens=2,
            atten_mask=TEMPLATE,
        )
    assert lse.shape == (0,)
    check(case, out.reshape(case.q.shape))


def test_a_950_applies_one_tokens_window_unless_the_cache_is_quantised():
    q, k = np.zeros((1, 1, 1, 32), BF16), np.zeros((1, 10, 1, 32), np.int8)
    v = k + np.arange(10, dtype=np.int8)[:, None, None]
    given = {"input_layout": "BSND", "sparse_mode": 4, "pre_tokens": 2, "atten_mask": TEMPLATE}
    assert infer(q, k.astype(BF16), v.astype(BF16), **given, chip="950")[0][0, 0, 0, 0] == 8
    given |= dict.fromkeys(("dequant_scale_key", "dequant_scale_value"), np.ones(1, BF16))
    with pytest.warns(UserWarning, match="one token, and chip='950'"):
        assert infer(q, k, v, **given, chip="950")[0][0, 0, 0, 0] == 4.5
    with pytest.raises(ValueError, match="'910B', 'A3', '950'"):
        infer(q, k, v, **given, chip=950)


def test_infer_ragged_queries_on_a_paged_cache_with_sinks():
    case = make_case([5, 1], [3, 40], layout="TND", layout_kv="PA_ND")
    sinks = np.array([0.5, -1], BF16)
    out, lse = infer(
        case.q,
        merged(case.k),
        merged(case.v),
        input_layout="TND_NTD",
        actual_seq_qlen=[5, 6],
        actual_seq_kvlen=[3, 40],
        block_table=case.keywords["block_table"],
        block_size=16,
        learnable_sink=sinks,
        num_query_heads=2,
        num_key_value_heads=1,
        sparse_mode=3,
        atten_mask=TEMPLATE,
        return_softmax_lse=True,
    )
    check(case, out.swapaxes(0, 1), lse[..., 0].T, causal=True, sinks=sinks.astype(np.float32))


def test_infer_lengths_rope_and_a_mask_that_is_padded():
    case = make_case([6, 4], [10, 10], dims=(96, 64), layout="BNSD", layout_out="BSND")
    out, lse = infer(
        case.q[..., :64],
        case.k[..., :64],
        case.v,
        query_rope=case.q[..., 64:],
        key_rope=case.k[..., 64:],
        input_layout="BNSD_BSND",
        actual_seq_qlen=[6, 4],
        actual_seq_kvlen=[10],
        num_query_heads=2,
        num_key_value_heads=1,
        atten_mask=np.pad(HIDDEN, ((0, 10), (0, 6)))[None],
        return_softmax_lse=True,
    )
    assert np.isposinf(lse[1, :, 4:]).all()
    check(case, out, lse[..., 0], mask=~HIDDEN)


X = np.zeros((1, 8, 128), np.float16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dequant_offset_key": X}, "dequant_offset_key asks for quantisation"),
        ({"dequant_scale_key": X[0, 0]}, "dequant_scale_key was given, but key"),
        ({"key_quant_mode": 1}, "key_quant_mode=1 needs dequant_scale_key"),
        ({"pse_shift": np.zeros((3, 1, 8, 8), np.float16)}, "pse_shift has shape"),
        ({"sparse_mode": 3}, "needs a mask"),
        ({"sparse_mode": 3, "atten_mask": HIDDEN}, "template"),
        ({"sparse_mode": 4, "atten_mask": TEMPLATE, "pre_tokens": -1, "next_tokens": -1}, "empty"),
        ({"num_query_heads": 3}, "num_query_heads=3 does not fit query"),
        ({"actual_seq_kvlen": [9]}, r"actual_seq_kvlen\[0\]=9"),
        ({"input_layout": "TND", "num_query_heads": 8}, "actual_seq_qlen=None"),
    ],
)
def test_infer_refuses_by_name(keywords, message):
    with pytest.raises(ValueError, match=message):
        infer(X, X, X, **keywords)


def test_unscaled_caches_int4_and_misspellings_are_refused():
    with pytest.raises(ValueError, match="key has dtype int8; it needs dequant_scale_key"):
        infer(X, X.astype(np.int8), X)
    with pytest.raises(ascend.UnsupportedArgument, match="key has dtype int32"):
        infer(X, X.astype(np.int32), X)
    with pytest.raises(TypeError, match="num_heads"):
        infer(X, X, X, num_heads=1)


@pytest.mark.parametrize(
    ("norm_type", "group_select_mode", "renorm"), [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]
)
def test_gating_follows_the_documented_formula(norm_type, group_select_mode, renorm):
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=(9, 32)).astype(np.float16), rng.random(32).astype(np.float16)
    y, experts, norm_out = ascend.npu_moe_gating_top_k(
        x,
        5,
        bias=bias,
        k_group=2,
        group_count=4,
        group_select_mode=group_select_mode,
        norm_type=norm_type,
        renorm=renorm,
        out_flag=True,
        routed_scaling_factor=2.5,
        eps=0.25,
    )
    gates = np.exp(x.astype(float))
    gates /= 1 + gates if norm_type else gates.sum(1, keepdims=True)
    scores = (gates + bias).reshape(9, 4, 8)
    group_scores = np.sort(scores)[..., -1 - group_select_mode :].sum(-1)
    scores[group_scores < np.sort(group_scores)[:, -2:-1]] = -np.inf
    best = np.argsort(-scores.reshape(9, 32))[:, :5]
    chosen = np.take_along_axis(gates, best, 1)
    if norm_type or renorm:
        chosen /= chosen.sum(1, keepdims=True) + 0.25
    assert (y.dtype, experts.dtype) == (np.float16, np.int32)
    np.testing.assert_array_equal(experts, best)
    np.testing.assert_allclose(y, 2.5 * chosen, rtol=1e-3)
    np.testing.assert_allclose(norm_out, gates, rtol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"renorm": 2}, "renorm"), ({"tid2eid": X}, "tid2eid"), ({"group_count": 3}, "group_count=3")],
)
def test_gating_refuses_by_name(keywords, message):
    with pytest.raises(ValueError, match=message):
        ascend.npu_moe_gating_top_k(X[0], 2, **keywords)


def test_gating_softmax_marks_finished_rows_and_numbers_rows_by_choice():
    x = np.log(np.float32([[[1, 4, 3], [5, 2, 1]]]))
    y, experts, rows = ascend.npu_moe_gating_top_k_softmax(x, np.array([[False, True]]), 2)
    np.testing.assert_allclose(y, np.float32([[[4, 3], [5, 2]]]) / 8, rtol=1e-6)
    assert experts.tolist() == [[[1, 2], [3, 3]]] and rows.tolist() == [[[0, 2], [1, 3]]]
    with pytest.raises(ValueError, match=r"finished is bool\[2\]"):
        ascend.npu_moe_gating_top_k_softmax(x, np.zeros(2, bool), 2)
