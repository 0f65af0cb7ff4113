"""The Pallas kernels on a 2x2 mesh that this machine does not have."""

import functools

import jax
import pytest
from jax.experimental import topologies

from lab import cycles
from tests.pallas_fa.sharding import programs
from tests.pallas_fa.sharding.programs import MODES, Checked, attention, projected, ring, router

NONE, NEIGHBOURS = set(), {"collective-permute"}
slow = pytest.mark.slow


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("program", "mode", "expected"),
    [
        *((program, mode, NONE) for program in (attention, router) for mode in MODES),
        (projected, "auto", NONE),
        (programs.data_parallel, "auto", NONE),
        (programs.tensor_parallel, "auto", NONE),
        pytest.param(ring, "auto", NEIGHBOURS, marks=slow),
        pytest.param(ring, "explicit", NEIGHBOURS, marks=slow),
    ],
)
def test_compiled_for_a_v5e_slice(program, mode, expected):
    lower = functools.partial(Checked, program, "tpu", mode, expected)
    row = cycles.estimate_lowered(lower, chip="v5e")
    assert row.ok, row.reason


@pytest.mark.parametrize("mode", [MODES[0], *(pytest.param(m, marks=slow) for m in MODES[1:])])
@pytest.mark.parametrize(
    ("program", "shard"), [(attention, programs.SHARD), (router, programs.ROUTED_SHARD)]
)
def test_lowered_for_cuda_at_the_shape_of_a_shard(program, shard, mode):
    traced = program("gpu", mode, jax.devices("cpu")[:4])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    launches = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert launches and all(f"<{'x'.join(map(str, shard))}x" in line for line in launches)


@pytest.mark.parametrize("mode", MODES[1:])  # with automatic axes, the compiler asks for the kernel
@pytest.mark.parametrize("program", [attention, router, ring])
def test_lowered_for_a_tpu(program, mode):
    traced = program("tpu", mode, jax.devices("cpu")[:4])
    assert "@tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "mode", "expected"),
    [*((p, "auto", NONE) for p in (attention, router, projected)), (ring, "explicit", NEIGHBOURS)],
)
def test_compiled_for_four_gpus_by_one(program, mode, expected):
    """With automatic axes the kernel is lowered by a callback, during compilation."""
    devices = topologies.get_topology_desc(platform="cuda", topology="1x1x4").devices
    Checked(program, "gpu", mode, expected, devices).compile()
