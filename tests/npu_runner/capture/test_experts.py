import pytest

from lab.compare.rows import skipped_calls
from npu_runner.store import Store
from tests.npu_runner.capture.test_record import agreeing_cases

WAYS = ("eager", "grouped_mm", "batched_mm")
GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_limit": 1.5, "up_bias": 1.0}
PARAMS = {
    **{f"qwen-{way}": {} for way in WAYS},
    **{f"gpt-oss-{way}": GPT_OSS for way in WAYS},
    "v4": {"swiglu_limit": 1.5},
    "gemma4": {"activation": "gelu_tanh"},
    "softcapped": {"gate_softcap": 4.0, "up_softcap": 25.0},
    "autocast": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run_module):
    folder = tmp_path_factory.mktemp("experts")
    run_module("tests.npu_runner.capture.experts", folder)
    return folder


@pytest.mark.parametrize("name", PARAMS)
def test_a_module_of_experts_is_one_case(folder, name):
    (case,) = agreeing_cases(folder / name)
    assert (case.op, case.params) == ("moe", PARAMS[name])
    assert case.tensors["w_in"]["shape"] == [8, 32, 32]
    assert not skipped_calls(Store(folder / name))


def test_its_grouped_matmuls_are_stored_on_request(folder):
    assert [x.op for x in agreeing_cases(folder / "matmuls")] == [*["grouped_matmul"] * 2, "moe"]


def test_grouped_matmuls_count_towards_the_limit_on_weights(folder):
    assert [x.op for x in agreeing_cases(folder / "one-matmul")] == ["grouped_matmul"]


def test_llama_4s_slots_are_stored_as_tokens(folder):
    (case,) = (x for x in agreeing_cases(folder / "llama4") if x.op == "moe")
    assert case.tensors["indices"]["shape"] == [40, 1]


def test_jetmoes_loop_is_a_grouped_matmul(folder):
    (case,) = agreeing_cases(folder / "jetmoe")
    assert (case.op, case.tensors["w"]["dtype"]) == ("grouped_matmul", "bfloat16")
    assert not skipped_calls(Store(folder / "jetmoe"))


def test_an_activation_with_no_name_is_listed(folder):
    (row,) = skipped_calls(Store(folder / "relu"))
    assert "its activation is none" in row["reason"]


def test_a_large_layer_keeps_only_the_experts_that_ran(folder):
    (case,) = agreeing_cases(folder / "decode")
    assert len(case.source["experts"]) == case.tensors["b_in"]["shape"][0] == 2


def test_deepseeks_routers_are_stored(folder):
    v2, v4 = (case.params for case in agreeing_cases(folder / "routers"))
    assert {"scoring": "softmax", "group_score": "max", "top_groups": 2}.items() <= v2.items()
    assert {"scoring": "sqrtsoftplus", "renormalize": True}.items() <= v4.items()


@pytest.mark.parametrize(("name", "reason"), [("too-many", "--layers"), ("full-disk", "of disk")])
def test_weights_that_would_swamp_the_store_or_the_disk_are_listed(folder, name, reason):
    (row,) = skipped_calls(Store(folder / name))
    assert reason in row["reason"] and not list((folder / name).rglob("*.safetensors"))
