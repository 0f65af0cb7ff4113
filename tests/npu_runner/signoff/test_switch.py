import pytest

from tests.lab.workbench import oplab


@pytest.mark.slow
def test_a_model_that_reads_its_encoders_result_by_name_has_decode_steps(tmp_path, run_module):
    run_module("tests.npu_runner.signoff.switch", tmp_path)
    rows = oplab("compare", tmp_path, "--json").rows
    assert all(row["ok"] for row in rows) and any(x["case"].endswith("-step1") for x in rows)
