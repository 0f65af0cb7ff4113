"""Errors that may be 16-bit rounding or a fault. They pass, marked; a float32 case settles them.

A doubt is an entry for `blind_to`.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lab.verdicts import lean
from lab.verdicts.numbers import Wanted, eps_of, ulp

_FEW = 128  # distinct values, among which no pattern of errors can be told from chance


@dataclasses.dataclass(frozen=True)
class Known:
    """What is known of a result, besides its values and their allowance."""

    inputs: Sequence[np.ndarray]  # the float ones
    shared: np.ndarray  # the part of the allowance that an element has from its row
    coupled: bool  # as in `lean.of_16_bits`
    scaled: bool  # the function multiplies by a constant of its own


def of_pass(wanted: Wanted, got: np.ndarray, known: Known) -> tuple[str | None, str | None]:
    """For a result whose every element passes: a problem with the whole, or else a doubt."""
    name, eps, at = wanted.name, eps_of(wanted.dtype), lean.sample(wanted, got)
    values, actual, allowance, shared = (
        np.broadcast_to(x, got.shape).flat[at].astype(np.float64)
        for x in (wanted.values, got, wanted.allowance, known.shared)
    )
    size, step, errors = np.abs(values), ulp(values, wanted.dtype), actual - values
    # What float32 arithmetic and one last rounding cause
    last = ulp(actual, got.dtype if eps_of(got.dtype) else np.float32) / 2
    room = last + 2.0**-18 * (allowance / eps + size)
    if not (np.abs(errors) > room).any():
        return None, None
    alike = [np.broadcast_to(x, got.shape).flat[at] for x in known.inputs if _spreads_to(x, got)]
    factor, is_constant = _fitting_factor(values, errors, room, alike, known, eps)
    if is_constant and known.scaled:
        return None, None

    # The share of each value, in eps, by which errors go away from zero; and whether they are those
    # of rounding in one direction, or to the neighbour of the nearest value
    distinct = np.unique(values, return_index=True)[1]
    near = distinct[np.abs(errors[distinct]) < 4 * step[distinct]]
    tilts = errors[near] / values[near] / eps if len(near) else np.zeros(1)
    tilt, noise = abs(tilts.mean()), tilts.std() / len(tilts) ** 0.5
    ways = dict(lean.directions(errors / step, values))
    directed = [way for way, x in ways.items() if len(distinct) >= 12 and _is_directed(x)]
    if problem := lean.of_16_bits(wanted, got, known.coupled):
        is_tilt = not directed and abs(ways["up"].mean()) <= 1.25 * abs(ways["towards zero"].mean())
        limit = 1.0 if known.scaled else 0.49 * (not lean.of_16_bits(wanted, got, coupled=True))
        if not (is_tilt and tilt + 2 * noise < limit):
            return problem, None
        return None, f"a wrong constant in {name}: {problem}"
    if factor:
        return None, f"a factor of {factor:.5g} in {name}, which its errors fit"
    if directed:
        return None, f"rounding {name} {directed[-1]}, which its errors fit"
    if is_constant and len(distinct) >= _FEW:
        return None, None
    if not (known.coupled or known.scaled) and len(tilts) >= _FEW and tilt > 0.2 + 3 * noise:
        return None, f"a wrong constant in {name}: it is off by {tilt * eps:.2%} on average"
    # A row's share is for a formula that cancels. That errs both ways, and in large values too.
    if (np.abs(errors) < 0.9 * step)[size >= np.quantile(size, 0.75)].all():
        far = (np.abs(errors) > (allowance - shared) / 2 + 5 * step + shared / 256) & (actual != 0)
        outward = np.sign(errors * values)[distinct[far[distinct]]]
        if len(outward) >= 3 and abs(outward.mean()) >= 0.9:
            return None, f"another formula for {name}: its small values all err one way"
    is_reduced = all(x.shape != got.shape for x in known.inputs)  # a sum and its use round twice
    is_few = got.itemsize == 2 and len(distinct) < _FEW
    if is_few and (np.abs(errors) > room + is_reduced * step).any():
        return None, f"a fault of an ulp or two in {name}, which has too few values to tell"
    return None, None


def _is_directed(ulps: np.ndarray) -> bool:
    inside, past = ((np.abs(ulps - middle) > 0.52).mean() for middle in (0.5, 1.0))
    # A few of the second kind cross into another binade.
    return bool(ulps.mean() > 0.25 and (inside <= 0.002 or past <= 0.02))


def _fitting_factor(
    values: np.ndarray,
    errors: np.ndarray,
    room: np.ndarray,
    alike: Sequence[np.ndarray],
    known: Known,
    eps: float,
) -> tuple[float | None, bool]:
    """Whether the result, what it adds to an input, or an input was scaled and then rounded once.

    Returns the factor if it is a miscount, such as N - 1 for N, or more than rounding a constant
    makes it; and whether such a constant does explain the errors.
    """
    counts = np.array([n for x in known.inputs for n in x.shape if n > 1])
    miscounts = (1 + np.r_[1 / counts, -1 / counts][:, None]) ** np.array([1, 0.5, -0.5, -1]) - 1
    parts = [values]
    for x in (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in alike):
        parts += [values - x, x * (values.std() / (x.std() or np.inf))]
    for part in parts:
        with np.errstate(all="ignore"):
            ends = np.sort([(errors - room) / part, (errors + room) / part], axis=0)
        if (low := np.fmax.reduce(ends[0])) <= (high := np.fmin.reduce(ends[1])):
            if known.scaled and part is values and max(low, -high) <= eps / 2:
                return None, True
            is_miscount = ((low <= miscounts) & (miscounts <= high)).any()
            if is_miscount or max(-low, high) > eps / 2 * (known.scaled or part is values):
                return 1 + (low + high) / 2, False
            if part is values:
                return None, True
    return None, False


def of_failure(
    wanted: Wanted, got: np.ndarray, inputs: Sequence[np.ndarray]
) -> tuple[Wanted, str] | None:
    """If the bits of a result show that it came through a larger 16-bit value, allows for that.

    No move of an input shows that rounding, since the function does not depend on it.
    """
    eps, size, actual = eps_of(wanted.dtype), np.abs(wanted.values), got.astype(np.float64)
    alike = [x.astype(np.float64) for x in inputs if x.shape == got.shape]
    if lean.of_fewer_bits(wanted, got, eps):
        return None
    is_wrong, found = wanted.ratios(got) > 1, []
    with np.errstate(all="ignore"):
        if got.ndim and _has_rounded_logs(wanted, actual, alike):
            logs = np.abs(np.log(size)) + np.log(got.shape[-1])
            found.append((eps * size * logs / 2, "logarithms"))
        # The difference of two values near x, or x times that of two near 1, has few bits.
        for x in alike:
            grids = (2 * actual / ulp(x, wanted.dtype))[is_wrong], (4 * actual / x / eps)[is_wrong]
            if any((np.abs(n - np.rint(n)) <= np.fmin(eps * np.abs(n), 0.25)).all() for n in grids):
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
    if len(at := at[np.abs(exact.flat[at]) > 3]) < 64:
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
