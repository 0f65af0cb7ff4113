"""Holds a port's values at one module to what rounding did to the golden model's."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from lab._math import cdiv
from lab.verdicts.findings import Tensors, ranges
from lab.verdicts.numbers import Wanted, ulp
from lab.verdicts.verdict import SURE_TO_SHOW, Verdict
from npu_runner.core.signature import Arguments
from npu_runner.signoff import rounding
from npu_runner.signoff.cases import (
    EXPECTED,
    FACTS,
    ROTARY_BASE,
    ROUNDED,
    ROUNDING,
    call_of,
    is_float,
    widened,
)
from npu_runner.signoff.choices import SLACK, Choice, aligning
from npu_runner.signoff.rounding import as_rows

_FEWEST_FOR_A_MEAN = 32  # elements
_GRADIENT_TAIL = 1.5  # terms cancel there, so a row's largest error varies more


class Judge:
    """A run may bring golden values along: those that its module handed on, or took over."""

    def __init__(self, arguments: Arguments, outputs: Tensors) -> None:
        if FACTS not in outputs:
            raise ValueError("only a replay of a port can run a module's call")
        self._facts: dict[str, Any] = {"probes": [], "gradient_flips": [], "coarseness": 1.0}
        self._facts |= json.loads(outputs[FACTS].tobytes())
        self._call = call_of(arguments)
        self._tensors = {**outputs, **arguments}
        names = sorted((x for x in outputs if EXPECTED + x in self._tensors), key=self._rank)
        self._got = {name: widened(outputs[name]) for name in names}
        self._precision = self._facts["precision"]
        self._unsettled = [
            (Choice(str(i), outputs), outputs[f"{SLACK}{i}"])
            for i in range(self._facts["unsettled"])
        ]
        self._flipped: dict[str, np.ndarray] = {}  # the rows of weights whose experts are others
        self._known_flips: np.ndarray | None = None  # by token, if the module gives its indices
        self._verdict = Verdict()
        for name in self._got if self._precision != "float32" else ():
            self._allow_rounded_buffers(name)

    def _allow_rounded_buffers(self, name: str) -> None:
        """Holds a value to the golden one of a cast model, if it is nearer to that."""
        got = self._got[name]
        for dtype in ("bfloat16", "float16"):
            rounded = self._tensors.get(f"{ROUNDED}{dtype}.{name}")
            if rounded is not None and rounded.shape == got.shape:
                far, near = (np.abs(got - x).mean() for x in (self._golden(name), rounded))
                if near < far:
                    self._tensors[EXPECTED + name] = rounded
                    if far > rounding.UNITS[dtype] * np.abs(rounded).mean():
                        self._verdict.notes.append(f"{name} comes from buffers rounded to {dtype}")

    def _rank(self, name: str) -> tuple[bool, bool]:
        return name.startswith("grad("), name not in self._call.outputs

    def verdict(self) -> Verdict:
        verdict, call = self._verdict, self._call
        shaped = [x for x, got in self._got.items() if verdict.has_shape(x, got, self._golden(x))]
        for name in shaped:
            if not is_float(self._golden(name)):
                self._check_integers(name)
        for name in shaped:
            if is_float(self._golden(name)):
                self._check_numbers(name)
        missing = [name for name in call.outputs if name not in self._got]
        if missing and missing == call.outputs:
            verdict.problems.append("it gave no result")
        elif missing:
            verdict.notes.append(f"it gave no {', '.join(missing)}")
        lost = (x for x in self._facts["probes"] if x["is_clearest"] and not x["slot"])
        verdict.blind_to += map(self._fault, lost)
        if call.untaken:
            never = ranges(np.array(call.untaken))
            verdict.notes.append(f"no token chose {never}, so a fault in those cannot show")
        if not self._got and verdict.passed:
            verdict.undecided = "it has no value that the port gave too"
        gradients = [x for x in self._tensors if x.startswith(EXPECTED + "grad(")]
        if call.parent is None and gradients and not self._facts["has_gradients"]:
            verdict.blind_to.append("the backward pass")
        verdict.blind_to = list(dict.fromkeys(verdict.blind_to + call.blind_to)) * verdict.passed
        return verdict

    def numbers(self) -> Iterator[tuple[Wanted, np.ndarray]]:
        for name, got in self._got.items():
            if is_float(golden := self._golden(name)) and got.shape == golden.shape:
                yield self._wanted(name, *rounding.unmasked(got, golden), self._honest(name)[0])

    def _golden(self, name: str) -> np.ndarray:
        return self._tensors[EXPECTED + name]

    def _honest(self, name: str) -> np.ndarray:
        is_gradient = "grad(" in name
        reach = self._facts["gradient_reach" if is_gradient else "reach"]
        honest = rounding.honest(self._tensors[ROUNDING + name], self._precision, reach)
        slack = self._facts.get("parameter_slack", 1.0) if "grad(self." in name else 1.0
        honest = honest * self._facts["coarseness"] * slack
        return honest * np.array([[_GRADIENT_TAIL if is_gradient else 1.0], [1.0]], np.float32)

    def _wanted(
        self, name: str, got: np.ndarray, golden: np.ndarray, peak: np.ndarray
    ) -> tuple[Wanted, np.ndarray]:
        """A row whose `peak` is NaN may hold anything."""
        got, values = np.atleast_1d(got, golden.astype(np.float64))
        as_rows(values)[np.isnan(peak)] = np.nan
        allowance = np.nan_to_num(rounding.PEAK_MARGIN * peak.astype(np.float64))
        return Wanted(name, values, allowance.reshape(values.shape[:-1]), self._precision), got

    def _check_numbers(self, name: str) -> None:
        verdict, (peak, usual) = self._verdict, self._honest(name)
        got, golden = rounding.unmasked(self._got[name], self._golden(name))
        with np.errstate(all="ignore"):
            gaps = np.abs(as_rows(np.atleast_1d(got - golden)))
            limit = rounding.PEAK_MARGIN * peak + ulp(np.zeros(1), self._precision)
            ratios = gaps.max(axis=1) / limit
        skipped = np.isnan(peak) | self._flipped.get(name, False)
        # The gradient of a token whose choice flipped goes back through the port's own.
        for flips in self._facts["gradient_flips"] if re.match(r"grad\((?!self)", name) else ():
            if len(peak) % flips["rows"] == 0:
                skipped.reshape(flips["rows"], -1)[flips["at"]] = True
        # A parameter's gradient sums over all tokens.
        tied = self._near_ties(None if "grad(self." in name else len(peak))
        tied = tied & (ratios > 1 / 2) & np.isfinite(ratios) & ~skipped
        if tied.any():
            verdict.blind_to += ["a fault in tokens at a near-tie"] * (self._known_flips is None)
            verdict.notes.append(
                f"{tied.sum()} of {len(tied)} rows of {name} were not judged: a near-tie may have "
                "flipped there, in a selection that the replay could not settle"
            )
            skipped |= tied
        if "grad(self." in name and tied.any():
            skipped[:] = True
        ratios[skipped] = 0.0
        before = len(verdict.problems)
        if ratios.max() <= 1:  # nearly always, and far cheaper than an ulp for each element
            if not verdict.rows:
                verdict.rows, verdict.rows_judged = len(peak), int((~skipped).sum())
            verdict.ratios[name] = float(ratios.max())
        else:
            wanted, got = self._wanted(name, got, golden, np.where(skipped, np.nan, peak))
            wanted.check(verdict, got)
        if len(verdict.problems) == before and not skipped.all():
            kept = ~skipped
            sizes = rounding.rms(as_rows(np.atleast_1d(golden)))[kept]
            self._check_whole(name, rounding.rms(gaps)[kept], sizes, usual[kept], limit[kept])
        for probe in self._facts["probes"] if len(verdict.problems) == before else ():
            if probe["slot"] == name:
                self._check_along(probe, got, golden, np.where(skipped, np.nan, usual))

    def _fault(self, probe: dict[str, Any]) -> str:
        name = probe["name"].removeprefix(f"{self._call.path}.")
        return name if name == ROTARY_BASE else f"ignoring {name}"

    def _check_along(
        self, probe: dict[str, Any], got: np.ndarray, golden: np.ndarray, usual: np.ndarray
    ) -> None:
        """An error that is as small as rounding's still shows if it all points one way."""
        verdict, name, fault = self._verdict, probe["slot"], self._fault(probe)
        least = ulp(np.zeros(1), self._precision)
        direction = rounding.Direction(widened(self._tensors[probe["direction"]]), usual + least)
        if not direction.is_visible:
            verdict.blind_to += [fault] * probe["is_clearest"]
            return
        ratio = abs(direction.of(np.atleast_1d(got - golden))) / direction.allowed
        verdict.ratios[name] = max(verdict.ratios[name], ratio)
        if (unseen := direction.allowed / direction.size) > 0.1 and probe["is_clearest"]:
            verdict.notes.append(f"{unseen:.0%} of the change that {fault} makes could pass")
        if ratio > 1 and not verdict.problems:
            verdict.problems.append(
                f"{name} errs along the change that {fault} makes, {ratio:.2g} times as far as "
                f"rounding in {self._precision} allows"
            )

    def _check_whole(
        self, name: str, errors: np.ndarray, sizes: np.ndarray, usual: np.ndarray, limit: np.ndarray
    ) -> None:
        """An error that is small everywhere, as a scale's is, shows in the mean over the rows."""
        verdict, least = self._verdict, ulp(np.zeros(1), self._precision)
        size, allowed = np.mean(sizes / limit), 1.0
        if self._golden(name).size >= _FEWEST_FOR_A_MEAN:
            error = np.mean(errors / limit)
            allowed = rounding.whole_margin(len(limit)) * np.mean((usual + least) / limit)
            verdict.ratios[name] = max(verdict.ratios[name], float(error / allowed))
            if error > allowed:
                share = f"{error / size:.2g} of its size" if size else "not 0"
                verdict.problems.append(
                    f"{name} is wrong as a whole: its error is {share}, {error / allowed:.2g} "
                    f"times what rounding in {self._precision} allows"
                )
        if name.startswith("grad("):
            return
        if size < SURE_TO_SHOW * allowed and (name in self._call.outputs[:1] or size):
            # A decode step's few numbers may be near 0 by chance. The prefill has more of them.
            if not self._call.step or self._golden(name).size >= _FEWEST_FOR_A_MEAN:
                verdict.blind_to.append(f"an all-zero {name}")
        elif size:
            verdict.resolution = max(verdict.resolution or 0.0, float(1.5 * allowed / size))

    def _near_ties(self, rows: int | None) -> np.ndarray:
        """The rows of the tokens for which a selection may have gone another way; or if any has."""
        tied, found = np.zeros(rows or 1, bool), [self._known_flips]
        if self._known_flips is None:
            found = [choice.unsure(slack) > 0 for choice, slack in self._unsettled]
        for unsure in found:
            if unsure is not None and (rows is None or rows % len(unsure) == 0):
                tied |= unsure.any() if rows is None else np.repeat(unsure, rows // len(unsure))
        return tied

    def _check_integers(self, name: str) -> None:
        verdict, golden, got = self._verdict, as_rows(self._golden(name)), as_rows(self._got[name])
        wrong = (got != golden).any(axis=1)
        is_chosen = golden.dtype != bool and len(golden) in self._facts["chosen_rows"]
        if is_chosen and (name in self._call.outputs or self._unsettled):
            flipped = (np.sort(got) != np.sort(golden)).any(axis=1)
            wrong = flipped & ~self._accepted(got, golden) if flipped.any() else flipped
            if self._facts["reach"] == rounding.OWN:
                self._known_flips = flipped & ~wrong
            self._align_weights(name, got, golden, flipped & ~wrong)
            if count := int((flipped & ~wrong).sum()):
                verdict.notes.append(f"near-ties swapped in {count} of {len(got)} rows of {name}")
        elif wrong.any():
            wrong &= ~self._near_ties(len(wrong))
        verdict.ratios[name] = np.inf if wrong.any() else 0.0
        if not verdict.rows:
            verdict.rows = verdict.rows_judged = len(got)
        if wrong.any():
            row = int(wrong.argmax())
            start = int((got[row] != golden[row]).argmax()) if got.shape[1] > 16 else 0
            part, where = slice(start, start + 16), f" from place {start}" * bool(start)
            verdict.problems.append(
                f"{name} is wrong in {wrong.sum()} of {len(got)} rows: row {row}{where} is "
                f"{got[row, part].tolist()}, not {golden[row, part].tolist()}"
            )

    def _accepted(self, got: np.ndarray, golden: np.ndarray) -> np.ndarray:
        """The rows whose other indices a near-tie explains."""
        accepted = np.zeros(len(got), bool)
        choices = [x for x in self._unsettled if len(x[1]) == len(got)]
        rising = np.sort(got)
        is_valid = ~((np.diff(rising) == 0) & (rising[:, 1:] >= 0)).any(axis=1)
        is_valid &= (got >= 0).sum(axis=1) == (golden >= 0).sum(axis=1)
        for i, (choice, slack) in enumerate(choices):
            unsure, k = choice.unsure(slack), golden.shape[1]
            if i + 1 < len(choices):  # an earlier stage, such as a router's groups
                accepted |= unsure > 0
            elif k <= choice.k and ((golden == choice.indices[:, :k]) | (golden < 0)).all():
                accepted |= choice.accepts(got.astype(np.int64), slack)
            else:  # they were mapped on, as from blocks to keys: only their number is known
                kept = [np.isin(a, b).sum() for a, b in zip(golden, got, strict=True)]
                accepted |= k - np.array(kept) <= unsure * cdiv(k, choice.k)
        return accepted & is_valid

    def _align_weights(
        self, name: str, got: np.ndarray, golden: np.ndarray, flipped: np.ndarray
    ) -> None:
        """Puts the floats that go with these indices in the golden order."""
        order = aligning(got, golden)
        group, shape = name.partition("(")[0] if "(" in name else "", self._golden(name).shape
        for other, values in self._got.items():
            is_beside = (other.partition("(")[0] if "(" in other else "") == group
            if is_beside and is_float(values) and values.shape == shape:
                self._got[other] = np.take_along_axis(as_rows(values), order, 1).reshape(shape)
                self._flipped[other] = flipped
