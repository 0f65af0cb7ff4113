"""The gated delta rule, as an op of the lab."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lab.faults import explain
from lab.ops.delta_rule import faults, reference
from lab.ops.delta_rule.allowance import with_allowances
from lab.ops.delta_rule.shrinkers import SHRINKERS
from lab.ops.op import Op, Shapes
from lab.ops.shrinkers import Shrinker
from lab.ops.values import Normal, Uniform
from lab.verdicts.findings import Cause, Explanation, Tensors
from lab.verdicts.judges import Call
from npu_runner.core.signature import Arguments
from npu_runner.ops.delta_rule import DELTA_RULE, spans, tokens_first

FIRST_TOKENS = 80  # a fault is tried on so many, and on all only if that settles nothing
_FORWARD = {"dout": None, "dstate": None}
_UNWRITTEN = Cause("padding-unwritten", "padding's results are not 0", "write zeros there")


def _ranks(arguments: Arguments) -> np.ndarray:
    """For each row of `out`, how many tokens the reference computes before it. Padding's is inf."""
    ranks, done = np.full(arguments["beta"].shape, np.inf), 0
    for span in spans(arguments):
        own = done + np.arange(span.length)[:, None]
        tokens_first(ranks, arguments.get("layout", "BSND"))[span.tokens] = own
        done += span.length
    return ranks


@dataclasses.dataclass(frozen=True)
class DeltaRule(Op):
    aliases: ClassVar[Mapping[str, str]] = {
        **{"query": "q", "key": "k", "value": "v", "o": "out", "do": "dout"},
        **{"cu_seqlens": "cu_seqlens_q", "final_state": "state", "h0": "initial_state"},
    }
    switches: ClassVar[Mapping[str, str]] = {"kda": "A decay for each key channel."}
    untraced = ("cu_seqlens_q", "seqused_q", "state_indices")
    most_for_pairs = 2**19
    takes_tolerances = True

    def shapes(self, stored: Arguments) -> Shapes:
        if "dstate" in stored and "state" not in self.asked_for(stored):
            raise ValueError("dstate was given without return_state; give that too")
        shapes, g = super().shapes(stored), stored["g"]
        is_given = all(isinstance(stored[name], np.ndarray) for name in self.inputs)
        if is_given and (g > 0)[np.isfinite(_ranks(stored))].any():
            raise ValueError("g is above 0; it must be the log of the decay, after any gate")
        return shapes

    def from_files(self, tensors: Tensors) -> Tensors:
        """flash-linear-attention packs its sequences into a batch of one."""
        q = np.shape(tensors.get("q", ()))
        if "cu_seqlens_q" not in tensors or len(q) != 4 or q[0] != 1:
            return tensors
        by_token = [d + name for name in (*self.inputs, "out") for d in ("", "d")]
        return {name: x[0] if name in by_token else x for name, x in tensors.items()}

    def asked_for(self, arguments: Arguments) -> list[str]:
        is_pooled = arguments.get("state_indices") is not None
        return super().asked_for({**arguments, "return_state": True} if is_pooled else arguments)

    def _results(self, arguments: Arguments) -> dict[str, np.ndarray]:
        return with_allowances(**arguments)

    def _shows(self, call: Call, faulty: Arguments) -> bool:
        faulty, first = {**faulty, **_FORWARD}, _ranks(call.arguments) < FIRST_TOKENS
        out = self.reference(**faulty, most_tokens=FIRST_TOKENS)["out"]
        out = np.where(first[..., None], out, call.expected["out"])
        if self._is_sure_to_fail({"out": out}, call):
            return True
        results, asked = self.reference(**faulty), self.asked_for(call.arguments)
        return self._is_sure_to_fail({name: results[name] for name in results.keys() & asked}, call)

    def _search(self, outputs: Tensors, ratios: Tensors, call: Call, found: Explanation) -> None:
        """Drops a fault as soon as its first tokens are far from the backend's."""
        if "out" not in ratios:
            return
        given, expected = call.arguments, call.expected
        earliest = _ranks(given)[(ratios["out"] > 1).any(-1)].min(initial=np.inf)
        count = int(earliest) + 4 if earliest < np.inf else FIRST_TOKENS
        skipped = _FORWARD if outputs.keys() <= self.signature.results.keys() else {}

        def errors(faulty: Arguments) -> dict[str, float]:
            if faulty is given:
                return self._errors(outputs, call, expected)
            first = self.reference(**{**faulty, **_FORWARD}, most_tokens=count)["out"]
            room = 4 * expected["allowance.out"] + np.abs(first).max(-1, keepdims=True) / 10
            if (np.abs(outputs["out"] - first) > room)[_ranks(faulty) < count].any():
                raise ValueError("it does not fit")
            return self._errors(outputs, call, with_allowances(**{**faulty, **skipped}))

        explain(self._listed(given), given, errors, found, self._tries_pairs(call))
        wrong = {name: each > 1 for name, each in ratios.items() if (each > 1).any()}
        is_real = ("state" in n or expected[f"allowance.{n}"][at].any() for n, at in wrong.items())
        if not found.causes and not any(is_real):
            found.causes = [_UNWRITTEN]

    def shrinkers(self) -> Sequence[Shrinker]:
        return SHRINKERS

    def work(self, arguments: Arguments, grad: bool) -> tuple[float | None, float]:
        """A pool's idle slots do not count. No FLOPs are given, as they depend on the chunk."""
        sizes, sequences = self.signature.sizes(arguments), spans(arguments)
        passes = ("initial_state" in arguments) + ("state" in self.asked_for(arguments))
        states = 4 * passes * len(sequences) * math.prod(sizes[x] for x in ("Nv", "Dk", "Dv"))
        used = sum(span.length for span in sequences) * sizes["Nv"] / (arguments["beta"].size or 1)
        tokens = used * sum(arguments[name].nbytes for name in (*self.inputs, "v"))
        return None, (tokens + states) * (2 if grad else 1)


