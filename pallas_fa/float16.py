"""float16 in a TPU kernel, which cannot load or convert it: the kernel gets the bits as int16."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIGN = -(1 << 31)
_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_EXPONENT_STEP = 1 << 23
_DROPPED = 13  # bits of a float32's fraction that a float16 lacks
_INFINITY, _NAN = np.int32(0x7C00), np.int32(0x7E00)


def as_bits(x: jax.Array) -> jax.Array:
    """What a kernel is given for `x`."""
    return lax.bitcast_convert_type(x, jnp.int16) if x.dtype == jnp.float16 else x


def widen(stored: jax.Array) -> jax.Array:
    """float32 from another float, or from the bits of a float16."""
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32)
    size = (bits & 0x7FFF) << _DROPPED
    finite = size < 31 * _EXPONENT_STEP
    normal = _as_float(size + jnp.where(finite, np.int32(_REBIAS), np.int32(2 * _REBIAS)))
    # The core flushes subnormals, so a float16 one is built with a leading 1 that is then removed.
    small = _as_float(size + (_REBIAS + _EXPONENT_STEP)) - 2.0**-14
    return _as_float(_as_int(jnp.where(size < _EXPONENT_STEP, small, normal)) | (bits & _SIGN))


def rounded_bits(x: jax.Array) -> jax.Array:
    """The bits of the float16 nearest to float32 `x`, ties to even, sign-extended to int32."""
    size = _as_int(x) & ~_SIGN
    odd = (size >> _DROPPED) & 1
    normal = (size + ((1 << _DROPPED - 1) - 1 - _REBIAS) + odd) >> _DROPPED
    # Next to a half, a float32's last bit is worth a float16 subnormal's: the addition rounds.
    small = _as_int(_as_float(size) + 0.5) - int(np.float32(0.5).view(np.int32))
    bits = jnp.where(size < _REBIAS + _EXPONENT_STEP, small, jnp.minimum(normal, _INFINITY))
    return jnp.where(jnp.isnan(x), _NAN, bits) | ((_as_int(x) & _SIGN) >> 16)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _as_int(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)
