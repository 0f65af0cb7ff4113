"""Handing out work at run time: thread blocks draw numbers from one counter in global memory."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa._gpu.barriers import Ring
from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import i32, inline, interpreted, ptx

_NUMBER = jax.ShapeDtypeStruct((), jnp.int32)
_FROM_FIRST_LANE = "shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff;"


def counter() -> Any:
    return jax.new_ref(jnp.zeros((1, 1), jnp.int32))


@dataclasses.dataclass(frozen=True)
class Tickets:
    """One warp draws a block's numbers, and its other warps read them.

    The interpreter has no atomics. It runs a single block, which draws every number in turn.
    """

    counter: Any
    ring: Ring  # of one stage, and the block's last

    def draw(self, use: jax.Array) -> jax.Array:
        if interpreted():
            return use
        text = f""".reg .pred p; .reg .b32 n; mov.b32 n, %laneid; setp.eq.b32 p, n, 0;
        @p atom.global.add.s32 n, [$1], 1; @p st.shared.b32 [$2], n; {_FROM_FIRST_LANE}"""

        def emit(ref: Any, zero: Any, address: Any) -> list[Any]:
            return ptx(text, row_pointer(ref, zero, zero), address, results=[i32()])

        with self.ring.storing(use):
            return inline(emit, 0, self.ring.word_after, refs=[self.counter], returns=[_NUMBER])[0]

    def read(self, use: jax.Array) -> jax.Array:
        if interpreted():
            return use
        text = f".reg .b32 n; ld.shared.b32 n, [$1]; {_FROM_FIRST_LANE}"
        self.ring.wait(use)
        (number,) = inline(
            lambda address: ptx(text, address, results=[i32()]),
            self.ring.word_after,
            returns=[_NUMBER],
        )
        self.ring.release(use)
        return number
