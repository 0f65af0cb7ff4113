"""How far are our estimates from the top-k cycles that were measured on a real TPU v4?"""

import functools

from experiments import probing
from experiments.tables import Row
from experiments.topk import published
from experiments.topk.candidates import CANDIDATES
from lab import cycles, output

COLUMNS = {
    "variant": "candidate",
    "rows": "rows",
    "width": "width",
    "k": "k",
    "correct": "correct",
    "cycles": "estimated cycles",
    "published_cycles": "published cycles",
    "error_percent": "error, %",
    **probing.COUNTS,
    "published_bundles": "published bundles",
    "published_xlu_ops": "published XLU ops",
    "reason": "failure",
}


def estimate(case: published.Measurement) -> cycles.Row:
    function, in_kernel = CANDIDATES[case.variant]
    shape = f"f32[{case.rows},{case.width}]"
    return cycles.estimate(functools.partial(function, k=case.k), shape, vmem=in_kernel)


def probe(case: published.Measurement) -> Row:
    function, in_kernel = CANDIDATES[case.variant]
    function = functools.partial(function, k=case.k)
    runnable = cycles.in_vmem(function, interpret=True) if in_kernel else function
    row = estimate(case)
    error = 100 * (row.cycles / case.cycles - 1) if row.cycles and case.cycles else None
    return {
        **{key: getattr(case, key) for key in ("variant", "rows", "width", "k")},
        "correct": probing.sorts_permutations(runnable, case.rows, case.width, case.k),
        **probing.counts(row),
        **{f"published_{key}": getattr(case, key) for key in ("cycles", "bundles", "xlu_ops")},
        "error_percent": None if error is None else round(error, 1),
    }


def main() -> int:
    rows = list(map(probe, output.track("probing", published.measurements())))

    def accuracy(prefix: str) -> published.Accuracy:
        own = [row for row in rows if row["variant"].startswith(prefix)]
        pairs = [(row["published_cycles"], row["cycles"]) for row in own]
        return published.accuracy([pair for pair in pairs if all(pair)])

    probing.write(
        "topk_probe",
        "The top-k probe: estimated against measured TPU v4 cycles",
        rows,
        COLUMNS,
        method="Our cycles are **estimated** by `oplab cycles`, and our counts are the compiler's. "
        f"The **published** ones were measured on a real TPU v4 by {published.CREDIT}: "
        f"[{published.FILE.name}]({published.FILE.name}). Each candidate also ran on the CPU (a "
        "kernel in the TPU interpreter) on four inputs, against a stable argsort.",
        notes=[
            f"Pallas: {accuracy('pallas')}.",
            f"XLA: {accuracy('xla')}. Where XLA runs several ops, it passes arrays between them "
            "through CMEM, and both sides count those DMAs.",
            "The three Pallas candidates that we wrote follow the author's description, not the "
            "author's code, and the compilers' versions differ. Our `lifted` was rewritten once "
            "after its estimate was seen; its first form was off by at most 3.6%. Published "
            "bundles include the timing wrapper. Our DMAs include the copies in and out, which "
            "neither side times.",
        ],
    )
    return int(not all(row["correct"] and row["cycles"] for row in rows))
