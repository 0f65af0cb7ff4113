"""A window whose sides are traced, so that one scan runs sliding and full layers."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_fa
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import judge

# Each traced window, and the static one that it means.
WINDOWS = {(37, 3): (37, 3), (-1, 2**31 - 1): None}
MLA = {"dims": (512, 512), "rope_dim": 64, "heads": (16, 1)}
CALLS = {
    "ragged-grad": ([70, 9], [200, 30], {"layout": "TND", "grad": True, "causal": True}),
    "padded-grad": ([150], [150], {"grad": True}),
    "paged": ([70, 1], [300, 90], {"layout": "TND", "layout_kv": "PA_ND"}),
    "decode": ([2, 2], [150, 20], {"layout_kv": "PA_ND"}),
    "tree": ([5, 3], [130, 2], {"with_tree": True}),
    "latent": ([2], [140], MLA),
}


def layer(backend, case):
    """The case's outputs, as a function of its window."""

    def run(window):
        def attend(*qkv):
            return backend.attend(*qkv, **case.keywords, window=window, return_lse=True)

        if case.dout is None:
            return dict(zip(("out", "lse"), attend(case.q, case.k, case.v), strict=True))
        results, pull_back = jax.vjp(attend, case.q, case.k, case.v)
        results += pull_back((case.dout, case.dlse))
        return dict(zip(("out", "lse", "dq", "dk", "dv"), results, strict=True))

    return run


def judge_each(outputs, case, windows):
    for n, window in enumerate(windows):
        static = dataclasses.replace(case, keywords=case.keywords | {"window": window})
        judge({name: np.asarray(x)[n] for name, x in outputs.items()}, static)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "ragged-grad")) for n in CALLS]
)
def test_a_scan_runs_sliding_and_full_layers(backend, name):
    *lengths, options = CALLS[name]
    case = make_case(
        *([n * backend.size(1, 1, 9 if n > 8 else 1) for n in x] for x in lengths), **options
    )
    judge_each(jax.lax.map(layer(backend, case), np.int32([*WINDOWS])), case, WINDOWS.values())


def test_vmap_maps_one_side_and_keeps_the_other(compiled):
    case, lefts = make_case([40] * 2, [60] * 2, grad=True), np.int32([0, 9])

    def run(left, *qkv):
        return layer(compiled, dataclasses.replace(case, q=qkv[0], k=qkv[1], v=qkv[2]))((left, 2))

    twice = (np.stack([x, x]) for x in (case.q, case.k, case.v))
    judge_each(jax.jit(jax.vmap(run))(lefts, *twice), case, [(0, 2), (9, 2)])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_a_ring_of_devices_takes_it():
    mesh = jax.make_mesh((2, 2), ("b", "s"), (AxisType.Auto,) * 2, devices=jax.devices()[:4])
    q = np.random.default_rng(0).standard_normal((2, 16, 1, 8), np.float32)

    def ring(x, left):
        keywords = {"axis_name": "s", "window": (left, 0), "backend": "xla"}
        return pallas_fa.context_parallel_attention(x, x, x, **keywords)

    out = jax.jit(ring)(jax.device_put(q, NamedSharding(mesh, P("b", "s"))), 5)
    expected = pallas_fa.flash_attention(q, q, q, window=(5, 0), backend="xla")
    np.testing.assert_allclose(out, expected, atol=1e-5)


Q = np.ones((1, 4, 1, 8), np.float16)


@pytest.mark.parametrize(
    ("function", "side", "message"),
    [
        (pallas_fa.flash_attention, 1.0, "window has dtype float32"),
        (pallas_fa.flash_attention, np.int32([1, 2]), r"window has a side of shape \(2,\)"),
        (pallas_fa.plan_attention, 1, "leave the plan out"),
    ],
)
def test_what_cannot_be_traced_is_named(function, side, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda left: function(Q, Q, Q, window=(left, 0)))(side)
