"""A caller's JAX settings are for its own code: none may break a backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_fa


@pytest.mark.parametrize(("backend", "platform"), [("xla", "cpu"), ("gpu", "cuda"), ("tpu", "tpu")])
def test_64_bit_numbers_and_strict_promotion(backend, platform):
    def loss(q, logits, scale, lengths):
        out = pallas_fa.dot_product_attention(q, q, q, query_seq_lengths=lengths, backend=backend)
        weights = pallas_fa.route(logits, logits[0], 2, global_scale=scale, backend=backend)[0]
        return out.astype(jnp.float32).sum() + weights.sum()

    primals = np.zeros((1, 16, 1, 64), jnp.bfloat16), np.zeros((8, 8), "f4"), np.float32(1)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(*primals, np.int64([3]))
        lowered = traced.lower(lowering_platforms=(platform,))
    assert [x.dtype for x in lowered.out_info] == [x.dtype for x in primals]
