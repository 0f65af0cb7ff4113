"""Attention's list of faults: `blindness` tries it on a pass, and `explain` on a mismatch."""

from collections.abc import Callable, Iterable

from lab.ops.attention.faults import backward, lists, masks, options, softmax, tensors
from lab.ops.attention.faults.fault import Fault
from npu_runner.ops.attention.call import AttentionCall

# Faults that exclude one another, and so are not tried in pairs.
type Family = Callable[[AttentionCall], Iterable[Fault]]

# Where two fit equally, the earlier is reported as the cause.
FAMILIES: tuple[Family, ...] = (
    *(lists.entries, lists.unused_entries, lists.owner, lists.positions),
    *(tensors.layout, tensors.head_pairing, masks.block_table),
    *(masks.alignment, masks.window, masks.causal, masks.padded_diagonal, masks.dense_mask),
    *(masks.lengths, masks.tiles, options.sinks, options.bias, options.alibi, options.segments),
    *(options.dropout, options.tree, tensors.quantised_cache, tensors.rope),
    *(softmax.scale, softmax.softcap, softmax.online, softmax.rounding, backward.mistakes),
)


def faults(call: AttentionCall) -> list[Fault]:
    return [fault for family in FAMILIES for fault in family(call)]
