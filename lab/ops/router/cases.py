"""Router cases with seeded random tensors."""

from typing import Any

import numpy as np

from lab.cases.recipe import Recipe, from_tensors
from lab.cases.values import Normal, Random, float_dtype


def router(
    name: str,
    tokens: int,
    experts: int,
    k: int,
    *,
    n_shared: int = 0,
    dtype: Any = "float16",
    bias: bool = True,
    grad: bool = False,
    seed: int = 0,
    **keywords: Any,
) -> Recipe:
    """Logits are 2 × normal and the bias 0.1 × normal. `keywords` are those of `route`."""
    for argument, value, least in (("tokens", tokens, 0), ("experts", experts, 1)):
        if value < least:
            raise ValueError(f"{argument}={value} must be {least} or more")
    dtype = float_dtype(dtype)
    tensors = {"logits": Random((tokens, experts + max(n_shared, 0)), dtype, Normal(2.0))}
    if bias:
        tensors["bias"] = Random((experts,), np.dtype(np.float32), Normal(0.1))
    if grad:
        tensors["dout"] = Random((tokens, k), dtype, Normal())
    if grad and n_shared:
        tensors["dshared"] = Random((tokens, n_shared), dtype, Normal())
    return from_tensors(
        name, "router", tensors, {"k": k, "n_shared": n_shared, **keywords}, seed=seed
    )
