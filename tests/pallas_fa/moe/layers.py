"""Random expert layers, their results in float64, and the comparison with those."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa

BF16, FP16, FP32, FP8, INT8 = jnp.bfloat16, np.float16, np.float32, jnp.float8_e4m3fn, np.int8
LEARNED = ("x", "w_in", "w_out", "weights", "b_in", "b_out")


def _in_both(function):
    """An activation in JAX, with the same in NumPy as its attribute."""

    def activation(gate, up):
        return function(jnp, gate, up)

    activation.exact = lambda gate, up: function(np, gate, up)
    return activation


SWIGLU = _in_both(lambda xp, g, u: g / (1 + xp.exp(-g)) * u)
GPT_OSS = _in_both(
    lambda xp, g, u: (
        xp.minimum(g, 7) / (1 + xp.exp(-1.702 * xp.minimum(g, 7))) * (xp.clip(u, -7, 7) + 1)
    )
)
KIMI = _in_both(lambda xp, g, u: 4 * xp.tanh(g / 4) / (1 + xp.exp(-g)) * 25 * xp.tanh(u / 25))


def stored(rng, shape, dtype, blocks=None):
    """Weights that keep their input's scale, and for 8-bit ones a scale of the shape `blocks`."""
    values, size = rng.standard_normal(shape, FP32), shape[1] ** -0.5
    if blocks is None:
        return (values * size).astype(dtype), None
    scale = rng.uniform(0.5, 1.5, blocks) * size / 30
    return (values * 30).clip(-127, 127).astype(dtype), scale.astype(FP32)


def make_layer(tokens, hidden, width, experts, k, *, dtype=BF16, pair=False, bias=False, **more):
    """Keywords of `moe`. Expert 1 is empty and the last is crowded. Padding holds NaN."""
    rng = np.random.default_rng(more.pop("seed", 0))
    w_dtype, blocks = more.pop("w_dtype", dtype), more.pop("blocks", lambda *_: None)

    def normal(*shape):
        return rng.standard_normal(shape, FP32).astype(dtype)

    def weight(*shape):
        return stored(rng, shape, w_dtype, blocks(*shape))

    indices = rng.integers(-1, experts + 1, (tokens, k), np.int32)
    indices[(indices == 1) | (rng.random(indices.shape) < more.pop("skew", 0.2))] = experts - 1
    indices[0, 0], indices[3::11] = 0, -7
    x, weights = normal(tokens, hidden), rng.uniform(0.5, 1, (tokens, k))
    weights = weights.astype(dtype if pair else FP32)
    x[3::11], weights[(indices < 0) | (indices >= experts)] = np.nan, np.nan
    w_in, w_in_scale = weight(experts, hidden, 2 * width)
    if pair:
        w_in, w_in_scale = zip(*(weight(experts, hidden, width) for _ in range(2)), strict=True)
    layer = {"x": x, "w_in": w_in, "weights": weights, "indices": indices}
    layer["w_out"], w_out_scale = weight(experts, width, hidden)
    if w_out_scale is not None:
        layer |= {"w_in_scale": w_in_scale, "w_out_scale": w_out_scale}
    if bias:
        layer |= {"b_in": normal(experts, 2 * width), "b_out": normal(experts, hidden)}
    assert not more
    return layer


def cotangent(layer):
    """NaN for the tokens that are padding."""
    dy = np.random.default_rng(1).standard_normal(layer["x"].shape, FP32)
    return np.where(np.isnan(layer["x"].astype(FP32)), np.nan, dy).astype(layer["x"].dtype)


