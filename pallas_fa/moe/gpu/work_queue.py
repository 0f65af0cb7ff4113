"""How a persistent kernel's producer takes work tiles, and tells its consumers of them.

The producer is ahead, so the loads and divisions that describe a tile cost the consumers nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import launch, tile_counter
from pallas_fa._gpu.barriers import Pipeline, PipelineShape
from pallas_fa._gpu.launch import interpreted
from pallas_fa._gpu.types import Index, Ref, Scratch

_STAGES, _WORDS = 2, 8

type Body[W] = Callable[[W, jax.Array], jax.Array]  # (work, a pipeline's count) -> its next count


def buffer() -> Scratch:
    return plgpu.SMEM((_STAGES, _WORDS), jnp.int32)


def shape(consumers: int, whole_warpgroup: bool) -> PipelineShape:
    return PipelineShape(_STAGES, consumers + whole_warpgroup)


@dataclasses.dataclass(frozen=True)
class WorkQueue[W: tuple[Any, ...]]:
    """`W` is a named tuple of int32 scalars.

    With a `counter`, tiles go out in order to whichever SM is free, so that those which share
    operands start together and find them in the L2 cache. Without one, SMs take turns.
    """

    kind: Any  # W
    pipeline: Pipeline
    words: Ref
    counter: Ref | None

    def produce(
        self, total: Index, describe: Callable[[jax.Array], W], body: Body[W], whole_warpgroup: bool
    ) -> jax.Array:
        """Folds `body` over this thread block's tiles. One warp calls it, or a whole warpgroup."""
        warp = launch.warp_index() if whole_warpgroup else 0

        def announce(n: jax.Array) -> list[jax.Array]:
            index = self._take(n)
            fields = jax.tree.map(
                jnp.int32, describe(jnp.minimum(index, jnp.maximum(total - 1, 0)))
            )
            words = [jnp.int32(index < total), *fields]
            with self.pipeline.producer_store(n):
                self._write(n, words)
            return words

        def next_words(n: jax.Array) -> list[jax.Array]:
            if not whole_warpgroup:
                return announce(n)

            @pl.when(warp == 0)
            def _() -> None:
                announce(n)

            return self._read(n)

        tiles, count = self._fold(next_words, body)
        self.pipeline.producer_tail(tiles + 1)
        return count

    def consume(self, body: Body[W]) -> None:
        self._fold(self._read, body)

    def _fold(
        self, next_words: Callable[[jax.Array], list[jax.Array]], body: Body[W]
    ) -> tuple[jax.Array, jax.Array]:
        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            (_, *fields), n, count = state
            count = body(self.kind(*fields), count)
            return next_words(n + 1), n + 1, count

        zero = jnp.int32(0)
        return lax.while_loop(lambda state: state[0][0] != 0, step, (next_words(zero), zero, zero))[
            1:
        ]

    def _take(self, n: jax.Array) -> jax.Array:
        sm, num_sms = lax.axis_index("sm"), lax.axis_size("sm")
        if self.counter is None:
            return sm + n * num_sms
        return jnp.where(n == 0, sm, num_sms + tile_counter.take(self.counter, n))

    def _address(self, n: jax.Array) -> jax.Array:
        return launch.shared_address(self.words) + self.pipeline.stage(n) * (4 * _WORDS)

    def _write(self, n: jax.Array, words: list[jax.Array]) -> None:
        if interpreted():
            self.words[self.pipeline.stage(n), : len(words)] = jnp.stack(words)
        else:
            tile_counter.write_words(self._address(n), *words)

    def _read(self, n: jax.Array) -> list[jax.Array]:
        count = 1 + len(self.kind._fields)
        self.pipeline.wait(n)
        if interpreted():
            words = list(self.words[self.pipeline.stage(n), :count])
        else:
            words = tile_counter.read_words(self._address(n), count)
        self.pipeline.release(n)
        return words
