"""The top-k methods, as pure functions for a Pallas TPU kernel.

Each takes int32 keys [rows, width] and returns the k best keys of each row and their indices, best
first, ties to the lower index. All are exact for every input. They differ in what they wait for:
a result from across the lanes takes about 80 cycles, time for 160 vector operations.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.topk.keys import LOWEST, NOWHERE
from pallas_fa.topk.tpu import tiles
from pallas_fa.topk.tpu.tiles import LANES, SUBLANES, Pair

_GONE = np.float32(0)  # below every word
_BLOCK = 8  # `rank` holds this many shuffles of a tile in registers
_WORDS_UP_TO = 12  # above this k, one gather of the keys is cheaper than a second reduction each


def masked(keys: jax.Array, k: int) -> Pair:
    """k rounds of the row's maximum, then the lowest index that holds it: two waits a round."""
    high, low = _sorted_words(keys, k)
    peaks, winners = [], []
    for left in reversed(range(k)):
        peaks.append(tiles.across_lanes(high[0]))
        winner, high, low = _take(high, low, peaks[-1], left)
        winners.append(winner)
    return tiles.from_words(tiles.collect(peaks, 1), tiles.collect(winners, 1))


def lifted(keys: jax.Array, k: int) -> Pair:
    """k rounds that overwrite the `argmax`, with every key lifted above the mark: one wait a round.

    The hardware's `argmax` may break a tie either way, which changes no maximum. So it only scouts
    the k maxima, on a copy, and the exact winner of each is found one round behind.
    """
    high, low = _sorted_words(keys, k)
    scout, lane = high, tiles.iota(high.shape[1:], 1)
    peaks, winners = [], []
    for left in reversed(range(k)):
        peaks.append(tiles.across_lanes(scout[0]))
        if left:
            found = jax.lax.argmax(scout[0], 1, jnp.int32)[:, None]
            scout = tiles.advance(scout, lane == found, _GONE, left)
        winner, high, low = _take(high, low, peaks[-1], left)
        winners.append(winner)
    return tiles.from_words(tiles.collect(peaks, 1), tiles.collect(winners, 1))


def _sorted_words(keys: jax.Array, k: int) -> Pair:
    """Each lane's keys as a sorted stack, so a round looks at one tile however wide the row."""
    stack = tiles.cut(keys, 1, LOWEST)
    return tiles.to_words(*tiles.sort_stack(stack, tiles.positions(stack, 1), k))


