"""Tables of int32 that the scalar unit reads: prefetched whole, or in chunks if too large."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.tpu.mask import divide
from pallas_fa.attention.tpu.types import Flag, Index

PREFETCHED_WORDS = 96 << 10  # a core has 256 Ki words of scalar memory, for up to three tables
CHUNK_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Table:
    """A table as a kernel's arguments: either `prefetched`, or `in_hbm` with its `scratch`."""

    width: int
    prefetched: Any = None  # int32 (rows * width,), in SMEM
    in_hbm: Any = None  # int32 (chunks, 1, CHUNK_ROWS * width)
    scratch: Any = None  # in SMEM: a chunk, and its number

    @classmethod
    def of(cls, table: jax.Array, share: int = 1) -> Table:
        rows, width = table.shape
        if table.size <= PREFETCHED_WORDS // share:
            return cls(width, prefetched=table.reshape(-1))
        table = jnp.pad(table, ((0, -rows % CHUNK_ROWS), (0, 0)))
        chunk = 1, CHUNK_ROWS * width
        scratch = pltpu.SMEM(chunk, jnp.int32), pltpu.SMEM((1,), jnp.int32)
        return cls(width, in_hbm=table.reshape(-1, *chunk), scratch=scratch)


class TableReader(Table):
    """The same, inside the kernel."""

    def reset(self, when: Flag) -> None:
        """A core's first step must call this: the scratch starts as rubbish."""
        if self.scratch is not None:
            _, loaded = self.scratch
            loaded[0] = jnp.where(when, -1, loaded[0])

    def read(self, row: Index, columns: list[int]) -> list[jax.Array]:
        if self.scratch is None:
            return [self.prefetched[row * self.width + column] for column in columns]
        (chunk, loaded), wanted = self.scratch, divide(row, CHUNK_ROWS)

        @pl.when(loaded[0] != wanted)
        def _() -> None:
            pltpu.sync_copy(self.in_hbm.at[wanted], chunk)
            loaded[0] = wanted

        start = (row - wanted * CHUNK_ROWS) * self.width
        return [chunk[0, start + column] for column in columns]
