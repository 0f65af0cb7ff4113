"""The arguments of an attention call, cut into heads: one KV head of one sequence at a time."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lab.ops.attention.reference import layouts, rounding
from lab.ops.attention.reference.arithmetic import Constants, Keys, Rows
from lab.ops.attention.reference.head import Head
from lab.ops.attention.reference.terms import Band, Terms

# Library keywords that choose how a result is computed, never what it is.
IGNORED_KEYWORDS = frozenset(
    {"max_seqlen_q", "max_seqlen_kv", "plan", "return_lse", "deterministic", "backend", "interpret"}
)


@dataclass(eq=False)
class Problem:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    _: KW_ONLY
    scale: float | None = None
    causal: bool = False
    window: Sequence[int | None] | None = None
    q_offset: ArrayLike | None = None
    prefix: ArrayLike | None = None
    mask: ArrayLike | None = None
    sinks: ArrayLike | None = None
    softcap: float | None = None
    bias: ArrayLike | None = None
    alibi_slopes: ArrayLike | None = None
    segment_ids: Any = None  # one array, or a pair
    segment_ids_kv: ArrayLike | None = None
    dropout_rate: float = 0.0
    dropout_mask: ArrayLike | None = None
    k_scale: ArrayLike | None = None
    v_scale: ArrayLike | None = None
    tree_mask: ArrayLike | None = None
    latent: bool = False  # k is v; only then are the next four given
    indices: ArrayLike | None = None
    q_rope: ArrayLike | None = None
    k_rope: ArrayLike | None = None
    k_rope_scale: ArrayLike | None = None
    layout: str = "BSND"
    layout_kv: str | None = None
    layout_out: str | None = None
    cu_seqlens_q: ArrayLike | None = None
    cu_seqlens_kv: ArrayLike | None = None
    seqused_q: ArrayLike | None = None
    seqused_kv: ArrayLike | None = None
    block_table: ArrayLike | None = None
    dout: ArrayLike | None = None
    dlse: ArrayLike | None = None

    @classmethod
    def of(cls, q: ArrayLike, k: ArrayLike, v: ArrayLike, **given: Any) -> "Problem":
        is_random = given.get("dropout_rate") and given.get("dropout_mask") is None
        if given.pop("dropout_key", None) is not None or is_random:
            raise ValueError("the reference draws no random numbers; give dropout as dropout_mask")
        given = {name: x for name, x in given.items() if name not in IGNORED_KEYWORDS}
        if unknown := sorted(given.keys() - {field.name for field in fields(cls)}):
            raise TypeError(f"attention() got unexpected keywords: {', '.join(unknown)}")
        return cls(np.asarray(q), np.asarray(k), np.asarray(v), **given)

    def __post_init__(self) -> None:
        q, k, v, layout = self.q, self.k, self.v, self.layout.upper()
        of_kv = layouts.resolve_kv_layout((self.layout_kv or layout).upper(), k, v, q.shape[-1])
        self.queries = layouts.locate("q", q, layout, self.cu_seqlens_q, self.seqused_q)
        self.keys = layouts.locate(
            "kv", k, of_kv, self.cu_seqlens_kv, self.seqused_kv, self.block_table
        )
        self.outs = replace(self.queries, layout=(self.layout_out or layout).upper())
        # With a last axis of one added, the LSE is a BNSD array (or, transposed, a TND one).
        self.lses = replace(self.queries, layout="TND" if layout == "TND" else "BNSD")
        self.batch, self.length = len(self.queries.lengths), layouts.padded_length(q, layout)
        self.heads, self.kv_heads = layouts.head_count(q, layout), layouts.head_count(k, of_kv)
        self.group, spare = divmod(self.heads, self.kv_heads)
        if spare:
            raise ValueError(f"q has {self.heads} heads, not a multiple of k's {self.kv_heads}")
        self.wants_gradients = self.dout is not None or self.dlse is not None
        if self.wants_gradients and of_kv in layouts.PAGED_LAYOUTS:
            raise ValueError(f"layout_kv={of_kv!r} has no gradients; use an unpaged layout")
        caches = [x for x in (k, self.k_rope) if x is not None]
        if self.wants_gradients and any(np.asarray(x).itemsize == 1 for x in caches):
            raise ValueError("an 8-bit cache has no gradients; leave out dout")
        if (self.q_rope is None) != (self.k_rope is None):
            raise ValueError("give both q_rope and k_rope, or neither")
        rope_dim = 0 if self.q_rope is None else np.shape(self.q_rope)[-1]
        self.latent = self.latent or bool(rope_dim)
        if self.indices is not None:
            self._check_indices()
        no_sinks = np.full(self.heads, -np.inf)
        self.sink_logits = no_sinks if self.sinks is None else np.asarray(self.sinks, np.float64)
        precision = rounding.Precision.of(q.dtype)
        self.constants = Constants(
            q.shape[-1] ** -0.5 if self.scale is None else float(self.scale),
            self.softcap and float(self.softcap),
            precision,
            k_rounding=precision.unit * (self.k_scale is not None or self.k_rope_scale is not None),
            v_rounding=precision.unit * (self.v_scale is not None),
            rope_dim=rope_dim if self.latent else None,
        )

    def _check_indices(self) -> None:
        self.indices = x = np.asarray(self.indices)
        queries = (self.length,) if self.queries.layout == "TND" else (self.batch, self.length)
        if x.shape[:-1] != queries or x.dtype.kind not in "iu":
            raise ValueError(f"indices is {x.dtype} {x.shape}; it must be int32 {(*queries, 'K')}")
        others = self.mask, self.bias, self.alibi_slopes, self.segment_ids, self.dropout_mask
        if not self.latent or any(other is not None for other in others):
            raise ValueError("indices go only with the arguments of latent_attention")

    @np.errstate(all="ignore")
    def head(self, sequence: int, heads: slice, chosen: np.ndarray) -> Head:
        """The `chosen` queries of some heads that share a KV head. Heads vary fastest."""
        n_keys, kv_head = int(self.keys.lengths[sequence]), heads.start // self.group
        members = np.arange(heads.start, heads.stop)
        terms = self.terms(sequence, np.tile(members, len(chosen)), chosen.repeat(len(members)))
        padding_rows, padding_keys = terms.padding(n_keys)

        def rows(array: ArrayLike, place: layouts.Sequences) -> np.ndarray:
            picked = place.head(np.asarray(array), sequence, heads)[chosen]
            picked = picked.reshape(-1, picked.shape[-1]).astype(np.float64)
            return np.where(padding_rows[:, None], 0.0, picked)

        q = rows(self.q, self.queries)
        if self.q_rope is not None:
            q = np.hstack([q, rows(self.q_rope, self.queries)])
        keys_of = functools.partial(self._keys, sequence, padding_keys)
        keys = keys_of(kv_head, n_keys)
        dout, repeats, dlse = q[:, :0], q[:, :0], np.zeros(len(q))
        if self.wants_gradients:
            given = self.dout
            dout = np.zeros((len(q), keys.v.shape[1])) if given is None else rows(given, self.outs)
            repeats = rounding.repeats(q, dout)[:, None]
        if self.dlse is not None:
            given = np.transpose(self.dlse) if self.lses.layout == "TND" else np.asarray(self.dlse)
            dlse = rows(given[..., None], self.lses)[:, 0]
        sinks = np.where(padding_rows, -np.inf, self.sink_logits[terms.head])
        own = Rows(q, sinks, *terms.key_ranges(n_keys), dout, dlse, repeats)
        n_stored = terms.covered(int(self.keys.padded_lengths[sequence]))
        return Head(self.constants, own, keys, terms, keys_of, n_stored, np.zeros(len(q), bool))

    def _keys(self, sequence: int, padding: np.ndarray, kv_head: int, n_keys: int) -> Keys:
        place = replace(self.keys, lengths=np.full_like(self.keys.lengths, n_keys))

        def dequantised(array: ArrayLike, scale: ArrayLike | None) -> np.ndarray:
            stored = place.head(np.asarray(array), sequence, kv_head).astype(np.float64)
            if scale is not None:
                scale, (*outer, width) = np.array(scale, np.float32, ndmin=1), np.shape(array)
                blocks = scale.shape[-1] if 1 < scale.shape[-1] < width else width
                scales = place.head(np.broadcast_to(scale, (*outer, blocks)), sequence, kv_head)
                stored *= scales.repeat(width // blocks, axis=1)
            stored[: len(padding)][padding] = 0.0
            return stored

        k = dequantised(self.k, self.k_scale)
        if self.k_rope is not None:
            k = np.hstack([k, dequantised(self.k_rope, self.k_rope_scale)])
        return Keys.of(k, dequantised(self.v, self.v_scale))

    def terms(self, sequence: int, head: np.ndarray, query: np.ndarray) -> Terms:
        n_queries = int(self.queries.lengths[sequence])
        cached = int(self.keys.lengths[sequence]) - n_queries
        offset = cached if self.q_offset is None else _of_sequence(self.q_offset, sequence)

        def own(x: ArrayLike | None, rank: int) -> Any:
            """This sequence's part of a tensor with `rank` axes after any batch axis."""
            shape = self.batch, *np.shape(0 if x is None else x)[-rank:]
            return None if x is None else np.broadcast_to(x, shape)[sequence]

        def per_score(x: ArrayLike | None) -> np.ndarray | None:
            if x is None:
                return None
            n_keys = np.shape(x)[-1] if np.shape(x)[-1:] > (1,) else self.keys.lengths.max()
            return np.broadcast_to(x, (self.batch, self.heads, self.length, n_keys))[sequence]

        ids, ids_kv = self.segment_ids, self.segment_ids_kv
        if isinstance(ids, tuple | list) and np.ndim(ids[0]) == 2:
            ids, ids_kv = ids
        pair = own(ids, 1), own(ids if ids_kv is None else ids_kv, 1)
        tree, depth = own(self.tree_mask, 2), None
        if tree is not None:
            tree = tree[:n_queries, :n_queries].astype(bool)
            depth = tree.sum(axis=1) - tree.diagonal()
        lists = None if self.indices is None else np.asarray(self.indices)
        if lists is not None:
            lists = lists[self.queries.starts[sequence] :] if lists.ndim == 2 else lists[sequence]
            lists = lists if self.keys.lengths[sequence] else lists[:, :0]
        position = offset + (query if depth is None else depth[query])
        band = Band(self.causal, self.window or (None, None), _of_sequence(self.prefix, sequence))
        return Terms(
            *(sequence, head, query, position, position, band, offset, cached),
            mask=per_score(self.mask),
            mask_is_of_keys=self.mask is not None and np.shape(self.mask)[-2:-1] <= (1,),
            bias=per_score(self.bias),
            dropout_mask=per_score(self.dropout_mask if self.dropout_rate else None),
            dropout_rate=self.dropout_rate,
            alibi_slopes=own(self.alibi_slopes, 1),
            segment_ids=None if ids is None else pair,
            tree_mask=tree,
            depth=depth,
            indices=lists,
            length=int(self.keys.lengths[sequence]),
        )


def _of_sequence(value: ArrayLike | None, sequence: int) -> int:
    values = np.ravel(0 if value is None else value)
    return int(values[sequence if len(values) > 1 else 0])
