"""Faults about which keys a query sees."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from lab._math import cdiv
from lab.ops.attention.faults import fault
from lab.ops.attention.faults.fault import KEY_TILES, TILES, Fault, only, with_rows
from lab.ops.attention.reference.head import Head
from npu_runner.ops.attention.call import AttentionCall

MAX_DENSE_ELEMENTS = 2**26
_FILLS: dict[Literal["constant", "edge"], str] = {"constant": "zeros", "edge": "the last key"}
_HIDE_PADDING = "hide the keys j >= seqused_kv[b] (on Ascend: actual_seq_kvlen)"


def _edge(call: AttentionCall) -> str:
    """What `blind_to` calls a misplaced diagonal."""
    return "mask-edge" if call["causal"] else "window-edge"


def _moved(window: tuple[int | None, ...], *steps: int) -> tuple[int | None, ...]:
    return tuple(None if x is None else x + step for x, step in zip(window, steps, strict=True))


def alignment(call: AttentionCall) -> Iterator[Fault]:
    if not call.is_banded:
        return
    if call.offsets.any():
        what = "the mask is aligned top-left: query i sits at key i, whatever the lengths"
        fix = (
            "align it bottom-right, at key i + Lkv - Lq. PyTorch's is_causal=True is top-left: "
            "pass attn_mask=torch.nn.attention.bias.causal_lower_right(Lq, Lkv). On Ascend use "
            "sparse_mode=3. If top-left is meant, give the case q_offset=0"
        )
        yield Fault("top-left-causal", what, fix, {"q_offset": 0}, _edge(call))
    if "q_offset" in call:
        what = "q_offset is ignored, so the mask is aligned bottom-right"
        fix = "put query i at key i + q_offset"
        yield Fault("q-offset-ignored", what, fix, {"q_offset": None}, _edge(call))
    # The query heads of a KV head are packed into rows, or q is read in another layout.
    for by_head in (True, False) if call.group > 1 and "indices" not in call else ():
        yield Fault(blind_to=_edge(call), plant=partial(_rows_mixed_up, call, by_head))


def _rows_mixed_up(call: AttentionCall, by_head: bool, head: Head) -> Head:
    terms, length = head.terms, call.queries.lengths[head.terms.sequence]
    member, group = terms.head % call.group, call.group
    query = length - group + member if by_head else (member * length + terms.query) // group
    moved = fault.with_terms(head, diagonal=terms.offset + query)
    return only(moved, moved.terms.diagonal != terms.diagonal)


def padded_diagonal(call: AttentionCall) -> Iterator[Fault]:
    what = "the mask's diagonal comes from the padded sizes, not from each sequence's lengths"
    fix = "put query i at key i + seqused_kv[b] - seqused_q[b]"
    name = "diagonal-from-padded-lengths" * ("q_offset" not in call)
    q, kv = call.queries, call.keys
    for form, offset in enumerate((kv.room - q.room, kv.lengths - q.room, kv.room - q.lengths)):
        if call.is_banded and (offset != call.offsets).any():
            yield Fault(name, what, fix, {"q_offset": offset}, _edge(call) * (form == 0))


def causal(call: AttentionCall) -> Iterator[Fault]:
    if not call["causal"]:
        what = "a causal mask is applied, and the case has none"
        for top_left in ({}, {"q_offset": 0})[: 1 if call.is_banded else 2]:
            yield Fault("causal-added", what, "pass causal=False", {"causal": True} | top_left)
        return
    off = {"causal": False, "prefix": None}
    fix = (
        "pass causal=True. Ascend's npu_fusion_attention ignores sparse_mode=3 unless atten_mask "
        "is given too"
    )
    yield Fault("causal-ignored", "the causal mask is ignored", fix, off, "mask-edge")
    if "prefix" in call:
        fix = "let every query see keys j < prefix"
        yield Fault("prefix-ignored", "prefix is ignored", fix, {"prefix": None})
    fix = "keep the keys j <= i + Lkv - Lq"
    for step, what in ((-1, "hides the query's own key"), (1, "shows one key too many")):
        changes = {"q_offset": call.offsets + step, "window": _moved(call.window, step, 0)}
        yield Fault("causal-off-by-one", f"the causal mask {what}", fix, changes, "mask-edge")
    what = "the causal mask is inverted: each query sees the keys after it"
    fix += ". In Ascend's atten_mask True hides a key; in PyTorch's attn_mask and ours it keeps it"
    for step in (1, 0) if call.window == (None, None) else ():
        upper = {"q_offset": call.offsets + step, "window": (0, None)}
        yield Fault("mask-inverted", what, fix, off | upper)


def window(call: AttentionCall) -> Iterator[Fault]:
    left, right = call.window
    if (left, right) == (None, None):
        return
    rule = f"window=({left}, {right}) keeps p - left <= j <= p + right, both ends included"
    fix = f"{rule}. A sliding_window of W keys, as Hugging Face counts it, is left = W - 1"
    for a, b in ((0, -1), (0, 1), (-1, 0), (1, 0), (-1, -1), (1, 1)):
        if not ((left is None and a) or (right is None and b)):
            sides = _moved(call.window, a, b)
            # With a causal mask, the right edge is the diagonal's.
            blind_to = "window-edge" * (not b or not (a or call["causal"]))
            what = f"the window is {sides}, off by one"
            yield Fault("window-off-by-one", what, fix, {"window": sides}, blind_to)
    fix = f"{rule}. Ascend's infer op ignores the window when Sq = 1: give it a dense mask"
    yield Fault("window-ignored", "the window is ignored", fix, {"window": None}, "window-edge")
    for side, sides in (("right", (left, None)), ("left", (None, right))):
        if None not in (left, right):
            what = f"the window's {side} side is ignored"
            yield Fault("window-ignored", what, fix, {"window": sides})
    if left != right:
        what = f"the window's sides are swapped: it is ({right}, {left})"
        fix = f"{rule}. On Ascend pre_tokens is left and next_tokens is right"
        yield Fault("window-sides-swapped", what, fix, {"window": (right, left)}, "window-edge")


def dense_mask(call: AttentionCall) -> Iterator[Fault]:
    what = "the mask is inverted: the hidden keys are the ones attended to"
    fix = "pass ~mask. In Ascend's atten_mask True hides a key; in PyTorch's and ours True keeps it"
    scores = call.batch * call.queries.extent * call.keys.extent
    if "mask" in call:
        yield Fault("mask-ignored", "mask is ignored", "pass mask", {"mask": None}, "mask")
        yield Fault("mask-inverted", what, fix, fault.mapped(np.logical_not, "mask"))
        yield from fault.misindexed(call, "mask")
    elif call.window != (None, None) and scores <= MAX_DENSE_ELEMENTS and call.layout != "TND":
        yield Fault("mask-inverted", what, fix, _band_inverted)


def _band_inverted(call: AttentionCall) -> dict[str, Any]:
    hidden = np.zeros((call.batch, 1, call.queries.room[0], call.keys.room[0]), bool)
    for b in range(call.batch):
        seen = call.visible(b, 0)
        hidden[b, 0, : len(seen), : seen.shape[1]] = ~seen
    return {"mask": hidden, "causal": False, "window": None, "prefix": None}


def _with_keys(call: AttentionCall, each: Fault, counts: Any, moves: bool) -> Iterator[Fault]:
    """With the diagonal moved along, and with it kept. `moves` picks `blind_to`'s form."""
    counts = np.broadcast_to(counts, call.batch).clip(0, call.keys.room)
    forms = [(True, call["q_offset"]), (False, call.offsets)]
    forms = forms if call.is_banded and "q_offset" not in call else [(moves, call["q_offset"])]
    for moved, offset in forms if (counts != call.keys.lengths).any() else ():
        changes = {"seqused_kv": counts, "q_offset": offset}
        yield replace(each, changes=changes, blind_to=each.blind_to * (moved == moves))


