import dataclasses

import pytest

from examples.qwen.sign_off import TINY
from experiments import tables
from experiments.model import speed
from experiments.model.job import Shape

CONFIG = dataclasses.replace(TINY, layer_types=("linear_attention", "full_attention"))


@pytest.mark.slow
def test_all_contenders_compute_the_same_model(tmp_path, monkeypatch, runner_python):
    monkeypatch.setenv(tables.RESULTS_VARIABLE, str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    inference = {"prefill": Shape(1, 0, 256), "one": Shape(1, 16, 1), "four": Shape(4, 16, 1)}
    parts = ({"training": Shape(1, 0, 256)}, True), (inference, False)
    jobs = [speed.make_job(name, CONFIG, *part) for part in parts for name in speed.CONTENDERS]
    assert speed.write(jobs, []) == 0
    rows = tables.read(speed.NAME)["rows"]
    assert [row["case"] for row in rows] == [*inference, "training"]
    assert all(row["difference"] < 0.02 for row in rows)


def test_the_ratio_is_to_the_best_peer_and_a_wrong_result_stops_the_table():
    job = speed.make_job("ours", CONFIG, {"prefill": Shape(1, 0, 8)}, False)
    times = {"ours": 2.0, "jax": 7.0, "transformers": 5.0}
    measured = {name: {"ms": [ms], "result": [1.0, 2.0]} for name, ms in times.items()}
    assert speed.summary("prefill", job, measured)["ratio"] == 2.5
    without_one = {name: measured[name] for name in ("ours", "jax")}
    assert speed.summary("prefill", job, without_one)["ratio"] is None
    measured["transformers"]["result"] = [1.0, float("nan")]
    with pytest.raises(SystemExit, match="ours differs"):
        speed.summary("prefill", job, measured)
