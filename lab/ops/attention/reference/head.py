"""Attention for one KV head of one sequence, with the rounding allowance of every row.

Each block of query rows takes a plain softmax over all the keys that it can see.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lab.ops.attention.reference import rounding
from lab.ops.attention.reference.rounding import FLOAT32_ULP, MARGIN, Precision, max_abs, norms
from lab.ops.attention.reference.terms import BiasGradient, Terms

BLOCK_ELEMENTS = 2**22
BLOCK_ROWS = 128
# Far below anything float32 can hold, and high enough that no slow float64 subnormal appears.
LOWEST_EXPONENT = -150.0


@dataclass
class Head:
    """Query rows (of all the heads in a group) and the keys that they share, in float64."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    first_key: np.ndarray  # per row
    end_key: np.ndarray  # per row, exclusive
    sinks: np.ndarray  # per row; -inf for none
    terms: Terms
    scale: float
    softcap: float | None
    precision: Precision
    dout: np.ndarray | None
    dlse: np.ndarray
    dbias: BiasGradient | None
    # The relative error of each element of an 8-bit k or v, once it is scaled into q's dtype
    k_rounding: float
    v_rounding: float

    @cached_property
    def key_repeats(self) -> np.ndarray:
        return rounding.repeats(self.k, self.v)[:, None]

    @cached_property
    def query_repeats(self) -> np.ndarray:
        assert self.dout is not None
        return rounding.repeats(self.q, self.dout)[:, None]

    @cached_property
    def k_squares(self) -> np.ndarray:
        return self.k**2 * self.key_repeats

    @cached_property
    def v_squares(self) -> np.ndarray:
        return self.v**2 * self.key_repeats

    @cached_property
    def k_norms(self) -> np.ndarray:
        return norms(self.k)

    @cached_property
    def v_max(self) -> np.ndarray:
        return max_abs(self.v)


@dataclass
class _Softmax:
    p: np.ndarray
    p_sink: np.ndarray
    dropout: np.ndarray | None  # each weight's factor
    lse: np.ndarray
    dsoftcap: np.ndarray | float  # the softcap's derivative
    score_error: np.ndarray
    lse_error: np.ndarray

    def dropped(self, x: np.ndarray) -> np.ndarray:
        return x if self.dropout is None else x * self.dropout


