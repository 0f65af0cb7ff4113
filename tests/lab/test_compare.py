import csv
import gc
import json
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest

from lab import cases, cli, expected, output
from lab.compare import display
from lab.ops.router import standard
from npu_runner.core import tensors
from npu_runner.store import Run, Timing
from tests.lab.workbench import honest_outputs, oplab, put_run, small, store_of


@pytest.fixture
def store(tmp_path):
    made = store_of(tmp_path / "s", small(causal=True))
    put_run(made, "small", "good")
    return made


def compare(store, *flags):
    finished = oplab("compare", store.root, "--json", *flags)
    assert oplab("compare", store.root, *flags).status == finished.status
    return finished


def test_one_wrong_row_fails_our_rule_though_ascends_forgives_it(tmp_path):
    store = store_of(tmp_path, small(q_len=600))
    outputs = honest_outputs(store, "small")
    put_run(store, "small", "good", outputs)
    outputs["out"][0, 417, 1] += 0.25
    put_run(store, "small", "bad", outputs)
    finished = compare(store)
    good, bad = finished.by("backend")["good"], finished.by("backend")["bad"]
    assert (finished.status, good["verdict"], bad["verdict"]) == (1, "pass", "mismatch")
    assert "wrong in 1 of 1200 rows: out[0, 417, 1," in bad["reason"]
    assert (bad["ascend_rule"], bad["failing"], bad["elements"]) == ("pass", 16, 19200)
    assert [f["index"] for f in bad["first_failures"]] == [*range(835 * 16, 835 * 16 + 10)]
    assert good["pairwise"]["bad"] == {"out": pytest.approx(0.25, abs=1e-3), "lse": 0}


def test_a_nan_fails_both_rules_and_is_located(store):
    outputs = honest_outputs(store, "small")
    outputs["out"][0, 5, 1, 2] = np.nan
    put_run(store, "small", "bad", outputs)
    finished = compare(store)
    bad = finished.by("backend")["bad"]
    assert finished.status == 1 and "out[0, 5, 1, 2] is nan" in bad["reason"]
    assert (bad["ascend_rule"], bad["ratio"], bad["pairwise"]["good"]["out"]) == (
        "fail",
        "inf",
        "inf",
    )


def test_outputs_edited_in_place_are_still_judged(store):
    outputs = honest_outputs(store, "small")
    outputs["out"][0, 3] = 0
    with open(store.run_dir("small", "good") / "outputs.safetensors", "wb") as file:
        tensors.write(file, outputs)
    (row,) = compare(store).rows
    assert "wrong in 2 of 48 rows" in row["reason"] and "changed after the run" in row["reason"]


@pytest.mark.parametrize(
    ("file", "damage", "said"),
    [
        ("inputs.safetensors", lambda data: data[:-1] + b"\x01", "changed or truncated"),
        ("inputs.safetensors", lambda data: data[:-100], "truncated"),
        ("case.json", lambda data: data[:40], "truncated"),
        ("case.json", lambda data: data.replace(b'n": 1', b'n": 9'), "upgrade pallas-fa"),
        (
            "case.json",
            lambda data: data.replace(b'"causal": true', b'"causal": false'),
            "parameters changed",
        ),
        ("runs/good/run.json", lambda data: data[:40], "truncated"),
        ("runs/good/run.json", lambda data: data.replace(b'n": 1', b'n": 9'), "upgrade pallas-fa"),
        ("runs/good/outputs.safetensors", lambda data: data[:-9], "truncated"),
    ],
)
def test_a_damaged_file_is_one_row_and_other_cases_go_on(store, file, damage, said):
    small("whole").write(store)
    put_run(store, "whole", "good")
    path = store.case_dir("small") / file
    path.write_bytes(damage(path.read_bytes()))
    finished = compare(store)
    assert finished.status == 1 and said in finished.by("case")["small"]["reason"]
    assert finished.by("case")["whole"]["verdict"] == "pass"


def test_a_run_of_other_inputs_is_never_compared(store):
    assert compare(store).status == 0
    small(causal=True, seed=1).write(store)
    put_run(store, "small", "fresh")
    rows = compare(store).by("backend")
    assert (rows["good"]["verdict"], rows["good"]["ratio"]) == ("stale", None)
    assert (rows["fresh"]["verdict"], rows["fresh"]["pairwise"]) == ("pass", {})


