"""Faults of the backward pass alone: the forward results are right, and gradients are not.

A flash backward pass rebuilds P from the saved LSE, so its faults are those of no forward call and
the reference cannot make them. They are emulated here, on a few of the wrong rows.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import ml_dtypes
import numpy as np

from lab.ops.attention.explain.trial import Spot, Trial
from lab.verdicts.findings import Cause, Explanation
from lab.verdicts.verdict import chunks
from npu_runner.ops.attention.call import AttentionCall

GRADIENTS = ("dq", "dk", "dv")
MOST_SCORES = 2**25  # of one KV head, all of which dk and dv need
REPRODUCED = 0.25  # of the error may be left
AS_GOOD = 0.02  # of the error more than the best fault leaves
SLACK_ULPS = 8  # of a faulty row, which may be far larger than the one that the allowance is for


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward:
    """A backward pass with a switch for each thing that goes wrong. The defaults are right."""

    cause: Cause
    call: AttentionCall  # as the backward pass sees it
    forward: AttentionCall  # the call whose LSE and output it uses
    delta: bool = True
    dsoftcap: bool = True
    lse_factor: float = 1.0
    heads: slice = dataclasses.field(default_factory=lambda: slice(None))  # of a GQA group
    swapped: bool = False


def _faults(call: AttentionCall, others: Iterable[Trial]) -> Iterator[_Backward]:
    def fault(name: str, what: str, fix: str) -> _Backward:
        return _Backward(Cause(f"backward-{name}", what, fix), call, call)

    but = dataclasses.replace
    fix = "use dS = P * (dP - delta), with delta = sum(dout * out) over the head dim"
    yield but(fault("delta-dropped", "delta is left out", fix), delta=False)
    fix = "rebuild P as exp(scores - lse), with both in one base"
    for factor in (math.log(2), 1 / math.log(2)):
        yield but(fault("lse-base", "the saved LSE is in another base", fix), lse_factor=factor)
    if call["softcap"]:
        what, fix = (
            "the softcap's derivative is left out",
            "multiply dS by 1 - tanh(s / softcap)**2",
        )
        yield but(fault("softcap-derivative", what, fix), dsoftcap=False)
    if "dlse" in call:
        made = fault("dlse-ignored", "the LSE's cotangent is ignored", "subtract dlse from delta")
        yield but(made, call=call.but(dlse=None))
    for which, heads in (("first", slice(1)), ("last", slice(-1, None))) if call.group > 1 else ():
        what = f"only the {which} query head of each GQA group counts"
        yield but(fault("gqa-not-summed", what, "add up dk and dv over the group"), heads=heads)
    if call["k"].shape == call["v"].shape:
        yield but(fault("dk-dv-swapped", "they are exchanged", "return dq, dk, dv"), swapped=True)
    for other in others:
        same_rows = np.array_equal(other.call.queries.lengths, call.queries.lengths)
        if same_rows and all(other.call[name] is call[name] for name in "qkv"):
            made = fault(other.causes[0].name, other.causes[0].what, other.causes[0].fix)
            yield but(made, call=other.call)
            yield but(made, call=other.call, forward=other.call)


def _scores(call: AttentionCall, spot: Spot, keys: slice) -> tuple[np.ndarray, ...]:
    """The masked scores, the softcap's derivative, and dropout's factor."""
    sequence, head, rows = spot
    q = call.real_rows("q", sequence, head)[rows]
    scores = call.scale * q @ call.real_rows("k", sequence, head // call.group)[keys].T
    visible, dsoftcap, kept = call.visible(*spot), np.ones(()), np.ones(())
    if cap := call["softcap"]:
        scores = cap * np.tanh(scores / cap)
        dsoftcap = 1 - (scores / cap) ** 2
    scores += np.broadcast_to(call.added(*spot), visible.shape)[:, keys]
    if rate := call["dropout_rate"]:
        kept = call.per_score("dropout_mask", *spot)[:, keys] / (1 - rate)
    return np.where(visible[:, keys], scores, -np.inf), dsoftcap, kept


def _saved(call: AttentionCall, spot: Spot) -> tuple[np.ndarray, np.ndarray]:
    """What a forward pass leaves for the backward pass: the LSE, and delta."""
    sequence, head, rows = spot
    scores, _, kept = _scores(call, spot, slice(None))
    sink = float(call["sinks"][head]) if "sinks" in call else -np.inf
    top = np.maximum(scores.max(axis=1, initial=-1e300), sink)
    lse = top + np.log(np.exp(scores - top[:, None]).sum(axis=1) + np.exp(sink - top))
    probs = np.nan_to_num(np.exp(scores - lse[:, None])) * kept
    out = probs @ call.real_rows("v", sequence, head // call.group)
    return lse, (call.real_rows("dout", sequence, head)[rows] * out).sum(axis=1)


class _Emulator:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._saved = functools.cache(
            lambda call, b, head, *rows: _saved(call, Spot(b, head, slice(*rows)))
        )

    def _terms(self, fault: _Backward, spot: Spot, keys: slice) -> dict[str, np.ndarray]:
        """What these rows and keys add to each gradient."""
        call, (sequence, head, rows) = fault.call, spot
        lse, delta = self._saved(fault.forward, sequence, head, rows.start, rows.stop)
        q, dout = (call.real_rows(name, sequence, head)[rows] for name in ("q", "dout"))
        k, v = (call.real_rows(name, sequence, head // call.group)[keys] for name in "kv")
        scores, dsoftcap, kept = _scores(call, spot, keys)
        lse = np.where(np.isfinite(lse), lse * fault.lse_factor, np.inf)
        probs, delta = np.exp(scores - lse[:, None]), delta * fault.delta
        if "dlse" in call:
            delta = delta - call.real_rows("dlse", sequence, head)[rows]
        dscores = probs * (dout @ v.T * kept - delta[:, None]) * call.scale
        dscores *= dsoftcap if fault.dsoftcap else 1.0
        return {"dq": dscores @ k, "dk": dscores.T @ q, "dv": (probs * kept).T @ dout}

    def _gradient(self, fault: _Backward, name: str, spot: Spot, like: np.ndarray) -> np.ndarray:
        if name == "dq":
            return self._terms(fault, spot, slice(None))["dq"]
        call, total = fault.call, np.zeros(like.shape)
        name = {"dk": "dv", "dv": "dk"}[name] if fault.swapped else name
        sizes = int(call.queries.lengths[spot.sequence]), int(call.keys.room[spot.sequence])
        for head in range(spot.head * call.group, (spot.head + 1) * call.group)[fault.heads]:
            for rows in chunks(*sizes):
                term = self._terms(fault, Spot(spot.sequence, head, rows), spot.rows)[name]
                total[: len(term)] += term[: len(total)]  # the fault may see fewer or more keys
        return total

    def left_over(self, fault: _Backward, name: str, spots: list[Spot]) -> float:
        """The share of the errors in `name` that the fault leaves; inf unless it gives them."""
        trial, worst = self._trial, 0.0
        ulp = float(ml_dtypes.finfo(trial.call["q"].dtype).eps)
        for spot in spots:
            got, right, allowed = (
                trial.call.rows(name, x, spot.sequence, spot.head)[spot.rows].astype(np.float64)
                for x in (
                    trial.outputs[name],
                    trial.expected[name],
                    trial.expected[f"allowance.{name}"],
                )
            )
            made = self._gradient(fault, name, spot, got)
            rows = np.isfinite(got).all(axis=1) & np.isfinite(allowed)
            left = np.abs(got - made)[rows]
            allowed = (allowed + SLACK_ULPS * ulp * np.abs(made).max(axis=1))[rows, None]
            share = float(np.linalg.norm(left) / np.linalg.norm((got - right)[rows]))
            if not (share <= REPRODUCED and (left <= allowed).all()):
                return math.inf
            worst = max(worst, share)
        return worst


def diagnose(trial: Trial, others: Iterable[Trial], found: Explanation) -> None:
    """Names what it can of `found.unexplained`. `others` are mistaken calls to try."""
    call = trial.call
    wrong = [x for x in trial.well_shaped(*GRADIENTS) if x in found.unexplained]
    spots = {x: trial.spots(x) for x in wrong if trial.outputs[x].any()}
    if (call.queries.lengths * call.keys.lengths).max() * call.group > MOST_SCORES:
        if spots.keys() - {"dq"}:
            found.notes.append("dk and dv were not emulated on a case this large; shrink it first")
        spots = {name: each for name, each in spots.items() if name == "dq"}
    emulator, fits = _Emulator(trial), []
    for fault in _faults(call, others) if any(spots.values()) else ():
        found.tried += 1
        shares: dict[str, float] = {}
        for name in filter(spots.get, spots):
            # Running the forward pass again takes long, and would change dq too.
            worth_trying = name == "dq" or fault.forward is call or "dq" in shares
            if worth_trying and (share := emulator.left_over(fault, name, spots[name])) < math.inf:
                shares[name] = share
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