def solve(head: Head) -> dict[str, np.ndarray]:
    """Results and allowances. `dsinks` and its allowance are each row's term of the sum."""
    n_rows, n_keys = len(head.q), len(head.k)
    result = {"out": np.zeros((n_rows, head.v.shape[1])), "lse": head.sinks.copy()}
    result["allowance.out"] = np.zeros(n_rows)
    has_sink = np.isfinite(head.sinks)
    result["allowance.lse"] = np.where(has_sink, _lse_error(head.sinks, 0), 0.0)
    sums = None
    if head.dout is not None:
        result["dq"] = np.zeros_like(head.q)
        result["dsinks"] = np.where(has_sink, head.dlse, 0.0)
        result["allowance.dq"] = np.zeros(n_rows)
        result["allowance.dsinks"] = np.abs(result["dsinks"]) * result["allowance.lse"]
        sums = _KeyGradients(head)
    step = int(np.clip(BLOCK_ELEMENTS // max(n_keys, 1), 1, BLOCK_ROWS))
    for start in range(0, n_rows, step):
        rows = slice(start, start + step)
        keys = slice(int(head.first_key[rows].min()), int(head.end_key[rows].max()))
        if keys.stop <= keys.start:
            continue
        softmax = _softmax(head, rows, keys)
        out, spread, drift = _output(head, softmax, keys)
        result["out"][rows], result["lse"][rows] = out, softmax.lse
        coherent = head.precision.coherent(keys.stop - keys.start)
        result["allowance.out"][rows] = MARGIN * max_abs(spread) + drift + coherent * max_abs(out)
        result["allowance.lse"][rows] = softmax.lse_error + head.precision.fast_exp
        if sums is not None:
            for name, value in _backward(head, softmax, rows, keys, out, spread, drift, sums):
                result[name][rows] = value
    return result if sums is None else result | sums.finish()


def _lse_error(lse: np.ndarray, n_keys: int) -> np.ndarray:
    size = np.where(np.isfinite(lse), np.abs(lse), 0.0)
    return rounding.EXP_ERROR + FLOAT32_ULP * (4 * size + n_keys**0.5)


def _visible(head: Head, rows: slice, keys: slice) -> np.ndarray | None:
    first, end = head.first_key[rows, None], head.end_key[rows, None]
    shown = head.terms.shown(rows, keys)
    if first.max() <= keys.start and end.min() >= keys.stop:
        return shown
    key = np.arange(keys.start, keys.stop)
    return (key >= first) & (key < end) & (True if shown is None else shown)


def _softmax(head: Head, rows: slice, keys: slice) -> _Softmax:
    q = head.q[rows] * head.scale
    scores = q @ head.k[keys].T
    score_error = np.outer(rounding.dot_error(q.shape[1]) * norms(q), head.k_norms[keys])
    lse_extra: np.ndarray | None = None
    if head.k_rounding:
        rounded = head.k_rounding * np.sqrt(q**2 @ (head.k[keys] ** 2).T)
        score_error += rounded
        # That is a root-sum-square and not a bound, and the LSE's allowance has no margin.
        lse_extra = (MARGIN - 1) * rounded + head.k_rounding * np.abs(scores)
    dsoftcap: np.ndarray | float = 1.0
    if head.softcap:
        squashed = np.tanh(scores / head.softcap)
        scores, dsoftcap = head.softcap * squashed, 1 - squashed**2
        score_error = score_error * dsoftcap + head.softcap * rounding.TANH_ERROR
    visible = _visible(head, rows, keys)
    for term in head.terms.added(rows, keys):
        term = term if visible is None else np.where(visible, term, 0.0)
        scores += term
        score_error += FLOAT32_ULP * (np.abs(term) + np.abs(scores))
    if visible is not None:
        np.copyto(scores, -np.inf, where=~visible)
    row_max = np.maximum(scores.max(axis=1), head.sinks[rows])
    row_max[np.isneginf(row_max)] = 0.0
    scores -= row_max[:, None]
    p = np.exp(np.maximum(scores, LOWEST_EXPONENT, out=scores), out=scores)
    if visible is not None:
        p *= visible
    p_sink = np.exp(head.sinks[rows] - row_max)
    row_sum = p.sum(axis=1) + p_sink
    lse = row_max + np.log(row_sum)
    row_sum[row_sum == 0] = 1.0
    p /= row_sum[:, None]
    lse_error = np.einsum("ij,ij->i", p, score_error) + _lse_error(lse, p.shape[1])
    if lse_extra is not None:
        lse_error += np.einsum("ij,ij->i", p, lse_extra)
    return _Softmax(
        p, p_sink / row_sum, head.terms.dropout(rows, keys), lse, dsoftcap, score_error, lse_error
    )


def _output(head: Head, softmax: _Softmax, keys: slice) -> tuple[np.ndarray, ...]:
    """The output, its `spread` (the root-sum-square of independent rounding errors), and its
    `drift` (a bound on the errors that share a sign, and so add linearly).
    """
    p, precision = softmax.p, head.precision
    out = softmax.dropped(p) @ head.v[keys]
    # A key that holds all the weight keeps it whatever its score's error: hence 1 - p.
    error = 1 - p
    error *= softmax.score_error
    error += precision.unit + head.v_rounding + FLOAT32_ULP * p.shape[1] ** 0.5
    error *= p
    underflow = np.minimum(p, precision.flush)
    error += underflow
    error, underflow = softmax.dropped(error), softmax.dropped(underflow)
    spread = np.sqrt(np.square(error, out=error) @ head.v_squares[keys])
    underflow *= p <= precision.flush
    drift = underflow @ head.v_max[keys] + softmax.p_sink * softmax.lse_error * max_abs(out)
    return out, spread, drift


class _KeyGradients:
    """dk and dv with their errors, summed over the blocks of query rows."""

    def __init__(self, head: Head) -> None:
        self.coherent = head.precision.coherent(len(head.q))
        self.value = {"dk": np.zeros_like(head.k), "dv": np.zeros_like(head.v)}
        self.variance = {name: np.zeros_like(value) for name, value in self.value.items()}
        self.drift = {name: np.zeros(len(head.k)) for name in self.value}
        self.delta_drift = np.zeros_like(head.k)

    def finish(self) -> dict[str, np.ndarray]:
        self.drift["dk"] += max_abs(self.delta_drift)
        return self.value | {
            f"allowance.{name}": MARGIN * np.sqrt(max_abs(self.variance[name]))
            + self.drift[name]
            + self.coherent * max_abs(value)
            for name, value in self.value.items()
        }


def _backward(
    head: Head,
    softmax: _Softmax,
    rows: slice,
    keys: slice,
    out: np.ndarray,
    out_spread: np.ndarray,
    out_drift: np.ndarray,
    sums: _KeyGradients,
) -> list[tuple[str, np.ndarray]]:
    assert head.dout is not None
    q, k, v, dout = head.q[rows], head.k[keys], head.v[keys], head.dout[rows]
    p, unit, flush = softmax.p, head.precision.unit, head.precision.flush
    dlse = np.where(np.isneginf(softmax.lse), 0.0, head.dlse[rows])
    delta = np.einsum("ij,ij->i", dout, out)
    dp_minus_delta = softmax.dropped(dout @ v.T) - (delta - dlse)[:, None]
    weight = p * softmax.dsoftcap * head.scale
    ds = weight * dp_minus_delta
    dq = ds @ k
    sums.value["dk"][keys] += ds.T @ q
    sums.value["dv"][keys] += softmax.dropped(p).T @ dout

    # Kernels take delta from the rounded output, so its error is shared by the whole row.
    delta_spread = norms(dout * np.hypot(out_spread, unit * out)) + norms(dout) * out_drift
    delta_drift = (unit + head.precision.coherent(len(k))) * delta
    delta_error = MARGIN * delta_spread + np.abs(delta_drift)
    # P is rebuilt from the scores and the stored LSE, so here their errors do not cancel.
    p_error = unit + (softmax.score_error + softmax.lse_error[:, None]) / 2
    size = np.abs(ds)
    ds_flush = flush * max(1.0, abs(head.scale))
    ds_error = size * (p_error + unit / 2) + np.minimum(size, ds_flush)
    dp_error = softmax.dropped(np.outer(rounding.dot_error(v.shape[1]) * norms(dout), norms(v)))
    ds_error += np.abs(weight) * dp_error
    ds_error += np.abs(dp_minus_delta * head.scale) * (
        np.minimum(p, flush) + (p * rounding.TANH_ERROR if head.softcap else 0.0)
    )
    ds_lost = size * (size <= ds_flush)
    dq_allowance = (
        MARGIN * np.sqrt(max_abs(ds_error**2 @ head.k_squares[keys]))
        + delta_error * max_abs(weight @ k)
        + ds_lost @ max_abs(k)
        + (head.precision.coherent(len(k)) + softmax.lse_error) * max_abs(dq)
    )
    repeats = head.query_repeats[rows]
    dk_variance = ds_error**2 + (weight * delta_spread[:, None]) ** 2
    sums.variance["dk"][keys] += dk_variance.T @ (q**2 * repeats)
    sums.drift["dk"][keys] += max_abs(q) @ ds_lost
    sums.delta_drift[keys] += weight.T @ (q * delta_drift[:, None])
    dv_error = softmax.dropped(p * p_error + np.minimum(p, flush))
    sums.variance["dv"][keys] += (dv_error**2).T @ (dout**2 * repeats)
    sums.drift["dv"][keys] += max_abs(dout) @ softmax.dropped(p * (p <= flush))

    if head.dbias is not None:  # the bias is added after the scale and the softcap
        dbias = p * dp_minus_delta
        error = np.abs(dbias) * (p_error + unit / 2) + p * dp_error
        lost = np.minimum(np.abs(dbias), flush) + np.abs(dp_minus_delta) * np.minimum(p, flush)
        variance, drift = error**2 * head.key_repeats[keys].T, p * np.abs(delta_drift)[:, None]
        row_error = p * delta_spread[:, None]
        head.dbias.add(head.terms, rows, keys, dbias, variance, row_error, drift + lost, repeats)

    dsinks = softmax.p_sink * (dlse - delta)
    dsinks_error = softmax.p_sink * delta_error + np.abs(dsinks) * MARGIN * softmax.lse_error
    return [
        ("dq", dq),
        ("allowance.dq", dq_allowance),
        ("dsinks", dsinks),
        ("allowance.dsinks", dsinks_error * np.sqrt(repeats[:, 0])),
    ]
