"""The forward kernel for plain prefills. It reads q, k and v where they lie, with no copies.

It computes the transposed problem, S^T = K Q^T and O^T = V^T P^T. The PV matmul then streams Dv
rows past each tile of P, so a head dim below the MXU's width wastes none of that matmul. Queries
lie along the lanes, where a row's statistics take one element and not a whole row of a register.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa._math import LOG2_E
from pallas_fa.attention import layouts
from pallas_fa.attention.masks import key_range
from pallas_fa.attention.problem import Operands, Qkv, Spec
from pallas_fa.attention.scores import ScoreMod
from pallas_fa.attention.tpu import matmul, softmax, token_major
from pallas_fa.attention.tpu.launch import IN_HBM, Grid, Step
from pallas_fa.attention.tpu.mask import all_full, divide
from pallas_fa.attention.tpu.producer import NUM_STAGES, Buffers, KeyRange, Producer
from pallas_fa.attention.tpu.schedule import WorkTile
from pallas_fa.attention.tpu.tiling import LANES, Tiling, stored_order
from pallas_fa.attention.tpu.types import Flag, Index, Ref, aligned, vmem

SUBLANES = 8
# A row's sum of unnormalised probs may lie in this range before its row_max has to follow it.
_LEAST_SUM, _MOST_SUM = 2.0**-16, 2.0**32
_BACKOFF = 32  # blocks that take the online step after a row left that range
_OPTIONS = {"scale", "causal", "left", "right", "softcap", "return_lse"}


class Inputs[T](NamedTuple):
    q: T  # in its stored order
    k: T  # all of it, in HBM
    v: T
    sinks: T | None  # (heads, 1, columns)


class State(NamedTuple):
    """A tile's Refs. Its columns are all its tokens, for each query head of a KV head in turn."""

    row_sum: Ref  # (heads, 8, columns), with a partial sum in each sublane
    out: Ref  # (heads, Dv, columns), not yet normalised


class Scratch(NamedTuple):
    producer: Buffers
    q: Ref  # (heads, D, columns)
    row_max: Ref  # (heads, 1, columns)
    state: State
    saved: State  # from before a step that may be undone
    k: Ref  # (heads, keys, D): the current block
    v: Ref  # (heads, Dv, keys)
    backoff: Ref  # in SMEM: the blocks of `_BACKOFF` that are left


def takes(spec: Spec, operands: Operands) -> bool:
    plain = set(spec.options) <= _OPTIONS and operands.options <= {"sinks"}
    return plain and spec.dtype == jnp.bfloat16


