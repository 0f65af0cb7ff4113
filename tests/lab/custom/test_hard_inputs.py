"""Kinds of op and of fault that a rule of one tolerance for every element gets wrong."""

import math
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy import cos, sin
from scipy import special

import lab

BF16, FP16, FP32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
pytestmark = pytest.mark.filterwarnings("ignore::lab.BlindPassWarning")


def normal(*shape, dtype=FP32, mean=0.0, std=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(mean, std, shape).astype(dtype)


def outcome(outputs, reference, *inputs, **named):
    try:
        return "blind" if lab.check_op(outputs, reference, *inputs, **named).blind_to else "pass"
    except AssertionError:
        return "mismatch"


def blind_to(reference, *inputs, **constants):
    exact = reference(*(x.astype(FP32) if x.itemsize == 2 else x for x in inputs), **constants)
    return lab.check_op(exact.astype(inputs[0].dtype), reference, *inputs, **constants).blind_to


def truncated(x, dtype):
    near = x.astype(dtype)
    return (near.view(f"u{near.itemsize}") - (abs(near.astype(FP32)) > abs(x))).view(dtype)


def sgd(p, g):
    return p - 1e-3 * g


def test_each_input_has_its_own_dtypes_rounding():
    p, g = normal(8, 256, mean=1, std=0.01), normal(8, 256, dtype=BF16, seed=1)
    right = sgd(p, g.astype(FP32))
    assert outcome(right, sgd, p, g) == "pass"
    assert outcome(p - (BF16.type(1e-3) * g).astype(FP32), sgd, p, g) == "pass"
    for wrong in (p, 2 * p - right, p + 0.9 * (right - p), right.astype(BF16).astype(FP32)):
        assert outcome(wrong, sgd, p, g) == "mismatch"
    assert outcome(right.astype(BF16), sgd, p, 300 * g) != "pass"
    assert "returning p as out" in blind_to(sgd, p.astype(BF16), g)


def test_an_index_must_point_at_a_best_value():
    def argmax(x):
        return x.argmax(-1)

    def computed(x, bias):
        return (2 * x + bias).argmax(-1)

    x = normal(1, 4096, dtype=BF16)
    x[0, [100, 4000]] = 9
    for reference, *inputs in ((argmax, x), (computed, x, np.ones(4096, FP32))):
        answers = (100, 4000, 101, 2000, -1, 4096)
        passed = [
            at for at in answers if outcome([np.array([at])], reference, *inputs) != "mismatch"
        ]
        assert passed == [100, 4000]
    assert outcome(np.array([101]), argmax, x, atol=5) == "mismatch"


@pytest.mark.parametrize("scored", [lambda x: x, lambda x: x + np.linspace(0, 0.5, 256)])
def test_top_8_may_reorder_ties_and_nothing_else(scored):
    def top_8(x):
        return np.argsort(-scored(x), kind="stable")[:, :8]

    x = normal(32, 256, dtype=BF16)
    ranked = np.argsort(scored(x.astype(FP32)).astype(BF16).astype(FP32), kind="stable")[:, ::-1]
    assert outcome(ranked[:, :8], top_8, x) != "mismatch"
    for places in ([*range(7), 255], [*range(7), 6], range(1, 9), range(7, -1, -1)):
        assert outcome(ranked[:, places], top_8, x) == "mismatch"


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.int32)], ids=str)
def test_a_sort_may_order_ties_as_it_likes(dtype, axis):
    def argsort(x):
        return np.argsort(x, axis, kind="stable")

    x = normal(40, 600, std=3).astype(dtype)
    other_ties = np.flip(np.argsort(-x.astype(FP32), axis, kind="stable"), axis)
    assert outcome(other_ties, argsort, x) == "pass"
    assert outcome(np.roll(other_ties, 1, axis), argsort, x) == "mismatch"


def test_a_tie_with_a_masked_value_is_no_tie():
    x, keep = np.float32([[3, 1, 3, 2]]), np.array([[True, True, False, True]])
    masked = lambda x, keep: np.where(keep, x, -np.inf).argmax(-1)  # noqa: E731
    assert outcome(np.array([2]), masked, x, keep) == "mismatch"


