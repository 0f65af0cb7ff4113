"""Takes single heads out of a 16-bit block that lies in VMEM as (tokens, heads, 128).

Two adjacent heads share each 32-bit word there. Mosaic's own transpose of a scratch buffer takes
three to five times the instructions that these strided loads do.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.tpu.tiling import LANES
from pallas_fa.attention.tpu.types import Index, Ref


def fits(buffer: Ref) -> bool:
    return buffer.dtype.itemsize == 2 and buffer.shape[-1] == LANES


def load_heads(buffer: Ref, index: Index, interpret: bool) -> list[jax.Array]:
    """Each head of `buffer[index]`, as (tokens, 128)."""
    if interpret:  # the TPU interpreter cannot bitcast a Ref
        return list(buffer[index].swapaxes(0, 1))
    count, tokens, heads, lanes = buffer.shape
    pairs = buffer.bitcast(jnp.uint32)  # type: ignore[attr-defined]
    words = pairs.reshape(count, tokens * heads // 2, lanes)
    found = []
    for pair in range(heads // 2):
        even, odd = (
            words[index, pl.ds(at, tokens // 2, heads)] for at in (pair, pair + heads // 2)
        )
        # In a register of one head, each word holds an even token and the next.
        found += [even & 0xFFFF | odd << 16, even >> 16 | odd & jnp.uint32(0xFFFF0000)]
    return [pltpu.bitcast(head, buffer.dtype) for head in found]


def zero_outside(buffer: Ref, index: Index, first: Index, stop: Index) -> None:
    """Clears the tokens of `buffer[index]` that are not in [first, stop)."""
    words = pltpu.bitcast(buffer[index], jnp.int32)
    token = lax.broadcasted_iota(jnp.int32, words.shape, 0)
    kept = jnp.where((token >= first) & (token < stop), words, 0)
    buffer[index] = pltpu.bitcast(kept, buffer.dtype)
