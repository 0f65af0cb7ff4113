"""The GPU kernels: in the interpreter with race detection, lowered for CUDA, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa.moe.gpu import sort, tiling
from tests.jax_internals import record_races
from tests.pallas_fa.moe import layers
from tests.pallas_fa.moe.layers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    by_block,
    by_channel,
    check_layer,
    check_product,
    make_layer,
    make_product,
)

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu


@pytest.fixture
def interpreted(monkeypatch):
    records = record_races("gpu", monkeypatch)
    yield {"backend": "gpu", "interpret": True}
    assert records
    assert not any(record.races_found for record in records)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((30, 72, 40, 3, 2), {"bias": True}),
        pytest.param((1, 128, 128, 3, 2), {"w_dtype": FP8, "blocks": by_block}, marks=SLOW),
        pytest.param((24, 264, 136, 3, 2), {"pair": True, "dtype": FP16}, marks=SLOW),
        pytest.param((9, 48, 80, 4, 3), {"w_dtype": INT8, "blocks": by_channel}, marks=SLOW),
    ],
)
def test_the_layer_in_the_interpreter(shape, options, interpreted):
    check_layer(make_layer(*shape, **options), activation=layers.GPT_OSS, **interpreted)


def one_token():
    """Both of its matmuls are split along their depth, on enough SMs."""
    return make_layer(1, 384, 256, 5, 3, w_dtype=FP8, blocks=by_block, bias=True)


def test_split_k_in_the_interpreter(interpreted, monkeypatch):
    monkeypatch.setattr(tiling, "_splits", lambda *sizes: sizes[-1] // 128)
    check_layer(one_token(), **interpreted)


def test_int8_rows_in_the_interpreter(interpreted):
    check_product(layers.with_8_bit_rows([0, 17, 3], 24, 144, 48, INT8, FP32), **interpreted)


@SLOW
@pytest.mark.parametrize("sizes", [[0, 37, 3], [20, -1, 2**31 - 1]])
def test_the_grouped_matmul_in_the_interpreter(sizes, interpreted):
    check_product(make_product(sizes, 50, 72, 24), **interpreted)


def check_sort(tokens, k, experts, interpret):
    indices = make_layer(tokens, 1, 1, experts, k, skew=0.7)["indices"]
    run = jax.jit(lambda indices: sort.sort(indices, experts, [32], interpret))
    rows, positions, groups = jax.device_get(run(indices))
    present = (indices >= 0) & (indices < experts)
    order = np.argsort(np.where(present, indices, experts), None, stable=True)[: present.sum()]
    assert (rows[: len(order)] == order // k).all()
    assert (positions.ravel()[order] == np.arange(len(order))).all()
    assert (positions[~present] == -1).all()
    sizes = np.bincount(indices[present], minlength=experts)
    assert (groups.offsets == np.cumsum([0, *sizes])).all()
    tiles, total = groups.schedules[32]
    assert (tiles[: total.item(), 0] == np.repeat(np.arange(experts), -(-sizes // 32))).all()


def test_the_sort_is_stable_across_thread_blocks(interpreted):
    check_sort(400, 3, 130, interpret=True)


def every_primitive(gate, up):
    smooth = jax.nn.gelu(gate, approximate=False) + jax.nn.gelu(up) + jax.nn.softplus(gate)
    rough = jnp.where((gate > up) | ~(up <= 1), jax.nn.relu(gate) ** 2, jnp.sin(up))
    rough += jax.lax.clamp(-9.0, up, 9.0) * jax.lax.stop_gradient(jnp.sign(gate))
    size = jnp.float32(1) + jnp.square(gate) + abs(up)
    return (
        smooth
        + rough
        + jax.lax.rsqrt(size) / size
        + jnp.log(jnp.sqrt(size))
        + jax.lax.erf(jnp.exp2(-size))
    )


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, layers.GPT_OSS),
        pytest.param({"bias": True}, every_primitive, marks=SLOW),
        ({"w_dtype": FP8, "blocks": by_block}, None),
    ],
)
def test_it_lowers_for_cuda(options, activation):
    layer = make_layer(8, 128, 128, 4, 2, **options)
    step = functools.partial(layers.run_layer, activation=activation, backend="gpu")
    traced = jax.jit(step).trace(layer, layers.cotangent(layer) if activation else None)
    assert "moe_up" in traced.lower(lowering_platforms=("cuda",)).as_text()


def random_layer(seed):
    rng = np.random.default_rng(seed)
    experts = int(rng.choice([1, 3, 8, 60]))
    tokens, k = int(2 ** rng.uniform(0, 12)), int(rng.integers(1, 9))
    tokens = 1 if seed in (3, 10) else tokens
    hidden, width = 8 * rng.integers(1, 90, 2)
    options = {"dtype": (BF16, FP16)[seed % 3 == 1], "pair": seed % 4 == 1, "bias": seed % 5 < 2}
    if seed % 2 == 0 and seed % 3:
        hidden, width = 128 * rng.integers(1, 5, 2)
        options |= {
            "w_dtype": (FP8, INT8)[seed // 2 % 2],
            "blocks": (by_block, by_channel)[seed // 4 % 2],
        }
    return make_layer(
        tokens, hidden, width, experts, k, seed=seed, skew=rng.random() ** 3, **options
    )


@GPU
@pytest.mark.parametrize(
    "seed",
    [n if n in (0, 1, 2, 3, 4, 5, 8, 10) else pytest.param(n, marks=SLOW) for n in range(18)],
)
def test_random_layers(seed):
    activation = (None, layers.GPT_OSS, None, layers.KIMI)[seed % 4]
    check_layer(random_layer(seed), gradients=seed % 6 != 3, activation=activation, backend="gpu")


@GPU
@pytest.mark.parametrize("shape", [(6000, 520, 264, 5, 3), (3000, 64, 32, 1024, 32)])
def test_many_tiles_give_the_same_bits_every_time(shape):
    layer = make_layer(*shape, skew=0.5)
    dy, step = layers.cotangent(layer), jax.jit(functools.partial(layers.run_layer, backend="gpu"))
    first, second = step(layer, dy), step(layer, dy)
    layers.assert_close(first, layers.exact_layer(layer, dy), BF16)
    assert all((first[name] == second[name]).all() for name in first)


@GPU
@SLOW
def test_every_primitive_of_an_activation():
    layer = make_layer(300, 64, 64, 4, 2)
    # Gate and up are then exact in 16 bits, so both backends fall on the same side of each jump.
    layer |= {"x": layer["x"].round(), "w_in": (layer["w_in"] * 8).round() / 8}
    layer |= {name: layer[name].astype(BF16) for name in ("x", "w_in")}

    def run(backend):
        step = functools.partial(layers.run_layer, activation=every_primitive, backend=backend)
        return jax.jit(step)(layer, layers.cotangent(layer))

    layers.assert_close(run("gpu"), jax.tree.map(layers.real, run("xla")), BF16)


@GPU
@pytest.mark.parametrize(
    ("sizes", "rows", "options"),
    [
        ([0, 5000, 1, 0, 191, 193], 6000, {}),
        ([3, -2, 2**31 - 1, 5], 70, {"dtype": FP16}),
        ([0] * 9, 40, {}),
        ([300, 7, 0, 100], 450, {"w_dtype": FP8, "blocks": (2, 3, 17)}),
    ],
)
def test_grouped_matmuls(sizes, rows, options):
    check_product(make_product(sizes, rows, 192, 272, **options), backend="gpu")


@GPU
@pytest.mark.parametrize(("dtype", "result"), [(INT8, FP32), (FP8, BF16)])
def test_8_bit_rows(dtype, result):
    product = layers.with_8_bit_rows([0, 370, 3, 129], 520, 400, 272, dtype, result)
    check_product(product, backend="gpu")


@GPU
def test_split_k():
    check_layer(one_token(), backend="gpu")


@GPU
def test_a_large_sort():
    check_sort(50001, 6, 1024, interpret=False)
