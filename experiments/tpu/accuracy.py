"""How far are the estimates from whole calls timed on v5p, v6e and v7x? It also fits each chip."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import lsq_linear

from experiments import probing, tables
from experiments.tables import Row
from experiments.tpu import published
from experiments.tpu.published import Measurement
from lab import output
from lab.cycles import chips
from lab.cycles.chips import Chip

NAME, TITLE = "tpu_accuracy", "Estimated against measured attention times on v5p, v6e and v7x"
FITTED = ("hbm_efficiency", "dma_nanoseconds", "slowdown")
_SLOW = "those whose tiles exceed 2048 × 2048, which take minutes each to compile"
_STEP = 0.05  # in the logarithm of a constant, for its derivative
COLUMNS = {
    "chip": "chip",
    **published.SHAPE_COLUMNS,
    "published": "published µs",
    "microseconds": "estimated µs",
    "error_percent": "error, %",
    "held_out_percent": "cross-validated error, %",
    "unfitted_percent": "error with nothing fitted, %",
    "bound": "bound by",
}
METHOD = f"""\
The **published** times were measured on real chips by {published.CREDIT}, for their tuned kernel: \
[{published.FILE.name}]({published.FILE.name}). Each is a whole bfloat16 call in `BSND`, with its \
copies. We compile the same kernel offline, at the same tiles, and **estimate** it with \
[`oplab cycles`](../docs/tpu/cycles.md).

- "Error" uses the constants in `lab/cycles/chips.py`, three of which are fitted to these rows.
- "Cross-validated" fits those three again without any row of that shape, causal or not.
- "Nothing fitted" takes the peak bandwidth, v4's DMA latency and the compiler's own schedule."""


def scaled(chip: Chip, logarithms: np.ndarray) -> Chip:
    factors = zip(FITTED, np.exp(logarithms), strict=True)
    return dataclasses.replace(chip, **{key: getattr(chip, key) * x for key, x in factors})


def check_chip(chip: Chip, cases: list[Measurement], folder: Path) -> tuple[list[Row], str]:
    """The fit is one Gauss-Newton step on the logarithms, from the chip's present constants."""
    dumps = [published.compiled(case.tokamax, case, folder) for case in cases]

    def error(index: int, chip: Chip) -> float:
        return dumps[index].simulate(chip=chip).microseconds / cases[index].microseconds - 1

    def residuals(chip: Chip) -> np.ndarray:
        return np.log1p([error(index, chip) for index in range(len(cases))])

    present = residuals(chip)
    nudged = [residuals(scaled(chip, step)) for step in _STEP * np.eye(len(FITTED))]
    jacobian = (np.stack(nudged, axis=1) - present[:, None]) / _STEP

    def fit(kept: list[bool]) -> Chip:
        most = [-np.log(chip.hbm_efficiency), np.inf, np.inf]  # no more than the peak bandwidth
        return scaled(chip, lsq_linear(jacobian[kept], -present[kept], (-np.inf, most)).x)

    defaults = {x.name: x.default for x in dataclasses.fields(Chip) if x.name in FITTED}
    unfitted = dataclasses.replace(chip, **defaults)  # type: ignore[arg-type]
    shapes = [dataclasses.replace(case.shape, causal=0) for case in cases]
    rows: list[Row] = []
    for index, case in enumerate(cases):
        row = dumps[index].row(case.name)
        held_out = fit([shape != shapes[index] for shape in shapes])
        rows.append(
            {"chip": chip.name, **dataclasses.asdict(case.shape), "published": case.microseconds}
            | {"microseconds": round(row.microseconds or 0), "bound": row.bound}
            | {"error_percent": round(100 * np.expm1(present[index]), 1)}
            | {"held_out_percent": round(100 * error(index, held_out), 1)}
            | {"unfitted_percent": round(100 * error(index, unfitted), 1)}
        )
    sizes, best = [abs(row["held_out_percent"]) for row in rows], fit([True] * len(cases))
    constants = ", ".join(f"`{key}` {getattr(best, key):.3g}" for key in FITTED)
    return rows, (
        f"{chip.name}: {len(rows)} rows, cross-validated error median {np.median(sizes):.1f}%, "
        f"worst {max(sizes):.1f}%. The best fit to all rows is {constants}."
    )


def main(argv: list[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument("--dumps", type=Path, help="keep the listings here, and reuse any it has")
    parser.add_argument("--skip-slow", action="store_true", help=f"leave out {_SLOW}")
    arguments = parser.parse_args(argv)
    tables.require(NAME)
    cases, rows, notes = published.measurements(), [], []
    if arguments.skip_slow:
        quick = [x for x in cases if x.config["block_q"] * x.config["block_kv"] <= 2048 * 2048]
        count = f"{len(cases) - len(quick)} of the {len(cases)} published rows"
        notes.append(f"Made with `--skip-slow`, which leaves out {count}: {_SLOW}.")
        cases = quick
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(case.chip for case in cases):
            output.note(name)
            own = [case for case in cases if case.chip == name]
            found, summary = check_chip(chips.TABLE[name], own, arguments.dumps or Path(scratch))
            rows += found
            notes.append(summary)
    probing.write(NAME, TITLE, rows, COLUMNS, method=METHOD, notes=notes, chips="v5p, v6e, v7x")
    return 0
