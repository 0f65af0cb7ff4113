"""The derived allowance passes honest kernels, however they round and add, and catches faults.

A kernel here is NumPy arithmetic in a narrow dtype, which rounds after every step.
"""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import lab

BF16, FP16, FP32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::lab.BlindPassWarning")


def const(value, like):
    return np.asarray(value, like.dtype)


def total(x, how="wide"):
    """Over the last axis: pairwise or in turn in float32, or in turn in x's own dtype."""
    if how == "wide":
        return x.astype(FP32).sum(-1, keepdims=True).astype(x.dtype)
    return np.cumsum(x.astype(FP32 if how == "in turn" else x.dtype), -1)[..., -1:].astype(x.dtype)


def rms_norm(x, w, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


def rms_norm_kernel(x, w, eps, how="wide"):
    mean = total(x * x, how) / const(x.shape[-1], x)
    return x * (const(1, x) / np.sqrt(mean + const(eps, x))) * w


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def layer_norm_kernel(x, w, b, how="wide"):
    return rms_norm_kernel(x - total(x, how) / const(x.shape[-1], x), w, 1e-5, how) + b


def softmax(x):
    return special.softmax(x, axis=-1)


def softmax_kernel(x, how="wide"):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / total(weights, how)


def log_softmax_kernel(x, how="wide"):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(total(np.exp(x), how))


def gelu_kernel(x, how=None):
    erf = special.erf((x * const(0.5**0.5, x)).astype(FP32)).astype(x.dtype)
    return const(0.5, x) * x * (const(1, x) + erf)


def rope(x, cos, sin, how=None):
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


def product_kernel(a, b, how="wide"):
    terms = a[:, None].astype(FP32) * b.T.astype(FP32)
    return total(terms.astype(a.dtype) if how == "narrow" else terms, how)[..., 0].astype(a.dtype)


def swiglu_kernel(gate, up, how=None):
    return gate * (const(1, up) / (const(1, up) + np.exp(-gate))) * up


def normal(*shape, std=1.0, mean=0.0):
    return lambda rng: rng.normal(mean, std, shape)


def angles(function):
    return lambda rng: function(np.tile(np.arange(32)[:, None] * 0.8 ** np.arange(32), 2))


def with_outliers(rng):
    return rng.normal(size=(16, 1024)) * np.where(np.arange(1024) == 7, 100, 1)


# name -> (reference, kernel, how each input is drawn, constants)
WEIGHT = normal(1024, std=0.2, mean=1)
OPS = {
    "rms_norm": (rms_norm, rms_norm_kernel, [normal(16, 1024, std=0.02), WEIGHT], {"eps": 1e-5}),
    "outliers": (rms_norm, rms_norm_kernel, [with_outliers, WEIGHT], {"eps": 1e-6}),
    "layer_norm": (
        layer_norm,
        layer_norm_kernel,
        [normal(16, 1024, mean=3), WEIGHT, normal(1024)],
        {},
    ),
    "softmax": (softmax, softmax_kernel, [normal(8, 4096)], {}),
    "sharp softmax": (softmax, softmax_kernel, [normal(64, 128, std=6)], {}),
    "log_softmax": (
        lambda x: special.log_softmax(x, -1),
        log_softmax_kernel,
        [normal(64, 128, std=6)],
        {},
    ),
    "gelu": (lambda x: x * special.ndtr(x), gelu_kernel, [normal(32, 256, std=2)], {}),
    "swiglu": (
        lambda gate, up: gate * special.expit(gate) * up,
        swiglu_kernel,
        [normal(32, 256, std=2)] * 2,
        {},
    ),
    "rope": (
        lambda x, cos, sin: rope(x, cos, sin),
        rope,
        [normal(8, 32, 64), angles(np.cos), angles(np.sin)],
        {},
    ),
    "matmul": (lambda a, b: a @ b, product_kernel, [normal(16, 2048), normal(2048, 24)], {}),
    "sum": (lambda x: x.sum(-1, keepdims=True), total, [normal(32, 4096, mean=1)], {}),
    "sum about 0": (lambda x: x.sum(-1, keepdims=True), total, [normal(32, 4096)], {}),
}


def check(name, kernel, dtype, seed=0):
    reference, _, draws, constants = OPS[name]
    rng = np.random.default_rng(seed)
    inputs = [draw(rng).astype(dtype) for draw in draws]
    with np.errstate(over="ignore"):
        return lab.check_op(kernel(*inputs, **constants), reference, *inputs, **constants)


@every_dtype
@pytest.mark.parametrize("name", OPS)
def test_honest_kernels_pass(name, dtype):
    kernel = OPS[name][1]

    def rounded_once(*inputs, **constants):
        return kernel(*(x.astype(FP32) for x in inputs), **constants).astype(dtype)

    def added_in_turn(*inputs, **constants):
        return kernel(*inputs, **constants, how="in turn")

    for seed, honest in enumerate((kernel, rounded_once, added_in_turn)):
        # 16 bits show neither one lost term in 4096, nor ones in place of terms near 1.
        hidden = {"x cut short along axis 1", "x ignored"} if "sum" in name else set()
        assert set(check(name, honest, dtype, seed).blind_to) <= (
            set() if dtype == FP32 else hidden
        )


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "name", ["rms_norm", "layer_norm", "softmax", "matmul", "sum", "sum about 0"]
)
def test_a_16_bit_accumulator_is_caught(name, dtype):
    with pytest.raises(AssertionError, match="out is wrong"):
        check(name, lambda *inputs, **named: OPS[name][1](*inputs, **named, how="narrow"), dtype)


