"""The ways to get the indexer wrong."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lab.faults import Fault
from npu_runner.core.signature import Arguments
from npu_runner.ops.indexer import sequences


def listed(given: Arguments) -> Iterator[Fault]:
    fix = "a score is the sum over the heads of weight * relu(q · k), in float32"
    weights = given["weights"].astype(np.float32)
    for name, what, changes, blind_to in (
        ("relu-dropped", "there is no relu", {"without_relu": True}, "the relu"),
        ("weights-dropped", "the weights are left out", {"weights": 0 * weights + 1}, "weights"),
        ("weights-unsigned", "the weights lose their signs", {"weights": np.abs(weights)}, ""),
        ("scores-rounded", "scores are rounded to 16 bits", {"rounding": 2.0**-7}, ""),
    ):
        yield Fault(name, what, fix, changes, blind_to)
    if np.ndim(given.get("k_scale", 1)):
        fix = "multiply each key's scores by its scale"
        yield Fault("scale-ignored", "k_scale is ignored", fix, {"k_scale": None}, "k_scale")
    if (table := given.get("block_table")) is not None:
        in_order = {"block_table": np.arange(table.size).reshape(table.shape) % len(given["k"])}
        what, fix = "pages are taken in the order of the cache", "look each up in block_table"
        yield Fault("block-table-ignored", what, fix, in_order, "block_table")
    if given.get("seqused_kv") is not None:
        what, fix = "seqused_kv is ignored", "end each sequence's keys at its length"
        yield Fault("lengths-ignored", what, fix, {"seqused_kv": None})
    if given.get("causal", True):
        yield from _of_mask(given)


def _of_mask(given: Arguments) -> Iterator[Fault]:
    fault = partial(Fault, fix="a query at position p sees key j where (j + 1) * ratio <= p + 1")
    rows, ratio = list(sequences(given)), given.get("ratio", 1)
    offsets = given.get("q_offset")
    if offsets is None:
        offsets = np.array([len(x.keys) * ratio - len(x.queries) for x in rows])
    blind_to = "the causal mask" * any((x.visible < len(x.keys)).any() for x in rows)
    yield fault("causal-ignored", "no key is hidden", changes={"causal": False}, blind_to=blind_to)
    yield fault("causal-top-left", "query i is at position i", changes={"q_offset": 0})
    for shift, how in ((1, "far"), (-1, "little")):
        what = f"a query sees one position too {how}"
        yield fault("causal-off-by-one", what, changes={"q_offset": offsets + shift})
    if ratio > 1:
        early = {"q_offset": offsets + ratio - 1}
        yield fault("ratio-rounded-up", "a key is seen before its group ends", changes=early)
        yield fault("ratio-ignored", "ratio is taken as 1", changes={"ratio": 1})
