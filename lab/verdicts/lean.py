"""Faults of rounding that no single element shows: errors that all lean one way."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.verdicts.numbers import Wanted, ulp
from npu_runner.ops.custom.faults import SURE_TILT

PROBLEM = "{} is wrong as a whole: "
_SAMPLE = 2**16
_NOISE = 1 / 64  # ulps: what float32 arithmetic may add to the error of a 16-bit result


def directions(errors: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The errors, with the sign that makes each way to lean positive."""
    outward = errors * np.sign(wanted)
    yield from (("up", errors), ("down", -errors))
    yield from (("towards zero", -outward), ("away from zero", outward))


def of_cast(wanted: Wanted, got: np.ndarray) -> str | None:
    """A result that is narrower than all that it is made from must be the nearest value."""
    values, errors, allowance = in_ulps(wanted, got)
    # The allowance may have missed a rare near-tie.
    if (beyond := np.abs(errors) > 0.5 + allowance).sum() <= len(values) / 500:
        return None
    ways = [way for way, x in directions(errors[beyond], values[beyond]) if (x > 0).all()]
    return (
        f"{beyond.mean():.0%} of its elements are not the nearest {np.dtype(wanted.dtype)}"
        + "".join(f", and all err {way}" for way in ways[-1:])
    )


def of_fewer_bits(wanted: Wanted, got: np.ndarray, eps: float) -> str | None:
    """Values that went through a dtype coarser than `eps` show it, however wide their allowance."""
    values, errors, _ = in_ulps(wanted, got)
    actual = values + errors * ulp(values, wanted.dtype)
    for narrow in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
        if float(ml_dtypes.finfo(narrow).eps) > eps and is_in(narrow, actual).all():
            lost = ~is_in(narrow, values.astype(wanted.dtype)) & (np.abs(errors) > 0.5)
            if len(np.unique(actual[lost])) >= 8:
                return f"it was rounded to {narrow}; if that is meant, give that as the precision"
    return None


def is_in(dtype: DTypeLike, array: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        return (array.astype(dtype).astype(np.float64) == wide) | np.isnan(wide)


def of_16_bits(wanted: Wanted, got: np.ndarray, coupled: bool) -> str | None:
    """`coupled`: all elements hang on a few numbers, whose honest rounding tilts them all."""
    values, errors, allowance = in_ulps(wanted, got)
    # Values with the same mantissa round alike, and count once.
    _, firsts = np.unique(np.frexp(np.abs(values))[0], return_index=True)
    values, errors, allowance = values[firsts], errors[firsts], allowance[firsts]
    inexact = (~is_in(wanted.dtype, values)).sum()
    for way, leaning in directions(errors, values) if len(values) >= 16 else ():
        if _is_far(values, leaning, allowance, coupled):
            return f"its errors lean {way}, by {leaning.mean():.2g} ulps on average"
        is_near = np.abs(leaning) < 4  # the others have cancelled
        near = np.sort(leaning[is_near])
        along, against = (near > _NOISE).sum(), (near < -_NOISE).sum()
        # Rounding to nearest also errs one way where every result is just off a round number.
        if along < 48 or (near > 0.5 + _NOISE).sum() < (inexact * 0.15 or len(values) * 0.42):
            continue
        unevenness, doubt = _unevenness(values[is_near], leaning[is_near])
        is_tight = inexact and along >= 96 and _is_one_ulp_wide(near)
        if (against <= along / 100 and (is_tight or not coupled)) or (
            against <= along / 4 and unevenness + (3.5 if coupled else 2.5) * doubt < 1 / 3
        ):
            return f"its errors lean {way}, by {near.mean():.2g} ulps on average"
    return None


def _is_far(values: np.ndarray, leaning: np.ndarray, allowance: np.ndarray, coupled: bool) -> bool:
    """Whether the lean is more than a rounded constant causes, or a norm's rounded factor."""
    used = leaning / (1 + allowance)
    if used.mean() - 4 * used.std() / len(used) ** 0.5 > (0.5 if coupled else 0.3):
        return True
    tilt = leaning / (2 * np.frexp(np.abs(values))[0])  # in units of the dtype's eps
    is_most = len(tilt) >= 48 and (tilt > 0).mean() > 0.9
    return bool(is_most and np.median(tilt) > SURE_TILT[coupled] - 0.2)


def _is_one_ulp_wide(leaning: np.ndarray) -> bool:
    """Whether sorted errors fill 0 to 1 ulp, as truncation's do, or the ulp past the nearest value.

    A tilt is a share of each value, and so spreads them wider.
    """
    # A few of the second kind cross into the next binade.
    windows = (0.0, leaning), (0.5, leaning[: -len(leaning) // 64])
    return any(
        x[0] > low - _NOISE and x[-1] < low + 1 + _NOISE and x[-1] - x[0] > 0.8
        for low, x in windows
    )


def _unevenness(values: np.ndarray, leaning: np.ndarray) -> tuple[float, float]:
    """How much the lean in ulps depends on a value's size, as a share, and its standard error.

    Truncation's does not. A rounded factor's is a third more in the upper half of a binade, and a
    rounded term's halves with each binade.
    """
    fractions, exponents = np.frexp(np.abs(values))
    gaps, fewest = [], len(values)
    for half in (fractions > 0.5**0.5, exponents > exponents.mean()):
        if not (fewest := min(fewest, int(half.sum()), int((~half).sum()))):
            return np.inf, np.inf
        gaps.append(abs(leaning[half].mean() - leaning[~half].mean()))
    doubt = leaning.std() * (1 / fewest + 1 / (len(values) - fewest)) ** 0.5
    return max(gaps) / abs(leaning.mean()), doubt / abs(leaning.mean())


def in_ulps(wanted: Wanted, got: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sample of the reference's values, with their errors and allowances."""
    at = sample(wanted, got)
    values, actual = wanted.values.flat[at], got.flat[at].astype(np.float64)
    step = ulp(values, wanted.dtype)
    return values, (actual - values) / step, wanted.allowance.flat[at] / step


def sample(wanted: Wanted, got: np.ndarray) -> np.ndarray:
    """Flat indices. Zeros are left out, and so is what a kernel may flush to zero."""
    at = np.arange(got.size)
    if got.size > _SAMPLE:
        at = np.random.default_rng(0).integers(0, got.size, _SAMPLE)
    values, actual = wanted.values.flat[at], got.flat[at].astype(np.float64)
    step = ulp(values, wanted.dtype)
    return at[np.isfinite(values) & np.isfinite(actual) & (step > ulp(np.zeros(1), wanted.dtype))]
