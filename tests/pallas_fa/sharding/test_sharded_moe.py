"""The expert layer and the grouped matmul on 8 CPU devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P

from tests.pallas_fa.moe import layers
from tests.pallas_fa.moe.layers import FP32, INT8, make_layer
from tests.pallas_fa.sharding.meshes import AUTO, EXPLICIT, make_mesh, place, run

QUANTISED = {"w_dtype": INT8, "blocks": lambda experts, depth, width: (experts, 2, width)}


def specs(layer, tokens=None, experts=None, width=None):
    known = dict.fromkeys(("x", "weights", "indices"), P(tokens))
    known |= {"w_in": P(experts, None, width), "w_out": P(experts, width), "b_out": P(experts)}
    known |= {"b_in": P(experts), "w_in_scale": known["w_in"], "w_out_scale": known["w_out"]}
    return {name: jax.tree.map(lambda _, n=name: known[n], x) for name, x in layer.items()}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"tokens": "data", "experts": "model"}, {"bias": True}),
        ({"experts": "model", "width": "data"}, {"pair": True, **QUANTISED}),
        pytest.param(
            {"tokens": "data", "width": "model"},
            {"pair": True, "bias": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_only_sums_are_communicated(kind, axes, options):
    layer, mesh = make_layer(12, 16, 8, 8, 2, dtype=FP32, **options), make_mesh(kind)
    dy = None if "w_dtype" in options else layers.cotangent(layer)
    placed = place(mesh, layer, specs(layer, **axes))
    with jax.set_mesh(mesh):
        results, used = run(
            layers.run_layer, placed, dy if dy is None else place(mesh, dy, P("data"))
        )
    layers.assert_close(results, layers.exact_layer(layer, dy), FP32)
    assert used - ({"all-gather"} if "width" in axes and "b_in" in layer else set()) == {
        "all-reduce"
    }


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("axes", [{"tokens": "model", "experts": "model"}, {"width": "model"}])
def test_no_weight_is_gathered(kind, axes):
    layer, mesh = make_layer(12, 24, 16, 8, 2, dtype=FP32), make_mesh(kind)
    placed = place(mesh, layer, specs(layer, **axes))
    compiled = jax.jit(layers.run_layer).lower(placed).compile()
    layers.assert_close(compiled(placed), layers.exact_layer(layer), FP32)
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert all("[12," in line.split("all-gather(")[0] for line in gathers)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("width", "options"),
    [("data", {}), pytest.param(("model", "data"), QUANTISED, marks=pytest.mark.slow)],
)
def test_one_w_in_trades_halves_of_its_shards(kind, width, options):
    layer, mesh = make_layer(12, 24, 16, 8, 2, dtype=FP32, **options), make_mesh(kind)
    dy = None if options else layers.cotangent(layer)
    cut = specs(layer, width=width) | {name: P() for name in layer if "scale" in name}
    with jax.set_mesh(mesh):
        results, used = run(layers.run_layer, place(mesh, layer, cut), dy)
    layers.assert_close(results, layers.exact_layer(layer, dy), FP32)
    assert options or used == {"all-reduce", "collective-permute"}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_grouped_matmul_with_sharded_weights(kind):
    product, mesh = layers.make_product([3, 0, 9, 1, 0, 4, 2, 2], 24, 8, 6, FP32), make_mesh(kind)
    dy = np.random.default_rng(0).standard_normal((24, 6), FP32)
    placed = place(mesh, product, {"x": P(), "w": P("model", None, "data"), "group_sizes": P()})
    step = functools.partial(layers.run_product, backend="xla")
    with jax.set_mesh(mesh):
        results, used = run(step, placed, place(mesh, dy, P(None, "data")))
    layers.assert_close(results, layers.exact_product(product, dy), FP32)
    assert used == {"all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_the_interpreted_kernels_on_sharded_experts(kind):
    mesh, kernel = make_mesh(kind, shape=(1, 2)), {"backend": "gpu", "interpret": True}
    layer, product = make_layer(12, 16, 8, 4, 2), layers.make_product([3, 9, 0, 4], 24, 16, 16)
    for whole, cut, step, exact in (
        (layer, specs(layer, experts="model"), layers.run_layer, layers.exact_layer),
        (
            product,
            {"x": P(), "w": P("model"), "group_sizes": P()},
            layers.run_product,
            layers.exact_product,
        ),
    ):
        dy = layers.cotangent(whole)
        with jax.set_mesh(mesh):
            results = jax.jit(functools.partial(step, **kernel))(place(mesh, whole, cut), dy)
        layers.assert_close(results, exact(whole, dy), layers.BF16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_the_sharded_kernels_lower_for_cuda(kind):
    layer, mesh = make_layer(12, 16, 8, 4, 2), make_mesh(kind, shape=(2, 2))
    placed = place(mesh, layer, specs(layer, tokens="data", experts="model"))
    with jax.set_mesh(mesh):
        traced = jax.jit(functools.partial(layers.run_layer, backend="gpu")).trace(
            placed, placed["x"]
        )
        assert "moe_d_w_in" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "gpu"])
def test_in_a_callers_shard_map(backend):
    layer, mesh = make_layer(12, 16, 8, 4, 2, bias=True), make_mesh(shape=(2, 1))
    dy, cut = layers.cotangent(layer), specs(layer, tokens="data")
    out = {"y": P("data")} | {f"d_{name}": cut[name] for name in layers.LEARNED}
    options = {"activation": layers.GPT_OSS, "backend": backend, "interpret": backend == "gpu"}
    step = functools.partial(layers.run_layer, **options)
    step = jax.shard_map(step, mesh=mesh, in_specs=(cut, P("data")), out_specs=out)
    exact = layers.exact_layer(layer, dy, layers.GPT_OSS)
    layers.assert_close(jax.jit(step)(layer, dy), exact, layers.BF16)
