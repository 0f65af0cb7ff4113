"""Which top-k plan is the cheapest on a TPU, by shape? `method="auto"` reads the answer.

It writes results/topk_plans.md and pallas_fa/topk/tpu/estimates.json.
"""

import functools
import itertools
import json
from pathlib import Path

from experiments import probing, tables
from lab import cycles, output
from pallas_fa.topk.tpu import forward, plans

GRID = {"rows": [8, 32, 128], "width": [16, 64, 128, 256, 512, 1024], "k": [1, 8, 32, 128]}
# Beyond these a plan has long lost, and takes minutes to compile.
RANK_MOST_WIDTH = 512
TRANSPOSED_MOST_WORK = 32 * 1024  # width times k


def plan_cycles(name: str, rows: int, width: int, k: int, *, chip: str = "v4") -> int | None:
    k = min(k, width)
    if name == "rank" and width > RANK_MOST_WIDTH:
        return None
    if name == plans.TRANSPOSED and width * k > TRANSPOSED_MOST_WORK:
        return None
    block = min(plans.make(name, rows, width, k).rows, rows)
    return _block_cycles(name, block, width, k, chip) * (rows // block)


@functools.cache
def _block_cycles(name: str, rows: int, width: int, k: int, chip: str) -> int:
    plan = plans.Plan(name, rows)
    row = cycles.estimate(
        lambda x: forward(x, k, "auto", False, plan), f"f32[{rows},{width}]", chip=chip
    )
    if row.cycles is None:
        raise SystemExit(f"{name} at [{rows},{width}], k = {k} has no estimate: {row.reason}")
    return row.cycles


def main() -> None:
    rows = []
    for point in output.track("compiling", list(itertools.product(*GRID.values()))):
        each = {name: plan_cycles(name, *point) for name in plans.NAMES}
        best = min((count, name) for name, count in each.items() if count)[1]
        if point[2] <= point[1]:
            rows.append(dict(zip(GRID, point, strict=True)) | each | {"auto": best})
    table = {
        name: [
            [[plan_cycles(name, count, width, k) for k in GRID["k"]] for width in GRID["width"]]
            for count in GRID["rows"]
        ]
        for name in plans.NAMES
    }
    path = Path(plans.__file__).with_name(plans.ESTIMATES)
    if tables.results_folder() == tables.RESULTS:  # a check changes nothing
        path.write_text(json.dumps(GRID | {"cycles": table}).replace('], "', '],\n "') + "\n")
    probing.write(
        "topk_plans",
        "Which top-k plan to take on a TPU",
        rows,
        method="Cycles on float32 are **estimated** for TPU v4 by `oplab cycles`: those of one "
        "block, times the number of blocks. A plan with an empty cell is not considered there.",
    )
