"""The grid that both kernels run on: (cores, groups of heads, work tiles), and its blocks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Ints, Sequences, Shaped, Spec
from pallas_fa.attention.scans import array_module
from pallas_fa.attention.tpu.mask import divide
from pallas_fa.attention.tpu.prefetch import Table, TableReader
from pallas_fa.attention.tpu.schedule import WorkTile, balance_cores, count_tiles, list_work_tiles
from pallas_fa.attention.tpu.tiling import Tiling
from pallas_fa.attention.tpu.types import Flag, Index

CORES = 2  # of a v4 or v5p chip; a chip with one runs both shares in turn
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)

type Tree = Any  # a pytree of arrays, of their block specs, or of the kernel's Refs to them


class Step(NamedTuple):
    """What a kernel's body knows of its step of the grid."""

    work: WorkTile
    group: Index  # of heads
    first: Flag  # whether it is its core's first
    last: Flag
    next_item: WorkTile  # only its sequence, its tile and its range of keys
    next_group: Index
    block_table: TableReader | None  # with a row an entry
    core: Index
    kind: Callable[[Index], jax.Array] | None  # of a block; see `sparsity.block_kinds`
    interpret: bool = False


class _IndexScalars(NamedTuple):
    """What the index maps read from scalar memory."""

    split: Tree  # the second core's first work tile; None unless the cores share the work tiles
    tiles: Tree  # each work tile's, in a ragged batch


