"""Matrix products of bfloat16 or float16 values on a matrix unit that multiplies only bfloat16.

A float16 is the exact sum of two bfloat16 pieces, and a product is a sum of products of pieces.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

type Pieces = tuple[jax.Array, ...]

_SIGN = -(1 << 31)
_BFLOAT16_BITS = -(1 << 16)
_HIGH_EXPONENT_BITS = 0b111 << 28  # set, they turn float16's largest exponent into float32's


def widen(stored: jax.Array) -> jax.Array:
    """float32 from bfloat16, or from the bits of a float16."""
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32) << 13
    size = jnp.abs(_as_float(bits | _HIGH_EXPONENT_BITS)) * 2.0**-112
    # A subnormal has just gained a leading 1 and lost half its scale. Only then is this the less.
    size = jnp.minimum(size, size + (size - 2.0**-14))
    return _as_float(_as_int(size) | (bits & _SIGN))


def split(x: jax.Array, count: int) -> Pieces:
    """float32 as one bfloat16 piece, or as two that keep 16 bits."""
    if count == 1:
        return (x.astype(jnp.bfloat16),)
    high = _as_float(_as_int(x) & _BFLOAT16_BITS)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def pieces(stored: jax.Array) -> Pieces:
    return split(widen(stored), 2) if stored.dtype == jnp.int16 else (stored,)


def dot_rows(a: Pieces, b: Pieces) -> jax.Array:
    """a b^T with every piece, since an exponential magnifies its error."""
    if len(a) == 2:  # one long contraction, which wastes no lanes on a head dim of 64
        return _dot(jnp.concatenate(a + a, -1), jnp.concatenate(b + b[::-1], -1), 1)
    return _dot(a[0], b[0], 1)


def dot(a: Pieces, b: Pieces) -> jax.Array:
    """a b, less the product of the two low pieces."""
    pairs = [(a[0], b[0])] if len(a) == 1 else [(a[1], b[0]), (a[0], b[1]), (a[0], b[0])]
    first, *others = (_dot(x, y, 0) for x, y in pairs)
    return sum(others, first)


def _dot(a: jax.Array, b: jax.Array, axis_b: int) -> jax.Array:
    batch = tuple(range(a.ndim - 2))
    contract = (a.ndim - 1,), (len(batch) + axis_b,)
    return lax.dot_general(a, b, (contract, (batch, batch)), lax.Precision.DEFAULT, jnp.float32)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _as_int(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)
