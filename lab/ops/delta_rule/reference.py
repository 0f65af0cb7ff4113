"""The delta rule's contract: its recurrence in float64, one token at a time."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

type Named = dict[str, np.ndarray]

NORM_EPSILON = 1e-6
KEPT_STATES = 64  # the backward pass holds the states of so many tokens, and replays the others
_TAKES = {"q", "k", "v", "g", "beta", "scale", "normalize_qk", "dout", "dstate"}
_TAKES |= {"initial_state", "return_state", "state_indices", "layout", "cu_seqlens_q", "seqused_q"}


@dataclasses.dataclass(frozen=True)
class Mistakes:
    """The faults that no argument of the library expresses."""

    order: tuple[str, ...] = ("decay", "recall", "write", "out")  # of a token's steps
    forgets_every: int = 0  # tokens
    gradient_forgets_every: int = 0
    leaks: bool = False  # a sequence starts from the last state of the one before
    alternates_heads: bool = False
    decays_values: bool = False
    transposes_first: bool = False
    transposes_last: bool = False
    reads_padding: bool = False  # into the state alone


class Tokens(NamedTuple):
    """One sequence's, each (S, Nv, channels)."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    g: np.ndarray
    beta: np.ndarray
    dout: np.ndarray | None


class State:
    """A matrix for each head, in exact arithmetic. `allowance.Rounded` is one that rounds."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value

    def operand(self, x: np.ndarray) -> np.ndarray:
        """As a kernel's matmul would get it."""
        return x

    def blurred(self, x: np.ndarray) -> np.ndarray:
        """As a kernel would store it."""
        return x

    def copy(self) -> Self:
        return copy.copy(self)  # no step writes into an array

    def decay(self, g: np.ndarray) -> None:
        self.value = self.value * np.exp(g)

    def write(self, key: np.ndarray, value: np.ndarray, rate: np.ndarray | float = 1) -> None:
        self.value = self.value + (rate * key)[:, :, None] * value[:, None]

    def read(self, key: np.ndarray) -> np.ndarray:
        return (key[:, None] @ self.value)[:, 0]

    def recall(self, key: np.ndarray) -> np.ndarray:
        """A read whose result is written back."""
        return self.read(key)

    def times(self, value: np.ndarray) -> np.ndarray:
        return (self.value @ value[:, :, None])[:, :, 0]


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """Of one sequence."""

    scale: float
    normalize_qk: bool
    mistakes: Mistakes

    def results(self, tokens: Tokens, first: np.ndarray, dlast: np.ndarray) -> Named:
        """dg and dbeta are not yet summed over their channels, nor dq and dk over a group."""
        return self.run(tokens, State(first), State(dlast))

    def run(self, tokens: Tokens, state: State, dstate: State) -> Named:
        (q, q_norm), (k, k_norm) = (self._normalized(x) for x in tokens[:2])
        q, k, beta = map(state.operand, (q, k, tokens.beta))
        tokens = tokens._replace(q=self.scale * q, k=k, beta=beta)
        out, marks = np.empty_like(tokens.v), {}
        for t in range(len(out)):
            if tokens.dout is not None and t % KEPT_STATES == 0:
                marks[t] = state.copy()
            out[t] = self._step(tokens, t, state)
        results = {"out": out, "state": state.value}
        if tokens.dout is None:
            return results
        results |= self._backward(tokens, tokens.dout, marks, dstate)
        results["dq"] *= self.scale
        for name, x, norm in (("dq", q, q_norm), ("dk", k, k_norm)) * self.normalize_qk:
            along = x * (x * results[name]).sum(-1, keepdims=True)
            results[name] = (state.blurred(results[name]) - state.blurred(along)) / norm
        return results

    def _normalized(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        norm = np.sqrt((x * x).sum(-1, keepdims=True) + NORM_EPSILON) if self.normalize_qk else 1.0
        return x / norm, norm

    def _step(self, tokens: Tokens, t: int, state: State) -> np.ndarray:
        mistakes, error = self.mistakes, tokens.v[t]
        if mistakes.forgets_every and t and t % mistakes.forgets_every == 0:
            state.value = np.zeros_like(state.value)
        for step in mistakes.order:
            if step == "decay":
                g = tokens.g[t]
                state.decay(g[:, None] if mistakes.decays_values else g[..., None])
            elif step == "recall":
                error = state.blurred(error) - state.recall(tokens.k[t])
            elif step == "write":
                state.write(tokens.k[t], error, tokens.beta[t])
            else:
                out = state.read(tokens.q[t])
        return out

    def _backward(
        self, tokens: Tokens, dout: np.ndarray, marks: dict[int, State], dstate: State
    ) -> Named:
        q, k, v, g, beta, _ = tokens
        dq, dk, dg, moved = (np.empty_like(q) for _ in range(4))
        dv, dbeta, every = np.empty_like(v), np.empty_like(v), self.mistakes.gradient_forgets_every
        for start, state in reversed(marks.items()):
            steps = []
            for t in range(start, min(start + KEPT_STATES, len(q))):
                state.decay(g[t, ..., None])
                before, error = state.copy(), state.blurred(v[t]) - state.recall(k[t])
                state.write(k[t], error, beta[t])
                dq[t] = state.times(dout[t])
                steps.append((t, before, error))
            for t, before, error in reversed(steps):
                dstate.write(q[t], dout[t])
                dupdate = dstate.read(k[t])
                dv[t], dbeta[t] = beta[t] * dupdate, dupdate * error
                written, recalled = dstate.times(beta[t] * error), before.times(dv[t])
                dk[t] = written - recalled
                moved[t] = (q[t] * dq[t]) ** 2 + k[t] ** 2 * (written**2 + recalled**2)
                dstate.write(k[t], -dstate.recall(k[t]), beta[t])
                dg[t] = np.einsum("nkv,nkv->nk", dstate.value, before.value)
                dstate.decay(g[t, ..., None])
                if every and t and t % every == 0:
                    dstate.value = np.zeros_like(dstate.value)
        # `moved` is for the allowance: the squares of the terms of which kernels make dg.
        found = {"dq": dq, "dk": dk, "dv": dv, "dg": dg, "dbeta": dbeta, "moved": moved}
        return found | {"dinitial_state": dstate.value}


@np.errstate(all="ignore")
def gated_delta_rule(
    *,
    recurrence: Callable[[float, bool, Mistakes], Recurrence] = Recurrence,
    most_tokens: int | None = None,
    **given: Any,
) -> Named:
    """`out` and `state`; given `dout`, and perhaps `dstate`, also dNAME of each float tensor.

    It takes the library's arguments, and the fields of `Mistakes`. After `most_tokens` of the whole
    batch it stops. A result KIND.NAME of the `recurrence` is laid out and summed as NAME is.
    """
    given = {name: x for name, x in given.items() if x is not None}
    fields = (field.name for field in dataclasses.fields(Mistakes))
    mistakes = Mistakes(**{name: given.pop(name) for name in fields if name in given})
    if unknown := sorted(given.keys() - _TAKES):
        raise TypeError(f"the delta rule's reference has no argument {', '.join(unknown)}")
    layout, (dim_k, dim_v) = given.get("layout", "BSND"), (given[x].shape[-1] for x in "qv")
    heads_k, heads_v = (given[name].shape[layout.index("N")] for name in "qv")
    one = recurrence(given.get("scale", dim_k**-0.5), bool(given.get("normalize_qk")), mistakes)
    heads = np.arange(heads_v)
    key_heads = heads % heads_k if mistakes.alternates_heads else heads // (heads_v // heads_k)

    def of_sequence(x: np.ndarray, b: int) -> np.ndarray:
        """A view of (S, N, channels), with the padding."""
        own = x[slice(*given["cu_seqlens_q"][b : b + 2])] if layout == "TND" else x[b]
        return np.atleast_3d(own.swapaxes(0, 1) if layout == "BNSD" else own)

    count = len(given["cu_seqlens_q"]) - 1 if layout == "TND" else len(given["q"])
    first = np.asarray(given.get("initial_state", np.zeros((count, heads_v, dim_k, dim_v))), float)
    dlast = np.asarray(given.get("dstate", np.zeros(first.shape)), float)
    results = {"out": np.zeros(given["v"].shape), "state": first.copy()}
    if "dout" in given:
        results |= {f"d{name}": np.zeros(given[name].shape) for name in Tokens._fields[:5]}
        results |= {"dinitial_state": dlast.copy()} if "initial_state" in given else {}
    last, left = None, given["q"].size if most_tokens is None else most_tokens
    for b, slot in enumerate(given.get("state_indices", range(count))):
        held = len(of_sequence(given["q"], b))
        length = int(given["seqused_q"][b]) if "seqused_q" in given else held
        taken = min(left, held if mistakes.reads_padding else length)
        if slot < 0 or not taken:
            continue
        left -= min(left, length)
        q, k, *rest = (
            of_sequence(given[name], b)[:taken].astype(np.float64) if name in given else None
            for name in Tokens._fields
        )
        tokens: Any = q[:, key_heads], k[:, key_heads], *rest  # type: ignore[index]
        start = first[slot].mT if mistakes.transposes_first else first[slot]
        start = last if mistakes.leaks and last is not None else start
        found = one.results(Tokens(*tokens), start, dlast[slot])
        last = found["state"]
        for key, x in found.items():
            if (name := key.rpartition(".")[2]) not in results:
                continue
            total = results.setdefault(key, np.zeros(results[name].shape))
            if "state" in name:
                total[slot] = x.mT if mistakes.transposes_last and name == "state" else x
                continue
            own, x = of_sequence(total, b)[: min(taken, length)], x[:length]
            if name in ("dq", "dk"):
                np.add.at(own.swapaxes(0, 1), key_heads, x.swapaxes(0, 1))
            else:
                own[:] = x if own.shape == x.shape else x.sum(-1, keepdims=True)
    return results
