"""Launching a persistent, warp-specialised kernel: consumer warpgroups, and producer warps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import barriers, launch
from pallas_fa._gpu.types import Ref, Scratch

# What a consumer runs, given its index; and what each producer warp runs.
type Roles = tuple[Callable[[jax.Array], None], Sequence[Callable[[], None]]]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    num_sms: int
    num_consumers: int
    buffers: Sequence[Scratch | None]
    pipelines: Sequence[barriers.PipelineShape]
    producer_registers: int = 40

    def launch(
        self,
        roles: Callable[..., Roles],
        interpret: bool,
        out_type: Sequence[object],
        *args: object,
    ) -> Any:
        """Runs `roles(*args, *outputs, buffers, pipelines, ping_pong)`, with Refs for arrays."""

        def body(*refs: Ref) -> None:
            shared = barriers.init_barriers(refs[-1], self.pipelines, self.num_consumers)
            self._specialize(*roles(*refs[:-1], *shared))

        mbarriers = barriers.barrier_scratch(self.pipelines, self.num_consumers, interpret)
        return launch.kernel(
            body,
            self.name,
            interpret,
            out_type=out_type,
            scratch_types=(self.buffers, mbarriers),
            grid=(self.num_sms,),
            grid_names=("sm",),
            num_threads=self.num_consumers + 1,
            thread_name="warpgroup",
        )(*args)

    def _specialize(
        self, consume: Callable[[jax.Array], None], producers: Sequence[Callable[[], None]]
    ) -> None:
        warpgroup, few = lax.axis_index("warpgroup"), self.producer_registers
        # setmaxnreg moves registers from producers to consumers: all warpgroups share 512 a thread.
        budget = {2: ((504 - few) // 2, few), 3: (160, 32)}.get(self.num_consumers)

        @pl.when(warpgroup < self.num_consumers)
        def _() -> None:
            if budget:
                plgpu.set_max_registers(budget[0], action="increase")
            consume(warpgroup)

        @pl.when(warpgroup == self.num_consumers)
        def _() -> None:
            if budget:
                plgpu.set_max_registers(budget[1], action="decrease")

            @plgpu.warp_map
            def _(warp: jax.Array) -> None:
                for index, producer in enumerate(producers):
                    pl.when(warp == index)(producer)
