"""How the warps of a thread block go through the backward pass's table, tile by tile."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.tile_counter import Tickets
from pallas_fa.attention.gpu.scheduler.backward import QUERIES
from pallas_fa.attention.gpu.scheduler.work import Item, read_item
from pallas_fa.attention.problem import Spec


class Queries(NamedTuple):
    """One block of one head's queries, as the arguments of `tensors.query_window`."""

    item: Item
    token: jax.Array
    stop: jax.Array
    head: jax.Array
    shape: tuple[int, int] = (QUERIES, 1)


class Visit(NamedTuple):
    """A thread block's work on one tile, or on one piece of it."""

    item: Item
    spec: Spec
    number: jax.Array  # of the tiles that this thread block has run before
    first_use: jax.Array  # and of their steps

    @property
    def steps(self) -> jax.Array:
        return self.item.stop - self.item.first

    def queries(self, step: jax.Array) -> Queries:
        item, group = self.item, self.spec.group
        number = jnp.where(item.next == 1, item.first + step, item.stop - 1 - step)
        if self.spec.left is not None:
            number += item.slot
            number = jnp.where(number < item.stop, number, number - self.steps)
        block, head = divide(number, group)
        return Queries(item, block * QUERIES, item.q_len, item.head * group + head)


@dataclasses.dataclass(frozen=True)
class Walk:
    """A thread block starts at its own row of the table, and then takes the first that is left."""

    spec: Spec
    table: Any
    tickets: Tickets

    def run(self, visit: Callable[[Visit], None], draws: bool = False) -> tuple[jax.Array, ...]:
        """Returns the number of tiles and of steps. Of a thread block's warps, one `draws`."""
        cores, count = lax.axis_size("core"), read_item(self.table, 0).parts

        def run_tile(carry: Any) -> Any:
            row, number, use = carry
            own = Visit(read_item(self.table, row), self.spec, number, use)
            visit(own)
            ticket = (self.tickets.draw if draws else self.tickets.read)(number)
            return cores + ticket, number + 1, use + own.steps

        start = lax.axis_index("core"), jnp.int32(0), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[0] < count, run_tile, start)[1:]
