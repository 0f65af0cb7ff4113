"""Gathering rows into an SMEM tile with cp.async, since Hopper's TMA cannot.

A warpgroup copies 16 rows of a panel at a time, eight threads to a row.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa._gpu.barriers import Barrier
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import (
    INT32_SCALAR,
    ROWS,
    WARP_THREADS,
    interpreted,
    run_ptx,
    thread_index,
)
from pallas_fa._gpu.smem import SWIZZLE_BYTES, SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref

PASS_ROWS = 16
_COPY_COLUMNS = 8  # 16 bytes

type Rows = list[jax.Array]  # this thread's row of each pass; in the interpreter, one vector of all


def read_rows(indices: Ref, first: Index, count: Index, rows: int) -> Rows:
    """`indices[first:][:rows]`, with -1 after the first `count`."""
    if interpreted():
        return [jnp.where(jnp.arange(rows) < count, indices[pl.ds(first, rows)], -1)]
    passes, own = rows // PASS_ROWS, thread_index() >> 3
    text = ".reg .pred p;" + "".join(
        f"""setp.gt.s32 p, ${passes + 1}, {n * PASS_ROWS}; mov.b32 ${n}, -1;
        @p ld.global.nc.b32 ${n}, [${passes} + {4 * n * PASS_ROWS}];"""
        for n in range(passes)
    )
    source = pointer(indices, 0, first + own)
    return run_ptx(text, source, count - own, returns=[INT32_SCALAR] * passes)


def copy(source: Ref, rows: Rows, column: Index, tile: Tile, zeros: bool = True) -> None:
    """Starts copying `source[rows, column:]`. Columns past the end become zeros.

    So does row -1, with `zeros`. Without, it is undefined, which saves SMEM bandwidth.
    """
    width = source.shape[1]
    if interpreted():
        columns = column + jnp.arange(tile.columns)
        values = source[...][rows[0]].at[:, columns].get(mode="fill", fill_value=0)
        absent = 0 if zeros else jnp.nan
        tile.view[...] = jnp.where(rows[0][:, None] >= 0, values, absent).astype(tile.dtype)
        return
    thread = thread_index()
    own, piece = thread >> 3, thread & 7
    target = tile.address() + own * SWIZZLE_BYTES + ((piece ^ own & 7) << 4)
    ahead = 256 if width > SWIZZLE_COLUMNS else 128  # bytes that the L2 cache fetches together
    text = ".reg .pred past, none; .reg .b64 from;"
    or_past, guard, zeroed = ("past", "", "none") if zeros else ("0", "@!none", "past")
    for panel, start in enumerate(range(0, tile.columns, SWIZZLE_COLUMNS)):
        text += f"setp.ge.s32 past, $2, {width - start};"
        for n in range(len(rows)):
            offset = panel * tile.panel_bytes + n * PASS_ROWS * SWIZZLE_BYTES
            text += f"""setp.lt.or.s32 none, ${3 + n}, 0, {or_past};
            mad.wide.s32 from, ${3 + n}, {2 * width}, $0;
            {guard} cp.async.cg.shared.global.L2::{ahead}B [$1 + {offset}], [from + {2 * start}],
            16, {zeroed};"""
    column += piece * _COPY_COLUMNS
    run_ptx(text, pointer(source, 0, column), target, column, *rows)


def arrive(barrier: Barrier) -> None:
    """Each thread arrives once its copies have landed: see `PipelineShape.async_threads`."""
    if not interpreted():
        run_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def consecutive(first: Index, count: Index, rows: int) -> Rows:
    """So many rows from `first`, with -1 after the first `count`."""
    if interpreted():
        own = [jnp.arange(rows)]
    else:
        own = [(thread_index() >> 3) + n for n in range(0, rows, PASS_ROWS)]
    return [jnp.where(row < count, first + row, -1) for row in own]


def lane() -> jax.Array:
    """Within the warp; in the interpreter, all of them."""
    return jnp.arange(WARP_THREADS) if interpreted() else thread_index() & WARP_THREADS - 1


def ballot(flag: jax.Array) -> jax.Array:
    """A word with each lane's bit."""
    if interpreted():
        return jnp.where(flag, 1 << lane(), 0).sum()
    return run_ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff;", flag, returns=[INT32_SCALAR])[0]


def read(vector: Ref, at: jax.Array, exists: jax.Array) -> jax.Array:
    """Each thread's own `vector[at]`, or -1."""
    if interpreted():
        return jnp.where(exists, vector[...].at[at].get(mode="fill", fill_value=2**30), -1)
    text = "mov.b32 $0, -1; @$2 ld.global.nc.b32 $0, [$1];"
    return run_ptx(text, pointer(vector, 0, at), exists, returns=[INT32_SCALAR])[0]


def own_slot() -> jax.Array:
    """The one of 64 rows that this thread works out for `spread`."""
    if interpreted():
        return jnp.arange(ROWS)
    return (thread_index() >> 3) + PASS_ROWS * (thread_index() & 3)


def spread(row: jax.Array) -> Rows:
    """From each thread's row for its `own_slot`."""
    if interpreted():
        return [row]
    passes = range(ROWS // PASS_ROWS)
    text = "".join(f"shfl.sync.idx.b32 ${n}, $4, {n}, 0x181f, 0xffffffff;" for n in passes)
    return run_ptx(text, row, returns=[INT32_SCALAR] * 4)
