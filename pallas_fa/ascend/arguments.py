"""Conventions that all of Ascend's calls share, and errors that use Ascend's argument names."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.attention.arguments import renamed as renamed
from pallas_fa.attention.lengths import as_array, is_int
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
    for name, tensor in tensors.items():
        if not isinstance(tensor, jax.Array | np.ndarray):
            raise ValueError(
                f"{name} is a {type(tensor).__name__}; it must be a JAX or NumPy array"
            )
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


def ascend_lse(lse: jax.Array | None) -> jax.Array:
    """Ascend marks a row with no key by +inf, and an LSE that was not asked for by no elements."""
    return jnp.zeros(0, jnp.float32) if lse is None else jnp.where(lse == -jnp.inf, jnp.inf, lse)
