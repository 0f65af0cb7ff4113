from npu_runner.core import coverage
from npu_runner.store import Store
from tests.lab.workbench import oplab


def test_the_cause_is_named_in_each_op_with_no_copy_of_the_weights(tmp_path, run_module):
    run_module("tests.npu_runner.signoff.faulty_ops", tmp_path)
    rows = (x for store in tmp_path.iterdir() for x in oplab("explain", store, "--json").rows)
    causes = [(row["backend"], row["cause"]) for row in rows if not row["ok"]]
    assert len(causes) == 5 and all(planted == found for planted, found in causes)

    calls = coverage.calls_of(Store(tmp_path / "qwen3_5_moe"), "golden")
    experts = [x for x in map(calls.read_case, calls.case_names()) if x.op == "moe"]
    assert [tuple(x.tensors["w_in"]["shape"]) for x in experts] == [(8, 8, 64)] * 2
