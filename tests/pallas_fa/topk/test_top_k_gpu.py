"""The GPU kernel's device code, which the interpreter replaces, lowers for CUDA on any host."""

import jax
import pytest

from pallas_fa import top_k


@pytest.mark.parametrize(
    ("dtype", "width", "k"),
    [
        ("float32", 257, 4),
        ("bfloat16", 128, 40),
        ("uint32", 1, 1),
        ("int8", 20, 3),
        ("int8", 20, 20),
        ("bool", 5, 5),
        ("float16", 5001, 300),
        ("float32", 1 << 19, 4096),
    ],
)
def test_lowers_for_cuda(dtype, width, k):
    x = jax.ShapeDtypeStruct((13, width), dtype)
    traced = jax.jit(lambda x: top_k(x, k, backend="gpu")).trace(x)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1
