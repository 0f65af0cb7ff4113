"""The expert layer and the grouped matmul in plain JAX.

A TPU has `lax.ragged_dot`. Elsewhere XLA expands that to every row times every expert, so there a
loop takes one tile of one expert's rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_fa.moe.problem import Activation, Gradients, Layer, Matrices, Product

_MOST_TILE_ROWS = 2048
_OVER_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class _Groups(NamedTuple):
    starts: Array
    stops: Array

    def contain(self, rows: int) -> Array:
        row = jnp.arange(rows)[:, None]
        return (row >= self.starts[0]) & (row < self.stops[-1])

    def packed(self, x: Array) -> Array:
        """For `lax.ragged_dot`: the first group starts at row 0, and zeros follow the last."""
        return jnp.roll(jnp.where(self.contain(len(x)), x, 0), -self.starts[0], 0)


class _Tiles(NamedTuple):
    """Those after the last are empty. They repeat its group."""

    rows: int
    group: Array
    start: Array
    firsts: Array  # each group's first tile

    @staticmethod
    def of(groups: _Groups, total: int) -> _Tiles:
        count = len(groups.starts)
        # Half an average group: padding then adds at most a half to the work.
        rows = min(pl.next_power_of_2(pl.cdiv(total, 2 * count) + 1) // 2 + 7 & -8, _MOST_TILE_ROWS)
        counts = pl.cdiv(groups.stops - groups.starts, rows)
        ends, tile = jnp.cumsum(counts), jnp.arange(min(total // rows + count, total))
        group = jnp.searchsorted(
            ends, jnp.minimum(tile, ends[-1] - 1), "right", method="compare_all"
        )
        firsts = ends - counts
        return _Tiles(rows, group, groups.starts[group] + (tile - firsts[group]) * rows, firsts)

    def take(self, x: Array, start: Array, stop: Array) -> Array:
        row = start + jnp.arange(self.rows)
        return jnp.where((row < stop)[:, None], x[row], 0)


def _dot(dot: Callable[..., Array], a: Array, b: Array, *more: object) -> Array:
    wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return dot(a, b, *more, precision=precision, preferred_element_type=wide).astype(jnp.float32)


def _spread(scale: Array, shape: tuple[int, ...]) -> Array:
    for axis, (size, whole) in enumerate(zip(scale.shape, shape, strict=True)):
        scale = jnp.repeat(scale, whole // size, axis)
    return scale.astype(jnp.float32)


def _times(x: Array, w: Matrices, groups: _Groups, transposed: bool = False) -> Array:
    """Each group's rows times its matrix, in float32. Other rows are 0."""
    experts, total = len(w.values), len(x)
    by_column = w.scale is not None and w.scale.shape[1] == 1  # which can scale the sums instead
    if x.dtype.itemsize == 1 and not (by_column and x.dtype == w.values.dtype == jnp.int8):
        x = x.astype(jnp.bfloat16 if by_column else jnp.float32)

    def operand(values: Array, scale: Array | None) -> Array:
        if scale is not None and not by_column:
            values = values.astype(jnp.float32) * _spread(scale, values.shape)
        matrix = values.astype(x.dtype).reshape(*values.shape[:-2], -1)
        return matrix.mT if transposed else matrix

    def by_tiles(x: Array, w: Matrices, groups: _Groups) -> Array:
        tiles = _Tiles.of(groups, total)

        def one(tile: tuple[Array, Array]) -> Array:
            group, start = tile
            scale = None if w.scale is None else w.scale[group // (experts // len(w.scale))]
            rows = tiles.take(x, start, groups.stops[group])
            return _dot(jnp.dot, rows, operand(w.values[group], scale))

        sums = lax.map(one, (tiles.group, tiles.start))
        place = tiles.firsts[group_of] * tiles.rows + jnp.arange(total) - groups.starts[group_of]
        return sums.reshape(-1, sums.shape[-1])[place]

    def ragged(x: Array, w: Matrices, groups: _Groups) -> Array:
        sums = _dot(lax.ragged_dot, groups.packed(x), operand(*w), groups.stops - groups.starts)
        return jnp.roll(sums, groups.starts[0], 0)

    group_of = jnp.searchsorted(groups.stops, jnp.arange(total), "right", method="scan_unrolled")
    sums = lax.platform_dependent(x, w, groups, tpu=ragged, default=by_tiles)
    if w.scale is not None and by_column:
        sums *= _spread(w.scale, (experts, 1, *w.values.shape[2:])).reshape(experts, -1)[group_of]
    return jnp.where(groups.contain(total), sums, 0)


def _outer_products(a: Array, b: Array, groups: _Groups) -> Array:
    """Each group's `a.T @ b`."""

    def by_tiles(a: Array, b: Array, groups: _Groups) -> Array:
        tiles = _Tiles.of(groups, len(a))

        def one(
            sums: tuple[Array, Array], tile: tuple[Array, Array]
        ) -> tuple[tuple[Array, Array], None]:
            (out, total), (group, start) = sums, tile
            left, right = (tiles.take(x, start, groups.stops[group]) for x in (a, b))
            total = jnp.where(start == groups.starts[group], 0, total) + _dot(
                jnp.dot, left.T, right
            )
            return (out.at[group].set(total.astype(a.dtype)), total), None

        shape = a.shape[1], b.shape[1]
        zeros = jnp.zeros((len(groups.starts), *shape), a.dtype), jnp.zeros(shape, jnp.float32)
        return lax.scan(one, zeros, (tiles.group, tiles.start))[0][0]

    def ragged(a: Array, b: Array, groups: _Groups) -> Array:
        operands = groups.packed(a), groups.packed(b), groups.stops - groups.starts
        return _dot(lax.ragged_dot_general, *operands, _OVER_ROWS).astype(a.dtype)

    return lax.platform_dependent(a, b, groups, tpu=ragged, default=by_tiles)


def _groups_of(product: Product) -> _Groups:
    rows = len(product.x)
    sizes = jnp.clip(product.sizes, 0, rows)
    stops = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    groups = _Groups(jnp.pad(stops[:-1], (1, 0)), stops)
    return _Groups(
        *(lax.dynamic_slice(x, product.first[:1], [len(product.w.values)]) for x in groups)
    )


def matmul(product: Product, interpret: bool) -> Array:
    groups = _groups_of(product)
    sums = _times(product.x, product.w, groups)
    if product.x_scale is not None:
        sums *= jnp.where(groups.contain(len(sums)), product.x_scale.astype(jnp.float32), 0)
    return sums.astype(product.dtype)


def matmul_backward(product: Product, dy: Array, interpret: bool) -> tuple[Array, Array]:
    groups = _groups_of(product)
    dx = _times(dy, product.w, groups, transposed=True).astype(dy.dtype)
    return dx, _outer_products(product.x, dy, groups)[:, :, None]


class _Order(NamedTuple):
    """The slots that have an expert, sorted by it, and then the others."""

    slots: Array  # of each row
    experts: Array  # of each row
    positions: Array  # (T, k): each slot's row
    present: Array  # (T, k)
    groups: _Groups

    @staticmethod
    def of(layer: Layer) -> _Order:
        count, indices = len(layer.w_out.values), layer.indices
        present, numbers = (indices >= 0) & (indices < count), jnp.arange(indices.size)
        experts, slots = lax.sort_key_val(jnp.where(present, indices, count).ravel(), numbers)
        positions = jnp.zeros_like(slots).at[slots].set(numbers, unique_indices=True)
        offsets = jnp.searchsorted(experts, jnp.arange(count + 1), method="scan_unrolled")
        groups = _Groups(offsets[:-1], offsets[1:])
        return _Order(slots, experts, positions.reshape(indices.shape), present, groups)

    def gather(self, x: Array) -> Array:
        return x[self.slots // self.positions.shape[1]]

    def combine(self, rows: Array, weights: Array | None = None) -> Array:
        terms = rows[self.positions] * (1 if weights is None else weights[..., None])
        return jnp.where(self.present[..., None], terms, 0).sum(1)


def activate(activation: Activation, hidden: Array) -> Array:
    hidden = hidden.astype(jnp.float32)
    return jax.vmap(jax.vmap(activation))(hidden[:, 0], hidden[:, 1]).astype(jnp.float32)


def forward(
    activation: Activation, layer: Layer, saves: bool, interpret: bool
) -> tuple[Array, Array | None]:
    order, dtype = _Order.of(layer), layer.x.dtype

    def linear(x: Array, matrices: tuple[Matrices, ...], bias: Array | None) -> Array:
        sums = jnp.hstack([_times(x, w, order.groups) for w in matrices])
        return sums if bias is None else sums + bias[order.experts].reshape(sums.shape)

    hidden = linear(order.gather(layer.x), layer.w_in, layer.b_in)
    hidden = hidden.reshape(len(hidden), 2, -1)
    rows = linear(activate(activation, hidden).astype(dtype), (layer.w_out,), layer.b_out)
    y = order.combine(rows, layer.weights.astype(jnp.float32))
    return y.astype(dtype), hidden.astype(dtype) if saves else None


def backward(
    activation: Activation, layer: Layer, hidden: Array, dy: Array, interpret: bool
) -> Gradients:
    order, dtype = _Order.of(layer), layer.x.dtype
    groups, dy = order.groups, order.gather(dy)
    weights = layer.weights.astype(jnp.float32).reshape(-1, 1)[order.slots]
    act, pull_back = jax.vjp(lambda hidden: activate(activation, hidden), hidden)
    d_act = _times(dy, layer.w_out, groups, transposed=True)
    (d_hidden,) = pull_back(d_act * weights)
    d_weights = jnp.where(order.present, (d_act * act).sum(1)[order.positions], 0)
    d_hidden = d_hidden.reshape(len(hidden), -1)
    parts = list(zip(layer.w_in, jnp.hsplit(d_hidden, len(layer.w_in)), strict=True))
    dx = order.combine(jnp.stack([_times(d, w, groups, transposed=True) for w, d in parts]).sum(0))
    d_b_in = None
    if layer.b_in is not None:
        d_b_in = _outer_products(jnp.ones_like(weights), d_hidden.astype(jnp.float32), groups)
        d_b_in = d_b_in.reshape(layer.b_in.shape)
    return Gradients(
        _outer_products((act * weights).astype(dtype), dy, groups)[:, :, None],
        tuple(
            _outer_products(order.gather(layer.x), d, groups).reshape(w.values.shape)
            for w, d in parts
        ),
        dx.astype(dtype),
        d_weights,
        d_b_in,
    )
