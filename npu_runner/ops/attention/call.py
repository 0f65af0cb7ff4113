"""An attention call in NumPy: the one description that the lab and every backend share."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_runner.core.signature import Arguments, Option
from npu_runner.core.tensors import as_float32, dtype_name
from npu_runner.ops.attention import ATTENTION, LATENT_ATTENTION, layouts
from npu_runner.ops.attention.layouts import Sequences

ALL = slice(None)
_FAR = 2**40  # beyond any key
# A latent cache is both k and v.
_LATENT = {"kv": ("k", "v"), "kv_scale": ("k_scale", "v_scale")}


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionCall:
    """The arguments of `flash_attention` and any cotangents. One that is absent reads as None.

    Those of `latent_attention` are held as a call with `latent=True`, whose v is its k.
    `segment_ids` are always held as two tensors.
    """

    arguments: Arguments

    def __post_init__(self) -> None:
        given = ATTENTION.unpaired(self.arguments)
        if "kv" in given:
            given["latent"] = True
        for name in _LATENT.keys() & given.keys():
            given |= dict.fromkeys(_LATENT[name], given.pop(name))
        if isinstance(given.get("indices"), (list, tuple)):
            given["indices"] = np.array(given["indices"])
        if given.get("segment_ids") is not None and given.get("segment_ids_kv") is None:
            given["segment_ids_kv"] = given["segment_ids"]
        object.__setattr__(self, "arguments", given)

    def stored(self) -> Arguments:
        """The arguments as a case holds them."""
        given = dict(self.arguments)
        if np.array_equal(self["segment_ids"], self["segment_ids_kv"]):
            given.pop("segment_ids_kv", None)
        for name, (key, value) in _LATENT.items() if given.pop("latent", None) else ():
            given.pop(value, None)
            if key in self:
                given[name] = given.pop(key)
        return given

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def __contains__(self, name: str) -> bool:
        return self[name] is not None

    def but(self, **changes: object) -> AttentionCall:
        """A copy with these arguments changed. None removes one."""
        merged = {**self.arguments, **changes}
        return AttentionCall({name: value for name, value in merged.items() if value is not None})

    def without(self, name: str) -> AttentionCall:
        """A copy that lacks this option, and those that need it."""
        needing = [row.name for row in self._rows.values() if row.needs == name]
        return self.but(**dict.fromkeys([name, *needing, f"{name}_scale"]))

    def checked(self) -> AttentionCall:
        """ValueError for what would make a kernel that trusts its arguments read out of bounds.

        In the call that is returned, a freed page that no query sees is page 0.
        """
        if missing := [name for name in ATTENTION.names("input") if name not in self]:
            raise ValueError(f"the case lacks {', '.join(missing)}")
        if self.batch != len(self.keys.lengths):
            raise ValueError(f"q has {self.batch} sequences and k has {len(self.keys.lengths)}")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"q has {self.heads} heads, not a multiple of k's {self.kv_heads}")
        if "indices" in self:
            queries = layouts.logical_shape(self.layout, self["q"].shape)[self.layout == "TND" : 2]
            if (shape := self["indices"].shape)[:-1] != queries:
                raise ValueError(f"indices has shape {shape}; it must start with {queries}")
        keys = self.keys
        freed = keys.used_entries & ((keys.table < 0) | (keys.table >= keys.pages))
        for b in np.flatnonzero(freed.any(1)).tolist():
            if freed[b, self._seen_keys(b) // keys.page_size].any():
                raise ValueError(f"block_table must name blocks from 0 to {keys.pages - 1}")
        return self.but(block_table=np.where(freed, 0, keys.table)) if freed.any() else self

    # Sizes and layouts. These need only the shapes of q, k and v.

    @property
    def layout(self) -> str:
        return str(self["layout"] or "BSND").upper()

    @property
    def layout_kv(self) -> str:
        named = str(self["layout_kv"] or self.layout)
        return layouts.resolve_kv_layout(named, self["k"].shape, self["v"].shape, self.head_dim)

    @property
    def layout_out(self) -> str:
        return str(self["layout_out"] or self.layout).upper()

    @property
    def layout_lse(self) -> str:
        """With a last axis of 1 added, the LSE is a tensor of this layout."""
        return "NTD" if self.layout == "TND" else "BNSD"

    @cached_property
    def queries(self) -> Sequences:
        lengths = self["cu_seqlens_q"], self["seqused_q"]
        return Sequences.of("q", self.layout, self["q"].shape, *lengths)

    @cached_property
    def keys(self) -> Sequences:
        lengths = self["cu_seqlens_kv"], self["seqused_kv"], self["block_table"]
        return Sequences.of("kv", self.layout_kv, self["k"].shape, *lengths)

    @property
    def batch(self) -> int:
        return len(self.queries.lengths)

    @cached_property
    def heads(self) -> int:
        return layouts.logical_shape(self.layout, self["q"].shape)[2]

    @cached_property
    def kv_heads(self) -> int:
        return layouts.logical_shape(self.layout_kv, self["k"].shape)[2]

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def head_dim(self) -> int:
        return int(self["q"].shape[-1])

    @property
    def head_dim_v(self) -> int:
        return layouts.logical_shape(self.layout_kv, self["v"].shape)[3]

    @property
    def rope_dim(self) -> int:
        """0 unless the cache is latent, and has a rotary part."""
        return int(self["q_rope"].shape[-1]) if "q_rope" in self else 0

    @property
    def page_size(self) -> int:
        """0 unless paged."""
        return self.keys.page_size if self.keys.paged else 0

    @property
    def dtype(self) -> str:
        return dtype_name(self["q"])

    @property
    def scale(self) -> float:
        return float(self["scale"] if "scale" in self else self.head_dim**-0.5)

    # Masks.

    @property
    def window(self) -> tuple[int | None, int | None]:
        left, right = self["window"] or (None, None)
        return left, right

    @property
    def is_banded(self) -> bool:
        """Whether what a query sees depends on its position among the keys."""
        return bool(self["causal"]) or self.window != (None, None)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(B,): the position among the keys of each sequence's first query."""
        if "q_offset" in self:
            return self.per_sequence("q_offset")
        return self.keys.lengths - self.queries.lengths

    @property
    def is_uniform(self) -> bool:
        """Whether all sequences have the same lengths, `positions` and `key_range`."""
        alike = [self.queries.lengths, self.keys.lengths, self.offsets, self.per_sequence("prefix")]
        if not all(len(set(x.tolist())) == 1 for x in alike):
            return False
        if "tree_mask" not in self or not (self.is_banded or "alibi_slopes" in self):
            return True
        return len({self.positions(b)[0].tobytes() for b in range(self.batch)}) == 1

    def per_sequence(self, name: str) -> np.ndarray:
        """(B,): an option that is one int or one for each sequence; 0 if it is absent."""
        value = self[name]
        return np.broadcast_to(np.asarray(0 if value is None else value, np.int64), self.batch)

    def positions(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of the real queries and keys. A draft lies as far past the cache as it is deep."""
        lq, lkv = self.queries.lengths[sequence], self.keys.lengths[sequence]
        depth, key = np.arange(lq), np.arange(lkv)
        if "tree_mask" in self:
            square = self.of_sequence("tree_mask", sequence)[:lq, :lq].astype(bool)
            depth = square.sum(1) - square.diagonal()
            key[max(lkv - lq, 0) :] = lkv - lq + depth[max(lq - lkv, 0) :]
        return depth + self.offsets[sequence], key

    def band(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """The key positions [first, end) that `causal`, `prefix` and `window` leave each query."""
        position, (left, right) = self.positions(sequence)[0], self.window
        first = position - (_FAR if left is None else min(left, _FAR))
        end = position + (_FAR if right is None else min(right, _FAR)) + 1
        if self["causal"]:
            prefix = self.per_sequence("prefix")[sequence]
            end = np.minimum(end, np.maximum(position + 1, prefix if prefix > 0 else -_FAR))
        return first, end

    def key_range(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """Each real query's keys [first, end), before any mask that is a tensor."""
        count, (first, end) = int(self.keys.lengths[sequence]), self.band(sequence)
        if "tree_mask" not in self:
            return first.clip(0, count), end.clip(0, count)
        position, slot = self.positions(sequence)[1], np.arange(count)
        inside = (position >= first[:, None]) & (position < end[:, None])
        end = np.where(inside, slot + 1, 0).max(1, initial=0)
        return np.minimum(np.where(inside, slot, count).min(1, initial=count), end), end

    def tree(self, sequence: int) -> np.ndarray:
        """`tree_mask` as bool (rows, keys), in which every cached key is True."""
        lq, lkv = self.queries.lengths[sequence], self.keys.lengths[sequence]
        square = self.of_sequence("tree_mask", sequence)[:lq, max(lq - lkv, 0) : lq].astype(bool)
        return np.concatenate([np.ones((lq, max(lkv - lq, 0)), bool), square], 1)

    def lists(self, sequence: int, indices: np.ndarray | None = None) -> np.ndarray:
        """A view of the real queries' rows of `indices`, or of an array of that shape."""
        indices = np.asarray(self["indices"] if indices is None else indices)
        start, own = self.queries.starts[sequence], ... if self.layout == "TND" else sequence
        return indices[own][start : start + self.queries.lengths[sequence]]

    def listed(self, sequence: int, rows: slice = ALL) -> np.ndarray:
        """`lists`, with -1 for every entry that is unused or that a mask hides."""
        keys, position = self.lists(sequence)[rows], self.positions(sequence)[1]
        if not len(position):
            return np.full_like(keys, -1)
        (first, end), at = self.band(sequence), keys.clip(0, len(position) - 1)
        seen = (keys == at) & (position[at] >= first[rows, None]) & (position[at] < end[rows, None])
        if "tree_mask" in self:
            seen &= np.take_along_axis(self.tree(sequence)[rows], at, 1)
        return np.where(seen, keys, -1)

    def with_masks_in_lists(self) -> AttentionCall:
        """The same question with no mask, and with -1 for all that is unused or hidden."""
        indices = np.full_like(self["indices"], -1)
        for sequence in range(self.batch):
            self.lists(sequence, indices)[:] = self.listed(sequence)
        return self.but(indices=indices, causal=None, window=None, tree_mask=None)

    def _seen_keys(self, sequence: int) -> np.ndarray:
        if "indices" in self:
            return np.flatnonzero(np.bincount(self.listed(sequence).ravel() + 1)[1:])
        if self.mask_tensors:
            return np.flatnonzero(self.visible(sequence).any((0, 1)))
        first, end = self.key_range(sequence)
        return np.arange(first[first < end].min(initial=2**31), end[first < end].max(initial=0))

    @cached_property
    def mask_tensors(self) -> tuple[str, ...]:
        """The tensors that hide keys within `key_range`."""
        names = [name for name in ("mask", "segment_ids", "tree_mask", "indices") if name in self]
        hides = "bias" in self and np.isneginf(as_float32(self["bias"])).any()
        return (*names, "bias") if hides else tuple(names)

    @property
    def has_score_tensors(self) -> bool:
        """Whether a tensor hides, shifts or drops single scores."""
        return bool(self.mask_tensors or self["dropout_rate"]) or self.adds_to_scores

    @property
    def adds_to_scores(self) -> bool:
        return "bias" in self or "alibi_slopes" in self

    def visible(self, sequence: int, head: int | slice = ALL, rows: slice = ALL) -> np.ndarray:
        """Every mask together: bool (rows, keys) of a head, or (heads or 1, rows, keys)."""
        first, end = self.band(sequence)
        lq, key = len(first), self.positions(sequence)[1]
        visible = (key >= first[rows, None]) & (key < end[rows, None])
        if "segment_ids" in self:
            q_ids = self.of_sequence("segment_ids", sequence)[:lq][rows, None]
            kv_ids = self.of_sequence("segment_ids_kv", sequence)[: len(key)]
            visible &= (q_ids == kv_ids) & (q_ids >= 0)
        if "tree_mask" in self:
            visible &= self.tree(sequence)[rows]
        if "indices" in self:
            is_listed = np.zeros((len(visible), len(key) + 1), bool)
            np.put_along_axis(is_listed, self.listed(sequence, rows), True, 1)
            visible = is_listed[:, :-1]
        visible = visible[None] if isinstance(head, slice) else visible
        if "mask" in self:
            visible = visible & self.per_score("mask", sequence, head, rows)
        if "bias" in self.mask_tensors:
            visible = visible & ~np.isneginf(
                as_float32(self.per_score("bias", sequence, head, rows))
            )
        return visible

    def added(self, sequence: int, head: int | slice = ALL, rows: slice = ALL) -> np.ndarray:
        """What the bias and ALiBi add to the scores, in float64; it broadcasts with `visible`."""
        total = np.zeros(())
        if "bias" in self:
            total = as_float32(self.per_score("bias", sequence, head, rows)).astype(np.float64)
        if "alibi_slopes" in self:
            query, key = self.positions(sequence)
            distance = np.abs(query[rows, None] - key)
            total = total - self.of_sequence("alibi_slopes", sequence)[head, None, None] * distance
        return total

    def of_sequence(self, name: str, sequence: int) -> np.ndarray:
        """A sequence's part of a tensor whose first axis is B, or broadcasts to it."""
        tensor = self.full_rank(name)
        return tensor[sequence if len(tensor) > 1 else 0]

    def per_score(
        self, name: str, sequence: int, head: int | slice = ALL, rows: slice = ALL
    ) -> np.ndarray:
        """The part of a (B, Nq, Sq, Skv) tensor that lines up with `visible`."""
        x = self.full_rank(name)
        if x.shape[1] == 1:
            head = ALL if isinstance(head, slice) else 0
        heads = self.heads if x.shape[1] > 1 else 1
        x = np.broadcast_to(x, (self.batch, heads, self.queries.extent, self.keys.extent))[sequence]
        return x[:, : self.queries.lengths[sequence], : self.keys.lengths[sequence]][head, rows]

    def visible_counts(self) -> tuple[int, int]:
        """By `key_range` or `listed`: one head's (query, key) pairs, and the keys in them."""
        pairs = keys = 0
        for sequence in range(self.batch):
            first, end = self.key_range(sequence)
            if "indices" in self:
                counts = np.bincount(self.listed(sequence).ravel() + 1)[1:]
                pairs, keys = pairs + int(counts.sum()), keys + int(np.count_nonzero(counts))
            elif (live := end > first).any():
                pairs += int((end - first)[live].sum())
                keys += int(end[live].max() - first[live].min())
        return pairs, keys

    # Any tensor by its name: an argument, a result or a gradient.

    @property
    def _rows(self) -> dict[str, Option]:
        return LATENT_ATTENTION.options | ATTENTION.options

    @property
    def tensors(self) -> list[str]:
        """The arguments that the table gives axes."""
        return [name for name, row in self._rows.items() if row.axes and name in self]

    def _stated_axes(self, name: str) -> str:
        name, rows = ATTENTION.cotangents.get(name, name), self._rows
        return rows[name if name in rows else name[1:]].axes or ""

    def axes(self, name: str) -> tuple[str, ...]:
        """Named as in the table, or Tq, Tkv (packed tokens), P (page), L (slot) and D."""
        stated = self._stated_axes(name)
        if name == "indices" and self.layout == "TND":
            return "Tq", "K"
        if not stated.startswith("layout"):
            return tuple(stated.split())
        side = "kv" if stated == "layout_kv" else "q"
        axes = tuple(a + side * (a in "STN") for a in layouts.AXES[getattr(self, stated)])
        return axes[:-1] if stated == "layout_lse" else axes

    def head_axis(self, name: str) -> int:
        return next(i for i, axis in enumerate(self.axes(name)) if axis in ("Nq", "Nkv"))

    def full_rank(self, name: str) -> np.ndarray:
        """An argument with all its `axes`, any of which may be 1."""
        array = np.asarray(self[name])
        return array[(None,) * (len(self.axes(name)) - array.ndim)]

    def take(self, axis: str, kept: ArrayLike) -> dict[str, np.ndarray]:
        """Every argument that has this axis, not broadcast, with only these entries of it."""
        taken = {}
        for name in self.tensors:
            if axis in (axes := self.axes(name)):
                array, at = np.asarray(self[name]), axes.index(axis) - len(axes)
                if -at <= array.ndim and array.shape[at] != 1:
                    taken[name] = array.take(np.asarray(kept, np.int64), at)
        return taken

    def place(self, name: str) -> Sequences:
        """Where the sequences lie in a tensor that has a layout."""
        stated = self._stated_axes(name)
        if stated == "layout_kv":
            return self.keys
        return dataclasses.replace(self.queries, layout=getattr(self, stated))

    def rows(self, name: str, array: np.ndarray, sequence: int, head: int | slice) -> np.ndarray:
        """A head's real rows of the tensor `name`, or of an array with one value for each row."""
        return self.place(name).head(array, sequence, head)

    def real_rows(self, name: str, sequence: int, head: int) -> np.ndarray:
        """`rows` of an argument in float64, times its scale if it has one."""
        rows = self.rows(name, self[name], sequence, head).astype(np.float64)
        if f"{name}_scale" not in self:
            return rows
        return rows * self.rows(name, self.scales(name), sequence, head)

    def scales(self, name: str) -> np.ndarray:
        """That of each element of a cache, whose own may be one for each block of channels."""
        scale = np.atleast_1d(np.float32(self.arguments.get(f"{name}_scale", 1)))
        shape = self[name].shape
        if 1 < scale.shape[-1] < shape[-1]:
            scale = scale.repeat(shape[-1] // scale.shape[-1], -1)
        return np.broadcast_to(scale, shape)

    def latent_gradients(self, results: Arguments) -> dict[str, Any]:
        """From those of attention, where dk includes dv. Both may end in the rotary dims."""
        if not (self["latent"] and "dq" in results):
            return dict(results)
        found, dim = dict(results), self.head_dim
        dq, dk = found["dq"], found.pop("dk")
        found = {"dq_rope": dq[..., dim:], "dk_rope": dk[..., dim:]} | found
        found |= {"dq": dq[..., :dim], "dkv": dk[..., :dim]}
        return {
            name: x
            for name, x in found.items()
            if name != "dv" and (self.rope_dim or "rope" not in name)
        }
