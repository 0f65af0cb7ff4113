"""Producer-consumer pipelines on mbarriers, and ping-pong scheduling on named barriers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu.launch import (
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    divide,
    inline,
    interpreted,
    run_ptx,
    shared_address,
)
from pallas_fa._gpu.types import Index

_BARRIER_BYTES = 8
_FIRST_NAMED_BARRIER = 8  # Mosaic uses the named barriers from 0 to the number of warpgroups
ONE_LANE = ".reg .pred lane; elect.sync _|lane, 0xffffffff;"
WAIT = """.reg .pred done;
AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN;"""
_PUBLISH = "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;"
_ARRIVE = ONE_LANE + "@lane mbarrier.arrive.shared::cta.b64 _, [$0];"
_ARRIVE_IN_CLUSTER = """.reg .pred lane; .reg .b32 at; mov.b32 at, %laneid;
setp.lt.u32 lane, at, {}; and.b32 at, at, 1; mapa.shared::cluster.u32 at, $0, at;
@lane mbarrier.arrive.shared::cluster.b64 _, [at];"""
_SYNC_CLUSTER = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"

type Barrier = Any  # its address in SMEM (an int32 array); in the interpreter, a Ref


class PipelineShape(NamedTuple):
    stages: int
    consumers: int  # warpgroups
    producers: int = 1
    producer_warps: int = 1  # in each producer
    consumer_warps: int = 0  # single warps, besides the warpgroups
    edited: bool = False  # whether the producer may pass an `Edit` to `producer_tma`
    multicast: int = 1  # thread blocks of a cluster, each of which loads a share for all
    async_threads: int = (
        0  # threads that also fill each stage by cp.async, and arrive when it lands
    )


class Edit(NamedTuple):
    """Stores that a producer makes into a stage after its TMA loads have landed."""

    needed: jax.Array
    store: Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A circular buffer. Each side counts its own steps; step `count` has stage count % stages."""

    stages: int
    full: Barrier  # the first of `stages`
    empty: Barrier
    multicast: int = 1  # in the interpreter always 1: each thread block loads all for itself
    by_thread: bool = False  # on the device, whether `async_threads` are its only producers

    def share(self, rows: int) -> tuple[int, Index]:
        """How many of a stage's rows this thread block loads, and the first of them."""
        rows //= self.multicast
        return rows, 0 if self.multicast == 1 else lax.axis_index("rank") * rows

    def stage(self, count: jax.Array) -> jax.Array:
        return divide(count, self.stages)[1]

    def phase(self, count: jax.Array) -> jax.Array:
        return divide(count, self.stages)[0] & 1

    def barrier(self, barriers: Barrier, count: jax.Array) -> Barrier:
        if interpreted():
            return barriers.at[self.stage(count)]
        return barriers + self.stage(count) * _BARRIER_BYTES

    def acquire(self, count: jax.Array) -> None:
        """Waits for a free stage."""
        empty = self.barrier(self.empty, count)
        if interpreted():
            pl.when(count >= self.stages)(lambda: plgpu.barrier_wait(empty))
        else:
            run_ptx(WAIT, empty, self.phase(count) ^ 1)

    @contextlib.contextmanager
    def producer_tma(
        self, count: jax.Array, size: int, edit: Edit | None = None
    ) -> Iterator[Barrier]:
        """Waits for a free stage and yields the barrier for copies of `size` bytes in all."""
        self.acquire(count)
        full = self.barrier(self.full, count)
        if interpreted():
            yield full
            if edit:
                pl.when(edit.needed)(edit.store)
            plgpu.barrier_arrive(full)
            return
        expect = ONE_LANE + f"@lane mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};"
        if edit is None:
            run_ptx(expect, full)
            yield full
            return
        # Copies to be edited land on the producer's own barrier. Either way each of the two
        # barriers gets one arrival, so that `count` gives both their phases.
        own = self.full - _BARRIER_BYTES
        first, second = jnp.where(edit.needed, own, full), jnp.where(edit.needed, full, own)
        run_ptx(expect, first)
        yield first

        @pl.when(edit.needed)
        def _() -> None:
            run_ptx(WAIT, own, count & 1)
            edit.store()
            run_ptx(_PUBLISH)

        run_ptx(_ARRIVE, second)

    @contextlib.contextmanager
    def producer_store(self, count: jax.Array) -> Iterator[None]:
        """Waits for a free stage for the stores made inside the block, and publishes them."""
        self.acquire(count)
        yield
        if not interpreted():
            run_ptx(_PUBLISH)
        if self.by_thread:
            run_ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", self.barrier(self.full, count))
        else:
            self.publish(count)

    @contextlib.contextmanager
    def producer_async(self, count: jax.Array) -> Iterator[None]:
        """The same for cp.async copies, where the `async_threads` are the only producers."""
        self.acquire(count)
        yield
        if interpreted():
            self.publish(count)
        else:
            assert self.by_thread
            full = self.barrier(self.full, count)
            run_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)

    def publish(self, count: jax.Array) -> None:
        _arrive(self.barrier(self.full, count), None)

    def publish_to_pair(self, count: jax.Array, blocks: Sequence[tuple[jax.Array, Index]]) -> None:
        """On the device: publishes a stage in both thread blocks of a cluster. One warp calls it.

        It copies each (address, bytes) of shared memory to the same place in the other block.
        """
        operands = [sum(size for _, size in blocks), *(x for block in blocks for x in block)]
        text = f"""{ONE_LANE} .reg .b32 rank, barrier, to; mov.b32 rank, %cluster_ctarank;
        xor.b32 rank, rank, 1; mapa.shared::cluster.u32 barrier, $0, rank;
        @lane mbarrier.arrive.shared::cta.b64 _, [$0];
        @lane mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], $1;"""
        for index in range(2, len(operands), 2):
            text += f"""mapa.shared::cluster.u32 to, ${index}, rank;
            @lane cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
            [to], [${index}], ${index + 1}, [barrier];"""
        run_ptx(text, self.barrier(self.full, count), *operands)

    def wait(self, count: jax.Array) -> None:
        full = self.barrier(self.full, count)
        if interpreted():
            plgpu.barrier_wait(full)
        else:
            run_ptx(WAIT, full, self.phase(count))

    def scheduling_fence(self, count: jax.Array) -> None:
        """Waits again for a stage that is held. It is free, but ptxas moves nothing up past it."""
        if not interpreted():
            self.wait(count)

    def release(self, count: jax.Array, when: jax.Array | None = None) -> None:
        _arrive(self.barrier(self.empty, count), when, self.multicast)

    @property
    def spare_word(self) -> jax.Array:
        """For the last pipeline, on the device: the address of a word that it may guard."""
        return self.empty + self.stages * _BARRIER_BYTES

    def producer_tail(self, count: jax.Array, step: int = 1) -> None:
        """A producer's last call, which waits for every release.

        The interpreter demands it, and a thread block must outlive the arrivals from its cluster.
        """
        if interpreted() or self.multicast > 1:
            pl.loop(count, count + self.stages, step=step)(self.acquire)


