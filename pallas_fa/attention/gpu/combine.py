"""The kernel that combines the partial results of split-KV.

A thread takes 8 columns of one row. Where a tile has many splits, adjacent lanes share them, so
that all of a row's loads are in flight at once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import launch, threads
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, divide
from pallas_fa._gpu.types import Ref
from pallas_fa._math import cdiv
from pallas_fa.attention.gpu.epilogue import AnyPlan, Results, final_types
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile, read_work_tile
from pallas_fa.attention.gpu.softmax import lowest
from pallas_fa.attention.gpu.tensors import ALIGNMENT, Rows
from pallas_fa.attention.problem import Lse, Spec

_BLOCKS = 4  # thread blocks an SM; more take longer to start than they save
_AT_ONCE = 12  # splits that a thread loads together

type _Sums = tuple[jax.Array, jax.Array, jax.Array]  # row_max, row_sum and the output
type _Partials = tuple[Ref, tuple[Ref, Ref]]


def _block_shape(plan: AnyPlan, merges: int, width: int) -> tuple[int, int, int]:
    """The lanes that share a row's splits, the splits each loads at once, and a tile's blocks."""
    spec, tiling = plan.spec, plan.tiling
    tokens = spec.extent_q * (1 if spec.layout_q == "TND" else spec.batch)
    tiles = max(spec.batch, tokens // tiling.block_m) * spec.heads_q // tiling.heads
    splits = plan.max_splits or cdiv(plan.num_sms, tiles) + 1
    places = min(tiling.block_m, cdiv(tokens, spec.batch)) * tiling.heads * width // ALIGNMENT
    # The threads that each place can have, with one thread block on each SM.
    room = plan.num_sms * WARPGROUP_THREADS // (merges * places)
    lanes = min(pl.next_power_of_2(room + 1) // 2 or 1, pl.next_power_of_2(splits), WARP_THREADS)
    blocks = min(cdiv(places * lanes, WARPGROUP_THREADS), max(_BLOCKS * plan.num_sms // merges, 1))
    return lanes, min(cdiv(splits, lanes), _AT_ONCE), blocks


def combine_splits(
    spec: Spec, plan: AnyPlan, merges: jax.Array, results: Results[jax.Array], interpret: bool
) -> tuple[jax.Array, Lse | None]:
    """Weights each split by its LSE, and writes their sum into the output in place."""
    assert results.partials is not None
    tiling, (_, slot_tokens, _, width) = plan.tiling, results.partials[0].shape
    lanes, at_once, blocks = _block_shape(plan, len(merges), width)
    # The interpreter's stores rewrite the whole output, so it has one thread block.
    grid = (1, 1) if interpret else (len(merges), blocks)
    per_turn, per_row = WARPGROUP_THREADS // lanes, width // ALIGNMENT

    types: tuple[Any, Any] = final_types(spec)  # for the rows' addresses
    out_type, lse_type = types

    def combine(work: WorkTile, partials: _Partials, final: tuple[Ref, ...]) -> None:
        tokens = jnp.minimum(work.q_span - work.token, tiling.block_m)
        count = jnp.where(work.num_splits > 0, tokens * tiling.heads * per_row, 0)

        @pl.loop(lax.axis_index("block") * per_turn, count, step=grid[1] * per_turn)
        def _(first: jax.Array) -> None:
            place, lane = divide(threads.thread_index(), lanes)
            row, column = divide(jnp.minimum(first + place, count - 1), per_row)
            column *= ALIGNMENT

            def load(split: jax.Array) -> tuple[jax.Array, ...]:
                """Its output, and the two terms of its LSE."""
                exists = split < work.num_splits
                slot = work.slot + jnp.where(exists & (split > 0), split - plan.num_sms, 0)
                at = slot * (slot_tokens * tiling.heads) + row
                terms = (threads.load(ref, (at, 0 * at)) for ref in partials[1])
                lse = [jnp.where(exists, term, -jnp.inf) for term in terms]
                return threads.load(partials[0], (at, column), vec_size=ALIGNMENT), *lse

            def add_splits(batch: jax.Array, sums: _Sums) -> _Sums:
                loaded = [load((batch * at_once + n) * lanes + lane) for n in range(at_once)]
                top = functools.reduce(jnp.maximum, [split[1] for split in loaded], sums[0])
                top = threads.reduce("max", top, lanes=lanes)
                rescale = threads.exp(sums[0] - top)
                row_sum, out = sums[1] * rescale, sums[2] * threads.broadcast(rescale, sums[2])
                for values, row_max, log_sum in loaded:
                    weight = threads.exp(row_max - top + log_sum)
                    row_sum, out = row_sum + weight, out + values * threads.broadcast(weight, out)
                return top, row_sum, out

            zeros = threads.constant([0] * ALIGNMENT).astype(jnp.float32)
            zero = threads.take(zeros, [0])
            batches = divide(work.num_splits + at_once * lanes - 1, at_once * lanes)[0]
            top, *sums = lax.fori_loop(0, batches, add_splits, (zero + lowest(spec), zero, zeros))
            row_sum, out = (threads.reduce("sum", x, lanes=lanes, segments=len(x)) for x in sums)
            out *= threads.broadcast(jnp.where(row_sum == 0.0, 0.0, 1.0 / row_sum), out)

            token, head = divide(row, tiling.heads)
            rows = Rows(work, work.token + token, work.q_span, work.head + head, 1)
            stores = (lane == 0) & (first + place < count)
            at: Any = rows.of_queries(out_type, spec.layout_out).first_row()
            _store(final[0], at, column, out.astype(spec.dtype), stores)
            if lse_type is not None:
                at = rows.of_row_stats(lse_type, spec.layout_q).first_row()
                lse = (top, jnp.log(row_sum)) if spec.split_lse else top + jnp.log(row_sum)
                first_column = stores & (column == 0)
                jax.tree.map(lambda ref, x: _store(ref, at, 0 * at, x, first_column), final[1], lse)

    def body(merges: Ref, partials: _Partials, final: tuple[Ref, ...]) -> None:
        def merge(row: jax.Array) -> None:
            combine(read_work_tile(WorkTile, merges, row), partials, final)

        pl.loop(0, len(merges))(merge) if interpret else merge(lax.axis_index("merge"))

    partials, final = jax.tree.map(
        lambda x: x.reshape(-1, x.shape[3]), (results.partials, results[:2])
    )
    final = jax.tree.map(jax.new_ref, final)
    names = "merge", "block"
    launch.kernel(body, "flash_attention_merge", interpret, grid=grid, grid_names=names)(
        merges, partials, final
    )
    return jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), final, results[:2])


def _store(ref: Ref, row: jax.Array, column: jax.Array, x: jax.Array, where: jax.Array) -> None:
    threads.store(ref, (row, column), x, block_rows=ref.shape[0], vec_size=len(x), where=where)
