"""`top_k` as XLA does it."""

from __future__ import annotations

import jax


def forward(x: jax.Array, k: int, method: str, interpret: bool) -> tuple[jax.Array, jax.Array]:
    values, indices = jax.lax.top_k(x, k)
    return values, indices