def test_a_damaged_reference_is_made_again(store):
    compare(store)
    (store.run_dir("small", "reference") / "outputs.safetensors").write_bytes(b"")
    assert compare(store).status == 0


def test_nothing_to_compare_is_a_failure(store, tmp_path):
    assert oplab("compare", tmp_path).status == 1
    assert compare(store_of(tmp_path / "unrun", small())).status == 1
    assert compare(store, "--backends", "good,xla").by("backend")["xla"]["verdict"] == "missing"
    assert oplab("compare", tmp_path / "nowhere").status == 2


@pytest.mark.parametrize(
    ("return_lse", "verdicts"),
    [(True, ["mismatch"] * 2), (None, ["pass", "missing"]), (False, ["pass"] * 2)],
)
def test_an_lse_that_was_asked_for_is_required(return_lse, verdicts, tmp_path):
    store = store_of(tmp_path / "s", small(return_lse=return_lse, sharp=True))
    outputs = {"out": honest_outputs(store, "small")["out"]}
    put_run(store, "small", "npu", outputs, details={"imported": "file"})
    for flags, verdict in zip(([], ["--strict"]), verdicts, strict=True):
        found = oplab("compare", store.root, "--json", "--junit", tmp_path / "j.xml", *flags)
        assert (found.rows[0]["verdict"], found.status) == (verdict, int(verdict != "pass"))
        assert ("it gave no lse" in (tmp_path / "j.xml").read_text()) == (verdict != "pass")


def test_tie_order_binds_only_our_own_kernels(tmp_path):
    logits = {"logits": np.zeros((1, 8), np.float16)}
    store = store_of(tmp_path, cases.from_tensors("ties", "router", logits, {"k": 2}))
    outputs = honest_outputs(store, "ties") | {"indices": np.array([[1, 0]], np.int32)}
    for backend in ("xla", "torch-cpu"):
        put_run(store, "ties", backend, outputs)
    rows = compare(store).by("backend")
    assert "another order" in rows["xla"]["reason"]
    assert rows["torch-cpu"]["ok"] and "another order" in rows["torch-cpu"]["notes"][0]


def test_a_large_case_is_sampled_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.ops.attention.sizing.MOST_SCORES", 100)
    monkeypatch.setattr("lab.ops.attention.sizing.SAMPLED_SCORES", 100)
    store = store_of(tmp_path, small(q_len=200, causal=True, layout="BNSD"))
    case = store.read_case("small")
    wanted = expected.load(store, case, store.read_inputs(case))
    stored = store.read_outputs(store.read_case("small"), store.read_run("small", "reference"))
    assert stored["out"].shape == (32, 16)
    np.testing.assert_equal(expected.load(store, case, store.read_inputs(case)), wanted)
    unsampled = min(set(range(200)) - set(stored["rows.out"].tolist()))
    put_run(store, "small", "good")
    for backend, at, value in (("wrong", (0, 1, 199, 3), 9), ("nan", (0, 0, unsampled, 0), np.nan)):
        outputs = honest_outputs(store, "small")
        outputs["out"][at] = value
        put_run(store, "small", backend, outputs)
    rows = compare(store).by("backend")
    assert rows["good"]["ok"] and "pass (blind, sampled)" in oplab("compare", tmp_path).out
    assert "out[0, 1, 199, 3] is 9" in rows["wrong"]["reason"]
    assert rows["wrong"]["first_failures"][0]["index"] == 399 * 16 + 3
    assert f"out[0, 0, {unsampled}, 0] is nan" in rows["nan"]["reason"]


def test_rates_count_only_visible_work_and_an_interpreter_shows_no_time(store):
    put_run(store, "small", "timed", timing=Timing("device", [1.0, 2.0, 3.0, 4.0, 50.0], 0.5))
    put_run(store, "small", "slow", timing=Timing("interpreter", [5e6]))
    rows = compare(store).by("backend")
    pairs = sum(range(17, 41))
    assert (rows["timed"]["time_us"], rows["timed"]["spread_us"]) == (3.0, 2.0)
    assert rows["timed"]["tflops"] == pytest.approx(4 * pairs * 2 * 16 / 3e6)
    assert rows["timed"]["gb_per_s"] == pytest.approx((2 * 24 * 2 + 2 * 40) * 16 * 2 / 3e3)
    assert (rows["slow"]["timer"], rows["slow"]["time_us"]) == ("interpreter", None)


