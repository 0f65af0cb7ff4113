"""`oplab explain`: name the cause of a mismatch."""

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output, sweep
from lab.commands import options
from lab.compare.display import WIDTH
from lab.compare.judging import Policy
from lab.compare.rows import Row
from lab.explain import explain
from lab.verdicts.findings import Explanation
from npu_runner.store import UNASKED, Store, StoreError


def command(
    path: Annotated[
        Path, typer.Argument(metavar="STORE/CASE", help="One case's folder, or a whole store.")
    ],
    named: Annotated[
        list[str] | None,
        typer.Option(
            "--backends",
            "--backend",
            metavar="A,B",
            help="Only these; one with no stored run is run first. Default: every stored run.",
        ),
    ] = None,
    runner_python: options.RunnerPython = None,
    timeout: options.Timeout = sweep.Settings.timeout_s,
    unordered: options.Unordered = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    as_json: options.Json = False,
) -> int:
    """Say why a backend differs from the reference, and where the errors lie.

    Reruns the reference under each usual porting mistake, and reports the one that gives the
    backend's output. When none does, it says so.
    """
    store, names = cases.locate(path)
    wanted = backends.split(named)
    if wanted:
        settings = sweep.Settings(repeats=0, timeout_s=timeout, runner_python=runner_python)
        for backend in wanted:
            is_file, as_stored = ".py:" in backend, backends.stored_name(backend)
            lacking = [name for name in names if as_stored not in store.run_names(name)]
            exists = is_file and Path(backend.rpartition(":")[0]).exists()
            # A stored failure is explained as it stands; a user's file may have been edited.
            todo = names if is_file else lacking
            if todo and (exists or backend in backends.BACKENDS or lacking == names):
                sweep.run(store, todo, [backend], settings)
    rows = []
    policy = Policy.of(store, wanted, unordered).within(rtol, atol, store, names)
    for row, found in _rows(store, names, wanted, policy):
        rows.append(row)
        if not as_json:
            output.say(_text(store, row, found.lines()))
    if as_json:
        output.print_json(rows)
    if not rows:
        output.note(f"oplab: there is no run to explain; first: oplab run {shlex.quote(str(path))}")
    return int(not rows or not all(row["ok"] for row in rows))


def _rows(
    store: Store, names: list[str], wanted: list[str] | None, policy: Policy
) -> Iterator[tuple[Row, Explanation]]:
    for name in names:
        for backend in map(backends.stored_name, wanted) if wanted else store.run_names(name):
            if backend == backends.REFERENCE:
                continue
            try:
                run = store.read_run(name, backend)
                if not wanted and run and run.details.get(UNASKED):
                    continue
                found = explain(store, store.read_case(name), backend, policy)
                result = found.result
            except (StoreError, ValueError) as error:
                found, result = Explanation([str(error)]), "no outputs"
            row = {
                "case": name,
                "backend": backend,
                "result": result,
                "ok": result == "agrees",
                "cause": " + ".join(cause.name for cause in found.causes) or None,
                **dataclasses.asdict(found),
            }
            yield row, found


def _text(store: Store, row: Row, lines: list[tuple[str, str]]) -> str:
    text = [f"{row['case']}, {row['backend']}: {row['result']}"]
    for label, line in lines:
        text += textwrap.wrap(
            line,
            WIDTH,
            initial_indent=f"  {label:<9} ",
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
            break_long_words=False,
        )
    if row["result"] in ("nothing fits", "partly explained"):
        run = store.read_run(row["case"], row["backend"])
        if run is not None and (backend := backends.name_to_type(run)):
            words = ["oplab", "shrink", str(store.case_dir(row["case"])), "--backend", backend]
            text.append(f"  Next      {shlex.join(words)}")
    return "\n".join(text) + "\n" * bool(lines)
