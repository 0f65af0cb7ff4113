"""The indexer's epilogue: from a matmul's registers to scores in global memory.

Rows are 64 keys, and columns are the heads of one query after another. A quad of lanes shares two
rows, so each lane sums its own columns, and then they trade halves of their sums twice.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import ROWS, f32, inline, interpreted, ptx, thread_index
from pallas_fa._gpu.registers import split_rows
from pallas_fa._gpu.types import Index, Ref, Registers, Value

_CHAINS = 8  # independent sums that a thread needs, to cover the latency of each step
# x + |x| is 2 relu(x), on the faster pipe. The scale's sign goes inside it, and its size outside.
_TERM = ".reg .f32 t; abs.f32 t, $1; fma.rn.f32 t, $1, $2, t; fma.rn.f32 $0, t, $3, $4;"
_TRADE = """.reg .pred upper; .reg .b32 t, own; mov.b32 t, %tid.x; and.b32 t, t, {0};
setp.ne.b32 upper, t, 0; selp.b32 t, $1, $2, upper; selp.b32 own, $2, $1, upper;
shfl.sync.bfly.b32 t, t, {0}, 31, 0xffffffff; add.f32 $0, own, t;"""
_OWN_SIZE = """.reg .pred upper; .reg .b32 t; mov.b32 t, %tid.x; and.b32 t, t, 1;
setp.ne.b32 upper, t, 0; selp.f32 $0, $2, $1, upper; abs.f32 $0, $0;"""
_STORE = """.reg .pred p; setp.le.s32 p, $1, {0}; setp.gt.and.s32 p, $2, {0}, p;
@p st.global.f32 [$0 + {1}], $3;"""


def store_scores(
    scores: Ref,
    start: tuple[Index, Index],
    kept: tuple[Index, Index],
    qk: jax.Array,
    weights: jax.Array,
    scale: jax.Array | None,
    heads: int,
) -> None:
    """Stores twice the sum of `weights * relu(scale * qk)` over each query's heads.

    `start` is the place of the first query and key, and only queries [first, stop) are `kept`.
    `weights` are float32's bits, from `gmem.repeat_row`.
    """
    (row, key), (first, stop), queries = start, kept, qk.shape[1] // heads
    if interpreted():
        terms = 2 * jax.nn.relu(qk if scale is None else qk * scale[:, None])
        sums = (terms * weights.view(jnp.float32)).reshape(ROWS, queries, heads).sum(-1)

        @pl.loop(jnp.maximum(first, 0), jnp.minimum(stop, queries))
        def _(query: jax.Array) -> None:
            scores[row + query, pl.ds(key, ROWS)] = sums[:, query]

        return

    def emit(
        tensor: Value,
        row: Value,
        key: Value,
        first: Value,
        stop: Value,
        products: Registers,
        factors: Registers,
        scales: Registers | None = None,
    ) -> None:
        one, share = mgpu.c(1.0, f32()), heads // 4
        signs = [_pure("copysign.f32 $0, $1, $2;", s, one) for s in scales] if scales else [one] * 2
        halves = list(zip(split_rows(products), split_rows(factors), signs, strict=True))
        chains = min(max(_CHAINS // (2 * queries), 1), share)

        def total(query: int, xs: Registers, ws: Registers, sign: Value) -> Value:
            sums = [mgpu.c(0.0, f32())] * chains
            for n in range(query * share, (query + 1) * share):
                sums.append(_pure(_TERM, xs[n], sign, ws[n], sums.pop(0)))
            return functools.reduce(arith.addf, sums)

        sums = [_trade(1, *(total(query, *half) for half in halves)) for query in range(queries)]
        sums = [_trade(2, sums[n], sums[min(n + 1, queries - 1)]) for n in range(0, queries, 2)]
        if scales:
            size = _pure(_OWN_SIZE, *scales)
            sums = [arith.mulf(each, size) for each in sums]
        pointer = row_pointer(tensor, row, key)
        for n, each in enumerate(sums):
            ptx(_STORE.format(2 * n, 8 * n * scores.shape[1]), pointer, first, stop, each)

    thread = thread_index()
    own_key, own_query = (thread >> 5 << 4) + (thread >> 2 & 7) + 8 * (thread & 1), thread >> 1 & 1
    place = (
        row + own_query,
        key + own_key,
        first - own_query,
        jnp.minimum(stop, queries) - own_query,
    )
    inline(
        emit, *place, qk, weights, *(() if scale is None else [scale]), refs=[scores], write=True
    )


def _pure(text: str, *operands: Value) -> Value:
    return ptx(text, *operands, results=[f32()], pure=True)[0]


def _trade(distance: int, lower: Value, upper: Value) -> Value:
    """Of two lanes `distance` apart, the first gets both their `lower`, and the second `upper`."""
    return ptx(_TRADE.format(distance), lower, upper, results=[f32()])[0]
