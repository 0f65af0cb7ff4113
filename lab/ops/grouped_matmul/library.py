"""The library's call, for a case's arguments."""

from typing import Any

import jax

import pallas_fa


def grouped_matmul(
    x: jax.Array,
    w: jax.Array,
    group_sizes: jax.Array,
    *,
    x_scale: jax.Array | None = None,
    w_scale: Any = None,
    out_dtype: str | None = None,
    backend: str,
    interpret: bool,
) -> jax.Array:
    w_scale = w_scale.astype("float32") if out_dtype else w_scale
    out = pallas_fa.grouped_matmul(
        x, w, group_sizes, x_scale=x_scale, w_scale=w_scale, backend=backend, interpret=interpret
    )
    return out.astype(out_dtype or out.dtype)
