"""Smaller versions of an attention call. What is kept keeps its values, padding included."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lab.ops.attention.call import Call
from lab.ops.attention.reference import layouts

MIN_HEAD_DIM = 16
_SIDES = {"q": ("q", "dout", "dlse"), "kv": ("k", "v")}
_PER_SEQUENCE = ("seqused_q", "seqused_kv", "q_offset", "prefix", "block_table")


def portions(count: int) -> Iterator[range]:
    """Runs of `range(count)` to keep, shortest first: what is left when either end is cut off."""
    cut = count // 2
    while cut:
        yield range(count - cut)
        yield range(cut, count)
        cut //= 2


def _take(call: Call, name: str, kept: Any, axis: int) -> np.ndarray:
    array = call.mask if name == "mask" else call[name]
    return array if name == "mask" and array.shape[axis] == 1 else array.take(kept, axis)


def _token_axis(call: Call, name: str) -> int:
    if name == "dlse":
        return -1
    return {"BSND": 1, "BNSD": 2, "TND": 0}[call.place(name).layout]


def _repacked(call: Call, side: str, spans: list[range]) -> dict[str, Any]:
    """A TND side with one sequence for each span of its tokens."""
    tokens = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    names = [name for name in _SIDES[side] if name in call]
    changes: dict[str, Any] = {
        name: _take(call, name, tokens, _token_axis(call, name)) for name in names
    }
    changes[f"cu_seqlens_{side}"] = np.cumsum([0, *map(len, spans)])
    if f"max_seqlen_{side}" in call:
        changes[f"max_seqlen_{side}"] = max(1, *map(len, spans))
    return changes


def _spans(call: Call, side: str) -> list[range]:
    bounds = np.asarray(call[f"cu_seqlens_{side}"]).tolist()
    return list(map(range, bounds[:-1], bounds[1:]))


def keep_sequences(call: Call, kept: Sequence[int]) -> Call:
    changes = {name: call[name][list(kept)] for name in _PER_SEQUENCE if np.ndim(call[name])}
    if "mask" in call:
        changes["mask"] = _take(call, "mask", kept, 0)
    for side, names in _SIDES.items():
        if f"cu_seqlens_{side}" in call:
            changes |= _repacked(call, side, [_spans(call, side)[b] for b in kept])
        elif side == "q" or not call.page_size:
            changes |= {name: _take(call, name, kept, 0) for name in names if name in call}
    return call.but(**changes)


def keep_heads(call: Call, kv_heads: Sequence[int], members: Sequence[int]) -> Call:
    """These key heads, each with these of its query heads."""
    heads = [kv_head * call.group + member for kv_head in kv_heads for member in members]
    names = [name for name in (*_SIDES["q"], "k", "v", "sinks", "mask") if name in call]
    return call.but(
        **{
            name: _take(
                call, name, kv_heads if name in _SIDES["kv"] else heads, call.head_axis(name)
            )
            for name in names
        }
    )


def keep_tokens(call: Call, side: str, kept: range) -> Call:
    """These positions of every sequence, on the side "q" or "kv"."""
    changes: dict[str, Any] = {}
    columns = kept
    if f"cu_seqlens_{side}" in call:
        changes = _repacked(
            call, side, [span[kept.start : kept.stop] for span in _spans(call, side)]
        )
    elif side == "kv" and (page := call.page_size):
        kept = range(kept.start // page * page, kept.stop)  # a sequence starts with a whole page
        columns = range(kept.start, -(-kept.stop // page) * page)
        changes["block_table"] = call["block_table"][
            :, columns.start // page : columns.stop // page
        ]
    else:
        names = [name for name in _SIDES[side] if name in call]
        changes = {name: _take(call, name, kept, _token_axis(call, name)) for name in names}
    if (used := call[f"seqused_{side}"]) is not None:
        changes[f"seqused_{side}"] = np.clip(used - kept.start, 0, len(kept))
    if "mask" in call:
        changes["mask"] = _take(call, "mask", columns, 2 if side == "q" else 3)
    if f"max_seqlen_{side}" in call and f"cu_seqlens_{side}" not in call:
        changes[f"max_seqlen_{side}"] = None
    return call.but(**changes)


def _longest(call: Call, side: str) -> int:
    paged = side == "kv" and call.page_size
    return int((call.keys.lengths if paged else call.room(side)).max())


def fewer_sequences(call: Call) -> Iterator[Call]:
    yield from (keep_sequences(call, kept) for kept in portions(call.batch))
    if 2 < call.batch <= 8:
        for left_out in range(1, call.batch - 1):
            yield keep_sequences(call, [b for b in range(call.batch) if b != left_out])


def fewer_heads(call: Call) -> Iterator[Call]:
    yield from (keep_heads(call, kept, range(call.group)) for kept in portions(call.kv_heads))
    yield from (keep_heads(call, range(call.kv_heads), kept) for kept in portions(call.group))


def fewer_tokens(call: Call) -> Iterator[Call]:
    """Both sides together first: that keeps the mask's diagonal where it is."""
    queries, keys = _longest(call, "q"), _longest(call, "kv")
    for kept in portions(min(queries, keys)):
        cut = min(queries, keys) - len(kept)
        both = keep_tokens(call, "q", range(kept.start, kept.start + queries - cut))
        yield keep_tokens(both, "kv", range(kept.start, kept.start + keys - cut))
    yield from (keep_tokens(call, "q", kept) for kept in portions(queries))
    for kept in portions(keys):
        if not 0 < kept.start < call.page_size:
            yield keep_tokens(call, "kv", kept)


