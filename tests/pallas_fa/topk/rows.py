"""Rows that break a careless top-k, and the check against jax.lax.top_k."""

import jax
import jax.numpy as jnp
import numpy as np


def awkward_rows(seed, rows, width, dtype):
    """Random bits (so NaN payloads and subnormals), ties, extremes, and keys that nearly tie."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random((rows, width)) < rng.random((rows, 1)) ** 4
    words = np.dtype(f"uint{8 * dtype.itemsize}")
    ones = np.iinfo(words).max
    # 0, -0, and the highest and lowest key of every dtype.
    extremes = np.array([0, ones // 2 + 1, ones // 2, ones], words)
    if jnp.issubdtype(dtype, jnp.floating):
        extremes = np.append(extremes, np.array([np.inf, -np.inf], dtype).view(words))
    kinds = [
        lambda row: row,
        lambda row: rng.choice(extremes, width),
        lambda row: rng.choice(row[:3], width),
        lambda row: row[0] ^ (row & 3),
        lambda row: np.where(rng.random(width) < 2 / width, row, extremes[-1]),
        lambda row: np.where(rng.random(width) < 2 / width, row, ones),
        lambda row: np.sort(row),
        lambda row: rng.choice(extremes[:2], width),
        *(lambda row, value=value: np.full_like(row, value) for value in extremes[:4]),
    ]
    bits = rng.integers(0, ones, (rows, width), words, endpoint=True)
    return np.array([kinds[i % len(kinds)](row) for i, row in enumerate(bits)], words).view(dtype)


def assert_top_k(outputs, x, k):
    values, indices = map(np.asarray, outputs)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.lax.top_k(x, k)[1])
    assert (values.dtype, indices.dtype) == (x.dtype, np.int32)
    np.testing.assert_array_equal(indices, expected)
    # XLA drops the payload of a 16-bit NaN on some devices. The kernels keep it.
    allowed = np.take_along_axis(x, expected, -1), np.asarray(jax.lax.top_k(x, k)[0])
    assert values.tobytes() in [each.tobytes() for each in allowed]
