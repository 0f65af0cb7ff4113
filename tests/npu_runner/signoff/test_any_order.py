import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import lab
from tests.lab.workbench import blamed, oplab


@pytest.fixture(scope="module")
def store(tmp_path_factory, run_module):
    path = tmp_path_factory.mktemp("any_order") / "store"
    run_module("tests.npu_runner.signoff.any_order", path)
    return path


def test_a_modules_calls_pair_up_by_their_text_arguments(store):
    rows = oplab("compare", store, "--backends", "honest,wrong", "--json").rows
    assert [x["verdict"] for x in rows if x["backend"] == "honest"] == ["pass"] * 4
    assert [(x["module"], x["order"]) for x in rows if not x["ok"]] == [("table", 0)]


class Table(linen.Module):
    def __call__(self, x, rate):
        return jnp.sin(x * rate)


class Tables(linen.Module):
    @linen.compact
    def __call__(self, x, rates):
        table = Table(name="table")
        return [table(x, rate) for rate in rates]


@pytest.mark.parametrize("in_flax", [False, True])
@pytest.mark.parametrize(
    ("rates", "wrong"), [((0.5, 2.0), set()), ((0.5, 2.2), {"table"}), ((2.0, 0.5), {"Model"})]
)
def test_a_jax_ports_calls_pair_up_by_their_results(store, in_flax, rates, wrong):
    head = np.load(store.with_name("head.npz"))

    def port(x):
        if in_flax:
            full, local = Tables().apply({}, x, rates)
        else:
            full, local = (lab.tap("table", jnp.sin(x * rate)) for rate in rates)
        return (local - full) @ head["weight"].T + head["bias"]

    lab.replay(store, jax.jit(port))
    assert blamed(store) == wrong
