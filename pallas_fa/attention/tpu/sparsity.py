"""Block sparsity as the kernels read it: one number for each block."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.sparsity import Occupancy, intersect, of_segments
from pallas_fa.attention.tpu import arrays
from pallas_fa.attention.tpu.schedule import count_tiles
from pallas_fa.attention.tpu.tiling import LANES, MASK_KEYS, Tiling

_BLOOM_WORDS = 16  # a block is large here, and holds many ids


def block_kinds(
    spec: Spec, operands: Operands, bits: jax.Array | None, tiling: Tiling
) -> jax.Array | None:
    """int32 (B, tiles, blocks): `schedule.EMPTY`, `PARTIAL` or `FULL`, for all heads alike."""
    shape = spec.batch, count_tiles(spec, tiling), pl.cdiv(spec.extent_kv, tiling.block_n)
    found = [] if bits is None else [_of_mask(bits, tiling, *shape[1:])]
    if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
        rows = jnp.repeat(operands.q_segment_ids, tiling.packed, 1)
        block = tiling.block_m, tiling.block_n
        found.append(of_segments(rows, operands.kv_segment_ids, *block, _BLOOM_WORDS))
    if not found:
        return None
    nonempty, full = (x[:, 0] for x in intersect(found))
    return jnp.broadcast_to(nonempty.astype(jnp.int32) + (nonempty & full), shape)


def _of_mask(bits: jax.Array, tiling: Tiling, tiles: int, blocks: int) -> Occupancy:
    """From `arrays.mask_bits`."""
    outer, heads, registers = bits.shape[:3]
    bits = arrays.pad_to(bits, 3, tiles * tiling.block_m)
    bits = bits.reshape(outer, heads, registers, tiles, -1)

    def by_block(words: jax.Array) -> jax.Array:
        chunks = (words.mT[..., None] >> jnp.arange(MASK_KEYS // LANES)) & 1 == 1
        chunks = chunks.reshape(outer, tiles, -1)[..., : blocks * tiling.block_n // LANES]
        return chunks.reshape(outer, 1, tiles, blocks, -1)

    some, every = jax.lax.reduce_or(bits, (1, 4)), jax.lax.reduce_and(bits, (1, 4))
    return Occupancy(by_block(some).any(-1), by_block(every).all(-1))
