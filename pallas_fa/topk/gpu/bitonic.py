"""A bitonic sort of the 64-bit integers that a thread block holds in registers."""

import functools

import jax
import numpy as np
from jax import lax

from pallas_fa._gpu import thread_block, threads
from pallas_fa._gpu.launch import WARP_THREADS
from pallas_fa._gpu.thread_block import ThreadBlock, Wide, larger
from pallas_fa._gpu.threads import add_offsets, broadcast
from pallas_fa._gpu.types import Index, Ref

_LANE_BITS = WARP_THREADS.bit_length() - 1


def sort_block(own: Wide, block: ThreadBlock, buffers: tuple[Ref, Ref]) -> Wide:
    """In falling order, with adjacent ranks in one thread. Each buffer has room for one word each.

    Partners are found in a thread's own registers, by a shuffle in its warp, or through `buffers`.
    """
    share = len(own[0])
    register_bits, thread_bits = share.bit_length() - 1, block.size.bit_length() - 1

    def in_thread(own: Wide, steps: int, rising: jax.Array) -> Wide:
        for step in reversed(range(steps)):
            high, low = (threads.take(x, np.arange(share) ^ 1 << step) for x in own)
            second = threads.constant(np.arange(share) >> step & 1)
            own = larger(own, (high, low), rising != second)
        return own

    def through_smem(own: Wide, mask: jax.Array) -> Wide:
        stripes = np.arange(share) * block.size
        block.sync()
        for buffer, x in zip(buffers, own, strict=True):
            thread_block.update("set", buffer, add_offsets(block.thread, stripes), x)
        block.sync()
        high, low = (threads.load(b, (add_offsets(block.thread ^ mask, stripes),)) for b in buffers)
        return high, low

    def by_shuffle(own: Wide, mask: jax.Array) -> Wide:
        return thread_block.shuffle_xor(own[0], mask), thread_block.shuffle_xor(own[1], mask)

    def merge(merged: Index, own: Wide) -> Wide:
        """Sorts each 2**merged threads."""
        rising = block.thread >> merged & 1

        def across(in_warp: bool, done: jax.Array, own: Wide) -> Wide:
            step = merged - 1 - done
            other = (by_shuffle if in_warp else through_smem)(own, 1 << step)
            return larger(own, other, broadcast(block.thread >> step & 1 ^ rising, own[0]) != 0)

        far = lax.max(merged - _LANE_BITS, 0)
        own = lax.fori_loop(0, far, functools.partial(across, False), own)
        own = lax.fori_loop(far, merged, functools.partial(across, True), own)
        return in_thread(own, register_bits, broadcast(rising, own[0]))

    for merged in range(1, register_bits):
        own = in_thread(own, merged, threads.constant(np.arange(share) >> merged & 1))
    return lax.fori_loop(0, thread_bits + 1, merge, own)
