"""The backward kernel whose tiles are keys: K and V stay resident while Q and dO stream past.

Scores are computed transposed, so that the weights and their gradient feed the dV and dK products
from registers. The gradient also passes through shared memory into a fifth product, for dQ, which
is added atomically to a float32 buffer in no fixed order. `deterministic` leaves that product out.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa.attention import schedule, work
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.feed import for_each_item
from pallas_fa.attention.gpu.hiding import hide_queries, pack_mask
from pallas_fa.attention.gpu.hopper import columns, launch, registers, sums, sync, tiles, windows
from pallas_fa.attention.gpu.hopper.launch import ROWS
from pallas_fa.attention.gpu.hopper.tiles import SLAB_COLUMNS, Tile, round_up
from pallas_fa.attention.masks import query_range
from pallas_fa.attention.problem import Ints, Operands, Sequences, Spec
from pallas_fa.attention.work import Item

_PARTS = 2
_QUERIES = columns.COLUMNS  # in a block
_GRADIENT_STAGES = 2
X = softmax.X


class _Buffers(NamedTuple):
    k: Any
    v: Any
    q: Any
    dout: Any
    gradient: Any  # of the scores
    dq: Any
    # Two slots a stage: the LSE in base 2, and delta. Memory is so short that slot 0 holds barriers.
    statistics: Any


class _Rings(NamedTuple):
    resident: sync.Ring
    streamed: sync.Ring
    gradient: sync.Ring


class _Queries(NamedTuple):
    """One block of one head's queries, as the arguments of `tensors.query_window`."""

    item: Item
    token: jax.Array
    stop: jax.Array
    head: jax.Array
    shape: tuple[int, int]


type _Totals = tuple[jax.Array, ...]  # a consumer's share of dK and of dV


def _is_wide(spec: Spec) -> bool:
    """Whether dK and dV overflow one consumer's registers, so that two share the same keys."""
    return max(spec.head_dim, spec.head_dim_v) > 128


def _tile_keys(spec: Spec) -> int:
    return ROWS if _is_wide(spec) else _PARTS * ROWS


def _half(width: int) -> int:
    """One consumer's share of so many columns; a share does not straddle slabs."""
    return SLAB_COLUMNS // 2 if width <= SLAB_COLUMNS else round_up(-(-width // 2), SLAB_COLUMNS)


