"""Errors that may be 16-bit rounding or a fault. They pass, marked; a float32 case settles them.

Each public function returns the entry for `blind_to`, if it has one.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lab.verdicts import lean
from lab.verdicts.numbers import Wanted, eps_of, ulp

_FEW = 128  # distinct values, among which no pattern of errors can be told from chance


def of_pass(
    wanted: Wanted, got: np.ndarray, inputs: Sequence[np.ndarray], shared: np.ndarray
) -> str | None:
    """`shared` is the part of the allowance that an element has from its row."""
    name, eps, at = wanted.name, eps_of(wanted.dtype), lean.sample(wanted, got)
    values, actual, allowance, shared = (
        np.broadcast_to(x, got.shape).flat[at].astype(np.float64)
        for x in (wanted.values, got, wanted.allowance, shared)
    )
    size, step, errors = np.abs(values), ulp(values, wanted.dtype), actual - values
    # What float32 arithmetic and one last rounding cause
    room = ulp(actual, got.dtype) / 2 + 2.0**-18 * (allowance / eps + size)
    if not (np.abs(errors) > room).any():
        return None

    # Was the result, what it adds to an input, or an input scaled, and then rounded once?
    counts = np.array([n for x in inputs for n in x.shape if n > 1])
    miscounts = (1 + np.r_[1 / counts, -1 / counts][:, None]) ** np.array([1, 0.5, -0.5, -1]) - 1
    parts = [values]
    for x in (np.broadcast_to(x, got.shape) for x in inputs if _spreads_to(x, got)):
        x = np.nan_to_num(x.flat[at].astype(np.float64), posinf=0, neginf=0)
        parts += [values - x, x * (values.std() / (x.std() or np.inf))]
    for part in parts:
        with np.errstate(all="ignore"):
            ends = np.sort([(errors - room) / part, (errors + room) / part], axis=0)
        if (low := np.fmax.reduce(ends[0])) <= (high := np.fmin.reduce(ends[1])):
            if max(-low, high) > eps / 2 or ((low <= miscounts) & (miscounts <= high)).any():
                return f"a factor of {1 + (low + high) / 2:.5g} in {name}, which its errors fit"
            if part is values:
                break  # one rounded constant explains them

    # A row's share is for a formula that cancels. That errs both ways, and in large values too.
    if (np.abs(errors) < 0.9 * step)[size >= np.quantile(size, 0.75)].all():
        far = np.abs(errors) > (allowance - shared) / 2 + 5 * step + shared / 256
        _, firsts = np.unique(values[far := far & (actual != 0)], return_index=True)
        outward = np.sign(errors * values)[far][firsts]
        if len(outward) >= 3 and abs(outward.mean()) >= 0.9:
            return f"another formula for {name}: its small values all err one way"
    is_few = got.itemsize == 2 and len(np.unique(values)) < _FEW
    is_reduced = all(x.shape != got.shape for x in inputs)  # a sum and its use round twice
    if is_few and (np.abs(errors) > room + is_reduced * step).any():
        return f"a fault of an ulp or two in {name}, which has too few values to tell"
    return None


def of_failure(
    wanted: Wanted, got: np.ndarray, inputs: Sequence[np.ndarray]
) -> tuple[Wanted, str] | None:
    """If the bits of a result show that it came through a larger 16-bit value, allows for that.

    No move of an input shows that rounding, since the function does not depend on it.
    """
    eps, size, actual = eps_of(wanted.dtype), np.abs(wanted.values), got.astype(np.float64)
    alike = [x.astype(np.float64) for x in inputs if x.shape == got.shape]
    is_wrong, found = wanted.ratios(got) > 1, []
    with np.errstate(all="ignore"):
        if got.ndim and _has_rounded_logs(wanted, actual, alike):
            logs = np.abs(np.log(size)) + np.log(got.shape[-1])
            found.append((eps * size * logs / 2, "logarithms"))
        # The difference of two values near x, or x times that of two near 1, has few bits.
        for x in alike:
            grids = (2 * actual / ulp(x, wanted.dtype))[is_wrong], (4 * actual / x / eps)[is_wrong]
            if any((np.abs(n - np.rint(n)) <= eps * np.abs(n)).all() for n in grids):
                more = np.minimum(eps * np.abs(x), 4 * wanted.allowance)
                found.append((more * (size < np.abs(x) / 8), "cancellation"))
    for more, cause in found:
        wider = dataclasses.replace(wanted, allowance=wanted.allowance + np.nan_to_num(more))
        if wider.passes(got):
            return wider, f"an error in {wanted.name} that its {wanted.dtype} {cause} would hide"
    return None


def _has_rounded_logs(wanted: Wanted, actual: np.ndarray, alike: Sequence[np.ndarray]) -> bool:
    """Whether a result is `exp(y)` of a 16-bit y, or `exp(x - lse)` of a 16-bit LSE."""
    eps, at = eps_of(wanted.dtype), lean.sample(wanted, actual)
    got, exact = np.log(np.abs(actual)), np.log(np.abs(wanted.values))
    if len(at) < 64:
        return False
    for step in eps * np.array([4, 8, 16]):  # the spacing of values from 4 to 32
        on_grid = [abs(np.exp(2j * np.pi * x.flat[at] / step).mean()) for x in (got, exact)]
        if on_grid[0] > on_grid[1] + 0.3:
            return True
    for x in alike:
        largest = np.argsort(-exact)[..., :32]
        used, lse = (np.take_along_axis(x - y, largest, -1) for y in (got, exact))
        if (np.ptp(lse, axis=-1) < 1e-9).all():
            used = np.median(used, axis=-1, keepdims=True)
            return bool((np.abs(used - used.astype(wanted.dtype)) < eps / 3).all())
    return False


def _spreads_to(x: np.ndarray, result: np.ndarray) -> bool:
    sizes = zip(x.shape[::-1], result.shape[::-1], strict=False)
    return x.ndim <= result.ndim and all(a in (1, b) for a, b in sizes)
