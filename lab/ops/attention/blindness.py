"""Which standard faults an attention case would let pass; see docs/verdicts.md.

Each fault is planted in the reference, on rows that the verdict judges. It counts as seen only
once it moves a result well past its allowance, so a search that is cut short errs towards blind.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lab.ops.attention.reference.arithmetic import Arrays
from lab.ops.attention.reference.head import Head, Solver, solve
from lab.ops.op import Tensors
from lab.verdicts.verdict import SURE_TO_SHOW, error_ratios

PREFIX = "blind."
SCALE_ERROR = 0.02
KEY_BLOCK = 16  # the smallest tile or page in use; a larger one that is lost takes one with it
LARGE_TILE = 128  # a maximum that rises from one of these to the next does so in smaller ones too
FIRST_ROWS = 16  # most faults show on these, and the search ends
# Scores of one head on which a fault is tried: a share of them all, within these bounds.
SHARE, LEAST_SCORES, MOST_SCORES = 1 / 16, 2**18, 2**22
MOST_SCORES_FOR_BLOCKS = 2**25


class Fault(NamedTuple):
    name: str
    plant: Callable[[Head], Head]
    rows: np.ndarray  # flags of the rows that it may change
    least_keys: int | None = None  # that such a row must see; None if it changes what a row sees
    form: int = 0  # each form of a fault must be seen
    solver: Solver = solve


def blind_to(expected: Tensors, outputs: Tensors) -> list[str]:
    """Of a run that gave these outputs: the LSE shows much that `out` does not."""
    return [
        key.removeprefix(PREFIX)
        for key in sorted(expected)
        if key.startswith(PREFIX) and ("out" not in outputs or expected[key][int("lse" in outputs)])
    ]


class Survey:
    """Wraps the reference's solver, and tries the faults on each head as it is solved."""

    def __init__(self, solver: Solver = solve) -> None:
        self._solver = solver
        # Both hold flags for a run that gives `out` alone, and for one that also gives the LSE.
        # Threads only ever set them, so the result does not depend on their order.
        self._seen: dict[tuple[str, int], np.ndarray] = {}
        self._unseen_block = np.zeros(2, bool)

    def __call__(self, head: Head) -> Arrays:
        solved = self._solver(head)
        for fault in _faults(head):
            self._try(fault, head, solved)
        if not self._unseen_block.all():
            self._unseen_block[_has_unseen_block(head, solved, self._unseen_block[0])] = True
        return solved

    def result(self) -> Arrays:
        """`blind.FAULT` for each fault that applies: blind without the LSE, and with it."""
        blind = {f"{PREFIX}key-block": self._unseen_block}
        for (name, _), seen in self._seen.items():
            blind[PREFIX + name] = blind.get(PREFIX + name, False) | ~seen
        return blind

    def _try(self, fault: Fault, head: Head, solved: Arrays) -> None:
        key, rows = (fault.name, fault.form), np.flatnonzero(fault.rows & ~head.unjudged)
        if not len(rows) or self._seen.get(key, [False])[0]:
            return
        width = max(float(head.rows.n_keys[rows].mean()), 1.0)
        most = int(np.clip(SHARE * width * len(rows), LEAST_SCORES, MOST_SCORES) / width)
        for count in sorted({min(len(rows), n) for n in (FIRST_ROWS, max(most, FIRST_ROWS))}):
            chosen = rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]
            right = head.forward_of(chosen)
            faulty, counts = fault.plant(right), _visible_counts(right)
            if fault.least_keys is None:
                applies = counts != _visible_counts(faulty)
            else:
                applies = (counts > 0) & (
                    counts + np.isfinite(right.rows.sinks) >= fault.least_keys
                )
            if applies.any():
                seen, got = self._seen.setdefault(key, np.zeros(2, bool)), fault.solver(faulty)
                seen[_shows(head, solved, chosen, got["out"], got["lse"]).any(axis=1)] = True
                if seen[0]:
                    return


