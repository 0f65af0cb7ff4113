"""A call's optional operands as the kernels take them: by row, by block of keys, or as bits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa.attention import dropout, layouts, tree
from pallas_fa.attention.masks import slot_range
from pallas_fa.attention.problem import Operands, Sequences, Spec
from pallas_fa.attention.scans import count_up_to
from pallas_fa.attention.tpu import arrays
from pallas_fa.attention.tpu.launch import IN_HBM, Grid
from pallas_fa.attention.tpu.schedule import count_tiles
from pallas_fa.attention.tpu.sparsity import block_kinds
from pallas_fa.attention.tpu.tiling import LANES, Tiling, tree_period
from pallas_fa.attention.tpu.types import Ref, vmem

type Named = dict[str, jax.Array]


class Optional[T](NamedTuple):
    """Arrays, their block specs, or Refs. The shapes are those of the kernel's Refs."""

    mask: T | None  # see `arrays.mask_bits`
    tree: T | None  # the same, for keys modulo `tree_period`
    by_row: T | None  # int32 (heads or 1, rows, columns), in order of the columns' names
    # In HBM, (B or 1, heads or 1, rows or 1, keys): the producer copies each block with K and V.
    streams: dict[str, T]


class Prepared(NamedTuple):
    grid: Grid
    inputs: Optional[jax.Array]
    blocks: Optional[pl.BlockSpec]
    columns: dict[str, Ref]  # scratch (heads or 1, rows, 128): `by_row`'s, in all lanes


def prepare(
    spec: Spec, operands: Operands, sequences: Sequences, tiling: Tiling, writes_keys: bool
) -> Prepared:
    """`spec` and `sequences` are those from `arrays.align_sequences`."""
    bits = None if operands.mask is None else arrays.mask_bits(operands.mask, spec, tiling)
    kinds, has_tree = block_kinds(spec, operands, bits, tiling), operands.tree_mask is not None
    grid = Grid.of(spec, sequences, tiling, writes_keys, kinds, has_tree)
    columns, by_row, drafts = _columns(spec, operands, sequences), None, None
    if columns:
        words = [lax.bitcast_convert_type(columns[name], jnp.int32) for name in sorted(columns)]
        by_row = _pack(jnp.stack(jnp.broadcast_arrays(*words), -1), spec, tiling)
    if operands.tree_mask is not None:
        visible = tree.visible_drafts(spec, operands)
        drafts = _pack(_tree_bits(spec, visible, sequences), spec, tiling).swapaxes(2, 3)
    streams = _streams(spec, operands, tiling)
    if spec.by_depth and operands.alibi_slopes is not None:
        shape = 1 if spec.layout_kv == "TND" else spec.batch, spec.extent_kv
        streams["position"] = tree.key_positions(operands, shape, sequences.kv_start)[:, None, None]
    streams = {name: _stream(x, spec, tiling) for name, x in streams.items()}
    blocks = Optional(
        grid.blocks(bits, "sh.r."),
        grid.blocks(drafts, "sh.r."),
        grid.blocks(by_row, "shr."),
        dict.fromkeys(streams, IN_HBM),
    )
    heads = 1 if by_row is None else min(by_row.shape[1], tiling.heads)
    scratch = {name: vmem(x.dtype, heads, tiling.block_m, LANES) for name, x in columns.items()}
    return Prepared(grid, Optional(bits, drafts, by_row, streams), blocks, scratch)


def fold_channel_scale(q: jax.Array, scale: jax.Array | None, spec: Spec) -> jax.Array:
    """q (outer, Nq, tokens, D) times a scale by channel, less the part that `_columns` takes."""
    if scale is None or scale.ndim > 2 or scale.shape[1] == 1:
        return q
    return (q * by_query_head(scale / _head_scale(scale), spec)[:, None]).astype(q.dtype)


def by_query_head(scale: jax.Array, spec: Spec) -> jax.Array:
    return scale if len(scale) == 1 else jnp.repeat(scale, spec.group, 0)


def _head_scale(scale: jax.Array) -> jax.Array:
    """Applied in float32, so that a small scale cannot make a float16 q underflow."""
    if scale.shape[1] == 1:
        return scale
    return jnp.maximum(jnp.abs(scale).max(1, keepdims=True), jnp.finfo(jnp.float32).tiny)


def _locate_queries(spec: Spec, sequences: Sequences) -> tuple[jax.Array, jax.Array, Sequences]:
    """Each query's sequence, its index there and that sequence's fields: (outer, 1, tokens)."""
    place = jnp.arange(spec.extent_q)[None, None]
    sequence = jnp.arange(spec.batch)[:, None, None]
    if spec.layout_q == "TND":
        starts = lax.cummax(jnp.asarray(sequences.q_start))
        sequence = jnp.maximum(count_up_to(starts, place[0, 0]) - 1, 0)[None, None]
    seqlens = Sequences(*(jnp.asarray(field)[sequence] for field in sequences))
    return sequence, place - seqlens.q_start, seqlens


