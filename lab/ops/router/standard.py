"""The standard cases, with sharp values, which the demo and the agreement tables share."""

from lab.ops.recipe import Recipe
from lab.ops.router import cases

# (tokens, experts, shared experts, k)
ROUTER = (
    (1, 64, 1, 8),
    (1, 64, 1, 4),
    (8, 64, 1, 8),
    (32, 128, 2, 8),
    (64, 256, 1, 8),
    (128, 256, 1, 6),
    (1, 8, 1, 2),
    (16, 32, 1, 4),
)


def router(tokens: int, experts: int, shared: int, k: int, name: str | None = None) -> Recipe:
    name = name or f"T{tokens}-N{experts}-shared{shared}-k{k}"
    return cases.router(
        name, tokens, experts, k, n_shared=shared, route_scale=1.5, global_scale=2.0, sharp=True
    )


def demo(timed: bool) -> list[Recipe]:
    large = [router(4096, 256, 1, 8, name="demo-router-4096")] if timed else []
    return [router(8, 64, 1, 8, name="demo-router"), *large]
