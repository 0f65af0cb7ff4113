"""The backward kernel of latent attention, with or without `indices`.

A tile is up to 64 heads of one query. Its Q and dO stay in SMEM while its keys are gathered a block
at a time. One warpgroup makes the probs and the other dS, and each holds half of dQ. Each key's
gradient is added to global memory atomically, at a rate that bounds the kernel: so the dQ matmul
and the next block's loads run under those additions.

The sums may be larger than the L2 cache. The lists are then put in order first. A tile starts as
far into its list as the first SM is into its own, and wraps around, so all add to the same keys.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa import backends
from pallas_fa._gpu import gmem, registers, row_gather, row_scatter, smem, thread_block
from pallas_fa._gpu.barriers import PingPong, Pipeline, PipelineShape
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS, divide, on_first_warp
from pallas_fa._gpu.persistent import Kernel, Role, Warpgroups
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import wgmma, wgmma_wait
from pallas_fa.attention import sparse
from pallas_fa.attention.gpu import softmax
from pallas_fa.attention.gpu.key_lists import BLOCK_KEYS, KeyList, KeyLists
from pallas_fa.attention.gpu.key_order import in_rough_order
from pallas_fa.attention.gpu.latent_producer import LATENT_DIM, ROPE_DIM
from pallas_fa.attention.gpu.scheduler.tile_scheduler import L2_BYTES
from pallas_fa.attention.gpu.sparse import tile_heads
from pallas_fa.attention.problem import Operands, Saved, Spec

_HALF = LATENT_DIM // 2
_CHUNK = 64  # columns of the keys' gradient that a warpgroup holds at once
_REGISTERS = 232, 232, 40  # of the two consumers and the producer
_FRACTION = 256  # of a list, in which progress is counted
_CACHED_BYTES = L2_BYTES // 2  # of sums, which stay in the L2 cache in any order of additions


class _Inputs[T](NamedTuple):
    """Matrices, with a row for each query and head, or for each key."""

    q: list[T]  # the latent part, and any rotary part
    k: list[T]
    dout: T
    lse: T  # one column
    delta: T
    lists: KeyLists


class _Stages[T](NamedTuple):
    """Each has one stage."""

    rotation: T  # the block that a tile starts at
    q: T  # and dO
    k: T
    probs: T
    ds: T


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    spec: Spec
    inputs: _Inputs[Ref]
    dq: list[Ref]
    dk: Ref  # float32, with both parts
    progress: Ref  # of the first SM. It starts undefined, and any value is safe.
    pipelines: _Stages[Pipeline]
    buffers: _Stages[Ref]
    dout: Ref

    @property
    def heads(self) -> int:
        return tile_heads(self.spec.heads_q)

    def _for_each_tile(self, visit: Callable[..., None]) -> tuple[jax.Array, jax.Array]:
        """Runs `visit(its first row, list, blocks, tiles before it, blocks before it)`."""
        sm, num_sms = lax.axis_index("sm"), lax.axis_size("sm")
        tiles = divide(len(self.inputs.dout) // self.heads - sm + num_sms - 1, num_sms)[0]

        def step(n: jax.Array, count: jax.Array) -> jax.Array:
            row = (n * num_sms + sm) * self.heads
            listed = self.inputs.lists.of_query(divide(row, self.spec.heads_q)[0])
            blocks = listed.used_blocks()
            visit(row, listed, blocks, n, count)
            return count + blocks

        return tiles, lax.fori_loop(0, tiles, step, jnp.int32(0))

    def _order(self, tiles: jax.Array, blocks: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A tile's block at each step."""
        self.pipelines.rotation.wait(tiles)
        rotation = self.buffers.rotation[0]
        self.pipelines.rotation.release(tiles, when=rotation >= 0)  # only once it is read
        return lambda step: step + rotation - jnp.where(step + rotation < blocks, 0, blocks)

    def load(self, _: jax.Array) -> None:
        inputs, pipelines = self.inputs, self.pipelines

        def gather(parts: list[Ref], rows: row_gather.Rows, buffer: Ref) -> None:
            for part, column in zip(parts, (0, LATENT_DIM), strict=False):
                row_gather.copy(part, rows, 0, _columns(buffer, column, part.shape[1]))

        def load_tile(
            row: jax.Array, listed: KeyList, blocks: jax.Array, tiles: jax.Array, count: jax.Array
        ) -> None:
            def rotate() -> None:
                with pipelines.rotation.producer_store(tiles):
                    done = gmem.peek(self.progress) & _FRACTION - 1
                    smem.store_word(self.buffers.rotation, divide(done * blocks, _FRACTION)[0])

            def load_block(step: jax.Array) -> None:
                rows = listed.to_gather(order(step))
                with pipelines.k.producer_async(count + step):
                    gather(inputs.k, rows, self.buffers.k)
                done = divide((order(step) + 1) * _FRACTION + blocks - 1, blocks)[0]
                pl.when(lax.axis_index("sm") == 0)(lambda: gmem.post(self.progress, done))

            on_first_warp(rotate)
            order = self._order(tiles, blocks)
            pl.when(blocks > 0)(lambda: load_block(jnp.int32(0)))  # its stage is free first
            rows = row_gather.consecutive(row, self.heads, ROWS)
            with pipelines.q.producer_async(tiles):
                gather(inputs.q, rows, self.buffers.q)
                gather([inputs.dout], rows, self.dout)
            pl.loop(1, blocks)(load_block)

        tiles, count = self._for_each_tile(load_tile)
        pipelines.rotation.producer_tail(tiles)
        pipelines.q.producer_tail(tiles)
        pipelines.k.producer_tail(count)

    def _make_probs(
        self, listed: KeyList, block: jax.Array, count: jax.Array, lse: jax.Array
    ) -> None:
        mod, keys = softmax.score_mod(self.spec), listed.to_mask(block)
        self.pipelines.k.wait(count)
        qk = wgmma_wait(wgmma(_columns(self.buffers.q), _columns(self.buffers.k).T))
        scores = listed.mask(mod.cap(qk), keys)
        probs = mod.probs(scores, broadcast_rows(lse * mod.lse_factor, scores))
        with self.pipelines.probs.producer_store(count):
            smem.store_tile(
                _columns(self.buffers.probs), registers.downcast(probs, self.spec.dtype)
            )
        self.pipelines.probs.wait(count)

    def _make_ds(self, _: KeyList, __: jax.Array, count: jax.Array, delta: jax.Array) -> None:
        self.pipelines.k.wait(count)
        dprobs = wgmma_wait(wgmma(_columns(self.dout), _columns(self.buffers.k, 0, LATENT_DIM).T))
        dprobs = (dprobs - broadcast_rows(delta, dprobs)) * self.spec.scale
        self.pipelines.probs.wait(count)
        ds = dprobs * registers.upcast(smem.load_tile(_columns(self.buffers.probs)))
        with self.pipelines.ds.producer_store(count):
            smem.store_tile(_columns(self.buffers.ds), registers.downcast(ds, self.spec.dtype))

    def consume(self, half: int, _: jax.Array) -> None:
        """Of the rotary part, the first warpgroup takes dQ and the second the keys' gradient."""
        inputs, pipelines, buffers = self.inputs, self.pipelines, self.buffers
        probs, ds = _columns(buffers.probs), _columns(buffers.ds)
        # (the part, the first column, the columns) of its share of dQ
        shares = [(0, half * _HALF + n, _HALF // 2) for n in (0, _HALF // 2)]
        chunks = list(range(half * _HALF, (half + 1) * _HALF, _CHUNK))
        if self.spec.rope_dim and half == 0:
            shares.append((1, 0, ROPE_DIM))
        elif self.spec.rope_dim:
            chunks.append(LATENT_DIM)

        def run_tile(
            row: jax.Array, listed: KeyList, blocks: jax.Array, tiles: jax.Array, count: jax.Array
        ) -> None:
            def own_rows(ref: Ref) -> Slice:
                return Slice(ref, False, 0, row, 0, self.heads, ROWS)

            # The tile's spare rows have zeros for Q, dO and both of these, and so add nothing.
            per_row = gmem.load(own_rows((inputs.lse, inputs.delta)[half]))

            order = self._order(tiles, blocks)

            def step(at: jax.Array, dq: list[jax.Array]) -> list[jax.Array]:
                block = order(at - count)
                rows = listed.by_row(block)
                (self._make_probs, self._make_ds)[half](listed, block, at, per_row)
                pipelines.ds.wait(at)
                for n, column in enumerate(chunks):
                    dk = wgmma(ds.T, _columns(buffers.q, column, _CHUNK))
                    if column < LATENT_DIM:
                        dk = wgmma(probs.T, _columns(self.dout, column, _CHUNK), dk)
                    if n == 0:
                        keys = [_columns(buffers.k, p * LATENT_DIM + c, w) for p, c, w in shares]
                        pending = [wgmma(ds, *pair) for pair in zip(keys, dq, strict=True)]
                    dk = wgmma_wait(dk, pending=len(shares) * (n == 0))
                    if n == len(chunks) - 1:
                        pipelines.probs.release(at)
                        pipelines.ds.release(at)
                    row_scatter.atomic_add(self.dk, rows, column, dk)
                    if n == 0:
                        dq = [wgmma_wait(each) for each in pending]
                        pipelines.k.release(at)
                return dq

            pipelines.q.wait(tiles)
            dq = lax.fori_loop(
                count, count + blocks, step, [registers.full(0.0, w) for *_, w in shares]
            )
            pipelines.q.release(tiles)
            for (part, column, _), values in zip(shares, dq, strict=True):
                gmem.store(own_rows(self.dq[part]), values, column)

        (pipelines.probs, pipelines.ds)[half].producer_tail(self._for_each_tile(run_tile)[1])


def _columns(buffer: Ref, first: int = 0, count: int | None = None) -> Tile:
    return Tile(buffer, 0, ROWS, count or buffer.shape[2], 0, first)


def latent_bwd(
    spec: Spec, saved: Saved[jax.Array], operands: Operands, interpret: bool
) -> tuple[jax.Array, ...]:
    q, kv, _, dout, lse, delta = saved
    queries, width = sparse.flat_queries(spec, q, operands), LATENT_DIM + (spec.rope_dim or 0)
    keys = [cache.values for cache in sparse.flat_caches(spec, kv, operands)]
    # A row with an LSE of -inf has probs of 0.
    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse)
    lse, delta = (sparse.statistic_by_query(x).reshape(1, -1, 1, 1) for x in (lse, delta))
    if operands.indices is not None and 4 * width * spec.max_kv > _CACHED_BYTES:
        lists = operands.indices.reshape(-1, operands.indices.shape[-1])
        operands = operands._replace(indices=in_rough_order(lists, spec.max_kv, interpret))
    inputs = _Inputs(
        [x.reshape(-1, x.shape[2]) for x in queries],
        keys,
        sparse.by_query(dout, spec.layout_out).reshape(-1, LATENT_DIM),
        lse,
        delta,
        KeyLists.of(spec, operands, len(keys[0])),
    )

    def roles(
        inputs: _Inputs[Ref],
        dk: Ref,
        dq: list[Ref],
        progress: Ref,
        buffers: list[Ref],
        pipelines: list[Pipeline],
        _: PingPong,
    ) -> list[Role]:
        stages = _Stages(*pipelines), _Stages(*buffers[:-1])
        own = _ThreadBlock(spec, inputs, dq, dk, progress, *stages, buffers[-1])
        return [functools.partial(own.consume, 0), functools.partial(own.consume, 1), own.load]

    loads = PipelineShape(1, 2, producer_warps=0, async_threads=WARPGROUP_THREADS)
    stores = PipelineShape(1, 2, producer_warps=WARPGROUP_WARPS)
    # The interpreter has no atomics, and would see a race between two thread blocks.
    num_sms = 1 if interpret else backends.num_sms()
    widths = width, width, BLOCK_KEYS, BLOCK_KEYS, LATENT_DIM
    kernel = Kernel(
        "latent_attention_bwd",
        min(num_sms, len(inputs.dout) // tile_heads(spec.heads_q)),
        [Warpgroups(1, count) for count in _REGISTERS],
        [thread_block.vector(1), *(smem.tile_buffer(1, ROWS, n, spec.dtype) for n in widths)],
        _Stages(PipelineShape(1, 3), loads, loads, stores, stores),
    )
    dk = jax.new_ref(jnp.zeros((len(keys[0]), width), jnp.float32))
    dq_types = [jax.ShapeDtypeStruct((1, len(x), 1, x.shape[1]), x.dtype) for x in inputs.q]
    dq, _ = kernel.launch(
        roles, interpret, [dq_types, jax.ShapeDtypeStruct((1,), jnp.int32)], inputs, dk
    )
    parts = jnp.split(jax.freeze(dk), [LATENT_DIM] if spec.rope_dim else [], 1)
    dq = [x.reshape(like.shape) for x, like in zip(dq, queries, strict=True)]
    return sparse.finish_gradients(spec, kv, dq, list(map(row_scatter.natural_order, parts)))
