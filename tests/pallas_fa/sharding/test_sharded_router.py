"""The router on 8 CPU devices, with its tokens cut."""

import jax
import numpy as np
import pytest
from jax import P

import lab
from pallas_fa import route
from tests.pallas_fa.sharding.meshes import AUTO, EXPLICIT, make_mesh, place, run

RNG = np.random.default_rng(0)
LOGITS, BIAS = RNG.standard_normal((16, 9), "f4"), RNG.standard_normal(8, "f4") / 8
COTANGENTS = RNG.standard_normal((16, 2), "f4"), RNG.standard_normal((16, 1), "f4")
TOKENS = P(("data", "model"))


@pytest.mark.parametrize(("kind", "manual"), [(AUTO, False), (EXPLICIT, False), (AUTO, True)])
def test_routing_and_its_gradient_stay_on_each_device(kind, manual):
    def step(logits, bias, cotangents):
        def weights(logits):
            routed, indices, shared = route(logits, bias, 2, n_shared=1, backend="xla")
            return (routed, shared), indices

        (routed, shared), pull_back, indices = jax.vjp(weights, logits, has_aux=True)
        outputs = {"routed_weights": routed, "indices": indices, "shared_weights": shared}
        return outputs | {"dlogits": pull_back(cotangents)[0]}

    mesh, specs = make_mesh(kind), (TOKENS, P(), TOKENS)
    if manual:
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=TOKENS)
    outputs, used = run(step, *place(mesh, (LOGITS, BIAS, COTANGENTS), specs))
    cotangents = dict(zip(("drouted_weights", "dshared_weights"), COTANGENTS, strict=True))
    lab.check_route(outputs, LOGITS, BIAS, 2, n_shared=1, **cotangents)
    assert not used


def test_the_interpreted_kernel_under_vmap():
    def mapped(logits):
        return route(logits, BIAS, 2, n_shared=1, backend="gpu", interpret=True)

    logits = place(make_mesh(shape=(2, 1)), LOGITS.reshape(2, 8, 9), P("data"))
    outputs = [np.concatenate(np.asarray(x)) for x in jax.vmap(mapped)(logits)]
    lab.check_route(tuple(outputs), LOGITS, BIAS, 2, n_shared=1)
