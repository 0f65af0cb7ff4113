"""The router, as an op of the lab."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lab.ops.op import Op
from lab.ops.router import reference, sharp
from lab.ops.router.explain import error_maps, explain
from lab.ops.router.verdict import judge as by_its_rule
from lab.ops.values import Normal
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

    verdict, sharpen = staticmethod(by_its_rule), staticmethod(sharp.sharpen)
    explain, error_maps = staticmethod(explain), staticmethod(error_maps)


VALUES: dict[str, Any] = {"dtype": "float16", "logits": Normal(2.0), "bias": Normal(0.1)}
_SMALL = VALUES | {"T": 8, "E": 32}
_GROUPS = _SMALL | {"k": 2, "n_groups": 4, "top_groups": 2}
SAMPLES = {
    "default": {
        **{"T": 128, "E": 256, "k": 6, "route_scale": 1.5, "global_scale": 2.0, **VALUES},
        "n_shared": lambda given, _: int(given["scoring"] != "softmax"),
    },
    "sqrtsoftplus": _SMALL | {"k": 4, "scoring": "sqrtsoftplus", "n_shared": 1, "grad": True},
    "best-of-group": _GROUPS | {"group_score": "max"},
    "groups": _GROUPS | {"grad": True},
}
OP = Router(ROUTER, reference.route, SAMPLES, function="pallas_fa:route")
