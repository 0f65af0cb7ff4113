"""The `xla` backend's matmul. pallas_fa has no kernel for it."""

import jax
import jax.numpy as jnp


def matmul(a: jax.Array, b: jax.Array, *, backend: str, interpret: bool) -> jax.Array:
    if backend != "xla":
        raise ValueError(f"backend={backend!r} has no matmul")
    # By default a GPU rounds float32 inputs to TF32, and a TPU to bfloat16.
    product = jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
    return product.astype(a.dtype)
