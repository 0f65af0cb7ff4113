"""oplab attention"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from lab import backends, expected, output
from lab.commands import options
from lab.commands.attention import example_dumps
from lab.commands.attention.flags import AttentionFlags
from lab.commands.run_flags import RunFlags, run_and_compare, store_generated
from lab.compare import display
from lab.compare.rows import Row
from lab.verdicts import ascend_rule
from npu_runner.store import Case, Store


@options.flag_groups
def command(
    *,
    shape: AttentionFlags,
    dump: Annotated[bool, typer.Option("--dump", help="Write the three fa_*.txt files.")] = False,
    dump_dir: Annotated[Path, typer.Option(help="Where --dump writes.")] = Path(),
    npu_dump: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also compare this fa_npu_out file from a real card."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Every column, and every failing element.")
    ] = False,
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    as_json: options.Json = False,
) -> int:
    """Store one attention case, run it and compare.

    The flags --B to --seed, their defaults and the inputs are those of Huawei's example program.
    """
    flags.check()
    store, recipe = Store(store_path), shape.recipe()
    if not shape.seed:
        output.note(f"The seed is {recipe.seed}.")
    if npu_dump and shape.sharp:
        raise ValueError("--npu-dump needs the example program's own values; leave out --sharp")
    if dump and npu_dump and npu_dump.resolve().parent == dump_dir.resolve():
        raise ValueError(f"--dump could overwrite {npu_dump}; give another --dump-dir")
    if dump:
        flags.sample_rows = 0
    if npu_dump:
        recipe, run, outputs = example_dumps.take(npu_dump, recipe)
        output.note("A dump holds batch 0 only, so that is the case.")
    case = store_generated(store, recipe)
    if npu_dump:
        store.write_run(case, run, outputs)
    (rows,) = run_and_compare(store, [case.name], flags, [example_dumps.BACKEND] * bool(npu_dump))
    if not as_json:
        _print_precision(store, case, rows, verbose)
    table = display.Display(as_json, pairs=True, details=verbose, precision=False)
    table.show([rows])
    if dump:
        _dump(store, case, rows, dump_dir, flags.named or [], shape.mask_mode)
    return flags.status(table)


def _outputs(store: Store, case: Case, rows: Sequence[Row]) -> Iterator[tuple[Row, np.ndarray]]:
    for row in rows:
        if row["ascend_rule"] and (run := store.read_run(case.name, row["backend"])):
            yield row, store.read_outputs(case, run)["out"]


def _print_precision(store: Store, case: Case, rows: Sequence[Row], verbose: bool) -> None:
    for row, got in _outputs(store, case, rows):
        covered = "sampled rows" if row["sampled"] else "all batches"
        output.say(f"{output.cell(row['backend'])}, Ascend's rule over {covered}:")
        output.say(f"  {display.precision_line(row)}")
        only_rounding = row["ok"] and row["ascend_rule_too_strict"]
        failures: Iterable[Row] = () if only_rounding else row["first_failures"]
        if verbose:
            wanted = expected.load(store, case, inputs := store.read_inputs(case))
            parts = ascend_rule.errors(
                got, wanted["out"], inputs["q"].dtype, wanted["allowance.out"]
            )
            failures = (part.element(at) for part in parts for at in part.fails.nonzero()[0])
        for failure in failures:
            print(display.failure_line(failure))
        output.say()


def _dump(
    store: Store, case: Case, rows: Sequence[Row], folder: Path, named: list[str], mask_mode: int
) -> None:
    """Dumps the Ascend run if there is one, or else the first backend's."""
    order = ["ascend", *map(backends.stored_name, named)]
    ranked = sorted(rows, key=lambda row: [*order, row["backend"]].index(row["backend"]))
    for row, got in _outputs(store, case, ranked):
        wanted = expected.load(store, case, inputs := store.read_inputs(case))["out"]
        written = ", ".join(
            map(str, example_dumps.write(folder, case, inputs, got, wanted, mask_mode))
        )
        output.note(f"Wrote the output of {row['backend']} on {row['device']}: {written}")
        return
    output.note("oplab: no dump was written, since no backend gave an output")
