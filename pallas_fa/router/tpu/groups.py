"""Keeps the choice within the best groups of experts."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.router.problem import Spec
from pallas_fa.router.stages import RETIRED
from pallas_fa.topk.tpu import tiles


def retire_losers(spec: Spec, scores: jax.Array, keys: jax.Array, axis: int) -> jax.Array:
    """`keys`, with the experts of losing groups below all others. Experts lie along `axis`."""
    stack, size = tiles.cut(scores, axis, -jnp.inf), tiles.TILE[axis]
    places = tiles.positions(stack, axis)
    spans = [(at, at + spec.group_size) for at in range(0, spec.experts, spec.group_size)]

    def inside(start: int, end: int, of: slice | int) -> jax.Array:
        return (places[of] >= start) & (places[of] < end)

    totals = []
    for start, end in spans:
        covering = slice(start // size, -(-end // size))
        members = stack[covering]
        if start % size or end % size:
            members = jnp.where(inside(start, end, covering), members, -jnp.inf)
        totals.append(_best_two(members, axis))
    losing = _losing(totals, spec.top_groups, axis)

    parts = list(tiles.cut(keys, axis, RETIRED))
    for (start, end), loses in zip(spans, losing, strict=True):
        for t in range(start // size, -(-end // size)):
            whole = start <= t * size and (t + 1) * size <= end
            parts[t] = jnp.where(
                loses if whole else loses & inside(start, end, t), RETIRED, parts[t]
            )
    return jax.lax.slice_in_dim(jnp.concatenate(parts, axis), 0, spec.experts, axis=axis)


def _best_two(members: jax.Array, axis: int) -> jax.Array:
    """The sum of the two largest of some tiles, all along `axis`. NaN counts as -inf."""
    first, second = members[0], jnp.full_like(members[0], -jnp.inf)
    for tile in members[1:]:
        first, second = jnp.maximum(first, tile), jnp.maximum(second, jnp.minimum(first, tile))
    peak = tiles.spread(jnp.max, first, axis)
    holds = first == peak
    twice = tiles.spread(jnp.sum, jnp.where(holds, np.float32(1), np.float32(0)), axis) > 1
    runner_up = tiles.spread(jnp.max, jnp.where(holds, second, first), axis)
    total = peak + jnp.where(twice, peak, runner_up)
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


def _losing(totals: list[jax.Array], kept: int, axis: int) -> list[jax.Array]:
    """For each group, whether `kept` others beat it. Ties go to the lower group."""
    packed = tiles.cut(tiles.collect(totals, axis), axis, -jnp.inf)
    numbers = tiles.positions(packed, axis)
    ranks = jnp.zeros_like(numbers)
    for g, total in enumerate(totals):
        beats = (total[None] > packed) | ((total[None] == packed) & (numbers > g))
        ranks = jnp.where(beats, ranks + 1, ranks)
    # The last group that is kept sets the bar for all.
    last = ranks == kept - 1
    bar, number = (
        tiles.spread(jnp.max, jnp.max(jnp.where(last, x, -jnp.inf), axis=0), axis)
        for x in (packed, numbers.astype(jnp.float32))
    )
    return [(total < bar) | ((total == bar) & (number < g)) for g, total in enumerate(totals)]
