"""The arrays as the kernels take them. XLA makes these, and folds them into their neighbours."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_fa.attention import layouts
from pallas_fa.attention.problem import Ints, Sequences, Spec
from pallas_fa.attention.scans import count_up_to, running_total
from pallas_fa.attention.tpu.schedule import count_tiles
from pallas_fa.attention.tpu.tiling import LANES, MASK_KEYS, Tiling


def as_bits(x: jax.Array) -> jax.Array:
    """A kernel cannot take float16, so it gets the bits and widens them itself."""
    return lax.bitcast_convert_type(x, jnp.int16) if x.dtype == jnp.float16 else x


def result_dtype(spec: Spec) -> DTypeLike:
    return jnp.float32 if spec.dtype == jnp.float16 else spec.dtype


def to_heads(x: jax.Array, layout: str) -> jax.Array:
    """As (sequences or pages, heads, tokens, D). TND counts as one long sequence."""
    if layout.startswith("PA_NZ"):
        return layouts.nz_to_bnbd(layout, x)
    x = x[None] if layout == "TND" else x
    return x if layout in ("BNSD", "PA_BNBD") else x.swapaxes(1, 2)


def from_heads(x: jax.Array, layout: str) -> jax.Array:
    x = x if layout == "BNSD" else x.swapaxes(1, 2)
    return x[0] if layout == "TND" else x


def pack_rows(x: jax.Array, tiling: Tiling) -> jax.Array:
    """From (outer, heads, tokens, ...) to (outer, heads / packed, tokens * packed, ...)."""
    outer, heads, tokens, *rest = x.shape
    x = x.reshape(outer, -1, tiling.packed, tokens, *rest).swapaxes(2, 3)
    return pad_to(x.reshape(outer, heads // tiling.packed, -1, *rest), 2, tiling.block_m)


def unpack_rows(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    outer, heads, _, *rest = x.shape
    x = x[:, :, : spec.extent_q * tiling.packed].reshape(outer, heads, -1, tiling.packed, *rest)
    return x.swapaxes(2, 3).reshape(outer, spec.heads_q, spec.extent_q, *rest)


def row_stats_shape(spec: Spec, tiling: Tiling) -> tuple[int, ...]:
    """The shape of the LSE or delta in a kernel: one float a row, with the rows along the lanes."""
    outer = 1 if spec.layout_q == "TND" else spec.batch
    return outer, spec.heads_q // tiling.packed, count_tiles(spec, tiling), 1, tiling.block_m


def pack_row_stats(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    x = pack_rows(x.reshape(-1, spec.heads_q, spec.extent_q), tiling)
    return pad_to(x, 2, count_tiles(spec, tiling) * tiling.block_m).reshape(
        row_stats_shape(spec, tiling)
    )


def unpack_row_stats(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    rows = unpack_rows(x.reshape(*x.shape[:2], -1), spec, tiling)
    return rows.reshape(layouts.lse_shape(spec))


def key_source(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    """K or V with four axes, and a token axis that copies of whole registers cover."""
    if tiling.token_major:
        x, axis = x[None] if spec.layout_kv == "TND" else x, 1
    else:
        x, axis = to_heads(x, spec.layout_kv), 2
    if not spec.paged and spec.extent_kv % LANES:
        x = pad_to(x, axis, pl.cdiv(spec.extent_kv, tiling.block_n) * tiling.block_n)
    return as_bits(x)


def mask_bits(mask: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    """int32 (B or 1, heads or 1, registers, rows, lanes): bit b of lane l is key 128 b + l."""
    outer, heads, tokens, _ = mask.shape
    words = to_bits(jnp.broadcast_to(mask, (outer, heads, tokens, spec.extent_kv)))
    shape = (outer, max(heads, tiling.packed), spec.extent_q, *words.shape[3:])
    return pack_rows(jnp.broadcast_to(words, shape), tiling).swapaxes(2, 3)


def to_bits(mask: jax.Array) -> jax.Array:
    """From (outer, heads, tokens, keys) to (outer, heads, tokens, registers, lanes)."""
    registers = pl.cdiv(mask.shape[3], MASK_KEYS)
    depth = min(pl.cdiv(mask.shape[3], LANES), MASK_KEYS // LANES)
    mask = pad_to(mask, 3, registers * depth * LANES)
    bits = mask.reshape(*mask.shape[:3], registers, depth, LANES).astype(jnp.int32)
    return (bits << jnp.arange(depth, dtype=jnp.int32)[:, None]).sum(axis=4, dtype=jnp.int32)


def sink_rows(sinks: jax.Array, tiling: Tiling) -> jax.Array:
    """(heads, phases, rows, lanes): each row's sink, for tile t at phase t % phases."""
    period = math.lcm(tiling.block_m, tiling.packed)
    rows = jnp.tile(sinks.reshape(-1, tiling.packed), (1, period // tiling.packed))
    rows = rows.reshape(len(rows), -1, tiling.block_m, 1)
    return jnp.broadcast_to(rows, (*rows.shape[:3], LANES))


def pad_to(x: jax.Array, axis: int, least: int) -> jax.Array:
    widths = [(0, max(least - size, 0) if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if x.shape[axis] < least else x


class Alignment(NamedTuple):
    """Moves one side's ragged sequences to tile edges and back. With no starts, it does nothing."""

    extent: int
    aligned_extent: int
    starts: Ints | None
    aligned_starts: Ints
    lengths: Ints

    def align(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return self._move(x, axis, self.starts, self.aligned_starts, self.aligned_extent, 0.0)

    def unalign(self, x: jax.Array, axis: int = 0, fill: float = 0.0) -> jax.Array:
        return self._move(x, axis, self.aligned_starts, self.starts, self.extent, fill)

    def _move(
        self, x: jax.Array, axis: int, old: Ints | None, new: Ints | None, size: int, fill: float
    ) -> jax.Array:
        if old is None or new is None:
            return x
        place = jnp.arange(size)
        sequence = jnp.maximum(count_up_to(lax.cummax(jnp.asarray(new)), place) - 1, 0)
        token = place - new[sequence]
        real = (token >= 0) & (token < self.lengths[sequence])
        source = jnp.where(real, old[sequence] + token, x.shape[axis])
        return jnp.take(x, source, axis, mode="fill", fill_value=fill)


def alignment(
    spec: Spec, layout: str, extent: int, starts: Ints, lengths: Ints, unit: int
) -> Alignment:
    if not spec.deterministic or layout != "TND":
        return Alignment(extent, extent, None, starts, lengths)
    size = (extent // unit + spec.batch) * unit
    room = (lengths + unit - 1) // unit * unit
    aligned = jnp.clip(running_total(room) - room, 0, size)
    return Alignment(extent, size, starts, aligned, jnp.minimum(lengths, size - aligned))


def align_sequences(
    spec: Spec, sequences: Sequences, tiling: Tiling
) -> tuple[Spec, Sequences, Alignment, Alignment]:
    """The call with each sequence at the edge of a tile and of a block, if it is deterministic.

    Where a sequence lies in a ragged batch would otherwise decide how its sums are grouped.
    """
    side = functools.partial(alignment, spec)
    tokens = tiling.block_m // math.gcd(tiling.block_m, tiling.packed)
    q = side(spec.layout_q, spec.extent_q, sequences.q_start, sequences.q_len, tokens)
    kv = side(spec.layout_kv, spec.extent_kv, sequences.kv_start, sequences.kv_len, tiling.block_n)
    spec = dataclasses.replace(spec, extent_q=q.aligned_extent, extent_kv=kv.aligned_extent)
    sequences = sequences._replace(
        q_start=q.aligned_starts, q_len=q.lengths, kv_start=kv.aligned_starts, kv_len=kv.lengths
    )
    return spec, sequences, q, kv
