"""The delta rule's inputs, our call, and the float64 recurrence on a few of the same heads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments.bench.case import Entry, Inputs, Normal, sample
from lab.ops.delta_rule import reference

HEAD_DIM, LOWEST_GATE = 128, -5.0
RESULTS = "out", "dq", "dk", "dv", "dg", "dbeta"


class Shape(NamedTuple):
    kind: str  # "gated" or "KDA"
    lengths: tuple[int, ...]  # ragged if they differ
    heads: tuple[int, int]
    grad: bool = False
    for_error: bool = False  # only `kept_heads` are compared

    @property
    def decodes(self) -> bool:
        return max(self.lengths) <= 4

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def name(self) -> str:
        tokens = f"{min(self.lengths)} to " * self.ragged + str(max(self.lengths))
        sizes = f"{len(self.lengths)} × {tokens}, {self.heads[0]}/{self.heads[1]}"
        return f"{self.kind}, {sizes}" + ", with backward" * self.grad

    @property
    def kept_heads(self) -> dict[int, list[int]]:
        """For tensors with each count of heads: those of the first and the middle key head."""
        keys, group = [0, self.heads[0] // 2], self.heads[1] // self.heads[0]
        values = [key * group + each for key in keys for each in range(group)]
        return {self.heads[0]: keys, self.heads[1]: values}

    def inputs(self) -> Inputs:
        """A ragged batch has a batch axis of 1. KDA's g and beta are logits."""
        rows = (1, sum(self.lengths)) if self.ragged else (len(self.lengths), self.lengths[0])
        keys, values = (Normal((*rows, heads, HEAD_DIM)) for heads in self.heads)
        given: Inputs = {"q": keys, "k": keys, "v": values, "dout": values}
        given["cu_seqlens"], heads = np.cumsum([0, *self.lengths], dtype=np.int32), self.heads[1]
        if self.decodes:
            given["state"] = Normal((len(self.lengths), heads, HEAD_DIM, HEAD_DIM), "float32")
        if self.kind == "KDA":
            given |= {"g": values, "beta": Normal((*rows, heads))}
            given["log_rate"] = Normal((heads,), "float32", 0.1)
            spread = (3, -6) if self.for_error else (1, -3)  # so that some channels remember long
            return given | {"bias": Normal((heads, HEAD_DIM), "float32", *spread)}
        g, beta = np.random.default_rng(0).standard_normal((2, *rows, heads), np.float32)
        rates = np.logspace(-4, 0, heads, dtype=np.float32)
        return given | {"g": -rates * np.logaddexp(0, g), "beta": _sigmoid(beta)}


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def ours(shape: Shape, arrays: dict[str, jax.Array], backend: str = "gpu") -> Entry:
    names = "q", "k", "v", "g", "beta", "log_rate", "bias"
    tensors = [arrays[name] for name in names if name in arrays]
    others = {"initial_state": arrays["state"]} if shape.decodes else {}
    static: dict[str, Any] = {"return_state": shape.decodes, "backend": backend}
    if shape.ragged:
        others["cu_seqlens_q"], static["layout"] = arrays["cu_seqlens"], "TND"

    def forward(tensors: list[jax.Array], others: dict[str, Any]) -> Any:
        q, k, v, g, beta = (x[0] if shape.ragged else x for x in tensors[:5])
        if shape.kind == "KDA":
            log_rate, bias = tensors[5:]
            g = LOWEST_GATE * jax.nn.sigmoid(jnp.exp(log_rate)[:, None] * (g + bias))
            beta = jax.nn.sigmoid(beta.astype(jnp.float32))
        return pallas_fa.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, **others, **static)

    def with_backward(tensors: list[jax.Array], others: dict[str, Any], dout: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda tensors: forward(tensors, others), tensors)
        return [out, *pull_back(dout.reshape(out.shape))[0]]

    def restore(results: list[jax.Array]) -> list[jax.Array]:
        return [
            x[:, :, shape.kept_heads[x.shape[2]]] if shape.for_error else x
            for x in results[: len(RESULTS)]
        ]

    if shape.grad:
        return Entry(with_backward, (tensors, others, arrays["dout"]), restore)
    return Entry(forward, (tensors, others))


def exact(shape: Shape) -> list[np.ndarray]:
    """The `RESULTS` of the kept heads, in float64 and sampled as a contender's are."""
    given: dict[str, Any] = {}
    for name, x in shape.inputs().items():
        if isinstance(x, Normal):
            x = np.resize(x.noise(name).astype(jnp.dtype(x.dtype)), x.shape)
        if name != "cu_seqlens":
            axis = 2 if x.ndim > 2 else 0
            given[name] = x.take(shape.kept_heads[x.shape[axis]], axis).astype(np.float64)
    slopes: dict[str, Any] = {}
    if shape.kind == "KDA":
        rate = np.exp(given.pop("log_rate"))[:, None]
        gate, beta = _sigmoid(rate * (given["g"] + given.pop("bias"))), _sigmoid(given["beta"])
        given |= {"g": LOWEST_GATE * gate, "beta": beta}
        slopes = {"dg": LOWEST_GATE * gate * (1 - gate) * rate, "dbeta": beta * (1 - beta)}
    found = reference.gated_delta_rule(**given, normalize_qk=True)
    return [sample(found[name] * slopes.get(name, 1)) for name in RESULTS]
