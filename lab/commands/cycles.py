"""oplab cycles: what a kernel would cost on a TPU, from the TPU compiler's own output."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from lab import cycles, output
from lab.commands.options import Json, parse_settings
from lab.cycles import compiler, targets
from lab.devices import NO_LIBTPU

COLUMNS = {
    "name": "program",
    "chip": "chip",
    "status": "status",
    "microseconds": "estimated µs",
    "bound": "bound by",
    "cycles": "estimated cycles",
    "bundles": "bundles",
    "xlu_ops": "XLU ops",
    "spills": "spills",
    "vmem": "VMEM",
    "dmas": "DMAs",
    "hlo_ops": "HLO ops",
}
FLOOR_COLUMNS = {key: COLUMNS[key] for key in ("name", "chip", "status")}
FLOOR_COLUMNS |= {"floor_microseconds": "floor µs", "bound": "bound by"}
FLOOR_COLUMNS |= {"flops": "matmul FLOPs", "bytes": "bytes"}
ONLY_A_FLOOR = (
    "A roofline floor is the time that the matmuls or the bytes need at the chip's peak rates. A "
    f"real call takes longer, and a small one far longer. There is no estimate: {NO_LIBTPU}."
)
LOOPS_SHOWN = 8


def command(
    programs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROGRAM]...",
            help=f"FILE.py:FUNCTION, or {', '.join(targets.OPS)}. Default: all of ours.",
        ),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--arg",
            metavar="[NAME=]TYPE[:VALUES]",
            help="An array argument, such as 'f32[8,128]'. Repeat it for each, in order. "
            "Integers may have values: 'seqused_kv=s32[2]:900,70'.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A constant keyword, such as k=8."),
    ] = None,
    chips: Annotated[
        list[str] | None,
        typer.Option(
            "--chip",
            metavar="A,B",
            help="v4, v5e, v5p, v6e, v7x or all. Default: v4, or all for a floor.",
        ),
    ] = None,
    vmem: Annotated[
        bool, typer.Option("--vmem", help="Wrap a pure function in a kernel on data in VMEM.")
    ] = False,
    trips: Annotated[
        int, typer.Option(min=1, help="Iterations to assume for a loop of unknown length.")
    ] = 1,
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the compiler's listings here.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="Seconds that one program may take to compile.")
    ] = compiler.TIMEOUT,
    as_json: Json = False,
) -> int:
    """Compile for a TPU without one; report the estimated time and the compiler's counts.

    A program that does not compile is a row with the compiler's reason, and exit status 1.
    Without libtpu, it only lowers the program, and reports each chip's roofline floor.
    """
    keywords = parse_settings(settings or [])
    if not programs and (arguments or keywords):
        raise ValueError("--arg and --set need a program, as in: oplab cycles top_k --set k=4")
    chosen = [targets.resolve(text, arguments or [], keywords) for text in programs or targets.OPS]
    if vmem and (ours := [target.name for target in chosen if target.path is None]):
        raise ValueError(f"--vmem wraps a pure function, and {ours[0]} is a kernel already")
    compiles = cycles.available()
    if not compiles and (keep or trips != 1):
        raise ValueError(f"{'--keep' if keep else '--trips'} is for estimates: {NO_LIBTPU}")
    wanted = _chips(chips or ["v4" if compiles else "all"])
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    rows = []
    with output.Progress("compiling", len(chosen) * len(wanted)) as progress:
        for target in chosen:
            for chip in wanted:
                folder = keep / f"{target.function}-{chip}" if keep else None
                estimate = functools.partial(cycles.estimate, trips=trips, keep=folder)
                options: dict[str, Any] = {"vmem": vmem, "name": target.name, "timeout": timeout}
                price = estimate if compiles else cycles.floor
                rows.append(price(target, *target.arguments, chip=chip, **options))
                progress.advance(f"{target.name} {chip}")
    if as_json:
        output.print_json(row.to_json() for row in rows)
    else:
        _print(rows, COLUMNS if compiles else FLOOR_COLUMNS)
    if not compiles:
        (output.note if as_json else output.say)(f"\n{ONLY_A_FLOOR}")
    return int(not all(row.ok for row in rows))


def _chips(given: list[str]) -> list[str]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in (*cycles.CHIPS, "all"):
            raise ValueError(f"--chip {name!r} must be {', '.join(cycles.CHIPS)} or all")
    return list(cycles.CHIPS if "all" in names else dict.fromkeys(names))


def _print(rows: list[cycles.Row], columns: dict[str, str]) -> None:
    sizes = [None if row.vmem_bytes is None else output.size(row.vmem_bytes) for row in rows]
    output.print_rows(
        [row.to_json() | {"vmem": size} for row, size in zip(rows, sizes, strict=True)], columns
    )
    for row in rows:
        if lines := [f"  {label:<13}{text}" for label, text in _details(row) if text]:
            output.say("\n".join([f"\n{output.printable(row.name)} on {row.chip}", *lines]))


def _details(row: cycles.Row) -> list[tuple[str, str | None]]:
    def shares(of: dict[str, float]) -> str:
        return ", ".join(f"{unit} {share:.0%}" for unit, share in of.items() if share)

    longest = sorted(row.loops, key=lambda loop: -loop.cycles)[:LOOPS_SHOWN]
    slowest = sorted(row.op_microseconds.items(), key=lambda pair: -pair[1])[:LOOPS_SHOWN]
    loops = [
        f"{loop.op} at bundle {loop.first_bundle:#x}: {loop.iterations} iteration(s)"
        f"{'' if loop.length_known else ' assumed'}, {loop.cycles_per_iteration} cycles each"
        for loop in longest
    ]
    return [
        ("reason", row.reason),
        ("model", row.error_text),
        ("utilization", shares(row.utilization)),
        ("µs by op", ", ".join(f"{op} {time:g}" for op, time in slowest)),
        ("cycles go to", ", ".join(f"{cause} {count}" for cause, count in row.stalls.items())),
        ("units busy", shares(row.busy)),
        ("slots filled", shares(row.units)),
        *(("loop", text) for text in loops),
        *(("note", text) for text in row.notes),
    ]
