"""Inputs that have broken other attention kernels, whose answers are known in closed form.

Unless stated, q = k = 0, so that visible keys weigh the same, and every element of v[j] is j.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_fa
from pallas_fa import backends
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.transforms import row_deltas
from tests.pallas_fa.attention.cases import BF16, FP16, Case, make_case
from tests.pallas_fa.attention.harness import Backend, assert_same_bits

D = 64


def filled(values, dtype=BF16):
    """One sequence and one head in BSND, whose token j is all values[j]."""
    return np.tile(np.asarray(values, np.float32)[None, :, None, None], D).astype(dtype)


def uniform(n_queries, values, **keywords):
    return Case(filled([0] * n_queries), filled([0] * len(values)), filled(values), keywords)


def assert_rows(out, expected):
    out = np.asarray(out, np.float32).reshape(len(expected), -1)
    np.testing.assert_array_equal(out, np.broadcast_to(np.array(expected)[:, None], out.shape))


def assert_lse(lse, denominators):
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(np.ravel(lse), np.log(denominators), rtol=1e-6, atol=1e-6)


def test_rows_with_no_key(backend):
    case = uniform(4, [1, 1], causal=True)
    case.dout, case.dlse = np.ones_like(case.q), np.ones((1, 1, 4), np.float32)
    outputs = backend.check(case)
    assert_rows(outputs["out"], [0, 0, 1, 1])
    assert_lse(outputs["lse"], [0, 0, 1, 2])
    assert_rows(outputs["dq"][0, :2], [0, 0])
    assert_rows(outputs["dv"], [1.5, 0.5])


def test_nan_in_unused_cache(backend):
    k, v = np.full((2, 4, 16, 1, D), np.nan, BF16)
    k[2], k[0, :3] = 0, 0
    v[2], v[0, :3] = np.split(filled(range(19))[0], [16])
    keywords = {"layout_kv": "PA_ND", "block_table": [[2, 0]], "seqused_kv": [19]}
    outputs = backend.run(Case(filled([0]), k, v, keywords))
    assert_rows(outputs["out"], [9])
    assert_lse(outputs["lse"], [19])


def test_causal_corner(backend):
    assert_rows(backend.run(uniform(2, range(16), causal=True))["out"], [7, 7.5])


def test_causal_corner_at_the_top_left(compiled):
    assert_rows(compiled.run(uniform(2, range(16), causal=True, q_offset=0))["out"], [0, 0.5])


def test_window_edge(backend):
    outputs = backend.check(uniform(256, np.arange(256) % 16, window=(3, 0)))
    assert_rows(outputs["out"][0, [7, 129]], [5.5, 7.5])
    assert_lse(outputs["lse"][0, 0, 3:], [4] * 253)


def test_offsets_beyond_32_bits(compiled):
    if not backends.available("gpu"):
        pytest.skip("the cache takes 8 GiB of an accelerator's memory")
    last = 131072
    k = jnp.zeros((last + 1, 16, 8, 128), BF16)
    q, v = jnp.zeros((1, 1, 8, 128), BF16), k.at[last].set(1)
    out = compiled.attend(q, k, v, layout_kv="PA_ND", block_table=[[last]], seqused_kv=[16])
    assert_rows(out, [1])


def test_empty_sequences(backend):
    case = uniform(1, range(16))
    q, k, v = (np.repeat(x, 3, axis=0) for x in (case.q, case.k, case.v))
    outputs = backend.run(Case(q, k, v, {"seqused_kv": [0, 5, 0]}))
    assert_rows(outputs["out"], [0, 2, 0])
    assert_lse(outputs["lse"], [0, 5, 0])


def test_merging(backend):
    parts = [
        backend.run(uniform(1, [value] * 96, seqused_kv=[n])) for value, n in [(0, 96), (1, 32)]
    ]
    out, lse = pallas_fa.merge_attention([p["out"] for p in parts], [p["lse"] for p in parts])
    assert_rows(out, [0.25])
    assert_lse(lse, [128])


def test_scores_that_overflow_float16(backend):
    q, k, v = (filled(x, FP16) for x in ([128], [128] * 4, range(4)))
    outputs = backend.run(Case(q, k, v, {}))
    assert_rows(outputs["out"], [1.5])
    np.testing.assert_allclose(outputs["lse"], 131073.39, rtol=3e-7)


def test_scores_too_large_for_their_rounding_to_cancel(backend):
    sizes = [sign * 2.0**power for power in (18, 24, 60) for sign in (1, -1)]
    keys = np.full(140, 3.0)
    keys[[5, 136]], keys[[2, 130]] = 5, 1
    outputs = backend.run(Case(filled(sizes * 3), filled(keys), filled(range(140)), {}))
    assert_rows(outputs["out"], [70.5, 66] * 9)
    expected = [8 * size * (5 if size > 0 else 1) for size in sizes * 3]
    np.testing.assert_allclose(np.ravel(outputs["lse"]), np.add(expected, np.log(2)), rtol=3e-7)


def test_ragged_tail(backend):
    n = backend.size(252, 1020, 4092)
    case = make_case([n], [n], heads=(1, 1))
    first = backend.check(case)
    for _ in range(backend.size(0, 2, 20)):
        assert_same_bits(backend.run(case), first)


@pytest.mark.parametrize("layout_kv", ["BSND", "PA_ND"])
def test_batch_invariance(backend, layout_kv):
    n, others = backend.size((300, 2), (1100, 7), (4096, 63))
    lengths = [*np.linspace(1, 2 * n, others).astype(int), n]
    crowd = make_case([1] * len(lengths), lengths, layout_kv=layout_kv, deterministic=True)
    alone = dataclasses.replace(crowd, q=crowd.q[-1:], keywords=dict(crowd.keywords))
    if layout_kv == "BSND":
        alone.k, alone.v, alone.keywords["seqused_kv"] = crowd.k[-1:, :n], crowd.v[-1:, :n], None
    else:
        table = crowd.keywords["block_table"][-1:, : -(-n // 16)]
        alone.keywords |= {"block_table": table, "seqused_kv": [n]}
    beside_others = {name: x[-1:] for name, x in backend.run(crowd).items()}
    assert_same_bits(backend.check(alone), beside_others)


@pytest.mark.parametrize("window", [None, (300, None)])
def test_batch_invariance_of_gradients(compiled, window):
    n, batch = compiled.size(None, (400, 3), (1024, 9))
    options = {"heads": (8, 4), "causal": True, "window": window, "deterministic": True}
    crowd = make_case([n] * batch, [n] * batch, grad=True, **options)
    last = {name: getattr(crowd, name)[-1:] for name in ("q", "k", "v", "dout", "dlse")}
    beside_others = {name: x[-1:] for name, x in compiled.run(crowd).items()}
    assert_same_bits(compiled.check(dataclasses.replace(crowd, **last)), beside_others)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dim", [1, 7, 64, 72])
def test_a_deterministic_gradient_sums_its_rows_in_one_order(dim, platform):
    if platform not in ("cpu", jax.default_backend()):
        pytest.skip("no GPU")

    def pairwise(x):
        half, odd = divmod(len(x), 2)
        return pairwise(x[:half] + x[half + odd :]) + (x[half] if odd else 0) if half else x[0]

    rng = np.random.default_rng(dim)
    out, dout = (rng.normal(size=(3, 50, 2, dim)).astype(np.float16) for _ in range(2))
    spec, _ = describe(out, out, out, deterministic=True)
    with jax.default_device(jax.devices(platform)[0]):
        delta = jax.jit(row_deltas, static_argnums=0)(spec, out, np.zeros((3, 2, 50)), dout, None)
    terms = out.astype(np.float32) * dout
    vectors = terms.reshape(3, 50, 2, -1, np.gcd(dim, 8) if platform == "gpu" else 1)
    np.testing.assert_array_equal(delta, pairwise(pairwise(vectors.transpose(4, 3, 0, 2, 1))))
    np.testing.assert_allclose(delta, terms.sum(-1).swapaxes(1, 2), atol=1e-5)


def test_sink_gradient(backend):
    n, heads = backend.size((130, 2), (600, 4), (2048, 8))
    sinks = np.zeros(heads, np.float32)
    case = make_case([n], [n], heads=(heads, heads), causal=True, sinks=sinks, grad=True)
    case.dlse = np.zeros_like(case.dlse)
    outputs = backend.check(case)
    out, lse, dout = (x.astype(np.float64) for x in (outputs["out"], outputs["lse"], case.dout))
    terms = -np.exp(-lse) * np.einsum("bsnd,bsnd->bns", out, dout)
    # Rounding the terms to bfloat16 would miss this by a factor of a hundred.
    slack = 1e-6 * np.abs(terms).sum((0, 2)).max()
    np.testing.assert_allclose(outputs["dsinks"], terms.sum((0, 2)), rtol=0, atol=slack)


def with_cotangent(case):
    case.dout = np.ones_like(case.q)
    case.dlse = np.zeros((1, *case.q.shape[2:0:-1]), np.float32)
    return case


def test_one_huge_score_takes_all_the_weight(backend):
    q, k, v = (np.tile(filled(x), 2) for x in ([30000], [0, 41100, 0, 0], [1, 2, 3, 4]))
    assert_rows(backend.run(Case(q, k, v, {}))["out"], [2])


@pytest.mark.parametrize("size", [2000, 3e9, -7e17])
@pytest.mark.parametrize("ties", [1, 4])
def test_gradients_of_huge_scores_on_xla(size, ties):
    q, k, v = (np.tile(filled(x), 2) for x in ([size], [abs(size)] * ties, [1] * ties))
    outputs = Backend("xla").run(with_cotangent(Case(q, k, v, {})))
    assert_rows(outputs["out"], [1])
    assert_rows(outputs["dv"], [1 / ties] * ties)
    assert_rows(outputs["dq"], [0])


REAL_KEYS = np.arange(16) < 8
PADDING = {
    "mask": {"mask": REAL_KEYS},
    "ids": {"segment_ids": (np.int32([[5, 5, -1]]), np.where(REAL_KEYS, 5, -1)[None])},
}


@pytest.mark.parametrize("keywords", PADDING.values(), ids=PADDING)
def test_nan_behind_padding_that_is_no_length(backend, keywords):
    case = with_cotangent(uniform(3, range(16), **keywords))
    case.k[0, 12] = case.v[0, 13] = np.nan
    real = 3 if "mask" in keywords else 2
    case.q[0, real:] = case.dout[0, real:] = np.nan
    outputs = backend.run(case)
    assert_rows(outputs["out"], [3.5] * real + [0] * (3 - real))
    assert_rows(outputs["dq"], [0] * 3)
    assert_rows(outputs["dk"], [0] * 16)
    assert_rows(outputs["dv"], REAL_KEYS * real / 8)


def test_an_infinite_sink(backend):
    case = with_cotangent(uniform(2, range(4), sinks=np.float32([np.inf])))
    outputs = backend.run(case)
    assert (outputs.pop("lse") == np.inf).all()
    assert not any(x.astype(np.float32).any() for x in outputs.values())


def test_a_row_of_the_lowest_bias_is_uniform_and_one_of_minus_infinity_is_empty(backend):
    bias = np.float32([[np.finfo(np.float32).min], [-np.inf]]).repeat(4, 1)
    assert_rows(backend.run(uniform(2, range(4), bias=bias))["out"], [1.5, 0])


def test_pages_that_a_window_has_passed_may_be_freed(backend):
    k, v = np.full((2, 2, 16, 1, D), np.nan, BF16)
    k[1, 2:8], v[1, 2:8] = 0, filled(range(6))[0]
    table = [[-1, 10**9, 1, -7]]
    keywords = {"layout_kv": "PA_ND", "block_table": table, "seqused_kv": [40], "window": (5, 0)}
    assert_rows(backend.run(Case(filled([0]), k, v, keywords))["out"], [2.5])


def test_a_softcap_holds_on_both_sides_of_its_polynomial(backend):
    for lowest, highest in ((-90, 8), (-5, 40), (-60, -20)):  # the scores before it
        keys = np.random.default_rng(0).uniform(lowest, highest, 150)
        options = {"softcap": 30.0, "scale": 1 / D, "causal": True}
        backend.check(Case(filled([1] * 20), filled(keys), filled(np.arange(150) % 3), options))
