"""`lab.check_*` get a kernel's gradients themselves, and take a PyTorch reference."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
import pallas_fa
from lab import runner_process
from tests.lab.workbench import small

pytestmark = pytest.mark.filterwarnings("ignore::lab.BlindPassWarning")
X, W, DOUT = (np.random.default_rng(0).normal(size=s).astype("f4") for s in ((4, 8), 8, (4, 8)))
IN_THE_RUNNER = """
import numpy as np, torch
from npu_runner.pytorch import in_process
layer, x = torch.nn.Linear(3, 2).bfloat16(), np.full((1, 3), 1 + 2.0**-40)
found = in_process.call_in_float64(
    lambda given: {"out": layer(given["x"].float().to(torch.bfloat16))},
    {"x": x}, ["x"], {"out": np.ones((1, 2))},
)
weight, bias = (p.detach().double().numpy() for p in layer.parameters())
assert abs(found["out"] - (x @ weight.T + bias)).max() < 1e-15
assert abs(found["dx"] - weight.sum(0)).max() < 1e-15
mine = torch.ones(3)
found = in_process.call(lambda g: {"out": g["x"].mul_(2)}, {"x": mine}, ["x"], {"out": mine})
assert found["dx"].tolist() == [2] * 3 and mine.tolist() == [1] * 3 and not mine.requires_grad
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="the lab's Python has no PyTorch")


def test_a_jax_kernel_is_differentiated():
    inputs = small(dtype="float32", grad=True).inputs()
    assert {"dq", "dk", "dv"} <= {*lab.check_attention(pallas_fa.flash_attention, **inputs).ratios}

    def stops(q, k, v, **options):
        return pallas_fa.flash_attention(q, jax.lax.stop_gradient(k), v, **options)

    with pytest.raises(AssertionError, match=r"^dk is wrong"):
        lab.check_attention(stops, **inputs)
    assert (
        "dlogits" in lab.check_route(pallas_fa.route, X, None, 2, drouted_weights=X[:, :2]).ratios
    )
    verdict = lab.check_op(
        lambda x, w: jnp.tanh(x) * w, lambda x, w: np.tanh(x) * w, X, W, dout=DOUT
    )
    assert set(verdict.ratios) == {"out", "dx", "dw"}


def test_a_kernel_that_takes_the_cotangent_gives_its_own_gradients():
    inputs = small(dtype="float32", grad=True).inputs()

    def own(q, k, v, **options):
        found = lab.reference.attention(q, k, v, **options)
        return {name: found[name].astype("f4") for name in ("out", "dq", "dk", "dv")}

    assert lab.check_attention(own, **inputs).passed


def test_pytorchs_half_of_it(runner_python, repository):
    command = [runner_python, "-c", IN_THE_RUNNER]
    subprocess.run(command, cwd=repository, env=runner_process.environment(), check=True)


@pytest.mark.parametrize("as_tensors", [True, False])
def test_a_pytorch_kernel_is_differentiated(torch, as_tensors):
    def kernel(q, k, v, keeps=lambda k: k):
        q, k, v = (x.transpose(1, 2) for x in (q, keeps(k), v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out.transpose(1, 2)

    inputs = small(dtype="float32", grad=True).inputs()
    inputs = {name: torch.tensor(x) if as_tensors else x for name, x in inputs.items()}
    assert "dk" in lab.check_attention(kernel, **inputs).ratios
    assert lab.check_attention(kernel, *map(inputs.get, "qkv")).passed
    with pytest.raises(AssertionError, match=r"^dk is wrong"):
        lab.check_attention(lambda q, k, v: kernel(q, k, v, torch.detach), **inputs)


def test_a_pytorch_reference(torch):
    def reference(x, w, eps):
        return (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * w

    def kernel(x, w, eps):
        return torch.nn.functional.rms_norm(x, w.shape, w, eps)

    x, w, dout = (torch.tensor(array).bfloat16() for array in (X, W, DOUT))
    assert set(lab.check_op(kernel, reference, x, w, eps=0.1, dout=dout).ratios) == {
        "out",
        "dx",
        "dw",
    }
    with pytest.raises(AssertionError, match="out is wrong"):
        lab.check_op(lambda x, w, eps: kernel(x, 1 + w, eps), reference, x, w, eps=0.1)
    assert lab.check_op(jax.nn.silu, torch.nn.SiLU(), X, dout=DOUT).passed
    # One that makes its own tensors still gets NumPy's arrays.
    assert lab.check_op(jnp.tanh, lambda x: torch.from_numpy(x).tanh().numpy(), X).passed
