import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import backends

# Compiled kernels are cheap next to interpreted ones, but both take the same seeds.
SEEDS = range(24 if backends.available("gpu") else 5)


@pytest.fixture
def normal_inputs():
    def make(tokens, experts, shared=0, dtype=np.float16):
        rng = np.random.default_rng(0)
        logits = 2 * rng.normal(size=(tokens, experts + shared))
        return logits.astype(dtype), (0.1 * rng.normal(size=experts)).astype(np.float32)

    return make


def awkward_logits(rng, width, dtype):
    """Ordinary rows, and rows of ties, infinities, NaN, underflow and sorted values."""
    logits = 2 * rng.normal(size=(int(rng.integers(13, 40)), width))
    logits[1] = 0
    logits[2] = logits[2].round()
    logits[3] = np.sort(logits[3])
    logits[4] = np.sort(logits[4])[::-1]
    logits[5] -= 120
    logits[6, 1:] = -np.inf
    for row, value in enumerate((np.inf, -np.inf, np.nan), start=7):
        logits[row, rng.random(width) < 0.4] = value
    logits[10] = np.nan
    return rng.permutation(logits).astype(dtype)


@pytest.fixture
def awkward_rows():
    return awkward_logits


@pytest.fixture(params=SEEDS)
def random_case(request):
    """logits, bias, k and keywords. Neighbouring seeds step through the discrete options."""
    seed = request.param
    rng = np.random.default_rng(seed)
    groups = int(rng.choice([2, 3, 8, 20])) if seed % 2 else 1
    size = max(2, int(2 ** rng.uniform(3, 10)) // groups)
    experts, top_groups = groups * size, int(rng.integers(1, max(groups, 2)))
    softmax = seed % 5 in (1, 2)
    keywords = {
        "n_shared": 0 if softmax else int(rng.integers(4)),
        "route_scale": rng.uniform(0.5, 3),
        "global_scale": np.float16([0.75]) if seed % 4 == 0 else 2.0,
        "scoring": "softmax" if softmax else "sigmoid",
        "renormalize": seed % 7 not in (2, 3),
        "n_groups": groups,
        "top_groups": top_groups,
    }
    dtype = (np.float16, jnp.bfloat16, np.float32)[seed % 3]
    logits = awkward_logits(rng, experts + keywords["n_shared"], dtype)
    bias = np.float32(rng.normal(size=experts).round(1) / 2) if seed % 4 != 2 else None
    return logits, bias, int(rng.integers(1, min(32, top_groups * size) + 1)), keywords
