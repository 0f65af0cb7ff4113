"""The router's one list of faults, and which tokens of a case would show each."""

from collections.abc import Iterator
from functools import partial

import ml_dtypes
import numpy as np

from lab import faults
from lab.faults import Fault
from lab.ops.router.model import NEAR_TIE_ULPS, Model
from lab.verdicts.verdict import SURE_TO_SHOW
from npu_runner.core.signature import Arguments

IN_16_BITS = "scores"  # a pass lists this one in `blind_to_16_bit`
FIRST_TOKENS = 16  # most faults show on these, and the search ends


def _has_choice(right: Model, ordered: bool) -> bool:
    return right.experts > 1 and (right.k < right.experts or ordered)


def _has_one_weight(right: Model) -> bool:
    """Which is then always 1."""
    return right.renormalize and right.k + right.n_shared == 1


def _of_both_stages(right: Model) -> Iterator[Fault]:
    fix = f"pass scoring={right.scoring!r}. Ascend's default, norm_type=0, is softmax"
    by_rank_alone = right.bias is None and not right.top_groups < right.n_groups < right.experts
    blind_to = "" if _has_one_weight(right) and by_rank_alone else "scoring"
    others = [x for x in ("sigmoid", "softmax", "sqrtsoftplus") if x != right.scoring]
    for other in others:  # a pass answers for the likelier one
        what, is_likely = f"the gate is a {other}", other == others[0]
        yield Fault("wrong-scoring", what, fix, {"scoring": other}, blind_to * is_likely)
    if right.n_shared:
        yield Fault(
            *("shared-first", "the first columns are taken as the shared experts"),
            "they are the last",
            lambda given: {"logits": np.roll(given["logits"], -right.n_shared, axis=1)},
        )


def of_choice(right: Model, ordered: bool = True) -> Iterator[Fault]:
    matters = _has_choice(right, ordered)
    if matters and ordered and right.k > 1:  # `explain` finds a wrong order beside any other fault
        yield Fault(changes={"by_index": True}, blind_to="order")
    if right.bias is not None:
        fault = partial(Fault, fix=f"rank by {right.scoring}(logits) + bias")
        bias = partial(fault, blind_to="bias" * matters)
        yield bias("bias-ignored", "the bias is left out of the choice", changes={"bias": None})
        early = {"bias_on_logits": True}
        yield bias("bias-before-gate", "the bias is added to the logits", changes=early)
        yield fault("bias-subtracted", "the bias is subtracted", changes={"bias": -right.bias})
    if right.top_groups < right.n_groups:
        ways = {"top2": "its best two experts", "max": "its best expert", "sum": "all its experts"}
        right_way = ways.pop(right.group_score)
        fix = f"choose within {right.top_groups} groups, each scored by {right_way}"
        blind_to = "groups" * (matters and right.n_groups < right.experts)
        every = {"top_groups": right.n_groups}
        yield Fault("groups-ignored", "the groups are ignored", fix, every, blind_to)
        for way, how in ways.items():
            what, changes = f"a group is scored by {how}", {"group_score": way}
            yield Fault("group-score", what, fix, changes, blind_to * (way != "sum"))
    yield from _of_both_stages(right)
    halves = map(np.dtype, (np.float16, ml_dtypes.bfloat16))
    for dtype in sorted(halves, key=lambda x: x != right.logits.dtype):  # the likelier first
        what = f"experts are ranked by scores in {dtype}"
        fix = "compute the gate and add the bias in float32"
        blind_to = IN_16_BITS * (matters and dtype == right.logits.dtype)
        yield Fault("low-precision-scores", what, fix, {"score_dtype": dtype}, blind_to)


