"""Launching a persistent, warp-specialised kernel, whose warpgroups have different roles."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import barriers, launch
from pallas_fa._gpu.types import Ref, Scratch

type Role = Callable[[jax.Array], None]  # what some warpgroups run, each given its index among them


class Warpgroups(NamedTuple):
    """Those with one role. All warpgroups of a kernel share 512 registers a thread."""

    size: int
    registers: int | None  # for setmaxnreg; None in a kernel of two warpgroups, which has enough


def consumers_and_producer(num_consumers: int, producer_registers: int = 40) -> list[Warpgroups]:
    few = producer_registers
    budget = {2: ((504 - few) // 2, few), 3: (160, 32)}.get(num_consumers, (None, None))
    return list(map(Warpgroups, (num_consumers, 1), budget))


def on_warps(*producers: Callable[[], None]) -> Role:
    """The role of a warpgroup in which each warp runs one function."""

    def role(_: jax.Array) -> None:
        @plgpu.warp_map
        def _run(warp: jax.Array) -> None:
            for index, producer in enumerate(producers):
                pl.when(warp == index)(producer)

    return role


def _run_first(prologue: Callable[[], None], written: barriers.Barrier) -> None:
    """On the device, `init_barriers` makes the other warps wait."""

    @pl.when(lax.axis_index("warpgroup") == 0)
    def _() -> None:
        launch.on_first_warp(prologue)
        if written is not None:
            plgpu.barrier_arrive(written)

    if written is not None:
        plgpu.barrier_wait(written)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    num_sms: int
    warpgroups: Sequence[Warpgroups]  # for each role. The first are the consumers of `PingPong`.
    buffers: Sequence[Scratch | None]
    pipelines: Sequence[barriers.PipelineShape]
    cluster: int = 1  # thread blocks on the axis "rank"; then `num_sms` counts clusters

    def launch(
        self,
        roles: Callable[..., list[Role]],
        interpret: bool,
        out_type: Sequence[object],
        *args: object,
        prologue: Callable[..., None] | None = None,
    ) -> Any:
        """Runs `roles(*args, *outputs, buffers, pipelines, ping_pong)`, with Refs for arrays.

        Before that, one warp runs `prologue(*args, *outputs)`, whose stores every role then sees.
        """
        num_consumers = self.warpgroups[0].size

        def body(*refs: Ref) -> None:
            *tensors, buffers, mbarriers, written = refs
            if prologue:
                _run_first(lambda: prologue(*tensors), written)
            shared = barriers.init_barriers(mbarriers, self.pipelines, num_consumers)
            self._specialize(roles(*tensors, buffers, *shared))

        mbarriers = barriers.barrier_scratch(self.pipelines, num_consumers, interpret)
        grid: dict[str, Any] = {"grid": (self.num_sms,), "grid_names": ("sm",)}
        if self.cluster > 1:
            grid |= {"cluster": (self.cluster,), "cluster_names": ("rank",)}
        return launch.kernel(
            body,
            self.name,
            interpret,
            out_type=out_type,
            scratch_types=(
                self.buffers,
                mbarriers,
                plgpu.Barrier() if prologue and interpret else None,
            ),
            num_threads=sum(group.size for group in self.warpgroups),
            thread_name="warpgroup",
            **grid,
        )(*args)

    def _specialize(self, roles: list[Role]) -> None:
        index, first = lax.axis_index("warpgroup"), 0
        at_launch = 512 // sum(group.size for group in self.warpgroups) // 8 * 8

        def run(role: Role, first: int, registers: int | None) -> None:
            if registers:
                more = registers > at_launch
                plgpu.set_max_registers(registers, action="increase" if more else "decrease")
            role(index - first if first else index)

        for role, (size, registers) in zip(roles, self.warpgroups, strict=True):
            if first == 0:
                chosen = index < size
            else:
                chosen = index == first if size == 1 else (index >= first) & (index < first + size)
            pl.when(chosen)(functools.partial(run, role, first, registers))
            first += size
