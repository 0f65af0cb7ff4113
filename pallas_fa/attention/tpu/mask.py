"""Masks a block of scores by each row's range of keys, and the bits of a dense mask."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa.attention.masks import Position, key_range
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.tpu.schedule import WorkTile, block_range
from pallas_fa.attention.tpu.softmax import lanes_to_rows, tile_lanes
from pallas_fa.attention.tpu.tiling import FEW_ROWS, LANES, MASK_KEYS, Tiling
from pallas_fa.attention.tpu.types import Flag, Heads, Index, Ref, vmem


class RowRanges(NamedTuple):
    """int32 (rows, 128): the keys [first, stop) of each row. None for an unbounded side."""

    first: Ref | None
    stop: Ref | None

    @classmethod
    def scratch(cls, spec: Spec, tiling: Tiling, work_tiles: WorkTile) -> RowRanges:
        # A tree's ranges are among its columns.
        if spec.by_depth or all_full(work_tiles, tiling.block_n):
            return cls(None, None)
        buffer = vmem(jnp.int32, tiling.block_m, LANES)
        return cls(buffer if spec.left is not None or spec.layout_kv == "TND" else None, buffer)

    def fill(self, spec: Spec, tiling: Tiling, work: WorkTile, rows: pl.Slice) -> None:
        """Rows that the work tile does not own get ranges too, and their results are dropped."""
        wide = rows.size > FEW_ROWS  # then it pays to do the arithmetic with the rows in lanes
        row = lax.broadcasted_iota(jnp.int32, (1, rows.size), 1) if wide else row_numbers(rows)
        position = divide(row + work.tile * tiling.block_m, tiling.packed) + work.shift
        bounds = key_range(spec, work, position)
        for buffer, bound in zip(self, bounds, strict=True):
            if buffer is not None:
                key = bound + work.kv_start
                buffer[rows] = lanes_to_rows(key) if wide else key

    def apply_mask(
        self, scores: jax.Array, rows: pl.Slice, key: Index, others: list[jax.Array]
    ) -> jax.Array:
        """Scores of keys from `key` on, with -inf outside the ranges or where `others` say so."""
        column = lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
        visible = []
        if self.stop is not None:
            visible.append(column + key < tile_lanes(self.stop[rows], scores))
        if self.first is not None:
            visible.append(column + key >= tile_lanes(self.first[rows], scores))
        visible += others
        if not visible:
            return scores
        return jnp.where(functools.reduce(jnp.logical_and, visible), scores, -jnp.inf)


def read_bits(
    bits: Ref, heads: Heads, rows: pl.Slice, key: Index, like: jax.Array, period: int = 0
) -> jax.Array:
    """Whether the keys from `key` on are set in `arrays.to_bits`, which may repeat by `period`."""
    key = key & (period - 1) if period else key
    words = bits[heads if bits.shape[0] > 1 else 0, divide(key, MASK_KEYS), rows]
    column = lax.broadcasted_iota(jnp.int32, like.shape[-2:], 1)
    bit = divide((column + key) & (min(period or MASK_KEYS, MASK_KEYS) - 1), LANES)
    return tile_lanes(words, like) & (1 << bit) != 0


def row_numbers(rows: pl.Slice, width: int = LANES) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (rows.size, width), 0) + rows.start


def owned(work: WorkTile, row: jax.Array) -> jax.Array:
    """Whether rows of the tile belong to the work tile's sequence."""
    if isinstance(work.first_row, int):
        return row < work.stop_row
    return (row >= work.first_row) & (row < work.stop_row)


def is_full(work: WorkTile, key: Index, keys: Index) -> Flag:
    """Whether every row of the work tile sees all the keys [key, key + keys)."""
    return (key >= work.first_full) & (key + keys <= work.stop_full)


def all_full(work_tiles: WorkTile, keys: int) -> bool:
    """Whether it is known while tracing that no block of any work tile needs a mask."""
    if isinstance(work_tiles.stop_key, jax.Array):
        return False
    first, stop = block_range(work_tiles, keys)
    return bool(np.all(is_full(work_tiles, first * keys, (stop - first) * keys)))


def divide(x: Position, divisor: int) -> Position:
    """x // divisor for x of 0 or more, without the steps that a negative x needs."""
    if divisor & (divisor - 1) == 0:
        return x >> (divisor.bit_length() - 1)
    return x // divisor if isinstance(x, int) else lax.div(x, jnp.int32(divisor))
