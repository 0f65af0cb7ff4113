"""Reads the TPU compiler's `final_bundles` listing: one VLIW bundle a line."""

from __future__ import annotations

import dataclasses
import re

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_BUNDLE = re.compile(r"^ *(?:0|0x[0-9a-f]+) +(?:[A-Z]{2})? *: *>* *\{(.*)\}(.*)$", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(%\w+) = (\S+)(.*)", re.DOTALL)
_GUARD = re.compile(r"\((!?)(%p\w+)\)")
_REGISTER = re.compile(r"%[a-z]+\d+_((?:vm|v|s|p)\d+)\b")
_REGION_START = re.compile(r"Start(?:/End empty)? region (\d+)")
_CALLEE = re.compile(r"/\* %(\S+) = ")
# Names for values that cost no instruction.
_ALIASES = ("sphi", "vphi", "pphi", "vmphi", "int_to_ptr", "compiler-scheduling-barrier")
CORE_ID = "@core"


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    name: str  # of its result, such as %v19_v0
    opcode: str
    operands: str
    guard: str | None = None  # the name of the predicate that it runs under
    negated: bool = False

    @property
    def writes(self) -> str | None:
        return register(self.name)

    @property
    def reads(self) -> list[str]:
        return _REGISTER.findall(self.operands)


type Bundle = tuple[Instruction, ...]


@dataclasses.dataclass(frozen=True)
class Listing:
    bundles: list[Bundle]
    regions: dict[int, int]  # region -> its first bundle

    def target(self, branch: Instruction) -> int:
        return self.regions[int(branch.operands.rpartition("$region")[2].split()[0])]


def register(name: str) -> str | None:
    """The physical register in a value's name: v0 in %v19_v0."""
    match = _REGISTER.fullmatch(name)
    return match[1] if match else None


def parse(text: str) -> Listing:
    bundles: list[Bundle] = []
    regions: dict[int, int] = {}
    for body, remarks in _BUNDLE.findall(_COMMENT.sub(_keep_facts, text)):
        for region in re.findall(r"@(\d+)", remarks):
            regions.setdefault(int(region), len(bundles))
        found = (_instruction(part) for part in body.split(";;"))
        bundles.append(tuple(each for each in found if each))
    return Listing(bundles, regions)


def _keep_facts(comment: re.Match[str]) -> str:
    """What stands in for a comment: a few of them say things that the instruction does not."""
    text = comment[0]
    if callee := _CALLEE.match(text):
        return f"@call:{callee[1]}"
    if text == "/* core id */":
        return CORE_ID
    return " ".join(f"@{region}" for region in _REGION_START.findall(text))


def _instruction(text: str) -> Instruction | None:
    match = _INSTRUCTION.match(text)
    if not match or match[2].startswith(_ALIASES):
        return None
    name, opcode, operands = match.groups()
    if guard := _GUARD.search(operands):
        rest = operands[: guard.start()] + operands[guard.end() :]
        return Instruction(name, opcode, rest.strip(), guard[2], bool(guard[1]))
    return Instruction(name, opcode, operands.strip())
