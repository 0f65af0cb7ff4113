"""Copies blocks of K and V from HBM, page by page, one block ahead of the computation.

The copy of a visit's first block starts during the visit before it. Blocks are walked from the
last to the first, so that a causal row meets its one masked block first.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Spec
from pallas_fa.attention.tpu.launch import Step
from pallas_fa.attention.tpu.mask import divide
from pallas_fa.attention.tpu.schedule import block_range
from pallas_fa.attention.tpu.tiling import Tiling

SLOTS = 2


class Buffers(NamedTuple):
    copies: tuple[Any, ...]  # of K and of V, in slots
    transposed: tuple[Any, ...] | None  # the current block head-major, if it did not arrive so
    arrivals: Any
    slot: Any  # where the block that was last asked for goes

    @classmethod
    def scratch(cls, tiling: Tiling, *sources: jax.Array) -> Buffers:
        def buffers(*shape: int) -> tuple[Any, ...]:
            return tuple(pltpu.VMEM((*shape, x.shape[-1]), x.dtype) for x in sources)

        rest = pltpu.SemaphoreType.DMA((SLOTS,)), pltpu.SMEM((1,), jnp.int32)
        if not tiling.token_major:
            return cls(buffers(SLOTS, tiling.heads, tiling.keys), None, *rest)
        arriving = buffers(SLOTS, tiling.keys, tiling.heads)
        return cls(arriving, buffers(tiling.heads, tiling.keys), *rest)


class _Wanted(NamedTuple):
    """The keys [first_key, stop_key) of a sequence, as far as they lie in one block."""

    sequence: Any
    group: Any
    first_key: Any
    stop_key: Any
    block: Any


@dataclasses.dataclass(frozen=True)
class Feed:
    spec: Spec
    tiling: Tiling
    step: Step
    sources: tuple[Any, Any]
    buffers: Buffers
    cleaned: tuple[bool, bool]  # whether K and V are zeroed outside the visit's keys

    def walk(self, action: Callable[[Any, Any, Any], None]) -> None:
        """Calls `action(block, k, v)` for each block of the visit, on buffers (heads, keys, D)."""
        step, keys = self.step, self.tiling.keys
        visit, after = step.visit, step.next_visit
        first, stop = block_range(visit, keys)
        own = _Wanted(visit.sequence, step.group, visit.first_key, visit.stop_key, None)
        stop_key = jnp.where(step.last, 0, after.stop_key)
        top = divide(jnp.maximum(stop_key - 1, 0), keys)
        following = _Wanted(after.sequence, step.next_group, after.first_key, stop_key, top)

        def turn(count: Any, slot: Any) -> Any:
            block = stop - count
            pairs = zip(own._replace(block=block - 1), following, strict=True)
            self._start(_Wanted(*(jnp.where(block > first, *pair) for pair in pairs)), 1 - slot)

            @pl.when(count > 0)
            def _() -> None:
                action(block, *self._receive(own._replace(block=block), slot))

            return 1 - slot

        # Turn 0 only asks for a block. It is needed where the visit before could not do that.
        start = jnp.where(step.first | (stop == first), 0, 1)
        slot = jnp.where(step.first, 0, self.buffers.slot[0])
        self.buffers.slot[0] = lax.fori_loop(start, stop - first + 1, turn, slot)

    def key_head(self, group: Any) -> Any:
        """The first key head of a group of heads."""
        tiling = self.tiling
        return divide(group, self.spec.group // tiling.packed) * tiling.heads

    @property
    def _piece(self) -> int:
        """Keys in one copy: it never crosses the edge of a page, of the array or of a block."""
        tiling = self.tiling
        return math.gcd(self.sources[0].shape[1 if tiling.token_major else 2], tiling.keys)

    def _for_pieces(self, wanted: _Wanted, action: Callable[[Any], None]) -> None:
        keys, piece = self.tiling.keys, self._piece
        first = jnp.maximum(wanted.first_key, wanted.block * keys)
        stop = jnp.minimum(wanted.stop_key, (wanted.block + 1) * keys)
        if piece == keys:
            pl.when(stop > first)(lambda: action(wanted.block))
        else:
            pl.loop(divide(first, piece), divide(stop + piece - 1, piece))(action)

    def _copies(self, slot: Any, outer: Any, head: Any, token: Any, row: Any) -> list[Any]:
        tiling, piece = self.tiling, self._piece

        def part(heads: Any, start: Any) -> tuple[Any, Any]:
            tokens = pl.ds(start if isinstance(start, int) else pl.multiple_of(start, piece), piece)
            return (tokens, heads) if tiling.token_major else (heads, tokens)

        heads: Any = slice(None)
        if tiling.heads < self.spec.heads_kv:
            head = head if isinstance(head, int) else pl.multiple_of(head, tiling.heads)
            heads = pl.ds(head, tiling.heads)
        return [
            pltpu.make_async_copy(
                source.at[outer, *part(heads, token)],
                buffer.at[slot, *part(slice(None), row)],
                self.buffers.arrivals.at[slot],
            )
            for source, buffer in zip(self.sources, self.buffers.copies, strict=True)
        ]

    def _start(self, wanted: _Wanted, slot: Any) -> None:
        spec, keys, piece = self.spec, self.tiling.keys, self._piece
        head = self.key_head(wanted.group)

        def start(number: Any) -> None:
            outer, token = 0 if spec.layout_kv == "TND" else wanted.sequence, number * piece
            if spec.page_size is not None and self.step.block_table is not None:
                entry = divide(number, spec.page_size // piece)
                row = outer * (spec.extent_kv // spec.page_size) + entry
                (page,) = self.step.block_table.read(row, [0])
                outer = jnp.clip(page, 0, self.sources[0].shape[0] - 1)
                token = 0 if piece == spec.page_size else token - entry * spec.page_size
            row = 0 if piece == keys else number * piece - wanted.block * keys
            for copy in self._copies(slot, outer, head, token, row):
                copy.start()

        self._for_pieces(wanted, start)

    def _receive(self, wanted: _Wanted, slot: Any) -> list[Any]:
        def wait(_: Any) -> None:
            for copy in self._copies(slot, 0, 0, 0, 0):  # a wait needs only the size
                copy.wait()

        self._for_pieces(wanted, wait)
        blocks = [buffer.at[slot] for buffer in self.buffers.copies]
        if self.buffers.transposed is not None:
            for target, buffer in zip(self.buffers.transposed, self.buffers.copies, strict=True):
                # Only the transpose of a bare load becomes strided loads, three times as fast.
                target[...] = jnp.swapaxes(buffer[pl.ds(slot, 1)], 1, 2)[0]
            blocks = list(self.buffers.transposed)
        keys = self.tiling.keys
        first, stop = (key - wanted.block * keys for key in (wanted.first_key, wanted.stop_key))

        @pl.when((first > 0) | (stop < keys))
        def _() -> None:
            for block, cleaned in zip(blocks, self.cleaned, strict=True):
                if cleaned:
                    block[...] = _zero_outside(block[...], first, stop)

        return blocks


def _zero_outside(block: jax.Array, first: Any, stop: Any) -> jax.Array:
    """A weight of 0 does not cancel a NaN, so keys outside [first, stop) are cleared."""
    words = pltpu.bitcast(block, jnp.int32)  # each holds an even key and the next
    even = 2 * lax.broadcasted_iota(jnp.int32, words.shape[1:], 0)
    low, high = (
        jnp.where((key >= first) & (key < stop), half, 0)
        for key, half in ((even, 0xFFFF), (even + 1, -(1 << 16)))
    )
    return pltpu.bitcast(words & (low | high), block.dtype)
