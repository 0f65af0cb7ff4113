"""The judge of selections: an index is right if it points at an acceptable score."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from lab.verdicts.findings import Order
from lab.verdicts.verdict import Verdict

# How a row's choice can differ from the reference's, mildest first
SAME, NEAR_TIE, TIE_ORDER, WRONG, INVALID = range(5)
PADDING = -1  # ends a row that has too few to choose from


@dataclasses.dataclass(frozen=True)
class Scores:
    """What a selection ranks by, as (rows, choices), the largest best.

    In a row with a NaN, any distinct indices will do.
    """

    values: np.ndarray
    slack: np.ndarray | float = 0.0  # two scores are a near-tie within the larger of theirs
    eligible: np.ndarray | bool = True
    # (a row, its indices) -> each `eligible` that near-ties allow, if groups are chosen first
    eligible_sets: Callable[[int, np.ndarray], Iterable[np.ndarray]] | None = None
    sample: np.ndarray | None = None  # if only some of the result's rows are here, their numbers

    @property
    def unspecified(self) -> np.ndarray:
        return (np.isnan(self.values) & self.eligible).any(axis=1)

    def of_rows(self, rows: np.ndarray | list[int]) -> "Scores":
        parts = np.broadcast_arrays(self.values, self.slack, self.eligible)
        return Scores(parts[0][rows], parts[1][rows], parts[2][rows])


type Choice = tuple[np.ndarray, np.ndarray, Scores, Order]  # the arguments of `classify`


def classify(indices: np.ndarray, best: np.ndarray, scores: Scores, order: Order) -> np.ndarray:
    """How each row of `indices` differs from the reference's, which are `best`."""
    padding, n = best == PADDING, scores.values.shape[1]
    outside = (indices < 0) | (indices >= n) | (indices != np.rint(indices))
    invalid = np.where(padding, indices != PADDING, outside).any(axis=1)
    indices = np.where(invalid[:, None], best, indices).astype(np.int64)
    rising = np.sort(indices)
    invalid |= ((np.diff(rising) == 0) & (rising[:, 1:] != PADDING)).any(axis=1)
    if order == "any":
        indices, best = (_by_score(x, scores.values) for x in (indices, best))
    kinds = np.where(invalid, INVALID, SAME)
    rows = np.flatnonzero((indices != best).any(axis=1) & ~invalid & ~scores.unspecified)
    if scores.eligible_sets is None:
        kinds[rows] = _departures(indices[rows], scores.of_rows(rows))
        return kinds
    for row in rows.tolist():
        own, sets = scores.of_rows([row]), scores.eligible_sets(row, indices[row])
        each = (
            _departures(indices[[row]], dataclasses.replace(own, eligible=x[None])) for x in sets
        )
        kinds[row] = min((x.item() for x in each), default=WRONG)
    return kinds


def fails(kinds: np.ndarray, order: Order) -> np.ndarray:
    return kinds >= (TIE_ORDER if order == "exact" else WRONG)


def wrong_places(indices: np.ndarray, best: np.ndarray, scores: Scores, order: Order) -> np.ndarray:
    return fails(classify(indices, best, scores, order), order)[:, None] & (indices != best)


def check(
    verdict: Verdict, name: str, indices: np.ndarray, best: np.ndarray, scores: Scores, order: Order
) -> np.ndarray:
    """Adds a problem or a note for each way in which rows differ, and returns `classify`'s."""
    kinds, n = classify(indices, best, scores, order), scores.values.shape[1]
    misplaced = f", or a {PADDING} is misplaced," * bool((best == PADDING).any())
    words = {
        INVALID: f"{name} are repeated or outside 0..{n - 1}{misplaced}",
        WRONG: f"{name} are wrong",
        TIE_ORDER: "equal scores in another order",
        NEAR_TIE: "near-ties swapped",
    }
    for kind, what in words.items():
        if len(rows := np.flatnonzero(kinds == kind)):
            got, wanted = indices[rows[0]], best[rows[0]]
            start = int((got != wanted).argmax()) if len(got) > 16 else 0
            row = rows[0] if scores.sample is None else scores.sample[rows[0]]
            part, where = slice(start, start + 16), f" from place {start}" * bool(start)
            if order == "any" and kind != INVALID and len(got) > 16:  # places mean nothing in a set
                got, wanted = np.setdiff1d(got, wanted), np.setdiff1d(wanted, got)
                part, where = slice(16), ", apart from what both have,"
            (verdict.problems if fails(np.array(kind), order) else verdict.notes).append(
                f"{what} in {len(rows)} of {len(best)} rows: row {row}{where} is "
                f"{got[part].tolist()}, not {wanted[part].tolist()}"
            )
    return kinds


def _by_score(indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
    keys = indices, -np.take_along_axis(scores, indices, 1), indices == PADDING
    return np.take_along_axis(indices, np.lexsort(keys), 1)


def _departures(indices: np.ndarray, scores: Scores) -> np.ndarray:
    """For rows of distinct indices in range that are not the reference's."""
    values, slack, eligible = np.broadcast_arrays(scores.values, scores.slack, scores.eligible)
    is_used = indices != PADDING

    def chosen(array: np.ndarray) -> np.ndarray:
        return np.where(is_used, np.take_along_axis(array, indices, 1), np.nan)

    left = eligible.copy()
    left[np.nonzero(is_used)[0], indices[is_used]] = False

    def best_after(array: np.ndarray) -> np.ndarray:
        """For each place, among those that come later or not at all."""
        rest = np.fmax.reduce(array, axis=1, where=left, initial=-np.inf, keepdims=True)
        return np.fmax.accumulate(np.hstack([chosen(array)[:, 1:], rest])[:, ::-1], axis=1)[:, ::-1]

    own = chosen(values)
    beaten = (best_after(values) > own + chosen(slack)) & (best_after(values - slack) > own)
    wrong = (beaten | (chosen(eligible) == 0)).any(axis=1)

    # Ties are in order if each index that has an equal just before it in the ranking follows that.
    ranking = np.lexsort((-values, ~eligible))
    ranks = np.take_along_axis(chosen(np.argsort(ranking)), np.argsort(-own, kind="stable"), 1)
    ranked = np.take_along_axis(values, ranking, 1)
    has_equal = np.pad(ranked[:, 1:] == ranked[:, :-1], ((0, 0), (1, 0)))
    follows = np.take_along_axis(has_equal, np.nan_to_num(ranks).astype(int), 1)
    out_of_order = (follows & (np.diff(ranks, prepend=np.nan) != 1)).any(axis=1)
    return np.select([wrong, out_of_order], [WRONG, TIE_ORDER], NEAR_TIE)
