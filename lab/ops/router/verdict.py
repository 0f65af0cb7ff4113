"""The router's rule: exact indices apart from near-ties, and weights within a tolerance."""

import functools
from collections.abc import Iterator
from itertools import combinations, islice

import ml_dtypes
import numpy as np

from lab.ops.router import faults, reference
from lab.ops.router.model import NEAR_TIE_ULPS, Model
from lab.verdicts import selections
from lab.verdicts.findings import Tensors
from lab.verdicts.judges import Call
from lab.verdicts.numbers import Wanted
from lab.verdicts.verdict import Verdict

MAX_GROUP_CHOICES = 1000
FLAT_ATOL = 1e-3


def judge(outputs: Tensors, call: Call) -> Verdict:
    verdict, given, order = Verdict(), call.arguments, call.order
    if "indices" not in outputs:
        return verdict
    right, best, indices = Model.of(given), call.expected["indices"], outputs["indices"]
    if not verdict.has_shape("indices", indices, best):
        return verdict
    if indices.dtype.kind not in "iu":
        verdict.problems.append(f"indices has dtype {indices.dtype}, not an integer type")
        return verdict
    (scores, ulps), indices = right.scores, indices.astype(np.int64)
    sets = functools.partial(_eligible_sets, right)
    ranking = selections.Scores(scores, NEAR_TIE_ULPS * ulps, eligible_sets=sets)
    if selections.INVALID in selections.check(verdict, "indices", indices, best, ranking, order):
        return verdict

    unspecified, expected = ranking.unspecified, reference.route(**given, indices=indices)
    flat, flat_rtol = Verdict(), 2.0**-7 if right.logits.dtype == ml_dtypes.bfloat16 else 1e-3
    atol, rtol = right.tolerances
    for name in ("routed_weights", "shared_weights", "dlogits"):
        if name in outputs and name not in expected:
            verdict.problems.append(f"the reference has no {name}: it needs drouted_weights")
        elif name in outputs:
            got, wanted = outputs[name], np.where(unspecified[:, None], np.nan, expected[name])
            if name == "dlogits":
                # Its terms cancel, so its error follows their size and not its own.
                room = np.minimum(2 * rtol, flat_rtol)
                cancelled = room[:, 0] * expected["size.dlogits"] + atol
                Wanted(name, wanted, cancelled, right.logits.dtype, room).check(verdict, got)
            else:
                right.wanted(wanted, name).check(verdict, got)
                flat_atol = np.full(len(best), FLAT_ATOL)
                Wanted(name, wanted, flat_atol, right.logits.dtype, flat_rtol).check(flat, got)
                verdict.flat_rule = flat.passed
    if "routed_weights" not in outputs:
        verdict.rows, verdict.rows_judged = len(best), int((~unspecified).sum())
    if verdict.passed:
        verdict.blind_to, verdict.blind_to_16_bit = faults.blind_to(given, order != "any")
        if order != "any" or right.k < right.experts:
            _note_free_choices(verdict, right, order == "exact")
    return verdict


def _note_free_choices(verdict: Verdict, right: Model, ordered_ties: bool) -> None:
    """Tokens whose scores are all one near-tie, as with a huge bias or saturated gates."""
    logits, (scores, ulps) = right.logits[:, : right.experts], right.scores
    with np.errstate(invalid="ignore"):
        spread = np.ptp(scores, axis=1)
    free = (spread <= NEAR_TIE_ULPS * ulps.min(axis=1)) & (logits != logits[:, :1]).any(axis=1)
    free &= (spread > 0) | (not ordered_ties)
    if free.any():
        verdict.notes.append(
            f"only the weights of {free.sum()} of {len(free)} rows were judged: float32 cannot "
            "tell their scores apart, so any experts pass"
        )
        verdict.blind_to += ["any choice of experts"] * bool(free.all())


def _eligible_sets(right: Model, row: int, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The experts open to choice, for each way of settling near-ties between groups."""
    n_groups, top_groups, (scores, ulps) = right.n_groups, right.top_groups, right.scores
    size = right.experts // n_groups
    totals = reference.group_scores(scores[row], n_groups, right.group_score)
    order = np.argsort(-totals, kind="stable")
    cutoff, slack = totals[order[top_groups - 1]], 2 * NEAR_TIE_ULPS * ulps[row].max()
    taken = set(np.flatnonzero(totals > cutoff + slack)) | set(chosen // size)
    contenders = [group for group in order if totals[group] >= cutoff - slack]
    if len(taken) > top_groups or not taken <= set(contenders):
        return
    others = [group for group in contenders if group not in taken]
    for extra in islice(combinations(others, top_groups - len(taken)), MAX_GROUP_CHOICES):
        yield np.repeat(np.isin(np.arange(n_groups), [*taken, *extra]), size)
