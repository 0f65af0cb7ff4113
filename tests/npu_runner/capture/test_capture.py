import json

import numpy as np
import pytest

from lab import cli, reference
from npu_runner.commands.capture import parse_layers
from npu_runner.core import skipped
from npu_runner.store import Store
from tests.npu_runner.capture.test_record import agreeing_cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory, transformers_oracle):
    folder = tmp_path_factory.mktemp("capture")
    transformers_oracle("capture", folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        ("llama", {"causal": True}),
        ("gemma2", {"causal": True, "window": [7, None], "softcap": 2.0}),
        ("gpt_oss", {"causal": True, "window": [7, None]}),
        ("bert", {"causal": False}),
    ],
)
def test_a_captured_case_gives_what_the_models_own_attention_gave(folder, kind, features):
    store = Store(folder / "store")
    assert features.items() <= store.read_case(f"{kind}-layer00").params.items()
    for layer, expected in enumerate(np.load(folder / f"{kind}.npy")):
        case = store.read_case(f"{kind}-layer{layer:02d}")
        out = reference.attention(**store.read_inputs(case), **case.params)["out"]
        np.testing.assert_allclose(out.reshape(expected.shape), expected, atol=1e-4)
    assert layer == 1


@pytest.mark.parametrize(
    ("name", "cases", "says"),
    [
        ("dual_encoder", ["layer00", "vision_model-layer00"], "pixel_values"),
        ("vision_tower", ["layer00"], "vision_tower"),
        ("tokenizer_needs_a_library", ["layer00"], "noise as input_ids"),
        ("names_its_attention", ["layer00"], "noise as input_ids"),
        (
            "expert_encoder",
            ["encoder-layer00"]
            + [f"decoder-layer00{x}" for x in ("", "-cross", "-step1", "-cross-step1")],
            "SwitchTransformersTop1Router was not recorded",
        ),
    ],
)
def test_unusual_models_are_captured_and_what_is_left_out_is_said(folder, name, cases, says):
    status, said = json.loads((folder / "unusual.json").read_text())[name]
    assert status == 0 and says in said, said
    assert ("did not run" in said) == (name == "vision_tower")
    assert {case.name for case in agreeing_cases(folder / name)} == {f"m-{x}" for x in cases}


def test_a_model_that_lacks_an_input_is_refused_with_the_fix(folder):
    status, said = json.loads((folder / "unusual.json").read_text())["lacks_an_input"]
    assert status == 2 and "does not run on input_ids" in said and "--inputs" in said


def test_a_second_model_of_one_name_replaces_nothing(folder):
    report = json.loads((folder / "unusual.json").read_text())
    first, second = sorted(agreeing_cases(folder / "two_models"), key=lambda case: len(case.name))
    assert (first.name, first.source["tokens"]) == ("checkpoint-100-layer00", 3)
    assert second.source["recording"] in report["second"][1] and second.source["tokens"] == 2
    assert first.source["recording"] != second.source["recording"]
    assert first.source["model"] == "checkpoint-100"
    assert [call.module for call in skipped.read(Store(folder / "two_models"))] == ["layers.1.mlp"]
    assert report["second_by_name"][0] == 2 and "--name" in report["second_by_name"][1]


def test_a_text_is_read_whole_or_refused(folder):
    assert (
        Store(folder / "long").read_case("checkpoint-100-layer00").tensors["q"]["shape"][1] == 600
    )
    status, said = json.loads((folder / "unusual.json").read_text())["too_long"]
    assert status == 2 and "701 tokens" in said and "--max-tokens 700" in said


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_a_decode_step_after_an_image_is_the_whole_inputs_last_row(folder, kind):
    report = json.loads((folder / "unusual.json").read_text())
    assert report[f"{kind}-1"][0] == 0, report[f"{kind}-1"]
    whole, step = (Store(folder / f"{kind}-{steps}") for steps in (0, 1))
    wanted = whole.read_inputs(whole.read_case("m-layer00"))
    got = step.read_inputs(step.read_case("m-layer00-step1"))
    np.testing.assert_allclose(got["q"], wanted["q"][:, -1:], atol=1e-5)
    np.testing.assert_allclose(got["k"], wanted["k"], atol=1e-5)
    assert report[f"{kind}-4"][0] == 2 and "image features" in report[f"{kind}-4"][1]


def test_oplab_capture_stores_the_chosen_layers_of_a_text_file(folder, tmp_path, capfd):
    text = tmp_path / "a text.txt"
    text.write_text("w5 w6\r\nw7 w8 w9\r\n", "utf-16")
    flags = ["--text-file", text, "--layers", "1", "--max-tokens", "4", "--name", "-mine", "--json"]
    assert cli.main(["capture", *map(str, [folder / "llama", "--store", tmp_path, *flags])]) == 0
    (row,) = json.loads(capfd.readouterr().out)
    assert (row["case"], row["tokens"], row["heads"], row["kv_heads"]) == ("-mine-layer01", 4, 4, 2)
    assert Store(tmp_path).read_case(row["case"]).tensors["k"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--layers", "3-1"], "--layers"),
        (["--text", " "], "empty"),
        (["--text-file", "missing.txt"], "missing.txt"),
        (["--name", "../up"], "slash"),
        (["--dtype", "int8"], "bfloat16"),
        (["--backends", "nosuch"], "nosuch"),
        (["--repeats", "3"], "--backends"),
        (["--text", "a", "--inputs", "x.safetensors"], "not both"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(tmp_path, capfd, flags, named):
    assert cli.main(["capture", str(tmp_path), "--store", str(tmp_path / "store"), *flags]) == 2
    error = capfd.readouterr().err
    assert named in error and "Traceback" not in error
    assert not (tmp_path / "store").exists()


def test_layer_lists():
    assert parse_layers("0, 7,20 - 22") == {0, 7, 20, 21, 22}
    assert parse_layers("All") is None
