"""The search for the mistakes under which the reference gives a backend's attention outputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lab.explain import mask_mistakes, output_slips, places, precision, tensor_mistakes
from lab.explain.findings import Explanation
from lab.explain.trial import Spot, Trial
from lab.verdicts.attention import judge

type Hypothesis = Callable[[Trial], Iterator[Trial]]

# Where two fit equally, the earlier is reported as the cause.
MISTAKES: tuple[Hypothesis, ...] = (
    tensor_mistakes.layout,
    tensor_mistakes.head_pairing,
    mask_mistakes.block_table,
    mask_mistakes.alignment,
    mask_mistakes.window,
    mask_mistakes.causal,
    mask_mistakes.dense_mask,
    mask_mistakes.lengths,
    tensor_mistakes.sinks,
    tensor_mistakes.scale,
    tensor_mistakes.softcap,
)
SLIPS: tuple[Hypothesis, ...] = (
    output_slips.padding,
    output_slips.empty_rows,
    output_slips.not_finite,
    output_slips.lse_convention,
)
# A fit must divide the worst error by this, or an error near the allowance could fit by luck.
IMPROVEMENT = 2.0
MAX_FULL_CHECKS = 24
MAX_ELEMENTS_FOR_PAIRS = 2**23
# What a hypothesis raises when it makes no sense for this case, such as a page out of range.
_INAPPLICABLE = (ValueError, IndexError)


def explain_attention(
    arguments: Mapping[str, Any],
    outputs: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
) -> Explanation:
    """`arguments` are those of `lab.reference.attention`, and `expected` is its result."""
    found = Explanation(judge(outputs, expected, arguments["q"].dtype).problems)
    if not found.problems:
        return found
    given = Trial.of(arguments, outputs, expected)
    with np.errstate(all="ignore"):
        oriented = output_slips.axes(given)
        found.where = places.describe(oriented)
        best = _search(given, _with_slips(oriented), found)
        found.causes, found.unexplained = list(best.causes), best.wrong
        found.evidence = [
            _evidence(given, best, name) for name in given.wrong if name not in best.wrong
        ]
        if "out" in best.wrong and best.outputs["out"].shape == best.expected["out"].shape:
            _try_precision(best, found)
    return found


def _search(given: Trial, base: Trial, found: Explanation) -> Trial:
    """One mistake, then a fitted number, then two mistakes; the first of these that fits."""
    name = next((name for name in base.wrong if name in ("out", "lse")), None)
    usable = name is not None and base.outputs[name].shape == base.expected[name].shape
    spots = base.spots(name) if name and usable else []
    if not name or not spots:
        return _with_slips(base, [output_slips.constant_factor])
    # Rows that were put right for the stored call may be other rows under a mistake.
    start = output_slips.axes(given)
    stages = [_singles(start, MISTAKES), _fitted(start, spots[0], name)]
    if sum(start.call[tensor].size for tensor in "qkv") <= MAX_ELEMENTS_FOR_PAIRS:
        stages.append(_pairs(start))
    for candidates in stages:
        if fits := _fits(base, candidates, spots, name, found):
            fits.sort(key=lambda fit: (len(fit.wrong), len(fit.causes)))
            best, named = fits[0], {cause.name for cause in fits[0].causes}
            for other in fits[1:]:
                if (len(other.wrong), len(other.causes)) == (len(best.wrong), len(best.causes)):
                    found.alternatives += [c for c in other.causes if c.name not in named]
                    named |= {cause.name for cause in other.causes}
            return best
    if len(stages) < 3:
        found.notes.append("pairs of mistakes were not tried on a case this large; shrink it first")
    return base


def _fits(
    base: Trial, candidates: Iterator[Trial], spots: list[Spot], name: str, found: Explanation
) -> list[Trial]:
    fits, checks = [], 0
    for candidate in candidates:
        found.tried += 1
        with contextlib.suppress(*_INAPPLICABLE):
            if checks >= MAX_FULL_CHECKS or not candidate.fits_at(spots, name):
                continue
            checks += 1
            # The verdict lets anything pass where the reference is NaN.
            if np.isnan(candidate.expected[name]).sum() > np.isnan(base.expected[name]).sum():
                continue
            candidate = _with_slips(candidate)
            if name in candidate.wrong or candidate.worst(name) * IMPROVEMENT > base.worst(name):
                continue
            if name == "out" or "out" not in candidate.wrong:
                fits.append(_with_slips(candidate, [output_slips.constant_factor]))
    return fits


def _singles(trial: Trial, mistakes: Sequence[Hypothesis]) -> Iterator[Trial]:
    for mistake in mistakes:
        with contextlib.suppress(*_INAPPLICABLE):
            yield from mistake(trial)


def _pairs(trial: Trial) -> Iterator[Trial]:
    for index, mistake in enumerate(MISTAKES):
        for first in _singles(trial, [mistake]):
            yield from _singles(first, MISTAKES[index + 1 :])


def _fitted(trial: Trial, spot: Spot, name: str) -> Iterator[Trial]:
    """The outputs divided by a constant, and the scale that comes closest at the spot."""
    got, expected = trial.at(spot, name)
    if len(np.unique(expected["out"])) < output_slips.MIN_VALUES_TO_FIT:
        return  # one free number would fit anything
    yield from (
        x for x in output_slips.constant_factor(trial) if x.outputs[name] is not trial.outputs[name]
    )

    def distance(exponent: float) -> float:
        attempt = Trial(trial.call.but(scale=trial.call.scale * 2**exponent), trial.outputs)
        return float(np.nansum((attempt.at(spot, name)[1][name] - got) ** 2))

    centre = min(np.arange(-8.0, 8.1, 0.5).tolist(), key=distance)
    for step in 0.5 ** np.arange(2, 20):
        centre = min((centre, centre - step, centre + step), key=distance)
    yield tensor_mistakes.wrong_scale(trial, trial.call.scale * 2**centre, "fitted to the output")


def _with_slips(trial: Trial, slips: Sequence[Hypothesis] = SLIPS) -> Trial:
    """Applies each slip that mends wrong rows and leaves none of the rows that it changes wrong."""
    for slip in slips:
        while trial.wrong:
            mended = next((x for x in _singles(trial, [slip]) if _mends(trial, x)), None)
            if mended is None:
                break
            trial = mended
    return trial


def _mends(before: Trial, after: Trial) -> bool:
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
    before = given.worst(name)
    was = f"was {before:.4g} times" if before < np.inf else "was infinitely above"
    return (
        f"with that supposed, all {checked} checked rows of {name} agree: the worst error is "
        f"{best.worst(name):.2f} of the allowance, and {was} it"
    )


def _try_precision(trial: Trial, found: Explanation) -> None:
    spots = trial.spots("out")
    found.tried += precision.SCHEME_COUNT
    if spots and (diagnosis := precision.diagnose(trial, spots[0])):
        found.causes.append(diagnosis[0])
        found.evidence.append(diagnosis[1])
        # Whatever is computed from the same rounded values may be off by as much.
        found.unexplained = [name for name in trial.wrong if trial.worst(name) == np.inf]
        if others := [name for name in trial.wrong if name != "out"]:
            found.notes.append(f"only out was emulated, not {', '.join(others)}")
