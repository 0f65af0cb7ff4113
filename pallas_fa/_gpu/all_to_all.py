"""Trading registers among a cluster's thread blocks, on the device only."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu.launch import (
    ROWS,
    WARPGROUP_THREADS,
    f32,
    inline,
    ptx,
    run_ptx,
    shared_address,
    thread_index,
)
from pallas_fa._gpu.types import Index, Ref, Registers, Value

_FOUR_BYTES = 16 * WARPGROUP_THREADS  # four registers of each thread


def sync() -> None:
    """Every thread of the cluster calls it."""
    run_ptx("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")


def _own(buffer: Ref, warpgroup: Index, columns: int) -> jax.Array:
    return shared_address(buffer) + warpgroup * (columns // 8 * _FOUR_BYTES) + 16 * thread_index()


def send(parts: list[jax.Array], buffer: Ref, warpgroup: Index) -> None:
    """An equal share of the columns of `parts` to each rank. A `sync` must follow."""
    columns = sum(part.shape[1] for part in parts)
    fours = columns // 8 // lax.axis_size("rank")
    store = """.reg .b32 at; mapa.shared::cluster.u32 at, $0, {};
    st.shared::cluster.v4.f32 [at + {}], {{$1, $2, $3, $4}};"""

    def emit(to: Value, *matrices: Registers) -> None:
        for n, four in enumerate(itertools.batched(itertools.chain(*matrices), 4)):
            ptx(store.format(n // fours, n % fours * _FOUR_BYTES), to, *four)

    place = lax.axis_index("rank") * (fours * _FOUR_BYTES)
    inline(emit, _own(buffer, warpgroup, columns) + place, *parts)


def receive(buffer: Ref, warpgroup: Index, columns: int) -> list[jax.Array]:
    """This rank's share of the `columns` that the same warpgroup of each rank has sent."""
    ranks, load = lax.axis_size("rank"), "ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4 + {}];"

    def emit(at: Value) -> list[Registers]:
        offsets = range(0, columns // 8 * _FOUR_BYTES, _FOUR_BYTES)
        words = [x for n in offsets for x in ptx(load.format(n), at, results=[f32()] * 4)]
        return list(map(list, itertools.batched(words, len(words) // ranks)))

    share = jax.ShapeDtypeStruct((ROWS, columns // ranks), jnp.float32)
    return inline(emit, _own(buffer, warpgroup, columns), returns=[share] * ranks)
