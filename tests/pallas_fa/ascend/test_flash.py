"""The Ascend 950's signatures against the reference."""

import inspect

import jax
import numpy as np
import pytest

import lab
from pallas_fa import ascend
from pallas_fa.ascend import flash
from tests.pallas_fa.attention.cases import make_case

TEMPLATE = np.triu(np.ones((2048, 2048), np.int8), 1)
LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")


def ascend_keywords(case):
    keywords = dict(case.keywords)
    keywords["layout_q"] = keywords.pop("layout")
    return keywords


def metadata_for(case, heads=(2, 1), **settings):
    keywords = ascend_keywords(case)
    stated = {k: v for k, v in keywords.items() if k in LENGTHS or k.startswith("layout")}
    return ascend.flash_attn_metadata(*heads, 64, **stated, **settings)


def check(result, case, **meaning):
    out, lse = map(np.asarray, result)
    assert not np.isneginf(lse).any()
    outputs = {"out": out, "lse": np.where(lse == np.inf, -np.inf, lse)}
    lab.check_attention(outputs, case.q, case.k, case.v, **case.keywords, **meaning)


@pytest.mark.parametrize(
    ("layouts", "settings", "meaning"),
    [
        (("BNSD", "BNSD"), {"mask_mode": 1}, {"causal": True}),
        (("BSND", "BSND"), {"mask_mode": 2}, {"window": (0, None)}),
        (("TND", "TND"), {"mask_mode": 3}, {"causal": True}),
        (("TND", "PA_NZ"), {"mask_mode": 4, "win_left": 5}, {"window": (5, None)}),
    ],
)
def test_mask_modes_in_each_kind_of_layout(layouts, settings, meaning):
    case = make_case([9, 20], [30, 7], layout=layouts[0], layout_kv=layouts[1], slack=2)
    result = ascend.flash_attn(
        case.q,
        case.k,
        case.v,
        metadata=metadata_for(case, **settings),
        attn_mask=TEMPLATE if settings["mask_mode"] > 2 else None,
        softmax_scale=0,
        return_softmax_lse=True,
        **settings,
        **ascend_keywords(case),
    )
    check(result, case, **meaning)


def test_defaults_are_scale_one_and_an_empty_lse():
    case = make_case([8], [8])
    out, lse = ascend.flash_attn(case.q, case.k, case.v)
    assert lse.shape == (0,)
    lab.check_attention({"out": out}, case.q, case.k, case.v, scale=1.0)
    assert list(inspect.signature(ascend.flash_attn).parameters)[8:12] == [
        *("sinks", "attn_mask", "metadata", "softmax_scale")
    ]


def test_a_dense_mask_hides_where_it_is_one_and_joins_a_prefix():
    case = make_case([8, 8], [12, 12], with_sinks=True)
    hidden = np.random.default_rng(0).integers(0, 2, (2, 8, 12)).astype(np.int8)
    keywords = ascend_keywords(case) | {"mask_mode": 3, "prefix": 9, "return_softmax_lse": True}
    result = ascend.flash_attn(case.q, case.k, case.v, attn_mask=hidden, **keywords)
    check(result, case, scale=1.0, causal=True, prefix=9, mask=hidden[:, None] == 0)


def test_metadata_passes_through_jit_and_gradients_are_right():
    case = make_case([9, 20], [30, 7], layout="TND", with_sinks=True, grad=True)
    keywords = ascend_keywords(case)

    @jax.jit
    def gradients(metadata):
        return ascend.flash_attn_grad(
            case.q, case.k, case.v, case.dout, None, None, metadata=metadata, **keywords
        )

    outputs = dict(zip(("dq", "dk", "dv", "dsinks"), gradients(metadata_for(case)), strict=True))
    outputs["out"] = lab.reference.attention(case.q, case.k, case.v, **case.keywords)["out"]
    lab.check_attention(outputs, case.q, case.k, case.v, dout=case.dout, **case.keywords)


def test_layers_share_one_plan(monkeypatch):
    case, plans = make_case([8], [8]), []
    monkeypatch.setattr(flash, "flash_attention", lambda *_, plan, **__: plans.append(plan))
    metadata = metadata_for(case)
    for _ in range(2):
        ascend.flash_attn(case.q, case.k, case.v, metadata=metadata, backend="gpu")
    assert plans[0] is plans[1]
    assert sum(len(items) for items in plans[0].work_tiles_by_sm()) > 0


def test_lengths_changed_in_place_do_not_match_old_metadata():
    case = make_case([8, 4], [8, 3])
    metadata = metadata_for(case)
    case.keywords["seqused_kv"][1] += 1
    with pytest.raises(ValueError, match=r"made for seqused_kv=\[8 3\]"):
        ascend.flash_attn(case.q, case.k, case.v, metadata=metadata, **ascend_keywords(case))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask_mode": 5}, "mask_mode=5 must be one of 0, 1, 2, 3, 4"),
        ({"mask_mode": 3, "win_left": 4}, "a window needs mask_mode=4"),
        ({"mask_mode": 4, "win_right": -2}, "win_right=-2"),
        ({"prefix": 2}, "needs mask_mode=3"),
        ({"dropout_p": 1.5, "seed": 1}, "dropout_p=1.5"),
        ({"attn_mask": TEMPLATE}, r"attn_mask has shape \(2048, 2048\)"),
        ({"attn_mask": np.zeros((8, 8), np.float32)}, "attn_mask has dtype float32"),
        ({"layout_q": "SBH"}, "layout_q='SBH'"),
        ({"softmax_scale": float("nan")}, "softmax_scale=nan"),
        ({"metadata": np.zeros(4096, np.int32)}, "must come from"),
        ({"metadata": ascend.flash_attn_metadata(4, 1, 64)}, "made for num_heads_q=4"),
        ({"metadata": ascend.flash_attn_metadata(2, 1, 64, mask_mode=3)}, "made for mask_mode=3"),
    ],
)
def test_errors_use_ascends_names(keywords, message):
    case = make_case([8], [8])
    with pytest.raises(ValueError, match=message):
        ascend.flash_attn(case.q, case.k, case.v, **keywords)
