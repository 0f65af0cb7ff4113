"""Top k for a large k: a thread block takes a row, and reads it twice.

The first pass makes a histogram of the keys' leading bits, which shows the bin of the k-th key. The
second marks each column as above that bin, in it, or below. Only the columns in it are read again,
to narrow it down to one key. If they are too many for SMEM, more passes over the row narrow it
first. The marks then give the chosen columns in rising order, so no result depends on timing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa import backends
from pallas_fa._gpu import thread_block, threads
from pallas_fa._gpu.lanes import maximum as warp_max
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, divide, round_up
from pallas_fa._gpu.thread_block import ThreadBlock, count_bits, update
from pallas_fa._gpu.threads import MAX_VEC_SIZE, add_offsets, broadcast
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.topk import keys
from pallas_fa.topk.gpu.bitonic import sort_block
from pallas_fa.topk.keys import MIN_KEY, NO_INDEX, Pair

MAX_K = 4096
MAX_WIDTH = 1 << 19  # whose marks take 128 KiB of SMEM
_MAX_THREADS = 1024  # of a block; and of an SM, with the registers that this kernel takes
_DIGIT_BITS = 12
_RUN = 4  # adjacent columns that a thread loads. Their marks fill a byte.
_RUNS = 4  # that a thread has in flight
_WORD_COLUMNS = 16
_INSIDE, _ABOVE = 1, 2  # a column's mark, in two bits
_ALL_INSIDE = 0x55555555
_COUNT_BITS = MAX_K.bit_length()  # counts of both marks share a word, with those above lowest

type _Visit = Callable[[jax.Array, jax.Array, jax.Array | None], None]  # keys, places, which exist


class _Bin(NamedTuple):
    """The 2**bits keys from `high` down. Of the row's `size` in it, `need` are among the top k."""

    high: jax.Array
    bits: jax.Array
    size: jax.Array
    need: jax.Array

    @property
    def low(self) -> jax.Array:
        return jnp.where(self.bits == 32, MIN_KEY, self.high - ((1 << (self.bits & 31)) - 1))

    def unsettled(self, room: int = 0) -> jax.Array:
        return (self.size > jnp.maximum(self.need, room)) & (self.bits > 0)

    def marks(self, own: jax.Array) -> jax.Array:
        return jnp.where(own <= self.high, (own >= self.low).astype(jnp.int32), _ABOVE)


