"""Microseconds for whole calls: DMA, two cores, and loops that follow a table."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from experiments.topk import probe as topk_probe
from experiments.topk import published
from experiments.tpu import dma_probe
from lab import cycles
from lab.cycles import chips, prefetch
from lab.cycles.dma import Engine


def test_dmas_overlap_their_fixed_costs_and_share_their_bus():
    engine, ends = Engine(chips.TABLE["v4"]), []
    for size, route in ((100, ("hbm", "vmem")), (300, ("hbm", "vmem")), (1000, ("cmem", "vmem"))):
        engine.start(0, engine.link(*route), size * 1024, route, 1)
    while engine.finish_next():
        ends.append(engine.now)
    assert ends == pytest.approx([483.6 + 200 * 1.105, 311 + 500, 483.6 + 400 * 1.105])


def test_a_table_is_laid_out_in_tiles():
    words = prefetch.in_memory(np.arange(6, dtype=np.int32).reshape(2, 3), "{1,0:T(2,2)}")
    assert words == [0, 1, 3, 4, 2, 0, 5, 0]
    assert prefetch.in_memory(np.int8([[1], [2]]), "{1,0:T(4,1)(4,1)}") == [0x0201]


@pytest.mark.libtpu
@pytest.mark.parametrize(("pipeline", "measured"), dma_probe.PUBLISHED.items())
def test_the_published_dma_pipelines(pipeline, measured):
    assert dma_probe.estimate(*pipeline) == pytest.approx(measured, rel=0.1)


@pytest.mark.libtpu
def test_the_published_xla_measurements():
    cases = [x for x in published.measurements() if x.variant == "xla_unstable" and x.cycles]
    pairs = [(case.cycles, topk_probe.estimate(case).cycles) for case in cases if case.k <= 8]
    assert len(pairs) == 5 and published.accuracy(pairs).worst <= 0.05


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", cycles.CHIPS)
def test_a_large_elementwise_op_is_bound_by_memory(chip):
    row = cycles.estimate(lambda x: x + 1, "f32[65536,1024]", chip=chip)
    at_peak = 2 * 65536 * 1024 * 4 / chips.TABLE[chip].hbm_gb_per_s / 1000
    assert row.bound == "memory" and at_peak < row.microseconds < 1.6 * at_peak
    assert (row.error is None) == (chip == "v5e") == any("unchecked" in x for x in row.notes)


def reductions(counts, x, semantics="arbitrary"):
    """Step i of the grid makes counts[i] dependent reductions."""

    def kernel(counts, x, out):
        count = counts[pl.program_id(0)]
        rounds = count // 3 * 3 + count % 3  # later chips have a divider, with a queue of results
        out[...] = lax.fori_loop(0, rounds, lambda _, y: y - y.max(1, keepdims=True), x[...])

    block = pl.BlockSpec((8, 128), lambda i, _: (i, 0))
    grid = pltpu.PrefetchScalarGridSpec(1, (len(counts),), [block], block)
    params = pltpu.CompilerParams((semantics,))
    return pl.pallas_call(kernel, x, grid_spec=grid, compiler_params=params)(2 * counts, x)


def inner_loop(row):
    assert row.ok, row.reason
    return max(row.loops, key=lambda loop: loop.depth)


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v4", "v7x"])
def test_loops_follow_a_table_whose_values_are_known(chip):
    counts, x = np.int32([5, 0, 70, 25]), "f32[32,128]"
    given = inner_loop(cycles.estimate(reductions, counts, x, chip=chip))
    assert given.length_known and given.iterations == 200
    assert not inner_loop(cycles.estimate(reductions, "s32[4]", x, chip=chip)).length_known


@pytest.mark.libtpu
def test_a_table_reaches_a_kernel_inside_a_scan():
    def layers(counts, x):
        return lax.scan(lambda y, _: (reductions(counts, y), None), x, length=30)[0]

    one, many = (cycles.estimate(f, "s32[1]:500", "f32[8,128]") for f in (reductions, layers))
    assert many.microseconds == pytest.approx(30 * one.microseconds, rel=0.05)


@pytest.mark.libtpu
@pytest.mark.parametrize(("chip", "speedup"), [("v4", 2), ("v5p", 2), ("v6e", 1)])
def test_two_cores_share_a_parallel_axis(chip, speedup):
    serial, parallel = (
        cycles.estimate(
            functools.partial(reductions, semantics=x), "s32[4]:500", "f32[32,128]", chip=chip
        )
        for x in ("arbitrary", "parallel")
    )
    assert serial.microseconds / parallel.microseconds == pytest.approx(speedup, rel=0.05)


@pytest.mark.libtpu
def test_a_large_matmul_is_bound_by_the_mxu():
    dot = functools.partial(jax.lax.dot, preferred_element_type=jnp.bfloat16)
    row = cycles.estimate(lambda a, b: dot(a, b), "bf16[2048,2048]", "bf16[2048,2048]", chip="v5e")
    at_peak = 2 * 2048**3 / 197e6
    assert row.bound == "MXU" and at_peak < row.microseconds < 1.5 * at_peak


def test_each_chips_stated_error_is_that_of_its_table(repository):
    rows = json.loads((repository / "results/tpu_accuracy.json").read_text())["rows"]
    for name in ("v5p", "v6e", "v7x"):
        errors = [abs(row["held_out_percent"]) / 100 for row in rows if row["chip"] == name]
        found = np.median(errors), max(errors), len(errors)
        assert chips.TABLE[name].accuracy == pytest.approx(found, abs=0.001)
        assert found[0] <= 0.1 and found[1] <= 0.25


@pytest.mark.libtpu
def test_a_kernel_under_shard_map_whose_table_needs_the_mesh():
    def sharded(x):
        def on_shard(x):
            return reductions(lax.axis_index("chip")[None], x)

        return jax.shard_map(on_shard, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(x)

    assert not inner_loop(cycles.estimate(sharded, "f32[8,128]", chip="v6e")).length_known
