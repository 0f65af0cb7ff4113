"""Cutting each expert's rows into work tiles.

An expert's rows are cut into equal tiles, in steps of `ROW_STEP`. Up to `BAND_TILES` of them make
a band, whose tiles run together against each block of weights, so that both stay in the L2 cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.types import Index, Ref

ROW_STEP = 16
BAND_TILES = 12
_MOST_PARTS = 4  # of a tile in the last wave


class Schedule[T](NamedTuple):
    tiles: T  # int32 (most tiles, 4): a tile's expert, and its band's first row, rows, first tile
    total: T | None  # int32 (1, 1) tiles. If None, `tiles` has each slot's expert.


class Work(NamedTuple):
    expert: jax.Array
    row: jax.Array
    size: jax.Array  # in rows
    block_n: jax.Array  # which block of output columns


def most_tiles(rows: int, experts: int, block_m: int) -> int:
    return min(rows // block_m + experts, rows)


def work_tiles(
    schedule: Schedule[Ref], block_m: int, blocks_n: int, splits: int
) -> tuple[Index, Callable[[jax.Array], Work]]:
    """How many there are, and a function that describes one."""

    def one_row(index: jax.Array) -> Work:
        row, block_n = divide(index, blocks_n)
        return Work(schedule.tiles[divide(row, splits)[0]], row, jnp.int32(1), block_n)

    if schedule.total is None:
        return schedule.tiles.shape[0] * splits * blocks_n, one_row

    # The last wave's tiles are cut smaller, so that more SMs have some.
    total, num_sms = schedule.total[0, 0] * blocks_n, lax.axis_size("sm")
    late = jnp.maximum(divide(total, num_sms)[1], 1)
    parts = jnp.where(
        divide(total, num_sms)[1] > 0, jnp.minimum(divide(num_sms, late)[0], _MOST_PARTS), 1
    )
    early = jnp.maximum(total - late, 0)

    def describe(index: jax.Array) -> Work:
        part, within = divide(jnp.maximum(index - early, 0), late)
        index, pieces = jnp.minimum(index, early + within), jnp.where(index < early, 1, parts)
        tile = divide(index, blocks_n)[0]
        expert, row, rows, first = (schedule.tiles[tile, field] for field in range(4))
        tiles = jnp.maximum(divide(rows + (block_m - 1), block_m)[0], 1)
        steps = divide(rows + (ROW_STEP - 1), ROW_STEP)[0]
        block_n, tile = divide(index - first * blocks_n, tiles)
        piece = tile * pieces + part
        start, stop = (divide(n * steps, tiles * pieces)[0] * ROW_STEP for n in (piece, piece + 1))
        return Work(expert, row + start, jnp.minimum(stop, rows) - start, block_n)

    return total + late * (parts - 1), describe
