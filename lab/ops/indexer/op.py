"""The indexer, as an op of the lab."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from lab import faults, room
from lab.ops import shrinkers
from lab.ops.indexer import reference
from lab.ops.indexer.faults import listed
from lab.ops.op import Op, Shapes, without_head_axis
from lab.ops.values import Normal, Random, Uniform
from lab.verdicts.findings import Cause, Explanation, Tensors
from lab.verdicts.judges import Call, Selection
from npu_runner.core.signature import Arguments
from npu_runner.ops.indexer import INDEXER, counts, layouts, sequences, with_tail_cleared

PAGE = 16  # of the samples
# Scores of single heads: above the first number a case is sampled, down to about the second.
MOST_SCORES, SAMPLED_SCORES, LEAST_SAMPLED_ROWS = 2**29, 2**27, 4
LEAST_HEADS = 16  # ranking a score takes as long as computing it for this many
COPIES = 12  # of the scores in float64, at most, while a choice is judged
MOST_FOR_PAIRS = 2**18  # scores
_TAIL = Cause("tail-unwritten", "the places past the visible keys are not -1", "write -1 there")
_UNUSED_EARLY = Cause("unused-not-last", "-1s stand before chosen keys", "put them last")


@dataclasses.dataclass(frozen=True)
class Indexer(Op):
    aliases: ClassVar[Mapping[str, str]] = {
        "query": "q",
        "key": "k",
        "topk_indices": "indices",
        "sparse_indices": "indices",
    }
    switches: ClassVar[Mapping[str, str]] = {"fp8": "q and k in FP8."}
    untraced = (*(x for x in INDEXER.tensors if INDEXER.row(x).kind == "int32"),)

    def shapes(self, stored: Arguments) -> Shapes:
        shapes = super().shapes(stored)
        size = stored["q"].nbytes + stored["k"].nbytes
        room.require_memory(self.name, size, stored["k"].size + 2 * math.prod(shapes["indices"]))
        return shapes

    def expect(self, arguments: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
        scores, own = _scores(arguments), [x.queries for x in sequences(arguments)]
        work = scores * max(INDEXER.sizes(arguments)["N"], LEAST_HEADS)
        if sample_rows is None and work > MOST_SCORES:
            sample_rows = max(max(map(len, own)) * SAMPLED_SCORES // work, LEAST_SAMPLED_ROWS)
        if sample_rows and sample_rows < max(map(len, own)):
            spread = [
                x[np.linspace(len(x) - 1, 0, min(len(x), sample_rows)).astype(int)] for x in own
            ]
            return super().expect({**arguments, "sample": np.unique(np.concatenate(spread))}, None)
        room.require_memory(self.name, 0, COPIES * scores)
        return super().expect(arguments, None)

    def _tries_pairs(self, call: Call) -> bool:
        return _scores(call.arguments) <= MOST_FOR_PAIRS

    def _search(self, outputs: Tensors, ratios: Tensors, call: Call, found: Explanation) -> None:
        given, got = {**call.arguments, "sample": call.expected.get("sample")}, outputs["indices"]

        def errors(faulty: Arguments, got: np.ndarray = got) -> dict[str, float]:
            expected = call.expected if faulty is given else self.reference(**faulty)
            supposed = Call(self.signature, faulty, expected, call.order)
            return self.judge.verdict({"indices": got}, supposed).ratios

        faults.explain(listed(given), given, errors, found, self._tries_pairs(call))
        moved = np.take_along_axis(got, np.argsort(got < 0, kind="stable"), -1)
        for cause, mended in ((_TAIL, with_tail_cleared(got, given)), (_UNUSED_EARLY, moved)):
            if not found.causes and not errors(given, mended)["indices"]:
                found.causes = [cause]

    from_files = staticmethod(without_head_axis)

    def shrinkers(self) -> Sequence[shrinkers.Shrinker]:
        axes = ("B", "N", "Sq", "Tq", "Skv", "Tkv", "top_k", "D", "P")
        first, *others = (functools.partial(_shorter, axis) for axis in axes)
        return [first, functools.partial(shrinkers.fewer_options, INDEXER), *others]

    def work(self, arguments: Arguments, grad: bool) -> tuple[float | None, float]:
        sizes, traffic = INDEXER.sizes(arguments), super().work(arguments, grad)[1]
        return 2.0 * counts(arguments).sum() * sizes["N"] * sizes["D"], traffic


def _scores(given: Arguments) -> int:
    """The most that the reference holds."""
    sizes = INDEXER.sizes(given)
    keys = sizes.get("Skv", sizes.get("page", 0) * sizes.get("pages", 0))
    if "Tkv" in sizes:
        keys = np.diff(given["cu_seqlens_kv"]).max(initial=0)
    return math.prod(INDEXER.shape("indices", sizes)[:-1]) * int(keys)


def _shorter(axis: str, stored: Arguments) -> Iterator[Arguments]:
    """With the lengths cut to what is left."""
    for less in map(dict, shrinkers.shorter(INDEXER.of(stored), axis, stored)):
        sizes = INDEXER.sizes(less)
        for side in ("q", "kv"):
            most = sizes.get(f"S{side}")
            if (name := f"cu_seqlens_{side}") in less:
                less[name] = np.minimum(less[name] - less[name][0], sizes[f"T{side}"])
                most = np.diff(less[name])
            if (name := f"seqused_{side}") in less and most is not None:
                less[name] = np.minimum(less[name], most)
        yield less


def _values(name: str, given: Arguments, _: object) -> Any:
    shape, fp8 = INDEXER.shape(name, dict(given)), np.dtype(ml_dtypes.float8_e4m3fn)
    return Random(shape, fp8, Normal()) if given["fp8"] else Normal()


def _cu_seqlens(side: int, given: Arguments, _: object) -> np.ndarray | None:
    """Each sequence but the first is a quarter shorter than the mean."""
    mean, count = given[("Sq", "Skv")[side]], given["B"]
    edges = np.append(0, count * mean - np.arange(count)[::-1] * (mean - mean // 4))
    return edges if layouts(given)[side] == "TND" else None


def _seqused_kv(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    edges = given["cu_seqlens_kv"]
    held = np.full(given["B"], given["Skv"]) if edges is None else np.diff(edges)
    return held - rng.integers(held // 4 + 1)


def _block_table(given: Arguments, rng: np.random.Generator) -> np.ndarray | None:
    is_paged = layouts(given)[1].startswith("PA")
    return rng.permutation(given["P"]).reshape(given["B"], -1) if is_paged else None


_DEFAULT = {"B": 2, "Sq": 32, "Skv": 200, "N": 8, "D": 128, "top_k": 32, "fp8": False} | {
    "Tq": lambda given, _: given["B"] * given["Sq"],
    "Tkv": lambda given, _: given["B"] * given["Skv"],
    **{"page": PAGE, "P": lambda given, _: given["B"] * math.ceil(given["Skv"] / PAGE)},
    **{name: functools.partial(_values, name) for name in "qk"},
    **{f"cu_seqlens_{x}": functools.partial(_cu_seqlens, n) for n, x in enumerate(("q", "kv"))},
    **{"seqused_kv": _seqused_kv, "block_table": _block_table},
}
_SMALL = _DEFAULT | {"Sq": 12, "Skv": 40, "top_k": 8}
SAMPLES: dict[str, Arguments] = {
    "default": _DEFAULT,
    "paged-fp8": _SMALL
    | {"layout": "TND", "layout_kv": "PA_BBND", "fp8": True, "k_scale": Uniform(0.5, 2)},
    "compressed": _SMALL | {"layout": "TND", "Sq": 24, "Skv": 10, "top_k": 6, "ratio": 4, "D": 16},
}
JUDGE = Selection(reference.scores, as_set=True)
OP = Indexer(INDEXER, reference.lightning_indexer, SAMPLES, judge=JUDGE, faults=listed)
