"""The top-k methods, as pure functions for a Pallas TPU kernel.

Each takes int32 keys [rows, width] and returns the k best keys of each row and their indices, best
first, ties to the lower index. All are exact for every input. They differ in how many dependent
cross-lane (XLU) reductions they make: each takes about 80 cycles, or 160 vector operations.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.topk.keys import MIN_KEY, NO_INDEX, Pair
from pallas_fa.topk.tpu import tiles
from pallas_fa.topk.tpu.tiles import LANES, SUBLANES

_MASKED = np.float32(0)  # below every result of `tiles.to_floats`
_BLOCK = 8  # `rank` holds this many shuffles of a tile in registers
_MAX_K_WITHOUT_GATHER = 12  # above it, one gather of the keys beats a second reduction for each


def masked(keys: jax.Array, k: int) -> Pair:
    """k rounds of the row max, then the lowest index that holds it: two XLU latencies each."""
    high, low = _sorted_floats(keys, k)
    maxima, winners = [], []
    for left in reversed(range(k)):
        maxima.append(tiles.lane_max(high[0]))
        winner, high, low = _pop_max(high, low, maxima[-1], left)
        winners.append(winner)
    return tiles.from_floats(tiles.join(maxima, 1), tiles.join(winners, 1))


def lifted(keys: jax.Array, k: int) -> Pair:
    """k rounds that mask the `argmax` with 0, every key lifted above that: one XLU latency each.

    The hardware's `argmax` may break a tie either way, which changes no maximum. So it only finds
    the k maxima, on a copy, and the exact index of each is found one round behind.
    """
    high, low = _sorted_floats(keys, k)
    lookahead, lane = high, tiles.iota(high.shape[1:], 1)
    maxima, winners = [], []
    for left in reversed(range(k)):
        maxima.append(tiles.lane_max(lookahead[0]))
        if left:
            found = jax.lax.argmax(lookahead[0], 1, jnp.int32)[:, None]
            lookahead = tiles.pop(lookahead, lane == found, _MASKED, left)
        winner, high, low = _pop_max(high, low, maxima[-1], left)
        winners.append(winner)
    return tiles.from_floats(tiles.join(maxima, 1), tiles.join(winners, 1))


def _sorted_floats(keys: jax.Array, k: int) -> Pair:
    """Each lane's keys as a sorted stack, so a round looks at one tile however wide the row."""
    stack = tiles.split(keys, 1, MIN_KEY)
    return tiles.to_floats(*tiles.sort_stack(stack, tiles.positions(stack, 1), k))


