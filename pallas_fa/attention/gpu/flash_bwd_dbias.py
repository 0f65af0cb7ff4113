"""A bias's gradient with no atomics: a tile of it stays in registers.

The sequences and heads that share the tile stream past, and each computes its scores again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa import backends
from pallas_fa._gpu import gmem, registers, smem, tma
from pallas_fa._gpu.barriers import Pipeline, PipelineShape
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide, round_up
from pallas_fa._gpu.persistent import Kernel, Role, consumers_and_producer, on_warps
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._gpu.wgmma import WGMMA_K, Pending, wgmma, wgmma_wait
from pallas_fa._math import cdiv
from pallas_fa.attention.gpu import bias, score_operands, softmax, tensors
from pallas_fa.attention.gpu.block import Block
from pallas_fa.attention.gpu.flash_bwd_dq import load_lse_delta
from pallas_fa.attention.gpu.scheduler.backward import is_wide
from pallas_fa.attention.gpu.scheduler.block_lists import BlockShape
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.gpu.score_operands import ListEntry, ScoreOperands
from pallas_fa.attention.gpu.tensors import Rows
from pallas_fa.attention.lengths import Lengths
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Operands, Saved, Spec

_CONSUMERS = 2
_SIDE = _CONSUMERS * ROWS  # a tile's queries, and its keys

type _Place = tuple[jax.Array, ...]  # a tile's start on the bias's four axes
type _Pair = tuple[jax.Array, jax.Array]


def _grid(spec: Spec) -> tuple[int, ...]:
    assert spec.bias_shape is not None
    return *spec.bias_shape[:2], *(cdiv(size, _SIDE) for size in spec.bias_shape[2:])


def suits(spec: Spec, operands: Operands, interpret: bool) -> bool:
    """Whether it takes the call, and does better than atomics in the other kernels."""
    if spec.bias_shape is None or min(spec.bias_shape[2:]) == 1 or is_wide(spec):
        return False
    batch, heads, rows, columns = _grid(spec)
    sparse = operands.mask is not None or operands.q_segment_ids is not None  # it skips less
    fills = 2 * batch * heads * rows * columns >= backends.num_sms(interpret)
    return spec.deterministic or (fills and not sparse)


def bwd_dbias(
    spec: Spec, saved: Saved[jax.Array], operands: Operands, interpret: bool
) -> jax.Array:
    scores, _ = score_operands.prepare(spec, operands, BlockShape(_SIDE, 1, _SIDE))
    assert scores.bias is not None
    width = max(spec.head_dim, spec.head_dim_v)
    size, bias_size = tma.load_bytes(2 * _SIDE, width), bias.stage_bytes(spec, _SIDE, _SIDE)
    bias_stages = 2 if 2 * bias_size + 3 * size <= tensors.SMEM_BYTES else 1
    stages = (tensors.SMEM_BYTES - bias_stages * bias_size) // size
    buffers = [
        smem.tile_buffer(stages, 2 * _SIDE, width, spec.dtype),
        *bias.buffer(spec, bias_stages, _SIDE, _SIDE),
    ]
    shapes = [PipelineShape(n, _CONSUMERS) for n in (stages, bias_stages)]

    def roles(*refs: Any) -> list[Role]:
        *arrays, buffers, pipelines, _ = refs
        block = _Block(spec, *arrays, *buffers, *pipelines)
        return [block.consume, on_warps(block.load_operands, block.load_bias)]

    warpgroups = consumers_and_producer(_CONSUMERS, producer_registers=24)
    num_sms = backends.num_sms(interpret)
    kernel = Kernel("flash_attention_backward_bias", num_sms, warpgroups, buffers, shapes)
    inputs = jax.tree.map(jnp.atleast_1d, operands.lengths), saved, scores._replace(lists=None)
    out_type = jax.ShapeDtypeStruct(scores.bias.shape, scores.bias.dtype)
    return kernel.launch(roles, interpret, [out_type], *inputs)[0][..., : spec.extent_kv]


@dataclasses.dataclass(frozen=True)
class _Block:
    """A step takes two stages of `buffer`: Q above K, and then dO above V."""

    spec: Spec
    lengths: Lengths
    saved: Saved[Ref]
    operands: ScoreOperands[Ref]
    dbias: Ref
    buffer: Ref
    bias_buffer: Ref
    pipeline: Pipeline
    bias_pipeline: Pipeline

    def _over_tiles(self, visit: Callable[[jax.Array, _Place, jax.Array], jax.Array]) -> _Pair:
        """Folds `visit(number, place, count)`. Returns the numbers of tiles and of stages."""
        (batch, heads, rows, columns), num_sms = _grid(self.spec), lax.axis_size("sm")
        sm = lax.axis_index("sm")

        def step(number: jax.Array, count: jax.Array) -> jax.Array:
            rest, column = divide(sm + number * num_sms, columns)
            rest, row = divide(rest, rows)
            return visit(number, (*divide(rest, heads), row * _SIDE, column * _SIDE), count)

        tiles = divide(batch * heads * rows * columns + num_sms - 1 - sm, num_sms)[0]
        return tiles, lax.fori_loop(0, tiles, step, jnp.int32(0))

    def _over_sharers[T](self, place: _Place, visit: Callable[[WorkTile, T], T], start: T) -> T:
        """Folds `visit` over the sequences and heads of which some query sees the tile."""
        spec, (batch, heads, *_) = self.spec, _grid(self.spec)

        def of_sequence(sequence: jax.Array, carry: T) -> T:
            own = self.lengths.sequence(spec, sequence)
            fields = own._asdict() | {"sequence": sequence, "token": place[2], "n_block_max": 1}
            work = WorkTile(**dict.fromkeys(WorkTile._fields, 0) | fields)  # type: ignore[arg-type]
            first, stop = visible_keys(spec, own, work.token, _SIDE)
            seen = jnp.maximum(first, place[3]) < jnp.minimum(stop, place[3] + _SIDE)
            last = place[1] + jnp.where(seen, spec.heads_q // heads, 0)
            return lax.fori_loop(
                place[1], last, lambda n, x: visit(work._replace(head=n), x), carry
            )

        return lax.fori_loop(place[0], place[0] + spec.batch // batch, of_sequence, start)

    def _region(self, ref: Ref, place: _Place, row: Index, rows: int) -> Slice:
        token = place[2] + row
        return Slice(ref, True, place[0], token, place[1], self.spec.extent_q - token, rows)

    def load_bias(self) -> None:
        source: Any = self.operands.bias
        pipeline, size = self.bias_pipeline, bias.stage_bytes(self.spec, _SIDE, _SIDE)

        def load(number: jax.Array, place: _Place, count: jax.Array) -> jax.Array:
            tile = Tile(self.bias_buffer, pipeline.stage(number), _SIDE, _SIDE)
            with pipeline.producer_tma(number, size) as barrier:
                region = self._region(source, place, 0, _SIDE)
                tma.load(region, tile, barrier, once=True, column=place[3])
            return count

        pipeline.producer_tail(self._over_tiles(load)[0])

    def load_operands(self) -> None:
        spec, saved, pipeline = self.spec, self.saved, self.pipeline
        pairs = (saved.q, spec.layout_q, saved.k), (saved.dout, spec.layout_out, saved.v)

        def load_tile(_: jax.Array, place: _Place, count: jax.Array) -> jax.Array:
            def load(work: WorkTile, count: jax.Array) -> jax.Array:
                queries = Rows(work, work.token, work.q_len, work.head, _SIDE)
                keys = Rows(work, place[3], work.kv_len, divide(work.head, spec.group)[0], _SIDE)
                for n, (upper, layout, lower) in enumerate(pairs):
                    regions = queries.of_queries(upper, layout), keys.of_keys(lower, spec.layout_kv)
                    width, stage = upper.shape[3], pipeline.stage(count + n)
                    with pipeline.producer_tma(
                        count + n, tma.load_bytes(2 * _SIDE, width)
                    ) as barrier:
                        for row, region in zip((0, _SIDE), regions, strict=True):
                            tma.load(region, Tile(self.buffer, stage, _SIDE, width, row), barrier)
                return count + len(pairs)

            return self._over_sharers(place, load, count)

        pipeline.producer_tail(self._over_tiles(load_tile)[1])

    def consume(self, consumer: jax.Array) -> None:
        row, kept = consumer * ROWS, 1 - self.spec.dropout_rate

        def run_tile(number: jax.Array, place: _Place, count: jax.Array) -> jax.Array:
            added = Tile(self.bias_buffer, self.bias_pipeline.stage(number), ROWS, _SIDE, row)

            def step(work: WorkTile, carry: _Pair) -> _Pair:
                return carry[0] + 2, carry[1] + self._dscores(work, row, place[3], added, carry[0])

            self.bias_pipeline.wait(number)
            count, total = self._over_sharers(place, step, (count, registers.full(0.0, _SIDE)))
            self.bias_pipeline.release(number)
            total = total * (1 / kept) if self.spec.dropout_rate else total
            gmem.store(self._region(self.dbias, place, row, ROWS), total, place[3])
            return count

        self._over_tiles(run_tile)

    def _dscores(
        self, work: WorkTile, row: jax.Array, key: jax.Array, added: Tile, count: jax.Array
    ) -> jax.Array:
        spec, operands, pipeline = self.spec, self.operands, self.pipeline

        def start(count: jax.Array, width: int) -> Pending:
            depth, stage = round_up(width, WGMMA_K), pipeline.stage(count)
            pipeline.wait(count)
            keys = Tile(self.buffer, stage, _SIDE, depth, _SIDE)
            return wgmma(Tile(self.buffer, stage, ROWS, depth, row), keys.T)

        rows = Rows(work, work.token + row, work.q_len, work.head, ROWS)
        lse, delta = load_lse_delta(spec, self.saved, rows)
        qk, pending = start(count, spec.head_dim), start(count + 1, spec.head_dim_v)
        dense = operands.mask is not None or operands.row_ids is not None
        entry = ListEntry(divide(key, _SIDE)[0], jnp.bool_(True) if dense else None)
        block = Block(spec, operands, rows, entry, _SIDE)
        capped = softmax.softcap(spec, wgmma_wait(qk, pending=1))
        pipeline.release(count)
        scores = block.scores(capped, smem.gather_rows(added, registers.row_index()))
        probs = softmax.score_mod(spec).probs(scores, broadcast_rows(lse, scores))
        dprobs = wgmma_wait(pending)
        pipeline.release(count + 1)
        dscores = probs * (block.dropout()(dprobs) - broadcast_rows(delta, scores))
        return dscores if operands.padded_keys is None else jnp.where(probs == 0.0, 0.0, dscores)
