"""oplab compare"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output
from lab.commands import options
from lab.compare import baseline as regressions
from lab.compare import files
from lab.compare.display import Display
from lab.compare.judging import Policy
from lab.compare.layers import Layers
from lab.compare.rows import Row, compare_case, skipped_calls


def command(
    store_path: options.StoreArgument,
    named: Annotated[
        list[str] | None,
        typer.Option("--backends", metavar="A,B", help="Only these, and each must have run."),
    ] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Diff every pair of backends.")] = False,
    verbose: options.Verbose = False,
    strict: options.Strict = False,
    unordered: options.Unordered = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    junit_path: Annotated[
        Path | None, typer.Option("--junit", metavar="FILE", help="Also write JUnit XML.")
    ] = None,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Also write the rows as CSV.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="STORE", help="Fail what is slower or less accurate than there."),
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Judge the stored runs against the float64 reference, and show their times."""
    store, names = cases.locate(store_path)
    earlier = None if baseline is None else cases.locate(baseline)[0]
    listed = backends.split(named)
    chosen = listed and [backends.stored_name(name) for name in listed]
    policy = Policy.of(store, listed, unordered, strict).within(rtol, atol, store, names)
    layers = Layers.of(store) if store.root == store_path else Layers()
    display, matched = Display(as_json, pairs, verbose, layers=layers), False
    absent = contextlib.nullcontext(lambda row: None)
    with (
        files.junit(junit_path) if junit_path else absent as add_test,
        files.spreadsheet(csv_path) if csv_path else absent as add_row,
    ):

        def written(rows: list[Row]) -> list[Row]:
            for row in rows:
                add_test(row)
                add_row(row)
            return rows

        def compared() -> Iterator[list[Row]]:
            nonlocal matched
            for name in output.track("comparing", names):
                rows = compare_case(store, name, chosen, policy)
                if earlier:
                    regressions.check(store, earlier, rows, unordered)
                    matched |= any(row["baseline"] for row in rows)
                yield rows
            if store.root == store_path:
                yield skipped_calls(store, strict)

        display.show(map(written, compared()))
        whole = None if display.verdicts["pass"] or display.failed else "nothing to compare"
        if earlier and not matched:
            whole = f"no run of {store.root} also passed in the baseline {baseline}"
            output.note(f"oplab: {whole}")
        if whole:
            add_test({"case": "store", "backend": "", "verdict": "error", "reason": whole})
    return int(display.failed or bool(whole))
