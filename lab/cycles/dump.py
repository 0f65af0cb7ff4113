"""Turns the files that the TPU compiler dumped for one program into a row."""

import collections
import dataclasses
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from lab.cycles import bounds, listing, machine, prefetch, timeline
from lab.cycles.blocks import Code
from lab.cycles.chips import Chip
from lab.cycles.replay import Replay
from lab.cycles.row import Loop, Row
from lab.cycles.timeline import Timeline

# The schedule has an empty bundle for each cycle that the compiler expects the core to wait.
# The final listing leaves those waits to the hardware.
FINAL, SCHEDULE = "final_bundles", "packed-bundles-post-ra"
# The passes whose dumps are read. Writing the other seventy would triple the time to compile.
PASSES = f"{FINAL}|{SCHEDULE}|final_hlo-static|deduplication-map"
TOP_LEVEL = "TLP"
HLO, TABLES = "hlo.txt", "tables.json"

# The pass's number comes after the op's name in libtpu 0.0.48, and before it in later ones.
_FILE = re.compile(rf"\d+-(?:\d+-)?(.+?)(?:-\d+)?-({PASSES}).*\.txt")
_HLO_OP = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(", re.MULTILINE)
_FREE_HLO_OPS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_VMEM = re.compile(r'"used_scoped_memory_configs":\[[^\]]*?"memory_space":"1"[^}]*?"size":"(\d+)"')
_LEFT_OUT = {
    r" (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[\w-]*\(": (
        "transfers between chips are left out"
    ),
    '"sparsecore"': "work that XLA gives to a SparseCore is left out",
}
_UNIT_COUNTS = {"MXU": len(machine.MXU_LATENCY), "XLU": 2, "EUP": 1}


def complete(folder: Path, hlo: str, launches: Sequence[prefetch.Launch]) -> None:
    """Adds what the compiler does not dump: the program, and its kernels' known operands."""
    tables = prefetch.tables_by_op(hlo, launches)
    (folder / HLO).write_text(hlo)
    (folder / TABLES).write_text(json.dumps(tables))


class Dump:
    """One program's folder, after `complete`."""

    def __init__(self, folder: Path, chip: Chip) -> None:
        self.hlo, self.chip = (folder / HLO).read_text(), chip
        self.files: dict[str, dict[str, Path]] = collections.defaultdict(dict)
        for path in sorted(folder.iterdir()):
            match = _FILE.fullmatch(path.name)
            if match and "<" not in match[1] and "schedule-analysis" not in path.name:
                self.files[match[2]][match[1]] = path
        codes = {
            op: Code(listing.parse(path.read_text(), vectors=chip.has_issue_model), chip)
            for op, path in self.files[FINAL if chip.has_issue_model else SCHEDULE].items()
        }
        if TOP_LEVEL not in codes:
            raise LookupError("this libtpu wrote no listing of the program's top level")
        self.top = codes.pop(TOP_LEVEL)
        # The compiler emits code for only one of a set of equal ops.
        emitted = {op: op for op in codes}
        for path in self.files["deduplication-map"].values():
            emitted |= {op: kept for op, kept in _duplicates(path.read_text()) if kept in codes}
        self.ops = {op: (kept, codes[kept]) for op, kept in emitted.items()}
        self.tables = {
            op: {int(index): words for index, words in tables.items()}
            for op, tables in json.loads((folder / TABLES).read_text()).items()
        }

    def simulate(self, trips: int = 1, chip: Chip | None = None) -> Timeline:
        """`chip` may differ from the dump's in its fitted constants."""
        return timeline.simulate(chip or self.chip, self.top, self.ops, self.tables, trips)

    def row(self, name: str, trips: int = 1) -> Row:
        shared = collections.Counter(self.ops.values())
        opcodes = [
            (opcode, count)
            for (_, code), count in shared.items()
            for opcode in re.findall(r"= (dma\S+|\S+\.xlu\S+)", code.listing.text())
        ]
        copies = re.findall(r"= (dma\S+)", self.top.listing.text())
        paths = [self.files["final_hlo-static"][op] for op, _ in self.ops.values()]
        used, widths, bundles = _slots(paths)
        row = Row(
            name,
            self.chip.name,
            bundles=bundles,
            xlu_ops=sum(count for opcode, count in opcodes if machine.is_xlu_submission(opcode)),
            spills=used["VSTORE:SPILL"],
            fills=used["VLOAD:FILL"],
            vmem_bytes=max(map(int, _VMEM.findall(self.hlo)), default=0),
            # Every program's top level also fetches its table of buffers into SMEM.
            dmas=sum(count for opcode, count in opcodes if _is_dma(opcode))
            + sum(_is_dma(x) and "smem" not in x for x in copies),
            hlo_ops=sum(
                op not in _FREE_HLO_OPS for op in _HLO_OP.findall(self.hlo.partition("\nENTRY ")[2])
            ),
            units={
                unit: round(used[unit] / (width * bundles), 3)
                for unit, width in widths.items()
                if ":" not in unit and width * bundles
            },
        )
        row = _with_times(row, self.simulate(trips), widths, trips)
        row.notes.extend(
            note for pattern, note in _LEFT_OUT.items() if re.search(pattern, self.hlo)
        )
        return row


def _with_times(row: Row, call: Timeline, slots: dict[str, int], trips: int) -> Row:
    firsts = {run.name: run.replays[0] for run in reversed(call.runs)}
    loops = [loop for op, each in reversed(firsts.items()) for loop in _loops(op, each)]
    if not all(each.finished for each in call.replays):
        note = "too many iterations to follow: see the loops' cycles per iteration"
        return dataclasses.replace(row, loops=loops, notes=[note])
    stalls, busy = call.stalls(), collections.Counter[str]()
    for run, calls in call.runs.items():
        for timing, count in run.replays[0].visits.items():
            for unit, cycles in timing.busy.items():
                busy[unit[:3].upper()] += cycles * count * calls
    by_op: dict[str, float] = collections.defaultdict(float)
    for op, run in call.calls:
        by_op[op] += run.cycles / call.chip.megahertz
    utilization, accuracy = bounds.utilization(call, slots), call.chip.accuracy
    units = _UNIT_COUNTS if call.chip.has_issue_model else {}
    return dataclasses.replace(
        row,
        microseconds=round(call.microseconds, 3),
        bound=max(utilization, key=utilization.__getitem__),
        utilization=utilization,
        op_microseconds={op: round(each, 3) for op, each in by_op.items()},
        error=accuracy._asdict() if accuracy else None,
        cycles=stalls.total(),
        stalls=dict(stalls.most_common()),
        busy={unit: round(busy[unit] / (n * stalls.total()), 3) for unit, n in units.items()},
        loops=loops,
        notes=_assumptions(call, [call.top, *firsts.values()], trips),
    )


def _assumptions(call: Timeline, replays: list[Replay], trips: int) -> list[str]:
    chip, notes = call.chip, []
    if not chip.accuracy:
        notes.append(f"unchecked: no measurement on a {chip.name} was available")
    if unknown := sum(not loop.known for each in replays for loop in each.loops.values()):
        notes.append(f"{unknown} loop(s) of unknown length counted as {trips} iteration(s)")
    if guessed := sum(len(each.guessed_branches) for each in replays[1:]):
        notes.append(f"{guessed} branch(es) depend on the inputs: the guarded code is counted")
    if tests := sum(each.code.float_tests for each in replays[1:]):
        notes.append(f"{tests} test(s) of float data, such as for overflow, take it to be 0")
    if any(each.unknown_dmas for each in replays[1:]):
        notes.append("DMAs whose size depends on the inputs are left out")
    return notes


def _loops(op: str, replay: Replay) -> list[Loop]:
    return [
        Loop(
            op,
            span.first,
            span.last - span.first + 1,
            sum(outer.first <= span.first and span.last < outer.last for outer in replay.loops),
            len(loop.iterations),
            sum(loop.iterations),
            statistics.median_high(loop.iterations),
            loop.known,
        )
        for span, loop in replay.loops.items()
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


def _slots(paths: list[Path]) -> tuple[collections.Counter[str], dict[str, int], int]:
    """For each unit, the slots used and the slots in a bundle; and the number of bundles."""
    used: collections.Counter[str] = collections.Counter()
    widths, bundles = {}, 0
    for path, copies in collections.Counter(paths).items():
        _, header, capacities, _, *lines = path.read_text().splitlines()
        units = header.replace("MATMUL", "MXU").split(", ")  # its name in later libtpus
        widths = dict(zip(units, map(int, capacities.split()), strict=True))
        for line, count in collections.Counter(filter(str.strip, lines)).items():
            bundles += count * copies
            for unit, slots in zip(widths, line.split(), strict=True):
                used[unit] += int(slots) * count * copies
    return used, widths, bundles
