"""The loaders of a kernel whose tiles are queries and whose blocks are keys. Each is one warp."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu.barriers import Ring
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.smem import SLAB_COLUMNS, Tile
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import L2_BYTES, Item, read_item
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Spec


def for_each_item(items: Any, core: jax.Array, visit: Callable[..., Any], start: Any) -> Any:
    """Runs `carry = visit(item, carry)` down a core's list."""

    def step(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        item = read_item(items, state[0])
        return item.next, visit(item, state[1])

    return lax.while_loop(lambda state: state[0] != NONE, step, (core, start))[1]


def stop_block(item: Item) -> jax.Array:
    """An item with no block runs one of zeros, which keeps the pipeline free of special cases."""
    return jnp.maximum(item.stop, item.first + 1)


@dataclasses.dataclass(frozen=True)
class Feed:
    spec: Spec
    tiling: Tiling
    items: Any
    core: jax.Array
    block_table: Any = None

    def queries(self, tensor: Any, layout: str, buffer: Any, ring: Ring) -> None:
        """Loads each item's tile of Q, or of a tensor shaped like it."""
        tiling, width = self.tiling, tensor.shape[3]
        shape = (tiling.part_tokens, tiling.heads)
        size = windows.copy_size(tiling.tokens * tiling.heads, width)

        def load(item: Item, use: jax.Array) -> jax.Array:
            with ring.copying(use, size) as barrier:
                for part in range(tiling.parts):
                    token = item.token + part * tiling.part_tokens
                    place = (item, token, item.q_len, item.head, shape)
                    tile = Tile(buffer, ring.stage(use), ROWS, width, part * ROWS)
                    windows.copy_in(tensors.query_window(tensor, layout, *place), tile, barrier)
            return use + 1

        ring.close(for_each_item(self.items, self.core, load, jnp.int32(0)))

    def keys(self, tensor: Any, buffer: Any, ring: Ring) -> None:
        """Streams K or V. Keys that no row of the tile sees are not read, but arrive as zeros."""
        spec, keys, width = self.spec, self.tiling.keys, tensor.shape[3]
        chunk = math.gcd(keys, spec.page_size or keys)
        once = self._read_once(tensor)

        def load(item: Item, first_use: jax.Array) -> jax.Array:
            first_key, stop_key = visible_keys(spec, item, item.token, self.tiling.tokens)
            stop_key = jnp.where(item.stop > item.first, stop_key, 0)
            head = lax.div(item.head, spec.group)

            def source(key: jax.Array) -> windows.Window:
                stop = stop_key
                if spec.left is not None:  # pages before a window may have been freed
                    stop = jnp.where(key + chunk > first_key, stop, 0)
                window = tensors.key_window(tensor, spec.layout_kv, item, key, stop, head, chunk)
                return self._in_page(window, spec.page_size) if spec.page_size else window

            def load_block(block: jax.Array, use: jax.Array) -> jax.Array:
                sources = [source(block * keys + row) for row in range(0, keys, chunk)]
                with ring.copying(use, windows.copy_size(keys, width)) as barrier:
                    for index, window in enumerate(sources):
                        tile = Tile(buffer, ring.stage(use), chunk, width, index * chunk)
                        windows.copy_in(window, tile, barrier, once)
                return use + 1

            return lax.fori_loop(item.first, stop_block(item), load_block, first_use)

        ring.close(for_each_item(self.items, self.core, load, jnp.int32(0)))

    def _read_once(self, tensor: Any) -> bool:
        """Whether K and V overflow the L2 cache, and no other tile will want their lines."""
        large = 2 * math.prod(tensor.shape) * tensor.dtype.itemsize > L2_BYTES
        # A row that is not whole cache lines shares its ends with the next head's reader.
        own_lines = tensors.heads_first(self.spec.layout_kv) or tensor.shape[3] % SLAB_COLUMNS == 0
        return large and own_lines and not self.tiling.shares_keys(self.spec)

    def _in_page(self, window: windows.Window, page_size: int) -> windows.Window:
        table, (entry, token) = self.block_table, divide(window.token, page_size)
        entry = jnp.minimum(entry, table.shape[1] - 1)
        page = jnp.minimum(jnp.maximum(table[window.batch, entry], 0), window.ref.shape[0] - 1)
        return dataclasses.replace(window, batch=page, token=token)
