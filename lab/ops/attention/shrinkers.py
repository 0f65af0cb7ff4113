"""Smaller versions of an attention call. What is kept keeps its values, padding included."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lab._math import cdiv
from lab.ops.shrinkers import Shrinker, portions
from npu_runner.ops.attention import ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.layouts import by_token, in_layout

type Calls = Iterator[AttentionCall]

MIN_HEAD_DIM = 16


def _spans(call: AttentionCall, side: str) -> list[range]:
    bounds = np.asarray(call[f"cu_seqlens_{side}"]).tolist()
    return list(map(range, bounds[:-1], bounds[1:]))


def _repacked(call: AttentionCall, side: str, spans: list[range]) -> AttentionCall:
    """With one sequence on a TND side for each span of its tokens."""
    changes: dict[str, object] = {f"cu_seqlens_{side}": np.cumsum([0, *map(len, spans)])}
    if f"max_seqlen_{side}" in call:
        changes[f"max_seqlen_{side}"] = max(1, *map(len, spans))
    return call.but(**call.take(f"T{side}", np.concatenate(spans)), **changes)


def keep_sequences(call: AttentionCall, kept: Sequence[int]) -> AttentionCall:
    call = call.but(**call.take("B", kept))
    for side in ("q", "kv"):
        if f"cu_seqlens_{side}" in call:
            call = _repacked(call, side, [_spans(call, side)[b] for b in kept])
    return call


def keep_heads(
    call: AttentionCall, kv_heads: Sequence[int], members: Sequence[int]
) -> AttentionCall:
    """These KV heads, each with these of its query heads."""
    heads = [kv_head * call.group + member for kv_head in kv_heads for member in members]
    call = call.but(**call.take("Nq", heads))
    return call.but(**call.take("Nkv", kv_heads))


def keep_tokens(call: AttentionCall, side: str, kept: range) -> AttentionCall:
    """These positions of every sequence, on the side "q" or "kv"."""
    columns = kept
    if f"cu_seqlens_{side}" in call:
        call = _repacked(call, side, [x[kept.start : kept.stop] for x in _spans(call, side)])
    else:
        call = call.without(f"max_seqlen_{side}")
    if side == "kv" and (page := call.page_size):
        kept = range(kept.start // page * page, kept.stop)  # a sequence starts with a whole page
        pages = slice(kept.start // page, cdiv(kept.stop, page))
        columns = range(kept.start, pages.stop * page)
        call = call.but(block_table=call["block_table"][:, pages])
    if side == "kv" and "indices" in call:
        keys = call["indices"]
        call = call.but(indices=np.where(keys < 0, keys, np.maximum(keys - kept.start, -1)))
    if side == "q" and "tree_mask" in call:
        drafts = slice(kept.start, kept.stop)
        call = call.but(tree_mask=call["tree_mask"][..., drafts, drafts])
    if (used := call[f"seqused_{side}"]) is not None:
        call = call.but(**{f"seqused_{side}": np.clip(used - kept.start, 0, len(kept))})
    return call.but(**call.take(f"S{side}", columns))


def fewer_sequences(call: AttentionCall) -> Calls:
    yield from (keep_sequences(call, kept) for kept in portions(call.batch))
    if 2 < call.batch <= 8:
        for left_out in range(1, call.batch - 1):
            yield keep_sequences(call, [b for b in range(call.batch) if b != left_out])


def fewer_heads(call: AttentionCall) -> Calls:
    yield from (keep_heads(call, kept, range(call.group)) for kept in portions(call.kv_heads))
    yield from (keep_heads(call, range(call.kv_heads), kept) for kept in portions(call.group))


def fewer_tokens(call: AttentionCall) -> Calls:
    """Both sides together first: that keeps the mask's diagonal where it is."""
    queries = int(call.queries.room.max())
    keys = int((call.keys.lengths if call.page_size else call.keys.room).max())
    for kept in portions(min(queries, keys)):
        cut = min(queries, keys) - len(kept)
        both = keep_tokens(call, "q", range(kept.start, kept.start + queries - cut))
        yield keep_tokens(both, "kv", range(kept.start, kept.start + keys - cut))
    yield from (keep_tokens(call, "q", kept) for kept in portions(queries))
    for kept in portions(keys):
        if not 0 < kept.start < call.page_size:
            yield keep_tokens(call, "kv", kept)


def fewer_options(call: AttentionCall) -> Calls:
    for name in (*ATTENTION.names("cotangent", "option", "hint"), "indices", "k_rope"):
        kept = name.startswith(("return_lse", "segment_ids_kv", "dropout_mask", "max_seqlen"))
        kept |= bool(call["latent"]) and name in ("scale", "v_scale")
        if call[name] is not None and call[name] is not False and not kept:
            yield call.without(name)
    if call["k"].itemsize == 1 and not call.layout_kv.startswith("PA_NZ"):
        yield _dequantised(call)
    if call.page_size or call.layout == "TND":
        yield _padded(call)


