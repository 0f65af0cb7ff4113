"""The library's call, with the function that a case's activation names."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_fa
from lab.ops.grouped_matmul.library import passes_on
from lab.ops.moe.activation import Activation
from npu_runner.ops.moe import ACTIVATION

_CURVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.sigmoid,
    "gelu": lambda x: (1 + jax.lax.erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: jax.nn.sigmoid((8 / jnp.pi) ** 0.5 * x * (1 + 0.044715 * x * x)),
}


@functools.cache  # the library compiles again for each new function
def _named(form: Activation) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def activation(gate: jax.Array, up: jax.Array) -> jax.Array:
        if (limit := form.swiglu_limit) is not None:
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        curve = _CURVES[form.activation](form.swiglu_alpha * gate)
        gate, up = (
            x if cap is None else cap * jnp.tanh(x / cap)
            for x, cap in ((gate, form.gate_softcap), (up, form.up_softcap))
        )
        return gate * curve * (up + form.up_bias)

    return activation


@passes_on(pallas_fa.moe, "w8a8", *(row.name for row in ACTIVATION))
def moe(w8a8: bool = False, **given: Any) -> jax.Array:
    form = Activation(**{row.name: given.pop(row.name) for row in ACTIVATION if row.name in given})
    return pallas_fa.moe(**given, activation=None if form == Activation() else _named(form))
