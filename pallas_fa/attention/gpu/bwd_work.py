"""The persistent loop over the backward table, which every warp of a thread block runs."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.tile_counter import TileCounter
from pallas_fa._gpu.types import Ref
from pallas_fa.attention.gpu.scheduler.backward import BLOCK_M, bwd_block_n
from pallas_fa.attention.gpu.scheduler.tile_scheduler import BwdWorkTile, read_work_tile
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.problem import Spec


class Mainloop(NamedTuple):
    """A thread block's work on one work tile. A step is one block of queries of one head."""

    work: BwdWorkTile
    spec: Spec
    number: jax.Array  # of the tiles that this thread block has run before
    first_count: jax.Array  # and of their steps
    operands: ScoreOperands[Ref] | None = None

    @property
    def steps(self) -> jax.Array:
        return self.work.m_block_max - self.work.m_block_min

    def queries(self, step: jax.Array) -> tuple[Rows, ListEntry]:
        work, group = self.work, self.spec.group
        number = jnp.where(
            work.ascending == 1, work.m_block_min + step, work.m_block_max - 1 - step
        )
        if self.spec.left is not None:
            number += work.rotation
            number = jnp.where(number < work.m_block_max, number, number - self.steps)
        position, head = divide(number, group)
        entry = ListEntry(position, None)
        if self.operands is not None:
            tile = work.sequence, work.head, divide(work.token, bwd_block_n(self.spec))[0]
            entry = self.operands.block_at(tile, position)
        head += work.head * group
        return Rows(work, entry.block * BLOCK_M, work.q_len, head, BLOCK_M), entry


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """A thread block starts at its own row of the table, then takes rows from the counter."""

    spec: Spec
    table: Ref
    counter: TileCounter
    operands: ScoreOperands[Ref]

    def run(self, body: Callable[[Mainloop], None], fetches: bool = False) -> tuple[jax.Array, ...]:
        """Returns the number of tiles and of steps. Of a thread block's warps, one `fetches`."""
        num_sms = lax.axis_size("sm")
        num_tiles = read_work_tile(BwdWorkTile, self.table, 0).num_tiles

        def run_tile(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, number, count = carry
            work = read_work_tile(BwdWorkTile, self.table, row)
            mainloop = Mainloop(work, self.spec, number, count, self.operands)
            body(mainloop)
            taken = (self.counter.fetch if fetches else self.counter.read)(number)
            return num_sms + taken, number + 1, count + mainloop.steps

        start: tuple[jax.Array, ...] = lax.axis_index("sm"), jnp.int32(0), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[0] < num_tiles, run_tile, start)[1:]
