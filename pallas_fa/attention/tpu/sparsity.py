"""Which blocks a dense mask or segment ids leave empty, and which they leave full."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.tpu import arrays
from pallas_fa.attention.tpu.schedule import count_tiles
from pallas_fa.attention.tpu.tiling import LANES, MASK_KEYS, Tiling

_BUCKETS = 509  # ids that differ modulo this are known to differ


def block_kinds(
    spec: Spec, operands: Operands, bits: jax.Array | None, tiling: Tiling
) -> jax.Array | None:
    """int32 (B, tiles, blocks): `schedule.EMPTY`, `PARTIAL` or `FULL`, for all heads alike."""
    shape = spec.batch, count_tiles(spec, tiling), pl.cdiv(spec.extent_kv, tiling.keys)
    found = [] if bits is None else [_of_mask(bits, tiling, *shape[1:])]
    if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
        rows = jnp.repeat(operands.q_segment_ids, tiling.packed, 1)
        found.append(
            _of_segments(_chunks(rows, tiling.rows), _chunks(operands.kv_segment_ids, tiling.keys))
        )
    if not found:
        return None
    kinds = (
        jnp.broadcast_to(some.astype(jnp.int32) + (some & every), shape) for some, every in found
    )
    return jnp.stack(list(kinds)).min(0)


def _chunks(ids: jax.Array, size: int) -> jax.Array:
    return jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % size)), "edge").reshape(len(ids), -1, size)


def _of_segments(rows: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether some pair of a block may be visible, and whether every pair is. Linear in S."""

    def summary(ids: jax.Array) -> tuple[jax.Array, ...]:
        buckets = jnp.where(ids < 0, -1, ids % _BUCKETS)[..., None] == jnp.arange(_BUCKETS)
        return ids.min(-1), ids.max(-1), buckets.any(-2).astype(jnp.bfloat16)

    (q_low, q_high, q_buckets), (low, high, buckets) = summary(rows), summary(keys)
    q_low, q_high, low, high = q_low[..., None], q_high[..., None], low[:, None], high[:, None]
    some = (q_buckets @ buckets.mT > 0) & (q_low <= high) & (low <= q_high)
    return some, (q_low == high) & (low == q_high)


def _of_mask(bits: jax.Array, tiling: Tiling, tiles: int, blocks: int) -> tuple[jax.Array, ...]:
    """The same, from `arrays.mask_bits`."""
    outer, heads, registers = bits.shape[:3]
    bits = arrays.pad_to(bits, 3, tiles * tiling.rows)
    bits = bits.reshape(outer, heads, registers, tiles, -1)

    def by_block(words: jax.Array) -> jax.Array:
        chunks = (words.mT[..., None] >> jnp.arange(MASK_KEYS // LANES)) & 1 == 1
        chunks = chunks.reshape(outer, tiles, -1)[..., : blocks * tiling.keys // LANES]
        return chunks.reshape(outer, tiles, blocks, -1)

    some, every = jax.lax.reduce_or(bits, (1, 4)), jax.lax.reduce_and(bits, (1, 4))
    return by_block(some).any(-1), by_block(every).all(-1)
