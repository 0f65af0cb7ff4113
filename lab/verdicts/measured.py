"""Judging results whose allowance was measured on the reference; see docs/check/any_op.md."""

import dataclasses
import itertools
import json
from collections.abc import Iterator

import numpy as np

from lab.verdicts import doubts, integers, lean
from lab.verdicts.findings import Order, Tensors
from lab.verdicts.numbers import Wanted, eps_of, error_ratios, ulp
from lab.verdicts.verdict import SURE_TO_SHOW, Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import MEASURED
from npu_runner.ops.custom import case as custom
from npu_runner.ops.custom.faults import CUT_SHORT
from npu_runner.ops.custom.integers import Key
from npu_runner.ops.custom.trials import magnitude

MOST_UNJUDGED = 0.25  # of a result's elements, in a pass that is not blind


def as_expected(described: Arguments) -> dict[str, np.ndarray]:
    """The parameters and tensors from `custom.describe`, as the tensors of a stored reference."""
    expected = {x: np.array(described[x]) for x in (custom.RTOL, custom.ATOL) if x in described}
    for key, x in described.items():
        if "." in key and isinstance(x, np.ndarray):
            expected[key.removeprefix(custom.EXPECTED)] = x
    facts = described[MEASURED] | {
        "outputs": custom.outputs(described),
        "precision": described[custom.PRECISION],
        "unseen": described.get(custom.UNSEEN, []),
    }
    return expected | {MEASURED: np.frombuffer(json.dumps(facts).encode(), np.uint8)}


def by_element(name: str, expected: Tensors, dtype: str, more: np.ndarray | float = 0.0) -> Wanted:
    """A float result under its `allowance.NAME` and `more`, or under the user's tolerances."""
    values = expected[name]
    if custom.RTOL in expected:
        atol = np.broadcast_to(expected[custom.ATOL], values.shape)
        return Wanted(name, values, atol, dtype, float(expected[custom.RTOL]), by_element=True)
    allowance = np.broadcast_to(expected[custom.ALLOWANCE + name] + more, values.shape)
    if (is_free := np.isposinf(allowance)).any():  # rounding decides whether it is finite
        values, allowance = np.where(is_free, np.nan, values), np.where(is_free, 0.0, allowance)
    wanted = Wanted(name, values, allowance, dtype, by_element=True)
    if not values.size:
        return wanted
    # A wide row would pass as zeros, and is allowed more than an ordinary element.
    size, limit = np.abs(wanted.as_rows(values)), wanted.as_rows(allowance)
    wide = (limit >= size).all(axis=1)
    if wide.any() and len(nonzero := size[np.isfinite(size) & (size > 0)]):
        return dataclasses.replace(wanted, wide=wide & (np.median(limit, 1) > np.median(nonzero)))
    return wanted


def plain_faults(wanted: Wanted) -> list[str]:
    """What could pass in place of a result, going by that result alone."""
    name, values = wanted.name, wanted.values
    if not values.size:
        return []
    if wanted.passes(np.zeros_like(values), SURE_TO_SHOW):
        return [f"an all-zero {name}"]
    if values.dtype.kind != "f":
        is_blind = isinstance(wanted, integers.Amounts) and wanted.hides_truncation()
        return [f"a truncated {name}"] * is_blind
    if wanted.passes(values * 2, SURE_TO_SHOW):
        return [f"a doubled {name}"]
    unjudged = np.isnan(wanted.as_rows(values))
    unjudged |= False if wanted.wide is None else wanted.wide[:, None]
    return [f"any value in {unjudged.mean():.0%} of {name}"] * int(unjudged.mean() > MOST_UNJUDGED)


def unseen_note(constant: str) -> str:
    return f"on these inputs, a kernel with 10 times this {constant} could pass too"