def plan_key_tiles(spec: Spec, sequences: Sequences, cores: int) -> Ints:
    """A table of `Item`, whose tiles are keys and whose blocks are queries."""
    xp, keys = schedule.array_module(*sequences), _tile_keys(spec)
    places = work.place_tiles(
        sequences.kv_start, spec.layout_kv, spec.extent_kv, keys, range(spec.heads_kv), cores
    )

    def measure(places: work.Places) -> tuple[Ints, schedule.Tiles]:
        own = Sequences(*(xp.asarray(field)[places.sequence] for field in sequences))
        last = xp.minimum(places.token + keys, own.kv_len) - 1
        start, stop = query_range(spec, own, places.token, xp)[0], query_range(spec, own, last, xp)[1]
        seen = (last >= places.token) & (stop > start)
        first = xp.where(seen, start // _QUERIES, 0)
        blocks = xp.where(seen, -(-stop // _QUERIES) - first, 0)
        return first, schedule.Tiles(blocks, 0 * blocks + 2 * spec.group, places.count)

    # A query streams q, dout and a float32 dq.
    kib = sequences.q_len // 8 * (3 * spec.head_dim + spec.head_dim_v) // 64 * spec.group
    blocks = measure(places)[1].blocks
    if work._BAND:
        order = work.banded_order(places, -(-blocks // (work._BAND * keys // _QUERIES)), spec.heads_kv, spec.batch)
    elif X.get("pairs", sequences.static):
        order = work.paired_order(places, blocks, keys, -(-spec.extent_kv // keys), spec.heads_kv, cores)
    else:
        order = work.running_order(places, blocks, kib, places.head, spec.heads_kv)
    places = places.reordered(order)
    first, key_tiles = measure(places)
    return work.tabulate(spec, sequences, places, first, schedule.deal_whole(key_tiles, cores))


def key_major_gradients(
    spec: Spec, saved: tensors.Saved, operands: Operands, interpret: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (None if `spec.deterministic`), dk and dv."""
    # The interpreter has no atomics, so there one core does all the adding.
    cores, keys = 1 if interpret else work.default_cores(), _tile_keys(spec)
    stages = X.get('bstages', 2 if _is_wide(spec) else 3)
    widths = [2 * _half(spec.head_dim), 2 * _half(spec.head_dim_v)]
    buffers = _Buffers(
        *(tiles.buffer(1, keys, width, spec.dtype) for width in widths),
        *(tiles.buffer(stages, _QUERIES, width, spec.dtype) for width in widths),
        dq=sums.staging(_PARTS, X.get('slabs', 1 if _is_wide(spec) else 2)),
        statistics=columns.buffer(1 + 2 * stages),
        gradient=tiles.buffer(_GRADIENT_STAGES, keys, _QUERIES, spec.dtype),
    )
    shapes = [
        sync.RingShape(1, readers=_PARTS),
        sync.RingShape(stages, readers=_PARTS, writers=2),
        sync.RingShape(_GRADIENT_STAGES, _PARTS, writers=_PARTS, writer_warps=launch.WARPGROUP_WARPS),
    ]
    mask = None if operands.mask is None else operands.mask.swapaxes(2, 3)
    sum_shape = (*saved.q.shape[:3], round_up(spec.head_dim, sums.SLAB_COLUMNS))
    dq_sum = None if spec.deterministic else jax.new_ref(jnp.zeros(sum_shape, jnp.float32))

    def body(
        items: Any, saved: Any, mask: Any, dq_sum: Any, dk: Any, dv: Any, buffers: Any, barriers: Any
    ) -> None:
        rings, turns = sync.open_barriers(barriers or buffers.statistics, shapes, _PARTS)
        core = lax.axis_index("core")
        block = _Block(spec, items, core, saved, mask, dq_sum, dk, dv, buffers, _Rings(*rings), turns)
        loaders = [block.load_resident, block.load_streamed, block.load_statistics]
        launch.run_roles(_PARTS, lambda part: _Consumer(block, part).run(), loaders, 24)

    items = jnp.asarray(plan_key_tiles(spec, operands.sequences, cores), np.int32)
    dk, dv = launch.kernel(
        body,
        "flash_attention_backward",
        interpret,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)],
        scratch_types=(buffers, sync.barrier_scratch(shapes, _PARTS, True) if interpret else None),
        grid=(cores,),
        grid_names=("core",),
        num_threads=_PARTS + 1,
        thread_name="warpgroup",
    )(items, saved, pack_mask(mask, spec.extent_q, _QUERIES), dq_sum)
    if dq_sum is None:
        return None, dk, dv
    dq = (jax.freeze(dq_sum) * spec.scale).astype(spec.dtype)
    return sums.lane_order(dq), dk, dv


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block: three loaders and two consumers."""

    spec: Spec
    items: Any
    core: jax.Array
    saved: tensors.Saved
    mask: Any
    dq_sum: Any
    dk: Any
    dv: Any
    buffers: _Buffers
    rings: _Rings
    turns: sync.Turns

    def _queries(self, item: Item, tile: jax.Array, step: jax.Array) -> _Queries:
        """What a core's `tile`-th item reads in one of its steps."""
        group = self.spec.group
        turn = lax.div(step, group)
        block = item.first + turn
        block = jnp.where((tile & 1 == 0) | (X.get("back") == 2), item.stop - 1 - turn, block)
        head = item.head * group + lax.rem(step, group)
        return _Queries(item, block * _QUERIES, item.q_len, head, (_QUERIES, 1))

    def _steps(self, item: Item) -> jax.Array:
        return (item.stop - item.first) * self.spec.group

    def load_resident(self) -> None:
        spec, ring, keys = self.spec, self.rings.resident, _tile_keys(self.spec)
        pairs = [(self.saved.k, self.buffers.k), (self.saved.v, self.buffers.v)]
        size = sum(windows.copy_size(keys, tensor.shape[3]) for tensor, _ in pairs)

        def load(item: Item, use: jax.Array) -> jax.Array:
            place = (item, item.token, item.kv_len, item.head, keys)
            with ring.copying(use, size) as barrier:
                for tensor, buffer in pairs:
                    source = tensors.key_window(tensor, spec.layout_kv, *place)
                    windows.copy_in(source, Tile(buffer, 0, keys, source.width), barrier)
            return use + 1

        ring.close(for_each_item(self.items, self.core, load, jnp.int32(0)))

    def _stream(self, load: Callable[[_Queries, jax.Array], None]) -> None:
        def load_item(item: Item, counters: tuple[jax.Array, jax.Array]) -> Any:
            tile, use = counters
            steps = self._steps(item)
            pl.loop(0, steps)(lambda step: load(self._queries(item, tile, step), use + step))
            return tile + 1, use + steps

        _, uses = for_each_item(self.items, self.core, load_item, (jnp.int32(0), jnp.int32(0)))
        self.rings.streamed.close(uses)

    def load_streamed(self) -> None:
        spec, ring = self.spec, self.rings.streamed
        triples = [
            (self.saved.q, spec.layout_q, self.buffers.q),
            (self.saved.dout, spec.layout_out, self.buffers.dout),
        ]
        size = sum(windows.copy_size(_QUERIES, tensor.shape[3]) for tensor, _, _ in triples)

        def load(place: tuple[Any, ...], use: jax.Array) -> None:
            with ring.copying(use, size) as barrier:
                for tensor, layout, buffer in triples:
                    source = tensors.query_window(tensor, layout, *place)
                    tile = Tile(buffer, ring.stage(use), _QUERIES, source.width)
                    windows.copy_in(source, tile, barrier)

        self._stream(load)

    def load_statistics(self) -> None:
        ring = self.rings.streamed
        # An LSE of +inf gives a row that is absent or has no key the weight 0.
        recipes = [(self.saved.lse, softmax.LOG2_E, jnp.inf), (self.saved.delta, 1.0, 0.0)]

        def load(place: tuple[Any, ...], use: jax.Array) -> None:
            with ring.storing(use):
                for index, (tensor, *recipe) in enumerate(recipes):
                    source = tensors.statistic_window(tensor, self.spec.layout_q, *place)
                    slot = 2 * ring.stage(use) + 1 + index
                    columns.stage(source, self.buffers.statistics, slot, *recipe)

        self._stream(load)


@dataclasses.dataclass(frozen=True)
class _Consumer:
    block: _Block
    part: jax.Array

    @property
    def _row(self) -> Any:
        """The first of this consumer's keys in the tile."""
        return 0 if _is_wide(self.block.spec) else self.part * ROWS

    @property
    def _shares(self) -> list[tuple[int, Any]]:
        """The number of this consumer's columns, and the first, in dK and in dV."""
        widths = [self.block.saved.k.shape[3], self.block.saved.v.shape[3]]
        wide = _is_wide(self.block.spec)
        return [(_half(w), self.part * _half(w)) if wide else (w, 0) for w in widths]

    def run(self) -> None:
        block = self.block
        if X.get("turns", 1): block.turns.start(self.part)
        _, uses = for_each_item(block.items, block.core, self._run_tile, (jnp.int32(0), jnp.int32(0)))
        if X.get("turns", 1): block.turns.finish(self.part)
        if block.dq_sum is not None:
            block.rings.gradient.close(uses)
            sums.finish()

    def _run_tile(self, item: Item, counters: tuple[jax.Array, jax.Array]) -> Any:
        block, spec = self.block, self.block.spec
        (tile, use), steps = counters, block._steps(item)
        zeros = tuple(registers.filled(0.0, width) for width, _ in self._shares)

        def step(index: jax.Array, totals: _Totals, behind: bool = False) -> _Totals:
            earlier = block._queries(item, tile, index - 1) if behind else None
            return self._step(block._queries(item, tile, index), use + index, totals, earlier)

        def with_dq_a_step_behind() -> _Totals:
            totals = lax.fori_loop(1, steps, functools.partial(step, behind=True), step(jnp.int32(0), zeros))
            dq = tiles.result(self._start_dq(use + steps - 1))
            self._add_to_dq(block._queries(item, tile, steps - 1), use + steps - 1, dq)
            return totals

        block.rings.resident.wait(tile)
        if block.dq_sum is None or _is_wide(spec):
            dk, dv = lax.fori_loop(0, steps, step, zeros)
        else:
            dk, dv = lax.cond(steps > 0, with_dq_a_step_behind, lambda: zeros)
        block.rings.resident.release(tile)
        place = (item, item.token + self._row, item.kv_span, item.head, ROWS)
        results = zip((block.dk, block.dv), (dk * spec.scale, dv), self._shares, strict=True)
        for ref, values, (_, column) in results:
            windows.store(tensors.key_window(ref, spec.layout_kv, *place), values, column)
        return tile + 1, use + steps

    def _step(self, queries: _Queries, use: jax.Array, totals: _Totals, earlier: _Queries | None) -> _Totals:
        """Adds a block of queries to dK and dV, and the `earlier` block's gradient to dQ.

        dQ needs both consumers' gradients. A step behind, neither has to wait for the other.
        """
        import contextlib
        block, ring = self.block, self.block.rings.streamed
        turn = lambda n: block.turns.turn(self.part) if X.get("turns", 1) >= n else contextlib.nullcontext()
        weights, gradient = self._weights_and_gradient(queries, use, turn)
        order = X.get("order", 0)
        if block.dq_sum is not None and order == 0:
            self._share_gradient(use, gradient)

        def add(which: int, left: jax.Array, streamed: Any) -> tiles.Pending:
            width, column = self._shares[which]
            right = Tile(streamed, ring.stage(use), _QUERIES, width, 0, column)
            return tiles.multiply(left, right, totals[which])

        with turn(2):
            if earlier:
                dq = self._start_dq(use - 1)
            dv, dk = add(1, weights, block.buffers.dout), add(0, gradient, block.buffers.q)
        if order: self._share_gradient(use, gradient)
        if earlier:
            self._add_to_dq(earlier, use - 1, tiles.result(dq, later=2))
        new_totals = tiles.result(dk), tiles.result(dv)
        ring.release(use)
        if block.dq_sum is not None and _is_wide(block.spec):  # no registers to overlap it
            self._add_to_dq(queries, use, tiles.result(self._start_dq(use)))
        return new_totals

    def _weights_and_gradient(self, queries: _Queries, use: jax.Array, turn) -> tuple[jax.Array, ...]:
        block, spec, buffers = self.block, self.block.spec, self.block.buffers
        ring, item = block.rings.streamed, queries.item
        stage = ring.stage(use)

        def against(resident: Any, streamed: Any, width: int) -> tiles.Pending:
            depth = round_up(width, tiles.DEPTH_STEP)
            keys = Tile(resident, 0, ROWS, depth, self._row)
            return tiles.multiply(keys, Tile(streamed, stage, _QUERIES, depth).T)

        ring.wait(use)
        with turn(1):
            products = against(buffers.k, buffers.q, spec.head_dim)
            dweights = against(buffers.v, buffers.dout, spec.head_dim_v)
        lse = columns.read(buffers.statistics, 2 * stage + 1)
        scores = softmax.shape_scores(spec, tiles.result(products, later=1))
        place = (item.token + self._row, queries.head, queries.token)
        visible = hide_queries(spec, block.mask, item, *place, scores)
        weights = jnp.exp2(visible * softmax.gain(spec) - lse)
        if X.get("bpin", 1): ring.hold_back(use)
        delta = columns.read(buffers.statistics, 2 * stage + 2)
        gradient = softmax.score_gradient(spec, scores, weights, tiles.result(dweights), delta)
        return tiles.narrow(weights, spec.dtype), tiles.narrow(gradient, spec.dtype)

    def _share_gradient(self, use: jax.Array, gradient: jax.Array) -> None:
        ring, buffer = self.block.rings.gradient, self.block.buffers.gradient
        tile = Tile(buffer, ring.stage(use), ROWS, _QUERIES, self._row)
        with ring.storing(use):
            if _is_wide(self.block.spec):  # both consumers hold the same gradient
                pl.when(self.part == 0)(lambda: tiles.store_tile(tile, gradient))
            else:
                tiles.store_tile(tile, gradient)

    def _start_dq(self, use: jax.Array) -> tiles.Pending:
        """This consumer's half of the columns, over all of the tile's keys."""
        spec, buffers, ring = self.block.spec, self.block.buffers, self.block.rings.gradient
        keys, half = _tile_keys(spec), _half(spec.head_dim)
        ring.wait(use)
        gradient = Tile(buffers.gradient, ring.stage(use), keys, _QUERIES)
        return tiles.multiply(gradient.T, Tile(buffers.k, 0, keys, half, 0, self.part * half))

    def _add_to_dq(self, queries: _Queries, use: jax.Array, dq: jax.Array) -> None:
        block = self.block
        block.rings.gradient.release(use)
        window = tensors.query_window(block.dq_sum, block.spec.layout_q, *queries)
        sums.add(window, dq, self.part * dq.shape[1], block.buffers.dq)
