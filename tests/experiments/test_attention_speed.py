"""The benchmark's set-up, on a CPU. Only a GPU can time it."""

import pytest

from experiments.attention import contenders, contest, speed, workloads
from experiments.attention.workloads import uniform
from experiments.bench import report
from experiments.bench.case import distance
from tests.experiments.test_bench import results_here, results_in_pytorch


def test_cases_are_chosen_by_name_pattern_or_set(capsys):
    names = [w.name for w in speed.select(["bias*", "fp8", "bias"])]
    assert names == ["bias", "bias, forward + backward", *(w.name for w in workloads.FP8)]
    with pytest.raises(SystemExit, match="2"):
        speed.main(["no-such-case"])
    assert "--list shows them" in capsys.readouterr().err


def test_every_case_but_a_paged_prefill_has_a_peer():
    alone = [w for w in workloads.ALL if not any(p.enters(w) for p in contenders.PEERS.values())]
    assert [w.name for w in alone] == ["serving", "serving, its prefill"]


def test_work_counts_only_visible_pairs():
    workload = uniform("", (2, 3, 1, 5, 5, 8), causal=True, documents=(2, 3))
    assert workload.flops == 2 * 3 * (3 + 6) * 8 * 4


def test_a_case_that_failed_is_named():
    row = {"case": "x", "error": "ValueError: no kernel"}
    assert report.gaps([row]) == ["x failed: ValueError: no kernel"] and not speed.findings([row])


@pytest.mark.slow
def test_flex_attention_agrees_from_its_own_process(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    options = {"causal": True, "documents": (50, 78), "dense_mask": True}
    case = contest.case(uniform("", (2, 2, 2, 128, 128, 128), **options), ["FlexAttention"])
    ours = results_here(tmp_path, case.reference, case.options, case.inputs())
    theirs = results_in_pytorch(
        tmp_path, case.contenders["FlexAttention"], case.options, case.inputs()
    )
    assert distance(ours, theirs) < case.tolerance
