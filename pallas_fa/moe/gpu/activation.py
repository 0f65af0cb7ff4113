"""Running a caller's elementwise function on matrices in registers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Var

from pallas_fa._gpu.launch import f32, inline, interpreted, ptx, with_layout
from pallas_fa.moe.limits import callee, on_scalars

_LOG2_E = float(np.log2(np.e))


def _instruction(name: str, x: jax.Array) -> jax.Array:
    text = f"{name}.ftz.f32 $0, $1;"
    return inline(
        lambda xs: [[ptx(text, each, results=[f32()], pure=True)[0] for each in xs]], x, returns=[x]
    )[0]


def _exp(x: jax.Array, accuracy: object = None) -> jax.Array:
    return _instruction("ex2.approx", x * _LOG2_E)


def _logistic(x: jax.Array, accuracy: object = None) -> jax.Array:
    return _instruction("rcp.approx", 1 + _instruction("ex2.approx", x * -_LOG2_E))


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else with_layout(jnp.ones_like(x))
    return _instruction("rcp.approx", power) if y < 0 else power


def _log1p(x: jax.Array, accuracy: object = None) -> jax.Array:
    return lax.select(jnp.abs(x) < 2**-6, x * (1 - x * (0.5 - x * (1 / 3))), lax.log(1 + x))


# What Mosaic lacks, or does by an exact division: that is slow, and shows in no 16-bit result.
_OWN: dict[str, Callable[..., jax.Array]] = {
    "add_any": lax.add,
    "copy": lambda x: x,
    "div": lambda x, y: x * _instruction("rcp.approx", y),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp": _exp,
    "integer_pow": _integer_pow,
    "log1p": _log1p,
    "logistic": _logistic,
    "stop_gradient": lambda x: x,
}


def on_matrices(function: Callable[..., object], *matrices: jax.Array) -> list[jax.Array]:
    """The results of a function of float32 scalars, for each element."""
    return _evaluate(on_scalars(function, len(matrices)), matrices, matrices[0].shape)


def _evaluate(
    traced: ClosedJaxpr, arguments: Sequence[jax.Array], shape: tuple[int, ...]
) -> list[jax.Array]:
    def splat(value: object, atom: Any) -> jax.Array:
        return with_layout(jnp.full(shape, np.asarray(value).item(), atom.aval.dtype))

    def read(atom: Var | Literal) -> jax.Array:
        return values[atom] if isinstance(atom, Var) else splat(atom.val, atom)

    values = dict(zip(traced.jaxpr.invars, arguments, strict=True))
    values |= {
        var: splat(x, var) for var, x in zip(traced.jaxpr.constvars, traced.consts, strict=True)
    }
    for equation in traced.jaxpr.eqns:
        operands, name = list(map(read, equation.invars)), equation.primitive.name
        if body := callee(equation):
            results = _evaluate(body, operands, shape)
        elif name in _OWN and not interpreted():
            results = [_OWN[name](*operands, **equation.params)]
        else:
            results = [equation.primitive.bind(*operands, **equation.params)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, traced.jaxpr.outvars))
