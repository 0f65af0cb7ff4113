"""The search for the mistakes under which the reference gives a backend's attention outputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lab.faults import IMPROVEMENT, INAPPLICABLE, evidence
from lab.ops.attention import faults
from lab.ops.attention.explain import backward_faults, output_faults, places, precision
from lab.ops.attention.explain.trial import Spot, Trial
from lab.ops.attention.faults import masks, softmax
from lab.ops.attention.reference import one_blas_thread
from lab.ops.attention.verdict import NARROW_LSE, judge
from lab.ops.op import Arguments, Tensors
from lab.verdicts.findings import Cause, Explanation

type OutputFault = Callable[[Trial], Iterator[Trial]]

OUTPUT_FAULTS: tuple[OutputFault, ...] = (
    output_faults.padding,
    output_faults.empty_rows,
    output_faults.not_finite,
    output_faults.unwritten_tail,
    output_faults.lse_convention,
    output_faults.lse_rounded,
)
# Output faults that another fault can cause (lengths ignored, sinks dropped) -> the tensor hit.
_SYMPTOMS = {"empty-rows": "out", "lse-without-sinks": "lse"}
NEARER = 1.5  # times smaller a mean error tells one fit from another
MAX_FULL_CHECKS = 24
# Elements of q, k and v, and of one head's keys, beyond which pairs of mistakes take too long.
MOST_FOR_PAIRS, MOST_KEYS_FOR_PAIRS = 2**23, 2**19


def explain(
    outputs: Tensors, arguments: Arguments, expected: Tensors, ordered_ties: bool
) -> Explanation:
    found = Explanation(judge(outputs, expected, arguments["q"].dtype).problems)
    if not found.problems:
        return found
    if found.problems == [NARROW_LSE]:
        found.causes = [output_faults.rounded_lse(outputs["lse"].dtype)]
        return found
    given = Trial.of(arguments, outputs, expected)
    with np.errstate(all="ignore"), one_blas_thread():
        oriented = output_faults.axes(given)
        found.where = places.describe(oriented)
        _search(given, _with_output_faults(oriented), found)
        if not {"out", "lse"} & {*oriented.wrong}:
            backward_faults.diagnose(
                oriented, _singles(Trial(given.call, {}), faults.FAMILIES), found
            )
    return found


def _search(given: Trial, base: Trial, found: Explanation) -> None:
    """One mistake, a fitted number, lost precision, two mistakes: the first of these that fits."""
    # Rows that were put right for the stored call may be other rows under a mistake.
    start, call = output_faults.axes(given), given.call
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
        _conclude(given, [_with_output_faults(base, [output_faults.constant_factor])], found)
        return
    fits = _fits(base, _singles(start, faults.FAMILIES), spots, name, found)
    if not fits:
        fits = _fits(base, _singles(start, [masks.padded_tail]), spots, name, found)
    if all("lse" in fit.wrong for fit in fits):  # a usual scale may only be near the real one
        fits += _fits(base, _fitted(start, spots, name), spots, name, found)
    if not fits and (roundings := precision.diagnose(base, spots[0], name, found)):
        _conclude(given, [base], found)
        _add_precision(base, name, *roundings[0], found)
        others = {cause.name: cause for cause, _ in reversed(roundings)}
        found.alternatives += [x for x in others.values() if x.name != roundings[0][0].name]
        return
    keys = int(call.keys.lengths.max()) * call.head_dim
    if not fits and (
        sum(call[x].size for x in "qkv") > MOST_FOR_PAIRS or keys > MOST_KEYS_FOR_PAIRS
    ):
        found.notes.append("pairs of mistakes were not tried on a case this large; shrink it first")
    elif not fits:
        fits = _fits(base, _pairs(start), spots, name, found)
    _conclude(given, _closest(fits) or [base], found)


def _closest(fits: list[Trial]) -> list[Trial]:
    """Two mistakes may both bring every row within its allowance, and one of them far nearer."""
    if not fits:
        return []
    fewest = min(map(_rank, fits))
    fits = [fit for fit in fits if _rank(fit) == fewest]
    left = [
        sum(np.nanmean(x) for name, x in fit.ratios.items() if name not in fit.wrong)
        for fit in fits
    ]
    return [fit for fit, each in zip(fits, left, strict=True) if not each > NEARER * min(left)]


def _rank(fit: Trial) -> tuple[int, int]:
    return len(fit.wrong), len(fit.causes)


def _conclude(given: Trial, fits: list[Trial], found: Explanation) -> None:
    """The fit that leaves least unexplained with the fewest causes; its equals are alternatives."""
    best = min(fits, key=_rank)
    found.causes, found.unexplained = list(best.causes), best.wrong
    fixed = [name for name in given.wrong if name not in best.wrong]
    found.evidence = [_evidence(given, best, name) for name in fixed if name in best.ratios]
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
            candidate = _with_output_faults(candidate)
            if name in candidate.wrong or candidate.worst(name) * IMPROVEMENT > base.worst(name):
                continue
            if name == "out" or "out" not in candidate.wrong:
                fits.append(_with_output_faults(candidate, [output_faults.constant_factor]))
    return fits


def _singles(trial: Trial, families: Sequence[faults.Family]) -> Iterator[Trial]:
    """Faults in the arithmetic are left to `precision`, since few can be reproduced exactly."""
    for family in families:
        with contextlib.suppress(*INAPPLICABLE):
            for fault in family(trial.call):
                with contextlib.suppress(*INAPPLICABLE):
                    if fault.name and not fault.solver:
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


def _with_output_faults(trial: Trial, kinds: Sequence[OutputFault] = OUTPUT_FAULTS) -> Trial:
    """Undoes each output fault whose undoing fixes wrong rows and leaves no changed row wrong."""
    for undo in kinds:
        with contextlib.suppress(*INAPPLICABLE):
            while trial.wrong and (
                fixed := next((x for x in undo(trial) if _fixes(trial, x)), None)
            ):
                trial = fixed
    return trial


def _fixes(before: Trial, after: Trial) -> bool:
    gained = False
    for name, ratios in after.ratios.items():
        old, new = before.outputs[name], after.outputs[name]
        if new is old:
            continue
        changed = ((old != new) & ~(np.isnan(old) & np.isnan(new))).reshape(*ratios.shape, -1)
        rows = changed.any(axis=-1) & ~np.isnan(ratios)
        if (ratios[rows] > 1).any():
            return False
        worst = before.ratios[name][rows].max(initial=0.0)
        gained |= worst > max(1.0, IMPROVEMENT * ratios[rows].max(initial=0.0))
    return gained


def _evidence(given: Trial, best: Trial, name: str) -> str:
    checked = int((~np.isnan(best.ratios[name])).sum())
    return evidence(f"{checked} checked rows of {name}", given.worst(name), best.worst(name))


def _add_precision(
    trial: Trial, emulated: str, cause: Cause, evidence: str, found: Explanation
) -> None:
    found.causes.append(cause)
    found.evidence.append(evidence)
    # Whatever is computed from the same rounded values may be off by about as much.
    limit = trial.worst(emulated) * (precision.KNOCK_ON if emulated == "out" else 1.0)
    found.unexplained = [name for name in trial.wrong if trial.worst(name) > limit]
    if others := [name for name in trial.wrong if name not in (emulated, *found.unexplained)]:
        found.notes.append(
            f"only {emulated} was emulated; the errors in {', '.join(others)} are as small"
        )
