from tests.npu_runner.capture.test_record import agreeing_cases


def test_flas_gates_and_layouts_become_the_librarys(tmp_path, run_module):
    run_module("tests.npu_runner.capture.delta_rule", tmp_path)
    first, second = (case.params for case in agreeing_cases(tmp_path))
    assert first == {"layout": "TND", "normalize_qk": True, "return_state": True}
    assert second == first | {"return_state": False, "scale": 0.5}