def _faults(head: Head) -> Iterator[Fault]:
    rows, c, terms, n_keys = head.rows, head.constants, head.terms, len(head.keys.k)
    live = rows.n_keys > 0

    def constant(**changes: float | None) -> Callable[[Head], Head]:
        return lambda head: replace(head, constants=c._replace(**changes))  # type: ignore[arg-type]

    def without(term: str) -> Callable[[Head], Head]:
        return lambda head: replace(head, terms=replace(head.terms, **{term: None}))  # type: ignore[arg-type]

    if c.scale:
        yield Fault("scale", constant(scale=c.scale * (1 + SCALE_ERROR)), live, 2)
    if c.softcap:
        yield Fault("softcap", constant(softcap=None), live, 2)
    if (has_sink := np.isfinite(rows.sinks)).any():
        for form, shift in enumerate((-np.inf, np.log(2))):  # ignored, or counted twice
            plant = functools.partial(_shifted_sinks, shift=shift)
            yield Fault("sinks", plant, live & has_sink, 1, form)
    for name, term in (("bias", "bias"), ("alibi", "slopes")):
        if getattr(terms, term) is not None:
            yield Fault(name, without(term), live, 2)
    for name, term in (("mask", "mask"), ("segments", "segments"), ("tree-mask", "tree")):
        if getattr(terms, term) is not None:
            yield Fault(name, without(term), live)
    if other := head.next_keys:
        yield Fault("head-pairing", lambda x: replace(x, keys=other()), live, 1)
    yield Fault(
        "last-key",
        lambda x: _with(x, end_key=x.rows.end_key.clip(None, n_keys - 1)),
        live & (rows.end_key == n_keys),
    )
    long = rows.n_keys >= LARGE_TILE + KEY_BLOCK
    yield Fault("rescale", lambda x: x, long, LARGE_TILE + KEY_BLOCK, solver=_not_rescaled)
    if (page := head.page_size) and live.any():  # a fault at every boundary is at this one too
        key = max(-(-int(rows.first_key[live].min()) // page), 1) * page
        plant = functools.partial(_key_lost, key=key)
        yield Fault("page-edge", plant, (rows.first_key <= key) & (key < rows.end_key))
    for form, (left, right) in enumerate(((0, -1), (0, 1), (-1, 0), (1, 0))):
        if (
            head.band.window[0] is not None
            if left
            else head.band.causal or head.band.window[1] is not None
        ):
            name = "mask-edge" if right and head.band.causal else "window-edge"
            plant = functools.partial(_moved_edge, left=left, right=right)
            yield Fault(name, plant, plant(head).rows.n_keys != rows.n_keys, form=form)
    if extra := next((-n_keys % tile for tile in (16, 32, 64, 128) if n_keys % tile), 0):
        plant = functools.partial(_padded_tail, extra=extra)
        yield Fault("padded-tail", plant, live & (plant(head).rows.sinks != rows.sinks), 1)


def _with(head: Head, **per_row: np.ndarray) -> Head:
    return replace(head, rows=head.rows._replace(**per_row))


def _shifted_sinks(head: Head, shift: float) -> Head:
    return _with(head, sinks=head.rows.sinks + shift)


def _moved_edge(head: Head, left: int, right: int) -> Head:
    """With each row's range widened by these numbers of keys."""
    before, after = head.band.window
    band = head.band._replace(window=(None if before is None else before + left + right, after))
    first, end = band.key_ranges(head.terms.position + right, len(head.keys.k))
    return _with(head, first_key=first, end_key=end)


def _key_lost(head: Head, key: int) -> Head:
    sizes = head.terms.query.max() + 1, len(head.keys.k)
    own, of_keys = head.terms.segments or (np.zeros((head.terms.sequence + 1, n)) for n in sizes)
    hidden = np.where(np.arange(of_keys.shape[1]) == key, -1, of_keys)
    return replace(head, terms=replace(head.terms, segments=(own, hidden)))


def _not_rescaled(head: Head) -> Arrays:
    """From an online softmax that does not rescale its output when the running maximum rises."""
    result = head.without_keys()
    for rows, keys in head.blocks():
        softmax, tile = head.softmax(rows, keys), np.arange(keys.start, keys.stop) // LARGE_TILE
        tile_max = np.maximum.reduceat(softmax.p, np.unique(tile, return_index=True)[1], axis=1)
        running = np.maximum.accumulate(tile_max, axis=1).clip(1e-300)
        weights = softmax.dropped(softmax.p) / running[:, tile - tile[0]] * running[:, -1:]
        result["out"][rows], result["lse"][rows] = weights @ head.keys.v[keys], softmax.lse
    return result


def _padded_tail(head: Head, extra: int) -> Head:
    """With the last tile's zeros attended to. A key of zeros acts as a sink of 0."""
    n_keys = len(head.keys.k)
    _, end = head.band.key_ranges(head.terms.position, n_keys + extra)
    return _with(head, sinks=np.logaddexp(head.rows.sinks, np.log((end - n_keys).clip(0))))


def _visible_counts(head: Head) -> np.ndarray:
    counts = head.rows.n_keys
    if head.terms.hides:
        for rows, keys in head.blocks():
            counts[rows] = np.sum(head.visible(rows, keys), axis=1)  # type: ignore[arg-type]
    return counts


def _shows(
    head: Head, solved: Arrays, rows: np.ndarray, out: np.ndarray, lse: np.ndarray
) -> np.ndarray:
    """(2, rows): whether these results are sure to fail by `out`, and by `out` or the LSE."""
    by_out, by_lse = (
        error_ratios(
            got.reshape(len(rows), -1),
            solved[name][rows].reshape(len(rows), -1),
            solved[f"allowance.{name}"][rows, None],
            dtype,
            None,
        )[0].max(axis=1, initial=0.0)
        > SURE_TO_SHOW
        for name, got, dtype in (("out", out, head.constants.precision.dtype), ("lse", lse, "f4"))
    )
    return np.array([by_out, by_out | by_lse])


def _has_unseen_block(head: Head, solved: Arrays, lse_is_enough: bool) -> np.ndarray:
    """Whether some block of keys that a row sees could be lost unnoticed, without and with LSE."""
    n_blocks = -(-len(head.keys.k) // KEY_BLOCK)
    seen = np.zeros((2, n_blocks), bool)
    order, budget = np.flatnonzero(head.rows.n_keys)[::-1], MOST_SCORES_FOR_BLOCKS
    reached = np.zeros(len(head.keys.k), bool)
    if len(order) and not head.terms.hides:
        reached[head.rows.first_key[order].min() : head.rows.end_key[order].max()] = True
    # First a few rows throughout, which are nearly always enough; then the others.
    for chosen in (np.union1d(order[::FIRST_ROWS], order[-1:]), np.sort(order)):
        if seen[int(lse_is_enough)].all():
            break
        part = head.forward_of(chosen)
        for rows, keys in reversed(list(part.blocks())):
            at = slice(keys.start // KEY_BLOCK, -(-keys.stop // KEY_BLOCK))
            if seen[int(lse_is_enough), at].all():
                continue
            if head.terms.hides:
                reached[keys] |= np.any(part.visible(rows, keys), axis=0)  # type: ignore[arg-type]
            if budget > 0:
                budget -= (keys.stop - keys.start) * (rows.stop - rows.start)
                seen[:, at] |= _blocks_shown(head, solved, part, chosen[rows], rows, keys)
    return ~seen[:, np.flatnonzero(reached) // KEY_BLOCK].all(axis=1)


def _blocks_shown(
    head: Head, solved: Arrays, part: Head, chosen: np.ndarray, rows: slice, keys: slice
) -> np.ndarray:
    """(2, blocks): whether the loss of each block shows, in the row where it weighs most."""
    softmax, padding = part.softmax(rows, keys), (keys.start % KEY_BLOCK, -keys.stop % KEY_BLOCK)

    def by_block(per_score: np.ndarray) -> np.ndarray:
        return np.pad(per_score, ((0, 0), padding)).reshape(len(chosen), -1, KEY_BLOCK)

    v = np.pad(head.keys.v[keys], (padding, (0, 0)))
    p = by_block(softmax.p)
    kept = p if softmax.dropout is None else by_block(softmax.dropped(softmax.p))
    shares, block = p.sum(axis=2), np.arange(p.shape[1])
    telling = (
        shares * ~head.unjudged[chosen, None] / (solved["allowance.out"][chosen, None] + 1e-300)
    )
    best = np.nan_to_num(telling).argmax(axis=0)
    lost = (kept[best, block, None] @ v.reshape(len(block), KEY_BLOCK, -1))[:, 0]
    out, rest = solved["out"][chosen[best]] - lost, 1 - shares[best, block]
    # Where the block holds nearly all the weight, that subtraction leaves only noise.
    if len(heavy := np.flatnonzero(rest < 1e-6)):
        others = (block != heavy[:, None])[..., None]
        out[heavy] = (kept[best[heavy]] * others).reshape(len(heavy), -1) @ v
        rest[heavy] = (p[best[heavy]] * others).sum(axis=(1, 2)) + softmax.p_sink[best[heavy]]
    lse = solved["lse"][chosen[best]] + np.log(rest)
    shown = _shows(head, solved, chosen[best], out / np.maximum(rest, 1e-300)[:, None], lse)
    return shown & ~head.unjudged[chosen[best]]
