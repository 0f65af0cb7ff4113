"""Calls through torch_npu and cann_ops_transformer."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np
import torch

from npu_runner.ascend import c_ops, flash, fusion, infer
from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Keywords, Launch
from npu_runner.ascend.repack import Repacking, require
from npu_runner.core import custom
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom import ATEN_OP
from npu_runner.pytorch import aten, plain
from npu_runner.pytorch.convert import to_numpy, to_torch
from npu_runner.pytorch.router import RouterCase
from npu_runner.store import Case
from npu_runner.worker import Unsupported, one_line

Results = Sequence[torch.Tensor]
Op = Callable[..., Results]
GRADIENTS = ("dq", "dk", "dv", "dsinks")
MAX_EXPERTS, GROUP_ALIGNMENT = 2048, 32


def _upload(keywords: Keywords) -> Keywords:
    return {
        name: to_torch(value).npu() if isinstance(value, np.ndarray) else value
        for name, value in keywords.items()
    }


def _download(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}


def _op(device: TorchDevice, name: str) -> Op:
    require(hasattr(device.torch_npu, name), f"torch_npu {device.versions['torch_npu']} lacks it")
    return getattr(device.torch_npu, name)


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


def launch_flash(device: TorchDevice, work: Repacking) -> Launch:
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
    dout = _upload({"dout": call["dout"]})["dout"]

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
    details = {"abi": c_ops.abi_with(takes)}
    return Launch(f"{called} (cann_ops_transformer)", run, _download, parts, details)


def launch_infer(device: TorchDevice, work: Repacking) -> Launch:
    op = _op(device, "npu_fused_infer_attention_score_v2")
    keywords = _upload(infer.arguments(work))
    if "key_rope" in keywords:  # one latent cache is both
        keywords["value"] = keywords["key"]
    qkv = [keywords.pop(name) for name in ("query", "key", "value")]

    def fetch(results: Results) -> Arrays:
        outputs = {"out": to_numpy(results[0])}
        if work.call["return_lse"]:
            lse = to_numpy(results[1])[..., 0]
            outputs["lse"] = lse.T if work.call.layout == "TND" else lse
        return outputs

    aclnn = f"aclnnFusedInferAttentionScoreV{5 if device.family == '950' else 4}"
    called = f"npu_fused_infer_attention_score_v2 ({aclnn})"
    return Launch(called, lambda: op(*qkv, **keywords), fetch)


def launch_fusion(device: TorchDevice, work: Repacking) -> Launch:
    keywords = _upload(fusion.arguments(work, device.family == "950"))
    name = "npu_fusion_attention" + "_v2" * ("pse_type" in keywords)
    op = _op(device, name)
    call = work.call
    if hasattr(op, "default") and (lacking := sorted(set(keywords) - _parameters(op))):
        raise Unsupported(f"in torch_npu {device.versions['torch_npu']} it lacks {lacking[0]}")
    leading = [keywords.pop(n) for n in ("query", "key", "value", "head_num", "input_layout")]
    dout = _upload({"dout": call["dout"]})["dout"]
    variables = [*leading[:3], *([keywords["sink"]] if "sink" in keywords else [])]
    for tensor in variables:
        tensor.requires_grad_(dout is not None)

    def run() -> tuple[Results, Results]:
        results = op(*leading, **keywords)
        return results, () if dout is None else torch.autograd.grad(results[0], variables, dout)

    def fetch(called: tuple[Results, Results]) -> Arrays:
        (out, row_max, row_sum, *_), gradients = called
        outputs = _download({"out": out, **dict(zip(GRADIENTS, gradients))})
        if call["return_lse"]:
            with np.errstate(all="ignore"):
                lse = to_numpy(row_max)[..., 0] + np.log(to_numpy(row_sum)[..., 0])
            outputs["lse"] = lse.T if call.layout == "TND" else lse
        return outputs

    aclnn = fusion.aclnn_name(call, device.family == "950")
    backward = "" if dout is None else " and its backward"
    return Launch(f"{name} ({aclnn}){backward}", run, fetch)


def launch_plain(case: Case, inputs: Arrays) -> Launch:
    if ATEN_OP in case.params:
        call, op_called = aten.prepare(case.params, dict(_upload(custom.inputs_only(inputs))))
    else:
        call, op_called = plain.prepare(case.op, {**case.params, **_upload(inputs)})
    return Launch(op_called, call, _download)


def launch_router(device: TorchDevice, case: Case, inputs: Arrays) -> Launch:
    """The op chooses the experts. Its weights leave out shared experts, so torch makes ours."""
    op = _op(device, "npu_moe_gating_top_k")
    router = RouterCase(case, inputs, torch.zeros(1).npu().device)
    keywords = {"norm_type": int(router.scoring == "sigmoid")}
    groups = router.n_groups if router.top_groups < router.n_groups else 1
    if groups > 1:
        keywords.update(group_count=groups, k_group=router.top_groups, group_select_mode=1)
    size = router.n_routed // groups
    require(len(router.logits), "it takes no empty batch")
    require(size > 2, f"it needs more than 2 experts in a group, not {size}")
    aligned = -(-size // GROUP_ALIGNMENT) * GROUP_ALIGNMENT * groups
    require(
        aligned <= MAX_EXPERTS, f"its groups, each rounded up to 32, hold {MAX_EXPERTS} experts"
    )
    bias = None if router.bias is None else router.bias.float()

    def routed() -> torch.Tensor:  # the bias must have x's dtype, and ours is float32
        return router.logits[:, : router.n_routed].float().contiguous()

    def choose(x: torch.Tensor) -> torch.Tensor:
        return op(x, router.k, bias=bias, **keywords)[1]

    ready = routed()
    return Launch(
        "npu_moe_gating_top_k (aclnnMoeGatingTopK), finished in torch",
        lambda: router.finish(choose(routed())),
        _download,
        {"npu_moe_gating_top_k": lambda: choose(ready)},
    )