@pytest.mark.parametrize("size", [16, 4096])
@pytest.mark.parametrize(("wide", "narrow"), [(FP32, BF16), (FP32, E4M3), (BF16, E4M3)], ids=str)
def test_a_cast_must_round_to_nearest(wide, narrow, size):
    def cast(x):
        return x.astype(narrow)

    x = normal(size, dtype=wide)
    assert outcome(cast(x), cast, x) == "pass"
    assert outcome(x.astype(E5M2), cast, x) == "mismatch"
    if size > 16 or wide == FP32:
        assert outcome(truncated(x.astype(FP32), narrow), cast, x) == "mismatch"
        assert outcome(x.astype(E5M2).astype(FP32), cast, x) == "mismatch"
    assert outcome(x, cast, x) == "blind"


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_errors_within_an_ulp_may_not_all_lean_one_way(dtype, rows):
    def norm(x, w):
        return x / np.sqrt((x * x).mean(-1, keepdims=True)) * w

    x, w = normal(rows, 1024, dtype=dtype), normal(1024, dtype=dtype, mean=1, std=0.2)
    exact = norm(x.astype(FP32), w.astype(FP32))
    assert outcome(exact.astype(dtype), norm, x, w) == "pass"
    with pytest.raises(AssertionError, match="errors lean towards zero"):
        lab.check_op(truncated(exact, dtype), norm, x, w)
    # One rounded factor tilts a whole row, but cannot tilt all rows alike.
    tilted = (exact * (1 + float(ml_dtypes.finfo(dtype).eps) / 2)).astype(dtype)
    assert outcome(tilted, norm, x, w) == ("blind" if rows == 1 else "mismatch")


def test_a_long_sum_shows_a_fault_or_says_that_it_cannot():
    def losses(logits, labels, stop=None):
        return special.logsumexp(logits[:, :stop], -1) - logits[np.arange(len(labels)), labels]

    def mean_loss(logits, labels):
        return losses(logits, labels).mean()

    logits, labels = normal(2, 50257, dtype=BF16), np.array([5, 40000])
    short = losses(logits.astype(FP32), labels, -1105)
    assert "logits cut short along axis 1" in lab.check_op(short, losses, logits, labels).blind_to
    assert outcome(short, losses, logits, labels, precision="float32") == "mismatch"
    logits, labels = normal(512, 64, dtype=BF16), np.arange(512) % 64
    late = mean_loss(logits.astype(FP32), np.roll(labels, 1))
    assert "labels shifted along axis 0" in lab.check_op(late, mean_loss, logits, labels).blind_to


def test_a_long_row_whose_sum_stops_short_is_no_clean_pass():
    def log_softmax(x, stop=None):
        return x - special.logsumexp(x[:, :stop], -1, keepdims=True)

    def rms_norm(x, stop=None):
        return x / np.sqrt((x * x)[:, :stop].sum(-1, keepdims=True) / x.shape[1])

    for op in (log_softmax, rms_norm):
        x = normal(2, 20000, dtype=BF16, std=2)
        assert outcome(op(x.astype(FP32), -200).astype(BF16), op, x) != "pass"
        assert outcome(op(x.astype(FP32), -200), op, x, precision="float32") == "mismatch"
        assert outcome(op(x[:, :512].astype(FP32)).astype(BF16), op, x[:, :512]) == "pass"
    x = normal(4, 4096, dtype=BF16, std=3)
    assert outcome(rms_norm(x.astype(FP32)).astype(BF16), rms_norm, x) == "pass"
    assert outcome(rms_norm(x.astype(FP32), -128).astype(BF16), rms_norm, x) == "mismatch"


@pytest.mark.parametrize("dtype", [FP32, np.uint8])
def test_whole_numbers_get_float32s_rounding(dtype):
    def layer_norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def normalise(x):
        return (x / 255 - 0.485) / 0.229

    x = np.random.default_rng(0).integers(0, 256, (64, 700)).astype(dtype)
    for reference in (layer_norm, normalise):
        right = reference(x.astype(FP32))
        assert outcome(right, reference, x) == "pass"
        assert outcome(right * 1.0001, reference, x) == "mismatch"


def test_the_edge_of_a_length_stays_sharp():
    def masked(x, lengths):
        return x * (np.arange(64) < lengths[:, None])

    x = normal(4, 64)
    for lengths in (np.array([3, 9, 40, 63]), np.float32([3, 9, 40, 63])):
        assert outcome(masked(x, lengths + 1), masked, x, lengths) == "mismatch"


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    "turn",
    [
        lambda x: cos(x) + 1j * sin(x),
        lambda x: np.cos(x) + 1j * np.sin(x),
        lambda x: np.exp(1j * x),
        lambda x: np.e ** (1j * x),
        lambda x: special.cosdg(np.degrees(x)) + 1j * special.sindg(np.degrees(x)),
        lambda x: np.array([[complex(math.cos(y), math.sin(y)) for y in row] for row in x]),
    ],
)
def test_how_a_reference_spells_its_angles_changes_nothing(turn, rows):
    def rope(x, positions, dtype=np.float64):
        assert np.cos is cos
        speeds = dtype(1e4) ** -np.linspace(0, 1, 16, endpoint=False, dtype=dtype)
        turned = (x[:, :16] + 1j * x[:, 16:]) * turn(positions.astype(dtype)[:, None] * speeds)
        return np.concatenate([turned.real, turned.imag], -1)

    x, positions = normal(rows, 32), 4000 + np.arange(rows)
    right, late = (rope(x, at, np.float32).astype(FP32) for at in (positions, positions + 1))
    for case in ((rope, x, positions), (lambda x: rope(x, positions), x)):
        assert (outcome(right, *case), outcome(late, *case)) == ("pass", "mismatch")
    assert sys.monitoring.get_tool(4) is None


