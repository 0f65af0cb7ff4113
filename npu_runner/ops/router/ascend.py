"""Ascend's op chooses the experts. Its weights leave out shared experts, so torch makes ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.router.pytorch import router
from npu_runner.pytorch import calls
from npu_runner.pytorch.convert import download
from npu_runner.store import Case
from npu_runner.worker import Settings, require

NAME = "npu_moe_gating_top_k"
MAX_EXPERTS, GROUP_ALIGNMENT = 2048, 32


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    yield NAME, lambda: _launch(case, inputs, card)


def _launch(case: Case, inputs: Arrays, card: TorchDevice) -> Launch:
    op = card.op(NAME)
    parts: dict[str, Callable[[], Tensor]] = {}

    def select(
        logits: Tensor, bias: Tensor | None, k: int, scoring: str, n_groups: int, top_groups: int
    ) -> Tensor:
        keywords = {"norm_type": int(scoring == "sigmoid")}
        groups = n_groups if top_groups < n_groups else 1
        if groups > 1:
            keywords.update(group_count=groups, k_group=top_groups, group_select_mode=1)
        size = logits.shape[1] // groups
        require(len(logits), "it takes no empty batch")
        require(size > 2, f"it needs more than 2 experts in a group, not {size}")
        fits = (size + -size % GROUP_ALIGNMENT) * groups <= MAX_EXPERTS
        require(fits, f"its groups, each rounded up to 32, hold {MAX_EXPERTS} experts")
        # The bias must have the logits' dtype.
        x, bias = logits.contiguous(), None if bias is None else bias.float()
        parts[NAME] = lambda: op(x, k, bias=bias, **keywords)[1]
        return parts[NAME]()

    call = calls.of_function(case, inputs, card.target, functools.partial(router, select=select))
    note = "the op chose the experts from float32 logits; torch computed the weights"
    return Launch(f"{NAME} (aclnnMoeGatingTopK), finished in torch", call, download, parts, [note])
