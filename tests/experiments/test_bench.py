"""The speed tables' harness and their cases, on a CPU. Only a GPU can time them."""

import contextlib
import functools
import os
import pickle
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from experiments.bench import case, contest, on_jax, report, worker
from experiments.bench.case import Case, Contender, Job, Normal
from experiments.delta_rule import contenders as delta_rule
from experiments.delta_rule import speed as delta_rule_speed
from experiments.moe import contenders as moe
from experiments.moe import speed as moe_speed
from experiments.sparse import speed as sparse_speed
from tests.experiments import fake_contenders as fake


def inputs():
    return {"x": Normal((1100, 1000)), "shifts": np.float32([1, 2])}


def scaled(factor):
    return Contender(functools.partial(fake.scaled, factor))


def fake_worker(*_):
    return worker.Worker(sys.executable, fake.__name__, os.environ)


def job(folder, contender, options, given):
    (folder / "inputs").write_bytes(pickle.dumps(given))
    return Job(contender, options, folder / "inputs", folder / "compiled")


def results_here(*arguments):
    on_jax.prepare(job(*arguments))
    return on_jax.load("", job(*arguments))["results"]


def results_in_pytorch(folder, contender, options, given):
    with contextlib.closing(contest.torch_worker()) as process:
        asked = job(folder, contender, contest._attributes(options), given)
        return process.ask(60, "load", "", asked)["results"]


@pytest.mark.slow
def test_a_peer_that_crashes_or_differs_costs_only_its_cell(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # with locks of its own
    monkeypatch.setattr(contest, "_jax_worker", fake_worker)
    monkeypatch.setenv("OPLAB_JOBS", "1")
    ours, missing = {"ours": scaled(2)}, Contender("no_such_peer:call")
    peers = {"crashes": Contender(fake.crashes), "crashes when timed": scaled(2)}
    peers |= {"wrong": scaled(3), "is right": scaled(2), "is right too": scaled(2)}
    outcomes, _ = contest.run(
        [
            Case("a", None, inputs, ours | peers, group="g"),
            Case("b", None, inputs, ours | {"missing": missing}, reference=scaled(2)),
            Case("c", None, inputs, ours, reference=scaled(3)),
        ]
    )
    a, b, c = map(report.row, outcomes)
    assert (a["best_peer"], a["ratio"], a["difference"]) == ("is right", 2, 0)
    assert a["absent"].keys() == {"crashes", "crashes when timed", "wrong"}
    assert (b["ratio"], b["difference"], list(b["absent"])) == (None, 0, ["missing"])
    assert "differ from the reference's" in c["error"]


def test_a_worker_outlives_a_request_that_hangs_and_restarts_after_a_crash(tmp_path):
    with contextlib.closing(fake_worker()) as process:
        for make, seconds, reason in (
            (fake.hangs, 0.1, "time was up"),
            (fake.crashes, 60, "status 3"),
        ):
            assert process.ask(60, "device") == "cpu"
            with pytest.raises(worker.Failed, match=reason):
                process.ask(seconds, "prepare", job(tmp_path, Contender(make), None, {}))
        assert process.ask(60, "unload") is None


@pytest.mark.parametrize(
    ("peers", "dropped"), [([1], set()), ([1.1], {"ours"}), ([np.nan], {"ours"}), ([1, 2], {1})]
)
def test_peers_outvote_ours_or_one_another(peers, dropped):
    found = {name: {"results": [np.ones(4), np.full(4, x)]} for name, x in enumerate(peers)}
    found = {"ours": {"results": [np.ones(4)] * 2}} | found
    outcome = contest.Outcome(Case("", None, dict, dict.fromkeys(found, scaled(1))), found)
    outcome.check()
    assert outcome.absent.keys() == dropped


def test_a_summary_needs_all_of_its_rows():
    rows = [
        {"group": group, "best_peer": "p", "ratio": ratio}
        for group, ratio in (("whole", 2.0), ("whole", 8.0), ("part", 9.0), ("part", None))
    ]
    whole, part = report.summary(rows)[0].replace(" ", "").splitlines()[-2:]
    assert whole == "|whole(2)|p|4|2|" and part == "|part(2)|notallweremeasured|||"


def test_pytorch_and_jax_get_the_same_inputs(tmp_path):
    peer, given = Contender(f"{fake.__name__}:in_pytorch"), inputs() | {"shifts": np.zeros(1, "f")}
    theirs = results_in_pytorch(tmp_path, peer, SimpleNamespace(factor=2), given)
    ours = results_here(tmp_path, scaled(2), None, given)
    assert 10**5 < ours[0].size < 3 * 10**5 and case.distance(ours, theirs) == 0


def test_the_float64_recurrence_is_of_the_call_that_is_timed(tmp_path):
    timed = delta_rule_speed.case(delta_rule.Shape("KDA", (20,), (4, 4), True, True), "")
    found = results_here(tmp_path, timed.reference, timed.options, timed.inputs())
    assert len(found) == 6 and case.distance(found, delta_rule.exact(timed.options)) < 0.005


def test_the_plain_layer_that_peers_matmuls_run_in_is_ours(tmp_path):
    def on_ragged_dot(layer, arrays):
        return moe.on_matmul(jax.lax.ragged_dot, layer, arrays)

    timed = moe_speed.case("", moe.Layer(8, 16, 8, 4, 2, "training"), "")
    found = [
        results_here(tmp_path, each, timed.options, timed.inputs())
        for each in (timed.reference, Contender(on_ragged_dot))
    ]
    assert len(found[1]) == 5 and case.distance(*found) < timed.tolerance


@pytest.mark.parametrize("script", [moe_speed, delta_rule_speed, sparse_speed])
def test_every_case_has_its_own_name_and_a_reference(script, capsys):
    cases = list(script.cases())
    assert len({each.name for each in cases}) == len(cases)
    assert all(pickle.dumps(each.reference) and each.reference for each in cases)
    with pytest.raises(SystemExit, match="2"):
        script.main(["no such case"])
    assert cases[0].name in capsys.readouterr().err
