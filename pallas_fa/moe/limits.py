"""Why the GPU kernels cannot run a call, if they cannot."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from pallas_fa import backends
from pallas_fa.moe.problem import Activation, Layer, Matrices, Product

MAX_EXPERTS = 1024
MAX_CHOSEN = 32
SCALE_ROWS = 64  # a block of scales spans whole steps of the mainloop
_ROW_BYTES = 16  # TMA moves rows of whole such pieces
_PRIMITIVES = """abs add add_any and clamp convert_element_type copy cos div eq erf erfc exp exp2 ge
gt integer_pow le log log1p logistic lt max min mul ne neg not one_minus_square or rsqrt select_n
sign sin sqrt square stop_gradient sub tanh"""


def in_float32(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    return jnp.float32(activation(gate, up))


def with_gradients(
    activation: Activation, gate: jax.Array, up: jax.Array, d_act: jax.Array
) -> tuple[jax.Array, ...]:
    act, pull_back = jax.vjp(functools.partial(in_float32, activation), gate, up)
    return act, *pull_back(d_act)


def on_scalars(function: Callable[..., object], count: int) -> ClosedJaxpr:
    """Traced apart from the caller's mesh, which would add operations that move nothing."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with backends.own_settings(), jax.sharding.use_abstract_mesh(no_mesh):
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), jnp.float32)] * count)


def callee(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a jit or of a function with its own derivative."""
    calls = equation.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call")
    return equation.params.get("call_jaxpr", equation.params.get("jaxpr")) if calls else None


def _foreign(traced: ClosedJaxpr) -> Iterator[str]:
    for equation in traced.jaxpr.eqns:
        if body := callee(equation):
            yield from _foreign(body)
        elif equation.primitive.name not in _PRIMITIVES.split():
            yield equation.primitive.name
        else:
            results: list[Any] = [x.aval for x in equation.outvars]
            odd = (x for x in results if x.shape or x.dtype not in ("float32", "bool"))
            yield from (f"{equation.primitive.name} to {x.str_short()}" for x in odd)


def _of_activation(activation: Activation) -> str | None:
    name = next(_foreign(on_scalars(activation, 2)), None) or next(
        _foreign(on_scalars(functools.partial(with_gradients, activation), 3)), None
    )
    return name and f"the activation uses {name}, which the kernel does not have"


def _of_matrices(x: jax.Array, w: Matrices) -> str | None:
    (experts, depth, _, width), columns = w.values.shape, _ROW_BYTES // w.values.dtype.itemsize
    if x.dtype == jnp.float32:
        return f"x is {x.dtype}, and the kernel takes bfloat16 or float16"
    if experts > MAX_EXPERTS:
        return f"there are {experts} experts, and the kernel takes at most {MAX_EXPERTS}"
    if depth % (rows := _ROW_BYTES // x.dtype.itemsize) or width % columns:
        return (
            f"a weight is {depth} by {width}, and the kernel takes multiples of {rows} by {columns}"
        )
    if x.dtype.itemsize == 1 and w.scale is not None and w.scale.shape[1] > 1:
        return "with an 8-bit x, the kernel takes scales that each cover all of a weight's rows"
    if w.scale is not None and w.scale.shape[1] > 1 and depth % (w.scale.shape[1] * SCALE_ROWS):
        rows = depth // w.scale.shape[1]
        return f"a scale covers {rows} rows, and the kernel takes all or a multiple of {SCALE_ROWS}"
    return None


def of_layer(activation: Activation, layer: Layer) -> str | None:
    if (k := layer.indices.shape[1]) > MAX_CHOSEN:
        return f"k is {k}, and the kernel takes at most {MAX_CHOSEN}"
    if max(layer.x.size // 8, 2 * layer.indices.size) >= 2**31:
        return f"there are {len(layer.x)} tokens, too many for the kernel's 32-bit indices"
    reasons = (_of_matrices(layer.x, w) for w in (*layer.w_in, layer.w_out))
    return next(filter(None, reasons), None) or _of_activation(activation)


def of_product(product: Product) -> str | None:
    rows, groups = len(product.x), len(product.sizes)
    if groups > MAX_EXPERTS or rows * (groups + 1) >= 2**31:
        return f"{rows} rows in {groups} groups are more than the kernel takes"
    return _of_matrices(product.x, product.w)
