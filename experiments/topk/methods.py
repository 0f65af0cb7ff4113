"""What do `top_k`'s methods cost on a TPU v4, beside the best published results?"""

import functools

import pallas_fa
from experiments import probing
from experiments.tables import Row
from experiments.topk import published
from lab import cycles, output
from pallas_fa.topk.api import METHODS
from pallas_fa.topk.tpu import plans


def probe(rows: int, width: int, k: int, stable_xla: int | None) -> Row:
    cells: Row = {"rows": rows, "width": width, "k": k, "correct": True}
    for method in METHODS:
        call = functools.partial(pallas_fa.top_k, k=k, method=method, backend="tpu")
        row = cycles.estimate(call, f"f32[{rows},{width}]")
        cells[method] = row.cycles or row.reason
        interpreted = functools.partial(call, interpret=True)
        cells["correct"] &= row.ok and probing.sorts_permutations(interpreted, rows, width, k)
    return cells | {
        "auto takes": plans.choose("auto", rows, width, k).name,
        "published, best": published.BEST.get((rows, width, k)),
        "published, stable XLA": stable_xla,
    }


def main() -> int:
    cases = published.measurements()
    shapes = dict.fromkeys((case.rows, case.width, case.k) for case in cases)
    shapes |= {(c.rows, c.width, c.k): c.cycles for c in cases if c.variant == "xla_stable"}
    rows = [probe(*shape, shapes[shape]) for shape in output.track("probing", list(shapes))]
    probing.write(
        "topk_methods",
        "Exact top-k on a TPU, by method",
        rows,
        method="Cycles of `pallas_fa.top_k` on float32 are **estimated** for TPU v4 by `oplab "
        f"cycles`. The **published** ones were measured on a real TPU v4 by {published.CREDIT}. "
        "Each method also ran in the TPU interpreter on four inputs, against a stable argsort.",
        notes=[
            "At [8,128], k = 8, that author's best that is bit-exact with XLA takes 717 cycles."
        ],
    )
    return int(not all(row["correct"] for row in rows))