def lengths(call: AttentionCall) -> Iterator[Fault]:
    used, room, fix = call.keys.lengths, call.keys.room, _HIDE_PADDING
    ignored = partial(Fault, "lengths-ignored")
    what = "seqused_kv is ignored, so padding is attended to"
    yield from _with_keys(call, ignored(what, fix, blind_to="padded-tail"), room, True)
    if (call.queries.room != call.queries.lengths).any():
        all_rows = {"seqused_q": None}
        yield ignored("seqused_q is ignored", "zero the rows i >= seqused_q[b]", all_rows)
        what = "seqused_q and seqused_kv are ignored"
        yield ignored(what, f"pass both: {fix}", all_rows | {"seqused_kv": room})
    if call.layout_kv == "TND" and call.batch > 1:
        what = "cu_seqlens is ignored, so the batch is attended to as one sequence"
        whole = {"cu_seqlens_q": [0, len(call["q"])], "cu_seqlens_kv": [0, len(call["k"])]}
        unused = dict.fromkeys(("seqused_q", "seqused_kv"))
        yield ignored(what, "pass cu_seqlens_q and cu_seqlens_kv", whole | unused)
    for count, which in ((used.max(), "longest"), (used[0], "first")):
        what = f"every sequence is given the {which} sequence's number of keys"
        if (count != room).any():
            yield from _with_keys(call, ignored(what, fix), count, False)
    off_by_one = partial(Fault, "length-off-by-one", fix=fix)
    short = off_by_one("the last key of each sequence is left out", blind_to="last-key")
    yield from _with_keys(call, short, used - 1, False)
    yield from _with_keys(call, off_by_one("one key past each length is read"), used + 1, False)


