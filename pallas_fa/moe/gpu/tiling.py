"""Choosing tiles from the shapes. There is no autotuning."""

import dataclasses
from typing import NamedTuple

from pallas_fa import backends
from pallas_fa._gpu.launch import ROWS
from pallas_fa._math import cdiv
from pallas_fa.moe.gpu.mainloop import BLOCK_K, BLOCKS, Tiling
from pallas_fa.moe.problem import Layer, Matrices, Product

_SMEM_BYTES = 225 << 10
_MOST_SPLITS = 8
_MOST_STAGES = 6
_LEAD = 2  # steps; every pipeline has at least three stages
_WIDEST = 192  # two accumulators of this width are all that a thread's registers hold


class Forward(NamedTuple):
    up: Tiling
    down: Tiling
    sorts: bool = True


class Backward(NamedTuple):
    d_act: Tiling
    d_x: Tiling
    d_w_in: Tiling
    d_w_out: Tiling


class _Rows(NamedTuple):
    """What is known of the groups' sizes before the call runs."""

    total: int
    groups: int
    most: int  # in one group, as a rule
    num_sms: int


def _stages(block_m: int, consumers: int, staged_rows: int, weight_bytes: int = 2) -> int:
    stage = (consumers * BLOCKS * ROWS * weight_bytes + block_m * 2) * BLOCK_K
    return min((_SMEM_BYTES - consumers * staged_rows * ROWS * 2) // stage, _MOST_STAGES)


def _over_rows(
    rows: _Rows, w: Matrices, columns: int, depth: int, stores: int, integers: bool = False
) -> Tiling:
    """For a matmul with so many `columns`, whose epilogue makes `stores` at a time."""
    mean, quantised = rows.total / rows.groups, w.scale is not None
    # Widened weights take registers, and a short mainloop gains more from a fourth stage.
    widest = _WIDEST if mean > 96 and depth > 4 * BLOCK_K and not quantised else 128
    wanted = min(rows.most, max(4 * mean, 64))
    sizes = (16, 32, 64, 128) if stores < 3 else (32, 64, 128)
    block_m = next((n for n in sizes if wanted <= n), widest)
    tiles = max(min(rows.total, rows.groups), rows.total // block_m) * cdiv(columns, 4 * ROWS)
    # Tiles that only stream weights lose nothing by being halved, and then fill the SMs better.
    consumers = 1 if not quantised and (block_m <= 64 or 2 * tiles <= rows.num_sms) else 2
    chunk = min({1: 64, 2: 48 if block_m == _WIDEST else 32, 3: 32}[stores], block_m)
    slots = 3 if stores == 1 and block_m == _WIDEST else 2 * stores
    stages = _stages(block_m, consumers, slots * chunk, w.values.dtype.itemsize * (1 + integers))
    streams = mean <= block_m / 2
    return Tiling(
        block_m,
        stages,
        slots,
        chunk,
        consumers,
        rows.num_sms,
        once=streams,
        lead=_LEAD if consumers == 2 and depth > 8 * BLOCK_K and not streams else 0,
        dynamic=not streams and tiles > 2 * rows.num_sms,  # clearing its counter is a launch
    )


def _weight_grad(rows: _Rows, columns: int) -> Tiling:
    # A tile costs its width, and about 32 columns' worth for the other operand's loads.
    block_m = min((_WIDEST, 128, 64), key=lambda n: cdiv(columns, n) * (n + 32))
    slots = 3 if block_m == _WIDEST else 2
    return Tiling(
        block_m,
        _stages(block_m, 2, slots * ROWS),
        slots,
        num_sms=rows.num_sms,
        lead=_LEAD,
        dynamic=True,
    )


def _rows_of(layer: Layer, interpret: bool) -> _Rows:
    experts = len(layer.w_out.values)
    return _Rows(layer.indices.size, experts, len(layer.x), backends.num_sms(interpret))


def forward(layer: Layer, saves: bool, interpret: bool) -> Forward:
    rows, (_, width, _, hidden) = _rows_of(layer, interpret), layer.w_out.values.shape
    up = _over_rows(rows, layer.w_in[0], 2 * width, hidden, stores=3 if saves else 1)
    down = _over_rows(rows, layer.w_out, hidden, width, stores=2)
    if saves or rows.most > 1:
        return Forward(up, down)
    # One token's slots have no expert to share, and may be too few to fill the SMs.
    if (splits := _splits(rows, up, 2 * width, hidden)) > 2:  # summing them is a launch
        up = _over_rows(rows, layer.w_in[0], 2 * width, hidden, stores=2)
        up = dataclasses.replace(up, splits=splits)
    down = dataclasses.replace(down, splits=_splits(rows, down, hidden, width))
    return Forward(up, down, sorts=False)


def _splits(rows: _Rows, tiling: Tiling, columns: int, depth: int) -> int:
    """As many as run in one wave, each of two or more whole steps."""
    tiles = rows.total * cdiv(columns, tiling.panels * ROWS)
    most = min(rows.num_sms // tiles, depth // (2 * BLOCK_K), _MOST_SPLITS)
    return max((n for n in range(2, most + 1) if depth % (n * BLOCK_K) == 0), default=1)


def backward(layer: Layer, interpret: bool) -> Backward:
    rows, (_, width, _, hidden) = _rows_of(layer, interpret), layer.w_out.values.shape
    return Backward(
        _over_rows(rows, layer.w_out, width, hidden, stores=3),
        _over_rows(rows, layer.w_in[0], hidden, 2 * width, stores=2),
        *[_weight_grad(rows, hidden)] * 2,
    )


def product(call: Product, interpret: bool, transposed: bool = False) -> Tiling:
    _, depth, _, columns = call.w.values.shape
    depth, columns = (columns, depth) if transposed else (depth, columns)
    return _over_rows(_product_rows(call, interpret), call.w, columns, depth, 2, call.in_integers)


def product_weight_grad(call: Product, interpret: bool) -> Tiling:
    return _weight_grad(_product_rows(call, interpret), call.w.values.shape[3])


def _product_rows(call: Product, interpret: bool) -> _Rows:
    return _Rows(len(call.x), len(call.sizes), len(call.x), backends.num_sms(interpret))
