"""The search for a fault of the backward pass alone, where the forward results are right.

A flash backward pass rebuilds P from the saved LSE, so its faults are those of no forward call and
the reference cannot make them. They are emulated here, on a few of the wrong rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lab.faults import INAPPLICABLE
from lab.ops.attention import faults
from lab.ops.attention.explain.trial import Spot, Trial
from lab.ops.attention.faults.fault import Backward
from lab.ops.attention.reference.arithmetic import OF_KEYS, OF_QUERIES
from lab.ops.attention.reference.head import Head
from lab.verdicts.findings import Cause, Explanation

MOST_SCORES = 2**25  # of one KV head, all of which dk and dv need
REPRODUCED = 0.25  # of the error may be left
AS_GOOD = 0.02  # of the error more than the best fault leaves
SLACK_ULPS = 8  # of a faulty row, which may be far larger than the one that the allowance is for


class _Faulty(NamedTuple):
    cause: Cause
    switches: Backward
    backward: Trial  # the call as the backward pass sees it
    forward: Trial  # the call whose LSE and output it uses


def _faults(trial: Trial, others: Iterable[Trial]) -> Iterator[_Faulty]:
    call = trial.call
    for fault in faults.faults(call):
        if fault.backward:
            yield _Faulty(fault.cause, fault.backward, trial, trial)
    for other in others:
        try:
            same_rows = np.array_equal(other.problem.queries.lengths, call.queries.lengths)
        except INAPPLICABLE:
            continue
        if same_rows and all(other.call[name] is call[name] for name in "qkv"):
            name, what, fix, _ = dataclasses.astuple(other.causes[0])
            for forward in (trial, other):
                yield _Faulty(Cause(f"backward-{name}", what, fix), Backward(), other, forward)


def _saved(trial: Trial, sequence: int, heads: slice, queries: slice) -> np.ndarray:
    """What a forward pass leaves for the backward pass: the LSE in its two parts, and delta."""
    head = trial.head(sequence, heads, queries)
    saved = np.zeros((3, len(head.rows.q)))
    saved[1] = head.rows.sinks
    for rows, keys in head.blocks():
        softmax = head.softmax(rows, keys, own := head.keys_of(rows, keys))
        delta = np.vecdot(head.rows.dout[rows], softmax.dropped(softmax.p) @ own.v)
        saved[:, rows] = softmax.shift, softmax.shifted_lse, delta
    return saved


def _gradient(faulty: _Faulty, name: str, spot: Spot, saved: Callable[..., Any]) -> np.ndarray:
    """At a spot, whose head and rows are a KV head and its keys if the gradient is of those."""
    _, fault, backward, forward = faulty
    heads, rows, keys = range(spot.head, spot.head + 1), spot.rows, slice(None)
    if name in OF_KEYS:
        group, rows, keys = backward.call.group, keys, rows
        heads = range(spot.head * group, (spot.head + 1) * group)[fault.members]
        name = {"dk": "dv", "dv": "dk"}[name] if fault.swapped else name
    place = spot.sequence, slice(heads.start, heads.stop), rows
    head, (shift, lse, delta) = backward.head(*place), saved(forward, *place)
    if not (wanted := range(len(head.keys.k))[keys]):
        return np.zeros((0, 1))
    if fault.save_lse:
        lse = fault.save_lse(shift + lse) - shift
    columns = (head.constants.parts("dq") | head.constants.parts("dk")).get(name, slice(0))
    width = head.rows.q[:, columns].shape[1] or head.rows.dout.shape[1]
    total = np.zeros((len(wanted) if name in OF_KEYS else len(lse), width))
    for at, some in _blocks(head, wanted):
        own, q, dout = head.keys_of(at, some), head.rows.q[at, columns], head.rows.dout[at]
        softmax = head.softmax(at, some, own)
        gain = softmax.shift - shift[at] + softmax.shifted_lse - lse[at]
        p = softmax.p * np.exp(np.where(np.isfinite(lse[at]), gain, -np.inf))[:, None]
        per_row = delta[at] * fault.delta - head.rows.dlse[at] * fault.dlse
        ds = softmax.dropped(dout @ own.v.T) - per_row[:, None]
        ds *= p * head.constants.scale
        if fault.dsoftcap and softmax.dsoftcap is not None:
            ds *= softmax.dsoftcap
        if name in OF_QUERIES:
            total[at] = ds @ own.k[:, columns]
            continue
        places = head.places(at, some) - wanted.start
        if not fault.sums_queries:
            total[places] = 0
        if name != "dv" and (fault.as_key or name != "dkv"):
            np.add.at(total, places, ds.T @ q)
        if name in ("dv", "dkv") and fault.as_value:
            np.add.at(total, places, softmax.dropped(p).T @ dout)
    return total


def _blocks(head: Head, wanted: range) -> Iterator[tuple[slice, Any]]:
    """Rows with those of their keys, or the slots of their list, that lie in `wanted`."""
    if head.terms.indices is None:
        yield slice(None), slice(wanted.start, wanted.stop)
        return
    for rows, slots in head.blocks():
        places = head.places(rows, slots)
        if len(some := np.flatnonzero((places >= wanted.start) & (places < wanted.stop))):
            yield rows, some


def _left_over(trial: Trial, name: str, spots: list[Spot], emulate: Callable[..., Any]) -> float:
    """The share of the errors in `name` that the emulation leaves; inf unless it gives them."""
    ulp, worst = float(ml_dtypes.finfo(trial.call["q"].dtype).eps), 0.0
    tensors = trial.outputs[name], trial.expected[name], trial.expected[f"allowance.{name}"]
    for spot in spots:
        got, right, allowed = (trial.call.rows(name, x, *spot[:2])[spot.rows] for x in tensors)
        got, made, some = got.astype(np.float64), np.zeros(got.shape), emulate(name, spot)
        made[: len(some)] = some[: len(made)]  # the fault may see fewer or more keys
        rows = np.isfinite(got).all(axis=1) & np.isfinite(allowed)
        left = np.abs(got - made)[rows]
        allowed = (allowed + SLACK_ULPS * ulp * np.abs(made).max(axis=1))[rows, None]
        share = float(np.linalg.norm(left) / np.linalg.norm((got - right)[rows]))
        if not (share <= REPRODUCED and (left <= allowed).all()):
            return math.inf
        worst = max(worst, share)
    return worst


def _sinks_left_over(trial: Trial, faulty: _Faulty, saved: Callable[..., Any]) -> float:
    """As `_left_over`, in the head whose dsinks is worst."""
    _, fault, backward, forward = faulty
    worst, made, size = int(np.nanargmax(trial.ratios["dsinks"])), 0.0, 0.0
    for sequence in range(trial.call.batch):
        place = sequence, slice(worst, worst + 1), slice(None)
        rows, (shift, lse, delta) = backward.head(*place).rows, saved(forward, *place)
        lse = fault.save_lse(shift + lse) if fault.save_lse else shift + lse
        terms = np.exp(rows.sinks - lse) * (rows.dlse * fault.dlse - delta * fault.delta)
        made, size = made + np.nansum(terms), size + np.nansum(terms**2)
    got, ulp = float(trial.outputs["dsinks"][worst]), ml_dtypes.finfo(trial.call["q"].dtype).eps
    allowed = trial.expected["allowance.dsinks"][worst] + SLACK_ULPS * float(ulp) * size**0.5
    share = abs((got - made) / (got - trial.expected["dsinks"][worst]))
    return share if share <= REPRODUCED and abs(got - made) <= allowed else math.inf


def diagnose(trial: Trial, others: Iterable[Trial], found: Explanation) -> None:
    """Names what it can of `found.unexplained`. `others` are mistaken calls to try."""
    call = trial.call
    wrong = [x for x in trial.well_shaped(*OF_QUERIES, *OF_KEYS) if x in found.unexplained]
    spots = {x: trial.spots(x) for x in wrong if trial.outputs[x].any()}
    keys = call["indices"].shape[-1] if "indices" in call else call.keys.lengths
    if (call.queries.lengths * keys).max() * call.group > MOST_SCORES:
        if spots.keys() & OF_KEYS:
            found.notes.append("dk and dv were not emulated on a case this large; shrink it first")
        spots = {name: each for name, each in spots.items() if name in OF_QUERIES}
    saved, fits = functools.cache(_saved), []
    for fault in _faults(trial, others) if any(spots.values()) else ():
        found.tried += 1
        shares: dict[str, float] = {}
        emulate = functools.partial(_gradient, fault, saved=saved)
        for name in filter(spots.get, spots):
            # Running the forward pass again takes long, and would change dq too.
            may_fit = name in OF_QUERIES or fault.forward is trial or "dq" in shares
            if may_fit and (share := _left_over(trial, name, spots[name], emulate)) < math.inf:
                shares[name] = share
        # One number would fit many faults by chance, so another gradient must fit too.
        has_sinks = shares and trial.well_shaped("dsinks") and "dsinks" in found.unexplained
        if has_sinks and (share := _sinks_left_over(trial, fault, saved)) < math.inf:
            shares["dsinks"] = share
        fits.append((fault.cause, shares))
    # Separate kernels for dq and for dk and dv may each have their own fault.
    while fits := [(cause, shares) for cause, shares in fits if shares]:
        widest = max((shares.keys() for _, shares in fits), key=len)
        rivals = [(cause, max(x.values())) for cause, x in fits if x.keys() == widest]
        least, names = min(share for _, share in rivals), ", ".join(widest)
        first, *rest = (
            dataclasses.replace(cause, what=f"in the backward pass, for {names}: {cause.what}")
            for cause, share in rivals
            if share <= least + AS_GOOD
        )
        found.causes.append(first)
        found.add_alternatives(rest)
        found.evidence.append(
            f"emulating that around the worst, a middling and the last wrong row of {names} leaves "
            f"{least:.0%} of their error"
        )
        found.unexplained = [name for name in found.unexplained if name not in widest]
        fits = [(cause, {n: x for n, x in each.items() if n not in widest}) for cause, each in fits]
