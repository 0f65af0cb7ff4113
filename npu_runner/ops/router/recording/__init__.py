"""How a recording finds a router: as one of Ascend's ops, or written out around a `topk`."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from npu_runner.capture.calls import Call, Recorded, Values
from npu_runner.ops.router import NORM_TYPES
from npu_runner.ops.router.recording import eager
from npu_runner.worker import require


def gating(call: Call) -> Recorded:
    """`npu_moe_gating_top_k`, and vllm-ascend's copies of it."""
    given = call.named()
    for name, value in given.items():
        require(
            name in ("x", "bias", "bias_opt") or not isinstance(value, Tensor), f"it uses {name}"
        )
    gate, bias = given.get("norm_type", 0), given.get("bias", given.get("bias_opt"))
    require(gate in range(len(NORM_TYPES)), f"its gate, norm_type={gate}, is not known")
    renormalize = bool(gate or given.get("renorm"))
    require(not renormalize or given.get("eps", 0) <= 1e-9, "its eps is large enough to matter")
    case = {
        "bias": None if bias is None else bias.float(),
        "scoring": NORM_TYPES[gate],
        "renormalize": renormalize,
        "route_scale": given.get("routed_scaling_factor", 1.0),
    }
    if given.get("k_group", 1) < given.get("group_count", 1):
        case["group_score"] = None if given.get("group_select_mode") else "max"
        case.update(n_groups=given["group_count"], top_groups=given.get("k_group", 1))
    return _routed(case, given["x"], *call.result[:2])


def gating_softmax(call: Call) -> Recorded:
    given = call.named()
    require(not given.get("finished", np.False_).any(), "it leaves out its finished rows")
    case = {"scoring": "softmax", "renormalize": bool(given.get("renorm"))}
    return _routed(case, given["x"], *call.result[:2])


def _routed(options: Values, *tensors: Tensor) -> Recorded:
    logits, weights, indices = (x.reshape(-1, x.shape[-1]) for x in tensors)
    outputs = {"routed_weights": weights, "indices": indices, "shared_weights": weights[:, :0]}
    return Recorded("router", {"logits": logits, "k": indices.shape[1], **options}, outputs)


def _summarised(call: Recorded) -> Recorded:
    return call._replace(summary={"tokens": len(call.arguments["logits"])})


READERS = {
    **{f"{owner}moe_gating_top_k": gating for owner in ("npu_", "")},
    "moe_gating_top_k_hash": gating,
    **{f"npu_moe_gating_top_k_softmax{v}": gating_softmax for v in ("", "_v2")},
}
UNREAD = r"moe_gating|topk_softmax|grouped_topk"
FOLLOWER, TIDY = eager.RouterFollower, _summarised
