import numpy as np
import pytest

from experiments.oplab import model_capture
from lab import cli
from npu_runner.store import Store
from tests.npu_runner.capture.test_record import agreeing_cases

FAMILIES = list(model_capture.FAMILIES)
QUICK = [*FAMILIES[:9], "llama4_text", "vit", "deepseek_v4", "glm_moe_dsa"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, runner_python):
    folder = tmp_path_factory.mktemp("families")
    model_capture.in_runner("tiny_models", folder, "float32", *QUICK)
    return folder


def check_whole(folder, family):
    counts = model_capture.counts(folder, family, "float32")
    assert counts["same modules"] and counts["attention calls"] and not counts["skipped"]
    assert len(agreeing_cases(folder / family / "float32")) == counts["stored"]


@pytest.mark.parametrize("family", QUICK)
def test_every_call_of_a_model_is_stored_and_agrees_with_its_own_output(folder, family):
    check_whole(folder, family)


@pytest.mark.slow
def test_further_families(tmp_path, runner_python):
    others = [family for family in FAMILIES if family not in QUICK]
    model_capture.in_runner("tiny_models", tmp_path, "float32", *others)
    for family in others:
        check_whole(tmp_path, family)


def test_cases_are_named_by_their_real_layers(folder):
    def case(name):
        return Store(folder / name.partition("-")[0] / "float32").read_case(name)

    hybrid = Store(folder / "qwen3_next" / "float32").case_names()
    assert [name for name in hybrid if name[-2:].isdigit()] == [
        "qwen3_next-layer03",
        "qwen3_next-layer07",
    ]
    linear = case("qwen3_next-layer00-gated_delta_rule-step1")
    assert linear.source["module"] == "layers.0.linear_attn" and "initial_state" in linear.tensors
    cross = case("t5-decoder-layer01-cross-step2")
    assert cross.source["module"] == "decoder.block.1.layer.1.EncDecAttention"
    step = case("gemma3_text-layer01-step2")
    assert [step.tensors[name]["shape"] for name in "qk"] == [[1, 1, 4, 32], [1, 24, 2, 32]]
    router = case("deepseek_v3-layer02-router")
    assert {"n_groups": 4, "top_groups": 2, "route_scale": 2.5}.items() <= router.params.items()


def test_sparse_attention_is_stored_as_it_is_served(folder):
    def read(name):
        store = Store(folder / name.partition("-")[0] / "float32")
        return store, (case := store.read_case(name)), store.read_inputs(case)

    for step, keys in (("", 22), ("-step2", 24)):
        store, indexer, _ = read(f"glm_moe_dsa-layer00-lightning_indexer{step}")
        chosen = store.read_outputs(indexer, store.read_run(indexer.name, "recorded-cpu"))
        for layer in (0, 1):  # the second has no indexer of its own
            _, case, inputs = read(f"glm_moe_dsa-layer0{layer}{step}")
            assert case.op == "latent_attention" and inputs["kv"].shape == (1, keys, 1, 32)
            np.testing.assert_array_equal(inputs["indices"], chosen["indices"])
        assert read(f"deepseek_v4-layer01{step}")[2].keys() == {"q", "kv", "indices", "sinks"}
        assert read(f"deepseek_v4-layer01-lightning_indexer{step}")[1].params["ratio"] == 4
    assert read("deepseek_v4-layer00")[1].params["window"] == [7, None]


@pytest.mark.slow
def test_sparse_models_on_a_padded_batch(tmp_path, run_module):
    run_module("tests.npu_runner.capture.sparse", tmp_path)
    for name, counts in {"v4": (6, 2), "v4-short": (3, 1), "sdpa": (6, 6), "eager": (6, 6)}.items():
        ops = [case.op for case in agreeing_cases(tmp_path / name)]
        assert (ops.count("latent_attention"), ops.count("lightning_indexer")) == counts


def test_one_command_captures_runs_and_compares(folder, tmp_path, capfd):
    flags = ["--name=m", "--layers=1", "--max-tokens=8", "--ops=rms_norm"]
    flags += ["--backends=xla", "--repeats=0"]
    model = str(folder / "gemma3_text" / "checkpoint")  # its RMSNorm scales by 1 + weight
    assert cli.main(["capture", model, "--store", str(tmp_path), *flags]) == 0
    text = capfd.readouterr().out
    (line,) = (line.split() for line in text.splitlines() if line.startswith("layers.1 "))
    assert line[1] == "7" and line[3::4] == ["checked"] * 2 and line[4::4] == ["(blind)"] * 2
    assert "m-layer01 (layers.1.self_attn)" in text and "No recorded call departs" in text


def test_strict_fails_on_the_modules_that_compute_what_no_case_holds(folder):
    def unchecked(family):
        return model_capture.counts(folder, family, "float32")["fails --strict at"]

    assert unchecked("qwen3_next") == "Qwen3NextGatedDeltaNet"  # for its convolution
    assert [unchecked(x) for x in ("gemma3_text", "t5", "bloom", "bert")] == [""] * 4


@pytest.mark.slow
def test_a_capture_says_that_it_stores_weights_and_can_leave_them_out(folder, tmp_path, capfd):
    flags = [str(folder / "qwen3_moe" / "checkpoint"), "--layers=0", "--max-tokens=4"]
    for gib in (0, 1):
        store = tmp_path / str(gib)
        assert cli.main(["capture", *flags, f"--store={store}", f"--max-weights-gib={gib}"]) == 0
        assert ("as you would the checkpoint" in capfd.readouterr().err) == bool(gib)
        assert any(name.endswith("-moe") for name in Store(store).case_names()) == bool(gib)
