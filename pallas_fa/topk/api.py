"""The front door of `top_k`: it checks a call and hands its rows to a backend.

A kernel is a module with `top_k(x, k, method, interpret) -> values, indices`. It gets a matrix
with at least one row, and k of 1 or more.
"""

import numbers
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_fa import _op, backends, sharding
from pallas_fa.topk.keys import Pair

BACKENDS = {name: f"pallas_fa.topk.{name}" for name in ("gpu", "tpu")} | {"xla": "jax.lax"}
METHODS = ("auto", "masked", "lifted", "rank")
KERNEL_DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32")
_WIDENED = ("int16", "uint16", "int8", "uint8", "bool")
KERNEL_MAX_K = {"gpu": 4096, "tpu": 256}

type Inputs = tuple[jax.Array]


class Spec(NamedTuple):
    k: int
    method: str


def top_k(
    x: ArrayLike, k: int, *, method: str = "auto", backend: str = "auto", interpret: bool = False
) -> Pair:
    """The k largest entries along the last axis, equal to `jax.lax.top_k` bit for bit.

    Floats sort in IEEE total order (-NaN < -inf < -0 < +0 < +inf < +NaN), and equal entries in the
    order of their indices. That holds for every method, and every input.

    Args:
      x: an array with at least one axis. The kernels take floats of 16 and 32 bits, integers of up
        to 32 bits and bool.
      k: from 0 to the length of the last axis; at most 4096 on "gpu" and 256 on "tpu".
      method: how the TPU kernel selects: "masked", "lifted", "rank", or "auto" for the one with the
        fewest estimated cycles on this shape. The other backends choose for themselves.
      backend: "gpu", "tpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernel in JAX's CPU interpreter.

    Returns:
      values [..., k] in descending order, differentiable in `x`, and their int32 indices.

    Raises:
      ValueError: an argument has the wrong type, shape, dtype or value.
    """
    x = backends.check_array("x", x)
    real = (jnp.floating, jnp.integer, jnp.bool_)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in real):
        raise ValueError(f"x has dtype {x.dtype}, which has no order; it must hold real numbers")
    if not x.ndim:
        raise ValueError("x is a scalar; it must have an axis to select along")
    if isinstance(k, bool) or not isinstance(k, numbers.Integral):
        raise ValueError(
            f"k is a {type(k).__name__}; it must be a Python integer (static under jit)"
        )
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"k={k} must be from 0 to {x.shape[-1]}, the length of x's last axis")
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method={method!r} must be one of {', '.join(map(repr, METHODS))}")
    wide = jax.dtypes.canonicalize_dtype(x.dtype).itemsize > 4  # a launch has no 64-bit numbers
    trivial = wide or not k or 0 in x.shape
    return TOP_K(Spec(int(k), method), x, backend=backend, interpret=interpret, trivial=trivial)


def _unsupported(backend: str, spec: Spec, x: jax.Array) -> str | None:
    dtype, k = x.dtype, spec.k
    if backend == "xla":
        return None
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return f"x has the symbolic shape {x.shape}, and the kernel's tiles need the sizes"
    if jax.dtypes.canonicalize_dtype(dtype).name not in (*KERNEL_DTYPES, *_WIDENED):
        return f"x has dtype {dtype}, and the kernel takes {', '.join(KERNEL_DTYPES + _WIDENED)}"
    most = KERNEL_MAX_K[backend]
    return f"k is {k}, and the kernel takes at most {most}" if k > most else None


def _labels(_: Spec, x: jax.Array) -> tuple[tuple[str], tuple[str, str]]:
    """Every axis but the last may be sharded."""
    labels = "abcdefghijklmnopqrstuvwxyz"[: x.ndim - 1] + sharding.WHOLE
    return (labels,), (labels, labels)


def _forward(module: ModuleType, spec: Spec, x: jax.Array, interpret: bool) -> Pair:
    if module is jax.lax:
        values, indices = jax.lax.top_k(x, spec.k)
        return values, indices
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.int32 if x.dtype.name in _WIDENED else x.dtype)
    values, indices = module.top_k(rows, spec.k, spec.method, interpret)
    shape = *x.shape[:-1], spec.k
    return values.astype(x.dtype).reshape(shape), indices.reshape(shape)


def _more_rows(launch: _op.Launch, spec: Spec, _size: int, _mapped: object, x: jax.Array) -> Pair:
    """The vmap rule. Left to Pallas, each slice would get blocks of its own."""
    return launch(spec, x)


def _jvp(call: _op.Call, primals: Inputs, tangents: Inputs) -> tuple[Pair, Pair]:
    values, indices = call.differentiable(*primals)
    zero = jax.custom_derivatives.zero_from_primal
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    tangent = jnp.take_along_axis(tangents[0], indices, -1) if is_float else zero(values)
    return (values, indices), (tangent, zero(indices))


_FORWARD = _op.Pass(_op.by_axes(_labels), _unsupported, _forward, _more_rows, plain_xla=True)
TOP_K = _op.Op("top_k", BACKENDS, _FORWARD, _jvp)