def interleaved(x, cos, sin):
    return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


FAULTS = {
    "ten times eps": ("rms_norm", lambda x, w, eps: rms_norm_kernel(x, w, 10 * eps)),
    "1 + weight": ("rms_norm", lambda x, w, eps: rms_norm_kernel(x, const(1, w) + w, eps)),
    "no weight beside outliers": ("outliers", lambda x, w, eps: rms_norm_kernel(x, w[7], eps)),
    "no mean": ("layer_norm", lambda x, w, b: rms_norm_kernel(x, w, 1e-5) + b),
    "no bias": ("layer_norm", lambda x, w, b: layer_norm_kernel(x, w, b * const(0, b))),
    "a lost block": ("softmax", lambda x: np.exp(x) / total(np.exp(x[:, 256:]))),
    "silu for gelu": ("gelu", lambda x: swiglu_kernel(x, np.ones_like(x))),
    "gate and up swapped": ("swiglu", lambda gate, up: swiglu_kernel(up, gate)),
    "interleaved pairs": ("rope", interleaved),
    "a position late": (
        "rope",
        lambda x, cos, sin: rope(x, np.roll(cos, 1, 0), np.roll(sin, 1, 0)),
    ),
    "one lost term": ("matmul", lambda a, b: product_kernel(a[:, 1:], b[1:])),
    "a lost term of a sum": ("sum about 0", lambda x: total(x[:, 1:])),
}


@every_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault, dtype):
    with pytest.raises(AssertionError, match="out is wrong"):
        check(*FAULTS[fault], dtype)


def test_float32_shows_what_16_bits_hide():
    x, w = (np.random.default_rng(0).normal(size=s).astype(FP32) for s in ((8, 512), 512))
    with pytest.raises(AssertionError):
        lab.check_op(rms_norm_kernel(x, w, 1e-5), rms_norm, x, w, eps=1e-6)
    with pytest.raises(AssertionError):
        tanh = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
        lab.check_op(tanh, OPS["gelu"][0], x)
    x, w = x.astype(BF16), w.astype(BF16)
    verdict = lab.check_op(rms_norm_kernel(x, w, 1e-5), rms_norm, x, w, eps=1e-6)
    assert verdict.notes == ["on these inputs, a kernel with 10 times this eps could pass too"]


def test_angles_made_from_positions_may_be_float32_and_no_narrower():
    def turn(x, start, dtype=np.float64):
        speeds = (10000.0 ** -np.linspace(0, 1, 16, endpoint=False, dtype=dtype)).astype(dtype)
        turned = np.tile((start + np.arange(len(x))).astype(dtype)[:, None] * speeds, 2)
        return rope(x, np.cos(turned), np.sin(turned))

    x = np.random.default_rng(0).normal(size=(64, 32)).astype(FP32)
    lab.check_op(turn(x, 30000, FP32), turn, x, start=30000)
    with pytest.raises(AssertionError):
        lab.check_op(turn(x, 30000, FP16).astype(FP32), turn, x, start=30000)
    assert isinstance(np.sin, np.ufunc)


