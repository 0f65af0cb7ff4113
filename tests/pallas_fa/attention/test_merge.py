import jax
import numpy as np
import pytest

from pallas_fa import flash_attention, merge_attention
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import judge


def test_merged_parts_equal_the_whole_with_gradients():
    case = make_case([30], [24], dtype=np.float32, causal=True, with_sinks=True, grad=True)

    def in_parts(q, k, v, sinks):
        keywords = {"causal": True, "return_lse": True, "backend": "xla"}
        early = flash_attention(q, k[:, :10], v[:, :10], q_offset=-6, sinks=sinks, **keywords)
        late = flash_attention(q, k[:, 10:], v[:, 10:], **keywords)
        return merge_attention(*zip(early, late, strict=True))

    results, pull_back = jax.vjp(in_parts, case.q, case.k, case.v, case.keywords["sinks"])
    results += pull_back((case.dout, case.dlse))
    judge(dict(zip(("out", "lse", "dq", "dk", "dv", "dsinks"), results, strict=True)), case)


@pytest.mark.parametrize(
    ("layout", "shape", "rows"),
    [
        ("bsnd", (1, 3, 1, 4), (1, 1, 3)),
        ("BNSD", (1, 1, 3, 4), (1, 1, 3)),
        ("TND", (3, 1, 4), (1, 3)),
    ],
)
def test_empty_parts_add_nothing_whatever_they_hold(layout, shape, rows):
    outs = np.repeat(np.float32([[np.nan, 2, 2], [np.nan, np.nan, 6]]), 4).reshape(2, *shape)
    lses = np.float32([[-np.inf, 900, 900], [-np.inf, -np.inf, 900]]).reshape(2, *rows)
    (out, lse), pull_back = jax.vjp(lambda *x: merge_attention(*x, layout=layout), outs, lses)
    np.testing.assert_array_equal(out.reshape(3, 4)[:, 0], [0, 2, 4])
    np.testing.assert_allclose(lse.ravel(), [-np.inf, 900, 900 + np.log(2)], rtol=1e-7)
    dout, dlse = np.ones(shape, np.float32), np.ones(rows, np.float32)
    dout.reshape(3, 4)[0] = dlse.ravel()[0] = np.nan
    douts, dlses = pull_back((dout, dlse))
    np.testing.assert_array_equal(douts.reshape(2, 3, 4)[..., 0], [[0, 1, 0.5], [0, 0, 0.5]])
    np.testing.assert_array_equal(dlses.reshape(2, 3), [[0, 1, -3.5], [0, 0, 4.5]])


OUT, LSE = np.zeros((1, 3, 2, 4), np.float16), np.zeros((1, 2, 3), np.float32)


def test_an_empty_row_may_be_marked_as_ascend_marks_it():
    out, lse = merge_attention([OUT + 1, OUT + np.nan], [LSE + 2, LSE + np.inf])
    assert (out == 1).all() and (lse == 2).all()


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "message"),
    [
        ([], [], "BSND", "outs has 0 parts"),
        (None, [LSE], "BSND", "outs=None must be a sequence of arrays"),
        ([(OUT, LSE)], [LSE], "BSND", r"outs\[0\] is a tuple; it must be an array"),
        ([OUT, OUT], [LSE], "BSND", "lses has 1"),
        ([OUT], [LSE], "PA_ND", "layout='PA_ND' must be one of BSND, BNSD, TND"),
        ([OUT], [LSE], "TND", r"outs\[0\] is float16\[1, 3, 2, 4\]"),
        ([OUT], [LSE], "BNSD", r"lses\[0\] has shape \(1, 2, 3\).*\(1, 3, 2\)"),
        ([OUT, OUT[:, :2]], [LSE, LSE], "BSND", r"outs\[1\].*like outs\[0\]"),
    ],
)
def test_bad_parts_are_refused(outs, lses, layout, message):
    with pytest.raises(ValueError, match=message):
        merge_attention(outs, lses, layout=layout)
