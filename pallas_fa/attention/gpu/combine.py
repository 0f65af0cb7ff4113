"""The kernel that combines the partial results of split-KV."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem, launch, registers
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.types import Ref
from pallas_fa.attention.gpu.epilogue import Results, partial_slice, store_final
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.work import Item, read_item
from pallas_fa.attention.gpu.softmax import lowest
from pallas_fa.attention.problem import Spec

_BLOCKS = 2  # thread blocks an SM; more take longer to start than they save
_REGISTERS = 192  # that a thread may fill with loads in flight


def _block_shape(spec: Spec, plan: Plan, merges: int, width: int) -> tuple[int, int]:
    """A thread block's columns, and how many splits it loads at once to hide their latency."""
    tiling = plan.tiling
    tokens = spec.extent_q * (1 if spec.layout_q == "TND" else spec.batch)
    tiles = max(spec.batch, tokens // tiling.tokens) * spec.heads_q // tiling.heads
    likely_splits = plan.max_splits or -(-plan.cores // tiles) + 2
    blocks = _BLOCKS * plan.cores // (merges * tiling.num_consumers)  # for one consumer's rows
    columns = next((n for n in (8, 16, 32, 64) if n * blocks >= width), 128)
    columns = min(columns, width, 32 if likely_splits > 3 * -(-width // 256) else width)
    return columns, min(likely_splits, _REGISTERS // (columns // 2 + 2))


def combine_splits(
    spec: Spec, plan: Plan, results: Results[jax.Array], interpret: bool
) -> Results[jax.Array]:
    """Weights each split by its LSE, and writes their sum into the output in place."""
    tiling, width = plan.tiling, results.out.shape[3]
    merges = jnp.asarray(plan.merges)
    columns, at_once = (width, 2) if interpret else _block_shape(spec, plan, len(merges), width)
    final = jax.tree.map(jax.new_ref, results._replace(partials=None))

    def body(merges: Ref, partials: tuple[Ref, Ref], final: Results[Ref]) -> None:
        consumer, column = lax.axis_index("consumer"), lax.axis_index("columns") * columns
        item = read_item(Item, merges, lax.axis_index("merge"))

        def load(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            exists = index < item.num_splits
            slot = jnp.where(exists & (index > 0), item.slot - plan.cores + index, item.slot)
            rows = item._replace(q_span=jnp.where(exists, item.q_span, 0))
            out, lse = (partial_slice(ref, tiling, rows, consumer, slot) for ref in partials)
            absent = jnp.where(exists, 0.0, -jnp.inf)
            return gmem.load(out, columns, column), gmem.load(lse) + absent

        def add_splits(batch: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            old_max, row_sum, out = carry
            loaded = [load(batch * at_once + index) for index in range(at_once)]
            row_max = functools.reduce(jnp.maximum, [lse for _, lse in loaded], old_max)
            rescale = jnp.exp(old_max - row_max)
            row_sum, out = row_sum * rescale, out * broadcast_rows(rescale, out)
            for values, lse in loaded:
                weight = jnp.exp(lse - row_max)
                row_sum, out = row_sum + weight, out + values * broadcast_rows(weight, out)
            return row_max, row_sum, out

        @pl.when(item.num_splits > 0)
        def _() -> None:
            start = (
                registers.full(lowest(spec)),
                registers.full(0.0),
                registers.full(0.0, columns),
            )
            batches = lax.div(item.num_splits + at_once - 1, at_once)
            row_max, row_sum, out = lax.fori_loop(0, batches, add_splits, start)
            out = out * broadcast_rows(jnp.where(row_sum == 0.0, 0.0, 1.0 / row_sum), out)
            store_final(
                spec, tiling, final, item, consumer, out, row_max + jnp.log(row_sum), column
            )

    launch.kernel(
        body,
        "flash_attention_merge",
        interpret,
        grid=(len(merges), tiling.num_consumers, -(-width // columns)),
        grid_names=("merge", "consumer", "columns"),
    )(merges, results.partials, final)
    return jax.tree.map(jax.freeze, final)
