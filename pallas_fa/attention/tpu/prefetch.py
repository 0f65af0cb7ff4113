"""Tables of int32 that the scalar unit reads: prefetched whole, or in windows if too large."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.tpu.mask import divide

PREFETCHED_WORDS = 96 << 10  # a core has 256 Ki words of scalar memory, and there are two tables
WINDOW_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Placement:
    """A table as a kernel's arguments: either `prefetched`, or `in_hbm` with its `scratch`."""

    width: int
    prefetched: Any = None
    in_hbm: Any = None
    scratch: Any = None

    @classmethod
    def of(cls, table: jax.Array) -> Placement:
        rows, width = table.shape
        if table.size <= PREFETCHED_WORDS:
            return cls(width, prefetched=table.reshape(-1))
        table = jnp.pad(table, ((0, -rows % WINDOW_ROWS), (0, 0)))
        window = 1, WINDOW_ROWS * width
        scratch = pltpu.SMEM(window, jnp.int32), pltpu.SMEM((1,), jnp.int32)
        return cls(width, in_hbm=table.reshape(-1, *window), scratch=scratch)


class Lookup(Placement):
    """The same, inside the kernel."""

    def forget(self, when: Any) -> None:
        """A core's first step must call this: the scratch starts as rubbish."""
        if self.scratch is not None:
            _, held = self.scratch
            held[0] = jnp.where(when, -1, held[0])

    def read(self, row: Any, columns: list[int]) -> list[Any]:
        if self.scratch is None:
            return [self.prefetched[row * self.width + column] for column in columns]
        (window, held), wanted = self.scratch, divide(row, WINDOW_ROWS)

        @pl.when(held[0] != wanted)
        def _() -> None:
            pltpu.sync_copy(self.in_hbm.at[wanted], window)
            held[0] = wanted

        start = (row - wanted * WINDOW_ROWS) * self.width
        return [window[0, start + column] for column in columns]