class Rule:
    """For one case, whose tensors are among its `arguments`."""

    def __init__(self, arguments: Arguments, expected: Tensors, order: Order) -> None:
        self._expected, self._order = expected, order
        self._facts = json.loads(expected[MEASURED].tobytes())
        self._inputs = {
            n: x for n, x in arguments.items() if "." not in n and isinstance(x, np.ndarray)
        }
        self._floats = [x for x in self._inputs.values() if eps_of(x.dtype)]
        self._finest, self._coarsest = self._facts["finest"], self._facts["precision"]
        self._dequantises = any(x.dtype.name in ("int8", "uint8") for x in self._inputs.values())

    def results(self, outputs: Tensors) -> list[Wanted]:
        return [self._wanted(n, outputs[n]) for n in self._facts["outputs"] if n in outputs]

    def judge(self, outputs: Tensors) -> Verdict:
        verdict, results = Verdict(), self.results(outputs)
        doubted: list[str | None] = []
        for at, wanted in enumerate(results):
            before, got = len(verdict.problems), outputs[wanted.name]
            if excused := self._excused(wanted, got):
                results[at], doubt = excused
                results[at].check(verdict, got)
                doubted.append(doubt)
                continue
            wanted.check(verdict, got)
            if self._is_derived_float(wanted):
                is_close = len(verdict.problems) == before
                doubted.append(self._check_rounding(verdict, wanted, got, is_close))
            elif isinstance(wanted, integers.Amounts) and verdict.passed and got.size:
                doubted.append(wanted.doubt(got))
        if verdict.passed:
            blind_to = [*self._blind_to(results, outputs), *filter(None, doubted)]
            verdict.blind_to = list(dict.fromkeys(blind_to))
            if custom.RTOL not in self._expected:
                verdict.notes += map(unseen_note, self._facts["unseen"])
        if extra := ", ".join(name for name in outputs if name not in self._facts["outputs"]):
            verdict.notes.append(f"{extra} was not judged: the reference has no such result")
        return verdict

    def _is_derived_float(self, wanted: Wanted) -> bool:
        return wanted.values.dtype.kind == "f" and wanted.rtol is None and wanted.values.size > 0

    def _excused(self, wanted: Wanted, got: np.ndarray) -> tuple[Wanted, str] | None:
        is_16_bit = wanted.dtype == self._coarsest == got.dtype.name and got.itemsize == 2
        is_alike = self._is_derived_float(wanted) and got.shape == wanted.values.shape
        if not (is_16_bit and is_alike) or wanted.passes(got):
            return None
        return doubts.of_failure(wanted, got, self._floats)

    def _wanted(self, name: str, got: np.ndarray) -> Wanted:
        expected, values = self._expected, self._expected[name]
        if values.dtype.kind == "f":
            dtype = self._dtype(name, got.dtype)
            # A kernel that returns a dtype may compute in it, unless that is only a cast.
            is_own = eps_of(dtype) > eps_of(self._finest) and not self._is_cast(dtype)
            more = eps_of(dtype) * magnitude(values) if is_own else 0.0
            return by_element(name, expected, dtype, more)
        exact = (name, values, np.zeros(values.shape), values.dtype)
        if key := self._facts["keys"].get(name):
            return integers.Keyed(*exact, key=Key(**key), inputs=self._inputs, order=self._order)
        if (seen := expected.get(custom.SEEN + name)) is not None:
            return integers.Choices(*exact, seen=seen)
        if custom.ATOL in expected:
            return integers.Amounts(name, values, expected[custom.ATOL], values.dtype, 0.0)
        bounds, slack = expected.get(custom.BOUNDS + name), np.zeros(values.shape)
        if bounds is not None and values.itemsize <= 2:
            # It is quantised: a kernel may round the scale, and the sum with a zero point.
            step, middle = eps_of(self._coarsest), abs(np.median(values))
            zero_point = middle if middle > values.std() else 0.0
            slack = np.maximum(2 * step * magnitude(values) // 1, step * zero_point > 1 / 64)
        coupled = name in self._facts["coupled"]
        return integers.Amounts(name, values, slack, values.dtype, bounds=bounds, coupled=coupled)

    def _dtype(self, name: str, got: np.dtype) -> str:
        """The dtype whose ulp a result is allowed: the reference's own, or else an input's.

        One that is narrower still is a fault, except in the two ways of quantised ops: into FP8,
        and from 8-bit integers into 16 bits.
        """
        if (declared := self._facts["outputs"][name]) != self._coarsest:
            return str(declared)
        if eps_of(got) <= eps_of(self._finest):
            return str(self._finest)
        is_quantised = got.itemsize == 1 or (self._dequantises and self._coarsest == "float32")
        return got.name if is_quantised or eps_of(got) <= eps_of(declared) else str(declared)

    def _is_cast(self, dtype: str) -> bool:
        is_dequantised = self._dequantises and np.dtype(dtype).itemsize > 1
        return eps_of(dtype) > eps_of(self._coarsest) and not is_dequantised

    def _check_rounding(
        self, verdict: Verdict, wanted: Wanted, got: np.ndarray, is_close: bool
    ) -> str | None:
        """Adds the faults that no one element shows, and returns one that is only suspected."""
        name, dtype, problem, doubt = wanted.name, str(wanted.dtype), None, None
        if eps_of(got.dtype) > eps_of(dtype):
            if dtype != self._coarsest:
                verdict.problems.append(f"{name} is {got.dtype}, and the reference returns {dtype}")
                return None
            if not is_close:
                verdict.notes.append(
                    f"{name} is {got.dtype}, and the case is {dtype}; if that is meant, add the "
                    f"case with --precision {got.dtype}"
                )
        if is_close and self._is_cast(dtype):
            problem = lean.of_cast(wanted, got)
        elif is_close and np.dtype(coarser := max(dtype, self._coarsest, key=eps_of)).itemsize == 2:
            known = doubts.Known(
                self._floats,
                self._expected.get(custom.SHARED + name, np.zeros(())),
                name in self._facts["coupled"],
                name in self._facts.get("scaled", []),
            )
            problem, doubt = doubts.of_pass(dataclasses.replace(wanted, dtype=coarser), got, known)
        if is_close and not problem:
            problem = lean.of_fewer_bits(wanted, got, max(eps_of(self._coarsest), eps_of(dtype)))
        verdict.problems += [lean.PROBLEM.format(name) + problem] if problem else []
        return doubt

    def _blind_to(self, results: list[Wanted], outputs: Tensors) -> Iterator[str]:
        if not any(wanted.values.size for wanted in results):
            yield "any fault: the results are empty"
        plain = [plain_faults(wanted) for wanted in results]
        yield from itertools.chain(*plain)
        if all(plain):
            return  # the rest would add nothing
        for wanted in results:
            yield from self._shortcuts(wanted, outputs[wanted.name])
        shown = np.zeros(len(self._facts["faults"]), bool)
        for wanted in results:
            if custom.WITNESSES + wanted.name in self._expected:
                shown |= self._shown(wanted, outputs[wanted.name])
        yield from np.array(self._facts["faults"], str)[~shown].tolist()

    def _shown(self, wanted: Wanted, got: np.ndarray) -> np.ndarray:
        """For each planted fault, whether this result rules it out.

        Few cases would fail one lost term, but a run that is exact enough has lost none.
        """
        witnesses = self._expected[custom.WITNESSES + wanted.name]
        at, values = witnesses[..., 0].astype(np.int64), witnesses[..., 1]
        right, is_cut = wanted.values.flat[at], [CUT_SHORT in x for x in self._facts["faults"]]
        if right.dtype.kind != "f":
            return is_cut & (values != right).any(axis=1) & np.array_equal(got, wanted.values)
        limit = wanted.allowance.flat[at]
        shown = error_ratios(values, right, limit, wanted.dtype, wanted.rtol)[0] > SURE_TO_SHOW
        if any(is_cut) and wanted.rtol is None and eps_of(got.dtype):
            needed = 64 * _used(wanted, got) * limit
            shown[is_cut] |= error_ratios(values, right, needed, got.dtype, None)[0][is_cut] > 1
        return shown.any(axis=1)

    def _shortcuts(self, wanted: Wanted, got: np.ndarray) -> Iterator[str]:
        """Returning an input, and keeping a wide input's result in a narrow one's dtype."""
        name, values = wanted.name, wanted.values
        is_float = values.dtype.kind == "f"
        for key, x in self._inputs.items() if values.size else ():
            if x.shape != values.shape or ("float" in x.dtype.name) != is_float:
                continue
            # An op may pass an input on, or only cast it.
            as_result = x.astype(wanted.dtype if lean.is_in(wanted.dtype, got).all() else x.dtype)
            is_meant = any(
                np.array_equal(y.astype(values.dtype), values, equal_nan=True)
                for y in (x, as_result)
            )
            if not is_meant and wanted.passes(x, SURE_TO_SHOW):
                yield f"returning {key} as {name}"
        if self._is_derived_float(wanted) and wanted.dtype == self._coarsest != self._finest:
            measured = self._expected[custom.ALLOWANCE + name]
            if (measured < eps_of(self._coarsest) / 8 * magnitude(values)).mean() > 0.5:
                yield f"an error in {name} that rounding it to {wanted.dtype} hides"


def _used(wanted: Wanted, got: np.ndarray) -> float:
    """The largest share of its allowance that an element needs, beyond its last rounding."""
    actual = got.astype(np.float64)
    with np.errstate(all="ignore"):
        beyond = np.abs(actual - wanted.values) - ulp(actual, got.dtype) / 2
        return float(np.fmax.reduce(beyond / wanted.allowance, axis=None, initial=0))