def tiles(call: AttentionCall) -> Iterator[Fault]:
    """The last tile or page of keys is lost, or is not masked."""
    if "indices" in call:  # its tiles are those of the lists
        return
    used, page, in_place = call.keys.lengths, call.page_size, {"q_offset": call.offsets}
    for size in dict.fromkeys(filter(None, (page, *TILES))):
        unit, extra = "page" if size == page else "tile", -used % size
        fix = f"loop over ceil(Lkv / {size}) {unit}s, and mask the last"
        if size < used.max() and extra.any():
            what = f"the keys of the last, partial {unit} of {size} are left out"
            kept = {"seqused_kv": used // size * size}
            yield Fault("partial-tile-dropped", what, fix, kept | in_place)
        if size < used.max() and not extra.all():
            what = f"the last {unit} of {size} keys is left out, even where it is whole"
            kept = {"seqused_kv": np.maximum(used - 1, 0) // size * size}
            yield Fault("last-tile-dropped", what, fix, kept | in_place)
        what = f"the last {unit} of {size} keys is attended to past the length"
        unmasked = Fault("partial-tile-unmasked", what, "give the keys j >= Lkv a score of -inf")
        if ((used + extra < call.keys.room) & (extra > 0)).any():
            yield from _with_keys(call, unmasked, used + extra, False)
        if extra.any():
            zeros = replace(unmasked, plant=partial(_zeros_attended, size), least_keys=1)
            yield replace(zeros, blind_to="padded-tail" * (size in KEY_TILES))
    tails = -used % np.array(KEY_TILES)[:, None]
    shortest = np.where(tails, tails, tails[-1]).min(axis=0)
    yield from _with_keys(call, Fault(blind_to="padded-tail"), used + shortest, False)
    for at_first in (True, False) if page else ():  # it may be at the first boundary alone
        yield Fault(blind_to="page-edge", plant=partial(_page_start_lost, page, at_first))


def _zeros_attended(tile: int, head: Head) -> Head:
    """A key of zeros has a score of 0 and adds nothing to the output, as a sink of 0 does."""
    n_keys = len(head.keys.k)
    _, end = head.terms.band.key_ranges(head.terms.diagonal, n_keys + -n_keys % tile)
    sinks = np.logaddexp(head.rows.sinks, np.log((end - n_keys).clip(0)))
    return only(with_rows(head, sinks=sinks), (sinks != head.rows.sinks) & (head.rows.n_keys > 0))


def _page_start_lost(page: int, at_first: bool, head: Head) -> Head:
    """At the first boundary that a row sees: a fault at every boundary is at this one too."""
    rows, terms, n_keys = head.rows, head.terms, len(head.keys.k)
    key = max(cdiv(int(rows.first_key[rows.n_keys > 0].min(initial=n_keys)), page), 1) * page
    own, of_keys = terms.segment_ids or (np.zeros(terms.query.max() + 1), np.zeros(n_keys))
    ids = own, np.where(np.arange(len(of_keys)) == key, -1, of_keys)
    sees_it = (rows.first_key <= key) & (key < rows.end_key) & (at_first == (key == page))
    return only(replace(head, terms=replace(terms, segment_ids=ids)), sees_it)


def padded_tail(call: AttentionCall) -> Iterator[Fault]:
    """k and v are padded to whole tiles, and what is added is then taken for keys.

    These copy the cache, so `explain` alone tries them, and only when no other fault fits.
    """
    used, fix = call.keys.lengths, "give the keys j >= Lkv a score of -inf"
    by_key = any(call.axes(name)[-1] in ("Skv", "M", "K") for name in call.tensors)
    large = call.batch * used.max() * call.kv_heads * call.head_dim > MAX_DENSE_ELEMENTS
    if by_key or large or call["latent"] or call["k"].itemsize == 1:
        return
    unpaged = {"layout_kv": "BSND", "block_table": None, "cu_seqlens_kv": None}
    for mode, fill in _FILLS.items():
        padded = unpaged | {name: _padded(call, name, mode) for name in "kv"}
        for size in TILES:
            extra, extra_rows = -used % size, -call.queries.lengths % size
            shifts = [0 * extra, extra, extra - extra_rows][: 3 if call.is_banded else 1]
            for shift in np.unique(shifts, axis=0) if extra.any() else ():
                yield Fault(
                    "partial-tile-unmasked",
                    f"the keys are padded with {fill} to a multiple of {size}, and the padding is "
                    f"attended to{', and moves the diagonal' * bool(shift.any())}",
                    f"{fix}, and align the mask by the real Lkv",
                    padded | {"seqused_kv": used + extra, "q_offset": call.offsets + shift},
                    arrange=fault.without_keys_gradients,
                )


def _padded(call: AttentionCall, name: str, mode: Literal["constant", "edge"]) -> np.ndarray:
    """The real rows of k or v as BSND, with room for the largest tile."""
    room = int(call.keys.lengths.max()) + TILES[-1]

    def padded(x: np.ndarray) -> np.ndarray:
        return np.pad(x, ((0, room - len(x)), (0, 0), (0, 0)), mode if len(x) else "constant")

    sequences = (call.rows(name, call[name], b, slice(None)) for b in range(call.batch))
    return np.stack([*map(padded, sequences)])


def block_table(call: AttentionCall) -> Iterator[Fault]:
    if not call.page_size:
        return
    table, pages = np.asarray(call["block_table"]), cdiv(call.keys.lengths, call.page_size)
    fix = "read key j from block block_table[b, j // block_size]"
    for firsts, how in (
        (np.arange(call.batch) * table.shape[1], "from block b * max_blocks on"),
        (np.cumsum(pages) - pages, "one sequence after another"),
        (np.zeros(call.batch, int), "from block 0 on"),
        (table[:, :1].sum(axis=1), "from each sequence's first block on"),
    ):
        what = f"block_table is ignored: blocks are read in storage order, {how}"
        order = (firsts[:, None] + np.arange(table.shape[1])) % max(len(call["k"]), 1)
        yield Fault("block-table-ignored", what, fix, {"block_table": order})
    if call.batch > 1:
        what, fix = "every sequence reads the first row of block_table", "index it by sequence"
        first = {"block_table": np.broadcast_to(table[0], table.shape)}
        yield Fault("block-table-row", what, fix, first)
