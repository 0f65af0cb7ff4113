"""Where the forward kernel's results go, and the kernel that merges the parts of cut rows."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import launch, registers
from pallas_fa._gpu.registers import across
from pallas_fa._gpu.smem import round_up
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import Item, read_item
from pallas_fa.attention.gpu.softmax import LOWEST
from pallas_fa.attention.layouts import lse_shape, out_shape
from pallas_fa.attention.problem import Spec

_MERGE_BLOCKS = 2  # a core; more take longer to start than they save
_MERGE_REGISTERS = 192  # that a thread may fill with loads in flight


class Results(NamedTuple):
    out: Any
    lse: Any  # None unless the call returns it
    partial_out: Any  # float32 (slots, tokens, heads, Dv); None if no row is cut
    partial_lse: Any


def final_types(spec: Spec) -> tuple[Any, Any]:
    """The output and the LSE (or None), with the four axes that the kernels address."""
    width = round_up(spec.head_dim_v, tensors.ALIGNMENT)
    batch = (1,) if spec.layout_q == "TND" else ()
    out = jax.ShapeDtypeStruct((*batch, *out_shape(spec)[:-1], width), spec.dtype)
    lse = jax.ShapeDtypeStruct((*batch, *lse_shape(spec), 1), jnp.float32)
    return out, lse if spec.return_lse else None


def result_types(spec: Spec, plan: Plan) -> Results:
    out, lse = final_types(spec)
    rows = (2 * plan.cores, min(plan.tiling.tokens, spec.extent_q), plan.tiling.heads)
    partial = [jax.ShapeDtypeStruct((*rows, columns), jnp.float32) for columns in (out.shape[3], 1)]
    return Results(out, lse, *([None] * 2 if plan.merges is None else partial))


def _partial_window(ref: Any, tiling: Tiling, item: Item, part: Any, slot: Any) -> windows.Window:
    token = part * tiling.part_tokens
    count = item.q_span - item.token - token
    return windows.Window(ref, False, slot, token, 0, count, tiling.part_tokens, tiling.heads)


def _store_final(
    spec: Spec,
    tiling: Tiling,
    results: Results,
    item: Item,
    part: Any,
    out: jax.Array,
    lse: jax.Array,
    column: Any = None,
) -> None:
    token = item.token + part * tiling.part_tokens
    place = (item, token, item.q_span, item.head, (tiling.part_tokens, tiling.heads))
    start = 0 if column is None else column
    windows.store(tensors.query_window(results.out, spec.layout_out, *place), out, start)
    if results.lse is not None:
        window = tensors.statistic_window(results.lse, spec.layout_q, *place)
        pl.when(start == 0)(lambda: windows.store(window, lse))


def store_result(
    spec: Spec,
    tiling: Tiling,
    results: Results,
    item: Item,
    part: jax.Array,
    out: jax.Array,
    lse: jax.Array,
) -> None:
    """Stores one consumer's rows: in the output, or in the item's slot if the tile was cut."""
    final = functools.partial(_store_final, spec, tiling, results, item, part, out, lse)

    def partial() -> None:
        for ref, values in ((results.partial_out, out), (results.partial_lse, lse)):
            windows.store(_partial_window(ref, tiling, item, part, item.slot), values)

    if results.partial_out is None:
        final()
    else:
        lax.cond(item.slot == NONE, final, partial)


def _merge_shape(spec: Spec, plan: Plan, merges: int, width: int) -> tuple[int, int]:
    """A block's columns, and the parts that it loads at once: its time goes on waiting for them."""
    tiling = plan.tiling
    tokens = spec.extent_q * (1 if spec.layout_q == "TND" else spec.batch)
    tiles = max(spec.batch, tokens // tiling.tokens) * spec.heads_q // tiling.heads
    likely_parts = plan.most_parts or -(-plan.cores // tiles) + 2
    blocks = _MERGE_BLOCKS * plan.cores // (merges * tiling.parts)  # for one consumer's rows
    columns = next((n for n in (8, 16, 32, 64) if n * blocks >= width), 128)
    columns = min(columns, width, 32 if likely_parts > 3 else width)
    return columns, min(likely_parts, _MERGE_REGISTERS // (columns // 2 + 2))


def merge_parts(spec: Spec, plan: Plan, results: Results, interpret: bool) -> Results:
    """Weights each part of a cut tile by its LSE, and writes their sum into the output in place."""
    tiling, width = plan.tiling, results.out.shape[3]
    merges = jnp.asarray(plan.merges)
    columns, at_once = (width, 2) if interpret else _merge_shape(spec, plan, len(merges), width)
    final = jax.tree.map(jax.new_ref, results._replace(partial_out=None, partial_lse=None))

    def body(merges: Any, partials: Any, final: Results) -> None:
        part, column = lax.axis_index("part"), lax.axis_index("columns") * columns
        item = read_item(merges, lax.axis_index("merge"))

        def load(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            exists = index < item.parts
            slot = jnp.where(exists & (index > 0), item.slot - plan.cores + index, item.slot)
            rows = item._replace(q_span=jnp.where(exists, item.q_span, 0))
            out, lse = (_partial_window(ref, tiling, rows, part, slot) for ref in partials)
            absent = jnp.where(exists, 0.0, -jnp.inf)
            return windows.load(out, columns, column), windows.load(lse) + absent

        def add_parts(batch: jax.Array, carry: Any) -> Any:
            old_peak, total, out = carry
            loaded = [load(batch * at_once + index) for index in range(at_once)]
            peak = functools.reduce(jnp.maximum, [lse for _, lse in loaded], old_peak)
            decay = jnp.exp(old_peak - peak)
            total, out = total * decay, out * across(decay, out)
            for values, lse in loaded:
                weight = jnp.exp(lse - peak)
                total, out = total + weight, out + values * across(weight, out)
            return peak, total, out

        @pl.when(item.parts > 0)
        def _() -> None:
            start = (
                registers.filled(LOWEST),
                registers.filled(0.0),
                registers.filled(0.0, columns),
            )
            batches = lax.div(item.parts + at_once - 1, at_once)
            peak, total, out = lax.fori_loop(0, batches, add_parts, start)
            out = out * across(jnp.where(total == 0.0, 0.0, 1.0 / total), out)
            _store_final(spec, tiling, final, item, part, out, peak + jnp.log(total), column)

    launch.kernel(
        body,
        "flash_attention_merge",
        interpret,
        grid=(len(merges), tiling.parts, -(-width // columns)),
        grid_names=("merge", "part", "columns"),
    )(merges, (results.partial_out, results.partial_lse), final)
    return jax.tree.map(jax.freeze, final)
