"""Dynamic tile scheduling: thread blocks take their next tile from an atomic counter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import INT32_SCALAR, interpreted, run_ptx
from pallas_fa._gpu.types import Index, Ref

_FROM_FIRST_LANE = "shfl.sync.idx.b32 $0, n, 0, 31, 0xffffffff;"


def new_counter() -> Ref:
    return jax.new_ref(jnp.zeros((1, 1), jnp.int32))


def take(counter: Ref, wanted: Index = 1) -> jax.Array:
    """The counter's next number, for a whole warp. Unless it is `wanted`, any number."""
    text = f""".reg .pred p; .reg .b32 n; mov.b32 n, %laneid; setp.eq.b32 p, n, 0;
    setp.gt.and.s32 p, $2, 0, p; @p atom.global.add.s32 n, [$1], 1; {_FROM_FIRST_LANE}"""
    return run_ptx(text, pointer(counter, 0), wanted, returns=[INT32_SCALAR], write=True)[0]


def write_words(address: jax.Array, *words: jax.Array) -> None:
    """Puts int32 scalars in SMEM."""
    text = "".join(f"st.shared.b32 [$0 + {4 * n}], ${1 + n};" for n in range(len(words)))
    run_ptx(text, address, *words)


def read_words(address: jax.Array, count: int) -> list[jax.Array]:
    """Through a shuffle, from which ptxas knows that the warp's lanes agree on them."""
    text = ".reg .b32 n; ld.shared.b32 n, [$1 + {}];" + _FROM_FIRST_LANE
    return [run_ptx(text.format(4 * n), address, returns=[INT32_SCALAR])[0] for n in range(count)]


def send(pipeline: Pipeline, count: jax.Array, value: jax.Array, stand_in: Ref) -> None:
    """An int32, through a pipeline's `spare_word`, or in the interpreter a vector's first."""
    pipeline.acquire(count)
    if interpreted():
        stand_in[0] = value
    else:
        write_words(pipeline.spare_word, value)
    pipeline.publish(count)


def receive(pipeline: Pipeline, count: jax.Array, stand_in: Any = None) -> jax.Array:
    pipeline.wait(count)
    value = stand_in[0] if interpreted() else read_words(pipeline.spare_word, 1)[0]
    pipeline.release(count)
    return value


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
        with self.pipeline.producer_store(count):
            number = take(self.counter)
            write_words(self.pipeline.spare_word, number)
        return number

    def read(self, count: jax.Array) -> jax.Array:
        return count if interpreted() else receive(self.pipeline, count)
