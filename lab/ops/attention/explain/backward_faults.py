"""Faults of the backward pass alone: the forward results are right, and gradients are not.

A flash backward pass rebuilds P from the saved LSE, so its faults are those of no forward call and
the reference cannot make them. They are emulated here, on a few of the wrong rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from lab.ops.attention.explain.trial import Spot, Trial
from lab.ops.attention.reference.arithmetic import take
from lab.ops.attention.reference.head import Head
from lab.verdicts.findings import Cause, Explanation

GRADIENTS = ("dq", "dk", "dv")
MOST_SCORES = 2**25  # of one KV head, all of which dk and dv need
REPRODUCED = 0.25  # of the error may be left
AS_GOOD = 0.02  # of the error more than the best fault leaves
SLACK_ULPS = 8  # of a faulty row, which may be far larger than the one that the allowance is for


@dataclasses.dataclass(frozen=True, eq=False)
class _Backward:
    """A backward pass with a switch for each thing that goes wrong. The defaults are right."""

    cause: Cause
    backward: Trial  # the call as the backward pass sees it
    forward: Trial  # the call whose LSE and output it uses
    delta: bool = True
    dsoftcap: bool = True
    save_lse: Callable[[np.ndarray], np.ndarray] | None = None
    members: slice = dataclasses.field(default_factory=lambda: slice(None))  # of a GQA group
    swapped: bool = False


def _faults(trial: Trial, others: Iterable[Trial]) -> Iterator[_Backward]:
    def fault(name: str, what: str, fix: str, **switches: Any) -> _Backward:
        switches = {"backward": trial, "forward": trial} | switches
        return _Backward(Cause(f"backward-{name}", what, fix), **switches)

    call, fix = trial.call, "use dS = P * (dP - delta), with delta = sum(dout * out) over D"
    yield fault("delta-dropped", "delta is left out", fix, delta=False)
    what, fix = "the saved LSE is in another base", "rebuild P as exp(scores - lse) in one base"
    for factor in (math.log(2), 1 / math.log(2)):
        yield fault("lse-base", what, fix, save_lse=functools.partial(np.multiply, factor))
    what = "the saved LSE is too large for float32 to keep log(row sum), as under a bias of -1e9"
    fix = "save the row's maximum and its sum apart, or mask with -inf"
    yield fault("lse-rounded", what, fix, save_lse=lambda lse: lse.astype(np.float32))
    if call["softcap"]:
        what, fix = "the softcap's derivative is left out", "multiply dS by 1 - tanh(s / cap)**2"
        yield fault("softcap-derivative", what, fix, dsoftcap=False)
    if "dlse" in call:
        what, without = "the LSE's cotangent is ignored", Trial(call.but(dlse=None), {})
        yield fault("dlse-ignored", what, "subtract dlse from delta", backward=without)
    for which, one in (("first", slice(1)), ("last", slice(-1, None))) if call.group > 1 else ():
        what = f"only the {which} query head of each GQA group counts"
        yield fault("gqa-not-summed", what, "add up dk and dv over the group", members=one)
    if call["k"].shape == call["v"].shape:
        yield fault("dk-dv-swapped", "they are exchanged", "return dq, dk, dv", swapped=True)
    for other in others:
        same_rows = np.array_equal(other.call.queries.lengths, call.queries.lengths)
        if same_rows and all(other.call[name] is call[name] for name in "qkv"):
            name, what, fix, _ = dataclasses.astuple(other.causes[0])
            yield fault(name, what, fix, backward=other)
            yield fault(name, what, fix, backward=other, forward=other)


def _saved(head: Head) -> np.ndarray:
    """What a forward pass leaves for the backward pass: the LSE in its two parts, and delta."""
    saved = np.zeros((3, len(head.rows.q)))
    saved[1] = head.rows.sinks
    for rows, keys in head.blocks():
        softmax = head.softmax(rows, keys)
        delta = np.vecdot(head.rows.dout[rows], softmax.dropped(softmax.p) @ head.keys.v[keys])
        saved[:, rows] = softmax.shift, softmax.shifted_lse, delta
    return saved


def _gradients(
    fault: _Backward, head: Head, saved: np.ndarray, keys: slice
) -> dict[str, np.ndarray]:
    """What this head's rows and these keys add to each gradient."""
    (shift, lse, delta), (k, v, *_), rows = saved, take(head.keys, keys), head.rows
    if fault.save_lse:
        lse = fault.save_lse(shift + lse) - shift
    softmax = head.softmax(slice(None), keys)
    gain = np.where(np.isfinite(lse), softmax.shift - shift + softmax.shifted_lse - lse, -np.inf)
    p = softmax.p * np.exp(gain)[:, None]
    ds = p * (softmax.dropped(rows.dout @ v.T) - (delta * fault.delta - rows.dlse)[:, None])
    if fault.dsoftcap and softmax.dsoftcap is not None:
        ds *= softmax.dsoftcap
    ds *= head.constants.scale
    return {"dq": ds @ k, "dk": ds.T @ rows.q, "dv": softmax.dropped(p).T @ rows.dout}


class _Emulator:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._saved = trial, dict[object, np.ndarray]()

    def _gradient(self, fault: _Backward, name: str, spot: Spot, like: np.ndarray) -> np.ndarray:
        group, total = self._trial.call.group, np.zeros(like.shape)
        heads, rows, keys = range(spot.head, spot.head + 1), spot.rows, slice(0, None)
        if name != "dq":
            heads, rows, keys = (
                range(spot.head * group, (spot.head + 1) * group)[fault.members],
                slice(None),
                spot.rows,
            )
        name = {"dk": "dv", "dv": "dk"}.get(name, name) if fault.swapped else name
        place = spot.sequence, slice(heads.start, heads.stop), rows
        if (key := (fault.forward, place)) not in self._saved:
            self._saved[key] = _saved(fault.forward.head(*place))
        head = fault.backward.head(*place)
        # The fault may see fewer or more keys.
        keys = slice(*keys.indices(len(head.keys.k))[:2])
        if keys.stop > keys.start:
            term = _gradients(fault, head, self._saved[key], keys)[name]
            total[: len(term)] = term[: len(total)]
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
    for fault in _faults(trial, others) if any(spots.values()) else ():
        found.tried += 1
        shares: dict[str, float] = {}
        for name in filter(spots.get, spots):
            # Running the forward pass again takes long, and would change dq too.
            worth_trying = name == "dq" or fault.forward is trial or "dq" in shares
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
