"""Sharded sequences and heads stay on their devices."""

import jax
import pytest
from jax import P

from tests.pallas_fa.delta_rule.recurrence import Case, check, program
from tests.pallas_fa.sharding import meshes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a mesh of CPUs")


@pytest.mark.parametrize(
    ("kind", "heads_k", "collectives"),
    [
        (meshes.AUTO, 4, set()),
        (meshes.EXPLICIT, 2, {"all-reduce"}),  # of the gradients of the replicated q and k
        pytest.param(meshes.AUTO, 2, {"all-reduce"}, marks=pytest.mark.slow),
        pytest.param(meshes.EXPLICIT, 4, set(), marks=pytest.mark.slow),
    ],
)
def test_a_training_step(kind, heads_k, collectives):
    case = Case((4, 3), (heads_k, 8), (8, 8), dtype="float32")
    function, arguments = program(case, backend="xla")
    keys, state = meshes.BOTH if heads_k == 4 else meshes.BATCH, P("data", "model")
    inputs = dict.fromkeys(("v", "g", "beta"), meshes.BOTH) | {"q": keys, "k": keys}
    specs = inputs | {"initial_state": state}, (meshes.BOTH, state), {"seqused_q": meshes.BATCH}
    results, found = meshes.run(function, *meshes.place(meshes.make_mesh(kind), arguments, specs))
    check(case, results)
    assert found == collectives
