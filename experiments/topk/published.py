"""The published TPU v4 measurements of top-k, and how far our estimates are from them."""

import csv
import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FILE = Path(__file__).parents[2] / "results" / "tpu_v4_topk_published.csv"
CREDIT = "ayaka14732 (pallas-tpu-tutorial, chapter01/15_top_k)"
# That author's best later results, by (rows, width, k).
BEST = {(8, 128, 8): 568, (8, 1024, 8): 943, (128, 128, 8): 937}
CLEARLY_APART = 1.15


@dataclasses.dataclass(frozen=True)
class Measurement:
    variant: str
    rows: int
    width: int
    k: int
    cycles: int | None  # None where the author has no figure
    bundles: int | None
    xlu_ops: int | None


@dataclasses.dataclass(frozen=True)
class Accuracy:
    rows: int
    median: float  # of the errors' sizes, as a share of the measurement
    worst: float
    pairs: int  # of measurements that are clearly apart
    misordered: int

    def __str__(self) -> str:
        return (
            f"{self.rows} rows, median error {self.median:.1%}, worst {self.worst:.1%}; "
            f"{self.misordered} of the {self.pairs} pairs that were measured more than "
            f"{CLEARLY_APART - 1:.0%} apart are in the wrong order"
        )


def measurements() -> list[Measurement]:
    lines = [line for line in FILE.read_text().splitlines() if not line.startswith("#")]

    def value(text: str) -> Any:
        return int(text) if text.isdigit() else text or None

    return [Measurement(*map(value, row)) for row in list(csv.reader(lines))[1:]]


def accuracy(cycles: Sequence[tuple[int, int]]) -> Accuracy:
    """Of (measured, estimated) pairs."""
    errors = [abs(estimated / measured - 1) for measured, estimated in cycles]
    in_order = [
        fast[1] < slow[1]
        for fast, slow in itertools.combinations(sorted(cycles), 2)
        if slow[0] > CLEARLY_APART * fast[0]
    ]
    median = statistics.median(errors)
    return Accuracy(len(errors), median, max(errors), len(in_order), in_order.count(False))
