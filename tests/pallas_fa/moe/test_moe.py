"""The front doors, on the xla backend: results, transforms, lowering and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_fa
from tests.pallas_fa.moe import layers
from tests.pallas_fa.moe.layers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    check_layer,
    check_product,
    make_layer,
    make_product,
)

SMALL = 20, 16, 8, 4, 2


@pytest.mark.parametrize(
    ("shape", "options", "activation"),
    [
        ((37, 20, 11, 5, 3), {"dtype": FP32, "bias": True}, layers.GPT_OSS),
        ((30, 16, 24, 3, 1), {"dtype": FP16, "pair": True, "skew": 1}, layers.KIMI),
        ((1, 32, 16, 40, 4), {}, None),
        (SMALL, {"dtype": FP32, "w_dtype": INT8, "blocks": layers.by_channel, "pair": True}, None),
        ((9, 16, 12, 4, 2), {"w_dtype": FP8, "blocks": lambda e, k, n: (2, 4, n // 8)}, None),
    ],
)
def test_the_layer_is_its_formula(shape, options, activation):
    check_layer(make_layer(*shape, **options), activation=activation, backend="xla")


@pytest.mark.parametrize("sizes", [[0, 17, 0, 3], [0, 0, 0, 0], [9, -4, 2**31 - 1, 2**31 - 1]])
def test_the_grouped_matmul_is_its_formula(sizes):
    check_product(make_product(sizes, 26, 12, 10, FP32), backend="xla")


@pytest.mark.parametrize("blocks", [(3, 1, 10), (1, 2, 5)])
def test_8_bit_rows_have_a_scale_each(blocks):
    product = make_product([5, 0, 9], 16, 12, 10, w_dtype=INT8, blocks=blocks)
    x, scale = layers.stored(np.random.default_rng(2), (16, 12), INT8, (16, 1))
    scale[14:] = np.nan
    assert check_product(product | {"x": x, "x_scale": scale})["y"].dtype == FP32


@pytest.mark.parametrize("ragged", [False, True])
def test_the_tpu_form_is_right_and_lowers(ragged, monkeypatch):
    layer = make_layer(*SMALL[:3], 5 + ragged, 2, dtype=FP32, bias=True)
    if ragged:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, tpu, default: tpu(*xs))
        check_layer(layer)
        return
    traced = jax.jit(layers.run_layer).trace(layer, layers.cotangent(layer))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "ragged_dot" in text
    assert "mosaic" not in text


def test_xla_does_not_multiply_by_every_expert():
    def products(jaxpr, trips=1):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield trips * equation.invars[0].aval.size * equation.outvars[0].aval.shape[-1]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from products(inner, trips * equation.params.get("length", 1))

    tokens, hidden, width, _, k = shape = 512, 16, 8, 32, 2
    traced = jax.make_jaxpr(layers.run_layer)(make_layer(*shape))
    assert 1 <= sum(products(traced.jaxpr)) / (3 * tokens * k * hidden * width) <= 2


def test_no_tokens():
    layer = make_layer(*SMALL)
    layer |= {name: layer[name][:0] for name in ("x", "weights", "indices")}
    results = layers.run_layer(layer, layer["x"])
    assert results["y"].shape == (0, 16)
    assert not results["d_w_in"].any()
    assert pallas_fa.grouped_matmul(**make_product([0, 0], 0, 8, 24)).shape == (0, 24)


def test_a_64_bit_index_does_not_wrap_into_range():
    layer = make_layer(*SMALL)
    y = pallas_fa.moe(**layer | {"indices": layer["indices"] + np.int64(2**32)})
    assert not y.any()


def test_vmap_under_strict_settings():
    layer = make_layer(*SMALL, bias=True)
    dy = layers.cotangent(layer)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        mapped = jax.vmap(lambda x: layers.run_layer(layer | {"x": x}, dy))
        results = mapped(np.stack([-layer["x"], layer["x"]]))
    layers.assert_close({n: x[1] for n, x in results.items()}, layers.exact_layer(layer, dy), BF16)


def test_only_the_preactivation_is_saved_and_checkpoint_can_keep_it(capsys):
    layer = jax.device_put(make_layer(*SMALL))

    def saved(function):
        jax.ad_checkpoint.print_saved_residuals(function, layer)
        lines = capsys.readouterr().out.splitlines()
        return [line.split()[0] for line in lines if "argument" not in line and "i32" not in line]

    def run(layer):
        return pallas_fa.moe(**layer)

    assert "bf16[40,2,8]" in saved(jax.checkpoint(run, policy=pallas_fa.checkpoint_policy))
    assert not saved(jax.checkpoint(run))
    assert [name for name in saved(run) if "[40" in name or "[20" in name] == ["bf16[40,2,8]"]


ONES = np.ones((4, 1, 16), FP32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [[1.0]]}, "x is a list"),
        ({"x": np.zeros((2, 10, 16), BF16)}, r"x has shape \(2, 10, 16\); it must be \(T, H\)"),
        ({"w_out": np.zeros((4, 16, 8), BF16)}, "w_out has shape .* x makes H 16"),
        ({"w_in": np.zeros((4, 16, 8), BF16)}, r"\(E, H, 2I\), and w_out makes 2I 16"),
        ({"w_in": np.zeros((4, 16, 16), FP32)}, "w_in has dtype float32; it must be bfloat16 or"),
        ({"w_in": (np.zeros((4, 16, 8), BF16),)}, "one array or a pair"),
        ({"indices": np.zeros((20, 2), FP32)}, "indices has dtype float32"),
        ({"indices": np.zeros((20, 3), np.int32)}, "weights makes k 2"),
        ({"b_out": np.zeros(16, BF16)}, r"b_out has shape \(16,\)"),
        ({"w_out_scale": ONES}, "w_out_scale goes with int8 or FP8"),
        ({"w_out": np.zeros((4, 8, 16), INT8)}, "w_out_scale goes with int8 or FP8"),
        ({"w_out": np.zeros((4, 8, 16), INT8), "w_out_scale": ONES[:3]}, "each axis must divide"),
        ({"activation": "gelu"}, "activation fails on two scalars"),
        ({"activation": lambda g, u: jnp.stack([g, u])}, "must be an elementwise"),
        ({"backend": "tpu"}, "not a backend of moe"),
        ({"backend": "gpu", "activation": jnp.arctan2}, "the activation uses atan2"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        pallas_fa.moe(**make_layer(*SMALL) | changes)


def test_what_has_no_gradient_says_so():
    layer = make_layer(*SMALL, w_dtype=INT8, blocks=layers.by_channel)
    with pytest.raises(ValueError, match="no gradient with int8 or FP8"):
        jax.grad(lambda x: pallas_fa.moe(**layer | {"x": x}).sum())(layer["x"])
    with pytest.raises(ValueError, match="closes over a traced value"):
        jax.grad(lambda c: pallas_fa.moe(**layer, activation=lambda g, u: c * g).sum())(1.0)
