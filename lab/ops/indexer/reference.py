"""The indexer's contract in float64."""

import math
from typing import Any

import numpy as np

from lab.verdicts.selections import PADDING, Scores

# Of Σ |weight| ‖q‖ ‖k‖: how far float32 sums may move a score. Tensor cores sum FP8 in 14 bits.
SLACK, FP8_SLACK = 2.0**-20, 2.0**-13
_TAKES = {"q", "k", "weights", "top_k", "causal", "ratio", "q_offset", "k_scale", "block_table"}
_TAKES |= {"layout", "layout_kv"}
_TAKES |= {f"{x}_{side}" for x in ("cu_seqlens", "seqused", "max_seqlen") for side in ("q", "kv")}


@np.errstate(all="ignore")
def scores(
    *,
    sample: np.ndarray | None = None,
    without_relu: bool = False,
    rounding: float = 0.0,
    **given: Any,
) -> Scores:
    """It takes the library's arguments, and the numbers of the only rows that are wanted.

    The others plant faults; `rounding` is a score's own.
    """
    given = {name: x for name, x in given.items() if x is not None}
    if unknown := sorted(given.keys() - _TAKES):
        raise TypeError(f"the indexer's reference has no argument {', '.join(unknown)}")
    layout, ratio = given.get("layout", "BSND"), given.get("ratio", 1)
    q, weights, k = given["q"], given["weights"], given["k"].astype(np.float64)
    q, weights = (x.swapaxes(1, 2) if layout == "BNSD" else x for x in (q, weights))
    k = (k.reshape(-1, k.shape[-1]) * np.reshape(given.get("k_scale", 1), (-1, 1))).reshape(k.shape)
    count = len(given["cu_seqlens_q"]) - 1 if layout == "TND" else len(q)

    def of_sequence(x: np.ndarray, side: str, b: int) -> np.ndarray:
        if side == "kv" and "block_table" in given:
            x = x[given["block_table"][b].clip(0, len(x) - 1)]  # unused entries may hold anything
        else:
            edges = given.get(f"cu_seqlens_{side}")
            x = x[b] if edges is None else x[edges[b] : edges[b + 1]]
        x = x.reshape(-1, x.shape[-1]) if side == "kv" else x
        return x[: given[f"seqused_{side}"][b]] if f"seqused_{side}" in given else x

    keys = [of_sequence(k, "kv", b) for b in range(count)]
    numbers = np.arange(math.prod(q.shape[:-2])).reshape(q.shape[:-2])
    wanted = numbers.ravel() if sample is None else sample
    shape = len(wanted), max([1, *map(len, keys)])
    values, slack, eligible = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
    share = FP8_SLACK if given["q"].itemsize == 1 else SLACK
    for b, own in enumerate(keys):
        rows = of_sequence(numbers, "q", b)
        _, i, at = np.intersect1d(rows, wanted, return_indices=True)
        queries, factors = (of_sequence(x, "q", b)[i].astype(np.float64) for x in (q, weights))
        total = np.zeros((len(queries), len(own)))
        for head in range(q.shape[-2]):
            dots = queries[:, head] @ own.T
            total += factors[:, head, None] * (dots if without_relu else dots.clip(0))
        sizes = (np.abs(factors) * np.linalg.norm(queries, axis=-1)).sum(-1)
        room = share * np.outer(sizes, np.linalg.norm(own, axis=1)) + rounding * np.abs(total)
        offset = np.broadcast_to(given.get("q_offset", len(own) * ratio - len(rows)), count)[b]
        sees = (np.arange(len(own)) + 1) * ratio <= i[:, None] + offset + 1
        for whole, part in ((values, total), (slack, room), (eligible, True)):
            whole[at, : len(own)] = np.where(sees | (not given.get("causal", True)), part, 0)
    return Scores(values, slack, eligible, sample=sample)


def lightning_indexer(**given: Any) -> dict[str, np.ndarray]:
    """A row that is not in the `sample` is all -1."""
    found, count = scores(**given), given["top_k"]
    is_hidden = ~np.asarray(found.eligible)
    best = np.lexsort((-found.values, ~np.isnan(found.values), is_hidden))[:, :count]
    rows = np.delete(given["weights"].shape, given.get("layout", "BSND").index("N"))
    indices = np.full((math.prod(rows), count), PADDING, np.int32)
    at = slice(None) if found.sample is None else found.sample
    indices[at, : best.shape[1]] = np.where(np.take_along_axis(is_hidden, best, 1), PADDING, best)
    marks = {} if found.sample is None else {"sample": found.sample}
    return {"indices": indices.reshape(*rows, count), **marks}
