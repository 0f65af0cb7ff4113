import pytest

from experiments.faults import own_ops, user_ops


@pytest.mark.parametrize("name", user_ops.OPS)
def test_honest_kernels_pass_and_faults_are_caught_or_marked(name):
    found = own_ops.count(user_ops.OPS[name], range(1))
    assert found["caught"] and not found["false alarms"] and not found["unmarked"]
