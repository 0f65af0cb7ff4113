"""The tile scheduler. A work tile is one sequence's rows of a tile, against the keys they see.

Tiles cover q's token axis as it lies, so in a ragged batch several sequences may share one tile.
Blocks of keys likewise count from the start of k's token axis. Every head follows the same table.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa.attention.masks import Position, slot_range
from pallas_fa.attention.problem import Int, Ints, Sequences, Spec
from pallas_fa.attention.scans import array_module, count_up_to, running_total
from pallas_fa.attention.tpu.tiling import Tiling

EMPTY, PARTIAL, FULL = range(3)  # what a dense mask or segment ids leave of a block


class WorkTile(NamedTuple):
    """A work tile's scalars in a kernel; outside it, columns with one entry a work tile."""

    sequence: Position
    tile: Position
    first_in_tile: Position
    first_row: Position  # the sequence's rows [first, stop) of the tile
    stop_row: Position
    first_key: Position  # the keys [first, stop) that any of them sees; (0, 0) if none
    stop_key: Position
    first_full: Position  # the keys [first, stop) that all of them see, which need no mask
    stop_full: Position
    shift: Position  # from a place on q's token axis to the key at which that query sits
    kv_start: Position
    kv_len: Position
    prefix: Position
    left: Position
    right: Position


def count_tiles(spec: Spec, tiling: Tiling) -> int:
    return int(pl.cdiv(spec.extent_q * tiling.packed, tiling.block_m))


def list_work_tiles(
    spec: Spec,
    sequences: Sequences,
    tiling: Tiling,
    kinds: jax.Array | None = None,
    has_tree: bool = False,
) -> WorkTile:
    """Columns of one entry a work tile, in order of tile. One that cannot vary is a plain int.

    With `kinds` (B, tiles, blocks), a work tile leaves out the empty blocks at both its ends.
    """
    xp, tiles = array_module(*sequences, kinds), count_tiles(spec, tiling)
    first_in_tile: Int = 1
    if spec.layout_q == "TND":
        # Each work tile moves on to the next tile or to the next sequence.
        starts = lax.cummax(jnp.asarray(sequences.q_start)) * tiling.packed
        entries = xp.arange(spec.batch) + xp.minimum(starts // tiling.block_m, tiles - 1)
        index = xp.arange(tiles + spec.batch - 1)
        sequence = xp.maximum(count_up_to(entries, index) - 1, 0)
        tile = index - sequence
        first_in_tile = tile != xp.append(-1, tile[:-1])
    else:
        sequence, tile = np.divmod(np.arange(spec.batch * tiles), tiles)
    seqlens = Sequences(*(xp.asarray(field)[sequence] for field in sequences))
    first_row, stop_row = (
        xp.clip(token * tiling.packed - tile * tiling.block_m, 0, tiling.block_m)
        for token in (seqlens.q_start, seqlens.q_start + seqlens.q_len)
    )
    shift = seqlens.offset - seqlens.q_start
    ends = [
        (tile * tiling.block_m + row) // tiling.packed - seqlens.q_start
        for row in (first_row, stop_row - 1)
    ]
    (first_key, stop_full), (first_full, stop_key) = (
        slot_range(spec, seqlens, row, xp)
        for row in ((0, seqlens.q_len - 1) if spec.by_depth else ends)
    )
    if has_tree:
        stop_full = xp.minimum(stop_full, seqlens.kv_len - seqlens.q_len)
    if kinds is not None:
        edges = jnp.arange(kinds.shape[2]) * tiling.block_n
        in_range = (edges + tiling.block_n > first_key[:, None]) & (edges < stop_key[:, None])
        used = in_range & (kinds.reshape(-1, len(edges)) != EMPTY)
        first_key = jnp.maximum(first_key, jnp.where(used, edges, spec.extent_kv).min(1))
        stop_key = jnp.minimum(stop_key, jnp.where(used, edges + tiling.block_n, 0).max(1))
    busy = (stop_row > first_row) & (stop_key > first_key)
    bounds = first_key, stop_key, first_full, stop_full
    keys = [xp.where(busy, seqlens.kv_start + key, 0) for key in bounds]
    rows = sequence, tile, first_in_tile, first_row, stop_row
    kv_start = seqlens.kv_start if spec.layout_kv == "TND" else 0
    masks = seqlens.prefix, *((seqlens.left, seqlens.right) if spec.traced_window else (0, 0))
    work_tiles = WorkTile._make((*rows, *keys, shift, kv_start, seqlens.kv_len, *masks))
    fixed = {"first_row": 0} if spec.layout_q != "TND" else {}
    if spec.left is None and spec.layout_kv != "TND" and kinds is None:
        fixed |= {"first_key": 0, "first_full": 0}
    return work_tiles._replace(**fixed, **({} if spec.causal else {"prefix": 0}))


def block_range(work: WorkTile, keys: int) -> tuple[Position, Position]:
    """The blocks [first, stop) of `keys` that a work tile computes."""
    shift = keys.bit_length() - 1
    return work.first_key >> shift, (work.stop_key + keys - 1) >> shift


def balance_cores(work_tiles: WorkTile, keys: int, allowed: Ints) -> Ints:
    """The work tile, of those `allowed`, at which a second core best takes over."""
    xp = array_module(work_tiles.stop_key, allowed)
    first, stop = block_range(work_tiles, keys)
    cost = stop - first + 1
    ends = running_total(cost)
    imbalance = xp.abs(2 * (ends - cost) - ends[-1])
    return 1 + xp.argmin(xp.where(allowed, imbalance, np.iinfo(np.int32).max)[1:])