def _g(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    """Heads or channels that forget within a few tokens, beside some that keep for hundreds."""
    shape = DELTA_RULE.shape("g", dict(given))
    spread = np.geomspace(0.003, 1.0, given["Nv"] * (given["Dk"] if given["kda"] else 1))
    rates = rng.permutation(spread).reshape(given["Nv"], -1)
    g = -rng.uniform(0.2, 1.8, shape).astype(np.float32)
    by_token = tokens_first(g, given["layout"].upper())
    by_token *= rates if given["kda"] else rates[:, 0]
    return g


def _cu_seqlens(given: Arguments, rng: np.random.Generator) -> np.ndarray | None:
    """S tokens a sequence on average."""
    lengths = rng.multinomial(given["T"], rng.dirichlet([8] * given["B"]))
    return np.cumsum([0, *lengths]) if given["layout"].upper() == "TND" else None


def _seqused(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    edges = given["cu_seqlens_q"]
    held = np.full(given["B"], given["S"]) if edges is None else np.diff(edges)
    return held - rng.integers(held // 3 + 1)


def _state_indices(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    """Every third sequence is padding."""
    slots = rng.permutation(given["P"])[: given["B"]]
    return np.where(np.arange(given["B"]) % 3 == 2, -1, slots)


def _keys(given: Arguments, _: object) -> Normal:
    return Normal(1.0 if given["normalize_qk"] else given["Dk"] ** -0.5)


_DEFAULT = {"B": 2, "S": 150, "Nk": 2, "Nv": 4, "Dk": 64, "Dv": 64, "kda": False} | {
    "T": lambda given, _: given["B"] * given["S"],
    "P": lambda given, _: given["B"] + 2,
    **{"normalize_qk": True, "return_state": True, "initial_state": Normal(0.3)},
    **{"k": _keys, "g": _g, "beta": Uniform(0, 1), "cu_seqlens_q": _cu_seqlens},
}
_NARROW = _DEFAULT | {"Dk": 16, "Dv": 32}
SAMPLES: dict[str, Arguments] = {
    "default": _DEFAULT,
    "ragged-kda": _NARROW | {"S": 70, "layout": "TND", "kda": True, "initial_state": None},
    "decode": _NARROW | {"B": 4, "S": 1, "state_indices": _state_indices},
    "gradients": _NARROW | {"S": 6, "Nk": 1, "Nv": 2, "seqused_q": _seqused, "grad": True},
}
OP = DeltaRule(DELTA_RULE, reference.gated_delta_rule, SAMPLES, faults=faults.listed)
