"""Ops as users would write them, each with bugs of its own that `bug` switches on.

In float64 a function is the reference, and in a narrower arithmetic it is a kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy import cos, sin
from scipy.special import erf

type Array = Any
type Draw = Callable[[np.random.Generator, int, int], np.ndarray]  # (rng, rows, columns)


@dataclass(frozen=True)
class UserOp:
    function: Callable[..., Any]
    draws: dict[str, Draw]
    bugs: tuple[str, ...]
    wide: tuple[str, ...] = ()  # the inputs that stay float32 when dtypes are mixed
    constants: dict[str, Any] = field(default_factory=dict)
    longest: int = 1500  # of its rows


OPS: dict[str, UserOp] = {}


def op(bugs: str, wide: str = "", longest: int = 1500, **given: Any) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        draws = {name: x for name, x in given.items() if callable(x)}
        constants = {name: x for name, x in given.items() if name not in draws}
        names = tuple(bugs.split(", ")), tuple(wide.split())
        OPS[function.__name__] = UserOp(function, draws, *names, constants, longest)
        return function

    return register


def normal(axes: str = "rc", std: float = 1.0, mean: float = 0.0) -> Draw:
    """`axes` are r for the rows and c for the columns."""
    return lambda rng, r, c: rng.normal(mean, std, [{"r": r, "c": c}[axis] for axis in axes])


def uniform(low: float, high: float) -> Draw:
    return lambda rng, r, c: rng.uniform(low, high, (r, c))


def labels(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return rng.integers(0, columns, rows)


def pixels(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return rng.integers(0, 256, (rows, columns)).astype(float)


X, WEIGHT, LOGITS = normal(), normal("c", 0.2, 1), normal(std=3)


def mean(x: Array) -> Array:
    wide = x.astype(np.promote_types(x.dtype, np.float32))  # a float16 sum would overflow
    return (wide.sum(-1, keepdims=True) / x.shape[-1]).astype(x.dtype)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def log_sum_exp(x: Array, stop: int | None = None) -> Array:
    top = x.max(-1, keepdims=True)
    return top + np.log(np.exp(x - top)[:, :stop].sum(-1, keepdims=True))


def log_softmax(x: Array) -> Array:
    wide = x.astype(np.promote_types(x.dtype, np.float32))  # one step, as in PyTorch
    return (wide - log_sum_exp(wide)).astype(x.dtype)


def at(x: Array, indices: np.ndarray) -> Array:
    return np.take_along_axis(x, indices.reshape(len(x), -1), -1)


@op("1 + w, eps outside, centred", "w", x=normal(std=0.01), w=WEIGHT, eps=1e-5)
def rms_norm(x: Array, w: Array, eps: float, bug: str = "") -> Array:
    square = mean(x * x) if bug != "centred" else mean(abs(x)) ** 2
    scale = np.sqrt(square) + eps if bug == "eps outside" else np.sqrt(square + eps)
    return x / scale * (1 + w if bug == "1 + w" else w)


@op("no mean, bias first, N - 1", "w b", x=normal(mean=2), w=WEIGHT, b=normal("c"))
def layer_norm(x: Array, w: Array, b: Array, bug: str = "") -> Array:
    x = x if bug == "no mean" else x - mean(x)
    x = x / np.sqrt(mean(x * x) / (1 - (bug == "N - 1") / x.shape[1]) + 1e-5)
    return (x + b) * w if bug == "bias first" else x * w + b


@op("no mean", "w b", x=pixels, w=WEIGHT, b=normal("c"))
def layer_norm_of_pixels(x: Array, w: Array, b: Array, bug: str = "") -> Array:
    return layer_norm(x, w, b, bug)


@op("256, other mean", x=pixels)
def normalise_image(x: Array, bug: str = "") -> Array:
    return (x / (256 if bug == "256" else 255) - (0.456 if bug == "other mean" else 0.485)) / 0.229


@op("norm before the sum, old residual", "residual w", x=X, residual=normal(std=3), w=WEIGHT)
def add_rms_norm(x: Array, residual: Array, w: Array, bug: str = "") -> Array:
    total = x + residual
    normed = rms_norm(x if bug == "norm before the sum" else total, w, 1e-6)
    return normed, residual if bug == "old residual" else total


@op("no projection, last row lost", "w", x=X, w=WEIGHT, dy=X)
def rms_norm_backward(x: Array, w: Array, dy: Array, bug: str = "") -> Array:
    scale = 1 / np.sqrt(mean(x * x) + 1e-6)
    y, g = x * scale, dy * w
    dx = scale * (g if bug == "no projection" else g - y * mean(g * y))
    return dx, (dy * y)[: -1 if bug == "last row lost" else None].sum(0)


@op("tail lost, base 2", x=LOGITS, longest=5000)
def softmax(x: Array, bug: str = "") -> Array:
    weights = (np.exp2 if bug == "base 2" else np.exp)(x - x.max(-1, keepdims=True))
    stop = x.shape[1] * 7 // 8 if bug == "tail lost" else None
    return weights / weights[:, :stop].sum(-1, keepdims=True)


@op("silu, tanh form", x=normal(std=2))
def gelu(x: Array, bug: str = "") -> Array:
    if bug == "tanh form":
        return 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3)))
    return x * sigmoid(x) if bug == "silu" else 0.5 * x * (1 + erf(x * 0.5**0.5))


@op("swapped, only the sigmoid", "up", gate=normal(std=2), up=X)
def swiglu(gate: Array, up: Array, bug: str = "") -> Array:
    gate, up = (up, gate) if bug == "swapped" else (gate, up)
    return (1 if bug == "only the sigmoid" else gate) * sigmoid(gate) * up


@op("other base, a position late", x=X, start=4000, longest=128)
def rope(x: Array, start: int, bug: str = "") -> Array:
    half, own = x.shape[1] // 2, np.promote_types(x.dtype, np.float32)
    speeds = (5e5 if bug == "other base" else 1e4) ** -(np.arange(half, dtype=own) / half)
    angles = np.arange(start, start + len(x), dtype=own)[:, None] + (bug == "a position late")
    c, s = (f(angles * speeds).astype(x.dtype) for f in (cos, sin))
    a, b = x[:, :half], x[:, half : 2 * half]
    return np.concatenate([a * c - b * s, a * s + b * c], -1)


@op("last term lost, bias twice", "b", x=X, w=normal("cr", 0.05), b=normal("r"))
def linear(x: Array, w: Array, b: Array, bug: str = "") -> Array:
    stop = -1 if bug == "last term lost" else None
    return x[:, :stop] @ w[:stop] + b * (2 if bug == "bias twice" else 1)


@op("tail lost, next label", logits=LOGITS, labels=labels, longest=8000)
def cross_entropy(logits: Array, labels: Array, bug: str = "") -> Array:
    stop = logits.shape[1] * 49 // 50 if bug == "tail lost" else None
    return (log_sum_exp(logits, stop) - at(logits, labels - (bug == "next label")))[:, 0]


@op("labels a row late, last row lost", logits=X, labels=labels)
def mean_loss(logits: Array, labels: Array, bug: str = "") -> Array:
    losses = cross_entropy(logits, np.roll(labels, bug == "labels a row late"))
    return losses[: -1 if bug == "last row lost" else None].sum() / len(losses)


@op("next label, no softmax", logits=X, labels=labels, longest=4000)
def cross_entropy_backward(logits: Array, labels: Array, bug: str = "") -> Array:
    is_label = np.arange(logits.shape[1]) == labels[:, None] - (bug == "next label")
    logs = logits if bug == "no softmax" else log_softmax(logits)
    return np.exp(logs) - is_label.astype(logits.dtype)


@op("reversed", "teacher", student=normal(std=2), teacher=normal(std=2))
def kl_divergence(student: Array, teacher: Array, bug: str = "") -> Array:
    q, p = (log_softmax(x) for x in (student, teacher)[:: -1 if bug == "reversed" else 1])
    return (np.exp(p) * (p - q)).sum(-1)


@op("exclusive, carry lost", x=X)
def cumsum(x: Array, bug: str = "") -> Array:
    sums = np.add.accumulate(x, -1)
    if bug == "carry lost":
        return np.concatenate([sums[:, :16], np.add.accumulate(x[:, 16:], -1)], -1)
    return sums - x if bug == "exclusive" else sums


@op("state lost, decay late", "decay", x=X, decay=uniform(0.5, 0.9), longest=96)
def linear_recurrence(x: Array, decay: Array, bug: str = "") -> Array:
    states = [x[:, :1] + 0 * decay[:, :1]]
    for t in range(1, x.shape[1]):
        state = states[-1] * (0 if bug == "state lost" and t % 16 == 0 else 1)
        now, step = x[:, t : t + 1], decay[:, t : t + 1]
        states.append(step * (state + now) if bug == "decay late" else step * state + now)
    return np.concatenate(states, -1)


@op("truncated, floored, 128", x=X)
def quantise_int8(x: Array, bug: str = "") -> Array:
    scale = abs(x).max(-1, keepdims=True) / (128 if bug == "128" else 127)
    to_whole = {"truncated": np.trunc, "floored": np.floor}.get(bug, np.rint)
    return to_whole(x / scale).clip(-127, 127).astype(np.int8), scale


@op("floored, zero point off", x=X, scale=0.03)
def quantise_uint8(x: Array, scale: float, bug: str = "") -> Array:
    shifted = x / scale + (127 if bug == "zero point off" else 128)
    return (np.floor if bug == "floored" else np.rint)(shifted).clip(0, 255).astype(np.uint8)


@op("e5m2, through e5m2", x=X)
def quantise_fp8(x: Array, bug: str = "") -> Array:
    scale = abs(x).max(-1, keepdims=True) / 440
    q = np.asarray(x / scale).astype(np.float32)
    q = q.astype(ml_dtypes.float8_e5m2) if "e5m2" in bug else q
    return q if bug == "e5m2" else q.astype(ml_dtypes.float8_e4m3fn), scale


@op("truncated", x=X)
def fake_quantise(x: Array, bug: str = "") -> Array:
    scale = abs(x).max(-1, keepdims=True) / 7
    return (np.trunc if bug == "truncated" else np.rint)(x / scale) * scale


@op("zero point lost", "scale", q=lambda *a: pixels(*a).astype(np.uint8), scale=normal("c", 0.01))
def dequantise(q: Array, scale: Array, bug: str = "") -> Array:
    return (q.astype(scale.dtype) - (0 if bug == "zero point lost" else 128)) * scale


def ranking(x: Array) -> np.ndarray:
    """Descending. A reference gives ties to the lower index, and a kernel to the higher."""
    x = np.asarray(x)
    if x.dtype == np.float64:
        return np.argsort(-x, kind="stable")
    return np.argsort(x.astype(np.float32), kind="stable")[:, ::-1]


@op("none found, middle of the best two, runner-up", x=X, longest=5000)
def argmax(x: Array, bug: str = "") -> Array:
    first, second = ranking(x)[:, :2].T
    wrong = {"none found": first * 0 - 1, "middle of the best two": (first + second) // 2}
    return (wrong | {"runner-up": second}).get(bug, first)


@op("ascending, by magnitude", x=X)
def argsort(x: Array, bug: str = "") -> Array:
    return ranking(-x if bug == "ascending" else abs(x) if bug == "by magnitude" else x)


@op("worst last, by index, first twice", x=X, k=8)
def top_k(x: Array, k: int, bug: str = "") -> Array:
    places = [*range(k - 1), {"worst last": -1, "first twice": 0}.get(bug, k - 1)]
    indices = np.sort(ranking(x)[:, places]) if bug == "by index" else ranking(x)[:, places]
    return at(x, indices), indices


@op("bias ignored, worst last", "bias", x=X, bias=normal("c", 0.1), k=4, longest=256)
def choose_experts(x: Array, bias: Array, k: int, bug: str = "") -> Array:
    scores = sigmoid(x) + (0 if bug == "bias ignored" else bias)
    return ranking(scores)[:, [*range(k - 1), -1 if bug == "worst last" else k - 1]]


@op("one more, unsorted", x=normal(std=2))
def top_p_count(x: Array, bug: str = "") -> Array:
    weights = softmax(x if bug == "unsorted" else at(x, ranking(x)))
    return np.asarray(np.add.accumulate(weights, -1) < 0.9).sum(-1) + (bug == "one more")


@op("by dot product", "codes", x=X, codes=lambda rng, r, c: rng.normal(size=(40, c)), longest=64)
def nearest_code(x: Array, codes: Array, bug: str = "") -> Array:
    gaps = x[:, None] - codes
    return ranking(x @ codes.T if bug == "by dot product" else -(gaps * gaps).sum(-1))[:, 0]


PARAMETER, GRADIENT = normal(std=0.05, mean=1), normal(std=0.3)


@op("adds, half the step", "p", p=PARAMETER, g=GRADIENT, lr=1e-3)
def sgd(p: Array, g: Array, lr: float, bug: str = "") -> Array:
    return p - {"adds": -1, "half the step": 0.5}.get(bug, 1) * lr * g


@op(
    "no decay, no bias correction, old moment",
    "p m v",
    p=normal(std=0.02),
    g=GRADIENT,
    m=GRADIENT,
    v=uniform(0.02, 0.2),
    lr=1e-3,
    decay=0.1,
)
def adamw(p: Array, g: Array, m: Array, v: Array, lr: float, decay: float, bug: str = "") -> Array:
    new_m, new_v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
    first, second = (1, 1) if bug == "no bias correction" else (1 - 0.9**5, 1 - 0.95**5)
    step = (m if bug == "old moment" else new_m) / first / (np.sqrt(new_v / second) + 1e-8)
    return p - lr * (step + (0 if bug == "no decay" else decay) * p), new_m, new_v


@op("swapped, no decay", "average", average=X, x=X)
def moving_average(average: Array, x: Array, bug: str = "") -> Array:
    average, x = (x, average) if bug == "swapped" else (average, x)
    return (1 if bug == "no decay" else 0.9) * average + 0.1 * x


@op("by row, norm squared", g=X, most=1.0)
def clip_by_norm(g: Array, most: float, bug: str = "") -> Array:
    square = (0.1 * g * g).sum(-1 if bug == "by row" else None, keepdims=True)
    return g * np.minimum(most / (square if bug == "norm squared" else np.sqrt(square)), 1)
