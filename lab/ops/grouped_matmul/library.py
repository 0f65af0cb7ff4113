"""The library's call, for a case's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

import pallas_fa


def passes_on(to: Callable[..., Any], *own: str) -> Callable[[Any], Any]:
    """Declares what a wrapper's **keywords are, so that a backend refuses a case with others."""

    def declare(wrapper: Any) -> Any:
        names = dict.fromkeys([*inspect.signature(to).parameters, *own])
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        wrapper.__signature__ = inspect.Signature(keywords)
        return wrapper

    return declare


@passes_on(pallas_fa.grouped_matmul, "out_dtype")
def grouped_matmul(out_dtype: str | None = None, **given: Any) -> jax.Array:
    if out_dtype and "w_scale" in given:
        given["w_scale"] = given["w_scale"].astype("float32")
    out = pallas_fa.grouped_matmul(**given)
    return out.astype(out_dtype or out.dtype)
