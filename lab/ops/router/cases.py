"""Router cases with seeded random tensors."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lab.cases.recipe import Recipe, from_tensors
from lab.cases.values import Normal, Random, float_dtype

# The standard cases, as (tokens, experts, shared experts, k)
STANDARD = (
    (1, 64, 1, 8),
    (1, 64, 1, 4),
    (8, 64, 1, 8),
    (32, 128, 2, 8),
    (64, 256, 1, 8),
    (128, 256, 1, 6),
    (1, 8, 1, 2),
    (16, 32, 1, 4),
)


def router(
    name: str,
    tokens: int,
    experts: int,
    k: int,
    *,
    n_shared: int = 0,
    dtype: DTypeLike = "float16",
    bias: bool = True,
    grad: bool = False,
    sharp: bool = False,
    seed: int = 0,
    **keywords: Any,
) -> Recipe:
    """Logits are 2 × normal and the bias 0.1 × normal, unless `sharp`. `keywords` are `route`'s."""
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
    recipe = from_tensors(
        name, "router", tensors, {"k": k, "n_shared": n_shared, **keywords}, seed=seed
    )
    return recipe.sharpened() if sharp else recipe


def standard(tokens: int, experts: int, shared: int, k: int, name: str | None = None) -> Recipe:
    name = name or f"T{tokens}-N{experts}-shared{shared}-k{k}"
    return router(
        name, tokens, experts, k, n_shared=shared, route_scale=1.5, global_scale=2.0, sharp=True
    )
