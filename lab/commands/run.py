"""oplab run"""

from typing import Annotated

import typer

from lab import cases, output, sweep
from lab.commands import options
from lab.commands.host_flags import HostFlags
from lab.commands.run_flags import RunFlags
from lab.remote import hosts, ports


@options.flag_groups
def command(
    store_path: options.StoreArgument,
    flags: RunFlags,
    remote: HostFlags,
    again: Annotated[bool, typer.Option("--again", help="Redo the runs already stored.")] = False,
    as_json: options.Json = False,
) -> int:
    """Run backends on stored cases, each in its own process. What is already stored is kept."""
    store, names = cases.locate(store_path)
    if not names:
        output.note(f"oplab: {store.root} has no cases; `oplab add` or `oplab demo` stores some")
        return 1
    golden = set(ports.golden_cases(store))
    if not (names := [name for name in names if name not in golden]):
        raise ValueError("only a port can run a golden run's cases; use `oplab replay`")
    columns, settings = ["case", "backend", "status", "reason"], flags.settings(again)
    if remote.hosts:
        access = remote.access(flags.runner_python)
        rows = hosts.run(store, names, flags.named, settings, remote.hosts, access)
        columns.insert(2, "host")
    else:
        rows = sweep.run(store, names, flags.named, settings)
    output.print_rows(rows, columns, as_json=as_json)
    if kept := sum(row["status"] == "stored" for row in rows):
        output.note(f"{kept} of the runs were already stored; --again redoes them.")
    return int(not all(row["ok"] for row in rows))
