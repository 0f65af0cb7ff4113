"""Is our whole call ahead of tokamax's tuned kernel on v5p, v6e and v7x, on the same model?"""

import dataclasses
import functools
import json
import statistics
import tempfile
from pathlib import Path

import pallas_fa
from experiments import probing, tables
from experiments.tables import Row
from experiments.tpu import published
from experiments.tpu.published import Measurement
from lab import output
from lab.cycles.programs import Function

NAME = "tpu_attention_speed"
COLUMNS = {
    "chip": "chip",
    **published.SHAPE_COLUMNS,
    "ours": "ours, estimated µs",
    "bound": "ours is bound by",
    "hlo_ops": "our HLO ops",
    "tokamax": "tokamax, estimated µs",
    "published": "tokamax, published µs",
    "speedup": "tokamax ÷ ours, both estimated",
}
METHOD = f"""\
Whole forward calls in bfloat16 and `BSND`, with any copies, **estimated** by \
[`oplab cycles`](../docs/tpu/cycles.md). Nothing of ours ran on a TPU. \
tokamax has its tuned tiles, \
and its estimates are those of [tpu_accuracy.md](tpu_accuracy.md). Its **published** times were \
measured on real chips by {published.CREDIT}.

Ours is estimated for moderate scores. Rows whose unnormalised probs pass 2³² take a slower step."""


def ours(case: Measurement) -> Function:
    causal = bool(case.shape.causal)
    return functools.partial(pallas_fa.flash_attention, causal=causal, backend="tpu")


def compare(case: Measurement, estimates: list[Row], folder: Path) -> Row:
    about = {"chip": case.chip, **dataclasses.asdict(case.shape)}
    theirs = next((x["microseconds"] for x in estimates if about.items() <= x.items()), None)
    row = published.compiled(ours(case), case, folder).row(case.name)
    assert row.microseconds and all(loop.length_known for loop in row.loops), row.notes
    return about | {
        "ours": round(row.microseconds),
        "bound": row.bound,
        "hlo_ops": row.hlo_ops,
        "tokamax": theirs,
        "published": case.microseconds,
        "speedup": theirs and round(theirs / row.microseconds, 2),
    }


def main(argv: list[str]) -> None:
    cases = {case.name: case for case in published.measurements()}
    parser = tables.parser(NAME)
    parser.add_argument("--dumps", type=Path, help="keep the listings here, and reuse any it has")
    parser.add_argument("--only", nargs="+", choices=cases, metavar="CHIP-B-S-NQ-NKV-D-DV-CAUSAL")
    arguments = parser.parse_args(argv)
    tables.require(NAME)
    chosen = [case for name, case in cases.items() if name in (arguments.only or cases)]
    estimates = json.loads(published.FILE.with_name("tpu_accuracy.json").read_text())["rows"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.dumps or Path(scratch)
        rows = [compare(case, estimates, folder) for case in output.track("compiling", chosen)]
    notes = [f"Made with `--only`, for {len(rows)} of the {len(cases)} published rows."]
    notes = notes if len(rows) < len(cases) else []
    for chip in dict.fromkeys(row["chip"] for row in rows if row["speedup"]):
        found = [row["speedup"] for row in rows if row["chip"] == chip and row["speedup"]]
        mean = statistics.geometric_mean(found)
        notes.append(
            f"{chip}: {len(found)} rows, geometric mean {mean:.2f}, lowest {min(found):.2f}."
        )
    title = "Attention on TPUs beside tokamax, in estimated time"
    probing.write(NAME, title, rows, COLUMNS, method=METHOD, notes=notes, chips="v5p, v6e, v7x")
