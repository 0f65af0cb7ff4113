"""The TMA producers of the forward and dQ kernels. Each public method is one warp's whole work."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa._gpu import smem, tma
from pallas_fa._gpu.barriers import Edit, Pipeline
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.smem import SWIZZLE_COLUMNS, Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.bias import BiasPipeline
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.gpu.scheduler.work import L2_BYTES, Item, read_item
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands, block_words
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Spec


def for_each_item[T](items: Ref, sm: jax.Array, visit: Callable[[Item, T], T], start: T) -> T:
    """Runs `carry = visit(item, carry)` down this SM's list."""

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        item = read_item(Item, items, state[0])
        return item.next, visit(item, state[1])

    return lax.while_loop(lambda state: state[0] != NONE, step, (sm, start))[1]


def stop_block(item: Item) -> jax.Array:
    """An item with no block runs one of zeros, which keeps the pipeline free of special cases."""
    return jnp.maximum(item.stop, item.first + 1)


def query_rows(tiling: Tiling, item: Item, consumer: Index) -> tensors.Rows:
    token = item.token + consumer * tiling.consumer_tokens
    return tensors.Rows(item, token, item.q_len, item.head, tiling.consumer_tokens, tiling.heads)


def block_at(
    operands: ScoreOperands[Ref], tiling: Tiling, item: Item, index: jax.Array
) -> ListEntry:
    """The block of keys at `index`, which counts from `item.first` to `item.stop`."""
    tile = item.sequence, divide(item.head, tiling.heads)[0], divide(item.token, tiling.tokens)[0]
    return operands.block_at(tile, index)


def zero_padding(tiles: list[Tile], words: list[jax.Array]) -> Edit:
    """Padding may hold NaN, which a weight of 0 would not remove from a matmul."""

    def store() -> None:
        for tile in tiles:
            smem.zero_rows(tile, words)

    return Edit(functools.reduce(operator.or_, words) != 0, store)


@dataclasses.dataclass(frozen=True)
class Producer:
    spec: Spec
    tiling: Tiling
    items: Ref
    sm: jax.Array
    operands: ScoreOperands[Ref]
    block_table: Ref | None = None

    def load_q(self, tensor: Ref, layout: str, buffer: Ref, pipeline: Pipeline) -> None:
        """Loads each item's tile of Q, or of a tensor shaped like it."""
        tiling, width = self.tiling, tensor.shape[3]
        size = tma.load_bytes(tiling.tokens * tiling.heads, width)

        def load(item: Item, count: jax.Array) -> jax.Array:
            with pipeline.producer_tma(count, size) as barrier:
                for consumer in range(tiling.num_consumers):
                    rows = query_rows(tiling, item, consumer)
                    tile = Tile(buffer, pipeline.stage(count), ROWS, width, consumer * ROWS)
                    tma.load(rows.of_queries(tensor, layout), tile, barrier)
            return count + 1

        pipeline.producer_tail(for_each_item(self.items, self.sm, load, jnp.int32(0)))

    def load_kv(
        self,
        tensor: Ref,
        buffer: Ref,
        pipeline: Pipeline,
        padding: Ref | None = None,
        bias: BiasPipeline | None = None,
    ) -> None:
        """Streams K or V, and with it the `bias`.

        Keys that no row of the tile sees are not read, but arrive as zeros. So does `padding`.
        """
        spec, tiling, keys, width = self.spec, self.tiling, self.tiling.keys, tensor.shape[3]
        chunk = math.gcd(keys, spec.page_size or keys)
        once = self._read_once(tensor)

        def load(item: Item, first_count: jax.Array) -> jax.Array:
            first_key, stop_key = visible_keys(spec, item, item.token, tiling.tokens)
            stop_key = jnp.where(item.stop > item.first, stop_key, 0)
            head = lax.div(item.head, spec.group)

            def source(key: jax.Array) -> Slice:
                stop = stop_key
                if spec.left is not None:  # pages before a window may have been freed
                    stop = jnp.where(key + chunk > first_key, stop, 0)
                region = tensors.Rows(item, key, stop, head, chunk).of_keys(tensor, spec.layout_kv)
                return self._in_page(region, spec.page_size) if spec.page_size else region

            def load_block(index: jax.Array, count: jax.Array) -> jax.Array:
                block, edit = block_at(self.operands, tiling, item, index).block, None
                sources = [source(block * keys + row) for row in range(0, keys, chunk)]
                if padding is not None:
                    words = block_words(padding, item.sequence, head, block, keys)
                    edit = zero_padding([Tile(buffer, pipeline.stage(count), keys, width)], words)
                with pipeline.producer_tma(count, tma.load_bytes(keys, width), edit) as barrier:
                    for index_in_block, region in enumerate(sources):
                        row = index_in_block * chunk
                        tile = Tile(buffer, pipeline.stage(count), chunk, width, row)
                        tma.load(region, tile, barrier, once)
                if bias:
                    queries = [query_rows(tiling, item, n) for n in range(tiling.num_consumers)]
                    bias.load(count, queries, block * keys)
                return count + 1

            return lax.fori_loop(item.first, stop_block(item), load_block, first_count)

        count = for_each_item(self.items, self.sm, load, jnp.int32(0))
        pipeline.producer_tail(count)
        if bias:
            bias.pipeline.producer_tail(count)

    def _read_once(self, tensor: Ref) -> bool:
        """Whether K and V overflow the L2 cache, and no other tile will want their lines."""
        large = 2 * math.prod(tensor.shape) * tensor.dtype.itemsize > L2_BYTES
        # A row that is not whole cache lines shares its ends with the next head's reader.
        own_lines = (
            tensors.heads_first(self.spec.layout_kv) or tensor.shape[3] % SWIZZLE_COLUMNS == 0
        )
        return large and own_lines and not self.tiling.shares_keys(self.spec)

    def _in_page(self, region: Slice, page_size: int) -> Slice:
        assert self.block_table is not None
        table, (entry, token) = self.block_table, divide(region.token, page_size)
        entry = jnp.minimum(entry, table.shape[1] - 1)
        page = jnp.minimum(jnp.maximum(table[region.batch, entry], 0), region.ref.shape[0] - 1)
        return dataclasses.replace(region, batch=page, token=token)
