"""The top-k kernel for a small k, and the pruning of a row that is too wide for it.

A subwarp of up to 32 threads holds a row's keys in registers. Values are (registers, 128) arrays:
see `pallas_fa._gpu.threads`.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import threads
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS
from pallas_fa._gpu.threads import MAX_VEC_SIZE, add_offsets, broadcast
from pallas_fa._gpu.types import Ref
from pallas_fa.topk import keys
from pallas_fa.topk.gpu import methods, radix
from pallas_fa.topk.keys import MAX_WIDTH, MIN_KEY, NO_INDEX, Pair

_SUBWARP_MAX_K = 256
_ROUNDS_PER_BYTE = 4  # of the dtype: a radix select takes as long as that many rounds of argmax


def top_k(x: jax.Array, k: int, method: str, interpret: bool) -> Pair:
    # As integers throughout, because XLA may quieten a NaN that it only moves.
    bits = lax.bitcast_convert_type(x, keys.storage(x.dtype))
    values, columns = _select(bits, x.dtype, k, interpret)
    return lax.bitcast_convert_type(values, x.dtype), columns


def _suits_radix(rows: int, width: int, k: int) -> bool:
    """Pruning reads a row only once, but takes several launches and gains less as k grows."""
    pruning_gains_little = 4 * MAX_WIDTH < width <= k * MAX_WIDTH and (k >= 128 or rows <= 512)
    return k > _SUBWARP_MAX_K or pruning_gains_little


def _select(bits: jax.Array, dtype: np.dtype, k: int, interpret: bool) -> Pair:
    """The top k of rows of any width."""
    rows, width = bits.shape
    by_radix = _suits_radix(rows, width, k)
    if width <= MAX_WIDTH and not by_radix:
        return _launch(bits, dtype, k, interpret, sort=True)
    if width <= radix.MAX_WIDTH and by_radix:
        return radix.sorted_top_k(bits, dtype, k, interpret)
    # The top k lie in the k chunks with the largest maxima, if ties go to the earlier chunk.
    widest = radix.MAX_WIDTH if by_radix else MAX_WIDTH
    chunk = pl.next_power_of_2(max(pl.cdiv(width, widest), math.isqrt(width // k) // 2))
    padding = (0, 0), (0, -width % chunk)
    padded = jnp.pad(keys.encode(bits, dtype), padding, constant_values=MIN_KEY)
    maxima = keys.decode(padded.reshape(rows, -1, chunk).max(-1), dtype, bits.dtype)
    if by_radix:
        chunks = jnp.sort(radix.sorted_top_k(maxima, dtype, k, interpret)[1])
    else:
        _, chunks = _launch(maxima, dtype, k, interpret, sort=False)
    columns = (chunks[..., None] * chunk + jnp.arange(chunk, dtype=jnp.int32)).reshape(rows, -1)
    gathered = jnp.take_along_axis(bits, columns, 1, mode="clip")
    lowest = keys.decode(jnp.asarray(MIN_KEY), dtype, bits.dtype)
    candidates = jnp.where(columns < width, gathered, lowest)
    values, slots = _select(candidates, dtype, k, interpret)
    return values, jnp.take_along_axis(columns, slots, 1, mode="clip")


def _launch(bits: jax.Array, dtype: np.dtype, k: int, interpret: bool, sort: bool) -> Pair:
    """Unless `sort`, the top k are in the order of their columns."""
    rows, width = bits.shape
    lanes = min(WARP_THREADS, pl.next_power_of_2(width))
    block_rows = WARPGROUP_THREADS // lanes
    in_rounds = sort and k <= _ROUNDS_PER_BYTE * dtype.itemsize

    def body(source: Ref, *refs: Ref) -> None:
        outputs, smem = refs[:2], refs[2:]
        thread = threads.thread_index()
        local_row, lane = thread >> lanes.bit_length() - 1, thread & (lanes - 1)
        row = lax.axis_index("block") * block_rows + local_row

        def store(
            to: Sequence[Ref], row: jax.Array, slots: jax.Array, pair: Pair, where: jax.Array
        ) -> None:
            for ref, x in zip(to, pair, strict=True):
                index = broadcast(row, slots), slots
                threads.store(ref, index, x, block_rows=block_rows, where=where)

        # Subwarps past the last row repeat it, and store nothing.
        loaded, columns = _load(source, jnp.minimum(row, rows - 1), lane, lanes, in_rounds)
        own = jnp.where(columns < width, keys.encode(loaded, dtype), MIN_KEY)
        slots = add_offsets(lane, np.arange(0, pl.next_power_of_2(k), lanes))
        if in_rounds:
            top_keys, top_columns = methods.argmax_rounds(own, columns, slots, k, lanes)
        else:
            targets, chosen = methods.radix_select(own, k, lanes, 8 * dtype.itemsize)
            store(smem, local_row, targets, (own, columns), chosen)
            threads.sync_warp()
            index = broadcast(local_row, slots), jnp.minimum(slots, k - 1)
            top_keys, top_columns = (
                jnp.where(slots < k, threads.load(ref, index), last)
                for ref, last in zip(smem, (MIN_KEY, NO_INDEX), strict=True)
            )
            if sort:
                top_keys, top_columns = methods.bitonic_sort(top_keys, top_columns, slots, k, lanes)
        results = keys.decode(top_keys, dtype, bits.dtype), top_columns
        store(outputs, row, slots, results, (broadcast(row, slots) < rows) & (slots < k))

    values, columns = threads.kernel(
        body,
        "top_k_kernel",
        interpret,
        pl.cdiv(rows, block_rows),
        out_type=[jax.ShapeDtypeStruct((rows, k), each) for each in (bits.dtype, jnp.int32)],
        scratch_types=[] if in_rounds else [plgpu.SMEM((block_rows, k), jnp.int32)] * 2,
    )(bits)
    return values, columns


def _load(source: Ref, row: jax.Array, lane: jax.Array, lanes: int, striped: bool) -> Pair:
    """A thread's elements of its row, and the column of each. The last may be out of range.

    They are adjacent unless `striped`, which coalesces the loads.
    """
    width = source.shape[1]
    vec_size = math.gcd(width, MAX_VEC_SIZE, pl.next_power_of_2(pl.cdiv(width, lanes)))
    vectors = pl.cdiv(width, lanes * vec_size)
    first = lane * (vec_size if striped else vectors * vec_size)
    steps = np.arange(vectors) * (lanes * vec_size if striped else vec_size)
    starts = jnp.minimum(add_offsets(first, steps), width - vec_size)
    bits = threads.load(source, (broadcast(row, starts), starts), vec_size=vec_size)
    return bits, add_offsets(first, np.add.outer(steps, np.arange(vec_size)).ravel())
