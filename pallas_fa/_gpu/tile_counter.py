"""Dynamic tile scheduling: thread blocks take their next tile from an atomic counter."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import INT32_SCALAR, i32, inline, interpreted, ptx
from pallas_fa._gpu.types import Ref, Registers, Value

_FROM_FIRST_LANE = "shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff;"


def new_counter() -> Ref:
    return jax.new_ref(jnp.zeros((1, 1), jnp.int32))


@dataclasses.dataclass(frozen=True)
class TileCounter:
    """One warp fetches a block's next tile number, and its other warps read it from SMEM.

    The interpreter has no atomics. It runs a single block, which takes every tile in turn.
    """

    counter: Ref
    pipeline: Pipeline  # of one stage, and the block's last

    def fetch(self, count: jax.Array) -> jax.Array:
        if interpreted():
            return count
        text = f""".reg .pred p; .reg .b32 n; mov.b32 n, %laneid; setp.eq.b32 p, n, 0;
        @p atom.global.add.s32 n, [$1], 1; @p st.shared.b32 [$2], n; {_FROM_FIRST_LANE}"""

        def emit(ref: Value, zero: Value, address: Value) -> Registers:
            return ptx(text, row_pointer(ref, zero, zero), address, results=[i32()])

        with self.pipeline.producer_store(count):
            word = self.pipeline.spare_word
            return inline(emit, 0, word, refs=[self.counter], write=True, returns=[INT32_SCALAR])[0]

    def read(self, count: jax.Array) -> jax.Array:
        if interpreted():
            return count
        text = f".reg .b32 n; ld.shared.b32 n, [$1]; {_FROM_FIRST_LANE}"
        self.pipeline.wait(count)
        (number,) = inline(
            lambda address: ptx(text, address, results=[i32()]),
            self.pipeline.spare_word,
            returns=[INT32_SCALAR],
        )
        self.pipeline.release(count)
        return number
