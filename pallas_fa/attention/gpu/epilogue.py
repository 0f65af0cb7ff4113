"""The forward epilogue's stores: to the output, or with split-KV to a partial result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import round_up
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.kernel_plan import KernelPlan
from pallas_fa.attention.gpu.producer import query_rows
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.softmax import LseTerms
from pallas_fa.attention.layouts import lse_shape, out_shape
from pallas_fa.attention.problem import Lse, Spec

type AnyPlan = Plan | KernelPlan


class Results[T](NamedTuple):
    out: T
    lse: Lse | None  # None unless the call returns it
    partials: tuple[T, tuple[T, T]] | None  # float32 (slots, tokens, heads, Dv or 1)


def final_types(spec: Spec) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    """The output and the LSE (or None), with the four axes that the kernels address."""
    width = round_up(spec.head_dim_v, tensors.ALIGNMENT)
    batch = (1,) if spec.layout_q == "TND" else ()
    out = jax.ShapeDtypeStruct((*batch, *out_shape(spec)[:-1], width), spec.dtype)
    lse = jax.ShapeDtypeStruct((*batch, *lse_shape(spec), 1), jnp.float32)
    return out, lse if spec.return_lse else None


def result_types(spec: Spec, plan: AnyPlan) -> Results[jax.ShapeDtypeStruct]:
    out, lse = final_types(spec)
    rows = (2 * plan.num_sms, min(plan.tiling.block_m, spec.extent_q), plan.tiling.heads)
    outs, lses = (jax.ShapeDtypeStruct((*rows, n), jnp.float32) for n in (out.shape[3], 1))
    partials = (outs, (lses, lses)) if plan.splits else None
    return Results(out, (lse, lse) if lse and spec.split_lse else lse, partials)


def read_sinks(sinks: Ref | None, work: WorkTile, rows: tensors.Rows) -> jax.Array | None:
    """Each row's. Of a tile's splits only the first counts the sink."""
    if sinks is None:
        return None
    first_split = (work.slot == NONE) | (work.slot >= lax.axis_size("sm"))  # its slot is high
    sink = gmem.gather(sinks, rows.head + gmem.row_token_and_head(rows.heads)[1])
    return sink + jnp.where(first_split, 0.0, -jnp.inf)


def store_result(
    spec: Spec,
    tiling: Tiling,
    results: Results[Ref],
    work: WorkTile,
    consumer: Index,
    out: jax.Array,
    lse: LseTerms,
    column: Index = 0,
) -> None:
    """Stores one consumer's rows: in the output, or in the work tile's slot with split-KV."""
    rows = query_rows(tiling, work, consumer)._replace(stop=work.q_span)

    def store(outs: Slice, lses: Lse | None) -> None:
        def store_lse() -> None:
            jax.tree.map(gmem.store, lses, lse[0] + lse[1] if isinstance(lses, Slice) else lse)

        gmem.store(outs, out, column)
        if lses is not None:
            pl.when(column == 0)(store_lse)

    def final() -> None:
        lses = jax.tree.map(lambda ref: rows.of_row_stats(ref, spec.layout_q), results.lse)
        store(rows.of_queries(results.out, spec.layout_out), lses)

    def partial() -> None:
        start = work.slot, rows.token - work.token, rows.head - work.head
        size = rows.stop - rows.token, rows.tokens, rows.heads
        store(*jax.tree.map(lambda ref: Slice(ref, False, *start, *size), results.partials))

    if results.partials is None:
        final()
    else:
        lax.cond(work.slot == NONE, final, partial)
