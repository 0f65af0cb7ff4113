"""Conventions that all of Ascend's calls share, and errors that use Ascend's argument names."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends
from pallas_fa.attention.lengths import as_array, is_int, known
from pallas_fa.attention.problem import Array

TEMPLATE_SHAPE = (2048, 2048)  # the fixed triangle that stands for a causal or window mask


class UnsupportedArgument(ValueError, NotImplementedError):
    """An argument that Ascend takes asks for something that these kernels do not compute."""


def refuse(feature: str, **arguments: object) -> None:
    """Raises for the first of `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedArgument(
                f"{name} asks for {feature}, which pallas_fa does not have; leave {name} out"
            )


def check_choice(name: str, value: object, allowed: Collection[int]) -> int:
    if not is_int(value) or value not in allowed:
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(str, allowed))}")
    return int(value)


def check_tensors(**tensors: object) -> None:
    for name, given in tensors.items():
        tensor = backends.check_array(name, given)
        if jnp.issubdtype(tensor.dtype, jnp.integer) or tensor.dtype.itemsize == 1:
            raise UnsupportedArgument(
                f"{name} has dtype {tensor.dtype}, which asks for quantisation; "
                "it must be float16, bfloat16 or float32"
            )


def keep_mask(name: str, hidden: object) -> Array:
    """An Ascend mask (1 = hidden; three axes are B, Sq, Skv) as one of ours (True = attend)."""
    hidden = as_array(name, hidden)
    if hidden.dtype not in (np.bool_, np.int8, np.uint8):
        raise ValueError(
            f"{name} has dtype {hidden.dtype}; it must be int8, uint8 or bool, with 1 = hidden"
        )
    return (hidden[:, None] if hidden.ndim == 3 else hidden) == 0


def dropout_keywords(rate: float, seed: object, offset: object) -> dict[str, Any]:
    """Dropout that Philox's `seed` and `offset` determine, though not to the card's bits."""
    if not rate:
        return {}
    words: list[ArrayLike] = []
    for name, value in ("seed", seed), ("offset", offset):
        if (array := as_array(name, 0 if value is None else value)).size != 1 or (
            not jnp.issubdtype(array.dtype, jnp.integer)
        ):
            raise ValueError(f"{name}={value!r} must be one integer")
        # The same words whether it is a 64-bit int, or traced with 32 bits.
        number = array.reshape(())
        high = number >> 32 if array.dtype.itemsize == 8 else number >> 31 >> 1
        words += [number.astype(np.uint32), high.astype(np.uint32)]
    if all(known(word) == 0 for word in words):
        backends.warn(
            "dropout with seed=0 and offset=0 drops the same weights on every call, because JAX "
            "has no global generator; pass a new seed or offset each step"
        )
    key = functools.reduce(jax.random.fold_in, words, jax.random.key(0))
    return {"dropout_rate": rate, "dropout_key": key}


def ascend_lse(lse: jax.Array | None) -> jax.Array:
    """Ascend marks a row with no key by +inf, and an LSE that was not asked for by no elements."""
    return jnp.zeros(0, jnp.float32) if lse is None else jnp.where(lse == -jnp.inf, jnp.inf, lse)
