"""The library's call, for a case's arguments."""

from typing import Any

import jax

import pallas_fa


def grouped_matmul(out_dtype: str | None = None, **given: Any) -> jax.Array:
    if out_dtype and "w_scale" in given:
        given["w_scale"] = given["w_scale"].astype("float32")
    out = pallas_fa.grouped_matmul(**given)
    return out.astype(out_dtype or out.dtype)
