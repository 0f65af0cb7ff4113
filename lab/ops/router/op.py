"""The router, as an op of the lab."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lab.ops.op import Op
from lab.ops.router import explain, reference, sharp
from lab.ops.router import verdict as rule
from lab.ops.values import Normal
from lab.verdicts.findings import ErrorMap, Explanation, Order, Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.router import ROUTER


@dataclasses.dataclass(frozen=True)
class Router(Op):
    aliases: ClassVar[Mapping[str, str]] = {
        **{"router_logits": "logits", "expert_idx": "indices", "topk_ids": "indices"},
        **dict.fromkeys(("weights", "topk_weights"), "routed_weights"),
    }

    def expect(self, arguments: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
        return self.reference(**arguments)

    def verdict(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Verdict:
        if "indices" not in outputs:
            return Verdict()
        return rule.judge(
            outputs, ordered_ties=order == "exact", ordered=order != "any", **arguments
        )

    def explain(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Explanation:
        return explain.explain(outputs, arguments, expected, order == "exact")

    def sharpen(self, stored: Arguments, rng: np.random.Generator) -> Tensors:
        return sharp.sharpen(stored, rng)

    def error_maps(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, passed: bool
    ) -> list[ErrorMap]:
        return explain.error_maps(outputs, arguments, expected, passed)


VALUES: dict[str, Any] = {"dtype": "float16", "logits": Normal(2.0), "bias": Normal(0.1)}
SAMPLES = {
    "default": {
        **{"T": 128, "E": 256, "k": 6, "route_scale": 1.5, "global_scale": 2.0, **VALUES},
        "n_shared": lambda given, _: int(given["scoring"] != "softmax"),
    },
    "sqrtsoftplus": {
        "T": 8,
        "E": 32,
        "k": 4,
        "scoring": "sqrtsoftplus",
        "n_shared": 1,
        "grad": True,
        **VALUES,
    },
    "best-of-group": {
        "T": 8,
        "E": 32,
        "k": 2,
        "n_groups": 4,
        "top_groups": 2,
        "group_score": "max",
        **VALUES,
    },
    "groups": {"T": 8, "E": 32, "k": 2, "n_groups": 4, "top_groups": 2, "grad": True, **VALUES},
}
OP = Router(ROUTER, reference.route, SAMPLES, function="pallas_fa:route")
