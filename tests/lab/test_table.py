"""What the table says, and what it must never say."""

import csv
import json
import re
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

from lab import cases
from lab.compare.layers import worst_cell
from lab.ops import OPS
from npu_runner.store import Run, Timing
from tests.lab.workbench import honest_outputs, oplab, put_run, small, store_of


@pytest.fixture
def store(tmp_path):
    made = store_of(tmp_path / "s", small())
    put_run(made, "small", "good")
    return made


@pytest.fixture
def limit(monkeypatch):
    """Sets fields of every attention verdict."""
    kind = type(OPS["attention"])
    rule = kind.verdict

    def set_fields(**fields):
        def judge(*arguments):
            verdict = rule(*arguments)
            vars(verdict).update(fields)
            return verdict

        monkeypatch.setattr(kind, "verdict", judge)

    return set_fields


def flowed(text):
    return " ".join(text.split())


@pytest.mark.parametrize(("case", "backend"), [("c", "b"), ("c" * 70, "b"), ("c" * 150, "b" * 70)])
def test_the_default_fits_100_columns_and_cuts_no_name(tmp_path, case, backend):
    store = store_of(tmp_path, small(case, grad=True, sinks=True))
    for number in range(3):
        outputs = honest_outputs(store, case)
        outputs["out"] += number // 2
        timing = Timing("device", [1234.5 * 3**number])
        put_run(store, case, f"{backend}{number}", outputs, timing=timing, notes=["word " * 50])
    text = oplab("compare", tmp_path, "--baseline", tmp_path).out
    assert max(map(len, text.splitlines())) <= 100
    assert case in "".join(text.split()) and f"{backend}2" in text
    assert "TFLOP/s" not in text and "Ascend" not in text
    verbose = oplab("compare", tmp_path, "--verbose").out
    assert all(heading in verbose for heading in ("TFLOP/s", "Ascend's rule", "rows judged"))


def test_speed_is_set_against_right_results_of_the_same_timer(store):
    wrong = {name: 0 * x for name, x in honest_outputs(store, "small").items()}
    put_run(store, "small", "wrong", wrong, timing=Timing("device", [1.0]))
    for name, timer, us in (("a", "device", 10), ("b", "device", 25), ("c", "wall", 2)):
        put_run(store, "small", name, timing=Timing(timer, [us]))
    rows = oplab("compare", store.root, "--json").by("backend")
    assert [rows[name]["speedup"] for name in ("a", "b", "c", "wrong")] == [2.5, 0.4, None, None]
    text = oplab("compare", store.root).out
    assert re.search(r" a .* 2.5x faster\n.* b .* 2.5x slower\n", text)


def test_a_blind_pass_says_so_in_every_format_and_fails_when_strict(store, limit, tmp_path):
    limit(blind_to=["sinks", "last-key"], rows_judged=40)
    files = ("--csv", tmp_path / "r.csv", "--junit", tmp_path / "r.xml")
    finished = oplab("compare", store.root, *files)
    assert finished.status == 0 and "pass (blind)" in finished.out
    assert "1 pass (1 blind)" in finished.out and oplab("report", store.root).status == 0
    pages = [(store.root / f"report.{kind}").read_text("utf-8") for kind in ("html", "md")]
    for text in (finished.out, *pages):
        assert "blind to sinks, last-key" in text and "40 of 48 rows were judged" in text
    (row,) = oplab("compare", store.root, "--json").rows
    assert (row["blind_to"], row["rows_judged"], row["rows"]) == (["sinks", "last-key"], 40, 48)
    (line,) = csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines())
    properties = ElementTree.parse(tmp_path / "r.xml").iter("property")
    for cells in (line, {each.get("name"): each.get("value") for each in properties}):
        assert (cells["blind_to"], cells["rows_judged"]) == ("sinks; last-key", "40")
    strict = oplab("compare", store.root, "--strict", *files)
    assert strict.status == oplab("report", store.root, "--strict").status == 1
    assert (
        "BLIND" in strict.out
        and ElementTree.parse(tmp_path / "r.xml").find(".//failure") is not None
    )


def test_lost_precision_takes_one_line_and_does_not_fail_strict(store, limit):
    limit(blind_to=[], blind_to_16_bit=["sums"])
    brief = oplab("compare", store.root, "--strict")
    assert brief.status == 0 and brief.out.count("16-bit") == 1 and "16-bit sums in 1." in brief.out
    assert "good: 16-bit sums could pass" in oplab("compare", store.root, "--verbose").out
    assert oplab("compare", store.root, "--json").rows[0]["blind_to_16_bit"] == ["sums"]


def test_a_layer_is_blind_if_any_of_its_calls_is():
    call = {"verdict": "pass", "ok": True, "sampled": False}
    calls = [call | {"ratio": 0.5, "blind_to": []}, call | {"ratio": 0.1, "blind_to": ["sinks"]}]
    assert worst_cell(calls[:1], share=1) == "pass 0.5"
    assert worst_cell(calls, share=1) == "pass (blind) 0.5"
    assert worst_cell(calls[:1], share=None) == "partly checked 0.5"


@pytest.mark.parametrize(
    ("fields", "plain", "strict"),
    [
        ({}, "pass", "pass"),
        ({"sampled": True}, "pass", "sampled"),
        ({"rows_judged": 0}, "unjudged", "unjudged"),
    ],
)
def test_strict_wants_every_row_and_no_pass_rests_on_none(store, limit, fields, plain, strict):
    limit(blind_to=[], **fields)
    for flags, verdict in (((), plain), (("--strict",), strict)):
        finished = oplab("compare", store.root, "--json", *flags)
        assert (finished.rows[0]["verdict"], finished.status) == (verdict, verdict != "pass")


