"""Replaying a port against a store's golden run, here or on a host."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lab import backends, output, runner_process
from lab.remote import merge, programs
from lab.remote.ssh import Access, Connection, send_case
from npu_runner.core.remote.programs import LAB_REPLAY, NEEDS_LAB, run_replay
from npu_runner.core.remote.wire import Wire
from npu_runner.signoff.cases import stored_cases
from npu_runner.store import OUTPUTS_FILE, RUN_FILE, Json, Store

type Port = Mapping[str, Json]


def golden_cases(store: Store) -> list[str]:
    return [case.name for case in stored_cases(store)]


def describe(port: str, framework: str | None, is_sent: bool) -> dict[str, Json]:
    """A checkpoint is only named. A function's files go with it, if it `is_sent`."""
    if ".py:" not in port:
        if port.endswith(".py"):
            raise ValueError(f"name the port's function too, as in {port}:FUNCTION")
        if framework not in (None, "torch"):
            raise ValueError(f"a checkpoint runs in PyTorch; leave out --framework {framework}")
        return {"checkpoint": port, "in_lab": False, "options": {}, "sources": {}}
    entry = backends.resolve(port, framework)
    if entry.options["framework"] == "numpy" and framework is None:
        raise ValueError(f"{port} imports neither PyTorch nor JAX itself; give --framework")
    local = {"in_lab": entry.in_lab, "options": dict(entry.options)}
    return programs.describe(entry) if is_sent else local


def run_here(store: Store, names: Sequence[str], port: Port, runner_python: str | None) -> int:
    if port["in_lab"]:
        program, environment = [sys.executable, *LAB_REPLAY], backends.environment("any")
    else:
        program = runner_process.command(["replay"], runner_python)
        environment = runner_process.environment(runner_python)
    file = Path(port["options"]["file"]) if port["options"] else None
    return _pending(
        store, names, port, lambda: run_replay(port, file, store.root, program, environment)
    )


def run_on(host: str, access: Access, store: Store, names: Sequence[str], port: Port) -> int:
    access.ssh_command(host)
    python = access.lab_python if port["in_lab"] else access.runner_python

    def replay() -> int:
        status = 1
        with Connection(host, access, python) as connection:
            connection.greet(port["timeout_s"])
            status = _exchange(connection.wire, host, access, store, names, port)
        if status:
            lacks_lab = "No module named 'lab'" in connection.last_words
            hint = f"; --host-python {NEEDS_LAB}" * lacks_lab
            output.note(f"{host}: {connection.trouble or connection.last_words}{hint}".rstrip(": "))
        return status

    return _pending(store, names, port, replay)


def _exchange(
    wire: Wire, host: str, access: Access, store: Store, names: Sequence[str], port: Port
) -> int:
    wire.send({"port": port, "cases": names, "lab_python": access.lab_python})
    for name in output.track("sending", names):
        send_case(wire, store, name)
    status = wire.receive()["status"]
    for name in output.track("fetching", names):
        with merge.staging(store) as incoming:
            folder = incoming.run_dir(name, port["name"])
            if wire.receive(folder, [RUN_FILE, OUTPUTS_FILE])["files"]:
                merge.adopt(store, store.read_case(name), incoming, port["name"], {"host": host})
    return status if status in (0, 2) else 1


def _pending(store: Store, names: Sequence[str], port: Port, replay: Callable[[], int]) -> int:
    """So that no earlier replay stands in for one that dies. A refused port leaves no mark."""
    marked = [name for name in names if not store.is_pending(name, port["name"])]
    for name in marked:
        store.mark_pending(name, port["name"])
    status = replay()
    for name in marked if status == 2 else ():
        store.clear_pending(name, port["name"])
    return status
