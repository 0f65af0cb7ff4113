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
from pallas_fa.attention.scans import array_module
from pallas_fa.attention.tpu.mask import divide
from pallas_fa.attention.tpu.prefetch import Lookup, Placement
from pallas_fa.attention.tpu.schedule import Visit, count_tiles, halfway, list_visits
from pallas_fa.attention.tpu.tiling import Tiling

CORES = 2  # of a v4 or v5p chip; a chip with one runs both shares in turn
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


class Step(NamedTuple):
    """What a kernel's body knows of its step of the grid."""

    visit: Visit
    group: Any  # of heads
    first: Any  # whether it is its core's first
    last: Any
    next_visit: Visit  # only its sequence and its range of keys
    next_group: Any
    block_table: Lookup | None  # with a row an entry


class _Routing(NamedTuple):
    """What the index maps read from scalar memory."""

    cut: Any  # the second core's first visit, if the cores share the visits
    tiles: Any  # each visit's, in a ragged batch


@dataclasses.dataclass(frozen=True)
class Grid:
    """Two cores share the heads or else the visits.

    They never share a tile, nor, in a kernel that `writes_keys`, a block of keys.
    """

    spec: Spec
    tiling: Tiling
    visits: Visit
    shares_heads: bool
    cut: Any

    @classmethod
    def of(cls, spec: Spec, sequences: Sequences, tiling: Tiling, writes_keys: bool) -> Grid:
        visits, ragged = list_visits(spec, sequences, tiling), spec.layout_q == "TND"
        shares_heads = spec.heads_kv // tiling.heads % CORES == 0
        if writes_keys:
            divisible, allowed = not ragged and spec.batch > 1, visits.tile == 0
        elif ragged:
            divisible, allowed = count_tiles(spec, tiling) > 1, visits.opens
        else:
            divisible, allowed = len(visits.tile) > 1, np.ones(len(visits.tile), bool)
        cut = halfway(visits, tiling.keys, allowed) if divisible and not shares_heads else None
        return cls(spec, tiling, visits, shares_heads, cut)

    def blocks(self, array: Any, axes: str) -> pl.BlockSpec | None:
        """A visit's part of `array`. An axis of size 1 is shared by all.

        `axes` has a letter an axis: s(equence), h(eads), r(ows), t(ile, in turn), or "." for whole.
        """
        if array is None:
            return None
        sizes = {"s": None, "h": self.tiling.heads, "r": self.tiling.rows, "t": None}
        pairs = list(zip(axes, array.shape, strict=True))
        shape = [n if axis == "." or (axis, n) == ("h", 1) else sizes[axis] for axis, n in pairs]

        def index_map(core: Any, turn: Any, step: Any, routing: _Routing, _: Any) -> Any:
            start, stop = self._share(routing, core)
            index = step if self.cut is None else jnp.minimum(start + step, stop - 1)

            def along(axis: str, size: int) -> Any:
                if axis == "." or size == 1:
                    return 0
                if axis == "h":
                    return self._group(core, turn)
                sequence, tile = self._locate(routing, index)
                if axis == "t" and size < count_tiles(self.spec, self.tiling):
                    return tile - divide(tile, size) * size
                return sequence if axis == "s" else tile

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
        """Runs `body(step, inputs, results, scratch)` on every visit.

        `inputs` and `results` pair a tree of arrays, or of their types, with one of block specs.
        The last `in_place` inputs are the first values of the last results.
        """
        columns = [getattr(self.visits, name) for name in self._stored]
        tables = [array_module(*columns).stack(columns, axis=1)]
        if block_table is not None:
            tables.append(block_table.reshape(-1, 1))
        placed = [Placement.of(jnp.asarray(table, jnp.int32)) for table in tables]
        routing = _Routing(
            None if self.cut is None else jnp.asarray(self.cut, jnp.int32).reshape(1),
            jnp.asarray(self.visits.tile, jnp.int32) if self.spec.layout_q == "TND" else None,
        )

        def kernel(routing: _Routing, prefetched: Any, in_hbm: Any, *buffers: Any) -> None:
            *buffers, windows = buffers  # type: ignore[assignment]
            widths = [each.width for each in placed]
            lookups = list(map(Lookup, widths, prefetched, in_hbm, windows))
            self._run_step(lambda step: body(step, *buffers), routing, *lookups)

        in_hbm = [each.in_hbm for each in placed]
        arguments = routing, [each.prefetched for each in placed], in_hbm, inputs[0]
        leaves, outputs = jax.tree.leaves(arguments), len(jax.tree.leaves(results[0]))
        call = pl.pallas_call(
            kernel,
            (jax.tree.map(functools.partial(_varying_like, leaves), results[0]),),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=self._shape,
                in_specs=(jax.tree.map(lambda _: IN_HBM, in_hbm), inputs[1]),
                out_specs=(results[1],),
                scratch_shapes=(scratch, [each.scratch for each in placed]),
            ),
            input_output_aliases={len(leaves) - i: outputs - i for i in range(1, in_place + 1)},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary"),
                disable_bounds_checks=True,  # every index is clamped, as the interpreter checks
            ),
            interpret=interpret and pltpu.InterpretParams(detect_races=True),
            name=name,
        )
        with jax.enable_x64(False):  # the core has no 64-bit numbers
            return call(*arguments)[0]

    def _run_step(
        self,
        body: Callable[[Step], None],
        routing: _Routing,
        visits: Lookup,
        block_table: Lookup | None = None,
    ) -> None:
        core, turn, step = map(pl.program_id, range(3))
        start, stop = self._share(routing, core)
        index, first, group = start + step, (turn == 0) & (step == 0), self._group(core, turn)
        wraps = index + 1 == stop

        def read(index: Any, names: Any) -> Visit:
            names = [name for name in self._stored if name in names]
            values = visits.read(index, [self._stored.index(name) for name in names])
            sequence, tile = self._locate(routing, index)
            fixed = Visit(*(x if isinstance(x, int) else None for x in self.visits))
            return fixed._replace(
                sequence=sequence, tile=tile, **dict(zip(names, values, strict=True))
            )

        @pl.when(self.cut is None or index < stop)  # idle steps pad the shorter share
        def _() -> None:
            for lookup in filter(None, (visits, block_table)):
                lookup.forget(when=first)
            visit = read(index, Visit._fields)
            following = read(jnp.where(wraps, start, index + 1), ("first_key", "stop_key"))
            last, next_group = wraps & (turn == self._turns - 1), jnp.where(wraps, group + 1, group)
            body(Step(visit, group, first, last, following, next_group, block_table))

    @property
    def _stored(self) -> list[str]:
        """The columns of the table of visits: the fields that the kernel cannot work out."""
        fields = self.visits._replace(sequence=0, tile=0)._asdict()
        return [name for name, column in fields.items() if not isinstance(column, int)]

    @property
    def _turns(self) -> int:
        groups = self.spec.heads_q // (self.tiling.packed * self.tiling.heads)
        return groups // CORES if self.shares_heads else groups

    @property
    def _shape(self) -> tuple[Any, ...]:
        count = len(self.visits.tile)
        if self.cut is None:
            return CORES if self.shares_heads else 1, self._turns, count
        if isinstance(self.cut, jax.Array):
            return CORES, self._turns, jnp.maximum(self.cut, count - self.cut).astype(jnp.int32)
        return CORES, self._turns, int(max(self.cut, count - self.cut))

    def _group(self, core: Any, turn: Any) -> Any:
        return core * self._turns + turn if self.shares_heads else turn

    def _share(self, routing: _Routing, core: Any) -> tuple[Any, Any]:
        """A core's visits [start, stop)."""
        if self.cut is None:
            return 0, len(self.visits.tile)
        cut = routing.cut[0] if isinstance(self.cut, jax.Array) else int(self.cut)
        return core * cut, jnp.where(core == 0, cut, len(self.visits.tile))

    def _locate(self, routing: _Routing, index: Any) -> tuple[Any, Any]:
        """A visit's sequence and tile."""
        if routing.tiles is not None:
            tile = routing.tiles[index]
            return index - tile, tile
        tiles = count_tiles(self.spec, self.tiling)
        sequence = divide(index, tiles)
        return sequence, index - sequence * tiles


def _varying_like(arguments: list[jax.Array], result: Any) -> jax.ShapeDtypeStruct:
    """Under shard_map, a result differs along every mesh axis that an argument does."""
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arguments))
    kind = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(result.shape, result.dtype, manual_axis_type=kind)