def fewer_options(call: Call) -> Iterator[Call]:
    for names in (
        ("dout", "dlse"),
        ("causal", "prefix"),
        *((name,) for name in ("dlse", "mask", "window", "prefix", "q_offset", "sinks")),
        *((name,) for name in ("softcap", "scale", "seqused_q", "seqused_kv", "deterministic")),
    ):
        if call[names[0]] is not None and call[names[0]] is not False:
            yield call.but(**dict.fromkeys(names))
    if call.page_size or call.layout == "TND":
        yield _padded(call)


def narrower_window(call: Call) -> Iterator[Call]:
    left, right = call.window
    if left:
        yield call.but(window=(left // 2, right))
    if right:
        yield call.but(window=(left, right // 2))


def fewer_pages(call: Call) -> Iterator[Call]:
    """Pages that no sequence reaches go, and the others keep their order."""
    if not call.page_size:
        return
    table = call["block_table"]
    reached = np.arange(table.shape[1]) * call.page_size < call.keys.lengths[:, None]
    used = np.unique(table[reached])
    for kept in (used, np.union1d(used, [0])):
        if 0 < len(kept) < len(call["k"]):
            renumbered = np.where(reached, np.searchsorted(kept, table), 0)
            yield call.but(k=call["k"][kept], v=call["v"][kept], block_table=renumbered)


def smaller_head_dim(call: Call) -> Iterator[Call]:
    if call.layout_kv.startswith("PA_NZ"):
        return
    for dim in (MIN_HEAD_DIM, 2 * MIN_HEAD_DIM, 4 * MIN_HEAD_DIM):
        if dim < call.head_dim:
            yield call.but(
                **{name: call[name][..., :dim] for name in ("q", "k", "v", "dout") if name in call}
            )


def _padded(call: Call) -> Call:
    """The same sequences without pages or packing."""
    layout = call.layout.replace("TND", "BSND")
    changes: dict[str, Any] = dict.fromkeys(("block_table", "cu_seqlens_q", "cu_seqlens_kv"))
    changes |= {"layout": layout, "layout_kv": layout, "max_seqlen_q": None, "max_seqlen_kv": None}
    for side, names in _SIDES.items():
        if side == "q" and call.layout != "TND":
            continue
        lengths = call.place(names[0]).lengths
        changes[f"seqused_{side}"] = lengths
        for name in (name for name in names if name in call):
            source = call[name][..., None].swapaxes(0, 1) if name == "dlse" else call[name]
            heads = call.heads if side == "q" else call.kv_heads
            dim = layouts.head_dim(source, call.place(name).layout)
            array = np.zeros((call.batch, max(lengths.max(), 1), heads, dim), source.dtype)
            for b, head in np.ndindex(call.batch, heads):
                array[b, : lengths[b], head] = call.place(name).head(source, b, head)
            array = array.swapaxes(1, 2) if layout == "BNSD" or name == "dlse" else array
            changes[name] = array[..., 0] if name == "dlse" else array
    if call.layout == "TND":
        changes["layout_out"] = None
    if "mask" in call:
        changes["mask"] = call.mask[..., : max(call.keys.lengths.max(), 1)]
    return call.but(**changes)


CUTS: tuple[Callable[[Call], Iterator[Call]], ...] = (
    fewer_sequences,
    fewer_heads,
    fewer_options,
    fewer_tokens,
    narrower_window,
    fewer_pages,
    smaller_head_dim,
)
