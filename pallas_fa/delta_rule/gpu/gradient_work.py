"""What a thread block of the gradient kernel works on."""

import dataclasses
from typing import NamedTuple

import jax

from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.delta_rule.problem import CHUNK, Spec

WIDTH = 2 * ROWS  # the most key or value channels


class Saved[T](NamedTuple):
    q: T
    k: T
    g: T
    beta: T
    dout: T
    dv: T
    updates: T  # β(v - Sᵀk), by chunk
    states: T  # before each chunk
    dstates: T  # after it
    chunks: (
        T  # int32 (chunk, 4): its batch, its first token, and its tokens without and with padding
    )


class Gradients[T](NamedTuple):
    q: T
    k: T
    g: T
    beta: T


class Stages[T](NamedTuple):
    qk: T
    values: T  # dout, dv and the updates
    states: T
    g: T


@dataclasses.dataclass(frozen=True)
class Item:
    """One chunk of one key head, and one of its value heads at a time."""

    spec: Spec
    saved: Saved[Ref]
    buffers: Stages[Ref]
    pipelines: Stages[Pipeline]
    count: jax.Array  # this thread block's earlier items
    chunk: jax.Array
    key_head: jax.Array
    place: tuple[jax.Array, ...]  # its row of `chunks`
    member: Index = 0

    @property
    def step(self) -> jax.Array:
        return self.count * self.spec.group + self.member

    @property
    def head(self) -> jax.Array:
        return self.key_head * self.spec.group + self.member

    @property
    def depth(self) -> int:
        return round_up(self.spec.dim_v, ROWS)

    def region(self, ref: Ref, of_keys: bool = False, padding: bool = False) -> Slice:
        batch, token, length, span = self.place
        head = self.key_head if of_keys else self.head
        return Slice(
            ref, self.spec.heads_first, batch, token, head, span if padding else length, CHUNK
        )

    def state(self, ref: Ref) -> Slice:
        return Slice(ref, True, self.chunk, 0, self.head, self.spec.dim_v, self.depth)

    def qk_tiles(self) -> list[Tile]:
        stage = self.pipelines.qk.stage(self.count)
        return [Tile(self.buffers.qk, 2 * stage + n, CHUNK, WIDTH) for n in range(2)]

    def value_tile(self, index: Index) -> Tile:
        return Tile(self.buffers.values, index, CHUNK, self.depth)

    def state_tiles(self) -> list[Tile]:
        return [Tile(self.buffers.states, n, self.depth, WIDTH) for n in range(2)]

    def g_tile(self) -> Tile:
        return Tile(self.buffers.g, 0, CHUNK, WIDTH)
