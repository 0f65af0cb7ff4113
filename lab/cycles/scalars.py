"""Translates a listing's scalar instructions into Python, which finds its branches and its DMAs.

A call runs millions of them, so each basic block is compiled once, without the arithmetic that
nothing depends on. Registers are variables. Only numbers and register names reach the code.
"""

from __future__ import annotations

import collections
import operator
import re
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import NamedTuple

from lab.cycles.listing import CORE_ID, REMAINDER, Instruction, register

WORD = (1 << 32) - 1
_SIGN = 1 << 31
_NUMBER = r"(?<![\w.:])-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)(?![\w.])"
_TOKEN = re.compile(rf"!?%\w+|#\w+|\$0x[0-9a-f]+|{_NUMBER}")
_VARIABLE = re.compile(r"\b(?:[sp]|spill|division)\d+\b")
_SPILL = re.compile(r"\[smem:\[#allocation(\d+)_spill\]\]")
_SMEM_WORDS = 1 << 18


class Unknown:
    """A value that comes from data. So does whatever is computed from it. As a guard, it holds."""

    def _absorb(self, _: object) -> Unknown:
        return self

    def __or__(self, other: object) -> Unknown | bool:
        return True if other is True else self

    def __and__(self, other: object) -> Unknown | bool:
        return False if other is False else self

    __ror__, __rand__ = __or__, __and__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __xor__ = __rxor__ = _absorb
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __getitem__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _absorb  # type: ignore[assignment]
    __hash__ = object.__hash__


UNKNOWN = Unknown()
type Value = int | Unknown


def _select(predicate: str, if_true: str, if_false: str) -> str:
    return (
        f"({if_true} if {predicate} is True else {if_false} if {predicate} is False "
        f"else common({if_true}, {if_false}))"
    )


