"""Attention for one KV head of one sequence, with the rounding allowance of every row.

Each block of query rows takes a plain softmax over all the keys that it can see. With
`indices` a block is one query's heads and its list, so the work follows queries × listed keys.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lab.ops.attention.reference import arithmetic
from lab.ops.attention.reference.arithmetic import (
    OF_KEYS,
    OF_QUERIES,
    Arrays,
    Constants,
    Keys,
    Rows,
    ScoreTerms,
    take,
)
from lab.ops.attention.reference.terms import BiasGradient, Terms

type Solver = Callable[[Head], Arrays]

BLOCK_ELEMENTS = 2**20
BLOCK_ROWS = 128


@dataclass(frozen=True)
class Head:
    """Query rows (of all the heads in a group) and the keys that they share, in float64."""

    constants: Constants
    rows: Rows
    keys: Keys
    terms: Terms
    stored_keys: Callable[[int, int], Keys]  # (KV head, count): its keys, then the padding
    n_stored: int  # the largest such count
    unjudged: np.ndarray  # flags of the rows that a NaN or inf in the inputs reaches
    dbias: BiasGradient | None = None
    # If given, flags of the only rows whose dq, and the only keys whose dk and dv, are wanted.
    sample: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def wants_gradients(self) -> bool:
        return bool(self.rows.dout.shape[1])

    def forward_of(self, chosen: np.ndarray) -> "Head":
        """With only these rows, and no gradients."""
        rows, terms = take(self.rows._replace(dout=self.rows.dout[:, :0]), chosen), self.terms
        per_row = {x: getattr(terms, x)[chosen] for x in ("head", "query", "position", "diagonal")}
        terms, unjudged = replace(terms, **per_row), self.unjudged[chosen]
        return replace(self, rows=rows, terms=terms, unjudged=unjudged, dbias=None, sample=None)

    def blocks(self, most_rows: int = 0, most_elements: int = 0) -> Iterator[tuple[slice, slice]]:
        """Rows and their keys. Rows far apart under a window go to different blocks."""
        if self.terms.indices is not None:
            starts = np.flatnonzero(np.diff(self.terms.query, prepend=-1, append=-1)).tolist()
            for start, stop in itertools.pairwise(starts):
                if slots := int(self.rows.end_key[start]):
                    yield slice(start, stop), slice(0, slots)
            return
        most_rows, start = most_rows or BLOCK_ROWS, 0
        while start < len(self.rows.q):
            first, end = (x[start : start + most_rows] for x in self.rows[2:4])
            span = np.maximum.accumulate(end) - np.minimum.accumulate(first)
            fits = span <= 2 * (np.maximum.accumulate(end - first).clip(0) + most_rows)
            fits &= span * np.arange(len(span)) < (most_elements or BLOCK_ELEMENTS)
            count = len(fits) if fits.all() else max(int(fits.argmin()), 1)
            if span[count - 1] > 0:
                keys = slice(int(first[:count].min()), int(end[:count].max()))
                yield slice(start, start + count), keys
            start += count

    def places(self, rows: slice, keys: slice) -> np.ndarray:
        """Where a block's keys lie in the sequence. -1 is an unused slot of a list."""
        if self.terms.indices is None:
            return np.arange(keys.start, keys.stop)
        return self.terms.listed(rows.start, keys)

    def keys_of(self, rows: slice, keys: slice) -> Keys:
        """Those of a block. An unused slot of a list holds zeros."""
        if self.terms.indices is None:
            return take(self.keys, keys)
        places = self.places(rows, keys)
        found = take(self.keys, places)
        for x in found:
            x[places < 0] = 0
        times = times_listed(places)
        return found.repeated(times) if (times > 1).any() else found

    def visible(self, rows: slice, keys: slice) -> np.ndarray | None:
        """Which of these keys each row sees; None if all."""
        if self.terms.indices is not None:
            return self.terms.shown(rows, keys)
        first, end = self.rows.first_key[rows, None], self.rows.end_key[rows, None]
        shown = self.terms.shown(rows, keys)
        if first.max() <= keys.start and end.min() >= keys.stop:
            return shown
        key = np.arange(keys.start, keys.stop)
        return (key >= first) & (key < end) & (True if shown is None else shown)

    def softmax(self, rows: slice, keys: slice, own: Keys | None = None) -> arithmetic.Softmax:
        """`own` is `keys_of` the block, if the caller has them."""
        added, dropout = self.terms.added(rows, keys), self.terms.dropout(rows, keys)
        terms = ScoreTerms(self.visible(rows, keys), added, dropout)
        own = own or self.keys_of(rows, keys)
        return arithmetic.softmax(np, self.constants, take(self.rows, rows), own, terms)

    def without_keys(self) -> Arrays:
        """Every row's results as if it saw no key."""
        n_rows, sinks = len(self.rows.q), self.rows.sinks
        error = np.where(np.isfinite(sinks), arithmetic.lse_rounding(np, sinks, np.zeros(1)), 0.0)
        result = {"out": np.zeros((n_rows, self.keys.v.shape[1])), "lse": sinks.copy()}
        result |= {"allowance.out": np.zeros(n_rows), "allowance.lse": error}
        if self.wants_gradients:
            dsinks = np.where(np.isfinite(sinks), self.rows.dlse, 0.0)
            for name, columns in self.constants.parts("dq").items():
                result[name] = np.zeros_like(self.rows.q[:, columns])
                result[f"allowance.{name}"] = np.zeros(n_rows)
            result |= {"dsinks": dsinks, "allowance.dsinks": np.abs(dsinks) * error}
        return result


