"""The indexer's judge and faults, against a float32 kernel with planted bugs."""

import ml_dtypes
import numpy as np
import pytest

from lab import cases
from lab.ops import OPS, recipe
from lab.ops.values import Uniform
from tests.lab.test_delta_rule import names

OP = OPS["lightning_indexer"]
PAGED = {"layout_kv": "PA_BBND", "fp8": True, "k_scale": Uniform(0.5, 2)}
COMPRESSED = {"ratio": 4, "Skv": 24, "top_k": 20, "Sq": 64}


def made(name="case", **changes):
    return recipe.drawn(OP, name, **{**OP.samples["default"], **changes})


def kernel(q, k, weights, top_k, seqused_kv, ratio=1, k_scale=None, block_table=None, bug="", **_):
    """Its choice is in the order of the keys, and it prefers the later of two equal ones."""
    q, k, weights = (x.astype(np.float32) for x in (q, k, weights))
    k = k if k_scale is None or bug == "no scale" else k * k_scale[..., None]
    if block_table is not None:
        k = (k if bug == "no table" else k[block_table]).reshape(len(q), -1, 1, q.shape[-1])
    dots = q @ k[:, None, :, 0].mT
    dots = dots if "no relu" in bug else dots.clip(0)
    scores = (dots * (abs(weights) if bug == "abs" else weights)[..., None]).sum(2)
    scores = scores.astype(ml_dtypes.bfloat16).astype(np.float32) if bug == "bf16" else scores
    indices = np.full((*q.shape[:2], top_k), 0 if bug == "zero tail" else -1)
    for b, i in np.ndindex(q.shape[:2]):
        tokens = i + 1 + (0 if "top-left" in bug else seqused_kv[b] * ratio - q.shape[1])
        seen = {"strict": (tokens - 1) // ratio, "ceiling": -(-tokens // ratio)}
        own = scores[b, i, : max(seen.get(bug, tokens // ratio), 0)]
        best = np.sort(own.argsort(kind="stable")[-top_k:])
        indices[b, i, : len(best)] = best
    return {"indices": indices[..., ::-1] if bug == "reversed" else indices}


def judged(case, inputs=None, bug=""):
    given = cases.arguments_of(case, inputs or case.inputs())
    return kernel(**given, bug=bug), OP.call(given, order="exact")


@pytest.mark.parametrize("changes", [{}, PAGED, COMPRESSED, {"N": 1}])
def test_any_order_and_either_of_two_equal_keys_pass(changes):
    verdict = OP.verdict(*judged(made(**changes)))
    assert verdict.passed and (changes or not verdict.blind_to)


@pytest.mark.parametrize(("gap", "passes"), [(2e-7, True), (1e-4, False)])
def test_a_near_tie_passes_and_a_wider_gap_does_not(gap, passes):
    k = np.float32([1 + gap, 1]).reshape(1, 2, 1, 1)
    given = {"q": k[:, 1:], "k": k, "weights": k[:, 1], "top_k": 1}
    verdict = OP.verdict({"indices": np.ones((1, 1, 1), int)}, OP.call(given, order="any"))
    assert verdict.passed == passes


@pytest.mark.parametrize(
    ("changes", "bug", "cause"),
    [
        ({}, "no relu", "relu-dropped"),
        ({}, "abs", "weights-unsigned"),
        ({}, "bf16", "scores-rounded"),
        ({}, "top-left", "causal-top-left"),
        ({}, "strict", "causal-off-by-one"),
        ({"top_k": 8}, "no relu, top-left", "causal-top-left relu-dropped"),
        (PAGED, "no scale", "scale-ignored"),
        (PAGED, "no table", "block-table-ignored"),
        (COMPRESSED, "ceiling", "ratio-rounded-up"),
        (COMPRESSED, "zero tail", "tail-unwritten"),
        (COMPRESSED, "reversed", "unused-not-last"),
    ],
)
def test_a_planted_bug_is_caught_and_named(changes, bug, cause):
    run = judged(made(**changes), bug=bug)
    assert not OP.verdict(*run).passed and names(OP.explain(*run)) == cause


def test_it_says_when_a_case_is_too_large_for_pairs_of_faults(monkeypatch):
    monkeypatch.setattr("lab.ops.indexer.op.MOST_FOR_PAIRS", 100)
    found = OP.explain(*judged(made(top_k=8), bug="no relu, top-left"))
    assert not found.causes and "shrink it first" in found.notes[-1]


def test_a_large_case_is_judged_and_explained_on_a_sample(monkeypatch):
    for limit in ("MOST_SCORES", "SAMPLED_SCORES"):
        monkeypatch.setattr(f"lab.ops.indexer.op.{limit}", 100)
    outputs, *rest = judged(made())
    verdict = OP.verdict(outputs, *rest)
    assert verdict.passed and verdict.sampled and (verdict.rows_judged, verdict.rows) == (8, 64)
    assert not verdict.blind_to
    outputs["indices"][1, -1] = outputs["indices"][0, -1]
    assert "row 63," in OP.verdict(outputs, *rest).problems[0]
    assert names(OP.explain(*judged(made(), bug="no relu"))) == "relu-dropped"


def test_a_pass_that_chooses_every_key_is_blind():
    assert {"the relu", "taking the first k"} <= {*OP.verdict(*judged(made(Skv=32))).blind_to}
