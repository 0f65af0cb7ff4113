"""The front doors of the expert layer and the grouped matmul."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from pallas_fa import backends
from pallas_fa.moe.halves import gate_and_up
from pallas_fa.moe.limits import on_scalars
from pallas_fa.moe.problem import Activation, Layer, Matrices, Product, swiglu
from pallas_fa.moe.transforms import BACKENDS, GROUPED_MATMUL, MOE, Spec, Starts

FLOATS = ("bfloat16", "float16", "float32")
EIGHT_BITS = ("int8", "float8_e4m3fn")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")

type Stored = tuple[Array, Array | None]  # a weight and its scale


def moe(
    x: ArrayLike,
    w_in: ArrayLike | Sequence[ArrayLike],
    w_out: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    *,
    activation: Activation | None = None,
    b_in: ArrayLike | None = None,
    b_out: ArrayLike | None = None,
    w_in_scale: ArrayLike | Sequence[ArrayLike] | None = None,
    w_out_scale: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> Array:
    """The expert layer: each token's weighted sum of its experts' gated MLPs.

    `y[t] = sum_j weights[t, j] * (activation(gate, up) @ w_out[e] + b_out[e])`, where
    `e = indices[t, j]`, and gate and up are the halves of `x[t] @ w_in[e] + b_in[e]`.

    Args:
      x: bfloat16, float16 or float32 [T, H]. T may be 0.
      w_in: [E, H, 2I] with the gate first, or a pair (gate, up) of [E, H, I].
      w_out: [E, I, H]. Each weight has x's dtype, or is int8 or float8_e4m3fn with a scale.
      weights: floating-point [T, k], as `route` returns them.
      indices: integer [T, k]. One outside 0..E-1 adds nothing, whatever its weight or token holds.
      activation: an elementwise JAX function of float32 (gate, up). By default `silu(gate) * up`.
        It is compiled in, so define it once.
      b_in: [E, 2I].
      b_out: [E, H].
      w_in_scale: real = stored * scale. Each axis is the weight's, 1, or a divisor that means equal
        blocks. A pair for a pair.
      w_out_scale: likewise.
      backend: "gpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernels in JAX's CPU interpreter.

    Returns:
      [T, H] in x's dtype, with the same bits every time. Without scales it has a first derivative
      in reverse mode, in every floating-point argument.

    Raises:
      ValueError: an argument has the wrong type, shape or dtype.
    """
    sizes: dict[str, tuple[int, str]] = {}
    x = _array("x", x, "T H", FLOATS, sizes)
    stored_out = _stored("w_out", w_out, w_out_scale, "E I H", x, sizes)
    sizes["2I"] = 2 * sizes["I"][0], "w_out"
    if isinstance(w_in, tuple | list):
        scales = [None] * 2 if w_in_scale is None else w_in_scale
        if len(w_in) != 2 or not isinstance(scales, tuple | list) or len(scales) != 2:
            raise ValueError("w_in must be one array or a pair (gate, up), and w_in_scale the same")
        stored_in = [
            _stored("w_in", w, s, "E H I", x, sizes) for w, s in zip(w_in, scales, strict=True)
        ]
    else:
        stored_in = [_stored("w_in", w_in, w_in_scale, "E H 2I", x, sizes)]
    weights = _array("weights", weights, "T k", FLOATS, sizes)
    indices = _array("indices", indices, "T k", INTEGERS, sizes)
    biases = [
        None if bias is None else _array(name, bias, axes, FLOATS, sizes)
        for name, bias, axes in (("b_in", b_in, "E 2I"), ("b_out", b_out, "E H"))
    ]
    _refuse_empty(sizes, "E", "H", "I")
    backends.check_choice("moe", BACKENDS, backend, interpret)
    activation = swiglu if activation is None else _elementwise(activation)
    with backends.beside(x):
        arrays = x, stored_in, stored_out, weights, _in_32_bits(indices), *biases
        return _moe(activation, backend, interpret, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moe(
    activation: Activation,
    backend: str,
    interpret: bool,
    x: Array,
    stored_in: list[Stored],
    stored_out: Stored,
    weights: Array,
    indices: Array,
    b_in: Array | None,
    b_out: Array | None,
) -> Array:
    if not indices.size:
        return jnp.zeros_like(x)
    w_in, w_out = tuple(_matrices(w, 2 // len(stored_in)) for w in stored_in), _matrices(stored_out)
    biases = (None if b is None else _in_halves(b, n) for b, n in ((b_in, 2), (b_out, 1)))
    layer = Layer(w_out, w_in, x, weights, indices, *biases)
    experts = _starts(*((w, 0) for w in (w_out, *w_in)))
    starts = Starts(experts, _starts((w_out, 1), *((w, 3) for w in w_in)))
    y = MOE(Spec(activation), layer, starts, backend=backend, interpret=interpret)
    sharding = jax.typeof(x).sharding
    return jax.reshard(y, sharding) if sharding.mesh.explicit_axes else y


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    *,
    x_scale: ArrayLike | None = None,
    w_scale: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> Array:
    """`jax.lax.ragged_dot`: consecutive groups of x's rows, each times its own matrix.

    Args:
      x: bfloat16, float16 or float32 [M, K]; or int8 or float8_e4m3fn, with `x_scale`.
      w: [E, K, N] in x's dtype; or int8 or float8_e4m3fn, with `w_scale`.
      group_sizes: integer [E], which may be traced. A negative size counts as 0, and groups end
        at row M.
      x_scale: [M, 1]. It needs 8-bit weights too.
      w_scale: real = stored * scale. Each axis is w's, 1, or a divisor that means equal blocks.
      backend: "gpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernels in JAX's CPU interpreter.

    Returns:
      [M, N] in x's dtype, or for an 8-bit x in `w_scale`'s. Rows past the last group are 0,
      whatever x holds there. Without scales it has a first derivative in reverse mode.

    Raises:
      ValueError: an argument has the wrong type, shape or dtype.
    """
    sizes: dict[str, tuple[int, str]] = {}
    x = _array("x", x, "M K", FLOATS + EIGHT_BITS, sizes)
    if (x.dtype.name in EIGHT_BITS) != (x_scale is not None) or (
        x_scale is not None and w_scale is None
    ):
        raise ValueError(
            f"x is {x.dtype}; x_scale goes with an 8-bit x, and only with it, and both need w_scale"
        )
    stored = _stored("w", w, w_scale, "E K N", x, sizes)
    group_sizes = _in_32_bits(_array("group_sizes", group_sizes, "E", INTEGERS, sizes))
    if x_scale is not None:
        x_scale = _array("x_scale", x_scale, "M 1", FLOATS, sizes | {"1": (1, "a row's scale")})
    _refuse_empty(sizes, "E", "K", "N")
    backends.check_choice("grouped_matmul", BACKENDS, backend, interpret)
    with backends.beside(x):
        return _grouped_matmul(backend, interpret, x, stored, group_sizes, x_scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _grouped_matmul(
    backend: str, interpret: bool, x: Array, stored: Stored, sizes: Array, x_scale: Array | None
) -> Array:
    w = _matrices(stored)
    product = Product(w, x, sizes, x_scale, _starts((w, 0)))
    if not len(x):
        return jnp.zeros((0, w.values.shape[3]), product.dtype)
    pieces = _starts((w, 1)), _starts((w, 3))
    return GROUPED_MATMUL(None, product, pieces, backend=backend, interpret=interpret)


def _array(
    name: str, x: object, axes: str, dtypes: Sequence[str], sizes: dict[str, tuple[int, str]]
) -> Any:
    """`sizes` gathers each axis's size, and the argument that it was first seen in."""
    if not isinstance(x, Array | np.ndarray):
        raise ValueError(f"{name} is a {type(x).__name__}; it must be a JAX or NumPy array")
    if jax.dtypes.canonicalize_dtype(x.dtype).name not in dtypes:
        raise ValueError(f"{name} has dtype {x.dtype}; it must be {' or '.join(dtypes)}")
    backends.refuse_symbolic(name, x.shape)
    problem = f"{name} has shape {x.shape}; it must be ({', '.join(axes.split())})"
    if x.ndim != len(axes.split()):
        raise ValueError(problem)
    for axis, size in zip(axes.split(), x.shape, strict=True):
        wanted, source = sizes.setdefault(axis, (size, name))
        if size != wanted:
            raise ValueError(f"{problem}, and {source} makes {axis} {wanted}")
    return x


