"""The library's call, with the function that a case's activation names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_fa
from npu_runner.ops.moe import ACTIVATION, MOE

_CURVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.sigmoid,
    "gelu": lambda x: (1 + jax.lax.erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: jax.nn.sigmoid((8 / jnp.pi) ** 0.5 * x * (1 + 0.044715 * x * x)),
}


@functools.cache  # the library compiles again for each new function
def _named(
    name: str,
    alpha: float,
    limit: float | None,
    up_bias: float,
    gate_softcap: float | None,
    up_softcap: float | None,
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def activation(gate: jax.Array, up: jax.Array) -> jax.Array:
        if limit is not None:
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        curve = _CURVES[name](alpha * gate)
        gate, up = (
            x if cap is None else cap * jnp.tanh(x / cap)
            for x, cap in ((gate, gate_softcap), (up, up_softcap))
        )
        return gate * curve * (up + up_bias)

    return activation


def moe(**given: Any) -> jax.Array:
    given.pop("w8a8", None)
    form = [given.pop(row.name, row.default) for row in ACTIVATION]
    is_default = form == [row.default for row in ACTIVATION]
    return pallas_fa.moe(**given, activation=None if is_default else _named(*form))


# A backend refuses a case with an argument that is not listed here.
moe.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in MOE.options]
)
