"""The grid that both kernels run on: (cores, groups of heads, visits), and its blocks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Sequences, Spec
from pallas_fa.attention.tpu.hiding import divide
from pallas_fa.attention.tpu.tiling import Tiling
from pallas_fa.attention.tpu.visits import Table, Visit, count_tiles, halfway, list_visits

CORES = 2  # of a v4 or v5p chip; a chip with one runs both shares in turn
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


class Scalars(NamedTuple):
    """What is prefetched into scalar memory."""

    visits: Any
    cut: Any  # the second core's first visit, if the cores share the visits and not the heads
    block_table: Any


class Place(NamedTuple):
    """Where a step of the grid is."""

    group: Any
    index: Any  # of the visit
    busy: Any  # False in the steps that pad the shorter share
    first: Any  # whether it is its core's first
    next_group: Any
    next_index: Any
    last: Any


@dataclasses.dataclass(frozen=True)
class Grid:
    spec: Spec
    tiling: Tiling
    table: Table
    cut: Any

    @classmethod
    def of(cls, spec: Spec, sequences: Sequences, tiling: Tiling, writes_keys: bool) -> Grid:
        """Two cores never share a tile, nor, in a kernel that `writes_keys`, a block of keys."""
        visits = list_visits(spec, sequences, tiling)
        grid, ragged = cls(spec, tiling, Table(visits), None), spec.layout_q == "TND"
        if spec.heads_kv // tiling.heads % CORES == 0:
            return grid
        if writes_keys:
            divisible, allowed = not ragged and spec.batch > 1, visits.tile == 0
        else:
            divisible = count_tiles(spec, tiling) * (1 if ragged else spec.batch) > 1
            allowed = visits.opens if ragged else np.ones(len(grid.table), bool)
        if not divisible:
            return grid
        return dataclasses.replace(grid, cut=halfway(visits, tiling.keys, allowed))

    @property
    def _shares_heads(self) -> bool:
        return self.spec.heads_kv // self.tiling.heads % CORES == 0

    @property
    def shape(self) -> tuple[Any, ...]:
        groups = self.spec.heads_q // (self.tiling.packed * self.tiling.heads)
        if self._shares_heads:
            return CORES, groups // CORES, len(self.table)
        if self.cut is None:
            return 1, groups, len(self.table)
        if isinstance(self.cut, jax.Array):
            return CORES, groups, jnp.maximum(self.cut, len(self.table) - self.cut)
        return CORES, groups, int(max(self.cut, len(self.table) - self.cut))

    def place(self, scalars: Scalars, core: Any, turn: Any, step: Any) -> Place:
        turns = self._turns
        group = core * turns + turn if self._shares_heads else turn
        start, stop = 0, len(self.table)
        if self.cut is not None:
            cut = scalars.cut[0]
            start, stop = core * cut, jnp.where(core == 0, cut, stop)
        index = start + step
        wraps = index + 1 >= stop
        return Place(
            group=group,
            index=index if self.cut is None else jnp.minimum(index, stop - 1),
            busy=True if self.cut is None else index < stop,
            first=(turn == 0) & (step == 0),
            next_group=group + wraps.astype(jnp.int32),
            next_index=jnp.where(wraps, start, index + 1),
            last=wraps & (turn == turns - 1),
        )

    @property
    def _turns(self) -> int:
        groups = self.spec.heads_q // (self.tiling.packed * self.tiling.heads)
        return groups // CORES if self._shares_heads else groups

    def read(self, scalars: Scalars, index: Any, name: str) -> Any:
        """One field of a visit."""
        if self.spec.layout_q != "TND" and name in ("sequence", "tile"):
            tiles = count_tiles(self.spec, self.tiling)
            sequence = divide(index, tiles)
            return sequence if name == "sequence" else index - sequence * tiles
        return self.table.read(scalars.visits, index, name)

    def visit(self, scalars: Scalars, index: Any) -> Visit:
        return Visit(*(self.read(scalars, index, name) for name in Visit._fields))

    def blocks(self, array: Any, axes: str) -> pl.BlockSpec | None:
        """A visit's part of `array`. An axis of size 1 is shared by all.

        `axes` has a letter an axis: s(equence), h(eads), r(ows), t(ile, in turn), or "." for whole.
        """
        if array is None:
            return None
        sizes = {"s": None, "h": self.tiling.heads, "r": self.tiling.rows, "t": None}
        pairs = list(zip(axes, array.shape, strict=True))
        shape = [n if axis == "." or (axis, n) == ("h", 1) else sizes[axis] for axis, n in pairs]

        def index_map(core: Any, turn: Any, step: Any, scalars: Scalars) -> tuple[Any, ...]:
            place = self.place(scalars, core, turn, step)

            def along(axis: str, size: int) -> Any:
                if axis == "." or size == 1:
                    return 0
                if axis == "h":
                    return place.group
                index = self.read(scalars, place.index, "sequence" if axis == "s" else "tile")
                return index - divide(index, size) * size if axis == "t" else index

            return tuple(along(*pair) for pair in pairs)

        return pl.BlockSpec(shape, index_map)

    def launch(
        self,
        body: Callable[..., None],
        name: str,
        block_table: jax.Array | None,
        inputs: tuple[Any, Any],
        results: tuple[Any, Any],
        scratch: Any,
        interpret: bool,
        in_place: int = 0,
    ) -> Any:
        """Runs `body(place, scalars, inputs, results, scratch)` on every visit.

        `inputs` and `results` pair a tree of arrays, or of their types, with one of block specs.
        The last `in_place` inputs are the first values of the last results.
        """
        scalars = Scalars(
            self.table.words(),
            None if self.cut is None else jnp.asarray(self.cut, jnp.int32).reshape(1),
            None if block_table is None else block_table.reshape(-1),
        )

        def kernel(scalars: Scalars, *buffers: Any) -> None:
            place = self.place(scalars, *map(pl.program_id, range(3)))
            pl.when(place.busy)(functools.partial(body, place, scalars, *buffers))

        arguments = jax.tree.leaves((scalars, inputs[0]))
        count = len(jax.tree.leaves(results[0]))
        call = pl.pallas_call(
            kernel,
            (jax.tree.map(functools.partial(_varying_like, arguments), results[0]),),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                1, self.shape, (inputs[1],), (results[1],), (scratch,)
            ),
            input_output_aliases={len(arguments) - i: count - i for i in range(1, in_place + 1)},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary"),
                disable_bounds_checks=True,  # every index is clamped, as the interpreter checks
            ),
            interpret=interpret and pltpu.InterpretParams(detect_races=True),
            name=name,
        )
        with jax.enable_x64(False):  # the core has no 64-bit numbers
            return call(scalars, inputs[0])[0]


def _varying_like(arguments: list[jax.Array], result: Any) -> jax.ShapeDtypeStruct:
    """Under shard_map, a result differs along every mesh axis that an argument does."""
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arguments))
    kind = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(result.shape, result.dtype, manual_axis_type=kind)
