"""`dot_product_attention` against the functions of JAX and Flax that it stands in for."""

import functools
import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import dot_product_attention
from tests.pallas_fa.attention.cases import BF16, Case
from tests.pallas_fa.attention.harness import judge

RNG = np.random.default_rng(0)
HOLES = RNG.random((2, 4, 9, 13)) < 0.6
HOLES[:, :, 3] = False


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def tensors(batch=(2,), queries=9, keys=13, heads=(4, 2), dim=8, dtype=np.float32):
    key, value = normal(2, *batch, keys, heads[1], dim, dtype=dtype)
    return normal(*batch, queries, heads[0], dim, dtype=dtype), key, value


def with_gradients(function, *primals):
    def run(*primals):
        results, pull_back = jax.vjp(function, *primals)
        return results, pull_back(jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype), results))

    with jax.default_matmul_precision("highest"):
        return jax.jit(run)(*primals)


def assert_same(actual, expected):
    compare = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5, strict=True)
    jax.tree.map(compare, actual, expected)


OPTIONS = {
    "causal with more keys": ({}, {"is_causal": True, "scale": 0.7, "return_residual": True}),
    "causal with more queries": ({"keys": 5}, {"is_causal": True, "implementation": "xla"}),
    "rows past the window": ({"keys": 4}, {"local_window_size": 2, "return_residual": True}),
    "a row that the mask empties": ({"heads": (4, 1)}, {"mask": HOLES}),
    "no batch axis": (
        {"batch": ()},
        {"mask": HOLES[0, 0], "query_seq_lengths": np.int32([7]), "return_residual": True},
    ),
    "lengths of 0 and beyond the arrays": (
        {"batch": (3,)},
        {
            "query_seq_lengths": np.int32([5, 99, -1]),
            "key_value_seq_lengths": np.int32([0, 99, 6]),
            "return_residual": True,
        },
    ),
    "a bias": ({}, {"bias": normal(4, 9, 13), "is_causal": True, "return_residual": True}),
    "everything": (
        {"heads": (4, 4)},
        {
            "mask": HOLES[:, :1],
            "bias": normal(2, 1, 1, 13),
            "is_causal": True,
            "local_window_size": (3, 1),
            "query_seq_lengths": np.int32([9, 6]),
            "key_value_seq_lengths": np.int32([4, 13]),
        },
    ),
}


