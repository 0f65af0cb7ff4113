"""Which faults an attention case would let pass; see docs/check/verdicts.md.

Each fault is planted in the reference, on rows that the verdict judges. It counts as seen only
once it moves a result well past its allowance, so a search that is cut short errs towards blind.
"""

import functools
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from lab._math import cdiv
from lab.ops.attention import faults
from lab.ops.attention.faults.fault import KEY_TILES, Fault, only, with_rows
from lab.ops.attention.faults.softmax import IN_16_BITS, forward
from lab.ops.attention.reference.arithmetic import Arrays
from lab.ops.attention.reference.head import Head, Solver, solve
from lab.ops.attention.reference.problem import Problem
from lab.verdicts.findings import Tensors
from lab.verdicts.numbers import error_ratios
from lab.verdicts.verdict import SURE_TO_SHOW
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention.call import AttentionCall

STANDARD, PRECISION = "blind.", "blind16."  # prefixes of the two kinds of fault in a result
KEY_BLOCK = KEY_TILES[0]  # the smallest tile or page in use; a larger one holds one
FIRST_ROWS = 16  # most faults show on these, and the search ends
# Scores of one head on which a fault is tried: a share of them all, within these bounds.
SHARE, LEAST_SCORES, MOST_SCORES = 1 / 16, 2**18, 2**22
MOST_LISTS = 64  # on which it is tried, since each one's keys must be gathered
MOST_SCORES_FOR_BLOCKS = 2**25


def blind_to(expected: Tensors, outputs: Tensors, kind: str = STANDARD) -> list[str]:
    """Of a run that gave these outputs: the LSE shows much that `out` does not."""
    return [
        key.removeprefix(kind)
        for key in sorted(expected)
        if key.startswith(kind) and ("out" not in outputs or expected[key][int("lse" in outputs)])
    ]


class Survey:
    """Wraps the reference's solver, and tries the faults on each head as it is solved."""

    def __init__(self, arguments: Arguments, solver: Solver = solve) -> None:
        call = self._call = AttentionCall({}).but(**arguments)
        self._solver = solver
        self._problem = functools.cache(
            lambda x: Problem.of(**call.but(**x.changed(call)).arguments)
        )
        # Both hold flags for a run that gives `out` alone, and for one that also gives the LSE.
        # Threads only ever set them, so the result does not depend on their order.
        self._seen: dict[Fault, np.ndarray] = {}
        self._unseen_block = np.zeros(2, bool)

    @functools.cached_property  # by then the reference has checked the arguments
    def _faults(self) -> list[Fault]:
        return [fault for fault in faults.faults(self._call) if fault.blind_to]

    def __call__(self, head: Head) -> Arrays:
        solved = self._solver(head)
        for fault in self._faults if len(head.rows.q) else ():
            if not self._seen.get(fault, [False])[0]:
                self._try(fault, head, solved)
        if not self._unseen_block.all():
            self._unseen_block[_has_unseen_block(head, solved, self._unseen_block[0])] = True
        return solved

    def result(self) -> Arrays:
        """For each fault that applies, under its prefix: blind without the LSE, and with it."""
        blind = {f"{STANDARD}key-block": self._unseen_block}
        for fault, seen in self._seen.items():
            name = (PRECISION if fault.blind_to in IN_16_BITS else STANDARD) + fault.blind_to
            blind[name] = blind.get(name, False) | ~seen
        return blind

    def _try(self, fault: Fault, head: Head, solved: Arrays) -> None:
        planted = fault.plant(head) if fault.plant else _as_in(self._problem(fault), head)
        if head.terms.indices is not None and fault.least_keys is None:
            planted = only(planted, _sees_others(head, planted))
        if not len(rows := np.flatnonzero(~planted.unjudged)):
            return
        if head.terms.indices is not None:
            queries = np.unique(head.terms.query[rows])
            rows = rows[np.isin(head.terms.query[rows], queries[:: cdiv(len(queries), MOST_LISTS)])]
        width = max(float(head.rows.n_keys[rows].mean()), 1.0)
        most = int(np.clip(SHARE * width * len(rows), LEAST_SCORES, MOST_SCORES) / width)
        if fault.blind_to in IN_16_BITS:  # it is in every row alike
            most = FIRST_ROWS
        for count in sorted({min(len(rows), n) for n in (FIRST_ROWS, max(most, FIRST_ROWS))}):
            chosen = rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]
            faulty = planted.forward_of(chosen)
            if _applies(fault, head, chosen, faulty).any():
                seen = self._seen.setdefault(fault, np.zeros(2, bool))
                got = (fault.solver or forward)(faulty)
                seen[_shows(head, solved, chosen, got["out"], got["lse"]).any(axis=1)] = True
                if seen[0]:
                    return


