"""The front door of `top_k`: it checks a call and hands its rows to a backend.

A kernel is a module with `top_k(x, k, method, interpret) -> values, indices`. It gets a matrix
with at least one row, and k of 1 or more.
"""

import functools
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends, sharding
from pallas_fa.topk.keys import Pair

BACKENDS = {name: f"pallas_fa.topk.{name}" for name in ("gpu", "tpu")} | {"xla": "jax.lax"}
METHODS = ("auto", "masked", "lifted", "rank")
KERNEL_DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32")
_WIDENED = ("int16", "uint16", "int8", "uint8", "bool")
KERNEL_MAX_K = 256

type Inputs = tuple[jax.Array]


def top_k(
    x: ArrayLike, k: int, *, method: str = "auto", backend: str = "auto", interpret: bool = False
) -> Pair:
    """The k largest entries along the last axis, equal to `jax.lax.top_k` bit for bit.

    Floats sort in IEEE total order (-NaN < -inf < -0 < +0 < +inf < +NaN), and equal entries in the
    order of their indices. That holds for every method, and every input.

    Args:
      x: an array with at least one axis. The kernels take floats of 16 and 32 bits, integers of up
        to 32 bits and bool.
      k: from 0 to the length of the last axis; on the kernels at most 256.
      method: how the TPU kernel selects: "masked", "lifted", "rank", or "auto" for the one with the
        fewest estimated cycles on this shape. The other backends choose for themselves.
      backend: "gpu", "tpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernel in JAX's CPU interpreter.

    Returns:
      values [..., k] in descending order, differentiable in `x`, and their int32 indices.

    Raises:
      ValueError: an argument has the wrong type, shape, dtype or value.
    """
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(f"x is a {type(x).__name__}; it must be a JAX or NumPy array")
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
    name = backends.choose("top_k", BACKENDS, backend, interpret, _beyond_kernels(x, k))
    x = backends.require_device(name, interpret, x)
    if x.dtype.itemsize <= 4:  # a launch has no 64-bit numbers, and no kernel takes them
        name = backends.deferred(name, backend, interpret)
    return _compiled(int(k), method, name if k and 0 not in x.shape else "xla", interpret, x)


def _beyond_kernels(x: jax.Array, k: int) -> str | None:
    dtype = x.dtype
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return f"x has the symbolic shape {x.shape}, and the kernel's tiles need the sizes"
    if jax.dtypes.canonicalize_dtype(dtype).name not in (*KERNEL_DTYPES, *_WIDENED):
        return f"x has dtype {dtype}, and the kernel takes {', '.join(KERNEL_DTYPES + _WIDENED)}"
    return f"k is {k}, and the kernel takes at most {KERNEL_MAX_K}" if k > KERNEL_MAX_K else None


def _by_row(function: Callable[[jax.Array], Pair], x: jax.Array) -> sharding.Op:
    """`function` as an op that is sharded along every axis but the last."""
    labels = "abcdefghijklmnopqrstuvwxyz"[: x.ndim - 1] + sharding.WHOLE
    return sharding.Op(lambda _, own: function(own), (labels,), (labels, labels))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(k: int, method: str, name: str, interpret: bool, x: jax.Array) -> Pair:
    op = _by_row(functools.partial(_run, k, method, name, interpret), x)
    return sharding.over_explicit_axes(op, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _run(k: int, method: str, name: str, interpret: bool, x: jax.Array) -> Pair:
    def launch(x: jax.Array) -> Pair:
        chosen = backends.choose("top_k", BACKENDS, name, interpret, _beyond_kernels(x, k))
        if chosen == "xla":
            values, indices = jax.lax.top_k(x, k)
            return values, indices
        kernel = backends.load(BACKENDS, chosen).top_k
        return _on_kernel(functools.partial(kernel, k=k, method=method, interpret=interpret), k, x)

    if name == "xla":
        return launch(x)
    return sharding.over_auto_axes(_by_row(launch, x), x, by_platform=name == "auto")


def _on_kernel(select: Callable[[jax.Array], Pair], k: int, x: jax.Array) -> Pair:
    @jax.custom_batching.custom_vmap
    def on_shard(x: jax.Array) -> Pair:
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.int32 if x.dtype.name in _WIDENED else x.dtype)
        values, indices = select(rows)
        return values.astype(x.dtype).reshape(*x.shape[:-1], k), indices.reshape(*x.shape[:-1], k)

    # A mapped axis is just more rows. Left to Pallas, each slice would get blocks of its own.
    on_shard.def_vmap(lambda _size, _mapped, x: (on_shard(x), (True, True)))
    return on_shard(x)


@_run.defjvp
def _run_jvp(
    k: int, method: str, name: str, interpret: bool, primals: Inputs, tangents: Inputs
) -> tuple[Pair, Pair]:
    values, indices = _run(k, method, name, interpret, *primals)
    zero = jax.custom_derivatives.zero_from_primal
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    tangent = jnp.take_along_axis(tangents[0], indices, -1) if is_float else zero(values)
    return (values, indices), (tangent, zero(indices))
