"""The ops that vllm-ascend runs for an expert layer on one card: dispatch, experts and combine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.grouped_matmul import ascend as grouped
from npu_runner.ops.moe import ACTIVATION, MOE
from npu_runner.ops.moe.pytorch import activate
from npu_runner.pytorch.convert import Tensors, download, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, check_takes, require

DISPATCH, COMBINE = "npu_moe_init_routing_v2", "npu_moe_token_unpermute"
FUSED, QUANTISE = "npu_dequant_swiglu_quant", "npu_dynamic_quant"
FUSED_ALIGNMENT, FUSED_MAX_WIDTH = 64, 10496
_FORM = [row.name for row in ACTIVATION]
_TAKES = (*MOE.names("input"), "b_in", "b_out", "w_in_scale", "w_out_scale", *_FORM)


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    if case.params.get("w8a8"):
        yield FUSED, lambda: _launch(case, inputs, card, fused=True)
    yield grouped.NAME, lambda: _launch(case, inputs, card, fused=False)


def _activation(case: Case, card: TorchDevice) -> tuple[str, Callable[[Tensor], Tensor]]:
    form = {name: case.params[name] for name in MOE.in_use(case.params) if name in _FORM}
    if not form:
        return "npu_swiglu", card.op("npu_swiglu")
    names = {"swiglu_alpha": "alpha", "swiglu_limit": "limit", "up_bias": "bias"}
    if "swiglu_limit" in form and form.keys() <= names.keys() and card.family != "950":
        given = {theirs: float((MOE.defaults | form)[ours]) for ours, theirs in names.items()}
        op = card.op("npu_clipped_swiglu")
        return "npu_clipped_swiglu", functools.partial(op, interleaved=False, **given)
    return "the activation in torch", functools.partial(activate, **form)


def _launch(case: Case, inputs: Arrays, card: TorchDevice, fused: bool) -> Launch:
    require(not case.grad, "torch_npu gives it no gradient")
    check_takes(case, {case.op: _TAKES}, "it")
    sizes, w8a8 = MOE.check(case.params | inputs), bool(case.params.get("w8a8"))
    given = {name: to_torch(x, card.target) for name, x in inputs.items()}
    x, count, indices = given["x"], sizes["E"], given["indices"]
    require(indices.numel(), "it takes no empty batch")
    require(not w8a8 or "w_out_scale" in given, "W8A8 needs both weights in int8")
    is_taken = (indices >= 0) & (indices < count)
    is_padded = not is_taken.all()
    # Padding goes to one more expert, which lies on no card.
    indices, weights = indices.where(is_taken, count), given["weights"].where(is_taken, 0)
    weights = weights.to(x.dtype)
    dispatch = functools.partial(
        card.op(DISPATCH),
        **{"active_num": indices.numel(), "expert_num": count + is_padded},
        **{"active_expert_range": [0, count], "quant_mode": 1 if w8a8 else -1},
        **{"expert_tokens_num_type": 1, "expert_tokens_num_flag": True},
    )
    up, down = (
        grouped.product(card, given[w], x.dtype, given.get(f"{w}_scale"), given.get(bias), w8a8)
        for w, bias in (("w_in", "b_in"), ("w_out", "b_out"))
    )
    name, activation = _activation(case, card)
    combine, quantise = card.op(COMBINE), card.op(FUSED if fused else QUANTISE)
    if fused:
        fits = sizes["I"] % FUSED_ALIGNMENT == 0 and sizes["I"] <= FUSED_MAX_WIDTH
        require(fits, f"an expert's width is a multiple of 64 up to {FUSED_MAX_WIDTH}")
        require(name == "npu_swiglu", "it is called only for a plain SwiGLU")
        up = grouped.product(card, given["w_in"], torch.int32, w8a8=True)
        quantise = functools.partial(
            quantise,
            weight_scale=grouped.by_column(given["w_in_scale"], given["w_in"]).float(),
            activate_left=True,
            quant_mode=1,
        )

    def call() -> Tensors:
        rows, places, counts, scales = dispatch(x, indices)
        if fused:
            rows, scales = quantise(
                up(rows, counts, None), activation_scale=scales, group_index=counts
            )
        elif w8a8:
            rows, scales = quantise(activation(up(rows, counts, scales)))
        else:
            rows, scales = activation(up(rows, counts, None)), None
        rows = down(rows, counts, scales)
        if is_padded:  # no expert wrote the last row, so padding can read zeros there
            rows[-1], places = 0, places.where(places >= 0, len(rows) - 1)
        return {"out": combine(rows, places, probs=weights)}

    middle = [FUSED] if fused else [name, *[QUANTISE] * w8a8]
    called = ", ".join([DISPATCH, grouped.NAME, *middle, grouped.NAME, COMBINE])
    notes = ["its time includes pointing the padding at a row of zeros"] * is_padded
    return Launch(called, call, download, notes=notes)
