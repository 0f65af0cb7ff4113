"""The top-k kernel: values become keys, a method selects, and the keys become values again."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa.topk import keys
from pallas_fa.topk.keys import Pair
from pallas_fa.topk.tpu import launch, plans


def forward(
    x: jax.Array, k: int, method: str, interpret: bool, plan: plans.Plan | None = None
) -> Pair:
    chosen = plan or plans.choose(method, len(x), x.shape[1], k)
    stored = keys.storage(x.dtype) if x.dtype == jnp.float16 else x.dtype  # Mosaic loads no float16

    def select(block: jax.Array) -> Pair:
        best, indices = chosen.select(chosen.orient(keys.encode(block, x.dtype)), k)
        if chosen.axis == 0 and x.dtype.itemsize == 4:  # fewer registers before transposing back
            return keys.decode(best, x.dtype, stored).T, indices.T
        return keys.decode(chosen.restore(best), x.dtype, stored), chosen.restore(indices)

    values, indices = launch.map_row_blocks(
        select,
        lax.bitcast_convert_type(x, stored),
        (),
        [(k, stored), (k, jnp.int32)],
        rows=chosen.rows,
        name="top_k",
        interpret=interpret,
    )
    return lax.bitcast_convert_type(values, x.dtype), indices
