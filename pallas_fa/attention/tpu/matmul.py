"""Matmuls of bfloat16 or float16 values on the MXU, which multiplies only bfloat16.

A float16 is the exact sum of two bfloat16 terms, hi and lo, so its matmul is a sum of theirs.
"""

import jax
import jax.numpy as jnp
from jax import lax

type HiLo = tuple[jax.Array, ...]  # bfloat16: (hi, lo), or one term alone

_SIGN = -(1 << 31)
_BFLOAT16_BITS = -(1 << 16)
_HIGH_EXPONENT_BITS = 0b111 << 28  # set, they turn float16's largest exponent into float32's


def widen(stored: jax.Array) -> jax.Array:
    """float32 from bfloat16, or from the bits of a float16."""
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32) << 13
    size = jnp.abs(_as_float(bits | _HIGH_EXPONENT_BITS)) * 2.0**-112
    # That read a subnormal x as x / 2 + 2**-15. The second value undoes that, or is the larger.
    size = jnp.minimum(size, size + (size - 2.0**-14))
    return _as_float(_as_int(size) | (bits & _SIGN))


def split(x: jax.Array, count: int) -> HiLo:
    """float32 as one bfloat16 term, or as hi and lo, which keep 16 bits."""
    if count == 1:
        return (x.astype(jnp.bfloat16),)
    high = _as_float(_as_int(x) & _BFLOAT16_BITS)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def hi_lo(stored: jax.Array) -> HiLo:
    return split(widen(stored), 2) if stored.dtype == jnp.int16 else (stored,)


def dot_nt(a: HiLo, b: HiLo) -> jax.Array:
    """a b^T with all four cross terms, since the softmax magnifies the QK matmul's error."""
    if len(a) > len(b):  # b was 8-bit
        return _dot(jnp.concatenate(a, -1), jnp.concatenate(b + b, -1), 1)
    if len(a) == 2:  # one long contraction, which wastes no lanes on a head dim of 64
        return _dot(jnp.concatenate(a + a, -1), jnp.concatenate(b + b[::-1], -1), 1)
    return _dot(a[0], b[0], 1)


def dot(a: HiLo, b: HiLo) -> jax.Array:
    """a b, leaving out lo times lo."""
    pairs = [*((x, b[0]) for x in a[1:]), *((a[0], y) for y in b[1:]), (a[0], b[0])]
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
