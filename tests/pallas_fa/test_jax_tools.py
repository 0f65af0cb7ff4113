"""The library under `jax.export` and JAX's debugging flags."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import pallas_fa
from tests.pallas_fa.attention.cases import BF16, make_case

KERNELS = {"cuda": "mosaic_gpu", "tpu": "tpu_custom_call"}
TENSOR, LOGITS = np.ones((1, 16, 2, 64), BF16), np.arange(128, dtype=np.float32).reshape(8, 16)
CALLS = {
    "attention": (jax.grad(lambda q: pallas_fa.flash_attention(q, q, q).sum()), TENSOR),
    "route": (lambda x: pallas_fa.route(x, None, 2)[0], LOGITS),
    "top_k": (lambda x: pallas_fa.top_k(x, 2)[0], LOGITS),
}
each_call = pytest.mark.parametrize(("function", "x"), CALLS.values(), ids=CALLS)


def kernels_in(exported):
    return {platform for platform, name in KERNELS.items() if name in exported.mlir_module()}


@each_call
def test_auto_chooses_for_each_platform_of_an_export(function, x):
    exported = export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(x)
    assert kernels_in(exported) == {"cuda", "tpu"}
    np.testing.assert_array_equal(exported.call(x), function(x))
    assert kernels_in(export.export(jax.jit(function), platforms=("tpu",))(x)) == {"tpu"}
    assert not kernels_in(export.export(jax.jit(function), platforms=("cpu",))(x))


def test_an_export_that_gets_no_kernel_says_so():
    pallas_fa.backends._warn_once.cache_clear()
    attend = jax.jit(jax.vmap(lambda q: pallas_fa.flash_attention(q, q, q)))
    with pytest.warns(UserWarning, match="slower xla path: q has dtype float32"):
        exported = export.export(attend, platforms=("tpu",))(TENSOR[None].astype(np.float32))
    assert not kernels_in(exported)


def symbolic(x):
    return jax.ShapeDtypeStruct((*export.symbolic_shape("b"), *x.shape[1:]), x.dtype)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        CALLS["attention"],
        CALLS["route"],
        (lambda q: pallas_fa.dot_product_attention(q, q, q), TENSOR),
        (lambda x: pallas_fa.top_k(x, 2, backend="tpu"), LOGITS),
    ],
)
def test_symbolic_shapes_are_refused_by_name(function, x):
    with pytest.raises(ValueError, match=r"\w+ has the symbolic shape \(b, "):
        export.export(jax.jit(function))(symbolic(x))


def test_top_k_on_xla_takes_a_symbolic_shape():
    function, x = CALLS["top_k"]
    exported = export.export(jax.jit(function))(symbolic(x))
    np.testing.assert_array_equal(exported.call(x), function(x))


FLAGS = (
    functools.partial(jax.debug_nans, True),
    functools.partial(jax.debug_infs, True),
    functools.partial(jax.checking_leaks),
    functools.partial(jax.enable_checks, True),
    functools.partial(jax.debug_key_reuse, True),
    functools.partial(jax.numpy_rank_promotion, "raise"),
    functools.partial(jax.numpy_dtype_promotion, "strict"),
)


@contextlib.contextmanager
def debugging():
    with contextlib.ExitStack() as stack:
        gc.freeze()  # each check for leaks collects garbage, which is slow after other tests
        stack.callback(gc.unfreeze)
        for flag in FLAGS:
            stack.enter_context(flag())
        yield


@pytest.mark.parametrize("entry", ["flash_attention", "dot_product_attention"])
def test_debugging_flags_stay_quiet_with_padding_and_empty_rows(entry):
    case = make_case([9, 9], [5, 5], dims=(8, 8), bias_axes="K", mask_axes="QK", with_sinks=True)
    bias = np.nan_to_num(case.keywords["bias"], neginf=-1)
    case.keywords["mask"][..., 2, :] = False
    lengths = np.int32([9, 3])

    def loss(q, bias):
        options = {"mask": case.keywords["mask"], "bias": bias, "dropout_rate": 0.1}
        if entry == "flash_attention":
            options |= {"seqused_q": lengths, "dropout_key": jax.random.key(0), "causal": True}
            options |= {"sinks": case.keywords["sinks"], "alibi_slopes": np.ones(2, "f4")}
        else:
            options |= {"query_seq_lengths": lengths, "dropout_rng": jax.random.key(0)}
        return getattr(pallas_fa, entry)(q, case.k, case.v, **options).astype(jnp.float32).sum()

    with debugging():
        results = loss(case.q, bias), *jax.grad(loss, (0, 1))(case.q, bias)
    assert all(np.isfinite(np.float32(x)).all() for x in results)


@pytest.mark.parametrize("name", ["route", "top_k"])
def test_debugging_flags_stay_quiet_in_a_selection(name):
    function, x = CALLS[name]
    with debugging():
        assert np.isfinite(jax.grad(lambda x: function(x).sum())(x)).all()
