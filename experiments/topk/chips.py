"""Which top-k method suits each TPU, and how long do `top_k` and the router take there?

It writes results/topk_chips.md and pallas_fa/topk/tpu/factors.json, which `method="auto"` reads.
"""

import functools
import json
from pathlib import Path

import pallas_fa
from experiments import probing, tables
from experiments.tables import Row
from experiments.topk.plans import plan_cycles
from lab import cycles, output
from pallas_fa.router import tpu as router
from pallas_fa.router.problem import Spec
from pallas_fa.topk.tpu import plans

K = 8
GRID = {"rows": [8, 128], "width": [64, 256]}
CALLS = [("top_k", 8, 128), ("top_k", 8, 1024), ("top_k", 128, 128)]
CALLS += [("route", 8, 256), ("route", 4096, 256)]
COLUMNS = {key: key for key in ("op", "rows", "width", "chip", "method")}
COLUMNS |= {"microseconds": "estimated µs", "cycles": "estimated cycles", "bound": "bound by"}


def factor(chip: str, name: str, rows: int, width: int) -> float:
    """A plan's cycles on this chip over those on v4."""
    own = plan_cycles(name, rows, width, K, chip=chip)
    assert own
    return round(own / plans.estimated_cycles(name, rows, width, K, "v4"), 3)


def probe(op: str, rows: int, width: int, chip: str) -> Row:
    call = functools.partial(getattr(pallas_fa, op), k=K, backend="tpu")
    shapes = [f"f32[{rows},{width}]", *[f"f32[{width}]"] * (op == "route")]
    row = cycles.estimate(call, *shapes, chip=chip)
    plan = plans.choose("auto", rows, width, K, chip=chip)
    if op == "route":
        plan = router.choose_plan(Spec(width, K), rows, chip)
    about = {"op": op, "rows": rows, "width": width, "chip": chip, "method": plan.name}
    return about | {"microseconds": row.microseconds, "cycles": row.cycles, "bound": row.bound}


def main() -> int:
    factors = {
        chip: {
            name: [[factor(chip, name, rows, x) for x in GRID["width"]] for rows in GRID["rows"]]
            for name in plans.NAMES
        }
        for chip in output.track("compiling", cycles.CHIPS[1:])
    }
    text = json.dumps(GRID | {"factors": factors}).replace('}, "', '},\n "')
    if tables.results_folder() == tables.RESULTS:  # a check changes nothing
        Path(plans.__file__).with_name(plans.FACTORS).write_text(text + "\n")
    calls = [(*call, chip) for call in CALLS for chip in cycles.CHIPS]
    rows = [probe(*call) for call in output.track("estimating", calls)]
    probing.write(
        "topk_chips",
        "top_k and the router on each TPU",
        rows,
        COLUMNS,
        method=f"Whole calls on float32 at k = {K}, from HBM to HBM, **estimated** by "
        "[`oplab cycles`](../docs/tpu/cycles.md). v5e's are unchecked. "
        "Cycles are the first core's, with no waits for HBM. "
        "The method is the one that the call picks on that chip.",
        chips=", ".join(cycles.CHIPS),
    )
    return int(not all(row["microseconds"] for row in rows))