@pytest.mark.parametrize(("shapes", "options"), OPTIONS.values(), ids=OPTIONS)
def test_results_and_gradients_are_those_of_jax(shapes, options):
    ours, theirs = (
        with_gradients(functools.partial(function, **options), *tensors(**shapes))
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 1)) for n in range(30)]
)
def test_random_options_give_the_results_of_jax(seed):
    rng = np.random.default_rng(seed)
    batch, queries, keys, key_heads, group = map(int, rng.integers(1, [4, 20, 20, 3, 3]))
    mask_shape = np.where(rng.random(4) < 0.5, (batch, key_heads * group, queries, keys), 1)
    options = {
        "mask": rng.random(mask_shape) < 0.6,
        "scale": rng.normal(),
        "is_causal": True,
        "query_seq_lengths": rng.integers(queries + 2, size=batch, dtype=np.int32),
        "key_value_seq_lengths": rng.integers(keys + 2, size=batch, dtype=np.int32),
        "local_window_size": tuple(rng.integers(8, size=2).tolist()),
        "return_residual": True,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    shapes = {"batch": (batch,), "queries": queries, "keys": keys}
    shapes["heads"] = (key_heads * group, key_heads)
    test_results_and_gradients_are_those_of_jax(shapes, chosen)


def test_a_learned_bias():
    ours, theirs = (
        with_gradients(lambda bias, f=f: f(*tensors(), bias, HOLES), normal(1, 4, 9, 13))
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["everything", "no batch axis", "rows past the window"])
def test_float64(name):
    shapes, options = OPTIONS[name]
    with jax.enable_x64(True):
        test_results_and_gradients_are_those_of_jax(shapes | {"dtype": np.float64}, options)


def test_float64_keeps_its_precision():
    q, k, v = tensors(batch=(), heads=(1, 1), dtype=np.float64)
    weights = np.exp(q[:, 0] @ k[:, 0].T / 8**0.5)
    with jax.enable_x64(True):
        out = dot_product_attention(q, k, v)[:, 0]
    np.testing.assert_allclose(out, weights @ v[:, 0] / weights.sum(1)[:, None], rtol=1e-11)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_as_flax_asks_and_the_same_when_weights_are_sown(broadcast):
    q, v = np.zeros((2, 64, 3, 64), "f4"), np.tile(np.eye(64, dtype="f4")[:, None], (2, 1, 3, 1))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    attend = functools.partial(
        dot_product_attention, q, q, v, broadcast_dropout=broadcast, **options
    )
    weights = np.asarray(attend()) * 64 * 0.75
    np.testing.assert_allclose(weights, weights > 0.5, atol=1e-6)
    assert abs(weights.mean() - 0.75) < 0.02
    assert np.allclose(weights, weights[:1, :, :1]) == broadcast
    assert_same(attend(module=SimpleNamespace(sow=lambda *_: None)), attend())
    np.testing.assert_allclose(attend(deterministic=True), 1 / 64, rtol=1e-6)


def test_a_learned_scale():
    ours, theirs = (
        with_gradients(lambda scale, f=f: f(*tensors(), scale=scale), np.float32(0.4))
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_same(ours, theirs)


def test_every_argument_of_jax_is_taken_in_the_same_place():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


def test_every_backend_aligns_top_left(backend):
    q, k, v = tensors(batch=(1,), heads=(2, 1), dim=64, dtype=BF16)
    out = dot_product_attention(
        q, k, v, is_causal=True, backend=backend.name, interpret=backend.interpret
    )
    assert out.dtype == BF16
    judge({"out": out}, Case(q, k, v, {"causal": True, "q_offset": 0}))


REFUSALS = [
    ({"bias": HOLES}, "bias has dtype bool"),
    ({"bias": normal(9, 12)}, "bias has shape (9, 12); it must broadcast"),
    ({"implementation": "cudnn"}, "implementation='cudnn' is not supported"),
    ({"implementation": "xla", "backend": "gpu"}, "contradicts backend='gpu'"),
    ({"dropout_rate": 0.1}, "dropout_rate=0.1 needs dropout_rng"),
    ({"dropout_rate": 0.1, "dropout_rng": 3}, "dropout_rng is int32[]; it must be one JAX key"),
    ({"module": object(), "backend": "gpu"}, "module (sown weights) needs the whole matrix"),
    ({"qk_attn_weights_einsum": jnp.einsum}, "qk_attn_weights_einsum is not supported"),
    ({"mask": normal(9, 13)}, "mask has dtype float32; it must be bool"),
    ({"mask": HOLES[None, None, :1].repeat(3, 0)}, "its batch axes must broadcast to (2,)"),
    ({"local_window_size": (2, -1)}, "local_window_size=(2, -1) must be"),
    ({"is_causal": "yes"}, "is_causal='yes' must be True or False"),
    ({"query_seq_lengths": [1]}, "query_seq_lengths has shape (1,); it must be (2,)"),
    ({"key_value_seq_lengths": [1.0, 2.0]}, "key_value_seq_lengths has dtype float64"),
    ({"query": normal(2, 9, 3, 8)}, "with N a multiple of K"),
    ({"query": normal(2, 9, 4, 8, dtype=BF16)}, "dtypes bfloat16, float32, float32"),
    ({"value": normal(2, 12, 2, 8)}, "value has shape (2, 12, 2, 8)"),
    ({"value": normal(2, 13, 2, 0)}, "its last axis must be 1 or more"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_refusal(change, message):
    given = dict(zip(("query", "key", "value"), tensors(), strict=True))
    with pytest.raises(ValueError) as refusal:
        dot_product_attention(**given | change)
    assert message in str(refusal.value)


@pytest.mark.parametrize("sowing", [{}, {"sow_weights": True, "mutable": "intermediates"}])
def test_as_the_attention_fn_of_linen(sowing):
    linen = pytest.importorskip("flax.linen")
    x = normal(2, 3, 7, 16)
    real = np.arange(7) < np.array([7, 4, 1])[:, None]
    mask = linen.make_attention_mask(real, real)  # float32, and shared by the first batch axis
    layer = functools.partial(linen.MultiHeadAttention, 2, dropout_rate=0.5, deterministic=True)
    shapes = jax.eval_shape(layer().init, jax.random.key(0), x)
    weights = jax.tree.map(lambda w: normal(*w.shape) / 4, shapes)
    ours, theirs = (
        with_gradients(functools.partial(each.apply, mask=mask, **sowing), weights, x)
        for each in (layer(attention_fn=dot_product_attention), layer())
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("sow", [False, True])
def test_as_the_attention_fn_of_nnx(sow):
    nnx = pytest.importorskip("flax.nnx")

    def run(x, **options):
        def initial(_, shape, dtype):
            return jnp.asarray(normal(*shape) / 4)

        layer = nnx.MultiHeadAttention(
            4, 16, num_kv_heads=2, decode=False, kernel_init=initial, rngs=nnx.Rngs(0), **options
        )
        out = layer(x, is_causal=True, sow_weights=sow)
        return out, jax.tree.leaves(nnx.pop(layer, nnx.Intermediate))

    x = normal(2, 7, 16)
    ours = functools.partial(run, attention_fn=dot_product_attention)
    assert_same(with_gradients(ours, x), with_gradients(run, x))
    assert jax.eval_shape(functools.partial(ours, dtype=BF16), x)[0].dtype == BF16


def test_a_row_that_only_a_bias_hides_stays_finite():
    x, bias = np.ones((1, 2, 1, 8), np.float32), np.float32([[0, 0], [-np.inf, -np.inf]])
    out, pull_back = jax.vjp(dot_product_attention, x, x, x, bias)
    assert (out[0, 0] == 1).all()
    assert all(np.isfinite(each).all() for each in (out, *pull_back(out)))
