"""An attention case in NumPy, reduced to what decides how an Ascend op can take it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_runner.core.tensors import dtype_name
from npu_runner.worker import Unsupported

# How each layout's axes transpose to (sequence or page, token, head, dim), before NZ's are merged.
_ORDERS = {
    "BSND": (0, 1, 2, 3),
    "BNSD": (0, 2, 1, 3),
    "TND": (0, 1, 2),
    "NTD": (1, 0, 2),  # a ragged LSE
    "PA_BBND": (0, 1, 2, 3),
    "PA_BNBD": (0, 2, 1, 3),
    "PA_NZ": (0, 3, 1, 2, 4),
    "PA_NZ_TOKENS": (0, 2, 4, 1, 3),
}
_HINTS = ("max_seqlen_q", "max_seqlen_kv")
_FAR = 2**40  # beyond any key


def by_token(array: np.ndarray, layout: str) -> np.ndarray:
    """(sequences or pages, tokens, heads, dim). A view, except of the NZ layouts."""
    if array.ndim != len(_ORDERS.get(layout, ())):
        raise ValueError(f"an array of shape {array.shape} cannot have the layout {layout!r}")
    x = array.transpose(_ORDERS[layout])
    if layout == "PA_NZ":
        return x.reshape(*x.shape[:3], x.shape[3] * x.shape[4])
    if layout == "PA_NZ_TOKENS":
        return x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:])
    return x if x.ndim == 4 else x[None]


def laid_out(tokens: np.ndarray, layout: str) -> np.ndarray:
    """The inverse of `by_token`, as a contiguous array. Not for the NZ layouts."""
    order = _ORDERS[layout]
    return np.ascontiguousarray((tokens if len(order) == 4 else tokens[0]).transpose(order))


@dataclasses.dataclass(frozen=True)
class Side:
    """Where the queries, or the keys, lie. An unpaged array counts as pages of its full length."""

    layout: str
    pages: int
    page_size: int
    table: np.ndarray  # (B, pages of a sequence)
    starts: np.ndarray
    room: np.ndarray  # tokens that each sequence could hold
    lengths: np.ndarray

    @classmethod
    def of(
        cls, layout: str, pages: int, page_size: int, totals: Any, used: Any, table: Any = None
    ) -> Side:
        if layout == "TND":
            totals = np.asarray(totals, np.int64)
            table, starts, room = np.zeros((len(totals) - 1, 1)), totals[:-1], np.diff(totals)
        else:
            table = np.arange(pages)[:, None] if table is None else np.asarray(table)
            starts = np.zeros(len(table), np.int64)
            room = starts + table.shape[1] * page_size
        lengths = room if used is None else np.asarray(used, np.int64)
        return cls(layout, pages, page_size, table.astype(np.int64), starts, room, lengths)

    @property
    def paged(self) -> bool:
        return self.layout.startswith("PA_")

    @property
    def extent(self) -> int:
        return self.page_size * self.table.shape[1]

    @property
    def tight(self) -> bool:
        """Every stored token is a real one."""
        return not self.paged and self.lengths.sum() == self.pages * self.page_size

    @property
    def used_entries(self) -> np.ndarray:
        return np.arange(self.table.shape[1]) * self.page_size < self.lengths[:, None]

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of every real token, in order."""
        owner = np.repeat(np.arange(len(self.lengths)), self.lengths)
        shift = self.starts - np.cumsum(self.lengths) + self.lengths
        column, slot = np.divmod(np.arange(len(owner)) + shift[owner], max(self.page_size, 1))
        return self.table[owner, column], slot


@dataclasses.dataclass(frozen=True)
class Problem:
    """Query i of sequence b sits at key i + offsets[b]."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    dout: np.ndarray | None
    queries: Side
    keys: Side
    layout_out: str
    heads_q: int
    heads_kv: int
    dims: tuple[int, int]  # of q and k, and of v
    scale: float
    offsets: np.ndarray
    left: int | None
    right: int | None  # 0 for a causal mask without a prefix
    prefixes: np.ndarray | None  # of a causal mask
    mask: np.ndarray | None  # four axes, True = attend
    sinks: np.ndarray | None
    return_lse: bool
    deterministic: bool

    @property
    def dtype(self) -> str:
        return dtype_name(self.q)

    @property
    def batch(self) -> int:
        return len(self.offsets)

    def key_range(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """Each real row's first key and the key after its last, before the dense mask."""
        position = np.arange(self.queries.lengths[sequence]) + self.offsets[sequence]
        first = position - (_FAR if self.left is None else self.left)
        end = position + 1 + (_FAR if self.right is None else self.right)
        if self.prefixes is not None:
            end = np.minimum(end, np.maximum(position + 1, self.prefixes[sequence]))
        return first.clip(0), np.minimum(end, self.keys.lengths[sequence])

    def visible(self, sequence: int) -> np.ndarray:
        """Every mask together, for one sequence: bool (Nq or 1, Lq, Lkv)."""
        first, end = self.key_range(sequence)
        key = np.arange(self.keys.lengths[sequence])
        visible = ((first[:, None] <= key) & (key < end[:, None]))[None]
        if self.mask is None:
            return visible
        return visible & self.mask[sequence % len(self.mask), :, : len(first), : len(key)]

    def has_key(self, sequence: int) -> np.ndarray:
        """bool (Lq, Nq or 1)."""
        if self.mask is not None:
            return self.visible(sequence).any(-1).T
        return np.less(*self.key_range(sequence))[:, None]

    def window(self) -> tuple[int | None, int | None] | None:
        """The masks as one bottom-right window with no negative side, if they are one."""
        if self.mask is not None or self.prefixes is not None:
            return None
        lq, lkv = self.queries.lengths, self.keys.lengths
        live = (lq > 0) & (lkv > 0)
        shifts = (self.offsets - (lkv - lq))[live]
        if not shifts.any():
            return self.left, self.right
        sides: list[int | None] = []
        for side, sign, reach in ((self.left, -1, lkv[live] - 1), (self.right, 1, lq[live] - 1)):
            wanted = (_FAR if side is None else side) + sign * shifts
            hides = wanted < reach
            if not hides.any():
                sides.append(None)
                continue
            common = int(wanted[hides][0])
            if common < 0 or (np.minimum(wanted, reach) != np.minimum(common, reach)).any():
                return None
            sides.append(common)
        return sides[0], sides[1]


