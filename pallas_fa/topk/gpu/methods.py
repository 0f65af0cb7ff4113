"""Selecting from, and sorting, the keys that a subwarp of `lanes` threads holds in registers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_fa._gpu import threads
from pallas_fa._gpu.threads import broadcast
from pallas_fa.topk.keys import MIN_KEY, NO_INDEX, Pair

_TIE = 1 << 16  # counts of larger keys and of ties share a word


def argmax_rounds(own: jax.Array, columns: jax.Array, slots: jax.Array, k: int, lanes: int) -> Pair:
    """The top k keys and their columns. A thread gets the ranks that its `slots` name."""

    def one_round(j: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own, columns, top_keys, top_columns = state
        row_max = threads.reduce("max", own, lanes=lanes)
        tied = jnp.where(own == broadcast(row_max, own), columns, NO_INDEX)
        argmax = threads.reduce("min", tied, lanes=lanes)
        # The column is masked too, or it could win again in a tie with a real MIN_KEY.
        keep = columns != broadcast(argmax, columns)
        return (
            # The scalars go last: as the first choice, Mosaic would make the result unsigned.
            jnp.where(keep, own, MIN_KEY),
            jnp.where(keep, columns, NO_INDEX),
            jnp.where(slots == j, broadcast(row_max, slots), top_keys),
            jnp.where(slots == j, broadcast(argmax, slots), top_columns),
        )

    return lax.fori_loop(np.int32(0), np.int32(k), one_round, (own, columns, slots, slots))[2:]


def radix_select(own: jax.Array, k: int, lanes: int, bits: int) -> Pair:
    """Each key's place among the top k, in the order of their columns, and whether it has one.

    A thread holds adjacent columns. The keys are those of a dtype of `bits` bits.
    """

    def with_bit(bit: jax.Array | np.int32, kth: jax.Array) -> jax.Array:
        tried = kth ^ bit
        count = threads.reduce("sum", threads.count_at_least(own, tried), lanes=lanes)
        return jnp.where(count >= k, tried, kth)

    # A narrower dtype's keys differ only in their sign and their low bits.
    kth = with_bit(MIN_KEY, threads.constant([MIN_KEY]))
    highest, steps = np.int32(1 << bits - 2), np.int32(bits - 1)
    kth = lax.fori_loop(np.int32(0), steps, lambda i, kth: with_bit(highest >> i, kth), kth)
    above, tied = own > broadcast(kth, own), own == broadcast(kth, own)
    flags = above.astype(jnp.int32) + tied.astype(jnp.int32) * _TIE
    ties_taken = broadcast(k - (threads.reduce("sum", flags, lanes=lanes) & _TIE - 1), own)
    before = threads.exclusive_sum(flags, lanes=lanes)
    above_before, ties_before = before & _TIE - 1, before >> _TIE.bit_length() - 1
    chosen = above | tied & (ties_before < ties_taken)
    return above_before + jnp.minimum(ties_before, ties_taken), chosen


def bitonic_sort(own: jax.Array, columns: jax.Array, slots: jax.Array, k: int, lanes: int) -> Pair:
    """The first k slots by falling key, and then by column. `slots` are striped over the lanes."""

    def partner(x: jax.Array, distance: int) -> jax.Array:
        if distance < lanes:
            return threads.shuffle_xor(x, [distance])
        return threads.take(x, np.arange(len(x)) ^ distance // lanes)

    for merged in range(1, (k - 1).bit_length() + 1):
        for step in reversed(range(merged)):
            other, other_columns = partner(own, 1 << step), partner(columns, 1 << step)
            wins = (own > other) | (own == other) & (columns < other_columns)
            keep = wins ^ ((slots >> step ^ slots >> merged) & 1 == 1)
            own, columns = jnp.where(keep, own, other), jnp.where(keep, columns, other_columns)
    return own, columns
