"""Attention through torch_npu and cann_ops_transformer."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import numpy as np
import torch

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Keywords, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention import RUNNER_ATTENTION, aclnn
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann import flash, fusion, infer, sparse
from npu_runner.ops.attention.cann.repack import Repacking, checked
from npu_runner.pytorch.convert import Tensors, download, to_numpy, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, Unsupported, check_takes, one_line, require

Results = Sequence[torch.Tensor]
Op = Callable[..., Results]
GRADIENTS = ("dq", "dk", "dv", "dsinks")
OPS = {
    "flash": "aclnnFlashAttn",
    "infer": "npu_fused_infer_attention_score_v2",
    "fusion": "npu_fusion_attention",
    "sparse": "npu_sparse_flash_attention",
}


def attempts(
    case: Case, inputs: Arrays, card: TorchDevice, settings: Settings
) -> Iterator[Attempt]:
    """The chip's ops, best first, or the one that the option `op` names."""
    chosen = settings.choice("op", ("auto", *OPS))
    check_takes(case, {case.op: RUNNER_ATTENTION}, "the ascend backend")
    call = checked(case.params | inputs)

    def attempt(name: str, launch: Callable[[TorchDevice, Repacking], Launch]) -> Attempt:
        work = Repacking(call)
        return name, lambda: work.around(launch(card, work))

    if chosen == "sparse" or (chosen == "auto" and "indices" in call):
        yield attempt(OPS["sparse"], _launch_sparse)
        return
    if chosen == "flash" or (chosen, card.family) == ("auto", "950"):
        yield attempt(OPS["flash"], _launch_flash)
    if chosen in ("auto", "infer"):
        yield attempt(OPS["infer"], _launch_infer)
        if infer.is_int8_nz(call):  # CANN reads one in place only for some head counts and masks
            converted = functools.partial(_launch_infer, in_place=False)
            yield attempt(f"{OPS['infer']} on a converted cache", converted)
    if chosen in ("auto", "fusion"):
        yield attempt(OPS["fusion"], _launch_fusion)


def _upload(keywords: Keywords) -> Keywords:
    return {
        name: to_torch(value).npu() if isinstance(value, np.ndarray) else value
        for name, value in keywords.items()
    }


def _parameters(op: Op) -> set[str]:
    """The names that this build's op takes, whether it is a torch op or a plain function."""
    if hasattr(op, "default"):
        return {argument.name for argument in op.default._schema.arguments}
    return set(inspect.signature(op).parameters)


def _flash_ops() -> ModuleType:
    """Only once the device is chosen: the package asks for its core counts on import."""
    try:
        package = importlib.import_module("cann_ops_transformer")
        if hasattr(package, "flash_attn"):
            return package
        return importlib.import_module("cann_ops_transformer.ops")
    except Exception as error:
        raise Unsupported(
            f"cann_ops_transformer does not load ({one_line(error)}); install it, or call the C "
            "library with --option abi=A, A2, B or C"
        ) from error


def _launch_flash(device: TorchDevice, work: Repacking) -> Launch:
    require(device.family == "950", f"it exists on the Ascend 950, not on the {device.family}")
    ops = _flash_ops()
    require(hasattr(ops, "flash_attn_metadata"), "this build of cann_ops_transformer lacks it")
    takes = _parameters(ops.flash_attn_metadata)
    has_grad = "dout" in work.call
    can_grad = "is_grad_enabled" in takes and hasattr(ops, "flash_attn_grad")
    require(can_grad or not has_grad, "this build of cann_ops_transformer has no gradient for it")
    planning, keywords = map(_upload, flash.arguments(work, "head_dim_v" in takes))
    call = work.call
    keywords["metadata"] = ops.flash_attn_metadata(**planning)
    qkv = [keywords.pop(name) for name in "qkv"]
    forward_only = {name: keywords.pop(name) for name in ("block_table", "return_softmax_lse")}
    dout = to_torch(call["dout"]).npu() if has_grad else None

    def run() -> dict[str, torch.Tensor]:
        out, lse = ops.flash_attn(*qkv, **forward_only, **keywords)
        results = {"out": out, "metadata": keywords["metadata"]}
        if call["return_lse"]:
            results["lse"] = lse
        if has_grad:
            names = GRADIENTS[: 3 if "sinks" not in call else 4]
            gradients = ops.flash_attn_grad(*qkv, dout, out, lse, **keywords)
            require(len(gradients) >= len(names), "this build's flash_attn_grad returns no dsink")
            results.update(zip(names, gradients))
        return results

    called = "aclnnFlashAttnMetadata, aclnnFlashAttn" + ", aclnnFlashAttnGrad" * has_grad
    parts = {"metadata": lambda: ops.flash_attn_metadata(**planning)}
    details = {"abi": aclnn.abi_with(takes)}
    return Launch(f"{called} (cann_ops_transformer)", run, download, parts, details=details)


