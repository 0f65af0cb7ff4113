"""What the agreement experiments share: run cases on the GPU's backends, and tabulate them."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from experiments import tables
from lab import backends, cases, devices, output, sweep
from lab.compare import display
from lab.compare.rows import Row, compare_case
from npu_runner.store import Store, StoreError

SUBJECT = "pallas-gpu"
TIMEOUT_S = 60.0
METHOD = (
    "Measured. Every backend ran in its own process on the same stored bytes, and is judged "
    "against the float64 reference: `error/allowed` is the worst row's error over what honest "
    "rounding allows, and above 1 fails (see [the rules](../docs/check/verdicts.md)). "
    "`max vs peers` is "
    "the largest difference from another backend's output. Times are the median and interquartile "
    f"range of up to {sweep.Settings.repeats} calls after warm-up; `device` is summed kernel time "
    "from CUPTI or torch.profiler. Backends took turns to be timed while others compiled."
)
_KEPT = (
    *("case", "backend", "verdict", "reason", "sampled", "ratios", "ascend_rule", "failing"),
    *("elements", "max_abs_error", "mean_abs_error", "pairwise", "op_called", "notes"),
)


def parser(name: str, default_backends: str) -> argparse.ArgumentParser:
    made = tables.parser(name)
    made.add_argument("--backends", default=default_backends, help="default: %(default)s")
    made.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_S,
        help="seconds for one backend on one case, after which it is a failed row "
        "(default: %(default)s)",
    )
    return made


def compare(
    recipes: Sequence[cases.Recipe], listed: str, timeout_s: float = TIMEOUT_S
) -> list[Row]:
    """The rows of every case, in order. The largest start first, so that all cores stay busy."""
    named, cores = backends.split([listed]) or [], devices.cpu_count()
    by_size = sorted(recipes, key=lambda recipe: -recipe.nbytes)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        store = Store(folder)
        names = list(pool.map(lambda recipe: _written(recipe, store), by_size))
        settings = sweep.Settings(jobs=cores, timeout_s=timeout_s)
        sweep.run(store, names, [*named, backends.REFERENCE], settings)
        stored = [backends.stored_name(backend) for backend in named]
        found = pool.map(lambda name: compare_case(store, name, stored), names)
        by_name = dict(zip(names, found, strict=True))
    return [row for recipe in recipes for row in by_name[recipe.name]]


def publish(
    name: str, title: str, rows: Sequence[Row], about: str, flags: Sequence[str] = ()
) -> int:
    """Writes the table if our kernels ran; prints it anyway. 1 if a run was wrong or failed."""
    shown = [display.shown(row) for row in rows]
    columns = {k: x for k, x in display.used_columns(shown).items() if k != "compile_s"}
    ours = [row for row in rows if row["backend"] == SUBJECT and row["verdict"] != "unavailable"]
    remarks = remarks_on(rows)
    if ours:
        tallies = []
        for backend in dict.fromkeys(row["backend"] for row in rows if row["backend"]):
            mine = [row for row in rows if row["backend"] == backend]
            counts = Counter(row["verdict"] for row in mine).most_common()
            called = sorted({row["op_called"] for row in mine} - {""})
            tallies.append(
                f"{backend}: {', '.join(f'{n} {word}' for word, n in counts)}. "
                f"It called {'; '.join(called) or 'nothing'}."
            )
        tables.write(
            name,
            title,
            [{key: row[key] for key in (*columns, *_KEPT)} for row in shown],
            columns,
            device=next((row["device"] for row in ours if row["device"]), "unknown"),
            method="\n\n".join([about, *tables.bullets(tallies), METHOD]),
            versions={k: x for row in rows for k, x in (row["versions"] or {}).items()},
            flags=flags,
            notes=tables.bullets(remarks),
        )
    else:
        output.print_rows(shown, columns)
        output.note(f"{name}: the table is kept, since {SUBJECT} did not run")
    for remark in remarks:
        output.note(remark)
    return int(any(row["verdict"] not in ("pass", "unsupported") for row in rows))


def remarks_on(rows: Sequence[Row]) -> list[str]:
    texts = ((row, text) for row in rows for text in (row["reason"], *row["notes"]) if text)
    return [f"{row['case']}, {row['backend']}: {text}" for row, text in texts]


def _written(recipe: cases.Recipe, store: Store) -> str:
    """A case that cannot be stored becomes a row that says so, and the others go on."""
    try:
        recipe.write(store)
    except (StoreError, ValueError, MemoryError) as error:
        output.note(f"{recipe.name}: {error}")
    return recipe.name
