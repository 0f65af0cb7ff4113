"""The flags of every command that runs backends, and what those commands do alike."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import typer

from lab import backends, cases, output, sweep
from lab.commands import options
from lab.compare.display import Display, wrapped
from lab.compare.judging import Policy
from lab.compare.rows import Row, compare_case
from lab.ops.op import refuse_unknown
from npu_runner.store import Case, Store, StoreError


@dataclasses.dataclass
class RunFlags:
    listed: options.Backends = None
    runner_python: options.RunnerPython = None
    timeout: options.Timeout = sweep.Settings.timeout_s
    repeats: options.Repeats = sweep.Settings.repeats
    warmup: Annotated[int, typer.Option(min=0, help="Calls before timing.")] = sweep.Settings.warmup
    device: Annotated[int, typer.Option(min=0, help="Which accelerator to use.")] = 0
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Processes that compile at once, and take turns to be timed."),
    ] = None
    sample_rows: Annotated[
        int | None,
        typer.Option(
            min=0, help="Query rows the reference checks a sequence; 0: all. Default: by size."
        ),
    ] = None
    option: options.BackendOptions = None

    @property
    def named(self) -> list[str] | None:
        """The backends that were asked for; None for all that this machine has."""
        named = backends.split(self.listed)
        if named and self.sample_rows is not None and backends.REFERENCE not in named:
            named.append(backends.REFERENCE)
        return named

    def settings(self, again: bool = False) -> sweep.Settings:
        given = {}
        for item in self.option or ():
            key, equals, value = item.partition("=")
            if not (key and equals):
                raise ValueError(f"--option {item} must be KEY=VALUE")
            refuse_unknown("key of --option", [key], backends.OPTIONS)
            given[key] = value
        if self.sample_rows is not None:
            given["sample_rows"] = str(self.sample_rows)
        again |= bool(given)  # a stored run does not say which options it had
        if self.device:
            given["device"] = str(self.device)
        return sweep.Settings(
            self.repeats, self.warmup, self.timeout, self.runner_python, again, self.jobs, given
        )

    def check(self) -> None:
        """Raises for a bad flag, before anything is stored."""
        sweep.entries_of(self.named, self.settings())

    def status(self, display: Display) -> int:
        """The exit status. Asking for the reference alone is a way to store a case."""
        return int(display.failed) if self.named == [backends.REFERENCE] else display.status


def store_generated(store: Store, recipe: cases.Recipe) -> Case:
    """Stores a seeded case. It may replace another such, but never tensors from outside."""
    if store.has_case(recipe.name):
        try:
            made_here = "values" in store.read_case(recipe.name).source
        except StoreError as error:
            raise ValueError(f"{error}; or choose another --name") from error
        if not made_here:
            raise ValueError(
                f"{store.case_dir(recipe.name)} holds a case that flags cannot make again; choose "
                "another --name or --store, or delete it"
            )
    return recipe.write(store)


def run_and_compare(
    store: Store,
    names: Sequence[str],
    flags: RunFlags,
    also: Sequence[str] = (),
    unordered: bool = False,
) -> list[list[Row]]:
    """Runs the backends afresh. For each case, the rows of those runs and of the stored `also`."""
    outcomes = sweep.run(store, names, flags.named, flags.settings(again=True))
    compared = []
    for name in names:
        mine = {row["backend"]: row for row in outcomes if row["case"] == name}
        ran = [backend for backend, row in mine.items() if row["status"] != "skipped"]
        rows = compare_case(store, name, [*ran, *also], Policy(unordered))
        for row in rows:
            # A run that could not be stored, or that spared an older one, is still not a pass.
            if (outcome := mine.get(row["backend"])) and not outcome["ok"]:
                row |= {"verdict": outcome["status"], "ok": False, "reason": outcome["reason"]}
        compared.append(rows)
    for row in outcomes:
        if row["case"] is None or row["status"] == "skipped":
            where = "" if row["case"] is None else f" on {row['case']}"
            output.note(wrapped(f"Not run: {row['backend']}{where}: {row['reason']}"))
    return compared