def _arrive(barrier: Barrier, when: jax.Array | None, blocks: int = 1) -> None:
    """At this barrier in each of the cluster's first `blocks`."""
    text = _ARRIVE if blocks == 1 else _ARRIVE_IN_CLUSTER.format(blocks)
    if interpreted():
        plgpu.barrier_arrive(barrier, predicate=when)
    elif when is None:
        run_ptx(text, barrier)
    else:
        run_ptx(text.replace("@lane", "and.pred lane, lane, $1; @lane"), barrier, when)


@dataclasses.dataclass(frozen=True)
class PingPong:
    """Consumers issue their matmuls in rotation, so one's softmax runs under another's matmuls."""

    num_consumers: int
    barriers: Barrier  # only the interpreter needs any

    def start(self, consumer: jax.Array) -> None:
        if self.num_consumers > 1:
            pl.when(consumer == self.num_consumers - 1)(lambda: self._signal_next(consumer))

    @contextlib.contextmanager
    def turn(self, consumer: jax.Array) -> Iterator[None]:
        if self.num_consumers > 1:
            self._wait(consumer)
        yield
        if self.num_consumers > 1:
            self._signal_next(consumer)

    def finish(self, consumer: jax.Array) -> None:
        if self.num_consumers > 1:
            pl.when(consumer == 0)(lambda: self._wait(consumer))

    def _wait(self, consumer: jax.Array) -> None:
        if interpreted():
            plgpu.barrier_wait(self.barriers.at[consumer])
        else:
            run_ptx(f"bar.sync $0, {2 * WARPGROUP_THREADS};", _FIRST_NAMED_BARRIER + consumer)

    def _signal_next(self, consumer: jax.Array) -> None:
        following = jnp.where(consumer == self.num_consumers - 1, 0, consumer + 1)
        if interpreted():
            plgpu.barrier_arrive(self.barriers.at[following])
        else:
            run_ptx(f"bar.arrive $0, {2 * WARPGROUP_THREADS};", _FIRST_NAMED_BARRIER + following)


