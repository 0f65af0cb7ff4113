"""The producer: double-buffered DMA of K and V from HBM, page by page, one block ahead.

The copy of an item's first block starts during the item before it. Blocks go from the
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
from pallas_fa.attention.tpu.types import Heads, Index, Ref, aligned, vmem

NUM_STAGES = 2


class Buffers(NamedTuple):
    copies: tuple[Ref, ...]  # of K and of V: (stages, heads, keys, D), or token-major
    transposed: tuple[Ref, ...] | None  # the current block head-major, if it did not arrive so
    semaphores: Any  # one a stage
    stage: Any  # in SMEM: the stage of the latest DMA

    @classmethod
    def scratch(cls, tiling: Tiling, *sources: jax.Array) -> Buffers:
        def buffers(*shape: int) -> tuple[Ref, ...]:
            return tuple(vmem(x.dtype, *shape, x.shape[-1]) for x in sources)

        rest = pltpu.SemaphoreType.DMA((NUM_STAGES,)), pltpu.SMEM((1,), jnp.int32)
        if not tiling.token_major:
            return cls(buffers(NUM_STAGES, tiling.heads, tiling.keys), None, *rest)
        arriving = buffers(NUM_STAGES, tiling.keys, tiling.heads)
        return cls(arriving, buffers(tiling.heads, tiling.keys), *rest)


class _KeyRange(NamedTuple):
    """The keys [first_key, stop_key) of a sequence, as far as they lie in one block."""

    sequence: Index
    group: Index
    first_key: Index
    stop_key: Index
    block: Index


@dataclasses.dataclass(frozen=True)
class Producer:
    spec: Spec
    tiling: Tiling
    step: Step
    sources: tuple[Ref, Ref]
    buffers: Buffers
    zeroed: tuple[bool, bool]  # whether K and V are zeroed outside the item's keys

    def mainloop(self, action: Callable[[Index, Ref, Ref], None]) -> None:
        """Calls `action(block, k, v)` for each block of the item, on buffers (heads, keys, D)."""
        step, keys = self.step, self.tiling.keys
        item, after = step.item, step.next_item
        first, stop = block_range(item, keys)
        own = _KeyRange(item.sequence, step.group, item.first_key, item.stop_key, 0)
        stop_key = jnp.where(step.last, 0, after.stop_key)
        top = divide(jnp.maximum(stop_key - 1, 0), keys)
        upcoming = _KeyRange(after.sequence, step.next_group, after.first_key, stop_key, top)

        def iteration(count: Index, stage: Index) -> Index:
            block = stop - count
            pairs = zip(own._replace(block=block - 1), upcoming, strict=True)
            self._start(_KeyRange(*(jnp.where(block > first, *pair) for pair in pairs)), 1 - stage)

            @pl.when(count > 0)
            def _() -> None:
                action(block, *self._receive(own._replace(block=block), stage))

            return 1 - stage

        # Iteration 0 only starts the first DMA. It is skipped if the item before started it.
        start = jnp.where(step.first | (stop == first), 0, 1)
        stage = jnp.where(step.first, 0, self.buffers.stage[0])
        self.buffers.stage[0] = lax.fori_loop(start, stop - first + 1, iteration, stage)

    def kv_head(self, group: Index) -> Index:
        """The first KV head of a group of heads."""
        tiling = self.tiling
        return divide(group, self.spec.group // tiling.packed) * tiling.heads

    @property
    def _dma_keys(self) -> int:
        """Keys in one DMA: it never crosses the edge of a page, of the array or of a block."""
        tiling = self.tiling
        return math.gcd(self.sources[0].shape[1 if tiling.token_major else 2], tiling.keys)

    def _for_dmas(self, span: _KeyRange, action: Callable[[Index], None]) -> None:
        keys, size = self.tiling.keys, self._dma_keys
        first = jnp.maximum(span.first_key, span.block * keys)
        stop = jnp.minimum(span.stop_key, (span.block + 1) * keys)
        if size == keys:
            pl.when(stop > first)(lambda: action(span.block))
        else:
            pl.loop(divide(first, size), divide(stop + size - 1, size))(action)

    def _copies(
        self, stage: Index, outer: Index, head: Index, token: Index, row: Index
    ) -> list[Any]:
        tiling, size = self.tiling, self._dma_keys

        def part(heads: Heads | pl.Slice, start: Index) -> tuple[Heads | pl.Slice, ...]:
            tokens = pl.ds(aligned(start, size), size)
            return (tokens, heads) if tiling.token_major else (heads, tokens)

        heads: Heads | pl.Slice = slice(None)
        if tiling.heads < self.spec.heads_kv:
            heads = pl.ds(aligned(head, tiling.heads), tiling.heads)
        return [
            pltpu.make_async_copy(
                source.at[outer, *part(heads, token)],
                buffer.at[stage, *part(slice(None), row)],
                self.buffers.semaphores.at[stage],
            )
            for source, buffer in zip(self.sources, self.buffers.copies, strict=True)
        ]

    def _start(self, span: _KeyRange, stage: Index) -> None:
        spec, keys, size = self.spec, self.tiling.keys, self._dma_keys
        head = self.kv_head(span.group)

        def start(number: Index) -> None:
            outer, token = 0 if spec.layout_kv == "TND" else span.sequence, number * size
            if spec.page_size is not None and self.step.block_table is not None:
                entry = divide(number, spec.page_size // size)
                row = outer * (spec.extent_kv // spec.page_size) + entry
                (page,) = self.step.block_table.read(row, [0])
                outer = jnp.clip(page, 0, self.sources[0].shape[0] - 1)
                token = 0 if size == spec.page_size else token - entry * spec.page_size
            row = 0 if size == keys else number * size - span.block * keys
            for copy in self._copies(stage, outer, head, token, row):
                copy.start()

        self._for_dmas(span, start)

    def _receive(self, span: _KeyRange, stage: Index) -> list[Ref]:
        def wait(_: Index) -> None:
            for copy in self._copies(stage, 0, 0, 0, 0):  # a wait needs only the size
                copy.wait()

        self._for_dmas(span, wait)
        blocks = [buffer.at[stage] for buffer in self.buffers.copies]
        if self.buffers.transposed is not None:
            for target, buffer in zip(self.buffers.transposed, self.buffers.copies, strict=True):
                # Only the transpose of a bare load becomes strided loads, three times as fast.
                target[...] = jnp.swapaxes(buffer[pl.ds(stage, 1)], 1, 2)[0]
            blocks = list(self.buffers.transposed)
        keys = self.tiling.keys
        first, stop = (key - span.block * keys for key in (span.first_key, span.stop_key))

        @pl.when((first > 0) | (stop < keys))
        def _() -> None:
            for block, zeroed in zip(blocks, self.zeroed, strict=True):
                if zeroed:
                    block[...] = _zero_outside(block[...], first, stop)

        return blocks


def _zero_outside(block: jax.Array, first: Index, stop: Index) -> jax.Array:
    """A prob of 0 does not cancel a NaN, so keys outside [first, stop) are cleared."""
    words = pltpu.bitcast(block, jnp.int32)  # each holds an even key and the next
    even = 2 * lax.broadcasted_iota(jnp.int32, words.shape[1:], 0)
    low, high = (
        jnp.where((key >= first) & (key < stop), half, 0)
        for key, half in ((even, 0xFFFF), (even + 1, -(1 << 16)))
    )
    return pltpu.bitcast(words & (low | high), block.dtype)
