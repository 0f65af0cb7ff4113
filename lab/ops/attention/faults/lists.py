"""Faults in reading `indices`, each query's list of keys."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from lab.ops.attention.faults.fault import (
    KEY_TILES,
    TILES,
    Changes,
    Fault,
    mapped,
    only,
    with_rows,
    without_keys_gradients,
)
from lab.ops.attention.reference.head import Head
from npu_runner.ops.attention.call import AttentionCall

type Edit = Callable[[np.ndarray, int], np.ndarray]  # a sequence's lists and length -> other lists

_SKIP = "give a negative entry, or one past the length, a score of -inf, wherever it stands"


def _edited(edit: Edit) -> Changes:
    def changes(call: AttentionCall) -> dict[str, Any]:
        indices = np.array(call["indices"])
        for b, length in enumerate(call.keys.lengths.tolist()):
            call.lists(b, indices)[:] = edit(call.lists(b), length)
        return {"indices": indices}

    return changes


def _unused_as(key: Callable[[int], int], past_too: bool, call: AttentionCall) -> dict[str, Any]:
    """The masks were applied to the entry as it stood, so they do not hide that key."""
    indices = call.with_masks_in_lists()["indices"]
    for b, length in enumerate(call.keys.lengths.tolist()):
        given = call.lists(b)
        call.lists(b, indices)[(given < 0) | (past_too & (given >= length))] = key(length)
    return {"indices": indices, "causal": None, "window": None, "tree_mask": None}


def _wrapped_into_padding(call: AttentionCall) -> dict[str, Any]:
    indices = call.with_masks_in_lists()["indices"]
    changes = {"causal": None, "window": None, "tree_mask": None, "seqused_kv": call.keys.room}
    return changes | {"indices": np.where(call["indices"] < 0, call.keys.extent - 1, indices)}


def _zeros_attended(head: Head) -> Head:
    """A key of zeros has a score of 0 and adds nothing to the output, as a sink of 0 does."""
    assert head.terms.indices is not None
    unused = (head.terms.indices < 0).sum(axis=1)[head.terms.query]
    return only(with_rows(head, sinks=np.logaddexp(head.rows.sinks, np.log(unused))), unused > 0)


def unused_entries(call: AttentionCall) -> Iterator[Fault]:
    if "indices" not in call:
        return
    fault = partial(Fault, fix=_SKIP, blind_to="unused-entries")
    for name, which, key in (
        ("unused-as-last-key", "the last key", lambda length: length - 1),
        ("unused-as-key-0", "key 0", lambda length: 0),
    ):
        what = f"a negative entry of indices is read as {which}"
        yield fault(name, what, changes=partial(_unused_as, key, False))
        what = f"every unused entry of indices is read as {which}"
        yield Fault(name, what, _SKIP, partial(_unused_as, key, True))
    what = "-1 in indices is read as the last slot of the padded cache"
    if call.layout_kv != "TND" and (call.keys.room > call.keys.lengths).any():
        yield Fault("unused-as-last-key", what, _SKIP, _wrapped_into_padding)
    as_last = _edited(lambda x, n: np.where(x < 0, n - 1, x))
    as_first = _edited(lambda x, n: x.clip(0))
    clamped, capped = (
        _edited(lambda x, n: x.clip(0, n - 1)),
        _edited(lambda x, n: x.clip(max=n - 1)),
    )
    for name, what, changes in (
        ("as-last-key", "-1 is read as the last key, and then masked", as_last),
        ("as-key-0", "-1 is read as key 0, and then masked", as_first),
        ("clamped", "every entry is clamped to the keys", clamped),
        ("clamped", "an entry past the length is read as the last key", capped),
    ):
        yield Fault(f"unused-{name}", f"in indices, {what}", _SKIP, changes)
    what = "a negative entry of indices loads zeros, and keeps its score of 0"
    yield fault("unused-as-zeros", what, plant=_zeros_attended, least_keys=1)
    for which, is_end in (
        ("negative", lambda x, n: x < 0),
        ("unused", lambda x, n: (x < 0) | (x >= n)),
    ):
        what = f"each list of indices ends at its first {which} entry"
        fix = "read the whole list, or put the used entries first, as Ascend's op requires"
        yield fault("list-cut-short", what, fix=fix, changes=_edited(partial(_cut, is_end)))


def _cut(is_end: Edit, lists: np.ndarray, length: int) -> np.ndarray:
    return np.where(np.logical_or.accumulate(is_end(lists, length), axis=1), -1, lists)


def _once(lists: np.ndarray) -> np.ndarray:
    keys = np.sort(lists)
    return np.where(np.diff(keys, prepend=-1) == 0, -1, keys)


def _head_of_list(count: int, lists: np.ndarray) -> np.ndarray:
    return np.where(np.arange(lists.shape[-1]) < count, lists, -1)


def _without_last_used_tile(size: int, lists: np.ndarray) -> np.ndarray:
    tile = np.arange(lists.shape[-1]) // size
    return np.where(tile < (tile * (lists >= 0)).max(axis=-1, keepdims=True), lists, -1)


def entries(call: AttentionCall) -> Iterator[Fault]:
    """Which entries count, and how often."""
    if "indices" not in call:
        return
    what, fix = "indices is ignored, so every key is attended to", "attend to the listed keys only"
    yield Fault("indices-ignored", what, fix, {"indices": None}, "indices")
    what = "a position that is listed twice counts once, as under a dense mask"
    fix = "give every entry its own term in the softmax"
    yield Fault("repeats-counted-once", what, fix, mapped(_once, "indices"), "repeated-keys")
    count = call["indices"].shape[-1]
    for size in (size for size in (*reversed(TILES), 1) if size < count):
        kept, fix = (count - 1) // size * size, f"read all {count} entries of a list"
        what = f"the entries of each list from {kept} on, its last block of {size}, are left out"
        lost = mapped(partial(_head_of_list, kept), "indices")
        yield Fault("list-tail-dropped", what, fix, lost, "list-tail" * (size in KEY_TILES))
        what = f"each list's last block of {size} that has a used entry is left out"
        lost = mapped(partial(_without_last_used_tile, size), "indices")
        yield Fault("list-tail-dropped", what, fix, lost)


def _other_query(step: int, lists: np.ndarray, length: int) -> np.ndarray:
    """Step 0 is the first query's."""
    return np.roll(lists, -step, axis=0) if step else lists[:1]


