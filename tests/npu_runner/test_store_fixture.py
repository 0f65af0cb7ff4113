"""A store in format version 1, which every later release must open. Never write it anew."""

import json
import math
import shutil

import numpy as np
import pytest

from lab import cli
from npu_runner.store import Store


@pytest.fixture
def store(repository, tmp_path):
    return Store(shutil.copytree(repository / "tests/fixtures/store-v1", tmp_path / "store"))


def test_its_cases_and_runs_read_as_they_were_written(store):
    assert store.case_names() == ["causal-corner", "router"]
    case = store.read_case("causal-corner")
    assert case.params == {"causal": True, "window": [15, None], "return_lse": True}
    v = store.read_inputs(case)["v"]
    assert v.dtype.name == "bfloat16" and v[0, :, 0, 0].tolist() == list(range(16))

    run = store.read_run(case.name, "torch-cpu")
    assert (run.timing.timer, len(run.timing.samples_us)) == ("wall", 3)
    outputs = store.read_outputs(case, run)
    assert outputs["out"][0, :, 0, 0].tolist() == [7, 7.5]
    np.testing.assert_allclose(outputs["lse"][0, 0], [math.log(15), math.log(16)], atol=2e-4)

    outputs = store.read_outputs(store.read_case("router"), store.read_run("router", "torch-cpu"))
    assert outputs["indices"].tolist() == [[5, 1]]
    assert outputs["routed_weights"].tolist() == [[0.5, 0.5]]
    assert store.read_run("router", "torch-cuda").status == "unavailable"


def test_oplab_compare_judges_it(store, capsys):
    assert cli.main(["compare", str(store.root), "--backends", "torch-cpu", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["verdict"] for row in rows if row["backend"] == "torch-cpu"] == ["pass", "pass"]
