"""The integer results of any op: amounts, and indices whose scores may be unknown."""

import dataclasses

import numpy as np

from lab.verdicts import lean, selections
from lab.verdicts.findings import Order
from lab.verdicts.numbers import Wanted
from lab.verdicts.verdict import Verdict
from npu_runner.ops.custom.integers import Key
from npu_runner.ops.custom.trials import PAIRS

WRONG = 64.0  # the ratio that stands for a wrong index, which has no size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amounts(Wanted):
    """Within `bounds`, which are (low, high), or else exact; and `allowance` more."""

    by_element: bool = True
    bounds: np.ndarray | None = None
    coupled: bool = True  # as in `lean.of_16_bits`

    def _beyond(self, got: np.ndarray) -> np.ndarray:
        low, high = (self.values, self.values) if self.bounds is None else self.bounds
        # At least 1 where they differ: float64 cannot tell all 64-bit integers apart.
        apart = np.abs(got.astype(np.float64) - np.clip(got.astype(np.float64), low, high))
        is_whole = got == np.rint(got) if got.dtype.kind in "fV" else True
        inside = (got >= low) & (got <= high) & is_whole
        return np.where(inside, 0.0, np.maximum(np.fmin(apart, np.inf), 1))

    def ratios(self, got: np.ndarray) -> np.ndarray:
        beyond = self._beyond(got.reshape(self.values.shape))
        with np.errstate(all="ignore"):
            ratios = np.where(beyond == 0, 0.0, beyond / self.allowance)
        # Among many near-ties, the trials miss a few.
        if self.bounds is not None and (ratios > 1).sum() <= got.size // 10000:
            return np.where(beyond == 1, np.minimum(ratios, 1), ratios)
        return ratios

    def check(self, verdict: Verdict, got: np.ndarray) -> None:
        if not verdict.has_shape(self.name, got, self.values) or not got.size:
            return
        if not verdict.ratios:
            verdict.rows = verdict.rows_judged = int(np.prod(self.row_shape))
        ratios = self.ratios(got)
        at, among = int(ratios.argmax()), f"of {got.size} elements"
        verdict.ratios[self.name] = float(ratios.flat[at])
        if wrong := int((ratios > 1).sum()):
            verdict.problems.append(
                f"{self.name} is wrong in {wrong} {among}: {self.place(at)} is {got.flat[at]}, "
                f"not {self.values.flat[at]}"
            )
        elif way := self._lean(got):
            verdict.problems.append(f"{lean.PROBLEM.format(self.name)}all its errors lean {way}")
        elif differing := int((got != self.values).sum()):
            why = "where rounding decides" if self.rtol is None else "within atol"
            verdict.notes.append(f"{self.name} differs in {differing} {among}, {why}")

    def doubt(self, got: np.ndarray) -> str | None:
        """As in `doubts`: errors that all lean one way, but are too few to fail for it."""
        errors = (got.astype(np.float64) - self.values)[got != self.values]
        is_many = self.bounds is not None and len(errors) >= max(min(4, got.size), got.size / 5)
        ways = lean.directions(errors, self.values[got != self.values]) if is_many else ()
        way = next((way for way, x in ways if (x > 0).all()), None)
        return way and f"a bias in {self.name}: its few errors all lean {way}"

    def hides_truncation(self) -> bool:
        """Whether a third of the elements could be one lower, or one nearer to zero."""
        if self.bounds is None:
            return False
        some = np.random.default_rng(0).random(self.values.shape) < 1 / 3
        faulty = (self.values - some * x for x in (1.0, np.sign(self.values)))
        return any(self.passes(x) and not self._lean(x) for x in faulty)

    def _lean(self, got: np.ndarray) -> str | None:
        if self.bounds is None:
            return None
        # No rounding of an input changes these. Those at the ends can err only inwards.
        steady = self.bounds[0] == self.bounds[1]
        steady &= (self.values > self.values.min()) & (self.values < self.values.max())
        for way, leaning in lean.directions(got.astype(np.float64) - self.values, self.values):
            along, against = leaning > 0, leaning < 0
            if got.size >= 8 and (leaning == 1).all():
                return way
            if along[steady].sum() >= np.max([8, steady.sum() / 8, 20 * against[steady].sum()]):
                return way
            if not self.coupled and along.sum() >= np.max([48, got.size / 8, 100 * against.sum()]):
                return way
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices(Amounts):
    """Indices of computed scores. Each is right if the reference chose it on rounded inputs."""

    seen: np.ndarray  # (trials, ...), those with the smaller moves first

    def doubt(self, got: np.ndarray) -> str | None:
        if dataclasses.replace(self, seen=self.seen[: 1 + 2 * PAIRS]).passes(got):
            return None
        return f"a wrong index in {self.name}, which only a wide rounding of its scores explains"

    def ratios(self, got: np.ndarray) -> np.ndarray:
        got = self.as_rows(got)
        seen = self.seen.reshape(len(self.seen), *got.shape)
        right = (got == seen).any(axis=0)
        if got.shape[1] > 1 and np.diff(np.sort(seen.astype(np.int64))).all():  # rows are rankings
            for row in np.flatnonzero(~right.all(axis=1)):
                right[row] = _within_places(got[row], seen[:, row])
            by_value = np.argsort(got)
            repeats = np.diff(np.take_along_axis(got, by_value, 1).astype(np.float64)) == 0
            right[np.nonzero(repeats)[0], by_value[:, 1:][repeats]] = False
        return np.where(right, 0.0, WRONG).reshape(self.values.shape)


def _within_places(got: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Whether each index lies between the best and the worst place that the trials gave it."""
    k = len(got)
    distinct, numbers = np.unique(np.vstack([got, seen]), return_inverse=True)
    places = np.full((len(seen), len(distinct)), k)
    np.put_along_axis(places, numbers.reshape(-1, k)[1:], np.arange(k), 1)
    own = places[:, numbers.reshape(-1, k)[0]]
    return (own.min(axis=0) <= np.arange(k)) & (np.arange(k) <= own.max(axis=0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keyed(Wanted):
    """Indices of the best values of an input."""

    by_element: bool = True
    key: Key
    inputs: dict[str, np.ndarray]
    order: Order

    def _selection(self, got: np.ndarray) -> selections.Choice:
        scores = self.key.scores(self.inputs)
        got, best = (self.key.rows(x, self.inputs) for x in (got, self.values))
        order: Order = "sorted" if self.key.ordered and self.order != "any" else "any"
        return got, best.astype(np.int64), selections.Scores(scores, self.key.slack(scores)), order

    def ratios(self, got: np.ndarray) -> np.ndarray:
        wrong = selections.wrong_places(*self._selection(got.reshape(self.values.shape)))
        ratios = np.zeros(self.values.shape)
        places = np.arange(got.size).reshape(ratios.shape)
        ratios.flat[self.key.rows(places, self.inputs)] = WRONG * wrong
        return ratios

    def check(self, verdict: Verdict, got: np.ndarray) -> None:
        if verdict.has_shape(self.name, got, self.values):
            indices, best, scores, order = self._selection(got)
            name = f"the indices in {self.name}"
            kinds = selections.check(verdict, name, indices, best, scores, order)
            if not verdict.ratios:
                verdict.rows = verdict.rows_judged = len(best)
            verdict.ratios[self.name] = np.inf if selections.fails(kinds, order).any() else 0.0
