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
from pallas_fa.attention.gpu.scheduler.backward import BLOCK_QUERIES, tile_keys
from pallas_fa.attention.gpu.scheduler.work import BackwardItem, read_item
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.problem import Spec


class Work(NamedTuple):
    """A thread block's work on one item. A step is one block of queries of one head."""

    item: BackwardItem
    spec: Spec
    number: jax.Array  # of the tiles that this thread block has run before
    first_count: jax.Array  # and of their steps
    operands: ScoreOperands[Ref] | None = None

    @property
    def steps(self) -> jax.Array:
        return self.item.stop - self.item.first

    def queries(self, step: jax.Array) -> tuple[Rows, ListEntry]:
        item, group = self.item, self.spec.group
        number = jnp.where(item.ascending == 1, item.first + step, item.stop - 1 - step)
        if self.spec.left is not None:
            number += item.rotation
            number = jnp.where(number < item.stop, number, number - self.steps)
        position, head = divide(number, group)
        entry = ListEntry(position, None)
        if self.operands is not None:
            tile = item.sequence, item.head, divide(item.token, tile_keys(self.spec))[0]
            entry = self.operands.block_at(tile, position)
        head += item.head * group
        return Rows(item, entry.block * BLOCK_QUERIES, item.q_len, head, BLOCK_QUERIES), entry


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """A thread block starts at its own row of the table, then takes rows from the counter."""

    spec: Spec
    table: Ref
    counter: TileCounter
    operands: ScoreOperands[Ref]

    def run(self, body: Callable[[Work], None], fetches: bool = False) -> tuple[jax.Array, ...]:
        """Returns the number of tiles and of steps. Of a thread block's warps, one `fetches`."""
        num_sms, num_items = lax.axis_size("sm"), read_item(BackwardItem, self.table, 0).num_items

        def run_tile(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, number, count = carry
            item = read_item(BackwardItem, self.table, row)
            own = Work(item, self.spec, number, count, self.operands)
            body(own)
            taken = (self.counter.fetch if fetches else self.counter.read)(number)
            return num_sms + taken, number + 1, count + own.steps

        start: tuple[jax.Array, ...] = lax.axis_index("sm"), jnp.int32(0), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[0] < num_items, run_tile, start)[1:]