def wait_for_all(pipelines: Sequence[Pipeline], count: jax.Array) -> None:
    """Like each one's `wait`, but in the time of one."""
    if interpreted():
        for pipeline in pipelines:
            pipeline.wait(count)
        return
    text, operands = ".reg .pred all, done; AGAIN: setp.eq.b32 all, 0, 0;", list[jax.Array]()
    for n, each in enumerate(pipelines):
        text += f"mbarrier.try_wait.parity.shared::cta.b64 done, [${2 * n}], ${2 * n + 1};"
        text += "and.pred all, all, done;"
        operands += [each.barrier(each.full, count), each.phase(count)]
    run_ptx(text + "@!all bra AGAIN;", *operands)


def sync_warpgroup(for_async: bool = False) -> None:
    """`for_async` lets wgmma and TMA read what any of its threads has stored before."""
    if for_async:
        fence_for_async()
    if not interpreted():
        inline(mgpu_utils.warpgroup_barrier)


def fence_for_async() -> None:
    """Orders this thread's earlier accesses to SMEM before later ones of wgmma and TMA."""
    if not interpreted():
        run_ptx("fence.proxy.async.shared::cta;")


def barrier_scratch(shapes: Sequence[PipelineShape], num_consumers: int, interpret: bool) -> object:
    """The scratch type that `init_barriers` takes."""
    if not interpret:  # a spare word follows the last pipeline's barriers
        return plgpu.SMEM(
            (sum(2 * shape.stages + shape.edited for shape in shapes) + 1, 2), jnp.int32
        )
    pipelines = [
        [
            plgpu.Barrier(num_arrivals=n, num_barriers=s.stages)
            for n in (s.producers, s.consumers or s.consumer_warps)
        ]
        for s in shapes
    ]
    return pipelines, plgpu.Barrier(num_barriers=num_consumers)


def init_barriers(
    scratch: Barrier, shapes: Sequence[PipelineShape], num_consumers: int
) -> tuple[list[Pipeline], PingPong]:
    """Initialises the barriers. Every thread of the block calls it, first of all."""
    if interpreted():
        pairs, named = scratch
        pipelines = [
            Pipeline(shape.stages, *pair) for shape, pair in zip(shapes, pairs, strict=True)
        ]
        return pipelines, PingPong(num_consumers, named)
    base = shared_address(scratch)
    pipelines, arrivals = [], list[int]()
    for shape in shapes:
        arrivals += [1] * shape.edited
        full = base + len(arrivals) * _BARRIER_BYTES
        empty = full + shape.stages * _BARRIER_BYTES
        pipelines.append(
            Pipeline(shape.stages, full, empty, shape.multicast, not shape.producer_warps)
        )
        # One lane of each warp arrives.
        arrivals += [shape.producers * shape.producer_warps + shape.async_threads] * shape.stages
        warps = shape.consumers * WARPGROUP_WARPS + shape.consumer_warps
        arrivals += [warps * shape.multicast] * shape.stages
    initialise = "".join(
        f"mbarrier.init.shared::cta.b64 [$0 + {index * _BARRIER_BYTES}], {count};"
        for index, count in enumerate(arrivals)
    )
    sync = "bar.sync 0;" + _SYNC_CLUSTER * any(shape.multicast > 1 for shape in shapes)
    run_ptx(  # by the second warp, since the first may be busy with a kernel's prologue
        ".reg .pred first; .reg .b32 t; mov.b32 t, %tid.x; setp.eq.b32 first, t, 32;"
        f"@!first bra DONE; {initialise} fence.mbarrier_init.release.cluster; DONE: {sync}",
        base,
    )
    return pipelines, PingPong(num_consumers, None)
