"""Launching a forward kernel with its plan, and the combine after it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_fa import backends
from pallas_fa._gpu.persistent import Kernel, Role
from pallas_fa.attention.gpu.combine import combine_splits
from pallas_fa.attention.gpu.epilogue import AnyPlan, result_types
from pallas_fa.attention.gpu.kernel_plan import KernelPlan, Tables
from pallas_fa.attention.gpu.scheduler.plan import Plan, make_plan, useful_sms
from pallas_fa.attention.gpu.scheduler.tiling import choose_tiling
from pallas_fa.attention.gpu.score_operands import ScoreOperands, prepare
from pallas_fa.attention.lengths import GivenLengths
from pallas_fa.attention.problem import Lse, Operands, Spec


@dataclasses.dataclass(frozen=True)
class Planned:
    """A call with the caller's plan, or else one of its own."""

    spec: Spec
    plan: AnyPlan
    source: jax.Array | GivenLengths  # the work tiles, or what the kernel makes them from
    scores: ScoreOperands[jax.Array]
    interpret: bool

    @classmethod
    def of(cls, spec: Spec, given: Plan | None, operands: Operands, interpret: bool) -> "Planned":
        num_sms = backends.num_sms(interpret)
        tiling = given.tiling if given else choose_tiling(spec, num_sms)
        num_sms = useful_sms(spec, tiling, num_sms)
        scores, lists = prepare(spec, operands, tiling.block_shape)
        in_kernel = KernelPlan(spec, tiling, tiling.num_clusters(num_sms))
        if not given and in_kernel.suits(operands.sequences, lists):
            lengths = jax.tree.map(jnp.atleast_1d, operands.lengths)
            return cls(spec, in_kernel, lengths, scores, interpret)
        plan = given or make_plan(
            spec, operands.sequences, num_sms, tiling, lists=lists, regular=bool(lists)
        )
        return cls(spec, plan, plan.work_tiles_in(lists), scores, interpret)

    def launch(
        self, kernel: Kernel, roles: Callable[..., list[Role]], inputs: object
    ) -> tuple[jax.Array, Lse | None]:
        """Runs `roles(work tiles, inputs, results, buffers, pipelines, ping_pong)`."""
        spec, plan, interpret = self.spec, self.plan, self.interpret
        types = result_types(spec, plan)
        if isinstance(plan, Plan):
            (results,) = kernel.launch(roles, interpret, [types], self.source, inputs)
            merges = plan.merges
        else:

            def write_plan(lengths: GivenLengths, _: object, tables: Tables, *__: object) -> None:
                plan.write(lengths, tables)

            def planned(_: object, inputs: object, tables: Tables, *rest: object) -> list[Role]:
                return roles(plan.local_work_tiles(tables), inputs, *rest)

            out_types = plan.table_types(), types
            (_, merges), results = kernel.launch(
                planned, interpret, out_types, self.source, inputs, prologue=write_plan
            )
        if merges is None:
            return results.out, results.lse
        return combine_splits(spec, plan, jnp.asarray(merges), results, interpret)
