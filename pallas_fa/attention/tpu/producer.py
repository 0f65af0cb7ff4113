"""The producer: double-buffered DMA of K and V from HBM, page by page, one block ahead.

The copy of a work tile's first block starts during the work tile before it. Blocks go from the
last to the first, so that a causal row meets its one masked block first.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import Spec
from pallas_fa.attention.tpu import token_major
from pallas_fa.attention.tpu.launch import Step
from pallas_fa.attention.tpu.mask import divide
from pallas_fa.attention.tpu.schedule import block_range
from pallas_fa.attention.tpu.tiling import Tiling
from pallas_fa.attention.tpu.types import Heads, Index, Ref, aligned, vmem

NUM_STAGES = 2


class Buffers(NamedTuple):
    copies: tuple[Ref, ...]  # of K and of V: (stages, heads, keys, D), or token-major
    # The current block head-major and in 16 bits. None for an array that arrives so.
    converted: tuple[Ref | None, ...]
    semaphores: Any  # one a stage
    stage: Any  # in SMEM: the stage of the latest DMA
    streams: dict[str, Ref]  # (stages, heads or 1, rows or 1, keys)

    @classmethod
    def scratch(
        cls, tiling: Tiling, sources: tuple[jax.Array, ...], streams: dict[str, jax.Array]
    ) -> Buffers:
        def converted(x: jax.Array) -> Ref | None:
            dtype = jnp.bfloat16 if x.dtype.itemsize == 1 else x.dtype
            needed = tiling.token_major or dtype != x.dtype
            return vmem(dtype, tiling.heads, tiling.block_n, x.shape[-1]) if needed else None

        def stream(x: jax.Array) -> Ref:
            heads, rows = map(min, x.shape[1:3], (tiling.heads, tiling.block_m))
            return vmem(x.dtype, NUM_STAGES, heads, rows, tiling.block_n)

        shape = (tiling.heads, tiling.block_n)[:: -1 if tiling.token_major else 1]
        return cls(
            tuple(vmem(x.dtype, NUM_STAGES, *shape, x.shape[-1]) for x in sources),
            tuple(map(converted, sources)),
            pltpu.SemaphoreType.DMA((NUM_STAGES,)),
            pltpu.SMEM((1,), jnp.int32),
            {name: stream(x) for name, x in streams.items()},
        )


class KeyRange(NamedTuple):
    """The keys [first_key, stop_key) of a sequence, as far as they lie in one block."""

    sequence: Index
    group: Index
    first_key: Index
    stop_key: Index
    block: Index
    tile: Index


@dataclasses.dataclass(frozen=True)
class Producer:
    spec: Spec
    tiling: Tiling
    step: Step
    sources: tuple[Ref, Ref]  # K and V; in latent attention, kv and k_rope
    streams: dict[str, Ref]
    buffers: Buffers
    zeroed: tuple[bool, bool]  # whether K and V are zeroed outside the work tile's keys

    def mainloop(self, action: Callable[[Index, Ref, Ref, dict[str, Ref]], None]) -> None:
        """Calls `action(block, k, v, streams)` for each block. k and v are (heads, keys, D)."""
        step, keys = self.step, self.tiling.block_n
        work, after = step.work, step.next_item
        first, stop = block_range(work, keys)
        current = KeyRange(work.sequence, step.group, work.first_key, work.stop_key, 0, work.tile)
        stop_key = jnp.where(step.last, 0, after.stop_key)
        top = divide(jnp.maximum(stop_key - 1, 0), keys)
        upcoming = KeyRange(
            after.sequence, step.next_group, after.first_key, stop_key, top, after.tile
        )

        def iteration(count: Index, stage: Index) -> Index:
            block = stop - count
            pairs = zip(current._replace(block=block - 1), upcoming, strict=True)
            self._start(KeyRange(*(jnp.where(block > first, *pair) for pair in pairs)), 1 - stage)

            @pl.when(count > 0)
            def _() -> None:
                k, v = self._receive(current._replace(block=block), stage)
                action(block, k, v, {n: x.at[stage] for n, x in self.buffers.streams.items()})

            return 1 - stage

        # Iteration 0 only starts the first DMA. It is skipped if the work tile before started it.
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
        return math.gcd(self.sources[0].shape[1 if tiling.token_major else 2], tiling.block_n)

    def _for_dmas(self, span: KeyRange, action: Callable[[Index], None]) -> None:
        keys, size = self.tiling.block_n, self._dma_keys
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

    def _stream_copies(self, span: KeyRange, stage: Index) -> list[Any]:
        copies = []
        for name, source in self.streams.items():
            buffer = self.buffers.streams[name]
            numbers = span.group, span.tile, span.block
            index = [
                slice(None) if whole == size else pl.ds(aligned(number * size, size), size)
                for number, whole, size in zip(
                    numbers, source.shape[1:], buffer.shape[1:], strict=True
                )
            ]
            part = source.at[span.sequence if source.shape[0] > 1 else 0, *index]
            semaphore = self.buffers.semaphores.at[stage]
            copies.append(pltpu.make_async_copy(part, buffer.at[stage], semaphore))
        return copies

    def _start(self, span: KeyRange, stage: Index) -> None:
        spec, keys, size = self.spec, self.tiling.block_n, self._dma_keys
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
        if self.streams:

            @pl.when(span.stop_key > span.first_key)
            def _() -> None:
                for copy in self._stream_copies(span, stage):
                    copy.start()

    def _wait(self, span: KeyRange, stage: Index) -> None:
        def wait(_: Index) -> None:
            for copy in self._copies(stage, 0, 0, 0, 0):  # a wait needs only the size
                copy.wait()

        self._for_dmas(span, wait)
        for copy in self._stream_copies(span, stage):
            copy.wait()

    def _receive(self, span: KeyRange, stage: Index) -> list[Ref]:
        self._wait(span, stage)
        keys, copies = self.tiling.block_n, self.buffers.copies
        first, stop = (key - span.block * keys for key in (span.first_key, span.stop_key))
        if_partial = pl.when((first > 0) | (stop < keys))
        if self.tiling.token_major and all(map(token_major.fits, copies)):
            # With no branch after them, the loads can overlap the step's matmuls.
            @if_partial
            def _() -> None:
                for buffer in itertools.compress(copies, self.zeroed):
                    token_major.zero_outside(buffer, stage, first, stop)

            targets = [each for each in self.buffers.converted if each is not None]
            for target, buffer in zip(targets, copies, strict=True):
                target[...] = jnp.stack(token_major.load_heads(buffer, stage, self.step.interpret))
            return targets
        blocks = []
        for converted, buffer in zip(self.buffers.converted, copies, strict=True):
            blocks.append(buffer.at[stage] if converted is None else converted)
            if converted is not None:
                x = buffer[pl.ds(stage, 1)]
                if x.dtype != converted.dtype:  # bfloat16 holds every 8-bit value exactly
                    x = x.astype(jnp.float32).astype(converted.dtype)
                converted[...] = (jnp.swapaxes(x, 1, 2) if self.tiling.token_major else x)[0]

        @if_partial
        def _() -> None:
            for block in itertools.compress(blocks, self.zeroed):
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