@dataclasses.dataclass(frozen=True)
class Grid:
    """Two cores share the heads or else the work tiles.

    They never share a tile, nor, in a kernel that `writes_keys`, a block of keys.
    """

    spec: Spec
    tiling: Tiling
    work_tiles: WorkTile
    shares_heads: bool
    split: Ints | None  # the second core's first work tile
    kinds: jax.Array | None

    @classmethod
    def of(
        cls,
        spec: Spec,
        sequences: Sequences,
        tiling: Tiling,
        writes_keys: bool,
        kinds: jax.Array | None = None,
        has_tree: bool = False,
    ) -> Grid:
        work_tiles = list_work_tiles(spec, sequences, tiling, kinds, has_tree)
        ragged = spec.layout_q == "TND"
        shares_heads = spec.heads_kv // tiling.heads % CORES == 0
        if writes_keys:
            divisible, allowed = not ragged and spec.batch > 1, work_tiles.tile == 0
        elif ragged:
            divisible, allowed = count_tiles(spec, tiling) > 1, work_tiles.first_in_tile
        else:
            divisible, allowed = len(work_tiles.tile) > 1, np.ones(len(work_tiles.tile), bool)
        split = (
            balance_cores(work_tiles, tiling.block_n, allowed)
            if divisible and not shares_heads
            else None
        )
        return cls(spec, tiling, work_tiles, shares_heads, split, kinds)

    def blocks(self, array: Shaped | None, axes: str, **sizes: int | None) -> pl.BlockSpec | None:
        """A work tile's part of `array`. An axis of size 1 is shared by all.

        `axes` has a letter an axis: s(equence), h(eads), r(ows), t(ile, cyclic), or "." for whole.
        `sizes` replaces a letter's size in a block. None drops the axis.
        """
        if array is None:
            return None
        sizes = {"s": None, "h": self.tiling.heads, "r": self.tiling.block_m, "t": None} | sizes
        pairs = list(zip(axes, array.shape, strict=True))
        shape = [n if axis == "." or (axis, n) == ("h", 1) else sizes[axis] for axis, n in pairs]

        def index_map(
            core: Index, head_step: Index, step: Index, scalars: _IndexScalars, _: Tree
        ) -> tuple[Index, ...]:
            start, stop = self._core_items(scalars, core)
            index = step if self.split is None else jnp.minimum(start + step, stop - 1)

            def along(axis: str, size: int) -> Index:
                if axis == "." or size == 1:
                    return 0
                if axis == "h":
                    return self._group(core, head_step)
                sequence, tile = self._locate(scalars, index)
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
        inputs: tuple[Tree, Tree],
        results: tuple[Tree, Tree],
        scratch: Tree,
        interpret: bool,
        in_place: int = 0,
    ) -> Tree:
        """Runs `body(step, inputs, results, scratch)` on every work tile.

        `inputs` and `results` pair a tree of arrays, or of their types, with one of block specs.
        The last `in_place` inputs are the first values of the last results.
        """
        columns = [getattr(self.work_tiles, name) for name in self._stored]
        tables = [array_module(*columns).stack(columns, axis=1)]
        if block_table is not None:
            tables.append(block_table.reshape(-1, 1))
        placed = [Table.of(jnp.asarray(table, jnp.int32)) for table in tables]
        if self.kinds is not None:
            placed.append(Table.of(self.kinds.reshape(-1, 1), share=4))
        scalars = _IndexScalars(
            None if self.split is None else jnp.asarray(self.split, jnp.int32).reshape(1),
            jnp.asarray(self.work_tiles.tile, jnp.int32) if self.spec.layout_q == "TND" else None,
        )

        def kernel(scalars: _IndexScalars, prefetched: Tree, in_hbm: Tree, *buffers: Tree) -> None:
            *buffers, chunks = buffers  # type: ignore[assignment]
            widths = [each.width for each in placed]
            readers = list(map(TableReader, widths, prefetched, in_hbm, chunks))
            kinds = None if self.kinds is None else readers.pop()
            self._run_step(
                lambda step: body(step._replace(interpret=interpret), *buffers),
                scalars,
                kinds,
                *readers,
            )

        in_hbm = [each.in_hbm for each in placed]
        arguments = scalars, [each.prefetched for each in placed], in_hbm, inputs[0]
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
                vmem_limit_bytes=self.tiling.vmem_limit,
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
        scalars: _IndexScalars,
        kinds: TableReader | None,
        work_tiles: TableReader,
        block_table: TableReader | None = None,
    ) -> None:
        core, head_step, step = map(pl.program_id, range(3))
        start, stop = self._core_items(scalars, core)
        index, first, group = (
            start + step,
            (head_step == 0) & (step == 0),
            self._group(core, head_step),
        )
        wraps = index + 1 == stop

        def read(index: Index, names: Sequence[str]) -> WorkTile:
            names = [name for name in self._stored if name in names]
            values = work_tiles.read(index, [self._stored.index(name) for name in names])
            sequence, tile = self._locate(scalars, index)
            fixed = WorkTile(*(x if isinstance(x, int) else None for x in self.work_tiles))
            return fixed._replace(
                sequence=sequence, tile=tile, **dict(zip(names, values, strict=True))
            )

        def kind(block: Index) -> jax.Array:
            assert kinds is not None and self.kinds is not None
            return kinds.read(index * self.kinds.shape[2] + block, [0])[0]

        @pl.when(self.split is None or index < stop)  # idle steps pad the shorter share
        def _() -> None:
            for reader in filter(None, (work_tiles, block_table, kinds)):
                reader.reset(when=first)
            work = read(index, WorkTile._fields)
            upcoming = read(jnp.where(wraps, start, index + 1), ("first_key", "stop_key"))
            last, next_group = (
                wraps & (head_step == self._head_steps - 1),
                jnp.where(wraps, group + 1, group),
            )
            body(
                Step(
                    work,
                    group,
                    first,
                    last,
                    upcoming,
                    next_group,
                    block_table,
                    core,
                    kind if kinds else None,
                )
            )

    @property
    def _stored(self) -> list[str]:
        """The columns of the table of work tiles: the fields that the kernel cannot work out."""
        fields = self.work_tiles._replace(sequence=0, tile=0)._asdict()
        return [name for name, column in fields.items() if not isinstance(column, int)]

    @property
    def _head_steps(self) -> int:
        groups = self.spec.heads_q // (self.tiling.packed * self.tiling.heads)
        return groups // CORES if self.shares_heads else groups

    @property
    def _shape(self) -> tuple[Index, ...]:
        count = len(self.work_tiles.tile)
        if self.split is None:
            return CORES if self.shares_heads else 1, self._head_steps, count
        if isinstance(self.split, jax.Array):
            return (
                CORES,
                self._head_steps,
                jnp.maximum(self.split, count - self.split).astype(jnp.int32),
            )
        return CORES, self._head_steps, int(max(self.split, count - self.split))

    def _group(self, core: Index, head_step: Index) -> Index:
        return core * self._head_steps + head_step if self.shares_heads else head_step

    def _core_items(self, scalars: _IndexScalars, core: Index) -> tuple[Index, Index]:
        """A core's work tiles [start, stop)."""
        if self.split is None:
            return 0, len(self.work_tiles.tile)
        split = scalars.split[0] if isinstance(self.split, jax.Array) else int(self.split)
        return core * split, jnp.where(core == 0, split, len(self.work_tiles.tile))

    def _locate(self, scalars: _IndexScalars, index: Index) -> tuple[Index, Index]:
        """A work tile's sequence and tile."""
        if scalars.tiles is not None:
            tile = scalars.tiles[index]
            return index - tile, tile
        tiles = count_tiles(self.spec, self.tiling)
        sequence = divide(index, tiles)
        return sequence, index - sequence * tiles


def _varying_like(arguments: list[jax.Array], result: Shaped) -> jax.ShapeDtypeStruct:
    """Under shard_map, a result differs along every mesh axis that an argument does."""
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arguments))
    kind = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(result.shape, result.dtype, manual_axis_type=kind)
