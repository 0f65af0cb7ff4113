"""The forward epilogue's stores: to the output, or with split-KV to a partial result."""

import functools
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
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item
from pallas_fa.attention.layouts import lse_shape, out_shape
from pallas_fa.attention.problem import Spec


class Results[T](NamedTuple):
    out: T
    lse: T | None  # None unless the call returns it
    partials: tuple[T, T] | None  # out and LSE: float32 (slots, tokens, heads, Dv or 1)


def final_types(spec: Spec) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    """The output and the LSE (or None), with the four axes that the kernels address."""
    width = round_up(spec.head_dim_v, tensors.ALIGNMENT)
    batch = (1,) if spec.layout_q == "TND" else ()
    out = jax.ShapeDtypeStruct((*batch, *out_shape(spec)[:-1], width), spec.dtype)
    lse = jax.ShapeDtypeStruct((*batch, *lse_shape(spec), 1), jnp.float32)
    return out, lse if spec.return_lse else None


def result_types(spec: Spec, plan: Plan) -> Results[jax.ShapeDtypeStruct]:
    out, lse = final_types(spec)
    rows = (2 * plan.cores, min(plan.tiling.tokens, spec.extent_q), plan.tiling.heads)
    outs, lses = (jax.ShapeDtypeStruct((*rows, n), jnp.float32) for n in (out.shape[3], 1))
    return Results(out, lse, None if plan.merges is None else (outs, lses))


def partial_slice(ref: Ref, tiling: Tiling, item: Item, consumer: Index, slot: Index) -> Slice:
    token = consumer * tiling.consumer_tokens
    count = item.q_span - item.token - token
    return Slice(ref, False, slot, token, 0, count, tiling.consumer_tokens, tiling.heads)


def store_final(
    spec: Spec,
    tiling: Tiling,
    results: Results[Ref],
    item: Item,
    consumer: Index,
    out: jax.Array,
    lse: jax.Array,
    column: Index = 0,
) -> None:
    token = item.token + consumer * tiling.consumer_tokens
    rows = tensors.Rows(item, token, item.q_span, item.head, tiling.consumer_tokens, tiling.heads)
    gmem.store(rows.of_queries(results.out, spec.layout_out), out, column)
    if results.lse is not None:
        region = rows.of_statistic(results.lse, spec.layout_q)
        pl.when(column == 0)(lambda: gmem.store(region, lse))


def store_result(
    spec: Spec,
    tiling: Tiling,
    results: Results[Ref],
    item: Item,
    consumer: Index,
    out: jax.Array,
    lse: jax.Array,
    column: Index = 0,
) -> None:
    """Stores one consumer's rows: in the output, or in the item's slot with split-KV."""
    final = functools.partial(store_final, spec, tiling, results, item, consumer, out, lse, column)

    def partial() -> None:
        outs, lses = (
            partial_slice(x, tiling, item, consumer, item.slot) for x in results.partials or ()
        )
        gmem.store(outs, out, column)
        pl.when(column == 0)(lambda: gmem.store(lses, lse))

    if results.partials is None:
        final()
    else:
        lax.cond(item.slot == NONE, final, partial)
