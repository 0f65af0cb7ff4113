"""Lost precision: attention with one step in 16 bits, compared with the backend on a few rows.

Rounded scores or inputs can be reproduced. A rounded sum depends on the order of its terms, which
we cannot know, so there the errors can often be matched only in size.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.ops.attention.explain.trial import Spot, Trial, unknown_options
from lab.ops.op import Arguments
from lab.verdicts.findings import Cause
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


@dataclass(frozen=True)
class _Scheme:
    name: str
    what: str
    inputs: bool = False  # q, k and v are rounded
    prescale: float = 0.0  # q is rounded after being multiplied by this times the scale
    dots: int = 0  # q.k is rounded after every so many terms
    scores: bool = False  # and after scaling
    softcap: bool = False  # and after each step of the softcap
    constants: bool = False  # the scale is rounded too, as JAX rounds a Python float
    probs: str = ""  # P is rounded "before" or "after" it is divided by the row's sum
    sums: int = 0  # the output's sum is rounded after every so many keys
    row_sum: bool = False  # and so is the denominator


_SCORES, _SUMS = "low-precision-scores", "low-precision-accumulation"
_EAGER = "the scores are rounded to {} after every step, as eager attention does; sums are float32"
_SCHEMES = (
    _Scheme("low-precision-inputs", "q, k and v are rounded to {}", inputs=True),
    _Scheme(_SCORES, "q.k is rounded to {}", dots=2**20),
    _Scheme(_SCORES, "the scaled scores are rounded to {}", scores=True),
    _Scheme(_SCORES, "q.k and the scaled scores are rounded to {}", dots=2**20, scores=True),
    *(
        _Scheme(
            _SCORES, _EAGER, dots=2**20, scores=True, softcap=True, constants=weak, probs="after"
        )
        for weak in (False, True)
    ),
    _Scheme(_SCORES, "q is scaled and then rounded to {}", prescale=1.0),
    _Scheme(_SCORES, "q is scaled for exp2 and then rounded to {}", prescale=1 / np.log(2)),
    _Scheme(_SCORES, "q and the scores are rounded to {} after scaling", prescale=1.0, scores=True),
    *(_Scheme(_SUMS, "q.k is accumulated in {}", dots=step) for step in (1, 16)),
    *(
        _Scheme(_SUMS, "the softmax sums are accumulated in {}", sums=step, row_sum=row_sum)
        for step in (1, 16, 64)
        for row_sum in (False, True)
    ),
    _Scheme(_SUMS, "every sum is accumulated in {}", dots=16, scores=True, sums=16, row_sum=True),
)
SCHEME_COUNT = len(_SCHEMES)
_FIXES = {
    "low-precision-inputs": "keep the case's dtype; on a TPU, float32 needs precision='highest'",
    _SCORES: "keep the scores in float32 (preferred_element_type=float32), and scale them there",
    _SUMS: "accumulate in float32, and round once at the end",
}


def _stepwise(a: np.ndarray, b: np.ndarray, step: int, dtype: DTypeLike) -> np.ndarray:
    """a @ b with the running sum rounded to `dtype` after every `step` terms."""
    if not step:
        return a @ b
    step = min(step, len(b))
    spare = -len(b) % step
    a, b = np.pad(a, ((0, 0), (0, spare))), np.pad(b, ((0, spare), (0, 0)))
    blocks = b.reshape(-1, step, b.shape[1])
    terms = ((row.reshape(-1, 1, step) @ blocks)[:, 0].astype(dtype) for row in a)
    return np.array([np.add.accumulate(each, dtype=dtype)[-1] for each in terms], np.float64)


def _emulate(call: AttentionCall, scheme: _Scheme, dtype: DTypeLike, name: str) -> np.ndarray:
    def low(x: np.ndarray) -> np.ndarray:
        return x.astype(dtype).astype(np.float64)

    q, k, v = (call[name][0, :, 0].astype(np.float64) for name in "qkv")
    if scheme.inputs:
        q, k, v = low(q), low(k), low(v)
    scale = float(low(np.array(call.scale))) if scheme.constants else call.scale
    if scheme.prescale:
        q, scale = low(q * scale * scheme.prescale), 1 / scheme.prescale
    scores = _stepwise(q, k.T, scheme.dots, dtype) * scale
    scores = low(scores) if scheme.scores else scores
    if cap := call["softcap"]:
        step = low if scheme.softcap else np.asarray
        scores = step(cap * step(np.tanh(step(scores / cap))))
    scores = np.where(call["mask"], scores + call.added(0, 0), -np.inf)
    sink = call["sinks"][0] if "sinks" in call else -np.inf
    row_max = np.maximum(scores.max(axis=1, keepdims=True), sink)
    p = np.exp(scores - row_max)
    row_sum = _stepwise(p, np.ones((len(k), 1)), scheme.sums * scheme.row_sum, dtype)
    row_sum += np.exp(sink - row_max)
    if name == "lse":
        return _as_rows(row_max + np.log(row_sum), name)
    if scheme.probs:
        p = low(p) if scheme.probs == "before" else low(p / row_sum) * row_sum
    if rate := call["dropout_rate"]:
        p = p * call["dropout_mask"] / (1 - rate)
    out = _stepwise(p, v, scheme.sums, dtype) / row_sum
    return np.nan_to_num(out)


def _as_rows(values: np.ndarray, name: str) -> np.ndarray:
    """One head's `out` or `lse` as a matrix. A row with no key has no error."""
    if name == "lse":
        return np.where(np.isfinite(values), values, 0.0).reshape(-1, 1)
    return values[0, :, 0]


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
    excerpts = [trial.excerpt(spot) for spot in _spread_out(trial.call, HONEST_ROWS)]
    if unknown_options(arguments) or not excerpts:
        return []

    def rows(probs: str) -> np.ndarray:
        scheme = _Scheme("", "", probs=probs)
        with np.errstate(all="ignore"):
            return np.concatenate([_emulate(call, scheme, dtype, "out") for call in excerpts])

    exact = rows("")
    return [(rows(probs).astype(dtype), exact) for probs in ("before", "after")]


