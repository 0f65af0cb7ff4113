"""`oplab merge`."""

from pathlib import Path
from typing import Annotated

import typer

from lab import output
from lab.commands.options import Json
from lab.remote.merge import merge
from npu_runner.store import Store


def command(
    store: Annotated[Path, typer.Argument(metavar="STORE", help="The store that was packed.")],
    returned: Annotated[
        list[Path],
        typer.Argument(metavar="RUNS...", help="NAME.runs.zip, or a copy of the store with runs."),
    ],
    as_json: Json = False,
) -> int:
    """Take runs that were made on another machine into the store.

    A run is refused unless it was made on this store's inputs and parameters, and its outputs
    match their hash. Exit status 1 means that a run was refused or had not succeeded.
    """
    for path in returned:
        path.stat()  # a mistyped name stops the command before anything is merged
    rows = [row for path in returned for row in merge(Store(store), path)]
    output.print_rows(rows, as_json=as_json)
    return int(any(row["status"] not in ("ok", "skipped") for row in rows))
