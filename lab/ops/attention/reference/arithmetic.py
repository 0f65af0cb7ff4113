"""Attention on one block of query rows and keys, with the error that honest rounding may cause.

Pure functions of float64 arrays. `xp` is their namespace: NumPy, or jax.numpy under `jit`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from lab.ops.attention.reference import rounding
from lab.ops.attention.reference.rounding import FLOAT32_ULP, MARGIN, Precision, max_abs, norms

type Arrays = dict[str, np.ndarray]

# The gradients that have a row for each query, and those that have one for each key
OF_QUERIES, OF_KEYS = ("dq", "dq_rope"), ("dk", "dv", "dkv", "dk_rope")
# Far below anything float32 can hold, and high enough that no slow float64 subnormal appears.
LOWEST_EXPONENT = -150.0
# Beside a bias this large, float32 cannot keep a score to within 1.
HUGE_BIAS = 2.0**22
# Adding less than this share of a number to it changes nothing in float32.
ABSORBED = 2.0**-25
NO_WEIGHT = 20.0  # a key that is sure to score this far below another has none worth counting


class Constants(NamedTuple):
    scale: float
    softcap: float | None
    precision: Precision
    # The relative error of each element of an 8-bit k or v, once it is scaled into q's dtype
    k_rounding: float
    v_rounding: float
    rope_dim: int | None = None  # of a latent cache, whose rotary dims end q and k

    def parts(self, name: str) -> dict[str, slice]:
        """The tensors that "dq" or "dk" is made of, with their columns."""
        own = {"dk": "dkv"}.get(name, name) if self.rope_dim is not None else name
        if not self.rope_dim:
            return {own: slice(None)}
        return {own: slice(-self.rope_dim), f"{name}_rope": slice(-self.rope_dim, None)}


class Rows(NamedTuple):
    q: np.ndarray
    sinks: np.ndarray  # -inf for none
    first_key: np.ndarray
    end_key: np.ndarray  # exclusive
    dout: np.ndarray  # with no columns if no gradient is wanted
    dlse: np.ndarray
    repeats: np.ndarray  # (rows, 1): how often each pair of q and dout occurs

    @property
    def n_keys(self) -> np.ndarray:
        return (self.end_key - self.first_key).clip(0)


class Keys(NamedTuple):
    k: np.ndarray
    v: np.ndarray
    k_norms: np.ndarray
    k_repeats: np.ndarray  # how often each k occurs
    repeats: np.ndarray  # (keys, 1): how often each pair of k and v occurs
    v_max: np.ndarray
    v_squares: np.ndarray

    @classmethod
    def of(cls, k: np.ndarray, v: np.ndarray) -> "Keys":
        of_k = rounding.repeats(k)
        both = (of_k if (of_k == 1).all() else rounding.repeats(k, v))[:, None]
        return cls(k, v, norms(k), of_k, both, max_abs(v), v**2 * both)

    def repeated(self, times: np.ndarray) -> "Keys":
        """Each key occurs that many times as often."""
        repeats, v_squares = (x * times[:, None] for x in (self.repeats, self.v_squares))
        return self._replace(k_repeats=self.k_repeats * times, repeats=repeats, v_squares=v_squares)


class ScoreTerms(NamedTuple):
    """Each is (rows, keys), or None if it has no effect."""

    visible: np.ndarray | None
    added: Sequence[np.ndarray]  # to the scores, after any softcap
    dropout: np.ndarray | None  # each weight's factor


class Softmax(NamedTuple):
    # (rows, keys):
    p: np.ndarray
    dropout: np.ndarray | None
    dsoftcap: np.ndarray | None  # the softcap's derivative
    score_error: np.ndarray
    unsure: np.ndarray | None  # flags of the weights that a huge bias leaves to rounding
    # (rows,):
    p_sink: np.ndarray
    shift: np.ndarray  # the huge bias of a wholly masked row, else 0
    shifted_lse: np.ndarray  # the LSE less that, which would swallow it
    lse_error: np.ndarray  # of `shifted_lse`

    @property
    def lse(self) -> np.ndarray:
        return self.shift + self.shifted_lse

    def lost(self, xp: ModuleType, flush: float) -> np.ndarray:
        """The part of each weight's error that is not relative to it."""
        underflow = xp.minimum(self.p, flush)
        return underflow if self.unsure is None else underflow + self.unsure

    def dropped(self, x: np.ndarray) -> np.ndarray:
        return x if self.dropout is None else x * self.dropout

    def of_keys(self, columns: np.ndarray) -> "Softmax":
        per_score = {name: getattr(self, name) for name in self._fields[:5]}
        return self._replace(**{n: x[:, columns] for n, x in per_score.items() if x is not None})


