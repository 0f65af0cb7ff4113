"""The fused router kernel: score, select and finalise in one launch.

Scores become int32 keys that sort as they do, and a subwarp takes a row's top k in k rounds of
argmax. With few rows, the keys stay in registers. With many, they go to SMEM and a register holds
only the maximum of a chunk of adjacent keys, so a round reads the chunk maxima and one chunk.

Values are (registers, 128) arrays: see `_gpu.threads`. Warps share nothing, and sync only within.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import threads
from pallas_fa._gpu.launch import interpreted
from pallas_fa._gpu.threads import MAX_VEC_SIZE, add_offsets, broadcast, take
from pallas_fa._gpu.types import Ref
from pallas_fa.router.gpu.tiling import Tiling, choose_tiling
from pallas_fa.router.problem import Routing, Spec
from pallas_fa.router.stages import clip_finite, from_key, sqrt_softplus, to_key
from pallas_fa.topk.keys import MIN_KEY, NO_INDEX

SMEM_BANKS = 32

type Pair = tuple[Array, Array]
type SoftmaxStats = tuple[Array, ...]  # row_max and 1 / row_sum; empty for the other gates


def forward(
    spec: Spec,
    logits: Array,
    bias: Array | None,
    scale: Array | None,
    interpret: bool = False,
    tiling: Tiling | None = None,
) -> Routing:
    tokens = len(logits)
    tiling = tiling or choose_tiling(spec, tokens)
    results = [(spec.k, logits.dtype), (spec.k, jnp.int32), (spec.shared, logits.dtype)]
    scratch = {}
    if tiling.chunk > 1:
        scratch["smem"] = plgpu.SMEM((tiling.rows, tiling.pitch(spec.experts)), jnp.int32)

    def body(
        inputs: tuple[Ref, Ref | None, Ref | None], *out: Ref, smem: Ref | None = None
    ) -> None:
        block = Block(spec, tiling, threads.thread_index(), lax.axis_index("block"))
        block.route(*inputs, out, smem)

    routed, indices, *shared = threads.kernel(
        body,
        "route_kernel",
        interpret,
        pl.cdiv(tokens, tiling.rows),
        out_type=[jax.ShapeDtypeStruct((tokens, n), dtype) for n, dtype in results if n],
        scratch_types=scratch,
    )((logits, bias, scale))
    return routed, indices, shared[0] if shared else jnp.zeros((tokens, 0), logits.dtype)


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's work on its `tiling.rows` rows. `smem` is int32[rows, pitch] of keys."""

    spec: Spec
    tiling: Tiling
    thread: Array  # threadIdx
    index: Array  # blockIdx

    def route(
        self,
        logits: Ref,
        bias_ref: Ref | None,
        scale: Ref | None,
        outputs: tuple[Ref, ...],
        smem: Ref | None,
    ) -> None:
        spec, tokens = self.spec, logits.shape[0]
        row = self.index * self.tiling.rows + self.subwarp
        # Subwarps past the last row repeat it, and store nothing.
        source = jnp.minimum(row, tokens - 1)

        def gather(columns: Array) -> Array:
            return threads.load(logits, (broadcast(source, columns), columns)).astype(jnp.float32)

        # Loads that do not depend on the selection are issued first, so their latencies overlap.
        factor: float | Array = spec.scale
        if scale is not None:
            factor *= threads.load(scale, (threads.constant([0]),)).astype(jnp.float32)
        slots = [self.striped(count) for count in (spec.k, spec.shared) if count]
        shared = [gather(spec.experts + jnp.minimum(s, spec.shared - 1)) for s in slots[1:]]
        bias = None
        if bias_ref is not None:
            starts = self.vector_starts(self.score_columns(1))
            bias = threads.load(bias_ref, (starts,), vec_size=self.tiling.vec_size)

        if smem is None:
            keys, _, columns, stats = self.score(logits, bias, 0)
            if spec.groups > 1:
                rank = broadcast(self.group_rank(keys), keys)
                keys = jnp.where(rank < spec.top_groups, keys, MIN_KEY)
            chosen = self.select_in_registers(keys, columns)
        else:
            stats = self.score_into_smem(smem, logits, bias)
            if spec.groups > 1:
                self.mask_losing_groups(smem)
            chosen = self.select_by_chunk(smem)

        valid = [s < count for s, count in zip(slots, (spec.k, spec.shared), strict=False)]
        weights = self.finalize([gather(chosen), *shared], valid, stats, factor)
        for ref, x, i in zip(outputs, (weights[0], chosen, weights[-1]), (0, 0, 1), strict=False):
            rows = broadcast(row, x)
            where = valid[i] & (rows < tokens)
            self.store(ref, (rows, slots[i]), x.astype(ref.dtype), where=where)

    # Score

    def score(
        self, logits: Ref, bias: Array | None, first: int | Array
    ) -> tuple[Array, Array, Array, SoftmaxStats]:
        """Keys for `tiling.batch` rows from `first`, with each key's row in the block and column.

        Several subwarps score each of their rows together, so loads coalesce and bias is reused.
        """
        spec, tiling = self.spec, self.tiling
        lanes, batch = tiling.score_lanes, tiling.batch
        columns = self.score_columns(batch)
        in_range = columns < spec.experts
        row_of, column_of = np.indices((batch, len(columns) // batch)).reshape(2, -1)
        rows = add_offsets(_divide(self.thread, lanes) * tiling.score_rows + first, row_of)
        sources = self.index * tiling.rows + _every(tiling.vec_size, rows)
        index = jnp.minimum(sources, logits.shape[0] - 1), self.vector_starts(columns)
        x = threads.load(logits, index, vec_size=tiling.vec_size).astype(jnp.float32)

        stats: SoftmaxStats = ()
        if spec.scoring == "softmax":
            x = jnp.where(in_range, clip_finite(x), -jnp.inf)
            row_max = threads.reduce("max", x, lanes=lanes, segments=batch)
            exps = threads.exp(x - take(row_max, row_of))
            inverse = threads.reciprocal(threads.reduce("sum", exps, lanes=lanes, segments=batch))
            scores = exps * take(inverse, row_of)
            # Each subwarp keeps the statistics of the one row that it will select for.
            own_row = (self.subwarp & (tiling.score_rows - 1)) - first
            own = add_offsets(own_row, -np.arange(batch)) == 0
            stats = tuple(threads.reduce("sum", jnp.where(own, v, 0)) for v in (row_max, inverse))
        elif spec.scoring == "sqrtsoftplus":
            scores = sqrt_softplus(clip_finite(x), reciprocal=threads.reciprocal)
        else:
            scores = threads.sigmoid(x)
        if bias is not None:
            scores += take(bias, column_of)
        keys = jnp.where(in_range, to_key(threads.nan_to_neg_inf(scores)), MIN_KEY)
        return keys, rows, columns, stats

    def score_into_smem(self, smem: Ref, logits: Ref, bias: Array | None) -> SoftmaxStats:
        tiling = self.tiling

        def one_batch(i: Array, stats: SoftmaxStats) -> SoftmaxStats:
            keys, rows, columns, found = self.score(logits, bias, i * tiling.batch)
            index = _every(tiling.vec_size, rows), _every(tiling.vec_size, columns)
            self.store(smem, index, keys, tiling.vec_size)
            return tuple(map(jnp.add, stats, found))

        zero = threads.constant([0]).astype(jnp.float32)
        start: SoftmaxStats = (zero, zero) if self.spec.scoring == "softmax" else ()
        stats = _loop(tiling.score_rows // tiling.batch, one_batch, start)
        scored = len(self.score_columns(1)) * tiling.score_lanes
        if padding := smem.shape[1] - scored:
            self.mask_keys(smem, scored + self.striped(padding))
        threads.sync_warp()
        return stats

    def score_columns(self, rows: int) -> Array:
        """The experts that a thread scores, repeated for `rows` rows. Some may be out of range."""
        spec, group_lanes, vec_size = self.spec, self.tiling.group_lanes, self.tiling.vec_size
        lanes = group_lanes or self.tiling.score_lanes
        width = spec.group_size if group_lanes else spec.experts
        shape = rows, pl.cdiv(width, lanes * vec_size), vec_size
        _, step, offset = np.indices(shape).reshape(3, -1)
        first = (self.thread & (lanes - 1)) * vec_size
        columns = add_offsets(first, step * lanes * vec_size + offset)
        if not group_lanes:
            return columns
        start = broadcast(_divide(self.lane, lanes) * width, columns)
        return jnp.where(columns < width, start + columns, spec.experts)

    def vector_starts(self, columns: Array) -> Array:
        vec_size = self.tiling.vec_size
        return jnp.minimum(_every(vec_size, columns), self.spec.experts - vec_size)

    # Select

    def select_in_registers(self, keys: Array, columns: Array) -> Array:
        def pop(keys: Array) -> Pair:
            column = self.find(keys, self.row_max(keys), columns)
            return _without(keys, columns, column), column

        return self.pop_k(pop, keys)

    def group_rank(self, keys: Array) -> Array:
        """How many groups beat the one whose `keys` this thread shares with its neighbours."""
        lanes = self.tiling.group_lanes
        lowest = threads.constant([MIN_KEY])
        first, second = _top2(keys, 1, (lowest, lowest))
        for mask in (1 << bit for bit in range(lanes.bit_length() - 1)):
            other_first, other_second = (threads.shuffle_xor(x, [mask]) for x in (first, second))
            second = jnp.maximum(jnp.maximum(second, other_second), jnp.minimum(first, other_first))
            first = jnp.maximum(first, other_first)
        masks = range(lanes, self.tiling.lanes, lanes)
        others = threads.shuffle_xor(key := _group_key(self.spec, first, second), masks)
        lane = broadcast(self.lane, others)
        comes_first = ((lane ^ threads.constant(masks)) < lane).astype(jnp.int32)  # it wins a tie
        beats = others + comes_first > broadcast(key, others)
        return threads.reduce("sum", beats.astype(jnp.int32))

    def select_by_chunk(self, smem: Ref) -> Array:
        lanes, chunk = self.tiling.lanes, self.tiling.chunk
        starts = self.striped(smem.shape[1] // chunk) * chunk
        per_lane = chunk // lanes
        vec_size = min(per_lane, MAX_VEC_SIZE)

        # Each lane starts at another vector of its chunk, which avoids bank conflicts.
        chunk_of, vector = np.indices((len(starts), chunk // MAX_VEC_SIZE)).reshape(2, -1)
        rotation = _divide(self.thread * chunk, SMEM_BANKS)
        at = take(starts, chunk_of) + (add_offsets(rotation, vector) * MAX_VEC_SIZE & (chunk - 1))
        maxima = threads.reduce("max", self.load_keys(smem, at, MAX_VEC_SIZE), segments=len(starts))
        threads.sync_warp()

        def pop(state: Pair) -> tuple[Pair, Array]:
            maxima, best = state
            start = self.find(maxima, best, starts)
            columns = add_offsets(start + self.lane * per_lane, np.arange(per_lane))
            keys = self.load_keys(smem, _every(vec_size, columns), vec_size)
            column = self.find(keys, best, columns)
            self.mask_keys(smem, column)  # every lane stores it, so that no sync is needed
            # These two reductions are independent, so their shuffles overlap.
            other_chunks = self.row_max(_without(maxima, starts, start))
            this_chunk = self.row_max(_without(keys, columns, column))
            popped = starts == broadcast(start, maxima)
            maxima = jnp.where(popped, broadcast(this_chunk, maxima), maxima)
            return (maxima, jnp.maximum(other_chunks, this_chunk)), column

        return self.pop_k(pop, (maxima, self.row_max(maxima)))

    def mask_losing_groups(self, smem: Ref) -> None:
        """Each lane scores whole groups, and masks those that are not among the `top_groups`."""
        spec = self.spec
        groups = self.striped(spec.groups)
        in_range = groups < spec.groups
        starts = jnp.minimum(groups, spec.groups - 1) * spec.group_size
        vec_size = math.gcd(spec.group_size, MAX_VEC_SIZE)
        vectors = spec.group_size // vec_size
        rotation = broadcast(lax.rem(self.thread, np.int32(vectors)), starts)  # spreads the banks

        def vector_start(i: Array) -> Array:
            rotated = rotation + i
            return starts + jnp.where(rotated < vectors, rotated, rotated - vectors) * vec_size

        def update_top2(i: Array, top2: Pair) -> Pair:
            return _top2(self.load_keys(smem, vector_start(i), vec_size), len(groups), top2)

        def pop(_: Array, keys: Array) -> Array:
            return _without(keys, groups, self.find(keys, self.row_max(keys), groups))

        lowest = threads.constant([MIN_KEY] * len(groups))
        keys = _group_key(spec, *_loop(vectors, update_top2, (lowest, lowest)))
        lost = _loop(spec.top_groups, pop, jnp.where(in_range, keys, MIN_KEY)) != MIN_KEY
        threads.sync_warp()
        _loop(vectors, lambda i, _: self.mask_keys(smem, vector_start(i), vec_size, lost), None)
        threads.sync_warp()

    def pop_k[T](self, pop: Callable[[T], tuple[T, Array]], state: T) -> Array:
        """The columns from k calls of `pop`, striped over the subwarp."""
        slots = self.striped(self.spec.k)

        def one_round(i: Array, carry: tuple[T, Array]) -> tuple[T, Array]:
            state, column = pop(carry[0])
            return state, jnp.where(slots == i, broadcast(column, slots), carry[1])

        start = state, threads.constant([0] * len(slots))
        unroll = not interpreted()  # the interpreter would only trace more
        return lax.fori_loop(np.int32(0), np.int32(self.spec.k), one_round, start, unroll=unroll)[1]

    def row_max(self, keys: Array) -> Array:
        return threads.reduce("max", keys, lanes=self.tiling.lanes)

    def find(self, keys: Array, wanted: Array, indices: Array) -> Array:
        """The subwarp's lowest index whose key is `wanted`."""
        found = jnp.where(keys == broadcast(wanted, keys), indices, NO_INDEX)
        return threads.reduce("min", found, lanes=self.tiling.lanes)

    def load_keys(self, smem: Ref, columns: Array, vec_size: int) -> Array:
        return threads.load(smem, (broadcast(self.subwarp, columns), columns), vec_size=vec_size)

    def mask_keys(
        self, smem: Ref, columns: Array, vec_size: int = 1, where: Array | None = None
    ) -> None:
        lowest = threads.constant([MIN_KEY] * len(columns) * vec_size)
        self.store(smem, (broadcast(self.subwarp, columns), columns), lowest, vec_size, where)

    def store(
        self, ref: Ref, index: Pair, x: Array, vec_size: int = 1, where: Array | None = None
    ) -> None:
        threads.store(ref, index, x, block_rows=self.tiling.rows, vec_size=vec_size, where=where)

    # Finalise

    def finalize(
        self, logits: list[Array], valid: list[Array], stats: SoftmaxStats, factor: float | Array
    ) -> list[Array]:
        """Weights for the chosen logits and, if there are any, the shared ones."""
        xs = [jnp.where(v, clip_finite(x), -jnp.inf) for x, v in zip(logits, valid, strict=True)]

        def reduce_row(op: str, combine: Callable[[Array, Array], Array], xs: list[Array]) -> Array:
            own = functools.reduce(combine, [threads.reduce(op, x) for x in xs])
            return threads.reduce(op, own, lanes=self.tiling.lanes)

        def largest() -> Array:
            return from_key(reduce_row("max", jnp.maximum, [to_key(x) for x in xs]))

        shift: Any
        shifts: list[Any]
        if stats:
            shift, inverse = stats
            if self.spec.renormalize:
                shift = largest()
            gates = [threads.exp(x - broadcast(shift, x)) * broadcast(inverse, x) for x in xs]
        elif self.spec.scoring == "sqrtsoftplus":
            shift = jnp.minimum(largest(), 0) if self.spec.renormalize else None
            shifts = [0.0 if shift is None else broadcast(shift, x) for x in xs]
            gates = [
                sqrt_softplus(*pair, threads.reciprocal) for pair in zip(xs, shifts, strict=True)
            ]
        elif self.spec.renormalize:
            # sigmoid(x) / exp(shift): the largest is at least 1/2, however far all would underflow.
            shift = jnp.minimum(largest(), 0)
            shifts = [broadcast(shift, x) for x in xs]
            gates = [
                threads.reciprocal(threads.exp(s) + threads.exp(s - x))
                for x, s in zip(xs, shifts, strict=True)
            ]
        else:
            gates = [threads.sigmoid(x) for x in xs]
        if self.spec.renormalize:
            factor *= threads.reciprocal(reduce_row("sum", jnp.add, gates))
        return [g * (factor if isinstance(factor, float) else broadcast(factor, g)) for g in gates]

    # Thread mapping

    @property
    def subwarp(self) -> Array:
        """Also the row of the block that this thread selects for."""
        return _divide(self.thread, self.tiling.lanes)

    @property
    def lane(self) -> Array:
        return self.thread & (self.tiling.lanes - 1)

    def striped(self, count: int) -> Array:
        """lane, lane + lanes, ... to cover `range(count)`. Some lanes' last may lie past it."""
        return add_offsets(self.lane, np.arange(0, count, self.tiling.lanes))


def _top2(keys: Array, segments: int, top2: Pair) -> Pair:
    """The two largest keys so far of each of `segments` equal runs of registers."""
    (first, second), size = top2, len(keys) // segments
    for offset in range(size):
        key = take(keys, range(offset, len(keys), size))
        second = jnp.maximum(second, jnp.minimum(first, key))
        first = jnp.maximum(first, key)
    return first, second


def _group_key(spec: Spec, first: Array, second: Array) -> Array:
    if spec.group_score == "max":
        return first
    return to_key(threads.nan_to_neg_inf(from_key(first) + from_key(second)))


def _without(keys: Array, indices: Array, index: Array) -> Array:
    # The scalar goes last: as the first choice, Mosaic would make the result unsigned.
    return jnp.where(indices != broadcast(index, keys), keys, MIN_KEY)


def _every(nth: int, x: Array) -> Array:
    return take(x, range(0, len(x), nth))


def _divide(x: Array, power_of_two: int) -> Array:
    return x >> (power_of_two.bit_length() - 1)


def _loop[T](count: int, body: Callable[[Array, T], T], start: T) -> T:
    return lax.fori_loop(np.int32(0), np.int32(count), body, start)
