"""What the shared suite cannot see of the TPU kernel: each plan, the compiler, and its cycles."""

import functools

import jax
import numpy as np
import pytest

import lab
from experiments.router.probe import tuned_xla
from lab import cycles
from pallas_fa import route
from pallas_fa.router import tpu
from pallas_fa.router.problem import Spec
from pallas_fa.topk.tpu import plans
from tests import jax_internals
from tests.pallas_fa.router.test_router_kernel import keywords
from tests.tpu_lowering import lowered_and_compiled

slow = pytest.mark.slow
SHARED = Spec(20, 3, shared=2)
GROUPED = Spec(132, 2, scoring="softmax", groups=3, top_groups=2)


def with_plan(name, tokens, spec, interpret):
    plan = plans.make(name, tokens, spec.experts, spec.k)
    return functools.partial(tpu.forward, spec, interpret=interpret, plan=plan)


def shapes(dtype, tokens, spec):
    return f"{dtype}[{tokens},{spec.experts + spec.shared}]", f"f32[{spec.experts}]"


@pytest.mark.parametrize("name", plans.NAMES)
@pytest.mark.parametrize("spec", [SHARED, GROUPED], ids=["shared", "grouped"])
def test_every_plan_in_the_interpreter(awkward_rows, name, spec):
    rng = np.random.default_rng(2)
    rows = awkward_rows(rng, spec.experts + spec.shared, np.float16)
    logits = np.resize(rows, (141, rows.shape[1]))
    bias = np.float32(rng.normal(size=spec.experts).round() / 4)
    outputs = jax.jit(with_plan(name, len(logits), spec, True))(logits, bias, None)
    lab.check_route(outputs, logits, bias, spec.k, **keywords(spec))
    assert not jax_internals.races_found("tpu")


@lowered_and_compiled
@pytest.mark.parametrize("name", plans.NAMES)
@pytest.mark.parametrize(
    ("chip", "dtype", "tokens", "spec"),
    [(chip, "f16", 1, SHARED) for chip in ("v4", "v5e", "v7x")]
    + [(chip, "bf16", 20, GROUPED) for chip in ("v4", "v5p", "v6e")],
)
def test_every_plan_compiles(build, name, chip, dtype, tokens, spec):
    call = with_plan(name, tokens, spec, False)
    row = build(call, *shapes(dtype, tokens, spec), "f16[1]", chip=chip)
    assert row.ok, row.reason


@slow
@lowered_and_compiled
@pytest.mark.parametrize("tokens", [3, 1000])
@pytest.mark.parametrize("chip", cycles.CHIPS)
def test_random_options_compile(build, random_case, tokens, chip):
    logits, bias, k, options = random_case
    call = functools.partial(route, k=k, backend="tpu", **options)
    row = build(call, np.resize(logits, (tokens, logits.shape[1])), bias, chip=chip)
    assert row.ok, row.reason


@pytest.mark.libtpu
def test_three_times_faster_than_xla_in_estimated_cycles():
    spec = Spec(256, 8)
    fused, tuned = (
        cycles.estimate(call, *shapes("f32", 128, spec)).cycles
        for call in (
            functools.partial(route, k=8, backend="tpu"),
            functools.partial(tuned_xla, spec),
        )
    )
    assert 3 * fused <= tuned