def real(values, scale=None):
    if isinstance(values, tuple):
        return np.concatenate(list(map(real, values, scale or (None, None))), -1)
    values = np.asarray(values).astype(np.float64)
    if scale is None:
        return values
    block = np.ix_(*(np.arange(n) * m // n for n, m in zip(values.shape, scale.shape, strict=True)))
    return values * real(scale)[block]


def exact_layer(layer, dy=None, activation=SWIGLU):
    """y, and given dy every gradient. The activation's derivative is a central difference."""
    x, weights, act = real(layer["x"]), real(layer["weights"]), activation.exact
    w_in, w_out = (real(layer[name], layer.get(f"{name}_scale")) for name in ("w_in", "w_out"))
    b_in, b_out = real(layer.get("b_in", 0 * w_in[:, 0])), real(layer.get("b_out", 0 * w_out[:, 0]))
    y = np.zeros_like(x)
    d = dict(zip(LEARNED, map(np.zeros_like, (x, w_in, w_out, weights, b_in, b_out)), strict=True))
    for e in range(len(w_in)):
        token, slot = np.nonzero(layer["indices"] == e)
        gate, up = np.hsplit(x[token] @ w_in[e] + b_in[e], 2)
        out, weight = act(gate, up) @ w_out[e] + b_out[e], weights[token, slot, None]
        np.add.at(y, token, weight * out)
        if dy is not None:
            own, h = real(dy[token]), 1e-6
            slopes = act(gate + h, up) - act(gate - h, up), act(gate, up + h) - act(gate, up - h)
            d_hidden = np.tile(weight * own @ w_out[e].T, 2) * np.hstack(slopes) / (2 * h)
            np.add.at(d["x"], token, d_hidden @ w_in[e].T)
            d["weights"][token, slot] = (own * out).sum(1)
            d["w_in"][e], d["b_in"][e] = x[token].T @ d_hidden, d_hidden.sum(0)
            d["w_out"][e], d["b_out"][e] = act(gate, up).T @ (weight * own), (weight * own).sum(0)
    return {"y": y} | {f"d_{name}": d[name] for name in layer.keys() & d if dy is not None}


def run_layer(layer, dy=None, **keywords):
    if dy is None:
        return {"y": pallas_fa.moe(**layer, **keywords)}
    learned = {name: layer[name] for name in LEARNED if name in layer}
    y, pull_back = jax.vjp(lambda own: pallas_fa.moe(**layer | own, **keywords), learned)
    return {"y": y} | {f"d_{name}": x for name, x in pull_back(dy)[0].items()}


def make_product(sizes, rows, depth, width, dtype=BF16, w_dtype=None, blocks=None):
    """Keywords of `grouped_matmul`. The rows after the last group hold NaN."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, depth), FP32).astype(dtype)
    x[np.maximum(sizes, 0).sum() :] = np.nan
    w, scale = stored(rng, (len(sizes), depth, width), w_dtype or dtype, blocks)
    return {"x": x, "w": w, "group_sizes": np.int32(sizes)} | ({"w_scale": scale} if blocks else {})


def with_8_bit_rows(sizes, rows, depth, width, dtype, result):
    """The scales of the rows after the last group are NaN."""
    product = make_product(sizes, rows, depth, width, w_dtype=dtype, blocks=(len(sizes), 1, width))
    x, scale = stored(np.random.default_rng(2), (rows, depth), dtype, (rows, 1))
    scale[sum(sizes) :] = np.nan
    return product | {"x": x, "x_scale": scale, "w_scale": product["w_scale"].astype(result)}


def exact_product(product, dy=None):
    x, w = real(product["x"], product.get("x_scale")), real(product["w"], product.get("w_scale"))
    y, dx, dw, start = np.zeros((len(x), w.shape[2])), np.zeros_like(x), np.zeros_like(w), 0
    for e, size in enumerate(np.maximum(product["group_sizes"], 0).tolist()):
        rows, start = slice(start, start + size), start + size
        y[rows] = x[rows] @ w[e]
        if dy is not None:
            dx[rows], dw[e] = real(dy[rows]) @ w[e].T, x[rows].T @ real(dy[rows])
    return {"y": y} if dy is None else {"y": y, "d_x": dx, "d_w": dw}


def run_product(product, dy=None, **keywords):
    if dy is None:
        return {"y": pallas_fa.grouped_matmul(**product, **keywords)}
    y, pull_back = jax.vjp(
        lambda x, w: pallas_fa.grouped_matmul(x, w, product["group_sizes"], **keywords),
        product["x"],
        product["w"],
    )
    return dict(zip(("y", "d_x", "d_w"), (y, *pull_back(dy)), strict=True))


def assert_close(results, exact, dtype):
    """Within one epsilon overall and two at worst. Float32 gets 16 times that, for its sums."""
    epsilon = float(jnp.finfo(dtype).eps) * (16 if dtype == FP32 else 1)
    assert results.keys() == exact.keys()
    for name, wanted in exact.items():
        error = real(results[name]) - wanted
        assert np.linalg.norm(error) <= epsilon * np.linalg.norm(wanted), name
        assert np.abs(error).max() <= 2 * epsilon * np.abs(wanted).max(), name
        assert not error[wanted == 0].any(), f"{name} is not zero where nothing is added"


def check_layer(layer, gradients=True, activation=None, **keywords):
    dy = cotangent(layer) if gradients and "w_out_scale" not in layer else None
    results = jax.jit(lambda *xs: run_layer(*xs, activation=activation, **keywords))(layer, dy)
    assert results["y"].dtype == layer["x"].dtype
    assert_close(results, exact_layer(layer, dy, activation or SWIGLU), layer["x"].dtype)
    return results


def check_product(product, **keywords):
    dy = None
    if "w_scale" not in product:
        dy = cotangent({"x": product["x"][:, :1].repeat(product["w"].shape[2], 1)})
    results = jax.jit(lambda *xs: run_product(*xs, **keywords))(product, dy)
    assert_close(results, exact_product(product, dy), results["y"].dtype)
    return results


def by_channel(experts, depth, width):
    return experts, 1, width


def by_block(experts, depth, width):
    return experts, depth // 128, width // 128