def of_weights(right: Model) -> Iterator[Fault]:
    if right.bias is not None:
        fix = "use the bias only to choose: weigh by the gates of the chosen logits"
        leak = partial(Fault, "bias-in-weights", "the bias leaks into the weights", fix)
        yield leak({"bias_in_weights": True}, "" if _has_one_weight(right) else "bias")
        yield leak({"bias_in_weights": True, "bias_on_logits": True})
    if right.n_shared:
        fix = "divide by the sum of all k + n_shared gates; npu_moe_gating_top_k sums only k"
        steps = ("shared_in_sum", "shared_divided", "shared_scaled")
        for count in (1, 2, 3):
            what = "the shared experts are left out of the sum"
            changes = dict.fromkeys(steps[:count], False)
            blind_to = "shared-experts" * (count == 1 and right.renormalize)
            yield Fault("shared-not-in-sum", what, fix, changes, blind_to)
        what, fix = "the shared weights are not scaled", "scale them like the others"
        yield Fault("scale-dropped", what, fix, {"shared_scaled": False})
    fix = "multiply every weight once by route_scale and once by global_scale"
    scales = {n: x for n in ("route_scale", "global_scale") if (x := getattr(right, n)) != 1}
    for names in [*zip(scales), *[scales] * (len(scales) == 2)]:
        what = f"the weights lack {' and '.join(names)}"
        yield Fault("scale-dropped", what, fix, dict.fromkeys(names, 1.0))
    for name, scale in scales.items():
        yield Fault("scale-twice", f"{name} is applied twice", fix, {name: scale**2})
    sums_to_one = right.scoring == "softmax" and right.k == right.experts
    what = f"the weights are {'not ' * right.renormalize}divided by their sum"
    fix, changes = f"pass renormalize={right.renormalize}", {"renormalize": not right.renormalize}
    yield Fault("renormalize", what, fix, changes, "" if sums_to_one else "renormalize")
    fix = "sum only the chosen and the shared"
    yield Fault("sum-over-all", "the sum is over all experts", fix, {"sum_over_all": True})
    for epsilon in (1e-20, 1e-12, 1e-9, 1e-8, 1e-6):
        what = f"an epsilon such as {epsilon:g} is added to the sum"
        yield Fault("epsilon-in-sum", what, "add none", {"epsilon": epsilon})
    yield from _of_both_stages(right)


def standard(right: Model, ordered: bool = True) -> list[Fault]:
    """Those that `blind_to` answers for, each once."""
    every = (*of_choice(right, ordered), *of_weights(right))
    return list({fault.what: fault for fault in every if fault.blind_to}.values())


def shows(right: Model, faulty: Model, ordered: bool = True) -> Iterator[np.ndarray]:
    """Flags of the tokens whose faulty choice is sure to fail, then of those whose weights are."""
    scores, ulps = right.scores
    got, wanted = (np.take_along_axis(scores, x.choice, axis=1) for x in (faulty, right))
    if not ordered:
        got, wanted = np.sort(got, axis=1), np.sort(wanted, axis=1)
    slack = SURE_TO_SHOW * NEAR_TIE_ULPS * ulps.max(axis=1, keepdims=True)
    yield (np.abs(got - wanted) > slack).any(axis=1)
    weights = right.wanted(right.weights(right.choice))
    yield (weights.ratios(faulty.weights(right.choice)) > SURE_TO_SHOW).any(axis=1)


def blind_to(arguments: Arguments, ordered: bool = True) -> tuple[list[str], list[str]]:
    """The standard faults of which some form would show on no token, and the 16-bit ones."""
    every = standard(Model.of(arguments), ordered)

    def unseen(among: list[Fault], tokens: int | None) -> list[str]:
        given = {**arguments, "logits": arguments["logits"][:tokens]}
        right = Model.of(given)
        return faults.blind_to(
            among, given, lambda x: any(map(np.any, shows(right, Model.of(x), ordered)))
        )

    blind = unseen(every, FIRST_TOKENS)
    if len(arguments["logits"]) > FIRST_TOKENS:
        blind = unseen([fault for fault in every if fault.blind_to in blind], None)
    return [x for x in blind if x != IN_16_BITS], [x for x in blind if x == IN_16_BITS]
