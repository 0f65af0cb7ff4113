"""What `gated_delta_rule` refuses, and how it says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import gated_delta_rule


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


def arguments(dim_k=16, dim_v=8, dtype=jnp.bfloat16):
    q, v = zeros(2, 20, 2, dim_k, dtype=dtype), zeros(2, 20, 4, dim_v, dtype=dtype)
    return {"q": q, "k": q, "v": v, "g": zeros(2, 20, 4), "beta": zeros(2, 20, 4)}


POOL = {"initial_state": zeros(3, 4, 16, 8, dtype=np.float32)}
RAGGED = {name: x[0] for name, x in arguments().items()} | {"layout": "TND"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [1.0]}, "q is a list"),
        ({"g": zeros(2, 20, 4, dtype=np.int32)}, "g has dtype int32"),
        ({"k": zeros(2, 20, 2, 16, dtype=np.float16)}, "must have one"),
        ({"k": zeros(2, 20, 4, 16)}, r"k has shape .* must be \(2, 20, 2, 16\)"),
        ({"v": zeros(2, 20, 3, 8)}, "multiple of q's"),
        ({"v": zeros(2, 21, 4, 8)}, "v has shape"),
        ({"g": zeros(2, 20, 4, 8)}, r"\(2, 20, 4\) or \(2, 20, 4, 16\)"),
        ({"beta": zeros(2, 20, 2)}, "beta has shape"),
        ({"layout": "BSH"}, "layout='BSH' must be one of"),
        ({"layout": "TND"}, "has 3 axes"),
        ({"scale": float("nan")}, "must be a finite number"),
        ({"normalize_qk": "no"}, "True or False"),
        ({"initial_state": zeros(2, 4, 8, 16, dtype=np.float32)}, r"must be \(2, 4, 16, 8\)"),
        ({"initial_state": zeros(2, 4, 16, 8)}, "must be float32"),
        ({"state_indices": [0, 1]}, "needs initial_state"),
        ({"initial_state": POOL["initial_state"][:0], "state_indices": [-1, -1]}, "one or more"),
        (POOL | {"state_indices": [0]}, r"must be \(2,\)"),
        (POOL | {"state_indices": [0, 3]}, "holds 3 states"),
        (POOL | {"state_indices": [1, 1]}, "has 1 twice"),
        ({"seqused_q": [20, 21]}, "from 0 to 20"),
        ({"cu_seqlens_q": [0, 20, 40]}, "go together"),
        (RAGGED, "go together"),
        (RAGGED | {"cu_seqlens_q": [0, 21]}, "at most T=20"),
        (RAGGED | {"cu_seqlens_q": 20}, r"must be \(B \+ 1,\)"),
        ({"backend": "tpu"}, "not a backend of gated_delta_rule"),
        (arguments(dtype=np.float32) | {"backend": "gpu"}, "need bfloat16; use backend='xla'"),
        (arguments(dim_k=256) | {"backend": "gpu"}, "up to 128 for k"),
        (arguments(dim_v=12) | {"backend": "gpu"}, "multiples of 8"),
    ],
)
def test_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**arguments() | changes)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (arguments(dim_v=136), "gradients need at most 128"),
        (arguments() | POOL | {"state_indices": [0, 1]}, "no gradient with state_indices"),
    ],
)
def test_the_kernels_refuse_a_gradient_that_they_lack(given, message):
    def loss(v):
        return jax.tree.leaves(gated_delta_rule(**given | {"v": v}, backend="gpu"))[0].sum()

    with pytest.raises(ValueError, match=message):
        jax.jit(jax.grad(loss)).trace(given["v"]).lower(lowering_platforms=("cuda",))
