"""The search for the mistakes under which the reference gives a backend's attention outputs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from lab.faults import IMPROVEMENT, INAPPLICABLE, TOO_LARGE_FOR_PAIRS, evidence
from lab.ops.attention import faults
from lab.ops.attention.explain import backward_faults, output_faults, places, precision
from lab.ops.attention.explain.trial import Spot, Trial
from lab.ops.attention.faults import masks, softmax
from lab.ops.attention.reference import one_blas_thread
from lab.ops.attention.verdict import NARROW_LSE, judge
from lab.verdicts.findings import Explanation, Tensors
from lab.verdicts.judges import Call

# Output faults that another fault can cause (lengths ignored, sinks dropped) -> the tensor hit.
_SYMPTOMS = {"empty-rows": "out", "lse-without-sinks": "lse"}
NEARER = 1.5  # times smaller a mean error tells one fit from another
MAX_FULL_CHECKS = 24
# Elements of q, k and v, and of one head's keys, beyond which pairs of mistakes take too long.
MOST_FOR_PAIRS, MOST_KEYS_FOR_PAIRS = 2**23, 2**19


def explain(outputs: Tensors, call: Call) -> Explanation:
    found = Explanation(judge(outputs, call.expected, call.arguments["q"].dtype).problems)
    if not found.problems:
        return found
    if found.problems == [NARROW_LSE]:
        found.causes = [output_faults.rounded_lse(outputs["lse"].dtype)]
        return found
    given = Trial.of(outputs, call)
    with np.errstate(all="ignore"), one_blas_thread():
        oriented = output_faults.axes(given)
        found.where = places.describe(oriented)
        _search(given, oriented, found)
        if not {"out", "lse"} & {*oriented.wrong}:
            others = _singles(Trial(given.call, {}), faults.FAMILIES)
            backward_faults.diagnose(oriented, others, found)
    return found


def _search(given: Trial, start: Trial, found: Explanation) -> None:
    """One mistake, a fitted number, lost precision, two mistakes: the first of these that fits."""
    # Rows that were put right for the stored call may be other rows under a mistake.
    base, call = output_faults.undone(start), given.call
    symptoms = [_SYMPTOMS[cause.name] for cause in base.causes if cause.name in _SYMPTOMS]
    if symptoms and not base.wrong:
        name = symptoms[0]
        fits = _fits(start, _singles(start, faults.FAMILIES), start.spots(name), name, found)
        _conclude(given, [*fits, base], found)
        return
    # Where `out` is only 0 or NaN, the LSE may still tell what happened.
    telling = (x for x in base.well_shaped("out", "lse") if x in base.wrong and base.spots(x))
    name = next(telling, "")
    spots = base.spots(name) if name else []
    if not spots:
        _conclude(given, [output_faults.undone(base, [output_faults.constant_factor])], found)
        return
    fits = _fits(base, _singles(start, faults.FAMILIES), spots, name, found)
    if not fits:
        fits = _fits(base, _singles(start, [masks.padded_tail]), spots, name, found)
    if all("lse" in fit.wrong for fit in fits):  # a usual scale may only be near the real one
        fits += _fits(base, _fitted(start, spots, name), spots, name, found)
    if not fits and (roundings := precision.matching(base, spots[0], name, found)):
        _conclude(given, [base], found)
        precision.report(base, name, roundings, found)
        return
    elements, keys = sum(call[x].size for x in "qkv"), call.keys.lengths.max() * call.head_dim
    if not fits and (elements > MOST_FOR_PAIRS or keys > MOST_KEYS_FOR_PAIRS):
        found.notes.append(TOO_LARGE_FOR_PAIRS)
    elif not fits:
        fits = _fits(base, _pairs(start), spots, name, found)
    _conclude(given, _closest(fits) or [base], found)


def _closest(fits: list[Trial]) -> list[Trial]:
    """Two mistakes may both bring every row within its allowance, and one of them far nearer."""
    if not fits:
        return []
    fewest = min(map(_rank, fits))
    fits = [fit for fit in fits if _rank(fit) == fewest]
    left = [sum(np.nanmean(x) for n, x in fit.ratios.items() if n not in fit.wrong) for fit in fits]
    return [fit for fit, each in zip(fits, left, strict=True) if not each > NEARER * min(left)]


def _rank(fit: Trial) -> tuple[int, int]:
    return len(fit.wrong), len(fit.causes)


def _conclude(given: Trial, fits: list[Trial], found: Explanation) -> None:
    """The fit that leaves least unexplained with the fewest causes; its equals are alternatives."""
    best = min(fits, key=_rank)
    found.causes, found.unexplained = list(best.causes), best.wrong
    fixed = [name for name in given.wrong if name not in best.wrong]
    for name in filter(best.ratios.__contains__, fixed):
        rows = f"{(~np.isnan(best.ratios[name])).sum()} checked rows of {name}"
        found.evidence.append(evidence(rows, given.worst(name), best.worst(name)))
    if unchecked := [name for name in fixed if name not in best.ratios]:
        found.notes.append(f"{', '.join(unchecked)} could not be checked under this cause")
    found.add_alternatives(x for fit in fits if _rank(fit) == _rank(best) for x in fit.causes)


def _fits(
    base: Trial, candidates: Iterator[Trial], spots: list[Spot], name: str, found: Explanation
) -> list[Trial]:
    fits, checks = [], 0
    for candidate in candidates:
        found.tried += 1
        with contextlib.suppress(*INAPPLICABLE):
            if checks >= MAX_FULL_CHECKS or not candidate.fits_at(spots, name):
                continue
            checks += 1
            # The verdict lets anything pass where the reference is NaN.
            if np.isnan(candidate.expected[name]).sum() > np.isnan(base.expected[name]).sum():
                continue
            candidate = output_faults.undone(candidate)
            if name in candidate.wrong or candidate.worst(name) * IMPROVEMENT > base.worst(name):
                continue
            if name == "out" or "out" not in candidate.wrong:
                fits.append(output_faults.undone(candidate, [output_faults.constant_factor]))
    return fits


def _singles(trial: Trial, families: Sequence[faults.Family]) -> Iterator[Trial]:
    """Those that the reference can make: `precision` and `backward_faults` emulate the others."""
    for family in families:
        with contextlib.suppress(*INAPPLICABLE):
            for fault in family(trial.call):
                with contextlib.suppress(*INAPPLICABLE):
                    if fault.name and not fault.solver and not fault.backward:
                        yield trial.with_fault(fault)


def _pairs(trial: Trial) -> Iterator[Trial]:
    for index, family in enumerate(faults.FAMILIES):
        for first in _singles(trial, [family]):
            yield from _singles(first, faults.FAMILIES[index + 1 :])


def _fitted(trial: Trial, spots: list[Spot], name: str) -> Iterator[Trial]:
    """The outputs divided by a constant, and the scale that comes closest at the worst spot."""
    if len(np.unique(trial.at(spots[0], name)[1]["out"])) < output_faults.MIN_VALUES_TO_FIT:
        return  # one free number would fit anything
    for divided in output_faults.constant_factor(trial):
        if divided.outputs[name] is not trial.outputs[name]:
            yield divided
    # The LSE is float32, so it gives more digits, unless it has a fault of its own.
    for tensor in ("lse", "out"):
        if tensor in trial.wrong and trial.well_shaped(tensor):
            scale = _closest_scale(trial, spots[0], tensor)
            yield trial.with_fault(softmax.wrong_scale(trial.call, scale, "fitted to the output"))


def _closest_scale(trial: Trial, spot: Spot, name: str) -> float:
    @functools.cache
    def distance(exponent: float) -> float:
        attempt = Trial(trial.call.but(scale=trial.call.scale * 2**exponent), trial.outputs)
        got, expected = attempt.at(spot, name)
        return float(np.nansum((expected[name] - got) ** 2))

    centre = min(np.arange(-8.0, 8.1, 0.5).tolist(), key=distance)
    for step in (0.5 ** np.arange(2, 24)).tolist():
        centre = min((centre, centre - step, centre + step), key=distance)
    return float(trial.call.scale * 2**centre)