class Output(NamedTuple):
    out: np.ndarray
    spread: np.ndarray  # the root-sum-square of each element's independent errors
    drift: np.ndarray  # a bound on each row's errors that share a sign, and so add linearly
    sum_error: np.ndarray  # the relative error of a row's sum of rounded weights


def take[T: tuple](arrays: T, index: slice | np.ndarray) -> T:
    """Some rows of every array."""
    return type(arrays)(*(None if x is None else x[index] for x in arrays))  # type: ignore[arg-type]


def lse_rounding(xp: ModuleType, lse: np.ndarray, n_keys: np.ndarray) -> np.ndarray:
    size = xp.where(xp.isfinite(lse), abs(lse), 0.0)
    return rounding.EXP_ERROR + FLOAT32_ULP * (4 * size + n_keys**0.5)


def softmax(xp: ModuleType, c: Constants, rows: Rows, keys: Keys, terms: ScoreTerms) -> Softmax:
    q = rows.q * c.scale
    scores = q @ keys.k.T
    score_error = xp.outer(rounding.dot_error(q.shape[1]) * norms(q), keys.k_norms)
    lse_extra = dsoftcap = None
    if c.k_rounding:
        rounded = c.k_rounding * xp.sqrt(q**2 @ (keys.k**2).T)
        # Where two keys compete, each one's error acts on the difference of their values.
        score_error += 2**0.5 * rounded
        # That is a root-sum-square and not a bound, and the LSE's allowance has no margin.
        lse_extra = (MARGIN - 2**0.5) * rounded + c.k_rounding * abs(scores)
    if c.softcap:
        squashed = xp.tanh(scores / c.softcap)
        scores, dsoftcap = c.softcap * squashed, 1 - squashed**2
        score_error = score_error * dsoftcap + c.softcap * rounding.TANH_ERROR
    added, sinks, shift, unsure = terms.added, rows.sinks, xp.zeros(len(q)), None
    if added and (huge := _under_a_huge_bias(xp, scores, score_error, sinks, terms)):
        shift, unsure = huge
        kept, sinks = (shift == 0)[:, None], sinks - shift
        scores, score_error = scores * kept, score_error * kept
        added = [added[0] - shift[:, None], *(term * kept for term in added[1:])]
    for term in added:
        term = term if terms.visible is None else xp.where(terms.visible, term, 0.0)
        scores += term
        score_error += FLOAT32_ULP * (abs(term) + abs(scores))
    if terms.visible is not None:
        scores = xp.where(terms.visible, scores, -np.inf)
    row_max = xp.maximum(scores.max(axis=1), sinks)
    row_max = xp.where(row_max == -np.inf, 0.0, row_max)
    scores -= row_max[:, None]
    p = xp.exp(xp.maximum(scores, LOWEST_EXPONENT))
    if terms.visible is not None:
        p *= terms.visible
    p_sink = xp.exp(sinks - row_max)
    row_sum = p.sum(axis=1) + p_sink
    lse = row_max + xp.log(row_sum)
    row_sum = xp.where(row_sum == 0, 1.0, row_sum)
    p *= 1 / row_sum[:, None]
    lse_error = xp.vecdot(p, score_error) + lse_rounding(xp, lse, rows.n_keys)
    if lse_extra is not None:
        lse_error += xp.vecdot(p, lse_extra)
    of_rows = p_sink / row_sum, shift, lse, lse_error
    return Softmax(p, terms.dropout, dsoftcap, score_error, unsure, *of_rows)


