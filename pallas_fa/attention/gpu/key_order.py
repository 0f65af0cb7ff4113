"""The kernel that puts each query's list of keys in rough order, by one counting sort."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import thread_block, threads
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, WARPGROUP_WARPS, divide
from pallas_fa._gpu.threads import add_offsets, broadcast
from pallas_fa._gpu.types import Ref
from pallas_fa._math import cdiv

_BUCKETS = WARPGROUP_THREADS  # the last is for unused slots
_MOST_ROUNDS = 32  # slots of a thread. A longer list is ordered in pieces.


def in_rough_order(lists: jax.Array, max_kv: int, interpret: bool) -> jax.Array:
    """For int32 (queries, slots). Entries that are negative, or far past `max_kv`, go last."""
    queries, slots = lists.shape
    rounds = min(cdiv(slots, WARPGROUP_THREADS), _MOST_ROUNDS)
    size, bucket_keys = rounds * WARPGROUP_THREADS, cdiv(max_kv, _BUCKETS - 1)

    def body(source: Ref, out: Ref, counters: Ref, warp_sums: Ref) -> None:
        block = thread_block.ThreadBlock(WARPGROUP_THREADS, warp_sums)
        thread, (query, piece) = block.thread, divide(lax.axis_index("block"), cdiv(slots, size))
        slot = add_offsets(thread + piece * size, np.arange(rounds) * WARPGROUP_THREADS)
        query += 0 * slot
        key = threads.load(source, (query, jnp.minimum(slot, slots - 1)))
        key = jnp.where(slot < slots, key, -1)
        bucket = jnp.where(key < 0, _BUCKETS - 1, divide(key, bucket_keys)[0])
        bucket = jnp.minimum(bucket, _BUCKETS - 1)
        own = [(0 * thread + warp, thread) for warp in range(WARPGROUP_WARPS)]

        def set_counters(values: list[jax.Array]) -> None:
            for at, value in zip(own, values, strict=False):
                threads.store(counters, at, value, block_rows=WARPGROUP_WARPS)
            block.sync()

        set_counters([0 * thread] * WARPGROUP_WARPS)
        ticket = threads.take_tickets(counters, bucket)
        block.sync()
        counts = [threads.load(counters, at) for at in own]
        first = block.exclusive_sum(sum(counts[1:], counts[0])) + piece * size
        set_counters(list(itertools.accumulate(counts, initial=first)))
        place = ticket + threads.load(counters, (broadcast(thread >> 5, bucket), bucket))
        threads.store(out, (query, place), key, block_rows=1, where=place < slots)

    counters = plgpu.SMEM((WARPGROUP_WARPS, _BUCKETS), jnp.int32)
    (ordered,) = threads.kernel(
        body,
        "order_keys",
        interpret,
        queries * cdiv(slots, size),
        out_type=[jax.ShapeDtypeStruct(lists.shape, jnp.int32)],
        scratch_types=[counters, thread_block.vector(WARP_THREADS)],
    )(lists)
    return ordered
