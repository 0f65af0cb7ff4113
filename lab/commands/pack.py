"""`oplab pack`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output, sweep
from lab.commands.options import Repeats, StoreArgument, Timeout
from lab.commands.run_flags import RunFlags
from lab.remote import programs
from lab.remote.pack import pack

PACKABLE = [name for name, entry in backends.BACKENDS.items() if entry.factory == backends.RUNNER]


def command(
    path: StoreArgument,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The archive. Default: NAME.pyz, here.")
    ] = None,
    named: Annotated[
        list[str] | None,
        typer.Option(
            "--backends",
            metavar="A,B",
            help=f"{', '.join(PACKABLE)}, or functions. Default: ascend.",
        ),
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A backend's own setting.")
    ] = None,
    repeats: Repeats = sweep.Settings.repeats,
    timeout: Timeout = sweep.Settings.timeout_s,
) -> None:
    """Write one file with the runner and the cases, for a host that ssh cannot reach.

    There, `python3 NAME.pyz` needs only PyTorch and NumPy, and writes NAME.runs.zip for
    `oplab merge`. A JAX or NumPy function needs pallas-fa there. The options here are its defaults,
    and can be changed there.
    """
    chosen = backends.split(named) or ["ascend"]
    if others := [name for name in chosen if name not in PACKABLE and ":" not in name]:
        raise ValueError(
            f"backend {others[0]!r} cannot be packed; use {', '.join(PACKABLE)} or a function, "
            "or copy the store to a machine that has pallas-fa"
        )
    given = RunFlags(option=option).settings()
    described = {entry.name: programs.describe(entry) for entry in sweep.resolve_all(chosen, given)}
    options = [f"{key}={value}" for key, value in given.options.items()]
    store, names = cases.locate(path)
    if not names:
        raise ValueError(f"the store {store.root} has no cases; add some with `oplab add`")
    out = out or Path(f"{path.resolve().name}.pyz")
    if out.is_dir():
        out /= f"{path.resolve().name}.pyz"
    settings = {"backends": list(described), "programs": described, "options": options}
    pack(store, names, settings | {"repeats": repeats, "timeout_s": timeout}, out)
    output.say(f"Wrote {len(names)} case(s) to {out} ({output.size(out.stat().st_size)}).")
    output.say(f"On the host:  {shlex.join(['python3', out.name])}")
    returned = f"{out.stem}.runs.zip"
    output.say(f"Back here:    {shlex.join(['oplab', 'merge', str(store.root), returned])}")
