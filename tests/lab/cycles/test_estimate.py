"""Estimates from the real TPU compiler: against published measurements, and its odd ends."""

import os
import time

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

from experiments.topk import probe as topk_probe
from experiments.topk import published
from lab import cycles

pytestmark = pytest.mark.libtpu
TILE = "f32[8,128]"


def test_the_published_pallas_measurements():
    cases = [case for case in published.measurements() if case.variant.startswith("pallas")]
    rows = [topk_probe.estimate(case) for case in cases]
    pairs = list(zip(cases, rows, strict=True))
    found = published.accuracy([(case.cycles, row.cycles) for case, row in pairs])
    assert found.rows == 20 and found.median <= 0.05 and found.worst <= 0.15
    assert found.pairs > 100 and found.misordered == 0
    assert all(case.xlu_ops in (None, row.xlu_ops) for case, row in pairs)
    assert all(sum(row.stalls.values()) == row.cycles for row in rows)


def test_accuracy_sees_a_wrong_order():
    found = published.accuracy([(100, 150), (110, 110), (200, 140)])
    assert (found.pairs, found.misordered, found.worst) == (2, 1, 0.5)


def test_a_large_matmul_runs_near_the_matrix_units_peak():
    def product(a, b):
        return jnp.dot(a, b, preferred_element_type=jnp.float32)

    row = cycles.estimate(product, "bf16[512,256]", "bf16[256,256]", vmem=True)
    peak = 512 * 256 * 256 / (4 * 128 * 128)
    assert peak < row.cycles < 1.5 * peak and row.busy["MXU"] > 0.65


def test_grids_and_loops_count_every_iteration():
    def kernel(x, out):
        out[...] = lax.fori_loop(0, 5, lambda _, y: y - y.max(1, keepdims=True), x[...])

    def call(x):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(kernel, x, grid=(6,), in_specs=[block], out_specs=block)(x)

    row = cycles.estimate(call, "f32[48,128]")
    assert 30 * 79 < row.cycles < 1.3 * 30 * 79 and row.xlu_ops == 1
    assert max(row.loops, key=lambda loop: loop.depth).iterations == 30


def test_a_loop_of_unknown_length_is_declared():
    def grow(x):
        return lax.while_loop(lambda y: y.sum() < 100, lambda y: y * 2, x)

    once, often = (cycles.estimate(grow, TILE, vmem=True, trips=trips) for trips in (1, 4))
    assert often.cycles - once.cycles == 3 * often.loops[0].cycles_per_iteration
    assert any("unknown length" in note for note in often.notes)


def test_a_grid_of_unknown_length_runs_its_body_once_a_trip():
    def kernel(x, out):
        out[...] = x[...] - x[...].max(1, keepdims=True)

    def call(x, steps):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(kernel, x, grid=(steps,), in_specs=[block], out_specs=block)(x)

    for trips in (1, 3):
        row = cycles.estimate(call, "f32[48,128]", "s32[]", trips=trips)
        assert round(row.stalls["XLU result"] / 70) == trips


def test_a_kernel_that_loads_nothing_is_timed():
    row = cycles.estimate(lambda: jnp.ones((512, 128)), vmem=True)
    assert row.stalls["issue"] >= 512 // 8


def test_a_refusal_is_a_row_with_the_compilers_reason():
    row = cycles.estimate(lambda x: x + x, "f16[16,128]", vmem=True)
    assert not row.ok and "Mosaic failed to compile" in row.reason and row.bundles is None


def test_a_crash_or_a_hang_is_a_row_and_the_next_program_compiles():
    assert "no result after 0.2 s" in cycles.estimate(lambda: time.sleep(60), timeout=0.2).reason
    assert "died (status 3)" in cycles.estimate(lambda: os._exit(3)).reason
    assert cycles.estimate(jax.jit(lambda x: x + 1), TILE).ok


def test_the_compiler_never_asks_a_metadata_server(monkeypatch, tmp_path):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    assert cycles.compiler.environment(tmp_path)["TPU_SKIP_MDS_QUERY"] == "1"


@pytest.mark.parametrize(
    ("argument", "keywords", "message"),
    [
        (3, {}, "bind constants with functools.partial"),
        (TILE, {"chip": "v9"}, "must be one of v4, v5e, v5p, v6e, v7x"),
        (TILE, {"trips": 0}, "at least 1"),
        (TILE, {"timeout": float("nan")}, "positive number"),
    ],
)
def test_bad_arguments_are_named(argument, keywords, message):
    with pytest.raises(ValueError, match=message):
        cycles.estimate(jnp.exp, argument, **keywords)
