"""What a thread block of the scan works on, and the shared memory that its roles meet in."""

import dataclasses
import enum
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu import smem
from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide, round_up
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.delta_rule.gpu import inverse
from pallas_fa.delta_rule.gpu.matrices import panel
from pallas_fa.delta_rule.problem import CHUNK, Sequence, Spec

# "forward" gives the outputs. For gradients, "replay" gives each token's update β(v - Sᵀk) and
# each chunk's first state, and "reverse" the gradients of v and of each chunk's last state.
type Mode = Literal["forward", "replay", "reverse"]


class Buffers[T](NamedTuple):
    keys: T  # k above q. With a decay a channel, k again below them, as it writes the state.
    # Three squares a stage. The sum of the first two is the solution, (I + βL)⁻¹β, which turns
    # v - Sᵀk for the chunk's first S into the updates. The third is the scores, transposed.
    solved: T
    vectors: T  # some slots for each stage of the keys
    v: T  # dout, in reverse. The results take its place.
    system: T | None  # -βL, while the solver inverts it
    log_decay: T | None = None  # see `Stage`


class Pipelines[T](NamedTuple):
    keys: T
    decays: T  # this and the next are never released: they are free when the keys are
    norms: T  # of q
    solved: T
    v: T
    out: T  # never released: it is free when v is loaded


class Vector(enum.IntEnum):
    """A stage's slots."""

    QUERY = 0  # what a token's q is multiplied by where it meets the state
    READ = 1  # the same for its k, where it reads the state
    WRITE = 2  # and where it writes
    DECAY = 3  # the state's, over the whole chunk. With a decay a channel, also the next slot.
    LOG_DECAY = 4  # in base 2. From here on, the scanners do not read them
    BETA = 5
    Q_NORM = 6
    READER = 7  # what a token's row of the system is multiplied by
    G = 8  # as it was given; then the last LOG_DECAY
    WRITER = 8  # and then what its column is multiplied by
    SUMS = 9  # of g over each warp's tokens, for each channel: eight slots


def padded_width(spec: Spec) -> int:
    """The key channels, with the zeros that fill their last panel."""
    return round_up(spec.dim_k, ROWS)


@dataclasses.dataclass(frozen=True)
class _Overlay(Tile):
    """On the device: a tile of another dtype than its 16-bit buffer's."""

    kind: Any = None
    first_panel: int = 0

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.kind)

    def address(self, unit: int = 1) -> jax.Array:
        column = self.first_panel * ROWS + self.column * self.dtype.itemsize // 2
        return Tile(self.ref, self.stage, self.rows, ROWS, self.row, column).address(unit)


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where a chunk with a decay a channel is prepared.

    `solved` has a fourth square here, and on the device it first holds all that is temporary.
    """

    spec: Spec
    buffers: Buffers[Ref]
    index: Index
    SLOTS = Vector.SUMS + 8

    @classmethod
    def buffers_for(
        cls, spec: Spec, stages: int, dtype: jnp.dtype, interpret: bool
    ) -> Buffers[Any]:
        return Buffers(
            smem.tile_buffer(stages, 3 * CHUNK, spec.dim_k, dtype),
            smem.tile_buffer(stages, CHUNK, 4 * CHUNK, dtype),
            smem.vector_buffer(stages * cls.SLOTS),
            None,
            smem.tile_buffer(stages, CHUNK, 2 * CHUNK, inverse.DTYPE) if interpret else None,
            smem.tile_buffer(stages, CHUNK, spec.dim_k, jnp.float32) if interpret else None,
        )

    @property
    def width(self) -> int:
        return padded_width(self.spec)

    @property
    def keys(self) -> list[Tile]:
        return [Tile(self.buffers.keys, self.index, CHUNK, self.width, n * CHUNK) for n in range(3)]

    def squares(self, first: int, count: int = 1) -> Tile:
        return Tile(self.buffers.solved, self.index, CHUNK, count * CHUNK, column=first * CHUNK)

    def slot(self, vector: int) -> tuple[Ref, Index]:
        return self.buffers.vectors, self.index * self.SLOTS + int(vector)

    def _temporary(self, ref: Ref | None, columns: int, dtype: Any, first_panel: int) -> Tile:
        if ref is not None:
            return Tile(ref, self.index, CHUNK, columns)
        place = self.buffers.solved, self.index, CHUNK, columns
        return _Overlay(*place, kind=dtype, first_panel=first_panel)

    @property
    def system(self) -> Tile:
        """Two squares, in place of the scores and the fourth."""
        return self._temporary(self.buffers.system, 2 * CHUNK, inverse.DTYPE, 2)

    @property
    def log_decay(self) -> Tile:
        return self._temporary(self.buffers.log_decay, self.width, jnp.float32, 0)


@dataclasses.dataclass(frozen=True)
class Work:
    """Some value channels of one head of one sequence. Steps count its chunks in running order."""

    spec: Spec
    mode: Mode
    buffers: Buffers[Ref]
    pipelines: Pipelines[Pipeline]
    sequence: Sequence
    first_chunk: jax.Array  # among all sequences'
    head: jax.Array
    column: jax.Array  # its first value channel
    rank: jax.Array | None  # in a cluster of two thread blocks, which share the solving
    prepares: bool  # whether the scanners prepare the chunks, in turn

    @property
    def steps(self) -> jax.Array:
        return divide(self.sequence.length + CHUNK - 1, CHUNK)[0]

    @property
    def turns(self) -> tuple[jax.Array, int, jax.Array]:
        """The steps that this thread block solves: the first, their stride and their number."""
        first, stride = (jnp.int32(0), 1) if self.rank is None else (self.rank, 2)
        return first, stride, divide(self.steps + stride - 1 - first, stride)[0]

    @property
    def one_term(self) -> bool:
        """Whether the solution's second term is left out, but for chunks whose DECAY is negated.

        Only there is its diagonal 1, so that with unlike keys one term loses next to nothing.
        """
        return self.mode == "forward" and not self.spec.per_channel

    @property
    def with_queries(self) -> bool:
        return self.mode != "replay"

    def _own_chunk(self, step: Index) -> Index:
        return self.steps - 1 - step if self.mode == "reverse" else step

    def chunk(self, step: Index) -> jax.Array:
        return self.first_chunk + self._own_chunk(step)

    def region(self, ref: Ref, step: Index, of_keys: bool = False) -> Slice:
        """A step's tokens."""
        sequence, token = self.sequence, self._own_chunk(step) * CHUNK
        head = divide(self.head, self.spec.group)[0] if of_keys else self.head
        count = sequence.length - token
        place = sequence.batch, sequence.start + token, head
        return Slice(ref, self.spec.heads_first, *place, count, CHUNK)

    def keys(self, step: jax.Array) -> tuple[Tile, Tile, Tile]:
        """k as it reads the state, q, and k as it writes the state."""
        stage, width = self.pipelines.keys.stage(step), padded_width(self.spec)
        k, q, written = (Tile(self.buffers.keys, stage, CHUNK, width, n * CHUNK) for n in range(3))
        return k, q, written if self.spec.per_channel else k

    def solved(self, step: jax.Array) -> list[Tile]:
        whole = Tile(self.buffers.solved, self.pipelines.solved.stage(step), CHUNK, 3 * CHUNK)
        return [panel(whole, n) for n in ((0, 2, 1) if self.one_term else range(3))]

    def slot(self, vector: int, step: jax.Array) -> tuple[Ref, jax.Array]:
        ref, pipeline = self.buffers.vectors, self.pipelines.keys
        return ref, pipeline.stage(step) * (ref.shape[0] // pipeline.stages) + int(vector)