def _columns(spec: Spec, operands: Operands, sequences: Sequences) -> Named:
    """What a row needs: 32 bits each, broadcast to (outer, Nq, tokens)."""
    columns: Named = {}
    for name in ("k_scale", "k_rope_scale"):
        if (scale := getattr(operands, name)) is not None and scale.ndim == 2:
            columns[name] = by_query_head(_head_scale(scale), spec)[None]
    if operands.q_segment_ids is not None:  # -2 matches no key: theirs are -1 or more
        columns["segment"] = jnp.where(operands.q_segment_ids < 0, -2, operands.q_segment_ids)[
            :, None
        ]
    slopes, seeds = operands.alibi_slopes, operands.dropout_seeds
    if slopes is None and seeds is None and operands.tree_mask is None:
        return columns
    sequence, query, seqlens = _locate_queries(spec, sequences)

    def by_sequence(x: jax.Array) -> jax.Array:
        return x[jnp.minimum(sequence, len(x) - 1), jnp.arange(x.shape[1])[:, None]]

    row = query
    if spec.by_depth:
        row = tree.depths(operands).at[sequence, query].get(mode="clip")
        first, stop = slot_range(spec, seqlens, row)
        columns |= {"first_key": seqlens.kv_start + first, "stop_key": seqlens.kv_start + stop}
    if slopes is not None:
        position = row + seqlens.offset + seqlens.kv_start
        columns |= {"slope": by_sequence(slopes), "position": position}
    if seeds is not None:
        words = jnp.broadcast_to(by_sequence(seeds), (len(query), seeds.shape[1], spec.extent_q, 2))
        words = dropout.shift(words, query, -seqlens.kv_start)
        columns |= {"query_counter": words[..., 0], "key_seed": words[..., 1]}
    if operands.tree_mask is not None:
        columns["first_draft"] = jnp.asarray(seqlens.kv_start + seqlens.kv_len - seqlens.q_len)
    return columns


def _tree_bits(spec: Spec, tree_mask: jax.Array, sequences: Sequences) -> jax.Array:
    """Each query's row of the tree, rotated so that a draft key lies at its place in k."""
    sequence, query, seqlens = jax.tree.map(
        lambda x: x[..., None], _locate_queries(spec, sequences)
    )
    period = tree_period(spec)
    draft = (jnp.arange(period) - (seqlens.kv_start + seqlens.kv_len - seqlens.q_len)) % period
    return arrays.to_bits(tree_mask.at[sequence, query, draft].get(mode="clip"))


def _pack(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    outer, heads, _, *rest = x.shape
    shape = outer, max(heads, tiling.packed), spec.extent_q, *rest
    return arrays.pack_rows(jnp.broadcast_to(x, shape), tiling)


def _streams(spec: Spec, operands: Operands, tiling: Tiling) -> Named:
    """(B or 1, heads or 1, rows or 1, Skv or 1), with heads and rows packed as q's are."""
    streams: Named = {}
    for name in ("bias", "dropout_mask"):
        if (x := getattr(operands, name)) is not None:
            packs = tiling.packed > 1 and x.shape[1] > 1
            streams[name] = arrays.pack_rows(x, tiling) if packs else x
    by_kv_head: Named = {}
    if operands.kv_segment_ids is not None:
        streams["segment"] = jnp.maximum(operands.kv_segment_ids, -1)[:, None, None]
    if (real := _real_keys(spec, operands)) is not None:
        by_kv_head["real"] = real
    for name in ("k_scale", "v_scale", "k_rope_scale"):
        if (scale := getattr(operands, name)) is not None and scale.ndim > 2:
            by_kv_head[name] = _token_scale(scale, spec, operands, tiling)
    for name, x in by_kv_head.items():
        streams[name] = x if x.shape[1] == 1 else jnp.repeat(x, spec.group // tiling.packed, 1)
    return streams


def _real_keys(spec: Spec, operands: Operands) -> jax.Array | None:
    """False for keys that are padding, and so may hold NaN. None if no operand marks any."""
    ids, bias = operands.kv_segment_ids, operands.bias
    marks = [operands.mask, None if ids is None else ids[:, None, None] >= 0]
    marks.append(None if bias is None or bias.shape[2] > 1 else bias != -jnp.inf)
    if not (by_key := [x for x in marks if x is not None and x.shape[2] == 1]):
        return None
    real = jnp.stack(jnp.broadcast_arrays(*by_key)).all(0)
    return real.reshape(len(real), min(real.shape[1], spec.heads_kv), -1, 1, real.shape[3]).any(2)


def _token_scale(scale: jax.Array, spec: Spec, operands: Operands, tiling: Tiling) -> jax.Array:
    """In the order in which the kernel counts keys: by sequence, and not by page."""
    if spec.layout_kv == "TND":
        spans = operands.sequences.kv_start, operands.sequences.kv_len
        keys = arrays.alignment(spec, "TND", len(scale), *spans, tiling.block_n)
        scale = keys.align(scale)
    scale = arrays.to_heads(scale, layouts.scale_layout(spec.layout_kv))[..., 0]
    if operands.block_table is not None:
        scale = jnp.take(scale, operands.block_table, 0, mode="clip").swapaxes(1, 2)
    return scale.reshape(*scale.shape[:2], 1, -1)


def _stream(x: jax.Array, spec: Spec, tiling: Tiling) -> jax.Array:
    """Padded to whole blocks, in a dtype that a kernel can load. One shared key fills a block."""
    if x.dtype != jnp.int32:
        narrow = x.shape[2] > 1 and x.dtype in (jnp.bool_, jnp.bfloat16)
        x = x.astype(jnp.bfloat16 if narrow else jnp.float32)
    if x.shape[2] > 1:
        x = arrays.pad_to(x, 2, count_tiles(spec, tiling) * tiling.block_m)
    if x.shape[3] == 1:
        return jnp.broadcast_to(x, (*x.shape[:3], tiling.block_n))
    return arrays.pad_to(x, 3, pl.cdiv(spec.extent_kv, tiling.block_n) * tiling.block_n)
