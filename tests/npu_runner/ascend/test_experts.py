"""The expert layer and the grouped matmul on the stand-ins: the runner's calls, and recordings."""

from pathlib import Path

import pytest

from lab.compare.rows import skipped_calls
from lab.ops import OPS, recipe
from npu_runner.store import Store
from tests.lab.test_ops import rows_of
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.workloads import SOCS
from tests.npu_runner.capture.test_record import agreeing_cases

HALF = {"dtype": "float16"}
# Each case's op, sample and changes; and part of what ran it, or of why nothing did
RUNS = {
    "plain": ("moe", "default", {"T": 8}, "npu_grouped_matmul, npu_swiglu, npu_grouped_matmul"),
    "clipped": ("moe", "gpt-oss", {}, "npu_clipped_swiglu"),
    "clipped-fp16": ("moe", "gpt-oss", HALF, "npu_clipped_swiglu"),
    "weight-only": ("moe", "int8", {}, "the activation in torch"),
    "w8a8": ("moe", "w8a8", {}, "npu_dequant_swiglu_quant"),
    "w8a8-narrow": ("moe", "w8a8", {"I": 48, **HALF}, "npu_swiglu, npu_dynamic_quant"),
    "fp8": ("moe", "fp8-blocks", {}, "its 8-bit weights are int8"),
    "gradients": ("moe", "gradients", {}, "no gradient"),
    "rows": ("grouped_matmul", "gradients", {"grad": False}, "npu_grouped_matmul"),
    "rows-int8": ("grouped_matmul", "int8", {}, "npu_grouped_matmul"),
    **{
        f"rows-w8a8-{dtype}": ("grouped_matmul", "w8a8", {"out_dtype": dtype}, "npu_grouped_matmul")
        for dtype in ("bfloat16", "float16", "float32")
    },
    "sqrtsoftplus": ("router", "sqrtsoftplus", {}, "_C_ascend.moe_gating_top_k_hash"),
    "best-of-group": ("router", "best-of-group", {}, "npu_moe_gating_top_k"),
}


@pytest.fixture(scope="module")
def folder(on_standins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    made = (
        recipe.drawn(OPS[op], name, **{**OPS[op].samples[sample], **changes})
        for name, (op, sample, changes, _) in RUNS.items()
    )
    store_of(folder / "given", *made)
    script, variables = Path(__file__).with_name("recorded_experts.py"), {"RECORDED_FOLDER": folder}
    on_standins([{"soc": SOCS["910B"], "script": script, "environment": variables}])
    return folder


def test_the_runner_calls_the_ops_of_vllm_ascend_and_passes(folder):
    store = Store(folder / "given")
    for name, row in rows_of(store, "ascend").items():
        is_refused = name in ("fp8", "gradients")
        assert row["verdict"] == ("unsupported" if is_refused else "pass"), (name, row["reason"])
        assert RUNS[name][3] in (row["reason"] or store.read_run(name, "ascend").op_called)


@pytest.mark.parametrize(
    ("name", "matmuls", "params"),
    [
        ("plain", 2, {}),
        ("gpt-oss", 1, {"swiglu_alpha": 1.702, "swiglu_limit": 1.0, "up_bias": 1.0}),
        ("dequantised", 2, {"w8a8": True}),
        ("fused", 1, {"w8a8": True, "swiglu_limit": 1.5}),
        ("rounded-first", 1, {"w8a8": True, "swiglu_limit": 1.5}),
    ],
)
def test_a_layer_is_stored_whole_beside_its_matmuls(folder, name, matmuls, params):
    *products, layer = agreeing_cases(folder / name)
    assert [case.op for case in products] == ["grouped_matmul"] * matmuls
    assert (layer.op, layer.params) == ("moe", params)
    assert not skipped_calls(Store(folder / name))


@pytest.mark.parametrize(("name", "last"), [("unknown", "grouped"), ("overwritten", "swiglu")])
def test_a_layer_with_an_unknown_step_is_listed(folder, name, last):
    assert [case.op for case in agreeing_cases(folder / name)] == ["grouped_matmul"] * 2
    (row,) = skipped_calls(Store(folder / name))
    assert f"does not know follows its npu_{last}" in row["reason"]


def test_deepseeks_routers_are_stored(folder):
    v4, v2 = agreeing_cases(folder / "routers")
    assert (v4.params["scoring"], v2.params["group_score"]) == ("sqrtsoftplus", "max")
    assert v4.format_version == v2.format_version == 3
