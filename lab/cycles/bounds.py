"""What bounds a call: the share of its time that each resource would need on its own."""

import collections
import re
from collections.abc import Mapping

from lab.cycles import machine
from lab.cycles.blocks import Block, Code
from lab.cycles.timeline import Timeline

_OPCODE = re.compile(r"= (v[\w.\[\]]+)( \[vmem:\[#allocation\d+_spill)?")
_NOT_VALU = ("vpop", "vmat", "vphi", "vmphi", "vsync", "vwait", "vtrace", "vset", "vdwg")


def utilization(timeline: Timeline, slots: Mapping[str, int]) -> dict[str, float]:
    """`slots` says how many instructions of each unit a bundle holds."""
    cycles: dict[str, float] = collections.defaultdict(float)
    for run, calls in timeline.runs.items():
        slowest = max(run.replays, key=lambda each: each.clock)
        visits: collections.Counter[Block] = collections.Counter()
        for timing, count in slowest.visits.items():
            visits[timing.block] += count * calls
        for block, count in visits.items():
            for unit, held in _held(slowest.code, block).items():
                cycles[unit] += held * count / slots[unit.partition(":")[0]]
        cycles["waiting"] += slowest.waited * calls
    needed = {
        "memory": max(timeline.hbm_cycles, cycles["waiting"] + timeline.top.waited),
        "MXU": cycles["MXU"],
        "vector unit": max(cycles[unit] for unit in ("VALU", "EUP", "XLU", "VLOAD", "VSTORE")),
        "spills": max(cycles["VLOAD:FILL"], cycles["VSTORE:SPILL"]),
    }
    return {name: round(min(each / max(timeline.cycles, 1), 1), 3) for name, each in needed.items()}


def _held(code: Code, block: Block) -> collections.Counter[str]:
    """For each unit, the cycles of one of its slots that the block takes."""
    chip, held = code.chip, collections.Counter[str]()
    found = collections.Counter(_OPCODE.findall(code.listing.text(block.start, block.end)))
    for (opcode, spill), count in found.items():
        if opcode.startswith("vmatmul"):
            held["MXU"] += count * chip.matmul_cycles // (2 if ".f32" in opcode else 1)
        elif machine.is_xlu_submission(opcode):
            held["XLU"] += count * chip.xlu_cycles
        elif opcode.startswith(machine.EUP):
            held["EUP"] += count * (machine.EUP_INTERVAL if chip.has_issue_model else 1)
        elif opcode.startswith("vld"):
            held["VLOAD:FILL" if spill else "VLOAD"] += count
        elif opcode.startswith("vst") and not opcode.startswith("vstv"):
            held["VSTORE:SPILL" if spill else "VSTORE"] += count
        elif not opcode.startswith(_NOT_VALU):
            held["VALU"] += count
    return held
