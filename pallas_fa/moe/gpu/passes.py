"""The launches of each pass."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_fa._gpu.launch import ROWS, WARPGROUP_WARPS
from pallas_fa.moe import xla
from pallas_fa.moe.gpu import epilogues, sort, tiling
from pallas_fa.moe.gpu.activation import on_matrices
from pallas_fa.moe.gpu.combine import combine
from pallas_fa.moe.gpu.mainloop import BLOCKS, Tiling
from pallas_fa.moe.gpu.row_matmul import Epilogue, Inputs, row_matmul
from pallas_fa.moe.gpu.schedule import Schedule
from pallas_fa.moe.gpu.weight_grad import Operands, weight_grad
from pallas_fa.moe.limits import in_float32, with_gradients
from pallas_fa.moe.problem import Activation, Gradients, Layer, Matrices, Product


def _inputs(
    schedule: Schedule[Array], x: Array, w: Sequence[Matrices], bias: Array | None = None
) -> Inputs[Array]:
    def column(values: Array) -> Array:
        return values.astype(jnp.float32)[..., None]

    scales = [column(each.scale) for each in w if each.scale is not None] or None
    values = [each.values for each in w]
    return Inputs(schedule, x, values, scales=scales, bias=None if bias is None else column(bias))


def _rows(count: int, halves: int, width: int, like: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, count, halves, width), like.dtype)


def _linear(
    name: str, inputs: Inputs[Array], tiles: Tiling, interpret: bool, transposed: bool = False
) -> Array:
    count, width = inputs.x.shape[1], inputs.w[0].shape[1 if transposed else 3]
    out = [_rows(count, 1, width, inputs.x)]
    (rows,) = row_matmul(name, inputs, epilogues.linear, out, tiles, interpret, transposed)
    return rows.reshape(count, width)


def forward(
    activation: Activation, layer: Layer, saves: bool, interpret: bool
) -> tuple[Array, Array | None]:
    (experts, width, *_), indices = layer.w_out.values.shape, layer.indices
    tiles = tiling.forward(layer, saves, interpret)
    if not tiles.sorts:
        return _one_token(activation, layer, tiles, interpret), None
    sizes = tiles.up.block_m, tiles.down.block_m
    tokens, positions, (_, schedules) = sort.sort(indices, experts, sizes, interpret)
    act, *hidden = row_matmul(
        "moe_up",
        _inputs(schedules[sizes[0]], layer.x, layer.w_in, layer.b_in)._replace(tokens=tokens),
        _gated(activation),
        [_rows(indices.size, halves, width, layer.x) for halves in range(1, 2 + saves)],
        tiles.up,
        interpret,
    )
    inputs = _inputs(schedules[sizes[1]], act, [layer.w_out], layer.b_out)
    rows = _linear("moe_down", inputs, tiles.down, interpret)
    return combine(rows, positions, layer.weights, interpret), hidden[0][0] if saves else None


def _gated(activation: Activation) -> Epilogue:
    activate = functools.partial(on_matrices, functools.partial(in_float32, activation))
    return functools.partial(epilogues.gated, activate)


def _one_token(
    activation: Activation, layer: Layer, tiles: tiling.Forward, interpret: bool
) -> Array:
    """Each slot is a tile, or with split-K one for each split. The next launch sums those."""
    (experts, width, *_), k = layer.w_out.values.shape, layer.indices.size
    schedule, splits = Schedule(layer.indices.ravel(), None), tiles.up.splits
    inputs = _inputs(schedule, layer.x.reshape(1, splits, 1, -1), layer.w_in, layer.b_in)
    if splits == 1:
        out = [_rows(k, 1, width, layer.x)]
        (act,) = row_matmul("moe_up", inputs, _gated(activation), out, tiles.up, interpret)
    else:
        out = [_rows(k * splits, 2, width, layer.x)]
        (parts,) = row_matmul("moe_up", inputs, epilogues.halves, out, tiles.up, interpret)
        hidden = parts.reshape(k, splits, 2, width).sum(1, jnp.float32)
        act = xla.activate(activation, hidden).astype(parts.dtype)
    act = act.reshape(1, k * tiles.down.splits, 1, -1)
    inputs = _inputs(schedule, act, [layer.w_out], layer.b_out)
    rows = _linear("moe_down", inputs, tiles.down, interpret)
    # Left to XLA, which fuses the sum into whatever reads it.
    routed = ((layer.indices >= 0) & (layer.indices < experts)).repeat(tiles.down.splits)
    weights = layer.weights.astype(jnp.float32).repeat(tiles.down.splits)
    terms = (jnp.where(r, w * row, 0) for r, w, row in zip(routed, weights, rows, strict=True))
    return jnp.asarray(sum(terms), rows.dtype)[None]


def backward(
    activation: Activation, layer: Layer, hidden: Array, dy: Array, interpret: bool
) -> Gradients:
    (experts, width, *_), slots = layer.w_out.values.shape, layer.indices.size
    tiles = tiling.backward(layer, interpret)
    sizes = tiles.d_act.block_m, tiles.d_x.block_m
    tokens, positions, (offsets, schedules) = sort.sort(layer.indices, experts, sizes, interpret)

    by_row = jnp.zeros(slots, jnp.float32).at[jnp.where(positions >= 0, positions, slots)]
    weights = by_row.set(layer.weights.astype(jnp.float32), mode="drop")
    inputs = _inputs(schedules[sizes[0]], dy, [layer.w_out])
    activate = functools.partial(on_matrices, functools.partial(with_gradients, activation))
    warps = pl.cdiv(width, BLOCKS * ROWS) * WARPGROUP_WARPS
    d_hidden, weighted, shares = row_matmul(
        "moe_d_act",
        inputs._replace(tokens=tokens, saved=hidden[None], extra=weights),
        functools.partial(epilogues.gated_bwd, activate),
        [
            *(_rows(slots, n, width, dy) for n in (2, 1)),
            jax.ShapeDtypeStruct((warps, slots), jnp.float32),
        ],
        tiles.d_act,
        interpret,
        transposed=True,
    )
    d_weights = jnp.where(positions >= 0, shares.sum(0)[positions], 0)

    operands = Operands(offsets, weighted, dy, tokens)
    d_w_out = weight_grad("moe_d_w_out", operands, range(1), tiles.d_w_out, interpret)

    # The slots' dx is the largest array, so what only those two read is freed before it is made.
    d_w_out, d_weights, d_hidden = lax.optimization_barrier((d_w_out, d_weights, d_hidden))
    inputs = _inputs(schedules[sizes[1]], d_hidden, layer.w_in)
    dx = combine(_linear("moe_d_x", inputs, tiles.d_x, interpret, True), positions, None, interpret)

    def times_d_hidden(name: str, x: Array, halves: range) -> Array:
        operands = Operands(offsets, d_hidden, x, tokens)
        return weight_grad(name, operands, halves, tiles.d_w_in, interpret, transposed=True)

    parts = [range(2)] if len(layer.w_in) == 1 else [range(1), range(1, 2)]
    d_w_in = tuple(times_d_hidden("moe_d_w_in", layer.x, halves) for halves in parts)
    # Or XLA copies w_in, lest an update in place overtake the kernel that reads it for dx.
    dx, d_w_in = lax.optimization_barrier((dx, d_w_in))
    d_b_in = None
    if layer.b_in is not None:
        d_b_in = times_d_hidden("moe_d_b_in", jnp.ones((len(dy), 8), dy.dtype), range(2))[:, 0]
    return Gradients(d_w_out, d_w_in, dx, d_weights, d_b_in)


def _groups(product: Product, block_m: int, interpret: bool) -> tuple[Array, Schedule[Array]]:
    """The offsets of `w`'s own groups, and a schedule in which the others have no expert."""
    offsets, schedules = sort.from_sizes(product.sizes, len(product.x), block_m, interpret)
    schedule, own = schedules[block_m], len(product.w.values)
    if own == len(product.sizes):
        return offsets, schedule
    tiles = schedule.tiles.at[:, 0].subtract(product.first[0])
    return lax.dynamic_slice(offsets, product.first[:1], [own + 1]), schedule._replace(tiles=tiles)


