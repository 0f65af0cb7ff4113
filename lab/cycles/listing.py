"""Reads one of the TPU compiler's listings: one VLIW bundle a line."""

import dataclasses
import re
from typing import NamedTuple

_OPERAND_LABEL = re.compile(r"/\*\w+=\*/")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_BUNDLE = re.compile(r"^ *(?:0|0x[0-9a-f]+) +(?:[A-Z]{2})? *: *>* *\{(.*)\}(.*)$", re.MULTILINE)
_INSTRUCTION = re.compile(r"(%\w+) = (\S+)([^;]*)")
_SCALAR = re.compile(r"(%[sp]\w+|%\d+(?= = (?:s|dma|vsyncadd|inlined_call))) = (\S+)([^;]*)")
_GUARD = re.compile(r"\((!?)(%p\w+)\)")
_REGISTER = re.compile(r"%[a-z]+\d+_((?:vm|v|s|p)\d+)\b")
_REGION_START = re.compile(r"Start(?:/End empty)? region (\d+)")
_CALLEE = re.compile(r"/\* %(\S+) = ")
# Names for values that cost no instruction.
_ALIASES = ("sphi", "vphi", "pphi", "vmphi", "int_to_ptr", "compiler-scheduling-barrier")
CORE_ID = "@core"
CALL = "@call:"
REMAINDER = "@remainder"


class Instruction(NamedTuple):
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
    lines: list[str]  # each bundle's text, without comments
    regions: dict[int, int]  # region -> its first bundle

    def target(self, branch: Instruction) -> int:
        if number := re.search(r"bundleno = (\d+)", branch.operands):
            return int(number[1])
        region = int(branch.operands.rpartition("$region")[2].split()[0])
        return self.regions.get(region, len(self.bundles))  # an empty one at the end is not listed

    def text(self, start: int = 0, stop: int | None = None) -> str:
        return "\n".join(self.lines[start:stop])


def register(name: str) -> str | None:
    """The physical register in a value's name: v0 in %v19_v0."""
    match = _REGISTER.fullmatch(name)
    return match[1] if match else None


def parse(text: str, vectors: bool = True) -> Listing:
    """Without `vectors`, the bundles hold only the scalar unit's instructions, which are few."""
    pattern = _INSTRUCTION if vectors else _SCALAR
    listing = Listing([], [], {})
    for body, remarks in _BUNDLE.findall(_COMMENT.sub(_keep_facts, _OPERAND_LABEL.sub("", text))):
        if "@" in remarks:
            for region in re.findall(r"@(\d+)", remarks):
                listing.regions.setdefault(int(region), len(listing.lines))
        found = (x for x in pattern.findall(body) if not x[1].startswith(_ALIASES))
        listing.bundles.append(tuple(_instruction(*each) for each in found))
        listing.lines.append(body)
    return listing


def _keep_facts(comment: re.Match[str]) -> str:
    """What stands in for a comment: a few of them say things that the instruction does not."""
    text = comment[0]
    if callee := _CALLEE.match(text):
        return CALL + callee[1]
    if text.endswith("core id */"):
        return CORE_ID
    if text.startswith("/* kRem"):
        return REMAINDER
    return " ".join(f"@{region}" for region in _REGION_START.findall(text))


def _instruction(name: str, opcode: str, operands: str) -> Instruction:
    if "%p" in operands and (guard := _GUARD.search(operands)):
        rest = operands[: guard.start()] + operands[guard.end() :]
        return Instruction(name, opcode, rest.strip(), guard[2], bool(guard[1]))
    return Instruction(name, opcode, operands.strip())
