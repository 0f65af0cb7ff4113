import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from experiments import EXPERIMENTS, agreement, tables
from experiments import __main__ as everything
from lab import devices
from tests.lab.workbench import kernel, small

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv(tables.RESULTS_VARIABLE, str(tmp_path))
    return tmp_path


def test_a_table_names_its_command_device_and_versions(results):
    rows = [{"case": "a|b", "us": 1.23456}]
    page = tables.write("demo", "Title", rows, device="H100", method="Measured.").read_text()
    for text in ("`python -m experiments.demo`", "H100", "jax 0.11.2", r"a\|b", "1.23 "):
        assert text in page
    assert json.loads((results / "demo.json").read_text())["rows"] == rows


def test_a_table_whose_device_is_absent_is_never_overwritten(results, monkeypatch):
    monkeypatch.setattr(devices, "absent", lambda kind: f"no {kind}")
    tables.not_run("new", "Title", "no Ascend device")
    assert "not run: no Ascend device" in (results / "new.md").read_text()
    (results / "router_agreement.md").write_text("measured")
    tables.not_run("router_agreement", "Title", "no GPU")
    assert everything.main([]) == 0 and everything.main(["router_agreement"]) == 1
    assert (results / "router_agreement.md").read_text() == "measured"


def test_every_script_is_listed_and_every_command_that_is_given_finds_one():
    scripts = {path for path in ROOT.glob("experiments/*/*.py") if "__main__" in path.read_text()}
    found = {name: importlib.util.find_spec(f"experiments.{name}") for name in EXPERIMENTS}
    assert {Path(spec.origin) for spec in found.values()} == scripts
    assert {device for _, device in EXPERIMENTS.values()} <= {"cpu", "cuda", "tpu", "ascend"}
    pages = "".join(page.read_text() for page in (*ROOT.glob("docs/*"), *ROOT.glob("results/*.md")))
    assert set(re.findall(r"python -m experiments\.(\w+)", pages)) <= set(found)


def test_a_script_runs_by_the_name_of_its_table_with_its_flags(results):
    command = [sys.executable, "-m", "experiments.case_list_agreement", "--timeout", "5"]
    assert subprocess.run(command, cwd=ROOT).returncode == tables.NOT_RUN
    assert "no case list was given" in (results / "case_list_agreement.md").read_text()


def test_an_agreement_table_is_written_only_when_our_kernel_ran(results, monkeypatch):
    rows = agreement.compare([small("b"), small("a", scale=1.0)], kernel("right"))
    assert [(row["case"], row["verdict"]) for row in rows] == [("b", "pass"), ("a", "unsupported")]
    assert agreement.publish("t", "Title", rows, "") == 0 and not list(results.iterdir())
    monkeypatch.setattr(agreement, "SUBJECT", rows[0]["backend"])
    rows[0] |= {"verdict": "mismatch", "ok": False}
    assert agreement.publish("t", "Title", rows, "") == 1
    assert "1 mismatch, 1 unsupported" in (results / "t.md").read_text()
