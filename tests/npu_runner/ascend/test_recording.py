"""`npu_runner.record` on the calls of a served model, and on every option of Ascend's ops."""

from pathlib import Path

import pytest

from lab.compare.rows import compare_case, skipped_calls
from npu_runner.store import Store
from tests.npu_runner.ascend.test_options import NAMED, named
from tests.npu_runner.ascend.workloads import SOCS
from tests.npu_runner.capture.test_record import agreeing_cases

RUNNABLE = sorted(name for name, (*_, notes) in NAMED.items() if notes is not None)


@pytest.fixture(scope="module")
def folder(on_standins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    for name in RUNNABLE:
        named(name).write(Store(folder / "given"))
    script = Path(__file__).with_name("recorded_serving.py")
    on_standins(
        [{"soc": SOCS["910B"], "script": script, "environment": {"RECORDED_FOLDER": folder}}]
    )
    return folder


def test_vllm_ascends_calls_are_stored_or_listed(folder):
    paged, infer, router, softmax, norm = agreeing_cases(folder / "serving")
    assert paged.tensors["k"]["shape"] == infer.tensors["k"]["shape"] == [3, 16, 2, 128]
    assert router.params["renormalize"] and "bias" in router.tensors
    assert not softmax.params["renormalize"]
    assert norm.params["op.aten"] == "npu.npu_rms_norm.default"
    unread, sink = (row["reason"] for row in skipped_calls(Store(folder / "serving")))
    assert "npu_ring_mla" in unread and "on a 950 it ignores its sink" in sink


def test_an_int8_decode_with_lengths_in_a_tensor_and_an_aten_op_run_again_on_the_card(folder):
    store = Store(folder / "v1")
    rows = [row for name in store.case_names() for row in compare_case(store, name)]
    assert [row["verdict"] for row in rows] == ["pass"] * 4
    case = store.read_case("call-0000")
    assert store.read_inputs(case)["seqused_kv"].tolist() == [200, 80]
    assert case.tensors["k_scale"]["shape"] == [1, 2, 4, 1, 32]


def test_each_option_that_the_runner_passes_is_read_back(folder):
    assert not skipped_calls(Store(folder / "options"))
    found = dict(zip(RUNNABLE, agreeing_cases(folder / "options"), strict=True))
    for name, tensor in {
        **{"bias": "bias", "alibi": "alibi_slopes", "dropout": "dropout_mask"},
        **{"latent-decode": "k_rope", "latent-tree": "tree_mask", "latent-nz": "kv"},
        **{"int8-nz": "k_scale", "int8-nz-tree": "tree_mask", "int8-scalar": "v_scale"},
    }.items():
        assert tensor in found[name].tensors, name


def test_a_decodes_window_is_stored_only_where_the_chip_applies_it(folder):
    (older,), (newer,) = (agreeing_cases(folder / f"decode-{chip}") for chip in ("910B", "950"))
    assert "window" not in older.params and newer.params["window"] == [3, 0]


def test_v3s_dropout_and_an_extensions_op_are_stored_and_its_newer_ops_listed(folder):
    dropped, swish = agreeing_cases(folder / "newer")
    assert dropped.params["dropout_rate"] == 0.25
    assert swish.params["op.aten"] == "_C_ascend.swish.default"
    listed = " ".join(row["reason"] for row in skipped_calls(Store(folder / "newer")))
    assert all(name in listed for name in ("sharedkv", "delta_rule_fwd_h"))
