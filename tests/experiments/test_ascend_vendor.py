import pytest

from experiments.ascend import vendor


@pytest.mark.slow
def test_only_the_known_case_differs_from_huaweis_references():
    rows, _ = vendor.measure()
    if not rows:
        pytest.skip(f"the runner's Python lacks {vendor.PACKAGE}")
    assert [row["case"] for row in rows if row["agree"] == "no"] == [vendor.KNOWN_DIFFERENCE]
