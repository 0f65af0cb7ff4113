"""A bias's way through the kernels: by TMA into SMEM a block at a time, and its gradient out.

An axis along which the bias is broadcast is loaded once, and summed over in the gradient.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from pallas_fa._gpu import gmem, smem, tma
from pallas_fa._gpu.barriers import Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref, Scratch
from pallas_fa.attention.gpu.score_operands import WIDEST_BLOCK
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.problem import Spec

_TALLEST_TILE = 128  # queries


def stage_bytes(spec: Spec, rows: int, keys: int) -> int:
    return 0 if spec.bias_dtype is None else rows * keys * spec.bias_dtype.itemsize


def buffer(spec: Spec, stages: int, rows: int, keys: int) -> list[Scratch]:
    """Empty if the call has no bias."""
    return (
        [] if spec.bias_dtype is None else [smem.tile_buffer(stages, rows, keys, spec.bias_dtype)]
    )


def _column(spec: Spec, key: Index) -> Index:
    """A bias with no key axis, and its gradient, are one block wide."""
    assert spec.bias_shape is not None
    return key & (WIDEST_BLOCK - 1) if spec.bias_shape[3] == 1 else key


@dataclasses.dataclass(frozen=True)
class BiasPipeline:
    """A stage holds 64 rows for each of the `Rows` that were loaded, by one block of keys."""

    spec: Spec
    bias: Ref
    buffer: Ref
    pipeline: Pipeline

    def load(self, count: jax.Array, queries: list[Rows], key: Index) -> None:
        """The producer's step."""
        keys, regions = self.buffer.shape[2], [self._region(rows) for rows in queries]
        size = stage_bytes(self.spec, sum(x.tokens * x.heads for x in regions), keys)
        with self.pipeline.producer_tma(count, size) as barrier:
            for index, region in enumerate(regions):
                tile = Tile(self.buffer, self.pipeline.stage(count), ROWS, keys, index * ROWS)
                tma.load(region, tile, barrier, column=_column(self.spec, key))

    def _region(self, rows: Rows) -> Slice:
        batch, heads, tokens, _ = (size > 1 for size in self.bias.shape)
        start = rows.work.sequence * batch, rows.token * tokens, rows.head * heads
        count = rows.stop - rows.token if tokens else 1
        shape = rows.tokens if tokens else 1, rows.heads if heads else 1
        return Slice(self.bias, True, *start, count, *shape)

    def take(self, count: jax.Array, index: Index, queries: Rows) -> jax.Array:
        """A consumer's step: float32 (64, keys), for the `queries` that were loaded at `index`."""
        region, (token, head) = self._region(queries), gmem.row_token_and_head(queries.heads)
        rows = token * (region.heads * (self.bias.shape[2] > 1)) + head * (region.heads > 1)
        stage, keys = self.pipeline.stage(count), self.buffer.shape[2]
        self.pipeline.wait(count)
        values = smem.gather_rows(Tile(self.buffer, stage, ROWS, keys, index * ROWS), rows)
        self.pipeline.release(count)
        return values

    def take_transposed(self, count: jax.Array, first_key: Index) -> jax.Array:
        """float32 (64 keys, 64 queries), from a key of the block."""
        rows = ROWS if self.bias.shape[2] > 1 else 1
        tile = Tile(self.buffer, self.pipeline.stage(count), rows, ROWS, 0, first_key)
        self.pipeline.wait(count)
        values = smem.load_transposed(tile)
        self.pipeline.release(count)
        return values


def new_gradient(spec: Spec) -> Ref:
    """A float32 accumulator, padded to whole tiles so that adding to it needs no bounds."""
    assert spec.bias_shape is not None
    batch, heads, queries, keys = spec.bias_shape
    queries = queries if queries == 1 else round_up(queries, _TALLEST_TILE)
    return jax.new_ref(
        jnp.zeros((batch, heads, queries, round_up(keys, WIDEST_BLOCK)), jnp.float32)
    )


def add_to_gradient(
    spec: Spec, dbias: Ref, queries: Rows, key: Index, dscores: jax.Array, transposed: bool
) -> None:
    place = queries.work.sequence, queries.head, queries.token
    start = [index * (size > 1) for index, size in zip(place, dbias.shape, strict=False)]
    gmem.atomic_add_block(dbias, (*start, _column(spec, key)), dscores, transposed)


def finish_gradient(spec: Spec, dbias: Ref) -> jax.Array:
    assert spec.bias_shape is not None
    total = jax.freeze(dbias)[:, :, : spec.bias_shape[2]] / (1 - spec.dropout_rate)
    keys = spec.bias_shape[3]
    return total.sum(axis=3, keepdims=True) if keys == 1 else total[..., :keys]


def is_broadcast(spec: Spec) -> bool:
    """Whether several scores add to one element of the gradient."""
    scores = spec.batch * spec.heads_q * spec.extent_q * spec.extent_kv
    return math.prod(spec.bias_shape or ()) < scores
