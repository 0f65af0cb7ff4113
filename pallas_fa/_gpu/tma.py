"""TMA: asynchronous loads from global into shared memory, and stores and adds the other way."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref

from pallas_fa import _jax_compat
from pallas_fa._gpu import gmem, launch
from pallas_fa._gpu.barriers import ONE_LANE, Barrier
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import (
    INT32_SCALAR,
    ROWS,
    WARP_ROWS,
    WARPGROUP_WARPS,
    Pointer,
    inline,
    interpreted,
    run_ptx,
)
from pallas_fa._gpu.smem import SWIZZLE_BYTES, SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref, Scratch, Value
from pallas_fa._math import cdiv

_FAR = 1 << 30
_LONGEST_AXIS = 0x7FFF0000
REDUCE_COLUMNS = SWIZZLE_BYTES // 4  # float32 columns in a panel
_PANEL_BYTES = WARP_ROWS * SWIZZLE_BYTES
_STAGING_IS_FREE = "cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;"
# Where a lane's first row starts in a swizzled panel: it holds chunks 2q and 2q + 1 of 8.
_LANE_PLACE = """.reg .b32 t, row, at, other; mov.b32 t, %tid.x; bfe.u32 row, t, 2, 3;
and.b32 t, t, 3; shl.b32 t, t, 1; xor.b32 t, t, row; mad.lo.s32 at, row, 128, $1;
mad.lo.s32 at, t, 16, at; xor.b32 other, at, 16;"""


@dataclasses.dataclass(frozen=True)
class _BoundedView(mgpu.MemRefTransform):
    """A tensor map that lets each copy choose where the tensor ends.

    The token axis appears three times. The innermost has length 2**30 and a copy starts `count`
    before its end, so the hardware fills what follows with zeros and never reads it. The middle
    one adds the real position. The outermost takes the 2**30 away again: its index times its
    stride wraps around 2**64.
    """

    token_stride: int
    head_stride: int
    heads: int
    width: int

    def apply(self, ref: Value) -> Value:
        shape = [_FAR + 1, _LONGEST_AXIS, _FAR, self.heads, self.width]
        strides = [(1 << 34) - self.token_stride, *[self.token_stride] * 2, self.head_stride, 1]
        layout = ir.StridedLayoutAttr.get(0, strides)
        view = ir.MemRefType.get(shape, ref.type.element_type, layout)
        return memref.reinterpret_cast(
            view, ref, [], [], [], static_offsets=[0], static_sizes=shape, static_strides=strides
        )


def load_bytes(rows: int, width: int) -> int:
    """The bytes that `load` reports for so many rows."""
    return rows * cdiv(width, SWIZZLE_COLUMNS) * SWIZZLE_BYTES


def _tensor_map(region: Slice) -> Pointer:
    """For copies of one panel's columns. Its coordinates are those of `_coordinates`."""
    _, token_stride, head_stride = region.row_strides
    heads, width = region.ref.shape[1 if region.heads_first else 2], region.width
    view = _BoundedView(token_stride * width, head_stride * width, heads, width)
    box = (1, 1, region.tokens, region.heads, SWIZZLE_BYTES // region.ref.dtype.itemsize)
    emit = functools.partial(_jax_compat.tma_descriptor, view=view, box=box, swizzle=SWIZZLE_BYTES)
    return Pointer(emit, region.ref)


def _coordinates(region: Slice) -> tuple[Index, ...]:
    """Where the slice lies in its tensor map, after the column."""
    batch_stride, token_stride, _ = region.row_strides
    count = region.valid_tokens()
    end = region.batch * (batch_stride // token_stride) + region.token + count
    return region.head, _FAR - count, end, _FAR


def load(
    region: Slice,
    tile: Tile,
    barrier: Barrier,
    once: bool = False,
    column: Index = 0,
    multicast: int = 1,
) -> None:
    """Starts a TMA copy of the slice's columns from `column` into the tile.

    One warp calls it. What is read only `once` leaves the L2 cache first. With `multicast`, the
    copy lands in each of that many thread blocks of the cluster.
    """
    if interpreted():
        whole = dataclasses.replace(tile, columns=launch.round_up(tile.columns, SWIZZLE_COLUMNS))
        whole.view[...] = region.read(whole.rows, whole.columns, column)
        return
    policy = ".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
    text = ".reg .b32 column;" + ONE_LANE + policy * once
    options = ".multicast::cluster" * (multicast > 1) + ".L2::cache_hint" * once
    operands = f", {(1 << multicast) - 1}" * (multicast > 1) + ", once" * once
    for panel, start in enumerate(range(0, tile.columns, SWIZZLE_BYTES // tile.dtype.itemsize)):
        text += (
            f"add.s32 column, $7, {start};"
            "@lane cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f"{options} [$1 + {panel * tile.panel_bytes}],"
            f" [$0, {{column, $3, $4, $5, $6}}], [$2]{operands};"
        )
    run_ptx(text, _tensor_map(region), tile.address(), barrier, *_coordinates(region), column)


def store(region: Slice, tile: Tile, column: Index = 0) -> None:
    """Starts a TMA copy of the tile to the slice's columns from `column`. One warp calls it."""
    if interpreted():
        gmem.store_interpreted(region, tile.view[...], column)
        return
    text = ".reg .b32 column;" + ONE_LANE
    for panel, start in enumerate(range(0, tile.columns, SWIZZLE_BYTES // tile.dtype.itemsize)):
        text += f"""add.s32 column, $6, {start};
        @lane cp.async.bulk.tensor.5d.global.shared::cta.tile.bulk_group
        [$0, {{column, $2, $3, $4, $5}}], [$1 + {panel * tile.panel_bytes}];"""
    text += "cp.async.bulk.commit_group;"
    run_ptx(text, _tensor_map(region), tile.address(), *_coordinates(region), column, write=True)


def prefetch(region: Slice, first: int) -> None:
    """Starts bringing a slice's columns from `first` on into the L2 cache. One warp calls it."""
    if interpreted():
        return
    text = ONE_LANE + "".join(
        f"@lane cp.async.bulk.prefetch.tensor.5d.L2.global [$0, {{{column}, $1, $2, $3, $4}}];"
        for column in range(first, region.width, SWIZZLE_BYTES // region.ref.dtype.itemsize)
    )
    run_ptx(text, _tensor_map(region), *_coordinates(region))


def staging(warpgroups: int, panels: int) -> Scratch:
    """Room for so many panels for each warp of the first `warpgroups`."""
    return plgpu.SMEM(
        (warpgroups * WARPGROUP_WARPS, panels, WARP_ROWS, REDUCE_COLUMNS), jnp.float32
    )


def lane_order(x: jax.Array) -> jax.Array:
    """Reorders each panel's columns so that a lane's eight are adjacent. It is its own inverse."""
    # As a transpose, it takes 11 times as long wherever XLA's autotuner is off.
    column = jax.lax.iota("int32", x.shape[-1])
    source = column & ~0b11110 | (column & 0b110) << 2 | column >> 2 & 0b110
    return x.at[..., source].get(mode="promise_in_bounds", wrap_negative_indices=False)


def reduce_add(region: Slice, values: jax.Array, column: Index, buffer: Ref) -> None:
    """Starts adding a matrix to a float32 tensor whose columns are in `lane_order`.

    Each warp stages its own 16 rows, so none waits for another or for global memory.
    """
    if interpreted():
        total = region.read(ROWS, values.shape[1], column) + lane_order(values)
        gmem.store_interpreted(region, total, column)
        return
    (warp,) = inline(lambda: [mgpu_utils.warp_idx(sync=True)], returns=[INT32_SCALAR])
    first, room = (warp & (WARPGROUP_WARPS - 1)) * WARP_ROWS, buffer.shape[1]
    own = dataclasses.replace(
        region, token=region.token + first, count=region.count - first, tokens=WARP_ROWS
    )
    panels = range(values.shape[1] // REDUCE_COLUMNS)
    text = "".join(_stage_and_send(panels[i : i + room]) for i in panels[::room])
    address = launch.shared_address(buffer) + warp * (room * _PANEL_BYTES)
    operands = _tensor_map(own), address, column, *_coordinates(own), values
    run_ptx(ONE_LANE + _LANE_PLACE + text, *operands, write=True)


def _stage_and_send(panels: range) -> str:
    """$0 is the tensor map, $1 the staging, $2 to $6 the coordinates, and the rest are values."""
    stores, sends = "", ""
    for place, panel in enumerate(panels):
        for half in range(2):
            row = [7 + 16 * panel + 2 * half + i // 2 * 4 + i % 2 for i in range(8)]
            offset = place * _PANEL_BYTES + half * _PANEL_BYTES // 2
            for chunk, at in enumerate(("at", "other")):
                four = ", ".join(f"${n}" for n in row[4 * chunk :][:4])
                stores += f"st.shared.v4.f32 [{at} + {offset}], {{{four}}};"
        sends += f"""add.s32 t, $2, {panel * REDUCE_COLUMNS};
        @lane cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.tile.bulk_group
        [$0, {{t, $3, $4, $5, $6}}], [$1 + {place * _PANEL_BYTES}];"""
    publish = "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;"
    return f"{_STAGING_IS_FREE} {stores} {publish} {sends} cp.async.bulk.commit_group;"


def store_wait(pending: int = 0) -> None:
    """Until all but the last `pending` of this warp's stores and adds have read shared memory."""
    if not interpreted():
        run_ptx(f"cp.async.bulk.wait_group.read {pending}; bar.warp.sync 0xffffffff;")
