"""Faults in the arithmetic: the scale, the softcap, the online softmax, and 16-bit steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.ops.attention.faults.fault import KEY_TILES, Fault, only
from lab.ops.attention.reference.arithmetic import Arrays, Softmax
from lab.ops.attention.reference.head import Head
from npu_runner.ops.attention.call import AttentionCall

SCALE_ERROR = 0.02
IN_16_BITS = ("sums", "scores")  # a pass lists these in `blind_to_16_bit`
SCORES, SUMS = "low-precision-scores", "low-precision-accumulation"
_FIXES = {
    "low-precision-inputs": "keep the case's dtype; on a TPU, float32 needs precision='highest'",
    SCORES: "keep the scores in float32 (preferred_element_type=float32), and scale them there",
    SUMS: "accumulate in float32, and round once at the end",
}


def wrong_scale(call: AttentionCall, value: float, how: str) -> Fault:
    fix = f"pass scale={call.scale:.9g}"
    if value == 1.0:
        fix += ". Ascend's softmax_scale defaults to 1.0; PyTorch's and JAX's to 1/sqrt(D)"
    what = f"the scale is {value:.6g} ({how}), not {call.scale:.6g}"
    return Fault("wrong-scale", what, fix, {"scale": value})


def scale(call: AttentionCall) -> Iterator[Fault]:
    right, dim = call.scale, call.head_dim
    seen = [right]
    for value, how in (
        (1.0, "no scaling"),
        (dim**-0.5, "the default, 1/sqrt(D)"),
        ((dim + call.rope_dim) ** -0.5, "from the latent and rotary dims together"),
        (right**2, "applied twice"),
        (right * dim**-0.5, "applied on top of 1/sqrt(D)"),
        (right * math.log(2), "exp2 without the factor log2(e)"),
        (right / math.log(2), "the factor log2(e) with exp, not exp2"),
        (call.head_dim_v**-0.5, "from v's head dim"),
        (2.0 ** (-math.ceil(math.log2(dim)) / 2), "from a padded head dim"),
        ((dim * call.heads) ** -0.5, "from the hidden size"),
        (1 / right if right else 0.0, "divided by, not multiplied"),
        (0.0, "0 taken literally"),
        (float(np.asarray(right, call["q"].dtype)), f"rounded to {call['q'].dtype}"),
    ):
        if not any(math.isclose(value, other, rel_tol=1e-6) for other in seen):
            seen.append(value)
            yield wrong_scale(call, value, how)
    if right:  # `explain` fits any other scale to the output
        yield Fault(changes={"scale": right * (1 + SCALE_ERROR)}, blind_to="scale", least_keys=2)


def softcap(call: AttentionCall) -> Iterator[Fault]:
    if cap := call["softcap"]:
        fix = f"make the scores {cap:g} * tanh(scale * q.k / {cap:g}), then mask them"
        off = {"softcap": None}
        yield Fault("softcap-ignored", "softcap is ignored", fix, off, "softcap", least_keys=2)
        what = "the softcap is applied before the scale"
        yield Fault("softcap-before-scale", what, fix, {"softcap": cap * abs(call.scale)})


def online(call: AttentionCall) -> Iterator[Fault]:
    for tile in KEY_TILES:
        solver = partial(forward, accumulate=partial(_not_rescaled, tile))
        plant = partial(_crossing, tile)
        yield Fault(blind_to="rescale", plant=plant, solver=solver, least_keys=2, tile=tile)
    if call["q"].itemsize == 2:
        solver = partial(forward, accumulate=partial(_rounded_sums, call["q"].dtype))
        yield Fault(blind_to="sums", solver=solver, least_keys=1)


def _crossing(tile: int, head: Head) -> Head:
    return only(head, head.rows.first_key // tile < (head.rows.end_key - 1) // tile)


def _running_max(softmax: Softmax, tile_of_key: np.ndarray) -> np.ndarray:
    """(rows, tiles): an online softmax's largest weight so far, which may start at the sink's."""
    tile_max = np.maximum.reduceat(softmax.p, np.unique(tile_of_key, return_index=True)[1], axis=1)
    return np.maximum(np.maximum.accumulate(tile_max, axis=1), softmax.p_sink[:, None]).clip(1e-300)


def _plain_sum(softmax: Softmax, v: np.ndarray, first_key: int) -> np.ndarray:
    return softmax.dropped(softmax.p) @ v


def forward(head: Head, accumulate: Callable[..., np.ndarray] = _plain_sum) -> Arrays:
    """`out` and `lse`, without the cost of their allowances."""
    out, lse = np.zeros((len(head.rows.q), head.keys.v.shape[1])), head.rows.sinks.copy()
    for rows, keys in head.blocks():
        softmax = head.softmax(rows, keys, own := head.keys_of(rows, keys))
        out[rows], lse[rows] = accumulate(softmax, own.v, keys.start), softmax.lse
    return {"out": out, "lse": lse}


def _not_rescaled(tile: int, softmax: Softmax, v: np.ndarray, first_key: int) -> np.ndarray:
    """From an online softmax that does not rescale its output when the running maximum rises."""
    tile_of_key = (first_key % tile + np.arange(len(v))) // tile
    running = _running_max(softmax, tile_of_key)
    return softmax.dropped(softmax.p) / running[:, tile_of_key] * running[:, -1:] @ v


def _rounded_sums(dtype: np.dtype, softmax: Softmax, v: np.ndarray, first_key: int) -> np.ndarray:
    """The mildest form: only the output's sum is rounded, after each of the largest tiles."""
    tile, weights, total = KEY_TILES[-1], softmax.dropped(softmax.p), np.zeros(())
    running = _running_max(softmax, np.arange(len(v)) // tile)
    for start, largest in zip(range(0, len(v), tile), running.T[..., None], strict=True):
        total = total + weights[:, start : start + tile] @ v[start : start + tile]
        total = (total / largest).astype(dtype).astype(np.float64) * largest
    return total


@dataclass(frozen=True)
class Rounding:
    """A solver that keeps some steps in `dtype`."""

    dtype: np.dtype
    inputs: bool = False  # q, k and v are rounded
    prescale: float = 0.0  # q is rounded after being multiplied by this times the scale
    dots: int = 0  # q.k is rounded after every so many terms
    scores: bool = False  # and after scaling
    softcap: bool = False  # and after each step of the softcap
    constants: bool = False  # the scale is rounded too, as JAX rounds a Python float
    probs: str = ""  # P is rounded "before" or "after" it is divided by the row's sum
    sums: int = 0  # the output's sum is rounded after every so many keys
    row_sum: bool = False  # and so is the denominator

    def __call__(self, head: Head) -> Arrays:
        result = head.without_keys()
        for rows, keys in head.blocks():
            own = head.keys_of(rows, keys)
            scores, sink = self._scores(head, rows, keys, own.k), head.rows.sinks[rows, None]
            row_max = np.maximum(scores.max(axis=1, keepdims=True, initial=-1e300), sink)
            p, v = np.exp(scores - row_max), np.nan_to_num(own.v)
            row_sum = _stepwise(p, np.ones((len(v), 1)), self.sums * self.row_sum, self.dtype)
            row_sum += np.exp(sink - row_max)
            if self.probs:
                p = self._low(p / row_sum) * row_sum if self.probs == "after" else self._low(p)
            if (dropout := head.terms.dropout(rows, keys)) is not None:
                p = p * dropout
            out = _stepwise(p, self._low(v, self.inputs), self.sums, self.dtype) / row_sum
            result["out"][rows] = np.nan_to_num(out)
            result["lse"][rows] = (row_max + np.log(row_sum))[:, 0]
        return result

    def _low(self, x: np.ndarray | float, rounds: bool = True) -> np.ndarray:
        return np.asarray(x).astype(self.dtype).astype(np.float64) if rounds else np.asarray(x)

    def _scores(self, head: Head, rows: slice, keys: slice, k: np.ndarray) -> np.ndarray:
        q, k = (self._low(x, self.inputs) for x in (head.rows.q[rows], k))
        scale = float(self._low(head.constants.scale, self.constants))
        if self.prescale:
            q, scale = self._low(q * scale * self.prescale), 1 / self.prescale
        scores = self._low(_stepwise(q, k.T, self.dots, self.dtype) * scale, self.scores)
        if cap := head.constants.softcap:
            low = partial(self._low, rounds=self.softcap)
            scores = low(cap * low(np.tanh(low(scores / cap))))
        for term in head.terms.added(rows, keys):
            scores = (scores + term).astype(np.float32).astype(np.float64)
        visible = head.visible(rows, keys)
        return scores if visible is None else np.where(visible, scores, -np.inf)


def _stepwise(a: np.ndarray, b: np.ndarray, step: int, dtype: DTypeLike) -> np.ndarray:
    """a @ b with the running sum rounded to `dtype` after every `step` terms."""
    if not step:
        return a @ b
    if step >= len(b):
        return (a @ b).astype(dtype).astype(np.float64)
    spare = -len(b) % step
    a, b = np.pad(a, ((0, 0), (0, spare))), np.pad(b, ((0, spare), (0, 0)))
    blocks = b.reshape(-1, step, b.shape[1])
    terms = ((row.reshape(-1, 1, step) @ blocks)[:, 0].astype(dtype) for row in a)
    return np.array([np.add.accumulate(each, dtype=dtype)[-1] for each in terms], np.float64)


def rounding(call: AttentionCall) -> Iterator[Fault]:
    """A 16-bit case may keep steps in its own dtype; any case may have its inputs cast."""
    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        steps = partial(Rounding, dtype)
        if dtype != call["q"].dtype:
            name, what = "low-precision-inputs", f"q, k and v are rounded to {dtype}"
            yield Fault(name, what, _FIXES[name], solver=steps(inputs=True))
            continue
        once, both = steps(dots=2**20), steps(dots=2**20, scores=True)
        eager = replace(both, softcap=True, probs="after")
        as_eager = "the scores are rounded to {} after every step, as eager attention does"
        scores = {
            "q.k is rounded to {}": [once],
            "the scaled scores are rounded to {}": [steps(scores=True)],
            "q.k and the scaled scores are rounded to {}": [both],
            f"{as_eager}; sums are float32": [eager, replace(eager, constants=True)],
            "q is scaled and then rounded to {}": [steps(prescale=1.0)],
            "q is scaled for exp2 and then rounded to {}": [steps(prescale=1 / np.log(2))],
            "q and the scores are rounded to {} after scaling": [steps(prescale=1.0, scores=True)],
        }
        sums = {
            "q.k is accumulated in {}": [steps(dots=1), steps(dots=16)],
            "the softmax sums are accumulated in {}": [
                steps(sums=n, row_sum=too) for n in (1, 16, 64) for too in (False, True)
            ],
            "every sum is accumulated in {}": [replace(both, dots=16, sums=16, row_sum=True)],
        }
        for what, solvers in (scores | sums).items():
            name = SCORES if what in scores else SUMS
            fault = partial(Fault, name, what.format(dtype), _FIXES[name], least_keys=1)
            yield from (fault(blind_to="scores" * (x is once), solver=x) for x in solvers)
