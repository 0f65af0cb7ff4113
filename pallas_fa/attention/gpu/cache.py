"""Where a block of keys lies in a cache of any layout, and what scales it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu.convert import GROUP_ROWS, Group, own_row
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import divide
from pallas_fa._gpu.smem import SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Ref
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.scheduler.block_lists import WORD_BITS
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.scheduler.tiling import has_small_pages
from pallas_fa.attention.gpu.score_operands import element
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Spec
from pallas_fa.attention.sparsity import pad_to_multiple


class Cache[T](NamedTuple):
    """K, V or a latent's rotary part."""

    values: T  # from `tensors.for_kernel`
    scale: T | None = None  # (Nkv or 1, whole panels or 1); or like `values`, with few columns
    outer_scale: T | None = None  # (Nkv or 1, 1): it multiplies a matmul's result, not the values

    def with_outer_scale(self) -> "Cache[T]":
        """Values that are only widened stay exact, and cost the producer a third less."""
        scale: Any = self.scale
        by_head = scale is not None and scale.shape[1:] == (1,)
        return Cache(self.values, None, scale) if by_head else self

    def scaled(self, spec: Spec, work: WorkTile, x: jax.Array) -> jax.Array:
        scale: Any = self.outer_scale
        return x if scale is None else x * element(scale, divide(work.head, spec.group)[0], 0)


def with_scale(spec: Spec, values: jax.Array, scale: jax.Array | None) -> Cache[jax.Array]:
    if scale is not None and scale.ndim == 2 and scale.shape[1] > 1:
        scale = pad_to_multiple(scale, 1, SWIZZLE_COLUMNS)
    elif scale is not None and scale.ndim == 3:  # TND
        scale = scale[None]
    return Cache(tensors.for_kernel(values, spec.layout_kv), scale)


class KeyReader:
    """For one work tile. Keys that no row of its tile sees are not read, but arrive as zeros."""

    def __init__(self, spec: Spec, work: WorkTile, tokens: int, block_table: Ref | None) -> None:
        self.spec, self.work, self.block_table = spec, work, block_table
        self.first_key, stop_key = visible_keys(spec, work, work.token, tokens)
        self.stop_key = jnp.where(work.n_block_max > work.n_block_min, stop_key, 0)
        self.head = jax.lax.div(work.head, spec.group)

    def slice(self, tensor: Ref, key: jax.Array, count: int) -> Slice:
        """So many keys from `key`, which lie in one page."""
        spec, stop = self.spec, self.stop_key
        if spec.left is not None:  # pages before a window may have been freed
            stop = jnp.where(key + count > self.first_key, stop, 0)
        region = tensors.Rows(self.work, key, stop, self.head, count).of_keys(
            tensor, spec.layout_kv
        )
        if self.block_table is None or spec.page_size is None:
            return region
        table, (entry, token) = self.block_table, divide(region.token, spec.page_size)
        entry = jnp.minimum(entry, table.shape[1] - 1)
        page = table[region.batch][entry] if entry.shape else table[region.batch, entry]
        page = jnp.minimum(jnp.maximum(page, 0), tensor.shape[0] - 1)
        return dataclasses.replace(region, batch=page, token=token)

    def groups(
        self,
        cache: Cache[Ref],
        key: jax.Array,
        target: Tile,
        column: int,
        padding: list[jax.Array] | None,
    ) -> list[Group]:
        """A block from `key`, for `convert.copy`. The bits of `padding` are keys to zero."""
        groups, scale, scattered = [], cache.scale, has_small_pages(self.spec)
        for row in range(0, target.rows, GROUP_ROWS):
            first, count = (key + row + own_row(), 1) if scattered else (key + row, GROUP_ROWS)
            source = self.slice(cache.values, first, count)
            rows = dataclasses.replace(target, row=row, rows=GROUP_ROWS)
            group = Group(source, rows, column, scattered=scattered)
            if padding:
                group = group._replace(hidden=padding[row // WORD_BITS] >> row % WORD_BITS)
            if scale is not None and scale.ndim == 2:
                group = group._replace(by_channel=(scale, self.head * (scale.shape[0] > 1)))
            elif scale is not None:
                head = self.head * (scale.shape[1 if source.heads_first else 2] > 1)
                group = group._replace(by_token=dataclasses.replace(source, ref=scale, head=head))
            if self.spec.layout_kv == "PA_NZ":
                pieces = cache.values.shape[1] // self.spec.heads_kv
                source = dataclasses.replace(source, head=self.head * pieces, heads=pieces)
            groups.append(group._replace(source=source))
        return groups
