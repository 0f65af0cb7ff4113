"""Faults about which keys a query sees. Each yields the calls that the backend may have made."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from lab.ops.attention.explain.trial import Trial
from lab.verdicts.findings import Cause
from npu_runner.ops.attention.call import AttentionCall

TILES = (16, 32, 64, 128, 256, 512)
MAX_DENSE_ELEMENTS = 2**26
_FILLS: dict[Literal["constant", "edge"], str] = {"constant": "zeros", "edge": "the last key"}


def alignment(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if not call.is_banded:
        return
    if call.offsets.any():
        cause = Cause(
            "top-left-causal",
            "the mask is aligned top-left: query i sits at key i, whatever the lengths",
            "align it bottom-right, at key i + Lkv - Lq. PyTorch's is_causal=True is top-left: "
            "pass attn_mask=torch.nn.attention.bias.causal_lower_right(Lq, Lkv). On Ascend use "
            "sparse_mode=3. If top-left is meant, give the case q_offset=0",
        )
        yield trial.suppose(cause, q_offset=0)
    if "q_offset" in call:
        cause = Cause(
            "q-offset-ignored",
            "q_offset is ignored, so the mask is aligned bottom-right",
            "put query i at key i + q_offset",
        )
        yield trial.suppose(cause, q_offset=None)


def padded_diagonal(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if call.is_banded and "q_offset" not in call:
        cause = Cause(
            "diagonal-from-padded-lengths",
            "the mask's diagonal comes from the padded sizes, not from each sequence's lengths",
            "put query i at key i + seqused_kv[b] - seqused_q[b]",
        )
        for q in (call.queries.room, call.queries.lengths):
            for kv in (call.keys.room, call.keys.lengths):
                if (kv - q != call.offsets).any():
                    yield trial.suppose(cause, q_offset=kv - q)


def causal(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if not call["causal"]:
        cause = Cause(
            "causal-added", "a causal mask is applied, and the case has none", "pass causal=False"
        )
        yield trial.suppose(cause, causal=True)
        if not call.is_banded:
            yield trial.suppose(cause, causal=True, q_offset=0)
        return
    cause = Cause(
        "causal-ignored",
        "the causal mask is ignored",
        "pass causal=True. Ascend's npu_fusion_attention ignores sparse_mode=3 unless atten_mask "
        "is given too",
    )
    yield trial.suppose(cause, causal=False, prefix=None)
    if "prefix" in call:
        cause = Cause("prefix-ignored", "prefix is ignored", "let every query see keys j < prefix")
        yield trial.suppose(cause, prefix=None)
    left, right = call.window
    for step, what in ((-1, "hides the query's own key"), (1, "shows one key too many")):
        cause = Cause(
            "causal-off-by-one", f"the causal mask {what}", "keep the keys j <= i + Lkv - Lq"
        )
        window = (None if left is None else left + step, None if right is None else right - step)
        yield trial.suppose(cause, q_offset=call.offsets + step, window=window)
    if call.window == (None, None):
        cause = Cause(
            "mask-inverted",
            "the causal mask is inverted: each query sees the keys after it",
            "keep j <= i + Lkv - Lq. In Ascend's atten_mask True hides a key; in PyTorch's "
            "attn_mask and in ours True keeps it",
        )
        for step in (1, 0):
            upper = {"q_offset": call.offsets + step, "window": (0, None)}
            yield trial.suppose(cause, causal=False, prefix=None, **upper)


def window(trial: Trial) -> Iterator[Trial]:
    left, right = trial.call.window
    if (left, right) == (None, None):
        return
    rule = f"window=({left}, {right}) keeps p - left <= j <= p + right, both ends included"
    steps = [(a, b) for a in (0, -1, 1) for b in (0, -1, 1) if (a or b) and a * b >= 0]
    for a, b in sorted(steps, key=lambda pair: abs(sum(pair))):
        if (left is None and a) or (right is None and b):
            continue
        sides = (None if left is None else left + a, None if right is None else right + b)
        cause = Cause(
            "window-off-by-one",
            f"the window is {sides}, off by one",
            f"{rule}. A sliding_window of W keys, as Hugging Face counts it, is left = W - 1",
        )
        yield trial.suppose(cause, window=sides)
    advice = f"{rule}. Ascend's infer op ignores the window when Sq = 1: give it a dense mask"
    for sides, part in (
        ((None, None), ""),
        ((left, None), "'s right side"),
        ((None, right), "'s left side"),
    ):
        if not part or None not in (left, right):
            cause = Cause("window-ignored", f"the window{part} is ignored", advice)
            yield trial.suppose(cause, window=sides)
    if left != right:
        cause = Cause(
            "window-sides-swapped",
            f"the window's sides are swapped: it is ({right}, {left})",
            f"{rule}. On Ascend pre_tokens is left and next_tokens is right",
        )
        yield trial.suppose(cause, window=(right, left))


def dense_mask(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    inverted = Cause(
        "mask-inverted",
        "the mask is inverted: the hidden keys are the ones attended to",
        "pass ~mask. In Ascend's atten_mask True hides a key; in PyTorch's and ours True keeps it",
    )
    if "mask" in call:
        mask = call.full_rank("mask")
        yield trial.suppose(Cause("mask-ignored", "mask is ignored", "pass mask"), mask=None)
        yield trial.suppose(inverted, mask=~mask)
        for axis, kind in enumerate(("sequence", "head")):
            cause = Cause(
                "mask-broadcast",
                f"the first {kind}'s mask is used for every {kind}",
                "index mask by sequence and by head",
            )
            if mask.shape[axis] > 1:
                yield trial.suppose(cause, mask=mask.take([0], axis))
        if mask.shape[2] == mask.shape[3]:
            cause = Cause("mask-transposed", "mask is transposed", "index it as [query, key]")
            yield trial.suppose(cause, mask=mask.swapaxes(2, 3))
    elif call.window != (None, None) and call.layout != "TND":
        shape = (call.batch, 1, int(call.queries.room[0]), int(call.keys.room[0]))
        if np.prod(shape) <= MAX_DENSE_ELEMENTS:
            hidden = np.zeros(shape, bool)
            for b in range(call.batch):
                seen = call.visible(b, 0, slice(None))
                hidden[b, 0, : len(seen), : seen.shape[1]] = ~seen
            yield trial.suppose(inverted, mask=hidden, causal=False, window=None, prefix=None)


def lengths(trial: Trial) -> Iterator[Trial]:
    call, used, room = trial.call, trial.call.keys.lengths, trial.call.keys.room

    def with_keys(cause: Cause, counts: np.ndarray) -> Iterator[Trial]:
        counts = np.broadcast_to(counts, used.shape).clip(0, room)
        if (counts != used).any():
            yield trial.suppose(cause, seqused_kv=counts)
            if call.is_banded and "q_offset" not in call:
                yield trial.suppose(cause, seqused_kv=counts, q_offset=call.offsets)

    fix = "hide the keys j >= seqused_kv[b] (on Ascend: actual_seq_kvlen)"
    ignored = Cause("lengths-ignored", "seqused_kv is ignored, so padding is attended to", fix)
    yield from with_keys(ignored, room)
    if (call.queries.room != call.queries.lengths).any():
        cause = Cause("lengths-ignored", "seqused_q is ignored", "zero the rows i >= seqused_q[b]")
        yield trial.suppose(cause, seqused_q=None)
        cause = Cause(
            "lengths-ignored", "seqused_q and seqused_kv are ignored", f"pass both: {fix}"
        )
        yield trial.suppose(cause, seqused_q=None, seqused_kv=room)
    if call.layout_kv == "TND" and call.batch > 1:
        cause = Cause(
            "lengths-ignored",
            "cu_seqlens is ignored, so the batch is attended to as one sequence",
            "pass cu_seqlens_q and cu_seqlens_kv",
        )
        whole = {"cu_seqlens_q": [0, len(call["q"])], "cu_seqlens_kv": [0, len(call["k"])]}
        yield trial.suppose(cause, seqused_q=None, seqused_kv=None, **whole)
    for count, which in ((used.max(), "longest"), (used[0], "first")):
        what = f"every sequence is given the {which} sequence's number of keys"
        if (count != room).any():
            yield from with_keys(Cause("lengths-ignored", what, fix), count)
    for step, what in (
        (-1, "the last key of each sequence is left out"),
        (1, "one key past each length is read"),
    ):
        yield from with_keys(Cause("length-off-by-one", what, fix), used + step)

    page = call.page_size
    for size, unit in [(page, "page")] * bool(page) + [
        (tile, "tile") for tile in TILES if tile != page
    ]:
        if size < used.max():
            cause = Cause(
                "partial-tile-dropped",
                f"the keys of the last, partial {unit} of {size} are left out",
                f"loop over ceil(Lkv / {size}) {unit}s, and mask the last",
            )
            if (used % size).any():
                yield trial.suppose(cause, seqused_kv=used // size * size, q_offset=call.offsets)
            if (used % size == 0).any():
                what = f"the last {unit} of {size} keys is left out, even where it is whole"
                cause = Cause("last-tile-dropped", what, cause.fix)
                kept = np.maximum(used - 1, 0) // size * size
                yield trial.suppose(cause, seqused_kv=kept, q_offset=call.offsets)
        cause = Cause(
            "partial-tile-unmasked",
            f"the last {unit} of {size} keys is attended to past the length",
            "give the keys j >= Lkv a score of -inf",
        )
        extra = -used % size
        if ((used + extra < room) & (extra > 0)).any():
            yield from with_keys(cause, used + extra)
        elif extra.all() and (used == room).all() and not call.is_banded and np.ptp(extra) == 0:
            # A key of zeros has a score of 0 and adds nothing to the output, as a sink of 0 does.
            sinks = call["sinks"] if "sinks" in call else np.full(call.heads, -np.inf)
            yield trial.suppose(cause, sinks=np.logaddexp(sinks, np.log(extra[0])))


def padded_tail(trial: Trial) -> Iterator[Trial]:
    """k and v are padded to whole tiles, and what is added is then taken for keys."""
    call, used = trial.call, trial.call.keys.lengths
    by_key = any(call.axes(name)[-1] in ("Skv", "M") for name in call.tensors)
    large = call.batch * used.max() * call.kv_heads * call.head_dim > MAX_DENSE_ELEMENTS
    if by_key or large or "k_rope" in call or call["k"].itemsize == 1:
        return
    # dk and dv would have another shape.
    outputs = {name: x for name, x in trial.outputs.items() if name not in ("dk", "dv")}
    unpaged = {"layout_kv": "BSND", "block_table": None, "cu_seqlens_kv": None}
    for mode, fill in _FILLS.items():
        padded = {name: _padded(call, name, mode) for name in "kv"}
        for size in TILES:
            extra, extra_rows = -used % size, -call.queries.lengths % size
            shifts = [0 * extra, extra, extra - extra_rows][: 3 if call.is_banded else 1]
            for shift in np.unique(shifts, axis=0) if extra.any() else ():
                cause = Cause(
                    "partial-tile-unmasked",
                    f"the keys are padded with {fill} to a multiple of {size}, and the padding is "
                    f"attended to{', and moves the diagonal' * bool(shift.any())}",
                    "give the keys j >= Lkv a score of -inf, and align the mask by the real Lkv",
                )
                lengths = {"seqused_kv": used + extra, "q_offset": call.offsets + shift}
                changed = call.but(**padded, **unpaged, **lengths)
                yield Trial(changed, outputs, trial.sample_rows, (*trial.causes, cause))


def _padded(call: AttentionCall, name: str, mode: Literal["constant", "edge"]) -> np.ndarray:
    """The real rows of k or v as BSND, with room for the largest tile."""
    room = int(call.keys.lengths.max()) + TILES[-1]
    sequences = (call.rows(name, call[name], b, slice(None)) for b in range(call.batch))
    return np.stack(
        [
            np.pad(x, ((0, room - len(x)), (0, 0), (0, 0)), mode if len(x) else "constant")
            for x in sequences
        ]
    )


def block_table(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if not call.page_size:
        return
    table = call["block_table"]
    pages = -(-call.keys.lengths // call.page_size)
    for firsts, how in (
        (np.arange(call.batch) * table.shape[1], "from block b * max_blocks on"),
        (np.cumsum(pages) - pages, "one sequence after another"),
        (np.zeros(call.batch, int), "from block 0 on"),
        (table[:, 0], "from each sequence's first block on"),
    ):
        cause = Cause(
            "block-table-ignored",
            f"block_table is ignored: blocks are read in storage order, {how}",
            "read key j from block block_table[b, j // block_size]",
        )
        order = firsts[:, None] + np.arange(table.shape[1])
        yield trial.suppose(cause, block_table=order % len(call["k"]))
    if call.batch > 1:
        cause = Cause(
            "block-table-row",
            "every sequence reads the first row of block_table",
            "index block_table by sequence",
        )
        yield trial.suppose(cause, block_table=np.broadcast_to(table[0], table.shape))
