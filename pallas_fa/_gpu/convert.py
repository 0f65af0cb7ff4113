"""Copying rows from global memory into a 16-bit SMEM tile through a warpgroup's registers.

It serves what TMA cannot: widening and scaling 8-bit values, and gathering a row from pieces.
A thread stores runs of 8 values, and the warpgroup loads 16 rows at a time: one panel of them, or
two if that makes a thread's load 16 bytes.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu.gmem import Slice, pointer
from pallas_fa._gpu.launch import (
    INT32_SCALAR,
    divide,
    interpreted,
    ptx_type,
    round_up,
    run_ptx,
    thread_index,
)
from pallas_fa._gpu.smem import SWIZZLE_BYTES, SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref

GROUP_ROWS = 16
_RUN = 8  # values


class Group(NamedTuple):
    """16 rows. Each is the `source.heads` pieces of one token, side by side."""

    source: Slice
    target: Tile
    column: int = 0  # the first of the row's that the target gets
    hidden: Index = 0  # row r becomes zeros if bit r is set
    by_token: Slice | None = None  # float32 scales: a column for each block of channels
    by_channel: tuple[Ref, Index] | None = None  # a row of float32 scales: 1, or whole panels
    scattered: bool = False  # whether the slices are of one token each: that of `own_row`

    @property
    def width(self) -> int:
        return self.source.heads * self.source.width

    @property
    def scale_column(self) -> int:
        """The target's columns lie in one block of channels."""
        return self.column * self.by_token.width // self.width if self.by_token else 0

    def token(self, row: jax.Array) -> Index:
        return 0 if self.scattered else row

    def read(self, region: Slice) -> jax.Array:
        """One of its slices as 16 rows of float32: the interpreter's load."""
        if not self.scattered:
            values = region.read(GROUP_ROWS * region.heads, region.width)
            return values.astype(jnp.float32).reshape(GROUP_ROWS, -1)
        pieces = jnp.arange(region.heads)[:, None] * region.row_strides[2] + region.first_row()
        values = region.ref[...].reshape(-1, region.width)[pieces.T].astype(jnp.float32)
        return jnp.where(jnp.asarray(region.count)[:, None] > 0, values.reshape(GROUP_ROWS, -1), 0)

    @property
    def runs(self) -> int:
        """Of 8 values, in one load of a thread."""
        whole = (self.width | self.target.columns) % (2 * SWIZZLE_COLUMNS) == 0
        return 2 if whole and self.source.ref.dtype.itemsize == 1 else 1

    @property
    def panels(self) -> range:
        """The first column in the row of every `runs` panels."""
        stop = min(self.column + self.target.columns, self.width)
        return range(self.column, stop, self.runs * SWIZZLE_COLUMNS)


