"""top_k equals jax.lax.top_k bit for bit, on every backend and with every method."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import backends, top_k
from tests import jax_internals
from tests.pallas_fa.topk.rows import assert_top_k, awkward_rows

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not backends.available("gpu"), reason="no H100")]


def interpreted(backend, x, k, **keywords):
    outputs = jax.block_until_ready(top_k(x, k, backend=backend, interpret=True, **keywords))
    if outputs[1].size and not isinstance(outputs[1], jax.core.Tracer):
        assert not jax_internals.races_found(backend)
    return outputs


native_gpu = functools.partial(top_k, backend="gpu")
every_backend = pytest.mark.parametrize(
    "run",
    [
        pytest.param(functools.partial(top_k, backend="xla"), id="xla"),
        pytest.param(functools.partial(interpreted, "tpu"), id="tpu-interpret"),
        pytest.param(functools.partial(interpreted, "gpu"), id="gpu-interpret"),
        pytest.param(native_gpu, id="gpu", marks=on_gpu),
    ],
)
DTYPES = ["float32", "bfloat16", "float16", "int32", "uint32", "int8", "uint16", "bool"]


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(run, dtype):
    x = awkward_rows(0, 13, 20, dtype)
    assert_top_k(run(x, 3), x, 3)


@every_backend
@pytest.mark.parametrize(("width", "k"), [(1, 1), (5, 5), (128, 8), (257, 4), (2100, 2)])
def test_narrow_whole_and_wide_rows(run, width, k):
    x = awkward_rows(width, 12, width, "float32")
    assert_top_k(run(x, k), x, k)


@every_backend
@pytest.mark.parametrize(
    ("dtype", "width", "k"),
    [("float32", 70, 40), ("bfloat16", 12, 9), ("uint32", 64, 64), ("float16", 1027, 17)],
)
def test_a_large_k(run, dtype, width, k):
    x = awkward_rows(k, 12, width, dtype)
    assert_top_k(run(x, k), x, k)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(functools.partial(interpreted, "gpu"), id="gpu-interpret"),
        pytest.param(native_gpu, id="gpu", marks=on_gpu),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "width", "k"),
    [
        ("float32", 2101, 260),
        pytest.param("bfloat16", 300, 300, marks=pytest.mark.slow),
        pytest.param("uint32", 4096, 513, marks=pytest.mark.slow),
    ],
)
def test_a_k_over_256(run, dtype, width, k):
    x = awkward_rows(k, 6, width, dtype)
    assert_top_k(run(x, k), x, k)


@every_backend
def test_floats_sort_in_total_order(run):
    x = np.float32([-0.0, np.inf, -np.nan, 0.0, np.nan, -np.inf, 0.0, 1e-45])
    assert run(x, 8)[1].tolist() == [4, 1, 7, 3, 6, 0, 5, 2]


@every_backend
@pytest.mark.parametrize(("shape", "k"), [((0, 9), 2), ((3, 9), 0), ((2, 0, 9), 2), ((3, 0), 0)])
def test_empty_results(run, shape, k):
    values, indices = run(np.zeros(shape, np.float16), k)
    assert values.shape == indices.shape == (*shape[:-1], k)
    assert (values.dtype, indices.dtype) == (np.float16, np.int32)


@every_backend
def test_leading_axes_jit_and_vmap(run):
    x = awkward_rows(1, 12, 9, "float32").reshape(2, 3, 2, 9)
    assert_top_k(jax.jit(jax.vmap(lambda part: run(part, 2), 1, 1))(x), x, 2)


@every_backend
def test_the_gradient_goes_to_the_chosen_entries(run):
    x = np.float32([[1, 5, 5, 5], [4, -np.inf, 2, 3]])
    gradient = jax.grad(lambda x: (run(x, 2)[0] * jnp.float32([1, 2])).sum())(x)
    assert gradient.tolist() == [[0, 1, 2, 0], [1, 0, 0, 2]]


@every_backend
def test_the_callers_settings_do_not_matter(run):
    x = awkward_rows(2, 12, 10, "float32")
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        outputs = run(x, 2)
    assert_top_k(outputs, x, 2)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=on_gpu) for seed in range(40)])
def test_random_shapes_on_the_gpu(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(2 ** rng.uniform(0, 12)), int(2 ** rng.uniform(0, 14))
    k = int(2 ** rng.uniform(0, np.log2(min(width, 256) + 1)))
    x = awkward_rows(seed, rows, width, DTYPES[seed % 5])
    assert_top_k(native_gpu(x, k), x, k)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=on_gpu + [pytest.mark.slow] * (n >= 5)) for n in range(20)]
)
def test_random_shapes_with_a_large_k_on_the_gpu(seed):
    rng = np.random.default_rng(seed)
    k = int(2 ** rng.uniform(8, 12))
    rows, width = int(2 ** rng.uniform(3, 9)), int(k * 2 ** rng.uniform(0, 5))
    x = awkward_rows(seed, rows, width, DTYPES[seed % 5])
    assert_top_k(native_gpu(x, k), x, k)


@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        pytest.param(12, *case, marks=on_gpu)
        for case in [
            *((1024, 256), (1025, 256), (151_936, 50), (50_257, 256), (262_145, 1)),
            *((4096, 4096), (524_288, 4096), (524_289, 300)),
        ]
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_largest_k_and_a_vocabulary_on_the_gpu(rows, width, k, dtype):
    x = awkward_rows(3, rows, width, dtype)
    assert_top_k(native_gpu(x, k), x, k)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([1.0, 2.0], 1), {}, "x is a list"),
        ((np.float32(1)[...], 1), {}, "x is a scalar"),
        ((np.ones(4, np.complex64), 1), {}, "has no order"),
        ((np.ones(4), 5), {}, "k=5 must be from 0 to 4"),
        ((np.ones(4), -1), {}, "k=-1 must be from 0 to 4"),
        ((np.ones(4), 2.0), {}, "k is a float"),
        ((np.ones(4), True), {}, "k is a bool"),
        ((np.ones(4), 1), {"method": "sort"}, "method='sort' must be one of"),
        ((np.ones(4), 1), {"backend": "npu"}, "not a backend of top_k"),
        ((np.ones(300), 257), {"backend": "tpu"}, "at most 256; use backend='xla'"),
        ((np.ones(5000), 4097), {"backend": "gpu"}, "at most 4096; use backend='xla'"),
        ((np.ones(4, jnp.float8_e5m2), 1), {"backend": "gpu"}, "dtype float8_e5m2"),
    ],
)
def test_bad_arguments_are_named(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        top_k(*arguments, **keywords)


@pytest.mark.skipif(backends.available("tpu"), reason="there is a TPU")
def test_a_named_backend_does_not_fall_back():
    with pytest.raises(RuntimeError, match="needs a TPU"):
        top_k(np.ones(4, np.float32), 1, backend="tpu")
