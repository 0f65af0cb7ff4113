"""Stores that releases wrote, which every later one must open. Never write them anew."""

import json
import math
import shutil

import numpy as np
import pytest

from lab import cli
from npu_runner.store import Store, StoreError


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


@pytest.fixture
def second(repository, tmp_path):
    """Its trees are a root and five children after 20 cached keys, with a draft at its row."""
    return Store(shutil.copytree(repository / "tests/fixtures/store-v2", tmp_path / "store"))


def test_format_2_is_judged_as_it_was_or_refused(second, capsys):
    assert cli.main(["run", str(second.root), "--backends", "xla", "--repeats", "0"]) == 1
    capsys.readouterr()
    assert cli.main(["compare", str(second.root), "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)
    (refused,) = [row for row in rows if row["verdict"] not in ("pass", "unsupported")]
    assert refused["case"] == "tree-window-ragged" and "now its depth" in refused["reason"]
    passed = {(row["case"], row["backend"]) for row in rows if row["verdict"] == "pass"}
    names = ("latent", "tree-alibi", "tree-causal", "tree-window")
    assert passed >= {(name, backend) for name in names for backend in ("xla", "torch-cpu")}
    assert "own-op" in dict(passed)


def test_a_tree_is_kept_where_it_means_the_same_and_else_becomes_a_mask(second):
    assert "tree_mask" in second.read_case("tree-causal").tensors
    case = second.read_case("tree-window")
    assert set(case.tensors) == set(second.read_inputs(case)) == {"q", "k", "v", "mask"}
    out = second.read_outputs(case, second.read_run(case.name, "torch-cpu"))["out"]
    assert out[0, 5, 0, 0] == 21.75
    with pytest.raises(StoreError, match="make it anew"):
        second.read_case("tree-window-ragged")


def test_the_same_arguments_stored_today_have_format_3_and_stale_runs(second):
    old = second.read_case("tree-causal")
    new = second.write_case(old.name, old.op, old.params, second.read_inputs(old))
    manifest = json.loads((second.case_dir(old.name) / "case.json").read_text())
    assert (new.inputs_sha256, manifest["format_version"]) == (old.inputs_sha256, 3)
    assert second.read_run(old.name, "torch-cpu").stale_reason(second.read_case(old.name))


def test_a_migrated_case_runs_on_another_host(second, tmp_path, runner_python):
    ssh = tmp_path / "ssh"  # it runs the host's command here
    ssh.write_text(f'#!/bin/bash\ncd "{tmp_path}" && HOME=$PWD exec sh -c "${{@: -1}}"\n')
    ssh.chmod(0o755)
    case = str(second.case_dir("tree-window"))
    shutil.rmtree(second.run_dir("tree-window", "torch-cpu"))
    host = ["--host", "here", "--ssh", str(ssh), "--runner-python", runner_python]
    assert cli.main(["run", case, "--backends", "torch-cpu", "--repeats", "0", *host]) == 0
    assert cli.main(["compare", case]) == 0
