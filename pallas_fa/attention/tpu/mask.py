"""Which scores of a block count: each row's range of keys, and the bits of a dense mask."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.tpu.schedule import Visit, block_range
from pallas_fa.attention.tpu.softmax import across, along_rows
from pallas_fa.attention.tpu.tiling import FEW_ROWS, LANES, MASK_KEYS, Tiling


class Ranges(NamedTuple):
    """Buffers of the keys [first, stop) that each row sees. None for a side that hides none."""

    first: Any
    stop: Any

    @classmethod
    def scratch(cls, spec: Spec, tiling: Tiling, visits: Visit) -> Ranges:
        if _all_open(visits, tiling.keys):
            return cls(None, None)
        buffer = pltpu.VMEM((tiling.rows, LANES), jnp.int32)
        return cls(buffer if spec.left is not None or spec.layout_kv == "TND" else None, buffer)

    def fill(self, spec: Spec, tiling: Tiling, visit: Visit, rows: pl.Slice) -> None:
        """Rows that the visit does not own get ranges too, and their results are dropped."""
        wide = rows.size > FEW_ROWS  # then it pays to do the arithmetic with the rows in lanes
        row = lax.broadcasted_iota(jnp.int32, (1, rows.size), 1) if wide else row_numbers(rows)
        position = divide(row + visit.tile * tiling.rows, tiling.packed) + visit.shift
        bounds = key_range(spec, position, visit.kv_len, visit.prefix)
        for buffer, bound in zip(self, bounds, strict=True):
            if buffer is not None:
                key = bound + visit.kv_start
                buffer[rows] = along_rows(key) if wide else key

    def hide(self, scores: jax.Array, rows: pl.Slice, key: Any, bits: Any) -> jax.Array:
        """Scores of keys from `key` on, with -inf where hidden. `bits` come from `read_bits`."""
        column = lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
        visible = []
        if self.stop is not None:
            visible.append(column + key < across(self.stop[rows], scores))
        if self.first is not None:
            visible.append(column + key >= across(self.first[rows], scores))
        if bits is not None:
            bit = divide((column + key) & (MASK_KEYS - 1), LANES)
            visible.append(across(bits, scores) & (1 << bit) != 0)
        if not visible:
            return scores
        return jnp.where(functools.reduce(jnp.logical_and, visible), scores, -jnp.inf)


def read_bits(mask: Any, heads: Any, rows: pl.Slice, key: Any) -> jax.Array | None:
    if mask is None:
        return None
    return mask[heads if mask.shape[0] > 1 else 0, divide(key, MASK_KEYS), rows]


def row_numbers(rows: pl.Slice, width: int = LANES) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (rows.size, width), 0) + rows.start


def owned(visit: Visit, row: jax.Array) -> jax.Array:
    """Whether rows of the tile belong to the visiting sequence."""
    if isinstance(visit.first_row, int):
        return row < visit.stop_row
    return (row >= visit.first_row) & (row < visit.stop_row)


def is_open(visit: Visit, key: Any, keys: Any) -> Any:
    """Whether every row of the visit sees all the keys [key, key + keys)."""
    return (key >= visit.first_shared) & (key + keys <= visit.stop_shared)


def _all_open(visits: Visit, keys: int) -> bool:
    """Whether it is known while tracing that no block of any visit needs a mask."""
    if isinstance(visits.stop_key, jax.Array):
        return False
    first, stop = block_range(visits, keys)
    return bool(np.all(is_open(visits, first * keys, (stop - first) * keys)))


def divide(x: Any, divisor: int) -> Any:
    """x // divisor for x of 0 or more, without the steps that a negative x needs."""
    if divisor & (divisor - 1) == 0:
        return x >> (divisor.bit_length() - 1)
    return x // divisor if isinstance(x, int) else lax.div(x, jnp.int32(divisor))
