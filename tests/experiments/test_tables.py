import importlib.util
import json

import pytest

from experiments import __main__ as everything
from experiments import agreement, tables
from lab import devices
from tests.lab.workbench import kernel, small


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


def test_every_listed_experiment_exists():
    for name, device in everything.EXPERIMENTS.items():
        assert importlib.util.find_spec(f"experiments.{name}")
        assert device in ("cpu", "cuda", "tpu", "ascend")


def test_an_agreement_table_is_written_only_when_our_kernel_ran(results, monkeypatch):
    rows = agreement.compare([small("b"), small("a", scale=1.0)], kernel("right"))
    assert [(row["case"], row["verdict"]) for row in rows] == [("b", "pass"), ("a", "unsupported")]
    assert agreement.publish("t", "Title", rows, "") == 0 and not list(results.iterdir())
    monkeypatch.setattr(agreement, "SUBJECT", rows[0]["backend"])
    rows[0] |= {"verdict": "mismatch", "ok": False}
    assert agreement.publish("t", "Title", rows, "") == 1
    assert "1 mismatch, 1 unsupported" in (results / "t.md").read_text()
