"""Each TPU plan: exact in the interpreter, legal for the compiler, and as fast as said."""

import functools

import jax
import numpy as np
import pytest

from experiments.topk import plans as topk_plans
from experiments.topk import published
from lab import cycles
from pallas_fa import top_k
from pallas_fa.topk.api import KERNEL_MAX_K
from pallas_fa.topk.keys import MAX_WIDTH
from pallas_fa.topk.tpu import forward, plans
from tests import jax_internals
from tests.pallas_fa.topk.rows import assert_top_k, awkward_rows
from tests.tpu_lowering import lowered_and_compiled

slow = pytest.mark.slow
every_plan = pytest.mark.parametrize("name", plans.NAMES)
DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32")


def with_plan(name, rows, width, k, interpret):
    plan = plans.make(name, rows, width, k)
    return functools.partial(forward, k=k, method="auto", interpret=interpret, plan=plan)


def check(name, rows, width, k, dtype):
    x = awkward_rows(width, rows, width, dtype)
    assert_top_k(jax.jit(with_plan(name, rows, width, k, True))(x), x, k)
    assert not jax_internals.races_found("tpu")


def random_case(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(2 ** rng.uniform(0, 8.2)), int(2 ** rng.uniform(0, 9.2))
    return rows, width, int(2 ** rng.uniform(0, np.log2(min(width, 40) + 1))), DTYPES[seed % 5]


@every_plan
@pytest.mark.parametrize("case", [(140, 14, 14, "int32"), (24, 200, 5, "float32")], ids=str)
def test_exact_on_awkward_rows(name, case):
    check(name, *case)


def test_a_whole_tile_transposed():
    check(plans.TRANSPOSED, 128, 128, 8, "bfloat16")


@slow
@every_plan
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_are_exact_and_compile(name, seed):
    rows, width, k, dtype = random_case(seed)
    check(name, rows, width, k, dtype)
    call = with_plan(name, rows, width, k, False)
    row = cycles.estimate(call, f"{dtype}[{rows},{width}]", chip=cycles.CHIPS[seed % 5])
    assert row.ok, row.reason


@lowered_and_compiled
@every_plan
@pytest.mark.parametrize(
    ("chip", "dtype", "rows", "width"),
    [
        (chip, *shape)
        for chips in (["v4"] * 3, ["v5e", "v5p", "v5e"], ["v7x", "v6e", "v7x"])
        for chip, shape in zip(
            chips, [("f16", 140, 20), ("bf16", 3, 130), ("f32", 1, 60)], strict=True
        )
    ],
)
def test_compiles(build, name, chip, dtype, rows, width):
    call = with_plan(name, rows, width, 3, False)
    row = build(call, f"{dtype}[{rows},{width}]", chip=chip)
    assert row.ok, row.reason


@lowered_and_compiled
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ("u8[2,3,50]", 4),
        ("f16[2,3000]", 2),
        pytest.param("bf16[4,151936]", 50, marks=slow),
        pytest.param(f"f32[8,{MAX_WIDTH}]", KERNEL_MAX_K["tpu"], marks=slow),
    ],
)
def test_the_front_door_compiles(build, shape, k):
    row = build(functools.partial(top_k, k=k, backend="tpu"), shape, chip="v5e")
    assert row.ok, row.reason


@pytest.mark.libtpu
@pytest.mark.parametrize(("case", "best"), published.BEST.items(), ids=str)
def test_auto_is_estimated_below_the_best_published_cycles(case, best):
    rows, width, k = case
    row = cycles.estimate(functools.partial(top_k, k=k, backend="tpu"), f"f32[{rows},{width}]")
    assert row.cycles <= best


@pytest.mark.libtpu
@every_plan
def test_the_table_that_auto_reads_is_current(name):
    fresh = topk_plans.plan_cycles(name, 32, 64, 8)
    stale = "run: python -m experiments topk_plans"
    assert plans.estimated_cycles(name, 32, 64, 8) == pytest.approx(fresh, rel=0.05), stale


def test_every_shape_gets_a_plan_of_its_method():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows, width = int(2 ** rng.uniform(0, 20)), int(2 ** rng.uniform(0, 10))
        k = int(rng.integers(1, min(width, KERNEL_MAX_K["tpu"]) + 1))
        for method in ("masked", "lifted", "rank"):
            assert plans.choose(method, rows, width, k).name.startswith(method)
        plan = plans.choose("auto", rows, width, k)
        assert plan.rows % 8 == 0 and plans.estimated_cycles(plan.name, rows, width, k) < np.inf


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", cycles.CHIPS[1:])
def test_a_later_chips_factors_are_current(chip):
    fresh = topk_plans.plan_cycles("lifted", 8, 64, 8, chip=chip)
    stale = "run: python -m experiments topk_chips"
    assert plans.estimated_cycles("lifted", 8, 64, 8, chip) == pytest.approx(fresh, rel=0.05), stale
