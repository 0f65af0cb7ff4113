"""Seeded calls of the delta rule, and their results by the lab's float64 recurrence."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from lab.ops.delta_rule import reference
from pallas_fa import gated_delta_rule

TOKEN_ARRAYS = ("q", "k", "v", "g", "beta")


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...]
    heads: tuple[int, int] = (1, 1)
    dims: tuple[int, int] = (64, 64)
    kda: bool = False
    layout: str = "BSND"
    padding: int = 0  # tokens of NaN after each sequence, besides those up to the longest
    decay: str = "gentle"  # or "none", "faint", "bounded", "steep", "mixed"
    beta: float | None = None  # for all tokens, which then have one key
    spread: float = 0.0  # of the keys around that one
    normalize_qk: bool = True
    state: bool = True
    slots: tuple[int, ...] | None = None
    dtype: str = "bfloat16"
    g_dtype: str = "float32"
    size: float = 1.0  # of q and k
    gradients: bool = True

    @property
    def used(self):
        slots = self.slots or [0] * len(self.lengths)
        return np.where(np.array(slots) < 0, 0, self.lengths)

    def pack(self, x, fill):
        """(B, longest, N, ...) in this case's layout, with `fill` as the padding."""
        x = np.pad(x, [(0, 0), (0, self.padding)] + [(0, 0)] * (x.ndim - 2))
        x[np.arange(x.shape[1]) >= self.used[:, None]] = fill
        if self.layout == "TND":
            return np.concatenate(
                [own[: n + self.padding] for own, n in zip(x, self.lengths, strict=True)]
            )
        return x.swapaxes(1, 2) if self.layout == "BNSD" else x

    def integers(self):
        lengths, given = np.int32(self.lengths), {}
        if self.layout == "TND":
            given["cu_seqlens_q"] = np.cumsum([0, *(lengths + self.padding)], dtype=np.int32)
        if self.padding or (self.layout != "TND" and len(set(self.lengths)) > 1):
            given["seqused_q"] = lengths
        return given | ({"state_indices": np.int32(self.slots)} if self.slots else {})


def draw(case, seed=0):
    """The float inputs, padded to the longest sequence, and the gradients of both results."""
    rng, (heads_k, heads_v), (dim_k, dim_v) = np.random.default_rng(seed), case.heads, case.dims
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    rows = len(case.lengths), max(case.lengths)
    q, k = (case.size * normal((*rows, heads_k, dim_k)) for _ in range(2))
    v, dout = (normal((*rows, heads_v, dim_v)) for _ in range(2))
    beta = rng.random((*rows, heads_v), np.float32) * (rng.random((*rows, heads_v)) > 0.1)
    if case.beta:
        k, beta = k[:, :1] + np.float32(case.spread) * k, np.full_like(beta, case.beta)
    if not case.normalize_qk:
        k = k / np.float32(1.5 * dim_k**0.5)
    rates = rng.uniform(-4, -1, (heads_v, dim_k)[: 1 + case.kda])
    g = -(10 ** (rates + rng.uniform(-1, 0.5, rows + rates.shape)))
    if case.decay in ("none", "faint"):
        g *= 0 if case.decay == "none" else 0.01
    elif case.decay == "bounded":  # some channels stay at GLM-5.3's bound
        g = np.maximum(g * 3000, -5)
    elif case.decay == "steep":
        g = -rng.uniform(3, 9, g.shape)
    elif case.decay == "mixed":  # a few tokens forget all, between many that forget little
        g = np.where(rng.random(g.shape) < 0.04, rng.choice([-30, -1e4, -np.inf], g.shape), g)
    states = max(case.slots) + 2 if case.slots else rows[0]
    state, dstate = (normal((states, heads_v, dim_k, dim_v)) for _ in range(2))
    q, k, v, dout = (x.astype(jnp.dtype(case.dtype)) for x in (q, k, v, dout))
    inputs = {"q": q, "k": k, "v": v, "g": g.astype(jnp.dtype(case.g_dtype)), "beta": beta}
    return inputs | ({"initial_state": state} if case.state else {}), (dout, dstate)


def _named_results(function, inputs, cotangents, gradients):
    if not gradients:
        return dict(zip(("out", "state"), function(inputs), strict=True))
    (out, state), pull_back = jax.vjp(function, inputs)
    return {"out": out, "state": state} | pull_back(cotangents)[0]


@functools.cache
def expected(case):
    """Both results, and under each input's name its gradient."""
    _, (inputs, (dout, dstate), integers) = program(case)
    cotangents = {"dout": dout, "dstate": dstate} if case.gradients else {}
    options = {"normalize_qk": case.normalize_qk, "layout": case.layout}
    results = reference.gated_delta_rule(**inputs, **integers, **cotangents, **options)
    return {name.removeprefix("d"): x for name, x in results.items()}


def program(case, **options):
    """A function that gives what `expected` does, and its arguments."""
    inputs, (dout, dstate) = draw(case)
    inputs |= {name: case.pack(inputs[name], np.nan) for name in TOKEN_ARRAYS}
    options |= {"normalize_qk": case.normalize_qk, "return_state": True, "layout": case.layout}

    def run(inputs, cotangents, integers):
        def call(inputs):
            return gated_delta_rule(**inputs, **integers, **options)

        return _named_results(call, inputs, cotangents, case.gradients)

    return run, (inputs, (case.pack(dout, np.nan), dstate), case.integers())


def rounding_error(case):
    """Of the last state, in a float64 recurrence whose writes to the state are 16-bit numbers.

    A tensor core takes no others. With a repeated key and beta near 2, nothing forgets that error.
    """
    inputs, dtype = draw(case)[0], jnp.dtype(case.dtype)
    k, v, g, beta = (np.float64(inputs[name][0, :, 0]) for name in TOKEN_ARRAYS[1:])
    k /= np.sqrt((k * k).sum(1, keepdims=True) + 1e-6)
    exact = rounded = np.float64(inputs["initial_state"][0, 0])
    for key, value, decay, rate in zip(k, v, np.exp(g).reshape(len(g), -1, 1), beta, strict=True):
        exact, rounded = decay * exact, decay * rounded
        exact += np.outer(key, rate * (value - key @ exact))
        rounded += np.outer(key, np.float64((rate * (value - key @ rounded)).astype(dtype)))
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def errors(results, wanted):
    """Relative, in the 2-norm."""

    def error(x, exact):
        x = np.asarray(x, np.float64)
        assert x.shape == exact.shape
        return np.linalg.norm(x - exact) / max(np.linalg.norm(exact), 1e-30)

    assert results.keys() == wanted.keys()
    return {name: error(x, wanted[name]) for name, x in results.items()}


def check(case, results):
    tolerance = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}[case.dtype]
    assert {n: e for n, e in errors(results, expected(case)).items() if not e < tolerance} == {}
    shape = draw(case)[0]["beta"].shape
    for name in results.keys() - {"state", "initial_state"}:
        padding = case.pack(np.zeros(shape, bool), True)
        if name in ("q", "k"):
            padding = padding.take(range(case.heads[0]), case.layout.index("N"))
        assert not np.asarray(results[name], np.float32)[padding].any(), name