def test_junit_has_a_test_for_each_row_and_keeps_text_as_text(store, tmp_path):
    name = '<b>&"[red]|'
    case = small(name).write(store)
    store.write_run(case, Run("crashed", "failed", "\x1b[31m\x00</error>"))
    put_run(store, name, "bad", {"out": np.zeros((1, 24, 2, 16), np.float16)})
    report = tmp_path / "reports" / "junit.xml"
    finished = oplab("compare", store.root, "--junit", report)
    assert finished.status == 1 and name in finished.out and "\x1b" not in finished.out
    suite = ElementTree.parse(report).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [test.get("classname") for test in suite] == [name, name, "small"]
    assert suite[1].find("error").text.endswith("</error>")
    oplab("compare", store_of(tmp_path / "unrun", small()).root, "--junit", report)
    assert ElementTree.parse(report).find("testsuite").get("errors") == "1"


def test_csv_has_a_line_for_each_row_and_keeps_a_formula_as_text(store, tmp_path):
    name = '=1+1,"é"'
    store.write_run(small(name).write(store), Run("crashed", "failed", "@SUM(A1)"))
    assert oplab("compare", store.root, "--csv", tmp_path / "rows.csv").status == 1
    with open(tmp_path / "rows.csv", encoding="utf-8-sig", newline="") as file:
        first, _ = csv.DictReader(file)
    assert (first["case"], first["backend"], first["reason"]) == (
        f"'{name}",
        "crashed",
        "'@SUM(A1)",
    )


def test_a_baseline_flags_only_what_is_worse_beyond_the_noise(tmp_path):
    old, new = (store_of(tmp_path / name, small()) for name in ("old", "new"))
    outputs = honest_outputs(old, "small")
    coarser = outputs | {"out": np.nextafter(outputs["out"], np.float16(9))}
    changes = {
        "same": (outputs, [101.0, 103.0, 180.0], "H100"),
        "slower": (outputs, [120.0, 121.0, 122.0], "H100"),
        "elsewhere": (outputs, [500.0, 501.0, 502.0], "H200"),
        "coarser": (coarser, [99.0, 100.0, 101.0], "H100"),
    }
    for backend, (given, samples, device) in changes.items():
        put_run(old, "small", backend, timing=Timing("device", [99.0, 100.0, 101.0]), device="H100")
        put_run(new, "small", backend, given, timing=Timing("device", samples), device=device)
    assert compare(new).status == 0
    finished = compare(new, "--baseline", old.root)
    reasons = {row["backend"]: row["reason"].split(":")[0] for row in finished.rows}
    assert reasons == {"same": "", "slower": "slower", "elsewhere": "", "coarser": "less accurate"}
    assert finished.status == 1 and compare(old, "--baseline", old.root).status == 0
    small(seed=5).write(old)
    unrelated = compare(new, "--baseline", old.root)
    assert unrelated.status == 1 and "also passed in the baseline" in unrelated.err


def test_memory_does_not_grow_with_the_number_of_cases(tmp_path, monkeypatch, capfd):
    def weigh_at_the_last_case(progress, name):
        if name == last:
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])

    monkeypatch.setattr(display, "PAGE_ROWS", 5)
    monkeypatch.setattr(output.Progress, "advance", weigh_at_the_last_case)
    held = []
    for count in (1, 15, 90):
        store = store_of(
            tmp_path / str(count), *(standard.router(1, 8, 1, 2, f"c{i}") for i in range(count))
        )
        for name in store.case_names():
            put_run(store, name, "good")
        last = store.case_names()[-1]
        tracemalloc.start()
        status = cli.main(["compare", str(store.root), "--json", "--junit", str(tmp_path / "j")])
        tracemalloc.stop()
        assert status == 0 and len(json.loads(capfd.readouterr().out)) == count
    assert held[2] - held[1] < 75 * 1000, held  # a row that is kept takes more than that