def matmul(product: Product, interpret: bool) -> Array:
    tiles = tiling.product(product, interpret)
    _, schedule = _groups(product, tiles.block_m, interpret)
    x, (_, _, _, width) = product.x[None, :, None], product.w.values.shape
    if product.x_scale is None:
        return _linear("grouped_matmul", _inputs(schedule, x, [product.w]), tiles, interpret)
    # FP8 tensor cores sum in too few bits, so only int8 stays narrow. bfloat16 holds both exactly.
    inputs = _inputs(schedule, x if product.in_integers else x.astype(jnp.bfloat16), [product.w])
    inputs = inputs._replace(extra=product.x_scale.astype(jnp.float32).ravel())
    out = [jax.ShapeDtypeStruct((1, len(product.x), 1, width), product.dtype)]
    (rows,) = row_matmul("grouped_matmul", inputs, epilogues.dequantised, out, tiles, interpret)
    return rows.reshape(-1, width)


def matmul_backward(product: Product, dy: Array, interpret: bool) -> tuple[Array, Array]:
    x_tiles, dy = tiling.product(product, interpret, transposed=True), dy[None, :, None]
    w_tiles = tiling.product_weight_grad(product, interpret)
    offsets, schedule = _groups(product, x_tiles.block_m, interpret)
    dx = _linear("grouped_matmul_d_x", _inputs(schedule, dy, [product.w]), x_tiles, interpret, True)
    operands = Operands(offsets, product.x[None, :, None], dy)
    return dx, weight_grad("grouped_matmul_d_w", operands, range(1), w_tiles, interpret)