def _under_a_huge_bias(
    xp: ModuleType, scores: np.ndarray, error: np.ndarray, sinks: np.ndarray, terms: ScoreTerms
) -> tuple[np.ndarray, np.ndarray] | None:
    """`Softmax.shift` and `.unsure`, for rows whose best bias is huge, as in left padding.

    The bias is added in float32. Where it absorbs every score that matters, those keys weigh
    exactly the same. Where it only coarsens them, any of the keys near the top may win.
    """
    bias, *others = terms.added
    bias = bias if terms.visible is None else xp.where(terms.visible, bias, -np.inf)
    top = xp.maximum(bias.max(axis=1), sinks)[:, None]
    is_huge = xp.isfinite(top) & (abs(top) > HUGE_BIAS)
    if xp is np and not is_huge.any():
        return None
    total = bias - top + scores + sum(others)
    reach = 2 * error + 4 * FLOAT32_ULP * abs(top) + NO_WEIGHT
    matters = is_huge & (total + reach > total.max(axis=1, keepdims=True))
    size = abs(scores) + error + sum(abs(term) for term in others)
    is_absorbed = (bias == top) & (size < ABSORBED * abs(top))
    is_flat = (is_absorbed | (~matters & (top - bias > NO_WEIGHT))).all(1, keepdims=True)
    has_rivals = matters.sum(axis=1, keepdims=True) > 1
    return xp.where(is_huge & is_flat, top, 0.0)[:, 0], matters & has_rivals & ~is_flat


def output(xp: ModuleType, c: Constants, rows: Rows, keys: Keys, softmax: Softmax) -> Output:
    p, unit, flush = softmax.p, c.precision.unit, c.precision.flush
    out = softmax.dropped(p) @ keys.v
    underflow = softmax.lost(xp, flush)
    # A key that holds all the weight keeps it whatever its score's error: hence 1 - p.
    error = 1 - p
    error *= softmax.score_error
    error += unit + c.v_rounding + FLOAT32_ULP * rows.n_keys[:, None] ** 0.5
    error *= p
    error += underflow
    error = softmax.dropped(error)
    error *= error
    spread = xp.sqrt(error @ keys.v_squares)
    subnormal = flush * xp.sqrt(rows.n_keys)
    underflow *= p <= flush
    drift = softmax.dropped(underflow) @ keys.v_max
    drift += softmax.p_sink * softmax.lse_error * max_abs(out)
    # Weights within a few ulps of the largest round alike; the others, independently.
    alike = xp.sum(p, axis=1, where=p >= p.max(axis=1, keepdims=True) * (1 - 4 * unit))
    relative = xp.minimum(alike + MARGIN * xp.sqrt((p * p) @ keys.k_repeats), 1.0)
    return Output(out, spread, drift, unit * relative + MARGIN * subnormal + underflow.sum(axis=1))


def forward_results(c: Constants, rows: Rows, softmax: Softmax, output: Output) -> Arrays:
    coherent = c.precision.coherent(rows.n_keys) * max_abs(output.out)
    lse_error = softmax.lse_error + 4 * FLOAT32_ULP * abs(softmax.shift)
    return {
        "out": output.out,
        "lse": softmax.lse,
        "allowance.out": MARGIN * max_abs(output.spread) + output.drift + coherent,
        "allowance.lse": lse_error + c.precision.fast_exp + output.sum_error,
    }


class Gradients(NamedTuple):
    of_rows: Arrays  # `dsinks` and its allowance are each row's term of the sum
    of_keys: Arrays  # terms to add up over the blocks of rows, for `finish_keys`
    of_scores: tuple[np.ndarray, ...]  # for `BiasGradient.add`


