"""The router, as an op of the lab."""

import functools

import numpy as np

from lab.ops.op import Arguments, Op, Shapes, Tensors, refuse_unknown
from lab.ops.router import cuts, explain, reference, sharp
from lab.ops.router import verdict as rule
from lab.verdicts.verdict import Verdict
from npu_runner.ops.router import ROUTER


def _check(params: Arguments, tensors: Arguments) -> Shapes:
    from pallas_fa.router import api  # only now: comparing must not load jax

    refuse_unknown("parameter of the router", params, ("k", *ROUTER.defaults))
    if "k" not in params:
        raise ValueError("the router needs k, the number of experts that a token gets")
    logits, bias, given = tensors["logits"], tensors.get("bias"), {**ROUTER.defaults, **params}
    if logits.dtype.name not in ("float16", "bfloat16", "float32"):
        raise ValueError(f"logits has dtype {logits.dtype}; use float16, bfloat16 or float32")
    if len(logits.shape) != 2:
        raise ValueError(
            f"logits has shape {logits.shape}; it must be (tokens, experts + n_shared)"
        )
    scale, _ = api.split_scales(given.pop("route_scale"), given.pop("global_scale"))
    spec = api.describe(logits.shape[1], scale=scale, **given)
    if bias is not None and (bias.shape, bias.dtype) != ((spec.experts,), np.float32):
        raise ValueError(
            f"bias is {bias.dtype} {bias.shape}; it must be float32 ({spec.experts},), one for "
            f"each routed expert: logits has {logits.shape[1]} columns and n_shared={spec.shared}"
        )
    routed, shared = (logits.shape[0], spec.k), (logits.shape[0], spec.shared)
    shapes = dict.fromkeys(("routed_weights", "indices", "dout"), routed)
    return shapes | dict.fromkeys(("shared_weights", "dshared"), shared)


def _judge(
    outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool, ordered: bool = True
) -> Verdict:
    if "indices" not in outputs:
        return Verdict()
    return rule.judge(outputs, ordered_ties=ordered_ties, ordered=ordered, **given)


def _required_outputs(given: Arguments) -> tuple[list[str], list[str]]:
    required = ["indices", "routed_weights"] + ["shared_weights"] * bool(given.get("n_shared"))
    return required + ["dlogits"] * ("drouted_weights" in given), []


def _work(given: Arguments, grad: bool) -> tuple[None, float]:
    logits = given["logits"]
    chosen = (given["k"] + given.get("n_shared", 0)) * logits.itemsize + 4 * given["k"]
    return None, (logits.nbytes + len(logits) * chosen) * (2 if grad else 1)


OP = Op(
    function="route",
    signature=ROUTER,
    renamed={"dout": "drouted_weights", "dshared": "dshared_weights"},
    check=_check,
    reference=lambda given, _: reference.route(**given),
    judge=_judge,
    judge_unordered=functools.partial(_judge, ordered=False),
    sharpen=sharp.sharpen,
    explain=explain.explain,
    error_maps=explain.error_maps,
    cuts=cuts.CUTS,
    aliases={
        **{"router_logits": "logits", "expert_idx": "indices", "topk_ids": "indices"},
        **dict.fromkeys(("weights", "topk_weights"), "routed_weights"),
    },
    required_outputs=_required_outputs,
    work=_work,
)
