"""`oplab pack`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output, sweep
from lab.commands.options import BackendOptions, Repeats, StoreArgument, flag_groups
from lab.commands.port_flags import PortFlags
from lab.commands.run_flags import RunFlags
from lab.remote import ports, programs
from lab.remote.pack import pack
from npu_runner.core.remote.programs import REPLAY_TIMEOUT_S
from npu_runner.store import Json

PACKABLE = [name for name, entry in backends.BACKENDS.items() if not entry.in_lab]


@flag_groups
def command(
    path: StoreArgument,
    flags: PortFlags,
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
    option: BackendOptions = None,
    repeats: Repeats = sweep.Settings.repeats,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds for one case, or for a replay.")
    ] = None,
    port: Annotated[
        str | None,
        typer.Option(help="For a golden run: FILE.py:FUNCTION, or a checkpoint on the host."),
    ] = None,
) -> None:
    """Write one file with the runner and the cases, for a host that ssh cannot reach.

    There, `python3 NAME.pyz` needs only PyTorch and NumPy, and writes NAME.runs.zip for
    `oplab merge`. A JAX or NumPy function needs pallas-fa there. The options here are its defaults,
    and can be changed there.
    """
    store, names = cases.locate(path)
    if not names:
        raise ValueError(f"the store {store.root} has no cases; add some with `oplab add`")
    golden, chosen = ports.golden_cases(store), backends.split(named)
    settings: dict[str, Json]
    if port or flags != PortFlags() or golden == names:
        if not golden:
            raise ValueError(f"a port needs a golden run, and {store.root} has none")
        given = [*filter(None, [port]), *(chosen or ())]
        if option or repeats != sweep.Settings.repeats or given[1:] or {*given} & {*PACKABLE}:
            raise ValueError("a golden run takes one --port, and no backend, --option or --repeats")
        described = flags.describe("".join(given), timeout or REPLAY_TIMEOUT_S, is_sent=True)
        names, settings = golden, {"port": described}
    else:
        names = [name for name in names if name not in golden]
        settings = _backends(chosen or ["ascend"], option)
        settings |= {"repeats": repeats, "timeout_s": timeout or sweep.Settings.timeout_s}
    out = out or Path(f"{path.resolve().name}.pyz")
    if out.is_dir():
        out /= f"{path.resolve().name}.pyz"
    pack(store, names, settings, out)
    output.say(f"Wrote {len(names)} case(s) to {out} ({output.size(out.stat().st_size)}).")
    output.say(f"On the host:  {shlex.join(['python3', out.name])}")
    returned = f"{out.stem}.runs.zip"
    output.say(f"Back here:    {shlex.join(['oplab', 'merge', str(store.root), returned])}")


def _backends(chosen: list[str], option: list[str] | None) -> dict[str, Json]:
    if others := [name for name in chosen if name not in PACKABLE and ":" not in name]:
        raise ValueError(
            f"backend {others[0]!r} cannot be packed; use {', '.join(PACKABLE)} or a function, "
            "or copy the store to a machine that has pallas-fa"
        )
    given = RunFlags(option=option).settings()
    described = {entry.name: programs.describe(entry) for entry in sweep.resolve_all(chosen, given)}
    options = [f"{key}={value}" for key, value in given.options.items()]
    return {"backends": list(described), "programs": described, "options": options}
