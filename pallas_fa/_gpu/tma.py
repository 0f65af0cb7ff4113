"""Adding matrices atomically to a float32 tensor, through shared memory and the copy engine.

Each warp stages its own 16 rows, so none waits for another or for global memory.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import launch
from pallas_fa._gpu.barriers import ONE_LANE
from pallas_fa._gpu.gmem import Window
from pallas_fa._gpu.launch import (
    ROWS,
    WARP_ROWS,
    WARPGROUP_WARPS,
    inline,
    interpreted,
    ptx,
)
from pallas_fa._gpu.registers import split_rows
from pallas_fa._gpu.smem import SLAB_ROW_BYTES

SLAB_COLUMNS = SLAB_ROW_BYTES // 4
_SLAB_BYTES = WARP_ROWS * SLAB_ROW_BYTES
_STAGING_IS_FREE = "cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;"
# Where a lane's first row starts in a swizzled slab: it holds chunks 2q and 2q + 1 of 8.
_LANE_PLACE = """.reg .b32 t, row, at, other; mov.b32 t, %tid.x; bfe.u32 row, t, 2, 3;
and.b32 t, t, 3; shl.b32 t, t, 1; xor.b32 t, t, row; mad.lo.s32 at, row, 128, $1;
mad.lo.s32 at, t, 16, at; xor.b32 other, at, 16;"""


def staging(warpgroups: int, slabs: int) -> Any:
    """Room for so many slabs for each warp of the first `warpgroups`."""
    return plgpu.SMEM((warpgroups * WARPGROUP_WARPS, slabs, WARP_ROWS, SLAB_COLUMNS), jnp.float32)


def lane_order(x: jax.Array) -> jax.Array:
    """Reorders each slab's columns so that a lane's eight are adjacent. It is its own inverse."""
    return x.reshape(*x.shape[:-1], -1, 4, 4, 2).swapaxes(-2, -3).reshape(x.shape)


def add(window: Window, values: jax.Array, column: Any, buffer: Any) -> None:
    """Starts adding a matrix to a tensor whose columns are in `lane_order`."""
    if interpreted():
        total = window.read(ROWS, values.shape[1], column) + lane_order(values)
        windows.store_interpreted(window, total, column)
        return
    index = jax.ShapeDtypeStruct((), jnp.int32)
    (warp,) = inline(lambda: [mgpu_utils.warp_idx(sync=True)], returns=[index])
    first, room = (warp & (WARPGROUP_WARPS - 1)) * WARP_ROWS, buffer.shape[1]
    own = dataclasses.replace(
        window, token=window.token + first, count=window.count - first, tokens=WARP_ROWS
    )
    slabs = range(values.shape[1] // SLAB_COLUMNS)
    text = "".join(_stage_and_send(slabs[i : i + room], len(slabs)) for i in slabs[::room])

    def emit(context: Any, tensor: Any, registers: list[Any], *scalars: Any) -> None:
        upper, lower = split_rows(registers)
        tensor_map = windows.tensor_map(context, tensor, own, WARP_ROWS)
        ptx(ONE_LANE + _LANE_PLACE + text, tensor_map, *scalars, *upper, *lower)

    address = launch.shared_address(buffer) + warp * (room * _SLAB_BYTES)
    inline(
        emit,
        values,
        address,
        column,
        *windows.coordinates(own),
        refs=[window.ref],
        with_context=True,
    )


def _stage_and_send(slabs: range, row_slabs: int) -> str:
    """$0 is the tensor map, $1 the staging, $2 to $6 the coordinates, and the rest are values."""
    stores, sends = "", ""
    for place, slab in enumerate(slabs):
        for half in range(2):
            first = 7 + 8 * (half * row_slabs + slab)
            offset = place * _SLAB_BYTES + half * _SLAB_BYTES // 2
            for chunk, at in enumerate(("at", "other")):
                four = ", ".join(f"${first + 4 * chunk + i}" for i in range(4))
                stores += f"st.shared.v4.f32 [{at} + {offset}], {{{four}}};"
        sends += f"""add.s32 t, $2, {slab * SLAB_COLUMNS};
        @lane cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.tile.bulk_group
        [$0, {{t, $3, $4, $5, $6}}], [$1 + {place * _SLAB_BYTES}];"""
    publish = "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;"
    return f"{_STAGING_IS_FREE} {stores} {publish} {sends} cp.async.bulk.commit_group;"


def finish() -> None:
    """A warpgroup's last call: its staging must outlive the copies."""
    if not interpreted():
        launch.run_ptx(_STAGING_IS_FREE)
