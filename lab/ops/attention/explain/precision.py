"""Lost precision: attention with one step in 16 bits, compared with the backend on a few rows.

Rounded scores or inputs can be reproduced. A rounded sum depends on the order of its terms, which
we cannot know, so there the errors can often be matched only in size.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lab.ops.attention import faults
from lab.ops.attention.explain.trial import Spot, Trial
from lab.ops.attention.faults.softmax import SUMS, Rounding
from lab.ops.attention.reference.head import Head
from lab.verdicts.findings import Cause, Explanation
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention.call import AttentionCall

ROWS_WANTED, MAX_SPOTS, MIN_ROWS = 48, 16, 4
HONEST_ROWS = 128
REPRODUCED = 0.5  # of the error may be left
AS_GOOD = 0.1  # of the error more than the best scheme leaves
SAME_SIZE = 2.5  # times larger or smaller
SAME_LEAN = 0.5  # in the mean sign of the errors
OUTLIER = 5.0  # times the largest emulated error
# Another tensor may exceed its allowance this many times more than `out` does: the LSE's
# allowance is that of float32.
KNOCK_ON = 256.0


def _as_rows(values: np.ndarray, name: str) -> np.ndarray:
    """One head's `out` or `lse` as a matrix. A row with no key has no error."""
    return np.where(np.isfinite(values), values, 0.0)[:, None] if name == "lse" else values


@np.errstate(all="ignore")
def _emulated(heads: list[Head], rounding: Rounding, name: str) -> np.ndarray:
    return np.concatenate([_as_rows(rounding(head)[name], name) for head in heads])


def _spread_out(call: AttentionCall, wanted: int = ROWS_WANTED) -> Iterator[Spot]:
    """Rows chosen without regard to their errors: rounding is everywhere, and a bug is not."""
    random = np.random.default_rng(0)
    sequences = np.flatnonzero(call.queries.lengths * call.keys.lengths)
    count = 0
    for index in random.permutation(len(sequences) * call.heads)[:MAX_SPOTS].tolist():
        sequence = int(sequences[index // call.heads])
        length = int(call.queries.lengths[sequence])
        step = max(length * min(len(sequences) * call.heads, 4) // wanted, 1)
        yield Spot(sequence, index % call.heads, slice(step - 1, length, step))
        if (count := count + length // step) >= wanted:
            return


def honest_rows(arguments: Arguments) -> list[tuple[np.ndarray, np.ndarray]]:
    """Rows of `out` from kernels that round only P and the result, beside the exact rows."""
    trial, dtype = Trial(AttentionCall({}).but(**arguments), {}), arguments["q"].dtype
    if not (heads := [trial.forward_at(spot) for spot in _spread_out(trial.call, HONEST_ROWS)]):
        return []
    exact, *rounded = (
        _emulated(heads, Rounding(dtype, probs=probs), "out") for probs in ("", "before", "after")
    )
    return [(rows.astype(dtype), exact) for rows in rounded]


def _rms(errors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(errors**2, axis=-1))


def _leans_alike(errors: np.ndarray, made: np.ndarray) -> bool:
    """A lost or extra key moves every row's LSE one way; rounding mostly does not."""
    return bool(abs(np.sign(errors).mean() - np.sign(made).mean()) <= SAME_LEAN)


def matching(trial: Trial, worst: Spot, name: str, found: Explanation) -> list[tuple[Cause, str]]:
    """The roundings that give the errors in `name` (out or lse), best first, with the evidence."""
    first = slice(worst.rows.start, worst.rows.start + 1)
    spots = [*_spread_out(trial.call), worst._replace(rows=first)]
    if np.isinf(trial.worst(name)) or not trial.call.keys.lengths[worst.sequence]:
        return []
    pairs = [trial.at(spot, name) for spot in spots]
    right = np.concatenate([_as_rows(expected[name], name) for _, expected in pairs])
    errors = np.concatenate([_as_rows(got, name) for got, _ in pairs]) - right
    heads, sizes = [trial.forward_at(spot) for spot in spots], _rms(errors)
    written_as = trial.call["q"].dtype if name == "out" else float
    fits: list[tuple[float, Cause, str]] = []
    for fault in faults.faults(trial.call):
        if not isinstance(rounding := fault.solver, Rounding):
            continue
        found.tried += 1
        made = _emulated(heads, rounding, name).astype(written_as) - right
        left = _rms(errors - made)
        share = max(_rms(left) / _rms(sizes), left[-1] / sizes[-1])
        levels = [np.quantile(x[:-1], (0.25, 0.5, 0.9)) for x in (sizes, _rms(made))]
        apart = float(np.nan_to_num(np.abs(np.log(levels[0] / levels[1]))).max())
        if share <= REPRODUCED:
            evidence = f"emulating that on {len(sizes)} rows leaves {share:.0%} of their error"
            fits.append((float(share), fault.cause, evidence))
        elif (
            apart <= np.log(SAME_SIZE)
            and (name == "out" or (not rounding.dots and _leans_alike(errors, made)))
            and len(sizes) > MIN_ROWS
            and sizes[-1] <= OUTLIER * _rms(made).max()
        ):
            evidence = (
                f"on {len(sizes)} rows the error is {_rms(sizes):.2g} rms, and emulating that "
                f"gives {_rms(_rms(made)):.2g}, spread alike over the rows; the values differ, "
                "as they do with any other order of summation"
            )
            fits.append((1 + apart, replace(fault.cause, exact=False), evidence))
    fits.sort(key=lambda fit: fit[0])
    if fits and fits[0][1].exact:
        return [fit[1:] for fit in fits if fit[1].exact and fit[0] <= fits[0][0] + AS_GOOD]
    # Size alone is evidence only for sums, which cannot be reproduced. But scores that are rounded
    # in some way that is not emulated may give the same size, so those are named beside them.
    sums = [fit[1:] for fit in fits if fit[1].name == SUMS]
    return sums and sums + [fit[1:] for fit in fits if fit[1].name != SUMS]


def report(trial: Trial, name: str, fits: list[tuple[Cause, str]], found: Explanation) -> None:
    cause, evidence = fits[0]
    found.causes.append(cause)
    found.evidence.append(evidence)
    others = {other.name: other for other, _ in reversed(fits) if other.name != cause.name}
    found.alternatives += others.values()
    # Whatever is computed from the same rounded values may be off by about as much.
    limit = trial.worst(name) * (KNOCK_ON if name == "out" else 1.0)
    found.unexplained = [each for each in trial.wrong if trial.worst(each) > limit]
    if alike := ", ".join(each for each in trial.wrong if each not in (name, *found.unexplained)):
        found.notes.append(f"only {name} was emulated; the errors in {alike} are as small")
