"""The issue model on small listings, where the published latencies give the answer directly."""

import numpy as np
import pytest

from lab.cycles import chips, listing, machine
from lab.cycles.blocks import Code
from lab.cycles.core import Core
from lab.cycles.dma import Engine
from lab.cycles.replay import Replay, replay_alone, run_together


def parse(*bundles):
    """A bundle may end in `@N`, which makes it the start of region N."""
    lines = []
    for at, text in enumerate(bundles):
        body, _, region = text.partition("@")
        remark = f" /* Start region {region} */" if region else ""
        lines.append(f"  {at:#x}   :  {{ {body} }}{remark}")
    return listing.parse("\n".join(lines))


def needs(*bundles):
    return [[machine.needs(each) for each in bundle] for bundle in parse(*bundles).bundles]


def distance(*bundles):
    """Cycles from the issue of the first bundle to that of the last."""
    core = Core()
    core.issue(needs(*bundles))
    return core.now - 1


USE = "%v9_v9 = vmov %v1_v1"
REDUCE, POP = "%1 = vmax.xlane.f32.xlu0 %v0_v0", "%v1_v1 = vpop.xlane.xlu0 %1"
EXP = "%1 = vpow2.f32 %v0_v0"
STORE = "%1 = vst [vmem:[#allocation2 + $0x8] sm:$0xff] %v0_v0"


@pytest.mark.parametrize(
    ("first", "second", "cycles"),
    [
        ("%v1_v1 = vadd.s32 %v0_v0, %v0_v0", USE, 1),
        ("%v1_v1 = vmax.f32 %v0_v0, %v0_v0", USE, 1),
        ("%v1_v1 = vmul.f32 %v0_v0, %v0_v0", USE, 2),
        ("%v1_v1 = vpack.c.bf16 %v0_v0, %v0_v0", USE, 2),
        ("%v2_v2 = vmul.f32 %v0_v0, %v0_v0", USE, 1),
        (EXP, "%v1_v1 = vpop.eup %1", 7),
        (EXP, EXP, 2),
        (REDUCE, POP, 79),
        (REDUCE, REDUCE, 8),
        (REDUCE, REDUCE.replace("xlu0", "xlu1"), 1),
        ("%1 = vrot.lane.b32.xlu1 %v0_v0, %s0_s0", "%v1_v1 = vpop.permute.xlu1 %1", 69),
        ("%1 = vmatmul.f32.gmra.mxu0 %v0_v0", "%v1_v1 = vpop.f32.mrf.mxu0", 83),
        ("%1 = vmatmul.f32.gmra.mxu3 %v0_v0", "%v1_v1 = vpop.f32.mrf.mxu3", 101),
        ("%1 = vmatmul.f32.gmra.mxu0 %v0_v0", "%2 = vmatmul.f32.gmra.mxu0 %v0_v0", 8),
        (STORE, "%v1_v1 = vld [vmem:[#allocation2 + $0xf] sm:$0x1]", 7),
        (STORE, "%v1_v1 = vld [vmem:[#allocation2] sm:$0xff]", 1),
        ("%1 = vpush %v0_v0", "%s1_s1 = spop %1", 42),
        ("%s1_s1 = sld [smem:[#allocation1]]", "%s2_s2 = sadd.s32 1, %s1_s1", 4),
        ("%1 = cld [cmem:[#allocation3] sm:$0xff]", "%v1_v1 = vpop.crf %1", 53),
    ],
)
def test_published_latencies_and_intervals(first, second, cycles):
    assert distance(first, second) == cycles


def test_independent_work_hides_a_wait():
    assert distance(REDUCE, *[USE] * 50, POP) == 79
    assert distance(REDUCE, *[USE] * 100, POP) == 101


def test_results_leave_a_queue_in_order():
    assert distance(REDUCE, REDUCE, POP, POP) == 8 + 79


def test_scalar_work_runs_ahead_of_a_vector_wait_until_the_queue_is_full():
    scalar = ["%s2_s2 = sadd.s32 1, %s2_s2"] * 60
    assert distance(REDUCE, POP, *[USE] * 10, *scalar) == 79 + 10
    # The 20th entry behind the pop gets in when the pop's is released.
    assert distance(REDUCE, POP, *[USE] * 20, *scalar) == 79 + 10 + 60


@pytest.mark.parametrize("seed", range(20))
def test_a_core_resumes_from_its_state(seed):
    rng = np.random.default_rng(seed)
    pool = [USE, REDUCE, POP, EXP, "%v0_v0 = vpop.eup %1", STORE, "%v0_v0 = vmul.f32 %v1_v1, 2.0"]
    pool += ["%1 = vpush %v0_v0", "%s1_s1 = spop %1", "%s1_s1 = sld [smem:[#allocation1]]"]
    body = needs(*rng.choice(pool, rng.integers(3, 40)))
    fresh, state, total = Core(), None, 0
    for _ in range(12):
        spent = fresh.issue(body)
        resumed = Core(state)
        assert resumed.issue(body) == spent
        state = resumed.state()
        total += spent.total()
    assert fresh.now == total


def loop(bound):
    code = parse(
        f"%s0_s0 = smov 0  ;;  %s1_s1 = {bound}",
        f"{REDUCE}  ;;  %s2_s0 = sadd.s32 1, %s0_s0 @1",
        f"{POP}  ;;  %p3_p0 = scmp.ge.s32.totalorder %s2_s0, %s1_s1",
        "%4 = sbr.rel (!%p3_p0) target bundleno = 1 (0x1), region = 1 $region1",
        USE,
    )
    (found,) = replay_alone(Code(code, chips.TABLE["v4"]), trips=3).loops.values()
    return found


def test_a_loop_runs_as_often_as_its_scalars_say():
    found = loop("smov 7")
    assert found.known and found.iterations[1:] == [81] * 6


@pytest.mark.parametrize(
    "bound", ["sld [smem:[#allocation1]]", "smov 6.1035156e-05", "smov 1e+09", "smov -inf"]
)
def test_a_loop_bounded_by_an_input_or_a_float_runs_the_assumed_trips(bound):
    found = loop(bound)
    assert not found.known and len(found.iterations) == 3


def test_the_first_bundle_may_read_an_operand_and_reuse_its_register():
    operand = (
        "%s0_s0 = inlined_call_operand.<no memory space> [shape: s32[], index: 0, kind: input]"
    )
    code = parse(
        f"%s1_s0 = smov 0  ;;  %s2_s1 = smov %s0_s0  ;;  {operand}",
        "%s3_s0 = sadd.s32 1, %s1_s0 @1",
        "%p4_p0 = scmp.ge.s32.totalorder %s3_s0, %s2_s1",
        "%5 = sbr.rel (!%p4_p0) target = $region1",
        USE,
    )
    chip = chips.TABLE["v4"]
    replay = Replay(Code(code, chip), Engine(chip), tables={0: [9]})
    run_together([replay], replay.engine)
    assert [len(loop.iterations) for loop in replay.loops.values()] == [9]
