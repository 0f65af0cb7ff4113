"""Expert layers as vllm-ascend calls them, on the stand-ins under `record`."""

import os
from pathlib import Path

import torch
import torch_npu
from expert_ops import _quantised
from scores import register

import npu_runner
from npu_runner import cli

torch.manual_seed(0)
folder, vendor = Path(os.environ["RECORDED_FOLDER"]), torch.library.Library("_C_ascend", "DEF")
x, weights = torch.randn(9, 64).bfloat16(), torch.rand(9, 2).bfloat16()
experts = torch.rand(9, 8).topk(2).indices.int()
plain = [(torch.randn(4, 64, n) / 8).bfloat16() for n in (128, 64)]
int8 = [torch.randint(-127, 128, (4, 64, n), dtype=torch.int8) for n in (128, 64)]
scales = [(1 + torch.rand(4, n)) / 500 for n in (128, 64)]


def fused(x, weight, weight_scale, x_scale, group_list, swiglu_limit):
    groups = torch.searchsorted(group_list, torch.arange(len(x)), right=True).clamp(max=3)
    sums = torch.einsum("mk,mkn->mn", x * x_scale[:, None], weight[groups].float())
    gate, up = (sums * weight_scale[groups]).clamp(max=swiglu_limit).chunk(2, 1)
    return _quantised(torch.nn.functional.silu(gate) * up.clamp(min=-swiglu_limit))


def hashed(a):
    gates = torch.nn.functional.softplus(a.x).sqrt()
    assert a.norm_type == 2 and a.group_count == 1
    chosen = (gates + a.bias).topk(a.k).indices
    return gates.gather(1, chosen) / gates.gather(1, chosen).sum(1, True), chosen.int(), gates


vendor.define(
    "grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, "
    "Tensor x_scale, Tensor group_list, float swiglu_limit) -> (Tensor, Tensor)"
)
vendor.impl("grouped_matmul_swiglu_quant_weight_nz", fused, "CPU")
vendor.define(
    "moe_gating_top_k_hash(Tensor x, int k, Tensor? bias=None, Tensor? tid2eid=None, "
    "int group_count=1, int norm_type=0) -> (Tensor, Tensor, Tensor)"
)
register(vendor, torch.ops._C_ascend.moe_gating_top_k_hash, hashed)


def product(rows, w, counts, row_scales=None, **more):
    more |= {"per_token_scale": [row_scales]} if row_scales is not None else {}
    more = {"split_item": 2, "group_type": 0, "group_list_type": 1, **more}
    return torch_npu.npu_grouped_matmul([rows], [w], group_list=counts, **more)[0]


def layer(name, middle, w8a8=False, rounded_first=False):
    """On a rank that holds experts 2 to 5 of 8."""
    tokens, scale = _quantised(x) if rounded_first else (x, None)
    with npu_runner.record(folder / name):
        rows, places, counts, row_scales = torch_npu.npu_moe_init_routing_v2(
            *(tokens, experts),
            scale=scale,
            **{"active_num": 18, "expert_num": 8, "active_expert_range": [2, 6]},
            **{"expert_tokens_num_type": 1, "expert_tokens_num_flag": True},
            quant_mode=1 if w8a8 and not rounded_first else -1,
        )
        torch_npu.npu_swiglu(x)  # a shared expert's
        if w8a8:
            rows, row_scales = middle(rows, counts, row_scales)
            to_bf16 = {"scale": [scales[1].bfloat16()], "output_dtype": torch.bfloat16}
            rows = product(rows, int8[1], counts, row_scales, **to_bf16)
        else:
            rows = product(middle(rows, counts), plain[1], counts)
        torch_npu.npu_moe_token_unpermute(rows, places.abs(), weights * (places >= 0).view(9, 2))


def second_half_is_the_gate(rows, counts, row_scales):
    sums = product(rows, int8[0], counts, output_dtype=torch.int32)
    given = {"weight_scale": scales[0], "activation_scale": row_scales, "group_index": counts}
    return torch_npu.npu_dequant_swiglu_quant(sums, quant_mode=1, **given)


def vllms_own(rows, counts, row_scales):
    op = torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz
    return op(rows, int8[0], scales[0], row_scales, counts.cumsum(0), 1.5)


def gpt_oss(rows, counts):
    hidden = product(rows, plain[0], counts, bias=[torch.randn(4, 128)])
    return torch_npu.npu_clipped_swiglu(hidden, limit=1.0)


def by_totals(rows, counts):
    return product(rows, plain[0], counts.cumsum(0), group_list_type=0)


layer("plain", lambda *given: torch_npu.npu_swiglu(by_totals(*given)))
layer("gpt-oss", gpt_oss)
layer("dequantised", second_half_is_the_gate, w8a8=True)
layer("fused", vllms_own, w8a8=True)
layer("rounded-first", vllms_own, w8a8=True, rounded_first=True)
# As in inference mode, a write through `data` is not counted.
layer("overwritten", lambda *given: torch_npu.npu_swiglu(by_totals(*given)).data.mul_(2))
layer("unknown", lambda *given: by_totals(*given)[:, :64].tanh())
with npu_runner.record(folder / "routers"):
    logits = torch.randn(7, 32)
    torch.ops._C_ascend.moe_gating_top_k_hash(logits, 3, logits[0] / 9, norm_type=2)
    torch_npu.npu_moe_gating_top_k(logits, 3, group_count=4, k_group=2)
cli.main(["--store", str(folder / "given"), "--backend", "ascend", "--repeats", "1"])
