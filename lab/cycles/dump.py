"""Turns the files that the TPU compiler dumped for one program into a row."""

from __future__ import annotations

import collections
import dataclasses
import re
import statistics
from pathlib import Path

from lab.cycles import listing, machine
from lab.cycles.replay import Replay, replay
from lab.cycles.row import Loop, Row

CALIBRATED_CHIP = "v4"
# The passes whose dumps are read. Writing the other seventy would triple the time to compile.
PASSES = "final_bundles|final_hlo-static|deduplication-map"
TOP_LEVEL = "TLP"

# The pass's number comes after the op's name in libtpu 0.0.48, and before it in later ones.
_FILE = re.compile(rf"\d+-(?:\d+-)?(.+?)(?:-\d+)?-({PASSES}).*\.txt")
_HLO_OP = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(", re.MULTILINE)
_FREE_HLO_OPS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_VMEM = re.compile(r'"used_scoped_memory_configs":\[[^\]]*?"memory_space":"1"[^}]*?"size":"(\d+)"')
_UNIT_COUNTS = {"MXU": len(machine.MXU_LATENCY), "XLU": 2, "EUP": 1}


def read(folder: Path, hlo: str, name: str, chip: str, trips: int = 1) -> Row:
    files: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for path in sorted(folder.iterdir()):
        match = _FILE.fullmatch(path.name)
        if match and "<" not in match[1] and "schedule-analysis" not in path.name:
            files[match[2]][match[1]] = path
    listings = {op: listing.parse(path.read_text()) for op, path in files["final_bundles"].items()}
    if TOP_LEVEL not in listings:
        raise LookupError("this libtpu wrote no listing of the program's top level")
    top = listings.pop(TOP_LEVEL)
    # The compiler emits code for only one of a set of equal ops.
    emitted = {op: op for op in listings}
    for path in files["deduplication-map"].values():
        emitted |= {op: kept for op, kept in _duplicates(path.read_text()) if kept in listings}
    opcodes = [
        each.opcode for op in emitted.values() for bundle in listings[op].bundles for each in bundle
    ]
    copies = [each.opcode for bundle in top.bundles for each in bundle]
    used, slots = _slots([files["final_hlo-static"][op] for op in emitted.values()])
    entry = hlo.partition("\nENTRY ")[2]
    row = Row(
        name,
        chip,
        bundles=sum(len(listings[op].bundles) for op in emitted.values()),
        xlu_ops=sum(map(machine.is_xlu_submission, opcodes)),
        spills=used["VSTORE:SPILL"],
        fills=used["VLOAD:FILL"],
        vmem_bytes=max(map(int, _VMEM.findall(hlo)), default=0),
        # Every program's top level also fetches its table of buffers into SMEM.
        dmas=sum(map(_is_dma, opcodes)) + sum(_is_dma(x) and "smem" not in x for x in copies),
        hlo_ops=sum(op not in _FREE_HLO_OPS for op in _HLO_OP.findall(entry)),
        units={unit: round(used[unit] / slots[unit], 3) for unit in slots if ":" not in unit},
    )
    if chip != CALIBRATED_CHIP:
        return dataclasses.replace(row, notes=[f"no latencies are published for {chip}"])
    program = replay(top, trips)
    runs: collections.Counter[str] = collections.Counter()
    for op, count in program.calls.items():
        if op in emitted:
            runs[emitted[op]] += count
    return _with_cycles(row, program, {op: replay(listings[op], trips) for op in runs}, runs, trips)


def _with_cycles(
    row: Row, program: Replay, ops: dict[str, Replay], runs: collections.Counter[str], trips: int
) -> Row:
    loops = [loop for op, each in ops.items() for loop in _loops(op, each)]
    if not all(each.finished for each in (program, *ops.values())):
        note = "too many iterations to follow: see the loops' cycles per iteration"
        return dataclasses.replace(row, loops=loops, notes=[note])
    stalls: collections.Counter[str] = collections.Counter()
    busy: collections.Counter[str] = collections.Counter()
    overlap = 0
    for op, each in ops.items():
        stalls.update({cause: cycles * runs[op] for cause, cycles in each.spent.items()})
        for unit, cycles in each.busy.items():
            busy[unit[:3].upper()] += cycles * runs[op]
        overlap = min(max(each.vector_end - each.scalar_end, 0), machine.WRAPPER_OVERLAP)
    stalls["timing wrapper"] = machine.WRAPPER_CYCLES + machine.WRAPPER_OVERLAP - overlap
    cycles = stalls.total()
    notes = ["DMA time is left out"] if row.dmas else []
    unknown = [loop for each in (program, *ops.values()) for loop in each.loops if not loop.known]
    if unknown:
        notes.append(f"{len(unknown)} loop(s) of unknown length counted as {trips} iteration(s)")
    if guessed := sum(each.guessed_branches for each in ops.values()):
        notes.append(f"{guessed} branch(es) depend on the inputs: the guarded code is counted")
    return dataclasses.replace(
        row,
        cycles=cycles,
        stalls=dict((+stalls).most_common()),
        busy={unit: round(busy[unit] / (n * cycles), 3) for unit, n in _UNIT_COUNTS.items()},
        loops=loops,
        notes=notes,
    )


def _loops(op: str, result: Replay) -> list[Loop]:
    return [
        Loop(
            op,
            loop.first,
            loop.last - loop.first + 1,
            sum(outer.first <= loop.first and loop.last < outer.last for outer in result.loops),
            len(loop.iterations),
            sum(loop.iterations),
            statistics.median_high(loop.iterations),
            loop.known,
        )
        for loop in result.loops
        if loop.iterations
    ]


def _is_dma(opcode: str) -> bool:
    return opcode.startswith("dma.") and not opcode.startswith("dma.done")


def _duplicates(text: str) -> list[tuple[str, str]]:
    """Each op, and the one whose code it shares."""
    return [
        (op, section.split("\n", 1)[0])
        for section in text.split("key:")[1:]
        for op in re.findall(r"^  (\S+)$", section, re.MULTILINE)
    ]


def _slots(paths: list[Path]) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """For each unit, the slots used and the slots there are."""
    used: collections.Counter[str] = collections.Counter()
    slots: collections.Counter[str] = collections.Counter()
    for path in paths:
        _, header, capacities, _, *lines = path.read_text().splitlines()
        rows = [line.split() for line in lines if line.strip()]
        for i, (unit, width) in enumerate(zip(header.split(", "), capacities.split(), strict=True)):
            used[unit] += sum(int(row[i]) for row in rows)
            slots[unit] += int(width) * len(rows)
    return used, +slots
