import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries.optimizers import adam
from jax.flatten_util import ravel_pytree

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


def with_our_values(ours, plain):
    """Plain JAX's derivative at our result."""

    def op(*arrays, **keywords):
        value, other = ours(*jax.lax.stop_gradient(arrays), **keywords), plain(*arrays, **keywords)
        return value + (other - jax.lax.stop_gradient(other)).astype(value.dtype)

    return op


def differences(steps, **kernel):
    """Trains on our kernels, and evaluates plain JAX at the same weights at each step.

    Rounding alone changes the experts chosen. So plain JAX has no run of its own, and its gradient
    is taken at our activations.
    """
    our_ops, plain_ops = train_moe.our_ops(**kernel), train_moe.PLAIN_OPS
    if kernel["interpret"]:  # the expert layer would take minutes; its own tests interpret it
        our_ops = dataclasses.replace(our_ops, experts=train_moe.our_ops(backend="xla").experts)
    mixed_ops = train_moe.Ops(
        with_our_values(our_ops.attend, plain_ops.attend),
        plain_ops.route,
        with_our_values(our_ops.experts, plain_ops.experts),
    )
    start, update, weights_of = adam(train_moe.LEARNING_RATE)

    @jax.jit
    def step(number, state, batch):
        (loss, gradients), (_, plain_gradients) = (
            jax.value_and_grad(train_moe.loss)(weights_of(state), batch, ops, "bfloat16")
            for ops in (our_ops, mixed_ops)
        )
        plain_loss = train_moe.loss(weights_of(state), batch, plain_ops, "bfloat16")
        ours, plain = (ravel_pytree(x)[0] for x in (gradients, plain_gradients))
        error = jnp.linalg.norm(ours - plain) / jnp.linalg.norm(plain)
        return update(number, gradients, state), (loss, plain_loss, error)

    state, rows = start(train_moe.initial_weights()), []
    for number, batch in zip(range(steps), train_moe.batches(), strict=False):
        state, row = step(number, state, batch)
        rows.append(row)
    return np.array(rows).T


# Compiling the interpreted backward kernels takes most of a minute.
@pytest.mark.parametrize(
    ("backend", "interpret"),
    [
        pytest.param("gpu", False, marks=pytest.mark.gpu),
        pytest.param("xla", False, marks=pytest.mark.slow),
        pytest.param("gpu", True, marks=pytest.mark.slow),
        pytest.param("tpu", True, marks=pytest.mark.slow),
    ],
)
def test_bfloat16_loss_and_gradients_follow_plain_jax(backend, interpret):
    if backend == "gpu" and not (interpret or backends.available(backend)):
        pytest.skip("the GPU is not a Hopper")
    ours, plain, errors = differences(4 if interpret else 25, backend=backend, interpret=interpret)
    print(f"loss {np.abs(ours / plain - 1).max():.4f}, gradients {np.sort(errors).round(4)}")
    np.testing.assert_allclose(ours, plain, rtol=1e-2)
    assert np.quantile(errors, 0.9) < 1e-2  # a near-tie may still swap an expert
    assert ours[-1] < ours[0] / (1 if interpret else 3)