def _as_in(problem: Problem, head: Head) -> Head:
    """The head of a call with other options, without converting its tensors again.

    A mask that moves leaves ALiBi and a draft tree where they are: they could give it away.
    """
    right, was, n_keys = head.rows, head.terms, len(head.keys.k)
    length = int(problem.keys.lengths[was.sequence])
    count = min(length, head.n_stored, n_keys + KEY_TILES[-1])
    terms = problem.terms(was.sequence, was.head, was.query)
    diagonal = terms.diagonal - (length - count) * (problem.q_offset is None)
    terms = replace(
        terms, position=was.position, diagonal=diagonal, first_draft=was.first_draft, length=count
    )
    first, end = terms.key_ranges(count)
    sinks = np.where(np.isfinite(right.sinks), problem.sink_logits[was.head], -np.inf)
    head = with_rows(head, sinks=sinks, first_key=first, end_key=end)
    head = replace(head, constants=problem.constants, terms=terms)
    if count > n_keys and (was.indices is not None or (end > n_keys).any()):
        head = replace(head, keys=head.stored_keys(int(was.head[0]) // problem.group, count))
    if was.indices is not None:
        return head
    moved = (first != right.first_key) | (end != right.end_key)
    if count > n_keys or (moved.any() and was.depth is None):
        return only(head, end > n_keys if count > n_keys else moved)
    return only(head, right.n_keys > 0)


def _applies(fault: Fault, head: Head, rows: np.ndarray, faulty: Head) -> np.ndarray:
    """Flags of the rows whose result the fault changes for some values."""
    count, first, last = keys = _visible_keys(head.forward_of(rows))
    if fault.least_keys is None and head.terms.indices is not None:
        return np.ones(len(rows), bool)  # by `_sees_others`
    if fault.least_keys is None:
        return (keys != _visible_keys(faulty)).any(axis=0)
    applies = (count > 0) & (count + np.isfinite(head.rows.sinks[rows]) >= fault.least_keys)
    return applies & (first // fault.tile < last // fault.tile) if fault.tile else applies


def _sees_others(head: Head, faulty: Head) -> np.ndarray:
    """Flags of the rows that get other keys than their list's in any order."""

    def keys(of: Head, row: int) -> np.ndarray:
        at, span = slice(row, row + 1), slice(of.rows.first_key[row], of.rows.end_key[row])
        places, visible = of.places(at, span), of.visible(at, span) if of.rows.n_keys[row] else None
        return np.sort(places if visible is None else places[visible[0]])

    _, firsts, of_row = np.unique(head.terms.query, return_index=True, return_inverse=True)
    return np.array([not np.array_equal(keys(head, x), keys(faulty, x)) for x in firsts])[of_row]


def _visible_keys(head: Head) -> np.ndarray:
    """(3, rows): how many keys a row sees, the first and the last; all 0 for none."""
    found = np.array([head.rows.n_keys, head.rows.first_key, head.rows.end_key - 1])
    for rows, keys in head.blocks() if head.terms.hides else ():
        visible = np.asarray(head.visible(rows, keys))
        first, after_last = visible.argmax(axis=1), visible[:, ::-1].argmax(axis=1)
        found[:, rows] = visible.sum(axis=1), keys.start + first, keys.stop - 1 - after_last
    return found * (found[0] > 0)


def _shows(
    head: Head, solved: Arrays, rows: np.ndarray, out: np.ndarray, lse: np.ndarray
) -> np.ndarray:
    """(2, rows): whether these results are sure to fail by `out`, and by `out` or the LSE."""

    def fails(name: str, got: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        got, wanted = (x.reshape(len(rows), -1) for x in (got, solved[name][rows]))
        ratios, _ = error_ratios(got, wanted, solved[f"allowance.{name}"][rows, None], dtype, None)
        return (ratios > SURE_TO_SHOW).any(axis=1)

    by_out = fails("out", out, head.constants.precision.dtype)
    return np.array([by_out, by_out | fails("lse", lse, np.float32)])


def _has_unseen_block(head: Head, solved: Arrays, lse_is_enough: bool) -> np.ndarray:
    """Whether some block of keys that a row sees could be lost unnoticed, without and with LSE."""
    n_keys = len(head.keys.k) if head.terms.indices is None else head.terms.indices.shape[1]
    n_blocks = cdiv(n_keys, KEY_BLOCK)
    seen = np.zeros((2, n_blocks), bool)
    order, budget = np.flatnonzero(head.rows.n_keys)[::-1], MOST_SCORES_FOR_BLOCKS
    reached = np.zeros(n_keys, bool)
    if len(order) and not head.terms.hides:
        reached[head.rows.first_key[order].min() : head.rows.end_key[order].max()] = True
    # First a few rows throughout, which are nearly always enough; then the others.
    for chosen in (np.union1d(order[::FIRST_ROWS], order[-1:]), np.sort(order)):
        if seen[int(lse_is_enough)].all():
            break
        part = head.forward_of(chosen)
        for rows, keys in reversed(list(part.blocks())):
            at = slice(keys.start // KEY_BLOCK, cdiv(keys.stop, KEY_BLOCK))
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
    own = part.keys_of(rows, keys)
    softmax = part.softmax(rows, keys, own)
    padding = keys.start % KEY_BLOCK, -keys.stop % KEY_BLOCK

    def by_block(per_score: np.ndarray) -> np.ndarray:
        return np.pad(per_score, ((0, 0), padding)).reshape(len(chosen), -1, KEY_BLOCK)

    v = np.pad(own.v, (padding, (0, 0)))
    p = by_block(softmax.p)
    kept = p if softmax.dropout is None else by_block(softmax.dropped(softmax.p))
    shares, block = p.sum(axis=2), np.arange(p.shape[1])
    allowed = solved["allowance.out"][chosen, None] + 1e-300
    telling = shares * ~head.unjudged[chosen, None] / allowed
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
