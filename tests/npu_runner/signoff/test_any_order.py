from tests.lab.workbench import oplab


def test_a_modules_calls_pair_up_by_their_text_arguments(tmp_path, run_module):
    run_module("tests.npu_runner.signoff.any_order", tmp_path / "store")
    rows = oplab("compare", tmp_path / "store", "--json").rows
    assert [x["verdict"] for x in rows if x["backend"] == "honest"] == ["pass"] * 4
    assert [(x["module"], x["order"]) for x in rows if not x["ok"]] == [("table", 0)]
