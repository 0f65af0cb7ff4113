"""Applies a call's optional operands to one block of scores, in either kernel."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention import dropout
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.scores import ScoreMod
from pallas_fa.attention.tpu import mask
from pallas_fa.attention.tpu.operands import Optional
from pallas_fa.attention.tpu.softmax import lanes_to_rows, tile_lanes
from pallas_fa.attention.tpu.tiling import LANES, tree_period
from pallas_fa.attention.tpu.types import Heads, Index, Ref


def load_columns(inputs: Optional[Ref], columns: dict[str, Ref], rows: pl.Slice) -> None:
    """Spreads each row's values over the lanes, once for all the blocks of a work tile."""
    if inputs.by_row is None:
        return
    for number, name in enumerate(sorted(columns)):
        buffer, words = columns[name], inputs.by_row[:, rows][..., number : number + 1]
        words = jnp.broadcast_to(words, (*words.shape[:2], LANES))
        buffer[:, rows] = lax.bitcast_convert_type(words, buffer.dtype)


def zero_padding(blocks: tuple[Ref, ...], real: Ref) -> None:
    """Clears the padding keys of blocks (heads, keys, D): a prob of 0 does not cancel a NaN."""
    for head in range(blocks[0].shape[0]):
        ones = lanes_to_rows(real[head % real.shape[0]]).astype(jnp.bfloat16)
        # A word holds two keys, and bit 7 of a bfloat16 is set in 1 and not in 0.
        low_bits = (pltpu.bitcast(ones, jnp.int32) >> 7) & 0x10001
        kept = (low_bits << 16) - low_bits
        for block in blocks:
            words = pltpu.bitcast(block[head], jnp.int32)
            block[head] = pltpu.bitcast(words & tile_lanes(kept, words), block.dtype)


@dataclasses.dataclass(frozen=True)
class Block:
    """Some `heads` and `rows` of a tile, against the `part` of a block that starts at `key`."""

    spec: Spec
    inputs: Optional[Ref]
    columns: dict[str, Ref]
    streams: dict[str, Ref]
    heads: Heads
    rows: pl.Slice
    part: pl.Slice
    key: Index

    def _column(self, name: str, like: jax.Array) -> jax.Array:
        buffer = self.columns[name]
        return tile_lanes(buffer[self.heads if buffer.shape[0] > 1 else 0, self.rows], like)

    def _stream(self, name: str) -> jax.Array:
        buffer = self.streams[name]
        heads = self.heads if buffer.shape[0] > 1 else 0
        x = buffer[heads, self.rows if buffer.shape[1] > 1 else slice(None), self.part]
        return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x

    def _keys(self) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, (1, self.part.size), 1) + self.key

    def dequantise(self, name: str, qk: jax.Array) -> jax.Array:
        if name in self.streams:
            return qk * self._stream(name)
        return qk * self._column(name, qk) if name in self.columns else qk

    def scores(self, qk: jax.Array, mod: ScoreMod) -> tuple[jax.Array, jax.Array]:
        """The results of `mod.add`, before the masks, and of `mod.cap`."""
        bias, alibi = self._stream("bias") if "bias" in self.streams else None, None
        if "slope" in self.columns:
            position, slope = (self._column(name, qk) for name in ("position", "slope"))
            keys = self._stream("position") if "position" in self.streams else self._keys()
            alibi = slope, position - keys
        capped = mod.cap(qk)
        return mod.add(capped, bias, alibi), capped

    def visible(self, like: jax.Array) -> list[jax.Array]:
        """One array for each mask that is not a range."""
        found = []
        if self.inputs.mask is not None:
            found.append(mask.read_bits(self.inputs.mask, self.heads, self.rows, self.key, like))
        if "segment" in self.streams:
            found.append(self._column("segment", like) == self._stream("segment"))
        if self.spec.by_depth:
            first, stop = (self._column(name, like) for name in ("first_key", "stop_key"))
            found.append((first <= self._keys()) & (self._keys() < stop))
        if self.inputs.tree is not None:
            where = self.heads, self.rows, self.key, like, tree_period(self.spec)
            earlier = self._keys() < self._column("first_draft", like)
            found.append(earlier | mask.read_bits(self.inputs.tree, *where))
        return [jnp.broadcast_to(x, like.shape) for x in found]

    def keep(self, like: jax.Array) -> jax.Array | None:
        """The probs that dropout keeps, if there is any."""
        if "dropout_mask" in self.streams:
            return jnp.broadcast_to(self._stream("dropout_mask"), like.shape) != 0
        if "key_seed" not in self.columns:
            return None
        by_key = dropout.counter(self._column("key_seed", like), self._keys(), dropout.KEY_STEP)
        by_query = self._column("query_counter", like)
        return dropout.keep_by_counters(by_query, by_key, self.spec.dropout_rate)

    def for_values(self, probs: jax.Array) -> jax.Array:
        """The probs as the PV matmul takes them. The epilogue divides by 1 - dropout_rate."""
        if (keep := self.keep(probs)) is not None:
            probs = jnp.where(keep, probs, 0)
        if "v_scale" in self.streams:  # an unused slot's scale may be NaN
            probs = jnp.where(probs == 0, 0, probs * self._stream("v_scale"))
        return probs
