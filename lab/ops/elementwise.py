"""Judging, mapping and explaining outputs whose every element has an allowance of its own.

`expected` holds each output NAME and its `allowance.NAME`, which `op.rtol` and `op.atol` replace
if it has them. `dtypes` names the outputs in order, each with the dtype whose ulp it is allowed.
"""

from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from lab.ops.op import Tensors
from lab.verdicts.findings import Cause, ErrorMap, Explanation, among
from lab.verdicts.verdict import SURE_TO_SHOW, Verdict, error_ratios
from npu_runner.core.custom import ATOL, RTOL

type Dtypes = Mapping[str, str]


class _Output:
    """One output of the reference, as a matrix whose rows are its last axis."""

    def __init__(self, name: str, expected: Tensors, dtype: str) -> None:
        self.name, self.dtype, self.shape = name, np.dtype(dtype), expected[name].shape
        self.wanted = self.matrix(expected[name])
        self.is_float = self.wanted.dtype.kind == "f"
        self.derived = RTOL not in expected
        self._rtol = None if self.derived else float(expected[RTOL])
        limit = expected[f"allowance.{name}" if self.derived else ATOL]
        self._limit = self.matrix(np.broadcast_to(limit, self.shape))

    def matrix(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, self.shape[-1] if self.shape and array.size else 1)

    def ratios(self, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each element's error over what it is allowed, and that."""
        got, wanted = self.matrix(got), self.wanted
        if self.is_float:
            return error_ratios(got.astype(np.float64), wanted, self._limit, self.dtype, self._rtol)
        with np.errstate(all="ignore"):
            # At least 1 where they differ: float64 cannot tell all 64-bit integers apart.
            gap = np.maximum(np.abs(got.astype(np.float64) - wanted), 1)
            ratio = np.nan_to_num(gap / self._limit, nan=np.inf, posinf=np.inf)
        return np.where(got == wanted, 0.0, ratio), self._limit

    def passes(self, got: np.ndarray, margin: float = 1.0) -> bool:
        return not (self.ratios(got)[0] > margin).any()

    def wide_rows(self) -> np.ndarray:
        """Flags of those that would pass as zeros, and allow more than an ordinary element."""
        size = np.abs(self.wanted)
        wide = (self._limit >= size).all(axis=1) & self.is_float & self.derived
        if not wide.any() or not len(nonzero := size[np.isfinite(size) & (size > 0)]):
            return np.zeros_like(wide)
        return wide & (np.median(self._limit, axis=1) > np.median(nonzero))

    def place(self, at: int) -> str:
        index = ", ".join(map(str, np.unravel_index(at, self.shape)))
        return f"{self.name}[{index}]" if self.shape else self.name


def _comparable(
    outputs: Tensors, expected: Tensors, dtypes: Dtypes
) -> Iterator[tuple[_Output, np.ndarray]]:
    for name, dtype in dtypes.items():
        if name in outputs and outputs[name].shape == expected[name].shape and outputs[name].size:
            yield _Output(name, expected, dtype), outputs[name]


def judge(outputs: Tensors, expected: Tensors, dtypes: Dtypes) -> Verdict:
    verdict = Verdict()
    for name in dtypes:
        if name in outputs:
            verdict.has_shape(name, outputs[name], expected[name])
    for output, got in _comparable(outputs, expected, dtypes):
        _check(verdict, output, got)
        specified, wide = ~np.isnan(output.wanted).all(axis=1), output.wide_rows()
        if not verdict.rows or not specified.any():  # the first output's, unless another is all NaN
            verdict.rows, verdict.rows_judged = len(wide), int((specified & ~wide).sum())
        verdict.note_wide(output.name, wide)
        verdict.blind_to += _blind_to(output)
    if not any(expected[name].size for name in dtypes):
        verdict.blind_to.append("any fault: the results are empty")
    return verdict


def _check(verdict: Verdict, output: _Output, got: np.ndarray) -> None:
    name, (ratios, allowed) = output.name, output.ratios(got)
    at, wrong = int(ratios.argmax()), ratios > 1
    verdict.ratios[name] = float(ratios.flat[at])
    if wrong.any():
        actual, wanted = (_number(x.flat[at]) for x in (got, output.wanted))
        room = f" (allowed error {allowed.flat[at]:.2g})" if allowed.flat[at] else ""
        verdict.problems.append(
            f"{name} is wrong in {wrong.sum()} of {wrong.size} elements: {output.place(at)} is "
            f"{actual}, not {wanted}{room}"
        )
        if output.is_float and "float" in got.dtype.name and got.itemsize < output.dtype.itemsize:
            verdict.notes.append(
                f"{name} is {got.dtype}, and the case is {output.dtype}; if that is meant, add the "
                f"case with --precision {got.dtype}"
            )
    elif not output.is_float and (differing := np.count_nonzero(ratios)):
        why = "where rounding decides" if output.derived else "within atol"
        verdict.notes.append(f"{name} differs in {differing} of {ratios.size} elements, {why}")


def _number(value: np.generic) -> str:
    return f"{float(value):.7g}" if "float" in value.dtype.name else str(value)


def _blind_to(output: _Output) -> list[str]:
    """The two faults that any op can have, where they could pass."""
    if output.passes(np.zeros_like(output.wanted), SURE_TO_SHOW):
        return [f"an all-zero {output.name}"]
    if output.is_float and output.passes(output.wanted * 2, SURE_TO_SHOW):
        return [f"a doubled {output.name}"]
    return []


def maps(outputs: Tensors, expected: Tensors, dtypes: Dtypes) -> list[ErrorMap]:
    return [
        ErrorMap(output.name, output.ratios(got)[0], "row", "column")
        for output, got in _comparable(outputs, expected, dtypes)
    ]


def explain(outputs: Tensors, expected: Tensors, dtypes: Dtypes) -> Explanation:
    """Says where the errors lie, and tries the mistakes that need no knowledge of the op."""
    found = Explanation(judge(outputs, expected, dtypes).problems)
    for name in dtypes:
        if name in outputs and outputs[name].shape != expected[name].shape:
            found.unexplained.append(name)
    for output, got in _comparable(outputs, expected, dtypes):
        if not (wrong := output.ratios(got)[0].reshape(output.shape) > 1).any():
            continue
        if wrong.ndim:
            axes = enumerate(zip(np.nonzero(wrong), wrong.shape, strict=True))
            places = [f"axis {n}: {among('position', at, size)}" for n, (at, size) in axes]
            found.where.append(f"{output.name}, {'; '.join(places)}")
        with np.errstate(all="ignore"):
            cause = next(_causes(output, got), None)
        if cause:
            found.causes.append(cause)
        else:
            found.unexplained.append(output.name)
    return found


def _causes(output: _Output, got: np.ndarray) -> Iterator[Cause]:
    name, shape = output.name, output.shape
    if len(shape) > 1 and shape[-1] == shape[-2] and output.passes(got.swapaxes(-1, -2)):
        yield Cause("transposed", f"{name} has its last two axes swapped", "transpose it")
    actual, wanted = output.matrix(got).astype(np.float64), output.wanted.astype(np.float64)
    # With few elements a fitted number always fits, and so it does on a blank output.
    if actual.size < 8 or not actual.any() or not np.isfinite(actual - wanted).all():
        return
    if output.is_float and output.derived:
        for narrow in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
            is_narrow = (actual.astype(narrow).astype(np.float64) == actual).all()
            near = np.abs(actual - wanted).max() <= 2.0**-5 * np.abs(wanted).max()
            if narrow.itemsize < output.dtype.itemsize and is_narrow and near:
                fix = f"keep {output.dtype}, or add the case with --precision {narrow}"
                yield Cause("rounded-to-16-bits", f"{name} was rounded to {narrow}", fix)
    if output.passes(actual - (offset := np.median(actual - wanted))):
        fix = "look for a missing or extra term"
        yield Cause("offset", f"{name} is the reference's plus {offset:.4g}", fix)
    if not output.is_float:
        return
    if output.passes(actual / (factor := _factor(actual, wanted, None).item())):
        fix = "look for a wrong constant or count, or a missing scale"
        yield Cause("scaled", f"{name} is the reference's times {factor:.6g}", fix)
    for axis, line, fix in (
        (1, "row", "look at what is reduced over a row: its eps, its count, and its dtype"),
        (0, "column", "look at the weight or scale that each column has"),
    ):
        factors = _factor(actual, wanted, axis)
        if actual.shape[axis] >= 8 and output.passes(actual / factors):
            span = f"{factors.min():.6g} to {factors.max():.6g}"
            what = f"each {line} of {name} is the reference's times a factor, from {span}"
            yield Cause(f"{line}s-scaled", what, fix)


def _factor(actual: np.ndarray, wanted: np.ndarray, axis: int | None) -> np.ndarray:
    """By least squares; 1 for a line of zeros."""
    sums = [(x * wanted).sum(axis, keepdims=True) for x in (actual, wanted)]
    return np.nan_to_num(sums[0] / sums[1], nan=1.0)
