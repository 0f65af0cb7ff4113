"""Runs cases on the card, or takes the runs that a store brought back from one."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from experiments import agreement, tables
from lab import cases, devices, sweep
from lab.compare import display
from lab.compare.rows import Row, compare_case
from npu_runner.store import Store, StoreError

BACKEND = "ascend"


def main(
    argv: list[str],
    name: str,
    title: str,
    method: str,
    recipes: Callable[[], Sequence[cases.Recipe]],
    columns: dict[str, str],
    cells: Callable[[Row], Row] = lambda row: {},
) -> int:
    parser = tables.parser(name)
    parser.add_argument(
        "--store",
        type=Path,
        help="keep the cases here, to run them elsewhere; runs that it already holds are used",
    )
    kept, reason = parser.parse_args(argv).store, devices.absent(BACKEND)
    rows: list[Row] = []
    if kept or not reason:
        with tempfile.TemporaryDirectory() as folder:
            try:
                store = Store(kept or folder)
                names = [recipe.write(store).name for recipe in recipes()]
            except (StoreError, ValueError) as error:
                parser.error(str(error))
            if not reason:
                sweep.run(store, names, [BACKEND])
            rows = [row for case in names for row in compare_case(store, case, [BACKEND])]
    ran = [row for row in rows if row["device"]]
    if not ran:
        tables.not_run(name, reason or rows[0]["reason"])
    shown = [display.shown(row) | cells(row) for row in rows]
    tables.write(
        name,
        title,
        [{key: row[key] for key in columns} for row in shown],
        columns,
        device=ran[0]["device"],
        versions=ran[0]["versions"],
        method=method,
        notes=tables.bullets(agreement.remarks_on(rows)),
    )
    return int(any(row["verdict"] not in ("pass", "unsupported") for row in rows))