def own_row() -> jax.Array:
    """The row of a group that this thread loads; in the interpreter, all of them."""
    if interpreted():
        return jnp.arange(GROUP_ROWS)
    return divide(thread_index(), SWIZZLE_COLUMNS // _RUN)[0]


class Job(NamedTuple):
    groups: Sequence[Group]
    stage: contextlib.AbstractContextManager[None]  # inside which they are stored


def copy(jobs: Sequence[Job], registers: int) -> None:
    """Loads go in batches that fill so many `registers`, and start before a stage is entered."""
    if interpreted():
        for job in jobs:
            with job.stage:
                for group in job.groups:
                    _copy_interpreted(group)
        return
    runs = [(group, column) for job in jobs for group in job.groups for column in group.panels]
    words = max(group.source.ref.dtype.itemsize * group.runs for group, _ in runs) * _RUN // 4

    def loads() -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
        for batch in itertools.batched(runs, registers // words):
            groups = {id(group): group for group, _ in batch}
            scales = {key: _token_scale(group) for key, group in groups.items()}
            yield from [(_load(group, column), scales[id(group)]) for group, column in batch]

    loaded = loads()
    for job in jobs:
        own = [(group, column) for group in job.groups for column in group.panels]
        first = next(loaded)
        with job.stage:
            for (group, column), (values, scale) in zip(
                own, itertools.chain([first], loaded), strict=False
            ):
                for within, run in _runs(group, values):
                    scales = scale or _channel_scale(group, column, within)
                    place = _target(group, column - group.column, within)
                    store_run(*place, run, scales, group.source.ref.dtype, group.target.dtype)


def copy_async(jobs: Sequence[Job]) -> None:
    """On the device, for 16-bit rows with no scale: cp.async takes them past the registers."""
    text = """.reg .pred none; setp.eq.b32 none, $2, 0;
    cp.async.cg.shared.global.L2::128B [$1 + {}], [$0 + {}], 16, none;"""
    for job in jobs:
        with job.stage:
            for group in job.groups:
                for start in group.panels:
                    row, column, exists, offset = _source(group, start)
                    target, panel = _target(group, start - group.column, _place(group)[1])
                    source = pointer(group.source.ref, row, column)
                    run_ptx(text.format(panel, offset), source, target, jnp.int32(exists))


def _copy_interpreted(group: Group) -> None:
    columns = round_up(group.width, SWIZZLE_COLUMNS)
    values = jnp.pad(group.read(group.source), [(0, 0), (0, columns - group.width)])
    if group.by_token:
        values *= group.read(group.by_token)[:, group.scale_column, None]
    if group.by_channel:
        values *= group.by_channel[0][pl.ds(group.by_channel[1], 1)]
    values = jnp.where(group.hidden >> jnp.arange(GROUP_ROWS)[:, None] & 1, 0, values)
    values = values[:, group.column :][:, : len(group.panels) * group.panels.step]
    target = dataclasses.replace(group.target, columns=values.shape[1])
    target.view[...] = values.astype(target.dtype)


def _place(group: Group) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This thread's row, its column among the panels of one load, and whether the row is read."""
    row, run = divide(thread_index(), SWIZZLE_COLUMNS // _RUN)
    return (
        row,
        run * (_RUN * group.runs),
        (group.token(row) < group.source.count) & (group.hidden >> row & 1 == 0),
    )


def _load_words(
    ref: Ref, row: Index, column: Index, exists: Index, count: int, offset: int = 0, hint: str = ""
) -> list[jax.Array]:
    """`count` int32 from `offset` bytes after an element; zeros unless it `exists`."""
    registers = ", ".join(f"${n}" for n in range(count))
    text = "".join(f"mov.b32 ${n}, 0;" for n in range(count))
    text += f""".reg .pred p; setp.ne.b32 p, ${count + 1}, 0;
    @p ld.global.nc{hint}{f".v{count}" * (count > 1)}.b32 {{{registers}}}, [${count} + {offset}];"""
    source = pointer(ref, row, column)
    return run_ptx(text, source, jnp.int32(exists), returns=[INT32_SCALAR] * count)


def _source(group: Group, panel_column: int) -> tuple[Index, Index, Index, int]:
    """This thread's row and column of the tensor, whether it is read, and an offset in bytes."""
    source, (row, column, exists) = group.source, _place(group)
    size, (_, token_stride, piece_stride) = source.ref.dtype.itemsize, source.row_strides
    if panel_column + SWIZZLE_COLUMNS > group.width:
        exists &= column < group.width - panel_column
    first, offset = source.first_row() + group.token(row) * token_stride, panel_column * size
    if source.heads > 1:  # a piece divides a panel
        piece, column = divide(column, source.width)
        first, offset = first + piece * piece_stride, offset * piece_stride
    return first, column, exists, offset


def _load(group: Group, panel_column: int) -> list[jax.Array]:
    ref, (row, column, exists, offset) = group.source.ref, _source(group, panel_column)
    words, hint = ref.dtype.itemsize * group.runs * _RUN // 4, ".L1::no_allocate.L2::128B"
    return _load_words(ref, row, column, exists, words, offset, hint)


def _runs(group: Group, words: list[jax.Array]) -> list[tuple[jax.Array, list[jax.Array]]]:
    """A load's runs, with their columns in the order to store them."""
    column = _place(group)[1]
    if group.runs == 1:
        return [(column, words)]
    # Threads of the second panel store their second run first, so that all hit different banks.
    swap = column >= SWIZZLE_COLUMNS
    words = [jnp.where(swap, words[n ^ 2], words[n]) for n in range(4)]
    column += jnp.where(swap, _RUN, 0)
    return [(column, words[:2]), (column ^ _RUN, words[2:])]


def _token_scale(group: Group) -> list[jax.Array]:
    if (scales := group.by_token) is None:
        return []
    row, _, exists = _place(group)
    first = scales.first_row() + group.token(row) * scales.row_strides[1]
    return _load_words(scales.ref, first, 0, exists, 1, 4 * group.scale_column)


def _channel_scale(group: Group, panel_column: int, column: jax.Array) -> list[jax.Array]:
    if group.by_channel is None:
        return []
    ref, row = group.by_channel
    if ref.shape[1] == 1:
        return [jax.lax.bitcast_convert_type(ref[row, 0], jnp.int32)]
    place = ref, row, column, 1, 4
    return [x for start in (0, 4) for x in _load_words(*place, 4 * (panel_column + start))]


def _widen(dtype: jnp.dtype) -> str:
    """PTX that sets x0 to x7 from the bytes of $1 and $2."""
    if dtype == jnp.int8:  # an unsigned byte is put in the low bits of 2**23
        return "".join(
            f"""xor.b32 t, ${1 + n // 4}, 0x80808080; prmt.b32 x{n}, t, 0x4b000000, 0x765{n % 4};
            sub.f32 x{n}, x{n}, {2**23 + 128}.0;"""
            for n in range(_RUN)
        )
    return "".join(
        f"""mov.b32 {{h0, h1}}, ${1 + n // 2}; cvt.rn.f16x2.e4m3x2 t, h{n % 2};
        mov.b32 {{h0, h1}}, t; cvt.f32.f16 x{2 * n}, h0; cvt.f32.f16 x{2 * n + 1}, h1;"""
        for n in range(_RUN // 2)
    )


def _target(group: Group, panel_column: int, column: jax.Array) -> tuple[jax.Array, int]:
    """This thread's address in SMEM, and an offset from it."""
    target, row, (panel, column) = group.target, _place(group)[0], divide(column, SWIZZLE_COLUMNS)
    address = target.address() + panel * target.panel_bytes + row * SWIZZLE_BYTES
    address += 2 * column ^ (row & 7) << 4
    return address, panel_column // SWIZZLE_COLUMNS * target.panel_bytes


def store_run(
    address: jax.Array,
    offset: int,
    words: list[jax.Array],
    scales: list[jax.Array],
    stored: jnp.dtype,
    dtype: jnp.dtype,
) -> None:
    """Puts 8 values in SMEM as `dtype`, times the float32 whose bits are `scales`: 0, 1 or 8."""
    store = f"st.shared.v4.b32 [$0 + {offset}],"
    if stored == dtype:
        run_ptx(store + "{$1, $2, $3, $4};", address, *words)
        return
    text = ".reg .b32 t, x<8>, y<4>; .reg .b16 h<2>;" + _widen(stored)
    for n in range(_RUN if scales else 0):
        text += f"mov.b32 t, ${3 + n % len(scales)}; mul.f32 x{n}, x{n}, t;"
    for n in range(_RUN // 2):
        text += f"cvt.rn.{ptx_type(dtype)}x2.f32 y{n}, x{2 * n + 1}, x{2 * n};"
    run_ptx(text + store + "{y0, y1, y2, y3};", address, *words, *scales)