def read(arguments: Mapping[str, Any]) -> Problem:
    """The problem of a case's parameters and tensors. Unsupported if no Ascend op has a feature."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if missing := [name for name in "qkv" if name not in given]:
        raise ValueError(f"the case lacks {', '.join(missing)}")
    if given.pop("softcap", None) is not None:
        raise Unsupported("no Ascend attention op has a softcap")
    if np.any(given.pop("dlse", 0)):
        raise Unsupported("Ascend's gradient ops take no gradient of the LSE (dlse)")
    q, k, v = (given.pop(name) for name in "qkv")
    layout = given.pop("layout", "BSND").upper()
    layout_kv = given.pop("layout_kv", layout).upper().replace("PA_ND", "PA_BBND")
    if layout_kv == "PA_NZ" and k.ndim == v.ndim == 5:
        is_shipped = k.shape[2] * k.shape[4] == q.shape[-1] and k.shape[3] == v.shape[3]
        layout_kv = "PA_NZ" if is_shipped else "PA_NZ_TOKENS"
    q_shape, v_shape = by_token(q, layout).shape, by_token(v, layout_kv).shape
    queries = _side("q", layout, q_shape, given)
    keys = _side("kv", layout_kv, v_shape, given)
    if len(keys.lengths) != len(queries.lengths):
        raise ValueError(f"q has {len(queries.lengths)} sequences and k has {len(keys.lengths)}")
    if not (q.size and k.size and len(keys.lengths)):
        raise Unsupported("Ascend's attention ops take no empty tensor")

    diagonal = keys.lengths - queries.lengths
    offsets = np.broadcast_to(given.pop("q_offset", diagonal), diagonal.shape).astype(np.int64)
    left, right = given.pop("window", (None, None))
    prefixes: Any = np.broadcast_to(given.pop("prefix", 0), diagonal.shape)
    causal = given.pop("causal", False)
    if not causal or (prefixes <= np.maximum(offsets + 1, 0)).all():
        prefixes, right = None, 0 if causal else right
    mask, sinks, dout = (given.pop(name, None) for name in ("mask", "sinks", "dout"))
    if dout is not None and (keys.paged or dout.dtype != q.dtype):
        raise Unsupported("Ascend's gradient ops need unpaged k and v, and dout in q's dtype")
    problem = Problem(
        *(q, k, v, dout, queries, keys),
        layout_out=given.pop("layout_out", layout).upper(),
        heads_q=q_shape[2],
        heads_kv=v_shape[2],
        dims=(q_shape[3], v_shape[3]),
        scale=float(given.pop("scale", q_shape[3] ** -0.5)),
        offsets=offsets,
        left=left,
        right=right,
        prefixes=prefixes,
        mask=None if mask is None else np.array(mask, bool, ndmin=4),
        sinks=None if sinks is None else np.asarray(sinks, np.float32),
        return_lse=bool(given.pop("return_lse", False)),
        deterministic=bool(given.pop("deterministic", False)),
    )
    if unknown := sorted(set(given) - set(_HINTS)):
        raise Unsupported(f"the ascend backend does not know the argument {', '.join(unknown)}")
    return problem


def _side(name: str, layout: str, shape: tuple[int, ...], given: dict[str, Any]) -> Side:
    """Ascend's ops trust lengths and tables, and read out of bounds if one is wrong."""
    totals, used = given.pop(f"cu_seqlens_{name}", None), given.pop(f"seqused_{name}", None)
    table = given.pop("block_table", None) if layout.startswith("PA_") else None
    if layout == "TND" and (totals is None or totals[0] != 0 or totals[-1] > shape[1]):
        raise ValueError(f"cu_seqlens_{name}={totals} must run from 0 to at most {shape[1]}")
    if layout.startswith("PA_") and (table is None or used is None):
        raise ValueError(f"{layout} needs a block_table and seqused_{name}")
    side = Side.of(layout, shape[0], shape[1], totals, used, table)
    if (
        side.lengths.shape != side.room.shape
        or (side.lengths != side.lengths.clip(0, side.room)).any()
    ):
        raise ValueError(f"the lengths of {name}, {side.lengths}, must be from 0 to {side.room}")
    if (side.room < 0).any():
        raise ValueError(f"cu_seqlens_{name}={totals} must never fall")
    pages = side.table[side.used_entries]
    if ((pages < 0) | (pages >= side.pages)).any():
        raise ValueError(f"block_table must name blocks from 0 to {side.pages - 1}")
    return side