def _stored(
    name: str, w: object, scale: object, axes: str, x: Array, sizes: dict[str, tuple[int, str]]
) -> Stored:
    own = jax.dtypes.canonicalize_dtype(x.dtype).name
    values = _array(name, w, axes, tuple(dict.fromkeys((own, *EIGHT_BITS))), sizes)
    if (values.dtype.name in EIGHT_BITS) != (scale is not None):
        raise ValueError(
            f"{name} is {values.dtype}; {name}_scale goes with int8 or FP8, and only with them"
        )
    if scale is None:
        return values, None
    factors = _array(f"{name}_scale", scale, "experts rows columns", FLOATS, {})
    if not factors.size or any(a % b for a, b in zip(values.shape, factors.shape, strict=True)):
        raise ValueError(
            f"{name}_scale has shape {factors.shape}; each axis must divide {name}'s {values.shape}"
        )
    return values, factors


def _refuse_empty(sizes: dict[str, tuple[int, str]], *axes: str) -> None:
    for axis in axes:
        if not sizes[axis][0]:
            raise ValueError(f"{sizes[axis][1]} makes {axis} 0; it must be at least 1")


def _in_32_bits(x: Any) -> Any:
    """A value that is out of range stays so."""
    if x.dtype.itemsize > 4 or x.dtype == np.uint32:
        x = x.clip(max(-1, np.iinfo(x.dtype).min), np.iinfo(np.int32).max)
    return x if x.dtype == np.int32 else x.astype(np.int32)


