"""A decode too small to be worth a plan: one launch, with no pipeline to fill and no combine after.

A cluster of thread blocks takes one KV head of one sequence. Each warp is one KV split: it
scores all of that head's query rows against its own 16 keys at a time, with mma.sync. The splits
are combined in distributed shared memory.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa import backends
from pallas_fa._gpu import gmem, launch, mma, registers
from pallas_fa._gpu.cluster import ClusterCombine
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import WARP_ROWS, divide
from pallas_fa._gpu.registers import broadcast_rows
from pallas_fa._gpu.types import Index, Ref
from pallas_fa._math import cdiv
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.epilogue import final_types
from pallas_fa.attention.gpu.scheduler.tiling import dequantises_kv
from pallas_fa.attention.lengths import Lengths
from pallas_fa.attention.masks import key_range, visible_keys
from pallas_fa.attention.problem import PADDED_LAYOUTS, Operands, Qkv, Sequences, Spec

_LARGEST_CLUSTER = 8
_RESIDENT = 2  # warpgroups whose registers fit in one SM
_CLUSTERED = 0.875  # of the SMs can hold the largest clusters, which cannot span two GPCs
_MOST_TRACED_STEPS = 16  # with traced lengths, a plan costs launches of its own

type _Sums = tuple[softmax.RowState, jax.Array]  # with the output accumulator


def choose_splits(spec: Spec, operands: Operands, interpret: bool) -> ClusterCombine | None:
    """How this kernel would split a head's keys, or None if `flash_fwd` is the faster."""
    rows = spec.extent_q * spec.group
    widths = spec.head_dim, spec.head_dim_v
    others = operands.options - {"block_table", "sinks"}
    if spec.deterministic or spec.split_lse or others or spec.layout_q not in PADDED_LAYOUTS:
        return None
    if dequantises_kv(spec) or rows > WARP_ROWS or any(width % mma.COLUMN_STEP for width in widths):
        return None
    heads = spec.batch * spec.heads_kv
    room = _RESIDENT * backends.num_sms() // heads  # warpgroups a head, if all are to run at once
    blocks = min(max(1 << room.bit_length() >> 1, 2), _LARGEST_CLUSTER)
    if blocks == _LARGEST_CLUSTER and heads * blocks > _CLUSTERED * _RESIDENT * backends.num_sms():
        blocks //= 2
    warpgroups = 2 if room >= 4 * blocks and spec.max_kv > blocks * launch.ROWS else 1
    splits = ClusterCombine(rows, spec.head_dim_v, *((1, 1) if interpret else (blocks, warpgroups)))
    steps = cdiv(spec.max_kv, splits.num_splits * WARP_ROWS)
    if max(widths) > 128:  # a second step's operands would not fit in registers
        return splits if steps == 1 else None
    if not operands.sequences.static:
        return splits if steps <= _MOST_TRACED_STEPS else None
    return splits if blocks >= 4 and steps <= blocks // 2 else None


def decode(
    spec: Spec,
    splits: ClusterCombine,
    qkv: Qkv,
    operands: Operands,
    interpret: bool,
) -> tuple[jax.Array, jax.Array | None]:
    def body(
        qkv: tuple[Ref, ...],
        lengths: Lengths,
        table: Ref,
        sinks: Ref | None,
        results: tuple[Ref, Ref | None],
        scratch: tuple[Ref, ...],
    ) -> None:
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        splits.init(scratch, block)
        sequence, kv_head = divide(lax.axis_index("head"), spec.heads_kv)
        out, lse = results
        head = _Head(spec, sequence, kv_head, lengths.sequence(spec, sequence), table)
        warp, row = divide(registers.row_index(), WARP_ROWS)
        split = (block * splits.warpgroups + warpgroup) * launch.WARPGROUP_WARPS + warp
        splits.send(scratch, row, split, *head.attend(qkv, sinks, row, split, splits.num_splits))

        @pl.loop(0, cdiv(splits.slots, splits.warpgroups))
        def _(turn: jax.Array) -> None:
            slot = turn * splits.warpgroups + warpgroup
            merged = slot * splits.blocks + block
            places = head.result_rows(out, merged)
            pl.when(merged < splits.rows)(lambda: splits.combine(scratch, slot, out, lse, places))

    (results,) = launch.kernel(
        body,
        "flash_attention_decode",
        interpret,
        out_type=(final_types(spec),),
        scratch_types=(splits.scratch(),),
        grid=(spec.batch * spec.heads_kv,),
        grid_names=("head",),
        cluster=(splits.blocks,),
        cluster_names=("block",),
        num_threads=splits.warpgroups,
        thread_name="warpgroup",
    )(
        qkv,
        jax.tree.map(jnp.atleast_1d, operands.lengths),
        *(x if x is None else x.reshape(-1, 1) for x in (operands.block_table, operands.sinks)),
    )
    return results


