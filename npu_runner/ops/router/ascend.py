"""Ascend's op chooses the experts. Its weights leave out shared experts, so torch makes ours."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.router import NORM_TYPES, ROUTER
from npu_runner.ops.router.pytorch import router
from npu_runner.pytorch import calls
from npu_runner.pytorch.convert import download
from npu_runner.store import Case
from npu_runner.worker import Settings, require

NAME, OF_VLLM = "npu_moe_gating_top_k", "moe_gating_top_k_hash"
MAX_EXPERTS, GROUP_ALIGNMENT = 2048, 32


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    name = OF_VLLM if case.params.get("scoring") == "sqrtsoftplus" else NAME
    yield name, lambda: _launch(case, inputs, card, name)


def _vllm_op() -> Callable[..., Any]:
    with contextlib.suppress(ImportError):
        importlib.import_module("vllm_ascend.utils").enable_custom_op()
    op: Any = getattr(torch.ops._C_ascend, OF_VLLM, None)
    require(op, "only vllm-ascend's op has this gate, and it is not installed")
    return op


def _launch(case: Case, inputs: Arrays, card: TorchDevice, name: str) -> Launch:
    op = card.op(name) if name == NAME else _vllm_op()
    parts: dict[str, Callable[[], Tensor]] = {}

    given = ROUTER.defaults | case.params
    n_groups, top_groups = given["n_groups"], given["top_groups"]

    def select(logits: Tensor, bias: Tensor | None, k: int, scoring: str, *_: object) -> Tensor:
        keywords = {"norm_type": NORM_TYPES.index(scoring)}
        groups = n_groups if top_groups < n_groups else 1
        if groups > 1:
            mode = int(given["group_score"] == "top2")
            keywords.update(group_count=groups, k_group=top_groups, group_select_mode=mode)
        size = logits.shape[1] // groups
        require(len(logits), "it takes no empty batch")
        require(size > 2, f"it needs more than 2 experts in a group, not {size}")
        fits = (size + -size % GROUP_ALIGNMENT) * groups <= MAX_EXPERTS
        require(fits, f"its groups, each rounded up to 32, hold {MAX_EXPERTS} experts")
        # The bias must have the logits' dtype.
        x, bias = logits.contiguous(), None if bias is None else bias.float()
        parts[name] = lambda: op(x, k, bias=bias, **keywords)[1]
        return parts[name]()

    call = calls.of_function(case, inputs, card.target, functools.partial(router, select=select))
    note = "the op chose the experts from float32 logits; torch computed the weights"
    called = f"{NAME} (aclnnMoeGatingTopK)" if name == NAME else f"_C_ascend.{name}"
    return Launch(f"{called}, finished in torch", call, download, parts, [note])
