"""The gated delta rule, as an op of the lab."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lab.faults import blind_to
from lab.ops.delta_rule import faults, reference
from lab.ops.delta_rule.allowance import with_allowances
from lab.ops.delta_rule.shrinkers import SHRINKERS
from lab.ops.op import Op, Shapes
from lab.ops.planting import BLIND, Planting
from lab.ops.shrinkers import Shrinker
from lab.ops.values import Normal, Uniform
from lab.verdicts.findings import Cause, Explanation, Order, Tensors
from lab.verdicts.judges import Call
from lab.verdicts.verdict import SURE_TO_SHOW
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
class _Planting(Planting):
    """Drops a fault as soon as its first tokens are far from the backend's."""

    out: np.ndarray
    first_tokens: int
    skipped: Arguments

    most_for_pairs = 2**19

    def _results(self, arguments: Arguments) -> Tensors:
        if arguments is self.call.arguments:
            return self.call.expected
        first = self.reference(**{**arguments, **_FORWARD}, most_tokens=self.first_tokens)["out"]
        rows = _ranks(arguments) < self.first_tokens
        room = 4 * self.call.expected["allowance.out"] + np.abs(first).max(-1, keepdims=True) / 10
        if (np.abs(self.out - first) > room)[rows].any():
            raise ValueError("it does not fit")
        return with_allowances(**{**arguments, **self.skipped})


@dataclasses.dataclass(frozen=True)
class DeltaRule(Op):
    aliases: ClassVar[Mapping[str, str]] = {
        **{"query": "q", "key": "k", "value": "v", "o": "out", "do": "dout"},
        **{"cu_seqlens": "cu_seqlens_q", "final_state": "state", "h0": "initial_state"},
    }
    switches: ClassVar[Mapping[str, str]] = {"kda": "A decay for each key channel."}
    untraced = ("cu_seqlens_q", "seqused_q", "state_indices")
    takes_tolerances = True

    def shapes(self, stored: Arguments) -> Shapes:
        if "dstate" in stored and "state" not in self.asked_for(stored):
            raise ValueError("dstate was given without return_state; give that too")
        return super().shapes(stored)

    def asked_for(self, arguments: Arguments) -> list[str]:
        is_pooled = arguments.get("state_indices") is not None
        return super().asked_for({**arguments, "return_state": True} if is_pooled else arguments)

    def expect(self, arguments: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
        expected = with_allowances(**arguments)
        call, first = Call(self.signature, arguments, expected), _ranks(arguments) < FIRST_TOKENS
        names = [name for name in self.asked_for(arguments) if name in self.signature.results]

        def differ(results: Tensors) -> bool:
            ratios = self.judge.error_ratios({x: results[x] for x in names if x in results}, call)
            return any((each > SURE_TO_SHOW).any() for each in ratios.values())

        def shows(faulty: Arguments) -> bool:
            out = self.reference(**faulty, most_tokens=FIRST_TOKENS)["out"]
            out = np.where(first[..., None], out, expected["out"])
            return differ({"out": out}) or differ(self.reference(**faulty))

        blind = blind_to(faults.listed(arguments), dict, {**arguments, **_FORWARD}, shows)
        return expected | {BLIND + name: np.ones(1, bool) for name in blind}

    def explain(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Explanation:
        call = Call(self.signature, arguments, expected, order)
        found, ratios = self.judge.explain(outputs, call), self.judge.error_ratios(outputs, call)
        wrong = {name: each > 1 for name, each in ratios.items() if (each > 1).any()}
        if not wrong or "out" not in ratios:
            return found
        earliest = _ranks(arguments)[(ratios["out"] > 1).any(-1)].min(initial=np.inf)
        first_tokens = int(earliest) + 4 if earliest < np.inf else FIRST_TOKENS
        skipped = _FORWARD if wrong.keys() & self.signature.results else {}
        planted = list(faults.listed(arguments)), self.reference, self.judge, call
        _Planting(*planted, outputs["out"], first_tokens, skipped).explain(outputs, found)
        if not found.causes and not any(
            "state" in name or expected[f"allowance.{name}"][places].any()
            for name, places in wrong.items()
        ):
            found.causes, found.unexplained = [_UNWRITTEN], []
        return found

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