def test_a_reference_of_only_nan_passes_nothing(tmp_path):
    inputs = small().inputs()
    inputs["q"][:] = np.nan
    store = store_of(tmp_path, cases.from_tensors("nan", "attention", inputs, {}))
    put_run(store, "nan", "zeros", {"out": np.zeros_like(inputs["q"])})
    finished = oplab("compare", tmp_path, "--json")
    assert finished.status == 1 and finished.rows[0]["verdict"] != "pass"


def test_strict_wants_every_backend_on_every_case(store, limit):
    limit(blind_to=[])
    small("other").write(store)
    assert (
        oplab("compare", store.root).status,
        oplab("compare", store.root, "--strict").status,
    ) == (0, 1)
    put_run(store, "other", "second")
    rows = oplab("compare", store.root, "--strict", "--json").rows
    missing = [(row["case"], row["backend"]) for row in rows if row["verdict"] == "missing"]
    assert missing == [("other", "good"), ("small", "second")]
    put_run(store, "other", "good")
    assert oplab("compare", store.root, "--strict", "--backends", "good").status == 0


def test_ascends_rule_is_not_said_to_fail_where_rounding_alone_fails_it(tmp_path):
    store = store_of(tmp_path, small(dtype="bfloat16"), small("easy", values=cases.Uniform(1, 2)))
    q, k, v = (
        store.read_inputs(store.read_case("small"))[x].astype("f4").swapaxes(1, 2) for x in "qkv"
    )
    p = np.exp((scores := q @ k.swapaxes(2, 3) / 4) - scores.max(-1, keepdims=True))
    out = p.astype(ml_dtypes.bfloat16).astype("f4") @ v / p.sum(-1, keepdims=True)
    put_run(store, "small", "honest", {"out": out.swapaxes(1, 2).astype(ml_dtypes.bfloat16)})
    put_run(store, "easy", "wrong", {"out": honest_outputs(store, "easy")["out"] * 1.1})
    rows = oplab("compare", tmp_path, "--json").by("backend")
    assert [rows[x]["ascend_rule_too_strict"] for x in ("honest", "wrong")] == [True, False]
    honest, wrong = (oplab("compare", tmp_path / x, "--verbose").out for x in ("small", "easy"))
    assert "a correctly rounded kernel fails it too" in honest
    assert not re.search(r"\bfail\b", honest, re.IGNORECASE) and "fail (100% off)" in wrong


def test_a_mismatch_never_has_a_figure_under_1_and_sets_forgive_only_order(tmp_path):
    store = store_of(tmp_path, cases.router("r", 6, 16, 3))
    right = honest_outputs(store, "r")
    turned = right | {name: right[name][:, ::-1] for name in ("indices", "routed_weights")}
    for backend in ("mine", "xla"):
        put_run(store, "r", backend, turned)
    put_run(store, "r", "unpaired", right | {"indices": turned["indices"]})
    put_run(store, "r", "lacking", {"indices": right["indices"]})
    rows = oplab("compare", tmp_path, "--json").rows
    assert all(x["verdict"] == "mismatch" and (x["ratio"] is None or x["ratio"] > 1) for x in rows)
    assert re.search(r"mine +MISMATCH\n", oplab("compare", tmp_path).out)
    for command in ("compare", "explain"):
        rows = oplab(command, tmp_path, "--unordered", "--json").rows
        assert [row["backend"] for row in rows if row["ok"]] == ["mine"]
    agreed = oplab("explain", tmp_path, "--unordered", "--backend", "mine").out
    assert "agrees" in agreed and not re.search("Cause|Fix", agreed)


@pytest.mark.parametrize("device", ["", "not recorded"])
def test_an_unnamed_device_is_said_in_words(store, device):
    put_run(store, "small", "good", device=device)
    text = oplab("compare", store.root).out
    assert "not recorded" not in text and "on an unnamed device: good" in text


def test_a_reason_that_many_rows_share_is_said_once(tmp_path):
    store = store_of(tmp_path, *(small(f"c{i}") for i in range(8)))
    for name in store.case_names():
        store.write_run(store.read_case(name), Run("b", "failed", "no driver"))
    text = flowed(oplab("compare", tmp_path).out)
    assert text.count("no driver") == 1 and "b on 8 cases (c0, c1, c2, c3, c4, c5, ...)" in text


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "text",
    [
        *(
            f'"timing": {{"timer": "wall", "samples_us": [1, {x}]}}'
            for x in ("NaN", "Infinity", -1, "9" * 400)
        ),
        '"timing": {"timer": "wall", "samples_us": [1], "compile_s": NaN}',
        *(f'"versions": {{"a": {nested(depth)}}}' for depth in (400, 200_000)),
        '"details": {"imports": 5}',
    ],
    ids=lambda text: text[:60],
)
def test_an_absurd_run_costs_one_row(store, text):
    put_run(store, "small", "odd")
    path = store.run_dir("small", "odd") / "run.json"
    path.write_text(f"{json.dumps(json.loads(path.read_text()))[:-1]}, {text}}}")
    for command in ("compare", "explain"):
        finished = oplab(command, store.root, "--json")
        assert {row["backend"]: row["ok"] for row in finished.rows} == {"good": True, "odd": False}
    assert oplab("report", store.root).status == 1