def times_listed(places: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(places, return_inverse=True, return_counts=True)
    return np.where(places < 0, 1, counts[which])


def _add_listed(sums: Arrays, places: np.ndarray, terms: Arrays) -> None:
    """A key that is listed n times gets n equal terms, whose errors are in step."""
    keys, slots, times = np.unique(places, return_index=True, return_counts=True)
    keys, slots, times = (x[keys >= 0] for x in (keys, slots, times))
    for name, term in terms.items():
        sums[name][keys] += (term[slots].T * times ** (1 + name.startswith("variance"))).T


def solve(head: Head) -> Arrays:
    """Results and allowances. `dsinks` and its allowance are each row's term of the sum."""
    c, result = head.constants, head.without_keys()
    sums = arithmetic.key_sums(head.keys) if head.wants_gradients else {}
    for at, of_keys in head.blocks():
        rows, keys = take(head.rows, at), head.keys_of(at, of_keys)
        softmax, places = head.softmax(at, of_keys, keys), head.places(at, of_keys)
        output = arithmetic.output(np, c, rows, keys, softmax)
        found = arithmetic.forward_results(c, rows, softmax, output)
        if sums:
            columns: slice | np.ndarray = slice(None)
            narrow = softmax
            if head.sample is not None:
                columns = np.flatnonzero(head.sample[1][places])
                narrow = softmax.of_keys(columns)
            some, with_dbias = take(keys, columns), head.dbias is not None
            grads = arithmetic.backward(np, c, rows, some, narrow, output, with_dbias)
            found |= grads.of_rows
            if head.terms.indices is None:
                for name, term in grads.of_keys.items():
                    sums[name][of_keys][columns] += term
            else:
                _add_listed(sums, places[columns], grads.of_keys)
            if head.dbias is not None:
                head.dbias.add(head.terms, at, of_keys, grads.of_scores)
            if head.sample is not None and (chosen := head.sample[0][at]).any():
                parts = take(rows, chosen), keys, take(softmax, chosen), take(output, chosen)
                for name, value in arithmetic.backward(np, c, *parts).of_rows.items():
                    found[name][chosen] = value
        for name, value in found.items():
            result[name][at] = value
    if sums:
        result |= arithmetic.finish_keys(c, sums, len(head.rows.q))
    if head.sample is not None:
        for name in result.keys() & {*OF_QUERIES, *OF_KEYS}:
            chosen = head.sample[name in OF_KEYS]
            result[name][~chosen], result[f"allowance.{name}"][~chosen] = 0.0, np.inf
    return result
