"""Group-limited routing: only the experts of the top groups can be chosen."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa._math import cdiv
from pallas_fa.router.problem import Spec
from pallas_fa.topk.keys import MIN_KEY
from pallas_fa.topk.tpu import tiles


def mask_losing_groups(spec: Spec, scores: jax.Array, keys: jax.Array, axis: int) -> jax.Array:
    """`keys`, with the experts of losing groups at MIN_KEY. Experts lie along `axis`."""
    stack, size = tiles.split(scores, axis, -jnp.inf), tiles.TILE[axis]
    positions = tiles.positions(stack, axis)
    spans = [(at, at + spec.group_size) for at in range(0, spec.experts, spec.group_size)]

    def inside(start: int, end: int, of: slice | int) -> jax.Array:
        return (positions[of] >= start) & (positions[of] < end)

    sums = []
    for start, end in spans:
        covering = slice(start // size, cdiv(end, size))
        members = stack[covering]
        if start % size or end % size:
            members = jnp.where(inside(start, end, covering), members, -jnp.inf)
        if spec.group_score == "max":
            sums.append(tiles.all_reduce(jnp.max, jnp.max(members, axis=0), axis))
        else:
            sums.append(_top2_sum(members, axis))
    losing = _losing(sums, spec.top_groups, axis)

    key_tiles = list(tiles.split(keys, axis, MIN_KEY))
    for (start, end), loses in zip(spans, losing, strict=True):
        for t in range(start // size, cdiv(end, size)):
            whole = start <= t * size and (t + 1) * size <= end
            key_tiles[t] = jnp.where(
                loses if whole else loses & inside(start, end, t), MIN_KEY, key_tiles[t]
            )
    return jax.lax.slice_in_dim(jnp.concatenate(key_tiles, axis), 0, spec.experts, axis=axis)


def _top2_sum(members: jax.Array, axis: int) -> jax.Array:
    """The sum of the two largest of some tiles, repeated along `axis`. NaN counts as -inf."""
    first, second = members[0], jnp.full_like(members[0], -jnp.inf)
    for tile in members[1:]:
        first, second = jnp.maximum(first, tile), jnp.maximum(second, jnp.minimum(first, tile))
    largest = tiles.all_reduce(jnp.max, first, axis)
    is_max = first == largest
    twice = tiles.all_reduce(jnp.sum, jnp.where(is_max, np.float32(1), np.float32(0)), axis) > 1
    runner_up = tiles.all_reduce(jnp.max, jnp.where(is_max, second, first), axis)
    total = largest + jnp.where(twice, largest, runner_up)
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


def _losing(sums: list[jax.Array], kept: int, axis: int) -> list[jax.Array]:
    """For each group, whether `kept` others beat it. Ties go to the lower group."""
    packed = tiles.split(tiles.join(sums, axis), axis, -jnp.inf)
    group_ids = tiles.positions(packed, axis)
    ranks = jnp.zeros_like(group_ids)
    for g, total in enumerate(sums):
        beats = (total[None] > packed) | ((total[None] == packed) & (group_ids > g))
        ranks = jnp.where(beats, ranks + 1, ranks)
    # Compare every group with the last one that is kept.
    last = ranks == kept - 1
    cutoff, last_id = (
        tiles.all_reduce(jnp.max, jnp.max(jnp.where(last, x, -jnp.inf), axis=0), axis)
        for x in (packed, group_ids.astype(jnp.float32))
    )
    return [(total < cutoff) | ((total == cutoff) & (last_id < g)) for g, total in enumerate(sums)]
