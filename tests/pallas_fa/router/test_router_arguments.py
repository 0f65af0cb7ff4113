import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from pallas_fa import backends, route

GOOD = {"logits": np.zeros((2, 16), np.float16), "bias": None, "k": 4, "backend": "xla"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": [[0.0] * 16]}, "logits is a list"),
        ({"logits": np.zeros((2, 16), np.int32)}, "dtype int32; it must be float16 or bfloat16"),
        ({"logits": np.zeros((1, 2, 16), np.float16)}, "logits has shape (1, 2, 16)"),
        ({"logits": np.zeros((2, 0), np.float16)}, "logits has 0 columns"),
        ({"bias": np.zeros(16, np.float16)}, "bias has dtype float16; it must be float32"),
        ({"bias": np.zeros(16, np.float32), "n_shared": 1}, "shape (16,); it must be (15,)"),
        ({"k": 0}, "k=0 must be from 1 to 16"),
        ({"k": 16, "n_shared": 1}, "k=16 must be from 1 to 15"),
        ({"k": 2.0}, "k=2.0 must be a Python integer"),
        ({"k": True}, "k=True must be a Python integer"),
        ({"n_shared": -1}, "n_shared=-1 must be from 0 to 15"),
        ({"scoring": "tanh"}, "scoring='tanh' must be 'sigmoid', 'softmax' or 'sqrtsoftplus'"),
        ({"group_score": "sum"}, "group_score='sum' must be 'top2' or 'max'"),
        ({"scoring": "softmax", "n_shared": 1}, "n_shared=1 must be 0 with scoring='softmax'"),
        ({"renormalize": "no"}, "renormalize='no' must be True or False"),
        ({"n_groups": 3}, "n_groups=3 must divide the 16 routed experts"),
        ({"n_groups": 16}, "n_groups=16 must be from 1 to 8"),
        ({"n_groups": 4, "top_groups": 5}, "top_groups=5 must be from 1 to 4"),
        ({"n_groups": 8}, "k=4 must be from 1 to 2: top_groups=1"),
        ({"route_scale": float("nan")}, "route_scale=nan must be a finite number"),
        ({"route_scale": np.ones(1)}, "pass an array as global_scale"),
        ({"global_scale": None}, "global_scale=None must be a finite number or a one-element"),
        ({"global_scale": np.ones(2)}, "global_scale has shape (2,)"),
        ({"backend": "triton"}, "backend='triton'"),
        (
            {"logits": np.zeros((1, 1025), np.float16), "backend": "gpu", "interpret": True},
            "routed experts is 1025, and the kernel takes at most 1024",
        ),
    ],
)
def test_errors_name_the_argument_and_what_is_allowed(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        route(**GOOD | change)


def test_a_traced_k_is_refused_in_words():
    with pytest.raises(ValueError, match=r"k=<traced array.*static under jit"):
        jax.jit(route)(GOOD["logits"], None, 4)


@pytest.mark.skipif(backends.available("gpu"), reason="needs a machine with no H100")
def test_the_gpu_backend_never_falls_back():
    with pytest.raises(RuntimeError, match="needs an NVIDIA Hopper GPU"):
        route(**GOOD | {"backend": "gpu"})


@pytest.mark.parametrize(
    "scale", [2, np.float32(2), jnp.bfloat16(2), np.array(2), np.full((1, 1), 2.0)], ids=repr
)
def test_global_scale_in_any_form(scale):
    weights, _, _ = route(**GOOD, global_scale=scale)
    np.testing.assert_array_equal(weights, np.full((2, 4), 0.5))


def test_xla_goes_past_the_kernels_limits(normal_inputs):
    logits, bias = normal_inputs(2, 1500)
    lab.check_route(route(logits, bias, 40, backend="xla"), logits, bias, 40)
