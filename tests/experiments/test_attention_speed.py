"""The benchmark's set-up, on a CPU. Only a GPU can time it."""

import contextlib
import threading

import pytest

from experiments.attention import contenders, contest, speed, workloads
from experiments.attention.workloads import uniform


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(workloads, "_CHUNK", 1 << 14)


def prepare(workload, *peers):
    with contextlib.ExitStack() as stack:
        return contest.prepare(workload, peers, stack)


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


def test_a_peer_that_disagrees_fails_the_case_and_one_that_is_absent_does_not(monkeypatch):
    def doubled(workload, inputs):
        return contenders.xla(workload, inputs)._replace(restore=lambda out: 2 * out)

    workload = uniform("", (2, 4, 2, 1, 24, 64), backend="xla")
    monkeypatch.setitem(contenders.PEERS, "wrong", contenders.Peer(doubled, "decode head_dim"))
    timers, facts = prepare(workload, "XLA", "cuDNN")
    assert list(timers) == ["ours", "XLA"] and list(facts["absent"]) == ["cuDNN"]
    with pytest.raises(RuntimeError, match="the outputs differ"):
        prepare(workload, "wrong")


def test_a_job_that_fails_still_meets_the_others():
    def job():
        yield {"compiled": True}
        raise ValueError("no kernel")

    row = contest._run_job("x", job, threading.Barrier(1), threading.Lock())
    assert row == {"case": "x", "compiled": True, "error": "ValueError: no kernel"}
    assert speed.findings([row]) == ["x failed: ValueError: no kernel"]


@pytest.mark.slow
def test_flex_attention_agrees_from_its_own_process(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    options = {"causal": True, "documents": (50, 78), "dense_mask": True, "backend": "xla"}
    timers, facts = prepare(uniform("", (2, 2, 2, 128, 128, 128), **options), "FlexAttention")
    assert list(timers) == ["ours", "FlexAttention"], facts