def forward(
    spec: Spec, qkv: Qkv, operands: Operands, interpret: bool, tiling: Tiling
) -> tuple[jax.Array, jax.Array | None]:
    tokens, heads = tiling.block_m // spec.group, tiling.heads * spec.group
    orders = _Orders.of(spec)
    grid = Grid.of(spec, operands.sequences, tiling, writes_keys=False)
    q = _arrange(qkv[0], spec.layout_q, orders.q, tokens)
    keys = (
        spec.extent_kv
        if spec.extent_kv % LANES == 0
        else pl.cdiv(spec.extent_kv, tiling.block_n) * tiling.block_n
    )
    k, v = (
        _arrange(x, spec.layout_kv, order, keys)
        for x, order in zip(qkv[1:], orders[1:3], strict=True)
    )
    sizes = {"S": q.shape[1 + orders.q.index("S")], "N": spec.heads_q, "D": spec.head_dim_v}
    out_type = jax.ShapeDtypeStruct((len(q), *map(sizes.__getitem__, orders.out)), spec.dtype)
    lse_type = jax.ShapeDtypeStruct((len(q), spec.heads_q // heads, heads, sizes["S"]), jnp.float32)
    sinks = operands.sinks
    if sinks is not None:
        sinks = jnp.repeat(sinks, tokens).reshape(spec.heads_kv, 1, tiling.block_m)

    def blocks(x: jax.Array | jax.ShapeDtypeStruct, order: str) -> pl.BlockSpec | None:
        return grid.blocks(
            x, "s" + order.translate(str.maketrans("SND", "rh.")), s=1, h=heads, r=tokens
        )

    def body(step: Step, inputs: Inputs[Ref], results: tuple[Ref, Ref], scratch: Scratch) -> None:
        masked = not all_full(grid.work_tiles, tiling.block_n)
        consumer = _Consumer(
            spec, tiling, softmax.score_mod(spec, operands), orders, masked, step.work, scratch
        )
        sources, zeroed = (inputs.k, inputs.v), (masked, masked)
        producer = _Producer(spec, tiling, step, sources, {}, scratch.producer, zeroed, orders[1:3])
        consumer.prologue(inputs.q, step.first)
        producer.mainloop(consumer.step)  # type: ignore[arg-type]
        consumer.epilogue(*results, inputs.sinks)

    inputs = Inputs(q, k, v, sinks)
    input_blocks = Inputs(blocks(q, orders.q), IN_HBM, IN_HBM, grid.blocks(sinks, "h.."))
    results = out_type, lse_type if spec.return_lse else None
    result_blocks = (
        blocks(out_type, orders.out),
        grid.blocks(results[1], "sh.r", s=1, h=1, r=tokens),
    )
    out, lse = grid.launch(
        body,
        "flash_attention_prefill",
        None,
        (inputs, input_blocks),
        (results, result_blocks),
        _scratch(spec, tiling, orders),
        interpret,
    )
    out = lax.slice_in_dim(out, 0, spec.extent_q, axis=1 + orders.out.index("S"))
    out = out.transpose(0, *(1 + orders.out.index(axis) for axis in _axes(spec.layout_out)))
    if lse is not None:
        lse = lse[..., : spec.extent_q].reshape(layouts.lse_shape(spec))
    return out[0] if spec.layout_out == "TND" else out, lse


class _Orders(NamedTuple):
    """The order in memory of each tensor's axes after the batch: "SND", "NSD" or "NDS"."""

    q: str
    k: str
    v: str
    out: str

    @classmethod
    def of(cls, spec: Spec) -> "_Orders":
        return cls(
            stored_order(spec.layout_q, spec.heads_q, spec.head_dim),
            stored_order(spec.layout_kv, spec.heads_kv, spec.head_dim),
            stored_order(spec.layout_kv, spec.heads_kv, spec.head_dim_v),
            stored_order(spec.layout_out, spec.heads_q, spec.head_dim_v),
        )


def _axes(layout: str) -> str:
    return "NSD" if layout == "BNSD" else "SND"


def _arrange(x: jax.Array, layout: str, order: str, least_tokens: int) -> jax.Array:
    """With its axes in the order that XLA stores them in, which moves no data."""
    x = x[None] if layout == "TND" else x
    x = x.transpose(0, *(1 + _axes(layout).index(axis) for axis in order))
    padding = [
        (0, max(least_tokens - n, 0) * (axis == "S"))
        for axis, n in zip("B" + order, x.shape, strict=True)
    ]
    return jnp.pad(x, padding) if any(map(sum, padding)) else x


def _scratch(spec: Spec, tiling: Tiling, orders: _Orders) -> Scratch:
    heads, keys, columns = tiling.heads, tiling.block_n, tiling.block_m

    def stages(order: str, dim: int) -> Ref:
        sizes = {"S": keys, "N": heads, "D": LANES if order == "SND" else dim}
        return vmem(spec.dtype, NUM_STAGES * dim // sizes["D"], *map(sizes.__getitem__, order))

    copies = stages(orders.k, spec.head_dim), stages(orders.v, spec.head_dim_v)
    word = pltpu.SMEM((1,), jnp.int32)
    state = State(*(vmem(jnp.float32, heads, n, columns) for n in (SUBLANES, spec.head_dim_v)))
    return Scratch(
        producer=Buffers(copies, (), pltpu.SemaphoreType.DMA((NUM_STAGES,)), word, {}),
        q=vmem(spec.dtype, heads, spec.head_dim, columns),
        row_max=vmem(jnp.float32, heads, 1, columns),
        state=state,
        saved=state,
        k=vmem(spec.dtype, heads, keys, spec.head_dim),
        v=vmem(spec.dtype, heads, spec.head_dim_v, keys),
        backoff=word,  # type: ignore[arg-type]
    )


class _Block(NamedTuple):
    """One stage of K or V in VMEM: some keys of all the tile's heads."""

    buffer: Ref
    stages: list[Index]  # into the buffer: one, or one for each 128 lanes of a token-major block
    order: str
    interpret: bool

    def heads(self, transposed: bool) -> list[jax.Array]:
        """Each as (keys, D) or, `transposed`, as (D, keys)."""
        if self.order == "SND":
            parts = [token_major.load_heads(self.buffer, at, self.interpret) for at in self.stages]
            heads = [jnp.concatenate(lanes, 1) for lanes in zip(*parts, strict=True)]
        else:
            heads = list(self.buffer[self.stages[0]])
        return [x.T for x in heads] if transposed != (self.order == "NDS") else heads


@dataclasses.dataclass(frozen=True)
class _Producer(Producer):
    """Hands on each block in the order that it is stored in."""

    orders: tuple[str, ...] = ()

    @property
    def _dma_keys(self) -> int:
        tokens = self.sources[0].shape[1 + self.orders[0].index("S")]
        return min(tokens & -tokens, self.tiling.block_n)

    def _blocks(self, stage: Index) -> list[_Block]:
        return [
            _Block(
                ref,
                [stage + at for at in range(0, ref.shape[0], NUM_STAGES)],
                order,
                self.step.interpret,
            )
            for ref, order in zip(self.buffers.copies, self.orders, strict=True)
        ]

    def _copies(self, stage: Index, outer: Index, head: Index, token: Index, row: Index) -> list:
        size, heads, whole = self._dma_keys, self.tiling.heads, slice(None)
        local = pl.ds(aligned(head, heads), heads) if heads < self.spec.heads_kv else whole
        sources = {"S": pl.ds(aligned(token, size), size), "N": local, "D": whole}
        targets = {"S": pl.ds(aligned(row, size), size), "N": whole, "D": whole}
        copies = []
        for source, block in zip(self.sources, self._blocks(stage), strict=True):
            for number, at in enumerate(block.stages):
                lanes = {"D": pl.ds(number * LANES, LANES)} if len(block.stages) > 1 else {}
                copy = pltpu.make_async_copy(
                    source.at[outer, *((sources | lanes)[axis] for axis in block.order)],
                    block.buffer.at[at, *(targets[axis] for axis in block.order)],
                    self.buffers.semaphores.at[stage],
                )
                copies.append(copy)
        return copies

    def _receive(self, span: KeyRange, stage: Index) -> list[_Block]:  # type: ignore[override]
        self._wait(span, stage)
        keys, blocks = self.tiling.block_n, self._blocks(stage)
        first, stop = (key - span.block * keys for key in (span.first_key, span.stop_key))

        @pl.when(any(self.zeroed) and (first > 0) | (stop < keys))
        def _() -> None:  # neither a prob of 0 nor an added -inf cancels a NaN
            for buffer, stages, order, _ in blocks:
                for at in stages:
                    if order == "SND":
                        token_major.zero_outside(buffer, at, first, stop)
                    else:
                        key = lax.broadcasted_iota(jnp.int32, buffer.shape[1:], order.index("S"))
                        buffer[at] = _select((key >= first) & (key < stop), buffer[at], 0.0)

        return blocks


def _select(condition: jax.Array, x: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    """`jnp.where` on bfloat16, by way of float32, since v4 and v5 select only 32-bit values."""
    return jnp.where(condition, x.astype(jnp.float32), otherwise).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Consumer:
    """Computes one work tile."""

    spec: Spec
    tiling: Tiling
    mod: ScoreMod
    orders: _Orders
    masked: bool  # whether any block of any work tile needs a mask
    work: WorkTile
    scratch: Scratch

    @property
    def _tokens(self) -> int:
        return self.tiling.block_m // self.spec.group

    def _token(self) -> jax.Array:
        """(1, columns): each column's token in the tile."""
        return lax.broadcasted_iota(jnp.int32, (1, self.tiling.block_m), 1) & (self._tokens - 1)

    def _owns(self, token: jax.Array) -> jax.Array:
        row = token * self.spec.group
        return (row >= self.work.first_row) & (row < self.work.stop_row)

    def _columns(self, head: int) -> tuple[int, slice, pl.Slice]:
        """Where a query head of the tile lies in a scratch buffer."""
        kv_head, member = divmod(head, self.spec.group)
        return kv_head, slice(None), pl.ds(member * self._tokens, self._tokens)

    def prologue(self, q: Ref, first: Flag) -> None:
        scratch = self.scratch
        scratch.backoff[0] = jnp.where(first, 0, scratch.backoff[0])
        whole = q[...].swapaxes(1, 2) if self.orders.q == "SND" else q[...]
        for head, values in enumerate(whole[0]):
            scratch.q[self._columns(head)] = values if self.orders.q == "NDS" else values.T
        for buffer in (scratch.row_max, *scratch.state):
            buffer[...] = jnp.zeros(buffer.shape, jnp.float32)

    def step(self, block: Index, k: _Block, v: _Block, _streams: object) -> None:
        work, scratch, keys = self.work, self.scratch, self.tiling.block_n
        position = self._token() + work.tile * self._tokens + work.shift
        bounds = key_range(self.spec, work, position)
        visible = tuple(bound + work.kv_start - block * keys for bound in bounds)
        backoff = scratch.backoff[0]
        scratch.backoff[0] = jnp.maximum(backoff - 1, 0)
        done = lax.cond(backoff == 0, lambda: self._try_stale_step(k, v, visible), lambda: 0)
        pl.when(done == 0)(lambda: self._online_step(k, v, visible))

    def _scores(self, head: Index, k: jax.Array) -> jax.Array:
        """(keys, columns)."""
        return self.mod.cap(matmul.dot((k,), (self.scratch.q[head],)))

    def _seen(self, visible: tuple[jax.Array, ...]) -> jax.Array:
        """(keys, columns), from each column's `visible` keys [first, stop)."""
        key = lax.broadcasted_iota(jnp.int32, (self.tiling.block_n, self.tiling.block_m), 0)
        if self.spec.left is None and self.spec.layout_kv != "TND":
            return key < visible[1]
        return (key >= visible[0]) & (key < visible[1])

    def _terms(self, scores: jax.Array, row_max: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        probs = jnp.exp2((scores - row_max) * self.mod.scale_log2)
        row_sum = probs.reshape(-1, SUBLANES, probs.shape[1]).sum(axis=0)
        return row_sum, matmul.dot((v,), matmul.split(probs, 1))

    def _try_stale_step(self, k: _Block, v: _Block, visible: tuple[jax.Array, ...]) -> jax.Array:
        """Adds a block under the stale row_max, which starts as 0. Returns 1 if it did.

        A score can then be exponentiated as soon as it exists. If a row's sum leaves the range in
        which that is accurate, the step is undone.
        """
        scratch, heads = self.scratch, self.tiling.heads
        keys, values = k.heads(False), v.heads(True)
        sees_any = jnp.minimum(visible[1], self.tiling.block_n) > jnp.maximum(visible[0], 0)
        least, failed = jnp.where(sees_any, _LEAST_SUM, 0.0), jnp.zeros(sees_any.shape, jnp.float32)
        # Added to all heads, it takes fewer instructions than a select. A NaN undoes the step.
        mask = jnp.where(self._seen(visible), 0.0, -jnp.inf)
        upcoming = self._scores(0, keys[0])
        for head in range(heads):
            scores = upcoming + mask if self.masked else upcoming
            if head + 1 < heads:  # the MXU takes matmuls in order, so this one fills the wait
                upcoming = self._scores(head + 1, keys[head + 1])
            # Given a transpose as its operand, a matmul would do it on the MXU and not the XLU.
            scratch.v[head] = values[head]
            terms = self._terms(scores, scratch.row_max[head], scratch.v[head])
            for buffer, saved, term in zip(scratch.state, scratch.saved, terms, strict=True):
                saved[head] = before = buffer[head]
                buffer[head] = before + term
            row_sum = scratch.state.row_sum[head].sum(axis=0, keepdims=True)
            failed = jnp.where((row_sum >= least) & (row_sum <= _MOST_SUM), failed, 1)
        undo = jnp.where(self._owns(self._token()), failed, 0).max() > 0

        @pl.when(undo)
        def _() -> None:
            scratch.backoff[0] = _BACKOFF

            @pl.loop(0, heads)
            def _(head: Index) -> None:
                for buffer, saved in zip(scratch.state, scratch.saved, strict=True):
                    buffer[head] = saved[head]

        return jnp.where(undo, 0, 1)

    def _online_step(self, k: _Block, v: _Block, visible: tuple[jax.Array, ...]) -> None:
        """The usual online softmax, a head at a time."""
        scratch, scale_log2 = self.scratch, self.mod.scale_log2
        scratch.k[...] = jnp.stack(k.heads(False))
        scratch.v[...] = jnp.stack(v.heads(True))

        @pl.loop(0, self.tiling.heads)
        def _(head: Index) -> None:
            scores = self._scores(head, scratch.k[head])
            scores = jnp.where(self._seen(visible), scores, -jnp.inf) if self.masked else scores
            is_empty = scratch.state.row_sum[head].sum(axis=0, keepdims=True) == 0
            old = jnp.where(is_empty, softmax.LOWEST, scratch.row_max[head])
            scratch.row_max[head] = new = jnp.maximum(old, scores.max(axis=0, keepdims=True))
            rescale = jnp.exp2((old - new) * scale_log2)
            for buffer, term in zip(
                scratch.state, self._terms(scores, new, scratch.v[head]), strict=True
            ):
                buffer[head] = buffer[head] * rescale + term

    def epilogue(self, out: Ref, lse: Ref | None, sinks: Ref | None) -> None:
        scratch, order, shared = self.scratch, self.orders.out, self.spec.layout_q == "TND"
        scale_log2, owned = self.mod.scale_log2, self._owns(self._token())
        outs, lses = list[jax.Array](), list[jax.Array]()
        for head in range(self.tiling.heads):
            row_sum = scratch.state.row_sum[head].sum(axis=0, keepdims=True)
            row_lse = scratch.row_max[head] * (scale_log2 / LOG2_E) + jnp.log(row_sum)
            factor = 1 / jnp.where(row_sum == 0, 1, row_sum)
            if sinks is not None:
                top = jnp.maximum(jnp.maximum(row_lse, sinks[head]), softmax.LOWEST)
                weight = jnp.exp(row_lse - top)
                total = weight + jnp.exp(sinks[head] - top)
                factor, row_lse = factor * weight / jnp.maximum(total, 1), top + jnp.log(total)
            values = jnp.where(owned, scratch.state.out[head] * factor, 0).astype(out.dtype)
            members = [self._tokens] * self.spec.group
            outs += [x if order == "NDS" else x.T for x in lax.split(values, members, 1)]
            lses += lax.split(jnp.where(owned, row_lse, -jnp.inf), members, 1)
        values = jnp.stack(outs).swapaxes(0, 1) if order == "SND" else jnp.stack(outs)
        self._store(out, values[None], 1 + order.index("S"), shared)
        if lse is not None:
            self._store(lse, jnp.concatenate(lses)[None, None], 3, shared)

    def _store(self, result: Ref, values: jax.Array, token_axis: int, shared: bool) -> None:
        """In a ragged batch, a tile's earlier work tiles have written its earlier tokens."""
        if not shared:
            result[...] = values
            return
        token = lax.broadcasted_iota(jnp.int32, values.shape, token_axis)
        first = jnp.where(self.work.first_in_tile == 1, 0, self.work.first_row)
        is_new = token >= divide(first, self.spec.group)
        result[...] = _select(is_new, values, result[...].astype(jnp.float32))