def test_a_table_of_angles_may_be_made_before_the_reference_runs():
    def table(dtype):
        angles = np.arange(4096, dtype=dtype)[:, None] * (0.7 ** np.arange(16)).astype(dtype)
        return np.hstack([sin(angles), cos(angles)])

    exact, x, at = table(np.float64), normal(3, 32), np.array([7, 4000, 90])
    assert outcome(x + table(FP32)[at], lambda x, at: x + exact[at], x, at) == "pass"
    assert outcome(x + table(FP16)[at], lambda x, at: x + exact[at], x, at) == "mismatch"


def test_data_of_one_to_three_whole_values_gets_float32s_rounding():
    x, w = (np.random.default_rng(0).integers(-1, 2, s).astype(FP32) for s in ((32, 700), (700, 8)))
    assert outcome((x / 3) @ (w / 7), lambda x, w: (x / 3) @ (w / 7), x, w) == "pass"
    grey = np.full((4, 64), 124, FP32)
    assert outcome(grey / 255 - 0.485, lambda x: x / 255 - 0.485, grey) != "mismatch"


def test_ties_may_come_in_any_order_in_a_reshaped_result():
    x = np.rint(normal(16, 256, std=3))
    other_ties = np.argsort(x, kind="stable")[:, :-9:-1].ravel()
    flat = lambda x: np.argsort(-x, kind="stable")[:, :8].ravel()  # noqa: E731
    assert [outcome(y, flat, x) for y in (other_ties, other_ties[::-1])] == ["pass", "mismatch"]


def test_a_run_that_is_exact_enough_has_lost_no_term():
    x, lse = normal(64, 500, dtype=BF16, std=2), lambda x: special.logsumexp(x, -1)
    assert outcome(lse(x.astype(FP32)), lse, x) == "pass"
    assert outcome(lse(x.astype(FP32)[:, :-1]), lse, x) == "blind"
    assert outcome(x.argmax(-1), lambda x: x.argmax(-1), x) == "pass"


def test_a_reference_that_is_mostly_nan_is_blind():
    x = normal(16, 64, mean=-1)
    with np.errstate(invalid="ignore"), pytest.warns(lab.BlindPassWarning, match="any value in 8"):
        lab.check_op(np.nan_to_num(np.log(x)), lambda x: np.log(x), x)


def affine(x, w, b, slope=0.1):
    return np.where(x > 0, x, slope * x) * w + b


X, W, B = normal(8, 64, dtype=BF16), normal(64, dtype=BF16), normal(64, dtype=BF16, seed=1)


@pytest.mark.parametrize(
    ("inputs", "faults"),
    [
        ((X, W, B), []),
        ((X, np.ones_like(W), B), ["w ignored", "w shifted along axis 0"]),
        ((X, W, B * BF16.type(1e-4)), ["b ignored", "b shifted along axis 0"]),
        ((np.tile(X[:1], (8, 1)), W, B), ["x shifted along axis 0"]),
        ((abs(X), W, B), ["slope ignored"]),
    ],
)
def test_a_pass_names_the_faults_that_its_inputs_hide(inputs, faults):
    assert blind_to(affine, *inputs, slope=0.1) == faults


def test_a_fault_that_no_values_could_show_is_not_named():
    assert blind_to(lambda x, unused: x.sum(-1), normal(8, 64), normal(3)) == []
    assert blind_to(lambda x: x.max(-1), -np.arange(24.0).reshape(2, 12)) == [
        "x cut short along axis 1"
    ]


def test_gradients_come_from_a_reference_that_has_none():
    def gated(x, w, keep):
        y = special.expit(x @ w) * np.linalg.norm(x, axis=-1, keepdims=True)
        y[:, 0] = 0
        return np.where(keep, y, 0)

    x, w, dout, keep = normal(6, 16), normal(16, 8, std=0.3), normal(6, 8), normal(6, 8) > -1
    gate, norm = special.expit(x @ w), np.linalg.norm(x, axis=-1, keepdims=True)
    dy = dout * keep * (np.arange(8) > 0)
    dz = dy * norm * gate * (1 - gate)
    dx = dz @ w.T + (dy * gate).sum(-1, keepdims=True) * x / norm
    right = {"out": gated(x, w, keep), "dx": dx, "dw": x.T @ dz}
    assert list(lab.check_op(right, gated, x, w, keep, dout=dout).ratios) == ["out", "dx", "dw"]
    lab.check_op((right["out"], dx), gated, x, w, keep, dout=dout, wrt="x")
    for wrong, said in (({"dx": dz @ w.T}, "dx is wrong"), ({"dw": None}, "it gave no dw")):
        with pytest.raises(AssertionError, match=said):
            lab.check_op(right | wrong, gated, x, w, keep, dout=dout)
    with pytest.raises(ValueError, match="JAX cannot follow the reference"):
        lab.check_op(right, lambda x: np.asarray(x)[:, :8], x, dout=dout)