def _pop_max(
    high: jax.Array, low: jax.Array, row_max: jax.Array, left: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest `low` among the heads whose `high` is `row_max`, and the stacks without it."""
    winner = tiles.lane_max(jnp.where(high[0] == row_max, low[0], _MASKED))
    if not left:
        return winner, high, low
    taken = low[0] == winner
    return (
        winner,
        tiles.pop(high, taken, _MASKED, left),
        tiles.pop(low, taken, _MASKED, left),
    )


def masked_transposed(keys: jax.Array, k: int) -> Pair:
    """`masked` on keys [width, rows], giving [k, rows]. No round crosses the lanes.

    Short runs of tiles are sorted first, and a round looks only at the head of each run.
    """
    depth = min(4 if 4 <= k <= 16 else 8, pl.cdiv(len(keys), SUBLANES))
    stack = tiles.split(tiles.pad(keys, depth * SUBLANES, 0, MIN_KEY), 0, MIN_KEY)

    def by_run(x: jax.Array) -> jax.Array:
        runs = x.reshape(-1, depth, *x.shape[1:])
        return jnp.stack([runs[:, i] for i in range(depth)])

    best, where = tiles.sort_stack(by_run(stack), by_run(tiles.positions(stack, 0)), k)
    found: list[Pair] = []
    for left in reversed(range(k)):
        heads = _tree_argmax(best[0], where[0], exhausted=len(found) >= depth)
        found.append(tiles.fusion_barrier(_sublane_argmax(*tiles.fusion_barrier(heads))))
        if left:
            taken = where[0] == found[-1][1][None]
            best = tiles.pop(best, taken, MIN_KEY, left)
            where = tiles.pop(where, taken, NO_INDEX, left)
    return tiles.join([key for key, _ in found], 0), tiles.join([i for _, i in found], 0)


def _tree_argmax(keys: jax.Array, indices: jax.Array, exhausted: bool) -> Pair:
    """The best along the leading axis, the first among equals. A tree of adjacent pairs.

    Once a run may be `exhausted`, its padding must not win a tie with a real lowest key.
    """
    if len(keys) == 1:
        return keys[0], indices[0]
    paired = len(keys) // 2 * 2
    key, index = (x[:paired].reshape(-1, 2, *x.shape[1:]) for x in (keys, indices))
    wins = key[:, 1] > key[:, 0]
    if exhausted:
        wins |= index[:, 0] == NO_INDEX
    key, index = (jnp.where(wins, x[:, 1], x[:, 0]) for x in (key, index))
    if paired < len(keys):
        key, index = jnp.concatenate([key, keys[-1:]]), jnp.concatenate([index, indices[-1:]])
    return _tree_argmax(key, index, exhausted)


def _sublane_argmax(key: jax.Array, index: jax.Array) -> Pair:
    """The best of a tile's eight sublanes, in all of them."""
    for distance in (1, 2, 4):
        # The hardware rotates one way, a sublane at a time.
        other, place = (pltpu.roll(x, SUBLANES - distance, 0) for x in (key, index))
        wins = (other > key) | ((other == key) & (place < index))
        key, index = jnp.where(wins, other, key), jnp.where(wins, place, index)
    return key, index


def rank(keys: jax.Array, k: int) -> Pair:
    """Rank selection: each element counts how many beat it, and ranks under k are picked out.

    The cost hardly depends on k, and grows as the square of the width.
    """
    stack = tiles.split(keys, 1, MIN_KEY)
    positions = tiles.positions(stack, 1)
    ranks = _count_better(stack, min(pl.next_power_of_2(keys.shape[1]), LANES))
    # The lowest key has nothing below it to compare with, so it missed the ties before it.
    ranks = jnp.where(stack == MIN_KEY, ranks + positions, ranks)

    def pick(packed: jax.Array) -> jax.Array:
        holders = (jnp.max(jnp.where(ranks == j, packed, _MASKED), axis=0) for j in range(k))
        return tiles.join([tiles.lane_max(x) for x in holders], 1)

    high, low = tiles.to_floats(stack, positions)
    if k <= _MAX_K_WITHOUT_GATHER:
        return tiles.from_floats(pick(high), pick(low))
    found = pick(low)
    indices = tiles.from_floats(found, found)[1]
    return tiles.gather(keys, indices, 1), indices


def _count_better(stack: jax.Array, size: int) -> jax.Array:
    """For each key, how many of its row's are larger, or equal and earlier.

    Each of the first `size` lanes is compared with every other. One side is shuffled within blocks
    of eight lanes and the other is rotated by whole blocks, so 37 permutes give 128 comparisons.
    """
    lane, positions = tiles.iota(stack.shape[1:], 1), tiles.positions(stack, 1)
    block = min(size, _BLOCK)

    def rotate(x: jax.Array, by: int) -> jax.Array:
        if size == LANES:
            return pltpu.roll(x, by % size, 2)
        return tiles.permute_lanes(x[0], (lane - by) & (size - 1))[None]

    def limit(after_other: jax.Array) -> jax.Array:
        """The key to exceed: one less where the other element comes first, and so wins a tie."""
        return jnp.where(after_other, stack - 1, stack)

    def count(total: jax.Array, others: list[jax.Array], limits: jax.Array) -> jax.Array:
        for other in others:  # a chain, because a tree of sums would spill
            total = jnp.where(other[None] > limits, total + 1, total)
        return tiles.fusion_barrier(total)

    total = zero = jnp.zeros_like(stack)
    for number, tile in enumerate(stack):
        others = [tile, *(tiles.permute_lanes(tile, lane ^ s) for s in range(1, block))]
        start = number * LANES
        for by in range(block, size, block):
            total += rotate(count(zero, others, rotate(limit(positions >= start + by), -by)), by)
        own = count(zero, others[:1], limit(positions > start + lane)) if len(stack) > 1 else zero
        # Within a block, the top bit of s decides whether lane ^ s comes first.
        for s in (1 << bit for bit in range(block.bit_length() - 1)):
            own = count(own, others[s : 2 * s], limit(positions > start + (lane ^ s)))
        total += own
    return total
