"""Synchronisation: rings of buffers from loaders to consumers, and turns at the tensor cores."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu.launch import (
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    divide,
    interpreted,
    run_ptx,
    shared_address,
)

_BARRIER_BYTES = 8
_FIRST_TURN_BARRIER = 8  # Mosaic uses the named barriers from 0 to the number of warpgroups
ONE_LANE = ".reg .pred lane; elect.sync _|lane, 0xffffffff;"
WAIT = """.reg .pred done;
AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN;"""
_ARRIVE = ONE_LANE + "@lane mbarrier.arrive.shared::cta.b64 _, [$0];"


class RingShape(NamedTuple):
    stages: int
    readers: int  # warpgroups
    writers: int = 1
    writer_warps: int = 1  # in each writer
    lone_readers: int = 0  # single warps, besides the warpgroups


@dataclasses.dataclass(frozen=True)
class Ring:
    """Hands buffers from writers to readers in order. Use number n takes stage n % stages."""

    stages: int
    full: Any  # on the device, the address of the first barrier
    empty: Any

    def stage(self, use: jax.Array) -> jax.Array:
        return divide(use, self.stages)[1]

    def _lap(self, use: jax.Array) -> jax.Array:
        return divide(use, self.stages)[0]

    def _barrier(self, barriers: Any, use: jax.Array) -> Any:
        if interpreted():
            return barriers.at[self.stage(use)]
        return barriers + self.stage(use) * _BARRIER_BYTES

    def _acquire(self, use: jax.Array) -> None:
        empty = self._barrier(self.empty, use)
        if interpreted():
            pl.when(use >= self.stages)(lambda: plgpu.barrier_wait(empty))
        else:
            run_ptx(WAIT, empty, (self._lap(use) & 1) ^ 1)

    @contextlib.contextmanager
    def copying(self, use: jax.Array, size: int) -> Iterator[Any]:
        """Waits for a free stage and yields the barrier for copies of `size` bytes in all."""
        self._acquire(use)
        full = self._barrier(self.full, use)
        if not interpreted():
            run_ptx(
                ONE_LANE + f"@lane mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", full
            )
        yield full
        if interpreted():
            plgpu.barrier_arrive(full)

    @contextlib.contextmanager
    def storing(self, use: jax.Array) -> Iterator[None]:
        """Waits for a free stage, and publishes the stores made inside the block."""
        self._acquire(use)
        yield
        full = self._barrier(self.full, use)
        if interpreted():
            plgpu.barrier_arrive(full)
        else:
            run_ptx("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;" + _ARRIVE, full)

    def wait(self, use: jax.Array) -> None:
        full = self._barrier(self.full, use)
        if interpreted():
            plgpu.barrier_wait(full)
        else:
            run_ptx(WAIT, full, self._lap(use) & 1)

    def hold_back(self, use: jax.Array) -> None:
        """Waits again for a stage that is held. It is free, but ptxas moves nothing up past it."""
        if not interpreted():
            self.wait(use)

    def release(self, use: jax.Array, when: jax.Array | None = None) -> None:
        empty = self._barrier(self.empty, use)
        if interpreted():
            plgpu.barrier_arrive(empty, predicate=when)
        elif when is None:
            run_ptx(_ARRIVE, empty)
        else:
            run_ptx(_ARRIVE.replace("@lane", "and.pred lane, lane, $1; @lane"), empty, when)

    @property
    def word_after(self) -> jax.Array:
        """For the last ring, on the device: the address of a word that it may guard."""
        return self.empty + self.stages * _BARRIER_BYTES

    def close(self, uses: jax.Array) -> None:
        """A writer's last call: the interpreter wants every release to have been seen."""
        if interpreted():
            pl.loop(uses, uses + self.stages)(self._acquire)


@dataclasses.dataclass(frozen=True)
class Turns:
    """Consumers issue their products in rotation, so one's softmax runs under another's."""

    consumers: int
    barriers: Any

    def start(self, consumer: jax.Array) -> None:
        if self.consumers > 1:
            pl.when(consumer == self.consumers - 1)(lambda: self._pass_on(consumer))

    @contextlib.contextmanager
    def turn(self, consumer: jax.Array) -> Iterator[None]:
        if self.consumers > 1:
            self._take(consumer)
        yield
        if self.consumers > 1:
            self._pass_on(consumer)

    def finish(self, consumer: jax.Array) -> None:
        if self.consumers > 1:
            pl.when(consumer == 0)(lambda: self._take(consumer))

    def _take(self, consumer: jax.Array) -> None:
        if interpreted():
            plgpu.barrier_wait(self.barriers.at[consumer])
        else:
            run_ptx(f"bar.sync $0, {2 * WARPGROUP_THREADS};", _FIRST_TURN_BARRIER + consumer)

    def _pass_on(self, consumer: jax.Array) -> None:
        following = jnp.where(consumer == self.consumers - 1, 0, consumer + 1)
        if interpreted():
            plgpu.barrier_arrive(self.barriers.at[following])
        else:
            run_ptx(f"bar.arrive $0, {2 * WARPGROUP_THREADS};", _FIRST_TURN_BARRIER + following)


def barrier_scratch(shapes: Sequence[RingShape], consumers: int, interpret: bool) -> Any:
    """The scratch type that `open_barriers` takes."""
    if not interpret:  # a spare word follows the last ring's barriers
        return plgpu.SMEM((2 * sum(shape.stages for shape in shapes) + 1, 2), jnp.int32)
    rings = [
        [plgpu.Barrier(num_arrivals=n, num_barriers=s.stages) for n in (s.writers, s.readers)]
        for s in shapes
    ]
    return rings, plgpu.Barrier(num_barriers=consumers)


def open_barriers(
    scratch: Any, shapes: Sequence[RingShape], consumers: int
) -> tuple[list[Ring], Turns]:
    """Initialises the barriers. Every thread of the block calls it, first of all."""
    if interpreted():
        pairs, turns = scratch
        rings = [Ring(shape.stages, *pair) for shape, pair in zip(shapes, pairs, strict=True)]
        return rings, Turns(consumers, turns)
    base = shared_address(scratch)
    rings, arrivals = [], list[int]()
    for shape in shapes:
        full = base + len(arrivals) * _BARRIER_BYTES
        rings.append(Ring(shape.stages, full, full + shape.stages * _BARRIER_BYTES))
        # One lane of each warp arrives.
        arrivals += [shape.writers * shape.writer_warps] * shape.stages
        arrivals += [shape.readers * WARPGROUP_WARPS + shape.lone_readers] * shape.stages
    initialise = "".join(
        f"mbarrier.init.shared::cta.b64 [$0 + {index * _BARRIER_BYTES}], {count};"
        for index, count in enumerate(arrivals)
    )
    run_ptx(
        ".reg .pred first; .reg .b32 t; mov.b32 t, %tid.x; setp.eq.b32 first, t, 0;"
        f"@!first bra DONE; {initialise} fence.mbarrier_init.release.cluster; DONE: bar.sync 0;",
        base,
    )
    return rings, Turns(consumers, None)