def _rms(errors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(errors**2, axis=-1))


def _leans_alike(errors: np.ndarray, made: np.ndarray) -> bool:
    """A lost or extra key moves every row's LSE one way; rounding mostly does not."""
    return bool(abs(np.sign(errors).mean() - np.sign(made).mean()) <= SAME_LEAN)


def diagnose(trial: Trial, worst: Spot, name: str) -> list[tuple[Cause, str]]:
    """The schemes that give the errors in `name` (out or lse), best first, with the evidence."""
    spots = [
        *_spread_out(trial.call),
        worst._replace(rows=slice(worst.rows.start, worst.rows.start + 1)),
    ]
    if np.isinf(trial.worst(name)) or not trial.call.keys.lengths[worst.sequence]:
        return []
    pairs = [trial.at(spot, name) for spot in spots]
    right = np.concatenate([_as_rows(expected[name], name) for _, expected in pairs])
    errors = np.concatenate([_as_rows(got, name) for got, _ in pairs]) - right
    excerpts, sizes = [trial.excerpt(spot) for spot in spots], _rms(errors)
    own = trial.call["q"].dtype
    fits: list[tuple[float, Cause, str]] = []
    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        for scheme in _SCHEMES:
            if scheme.inputs == (dtype == own):
                continue
            with np.errstate(all="ignore"):
                emulated = [_emulate(call, scheme, dtype, name) for call in excerpts]
                made = np.concatenate(emulated).astype(own if name == "out" else float) - right
                left = _rms(errors - made)
                share = max(_rms(left) / _rms(sizes), left[-1] / sizes[-1])
                levels = [np.quantile(x[:-1], (0.25, 0.5, 0.9)) for x in (sizes, _rms(made))]
                apart = float(np.nan_to_num(np.abs(np.log(levels[0] / levels[1]))).max())
            if share <= REPRODUCED:
                rank = float(share)
                evidence = f"emulating that on {len(sizes)} rows leaves {share:.0%} of their error"
            elif (
                apart <= np.log(SAME_SIZE)
                and (name == "out" or (not scheme.dots and _leans_alike(errors, made)))
                and len(sizes) > MIN_ROWS
                and sizes[-1] <= OUTLIER * _rms(made).max()
            ):
                rank = 1 + apart
                evidence = (
                    f"on {len(sizes)} rows the error is {_rms(sizes):.2g} rms, and emulating that "
                    f"gives {_rms(_rms(made)):.2g}, spread alike over the rows; the values differ, "
                    "as they do with any other order of summation"
                )
            else:
                continue
            cause = Cause(scheme.name, scheme.what.format(dtype), _FIXES[scheme.name], rank < 1)
            fits.append((rank, cause, evidence))
    fits.sort(key=lambda fit: fit[0])
    if fits and fits[0][1].exact:
        return [fit[1:] for fit in fits if fit[1].exact and fit[0] <= fits[0][0] + AS_GOOD]
    # Size alone is evidence only for sums, which cannot be reproduced. But scores that are rounded
    # in some way that is not emulated may give the same size, so those are named beside them.
    sums = [fit[1:] for fit in fits if fit[1].name == _SUMS]
    return sums and sums + [fit[1:] for fit in fits if fit[1].name != _SUMS]
