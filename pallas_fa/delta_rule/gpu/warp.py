"""A value for each token of a chunk, held by a single warp."""

import itertools

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import gmem
from pallas_fa._gpu.barriers import Barrier
from pallas_fa._gpu.gmem import Slice, row_pointer
from pallas_fa._gpu.launch import (
    FLOAT_SCALAR,
    WARP_THREADS,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    run_ptx,
)
from pallas_fa._gpu.smem import SWIZZLE_BYTES, SWIZZLE_COLUMNS, VECTOR_BYTES, Tile, slot_address
from pallas_fa._gpu.types import Index, Ref, Value
from pallas_fa._math import LOG2_E
from pallas_fa.delta_rule.gpu import vectors
from pallas_fa.delta_rule.gpu.sums import STEEPEST

# Two scalars, for the tokens `lane` and `lane + 32`. The interpreter has one vector of all 64.
type Shares = list[jax.Array]


def _token(share: int) -> Value:
    text = f"mov.b32 $0, %tid.x; and.b32 $0, $0, 31; add.s32 $0, $0, {share * WARP_THREADS};"
    return ptx(text, results=[i32()], pure=True)[0]


def _place(slot: Value) -> Value:
    """Of a lane's first token. Its second is half a slot on."""
    return vectors.place(slot, _token(0))


def start_copy(region: Slice, ref: Ref, slot: Index, barrier: Barrier) -> None:
    """A float32 slice of one column, into a vector slot. Call it before the stage's TMA loads."""
    if interpreted():
        ref[slot] = gmem.load(region)
        return
    text = """.reg .pred none; setp.ge.s32 none, $2, $3;
    cp.async.ca.shared.global [$0 + {}], [$1], 4, none;"""

    def emit(tensor: Value, address: Value, first: Value, count: Value, barrier: Value) -> None:
        stride, zero = mgpu.c(region.row_strides[1], i32()), mgpu.c(0, i32())
        for share, token in enumerate(map(_token, range(2))):
            source = row_pointer(tensor, arith.addi(first, arith.muli(token, stride)), zero)
            ptx(text.format(share * VECTOR_BYTES // 2), _place(address), source, token, count)
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0]; bar.warp.sync -1;", barrier)

    address = slot_address(ref, slot)
    inline(emit, address, region.first_row(), region.count, barrier, refs=[region.ref])


def load_vector(ref: Ref, slot: Index) -> Shares:
    if interpreted():
        return [ref[slot]]
    text = f"ld.shared.f32 $0, [$2]; ld.shared.f32 $1, [$2 + {VECTOR_BYTES // 2}];"
    address = slot_address(ref, slot)
    return inline(
        lambda at: ptx(text, _place(at), results=[f32()] * 2), address, returns=[FLOAT_SCALAR] * 2
    )


def running_sum(g: Shares) -> tuple[Shares, jax.Array]:
    """The log2 of the decay up to and including each token, and of the whole chunk's."""
    if interpreted():
        vector = jnp.cumsum(jnp.maximum(g[0] * LOG2_E, -STEEPEST))
        return [vector], vector[-1]
    text = ".reg .pred p; .reg .f32 x;"
    for own, given in (("$0", "$3"), ("$1", "$4")):
        text += f"mul.f32 {own}, {given}, {LOG2_E}; max.NaN.f32 {own}, {own}, {-STEEPEST};"
        for bit in range(5):
            text += f"shfl.sync.up.b32 x|p, {own}, {1 << bit}, 0, -1; @p add.f32 {own}, {own}, x;"
    text += "shfl.sync.idx.b32 x, $0, 31, 31, -1; add.f32 $1, $1, x;"
    text += "shfl.sync.idx.b32 $2, $1, 31, 31, -1;"
    *sums, total = run_ptx(text, *g, returns=[FLOAT_SCALAR] * 3)
    return sums, total


def sum_of_squares(tile: Tile) -> Shares:
    """Of each row of a bfloat16 tile, to about 1 in 1000: runs of 8 are summed in bfloat16.

    Lanes start at different columns, so that their banks differ.
    """
    if interpreted():
        return [jnp.square(tile.view[...].astype(jnp.float32)).sum(1)]
    panels = tile.columns // SWIZZLE_COLUMNS
    body = ""
    for share in range(2):
        for panel in range(panels):
            offset = panel * tile.panel_bytes + share * WARP_THREADS * SWIZZLE_BYTES
            four = ", ".join(f"w{share}{panel}{n}" for n in range(4))
            body += f".reg .b32 {four}; ld.shared.v4.b32 {{{four}}}, [at + {offset}];"
    for share in range(2):
        body += "mov.b32 pair, 0;" + "".join(
            f"fma.rn.bf16x2 pair, w{share}{panel}{n}, w{share}{panel}{n}, pair;"
            for panel, n in itertools.product(range(panels), range(4))
        )
        body += f"""shl.b32 x, pair, 16; add.f32 ${share}, ${share}, x;
        and.b32 x, pair, 0xffff0000; add.f32 ${share}, ${share}, x;"""
    text = f""".reg .b32 x, pair, row, at, byte; .reg .pred more;
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 byte, 0;
    and.b32 x, $3, 7; mad.lo.s32 row, $3, 128, $2; mad.lo.s32 row, x, 16, row;
    NEXT: xor.b32 at, row, byte; {body}
    add.s32 byte, byte, 16; setp.lt.s32 more, byte, {SWIZZLE_BYTES}; @more bra.uni NEXT;"""
    return inline(
        lambda at: ptx(text, at, _token(0), results=[f32()] * 2),
        tile.address(),
        returns=[FLOAT_SCALAR] * 2,
    )


def store_vector(ref: Ref, slot: Index, values: Shares) -> None:
    """Into a slot, from which `smem.load_vector` gives each column its token's value."""
    if interpreted():
        ref[slot] = values[0]
        return
    text = f"st.shared.f32 [$0], $1; st.shared.f32 [$0 + {VECTOR_BYTES // 2}], $2;"
    inline(lambda at, *x: ptx(text, _place(at), *x), slot_address(ref, slot), *values)


def rsqrt(x: jax.Array) -> jax.Array:
    if interpreted():
        return jax.lax.rsqrt(x)
    return run_ptx("rsqrt.approx.ftz.f32 $0, $1;", x, returns=[x], pure=True)[0]