@dataclasses.dataclass(frozen=True)
class _Head:
    """One KV head of one sequence. Its rows are its queries, heads varying fastest."""

    spec: Spec
    sequence: jax.Array
    kv_head: jax.Array
    seqlens: Sequences
    block_table: Ref  # int32 (B * max_blocks, 1), if paged

    def attend(
        self,
        qkv: tuple[Ref, ...],
        sinks: Ref | None,
        row: jax.Array,
        split: jax.Array,
        num_splits: int,
    ) -> tuple[jax.Array, softmax.LseTerms]:
        """The output and LSE over every `num_splits`-th run of 16 keys."""
        spec, seqlens = self.spec, self.seqlens
        token, head = self._query(row)
        real = token < seqlens.q_len
        q = mma.load(qkv[0], _row(qkv[0], spec.layout_q, self.sequence, token, head), real)
        first_key, stop_key = visible_keys(spec, seqlens, 0, spec.extent_q)
        first, stop = key_range(spec, seqlens, token + seqlens.offset)
        start, stride = first_key & -WARP_ROWS, num_splits * WARP_ROWS

        def add_keys(index: jax.Array, carry: _Sums) -> _Sums:
            state, out = carry
            run = start + index * stride + split * WARP_ROWS
            key = run + row
            place = (spec.layout_kv, *self._page(qkv[1], key), self.kv_head)
            seen = (key >= first_key) & (key < stop_key)
            k, v = (mma.load(ref, _row(ref, *place), seen) for ref in qkv[1:])
            scores = softmax.softcap(spec, mma.mma_transposed(q, k))
            left_edge = None if spec.left is None else first - run
            scores = registers.mask_columns(scores, left_edge, stop - run, -jnp.inf)
            step = softmax.begin(spec, state, scores)
            probs, out = step.probs(scores), out * broadcast_rows(step.rescale, out)
            return step.end(probs), mma.mma(registers.downcast(probs, spec.dtype), v, out)

        carry = softmax.initial_state(spec), registers.full(0.0, spec.head_dim_v)
        if spec.max_kv <= stride:
            state, out = add_keys(jnp.int32(0), carry)
        else:
            steps = lax.div(stop_key - start + stride - 1, stride)
            state, out = lax.fori_loop(0, steps, add_keys, carry)
        sink = None
        if sinks is not None:
            sink = jnp.where(split == 0, gmem.gather(sinks, head), -jnp.inf)
        factor, lse = softmax.normalise(spec, state, sink)
        out *= broadcast_rows(jnp.where(real, factor, 0.0), out)
        return out, (jnp.where(real, lse[0], -jnp.inf), lse[1])

    def result_rows(self, out: Ref, row: jax.Array) -> tuple[Index, Index]:
        """Where one of the rows lies in the output and in the LSE."""
        spec, (token, head) = self.spec, self._query(row)
        in_lse = (self.sequence * spec.heads_q + head) * spec.extent_q + token
        return _row(out, spec.layout_out, self.sequence, token, head), in_lse

    def _query(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        token, head = divide(row, self.spec.group)
        return token, self.kv_head * self.spec.group + head

    def _page(self, cache: Ref, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A key's index on the cache's first axis, and on its token axis."""
        if self.spec.page_size is None:
            return self.sequence, key
        entries = self.spec.extent_kv // self.spec.page_size
        entry, token = divide(key, self.spec.page_size)
        at = self.sequence * entries + jnp.minimum(entry, entries - 1)
        page = gmem.gather(self.block_table, at)
        return jnp.minimum(jnp.maximum(page, 0), cache.shape[0] - 1), token


def _row(ref: Ref, layout: str, batch: Index, token: Index, head: Index) -> Index:
    return Slice(ref, tensors.heads_first(layout), batch, token, head, 1, 1).first_row()
