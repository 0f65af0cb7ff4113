"""`npu_grouped_matmul`, in the three forms that vllm-ascend calls: plain, int8 weights and W8A8."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.grouped_matmul import GROUPED_MATMUL, result_dtype, sizes_within
from npu_runner.pytorch.convert import to_numpy, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, check_takes, require

NAME = "npu_grouped_matmul"
MAX_GROUPS, MAX_WIDTH = 1024, 65535
_TAKES = ("x", "w", "group_sizes", "w_scale", "x_scale", "out_dtype")


def by_column(scale: Tensor, w: Tensor) -> Tensor:
    """As (E, N)."""
    require(w.dtype == torch.int8, "its 8-bit weights are int8")
    require(scale.shape[1] == 1, "it takes a scale for each column, and not for blocks of rows")
    by_group = scale[:, 0].repeat_interleave(len(w) // len(scale), 0)
    return by_group.repeat_interleave(w.shape[2] // scale.shape[2], 1)


def product(
    card: TorchDevice,
    w: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    w8a8: bool = False,
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """A function of the rows, the int64 sizes, and for W8A8 the rows' scales. It gives `dtype`."""
    op, keywords = card.op(NAME), dict[str, Any](split_item=2, group_type=0, group_list_type=1)
    require(len(w) <= MAX_GROUPS, f"it takes at most {MAX_GROUPS} groups")
    require(max(w.shape[1:]) <= MAX_WIDTH, f"its matrices' sides are at most {MAX_WIDTH}")
    if w8a8:
        require(bias is None, "with an int8 x, its bias is added before the scales")
        keywords["output_dtype"] = dtype
    if scale is not None:
        require(dtype != torch.float32, "with scales, its result has 16 bits")
        scale = by_column(scale, w).to(torch.float32 if w8a8 and dtype == torch.float16 else dtype)
        weight_only = {"antiquant_scale": [scale], "antiquant_offset": [torch.zeros_like(scale)]}
        keywords |= {"scale": [scale]} if w8a8 else weight_only
    if bias is not None:
        keywords["bias"] = [bias.to(dtype if dtype == torch.float16 else torch.float32)]

    def call(rows: Tensor, sizes: Tensor, row_scales: Tensor | None) -> Tensor:
        scales = {} if row_scales is None else {"per_token_scale": [row_scales]}
        return op([rows], [w], group_list=sizes, **keywords, **scales)[0]

    return call


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    yield NAME, lambda: _launch(case, inputs, card)


def _launch(case: Case, inputs: Arrays, card: TorchDevice) -> Launch:
    require(not case.grad, "torch_npu gives it no gradient")
    check_takes(case, {case.op: _TAKES}, "it")
    require(GROUPED_MATMUL.check(case.params | inputs)["M"], "it takes no empty batch")
    sizes = sizes_within(inputs["group_sizes"], len(inputs["x"]))
    given = {name: to_torch(x, card.target) for name, x in {**inputs, "group_sizes": sizes}.items()}
    x, w, scale, x_scale = given["x"], given["w"], given.get("w_scale"), given.get("x_scale")
    dtype, w8a8 = getattr(torch, result_dtype(case.params | inputs)), x_scale is not None
    notes = ["the rows past the last group were set to 0"] * int(sizes.sum() < len(x))
    factors = None
    if x_scale is not None and scale is not None:
        require(x.dtype == torch.int8, "its 8-bit x is int8")
        x_scale = x_scale[:, 0].float()
        if dtype == torch.float32:
            notes.append("the op gave int32 sums, and the host scaled them")
            columns = by_column(scale, w).float().cpu().repeat_interleave(to_torch(sizes), 0)
            factors = columns * x_scale.cpu()[: len(columns), None]
            dtype, scale, x_scale = torch.int32, None, None
    multiply = product(card, w, dtype, scale, w8a8=w8a8)

    def fetch(result: Tensor) -> Arrays:
        rows = result[: sizes.sum()].cpu()
        rows = rows if factors is None else rows * factors
        return {"out": to_numpy(torch.cat([rows, rows.new_zeros(len(x) - len(rows), w.shape[2])]))}

    return Launch(NAME, lambda: multiply(x, given["group_sizes"], x_scale), fetch, notes=notes)
