"""The dropout hash looks like independent coin flips."""

import jax
import numpy as np
import pytest

from pallas_fa.attention import dropout

TOKENS = 1024


def kept(seeds, rate, first_query=0, first_key=0):
    index, words = np.arange(TOKENS), (seeds[..., n, None, None] for n in range(2))
    return np.asarray(dropout.keep(*words, first_query + index[:, None], first_key + index, rate))


@pytest.mark.parametrize(("seed", "rate"), [(0, 0.1), (1, 0.5), (2, 0.9)])
def test_decisions_have_the_rate_and_no_correlation(seed, rate):
    seeds = np.concatenate([dropout.seeds(jax.random.key(seed + n), 1, 2) for n in range(2)])
    x = (kept(seeds, rate).astype(np.float32) - (1 - rate)) / np.sqrt(rate * (1 - rate))
    # Each of these is a standard normal variable if the decisions are independent.
    assert abs(x.sum() / np.sqrt(x.size)) < 4
    for axis in range(4):
        assert np.std(x.sum(axis) / np.sqrt(x.shape[axis])) == pytest.approx(1, abs=0.05)
        pairs = x.take(0, axis) * x.take(1, axis)
        assert abs(pairs.sum() / np.sqrt(pairs.size)) < 4.5
    # Every circular shift at once, and every pair of rows and of columns.
    head = x[0, 0]
    shifts = np.fft.irfft2(np.abs(np.fft.rfft2(head)) ** 2).ravel()[1:] / TOKENS
    assert np.abs(shifts).max() < 6.5
    for gram in (head @ head.T, head.T @ head):
        pairs = gram[np.triu_indices(TOKENS, 1)] / np.sqrt(TOKENS)
        assert np.std(pairs) == pytest.approx(1, abs=0.02)
        assert np.abs(pairs).max() < 7


def test_shifted_seeds_continue_the_sequence():
    seeds = dropout.seeds(jax.random.PRNGKey(3), 1, 1)
    np.testing.assert_array_equal(kept(dropout.shift(seeds, 5, 77), 0.3), kept(seeds, 0.3, 5, 77))
