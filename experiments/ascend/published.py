"""How do our times on a Hopper GPU stand beside those published for the 910B2 and the 950PR?"""

from experiments.ascend import published_times
from experiments.attention import contest
from experiments.attention.workloads import uniform

NAME, TITLE = "ascend_published", "Our attention on a Hopper GPU, beside published Ascend times"
COLUMNS = {
    "case": "case",
    "shape": "shape",
    "ours_us": "ours µs (measured)",
    "cuDNN_us": "cuDNN µs (measured)",
    **published_times.COLUMNS,
}
CAUTION = (
    "The columns come from different chips, harnesses and timers, and the published runs' cache "
    "state is unknown. Read the table as a rough scale, not as a ranking of kernels."
)


def main() -> int:
    workloads = [
        uniform(
            row.name, (*row.sizes, published_times.HEAD_DIM), dtype=row.dtype, causal=row.causal
        )
        for row in published_times.TIMES
    ]
    measured, limits = contest.run(workloads, ["cuDNN"])
    rows = [
        row | {key: getattr(known, key) for key in ("shape", *published_times.COLUMNS)}
        for row, known in zip(measured, published_times.TIMES, strict=True)
    ]
    method = f"No Ascend card ran for this table. The GPU's columns: {contest.METHOD}"
    notes = [published_times.SOURCES, CAUTION]
    return contest.finish(NAME, TITLE, rows, COLUMNS, limits, method=method, notes=notes)
