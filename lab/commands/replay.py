"""oplab replay"""

from pathlib import Path
from typing import Annotated

import typer

from lab import output
from lab.commands import options
from lab.commands.host_flags import HostFlags
from lab.commands.port_flags import PortFlags
from lab.compare.display import Display
from lab.compare.layers import Layers
from lab.compare.rows import compare_case
from lab.remote import ports
from npu_runner.core.remote.programs import REPLAY_TIMEOUT_S
from npu_runner.signoff.cases import RECORDING
from npu_runner.store import Store


@options.flag_groups
def command(
    store_path: Annotated[Path, typer.Argument(metavar="STORE", help="It holds a golden run.")],
    port: Annotated[
        str,
        typer.Argument(
            metavar="PORT",
            help="A checkpoint, or FILE.py:FUNCTION: a JAX model, or a maker of a PyTorch one.",
        ),
    ],
    flags: PortFlags,
    remote: HostFlags,
    runner_python: options.RunnerPython = None,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds for the replay.")
    ] = REPLAY_TIMEOUT_S,
    as_json: options.Json = False,
) -> int:
    """Run a port of a model, and judge each of its modules against the golden run."""
    store, hosts = Store(store_path), remote.hosts
    if not (names := ports.golden_cases(store)):
        raise ValueError(f"{store.root} has no golden run; `oplab capture --golden` makes one")
    if hosts[1:]:
        raise ValueError("a replay runs on one --host; give each other host its own --name")
    described = flags.describe(port, timeout, is_sent=bool(hosts))
    if hosts:
        status = ports.run_on(hosts[0], remote.access(runner_python), store, names, described)
    else:
        status = ports.run_here(store, names, described, runner_python)
    if status == 2 or all(store.is_pending(name, flags.name) for name in names):
        return status or 1
    display = Display(as_json, layers=Layers.of(store, RECORDING))
    display.show(compare_case(store, name, [flags.name]) for name in output.track("judging", names))
    return status or display.status
