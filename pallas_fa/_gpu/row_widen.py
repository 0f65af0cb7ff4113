"""`row_gather` for 8-bit rows, which land in a slot of SMEM and are then widened into a tile.

A slot holds 64 rows of 128 values. Each thread widens the bytes that it copied, so it waits for no
other warp, and no register is held while a copy is in flight.
"""

import contextlib

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_fa._gpu import convert, row_gather
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import (
    INT32_SCALAR,
    ROWS,
    interpreted,
    run_ptx,
    shared_address,
    thread_index,
)
from pallas_fa._gpu.row_gather import PASS_ROWS, Rows
from pallas_fa._gpu.smem import SWIZZLE_BYTES, Tile
from pallas_fa._gpu.types import Index, Ref, Scratch

_PASS_BYTES = PASS_ROWS * SWIZZLE_BYTES
_MOST_SCALES = 4  # of a row


def landing_buffer(slots: int, dtype: DTypeLike) -> Scratch:
    return plgpu.SMEM((slots, ROWS, SWIZZLE_BYTES), dtype)


def _landing(buffer: Ref, slot: Index) -> jax.Array:
    return shared_address(buffer) + slot * (ROWS * SWIZZLE_BYTES) + 16 * thread_index()


def _copy(source: Ref, rows: Rows, column: Index, to: jax.Array, size: int, step: int) -> None:
    """So many bytes from each of this thread's rows, to places that are `step` apart."""
    stride = source.shape[1] * source.dtype.itemsize * (source.shape[0] > 1)
    cached = source.dtype == jnp.float32  # a scale's neighbours are of no use
    copy = "cp.async.ca.shared.global" if cached else "cp.async.cg.shared.global.L2::128B"
    text = ".reg .pred none; .reg .b64 from;" + "".join(
        f"""setp.lt.s32 none, ${2 + n}, 0; mad.wide.s32 from, ${2 + n}, {stride}, $0;
        {copy} [$1 + {n * step}], [from], {size}, none;"""
        for n in range(len(rows))
    )
    run_ptx(text, pointer(source, 0, column), to, *rows)


def start(source: Ref, rows: Rows, column: Index, buffer: Ref, slot: Index) -> None:
    """Starts copying `source[rows, column:]`, with zeros for row -1."""
    if interpreted():
        row_gather.copy(source, rows, column, Tile(buffer, slot, ROWS, SWIZZLE_BYTES))
    else:
        own = column + 16 * (thread_index() & 7)
        _copy(source, rows, own, _landing(buffer, slot), 16, _PASS_BYTES)


def scale_buffer(slots: int) -> Scratch:
    return plgpu.SMEM((slots, ROWS, _MOST_SCALES), jnp.float32)


def start_scales(scale: Ref, row: jax.Array, buffer: Ref, slot: Index) -> None:
    """Starts copying `scale[row]` for `row_gather.own_slot`. A `scale` of one row serves all."""
    columns = scale.shape[1]
    if interpreted():
        values = scale[...].at[row].get(mode="clip")
        buffer[slot, :, pl.ds(0, columns)] = jnp.where(row[:, None] >= 0, values, 0)
    else:
        _copy(scale, [row], 0, _scale_address(buffer, slot, row_gather.own_slot()), 4 * columns, 0)


def _scale_address(buffer: Ref, slot: Index, row: jax.Array) -> jax.Array:
    return shared_address(buffer) + (slot * ROWS + row) * (4 * _MOST_SCALES)


def commit() -> None:
    """Closes a group of copies, which may be empty."""
    if not interpreted():
        run_ptx("cp.async.commit_group;")


def wait(later: int = 0) -> None:
    """For all of the warp's groups but the `later` ones."""
    if not interpreted():
        run_ptx(f"cp.async.wait_group {later}; bar.warp.sync 0xffffffff;")


def widen(
    buffer: Ref,
    slot: Index,
    scale: tuple[Ref, Index, int] | None,
    later: int,
    tile: Tile,
    stage: contextlib.AbstractContextManager[None],
) -> None:
    """Waits for all groups but the `later` ones, and reads a slot, which is then free.

    Inside `stage`, it stores the values in a tile of two panels, times a slot's column of `scale`.
    """
    if interpreted():
        values = buffer[slot].astype(jnp.float32) * (
            scale[0][scale[1]][:, scale[2], None] if scale else 1
        )
        with stage:
            tile.view[...] = values.astype(tile.dtype)
        return

    def load(address: jax.Array, offset: int, count: int) -> list[jax.Array]:
        text = f"ld.shared.v2.b32 {{$0, $1}}, [$2 + {offset}];"
        text = text if count == 2 else f"ld.shared.b32 $0, [$1 + {offset}];"
        return run_ptx(text, address, returns=[INT32_SCALAR] * count)

    thread, runs = thread_index(), []
    row, panel = thread >> 3, thread >> 2 & 1
    first = (panel ^ row) & 1  # the half of its 16 values that a thread takes first, for the banks
    source, chunk = _landing(buffer, slot) + 8 * first, (2 * (thread & 3) + first) ^ (row & 7)
    target = tile.address() + panel * tile.panel_bytes + row * SWIZZLE_BYTES + (chunk << 4)
    wait(later)
    for n in range(ROWS // PASS_ROWS):
        factor = []
        if scale:
            offset = 4 * (n * PASS_ROWS * _MOST_SCALES + scale[2])
            factor = load(_scale_address(*scale[:2], row), offset, 1)
        for half in range(2):
            words = load(source ^ 8 * half, n * _PASS_BYTES, 2)
            runs.append((target ^ 16 * half, n * _PASS_BYTES, words, factor))
    with stage:
        for run in runs:
            convert.store_run(*run, buffer.dtype, tile.dtype)