def shorter_lists(call: AttentionCall) -> Calls:
    """And without the keys that no query lists."""
    if "indices" not in call:
        return
    indices, count = call["indices"], call.keys.extent
    yield from (call.but(indices=indices[..., kept]) for kept in portions(indices.shape[-1]))
    for left_out in range(1, indices.shape[-1] - 1) if indices.shape[-1] <= 8 else ():
        yield call.but(indices=np.delete(indices, left_out, -1))
    used = np.unique(indices[(indices >= 0) & (indices < count)])
    if call.layout_kv in ("BSND", "BNSD") and 0 < len(used) < count:
        lengths = np.searchsorted(used, call.keys.lengths) if "seqused_kv" in call else None
        renumbered = np.where(indices < 0, indices, np.searchsorted(used, indices))
        changes = {"indices": renumbered, "seqused_kv": lengths, "max_seqlen_kv": None}
        yield call.but(**call.take("Skv", used), **changes)


def narrower_window(call: AttentionCall) -> Calls:
    left, right = call.window
    if left:
        yield call.but(window=(left // 2, right))
    if right:
        yield call.but(window=(left, right // 2))


def fewer_pages(call: AttentionCall) -> Calls:
    """Pages that no sequence reaches go, and the others keep their order."""
    if not call.page_size:
        return
    table, reached = call.keys.table, call.keys.used_entries
    used = np.unique(table[reached])
    for kept in (used, np.union1d(used, [0])):
        if 0 < len(kept) < len(call["k"]):
            renumbered = np.where(reached, np.searchsorted(kept, table), 0)
            yield call.but(**call.take("P", kept), block_table=renumbered)


def smaller_head_dim(call: AttentionCall) -> Calls:
    if call.layout_kv.startswith("PA_NZ"):
        return
    for dim in (MIN_HEAD_DIM, 2 * MIN_HEAD_DIM, 4 * MIN_HEAD_DIM):
        if dim < call.head_dim:
            names = [x for x in call.tensors if "D" in call.axes(x) and np.ndim(call[x])]
            changes = {name: call[name][..., :dim] for name in names}
            if (blocks := _blocks(call)) > 1:
                changes["k_scale"] = call["k_scale"][..., : cdiv(dim * blocks, call.head_dim)]
            yield call.but(**changes)


def _blocks(call: AttentionCall) -> int:
    """Of a token's channels, each with its own scale."""
    count = np.atleast_1d(call["k_scale"]).shape[-1]
    return count if count < call.head_dim else 1


def _dequantised(call: AttentionCall) -> AttentionCall:
    for name in {"k", "v", "k_rope"} & call.arguments.keys():
        real = call[name].astype(np.float32) * call.scales(name)
        call = call.but(**{name: real.astype(call["q"].dtype), f"{name}_scale": None})
    return call


def _padded(call: AttentionCall) -> AttentionCall:
    """The same sequences without pages or packing."""
    layout = call.layout.replace("TND", "BSND")
    gone = ("block_table", "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv")
    changes: dict[str, object] = {"layout": layout, "layout_kv": layout, **dict.fromkeys(gone)}
    changes["seqused_kv"] = call.keys.lengths
    if call.layout == "TND":
        changes |= {"seqused_q": call.queries.lengths, "layout_out": None}
    changes |= call.take("Skv", range(max(call.keys.lengths.max(), 1)))
    for name in call.tensors:
        if {"Tq", "Nkv"} & set(call.axes(name)) and np.ndim(call[name]):
            tensor, dims = call[name], slice(None)
            if name.endswith("_scale"):
                scales = by_token(call.full_rank(name), call.layout_kv)
                if scales.shape[:2] == (1, 1):  # the same for every token
                    changes[name] = in_layout(scales, layout)
                    continue
                tensor = call.scales(name.removesuffix("_scale"))
                is_blocked = name != "k_rope_scale" and _blocks(call) > 1
                dims = slice(None, None, call.head_dim // _blocks(call)) if is_blocked else slice(1)
            rows = [
                call.lists(b)
                if name == "indices"
                else call.rows(name, tensor, b, slice(None))[..., dims]
                for b in range(call.batch)
            ]
            shape = call.batch, max(1, *map(len, rows)), *rows[0].shape[1:]
            array = np.zeros(shape, rows[0].dtype)
            for padded, real in zip(array, rows, strict=True):
                padded[: len(real)] = real
            changes[name] = array.swapaxes(1, 2) if layout == "BNSD" or name == "dlse" else array
    return call.but(**changes)


def _stored(shrink: Callable[[AttentionCall], Calls]) -> Shrinker:
    return lambda arguments: (smaller.stored() for smaller in shrink(AttentionCall(arguments)))


_FIRST = fewer_sequences, fewer_heads, fewer_options, fewer_tokens
_FINER = shorter_lists, narrower_window, fewer_pages, smaller_head_dim
SHRINKERS = tuple(map(_stored, (*_FIRST, *_FINER)))
