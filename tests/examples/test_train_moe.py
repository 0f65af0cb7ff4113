import jax
import numpy as np
import pytest

from examples import train_moe
from pallas_fa import backends


def losses(steps, dtype, **kernel):
    both = (train_moe.our_ops(**kernel), train_moe.PLAIN_OPS)
    return [list(train_moe.train(ops, steps, dtype)) for ops in both]


def test_float32_loss_on_xla_follows_plain_jax():
    with jax.default_matmul_precision("highest"):
        ours, plain = losses(25, "float32", backend="xla")
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    assert ours[-1] < ours[0] / 3


# Compiling the interpreted backward kernels takes most of a minute.
@pytest.mark.parametrize(
    ("backend", "interpret"),
    [
        pytest.param("gpu", False, marks=pytest.mark.gpu),
        pytest.param("gpu", True, marks=pytest.mark.slow),
        pytest.param("tpu", True, marks=pytest.mark.slow),
    ],
)
def test_bfloat16_loss_on_the_pallas_kernels_follows_plain_jax(backend, interpret):
    if not (interpret or backends.available(backend)):
        pytest.skip("the GPU is not a Hopper")
    ours, plain = losses(4 if interpret else 25, "bfloat16", backend=backend, interpret=interpret)
    print(f"largest relative difference: {np.abs(np.divide(ours, plain) - 1).max():.4f}")
    np.testing.assert_allclose(ours, plain, rtol=2e-2)
