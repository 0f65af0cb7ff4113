"""Decays between a chunk's tokens, for each channel, as factors that go inside a matmul.

With G the running sum of g, exp(Gᵢ - Gⱼ) is exp(Gᵢ - Gₘ) · exp(Gₘ - Gⱼ), and neither factor is over
1 if m lies between j and i. So the first level takes the pairs that straddle the chunk's middle,
the next those that straddle the middle of a half, and so on. As soon as no half decays so much that
a factor could overflow, a last level takes all that are left. Gentle decays need only that one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import registers, smem
from pallas_fa._gpu.registers import row_index
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.delta_rule.gpu import sums
from pallas_fa.delta_rule.problem import CHUNK


class Level(NamedTuple):
    half: jax.Array  # of the blocks that it cuts the chunk into
    last: jax.Array
    limit: float  # log2 of the largest factor

    def _block_start(self) -> jax.Array:
        return row_index() & (-2 * self.half)

    def later(self, log_decay: Tile) -> jax.Array:
        """The factors of a pair's later token. Their reciprocals are those of its earlier one."""
        middle = smem.gather_rows(log_decay, self._block_start() + (self.half - 1))
        exponent = smem.gather_rows(log_decay, row_index()) - middle
        return jnp.exp2(jnp.clip(exponent, -self.limit, self.limit))

    def mask(self, pairs: jax.Array, diagonal: Index = 1) -> jax.Array:
        """Keeps this level's pairs, in which the row is the later token."""
        start = self._block_start()
        stop = jnp.where(
            registers.per_row(self.last) != 0,
            row_index() + diagonal,
            start + (row_index() & self.half),
        )
        return registers.mask_columns(pairs, start, stop, 0.0)


def accumulate(g: Tile, ref: Ref, slot: Index, limit: float) -> jax.Array:
    """Turns g into G, for the whole warpgroup, and returns how many levels precede the last."""
    steep = sums.accumulate_channels(g, ref, slot, (32, 16, 8, 4), limit)
    return sum(steep, steep[-1])  # halves of 2 are not tried, and one token is never too steep


def fold[T](depth: jax.Array, limit: float, add: Callable[[Level, T], T], total: T) -> T:
    def step(index: jax.Array, total: T) -> T:
        return add(Level(CHUNK // 2 >> index, (index == depth).astype(jnp.int32), limit), total)

    return lax.fori_loop(0, depth + 1, step, total)


def to_edges(log_decay: Tile) -> tuple[jax.Array, jax.Array]:
    """The decay from the chunk's start through each token, and from after it to the end."""
    own = smem.gather_rows(log_decay, row_index())
    total = smem.gather_rows(log_decay, registers.per_row(jnp.int32(CHUNK - 1)))
    return jnp.exp2(own), jnp.exp2(total - own)
