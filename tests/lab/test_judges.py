"""The two judges, on ops that they have never heard of."""

import ml_dtypes
import numpy as np
import pytest

from lab.ops.op import Op
from lab.verdicts import selections
from lab.verdicts.judges import Selection
from lab.verdicts.selections import NEAR_TIE, SAME, TIE_ORDER, WRONG, Scores
from npu_runner.core.signature import Signature, parameter, tensor

RNG = np.random.default_rng(0)


def one_by_one(chosen, best, scores, slack):
    left, kind = np.ones(len(scores), bool), SAME if (chosen == best).all() else NEAR_TIE
    for at in chosen:
        left[at] = False
        if (left & (scores > scores[at] + slack)).any():
            return WRONG
        kind = TIE_ORDER if (left & (scores == scores[at]))[:at].any() else kind
    return kind


@pytest.mark.parametrize("k", [1, 3, 12])
@pytest.mark.parametrize("slack", [0, 1])
def test_a_ranking_is_classified_as_taking_its_choices_one_by_one_would(k, slack):
    scores = RNG.integers(0, 20, (400, 12)).astype(float)
    noise = RNG.normal(size=scores.shape) * RNG.choice([0, 0.1, 0.6], (400, 1))
    best, chosen = (np.argsort(-x, kind="stable")[:, :k] for x in (scores, scores + noise))
    kinds = selections.classify(chosen, best, Scores(scores, slack), "exact")
    assert kinds.tolist() == [one_by_one(*x, slack) for x in zip(chosen, best, scores, strict=True)]
    assert {SAME, TIE_ORDER, WRONG} <= set(kinds)


def visible_scores(x, k):
    return Scores(x.astype(float), 0.01, np.tri(*x.shape, dtype=bool))


def best_visible(x, k):
    scores = visible_scores(x, k)
    best = np.argsort(np.where(scores.eligible, -scores.values, np.inf))[:, :k]
    return {"keys": np.where(np.arange(k) <= np.arange(len(x))[:, None], best, -1)}


INDEXER = Op(
    Signature(
        "indexer",
        [tensor("x", "S S"), parameter("k", "int")],
        results=[tensor("keys", "S k", "int32", indexes="S")],
    ),
    best_visible,
    judge=Selection(visible_scores, as_set=True),
)


@pytest.mark.parametrize(
    ("second", "last", "said"),
    [
        ([1, 0, -1], [3, 1, 4], ""),
        ([0, 1, -1], [4, 2, 3], ""),  # a near-tie
        ([0, 1, -1], [4, 0, 3], "keys are wrong"),
        ([0, 4, -1], [3, 1, 4], "keys are wrong"),  # hidden
        ([0, -1, 1], [3, 1, 4], "repeated or outside"),
        ([0, -1, -1], [3, 1, 4], "repeated or outside"),
        ([0, 1, 2], [3, 1, 4], "repeated or outside"),
        ([0, 1, -1], [3, 3, 4], "repeated or outside"),
    ],
)
def test_a_set_of_visible_keys_may_swap_near_ties_and_ends_in_padding(second, last, said):
    given = {"x": np.tile(np.float32([0, 1.005, 1, 2, 3]), (5, 1)), "k": 3}
    expected = INDEXER.expect(given, None)
    keys = expected["keys"].copy()
    keys[1], keys[4] = second, last
    verdict = INDEXER.verdict({"keys": keys}, INDEXER.call(given, expected, "exact"))
    assert verdict.passed == (not said) and said in "".join(verdict.problems)
    assert not verdict.blind_to
    assert (
        INDEXER.judge.error_ratios({"keys": keys}, INDEXER.call(given, expected))["keys"] > 1
    ).any() == bool(said)


def test_numbers_and_gradients_need_only_a_reference():
    rows = [tensor("x", "T H", differentiable=True), tensor("w", "H", differentiable=True)]
    signature = Signature("gate", rows, results=[tensor("out", "T H", cotangent="dout")])
    op = Op(signature, lambda x, w: {"out": np.tanh(x) * w})
    x, dout = RNG.normal(size=(2, 8, 32)).astype(ml_dtypes.bfloat16)
    given = {"x": x, "w": np.full(32, 1, x.dtype), "dout": dout}
    expected, y, dy = op.expect(given, None), np.tanh(x.astype(float)), dout.astype(float)
    right = {"out": y, "dx": dy * (1 - y * y), "dw": (dy * y).sum(0)}
    verdict = op.verdict(right, op.call(given, expected))
    assert verdict.passed and verdict.blind_to == ["w ignored", "w shifted along axis 0"]
    found = op.explain(right | {"dx": right["dx"] / 2}, op.call(given, expected))
    assert found.causes[0].what == "dx is the reference's times 0.5"
