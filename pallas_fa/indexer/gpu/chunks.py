"""The indexer takes a chunk of queries at a time: one kernel scores it, and one selects."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa import backends
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._gpu.smem import SWIZZLE_BYTES
from pallas_fa._gpu.types import Index
from pallas_fa._math import cdiv
from pallas_fa.attention.sparsity import pad_to_multiple
from pallas_fa.indexer.gpu.scores import Tiling, score_chunk
from pallas_fa.indexer.problem import Keys, Queries, count_sequences
from pallas_fa.topk.gpu import radix

_COLUMNS = 128  # of a consumer's matmul: its queries' heads
_SMEM_BYTES = 224 << 10
_CHUNK_BYTES = 72 << 20  # of scores, unless that leaves too few queries to fill the SMs
_PROLOGUE_BLOCKS, _CHUNK_BLOCKS = 3, 6  # what a thread block and a chunk cost, in blocks of keys
_DECODE_BLOCKS, _DECODE_WAVES = 16, 4  # at least in a split, and at most


def choose_tiling(q: jax.Array, batch: int, max_kv: int, num_sms: int) -> Tiling:
    (rows, heads, width), typical = q.shape, cdiv(len(q), batch)
    row_bytes = round_up(width * q.dtype.itemsize, SWIZZLE_BYTES)
    options = [
        (consumers, queries)
        for consumers in range(1, min(4, 1024 // row_bytes) + 1)
        for queries in range(1, _COLUMNS // heads + 1)
    ]
    fitting = [each for each in options if each[0] * each[1] >= typical]
    consumers, queries = min(fitting, key=lambda each: each[0] * each[1], default=options[-1])
    block_n = max(ROWS, 128 * 128 // row_bytes // ROWS * ROWS)
    stages = min(4, (_SMEM_BYTES // row_bytes - consumers * queries * heads) // block_n)
    all_tiles, blocks = cdiv(rows, consumers * queries), cdiv(max_kv, block_n)
    filling = min(cdiv(num_sms, 4), cdiv(4 * num_sms, consumers * queries))
    most = max(_CHUNK_BYTES // (4 * max_kv * consumers * queries), filling)
    fewest = cdiv(all_tiles, most)
    if consumers == 1:  # a decode waits for HBM, and its lengths differ: small splits even them out
        tiles, at_once = cdiv(all_tiles, fewest), 2 * num_sms
        waves = min(max(tiles * blocks // (at_once * _DECODE_BLOCKS), 1), _DECODE_WAVES)
        splits = min(max(waves * at_once // tiles, 1), blocks)
        return Tiling(consumers, queries, tiles, splits, block_n, stages, bool(fitting))

    def time(grid: tuple[int, int]) -> int:
        tiles, splits = grid
        chunk = cdiv(tiles * splits, num_sms) * (cdiv(blocks, splits) + _PROLOGUE_BLOCKS)
        return cdiv(all_tiles, tiles) * (chunk + _CHUNK_BLOCKS)

    sizes = {cdiv(all_tiles, chunks) for chunks in range(fewest, 2 * fewest + 1)}
    grids = itertools.product(sorted(sizes), range(1, min(blocks, num_sms) + 1))
    tiles, splits = min(grids, key=time)
    return Tiling(consumers, queries, tiles, splits, block_n, stages, bool(fitting))


def choose_keys(
    queries: Queries[jax.Array],
    keys: Keys[jax.Array],
    top_k: int,
    max_kv: int,
    interpret: bool,
) -> jax.Array:
    # A matmul's columns come in eights, and TMA needs rows of whole 16 bytes.
    q, weights = (pad_to_multiple(x, 1, 8) for x in queries[:2])
    q, k = (pad_to_multiple(x, 2, 16 // x.dtype.itemsize) for x in (q, keys.k))
    tiling = choose_tiling(q, count_sequences(keys), max_kv, backends.num_sms(interpret))
    padded = Queries(q, *(pad_to_multiple(x, 0, tiling.chunk) for x in (weights, *queries[2:])))

    chosen = jax.new_ref(lax.empty((len(q), top_k), jnp.int32))

    def run_chunk(start: Index) -> None:
        scores = score_chunk(tiling, start, padded, keys._replace(k=k), max_kv, interpret)
        radix.write_top_columns(chosen, start, scores, scores.dtype, padded.visible, interpret)

    if len(q) <= tiling.chunk:
        run_chunk(0)
    else:
        lax.fori_loop(0, cdiv(len(q), tiling.chunk), lambda n, _: run_chunk(n * tiling.chunk), None)
    return jax.freeze(chosen)
