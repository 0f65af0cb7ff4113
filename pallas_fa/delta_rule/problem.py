"""One call of the delta rule, as the backends see it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._math import cdiv

CHUNK = 64  # tokens that are solved together
NORM_EPSILON = 1e-6
# A backward pass replays one segment of the sequences at a time. One that keeps a GPU busy has at
# least so many chunks of each sequence, and so many over all sequences and heads.
_SEGMENT_CHUNKS = 32, 2048


class Tokens[T](NamedTuple):
    """(batch, token, head, channel), or heads before tokens. A ragged batch is a batch of one."""

    q: T
    k: T
    v: T
    g: T  # with one channel, or as many as k
    beta: T  # with one channel

    def without_v(self) -> Any:
        return Tokens(self.q, self.k, None, self.g, self.beta)


class Sequence(NamedTuple):
    """Where a sequence lies: scalars for one, or vectors for all."""

    batch: Any
    start: Any
    length: Any
    span: Any  # its tokens and the padding after them, whose results are zero
    slot: Any  # of its state, or -1 if it has none in the pool


class Lengths[T](NamedTuple):
    """The caller's int32 arrays, or Refs to them. None where not given."""

    cu_seqlens: T | None = None
    seqused: T | None = None
    slots: T | None = None
    offset: T | None = None  # (1,): for a `Segment`, how many tokens of each sequence precede it


class Chunks(NamedTuple):
    """For each chunk that a call may have. A sequence's are adjacent, and some may be empty."""

    owner: jax.Array  # its sequence
    batch: jax.Array
    token: jax.Array
    length: jax.Array  # its sequence's tokens from there on, which may be negative
    span: jax.Array  # the same with the padding


@dataclasses.dataclass(frozen=True)
class Spec:
    sequences: int
    extent: int  # of the token axis
    heads_k: int
    heads_v: int
    dim_k: int
    dim_v: int
    per_channel: bool  # whether g has a decay for each key channel, as in KDA
    heads_first: bool
    scale: float
    normalize_qk: bool
    return_state: bool
    ragged: bool = False
    pool: int | None = None  # how many states the pool holds
    segment: int | None = None  # tokens between the checkpoints that a forward pass returns

    @property
    def group(self) -> int:
        return self.heads_v // self.heads_k

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences, self.heads_v, self.dim_k, self.dim_v

    @property
    def checkpoints_shape(self) -> tuple[int, ...]:
        """The states before each sequence's later segments."""
        assert self.segment
        rows = 1 if self.ragged else self.sequences
        return rows, cdiv(self.extent, self.segment) - 1, *self.state_shape[1:]

    def checkpoint(self, sequence: Sequence, offset: jax.Array) -> jax.Array:
        """Of the state after so many tokens, counted over the checkpoints' first two axes."""
        assert self.segment
        within = lax.div(sequence.start + offset, jnp.int32(self.segment)) - 1
        return sequence.batch * self.checkpoints_shape[1] + within

    def choose_segment(self) -> int | None:
        """None if the sequences are too short for two."""
        chunks = cdiv(self.extent // self.sequences if self.ragged else self.extent, CHUNK)
        least = max(_SEGMENT_CHUNKS[0], _SEGMENT_CHUNKS[1] // (self.sequences * self.heads_v))
        return None if chunks < 2 * least else CHUNK * cdiv(chunks, chunks // least)

    def sequence(self, lengths: Lengths[Any], index: jax.Array) -> Sequence:
        """Traced lengths cannot be checked, so they are clamped to what exists."""
        batch, start, slot = index, 0 * index, index
        length = span = start + self.extent
        if lengths.cu_seqlens is not None:
            start, stop = (jnp.clip(lengths.cu_seqlens[index + n], 0, self.extent) for n in (0, 1))
            batch, length = 0 * index, jnp.maximum(stop - start, 0)
            span = jnp.where(index == self.sequences - 1, self.extent - start, length)
        if lengths.seqused is not None:
            length = jnp.clip(lengths.seqused[index], 0, length)
        if lengths.slots is not None:
            slot = lengths.slots[index]
            exists = (slot >= 0) & (slot < self.pool)
            slot, length = jnp.where(exists, slot, -1), jnp.where(exists, length, 0)
        return Sequence(batch, start, length, span, slot)

    def num_chunks(self, size: int = CHUNK) -> int:
        if self.ragged:
            return self.extent // size + self.sequences
        return self.sequences * cdiv(self.extent, size)

    def first_chunk(self, index: jax.Array, start: jax.Array, size: int = CHUNK) -> jax.Array:
        """Of the sequence with this index and first token."""
        return lax.div(start, size) + index if self.ragged else index * cdiv(self.extent, size)

    def chunks(self, lengths: Lengths[jax.Array], size: int = CHUNK) -> Chunks:
        index, chunk = jnp.arange(self.sequences), jnp.arange(self.num_chunks(size))
        sequences = self.sequence(lengths, index)
        first = self.first_chunk(index, sequences.start, size)
        owner = jnp.maximum((first <= chunk[:, None]).sum(1) - 1, 0)
        batch, start, length, span, _ = (x[owner] for x in sequences)
        token = jnp.maximum(chunk - first[owner], 0) * size
        return Chunks(owner, batch, start + token, length - token, span - token)


@dataclasses.dataclass(frozen=True)
class Segment(Spec):
    """Just `segment` tokens of each sequence, from `Lengths.offset` on."""

    def sequence(self, lengths: Lengths[Any], index: jax.Array) -> Sequence:
        assert lengths.offset is not None
        whole, offset = super().sequence(lengths, index), lengths.offset[0]
        length, span = (jnp.clip(x - offset, 0, self.segment) for x in (whole.length, whole.span))
        start = whole.start + jnp.minimum(offset, whole.span)
        return whole._replace(start=start, length=length, span=span)

    def num_chunks(self, size: int = CHUNK) -> int:
        assert self.segment
        return self.sequences * self.segment // size

    def first_chunk(self, index: jax.Array, start: jax.Array, size: int = CHUNK) -> jax.Array:
        return index * (self.num_chunks(size) // self.sequences)
