"""The backward kernel whose tiles are keys: K and V stay resident while Q and dO stream past.

Scores are computed transposed, so that the weights and their gradient feed the dV and dK products
from registers. The gradient also passes through shared memory into a fifth product, for dQ, which
is added atomically to a float32 buffer in no fixed order. `deterministic` leaves that product out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_fa.attention import schedule, work
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.feed import for_each_item
from pallas_fa.attention.gpu.hiding import hide_queries, pack_mask
from pallas_fa.attention.gpu.hopper import columns, launch, registers, sync, tiles, windows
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
    statistics: Any  # two slots a stage: the LSE in base 2, and delta


class _Rings(NamedTuple):
    resident: sync.Ring
    streamed: sync.Ring
    gradient: sync.Ring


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
    places = places.reordered(work.running_order(places, blocks, kib, places.head, spec.heads_kv))
    first, key_tiles = measure(places)
    return work.tabulate(spec, sequences, places, first, schedule.deal_whole(key_tiles, cores))


def key_major_gradients(
    spec: Spec, saved: tensors.Saved, operands: Operands, interpret: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """dq (None if `spec.deterministic`), dk and dv."""
    # The interpreter has no atomics, so there one core does all the adding.
    cores, keys = 1 if interpret else work.default_cores(), _tile_keys(spec)
    stages = 2 if _is_wide(spec) else 3
    widths = [2 * _half(spec.head_dim), 2 * _half(spec.head_dim_v)]
    buffers = _Buffers(
        *(tiles.buffer(1, keys, width, spec.dtype) for width in widths),
        *(tiles.buffer(stages, _QUERIES, width, spec.dtype) for width in widths),
        dq=columns.buffer(128 if X.get('frag') == 2 else 4),
        statistics=columns.buffer(2 * stages),
        gradient=tiles.buffer(_GRADIENT_STAGES, _PARTS * ROWS, _QUERIES, spec.dtype),
    )
    shapes = [
        sync.RingShape(1, readers=_PARTS),
        sync.RingShape(stages, readers=_PARTS, writers=2),
        sync.RingShape(_GRADIENT_STAGES, _PARTS, writers=_PARTS, writer_warps=launch.WARPGROUP_WARPS),
    ]
    mask = None if operands.mask is None else operands.mask.swapaxes(2, 3)
    sum_shape = (*saved.q.shape[:3], round_up(spec.head_dim, 16))
    dq_sum = None if spec.deterministic else jax.new_ref(jnp.zeros(sum_shape, jnp.float32))

    def body(
        items: Any, saved: Any, mask: Any, dq_sum: Any, dk: Any, dv: Any, buffers: Any, barriers: Any
    ) -> None:
        rings, turns = sync.open_barriers(barriers, shapes, _PARTS)
        core = lax.axis_index("core")
        block = _Block(spec, items, core, saved, mask, dq_sum, dk, dv, buffers, _Rings(*rings), turns)
        loaders = [block.load_resident, block.load_streamed, block.load_statistics]
        launch.run_roles(_PARTS, block.consume, loaders, loader_registers=24)

    items = jnp.asarray(plan_key_tiles(spec, operands.sequences, cores), np.int32)
    dk, dv = launch.kernel(
        body,
        "flash_attention_backward",
        interpret,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (saved.k, saved.v)],
        scratch_types=(buffers, sync.barrier_scratch(shapes, _PARTS, interpret)),
        grid=(cores,),
        grid_names=("core",),
        num_threads=_PARTS + 1,
        thread_name="warpgroup",
    )(items, saved, pack_mask(mask, spec.extent_q, _QUERIES), dq_sum)
    if dq_sum is None:
        return None, dk, dv
    dq = (jax.freeze(dq_sum) * spec.scale).astype(spec.dtype)
    return windows.lane_order(dq, undo=True), dk, dv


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

    def _for_each_step(self, item: Item, visit: Callable[..., Any], start: Any) -> Any:
        """Runs `carry = visit(block of queries, query head, carry)` over an item."""
        group = self.spec.group

        def step(index: jax.Array, carry: Any) -> Any:
            head = item.head * group + lax.rem(index, group)
            return visit(lax.div(index, group), head, carry)

        return lax.fori_loop(item.first * group, item.stop * group, step, start)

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

    def _stream(self, load: Callable[[tuple[Any, ...], jax.Array], None]) -> None:
        def load_item(item: Item, first_use: jax.Array) -> Any:
            def visit(block: jax.Array, head: jax.Array, use: jax.Array) -> jax.Array:
                load((item, block * _QUERIES, item.q_len, head, (_QUERIES, 1)), use)
                return use + 1

            return self._for_each_step(item, visit, first_use)

        self.rings.streamed.close(for_each_item(self.items, self.core, load_item, jnp.int32(0)))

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
                    slot = 2 * ring.stage(use) + index
                    columns.stage(source, self.buffers.statistics, slot, *recipe)

        self._stream(load)

    def consume(self, part: jax.Array) -> None:
        spec, wide = self.spec, _is_wide(self.spec)
        row = 0 if wide else part * ROWS
        widths = [self.saved.k.shape[3], self.saved.v.shape[3]]
        shares = [(_half(w), part * _half(w)) if wide else (w, 0) for w in widths]

        def run_tile(item: Item, carry: Any) -> Any:
            tile, first_use = carry
            self.rings.resident.wait(tile)

            def visit(block: jax.Array, head: jax.Array, carry: Any) -> Any:
                use, sums = carry
                return use + 1, self._step(item, part, row, shares, block, head, use, sums)

            zeros = tuple(registers.filled(0.0, width) for width, _ in shares)
            def deferred() -> Any:
                group = spec.group
                start, stop = item.first * group, item.stop * group
                def at(index):
                    return lax.div(index, group), item.head * group + lax.rem(index, group)
                def step(index, sums, earlier=True):
                    return self._step(item, part, row, shares, *at(index), first_use + index - start, sums, at(index - 1) if earlier else False)
                sums = lax.fori_loop(start + 1, stop, step, step(start, zeros, False))
                last = first_use + stop - start - 1
                b, h = at(stop - 1)
                self._add_to_dq(part, last, (item, b * _QUERIES, item.q_len, h, (_QUERIES, 1)), tiles.result(self._start_dq(part, last)))
                return last + 1, sums
            if X.get("defer"):
                use, (dk, dv) = lax.cond(item.stop > item.first, deferred, lambda: (first_use, zeros))
            else:
                use, (dk, dv) = self._for_each_step(item, visit, (first_use, zeros))
            self.rings.resident.release(tile)
            place = (item, item.token + row, item.kv_span, item.head, ROWS)
            for ref, values, share in zip((self.dk, self.dv), (dk * spec.scale, dv), shares, strict=True):
                windows.store(tensors.key_window(ref, spec.layout_kv, *place), values, share[1])
            return tile + 1, use

        if X.get("turns"): self.turns.start(part)
        _, uses = for_each_item(self.items, self.core, run_tile, (jnp.int32(0), jnp.int32(0)))
        if X.get("turns"): self.turns.finish(part)
        if self.dq_sum is not None:
            self.rings.gradient.close(uses)

    def _step(
        self,
        item: Item,
        part: jax.Array,
        row: Any,
        shares: list[tuple[int, Any]],
        block: jax.Array,
        head: jax.Array,
        use: jax.Array,
        sums: tuple[jax.Array, jax.Array],
        earlier=None,
    ) -> tuple[jax.Array, jax.Array]:
        """Adds one block of one head's queries to this consumer's share of dK and dV."""
        import contextlib
        turn = lambda n: self.turns.turn(part) if X.get("turns", 0) >= n else contextlib.nullcontext()
        spec, buffers, ring = self.spec, self.buffers, self.rings.streamed
        stage = ring.stage(use)

        def against(resident: Any, streamed: Any, width: int) -> tiles.Pending:
            depth = round_up(width, tiles.DEPTH_STEP)
            keys = Tile(resident, 0, ROWS, depth, row)
            return tiles.multiply(keys, Tile(streamed, stage, _QUERIES, depth).T)

        def add(left: jax.Array, streamed: Any, which: int) -> tiles.Pending:
            width, column = shares[which]
            return tiles.multiply(left, Tile(streamed, stage, _QUERIES, width, 0, column), sums[which])

        ring.wait(use)
        with turn(1):
            products = against(buffers.k, buffers.q, spec.head_dim)
            dweights = against(buffers.v, buffers.dout, spec.head_dim_v)
        lse = columns.read(buffers.statistics, 2 * stage)
        scores = softmax.shape_scores(spec, tiles.result(products, later=1))
        visible = hide_queries(spec, self.mask, item, item.token + row, head, block, scores)
        weights = jnp.exp2(visible * softmax.gain(spec) - lse)
        if X.get("pin", 1): ring.hold_back(use)
        delta = columns.read(buffers.statistics, 2 * stage + 1)
        gradient = softmax.score_gradient(spec, scores, weights, tiles.result(dweights), delta)
        weights, gradient = tiles.narrow(weights, spec.dtype), tiles.narrow(gradient, spec.dtype)
        place = (item, block * _QUERIES, item.q_len, head, (_QUERIES, 1))
        order = X.get("order", 0)
        if earlier is not None:
            if order == 0: self._share_gradient(part, use, gradient)
            with turn(2):
                if earlier and order != 2: dq = self._start_dq(part, use - 1)
                dv = add(weights, buffers.dout, 1)
                dk = add(gradient, buffers.q, 0)
                if earlier and order == 2: dq = self._start_dq(part, use - 1)
            if order: self._share_gradient(part, use, gradient)
            if earlier:
                self._add_to_dq(part, use - 1, (item, earlier[0] * _QUERIES, item.q_len, earlier[1], (_QUERIES, 1)), tiles.result(dq, later=0 if order == 2 else 2))
            new_sums = tiles.result(dk), tiles.result(dv)
            ring.release(use)
            return new_sums
        if self.dq_sum is not None and order != 2:
            self._share_gradient(part, use, gradient)
        with turn(2):
            dv = add(weights, buffers.dout, 1)
            if order != 1:
                dk = add(gradient, buffers.q, 0)
        if self.dq_sum is None or _is_wide(spec):
            new_sums = tiles.result(dk), tiles.result(dv)
            ring.release(use)
            if self.dq_sum is not None:
                self._add_to_dq(part, use, place, tiles.result(self._start_dq(part, use)))
            return new_sums
        if order == 2:
            self._share_gradient(part, use, gradient)
        dq = self._start_dq(part, use)
        if order == 1:
            dk = add(gradient, buffers.q, 0)
            self._add_to_dq(part, use, place, tiles.result(dq, later=1))
            new_sums = tiles.result(dk), tiles.result(dv)
            ring.release(use)
            return new_sums
        new_sums = tiles.result(dk, later=1), tiles.result(dv, later=1)
        ring.release(use)
        self._add_to_dq(part, use, place, tiles.result(dq))
        return new_sums

    def _share_gradient(self, part: jax.Array, use: jax.Array, gradient: jax.Array) -> None:
        ring = self.rings.gradient
        with ring.storing(use):
            tile = Tile(self.buffers.gradient, ring.stage(use), ROWS, _QUERIES, part * ROWS)
            tiles.store_tile(tile, gradient)

    def _start_dq(self, part: jax.Array, use: jax.Array) -> tiles.Pending:
        """This consumer's half of the columns, over all of the tile's keys."""
        ring, keys, half = self.rings.gradient, _tile_keys(self.spec), _half(self.spec.head_dim)
        ring.wait(use)
        gradient = Tile(self.buffers.gradient, ring.stage(use), keys, _QUERIES)
        return tiles.multiply(gradient.T, Tile(self.buffers.k, 0, keys, half, 0, part * half))

    def _add_to_dq(self, part: jax.Array, use: jax.Array, place: Any, dq: jax.Array) -> None:
        self.rings.gradient.release(use)
        window = tensors.query_window(self.dq_sum, self.spec.layout_q, *place)
        if X.get("frag"):
            item, token, _, head, _ = place
            first = ((item.sequence * self.spec.heads_q + head) * self.spec.extent_q + token) + part * 32
            def emit(_, tensor, row, zero, smem, regs):
                pre = ".reg .b32 t, w, at; .reg .b64 g; .reg .pred p; mov.b32 t, %tid.x; bfe.u32 w, t, 5, 2; and.b32 t, t, 31; mad.wide.u32 g, w, 4096, $0;"
                four = lambda i: ", ".join(f"${2 + 4 * i + j}" for j in range(4))
                if X["frag"] == 1:
                    text = pre + "mad.wide.u32 g, t, 16, g;" + "".join(f"red.global.add.v4.f32 [g + {i * 512}], {{{four(i)}}};" for i in range(8))
                else:
                    text = pre + "mad.lo.s32 w, w, 4096, $1; mad.lo.s32 at, t, 16, w; cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;" + "".join(f"st.shared.v4.f32 [at + {i * 512}], {{{four(i)}}};" for i in range(8))
                    text += "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff; elect.sync _|p, 0xffffffff; @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [g], [w], 4096; cp.async.bulk.commit_group;"
                launch.ptx(text, windows.row_pointer(tensor, row, zero), smem, *regs)
            launch.inline(emit, first, 0, launch.shared_address(self.buffers.dq) + part * 16384, dq, refs=[self.dq_sum])
            return
        if X.get("nored"): window = dataclasses.replace(window, count=window.count - 100000)
        windows.accumulate(window, dq, part * dq.shape[1])
