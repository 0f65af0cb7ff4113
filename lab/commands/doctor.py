"""`oplab doctor`."""

from typing import Annotated

import typer

from lab import doctor, output
from lab.commands.options import Json, RunnerPython

MEMORY = ("allocated", "reserved", "peak")
CHECK_COLUMNS = {
    "platform": "platform",
    "framework": "through",
    "device": "device",
    "round_trip": "round trip",
    "matmul_ms": "matmul ms",
    "cpu_ms": "NumPy ms",
    "speedup": "speed-up",
    "largest_difference": "largest diff",
    **{name: name for name in MEMORY},
}


def command(
    platforms: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PLATFORM]...", help="ascend, cuda, tpu or cpu. Default: all."),
    ] = None,
    size: Annotated[int, typer.Option(min=1, max=16384, help="The matrices' side.")] = 4096,
    runner_python: RunnerPython = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for each framework.")] = 300,
    as_json: Json = False,
) -> int:
    """Show each platform's versions, devices and what is missing, and test each device.

    The tests are a tensor's round trip and a float32 matmul against NumPy on the CPU, timed after
    five warm-ups. Exit status 1 means that a device which is present failed.
    """
    chosen = [name.lower() for name in platforms or doctor.PLATFORMS]
    if unknown := [name for name in chosen if name not in doctor.PLATFORMS]:
        raise ValueError(f"{unknown[0]!r} is not a platform; use {', '.join(doctor.PLATFORMS)}")
    rows = doctor.examine(chosen, size, runner_python, timeout)
    if as_json:
        output.print_json(rows)
    else:
        _print(rows, size)
    return int(any(row["status"] == "failed" for row in rows))


def readable(row: doctor.Row) -> doctor.Row:
    """The row with its versions and sizes as text."""
    counts = {name: row.get(f"{name}_bytes") for name in MEMORY}
    sizes = {name: output.size(count) for name, count in counts.items() if count is not None}
    return row | sizes | {"software": ", ".join(map(" ".join, row["versions"].items()))}


def _print(rows: list[doctor.Row], size: int) -> None:
    rows = [readable(row) for row in rows]
    columns = {"platform": "platform", "framework": "through", "status": "status"}
    output.print_rows(rows, columns | {"device": "device", "software": "versions"})
    if problems := dict.fromkeys(f"{r['platform']}: {r['problem']}" for r in rows if r["problem"]):
        output.say()
        for problem in problems:
            output.say(problem)
    if checked := [row for row in rows if "matmul_ms" in row]:
        output.say(f"\n{size} x {size} float32 matmul, measured by synchronised wall time:")
        output.print_rows(checked, CHECK_COLUMNS)