def _launch_infer(device: TorchDevice, work: Repacking, in_place: bool = True) -> Launch:
    op = device.op(OPS["infer"])
    keywords = _upload(infer.arguments(work, in_place))
    if "key_rope" in keywords:  # one latent cache is both
        keywords["value"] = keywords["key"]
    qkv = [keywords.pop(name) for name in ("query", "key", "value")]

    def fetch(results: Results) -> Arrays:
        outputs = {"out": to_numpy(results[0])}
        if work.call["return_lse"]:
            lse = to_numpy(results[1])[..., 0]
            outputs["lse"] = lse.T if work.call.layout == "TND" else lse
        return outputs

    version = f"aclnnFusedInferAttentionScoreV{5 if device.family == '950' else 4}"
    return Launch(f"{OPS['infer']} ({version})", lambda: op(*qkv, **keywords), fetch)


def _op_taking(device: TorchDevice, name: str, keywords: Keywords) -> Op:
    op = device.op(name)
    if hasattr(op, "default") and (lacking := sorted(set(keywords) - _parameters(op))):
        raise Unsupported(f"in torch_npu {device.versions['torch_npu']} it lacks {lacking[0]}")
    return op


def _differentiated(
    called: str,
    call: AttentionCall,
    forward: Callable[[], Results],
    variables: Tensors,
    lse_of: Callable[[np.ndarray, np.ndarray, bool], np.ndarray],
) -> Launch:
    """`forward` gives out, and each row's max and sum. `variables` go by their gradients' names."""
    dout = to_torch(call["dout"]).npu() if "dout" in call else None
    leaves = [x.requires_grad_(dout is not None) for x in variables.values()]

    def run() -> tuple[Results, Results]:
        results = forward()
        return results, () if dout is None else torch.autograd.grad(results[0], leaves, dout)

    def fetch(returned: tuple[Results, Results]) -> Arrays:
        (out, row_max, row_sum, *_), gradients = returned
        outputs = download({"out": out, **dict(zip(variables, gradients))})
        if call["return_lse"]:
            outputs["lse"] = lse_of(to_numpy(row_max), to_numpy(row_sum), call.layout == "TND")
        return outputs

    return Launch(called + " and its backward" * (dout is not None), run, fetch)


def _launch_sparse(device: TorchDevice, work: Repacking) -> Launch:
    keywords = _upload(sparse.arguments(work, device.family == "950"))
    op = _op_taking(device, OPS["sparse"], keywords)
    names = {"dq": "query", "dq_rope": "query_rope", "dk": "key", "dk_rope": "key_rope"}
    variables = {ours: keywords[name] for ours, name in names.items()}
    q, kv, *rest = (keywords.pop(n) for n in ("query", "key", "sparse_indices", "scale_value"))
    forward = functools.partial(op, q, kv, kv, *rest, **keywords)
    called = f"{OPS['sparse']} (aclnnSparseFlashAttention)"
    return _differentiated(called, work.call, forward, variables, sparse.lse_of)


def _launch_fusion(device: TorchDevice, work: Repacking) -> Launch:
    keywords = _upload(fusion.arguments(work, device.family == "950"))
    name = "npu_fusion_attention" + "_v2" * ("pse_type" in keywords)
    op = _op_taking(device, name, keywords)
    names = zip(GRADIENTS, ("query", "key", "value", "sink"))
    variables = {ours: keywords[name] for ours, name in names if name in keywords}
    leading = [keywords.pop(n) for n in ("query", "key", "value", "head_num", "input_layout")]
    forward = functools.partial(op, *leading, **keywords)
    called = f"{name} ({fusion.aclnn_name(work.call, device.family == '950')})"
    return _differentiated(called, work.call, forward, variables, fusion.lse_of)