@functools.lru_cache(64)
def _elementwise(activation: Activation) -> Activation:
    advice = "it must be an elementwise JAX function of (gate, up)"
    try:
        traced = on_scalars(activation, 2)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"activation fails on two scalars ({error}); {advice}") from None
    if [x.shape for x in traced.out_avals] != [()]:
        raise ValueError(f"activation makes {traced.out_avals} of two scalars; {advice}")
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        raise ValueError("activation closes over a traced value; its constants are compiled in")
    return activation


def _in_halves(x: Array, halves: int) -> Array:
    """Cuts the last axis. If an explicit mesh axis shards it, that then shards each half."""
    mesh, spec = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec
    sharding = NamedSharding(mesh, PartitionSpec(*spec[:-1], None, spec[-1]))
    shape = *x.shape[:-1], halves, x.shape[-1] // halves
    return lax.reshape(x, shape, out_sharding=sharding if mesh.explicit_axes else None)


def _matrices(stored: Stored, halves: int = 1) -> Matrices:
    values, scale = stored
    if scale is not None and scale.shape[2] == 1:
        scale = scale[:, :, None]
    elif scale is not None:  # an odd count of blocks has one that straddles the halves
        scale = _in_halves(jnp.repeat(scale, 2, 2) if scale.shape[2] % halves else scale, halves)
    return Matrices(gate_and_up(values) if halves == 2 else _in_halves(values, 1), scale)


def _starts(*axes: tuple[Matrices, int]) -> Array:
    """Of the smallest equal pieces of an axis that cut no block of scales."""
    size = axes[0][0].values.shape[axes[0][1]]
    blocks = (w.scale.shape[axis] for w, axis in axes if w.scale is not None)
    pieces = math.gcd(size, *(count for count in blocks if count > 1))
    return jnp.arange(pieces, dtype=jnp.int32) * (size // pieces)
