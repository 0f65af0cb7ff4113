"""The work of the backward pass: tiles of keys, each against the blocks of queries that see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa.attention import schedule, work
from pallas_fa.attention.gpu.hopper import columns
from pallas_fa.attention.gpu.hopper.launch import ROWS
from pallas_fa.attention.gpu.hopper.tickets import Tickets
from pallas_fa.attention.masks import query_range
from pallas_fa.attention.problem import Ints, Sequences, Spec
from pallas_fa.attention.schedule import NONE
from pallas_fa.attention.work import Item, read_item

PARTS = 2  # consumers
QUERIES = columns.COLUMNS  # in a block


def is_wide(spec: Spec) -> bool:
    """Whether dK and dV overflow one consumer's registers, so that two share the same keys."""
    return max(spec.head_dim, spec.head_dim_v) > 128


def tile_keys(spec: Spec) -> int:
    return ROWS if is_wide(spec) else PARTS * ROWS


def is_paired(spec: Spec, sequences: Sequences) -> bool:
    return sequences.alike and spec.layout_kv != "TND"


def table(spec: Spec, sequences: Sequences, cores: int) -> Ints:
    """A row of `Item` for each tile, in the order to start them. `parts` is their number."""
    xp, keys = schedule.array_module(*sequences), tile_keys(spec)
    places = work.place_tiles(
        sequences.kv_start, spec.layout_kv, spec.extent_kv, keys, range(spec.heads_kv), cores
    )

    def measure(places: work.Places) -> tuple[Ints, Ints]:
        own = Sequences(*(xp.asarray(field)[places.sequence] for field in sequences))
        last = xp.minimum(places.token + keys, own.kv_len) - 1
        start = query_range(spec, own, places.token, xp)[0]
        stop = query_range(spec, own, last, xp)[1]
        seen = (last >= places.token) & (stop > start)
        first = xp.where(seen, start // QUERIES, 0)
        return first, xp.where(seen, -(-stop // QUERIES) - first, 0)

    if is_paired(spec, sequences):
        order = work.paired_order(places, measure(places)[1], places.head, cores)
    else:  # the longest sequence first, and one head at a time
        band = xp.asarray(sequences.q_len)[places.sequence] // QUERIES
        order = work.banded_order(places, band, spec.heads_kv, spec.batch)
    places = places.reordered(order)
    first, blocks = measure(places)
    index = xp.arange(len(blocks))
    pieces = schedule.Pieces(index, 0 * index, blocks, 0 * index + NONE, 0 * index + NONE)
    return work.tabulate(spec, sequences, places, first, pieces, places.count)


class Queries(NamedTuple):
    """One block of one head's queries, as the arguments of `tensors.query_window`."""

    item: Item
    token: jax.Array
    stop: jax.Array
    head: jax.Array
    shape: tuple[int, int] = (QUERIES, 1)


class Visit(NamedTuple):
    """A thread block's work on one tile: a step for each block of each query head."""

    item: Item
    group: int
    backwards: Any
    number: jax.Array  # of the tiles that this thread block has run before
    first_use: jax.Array  # and of their steps

    @property
    def steps(self) -> jax.Array:
        return (self.item.stop - self.item.first) * self.group

    def queries(self, step: jax.Array) -> Queries:
        item, turn = self.item, lax.div(step, self.group)
        block = jnp.where(self.backwards, item.stop - 1 - turn, item.first + turn)
        head = item.head * self.group + lax.rem(step, self.group)
        return Queries(item, block * QUERIES, item.q_len, head)


@dataclasses.dataclass(frozen=True)
class Walk:
    """A thread block starts at its own row of the table, and then takes the first that is left."""

    spec: Spec
    table: Any
    paired: bool
    tickets: Tickets

    def run(self, visit: Callable[[Visit], None], draws: bool = False) -> tuple[jax.Array, ...]:
        """Returns the number of tiles and of steps. Of a thread block's warps, one `draws`."""
        cores, count = lax.axis_size("core"), read_item(self.table, 0).parts

        def run_tile(carry: Any) -> Any:
            row, number, use = carry
            # Causal tiles share their last queries. Those that start together read them first,
            # and those that end together read them last, so that all find them in the L2 cache.
            backwards = lax.div(row, cores) & 1 == 0 if self.paired else True
            own = Visit(read_item(self.table, row), self.spec.group, backwards, number, use)
            visit(own)
            ticket = (self.tickets.draw if draws else self.tickets.read)(number)
            return cores + ticket, number + 1, use + own.steps

        start = lax.axis_index("core"), jnp.int32(0), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[0] < count, run_tile, start)[1:]