def _take(
    high: jax.Array, low: jax.Array, peak: jax.Array, left: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The best low word among the heads whose high word is `peak`, and the stacks without it."""
    winner = tiles.across_lanes(jnp.where(high[0] == peak, low[0], _GONE))
    if not left:
        return winner, high, low
    taken = low[0] == winner
    return winner, tiles.advance(high, taken, _GONE, left), tiles.advance(low, taken, _GONE, left)


def masked_transposed(keys: jax.Array, k: int) -> Pair:
    """`masked` on keys [width, rows], giving [k, rows]. No round crosses the lanes.

    Short runs of tiles are sorted first, and a round looks only at the head of each run.
    """
    depth = min(4 if 4 <= k <= 16 else 8, pl.cdiv(len(keys), SUBLANES))
    stack = tiles.cut(tiles.pad(keys, depth * SUBLANES, 0, LOWEST), 0, LOWEST)

    def by_run(x: jax.Array) -> jax.Array:
        runs = x.reshape(-1, depth, *x.shape[1:])
        return jnp.stack([runs[:, i] for i in range(depth)])

    best, where = tiles.sort_stack(by_run(stack), by_run(tiles.positions(stack, 0)), k)
    found: list[Pair] = []
    for left in reversed(range(k)):
        heads = _first_best(best[0], where[0], spent=len(found) >= depth)
        found.append(tiles.settled(_down_sublanes(*tiles.settled(heads))))
        if left:
            taken = where[0] == found[-1][1][None]
            best = tiles.advance(best, taken, LOWEST, left)
            where = tiles.advance(where, taken, NOWHERE, left)
    return tiles.collect([key for key, _ in found], 0), tiles.collect([i for _, i in found], 0)


def _first_best(keys: jax.Array, indices: jax.Array, spent: bool) -> Pair:
    """The best along the leading axis, the first among equals. Neighbours meet, to keep order.

    Once a run may be `spent`, its filler must not win a tie with a real lowest key.
    """
    if len(keys) == 1:
        return keys[0], indices[0]
    paired = len(keys) // 2 * 2
    key, index = (x[:paired].reshape(-1, 2, *x.shape[1:]) for x in (keys, indices))
    wins = key[:, 1] > key[:, 0]
    if spent:
        wins |= index[:, 0] == NOWHERE
    key, index = (jnp.where(wins, x[:, 1], x[:, 0]) for x in (key, index))
    if paired < len(keys):
        key, index = jnp.concatenate([key, keys[-1:]]), jnp.concatenate([index, indices[-1:]])
    return _first_best(key, index, spent)


def _down_sublanes(key: jax.Array, index: jax.Array) -> Pair:
    """The best of a tile's eight sublanes, in all of them."""
    for distance in (1, 2, 4):
        # The hardware rotates one way, a sublane at a time.
        other, place = (pltpu.roll(x, SUBLANES - distance, 0) for x in (key, index))
        wins = (other > key) | ((other == key) & (place < index))
        key, index = jnp.where(wins, other, key), jnp.where(wins, place, index)
    return key, index


def rank(keys: jax.Array, k: int) -> Pair:
    """Each element counts how many beat it, and those that count under k are picked out.

    The cost hardly depends on k, and grows as the square of the width.
    """
    stack = tiles.cut(keys, 1, LOWEST)
    places = tiles.positions(stack, 1)
    ranks = _count_better(stack, min(pl.next_power_of_2(keys.shape[1]), LANES))
    # The lowest key has nothing below it to compare with, so it missed the ties before it.
    ranks = jnp.where(stack == LOWEST, ranks + places, ranks)

    def pick(words: jax.Array) -> jax.Array:
        holders = (jnp.max(jnp.where(ranks == j, words, _GONE), axis=0) for j in range(k))
        return tiles.collect([tiles.across_lanes(x) for x in holders], 1)

    high, low = tiles.to_words(stack, places)
    if k <= _WORDS_UP_TO:
        return tiles.from_words(pick(high), pick(low))
    found = pick(low)
    indices = tiles.from_words(found, found)[1]
    return tiles.gather(keys, indices, 1), indices


def _count_better(stack: jax.Array, size: int) -> jax.Array:
    """For each key, how many of its row's are larger, or equal and earlier.

    Each of the first `size` lanes must meet every other. One side is shuffled within blocks of
    eight lanes and the other is rotated by whole blocks, so 37 moves make 128 meetings.
    """
    lane, places = tiles.iota(stack.shape[1:], 1), tiles.positions(stack, 1)
    block = min(size, _BLOCK)

    def rotate(x: jax.Array, by: int) -> jax.Array:
        if size == LANES:
            return pltpu.roll(x, by % size, 2)
        return tiles.permute_lanes(x[0], (lane - by) & (size - 1))[None]

    def bar(after_other: jax.Array) -> jax.Array:
        """The key to exceed: one less where the other element comes first, and so wins a tie."""
        return jnp.where(after_other, stack - 1, stack)

    def count(total: jax.Array, others: list[jax.Array], bars: jax.Array) -> jax.Array:
        for other in others:  # a chain, because a tree of sums would spill
            total = jnp.where(other[None] > bars, total + 1, total)
        return tiles.settled(total)

    total = zero = jnp.zeros_like(stack)
    for number, tile in enumerate(stack):
        others = [tile, *(tiles.permute_lanes(tile, lane ^ s) for s in range(1, block))]
        start = number * LANES
        for by in range(block, size, block):
            total += rotate(count(zero, others, rotate(bar(places >= start + by), -by)), by)
        own = count(zero, others[:1], bar(places > start + lane)) if len(stack) > 1 else zero
        # Within a block, the top bit of s decides whether lane ^ s comes first.
        for s in (1 << bit for bit in range(block.bit_length() - 1)):
            own = count(own, others[s : 2 * s], bar(places > start + (lane ^ s)))
        total += own
    return total
