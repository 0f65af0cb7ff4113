"""Explaining wrong numbers by the pattern of their errors, which needs no knowledge of the op."""

from collections.abc import Iterable, Iterator

import ml_dtypes
import numpy as np

from lab.verdicts import lean
from lab.verdicts.findings import Cause, Explanation, Tensors, among
from lab.verdicts.numbers import Wanted


def explain(found: Explanation, outputs: Tensors, results: Iterable[Wanted]) -> None:
    """Says where the errors lie, and tries the mistakes that any op can have."""
    for output in results:
        name, got = output.name, outputs[output.name]
        if got.shape != output.values.shape:
            found.unexplained.append(name)
        elif got.size and (wrong := output.ratios(got) > 1).any():
            if wrong.ndim:
                axes = enumerate(zip(np.nonzero(wrong), wrong.shape, strict=True))
                places = [f"axis {n}: {among('position', at, size)}" for n, (at, size) in axes]
                found.where.append(f"{name}, {'; '.join(places)}")
            with np.errstate(all="ignore"):
                cause = next(_causes(output, got), None)
            found.causes += [cause] if cause else []
            found.unexplained += [] if cause else [name]
        elif any(x.startswith(lean.PROBLEM.format(name)) for x in found.problems):
            what = f"{name} is close, but truncated, cast twice or scaled by a little"
            fix = "round to nearest, once, into the reference's dtype; check constants and counts"
            found.causes.append(Cause("biased", what, fix, exact=False))


def _causes(output: Wanted, got: np.ndarray) -> Iterator[Cause]:
    name, shape = output.name, output.values.shape
    if len(shape) > 1 and shape[-1] == shape[-2] and output.passes(got.swapaxes(-1, -2)):
        yield Cause("transposed", f"{name} has its last two axes swapped", "transpose it")
    actual, wanted = (output.as_rows(x).astype(np.float64) for x in (got, output.values))
    # With few elements a fitted number always fits, and so it does on a blank output.
    if actual.size < 8 or not actual.any() or not np.isfinite(actual - wanted).all():
        return
    is_float, dtype = output.values.dtype.kind == "f", np.dtype(output.dtype)
    if is_float and output.rtol is None:
        for narrow in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
            is_narrow = (actual.astype(narrow).astype(np.float64) == actual).all()
            near = np.abs(actual - wanted).max() <= 2.0**-5 * np.abs(wanted).max()
            if narrow.itemsize < dtype.itemsize and is_narrow and near:
                fix = f"keep {dtype}, or add the case with --precision {narrow}"
                yield Cause("rounded-to-16-bits", f"{name} was rounded to {narrow}", fix)
    if output.passes(actual - (offset := np.median(actual - wanted))):
        fix = "look for a missing or extra term"
        yield Cause("offset", f"{name} is the reference's plus {offset:.4g}", fix)
    if not is_float:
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
