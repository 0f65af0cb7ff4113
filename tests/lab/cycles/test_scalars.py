"""The translated scalar code computes what 32-bit hardware does."""

import numpy as np
import pytest

from lab.cycles import scalars
from lab.cycles.listing import Instruction
from lab.cycles.scalars import UNKNOWN, Statement

EDGES = [0, 1, 31, 2**31 - 1, 2**31, 2**32 - 1]


def run(opcode, *values, kind="s"):
    translator = scalars.Translator()
    operands = ", ".join(f"%{kind}{i}_{kind}{i}" for i in range(len(values)))
    code = translator.compile([[translator.statement(Instruction("%s9_s9", opcode, operands))]])
    registers = translator.namespace({}) | {f"{kind}{i}": x for i, x in enumerate(values)}
    exec(code, registers)
    return registers["s9"]


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("sadd.s32", np.add),
        ("ssub.s32", np.subtract),
        ("smul.u32", np.multiply),
        ("sxor.u32", np.bitwise_xor),
        ("smin.u32", np.minimum),
        ("smax.s32", np.maximum),
        ("scmp.lt.s32.totalorder", np.less),
        ("scmp.ge.u32.totalorder", np.greater_equal),
        ("sshll.u32", np.left_shift),
        ("sshrl.u32", np.right_shift),
        ("sshra.s32", np.right_shift),
    ],
)
def test_arithmetic_wraps_and_an_unknown_operand_spreads(opcode, expected):
    values = np.array([*EDGES, *np.random.default_rng(0).integers(2**32, size=4)], np.uint32)
    left, right = (x.ravel() for x in np.meshgrid(values, values))
    right = right % 32 if "ssh" in opcode else right
    kind = np.int32 if ".s32" in opcode else np.uint32
    results = expected(left.view(kind), right.view(kind)).astype(np.uint32)
    assert [run(opcode, int(a), int(b)) for a, b in zip(left, right, strict=True)] == list(results)
    assert run(opcode, UNKNOWN, 1) is UNKNOWN and run(opcode, 1, UNKNOWN) is UNKNOWN


def test_one_known_predicate_can_settle_a_result():
    assert run("por", UNKNOWN, True, kind="p") is True
    assert run("pnand", False, UNKNOWN, kind="p") is True
    assert run("por", UNKNOWN, False, kind="p") is UNKNOWN


def test_only_dead_code_is_removed():
    step, dead, used = (
        Statement("s1", "s1 + 1"),
        Statement("s2", "s2 + s1"),
        Statement(None, "f(s1)"),
    )
    kept = scalars.without_dead_code({0: [[used], [step, dead]]}, {0: [0]})
    assert kept == {0: [[used], [step]]}