def backward(
    xp: ModuleType,
    c: Constants,
    rows: Rows,
    keys: Keys,
    softmax: Softmax,
    output: Output,
    with_dbias: bool = False,
) -> Gradients:
    """Given only some of the keys, and their columns of `softmax`, all but dq is still right."""
    q, k, v, dout, out = rows.q, keys.k, keys.v, rows.dout, output.out
    p, unit, flush = softmax.p, c.precision.unit, c.precision.flush
    coherent = c.precision.coherent(rows.n_keys)
    dlse = xp.where(softmax.lse == -np.inf, 0.0, rows.dlse)
    delta = xp.vecdot(dout, out)
    dp_minus_delta = softmax.dropped(dout @ v.T) - (delta - dlse)[:, None]
    weight = p * (c.scale if softmax.dsoftcap is None else softmax.dsoftcap * c.scale)
    ds = weight * dp_minus_delta

    # Kernels take delta from the rounded output, so its error is shared by the whole row.
    delta_spread = norms(dout * xp.hypot(output.spread, unit * out)) + norms(dout) * output.drift
    delta_drift = (unit + coherent) * delta
    delta_error = MARGIN * delta_spread + abs(delta_drift)
    # P is rebuilt from the scores and the stored LSE, so here their errors do not cancel.
    p_error = unit + (softmax.score_error + softmax.lse_error[:, None]) / 2
    size, underflow = abs(ds), softmax.lost(xp, flush)
    ds_flush = flush * max(1.0, abs(c.scale))
    ds_error = size * (p_error + unit / 2) + xp.minimum(size, ds_flush)
    dp_error = softmax.dropped(xp.outer(rounding.dot_error(v.shape[1]) * norms(dout), norms(v)))
    ds_error += abs(weight) * dp_error
    ds_error += abs(dp_minus_delta * c.scale) * (
        underflow + (p * rounding.TANH_ERROR if c.softcap else 0.0)
    )
    ds_lost = size * (size <= ds_flush)
    dsinks = softmax.p_sink * (dlse - delta)
    dsinks_error = softmax.p_sink * delta_error + abs(dsinks) * MARGIN * softmax.lse_error
    of_rows = {
        "dsinks": dsinks,
        "allowance.dsinks": dsinks_error * xp.sqrt(rows.repeats[:, 0]),
    }
    for name, columns in c.parts("dq").items():
        part = k[:, columns]
        of_rows[name] = dq = ds @ part
        of_rows[f"allowance.{name}"] = (
            MARGIN * xp.sqrt(max_abs(ds_error**2 @ (part**2 * keys.repeats)))
            + delta_error * max_abs(weight @ part)
            + ds_lost @ max_abs(part)
            + (coherent + softmax.lse_error) * max_abs(dq)
        )
    dk_variance = ds_error**2 + (weight * delta_spread[:, None]) ** 2
    dv_error = softmax.dropped(p * p_error + underflow)
    of_keys = {
        "dk": ds.T @ q,
        "dv": softmax.dropped(p).T @ dout,
        "variance.dk": dk_variance.T @ (q**2 * rows.repeats),
        "variance.dv": (dv_error**2).T @ (dout**2 * rows.repeats),
        "drift.dk": max_abs(q) @ ds_lost,
        "drift.dv": max_abs(dout) @ softmax.dropped(p * (p <= flush)),
        "delta_drift": weight.T @ (q * delta_drift[:, None]),
    }
    if not with_dbias:
        return Gradients(of_rows, of_keys, ())
    dbias = p * dp_minus_delta  # the bias is added after the scale and the softcap
    error = abs(dbias) * (p_error + unit / 2) + p * dp_error
    lost = xp.minimum(abs(dbias), flush) + abs(dp_minus_delta) * underflow
    variance, drift = error**2 * keys.repeats.T, p * abs(delta_drift)[:, None] + lost
    of_scores = dbias, variance, p * delta_spread[:, None], drift, rows.repeats
    return Gradients(of_rows, of_keys, of_scores)


def key_sums(keys: Keys) -> Arrays:
    """Zeros to add `Gradients.of_keys` to."""
    sums = {name: np.zeros_like(keys.k) for name in ("dk", "variance.dk", "delta_drift")}
    sums |= {name: np.zeros_like(keys.v) for name in ("dv", "variance.dv")}
    return sums | {name: np.zeros(len(keys.k)) for name in ("drift.dk", "drift.dv")}


def finish_keys(c: Constants, sums: Arrays, n_rows: int) -> Arrays:
    """dk and dv with their allowances. A latent cache is both, so it gets their sum."""
    result: Arrays = {}
    of_v = {"dv" if c.rope_dim is None else "dkv": slice(None)}
    for source, parts in (("dk", c.parts("dk")), ("dv", of_v)):
        for name, columns in parts.items():
            value = sums[source][:, columns]
            allowance = (
                MARGIN * np.sqrt(max_abs(sums[f"variance.{source}"][:, columns]))
                + sums[f"drift.{source}"]
                + c.precision.coherent(np.asarray(n_rows)) * max_abs(value)
                + (max_abs(sums["delta_drift"][:, columns]) if source == "dk" else 0.0)
            )
            for key, term in ((name, value), (f"allowance.{name}", allowance)):
                result[key] = result[key] + term if key in result else term
    return result
