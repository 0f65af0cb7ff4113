"""The TPU's plan: a table of visits, each one sequence's rows of a tile against the keys they see.

Tiles cover q's token axis as it lies, so in a ragged batch several sequences may visit one tile.
Blocks of keys likewise count from the start of k's token axis. Every head follows the same table.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Ints, Sequences, Spec
from pallas_fa.attention.scans import array_module, count_up_to, running_total
from pallas_fa.attention.tpu.tiling import Tiling


class Visit(NamedTuple):
    sequence: Any
    tile: Any
    opens: Any  # whether it is the tile's first
    first_row: Any  # the sequence's rows [first, stop) of the tile
    stop_row: Any
    first_key: Any  # the keys [first, stop) that any of them sees; (0, 0) if none
    stop_key: Any
    first_shared: Any  # the keys [first, stop) that all of them see
    stop_shared: Any
    shift: Any  # from a place on q's token axis to the key at which that query sits
    kv_start: Any
    kv_len: Any
    prefix: Any


def count_tiles(spec: Spec, tiling: Tiling) -> int:
    return int(pl.cdiv(spec.extent_q * tiling.packed, tiling.rows))


def list_visits(spec: Spec, sequences: Sequences, tiling: Tiling) -> Visit:
    """Columns of one entry a visit, in order of tile. One that cannot vary is a plain int."""
    xp, tiles = array_module(*sequences), count_tiles(spec, tiling)
    opens: Any = 1
    if spec.layout_q == "TND":
        # Each visit moves on to the next tile or to the next sequence.
        starts = lax.cummax(jnp.asarray(sequences.q_start)) * tiling.packed
        entries = xp.arange(spec.batch) + xp.minimum(starts // tiling.rows, tiles - 1)
        index = xp.arange(tiles + spec.batch - 1)
        sequence = xp.maximum(count_up_to(entries, index) - 1, 0)
        tile = index - sequence
        opens = tile != xp.append(-1, tile[:-1])
    else:
        sequence, tile = np.divmod(np.arange(spec.batch * tiles), tiles)
    own = Sequences(*(xp.asarray(field)[sequence] for field in sequences))
    first_row, stop_row = (
        xp.clip(token * tiling.packed - tile * tiling.rows, 0, tiling.rows)
        for token in (own.q_start, own.q_start + own.q_len)
    )
    shift = own.offset - own.q_start
    (first_key, stop_shared), (first_shared, stop_key) = (
        key_range(
            spec, (tile * tiling.rows + row) // tiling.packed + shift, own.kv_len, own.prefix, xp
        )
        for row in (first_row, stop_row - 1)
    )
    busy = (stop_row > first_row) & (stop_key > first_key)
    first_key, stop_key, first_shared, stop_shared = (
        xp.where(busy, own.kv_start + key, 0)
        for key in (first_key, stop_key, first_shared, stop_shared)
    )
    visits = Visit(
        sequence,
        tile,
        opens,
        first_row,
        stop_row,
        first_key,
        stop_key,
        first_shared,
        stop_shared,
        shift,
        own.kv_start if spec.layout_kv == "TND" else 0,
        own.kv_len,
        own.prefix,
    )
    fixed = {"first_row": 0} if spec.layout_q != "TND" else {}
    if spec.left is None and spec.layout_kv != "TND":
        fixed |= {"first_key": 0, "first_shared": 0}
    return visits._replace(**fixed, **({} if spec.causal else {"prefix": 0}))


def block_range(visit: Visit, keys: int) -> tuple[Any, Any]:
    """The blocks [first, stop) of `keys` that a visit walks."""
    shift = keys.bit_length() - 1
    return visit.first_key >> shift, (visit.stop_key + keys - 1) >> shift


def halfway(visits: Visit, keys: int, allowed: Ints) -> Any:
    """The visit, of those `allowed`, at which a second core best takes over."""
    xp = array_module(visits.stop_key, allowed)
    first, stop = block_range(visits, keys)
    cost = stop - first + 1
    ends = running_total(cost)
    imbalance = xp.abs(2 * (ends - cost) - ends[-1])
    return 1 + xp.argmin(xp.where(allowed, imbalance, np.iinfo(np.int32).max)[1:])
