"""Which values of an integer result rounding can give: an index's, or an amount's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom.trials import Subject, as_data, gap, magnitude

_FEWEST_CHANGES = 8  # that can show a result to be an amount


@dataclasses.dataclass(frozen=True)
class Key:
    """Says that a result is the indices of an input's best values, as argmax and argsort are."""

    input: str
    axis: int | None  # None: the input is flattened
    sign: int  # -1: the smallest come first
    absolute: bool
    ordered: bool  # False: the best k, in no order of value
    rounding: float = 0.0  # the input's, as a share of a value
    saturates: bool = False  # what is ranked is a sigmoid of the input, or as flat

    def scores(self, inputs: Arrays) -> np.ndarray:
        """(rows, choices), the largest best. A NaN is the largest value, as in a sort."""
        x = inputs[self.input].astype(np.float64)
        x = x.reshape(-1) if self.axis is None else np.moveaxis(x, self.axis, -1)
        x = np.where(np.isnan(x), np.inf, np.abs(x) if self.absolute else x)
        return self.sign * x.reshape(-1, x.shape[-1])

    def slack(self, scores: np.ndarray) -> np.ndarray:
        """The rounding of a score and of its row's usual one, as a softmax in between makes it."""
        usual = np.median(np.abs(as_data(scores)), axis=1, keepdims=True)
        flat = np.exp(np.clip(scores, -50, 50)) if self.saturates else 0.0
        return self.rounding * (magnitude(scores) + 1.5 * usual + flat)

    def rows(self, indices: np.ndarray, inputs: Arrays) -> np.ndarray:
        """The indices as (rows, k)."""
        x = inputs[self.input]
        if self.axis is None:
            return indices.reshape(1, -1)
        if indices.ndim == x.ndim:
            indices = np.moveaxis(indices, self.axis, -1)
        return indices.reshape(x.size // x.shape[self.axis], -1)

    def holds(self, indices: np.ndarray, inputs: Arrays) -> bool:
        scores, rows = self.scores(inputs), self.rows(indices, inputs)
        n, k = scores.shape[1], rows.shape[1]
        if k > n or rows.min() < 0 or rows.max() >= n or (k == n and not self.ordered):
            return False
        for part in (slice(1), slice(None)):  # most keys fail on the first row
            chosen = np.take_along_axis(scores[part], rows[part], 1)
            chosen = chosen if self.ordered else np.sort(chosen)[:, ::-1]
            best = np.sort(np.partition(scores[part], n - k)[:, n - k :])[:, ::-1]
            if (chosen != best).any() or (np.diff(np.sort(rows[part])) == 0).any():
                return False
        return bool((scores != scores[:, :1]).any())


def keys_of(indices: np.ndarray, inputs: Arrays) -> Iterator[Key]:
    """Those that these inputs and this result bear out."""
    for name, x in inputs.items() if indices.size and indices.dtype != bool else ():
        axes: list[int | None] = [None] * (indices.ndim < 2 <= x.ndim)
        for axis in range(x.ndim):
            kept = [shape[:axis] + shape[axis + 1 :] for shape in (x.shape, indices.shape)]
            if indices.shape == kept[0] or (indices.ndim == x.ndim and kept[0] == kept[1]):
                axes.append(axis)
        if not any(axes) and x.size and x.ndim > 1 and indices.size % (x.size // x.shape[-1]) == 0:
            axes.append(x.ndim - 1)  # the rows were reshaped
        forms = itertools.product((True, False), axes if x.size else [], (1, -1), (False, True))
        for ordered, along, sign, absolute in forms:
            if (key := Key(name, along, sign, absolute, ordered)).holds(indices, inputs):
                yield key


@dataclasses.dataclass(frozen=True)
class Acceptable:
    """One of these, or none if the result must be exact."""

    key: Key | None = None
    bounds: np.ndarray | None = None  # (2, ...): of an amount, such as a quantised value
    seen: np.ndarray | None = None  # (trials, ...): the choices of any other index

    def refuses(self, got: np.ndarray, wanted: np.ndarray, inputs: Arrays) -> bool:
        """Whether `got` is sure to fail, whichever way its own near-ties fall."""
        if (key := self.key) is not None:
            scores = key.scores(inputs)
            rows = [key.rows(x, inputs).clip(0, scores.shape[1] - 1) for x in (got, wanted)]
            a, b = (np.take_along_axis(scores, x, 1) for x in rows)
            a, b = (a, b) if key.ordered else (np.sort(a), np.sort(b))
            slack = np.take_along_axis(key.slack(scores), rows[1], 1)
            return bool((gap(a, b) > 2 * slack).any())
        if self.bounds is not None:
            low, high = self.bounds.astype(np.float64)
            return bool(((got < 2 * low - wanted) | (got > 2 * high - wanted)).any())
        seen = wanted[None] if self.seen is None else self.seen
        return not (got == seen).any(axis=0).all()


class Watch:
    """Follows an integer result through the trials."""

    def __init__(self, wanted: np.ndarray, inputs: Arrays, steps: Mapping[str, float]) -> None:
        self._wanted, self._steps, self._seen = wanted, steps, [wanted]
        self._keys = list(keys_of(wanted, inputs))

    def add(self, *pair: tuple[Arrays, np.ndarray]) -> None:
        for inputs, result in pair:
            self._seen.append(result)
            self._keys = [key for key in self._keys if key.holds(result, inputs)]

    def acceptable(self) -> Acceptable:
        if self._keys:
            key = self._keys[0]
            return Acceptable(dataclasses.replace(key, rounding=self._steps.get(key.input, 0.0)))
        seen = np.stack(self._seen)
        if not (changed := (seen != self._wanted).any(axis=0)).any():
            return Acceptable()
        is_wide = self._wanted.itemsize > 1
        if self._wanted.dtype == bool or (is_wide and changed.sum() < _FEWEST_CHANGES):
            return Acceptable(seen=seen)
        # Opposite moves change an amount in opposite ways, and send an index anywhere.
        moves = np.subtract(seen[1:, changed], self._wanted[changed], dtype=np.float64)
        up, down = moves[::2], moves[1::2]
        is_opposite = np.abs(up + down) <= 1 + np.abs(up - down) / 8 + np.abs(
            self._wanted[changed] / 32
        )
        if is_opposite[(up != 0) | (down != 0)].mean() < 0.9:
            return Acceptable(seen=seen)
        # The trials overshoot, so half of their reach is plenty.
        bounds = np.stack([self._wanted] * 2)
        for bound, reach in zip(bounds, (moves.min(0, initial=0), moves.max(0, initial=0))):
            bound[changed] += (
                (np.sign(reach) * np.ceil(np.abs(reach) / 2)).astype(np.int64).astype(bound.dtype)
            )
        return Acceptable(bounds=bounds)


def widened(
    found: Acceptable, name: str, subject: Subject, steps: Mapping[str, float]
) -> Acceptable:
    """With what a kernel's rounding of hidden scores and thresholds may give."""
    wanted, inputs = subject.expected[name], subject.inputs
    if not steps:
        return found
    if (key := found.key) is not None:
        # Far out, float64 rounds a sigmoid to 1, and the ranking is lost.
        far = {key.input: inputs[key.input] + key.sign * 64.0} if key.rounding else {}
        results = subject.attempt(far) if far and not key.absolute else None
        is_lost = results is not None and not key.holds(results[name], inputs | far)
        return Acceptable(dataclasses.replace(key, saturates=is_lost))
    data = max(steps, key=lambda n: inputs[n].size)
    if wanted.dtype != bool and 0 < 4 * wanted.size < inputs[data].size:
        # A count, as of top-p, follows the scale of its data. A rounded threshold moves it so too.
        scales = (1 + 1 / 8, 1 - 1 / 8, 1 + 6 * steps[data], 1 - 6 * steps[data])
        trials = [subject.attempt({data: inputs[data] * x}) or subject.expected for x in scales]
        up, down = (np.subtract(x[name], wanted, dtype=np.float64) for x in trials[:2])
        if ((up * down < 0) & (np.abs(up + down) <= 1 + np.abs(up - down) / 2)).mean() > 0.5:
            known = next(x for x in (found.bounds, found.seen, wanted[None]) if x is not None)
            reach = np.stack([*known, *(x[name] for x in trials[2:])])
            return Acceptable(bounds=np.stack([reach.min(axis=0), reach.max(axis=0)]))
    if found.seen is None:
        return found
    more = []
    # Hidden scores may be flat in the inputs, so their ties reach farther. A bias, which can be
    # raised as a whole to no effect, is rounded with the scores that it is added to.
    scores, least = min(1.0, magnitude(inputs[data]).max()), {}
    for bias in steps.keys() - {data}:
        raised = subject.attempt({bias: inputs[bias] + 4 * scores})
        if raised is not None and inputs[bias].size > 1 and (raised[name] == wanted).mean() > 0.9:
            least[bias] = scores * steps[data] / steps[bias] / 3
    for pair in subject.pairs({n: 6 * x for n, x in steps.items()}, 1, least):
        more += [x[name] for _, x in pair if x[name].shape == wanted.shape]
    return Acceptable(seen=np.stack([*found.seen, *more]))
