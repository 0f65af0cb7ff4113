import json
import os
import re
import shutil
from pathlib import Path

import pytest

from experiments import EXPERIMENTS, agreement, fingerprint, index, needs, tables
from experiments import __main__ as command
from experiments.attention import case_list
from lab import devices
from lab.intake.case_lists import read_case_list
from tests.lab.workbench import kernel, small

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv(tables.RESULTS_VARIABLE, str(tmp_path))
    return tmp_path


def run(*arguments):
    try:
        return command.main(list(arguments))
    except SystemExit as end:
        return end.code


def write(name, rows):
    return tables.write(name, "Title", rows, device="H100", method="Measured.")


def test_a_table_names_its_command_device_and_versions(results):
    rows = [{"case": "a|b", "us": 1.23456}]
    page = write("topk_speed", rows).read_text()
    for text in ("`python -m experiments topk_speed`", "H100", "jax 0.", r"a\|b", "1.23 "):
        assert text in page
    assert tables.read("topk_speed")["rows"] == rows


def test_a_table_whose_needs_are_not_met_is_never_overwritten(results, monkeypatch):
    monkeypatch.setattr(needs, "lacking", lambda name: "no GPU")
    (results / "router_agreement.md").write_text("measured")
    assert run() == 0 and run("router_agreement", "topk_speed") == 1
    assert run("router_agreement") == "router_agreement: not run, table kept: no GPU"
    assert [path.read_text() for path in results.iterdir()] == ["measured"]


def test_every_script_and_table_is_listed_and_so_is_every_command_in_the_docs():
    scripts = {
        path for path in ROOT.glob("experiments/*/*.py") if "\ndef main(" in path.read_text()
    }
    listed = {fingerprint.source_of(f"experiments.{each.script}") for each in EXPERIMENTS.values()}
    assert listed == scripts - {ROOT / "experiments/ascend/running.py"}
    assert {path.stem for path in ROOT.glob("results/*.json")} <= set(EXPERIMENTS)
    files = (*ROOT.glob("docs/**/*.md"), *ROOT.glob("results/*.md"))
    pages = "".join(page.read_text() for page in files)
    assert set(re.findall(r"python -m experiments[ .]([a-z_]+)", pages)) <= set(EXPERIMENTS)
    for experiment in EXPERIMENTS.values():
        assert all(any(ROOT.glob(pattern)) for pattern in experiment.measures.split()), experiment


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_help_and_unknown_flags_run_nothing(name, results, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert run(name, "--help") == 0 and index.question(name)[:20] in capsys.readouterr().out
    assert run(name, "--no-such-flag") == 2 and not list(results.iterdir())


def test_the_index_is_current(monkeypatch):
    monkeypatch.delenv(tables.RESULTS_VARIABLE)
    stale = "run: python -m experiments --index"
    assert (ROOT / "results/README.md").read_text("utf-8") == index.page(), stale


@pytest.mark.parametrize(
    ("file", "addition", "status"),
    [
        ("pallas_fa/topk/gpu/kernel.py", "CHANGED = 1", "stale"),
        ("pallas_fa/topk/gpu/new.py", "CHANGED = 1", "stale"),
        ("experiments/bench/on_torch.py", "CALLS = 1", "stale"),
        ("pallas_fa/topk/gpu/kernel.py", '# A comment.\n\n"""A docstring."""', "fresh"),
        ("pallas_fa/topk/tpu/kernel.py", "CHANGED = 1", "fresh"),
    ],
)
def test_a_table_is_stale_once_its_code_changes(
    results, monkeypatch, capsys, file, addition, status
):
    for folder in "pallas_fa", "experiments":
        shutil.copytree(ROOT / folder, results / folder, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(fingerprint, "ROOT", results)
    write("topk_speed", [])
    with open(results / file, "a") as source:
        source.write(f"{addition}\n")
    assert run("--list", "--json") == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert rows["topk_speed"]["status"] == status and rows["router_speed"]["status"] == "never"
    assert rows["planted_faults"]["can_run"] is True
    assert rows["ascend_speed"]["can_run"] == (not devices.absent("ascend"))


@pytest.mark.parametrize(
    ("name", "change", "status"),
    [
        ("topk_speed", {"ratio": 2.1, "ours_us": 50.0}, 0),
        ("topk_speed", {"ratio": 2.3}, 1),
        ("topk_speed", {"ratio": 2.3, "spread_us": 1.5}, 0),
        ("topk_speed", {"ratio": None}, 1),
        ("router_agreement", {"ratio": 0.1}, 0),
        ("router_agreement", {"verdict": "mismatch"}, 1),
        ("planted_faults", {"ratio": 0.1}, 0),
        ("planted_faults", {"caught": 5}, 1),
    ],
)
def test_a_check_keeps_the_table_and_finds_what_changed(monkeypatch, name, change, status):
    row = {"case": "a", "verdict": "pass", "caught": 6, "ratio": 2.0, "ours_us": 10.0}

    def remake(name, flags, folder):
        (folder / f"{name}.json").write_text(json.dumps({"rows": [row | change]}))
        return True, "done"

    monkeypatch.setattr(needs, "lacking", lambda name: None)
    monkeypatch.setattr(command, "_remake", remake)
    assert run(name, "--check") == 1  # there is no table yet
    write(name, [row])
    assert run(name, "--check") == status and tables.read(name)["rows"] == [row]


def test_the_shipped_case_list_is_read(tmp_path):
    (tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, case_list.own_list())))
    assert len(read_case_list(tmp_path / "list.jsonl")) == 30


def test_an_agreement_table_is_written_only_when_our_kernel_ran(results, monkeypatch):
    rows = agreement.compare([small("b"), small("a", scale=1.0)], kernel("right"))
    assert [(row["case"], row["verdict"]) for row in rows] == [("b", "pass"), ("a", "unsupported")]
    assert agreement.publish("router_agreement", "Title", rows, "") == 0 and not list(
        results.iterdir()
    )
    monkeypatch.setattr(agreement, "SUBJECT", rows[0]["backend"])
    rows[0] |= {"verdict": "mismatch", "ok": False}
    assert agreement.publish("router_agreement", "Title", rows, "") == 1
    assert "1 mismatch, 1 unsupported" in (results / "router_agreement.md").read_text()
