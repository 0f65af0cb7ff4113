"""Router cases with seeded random tensors."""

from typing import Any

from numpy.typing import DTypeLike

from lab.ops.recipe import Recipe, drawn
from lab.ops.router.op import OP, VALUES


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
    settings: dict[str, Any] = {"T": tokens, "E": experts, "k": k, "n_shared": n_shared}
    settings |= {"dtype": dtype} | ({} if bias else {"bias": None})
    return drawn(OP, name, grad=grad, sharp=sharp, seed=seed, **(VALUES | settings | keywords))
