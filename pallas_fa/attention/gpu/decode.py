"""A decode too small to be worth a plan: one launch, with no pipeline to fill and no merge after.

A cluster of blocks takes one key head of one sequence. Each warp scores all of that head's query
rows against its own 16 keys at a time, and the warps' results meet in shared memory.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem as windows
from pallas_fa._gpu import launch, registers
from pallas_fa._gpu import mma as warps
from pallas_fa._gpu import smem as tiles
from pallas_fa._gpu.launch import WARP_ROWS, divide
from pallas_fa._gpu.mma import Parts
from pallas_fa._gpu.registers import across
from pallas_fa.attention.gpu import softmax, tensors
from pallas_fa.attention.gpu.epilogue import final_types
from pallas_fa.attention.gpu.scheduler.work import default_cores
from pallas_fa.attention.masks import key_range, visible_keys
from pallas_fa.attention.problem import PADDED_LAYOUTS, Operands, Sequences, Spec

_LARGEST_CLUSTER = 8
_RESIDENT = 2  # warpgroups whose registers fit in one core
_CLUSTERED = 0.875  # of the cores can hold the largest clusters, which cannot span two GPCs
_MOST_TRACED_STEPS = 16  # with traced lengths, a plan costs launches of its own


def split(spec: Spec, operands: Operands, interpret: bool) -> Parts | None:
    """How this kernel would share a head's keys, or None if the planned kernel is the better."""
    rows = spec.extent_q * spec.group
    widths = spec.head_dim, spec.head_dim_v
    if spec.deterministic or operands.mask is not None or spec.layout_q not in PADDED_LAYOUTS:
        return None
    if rows > WARP_ROWS or any(width % warps.COLUMN_STEP for width in widths):
        return None
    heads = spec.batch * spec.heads_kv
    room = _RESIDENT * default_cores() // heads  # warpgroups a head, if all are to run at once
    blocks = min(max(1 << room.bit_length() >> 1, 2), _LARGEST_CLUSTER)
    if blocks == _LARGEST_CLUSTER and heads * blocks > _CLUSTERED * _RESIDENT * default_cores():
        blocks //= 2
    warpgroups = 2 if room >= 4 * blocks and spec.max_kv > blocks * launch.ROWS else 1
    parts = Parts(rows, spec.head_dim_v, *((1, 1) if interpret else (blocks, warpgroups)))
    steps = -(-spec.max_kv // (parts.count * WARP_ROWS))
    if max(widths) > 128:  # a second step's operands would not fit in registers
        return parts if steps == 1 else None
    if not operands.sequences.static:
        return parts if steps <= _MOST_TRACED_STEPS else None
    return parts if blocks >= 4 and steps <= blocks // 2 else None


def decode(
    spec: Spec, parts: Parts, qkv: tuple[jax.Array, ...], operands: Operands, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    sequences = operands.sequences
    alike = sequences.alike

    def body(qkv: Any, lengths: Any, table: Any, sinks: Any, results: Any, scratch: Any) -> None:
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        parts.open(scratch, block)
        sequence, key_head = divide(lax.axis_index("head"), spec.heads_kv)
        own = Sequences(
            *(jnp.int32(f[0]) if alike else lengths[i, sequence] for i, f in enumerate(sequences))
        )
        out, lse = results
        head = _Head(spec, sequence, key_head, own, table)
        warp, row = divide(registers.row_index(), WARP_ROWS)
        part = (block * parts.warpgroups + warpgroup) * launch.WARPGROUP_WARPS + warp
        parts.send(scratch, row, part, *head.attend(qkv, sinks, row, part, parts.count))

        @pl.loop(0, -(-parts.slots // parts.warpgroups))
        def _(turn: jax.Array) -> None:
            slot = turn * parts.warpgroups + warpgroup
            merged = slot * parts.blocks + block
            places = head.result_rows(out, merged)
            pl.when(merged < parts.rows)(lambda: parts.merge(scratch, slot, out, lse, places))

    (results,) = launch.kernel(
        body,
        "flash_attention_decode",
        interpret,
        out_type=(final_types(spec),),
        scratch_types=(parts.scratch(),),
        grid=(spec.batch * spec.heads_kv,),
        grid_names=("head",),
        cluster=(parts.blocks,),
        cluster_names=("block",),
        num_threads=parts.warpgroups,
        thread_name="warpgroup",
    )(
        qkv,
        None if alike else jnp.stack(sequences),
        *(x if x is None else x.reshape(-1, 1) for x in (operands.block_table, operands.sinks)),
    )
    return results


@dataclasses.dataclass(frozen=True)
class _Head:
    """One key head of one sequence. Its rows are its queries, heads varying fastest."""

    spec: Spec
    sequence: jax.Array
    key_head: jax.Array
    own: Sequences
    block_table: Any

    def attend(
        self, qkv: Any, sinks: Any, row: jax.Array, part: jax.Array, parts: int
    ) -> tuple[jax.Array, jax.Array]:
        """The output and LSE over every `parts`-th run of 16 keys."""
        spec, own, gain = self.spec, self.own, softmax.gain(self.spec)
        token, head = self._query(row)
        real = token < own.q_len
        q = warps.load(qkv[0], _row(qkv[0], spec.layout_q, self.sequence, token, head), real)
        first_key, stop_key = visible_keys(spec, own, 0, spec.extent_q)
        first, stop = key_range(spec, token + own.offset, own.kv_len, own.prefix)
        start, stride = first_key & -WARP_ROWS, parts * WARP_ROWS

        def add_keys(index: jax.Array, carry: Any) -> Any:
            state, out = carry
            run = start + index * stride + part * WARP_ROWS
            key = run + row
            place = (spec.layout_kv, *self._page(qkv[1], key), self.key_head)
            seen = (key >= first_key) & (key < stop_key)
            k, v = (warps.load(ref, _row(ref, *place), seen) for ref in qkv[1:])
            scores = softmax.shape_scores(spec, warps.multiply_transposed(q, k))
            hidden_before = None if spec.left is None else first - run
            scores = registers.keep_columns(scores, hidden_before, stop - run, -jnp.inf)
            step = softmax.begin(state, scores, gain)
            weights, out = step.weights(scores), out * across(step.decay, out)
            return step.end(weights), warps.multiply(tiles.narrow(weights, spec.dtype), v, out)

        carry = softmax.fresh_state(), registers.filled(0.0, spec.head_dim_v)
        if spec.max_kv <= stride:
            state, out = add_keys(jnp.int32(0), carry)
        else:
            steps = lax.div(stop_key - start + stride - 1, stride)
            state, out = lax.fori_loop(0, steps, add_keys, carry)
        sink = None
        if sinks is not None:
            sink = jnp.where(part == 0, windows.gather(sinks, head), -jnp.inf)
        factor, lse = softmax.normalise(state, gain, sink)
        return out * across(jnp.where(real, factor, 0.0), out), jnp.where(real, lse, -jnp.inf)

    def result_rows(self, out: Any, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where one of the rows lies in the output and in the LSE."""
        spec, (token, head) = self.spec, self._query(row)
        in_lse = (self.sequence * spec.heads_q + head) * spec.extent_q + token
        return _row(out, spec.layout_out, self.sequence, token, head), in_lse

    def _query(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        token, head = divide(row, self.spec.group)
        return token, self.key_head * self.spec.group + head

    def _page(self, cache: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A key's index on the cache's first axis, and on its token axis."""
        if self.spec.page_size is None:
            return self.sequence, key
        entries = self.spec.extent_kv // self.spec.page_size
        entry, token = divide(key, self.spec.page_size)
        at = self.sequence * entries + jnp.minimum(entry, entries - 1)
        page = windows.gather(self.block_table, at)
        return jnp.minimum(jnp.maximum(page, 0), cache.shape[0] - 1), token


def _row(ref: Any, layout: str, batch: Any, token: Any, head: Any) -> Any:
    return windows.Window(ref, tensors.heads_first(layout), batch, token, head, 1, 1).first_row()
