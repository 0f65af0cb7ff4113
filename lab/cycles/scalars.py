"""Runs a listing's scalar arithmetic, to learn which way each branch goes.

A value that comes from the kernel's inputs is unknown (None), and so is what depends on it.
"""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, Sequence

from lab.cycles.listing import CORE_ID, Instruction, register

type Value = int | None

_WORD = 1 << 32
_NUMBER = r"(?<![\w.:])-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)(?![\w.])"
_TOKEN = re.compile(rf"!?%\w+|#\w+|\$0x[0-9a-f]+|{_NUMBER}")
_NAME = re.compile(r"%[sp]\d+_[sp]\d+")
_ALLOCATION_SPACING = 1 << 20  # words; more than all of SMEM


def _signed(x: int) -> int:
    return x - _WORD if x >= _WORD // 2 else x


def _comparison(compare: Callable[[int, int], bool], signed: bool) -> Callable[[int, int], int]:
    return lambda a, b: int(compare(_signed(a), _signed(b)) if signed else compare(a, b))


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "smov": lambda a: a,
    "pmov": lambda a: a,
    "pneg": lambda a: 1 - a,
    "sadd.s32": operator.add,
    "ssub.s32": operator.sub,
    "smul.u32": operator.mul,
    "smulhi.u32": lambda a, b: a * b >> 32,
    "sand.u32": operator.and_,
    "sor.u32": operator.or_,
    "sxor.u32": operator.xor,
    "sshll.u32": lambda a, b: a << min(b, 32),
    "sshrl.u32": operator.rshift,
    "sshra.s32": lambda a, b: _signed(a) >> b,
    "smin.u32": min,
    "smax.u32": max,
    "sclz": lambda a: 32 - a.bit_length(),
    "scalar_lea.smem": operator.add,
    **{
        f"scmp.{name}.{kind}32.totalorder": _comparison(getattr(operator, name), kind == "s")
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for kind in "su"
    },
}


def _either(a: Value, b: Value) -> Value:
    return 1 if a or b else None if a is None or b is None else 0


def _not_both(a: Value, b: Value) -> Value:
    return 1 if a == 0 or b == 0 else None if a is None or b is None else 0


def _select(choice: Value, a: Value, b: Value) -> Value:
    return (a if a == b else None) if choice is None else a if choice else b


# These can know their result without knowing every operand.
_PARTIAL: dict[str, Callable[..., Value]] = {
    "por": _either,
    "pnand": _not_both,
    "scalar_select": _select,
}


@dataclasses.dataclass(frozen=True, slots=True)
class Operation:
    name: str
    opcode: str
    writes: str | None
    operands: tuple[str | int, ...]  # registers, negated after a "!", and constants
    guard: str | None


class Scalars:
    """The scalar registers and SMEM. `assume(name)` settles a branch predicate that is unknown."""

    def __init__(self, assume: Callable[[str], Value]) -> None:
        self._registers: dict[str, Value] = {}
        self._memory: dict[int, Value] = {}
        self._allocations: dict[str, int] = {}
        self._assume = assume

    def prepare(self, bundle: Iterable[Instruction]) -> list[Operation]:
        """The instructions of a bundle that write a scalar register, a predicate or SMEM."""
        return [
            self._operation(each)
            for each in bundle
            if each.opcode == "sst" or _NAME.fullmatch(each.name)
        ]

    def holds(self, guard: str | None) -> Value:
        return 1 if guard is None else self._read(guard)

    def run(self, bundle: Sequence[Operation]) -> None:
        updates = []
        for each in bundle:
            runs = self.holds(each.guard)
            if runs == 0:
                continue
            values = [x if isinstance(x, int) else self._read(x) for x in each.operands]
            if each.opcode == "sst":
                if (address := _address(values[:-1])) is not None:
                    self._memory[address] = values[-1] if runs else None
            elif each.writes:
                value = self._evaluate(each.opcode, values) if runs else None
                updates.append((each.writes, self._assume(each.name) if value is None else value))
        self._registers.update(updates)

    def _evaluate(self, opcode: str, values: list) -> Value:
        if opcode in _PARTIAL:
            return _PARTIAL[opcode](*values)
        if opcode == "sld":
            address = _address(values)
            return None if address is None else self._memory.get(address)
        if opcode not in _ARITHMETIC or None in values:
            return None
        try:
            return _ARITHMETIC[opcode](*values) % _WORD
        except TypeError:  # a form of the instruction with other operands
            return None

    def _read(self, name: str) -> Value:
        if name[0] != "!":
            return self._registers.get(name)
        value = self._registers.get(name[1:])
        return None if value is None else 1 - value

    def _operation(self, each: Instruction) -> Operation:
        if CORE_ID in each.operands:  # the estimate follows the first core
            return Operation(each.name, "smov", each.writes, (0,), guard_of(each))
        operands = tuple(self._operand(token) for token in _TOKEN.findall(each.operands))
        opcode = "smov" if each.opcode.startswith("smov") else each.opcode  # typed in jax 0.12
        if opcode == "smov" and len(operands) == 3:  # (predicate, old value), new value
            opcode, operands = "scalar_select", (operands[0], operands[2], operands[1])
        if opcode in _PARTIAL and len(operands) != (3 if opcode == "scalar_select" else 2):
            opcode = "unknown"
        return Operation(each.name, opcode, each.writes, operands, guard_of(each))

    def _operand(self, token: str) -> str | int:
        if token[0] == "#":
            number = self._allocations.setdefault(token, len(self._allocations) + 1)
            return number * _ALLOCATION_SPACING
        if token[0] in "!%":
            return "!" * (token[0] == "!") + (register(token.lstrip("!")) or "unknown")
        if token[0] == "$":
            return int(token[1:], 16) % _WORD
        return int(token) % _WORD if token.lstrip("-").isdigit() else "unknown"  # a float


def guard_of(instruction: Instruction) -> str | None:
    if instruction.guard is None:
        return None
    return "!" * instruction.negated + (register(instruction.guard) or "unknown")


def _address(parts: list) -> Value:
    return None if None in parts else sum(parts)
