"""Summing each token's rows, in a fixed order."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import threads
from pallas_fa._gpu.launch import WARPGROUP_THREADS
from pallas_fa._gpu.types import Ref

_VECTOR = 8  # a thread's columns: 16 bytes


def combine(
    rows: jax.Array, positions: jax.Array, weights: jax.Array | None, interpret: bool
) -> jax.Array:
    """`sum_j weights[t, j] * rows[positions[t, j]]`, leaving out positions of -1."""
    (tokens, k), width = positions.shape, rows.shape[1]
    vectors = tokens * width // _VECTOR

    def body(inputs: tuple[Ref, Ref, Ref | None], out: Ref) -> None:
        rows, positions, weights = inputs
        index = lax.axis_index("block") * WARPGROUP_THREADS + threads.thread_index()
        own = jnp.minimum(index, vectors - 1)
        token = lax.div(own, np.int32(width // _VECTOR))
        slots = threads.add_offsets(token * k, np.arange(k))
        found = threads.load(positions, (slots,))
        column = threads.broadcast((own - token * (width // _VECTOR)) * _VECTOR, found)
        values = threads.load(rows, (jnp.maximum(found, 0), column), vec_size=_VECTOR)
        # From a register for each slot and column, to one for each column and slot.
        slot_of = np.tile(np.arange(k), _VECTOR)
        values = threads.take(values, slot_of * _VECTOR + np.arange(_VECTOR).repeat(k))
        values = values.astype(jnp.float32)
        if weights is not None:
            values *= threads.take(threads.load(weights, (slots,)).astype(jnp.float32), slot_of)
        values = jnp.where(threads.take(found, slot_of) >= 0, values, 0)
        total = threads.reduce("sum", values, segments=_VECTOR).astype(out.dtype)
        place, where = (own, threads.constant([0])), index < vectors
        threads.store(
            out, place, total, block_rows=WARPGROUP_THREADS, vec_size=_VECTOR, where=where
        )

    out = jax.ShapeDtypeStruct((vectors, _VECTOR), rows.dtype)
    blocks = pl.cdiv(vectors, WARPGROUP_THREADS)
    inputs = rows, positions.ravel(), None if weights is None else weights.ravel()
    (y,) = threads.kernel(body, "moe_combine", interpret, blocks, out_type=[out])(inputs)
    return y.reshape(tokens, width)