def _if_known(expression: str) -> str:
    return f"(U if {{0}} + {{1}} is U else {expression})"


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXPRESSIONS = {
    "smov": "{0}",
    "pneg": "{0} ^ True",
    "por": "{0} | {1}",
    "pnand": "{0} & {1} ^ True",
    "scalar_select": _select("{0}", "{1}", "{2}"),
    "sadd.s32": f"{{0}} + {{1}} & {WORD}",
    "ssub.s32": f"{{0}} - {{1}} & {WORD}",
    "smul.u32": f"{{0}} * {{1}} & {WORD}",
    "smulhi.u32": "{0} * {1} >> 32",
    "sc.u32": f"{{0}} + {{1}} > {WORD}",
    "sand.u32": "{0} & {1}",
    "sor.u32": "{0} | {1}",
    "sxor.u32": "{0} ^ {1}",
    "sshll.u32": f"{{0}} << ({{1}} & 63) & {WORD}",
    "sshrl.u32": "{0} >> {1}",
    "sshra.s32": f"({{0}} ^ {_SIGN}) - {_SIGN} >> {{1}} & {WORD}",
    "smin.u32": _if_known("min({0}, {1})"),
    "smax.u32": _if_known("max({0}, {1})"),
    "smin.s32": _if_known(f"min({{0}} ^ {_SIGN}, {{1}} ^ {_SIGN}) ^ {_SIGN}"),
    "smax.s32": _if_known(f"max({{0}} ^ {_SIGN}, {{1}} ^ {_SIGN}) ^ {_SIGN}"),
    "sclz": "(U if {0} is U else 32 - ({0}).bit_length())",
    "scalar_lea": f"{{0}} + {{1}} & {WORD}",
    **{f"scmp.{name}.u32.totalorder": f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    **{
        f"scmp.{name}.s32.totalorder": f"{{0}} ^ {_SIGN} {sign} {{1}} ^ {_SIGN}"
        for name, sign in _COMPARISONS.items()
    },
}


class Statement(NamedTuple):
    """`writes = code`, or with no `writes`, code that is run for its effect."""

    writes: str | None
    code: str

    @property
    def reads(self) -> list[str]:
        return _VARIABLE.findall(self.code)


type Step = list[Statement]  # one bundle's: they all read before any of them writes


class Translator:
    """For one listing. The code may use `core`, `operands` and `smem`, and what `namespace` has."""

    def __init__(self) -> None:
        self._allocations: dict[str, int] = {}
        self._pops: collections.Counter[str] = collections.Counter()
        self.variables: set[str] = set()

    def statement(self, each: Instruction) -> Statement | None:
        """For an instruction that writes a scalar register, a predicate or SMEM."""
        spill = _SPILL.search(each.operands) if "_spill" in each.operands else None
        if each.opcode == "sst":
            *address, value = self.operands(each)
            if not spill:
                return self.effect(each, f"store({' + '.join(address)}, {value}, {guard(each)})")
            writes: str | None = f"spill{spill[1]}"
        elif each.opcode == "sdivrem.u32":
            writes, (a, b) = f"division{each.name[1:]}", self.operands(each)
            results = "({0} % {1},)" if REMAINDER in each.operands else "divmod({0}, {1})"
            value = _if_known(results).format(a, f"({b} or 1)")
        elif each.name[1] not in "sp" or (writes := each.writes) is None:
            return None
        else:
            value = f"spill{spill[1]}" if spill else self._expression(each)
        if each.guard:
            value = f"pick({guard(each)}, {value}, {writes})"
        return Statement(writes, value)

    def effect(self, each: Instruction, code: str) -> Statement:
        return Statement(None, f"if {guard(each)}: {code}" if each.guard else code)

    def operands(self, each: Instruction) -> list[str]:
        """One for each token. An address such as [#allocation2 + $0x1] is two."""
        return [self._operand(token) for token in _TOKEN.findall(each.operands)]

    def arguments(self, each: Instruction) -> list[str]:
        """One for each comma-separated operand."""
        parts = re.sub(r"\[thread:[^\]]*\]", "", each.operands).strip(" ,").split(",")
        return [" + ".join(map(self._operand, _TOKEN.findall(part))) or "U" for part in parts]

    def namespace(self, smem: dict[Value, Value]) -> dict[str, object]:
        def store(address: Value, value: Value, certain: Value) -> None:
            if address is not UNKNOWN:
                smem[address] = UNKNOWN if certain is UNKNOWN else value

        functions = {"store": store, "load": smem.get, "common": _common, "pick": _pick}
        return {**dict.fromkeys([*self.variables, "U"], UNKNOWN), **functions}

    def compile(self, steps: Iterable[Step]) -> CodeType:
        lines = []
        for step in steps:
            lines += [each.code for each in step if not each.writes]
            if assigned := [each for each in step if each.writes]:
                targets, values = zip(*assigned, strict=True)
                lines.append(f"{', '.join(map(str, targets))} = {', '.join(values)}")
        source = "\n".join(lines)
        self.variables.update(_VARIABLE.findall(source))
        return compile(source, "<listing>", "exec")

    def _expression(self, each: Instruction) -> str:
        opcode = each.opcode
        if opcode.startswith("inlined_call_operand"):
            index = re.findall(r"index: (\d+)", each.operands)[0]
            return f"operands.get({index}, U)"
        if opcode == "sld" and CORE_ID in each.operands:
            return "core"
        if opcode == "spop.drf":  # a division's results come through a queue, the quotient first
            name = "division" + re.findall(r"%(\d+)", each.operands)[0]
            self._pops[name] += 1
            return f"{name}[{self._pops[name] - 1}]"
        operands = self.operands(each)
        if opcode == "sld":
            return f"load({' + '.join(operands)}, U)"
        if opcode == "pmov":
            return {"0": "False", "1": "True"}.get(operands[0], operands[0])
        if opcode.startswith(("smov", "scalar_lea")):  # their suffixes name a type or a memory
            opcode = opcode.partition(".")[0]
        if opcode == "smov" and len(operands) == 3:  # (predicate, old value), new value
            opcode, operands = "scalar_select", [operands[0], operands[2], operands[1]]
        try:
            return _EXPRESSIONS.get(opcode, "U").format(*operands)
        except IndexError:  # a form of the instruction with other operands
            return "U"

    def _operand(self, token: str) -> str:
        if token[0] == "#":
            number = self._allocations.setdefault(token, len(self._allocations))
            return str(_SIGN + number * _SMEM_WORDS & WORD)
        if token[0] in "!%":
            name = register(token.lstrip("!")) or "v"
            return "U" if name[0] == "v" else f"({name} ^ True)" if token[0] == "!" else name
        if token[0] == "$":
            return str(int(token[1:], 16) & WORD)
        return str(int(token) & WORD) if token.lstrip("-").isdigit() else "U"  # a float


def guard(each: Instruction) -> str:
    if each.guard is None:
        return "True"
    name = register(each.guard) or "U"
    return f"({name} ^ True)" if each.negated else name


def float_test(each: Instruction) -> bool | None:
    """The result of a comparison of floats if its data were 0; None for any other instruction."""
    match = re.match(r"scmp\.(eq|ne|lt|le|gt|ge)\.f32", each.opcode)
    if not match:
        return None
    values = (0.0 if x[0] in "%$" else float(x) for x in _TOKEN.findall(each.operands))
    return bool(getattr(operator, match[1])(*values))


def without_dead_code(
    blocks: dict[int, list[Step]], successors: dict[int, Sequence[int]]
) -> dict[int, list[Step]]:
    """Keeps the statements with an effect, and those that they depend on."""
    reads = {each: each.reads for steps in blocks.values() for step in steps for each in step}
    live: dict[int, set[str]] = {start: set() for start in blocks}
    kept: dict[int, list[Step]] = {}
    seen: dict[int, set[str]] = {}  # what was live after each block when it was last scanned
    changed = True
    while changed:
        changed = False
        for start, steps in reversed(blocks.items()):
            needed = set[str]().union(*(live.get(after, ()) for after in successors[start]))
            if seen.get(start) == needed:
                continue
            changed, seen[start], kept[start] = True, set(needed), []
            for step in reversed(steps):
                if step := [each for each in step if not each.writes or each.writes in needed]:
                    needed.difference_update(each.writes for each in step)
                    needed.update(*(reads[each] for each in step))
                    kept[start].append(step)
            live[start] = needed
    return {start: kept[start][::-1] for start in blocks}


def _common(a: Value, b: Value) -> Value:
    return a if (a == b) is True else UNKNOWN


def _pick(predicate: Value, if_true: Value, if_false: Value) -> Value:
    return (
        _common(if_true, if_false) if predicate is UNKNOWN else if_true if predicate else if_false
    )