@dataclasses.dataclass(frozen=True)
class _Row:
    source: Ref
    dtype: np.dtype
    row: jax.Array
    length: Index
    block: ThreadBlock
    histogram: Ref
    found: Ref  # the digit of a bin, the keys above it, and those in it
    marks: Ref
    columns: Ref  # a list: of the bin's columns, and at the end of the chosen ones
    keys: Ref  # of that list

    def load(self, columns: jax.Array, vec_size: int = 1) -> jax.Array:
        """Keys that use the leading bits, whatever the dtype."""
        rows = threads.constant([0] * len(columns)) + self.row
        bits = threads.load(self.source, (rows, columns), vec_size=vec_size)
        if self.dtype.itemsize == 4:
            return keys.encode(bits, self.dtype)
        return keys.encode(bits.astype(jnp.int32) << 16, jnp.float32)

    def stored(self, own: jax.Array) -> jax.Array:
        """The inverse of `load`."""
        if self.dtype.itemsize == 4:
            return keys.decode(own, self.dtype, self.source.dtype)
        return (keys.decode(own, jnp.float32, jnp.int32) >> 16).astype(self.source.dtype)

    def for_each_key(self, visit: _Visit, backwards: bool = False) -> None:
        """Over the row. The places are those of the runs."""
        width, size = self.source.shape[1], self.block.size
        vec_size, runs = math.gcd(width, _RUN), np.arange(_RUNS) * size

        def step(index: jax.Array, partial: bool = False) -> None:
            first = self.block.thread + index * (_RUNS * size)
            columns, starts = (
                add_offsets(first * _RUN, np.add.outer(runs * _RUN, np.arange(0, _RUN, n)).ravel())
                for n in (1, vec_size)
            )
            own = self.load(jnp.minimum(starts, width - vec_size) if partial else starts, vec_size)
            visit(own, add_offsets(first, runs), columns < self.length if partial else None)

        whole, rest = divide(self.length, _RUNS * _RUN * size)
        pl.when(rest > 0)(lambda: step(whole, partial=True))
        pl.loop(0, whole)(lambda n: step(whole - 1 - n if backwards else n))

    def for_each_slot(self, count: Index, visit: Callable[[jax.Array, jax.Array], None]) -> None:
        """Over a list. `visit` gets slots, and which of them are under `count`."""

        @pl.loop(0, divide(count + self.block.size - 1, self.block.size)[0])
        def _(index: jax.Array) -> None:
            slots = self.block.thread + index * self.block.size
            visit(slots, slots < count)

    def narrow(self, for_each: Callable[[_Visit], None], old: _Bin, whole: bool = False) -> _Bin:
        """By one digit. The `whole` range of keys needs no test for being in it."""
        bits = jnp.maximum(old.bits - _DIGIT_BITS, 0)

        def count(own: jax.Array, _: jax.Array, where: jax.Array | None) -> None:
            if not whole:
                inside = (own <= old.high) & (own >= old.low)
                where = inside if where is None else inside & where
            digits = lax.shift_right_logical(old.high - own, jnp.broadcast_to(bits, own.shape))
            update("add", self.histogram, digits, threads.constant([1] * len(own)), where)

        thread_block.clear(self.histogram, self.block)
        self.block.sync()
        for_each(count)
        self.block.sync()
        self._find(old.need)
        self.block.sync()
        digit, above, inside = (self.found[n] for n in range(3))
        return _Bin(old.high - (digit << bits), bits, inside, old.need - above)

    def _find(self, need: jax.Array) -> None:
        """The digit at which the histogram's running sum reaches `need`."""
        share = self.histogram.shape[0] // self.block.size
        first = self.block.thread * share
        starts = add_offsets(first, np.arange(0, share, MAX_VEC_SIZE))
        counts = threads.load(self.histogram, (starts,), vec_size=MAX_VEC_SIZE)
        total = threads.reduce("sum", counts)
        before = self.block.exclusive_sum(total)
        owns = (before < need) & (before + total >= need)

        @pl.when(warp_max(owns.astype(jnp.int32)) > 0)
        def _() -> None:
            above = threads.exclusive_sum(counts, lanes=1) + broadcast(before, counts)
            hit = (above < need) & (above + counts >= need)
            for n, x in enumerate((add_offsets(first, np.arange(share)), above, counts)):
                value = threads.reduce("sum", jnp.where(hit, x, 0))
                update("set", self.found, threads.constant([n]), value, owns)

    def mark(self, bin_: _Bin) -> None:
        def visit(own: jax.Array, runs: jax.Array, exists: jax.Array | None) -> None:
            marks = bin_.marks(own) if exists is None else jnp.where(exists, bin_.marks(own), 0)
            marks *= threads.constant([4**n for n in range(_RUN)] * _RUNS)
            thread_block.store_bytes(self.marks, runs, threads.reduce("sum", marks, segments=_RUNS))

        self.for_each_key(visit, backwards=True)  # what was read last is still in the L2 cache
        self.block.sync()

    def list_marked(self, inside: jax.Array, above: bool) -> None:
        """Lists in `columns` the first so many columns `inside` the bin, and any `above` it."""
        words = divide(self.length + _WORD_COLUMNS - 1, _WORD_COLUMNS)[0]
        share = divide(words + self.block.size - 1, self.block.size)[0] | 1  # odd: for the banks
        first = self.block.thread * share

        def read(n: jax.Array) -> Pair:
            word = threads.load(self.marks, (jnp.minimum(first + n, self.marks.shape[0] - 1),))
            word = jnp.where(first + n < words, word, 0)
            return word & _ALL_INSIDE, word >> 1 & (_ALL_INSIDE if above else 0)

        def add_counts(n: jax.Array, total: jax.Array) -> jax.Array:
            tied, larger = read(n)
            return total + (count_bits(tied) << _COUNT_BITS) + count_bits(larger)

        def list_word(n: jax.Array, state: Pair) -> Pair:
            (slot, room), (tied, larger) = state, read(n)
            left = larger | jnp.where(room > 0, tied, 0)

            def list_bit(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                slot, room, left = state
                bit = left & -left
                taken = bit & jnp.where(room > 0, left, larger) != 0
                column = (first + n) * _WORD_COLUMNS + (count_bits(bit - 1) >> 1)
                update("set", self.columns, slot, column, taken)
                room -= (bit & tied != 0).astype(jnp.int32)
                return slot + taken.astype(jnp.int32), room, left ^ bit

            return lax.fori_loop(0, warp_max(count_bits(left)), list_bit, (slot, room, left))[:2]

        before = self.block.exclusive_sum(lax.fori_loop(0, share, add_counts, first * 0))
        tied = before >> _COUNT_BITS & (1 << 32 - _COUNT_BITS) - 1
        slot = (before & (1 << _COUNT_BITS) - 1) + jnp.minimum(tied, inside)
        lax.fori_loop(0, share, list_word, (slot, inside - tied))
        self.block.sync()

    def settle(self, bin_: _Bin) -> jax.Array:
        """Narrows a bin that fits the list, corrects its columns' marks, and returns its `need`."""
        self.list_marked(bin_.size, above=False)

        def fetch(slots: jax.Array, exists: jax.Array) -> None:
            columns = jnp.where(exists, threads.load(self.columns, (slots,)), 0)
            update("set", self.keys, slots, self.load(columns))

        def for_each(visit: _Visit) -> None:
            self.for_each_slot(
                bin_.size, lambda at, exists: visit(threads.load(self.keys, (at,)), at, exists)
            )

        def correct(own: jax.Array, slots: jax.Array, exists: jax.Array | None) -> None:
            columns = threads.load(self.columns, (slots,))
            change = (last.marks(own) ^ _INSIDE) << 2 * (columns & _WORD_COLUMNS - 1)
            update("xor", self.marks, columns >> 4, change, exists)

        self.for_each_slot(bin_.size, fetch)
        last = lax.while_loop(_Bin.unsettled, functools.partial(self.narrow, for_each), bin_)
        for_each(correct)
        self.block.sync()
        return last.need

    def select(self, k: int) -> None:
        """Lists the columns of the top k, or of all keys if those are fewer."""
        length = jnp.int32(self.length)
        everything = _Bin(jnp.int32(NO_INDEX), jnp.int32(32), length, jnp.minimum(length, k))
        narrow = functools.partial(self.narrow, self.for_each_key)
        bin_ = lax.cond(length > k, lambda: narrow(everything, whole=True), lambda: everything)
        bin_ = lax.while_loop(lambda each: each.unsettled(self.keys.shape[0]), narrow, bin_)
        self.mark(bin_)
        need = lax.cond(bin_.unsettled(), lambda: self.settle(bin_), lambda: bin_.need)
        self.list_marked(need, above=True)


def block_size(rows: int, width: int, k: int, sorts: bool) -> int:
    """Small blocks have less overhead for each row, above all in a sort.

    Large ones fill the SMs with fewer rows, which then stay in the L2 cache between the passes.
    """
    filling = pl.next_power_of_2(backends.num_sms() * _MAX_THREADS // rows + 1) // 2
    useful = min(max(filling, 2 * WARPGROUP_THREADS), width // (_RUNS * _RUN))
    wanted = max(useful, width // (128 if sorts else 64), k // 8, WARPGROUP_THREADS)
    return min(pl.next_power_of_2(wanted), _MAX_THREADS)


def _kernel(
    body: Callable[..., None],
    bits: jax.Array,
    k: int,
    sorts: bool,
    interpret: bool,
    **options: object,
) -> Callable[..., Any]:
    """Runs `body(*inputs, *outputs, block, buffers)` for each row."""
    rows, width = bits.shape
    size = WARPGROUP_THREADS if interpret else block_size(rows, width, k, sorts)
    room = max(pl.next_power_of_2(max(k, min(width // 16, MAX_K))), size)
    words = round_up(width, _RUNS * _RUN * size) // _WORD_COLUMNS
    buffers = list(map(thread_block.vector, (1 << _DIGIT_BITS, 4, words, room, room)))
    return threads.kernel(
        lambda *refs: body(*refs[:-2], ThreadBlock(size, refs[-2]), refs[-1]),
        "radix_top_k",
        interpret,
        rows,
        scratch_types=[thread_block.vector(WARP_THREADS), buffers],
        num_threads=size // WARPGROUP_THREADS,
        thread_name="warpgroup",
        **options,
    )


def write_top_columns(
    out: Ref, start: Index, bits: jax.Array, dtype: np.dtype, lengths: jax.Array, interpret: bool
) -> None:
    """Lists the top k of each row's first `lengths` columns, in rising order, and then -1s.

    Row r of `bits` is row start + r of `lengths` and `out`, if they have one. `out` is k wide.
    """
    k = out.shape[1]

    def body(
        source: Ref, start: Ref, lengths: Ref, out: Ref, block: ThreadBlock, buffers: list[Ref]
    ) -> None:
        index = lax.axis_index("block")
        target = start[0] + index

        @pl.when(target < out.shape[0])
        def _() -> None:
            row = _Row(source, dtype, index, lengths[target], block, *buffers)

            def store(slots: jax.Array, exists: jax.Array) -> None:
                columns = jnp.where(slots < row.length, threads.load(row.columns, (slots,)), -1)
                threads.store(out, (0 * slots + target, slots), columns, block_rows=1, where=exists)

            row.select(k)
            row.for_each_slot(k, store)

    _kernel(body, bits, k, False, interpret)(bits, jnp.int32(start)[None], lengths, out)


def sorted_top_k(bits: jax.Array, dtype: np.dtype, k: int, interpret: bool) -> Pair:
    """As `jax.lax.top_k`, for the `keys.storage` of a matrix of `dtype`."""

    def body(source: Ref, outputs: list[Ref], block: ThreadBlock, buffers: list[Ref]) -> None:
        row = _Row(source, dtype, lax.axis_index("block"), source.shape[1], block, *buffers)
        row.select(k)
        share = max(pl.next_power_of_2(k) // block.size, 1)
        slots = add_offsets(block.thread, np.arange(share) * block.size)
        columns = jnp.where(slots < k, threads.load(row.columns, (slots,)), 0)
        # Of equal keys the lowest column has the largest complement. Padding loses to them all.
        pairs = jnp.where(slots < k, row.load(columns), MIN_KEY), jnp.where(slots < k, ~columns, 0)
        own, complements = sort_block(pairs, block, (row.keys, row.columns))
        vec_size = math.gcd(k, share, MAX_VEC_SIZE)
        ranks = add_offsets(block.thread * share, np.arange(0, share, vec_size))
        for out, x in zip(outputs, (row.stored(own), ~complements), strict=True):
            index = 0 * ranks + row.row, ranks
            threads.store(out, index, x, block_rows=1, vec_size=vec_size, where=ranks < k)

    out_type = [jax.ShapeDtypeStruct((len(bits), k), each) for each in (bits.dtype, jnp.int32)]
    ((values, columns),) = _kernel(body, bits, k, True, interpret, out_type=[out_type])(bits)
    return values, columns
