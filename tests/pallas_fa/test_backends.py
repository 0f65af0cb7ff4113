import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from pallas_fa import backends, plan_attention

TABLE = {"gpu": "", "xla": ""}
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
H100 = SimpleNamespace(platform="gpu", device_kind="H100", compute_capability="9.0")
A100 = SimpleNamespace(platform="gpu", device_kind="A100", compute_capability="8.0")


@pytest.fixture
def on(monkeypatch):
    backends._warn_once.cache_clear()
    return lambda device: monkeypatch.setattr(backends, "_default_device", lambda: device)


@pytest.mark.parametrize(
    ("device", "backend", "interpret", "unsupported", "chosen", "warning"),
    [
        (CPU, "auto", False, None, "xla", None),
        (CPU, "auto", True, None, "gpu", None),
        (CPU, "gpu", False, None, "gpu", None),
        (H100, "auto", False, None, "gpu", None),
        (H100, "xla", False, "too wide", "xla", None),
        (H100, "auto", False, "too wide", "xla", "too wide"),
        (A100, "auto", False, None, "xla", "no kernel for A100"),
    ],
)
def test_choice_and_its_one_warning(on, device, backend, interpret, unsupported, chosen, warning):
    on(device)
    refusals = dict.fromkeys(("gpu", "tpu"), unsupported)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert backends.choose("op", TABLE, backend, interpret, refusals.get) == chosen
    assert [warning in str(w.message) for w in caught] == ([True] if warning else [])


@pytest.mark.filterwarnings("ignore:.*cuDNN cannot run the call")
@pytest.mark.parametrize(
    ("device", "refusing", "chosen"),
    [(H100, "", "gpu"), (H100, "gpu", "cudnn"), (A100, "", "cudnn"), (A100, "cudnn", "xla")],
)
def test_auto_takes_cudnn_only_where_our_kernel_cannot_run(on, device, refusing, chosen):
    on(device)
    table = dict.fromkeys(("gpu", "cudnn", "xla"), "")
    assert backends.choose("op", table, "auto", False, {refusing: "no"}.get) == chosen


def test_a_named_backend_never_falls_back(on):
    on(H100)
    with pytest.raises(ValueError, match="backend='gpu' cannot run this op call: too wide"):
        backends.choose("op", TABLE, "gpu", False, {"gpu": "too wide"}.get)


def guarded(x):
    return backends.require_device("gpu", False, x).sum()


@pytest.mark.parametrize("device", [CPU, A100])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad, jax.vmap])
def test_a_missing_device_is_named(on, device, transform):
    on(device)
    cpu = jax.default_device(jax.devices("cpu")[0])
    with cpu, pytest.raises(RuntimeError, match=r"needs an NVIDIA Hopper GPU.*interpret=True"):
        transform(lambda x: guarded(x))(jnp.ones(2))


def test_a_gpu_call_lowers_for_cuda_without_a_gpu(on):
    on(CPU)
    traced = jax.jit(jax.vmap(jax.value_and_grad(guarded))).trace(jnp.ones((2, 3)))
    assert "stablehlo.reduce" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_plan_is_for_the_sms_of_the_device_that_runs_it(on):
    def sms():
        return plan_attention(*[jax.ShapeDtypeStruct((8, 4096, 8, 64), "bfloat16")] * 3).num_sms

    on(SimpleNamespace(**vars(H100), core_count=114))
    assert sms() == 114
    h20 = jax.sharding.AbstractDevice("H20", 78, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h20)):
        assert sms() == 78


def test_a_committed_array_brings_its_own_device(on):
    on(H100)
    cpu = jax.devices("cpu")[-1]
    with backends.beside(jax.device_put(0.0, cpu)):
        assert jax.config.jax_default_device == cpu


def test_importing_the_library_loads_no_kernel():
    code = "import sys, pallas_fa; sys.exit(any('experimental.pallas' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