def owner(call: AttentionCall) -> Iterator[Fault]:
    if "indices" not in call:
        return
    fix = "give query i of sequence b row [b, i] of indices"
    for step, whose in ((0, "first"), (-1, "previous"), (1, "next")):
        what = f"each query reads the {whose} query's list"
        changes = _edited(partial(_other_query, step))
        yield Fault("other-querys-list", what, fix, changes, "list-owner")
    if call.batch > 1:
        what = "every sequence reads the lists from the start of indices"
        first = call["indices"] if call.layout == "TND" else call["indices"][0]
        changes = _edited(lambda lists, _: first[: len(lists)])
        yield Fault("other-querys-list", what, fix, changes, "list-owner")


def _from_the_first_row(call: AttentionCall) -> dict[str, Any]:
    """Each sequence's keys are those that the whole cache begins with."""
    axis, kept = "B", np.zeros(call.batch, int)
    if call.layout_kv == "TND":
        axis, kept = "Tkv", np.arange(call.keys.extent)
        for start, room in zip(call.keys.starts, call.keys.room, strict=True):
            kept[start : start + room] -= start
    return {name: x for name, x in call.take(axis, kept).items() if "Nkv" in call.axes(name)}


def _shifted(step: int, lists: np.ndarray) -> np.ndarray:
    return np.where(lists < 0, lists, np.int64(lists) + step)


def positions(call: AttentionCall) -> Iterator[Fault]:
    """What an entry means."""
    if "indices" not in call:
        return
    fix = "an entry is a position in the query's own sequence, counted from 0"
    for step, which in ((1, "after"), (-1, "before")):
        what = f"each entry of indices reads the key {which} its own"
        changes = mapped(partial(_shifted, step), "indices")
        yield Fault("indices-off-by-one", what, fix, changes, "indices")
    if call.page_size:
        table = np.indices(call.keys.table.shape)[1] % len(call["k"])
        what = "indices are read as rows of the cache, without block_table"
        fix += ": its row is block_table[b, j // block_size] * block_size + j % block_size"
        yield Fault("indices-as-cache-rows", what, fix, {"block_table": table})
    elif call.batch > 1:
        what = "indices are read as offsets into the whole batch's keys"
        fix += ": add the sequence's first row"
        name = "indices-as-batch-offsets"
        yield Fault(name, what, fix, _from_the_first_row, arrange=without_keys_gradients)
