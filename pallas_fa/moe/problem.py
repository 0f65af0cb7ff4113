"""The descriptions of a call. They are all that a backend sees.

A backend is a module with four functions, each of which also takes `interpret`::

    forward(activation, layer, saves)         -> y, and if it `saves` the pre-activation
    backward(activation, layer, hidden, dy)   -> Gradients
    matmul(product)                           -> (M, N)
    matmul_backward(product, dy)              -> dx, dw

The pre-activation `hidden` is (T * k, 2, I): gate and up for each slot that has an expert, sorted
by expert and then by slot. Its other rows are undefined.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

type Activation = Callable[[jax.Array, jax.Array], jax.Array]


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


class Matrices(NamedTuple):
    """One for each expert. A matrix's columns are one half, or two: gate and up."""

    values: jax.Array  # (E, K, halves, N)
    scale: jax.Array | None = None  # for 8-bit values; each axis divides theirs


class Layer(NamedTuple):
    """The weights come first, because where shardings disagree the earlier array stays put."""

    w_out: Matrices  # (E, I, 1, H)
    w_in: tuple[Matrices, ...]  # one (E, H, 2, I), or two (E, H, 1, I)
    x: jax.Array  # (T, H)
    weights: jax.Array  # (T, k)
    indices: jax.Array  # int32 (T, k)
    b_in: jax.Array | None = None  # (E, 2, I)
    b_out: jax.Array | None = None  # (E, 1, H)


class Gradients(NamedTuple):
    """`weights` leaves out the share of `b_out`."""

    w_out: jax.Array
    w_in: tuple[jax.Array, ...]
    x: jax.Array
    weights: jax.Array
    b_in: jax.Array | None


class Product(NamedTuple):
    """A grouped matmul. On a mesh, `w` may hold only some of the groups' matrices."""

    w: Matrices  # (E, K, 1, N)
    x: jax.Array  # (M, K)
    sizes: jax.Array  # int32 (groups,)
    x_scale: jax.Array | None  # (M, 1)
    first: jax.Array  # int32. Its first element is the group of `w`'s first matrix.

    @property
    def in_integers(self) -> bool:
        return self.x.dtype == self.w.values.dtype == jax.numpy.int8

    @property
    def dtype(self) -> jax.numpy.dtype:
        """Of the result."""
        return (self.x if self.x_scale is None or self.w.scale is None else self.w.scale).dtype
