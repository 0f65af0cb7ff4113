"""Slots of 64 floats in shared memory, in the order from which `smem.load_vector` fills columns."""

import jax
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu.barriers import ONE_LANE, Barrier
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import (
    FLOAT_PER_ROW,
    FLOAT_SCALAR,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
    run_ptx,
    shared_address,
)
from pallas_fa._gpu.registers import row_index
from pallas_fa._gpu.smem import VECTOR_BYTES, slot_address
from pallas_fa._gpu.types import Index, Ref, Registers, Value

# The byte at which value $1 lies.
_PLACE = """.reg .b32 t; and.b32 $0, $1, 0xf1; and.b32 t, $1, 6; mad.lo.s32 $0, t, 2, $0;
bfe.u32 t, $1, 3, 1; mad.lo.s32 $0, t, 2, $0; shl.b32 $0, $0, 2;"""


def place(slot: Value, index: Value) -> Value:
    return arith.addi(slot, ptx(_PLACE, index, results=[i32()], pure=True)[0])


def load_word(at: Value, offset: int = 0) -> Value:
    return ptx(f"ld.shared.f32 $0, [$1 + {offset}];", at, results=[f32()])[0]


def store(ref: Ref, slot: Index, values: jax.Array) -> None:
    """A value for each row."""
    if interpreted():
        ref[slot] = values
        return

    def emit(start: Value, rows: Registers, pair: Registers) -> None:
        ptx("st.shared.f32 [$0], $1; st.shared.f32 [$0 + 8], $2;", place(start, rows[0]), *pair)

    inline(emit, slot_address(ref, slot), row_index(), values)


def by_row(ref: Ref, slot: Index) -> jax.Array:
    """The inverse of `store`."""
    if interpreted():
        return ref[slot]

    def emit(start: Value, rows: Registers) -> list[Registers]:
        return [[load_word(place(start, rows[0]), offset) for offset in (0, 8)]]

    return inline(emit, slot_address(ref, slot), row_index(), returns=[FLOAT_PER_ROW])[0]


def first(ref: Ref, slot: Index) -> jax.Array:
    """A slot's first value, as a scalar."""
    if interpreted():
        return ref[slot, 0]
    return run_ptx("ld.shared.f32 $0, [$1];", slot_address(ref, slot), returns=[FLOAT_SCALAR])[0]


def start_load(
    source: Ref, chunk: Index, head: Index, ref: Ref, slot: Index, barrier: Barrier
) -> None:
    """Copies the slots `source[chunk, head]` from global memory, as TMA does. For one warp."""
    _, heads, count, _ = source.shape
    if interpreted():
        ref[pl.ds(slot, count)] = source[chunk, head]
        return
    text = f"""{ONE_LANE} @lane cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [$1], [$0], {count * VECTOR_BYTES}, [$2];"""
    run_ptx(text, pointer(source, (chunk * heads + head) * count), slot_address(ref, slot), barrier)


def start_store(target: Ref, chunk: Index, head: Index, ref: Ref) -> None:
    """The other way, from the first slots."""
    _, heads, count, _ = target.shape
    if interpreted():
        target[chunk, head] = ref[:count]
        return
    text = f"""{ONE_LANE} @lane cp.async.bulk.global.shared::cta.bulk_group
    [$0], [$1], {count * VECTOR_BYTES}; cp.async.bulk.commit_group;"""
    run_ptx(text, pointer(target, (chunk * heads + head) * count), shared_address(ref), write=True)