@every_dtype
def test_an_integer_may_differ_only_where_rounding_decides(dtype):
    def quantise(x, to_integer=np.rint):
        scale = np.abs(x).max(-1, keepdims=True) / const(127, x)
        return {"q": to_integer(x / scale).clip(-127, 127).astype(np.int8), "scale": scale}

    def best(a, b):
        return (a @ b).argmax(-1)

    rng = np.random.default_rng(0)
    x, b = rng.normal(size=(256, 64)).astype(dtype), rng.normal(size=(64, 32)).astype(dtype)
    lab.check_op(quantise, quantise, x)
    with pytest.raises(AssertionError, match="q is wrong"):
        lab.check_op(quantise(x, np.trunc), quantise, x)
    scores = product_kernel(x, b).astype(FP32)
    lab.check_op(scores.argmax(-1), best, x, b)
    with pytest.raises(AssertionError, match="out is wrong"):
        lab.check_op(scores[:, :-1].argmax(-1), best, x, b)


def test_integers_of_integers_are_exact_to_64_bits():
    ids = np.arange(4) + 2**60
    lab.check_op(ids + 1, lambda ids: ids + 1, ids)
    with pytest.raises(AssertionError, match=r"4 of 4 elements: out\[0\] is 1152921504606846976,"):
        lab.check_op(ids, lambda ids: ids + 1, ids)


def test_a_mask_of_floats_is_not_moved():
    x, keep = np.linspace(1, 2, 16, dtype=FP32), np.tile(np.float32([0, 1]), 8)
    with pytest.raises(AssertionError):
        lab.check_op(x * 0, lambda x, keep: np.where(keep == 1, x, 0), x, keep)


@pytest.mark.parametrize("hidden", [-1e9, -np.inf, float(np.finfo(FP32).min)])
def test_the_large_values_of_a_mask_excuse_no_others(hidden):
    x = np.random.default_rng(0).normal(size=(16, 16)).astype(BF16)
    mask = np.where(np.arange(16) < 4, 0, hidden).astype(FP32)
    lab.check_op(x + mask, lambda x, mask: x + mask, x, mask)
    with pytest.raises(AssertionError):
        lab.check_op(x * 1.1 + mask, lambda x, mask: x + mask, x, mask)


def test_gelu_may_cancel_in_float32_on_mostly_negative_inputs():
    x = np.random.default_rng(0).normal(-3, 1, (64, 64)).astype(FP32)
    lab.check_op(gelu_kernel(x), OPS["gelu"][0], x)


def test_fp8_goes_in_and_comes_out():
    def scaled(a, b, scale):
        return a @ b * scale

    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(16, 256)).astype(FP8), rng.normal(size=(256, 16)).astype(FP8)
    scale = np.array(0.3, FP32)
    honest = product_kernel(a.astype(BF16) * scale.astype(BF16), b.astype(BF16))
    for out in (honest, honest.astype(FP8)):
        assert not lab.check_op(out, scaled, a, b, scale).blind_to
        with pytest.raises(AssertionError):
            lab.check_op((out.astype(FP32) * 1.3).astype(out.dtype), scaled, a, b, scale)


def test_a_narrower_result_needs_the_users_word():
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(FP32)
    narrow = softmax_kernel(x.astype(BF16))
    with pytest.raises(AssertionError):
        lab.check_op(narrow, softmax, x)
    lab.check_op(narrow, softmax, x, precision="bfloat16")
    lab.check_op(narrow, softmax, x, rtol=0.05)
    lab.check_op(softmax(x).astype(BF16), lambda x: softmax(x).astype(BF16), x)
    with pytest.raises(AssertionError):
        lab.check_op(softmax(x), softmax, x, atol=1e-12)
    assert lab.check_op(x * 0, softmax, x, atol=1).blind_to == ["an all-zero out"]


def test_a_row_that_is_all_cancellation_is_not_counted_as_judged():
    a, b = np.random.default_rng(0).normal(size=(2, 8, 64)).astype(BF16)
    a[0] = b[0] = 4096
    found = lab.check_op(a - b, lambda a, b: a - b, a, b)
    assert (found.rows, found.rows_judged) == (8, 7) and "1 of 8 rows of out" in found.notes[0]
