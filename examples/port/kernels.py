"""The two ops in Pallas and in PyTorch. The lab runs each function in its framework's Python."""

import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl

ROWS = 128  # of a block


@jax.jit(static_argnames=("eps", "interpret"))
def rms_norm_pallas(
    x: jax.Array, weight: jax.Array, eps: float, interpret: bool = jax.default_backend() != "tpu"
) -> jax.Array:
    def kernel(x_ref: jax.Ref, weight_ref: jax.Ref, out_ref: jax.Ref) -> None:
        x = x_ref[...].astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
        out_ref[...] = (x * weight_ref[...]).astype(out_ref.dtype)

    rows = pl.BlockSpec((ROWS, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(len(x), ROWS),),
        in_specs=[rows, pl.BlockSpec()],
        out_specs=rows,
        interpret=interpret,
    )(x, weight[None])


@jax.jit(static_argnames="interpret")
def rope_pallas(
    x: jax.Array, cos: jax.Array, sin: jax.Array, interpret: bool = jax.default_backend() != "tpu"
) -> jax.Array:
    def kernel(x_ref: jax.Ref, cos_ref: jax.Ref, sin_ref: jax.Ref, out_ref: jax.Ref) -> None:
        x = x_ref[...].astype(jnp.float32)
        first, second = jnp.split(x, 2, axis=-1)
        rotated = jnp.concatenate([-second, first], axis=-1)
        out_ref[...] = (x * cos_ref[...] + rotated * sin_ref[...]).astype(out_ref.dtype)

    batch, length, heads, dim = x.shape
    tokens = pl.BlockSpec((None, ROWS, heads, dim), lambda b, i: (b, i, 0, 0))
    angles = pl.BlockSpec((None, ROWS, 1, dim), lambda b, i: (0, i, 0, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(batch, pl.cdiv(length, ROWS)),
        in_specs=[tokens, angles, angles],
        out_specs=tokens,
        interpret=interpret,
    )(x, cos.astype(jnp.float32), sin.astype(jnp.float32))


def rms_norm_torch(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def rope_torch(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
