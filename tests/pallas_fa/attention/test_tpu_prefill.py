"""The TPU's prefill kernel, in each order that XLA stores tensors in."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pallas_fa.attention.tpu import prefill, tiling, token_major
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import BACKENDS

on_tpu = pytest.mark.parametrize("backend", [b.param() for b in BACKENDS if b.name == "tpu"])
CALLS = {
    "token-major": {"heads": (2, 2), "dims": (128, 256), "causal": True},
    "dims-first": {"heads": (2, 1), "dims": (64, 64), "window": (150, 3), "with_sinks": True},
    "mixed-orders": {"heads": (4, 2), "dims": (48, 128), "layout_out": "BNSD", "softcap": 3.0},
    "ragged": {"heads": (3, 1), "dims": (128, 128), "layout": "TND", "causal": True},
    "ragged-token-major": {"heads": (2, 2), "dims": (128, 128), "layout": "TND", "slack": 3},
}


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small inputs take many steps. It also checks that this kernel is the one that ran."""
    calls, forward = [], prefill.forward
    monkeypatch.setattr(tiling, "_PREFILL_TILE", 128)
    monkeypatch.setattr(prefill, "forward", lambda *x: calls.append(x) or forward(*x))
    jax.clear_caches()
    yield
    assert calls


@on_tpu
@pytest.mark.parametrize("options", CALLS.values(), ids=CALLS)
def test_agrees_with_the_reference(backend, small_tiles, options):
    backend.check(make_case([200, 70], [270, 50], **options))


@on_tpu
@pytest.mark.slow
def test_heads_in_two_groups_with_no_mask(backend, small_tiles):
    backend.check(make_case([128], [256], heads=(16, 16), dims=(128, 128)))


@on_tpu
def test_scores_far_from_the_stale_row_max(backend, small_tiles):
    """Some rows' scores move by `shift` nats in all blocks, and others' in the last one alone."""
    for shift in (-300.0, -15.0, 40.0, 300.0):
        case = make_case([130], [384], causal=True, scale=1.0)
        case.q[..., :2], case.k[..., 0], case.k[..., 1] = 0, 1, 0
        case.q *= np.array(0.125, case.q.dtype)
        case.k[:, :128, :, 1] = 1
        case.q[:, 5, 0, 1] = case.q[:, 129, 1, 0] = shift
        backend.check(case)


@pytest.mark.parametrize("heads", [2, 4, 8])
def test_the_strided_loads_that_the_tpu_interpreter_cannot_run(heads):
    def kernel(x, out):
        out[...] = jax.numpy.stack(token_major.load_heads(x, jax.numpy.int32(1), interpret=False))

    x = np.random.default_rng(0).integers(-(2**15), 2**15, (2, 32, heads, 128), np.int16)
    expected = x[1].swapaxes(0, 1)
    np.testing.assert_array_equal(pl.pallas_call(kernel, expected, interpret=True)(x), expected)


@on_tpu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(backend, small_tiles, seed):
    rng = np.random.default_rng(seed)
    q_lengths = [int(rng.integers(260, 400)), int(rng.integers(0, 200))]
    options = {
        "layout": ("BSND", "TND", "BNSD")[seed % 3],
        "heads": [(2, 2), (4, 2), (3, 1), (4, 4)][rng.integers(4)],
        "dims": [(128, 128), (64, 64), (192, 128), (80, 80)][rng.integers(4)],
        "with_sinks": bool(rng.integers(2)),
        "scale": [None, 1.0, -0.2, 0.0][rng.integers(4)],
        **[{}, {"causal": True}, {"causal": True, "prefix": 150}, {"window": (40, 0)}][seed % 4],
    }
    backend.check(make_case(q_lengths, list(map(int, rng.integers(0, 400, 2))), **options))
